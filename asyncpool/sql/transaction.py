"""Leases that write: the write turn where there is one, and `Pool.transaction`."""

from __future__ import annotations

import re
from asyncio import current_task
from collections.abc import Awaitable, Callable, Mapping
from types import TracebackType
from typing import Any, Generic

from asyncpool.base.connector import Conn, SqlConnector
from asyncpool.base.errors import ConfigError, PoolError, UncommittedWork
from asyncpool.core.cleanup import Cleaning
from asyncpool.core.lease import Lease, Result
from asyncpool.sql.write_queue import write_lock_of

_ISOLATION_LEVELS = ("read_uncommitted", "read_committed", "repeatable_read", "serializable")


class WriterLease(Lease[Conn]):
    """A lease that first waits for the write turn, and keeps it until it has been rolled back."""

    __slots__ = ("_asked_at", "_budget")

    async def __aenter__(self) -> Conn:
        engine, turn = self.engine, self.engine.turn
        assert turn is not None
        engine.require_open()
        if self.task is not None:
            raise PoolError("each transaction() gives one lease; call it again for another")
        self._asked_at, self._budget = engine.clock.now(), self.timeout
        try:
            if turn.holder is None:
                turn.holder = self
            else:
                await self._wait_for_turn()
            return await super().__aenter__()
        except BaseException:
            turn.give_up(self)
            raise

    async def _wait_for_turn(self) -> None:
        engine = self.engine
        assert engine.turn is not None
        self.task, self.since = current_task(), engine.clock.now()
        engine.admission.admit_writer(self, self.timeout, engine.turn)
        if (lock := write_lock_of(engine.connector)) is not None:
            for loan in engine.bag.loans():
                if loan.task is self.task and loan.conn is not None:
                    lock.refuse_if_held_by(loan.conn)
        if engine.housekeeper.has_overdue:
            engine.housekeeper.alarm.ring_by(self.since)
        await self.future
        waited = engine.clock.now() - self.since
        engine.counters.request_time += waited
        self.task = None
        self.timeout = self.timeout and max(self.timeout - waited, 0)

    async def start_writing(
        self, operation: Callable[..., Awaitable[Result]], *args: Any
    ) -> Result:
        """Like `call`, with what is left of the budget to wait for a writer outside the line."""
        lock, conn = write_lock_of(self.engine.connector), self.conn
        if lock is None or conn is None:
            return await self.call(operation, *args)
        lock.set_patience(conn, self._check_patience)
        try:
            return await self.call(operation, *args)
        finally:
            lock.set_patience(conn, None)

    def _check_patience(self, refusal: BaseException) -> None:
        if self._budget is not None and self.engine.clock.now() >= self._asked_at + self._budget:
            self.since, lent_at = self._asked_at, self.since
            error = self.engine.admission.timed_out(
                self, "another process, or a connection from acquire(), holds the write lock"
            )
            self.since = lent_at
            raise error from refusal

    def _end(self, audit: bool = False) -> Cleaning | None:
        if self.entry is None:
            return None
        cleaning = super()._end(audit=audit)
        if cleaning is None:
            self._pass_turn()
        else:
            cleaning.when_done.append(self._pass_turn)
        return cleaning

    def revoke(self, why: str) -> None:
        super().revoke(why)
        self._pass_turn()

    def _pass_turn(self, _: object = None) -> None:
        assert self.engine.turn is not None
        self.engine.turn.give_up(self)


class Transaction(Generic[Conn]):
    """What `Pool.transaction` returns: commits if its block ends normally, else rolls back."""

    __slots__ = ("lease", "_connector", "_mode")

    def __init__(
        self,
        lease: Lease[Conn],
        connector: SqlConnector[Conn],
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
    ) -> None:
        self.lease = lease
        self._connector = connector
        if settings is not None and not isinstance(settings, Mapping):
            raise ConfigError(f"settings must map names to values; got a {type(settings).__name__}")
        self._mode = (readonly, None if isolation is None else _level(isolation), settings)

    async def __aenter__(self) -> Conn:
        lease = self.lease
        handle = await lease.__aenter__()
        call = lease.start_writing if type(lease) is WriterLease else lease.call
        try:
            await call(self._connector.begin, *self._mode)
        except BaseException as error:
            await lease.__aexit__(type(error), error, None)
            raise
        return handle

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        lease = self.lease
        # The rollback is left to the pool, so a cancelled block ends at once on any network.
        if kind is None:
            if lease.conn is None:
                why = lease.ending or "its connection was released inside the block"
                raise UncommittedWork(f"the transaction was rolled back: {why}")
            try:
                await lease.call(self._connector.commit)
            except BaseException as failure:
                await lease.__aexit__(type(failure), failure, None)
                raise
        await lease.__aexit__(kind, error, traceback)


def sql_connector(connector: object) -> SqlConnector[Any]:
    if not isinstance(connector, SqlConnector):
        raise PoolError(
            f"{type(connector).__name__} is not a SqlConnector, so its pool has no transaction(), "
            "execute() or fetch(); use acquire()"
        )
    return connector


def _level(isolation: str) -> str:
    level = re.sub(r"[\s-]+", "_", str(isolation).strip().lower())
    if level not in _ISOLATION_LEVELS:
        raise ConfigError(f"isolation must be one of {_ISOLATION_LEVELS}; got {isolation!r}")
    return level
