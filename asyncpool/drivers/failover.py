"""Recognizing a failover, on any server that can turn read-only."""

from __future__ import annotations

import time

# New connections may reach the old primary until DNS catches up. They get this many seconds
# before another refused write replaces them all again.
_GRACE_PERIOD = 1.0


class Demoted(Exception):
    """A server that should take writes has turned read-only."""

    def __init__(self, message: str = "the server has turned read-only") -> None:
        super().__init__(message)


class Failover:
    """Tells a demoted primary from a server that was chosen for being read-only.

    A connector keeps one for its whole life, whatever happens to the pool's options.
    """

    def __init__(self) -> None:
        self.has_seen_primary = False

    def watch(self, *, is_writable: bool) -> WriteAccess:
        """Take note of a new connection."""
        self.has_seen_primary |= is_writable
        return WriteAccess(self, is_writable)


class WriteAccess:
    """Whether one connection should be able to write."""

    def __init__(self, failover: Failover, was_writable: bool) -> None:
        self._failover = failover
        self._opened_at = time.monotonic()
        #: If true, a read-only server is a demoted one.
        self.is_expected = was_writable

    @property
    def is_on_old_primary(self) -> bool:
        """Whether it was made to a read-only server, though earlier connections could write."""
        return self._failover.has_seen_primary and not self.is_expected

    def note_refused_write(self) -> bool:
        """Say whether a refusal may mean a failover. If so, writes are expected from now on."""
        is_past_grace = time.monotonic() >= self._opened_at + _GRACE_PERIOD
        self.is_expected |= self._failover.has_seen_primary and is_past_grace
        return self.is_expected
