"""The line of waiters: first come, first served, each with a deadline."""

from __future__ import annotations

import asyncio
import functools
from collections import OrderedDict
from collections.abc import Callable

from asyncpool.base.clock import NEVER, Alarm, Clock
from asyncpool.base.stats import Counters
from asyncpool.core.bag.entry import Loan


class Handoff(asyncio.Queue[Loan]):
    """A queue of waiters, not of connections, so that the releaser picks who is next.

    With a queue of connections, a newcomer could take one from under a woken waiter.
    """

    # Keyed by task, which can wait only once at a time: leaving costs O(1), as does asking
    # whether a task is here. A cancelled waiter stays until its task next runs.
    waiters: OrderedDict[object, Loan]

    def __init__(
        self, clock: Clock, counters: Counters, timed_out: Callable[[Loan], BaseException]
    ) -> None:
        super().__init__()
        self._clock = clock
        self._counters = counters
        self._timed_out = timed_out
        # Waiters whose deadlines come in line order, as nearly all do, share this one timer.
        self._alarm = Alarm(clock, self._expire_due)
        self._last_deadline = -NEVER

    def _init(self, maxsize: int) -> None:
        self._queue = self.waiters = OrderedDict()

    def _put(self, item: Loan) -> None:
        self.waiters[item.task] = item

    def _get(self) -> Loan:
        return self.waiters.popitem(last=False)[1]

    def enter(self, loan: Loan, timeout: float | None) -> None:
        """Add `loan` at the back. Its task must then await `loan.future`."""
        loan.future = self._clock.loop.create_future()
        loan.deadline = deadline = NEVER if timeout is None else loan.since + timeout
        loan.bad_connections = 0
        if deadline >= self._last_deadline or not self.waiters:
            loan.timer = None
            self._last_deadline = deadline
            if deadline < self._alarm.due:
                self._alarm.ring_by(deadline)
        else:
            expire = functools.partial(self._expire, loan)
            loan.timer = self._clock.call_later(deadline - self._clock.now(), expire)
        self._counters.had_to_wait += 1
        self.put_nowait(loan)

    def wake_oldest(self, now: float) -> Loan | None:
        """Wake the oldest live waiter. The caller must give it its prize before yielding."""
        while self.waiters:
            loan = self.get_nowait()
            if loan.timer is not None:
                loan.timer.cancel()
            self._counters.wait_time += now - loan.since
            if not loan.future.done():
                loan.future.set_result(None)
                return loan
        return None

    def leave(self, loan: Loan) -> None:
        """Take `loan` out of the line, if it is still there."""
        if self.waiters.get(loan.task) is loan:
            del self.waiters[loan.task]
            if loan.timer is not None:
                loan.timer.cancel()
            self._counters.wait_time += self._clock.now() - loan.since

    def fail(self, loan: Loan, error: Callable[[Loan], BaseException]) -> None:
        """Make a waiter raise, unless it was cancelled first."""
        self.leave(loan)
        if not loan.future.done():
            loan.future.set_exception(error(loan))

    def close(self, error: Callable[[Loan], BaseException]) -> None:
        """Fail every waiter."""
        self._alarm.close()
        for loan in list(self.waiters.values()):
            self.fail(loan, error)

    def _expire(self, loan: Loan) -> None:
        self.fail(loan, self._timed_out)

    def _expire_due(self) -> None:
        now = self._clock.now()
        due = []
        for loan in self.waiters.values():
            if loan.timer is None:
                if loan.deadline > now:
                    self._alarm.ring_by(loan.deadline)
                    break
                due.append(loan)
        for loan in due:
            self._expire(loan)
