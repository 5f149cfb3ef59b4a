"""How far one standby has come among the primary's marks. Synchronous, with no I/O."""

from __future__ import annotations

from typing import NamedTuple

from asyncpool.base.clock import NEVER
from asyncpool.drivers.postgres.replication import WalStatus
from asyncpool.sql.replicas.primary import Mark

_MOST_MARKS = 256


class _Claim(NamedTuple):
    """A position that the primary had not been seen to reach when the standby gave it."""

    position: int
    made_at: float
    reached: Mark | None


class Progress:
    """Only a trusted standby's answers may be given to this."""

    def __init__(self) -> None:
        self.ahead: list[Mark] = []  # the marks that it has not reached, oldest first
        self.reached: Mark | None = None
        # A standby that follows another copy of the cluster soon passes every mark, and its
        # timeline may not show it. So a read with no `max_lag` relies on a position only once the
        # primary is known to have been there too.
        self.confirmed: Mark | None = None
        self.is_confirmed = False
        self.claim: _Claim | None = None
        # For `max_lag` alone, where no mark shows it: it has the commits from before this time.
        self.presumed_complete_at = -NEVER

    @property
    def complete_at(self) -> float:
        """It has every commit that had finished by then."""
        reached, presumed = self.reached, self.presumed_complete_at
        return (
            presumed if reached is None or presumed > reached.complete_at else reached.complete_at
        )

    def add(self, mark: Mark) -> None:
        newest = self.ahead[-1] if self.ahead else self.reached
        if mark is newest:
            return
        if newest is not None and mark.status.server != newest.status.server:
            self.forget()
            self.ahead.clear()
        self.ahead.append(mark)
        if len(self.ahead) > _MOST_MARKS:
            del self.ahead[1:-1:2]  # which can only make it seem staler than it is

    def forget(self) -> None:
        """A standby that restarts may replay from an earlier point."""
        if self.reached is not None:
            self.ahead.insert(0, self.reached)
        self.reached = self.confirmed = self.claim = None
        self.is_confirmed, self.presumed_complete_at = False, -NEVER

    def advance(self, status: WalStatus, also_reached: Mark | None) -> None:
        ahead = self.ahead
        for index in reversed(range(len(ahead))):
            if ahead[index].status.position <= status.position or ahead[index] is also_reached:
                self.reached = ahead[index]
                del ahead[: index + 1]
                break
        if self.reached is None and ahead and status.clock:  # it was behind from the start
            self.presumed_complete_at = status.clock + ahead[-1].clock_offset

    def confirm(self, status: WalStatus, primary: WalStatus, asked_at: float, now: float) -> bool:
        """Compare with the primary's answer of `asked_at`. False if the standby is ahead of it."""
        claim = self.claim
        if status.position <= primary.position:
            self.confirmed, self.is_confirmed, self.claim = self.reached, True, None
            return True
        if claim is not None:
            if claim.position > primary.position:
                return asked_at <= claim.made_at
            self.confirmed, self.is_confirmed = claim.reached, True
        self.claim = _Claim(status.position, now, self.reached)
        return True
