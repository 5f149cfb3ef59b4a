"""Prepared statements that have a library's own codecs, which other borrowers never see.

asyncpg binds codecs into a statement when it is prepared, so they need to be in force only for
that moment. The statements live in asyncpg's own cache, under a record class of their own, so
whatever empties that cache (a schema change, DEALLOCATE ALL, a new codec) takes them too.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import asyncpg
from asyncpg import protocol
from asyncpg.prepared_stmt import PreparedStatement

_OIDS: Mapping[str, int] = protocol.BUILTIN_TYPE_NAME_MAP
# The fields of an anonymous record are the one thing whose codecs are looked up row by row.
_ANONYMOUS_RECORDS = ("record", "record[]")
_COMPOSITE = b"c"


@dataclass(slots=True)
class _Described:
    state: Any
    attributes: Sequence[Any]
    decodes_late: bool


@dataclass(slots=True)
class _Memory:
    """What is known about one physical connection."""

    statements: dict[str, _Described] = field(default_factory=dict)
    # Changing a codec makes asyncpg forget arrays, domains and ranges. This saves asking again.
    types: dict[frozenset[int], list[Any]] = field(default_factory=dict)


class PrivateStatements:
    """One library's statements, on every connection of a pool."""

    def __init__(self) -> None:
        #: For each built-in type, the keywords of `set_type_codec`.
        self.codecs: dict[str, Mapping[str, Any]] = {}
        self._record_class = type("Record", (asyncpg.Record,), {"__slots__": ()})
        self._memories: weakref.WeakKeyDictionary[Any, _Memory] = weakref.WeakKeyDictionary()

    async def prepare(self, handle: Any, sql: str) -> Statement:
        """Find or prepare `sql` on a borrowed connection."""
        conn = handle._use()
        conn._check_open()
        memory = self._memories.get(conn) or self._memories.setdefault(conn, _Memory())
        state = conn._stmt_cache.get((sql, self._record_class, False))
        described = memory.statements.get(sql)
        if described is None or described.state is not state:
            described = await handle._track(self._describe(conn, sql, memory))
        prepared = handle._guard(PreparedStatement(conn, sql, described.state))
        return Statement(self, handle, prepared, described)

    async def _describe(self, conn: Any, sql: str, memory: _Memory) -> _Described:
        name = conn._get_unique_id("stmt") if conn._stmt_cache_enabled else ""
        state = await conn._protocol.prepare(name, sql, None, record_class=self._record_class)
        types: list[Any] = []
        while True:
            with self.in_force(conn):
                conn.session.server.register_data_types(types)
                missing = frozenset(state._init_types())
                if not missing:
                    state._init_codecs()
                    attributes = state._get_attributes()
                    break
            if types:
                raise asyncpg.InternalClientError(f"no codec for the types {sorted(missing)}")
            types = await self._look_up(conn, missing, memory)

        decodes_late = any(column.type.name in _ANONYMOUS_RECORDS for column in attributes)
        described = _Described(state, attributes, decodes_late)
        if name:
            conn._stmt_cache.put((sql, self._record_class, False), state)
            if len(memory.statements) >= 2 * conn._stmt_cache.get_max_size():
                known = memory.statements.items()
                memory.statements = {text: old for text, old in known if not old.state.closed}
            memory.statements[sql] = described
        else:
            state.mark_unprepared()
        await conn._cleanup_stmts()
        return described

    async def _look_up(self, conn: Any, oids: frozenset[int], memory: _Memory) -> list[Any]:
        types = memory.types.get(oids)
        if types is None:
            types, _ = await conn._introspect_types(oids, None)
            if all(row["kind"] != _COMPOSITE for row in types):  # only those can be altered
                memory.types[oids] = types
        return types

    @contextlib.contextmanager
    def in_force(self, conn: Any) -> Iterator[None]:
        """Lay the library's codecs over those of `init`, but under any set during this lease."""
        session = conn.session
        names = self.codecs.keys() - _built_in(session.codecs).keys()
        try:
            for name in names:
                _install(session.server, name, self.codecs[name])
            yield
        finally:
            baseline = _built_in(session.baseline_codecs)
            for name in names:
                _install(session.server, name, baseline.get(name, {}))


class Statement:
    """As much of asyncpg's `PreparedStatement` as SQLAlchemy calls. It dies with the lease."""

    __slots__ = ("_owner", "_handle", "_prepared", "_decodes_late", "_attributes")

    def __init__(
        self, owner: PrivateStatements, handle: Any, prepared: Any, described: _Described
    ) -> None:
        self._owner = owner
        self._handle = handle
        self._prepared = prepared
        self._decodes_late = described.decodes_late
        self._attributes = described.attributes

    def get_attributes(self) -> Sequence[Any]:
        return self._attributes

    def fetch(self, *args: Any) -> Awaitable[Any]:
        return self.run(self._prepared.fetch(*args))

    def executemany(self, rows: Any) -> Awaitable[Any]:
        return self.run(self._prepared.executemany(rows))

    async def cursor(self, *args: Any) -> Cursor:
        factory = self._prepared.cursor(*args)
        return Cursor(self, await self.run(factory))

    def get_statusmsg(self) -> Any:
        return self._prepared.get_statusmsg()

    def run(self, operation: Awaitable[Any]) -> Awaitable[Any]:
        return self._with_codecs(operation) if self._decodes_late else operation

    async def _with_codecs(self, operation: Awaitable[Any]) -> Any:
        conn = self._handle._lease.conn
        with contextlib.nullcontext() if conn is None else self._owner.in_force(conn):
            return await operation


@dataclass(slots=True)
class Cursor:
    """A server-side cursor on a `Statement`."""

    _statement: Statement
    _cursor: Any

    def fetch(self, count: int) -> Awaitable[Any]:
        return self._statement.run(self._cursor.fetch(count))


def _built_in(calls: Mapping[tuple[str, str], Any]) -> dict[str, Mapping[str, Any]]:
    """The keywords of the recorded codec calls that were for built-in types."""
    return {
        name.lower(): call.keywords
        for (schema, name), call in calls.items()
        if schema == "pg_catalog"
    }


def _install(settings: Any, name: str, options: Mapping[str, Any]) -> None:
    """Repeat a codec call, less its last step, which is to empty the statement cache."""
    subject = (_OIDS[name], name, "pg_catalog")
    settings.remove_python_codec(*subject)
    if "encoder" in options:
        functions = (options["encoder"], options["decoder"])
        settings.add_python_codec(*subject, [], "scalar", *functions, options.get("format", "text"))
    elif "codec_name" in options:
        alias = (options["codec_name"], options.get("format"))
        settings.set_builtin_type_codec(*subject, "scalar", *alias)
