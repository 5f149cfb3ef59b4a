"""SQLAlchemy's asyncpg dialect, on borrowed connections."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sqlalchemy.dialects.postgresql import asyncpg as base

from asyncpool.drivers.asyncpg.statements import PrivateStatements, Statement
from asyncpool.integrations.sqlalchemy.checkout import Borrowed


class _Cursor(base.AsyncAdapt_asyncpg_cursor):
    __slots__ = ()

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._connection = connection  # for its `executemany`


class _Transaction:
    __slots__ = ("_lease", "_connector")

    def __init__(self, lease: Any, connector: Any) -> None:
        self._lease = lease
        self._connector = connector

    async def commit(self) -> None:
        conn = self._lease.conn
        try:
            await self._lease.call(self._connector.commit)
        finally:
            if conn is not None and conn is self._lease.conn:
                conn._top_xact = None  # SQLAlchemy does not roll back a commit that failed

    async def rollback(self) -> None:
        if self._lease.conn is not None:  # else the pool has taken it back, and rolled back
            await self._lease.call(_roll_back)


async def _roll_back(conn: Any) -> None:
    conn._top_xact = None
    await conn.execute("ROLLBACK")


class _Connection(Borrowed, base.AsyncAdapt_asyncpg_connection):
    _cursor_cls: Any = _Cursor
    _transaction: Any

    def __init__(self, dialect: Dialect, pool: Any, lease: Any, handle: Any) -> None:
        super().__init__(dialect.dbapi, handle, prepared_statement_cache_size=0)
        self.lease = lease
        self._dialect = dialect
        self._connector = pool.connector

    async def _prepare(self, sql: str, _: float = 0) -> tuple[Statement, Any]:
        dialect = self._dialect
        if dialect.schema_loaded_for != dialect._invalidate_schema_cache_asof:
            await self._connection.reload_schema_state()  # on every connection of the pool
            dialect.schema_loaded_for = dialect._invalidate_schema_cache_asof
        statement = await dialect.statements.prepare(self._connection, sql)
        return statement, statement.attributes

    async def executemany(self, sql: str, rows: Any) -> None:
        statement, _ = await self._prepare(sql)
        await statement.executemany(rows)

    async def _start_transaction(self) -> None:
        if self.isolation_level == "autocommit":
            return
        conn = self.lease.conn
        if self.deferrable or conn is None or conn._top_xact is not None:
            return await super()._start_transaction()  # type: ignore[no-untyped-call,no-any-return]
        try:
            # The connector's BEGIN travels with the first statement.
            mode = (self.readonly, self.isolation_level, None)
            await self.lease.call(self._connector.begin, *mode)
            self._transaction = _Transaction(self.lease, self._connector)
        except Exception as error:
            self._handle_exception(error)


class Dialect(base.PGDialect_asyncpg):
    """Keeps what SQLAlchemy would keep for each connection, as those now last one checkout."""

    supports_statement_cache = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self.statements = PrivateStatements()
        self.schema_loaded_for: float = self._invalidate_schema_cache_asof

    def on_connect(self) -> Callable[[Any], None]:
        set_codecs = super().on_connect()  # type: ignore[no-untyped-call]
        codecs = self.statements.codecs

        async def note(typename: str, **options: Any) -> None:
            codecs[typename] = options

        def learn_codecs(_: object) -> None:
            if not codecs:
                set_codecs(SimpleNamespace(_connection=SimpleNamespace(set_type_codec=note)))

        return learn_codecs

    def adapt(self, pool: Any, lease: Any, handle: Any) -> Borrowed:
        """Wrap a borrowed connection for SQLAlchemy."""
        return _Connection(self, pool, lease, handle)
