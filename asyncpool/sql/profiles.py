"""What a pool has measured of its readers' statements."""

from __future__ import annotations

from asyncpool.base.clock import NEVER

# In the server's time: the mean under which a statement shares, and one run that stops that.
_QUICK, _SLOW = 0.001, 0.01
# Past these, finding a reply among its neighbours' costs more than a lease would.
_MOST_BYTES, _MOST_ROWS = 16 * 1024, 200
# How many runs take a plain lease after a slow or large one, and after one that failed.
_RUNS_AFTER_OUTLIER, _RUNS_AFTER_ERROR = 256, 16
_RUNS_IN_MEAN = 64
_MOST_PROFILES = 4096
# A batch is late after this long and two round trips. One may be spent waiting for a reset.
_LATE_AFTER = 0.02
# The reads of a late batch are sent again, so the batches just after it may well be late too.
_LATE_AGAIN_AFTER = 0.005
_ROUND_TRIP_GROWTH = 1.05


class Profile:
    """One statement's recent runs."""

    __slots__ = ("cost", "can_share", "plain_runs_left", "_runs")

    def __init__(self) -> None:
        self.cost = 0.0  # the mean of the server's times
        self.can_share = False  # if not, it runs in a batch of one, and is measured again
        self.plain_runs_left = 0
        self._runs = 0

    def note_run(self, cost: float, size: int) -> None:
        if cost > _SLOW or size > _MOST_BYTES:
            self.note_outlier()
            return
        if self._runs < _RUNS_IN_MEAN:
            self._runs += 1
        if cost > 0:  # the server's clock may have been set back
            self.cost += (cost - self.cost) / self._runs
        self.can_share = self.cost < _QUICK and not self.plain_runs_left

    def note_outlier(self) -> None:
        self.can_share, self.plain_runs_left = False, _RUNS_AFTER_OUTLIER

    def note_error(self) -> None:
        self.can_share = False
        self.plain_runs_left = max(self.plain_runs_left, _RUNS_AFTER_ERROR)


class Profiles(dict[int, Profile]):
    """The statements that have worked as reads, by the hash of their text."""

    def __init__(self) -> None:
        self._round_trip = NEVER  # the least of late
        self._wary_until = -NEVER

    def late_after(self, now: float) -> float:
        """How long a batch that is sent now may take."""
        return (_LATE_AGAIN_AFTER if now < self._wary_until else _LATE_AFTER) + 2 * self._round_trip

    def note_late(self, now: float) -> None:
        if now >= self._wary_until:
            self._wary_until = now + _LATE_AGAIN_AFTER + 4 * self._round_trip

    def note_round_trip(self, took: float) -> None:
        self._round_trip = min(max(took, 1e-4), self._round_trip * _ROUND_TRIP_GROWTH)

    def note_plain_run(self, sql: str, took: float, rows: int) -> None:
        """A plain lease cannot tell the server's time from the network's or the loop's."""
        profile = self.get(hash(sql))
        if profile is None:
            if len(self) >= _MOST_PROFILES:
                self.clear()
            profile = self[hash(sql)] = Profile()
        if took > _LATE_AFTER + 2 * self._round_trip or rows > _MOST_ROWS:
            profile.note_outlier()
        self._round_trip = min(took, self._round_trip)
