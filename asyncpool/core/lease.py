"""One acquire and its release."""

from __future__ import annotations

import asyncio
import logging
import time
import weakref
from asyncio import current_task
from collections.abc import Awaitable, Callable, Generator
from threading import get_ident
from types import FrameType, TracebackType
from typing import Any, Generic, Self, TypeVar

from asyncpool.base.connector import Conn
from asyncpool.base.errors import ConnectionReleased, PoolError, UncommittedWork
from asyncpool.base.handle import bind
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Loan
from asyncpool.core.cleanup import Cleaning
from asyncpool.core.diagnosis import borrowed_at, holder_of
from asyncpool.core.engine import Engine

Result = TypeVar("Result")

_ADVICE = (
    "Whatever outlives that block (a child task, a stream, a background job) must borrow its own "
    "with `async with pool.acquire()`"
)


class Lease(Loan, Generic[Conn]):
    """What `Pool.acquire` returns: use it in `async with`, or await it and release by hand."""

    __slots__ = ("engine", "timeout", "advice", "_handle_watch", "_lost_transaction")

    engine: Engine
    timeout: float | None
    #: If set, this ends the error that the handle raises once it is released.
    advice: str
    _handle_watch: object
    _lost_transaction: bool  # set by `revoke`

    @classmethod
    def new(cls, engine: Engine, timeout: float | None, label: object, caller: FrameType) -> Self:
        """For the pool: this stands in for `__init__`, which CPython calls by a slower road."""
        lease = cls()
        lease.engine = engine
        lease.timeout = timeout
        lease.label = label
        lease.code = caller.f_code
        lease.offset = caller.f_lasti
        lease.scoped = True
        lease.task = lease.entry = lease.conn = lease.ending = None
        lease.used = lease.reported = False
        lease.in_flight = 0
        return lease

    def borrowed_by(self, caller: FrameType) -> Self:
        """For wrappers: report `caller`, not the wrapper, as the place that borrowed."""
        self.code, self.offset = caller.f_code, caller.f_lasti
        return self

    def __await__(self) -> Generator[Any, None, Conn]:
        self.scoped = False
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Conn:
        engine = self.engine
        if self.task is not None:
            raise PoolError("each acquire() gives one lease; call it again for another")
        read_clock = engine.clock.now
        asked_at = read_clock()
        # Together these show that the pool is open on this loop, for less than asking would cost.
        task = current_task(engine.clock.loop) if get_ident() == engine.lending_thread else None
        if task is None or time.time() - asked_at > engine.watchdog.skew_limit:
            engine.require_open()
            engine.watchdog.check_clock()
            task, asked_at = current_task(), engine.clock.now()
        self.task = task
        self.since = asked_at
        bag = engine.bag
        if bag.waiters or bag.paused or not bag.borrow(self, asked_at):
            engine.admission.admit(self, self.timeout)
            if engine.housekeeper.has_overdue:
                engine.housekeeper.alarm.ring_by(asked_at)
            try:
                await self.future
            except BaseException:
                # A cancelled waiter may have been served already. If so, it passes that on.
                bag.handoff.leave(self)
                self.release()
                raise
            finally:
                del self.future
        entry = self.entry
        if entry is None:
            engine.require_open()
            raise self.released_error()

        handle: Any = entry.handle_type()
        bind(handle, self)
        if not engine.plain_lending:
            engine.filler.top_up_soon(self.since)
            engine.events.emit("on_acquire", self.since - asked_at)
            if engine.config.setup is not None:
                await self._set_up(engine.config.setup, handle, asked_at)
        if not self.scoped:
            self._handle_watch = weakref.ref(handle, self._handle_dropped)
        return handle  # type: ignore[no-any-return]

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is GeneratorExit:
            self._release_from_anywhere()
        elif kind is None and self.used and self._has_open_transaction():
            await self._release_and_audit()
        else:
            self._end()

    def release(self) -> None:
        """Give the connection back. Does nothing the second time."""
        if self.entry is None:
            return
        self.engine.require_own_loop()
        self._handle_watch = None
        cleaning = self._end(audit=self.used and self._has_open_transaction())
        if cleaning is not None:
            cleaning.when_done.append(self.engine.recycler.warn_of_lost_work)

    def _end(self, audit: bool = False) -> Cleaning | None:
        """Kill the handle and update the books. This never awaits, so it cannot be cancelled."""
        entry = self.entry
        if entry is None:
            return None
        engine = self.engine
        entry.loan = self.entry = self.conn = None
        read_clock = engine.clock.now
        entry.idle_since = now = read_clock()
        engine.counters.checkout_time += now - self.since
        if not engine.plain_returns:
            engine.recycler.count_use(entry)
        is_clean = not self.used or (not audit and engine.recycler.reset_at_once(entry, self, now))
        if is_clean and engine.plain_returns and not (self.reported or entry.retire_for):
            if not engine.bag.requite(entry, now):
                engine.changed()
            return None
        cleaning = engine.recycler.recycle(entry, self, now, is_clean=is_clean, audit=audit)
        if self.reported or not engine.plain_returns:
            self._report_end(now - self.since)
        return cleaning

    def _report_end(self, held: float) -> None:
        events = self.engine.events
        if self.reported:
            message = "the connection borrowed at %s was no leak: it came back after %.1fs"
            events.log(logging.WARNING, message, borrowed_at(self), held)
        events.emit("on_release", held)

    def _has_open_transaction(self) -> bool:
        if self.conn is None:
            return getattr(self, "_lost_transaction", False)
        return self.engine.in_transaction(self.conn)

    async def _release_and_audit(self) -> None:
        if self.ending is not None:
            raise UncommittedWork(f"the open transaction was rolled back: {self.ending}")
        cleaning = self._end(audit=True)
        assert cleaning is not None
        finished = asyncio.Event()
        cleaning.when_done.append(lambda _: finished.set())
        try:
            await finished.wait()
        except BaseException:
            cleaning.when_done.append(self.engine.recycler.warn_of_lost_work)
            raise
        if cleaning.lost_work:
            raise UncommittedWork(
                f"the block at {borrowed_at(self)} ended with a transaction still open, so its "
                "writes were rolled back. Commit before leaving, or use pool.transaction()"
            )

    async def call(self, operation: Callable[..., Awaitable[Result]], *args: Any) -> Result:
        """Run one of the connector's operations on the connection, watched like a handle's."""
        if self.conn is None:
            raise self.released_error()
        self.used = True
        try:
            return await operation(self.conn, *args)
        except BaseException as error:
            self.saw(error)
            raise

    def saw(self, error: BaseException) -> None:
        """For handles: act on an error that the connection raised."""
        # A call that outlasts the lease can still leave the connection unfit for the next one.
        entry = self.entry or getattr(self, "settling", None)
        if entry is not None and entry.conn is not None:
            self.engine.upkeep.react(entry, error)

    def discard(self) -> None:
        """Have the connection closed, not lent again, when it comes back."""
        if self.entry is None:
            raise self.released_error()
        self.engine.upkeep.retire_when_free(self.entry, CloseReason.EVICTED)

    def revoke(self, why: str) -> None:
        engine, entry = self.engine, self.entry
        assert entry is not None and entry.retire_for is not None
        self._lost_transaction = self.used and self._has_open_transaction()
        self.ending = why
        entry.loan = self.entry = self.conn = None
        held = engine.clock.now() - self.since
        engine.counters.checkout_time += held
        engine.upkeep.retire(entry, entry.retire_for)
        engine.emit_soon("on_release", held)

    def released_error(self) -> ConnectionReleased:
        """For handles: the error to raise once the lease is over."""
        subject = f"the connection borrowed at {borrowed_at(self)}"
        if self.ending is not None:
            return self.engine.connector.released_error(f"{subject} is gone: {self.ending}")
        advice = getattr(self, "advice", _ADVICE)
        return self.engine.connector.released_error(f"{subject} has been released. {advice}")

    async def _set_up(
        self, setup: Callable[[Any], Awaitable[object]], handle: Any, asked_at: float
    ) -> None:
        engine = self.engine
        limit = self.timeout and self.timeout - (engine.clock.now() - asked_at)
        budget = asyncio.timeout(engine.config.cleanup_timeout if self.timeout == 0 else limit)
        try:
            async with budget:
                await setup(handle)
            if budget.expired():
                raise TimeoutError("the setup hook ignored its cancellation")
        except BaseException as error:
            if self.entry is not None and isinstance(error, Exception):
                engine.upkeep.retire_when_free(self.entry, CloseReason.SETUP_FAILED)
            self._end()
            if isinstance(error, TimeoutError) and budget.expired():
                raise engine.admission.timed_out(self, "the setup hook did not finish") from error
            raise

    def _release_from_anywhere(self) -> None:
        """Release for the garbage collector, which may run in any thread, at any line."""
        if self.entry is not None and not self.engine.clock.loop.is_closed():
            self.conn = None
            self.scoped = False
            self.engine.clock.loop.call_soon_threadsafe(self._end)

    def _handle_dropped(self, _: object) -> None:
        if self.entry is not None and not self.engine.clock.loop.is_closed():
            self.engine.clock.loop.call_soon_threadsafe(self._recover)

    def _recover(self) -> None:
        if self.entry is None:
            return
        engine = self.engine
        holder = holder_of(engine, self)
        self.release()
        engine.counters.dropped_handles += 1
        engine.events.warn(
            ("dropped", holder.borrowed_at),
            "took back the connection borrowed at %s: its handle was dropped without release",
            holder.borrowed_at,
        )
        engine.events.emit("on_leak", holder)
