"""Dead connections, and how they are kept from borrowers."""

import asyncio
import contextlib

import pytest

from asyncpool import PoolTimeout
from tests.core.fakes import (
    FakeConnector,
    QuickConnector,
    ReadOnly,
    explode,
    hang,
    raise_cancelled,
    takes,
)
from tests.core.virtual import closes, full_pool, hold, now, settle, started, use, virtual


@pytest.mark.parametrize(
    ("window", "idle", "pings"), [(0.5, 0.49, 0), (0.5, 0.51, 1), (0, 0, 1), (None, 60, 0)]
)
@virtual
async def test_validate_after(window, idle, pings):
    pool, connector = await full_pool(max_size=3, validate_after=window)
    await asyncio.sleep(idle)
    await use(pool)
    assert connector.calls["ping"] == pings


@pytest.mark.parametrize("kind", [FakeConnector, QuickConnector])
@virtual
async def test_a_connection_in_steady_use_is_never_pinged(kind):
    pool, connector = await full_pool(kind(), max_size=1)
    for _ in range(10):
        await use(pool, 0.3)
    assert connector.calls["ping"] == 0


@pytest.mark.parametrize(("how", "within"), [("dead", 0.01), ("silent", 2)])
@virtual
async def test_a_borrower_gets_a_new_connection_when_all_idle_ones_are_lost(how, within):
    pool, connector = await full_pool()
    await asyncio.sleep(1)
    for conn in connector.made:
        setattr(conn, how, True)
    assert await use(pool, timeout=within) >= 10
    await asyncio.sleep(3)
    assert closes(pool) == {"ping_failed": 10}
    assert pool.stats().bad_connections == pool.stats().idle == 10


@virtual
async def test_one_slow_ping_does_not_hold_up_its_borrower():
    pool, connector = await full_pool(max_size=2)
    await asyncio.sleep(1)
    connector.once["ping"] = hang
    await use(pool, timeout=0.2)
    assert connector.calls["ping"] == 2


@pytest.mark.parametrize("trouble", [explode, raise_cancelled, hang])
@virtual
async def test_any_failure_of_a_ping_discards(trouble, caplog):
    pool, connector = await full_pool(max_size=1)
    await asyncio.sleep(1)
    connector.once["ping"] = trouble
    assert await use(pool) == 1
    assert "closing a connection that failed a ping" in caplog.text


@virtual
async def test_total_silence_costs_the_acquire_timeout_and_no_more():
    pool, connector = await full_pool()
    await asyncio.sleep(1)
    connector.steps.update(ping=hang, connect=hang, close=hang)
    began = now()
    with pytest.raises(PoolTimeout, match="the database has not answered yet"):
        await use(pool, timeout=3)
    assert now() - began == pytest.approx(3, abs=0.002)


@virtual
async def test_one_acquire_gives_up_after_too_many_bad_connections():
    pool, _ = await full_pool(
        FakeConnector(ping=explode), max_size=1, validate_after=0, bad_connection_tolerance=2
    )
    with pytest.raises(PoolTimeout, match=r"gave up after 4 bad connections.*boom") as caught:
        await use(pool)
    assert isinstance(caught.value.__cause__, RuntimeError)


@virtual
async def test_a_blocked_loop_does_not_condemn_a_healthy_connection():
    async def slow_because_blocked():
        asyncio.get_running_loop().now += 5
        await asyncio.sleep(0.01)

    pool, connector = await full_pool(max_size=1)
    await asyncio.sleep(1)
    connector.once["ping"] = slow_because_blocked
    assert await use(pool) == 0


@virtual
async def test_a_frozen_process_revalidates_before_lending(caplog):
    pool, connector = await full_pool(max_size=2)
    for conn in connector.made:
        conn.dead = True
    asyncio.get_running_loop().wall_offset += 3600
    assert await use(pool) >= 2
    assert pool.stats().clock_jumps == 1
    assert "the clock jumped 3600.0s" in caplog.text


@virtual
async def test_a_connection_that_shows_signs_of_death_is_pinged_at_once():
    pool, connector = await full_pool(max_size=1)
    connector.needs_ping = lambda conn: conn.dead
    connector.made[0].dead = True
    await asyncio.sleep(0.01)
    assert await use(pool) == 1


@virtual
async def test_a_fatal_error_evicts_though_it_is_caught_and_casts_doubt_on_the_rest():
    pool, connector = await full_pool(max_size=3)
    lent = await pool.acquire()
    for conn in connector.made:
        conn.dead = True
    async with pool.acquire() as conn:
        with contextlib.suppress(OSError):
            await conn.query()
    await pool.release(lent)
    assert min(await asyncio.gather(*(use(pool, 0.1) for _ in range(3)))) >= 3
    assert closes(pool) == {"broken": 1, "ping_failed": 2}


@virtual
async def test_a_connection_that_dies_in_many_ways_at_once_is_freed_once():
    pool, connector = await full_pool(
        FakeConnector(close=takes(0.1)), max_size=1, max_uses=1, max_lifetime=1
    )
    async with pool.acquire() as conn:
        pool.evict(conn)
        await pool.expire_connections()
        await asyncio.sleep(1)
        with contextlib.suppress(OSError):
            await conn.fail(OSError())
        await conn.close()
    await settle()
    assert sum(closes(pool).values()) == 1
    assert pool.stats().size == len(connector.live) == 1


@virtual
async def test_a_failover_retires_the_generation_once():
    pool, connector = await full_pool(max_size=4)
    bystander = await started(hold(pool, 0.1))
    for conn in [await pool.acquire(), await pool.acquire()]:
        with pytest.raises(ReadOnly):
            await conn.fail(ReadOnly())
        await pool.release(conn)
        await settle()
    await bystander
    await settle()
    assert closes(pool) == {"failover": 4}
    assert [conn.number for conn in connector.live] == [4, 5, 6, 7]


@pytest.mark.parametrize("used", [False, True])
@virtual
async def test_a_connection_doubted_while_lent_is_pinged_before_its_next_lease(used):
    pool, connector = await full_pool(QuickConnector(), max_size=2, min_idle=0, min_total=2)
    doubted, broken = await pool.acquire(), await pool.acquire()
    if used:
        await doubted.query()
    connector.made[doubted.number].dead = True
    with pytest.raises(ConnectionResetError):
        await broken.fail(ConnectionResetError())
    await pool.release(doubted)
    assert await use(pool) == 2
    await pool.release(broken)
