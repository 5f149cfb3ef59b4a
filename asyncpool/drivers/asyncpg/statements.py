"""Statements that run with a library's own codecs, which other borrowers never see.

asyncpg binds codecs into a statement when it is prepared, so they need to be in force only then.
These statements are cached apart from the rest, under a record class of their own.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import asyncpg
from asyncpg.protocol import BUILTIN_TYPE_NAME_MAP

from asyncpool.drivers.asyncpg import private

if TYPE_CHECKING:
    from asyncpg.cursor import Cursor

    from asyncpool.drivers.asyncpg.private import Connection, Statement
    from asyncpool.drivers.asyncpg.session import Codecs

Columns = Sequence[asyncpg.Attribute]
Result = tuple[Columns, list[Any], bytes | None]


class PrivateStatements:
    """One library's statements, on every connection of a pool."""

    def __init__(self) -> None:
        #: For each built-in type, the keywords of `set_type_codec`.
        self.codecs: dict[str, Mapping[str, Any]] = {}
        self._record_class = type("Record", (asyncpg.Record,), {"__slots__": ()})
        # The statements that can run again without the codecs in force, with their columns.
        self._ready: weakref.WeakKeyDictionary[Connection, dict[Statement, Columns]] = (
            weakref.WeakKeyDictionary()
        )

    def execute(self, conn: Connection, sql: str, args: Sequence[Any]) -> Awaitable[Result]:
        """Run a statement, and return its columns, its rows and its status."""
        run = functools.partial(self._run, conn, sql, args)
        return conn.session.runner.run_cached(sql, self._record_class, (args,), None, run)

    async def executemany(self, conn: Connection, sql: str, rows: Sequence[Any]) -> None:
        with self._in_force(conn):
            await conn.fetchmany(sql, rows, record_class=self._record_class)

    async def open_cursor(
        self, conn: Connection, sql: str, args: Sequence[Any]
    ) -> tuple[Columns, Cursor[Any]]:
        await conn.session.runner.check_scope(sql, None)
        with self._in_force(conn):
            statement = await conn.prepare(sql)
            if not statement.get_name():  # asyncpg's look-up of types may have replaced it
                statement = await conn.prepare(sql)
            await conn.session.runner.before(sql, None)
            return statement.get_attributes(), await statement.cursor(*args)

    async def fetch(
        self, conn: Connection, columns: Columns, cursor: Cursor[Any], count: int
    ) -> list[Any]:
        if not _has_anonymous_record(columns):
            return await cursor.fetch(count)
        with self._in_force(conn):
            restore_types(conn)
            return await cursor.fetch(count)

    async def _run(self, conn: Connection, sql: str, args: Sequence[Any]) -> Result:
        session = conn.session
        ready = self._ready.get(conn, {})
        statement = session.statements.get((sql, self._record_class, False))
        if statement is None or statement not in ready:
            bind = functools.partial(self._bind_new, conn, args)
            with self._in_force(conn):
                result, _ = await private.execute_with(conn, sql, bind, self._record_class)
            return cast(Result, result)
        try:
            rows, status, _ = await session.protocol.bind_execute(
                statement, args, "", 0, True, None
            )
        except asyncpg.OutdatedSchemaCacheError:
            await conn.reload_schema_state()
            raise
        return ready[statement], rows, status

    async def _bind_new(
        self, conn: Connection, args: Sequence[Any], statement: Statement, timeout: None
    ) -> Result:
        columns = await private.columns(conn, statement)
        if _has_anonymous_record(columns):
            restore_types(conn)
        elif statement.name:
            ready = {old: its for old, its in self._ready.get(conn, {}).items() if not old.closed}
            self._ready[conn] = ready | {statement: columns}
        protocol = conn.session.protocol
        rows, status, _ = await protocol.bind_execute(statement, args, "", 0, True, timeout)
        return columns, rows, status

    @contextlib.contextmanager
    def _in_force(self, conn: Connection) -> Iterator[None]:
        """Lay the library's codecs over those of `init`, but under any set during this lease."""
        session = conn.session
        if session.known_types is None:
            session.known_types = {}
        names = self.codecs.keys() - _built_in(session.codecs).keys()
        try:
            for name in names:
                install_codec(session.server, _found(name), self.codecs[name])
            yield
        finally:
            baseline = _built_in(session.baseline_codecs)
            for name in names:
                install_codec(session.server, _found(name), baseline.get(name, {}))
            restore_types(conn)


def _has_anonymous_record(columns: Columns) -> bool:
    return any(column.type.name in ("record", "record[]") for column in columns)


def restore_types(conn: Connection) -> None:
    """An anonymous record's fields are decoded by whatever types asyncpg knows when rows come."""
    for types, _ in (conn.session.known_types or {}).values():
        conn.session.server.register_data_types(types)


def _built_in(calls: Codecs) -> dict[str, Mapping[str, Any]]:
    """The keywords of the recorded codec calls that were for built-in types."""
    return {
        name.lower(): call.keywords
        for (schema, name), call in calls.items()
        if schema == "pg_catalog"
    }


def _found(name: str) -> private.FoundType:
    return BUILTIN_TYPE_NAME_MAP[name], name, "pg_catalog", [], "scalar"


def install_codec(settings: Any, found: private.FoundType, options: Mapping[str, Any]) -> None:
    """Repeat a codec call, less its last step, which is to empty the statement cache."""
    subject = found[:3]
    settings.remove_python_codec(*subject)
    if "encoder" in options:
        functions = (options["encoder"], options["decoder"])
        settings.add_python_codec(*found, *functions, options.get("format", "text"))
    elif "codec_name" in options:
        alias = (options["codec_name"], options.get("format"))
        settings.set_builtin_type_codec(*subject, "scalar", *alias)
