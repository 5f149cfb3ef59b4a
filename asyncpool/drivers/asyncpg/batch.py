"""Making asyncpg's executemany safe to cancel.

Cancelled while it still has rows to send, asyncpg swallows the cancellation and waits for ever
for the reply to a Sync that it never sent.
"""

from __future__ import annotations

import asyncio
import types
from collections.abc import Coroutine, Generator
from typing import Any


@types.coroutine
def run_batch(conn: Any, batch: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
    """Await `batch`. A cancel in mid-batch drops the connection, which commits nothing."""
    task = asyncio.current_task()
    assert task is not None
    cancels_at_start = task.cancelling()
    # `await`, spelled out, to see whether a cancellation that goes in comes out again.
    thrown: BaseException | None = None
    while True:
        cancels = task.cancelling()
        try:
            awaited = batch.send(None) if thrown is None else batch.throw(thrown)
        except StopIteration as finished:
            return finished.value
        # asyncpg's own `timeout=` also cancels the task, but takes that back.
        was_own_timeout = task.cancelling() < cancels and task.cancelling() <= cancels_at_start
        if isinstance(thrown, asyncio.CancelledError) and not was_own_timeout:
            awaited.cancel()
            conn.terminate()
            batch.close()
            raise thrown
        try:
            thrown = None
            yield awaited
        except BaseException as error:
            thrown = error
