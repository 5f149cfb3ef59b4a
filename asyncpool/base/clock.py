"""The pool's clock and timers."""

import asyncio
import math
import time
from collections.abc import Callable
from contextvars import Context

NEVER = math.inf

# uvloop counts whole milliseconds, and would spin on a shorter delay.
_SHORTEST_DELAY = 0.001


def after(start: float, limit: float | None) -> float:
    """When a limit that starts at `start` runs out."""
    return NEVER if limit is None else start + limit


class Clock:
    """The time and the timers of the loop that a pool is open on."""

    __slots__ = ("loop", "now", "_context")

    loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self.now: Callable[[], float] = time.monotonic
        # Callbacks must not keep, or see, the variables of whichever request set them off.
        self._context = Context()

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        # The usual loops only wrap or round the monotonic clock. Others may keep virtual time.
        owner = getattr(loop.time, "__qualname__", "")
        if owner not in ("BaseEventLoop.time", "Loop.time"):
            self.now = loop.time

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.loop.call_soon(callback, context=self._context)

    def call_later(self, delay: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self.loop.call_later(max(delay, _SHORTEST_DELAY), callback, context=self._context)


class Timer:
    """One timer that fires no later than the earliest time asked of it."""

    __slots__ = ("due", "_clock", "_callback", "_handle")

    def __init__(self, clock: Clock, callback: Callable[[], object]) -> None:
        self.due = NEVER
        self._clock = clock
        self._callback = callback
        self._handle: asyncio.TimerHandle | None = None

    def fire_by(self, due: float) -> None:
        if due < self.due:
            self.cancel()
            self.due = due
            self._handle = self._clock.call_later(due - self._clock.now(), self._fire)

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._handle, self.due = None, NEVER

    def close(self) -> None:
        """Never fire again."""
        self.cancel()
        self.due = -NEVER

    def _fire(self) -> None:
        self._handle, self.due = None, NEVER
        self._callback()
