"""The ways in which programs cancel work after a delay. Each tells whether it came to that."""

import asyncio

import anyio


async def by_timeout(work, delay):
    try:
        async with asyncio.timeout(delay) as limit:
            await work
    except TimeoutError:
        if not limit.expired():
            raise
        return True
    return False


async def by_cancelling_twice(work, delay):
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=delay)
    task.cancel()
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return task.cancelled()


async def by_anyio(work, delay):
    with anyio.move_on_after(delay) as scope:
        await work
    return scope.cancelled_caught


CANCELLERS = [by_timeout, by_cancelling_twice, by_anyio]
