"""Waiting for a condition instead of sleeping and hoping."""

import asyncio
import inspect
import time


async def eventually(predicate, timeout=10.0, interval=0.005):
    """Poll a sync or async `predicate` and return its first true result, or fail the test."""
    __tracebackhide__ = True
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while True:
        result = predicate()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if loop.time() >= deadline:
            raise AssertionError(f"the condition was still {result!r} after {timeout} s")
        await asyncio.sleep(interval)


def block_until(predicate, what, timeout=60.0):
    """The blocking counterpart of `eventually`, for code that runs outside a loop."""
    deadline = time.monotonic() + timeout
    while not predicate():
        if time.monotonic() >= deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.01)
