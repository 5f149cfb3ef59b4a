"""Whether an operation costs more in a larger pool or a longer line, on null connections.

Python itself slows down with 100,000 live tasks (cache misses, garbage collection, the heap of
timers), so a bare line of futures is measured too, and asyncpool should grow no more than it.
"""

import asyncio
import collections
import contextlib
from time import process_time

from . import pools
from .loads import closed_loop
from .pools import NO_POOL
from .scenario import ASYNCPOOL, Scenario

SMALL_POOL, LARGE_POOL = 10, 1000
SHORT_LINE, LONG_LINE = 100, 100_000


class _BareLine:
    """The least that a first come, first served line can be: one slot and a deque of futures."""

    def __init__(self):
        self._taken = False
        self._line = collections.deque()

    async def acquire(self, timeout=None):
        if self._taken:
            self._line.append(asyncio.get_running_loop().create_future())
            async with asyncio.timeout(timeout):
                await self._line[-1]
        self._taken = True

    async def release(self, conn):
        while self._line:
            if not (waiter := self._line.popleft()).done():
                waiter.set_result(None)
                return
        self._taken = False


def _growth(small, large):
    return {"cost_small": small, "cost_large": large, "growth": large / small}


@contextlib.asynccontextmanager
async def _small_and_large_pool(url):
    async with contextlib.AsyncExitStack() as stack:
        both = []
        for size in (SMALL_POOL, LARGE_POOL):
            both.append(await stack.enter_async_context(pools.open_null_asyncpool(size=size)))
            await pools.fill(both[-1].acquire, size)
        yield both


async def _lease_from_both(both, seconds):
    costs = []
    for pool in both:

        async def borrow(pool=pool):
            async with pool.acquire():
                await asyncio.sleep(0)

        costs.append((await closed_loop(SMALL_POOL)(borrow, seconds / 2))["client_cpu"])
    return _growth(*costs)


async def _serve_line(pool, length):
    """Let a line form behind the only connection, and serve it."""

    async def take_turn():
        await pool.release(await pool.acquire())

    held = await pool.acquire()
    async with asyncio.TaskGroup() as group:
        for _ in range(length):
            group.create_task(take_turn())
        await asyncio.sleep(0)
        await pool.release(held)


async def _time_out_line(pool, length):
    """Let a line form behind the only connection, and have all of it time out."""

    async def give_up(timeout):
        try:
            await pool.acquire(timeout=timeout)
        except TimeoutError:
            return
        raise AssertionError("a connection was lent twice")

    held = await pool.acquire()
    async with asyncio.TaskGroup() as group:
        for place in range(length):
            # Every second waiter stays a little longer, so that the others leave from mid-line.
            group.create_task(give_up(0.001 + length * 1e-5 * (place % 2)))
    await pool.release(held)


def _short_and_long(work):
    async def load(pool, seconds):
        costs = []
        for length, repeats in ((SHORT_LINE, 100), (LONG_LINE, 1)):
            started = process_time()
            for _ in range(repeats):
                await work(pool, length)
            costs.append((process_time() - started) / (length * repeats))
        return _growth(*costs)

    return load


_LINES = {
    ASYNCPOOL: lambda url: pools.open_null_asyncpool(size=1),
    NO_POOL: lambda url: contextlib.nullcontext(_BareLine()),
}

SCENARIOS = [
    Scenario(
        "pool",
        "CPU per lease, from a pool of 10 to 1,000",
        {ASYNCPOOL: _small_and_large_pool},
        _lease_from_both,
        figures=["growth"],
    ),
    Scenario(
        "line",
        "CPU per waiter served, from a queue of 100 to 100,000",
        _LINES,
        _short_and_long(_serve_line),
        figures=["growth"],
        once=True,
    ),
    Scenario(
        "timeouts",
        "CPU per waiter timed out, from a queue of 100 to 100,000",
        _LINES,
        _short_and_long(_time_out_line),
        figures=["growth"],
        once=True,
    ),
]
