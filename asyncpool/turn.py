"""The right to write, for a database that allows one writer at a time."""

from __future__ import annotations

from collections.abc import Callable

from asyncpool.entry import Loan
from asyncpool.handoff import Handoff
from asyncpool.stats import Counters
from asyncpool.timing import Clock


class WriteTurn:
    """Writers line up here before they borrow, so a waiting writer pins no connection."""

    def __init__(
        self, clock: Clock, counters: Counters, timed_out: Callable[[Loan], BaseException]
    ) -> None:
        self._clock = clock
        self.holder: Loan | None = None  # set whenever anyone waits
        self.line = Handoff(clock, counters, timed_out)

    def is_held_up_by(self, loan: Loan) -> bool:
        return self.holder is loan and bool(self.line.waiters)

    def give_up(self, loan: Loan) -> None:
        """Leave the line, or pass the turn on."""
        if self.holder is loan:
            self.holder = self.line.wake_oldest(self._clock.now())
        else:
            self.line.leave(loan)
