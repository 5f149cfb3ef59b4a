"""SQLAlchemy's asyncpg dialect, on borrowed connections."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import asyncpg
from sqlalchemy import URL
from sqlalchemy.dialects.postgresql.asyncpg import AsyncAdapt_asyncpg_connection, PGDialect_asyncpg

from asyncpool import Lease, Pool
from asyncpool.drivers.asyncpg.statements import PrivateStatements
from asyncpool.integrations.sqlalchemy.checkout import Checkout, LeasingDialect
from asyncpool.integrations.sqlalchemy.private import schema_changed_at


def engine_url(pool: Pool[Any]) -> URL:
    """Where the pool connects, for logs and traces. Of several hosts, this names the first."""
    connector: Any = pool.connector
    arguments = pool.config.connect_args
    address = connector._factory.address(arguments if isinstance(arguments, Mapping) else {})
    return URL.create("postgresql+asyncpool", **address)


class _Transaction:
    """The pool's own kind of transaction, whose BEGIN travels with the first statement."""

    __slots__ = ("_lease", "_connector", "_mode")

    def __init__(self, lease: Lease[Any], connector: Any, *mode: object) -> None:
        self._lease = lease
        self._connector = connector
        self._mode = mode

    async def start(self) -> None:
        await self._lease.call(self._connector.begin, *self._mode)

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


class _DriverConnection:
    """What SQLAlchemy takes for an asyncpg connection: the handle, with the engine's statements."""

    __slots__ = ("_dialect", "_lease", "_handle", "_connector")

    def __init__(self, dialect: Dialect, lease: Lease[Any], handle: Any) -> None:
        self._dialect = dialect
        self._lease = lease
        self._handle = handle
        self._connector = dialect.source.connector

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def transaction(
        self, *, isolation: str | None = None, readonly: bool = False, deferrable: bool = False
    ) -> Any:
        if deferrable or self._handle.is_in_transaction():
            return self._handle.transaction(
                isolation=isolation, readonly=readonly, deferrable=deferrable
            )
        return _Transaction(self._lease, self._connector, readonly, isolation, None)

    async def prepare(self, sql: str, *, name: None = None) -> Any:
        dialect = self._dialect
        if dialect.schema_loaded_at != (changed_at := schema_changed_at(dialect)):
            await self._handle.reload_schema_state()  # on every connection of the pool
            dialect.schema_loaded_at = changed_at
        return await dialect.statements.prepare(self._handle, sql)

    async def executemany(self, sql: str, rows: Sequence[Any]) -> None:
        try:
            await (await self.prepare(sql)).executemany(rows)
        except asyncpg.InvalidCachedStatementError:
            if self._handle.is_in_transaction():
                raise
            # Nothing has run, so try again as asyncpg's own executemany does.
            await self._handle.reload_schema_state()
            await (await self.prepare(sql)).executemany(rows)


class _Connection(Checkout, AsyncAdapt_asyncpg_connection):
    pass


class Dialect(LeasingDialect, PGDialect_asyncpg):
    """Keeps what SQLAlchemy would keep for each connection, as those now last one checkout."""

    supports_statement_cache = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.statements = PrivateStatements()
        self.schema_loaded_at = schema_changed_at(self)

    def wrap(self, lease: Lease[Any], handle: Any) -> Checkout:
        driver = _DriverConnection(self, lease, handle)
        return _Connection(self.dbapi, driver, prepared_statement_cache_size=0)

    def on_connect(self) -> Callable[[Any], None]:
        """Record SQLAlchemy's codecs, which it would set for every borrower of the connection."""
        set_codecs = super().on_connect()
        codecs = self.statements.codecs

        async def record(typename: str, **options: Any) -> None:
            codecs[typename] = options

        def record_once(_: object) -> None:
            if not codecs:
                set_codecs(_Connection(self.dbapi, SimpleNamespace(set_type_codec=record)))

        return record_once
