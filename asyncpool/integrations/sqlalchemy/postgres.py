"""SQLAlchemy's asyncpg dialect, on borrowed connections."""

# SQLAlchemy has no annotations for its asyncpg adapter.
# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

from sqlalchemy import URL
from sqlalchemy.dialects.postgresql import asyncpg as base

from asyncpool import Lease, Pool
from asyncpool.base.handle import bind
from asyncpool.drivers.asyncpg import AsyncpgConnector
from asyncpool.drivers.asyncpg.private import Connection
from asyncpool.drivers.asyncpg.setup import Setup
from asyncpool.drivers.asyncpg.statements import Columns, PrivateStatements
from asyncpool.integrations.sqlalchemy.checkout import Checkout, LeasingDialect
from asyncpool.integrations.sqlalchemy.private import (
    forget_transaction,
    schema_changed_at,
    transaction_of,
)


def engine_url(pool: Pool[Any]) -> URL:
    """Where the pool connects, for logs and traces. Of several hosts, this names the first."""
    given = pool.config.connect_args
    address = _connector(pool).address(given if isinstance(given, Mapping) else {})
    return URL.create("postgresql+asyncpool", **address)


def _connector(pool: Pool[Any]) -> AsyncpgConnector:
    assert isinstance(pool.connector, AsyncpgConnector)
    return pool.connector


class _Query(NamedTuple):
    """SQLAlchemy's cursors pass this to `prepare` unread, in place of the SQL."""

    sql: str
    args: Sequence[Any]
    is_streamed: bool


@dataclass(slots=True)
class _Result:
    """What SQLAlchemy takes for a prepared statement. It has run already.

    The driver may prepare a statement anew after a migration, so only then are its columns known.
    """

    _columns: Columns
    _rows: Any  # a cursor, if they are streamed
    _status: bytes | None = None

    def get_attributes(self) -> Columns:
        return self._columns

    def get_statusmsg(self) -> str:
        return (self._status or b"").decode()

    async def fetch(self, *args: Any) -> Any:
        return self._rows

    cursor = fetch


@dataclass(slots=True)
class _Transaction:
    """The pool's own kind of transaction, whose BEGIN travels with the first statement."""

    _lease: Lease[Any]
    _connector: AsyncpgConnector
    _readonly: bool
    _isolation: str | None

    async def start(self) -> None:
        await self._lease.call(self._connector.begin, self._readonly, self._isolation, None)

    async def commit(self) -> None:
        await self._lease.call(self._connector.commit)

    async def rollback(self) -> None:
        if self._lease.conn is not None:  # else the pool has taken it back, and rolled back
            await self._lease.call(self._connector.rollback_transaction)


