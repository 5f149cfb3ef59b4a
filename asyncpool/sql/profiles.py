"""What a pool has measured of its readers' statements."""

from __future__ import annotations

from asyncpool.base.clock import NEVER

# In the server's time: the mean under which a statement shares, and one run that stops that.
_QUICK, _SLOW = 0.001, 0.01
# Over a longer round trip than this, the server's time counts for less in proportion.
_NEAR = 0.008
# Past these, finding a reply among its neighbours' costs more than a lease would.
_MOST_BYTES, _MOST_ROWS = 16 * 1024, 200
# After a slow or large run, this many are plain. It grows if another such run comes soon.
_FEWEST_PLAIN_RUNS, _MOST_PLAIN_RUNS, _GROWTH, _SOON = 2, 2048, 4, 1000
# A plain run that seems slow may be the loop's doing, so it can bring no more than this many.
_MOST_RENEWED_RUNS = 256
_MOST_PASSED_BY = 3
_RUNS_AFTER_ERROR = 4  # an error holds its neighbours up far less
_FEWEST_IN_MEAN, _MOST_IN_MEAN = 4, 64
_MOST_PROFILES = 4096
# A batch is late after this long and two round trips. One may be spent waiting for a reset.
_LATE_AFTER = 0.02
# The same for a batch of reads that are sent again, and have waited once already.
_LATE_AGAIN_AFTER = 0.005
_ROUND_TRIP_GROWTH = 1.05


class Profile:
    """One statement's recent runs."""

    __slots__ = (
        *("cost", "can_share", "plain_runs_left"),
        *("_runs", "_good_runs", "_penalty", "_plain_time"),
    )

    def __init__(self) -> None:
        self.cost = 0.0  # the mean of the server's times
        self.can_share = False  # if not, it runs in a batch of one, and is measured again
        self.plain_runs_left = 0
        self._runs = 0
        self._good_runs = _SOON  # since the last outlier
        self._penalty = 0
        self._plain_time = NEVER

    def note_run(self, cost: float, size: int) -> None:
        if cost > _SLOW or size > _MOST_BYTES:
            self.note_outlier()
            return
        self._good_runs += 1
        if self._runs < _MOST_IN_MEAN:
            self._runs += 1
        if cost > 0:  # the server's clock may have been set back
            self.cost += (cost - self.cost) / self._runs
        if self.cost < _QUICK:
            self.can_share = not self.plain_runs_left
        elif self._runs < _FEWEST_IN_MEAN:  # the first runs on a connection are the slowest
            self.can_share = False
        else:  # measuring every run would cost more than a plain lease
            self.forget_cost()
            self.note_outlier()

    def note_plain_run(self, took: float, rows: int, passed_by: float) -> bool:
        """Returns whether it took much longer than the last, through the server or the network.

        `passed_by` is how many runs began meanwhile on each connection. A busy loop stops them.
        """
        is_late, self._plain_time = took > _LATE_AFTER + 2 * self._plain_time, took
        if is_late or rows > _MOST_ROWS or (passed_by > _MOST_PASSED_BY and took > _SLOW / 2):
            if self.plain_runs_left < _MOST_RENEWED_RUNS:
                self.note_outlier()
                self.plain_runs_left = min(self.plain_runs_left, _MOST_RENEWED_RUNS)
        elif self.can_share:
            self._good_runs += 1
        return is_late

    def note_error(self) -> None:
        self.can_share, self.plain_runs_left = False, max(self.plain_runs_left, _RUNS_AFTER_ERROR)

    def forget_cost(self) -> None:
        """Have it measured afresh. The mean would take many runs to follow a change."""
        self.can_share, self._runs = False, 0

    def note_outlier(self) -> None:
        if self._good_runs >= _SOON:
            self._penalty = _FEWEST_PLAIN_RUNS
        elif not self.plain_runs_left:
            self._penalty = min(self._penalty * _GROWTH, _MOST_PLAIN_RUNS)
        self.can_share, self.plain_runs_left, self._good_runs = False, self._penalty, 0


class Profiles(dict[int, Profile]):
    """The statements that have been run as reads, by the hash of their text."""

    def __init__(self) -> None:
        #: What the server's times are divided by, for `Profile.note_run`.
        self.scale = 1.0
        self._round_trip = NEVER  # the least of late
        self._ceiling = NEVER  # for the next estimate

    def __missing__(self, key: int) -> Profile:
        if len(self) >= _MOST_PROFILES:
            self.clear()
        profile = self[key] = Profile()
        return profile

    def late_after(self, is_resent: bool) -> float:
        """How long a batch may take."""
        return (_LATE_AGAIN_AFTER if is_resent else _LATE_AFTER) + 2 * self._round_trip

    def note_late(self) -> None:
        self._ceiling = NEVER  # it may be the network that has become slower

    def note_round_trip(self, took: float) -> None:
        self._round_trip = min(max(took, 1e-4), self._ceiling)
        self._ceiling = self._round_trip * _ROUND_TRIP_GROWTH
        self.scale = max(self._round_trip / _NEAR, 1.0)
