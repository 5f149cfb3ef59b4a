"""What falls due with time and with use."""

import asyncio

import pytest

from tests.core.fakes import FakeConnector, QuickConnector, Recorder, takes
from tests.core.virtual import closes, full_pool, hold, now, settle, started, use, virtual


async def grow(pool, size):
    await asyncio.gather(*(hold(pool, 0.01) for _ in range(size)))


@pytest.mark.parametrize("timeout", [0.2, 600])
@pytest.mark.parametrize("floor", [{"min_idle": 2}, {"min_idle": 0, "min_total": 2}])
@virtual
async def test_idle_connections_close_on_time_down_to_the_floor(timeout, floor):
    pool, _ = await full_pool(max_size=5, idle_timeout=timeout, **floor)
    await grow(pool, 5)
    await asyncio.sleep(timeout * 0.9)
    assert pool.stats().idle == 5
    await asyncio.sleep(timeout * 0.15)
    assert pool.stats().idle == 2
    await asyncio.sleep(timeout)
    assert closes(pool) == {"idle_timeout": 3}


@virtual
async def test_light_traffic_keeps_one_connection_and_lets_the_rest_go():
    pool, _ = await full_pool(min_idle=0, idle_timeout=1)
    await grow(pool, 5)
    for _ in range(30):
        await use(pool)
        await asyncio.sleep(0.1)
    assert (pool.stats().size, pool.stats().connects) == (1, 5)


@pytest.mark.parametrize("lifetime", [0.3, 1800])
@virtual
async def test_connections_opened_together_do_not_expire_together(lifetime):
    pool, _ = await full_pool(max_size=20, max_lifetime=lifetime)
    began, ages = now(), []
    pool.add_listener(Recorder(on_close=lambda _: ages.append((now() - began) / lifetime)))
    await asyncio.sleep(lifetime * 1.02)
    assert closes(pool) == {"max_lifetime": 20}
    assert 0.75 <= min(ages) < 0.82 and max(ages) > 0.93
    assert len(set(ages)) > 10
    assert pool.stats().idle == 20


@pytest.mark.parametrize("borrow", [use, hold])
@virtual
async def test_a_borrowed_connection_outlives_its_lifetime_and_retires_on_return(borrow):
    pool, connector = await full_pool(max_size=1, max_lifetime=0.3)
    borrower = await started(borrow(pool, 1))
    await asyncio.sleep(0.9)
    assert not connector.made[0].closed
    await borrower
    await settle()
    assert connector.made[0].closed
    assert connector.calls["reset"] == 0


@virtual
async def test_an_expired_connection_is_not_lent_before_the_housekeeper_gets_to_it():
    pool, _ = await full_pool(max_size=1, max_lifetime=0.3, validate_after=None)
    asyncio.get_running_loop().now += 0.31
    assert await use(pool) == 1


@virtual
async def test_keepalive_pings_idle_connections_with_jitter_and_replaces_dead_ones():
    pool, connector = await full_pool(keepalive=1)
    connector.made[0].dead = True
    await asyncio.sleep(0.79)
    assert connector.calls["ping"] == 0
    await asyncio.sleep(0.05)
    assert 0 < connector.calls["ping"] <= 10
    await asyncio.sleep(0.2)
    assert connector.calls["ping"] >= 10
    assert closes(pool) == {"ping_failed": 1}
    assert pool.stats().idle == 10


@virtual
async def test_keepalive_leaves_a_lent_connection_alone():
    pool, connector = await full_pool(max_size=1, keepalive=0.1)
    await hold(pool, 1)
    assert connector.calls["ping"] == 0


@pytest.mark.parametrize("connector", [FakeConnector, QuickConnector])
@pytest.mark.parametrize("borrow", [use, hold])
@virtual
async def test_max_uses(connector, borrow):
    pool, _ = await full_pool(connector(), max_size=1, max_uses=3)
    assert [await borrow(pool, 0) for _ in range(7)] == [0, 0, 0, 1, 1, 1, 2]
    assert closes(pool) == {"max_uses": 2}


@virtual
async def test_returns_beyond_max_idle_are_closed():
    pool, _ = await full_pool(max_size=5, max_idle=2)
    await grow(pool, 5)
    await settle()
    assert pool.stats().idle == 2
    assert closes(pool) == {"max_idle": 3}


@virtual
async def test_max_idle_zero_still_hands_over_to_waiters():
    pool, _ = await full_pool(max_size=1, max_idle=0)
    assert len(set(await asyncio.gather(*(use(pool, 0.1) for _ in range(3))))) == 1
    await settle()
    assert pool.stats().size == 0


@virtual
async def test_a_closing_connection_keeps_its_slot_and_delays_no_release():
    pool, connector = await full_pool(QuickConnector(close=takes(0.5)), max_size=1, max_uses=1)
    began = now()
    await use(pool)
    assert now() == began
    async with pool.acquire():
        assert now() - began == pytest.approx(0.5)
        assert len(connector.live) == 1
