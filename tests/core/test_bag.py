"""The three tiers, and first come, first served."""

import asyncio
import gc
import weakref

import pytest

from asyncpool import PoolTimeout
from tests.core.fakes import FakeConnector, QuickConnector, takes
from tests.core.virtual import full_pool, hold, now, settle, spawn, started, use, virtual


def hits(pool):
    stats = pool.stats()
    return stats.cache_hits, stats.shared_hits, stats.handoffs


@virtual
async def test_each_tier_serves_and_is_counted():
    pool, _ = await full_pool(max_size=1)
    await hold(pool, 0)
    assert hits(pool) == (0, 1, 0)
    conn = await pool.acquire()
    assert hits(pool) == (1, 1, 0)
    waiter = await started(hold(pool, 0))
    await pool.release(conn)
    await waiter
    assert hits(pool) == (1, 1, 1)


@pytest.mark.parametrize("connector", [FakeConnector, QuickConnector])
@pytest.mark.parametrize("borrow", [use, hold])
@virtual
async def test_a_task_gets_its_own_connection_back_though_another_came_back_later(
    connector, borrow
):
    pool, _ = await full_pool(connector(), max_size=3)
    other = await started(hold(pool, 0.1))
    mine = await borrow(pool, 0)
    assert await other != mine
    assert await borrow(pool, 0) == mine


@virtual
async def test_the_shared_list_lends_what_came_back_last():
    pool, _ = await full_pool(max_size=3)
    *_, last = await asyncio.gather(hold(pool, 0.01), hold(pool, 0.02), hold(pool, 0.03))
    assert await spawn(hold(pool, 0)) == last


@virtual
async def test_child_tasks_never_share_their_parents_connection():
    pool, _ = await full_pool(max_size=4)
    await hold(pool, 0)
    assert len(set(await asyncio.gather(*(hold(pool, 0.1) for _ in range(4))))) == 4


@virtual
async def test_the_cache_keeps_no_connection_alive():
    pool, connector = await full_pool(max_size=1)
    await use(pool)
    await pool.close()
    conn = weakref.ref(connector.made.pop())
    gc.collect()
    assert conn() is None


@pytest.mark.parametrize("by_cache", [True, False])
@virtual
async def test_neither_idle_tier_lends_a_stale_connection_unchecked(by_cache):
    pool, connector = await full_pool(max_size=1)
    if by_cache:
        await hold(pool, 0)
    await asyncio.sleep(1)
    connector.made[0].dead = True
    assert await use(pool) == 1


@virtual
async def test_a_stale_connection_is_not_handed_to_a_waiter_unchecked():
    pool, connector = await full_pool(max_size=1)
    await started(hold(pool, 1))
    connector.made[0].dead = True
    assert await use(pool) == 1


@virtual
async def test_waiters_are_served_in_order_whatever_their_timeouts():
    pool, _ = await full_pool(max_size=1)
    order = []

    async def borrow(number):
        await use(pool, 0.01, timeout=[30, 5, None][number % 3])
        order.append(number)

    await asyncio.gather(*map(borrow, range(20)))
    assert order == list(range(20))


@virtual
async def test_a_task_that_borrows_again_goes_to_the_back():
    pool, _ = await full_pool(QuickConnector(), max_size=1)
    turns = []

    async def work(name):
        for _ in range(20):
            await use(pool)
            turns.append(name)

    await asyncio.gather(*map(work, "abcde"))
    assert "".join(turns) == "abcde" * 20


@virtual
async def test_a_newcomer_does_not_overtake_a_waiter_whose_ping_is_running():
    pool, _ = await full_pool(FakeConnector(ping=takes(0.05)), max_size=1)
    await asyncio.sleep(1)
    first = await started(hold(pool))
    second = await started(hold(pool, label="second"))
    await asyncio.sleep(0.1)
    assert [holder.task for holder in pool.holders()] == [first.get_name()]
    assert not second.done()


@virtual
async def test_200_tasks_on_5_connections_wait_alike():
    pool, _ = await full_pool(max_size=5)
    waits = []

    async def work():
        for _ in range(10):
            asked = now()
            async with pool.acquire() as conn:
                waits.append(now() - asked)
                await conn.query(0.002)

    await asyncio.gather(*(work() for _ in range(200)))
    assert max(waits) < 1.5 * sum(waits) / len(waits)


@virtual
async def test_each_waiter_times_out_at_its_own_deadline():
    pool, _ = await full_pool(max_size=1)
    await started(hold(pool))
    began = now()

    async def time_out(timeout):
        with pytest.raises(PoolTimeout):
            await use(pool, timeout=timeout)
        return now() - began

    timeouts = [2, 3, 0.5, 3, 1, 7, 0]
    assert await asyncio.gather(*map(time_out, timeouts)) == pytest.approx(timeouts, abs=0.002)
    began = now()
    assert await time_out(0.25) == pytest.approx(0.25, abs=0.002)


@pytest.mark.parametrize("ending", ["served", "cancelled"])
@virtual
async def test_a_waiter_that_has_left_leaves_no_timer(ending):
    pool, _ = await full_pool(max_size=1)
    conn = await pool.acquire()
    await started(hold(pool, 0, timeout=30))
    hasty = await started(hold(pool, 0, timeout=20))
    if ending == "cancelled":
        hasty.cancel()
        await settle()
    await pool.release(conn)
    await pool.close()
    assert not asyncio.get_running_loop().timers()


@virtual
async def test_abandoned_waiters_do_not_pile_up():
    pool, _ = await full_pool(max_size=1)
    await started(hold(pool))
    waiters = [spawn(use(pool)) for _ in range(1000)]
    await settle()
    assert pool.stats().waiting == 1000
    assert len(asyncio.get_running_loop().timers()) < 10
    for waiter in waiters:
        waiter.cancel()
    await settle()
    assert pool.stats().waiting == 0


@virtual
async def test_a_task_gets_its_own_connection_back_after_a_ping():
    pool, _ = await full_pool(max_size=3)
    await started(hold(pool, 0.1))
    mine = await hold(pool, 0)
    await asyncio.sleep(1)
    assert await hold(pool, 0) == mine


@virtual
async def test_resume_serves_every_waiter_that_it_can_at_once():
    pool, _ = await full_pool(max_size=3)
    pool.suspend()
    for _ in range(3):
        await started(hold(pool))
    pool.resume()
    assert pool.stats().in_use == 3
