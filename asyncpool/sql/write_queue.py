"""The queue of writers, for a database that allows one writer at a time."""

from __future__ import annotations

from asyncio import CancelledError, Future, current_task
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

from asyncpool.base.connector import Conn, SqlConnector, WriteLock, WriteLockNeeded
from asyncpool.base.errors import PoolError
from asyncpool.base.group_commit import Write
from asyncpool.core.bag.handoff import Handoff
from asyncpool.core.cleanup import Cleanup
from asyncpool.core.engine import Engine
from asyncpool.core.lease import Lease, Result
from asyncpool.sql.commits import report_commit
from asyncpool.sql.write_group import WriteGroups, wait_for_outcome


class WriteQueue:
    """Writers queue here before they borrow, so a waiting writer holds no connection."""

    def __init__(self, engine: Engine, lock: WriteLock[Any]) -> None:
        self._engine = engine
        self._state = state = engine.state
        self._admission = engine.admission
        self._lock = lock
        self.holder: Lease[Any] | None = None
        self.handoff: Handoff[Any] = Handoff(state.clock, state.counters, self._timed_out)
        driver = state.connector.group_commit if isinstance(state.connector, SqlConnector) else None
        self._groups = None if driver is None else WriteGroups(self, state, driver)
        state.lock_queue = self

    def new_lease(self, timeout: float | None, label: object, caller: FrameType) -> WriteLease[Any]:
        lease: WriteLease[Any] = WriteLease.new(self._engine.lender, timeout, label, caller)
        lease.queue, lease.statement, lease.write = self, None, None
        return lease

    async def run(
        self,
        operation: Callable[..., Awaitable[Result]],
        sql: str,
        args: object,
        writes: bool,
        caller: FrameType,
    ) -> Result:
        """Run one statement, which queues if it is known, or found, to write."""
        timeout = self._state.config.acquire_timeout
        if not (writes or self._lock.is_known_to_write(sql)):
            reader: Lease[Any] = Lease.new(self._engine.lender, timeout, None, caller)
            try:
                async with reader:
                    return await reader.call(operation, sql, args)
            except WriteLockNeeded:
                timeout = reader.time_left()
        writer = self.new_lease(timeout, None, caller)
        writer.statement, groups = (operation, sql, args), self._groups
        result: Result
        if self.holder is not None and (write := await self._wait_or_follow(writer)):
            result = write.outcome()
        else:
            async with writer:
                has_company = groups and (self.handoff.waiters or groups.had_followers)
                if groups and has_company and (write := await groups.lead(writer)):
                    result = write.outcome()
                else:
                    result = await self.start_writing(writer, operation, sql, args)
        report_commit()
        return result

    async def _wait_or_follow(self, lease: WriteLease[Any]) -> Write | None:
        """Become the holder, or else return the lease's write, which an earlier holder has done."""
        try:
            await self.enter(lease)
        except BaseException as error:
            self.leave(lease)
            if isinstance(error, CancelledError):
                await wait_for_outcome(lease)
            raise
        return lease.write if lease.write is not None and lease.write.is_done else None

    async def enter(self, lease: Lease[Any]) -> None:
        """Wait until `lease` is the holder, or its write is done. A holder must then `leave`."""
        self._engine.require_open()
        holder = self.holder
        if holder is None:
            self.holder = lease
            return
        lease.task, lease.since = current_task(), self._state.clock.now()
        if holder.entry is not None and holder.task is lease.task:
            raise self._admission.deadlock_error(
                f"the write at {lease.borrowed_at} would wait for its own task's transaction, "
                f"begun at {holder.borrowed_at}; use that transaction's connection"
            )
        for other in self._state.bag.lent.values():
            if other.task is lease.task and other.conn is not None:
                self._lock.raise_if_held_by(other.conn)
        self._admission.admit(lease, self.handoff)
        await lease.future
        lease.task = None  # it is yet to ask for a connection

    def leave(self, lease: Lease[Any]) -> None:
        """Stop waiting, or let the next writer in."""
        if self.holder is lease:
            self.holder = self.handoff.wake_oldest(self._state.clock.now())
        else:
            self.handoff.leave(lease)

    def wake_if_free(self) -> None:
        if self.holder is None:
            self.holder = self.handoff.wake_oldest(self._state.clock.now())

    async def start_writing(
        self, lease: Lease[Any], operation: Callable[..., Awaitable[Result]], *args: Any
    ) -> Result:
        """Make the holder's first call, which may wait for a writer from outside the queue."""

        def check_deadline(refusal: BaseException) -> None:
            if lease.time_left() == 0:
                cause = "another process, or a connection from acquire(), holds the write lock"
                raise self._admission.timeout_error(lease, cause) from refusal

        conn = lease.conn
        if conn is None:
            raise lease.released_error()
        self._lock.set_deadline_check(conn, check_deadline)
        try:
            return await lease.call(operation, *args)
        finally:
            self._lock.set_deadline_check(conn, None)

    def _timed_out(self, lease: Lease[Any]) -> PoolError:
        return self._admission.timeout_error(lease, "another writer still holds the write lock")


class WriteLease(Lease[Conn]):
    """A lease that first waits in the write queue, and holds it until it has been rolled back."""

    __slots__ = ("queue", "statement", "write", "group_settled")

    queue: WriteQueue
    # For a call of `Pool.execute` or its family. The first becomes the second if it meets others.
    statement: tuple[object, str, object] | None
    write: Write | None
    group_settled: Future[None]  # set once it has been taken as a follower

    async def __aenter__(self) -> Conn:
        if self.task is not None:
            raise PoolError("each transaction() gives one lease; call it again for another")
        try:
            if self.queue.holder is not self:
                await self.queue.enter(self)
            return await super().__aenter__()
        except BaseException:
            self.queue.leave(self)
            raise

    def stop_writing(self) -> None:
        """Let the next writer in, but keep the connection. No transaction may be open."""
        self.queue.leave(self)

    def end(self, audit: bool = False) -> Cleanup | None:
        if self.entry is None:
            return None
        cleanup = super().end(audit)
        if cleanup is None:
            self.queue.leave(self)
        else:
            cleanup.when_done.append(lambda: self.queue.leave(self))
        return cleanup

    def revoked(self, why: str, lost_transaction: bool) -> None:
        super().revoked(why, lost_transaction)
        self.queue.leave(self)
