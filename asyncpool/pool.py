"""The pool, as its users see it."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
)
from contextlib import AbstractAsyncContextManager
from sys import _getframe
from types import FrameType
from typing import Any, Generic, Self, Unpack

from asyncpool.base.config import POOL_DEFAULT, Config, Options, Seconds, build_config
from asyncpool.base.connector import Conn, Connector, SqlConnector
from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.base.events import Listener, check_listener
from asyncpool.base.handle import Handle, lease_of
from asyncpool.base.parsing import parse_mapping, parse_max_lag, parse_seconds
from asyncpool.base.stats import CloseReason, Counters, Health, Holder, PoolStats
from asyncpool.core.engine import Engine
from asyncpool.core.health import check_health
from asyncpool.core.lease import Lease, Result
from asyncpool.core.state import State
from asyncpool.sql import engines
from asyncpool.sql.commits import ReportingLease, on_commit
from asyncpool.sql.join import JoiningTransaction
from asyncpool.sql.listen import Channels, Notification
from asyncpool.sql.lock import Locks
from asyncpool.sql.reader import Reader, ReadSource
from asyncpool.sql.reads import Reads
from asyncpool.sql.replicas.engine import EngineWithReplicas
from asyncpool.sql.replicas.transaction import RoutedTransaction
from asyncpool.sql.retry import TransactionOptions, run_with_retries
from asyncpool.sql.transaction import OpenTransactions, Transaction
from asyncpool.sql.write_queue import WriteQueue

_new_lease, _new_reporting_lease = Lease.new, ReportingLease.new


class Pool(Generic[Conn]):
    """A pool of connections for one event loop. Make one with `create_pool`."""

    # These are replaced together, each time the pool is opened again.
    _engine: Engine
    _state: State
    _sql: SqlConnector[Conn] | None  # the connector, if it is one; `isinstance` is slow on an ABC
    _write_queue: WriteQueue | None
    _read_source: ReadSource
    _channels: Channels
    _locks: Locks

    def __init__(self, connector: Connector[Conn], **options: Unpack[Options]) -> None:
        config = build_config({**connector.pool_options, **options})
        connector.configure(config)
        self._install(engines.first(config, connector))
        self._transactions: OpenTransactions = {}
        _pools.add(self)

    @property
    def config(self) -> Config:
        """The options in force."""
        return self._state.config

    @property
    def connector(self) -> Connector[Conn]:
        """The connector that makes this pool's connections."""
        return self._state.connector

    @property
    def is_open(self) -> bool:
        """Whether the pool has been opened and has not begun to close."""
        return self._engine.is_open

    @property
    def is_closed(self) -> bool:
        """Whether the pool is closing or closed. One that was never opened is neither."""
        return self._state.stopping

    @property
    def connect_error(self) -> BaseException | None:
        """Why the last connect failed, or None if it worked."""
        return self._state.connect_error

    async def open(self) -> Self:
        """Start the pool on the running loop, and wait for a connection as `open_timeout` says."""
        engine = self._engine
        if self.is_closed or engine.has_lost_its_loop:
            await self.close()
            if self._engine is engine:
                self._renew()
        await engines.start(self._engine)
        return self

    async def close(self) -> None:
        """Fail the waiters, give borrowers `close_timeout` to finish, and close every connection.

        If this is cancelled, the pool is terminated.
        """
        engine = self._engine
        if not engine.started or engine.has_lost_its_loop:
            self.terminate()
        elif not self.is_closed or engines.has_connections(engine):
            engine.lender.require_own_loop()
            await engine.close()

    def terminate(self) -> None:
        """Drop every connection now, lent or not."""
        engines.terminate(self._engine)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    # Borrowing

    def acquire(self, *, timeout: Seconds = POOL_DEFAULT, label: object = None) -> Lease[Conn]:
        """Borrow a connection, with `async with` or with `await`.

        `timeout` overrides `acquire_timeout`. `label` names the borrower in diagnoses.
        """
        limit = self._state.config.acquire_timeout if timeout is POOL_DEFAULT else _limit(timeout)
        new = _new_lease if on_commit.get() is None else _new_reporting_lease
        return new(self._engine.lender, limit, label, _getframe(1))

    async def release(self, conn: Conn) -> None:
        """Give back a connection from `await pool.acquire()`. Doing so twice is harmless."""
        await self.lease_of(conn).release_and_wait()

    def transaction(
        self,
        *,
        readonly: bool | None = None,
        isolation: str | None = None,
        deferrable: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        join: bool = False,
        max_lag: Seconds = 0,
        timeout: Seconds = POOL_DEFAULT,
        label: object = None,
    ) -> Transaction[Conn]:
        """Borrow a connection inside a transaction, which commits if the block ends normally.

        `settings` hold for this transaction alone. `timeout` and `label` are as in `acquire`.
        With `join`, the block is a savepoint in the current task's transaction, if it has one.
        `max_lag` is how stale a replica may be, for one that is `readonly`.
        """
        lease = self.new_lease(timeout, label, _getframe(1), writes=not readonly)
        lag = 0 if max_lag == 0 else parse_max_lag(max_lag, readonly)
        kind, connector = JoiningTransaction if join else Transaction, self._sql_connector()
        if readonly and isinstance(self._engine, EngineWithReplicas):
            return RoutedTransaction(
                lease, connector, self._transactions, readonly, isolation, deferrable, settings
            ).routed_by(self._engine.router, lag, join)
        return kind(lease, connector, self._transactions, readonly, isolation, deferrable, settings)

    def run_transaction(
        self,
        work: Callable[[Conn], Awaitable[Result]],
        *,
        retry_for: Seconds = POOL_DEFAULT,
        **options: Unpack[TransactionOptions],
    ) -> Coroutine[Any, Any, Result]:
        """Await `work(conn)` in a `transaction(**options)`, and return its result.

        It is repeated after a serialization failure, a deadlock, or a connection that was lost
        before COMMIT was sent, for `retry_for` seconds: by default 10, or `timeout` if less.
        """
        new_transaction = functools.partial(self.transaction, **options)
        return run_with_retries(new_transaction, work, retry_for, _getframe(1))

    async def execute(self, sql: str, *args: Any) -> Any:
        """Run and commit one statement. Returns the driver's status or row count."""
        return await self._run(self._sql_connector().execute, sql, args, writes=True)

    async def executemany(self, sql: str, rows: Iterable[Any]) -> None:
        """Run a statement for each row of arguments, and commit all of them or none."""
        await self._run(self._sql_connector().executemany, sql, rows, writes=True)

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        """Run and commit one statement, and return its rows."""
        rows: list[Any] = await self._run(self._sql_connector().fetch, sql, args)
        return rows

    async def fetchrow(self, sql: str, *args: Any) -> Any:
        """Run and commit one statement, and return its first row or None."""
        return await self._run(self._sql_connector().fetchrow, sql, args)

    async def fetchval(self, sql: str, *args: Any) -> Any:
        """Run and commit one statement, and return the first column of its first row or None."""
        return await self._run(self._sql_connector().fetchval, sql, args)

    def reader(self, settings: Mapping[str, Any] | None = None, max_lag: Seconds = 0) -> Reader:
        """Make a `Reader`, for single statements that only read. This does no I/O.

        `settings` hold for each of its reads alone. `max_lag` is how stale a replica may be.
        """
        self._sql_connector()
        if settings is not None:
            settings = dict(parse_mapping("settings", settings)) or None
        return Reader(self, settings, 0 if max_lag == 0 else parse_max_lag(max_lag))

    def listen(
        self, *channels: str, buffer: int = 1000
    ) -> AbstractAsyncContextManager[AsyncIterator[Notification]]:
        """Receive PostgreSQL's notifications on `channels` until the block ends.

        A payload of None follows a reconnect, or stands for those that did not fit in `buffer`.
        """
        return self._channels.listen(channels, buffer, _getframe(1))

    def lock(self, name: str, *, timeout: Seconds = None) -> AbstractAsyncContextManager[None]:
        """Hold a lock for a block, against every task and process that uses this database.

        Raises `TimeoutError` after `timeout`. If the lock is lost, the block is cancelled and
        raises `LockLost`.
        """
        return self._locks.lock(name, timeout, _getframe(1))

    # Watching

    def stats(self) -> PoolStats:
        """Take a snapshot of the gauges and totals. Safe to call from any thread."""
        return engines.stats(self._engine)

    def holders(self) -> list[Holder]:
        """List who holds each lent connection and where they are now, the longest held first."""
        return engines.holders(self._engine)

    async def health(self, *, timeout: Seconds = 2) -> Health:
        """Find out, within `timeout`, whether the pool can give a working connection."""
        return await check_health(self._engine, _limit(timeout))

    def add_listener(self, listener: Listener) -> None:
        """Start telling `listener` of this pool's events."""
        check_listener(listener)
        self._set_listeners((*self._state.events.listeners, listener))

    def remove_listener(self, listener: Listener) -> None:
        """Stop telling `listener` of this pool's events."""
        self._set_listeners(tuple(it for it in self._state.events.listeners if it is not listener))

    def _set_listeners(self, listeners: tuple[Listener, ...]) -> None:
        for engine in engines.with_replicas(self._engine):
            engine.state.events.listeners = listeners
            engine.lender.refresh()

    def __repr__(self) -> str:
        stats = self.stats()
        state = f"{stats.in_use} in use, {stats.idle} idle, {stats.waiting} waiting"
        return f"<Pool {stats.name}: {state if self.is_open else 'closed'}>"

    # Controlling

    def suspend(self) -> None:
        """Stop lending and connecting. Borrowers wait, each until its own deadline."""
        self._engine.set_paused(True)

    def resume(self) -> None:
        """Lend again after `suspend`."""
        self._engine.set_paused(False)

    def evict(self, conn: Conn) -> None:
        """Have a borrowed connection closed and replaced when it is released."""
        self.lease_of(conn).evict()

    async def expire_connections(self) -> None:
        """Replace every connection: the idle ones now, the lent ones as they come back."""
        self._engine.require_open()
        for engine in engines.with_replicas(self._engine):
            engine.lifecycle.retire_all(CloseReason.EXPIRED)

    async def check_connections(self) -> None:
        """Ping the idle connections now and wait for that, and the lent ones as they come back."""
        engine, checking = self._engine, self._state.bag.checking
        engine.require_open()
        for each in engines.with_replicas(engine):  # nobody waits for a replica
            each.lifecycle.check_all()
        pings = set(checking.items())
        await engine.until(lambda: pings.isdisjoint(checking.items()), None)

    def reconfigure(self, **options: Unpack[Options]) -> None:
        """Change options, with effect at once. If one is refused, none is changed.

        New `connect_args`, `settings`, `init` or `reset` replace every connection.
        """
        config = self.config.changed(options)
        for fixed in ("name", "pgbouncer", "replicas"):
            if getattr(config, fixed) != getattr(self.config, fixed):
                raise ConfigError(f"{fixed} cannot be changed once the pool has been created")
        self._engine.reconfigure(config)

    # For code that builds on the pool, as `compat`, `testing` and the integrations do

    def new_lease(
        self,
        timeout: Seconds,
        label: object,
        caller: FrameType,
        *,
        writes: bool = False,
        kind: type[Lease[Conn]] = Lease,
    ) -> Lease[Conn]:
        """`acquire` on behalf of `caller`. One that `writes` joins the write queue, if any."""
        limit = self._state.config.acquire_timeout if timeout is POOL_DEFAULT else _limit(timeout)
        if writes and self._write_queue is not None:
            return self._write_queue.new_lease(limit, label, caller)
        return kind.new(self._engine.lender, limit, label, caller)

    def lease_of(self, conn: object) -> Lease[Conn]:
        """The lease of a connection that was borrowed from this pool."""
        lease = lease_of(conn) if isinstance(conn, Handle) else None
        if isinstance(lease, Lease):
            if lease.is_from(self._engine.lender):
                return lease
            if any(lease.is_from(engine.lender) for engine in engines.with_replicas(self._engine)):
                return lease
        raise PoolError(f"this {type(conn).__name__} was not borrowed from {self.config.name}")

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        """Wait for `condition`, which is tried after each connect, ping, reset and close.

        This also returns once `timeout` has passed or the pool is not open.
        """
        engine = self._engine
        await engine.until(lambda: not engine.is_open or condition(), timeout)

    @contextlib.asynccontextmanager
    async def served_by(self, connector: Connector[Any], config: Config) -> AsyncIterator[None]:
        """Lend another connector's connections until the block ends."""
        connector.configure(config)
        own = self._engine, self._state, self._sql, self._write_queue, self._read_source
        self._install(Engine(config, connector, Counters(), self._state.events), is_own=False)
        try:
            async with self:
                yield
        finally:
            self._engine, self._state, self._sql, self._write_queue, self._read_source = own

    def _sql_connector(self) -> SqlConnector[Conn]:
        if self._sql is None:
            raise PoolError(
                f"{type(self.connector).__name__} is not a SqlConnector, so its pool has no "
                "transaction(), execute() or fetch(); use acquire()"
            )
        return self._sql

    async def _run(
        self, operation: Callable[..., Awaitable[Any]], sql: str, args: object, writes: bool = False
    ) -> Any:
        # Run as a task of its own, a shortcut has no caller but the loop, or none at all.
        shortcut = _getframe(1)
        caller = shortcut.f_back or shortcut
        if self._write_queue is not None:
            return await self._write_queue.run(operation, sql, args, writes, caller)
        timeout = self._state.config.acquire_timeout
        new = _new_lease if on_commit.get() is None else _new_reporting_lease
        lease: Lease[Conn] = new(self._engine.lender, timeout, None, caller)
        async with lease:
            return await lease.call(operation, sql, args)

    def _install(self, engine: Engine, *, is_own: bool = True) -> None:
        self._engine, self._state = engine, engine.state
        connector = engine.state.connector
        self._sql = connector if isinstance(connector, SqlConnector) else None
        lock = None if self._sql is None else self._sql.write_lock
        self._write_queue = None if lock is None else WriteQueue(engine, lock)
        router = engine.router if isinstance(engine, EngineWithReplicas) else None
        self._read_source = router or Reads(engine)
        if is_own:  # another connector's connections may all share one session
            self._channels, self._locks = Channels(engine), Locks(engine)

    def _renew(self) -> None:
        self._install(engines.successor(self._engine), is_own=self._locks.engine is self._engine)

    def _restart_after_fork(self) -> None:
        inherited = self._engine
        if inherited.started:
            self._renew()
            self._transactions = {}
            engines.leave_to_parent(inherited, self._engine)


def _limit(timeout: Seconds) -> float | None:
    return parse_seconds("timeout", timeout)


def _after_fork() -> None:
    for pool in _pools:
        pool._restart_after_fork()


_pools: weakref.WeakSet[Pool[Any]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
