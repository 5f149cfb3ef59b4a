"""Lending and taking back: all that a lease asks of its pool."""

from __future__ import annotations

import asyncio
import logging
import time
from asyncio import current_task
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from asyncpool.base.config import Hook
from asyncpool.base.errors import ConnectionReleased, PoolError
from asyncpool.base.stats import CloseReason
from asyncpool.core.admission import Admission
from asyncpool.core.bag.entry import Entry
from asyncpool.core.cleanup import Cleaner, Cleanup
from asyncpool.core.diagnosis import holder_of
from asyncpool.core.filler import Filler
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.state import State
from asyncpool.core.watchdog import Watchdog

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease


class Lender:
    """Keeps the books for each acquire and release. Only `run_setup` awaits."""

    def __init__(
        self,
        state: State,
        lifecycle: Lifecycle,
        filler: Filler,
        admission: Admission,
        watchdog: Watchdog,
        require_open: Callable[[], None],
    ) -> None:
        self._state = state
        self._bag = state.bag
        self._clock = state.clock
        self._lifecycle = lifecycle
        self._filler = filler
        self._admission = admission
        self._watchdog = watchdog
        self.cleaner = Cleaner(state, lifecycle)
        self.require_open = require_open
        self.in_transaction = state.connector.in_transaction
        # Summaries of the pool's state, so that the usual acquire and release test one thing each.
        self.thread: int | None = None  # the loop's, while the pool is open
        self.has_acquire_work = self._has_release_work = False

    def refresh(self) -> None:
        """Work the summaries out again."""
        state = self._state
        config, has_listeners = state.config, bool(state.events.listeners)
        keeps_spares = config.min_idle > 0 and state.room > 0
        self.has_acquire_work = has_listeners or keeps_spares or config.setup is not None
        has_limits = config.max_uses is not None or config.max_idle is not None
        in_group = state.share is not None
        self._has_release_work = has_listeners or has_limits or in_group or state.surplus > 0

    def borrow(self, lease: Lease[Any]) -> bool:
        """Give `lease` a connection now, or else put it in the queue and return False."""
        read_clock = self._clock.now
        now = read_clock()
        # Together these show that the pool is open on this loop, for less than asking would cost.
        task = current_task(self._clock.loop) if get_ident() == self.thread else None
        if task is None or time.time() - now > self._watchdog.skew_limit:
            self.require_open()
            self._watchdog.check_clock()
            task, now = current_task(), self._clock.now()
        lease.task = task
        lease.since = now
        bag = self._bag
        if bag.waiters or bag.paused or not bag.borrow(lease, now):
            self._admission.admit(lease, bag.handoff)
            return False
        return True

    def leave_queue(self, lease: Lease[Any]) -> None:
        self._bag.handoff.leave(lease)
        if self._state.share is not None:
            self._watchdog.tick_soon()  # it stops while the pool only waits for a slot

    def report_acquire(self, lease: Lease[Any]) -> Hook | None:
        """Do the work that only some pools have at each acquire. Returns the `setup` hook."""
        self._filler.top_up_soon(lease.since)
        self._state.events.emit("on_acquire", lease.waited)
        return self._state.config.setup

    async def run_setup(self, lease: Lease[Any], setup: Hook, handle: object) -> None:
        """Run the hook in what is left of the acquire timeout. If it fails, the lease ends."""
        limit = self._state.config.cleanup_timeout if lease.timeout == 0 else lease.time_left()
        deadline = asyncio.timeout(limit)
        try:
            async with deadline:
                await setup(handle)
            if deadline.expired():
                raise TimeoutError("the setup hook ignored its cancellation")
        except BaseException as error:
            if lease.entry is not None and isinstance(error, Exception):
                self.evict(lease.entry, CloseReason.SETUP_FAILED)
            lease.end()
            if isinstance(error, TimeoutError) and deadline.expired():
                cause = "the setup hook did not finish"
                raise self._admission.timeout_error(lease, cause) from error
            raise

    def give_back(self, lease: Lease[Any], entry: Entry, audit: bool) -> Cleanup | None:
        """Take back the entry of a lease that has ended. Returns any work that still goes on."""
        state, bag, cleaner = self._state, self._bag, self.cleaner
        del bag.lent[entry]
        read_clock = self._clock.now
        entry.idle_since = now = read_clock()
        state.counters.checkout_time += now - lease.since
        if self._has_release_work:
            if state.share is not None:
                state.share.released_at = now
            entry.uses += 1
            if entry.uses >= (state.config.max_uses or entry.uses + 1):
                self.evict(entry, CloseReason.MAX_USES)
        cleanup = None
        reset = not lease.used or (
            not (audit or lease.in_flight) and cleaner.reset_at_once(entry, now)
        )
        if reset is not True:
            cleanup = cleaner.start(entry, lease, now, reset or None, audit=audit)
        elif self._has_release_work or entry.close_reason:
            self._lifecycle.make_available(entry, now)
        elif not bag.give_back(entry, now):
            state.changed()
        if cleaner.needs_flush and bag.idle:
            cleaner.flush_soon()
        if self._has_release_work or lease.is_reported:
            self._report_release(lease, now - lease.since)
        return cleanup

    def _report_release(self, lease: Lease[Any], held: float) -> None:
        events = self._state.events
        if lease.is_reported:
            message = "the connection borrowed at %s was no leak: it came back after %.1fs"
            events.log(logging.WARNING, message, lease.borrowed_at, held)
        events.emit("on_release", held)

    def report_error(self, entry: Entry, error: BaseException) -> None:
        self._lifecycle.report_error(entry, error)

    def raise_if_stopped(self, lease: Lease[Any], error: BaseException) -> None:
        """If `error` comes of the pool having stopped a statement, raise one that says why."""
        replace = self._state.replaced_errors.get(lease)
        if replace is None or isinstance(error, StopIteration | StopAsyncIteration):
            return
        if isinstance(error, Exception) and (replacement := replace(error)) is not None:
            raise replacement from error

    def evict(self, entry: Entry, reason: CloseReason) -> None:
        self._lifecycle.retire_when_free(entry, reason)

    def is_outdated(self, entry: Entry) -> bool:
        return entry.generation != self._state.generation

    def interrupt(self, entry: Entry) -> None:
        """Close a lent connection now, which stops the statement that it is running."""
        why = "it was closed while a statement was running"
        self._lifecycle.revoke(entry, CloseReason.INTERRUPTED, why)

    def warn_of_lost_work(self, lease: Lease[Any], cleanup: Cleanup) -> None:
        """Log, once `cleanup` is over, if it rolled back writes that nobody was told of."""

        def warn() -> None:
            if cleanup.lost_work:
                message = "rolled back uncommitted writes on the connection borrowed at %s"
                place = lease.borrowed_at
                self._state.events.warn(("uncommitted", place), message, place)

        cleanup.when_done.append(warn)

    def recover(self, lease: Lease[Any]) -> None:
        """Take back a connection whose handle was dropped without release."""
        if lease.entry is None:
            return
        state = self._state
        holder = holder_of(state, lease)
        lease.release()
        state.counters.dropped_handles += 1
        state.events.warn(
            ("dropped", holder.borrowed_at),
            "took back the connection borrowed at %s: its handle was dropped without release",
            holder.borrowed_at,
        )
        state.events.emit("on_leak", holder)

    def call_on_loop(self, callback: Callable[..., object], *args: object) -> None:
        """For the garbage collector, which may run in any thread, at any line."""
        if not self._clock.loop.is_closed():
            self._clock.loop.call_soon_threadsafe(callback, *args)

    def require_own_loop(self) -> None:
        loop, running = self._clock.loop, asyncio._get_running_loop()
        if running is not loop and (running is not None or loop.is_running()):
            raise PoolError(
                f"{self._state.config.name} was opened on another event loop, which "
                f"{'has been closed' if loop.is_closed() else 'is not this one'}. A pool serves "
                "one loop and one thread: open it on the loop that uses it (in the app's "
                "lifespan, or in a fixture with the same loop scope as the test)"
            )

    def is_of_same_pool(self, other: Lender) -> bool:
        return self._state.events is other._state.events

    def now(self) -> float:
        return self._clock.now()

    def released_error(self, message: str) -> ConnectionReleased:
        return self._state.connector.released_error(message)
