"""One acquire and its release."""

from __future__ import annotations

import asyncio
import sys
import types
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator
from types import CodeType, FrameType, TracebackType
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

from asyncpool.base.connector import Conn
from asyncpool.base.errors import ConnectionReleased, PoolError, UncommittedWork
from asyncpool.base.handle import bind
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.cleanup import Cleanup
from asyncpool.core.diagnosis import place_of
from asyncpool.core.lender import Lender

Result = TypeVar("Result")

# A lease that failed waits this long for its rollback. On a working network its locks are then
# free when the block ends, even if the loop stops there; on a silent one the delay is short.
CLEANUP_WAIT = 0.2
_ADVICE = (
    "Whatever outlives that block (a child task, a stream, a background job) must borrow its own "
    "with `async with pool.acquire()`"
)


def _finished_generator() -> Coroutine[Any, Any, None]:
    @types.coroutine
    def nothing() -> Generator[None, None, None]:
        yield

    generator = nothing()
    generator.close()
    return cast("Coroutine[Any, Any, None]", generator)


# A finished generator can be awaited any number of times, for less than a new coroutine costs.
_DONE = _finished_generator()


class Lease(Generic[Conn]):
    """What `Pool.acquire` returns: use it in `async with`, or await it and release by hand."""

    __slots__ = (
        *("_lender", "timeout", "label", "advice", "_code", "_offset", "is_scoped"),
        *("task", "asked_at", "since", "entry", "conn", "used", "in_flight", "is_reported"),
        *("_has_failed", "_cleanup", "revoked_for", "_lost_transaction", "_handle_watch"),
        *("is_broken", "future", "deadline", "timer", "place"),
    )

    #: Kept by the pool itself: it is never a leak or overdue, and `close` does not wait for it.
    is_dedicated: ClassVar[bool] = False

    _lender: Lender
    timeout: float | None
    label: object
    advice: str  # ends the error that the handle raises once it is released
    _code: CodeType  # with `_offset`, where it was borrowed; the line is worked out on demand
    _offset: int
    is_scoped: bool  # in an `async with`, so its own task is sure to be the one that returns it

    task: Any  # None until it asks; its name alone, once the task is found to have finished
    asked_at: float | None  # set only if it had to wait
    since: float  # when it asked, and later when it was served
    entry: Entry | None
    conn: Any  # the entry's connection; None makes every proxy of this lease raise
    used: bool
    in_flight: int
    is_reported: bool  # as a possible leak
    _has_failed: bool  # a call on the connection raised
    is_broken: bool  # and showed that it is lost
    _cleanup: Cleanup | None  # set if it ended with calls in flight
    revoked_for: str | None  # why the pool took the connection, if it did
    _lost_transaction: bool  # set with `revoked_for`
    _handle_watch: object

    # Set only while it waits.
    future: asyncio.Future[None]
    deadline: float
    timer: asyncio.TimerHandle | None
    place: float  # among the waiters of a whole group

    @classmethod
    def new(cls, lender: Lender, timeout: float | None, label: object, caller: FrameType) -> Self:
        """For the pool, in place of `__init__`, which CPython calls more slowly."""
        lease = cls()
        lease._lender = lender
        lease.timeout = timeout
        lease.label = label
        lease.advice = _ADVICE
        lease._code = caller.f_code
        lease._offset = caller.f_lasti
        lease.is_scoped = True
        lease.task = lease.asked_at = lease.entry = lease.conn = None
        lease._cleanup = lease.revoked_for = None
        lease.used = lease.is_reported = lease._has_failed = lease.is_broken = False
        lease.in_flight = 0
        return lease

    def copy_for(self, lender: Lender, timeout: float | None) -> Self:
        """The same request, not yet made, to another pool."""
        lease = self.new(lender, timeout, self.label, sys._getframe())
        lease.advice, lease._code, lease._offset = self.advice, self._code, self._offset
        return lease

    def borrowed_by(self, caller: FrameType) -> Self:
        """For wrappers: report `caller`, not the wrapper, as the place that borrowed."""
        self._code, self._offset = caller.f_code, caller.f_lasti
        return self

    @property
    def borrowed_at(self) -> str:
        """The place that borrowed, like `orders.py:41`."""
        lines = (line for start, end, line in self._code.co_lines() if start <= self._offset < end)
        return place_of(self._code, next(lines, None))

    @property
    def waited(self) -> float:
        """How long it took to get the connection."""
        return 0.0 if self.asked_at is None else self.since - self.asked_at

    @property
    def is_outdated(self) -> bool:
        """Whether the pool has replaced its connections since this one was made."""
        return self.entry is not None and self._lender.is_outdated(self.entry)

    def time_left(self) -> float | None:
        """What remains of the acquire timeout, or None if there is no limit."""
        spent = self._lender.now() - self.since + self.waited
        return self.timeout and max(self.timeout - spent, 0)

    def __await__(self) -> Generator[Any, None, Conn]:
        self.is_scoped = False
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Conn:
        lender = self._lender
        if self.task is not None:
            raise PoolError("each acquire() gives one lease; call it again for another")
        if not lender.borrow(self):
            try:
                await self.future
            except BaseException:
                # A cancelled waiter may have been served already. If so, it passes that on.
                lender.leave_queue(self)
                self.release()
                raise
            finally:
                del self.future
        entry = self.entry
        if entry is None:
            lender.require_open()
            raise self.released_error()

        handle: Any = entry.handle_type()
        bind(handle, self)
        if lender.has_acquire_work and (setup := lender.report_acquire(self)) is not None:
            await lender.run_setup(self, setup, handle)
        if not self.is_scoped:
            self._handle_watch = weakref.ref(handle, self._handle_dropped)
        return handle  # type: ignore[no-any-return]

    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        if kind is GeneratorExit:
            self.end_from_any_thread()
        elif kind is None and self.used and self._has_open_transaction():
            return self._end_with_audit()
        elif (cleanup := self.end()) is not None and (kind is not None or self._has_failed):
            return cleanup.wait(CLEANUP_WAIT)
        return _DONE

    def release(self) -> Cleanup | None:
        """Give the connection back, and log any writes that this loses. It may be called twice."""
        if self.entry is None:
            return None
        self._lender.require_own_loop()
        self._handle_watch = None
        audit = self.used and self._has_open_transaction()
        cleanup = self.end(audit)
        if cleanup is not None and audit:
            self._lender.warn_of_lost_work(self, cleanup)
        return cleanup

    async def release_and_wait(self) -> None:
        """`release`, with the short wait for the rollback that a block has after a failure."""
        cleanup = self.release()
        if cleanup is not None and (cleanup.lost_work or self._has_failed):
            await cleanup.wait(CLEANUP_WAIT)

    def close(self) -> None:
        """For handles: `release`, or stop a call that is running, as closing a connection does."""
        if self.in_flight and self.entry is not None:
            self._lender.require_own_loop()
            self._lender.interrupt(self.entry)
        self.release()

    def end(self, audit: bool = False) -> Cleanup | None:
        """Invalidate the handle and give the connection back, rolling back without a word.

        This never awaits, so it cannot be cancelled. It returns any work that still goes on.
        """
        entry = self.entry
        if entry is None:
            return None
        self.entry = self.conn = None
        if not self.in_flight:
            return self._lender.give_back(self, entry, audit)
        self._cleanup = self._lender.give_back(self, entry, audit)
        return self._cleanup

    def _has_open_transaction(self) -> bool:
        if self.conn is None:
            return self.revoked_for is not None and self._lost_transaction
        try:
            return self._lender.in_transaction(self.conn)
        except Exception:
            return True

    async def _end_with_audit(self) -> None:
        if self.revoked_for is not None:
            raise UncommittedWork(f"the open transaction was rolled back: {self.revoked_for}")
        cleanup = self.end(audit=True)
        assert cleanup is not None
        try:
            await cleanup.wait()
        except BaseException:
            self._lender.warn_of_lost_work(self, cleanup)
            raise
        if cleanup.lost_work:
            raise UncommittedWork(
                f"the block at {self.borrowed_at} ended with a transaction still open, so its "
                "writes were rolled back. Commit before leaving, or use pool.transaction()"
            )

    def call(self, operation: Callable[..., Awaitable[Result]], *args: Any) -> Awaitable[Result]:
        """Run `operation(conn, *args)` on the driver's own connection, tracked like any call."""
        if self.conn is None:
            raise self.released_error()
        return self.track(operation(self.conn, *args))

    async def track(self, operation: Awaitable[Result]) -> Result:
        """Await a call on the connection. Nothing is reset under it, and its error is acted on."""
        if self.conn is None:
            if isinstance(operation, Coroutine):
                operation.close()
            raise self.released_error()
        self.used = True
        self.in_flight += 1
        try:
            return await operation
        except BaseException as error:
            self.report_error(error)
            raise
        finally:
            self.in_flight -= 1

    def report_error(self, error: BaseException) -> None:
        """For handles: act on an error that the connection raised. This may raise a better one."""
        self._has_failed = True
        # A call that outlasts the lease can still leave the connection unfit for the next one.
        entry = self._cleanup.entry if self._cleanup and self.in_flight else self.entry
        if entry is not None and entry.conn is not None:
            self._lender.report_error(entry, error)
            self.is_broken |= entry.close_reason is CloseReason.BROKEN
        self._lender.raise_if_stopped(self, error)

    def evict(self, reason: CloseReason = CloseReason.EVICTED) -> None:
        """Have the connection closed, not lent again, when it comes back."""
        if self.entry is None:
            raise self.released_error()
        self._lender.evict(self.entry, reason)

    def revoked(self, why: str, lost_transaction: bool) -> None:
        """For the pool, which has taken the connection against the holder's will."""
        self.entry = self.conn = None
        self.revoked_for, self._lost_transaction = why, lost_transaction

    def abandon(self, why: str) -> None:
        """End the lease from any thread, roll back, and have its holder told `why`."""
        if self.conn is not None:
            self.revoked_for, self._lost_transaction = why, True
            self.end_from_any_thread()

    def released_error(self) -> ConnectionReleased:
        """For handles: the error to raise once the lease is over."""
        subject = f"the connection borrowed at {self.borrowed_at}"
        if self.revoked_for is not None:
            return self._lender.released_error(f"{subject} is gone: {self.revoked_for}")
        return self._lender.released_error(f"{subject} has been released. {self.advice}")

    def is_from(self, lender: Lender) -> bool:
        """For the pool: whether the lease is its own, from this run or an earlier one."""
        return self._lender.is_of_same_pool(lender)

    def end_from_any_thread(self) -> None:
        """`end`, for the garbage collector."""
        if self.entry is not None:
            self.conn, self.is_scoped = None, False
            self._lender.call_on_loop(self.end)

    def _handle_dropped(self, _: object) -> None:
        if self.entry is not None:
            self._lender.call_on_loop(self._lender.recover, self)