@dataclass(slots=True, eq=False, repr=False)
class _DriverConnection:
    """What SQLAlchemy takes for an asyncpg connection: the handle, with the engine's statements."""

    _dialect: Dialect
    _lease: Lease[Any]
    _connector: AsyncpgConnector
    _handle: Any
    #: Whether the engine's listeners are running, on a session of their own (not in a test's).
    is_in_setup: bool
    setup: Setup | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.public_handle(), name)

    def public_handle(self) -> Any:
        if not self.is_in_setup:
            return self._handle
        handle_type: Any = type(self._handle)
        handle = _setup_handle_type(handle_type)()
        bind(handle, self._lease)
        object.__setattr__(handle, "_driver", self)
        return handle

    async def set_up(self, operation: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Call a method of `Setup`."""
        await self._reload_if_changed()
        if self.setup is None:
            self.setup = Setup()
        return await self._lease.call(functools.partial(operation, self.setup), *args)

    def transaction(self, *, readonly: bool = False, isolation: Any = None, **mode: Any) -> Any:
        conn = self._lease.conn
        if mode.get("deferrable") or conn is None or conn.is_in_transaction():
            return self._handle.transaction(readonly=readonly, isolation=isolation, **mode)
        return _Transaction(self._lease, self._connector, readonly, isolation)

    async def prepare(self, query: _Query | str, **options: Any) -> Any:
        if isinstance(query, str):  # not from a cursor
            return await self._handle.prepare(query, **options)
        statements, (sql, args, is_streamed) = self._dialect.statements, query
        if is_streamed:
            columns, cursor = await self._run(statements.open_cursor, sql, args)
            fetch = functools.partial(self._run, statements.fetch, columns, cursor)
            return _Result(columns, SimpleNamespace(fetch=fetch))
        if self.is_in_setup and not args and Setup.takes(sql):
            await self.set_up(Setup.run, sql)
            return _Result((), [])
        return _Result(*await self._run(statements.execute, sql, args))

    async def executemany(self, sql: str, rows: Sequence[Any]) -> None:
        await self._run(self._dialect.statements.executemany, sql, rows)

    def _run(self, operation: Callable[..., Awaitable[Any]], *args: Any) -> Awaitable[Any]:
        dialect = self._dialect
        if dialect.schema_loaded_at != schema_changed_at(dialect):
            return self._reload_and_run(operation, *args)
        return self._lease.call(self._connector.run, operation, *args)

    async def _reload_and_run(self, *call: Any) -> Any:
        await self._reload_if_changed()
        return await self._run(*call)

    async def _reload_if_changed(self) -> None:
        dialect, changed_at = self._dialect, schema_changed_at(self._dialect)
        if dialect.schema_loaded_at != changed_at:
            await self._handle.reload_schema_state()  # on every connection of the pool
            dialect.schema_loaded_at = changed_at


@functools.cache
def _setup_handle_type(handle_type: Any) -> Any:
    def codec_method(name: str) -> Any:
        async def method(self: Any, typename: str, **options: Any) -> None:
            if not self._driver.is_in_setup:
                return await getattr(handle_type, name)(self, typename, **options)  # type: ignore[no-any-return]
            await self._driver.set_up(Setup.set_codec, name, typename, options)

        return method

    class SetupHandle(handle_type):  # type: ignore[misc]
        """The handle that listeners get, whose codecs and SETs go through `Setup`."""

        __slots__ = ("_driver",)

        set_type_codec = codec_method("set_type_codec")
        set_builtin_type_codec = codec_method("set_builtin_type_codec")

        async def execute(self, query: str, *args: Any, **options: Any) -> Any:
            if self._driver.is_in_setup and not (args or options) and Setup.takes(query):
                return await self._driver.set_up(Setup.run, query)
            return await super().execute(query, *args, **options)

    return SetupHandle


class _Cursor(base.AsyncAdapt_asyncpg_cursor):
    __slots__ = ()

    def execute(self, operation: str, parameters: Any = None) -> None:
        super().execute(_Query(operation, parameters or (), False))


class _StreamingCursor(base.AsyncAdapt_asyncpg_ss_cursor):
    __slots__ = ()

    def execute(self, operation: str, parameters: Any = None) -> None:
        super().execute(_Query(operation, parameters or (), True))


class _Connection(Checkout, base.AsyncAdapt_asyncpg_connection):
    driver: _DriverConnection

    @property
    def driver_connection(self) -> Any:
        return self.driver.public_handle()

    def finish_setup(self) -> None:
        self.driver.is_in_setup = False

    def is_idle(self) -> bool:
        return transaction_of(self) is None

    def defer_rollback(self) -> Callable[[], None] | None:
        conn = self._own_transaction_on()
        # The caller's next step may be on another connection, and must not meet these locks.
        if conn is None or conn.session.runner.may_hold_locks:
            return None
        if not conn.session.try_rollback():
            return None
        forget_transaction(self)
        return conn.session.pipeline.send_rollback

    def rollback(self) -> None:
        if self.is_idle():
            return
        send = self.defer_rollback()
        if send is None:
            super().rollback()
        else:
            send()

    def commit(self) -> None:
        setup = self.driver.setup if self.driver.is_in_setup else None
        if setup and (conn := self._own_transaction_on()) and setup.try_commit(conn):
            forget_transaction(self)
        super().commit()

    def close(self) -> None:
        if self.driver.setup and self.lease.conn is not None and not self.lease.in_flight:
            self.driver.setup.remove_codecs(self.lease.conn)
        super().close()

    def _own_transaction_on(self) -> Connection | None:
        """The driver's connection, if it is free and its transaction is a `_Transaction`."""
        conn = self.lease.conn
        is_own = isinstance(transaction_of(self), _Transaction) and isinstance(conn, Connection)
        return conn if is_own and not self.lease.in_flight else None

    def cursor(self, server_side: bool = False) -> Any:
        return _StreamingCursor(self) if server_side else _Cursor(self)


class Dialect(LeasingDialect, base.PGDialect_asyncpg):
    """Keeps what SQLAlchemy would keep for each connection, as those now last one checkout."""

    supports_statement_cache = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.statements = PrivateStatements()
        self.schema_loaded_at = schema_changed_at(self)

    def wrap(self, lease: Lease[Any], handle: Any) -> Checkout:
        if not self.statements.codecs:
            # Record SQLAlchemy's codecs, which it would set for every borrower of the connection.
            recorder = SimpleNamespace(set_type_codec=self._record_codec)
            super().on_connect()(base.AsyncAdapt_asyncpg_connection(self.dbapi, recorder))
        is_real = isinstance(lease.conn, Connection)
        driver = _DriverConnection(self, lease, _connector(self.source), handle, is_real)
        checkout = _Connection(self.dbapi, driver, prepared_statement_cache_size=0)
        checkout.driver = driver
        return checkout

    def on_connect(self) -> None:
        return None

    async def _record_codec(self, typename: str, **options: Any) -> None:
        self.statements.codecs[typename] = options
