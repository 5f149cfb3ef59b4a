"""Making asyncpg's executemany safe to cancel.

Cancelled while it still has rows to send, asyncpg swallows the cancellation and waits for ever
for the reply to a Sync that it never sent.
"""

from __future__ import annotations

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

Result = TypeVar("Result")


@types.coroutine
def cancellable(batch: Awaitable[Result], abort: Callable[[], None]) -> Generator[Any, Any, Result]:
    """Await `batch`. A cancel in mid-batch drops the connection, which commits nothing."""
    steps = batch.__await__()
    task = asyncio.current_task()
    assert task is not None
    cancels_at_start = task.cancelling()
    # `await`, spelled out, to see whether a cancellation that goes in comes out again.
    thrown: BaseException | None = None
    while True:
        cancels = task.cancelling()
        try:
            awaited = steps.send(None) if thrown is None else steps.throw(thrown)
        except StopIteration as finished:
            result: Result = finished.value
            return result
        # asyncpg's own `timeout=` also cancels the task, but takes that back.
        was_own_timeout = task.cancelling() < cancels and task.cancelling() <= cancels_at_start
        if isinstance(thrown, asyncio.CancelledError) and not was_own_timeout:
            awaited.cancel()
            abort()
            steps.close()
            raise thrown
        try:
            thrown = None
            yield awaited
        except BaseException as error:
            thrown = error
