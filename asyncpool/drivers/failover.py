"""Recognizing a failover, on any server that can turn read-only."""

import time


class Demoted(Exception):
    """A session that should take writes has turned read-only."""


class WriteAccess:
    """Tells a demoted primary from a server that was chosen for being read-only."""

    # New connections may reach the old primary until DNS catches up. They get this long before
    # another refused write replaces them all again.
    _SETTLING_TIME = 1.0

    def __init__(self) -> None:
        self.expected = False  # some connection of this pool could write

    def condemned_from(self, writable: bool) -> float:
        """For a new connection: the time from which a refused write shows a failover."""
        self.expected |= writable
        return time.monotonic() + (0 if writable else self._SETTLING_TIME)

    def is_lost(self, condemned_from: float) -> bool:
        return self.expected and time.monotonic() >= condemned_from
