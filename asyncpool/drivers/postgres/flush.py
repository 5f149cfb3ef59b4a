"""When a deferred reset stops waiting for a statement to travel with."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context

_FLUSH_AFTER = 0.01


class FlushTimer:
    """Calls `flush` 10 to 20 ms after the last deferral, without setting a timer for each."""

    __slots__ = ("_flush", "_timer", "_is_postponed")

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._timer: asyncio.TimerHandle | None = None
        self._is_postponed = False

    def start(self, postpone: bool = False) -> None:
        """Have `flush` called. With `postpone`, all that was deferred earlier has been sent."""
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_FLUSH_AFTER, self._fire, context=Context())
        elif postpone:
            self._is_postponed = True

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _fire(self) -> None:
        self._timer = None
        if self._is_postponed:
            self._is_postponed = False
            self.start()
        else:
            self._flush()
