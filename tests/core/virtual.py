"""An event loop whose clock jumps to the next timer, and that checks the pools on every turn."""

import asyncio
import contextlib
import functools
import gc
import random
import selectors
from types import SimpleNamespace
from unittest import mock

import asyncpool
from tests.core.fakes import FakeConnector
from tests.core.invariants import check_always, check_at_rest, check_closed, check_group

_START, _LONGEST_RUN = 1000.0, 20_000


class _Selector(selectors.SelectSelector):
    def select(self, timeout=None):
        if timeout != 0:
            self.loop.rest(timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        selector = _Selector()
        selector.loop = self
        self.now = _START
        self.wall_offset = 0.0
        self.turns = 0  # since time last passed
        self.pools = []
        self.groups = []
        self.errors = []
        super().__init__(selector)
        self.set_debug(False)  # it would take each jump of the clock for a slow callback
        self.set_exception_handler(lambda _, context: self.errors.append(context))

    def time(self):
        return self.now

    def rest(self, seconds):
        assert seconds is not None and self.now < _START + _LONGEST_RUN, "the test hangs"
        for pool in self.pools:
            check_at_rest(pool)
        for group in self.groups:
            check_group(group, at_rest=True)
        self.now += seconds
        self.turns = 0

    def _run_once(self):
        super()._run_once()
        self.turns += 1
        assert self.turns < 5000, "the loop spins"
        for pool in self.pools:
            check_always(pool)
        for group in self.groups:
            check_group(group)

    def timers(self):
        return [timer for timer in self._scheduled if not timer.cancelled()]


@contextlib.contextmanager
def virtual_loop():
    """A loop that, on the way out, terminates its pools and checks that they left nothing."""
    loop = VirtualLoop()
    clocks = SimpleNamespace(time=lambda: loop.now + loop.wall_offset, monotonic=loop.time)
    with contextlib.ExitStack() as stack:
        stack.callback(loop.close)
        for module in ("core.lender", "core.watchdog", "base.events"):
            stack.enter_context(mock.patch(f"asyncpool.{module}.time", clocks))
        jitter = random.Random(1)
        for module in ("core.bag.entry", "core.filler"):
            stack.enter_context(mock.patch(f"asyncpool.{module}.random", jitter))
        try:
            yield loop
        except BaseException:
            pools, loop.pools, loop.groups = loop.pools, [], []
            with contextlib.suppress(Exception):
                loop.run_until_complete(_wind_up(pools))
            raise
        loop.run_until_complete(_wind_up(loop.pools))
        for pool in loop.pools:
            check_closed(pool)
        assert not loop.timers()
        assert not asyncio.all_tasks(loop)
        gc.collect(0)
        assert not loop.errors


_spawned = []


async def _wind_up(pools):
    tasks, _spawned[:] = list(_spawned), []
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for pool in pools:
        await shut(pool, terminate=True)
    for group in asyncio.get_running_loop().groups:
        await group.close()
        await asyncio.sleep(1.01)


async def shut(pool, *, terminate):
    """Close a pool, and wait out any work that ignores its first cancellation."""
    if terminate:
        pool.terminate()
    await pool.close()
    await settle()
    if pool._state.tasks:
        await asyncio.sleep(1.01)


def virtual(test):
    """Run an async test on a virtual loop."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with virtual_loop() as loop:
            loop.run_until_complete(test(*args, **kwargs))

    return run


def new_pool(connector=None, **options):
    """A pool whose invariants the running virtual loop checks."""
    pool = asyncpool.create_pool(connector or FakeConnector(), **options)
    asyncio.get_running_loop().pools.append(pool)
    return pool


async def full_pool(connector=None, **options):
    """An open pool that has finished filling, and its connector."""
    pool = await new_pool(connector, **options)
    await settle()
    while pool.stats().connecting:
        await asyncio.sleep(0.01)
        await settle()
    return pool, pool.connector


def now():
    return asyncio.get_running_loop().time()


async def settle():
    """Let everything run that can without time passing."""
    await asyncio.sleep(0)
    while asyncio.get_running_loop()._ready:
        await asyncio.sleep(0)


def spawn(awaitable):
    """Start a task that is cancelled when the test ends."""
    _spawned.append(asyncio.ensure_future(awaitable))
    return _spawned[-1]


async def started(awaitable):
    task = spawn(awaitable)
    await settle()
    return task


async def use(pool, seconds=0, **options):
    """Borrow, run one query that takes `seconds`, and return the connection's number."""
    async with pool.acquire(**options) as conn:
        return await conn.query(seconds)


async def hold(pool, seconds=3600, **options):
    """Borrow and do nothing with the connection."""
    async with pool.acquire(**options) as conn:
        number = conn.number
        await asyncio.sleep(seconds)
    return number


def closes(pool):
    return {str(reason): count for reason, count in pool.stats().closes.items() if count}
