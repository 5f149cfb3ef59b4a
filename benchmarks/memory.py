"""What the pool holds for each connection and each waiter, and whether use makes it grow."""

import asyncio
import contextlib
import gc
import sys
import tracemalloc

import psutil

from . import databases, pools
from .pools import ASYNCPG, PSYCOPG
from .postgres import point_query, point_query_bare
from .scenario import ASYNCPOOL, Scenario

FEW, MANY = 10, 60
WAITERS = 2000
LEASES = 1_000_000


async def _bytes_held(context):
    """Return how much Python has allocated, and not freed, on entering `context`."""
    tracemalloc.start()
    try:
        async with context:
            gc.collect()
            return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@contextlib.asynccontextmanager
async def _used_pool(open_pool, url, size):
    """A full pool whose connections have each run a query and been reset."""
    everyone_has_one = asyncio.Barrier(size)

    async def use():
        async with pool.acquire() as conn:
            await point_query_bare(conn)
            await everyone_has_one.wait()

    async with open_pool(url, size) as pool:
        await asyncio.gather(*(use() for _ in range(size)))
        await asyncio.sleep(0.2)  # resets may finish after the release
        await point_query(pool)
        yield


@contextlib.asynccontextmanager
async def _used_connections(url, size):
    async with pools.open_dedicated(url, size) as connections:
        await asyncio.gather(*map(point_query_bare, connections))
        yield


async def _per_connection(subject, seconds):
    open_pool, url = subject

    async def slope(make):
        await _bytes_held(make(FEW))  # imports and caches are paid for here
        return (await _bytes_held(make(MANY)) - await _bytes_held(make(FEW))) / (MANY - FEW)

    pooled = await slope(lambda size: _used_pool(open_pool, url, size))
    return {"bytes_each": pooled - await slope(lambda size: _used_connections(url, size))}


@contextlib.asynccontextmanager
async def _waiting(wait):
    tasks = [asyncio.create_task(wait()) for _ in range(WAITERS)]
    await asyncio.sleep(0.05)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _per_waiter(acquire, seconds):
    never = asyncio.get_running_loop().create_future()

    async def wait_for_nothing():
        await never

    async def wait_in_line():
        async with acquire():
            pass

    async with contextlib.AsyncExitStack() as held:
        for _ in range(pools.SIZE):
            await held.enter_async_context(acquire())
        in_line = await _bytes_held(_waiting(wait_in_line))
    return {"bytes_each": (in_line - await _bytes_held(_waiting(wait_for_nothing))) / WAITERS}


async def _over_many_leases(pool, seconds):
    async def borrow(times, contended):
        for _ in range(times):
            async with pool.acquire():
                if contended:
                    await asyncio.sleep(0)

    async def lease(total):
        """Half go to one task, and half to short-lived tasks that queue."""
        await borrow(total // 2, contended=False)
        for _ in range(total // 2 // 1000):
            await asyncio.gather(*(borrow(10, contended=True) for _ in range(100)))
        gc.collect()
        # tracemalloc would take too long. Blocks count objects; resident size shows buffers.
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    before, after = await lease(LEASES // 20), await lease(LEASES)
    return {"objects_gained": after[0] - before[0], "resident_growth": after[1] - before[1]}


SCENARIOS = [
    Scenario(
        "connection",
        "Idle connection, beyond asyncpg's own",
        {
            ASYNCPOOL: lambda url: contextlib.nullcontext((pools.open_asyncpool, url)),
            ASYNCPG: lambda url: contextlib.nullcontext((pools.open_asyncpg, url)),
        },
        _per_connection,
        databases.postgres,
        figures=["bytes_each"],
        once=True,
    ),
    Scenario(
        "waiter",
        "Waiter, beyond its task",
        {
            ASYNCPOOL: lambda url: pools.open_acquirer(url, pools.open_asyncpool, "acquire"),
            ASYNCPG: lambda url: pools.open_acquirer(url, pools.open_asyncpg, "acquire"),
            PSYCOPG: lambda url: pools.open_acquirer(url, pools.open_psycopg, "connection"),
        },
        _per_waiter,
        databases.postgres,
        figures=["bytes_each"],
        once=True,
    ),
    Scenario(
        "leases",
        "A million leases",
        {ASYNCPOOL: pools.open_null_asyncpool},
        _over_many_leases,
        figures=["objects_gained", "resident_growth"],
        once=True,
    ),
]
