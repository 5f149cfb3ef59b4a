"""Background work that the pool owns, each piece under a deadline."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeAlias

from asyncpool.base.clock import Clock

# A deadline is counted in slices, so a blocked loop uses up one of them, not all.
_SLICES = 4
# Work may swallow its cancellation and get stuck again, or get stuck in its own clean-up.
_CANCEL_AGAIN_AFTER = 1.0

Work: TypeAlias = "Coroutine[Any, Any, object] | asyncio.Future[Any]"


class Job:
    """Runs `work`, then calls `done` exactly once, with None or with what went wrong.

    At the deadline it reports at once, so work that ignores cancellation holds nothing up.
    Work that is a future is under way already, and needs no task.
    """

    __slots__ = (
        *("_clock", "_what", "_limit", "_done", "_if_cancelled"),
        *("_work", "_tasks", "_timer", "_slices_left"),
    )

    def __init__(
        self,
        clock: Clock,
        tasks: set[asyncio.Task[Any]],
        what: str,
        work: Work,
        limit: float | None,
        done: Callable[[BaseException | None], None],
        if_cancelled: Callable[[], None] | None,
    ) -> None:
        self._if_cancelled = if_cancelled
        self._clock = clock
        self._what = what
        self._limit = limit
        self._done: Callable[[BaseException | None], None] | None = done
        self._timer: asyncio.TimerHandle | None = None
        self._slices_left = _SLICES
        context = Context()
        if not isinstance(work, asyncio.Future):
            # Not create_task: an eager factory would start the work in the middle of bookkeeping.
            work = asyncio.Task(work, loop=clock.loop, name=f"asyncpool {what}", context=context)
            tasks.add(work)
        self._work, self._tasks = work, tasks
        work.add_done_callback(self._finished, context=context)
        self._next_slice()

    def cancel(self) -> None:
        """Stop the work. `done` will not be called."""
        self._stop()
        if self._if_cancelled is not None:
            self._clock.call_soon(self._if_cancelled)

    def _stop(self) -> None:
        self._done = None
        if self._timer is not None:
            self._timer.cancel()
        if self._work.cancel():
            self._timer = self._clock.call_later(_CANCEL_AGAIN_AFTER, self._stop)

    def _next_slice(self) -> None:
        if self._limit is None or self._work.done():
            return
        if self._slices_left:
            self._slices_left -= 1
            self._timer = self._clock.call_later(self._limit / _SLICES, self._next_slice)
        else:
            self._report(TimeoutError(f"{self._what} took longer than {self._limit:g}s"))

    def _finished(self, work: asyncio.Future[Any]) -> None:
        self._tasks.discard(work)
        if not work.cancelled():
            self._report(work.exception())
        elif isinstance(work, asyncio.Task) and work.cancelling():
            self._report(asyncio.CancelledError())  # by a program that cancels all its tasks
        else:
            self._report(RuntimeError(f"{self._what} raised CancelledError"))

    def _report(self, error: BaseException | None) -> None:
        done = self._done
        self._stop()
        if done is not None:
            done(error)


class ShutdownHook:
    """Awaits `work` when the running loop shuts down, unless it is removed first.

    `asyncio.run` closes async generators after it has cancelled every task and seen them finish,
    so this is one of those.
    """

    def __init__(self, work: Callable[[], Awaitable[object]]) -> None:
        self._generator: Any = self._wait(work)
        self._step()

    def remove(self) -> None:
        if not self._generator.ag_running:
            self._step()

    def _step(self) -> None:
        with contextlib.suppress(StopIteration, StopAsyncIteration):
            self._generator.asend(None).send(None)

    @staticmethod
    async def _wait(work: Callable[[], Awaitable[object]]) -> AsyncGenerator[None, None]:
        try:
            yield
        except GeneratorExit:
            await work()
