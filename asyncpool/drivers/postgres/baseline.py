"""The state of a new session, and the SQL that returns to it."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncpool.drivers.postgres.quoting import identifier, literal, text_array
from asyncpool.drivers.postgres.settings import in_settable_order, set_config_calls, setting_texts

#: Starts a reset, whatever isolation level the borrower made the default.
BEGIN_RESET = "BEGIN ISOLATION LEVEL READ COMMITTED"
#: How a guard's error starts. A guard fails a reset on purpose, by reading a setting of this name.
GUARD_MESSAGE = "asyncpool will repeat this reset, as "

_DOTTED_NAME = r"[A-Za-z_][\w$]*(?:\.[A-Za-z_][\w$]*)+"
_SETTING_FUNCTIONS = (
    "SELECT prosrc FROM pg_catalog.pg_proc "
    """WHERE oid >= 16384 AND prosrc ~* 'set_config|set +(session +)?[a-z_"0-9]+[.]'"""
)

# What `init` can make but a reset cannot make again: the statement that would destroy it, and
# a query for a fingerprint of it.
_UNLOCK = "pg_catalog.pg_advisory_unlock_all()"
_INIT_OBJECTS = {
    _UNLOCK: "SELECT pg_catalog.concat_ws(':', classid, objid, objsubid, mode) "
    "FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()",
    "DISCARD TEMP": "SELECT objid::text FROM pg_catalog.pg_depend WHERE refclassid = "
    "'pg_catalog.pg_namespace'::regclass AND refobjid = pg_catalog.pg_my_temp_schema()",
    "CLOSE ALL": "SELECT name FROM pg_catalog.pg_cursors WHERE is_holdable",
}

Fetch = Callable[[str], Awaitable[Sequence[Sequence[Any]]]]


@dataclass(frozen=True, slots=True)
class Baseline:
    """The state of a new session, to which every reset returns."""

    settings: Mapping[str, str]  # in the order in which they can be set
    channels: Sequence[str] = ()
    prepared: frozenset[str] = frozenset()  # made with SQL's PREPARE
    init_objects: Mapping[str, str] = field(default_factory=dict)  # fingerprints, by kind

    @property
    def needs_checking(self) -> bool:
        """Whether `init` made something that a reset cannot make again, and so has to ask about."""
        return bool(self.init_objects or self.prepared)

    @property
    def unlock_calls(self) -> list[str]:
        """The call that frees advisory locks, unless `init` holds one."""
        return [] if _UNLOCK in self.init_objects else [_UNLOCK]

    def reset_statements(self, *, unlock: bool = True) -> list[str]:
        """DISCARD ALL, less what would drop prepared statements, plus the baseline."""
        calls = self.unlock_calls if unlock else []
        if self.settings:
            calls.append(f"ARRAY[{', '.join(set_config_calls(self.settings))}]")
        # None of them gives NULL, so all are run, and there is no row to send.
        never = " OR ".join(f"{call} IS NULL" for call in calls)
        statements = [
            "RESET ALL",  # first, as it lifts any timeout that the borrower left
            "SET SESSION AUTHORIZATION DEFAULT",
            "CLOSE ALL",
            "UNLISTEN *",
            *(f"LISTEN {identifier(channel)}" for channel in self.channels),
            "DISCARD TEMP",
            "DISCARD SEQUENCES",
            *([f"SELECT WHERE {never}"] if calls else []),
        ]
        return [statement for statement in statements if statement not in self.init_objects]

    def init_objects_query(self) -> str:
        """Gives a row if the objects are no longer just those of `init`."""
        changed = (
            f"{_fingerprint(kind)} <> {literal(known)}" for kind, known in self.init_objects.items()
        )
        return f"SELECT WHERE {' OR '.join(changed)}"

    def locks_query(self) -> str:
        """Gives a row if the advisory locks are no longer just those that `init` took."""
        return f"SELECT WHERE {_fingerprint(_UNLOCK)} <> {literal(self.init_objects[_UNLOCK])}"

    def prepared_drift_query(self, cached: Collection[str]) -> str:
        """Gives a row if a statement was prepared in SQL, or one that is needed has gone."""
        needed = [*cached, *self.prepared]
        return (
            "SELECT FROM pg_catalog.pg_prepared_statement() "
            f"HAVING pg_catalog.count(*) FILTER (WHERE from_sql) <> {len(self.prepared)} "
            f"OR pg_catalog.count(*) FILTER (WHERE name = ANY({text_array(needed)})) "
            f"<> {len(needed)}"
        )


async def survey(
    fetch: Fetch, settings: Mapping[str, Any] | None, init_texts: Iterable[str] | None
) -> Baseline:
    """Find the baseline of a session that has been given `settings` and then `init`.

    `init_texts` are the statements and arguments that `init` sent, or None without an `init`.
    """
    values = setting_texts(settings or {})
    if init_texts is None:
        [(role,)] = await fetch("SHOW role")
        return Baseline(in_settable_order(values, role))
    [(role, reads_functions)] = await fetch(
        "SELECT pg_catalog.current_setting('role'), "
        "pg_catalog.has_table_privilege('pg_catalog.pg_proc', 'select')::text"
    )

    # The server does not list custom settings such as app.tenant. It is asked about every
    # dotted name that `init` sent, or that a function which `init` may have called contains.
    unquoted = " ".join(init_texts).replace('"', "")
    candidates = {*values, *re.findall(_DOTTED_NAME, unquoted)}
    init_objects = (
        f"SELECT 'object', {literal(kind)}, {_fingerprint(kind)}" for kind in _INIT_OBJECTS
    )
    rows = await fetch(
        f"""
        WITH code(text) AS (
            SELECT statement FROM pg_catalog.pg_prepared_statements
            {f"UNION ALL {_SETTING_FUNCTIONS}" if reads_functions == "true" else ""}
        ), names(name) AS (
            SELECT pg_catalog.lower(name) FROM pg_catalog.pg_settings WHERE source = 'session'
            UNION (
                SELECT pg_catalog.lower(name) FROM (
                    SELECT pg_catalog.unnest({text_array(candidates)})
                    UNION SELECT (pg_catalog.regexp_matches(
                        pg_catalog.replace(text, '"', ''), {literal(_DOTTED_NAME)}, 'g'))[1]
                    FROM code
                ) AS candidates(name)
                EXCEPT SELECT pg_catalog.lower(name) FROM pg_catalog.pg_settings
            )
        )
        SELECT 'setting', name, pg_catalog.current_setting(name, true) FROM names
        WHERE name !~ '^transaction_(isolation|read_only|deferrable)$'
        UNION ALL SELECT 'setting', 'session_authorization', session_user::text
        FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())
        WHERE pg_catalog.pg_get_userbyid(usesysid) <> session_user
        UNION ALL SELECT 'channel', pg_catalog.pg_listening_channels(), ''
        UNION ALL SELECT 'prepared', name, '' FROM pg_catalog.pg_prepared_statements WHERE from_sql
        UNION ALL {" UNION ALL ".join(init_objects)}
        """
    )

    def found(kind: str) -> dict[str, str]:
        return {name: value for what, name, value in rows if what == kind and value is not None}

    return Baseline(
        in_settable_order(values | found("setting"), role),
        tuple(found("channel")),
        frozenset(found("prepared")),
        {kind: known for kind, known in found("object").items() if known},
    )


def _fingerprint(kind: str) -> str:
    return f"pg_catalog.array_to_string(ARRAY({_INIT_OBJECTS[kind]} ORDER BY 1), ',')"
