"""The right to write, for a database that allows one writer at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from asyncpool.base.clock import Clock
from asyncpool.base.stats import Counters
from asyncpool.core.bag.entry import Loan
from asyncpool.core.bag.handoff import Handoff


class WriteLock(Protocol):
    """The database's own lock, which writers outside the line can hold too.

    A `single_writer` connector may offer one as its `write_lock`.
    """

    #: Raised by the `fetch` family, before any effect, for a write that came without the turn.
    TurnNeeded: type[Exception]

    def is_known_to_write(self, sql: str, /) -> bool | None:
        """Tell whether `sql` has raised `TurnNeeded` before."""

    def refuse_if_held_by(self, conn: Any) -> None:
        """Raise if `conn`, which the would-be writer has borrowed, holds the lock."""

    def set_patience(self, conn: Any, check: Callable[[BaseException], None] | None) -> None:
        """Have `conn`, which has the turn, wait for the lock until `check` raises."""


def write_lock_of(connector: object) -> WriteLock | None:
    return getattr(connector, "write_lock", None)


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
