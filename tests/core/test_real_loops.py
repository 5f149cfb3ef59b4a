"""Real event loops, threads and processes."""

import asyncio
import contextlib
import gc
import random
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import pytest

from asyncpool import PoolError, PoolTimeout, create_pool
from tests.core.fakes import BareConnector, FakeConnector, hang
from tests.core.invariants import check_always, check_closed
from tests.core.virtual import hold, use


@pytest.fixture
def run(loop_factory):
    """`asyncio.run`, on the kind of loop under test."""

    def run(coroutine):
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            return runner.run(coroutine)

    return run


@pytest.mark.parametrize("eager", [False, True] if sys.version_info >= (3, 12) else [False])
async def test_a_storm_of_cancellations_loses_no_slot(eager):
    if eager:
        # Not asyncio's own factory, which in 3.13.0 refuses a keyword that uvloop passes.
        def start_eagerly(loop, coro, **options):
            return asyncio.Task(coro, loop=loop, **options | {"eager_start": True})

        asyncio.get_running_loop().set_task_factory(start_eagerly)
    chance = random.Random(0)

    async def request():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(chance.random() / 20):
                async with chance.choice([pool.acquire, pool.transaction])() as conn:
                    await conn.query(chance.random() / 500)
        check_always(pool)

    async with create_pool(FakeConnector(), max_size=4, max_uses=7) as pool:
        for _ in range(3):
            await asyncio.gather(*(request() for _ in range(200)))
        for conn in [await pool.acquire() for _ in range(4)]:
            await pool.release(conn)
    check_closed(pool)


async def test_short_deadlines_are_kept():
    async with create_pool(FakeConnector(), max_size=1, max_lifetime=0.02) as pool:
        async with pool.acquire():
            with pytest.raises(PoolTimeout):
                await asyncio.create_task(use(pool, timeout=0.01))
        async with asyncio.timeout(30):
            while await use(pool) < 3:
                await asyncio.sleep(0.005)


async def test_use_from_another_thread_is_an_error_that_says_so(run):
    async with create_pool(FakeConnector()) as pool:
        conn = await pool.acquire()
        for misuse in (use(pool), pool.release(conn), pool.health(), pool.open(), pool.close()):
            with pytest.raises(PoolError, match="another event loop, which is not this one"):
                await asyncio.to_thread(run, misuse)
        for control in (pool.suspend, pool.terminate, pool.reconfigure):
            with pytest.raises(PoolError, match="another event loop"):
                await asyncio.to_thread(control)
        assert (await asyncio.to_thread(pool.stats)).in_use == 1
        await pool.release(conn)


def test_use_from_another_loop_in_the_same_thread_is_an_error(loop_factory, run):
    pool = create_pool(FakeConnector())
    with asyncio.Runner(loop_factory=loop_factory) as first:
        first.run(pool.open())
        first.run(use(pool))
        with pytest.raises(PoolError, match="another event loop, which is not this one"):
            run(use(pool))
    with pytest.raises(PoolError, match="another event loop, which has been closed"):
        run(use(pool))

    async def reopen():
        async with pool:
            return await use(pool)

    assert run(reopen()) > 0
    check_closed(pool)


def test_a_pool_can_be_reopened_after_its_loop_was_closed_by_hand(loop_factory, run):
    pool, loop = create_pool(FakeConnector(), max_size=1), loop_factory()
    loop.run_until_complete(pool.open())
    loop.close()
    run(pool.open())
    assert len(pool.connector.made) == 2
    check_closed(pool)


@pytest.mark.parametrize("kind", [FakeConnector, BareConnector])
@pytest.mark.parametrize("stuck", [None, "connect", "ping", "reset"])
def test_a_pool_left_open_is_closed_quietly_with_its_loop(kind, stuck, run, caplog):
    pool = create_pool(kind(), max_size=4, validate_after=0, close_timeout=None)
    kept = []

    async def main():
        await pool.open()
        kept.append(await pool.acquire())
        pool.connector.once[stuck] = hang
        for borrower in (hold(pool), use(pool), use(pool, 60), use(pool), hold(pool), hold(pool)):
            kept.append(asyncio.create_task(borrower))
        await asyncio.sleep(0.01)

    run(main())
    check_closed(pool)
    assert not [message for message in caplog.messages if "was blocked" not in message]


def test_clean_up_code_can_use_the_pool_while_its_loop_winds_up(run):
    pool = create_pool(FakeConnector(), validate_after=None)
    kept, done = [], []

    async def worker():
        try:
            await hang()
        finally:
            done.append(await use(pool, 0.01))

    async def stream():
        try:
            yield
        finally:
            done.append(await use(pool, 0.01))

    async def main():
        await pool.open()
        kept.extend([asyncio.create_task(worker()), stream()])
        await anext(kept[1])
        await asyncio.sleep(0.01)

    run(main())
    assert len(done) == 2
    check_closed(pool)


async def test_a_closed_pool_is_freed():
    async with create_pool(FakeConnector()) as pool:
        await use(pool)
    engine = weakref.ref(pool._engine)
    del pool
    await asyncio.sleep(0)
    gc.collect()
    assert engine() is None


def test_a_forked_child_starts_afresh_and_leaves_the_parents_connections_alone():
    program = """
        import asyncio, os
        import asyncpool
        from tests.core.fakes import FakeConnector

        pool = asyncpool.create_pool(FakeConnector(), max_size=2, min_idle=0, keepalive=0.01)
        loop = asyncio.new_event_loop()
        loop.run_until_complete(pool.open())

        async def borrow():
            return await pool.acquire()

        async def work():
            async with pool.acquire() as conn:
                return await conn.query()

        async def child():
            assert await work() >= len(inherited)
            try:
                await held.query()
            except asyncpool.ConnectionReleased as error:
                print(error)
            await pool.release(held)
            await pool.close()
            assert all(conn.is_clean and not conn.closed for conn in inherited)

        held = loop.run_until_complete(borrow())
        inherited = list(pool.connector.made)
        if os.fork() == 0:
            asyncio.run(child())
        else:
            assert os.wait()[1] == 0
            assert loop.run_until_complete(held.query()) == 0
            pool.terminate()
            loop.close()
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
    assert "it belongs to the process that forked this one" in result.stdout


def test_a_child_forked_after_the_opening_loop_has_ended_starts_afresh():
    program = """
        import asyncio, os
        import asyncpool
        from tests.core.fakes import FakeConnector

        pool = asyncpool.create_pool(FakeConnector())
        asyncio.run(pool.open())

        async def child():
            async with pool.acquire() as conn:
                await conn.query()
            print("served")

        if os.fork() == 0:
            asyncio.run(child())
        else:
            assert os.wait()[1] == 0
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("served\n", "")
