"""The pool's clock and timers."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import Context
from typing import Any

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


class Alarm:
    """One timer that rings no later than the earliest time asked of it."""

    __slots__ = ("due", "_clock", "_ring", "_timer")

    def __init__(self, clock: Clock, ring: Callable[[], object]) -> None:
        self.due = NEVER
        self._clock = clock
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, due: float) -> None:
        if due < self.due:
            self.cancel()
            self.due = due
            self._timer = self._clock.call_later(due - self._clock.now(), self._fire)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self.due = None, NEVER

    def close(self) -> None:
        """Never ring again."""
        self.cancel()
        self.due = -NEVER

    def _fire(self) -> None:
        self._timer, self.due = None, NEVER
        self._ring()


class Curfew:
    """Awaits `last_words` when the running loop is wound up, unless it is lifted first.

    `asyncio.run` closes async generators after it has cancelled every task and seen them finish,
    so this is one of those.
    """

    def __init__(self, last_words: Callable[[], Awaitable[object]]) -> None:
        self._watch: Any = self._wait(last_words)
        self._step()

    def lift(self) -> None:
        if not self._watch.ag_running:
            self._step()

    def _step(self) -> None:
        with contextlib.suppress(StopIteration, StopAsyncIteration):
            self._watch.asend(None).send(None)

    @staticmethod
    async def _wait(last_words: Callable[[], Awaitable[object]]) -> AsyncGenerator[None, None]:
        try:
            yield
        except GeneratorExit:
            await last_words()
