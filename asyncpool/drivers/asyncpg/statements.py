"""Statements that run with a library's own codecs, which other borrowers never see.

The codecs are in force only during each call. asyncpg binds codecs into a statement when it is
prepared, so these statements are cached apart from the rest, under a record class of their own.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import asyncpg
from asyncpg.protocol import BUILTIN_TYPE_NAME_MAP

from asyncpool.drivers.asyncpg import private

if TYPE_CHECKING:
    from asyncpg.cursor import Cursor

    from asyncpool.drivers.asyncpg.private import Connection, Statement
    from asyncpool.drivers.asyncpg.session import Codecs

Columns = Sequence[asyncpg.Attribute]


class PrivateStatements:
    """One library's statements, on every connection of a pool."""

    def __init__(self) -> None:
        #: For each built-in type, the keywords of `set_type_codec`.
        self.codecs: dict[str, Mapping[str, Any]] = {}
        self._record_class = type("Record", (asyncpg.Record,), {"__slots__": ()})
        self._columns: weakref.WeakKeyDictionary[Connection, dict[Statement, Columns]] = (
            weakref.WeakKeyDictionary()
        )

    async def execute(
        self, conn: Connection, sql: str, args: Sequence[Any]
    ) -> tuple[Columns, list[Any], bytes | None]:
        """Run a statement, and return its columns, its rows and its status."""
        session = conn.session

        async def bind(statement: Statement, timeout: float | None) -> Any:
            columns = await self._describe(conn, statement)
            rows, status, _ = await session.protocol.bind_execute(
                statement, args, "", 0, True, timeout
            )
            return columns, rows, status

        run = functools.partial(private.execute_with, conn, sql, bind, self._record_class)
        with self._in_force(conn):
            result, _ = await session.run_cached(sql, self._record_class, (args,), None, run)
        return result  # type: ignore[no-any-return]

    async def executemany(self, conn: Connection, sql: str, rows: Sequence[Any]) -> None:
        with self._in_force(conn):
            await conn.fetchmany(sql, rows, record_class=self._record_class)

    async def open_cursor(
        self, conn: Connection, sql: str, args: Sequence[Any]
    ) -> tuple[Columns, Cursor[Any]]:
        await conn.session.before(sql, None)
        with self._in_force(conn):
            statement = await conn.prepare(sql)
            if not statement.get_name():  # asyncpg's look-up of types may have replaced it
                statement = await conn.prepare(sql)
            return statement.get_attributes(), await statement.cursor(*args)

    async def fetch(self, conn: Connection, cursor: Cursor[Any], count: int) -> list[Any]:
        with self._in_force(conn):
            _restore_types(conn)
            return await cursor.fetch(count)

    async def _describe(self, conn: Connection, statement: Statement) -> Columns:
        """The statement's columns, which are slow to ask for."""
        known = self._columns.get(conn) or {}
        columns = known.get(statement)
        if columns is None:
            columns = await private.columns(conn, statement)
            if statement.name:
                known = {other: known[other] for other in known if not other.closed}
                self._columns[conn] = known | {statement: columns}
        for column in columns:
            if column.type.name in ("record", "record[]"):
                _restore_types(conn)
        return columns

    @contextlib.contextmanager
    def _in_force(self, conn: Connection) -> Iterator[None]:
        """Lay the library's codecs over those of `init`, but under any set during this lease."""
        session = conn.session
        if session.known_types is None:
            session.known_types = {}
        names = self.codecs.keys() - _built_in(session.codecs).keys()
        try:
            for name in names:
                _install(session.server, name, self.codecs[name])
            yield
        finally:
            baseline = _built_in(session.baseline_codecs)
            for name in names:
                _install(session.server, name, baseline.get(name, {}))


def _restore_types(conn: Connection) -> None:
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


def _install(settings: Any, name: str, options: Mapping[str, Any]) -> None:
    """Repeat a codec call, less its last step, which is to empty the statement cache."""
    subject = (BUILTIN_TYPE_NAME_MAP[name], name, "pg_catalog")
    settings.remove_python_codec(*subject)
    if "encoder" in options:
        functions = (options["encoder"], options["decoder"])
        settings.add_python_codec(*subject, [], "scalar", *functions, options.get("format", "text"))
    elif "codec_name" in options:
        alias = (options["codec_name"], options.get("format"))
        settings.set_builtin_type_codec(*subject, "scalar", *alias)
