"""Opening connections: how many, how soon, and what happens when that fails."""

import asyncio
import itertools

import pytest

from asyncpool import ConfigError, PoolError, PoolTimeout
from tests.core.fakes import FakeConnector, hang, refuse, swallow_cancel, takes
from tests.core.virtual import full_pool, hold, new_pool, now, spawn, started, use, virtual


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, 10), ({"min_idle": 3}, 3), ({"max_idle": 4}, 4), ({"min_idle": 0, "min_total": 2}, 2)],
)
@virtual
async def test_fills_in_the_background(options, size):
    pool = await new_pool(FakeConnector(connect=takes(0.1)), **options)
    assert pool.stats().idle == 1
    await asyncio.sleep(1)
    assert pool.stats().idle == pool.connector.calls["connect"] == size


@virtual
async def test_min_idle_keeps_spares_beside_long_leases_but_min_total_does_not():
    spares, _ = await full_pool(min_idle=2)
    total, _ = await full_pool(min_idle=0, min_total=2)
    for pool in (spares, total) * 2:
        await started(hold(pool))
    await asyncio.sleep(0.1)
    assert (spares.stats().idle, total.stats().idle) == (2, 0)


@virtual
async def test_a_spike_isserved_by_the_warm_connections():
    pool, connector = await full_pool(FakeConnector(connect=takes(0.15)), min_idle=2, max_size=50)
    began = now()
    await asyncio.gather(*(use(pool, 0.002) for _ in range(50)))
    assert now() - began < 0.12
    await asyncio.sleep(2)
    assert len(connector.made) <= 5


@virtual
async def test_sustained_demand_grows_the_pool_quickly():
    pool, connector = await full_pool(FakeConnector(connect=takes(0.15)), min_idle=2, max_size=30)
    for _ in range(60):
        spawn(hold(pool))
    await asyncio.sleep(1)
    assert pool.stats().in_use == connector.calls["connect"] == 30


@virtual
async def test_a_waiter_takes_a_returned_connection_before_its_slow_connect_ends():
    pool, connector = await full_pool(min_idle=0, max_size=2)
    connector.steps["connect"] = takes(5)
    await started(hold(pool, 0.1))
    began = now()
    assert await use(pool) == 0
    assert now() - began == pytest.approx(0.1)


@pytest.mark.parametrize("outage", [8, 8.1, 8.2, 200])
@virtual
async def test_an_outage_is_retried_gently_and_its_end_seen_quickly(outage):
    connector = FakeConnector(connect=refuse)
    pool = await new_pool(connector, open_timeout=None, acquire_timeout=None)
    waiters = [spawn(use(pool)) for _ in range(50)]
    await asyncio.sleep(outage)
    times = connector.connect_times
    assert all(later - earlier >= 1 for earlier, later in zip(times, times[10:], strict=False))
    del connector.steps["connect"]
    async with asyncio.timeout(0.5):
        await asyncio.gather(*waiters)


@virtual
async def test_retries_slow_down_without_demand_and_speed_up_for_a_waiter():
    connector = FakeConnector(connect=refuse)
    pool = await new_pool(connector, open_timeout=None)
    await asyncio.sleep(120)
    pauses = [later - earlier for earlier, later in itertools.pairwise(connector.connect_times)]
    assert pauses[0] <= 0.31
    assert all(5 < pause <= 10.01 for pause in pauses[7:])
    assert len(set(pauses[7:])) > 5
    del connector.steps["connect"]
    await use(pool, timeout=0.5)


@virtual
async def test_a_pool_that_wants_nothing_lets_the_database_sleep():
    pool = await new_pool(min_idle=0, open_timeout=None)
    await asyncio.sleep(300)
    assert not pool.connector.calls


@virtual
async def test_one_stuck_attempt_does_not_block_the_rest():
    connector = FakeConnector()
    connector.once["connect"] = hang
    pool = await new_pool(connector, open_timeout=None, min_idle=0)
    await use(pool, timeout=0.6)
    await asyncio.sleep(10)
    assert pool.stats().connecting == 0
    assert pool.stats().connect_failures == 1


@virtual
async def test_stuck_attempts_in_every_slot_do_not_hide_the_servers_return():
    connector = FakeConnector(connect=hang)
    pool = await new_pool(connector, open_timeout=None, max_size=3)
    await asyncio.sleep(4)
    assert pool.stats().connecting == 3
    del connector.steps["connect"]
    await use(pool, timeout=0.6)


@pytest.mark.parametrize("size", [1, 2, 5])
@virtual
async def test_a_slow_connect_is_left_to_finish(size):
    began = now()
    await new_pool(FakeConnector(connect=takes(6)), max_size=size)
    assert now() - began == pytest.approx(6)


@virtual
async def test_a_connection_that_arrives_after_its_deadline_is_closed():
    connector = FakeConnector(close=hang)
    connector.once["connect"] = swallow_cancel
    pool = await new_pool(connector, open_timeout=None, max_size=1, connect_timeout=1)
    await asyncio.sleep(3)
    assert connector.made[0].closed
    assert await use(pool) == 1


@virtual
async def test_each_host_has_its_own_connect_timeout():
    connector = FakeConnector(connect=takes(2.5))
    connector.host_count = lambda: 3
    pool = await new_pool(connector, connect_timeout=1, max_size=1)
    assert pool.stats().connects == 1


@pytest.mark.parametrize("is_async", [False, True])
@virtual
async def test_connect_args_are_asked_for_before_each_connect(is_async):
    tokens = itertools.count()

    def ask():
        arguments = {"token": next(tokens)}
        return asyncio.sleep(0, arguments) if is_async else arguments

    _, connector = await full_pool(max_size=3, connect_args=ask)
    assert sorted(conn.arguments["token"] for conn in connector.made) == [0, 1, 2]


@virtual
async def test_mistakes_in_connecting_are_named():
    with pytest.raises(ConfigError, match="connect_args must give a mapping, not str"):
        await new_pool(connect_args=lambda: "secret")
    connector = FakeConnector()
    connector.connect = lambda: asyncio.sleep(0)
    with pytest.raises(PoolError, match="connect returned None"):
        await new_pool(connector)


@virtual
async def test_zero_timeout_does_not_queue_but_grows_the_pool_for_next_time():
    pool, _ = await full_pool(min_idle=0, acquire_timeout=0)
    await started(hold(pool))
    with pytest.raises(PoolTimeout):
        await use(pool)
    await asyncio.sleep(1)
    assert await use(pool) == 1
