"""The queue of waiters: first come, first served, each with a deadline."""

from __future__ import annotations

import asyncio
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from asyncpool.base.clock import NEVER, Clock, Timer
from asyncpool.base.stats import Counters
from asyncpool.core.bag.entry import Entry


class Borrower(Protocol):
    """What the bag reads and writes on a lease."""

    task: Any
    since: float  # when it asked, and later when it was served
    entry: Entry | None
    conn: Any

    # Set only while it waits.
    future: asyncio.Future[None]
    deadline: float
    timer: asyncio.TimerHandle | None


B = TypeVar("B", bound=Borrower)


class Handoff(asyncio.Queue[B]):
    """A queue of waiters, not of connections, so that the releaser picks who is next.

    With a queue of connections, a newcomer could take one from under a woken waiter.
    """

    # Keyed by task, which can wait only once at a time: leaving costs O(1), as does asking
    # whether a task is here. A cancelled waiter stays until its task next runs.
    waiters: OrderedDict[object, B]

    def __init__(
        self, clock: Clock, counters: Counters, timeout_error: Callable[[B], BaseException]
    ) -> None:
        super().__init__()
        self._clock = clock
        self._counters = counters
        self.timeout_error = timeout_error
        # Waiters whose deadlines come in queue order, as nearly all do, share this one timer.
        self.timer = Timer(clock, self._expire_due)
        self._last_deadline = -NEVER

    def _init(self, maxsize: int) -> None:
        self._queue = self.waiters = OrderedDict()

    def _put(self, item: B) -> None:
        self.waiters[item.task] = item

    def _get(self) -> B:
        return self.waiters.popitem(last=False)[1]

    def enter(self, waiter: B, timeout: float | None) -> None:
        """Add `waiter` at the back. Its task must then await `waiter.future`."""
        waiter.future = self._clock.loop.create_future()
        waiter.deadline = deadline = NEVER if timeout is None else waiter.since + timeout
        if deadline >= self._last_deadline or not self.waiters:
            waiter.timer = None
            self._last_deadline = deadline
            if deadline < self.timer.due:
                self.timer.fire_by(deadline)
        else:
            self._set_own_timer(waiter)
        self._counters.had_to_wait += 1
        self.put_nowait(waiter)

    def move_to_front(self, waiter: B) -> None:
        self.waiters.move_to_end(waiter.task, last=False)
        if waiter.timer is None:
            self._set_own_timer(waiter)

    def _set_own_timer(self, waiter: B) -> None:
        expire = functools.partial(self.fail, waiter, self.timeout_error)
        waiter.timer = self._clock.call_later(waiter.deadline - self._clock.now(), expire)

    def wake_oldest(self, now: float) -> B | None:
        """Wake the oldest live waiter. The caller must serve it before yielding to the loop."""
        while self.waiters:
            waiter = self.get_nowait()
            if waiter.timer is not None:
                waiter.timer.cancel()
            counters, waited, future = self._counters, now - waiter.since, waiter.future
            counters.wait_time += waited
            if not future.done():
                counters.request_time += waited
                future.set_result(None)
                return waiter
        return None

    def leave(self, waiter: B) -> None:
        """Take `waiter` out of the queue, if it is still there."""
        if self.waiters.get(waiter.task) is waiter:
            del self.waiters[waiter.task]
            if waiter.timer is not None:
                waiter.timer.cancel()
            self._counters.wait_time += self._clock.now() - waiter.since

    def fail(self, waiter: B, error: Callable[[B], BaseException]) -> None:
        """Make a waiter raise, unless it was cancelled first."""
        self.leave(waiter)
        if not waiter.future.done():
            waiter.future.set_exception(error(waiter))

    def close(self, error: Callable[[B], BaseException]) -> None:
        """Fail every waiter."""
        self.timer.close()
        for waiter in list(self.waiters.values()):
            self.fail(waiter, error)

    def _expire_due(self) -> None:
        now = self._clock.now()
        due = []
        for waiter in self.waiters.values():
            if waiter.timer is None:
                if waiter.deadline > now:
                    self.timer.fire_by(waiter.deadline)
                    break
                due.append(waiter)
        for waiter in due:
            self.fail(waiter, self.timeout_error)
