"""Keeps apart what borrowers leave in a shared session, and ends it when PostgreSQL would.

The server lists a session's objects and settings. It does not tell which of them a commit would
end (ON COMMIT, SET LOCAL), and no commit can be tried, so that is read from the SQL.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import asyncpg

from asyncpool.drivers import postgres

# Each object as the statement that removes it. Cursors go first, as they keep tables in use.
_OBJECTS = """
    SELECT pg_catalog.format('CLOSE %I', name), NOT is_holdable, NULL::name
    FROM pg_catalog.pg_cursors WHERE name <> ''
    UNION ALL SELECT pg_catalog.format('DEALLOCATE %I', name), false, NULL
    FROM pg_catalog.pg_prepared_statements WHERE from_sql
    UNION ALL SELECT pg_catalog.format('DROP %s IF EXISTS %s CASCADE', type, identity), false,
        CASE type WHEN 'table' THEN (SELECT relname FROM pg_catalog.pg_class WHERE oid = objid) END
    FROM pg_catalog.pg_depend, pg_catalog.pg_identify_object(classid, objid, 0)
    WHERE refclassid = 'pg_catalog.pg_namespace'::regclass
    AND refobjid = pg_catalog.pg_my_temp_schema()
    UNION ALL SELECT pg_catalog.format(
        'DO $$ BEGIN WHILE pg_catalog.pg_advisory_unlock%s(%s) LOOP END LOOP; END $$',
        CASE mode WHEN 'ShareLock' THEN '_shared' END,
        CASE objsubid WHEN 1 THEN ((classid::int8 << 32) | objid::int8)::text
        ELSE classid::int4 || ', ' || objid::int4 END), false, NULL
    FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()
"""
_FUNCTIONS_WITH_ON_COMMIT = "SELECT prosrc FROM pg_catalog.pg_proc WHERE prosrc ~* 'on\\s+commit'"
_CREATE_TABLE = re.compile(
    r"""\bcreate\s+(?:\w+\s+){0,2}table\s+(?:if\s+not\s+exists\s+)?(?:"?pg_temp"?\.)?
    (?:"(?P<quoted>[^"]+)"|(?P<name>[\w$]+))
    (?:(?:'[^']*'|[^;'])*?\bon\s+commit\s+(?P<action>drop|delete))?""",
    re.IGNORECASE | re.VERBOSE,
)
_SETS_FOR_TRANSACTION = re.compile(r"\bset\s+local\s|\bset_config\s*\(.*,\s*true\s*\)", re.I | re.S)
_SETS_FOR_SESSION = re.compile(
    r"\s*(re)?set\s++(?!(local|transaction|constraints)\s)[^;]+[;\s]*", re.I
)


@dataclass(eq=False)
class Borrower:
    """What one lease would have had in a session of its own."""

    settings: Mapping[str, str]
    texts: list[str] = field(default_factory=list)  # its statements, and their text arguments
    texts_before_transaction: int = 0
    settings_before_transaction: Mapping[str, str] = field(default_factory=dict)
    transaction: object = None  # a token, new for each
    is_released: bool = False


@dataclass
class _Object:
    owner: Borrower
    at_commit: str | None  # the statement that does what a commit would


def sets_for_transaction(texts: Iterable[str]) -> bool:
    """Tell whether a statement makes settings that end with its transaction."""
    return any(map(_SETS_FOR_TRANSACTION.search, texts))


class SessionState:
    """The settings and objects of one asyncpg connection, and the borrower that each belongs to."""

    def __init__(self, conn: Any) -> None:
        self._conn = conn
        self._current: Borrower | None = None  # whose settings are in force
        self._objects: dict[str, _Object] = {}  # by the statement that removes each

    async def keep_objects(self) -> None:
        """Take the present objects for those of the pool, which nothing removes."""
        await self._find_objects(Borrower({}))

    async def switch_to(self, borrower: Borrower) -> None:
        """Replace the last borrower's settings with this one's."""
        last = self._current
        if last is borrower:
            return
        if last is not None:
            await self._find_objects(last)  # in a transaction that is still open
        await self.save_settings()
        await self._conn.execute("RESET ALL; SET SESSION AUTHORIZATION DEFAULT")
        for removal, found in list(self._objects.items()):
            if found.owner.is_released and await self._try(removal):
                del self._objects[removal]
        if borrower.settings:
            await self._conn.execute(postgres.settings_statement(borrower.settings))
        self._current = borrower

    async def save_settings(self) -> None:
        """Note the settings in force, so that `switch_to` brings them back."""
        borrower = self._current
        if borrower is not None and not borrower.is_released:
            # No catalog lists custom settings, so the survey looks for their names in the texts.
            texts = [*borrower.settings, *borrower.texts]
            borrower.settings = (await postgres.survey(self._conn.fetch, None, texts)).settings
        self._current = None

    async def before_transaction(self, borrower: Borrower) -> None:
        """Note what the current borrower's transaction starts from."""
        await self.save_settings()
        self._current = borrower
        borrower.settings_before_transaction = borrower.settings
        borrower.texts_before_transaction = len(borrower.texts)

    async def after_transaction(self, borrower: Borrower, *, is_committed: bool) -> None:
        """Undo the transaction's settings, and repeat those that a commit keeps."""
        borrower.settings, self._current = borrower.settings_before_transaction, None
        for text in borrower.texts[borrower.texts_before_transaction :] * is_committed:
            if _SETS_FOR_SESSION.fullmatch(text):
                await self.switch_to(borrower)
                await self._try(text)

    async def after_savepoint(self, borrower: Borrower, *, is_committed: bool) -> None:
        """Close the cursors and carry out the ON COMMIT clauses that a real commit would."""
        await self._find_objects(borrower)
        for removal, found in list(self._objects.items()):
            action = found.at_commit if is_committed and found.owner is borrower else None
            if action is not None and await self._try(action) and action == removal:
                del self._objects[removal]

    async def _find_objects(self, owner: Borrower) -> None:
        """Give `owner` the objects that are new."""
        known, present = self._objects, {}
        for removal, ends_at_commit, table in await self._conn.fetch(_OBJECTS):
            at_commit = removal if ends_at_commit else None
            if table is not None and removal not in known:
                action = _on_commit_action(table, owner.texts)
                if action is None:
                    functions = await self._conn.fetch(_FUNCTIONS_WITH_ON_COMMIT)
                    action = _on_commit_action(table, [source for (source,) in functions])
                emptying = f"TRUNCATE pg_temp.{postgres.identifier(table)} CASCADE"
                at_commit = {"drop": removal, "delete": emptying}.get(action or "")
            present[removal] = known.get(removal) or _Object(owner, at_commit)
        self._objects = present

    async def _try(self, sql: str) -> bool:
        """Run `sql` without harm if it is refused, as it is inside a read-only transaction."""
        try:
            await self._conn.execute(f"SAVEPOINT asyncpool_try; {sql}\n; RELEASE asyncpool_try")
        except asyncpg.PostgresError:
            await self._conn.execute("ROLLBACK TO asyncpool_try; RELEASE asyncpool_try")
            return False
        return True


def _on_commit_action(table: str, texts: list[str]) -> str | None:
    """What the last statement that creates `table` says, or None if there is none."""
    for text in reversed(texts):
        for match in reversed(list(_CREATE_TABLE.finditer(text))):
            if table == (match["quoted"] or match["name"].lower()):
                return (match["action"] or "preserve").lower()
    return None
