"""Steering a running pool."""

import asyncio

import pytest

from asyncpool import ConfigError, ConnectionReleased, PoolTimeout, TooManyWaiters, UncommittedWork
from tests.core.fakes import FakeConnector, SingleWriterConnector, hang, refuse, takes
from tests.core.virtual import closes, full_pool, hold, new_pool, now, settle, started, use, virtual


@virtual
async def test_an_overdue_lease_is_destroyed_and_replaced_only_once_someone_waits():
    pool, connector = await full_pool(max_size=1, max_checkout_time=1)
    old = await pool.acquire()
    await asyncio.sleep(5.2)
    assert await old.query() == 0
    new = await pool.acquire(timeout=0.01)
    assert new.number == 1 and connector.made[0].closed
    with pytest.raises(ConnectionReleased, match=r"claimed as overdue after 5\.2s"):
        await old.query()
    await pool.release(old)
    stats = pool.stats()
    assert (stats.in_use, stats.claimed_overdue, closes(pool)) == (1, 1, {"overdue": 1})
    assert stats.average_overdue_checkout_time == pytest.approx(5.2, abs=0.01)
    assert stats.checkout_time == stats.overdue_checkout_time


@virtual
async def test_one_waiter_claims_only_the_oldest_and_not_before_it_is_overdue():
    pool, _ = await full_pool(max_size=2, max_checkout_time=1)
    began = now()
    await started(hold(pool, label="oldest"))
    await asyncio.sleep(0.001)
    await started(hold(pool, label="newer"))
    await use(pool, 0.5)
    assert now() - began == pytest.approx(1.5, abs=0.02)
    assert [holder.label for holder in pool.holders()] == ["newer"]


@pytest.mark.parametrize("borrow", ["acquire", "transaction"])
@virtual
async def test_a_claimed_transaction_does_not_end_as_a_success(borrow):
    pool, connector = await full_pool(max_size=1, max_checkout_time=1)
    with pytest.raises(UncommittedWork, match="claimed as overdue"):
        async with getattr(pool, borrow)() as conn:
            await conn.begin("row")
            await (await started(use(pool)))
    assert not connector.committed


@virtual
async def test_an_overdue_writer_loses_the_turn():
    pool, _ = await full_pool(SingleWriterConnector(), max_checkout_time=1)

    async def dawdle():
        async with pool.transaction():
            await hang()

    await started(dawdle())
    await pool.execute("statement")
    assert pool.stats().claimed_overdue == 1


@virtual
async def test_suspend_stops_lending_and_connecting_and_waiters_keep_their_deadlines():
    pool, connector = await full_pool(max_size=3)
    lent = await pool.acquire()
    pool.suspend()
    hasty, patient = await started(use(pool, timeout=0.1)), await started(use(pool))
    await pool.release(lent)
    await asyncio.sleep(0.2)
    assert isinstance(hasty.exception(), PoolTimeout) and not patient.done()
    pool.resume()
    await settle()
    assert patient.done() and connector.calls["ping"] == 0

    pool.suspend()
    await pool.expire_connections()
    await asyncio.sleep(1)
    assert not connector.live
    pool.resume()
    await settle()
    assert pool.stats().idle == 3


@virtual
async def test_evict_lets_the_borrower_finish():
    pool, _ = await full_pool(max_size=1)
    async with pool.acquire() as conn:
        pool.evict(conn)
        assert await conn.query() == 0
    assert await use(pool) == 1
    assert closes(pool) == {"evicted": 1}
    with pytest.raises(ConnectionReleased):
        pool.evict(conn)


@virtual
async def test_expire_replaces_idle_connections_now_and_lent_ones_on_return():
    pool, connector = await full_pool(max_size=3)
    async with pool.acquire() as conn:
        await pool.expire_connections()
        await settle()
        assert [conn.number for conn in connector.live] == [conn.number, 3, 4]
    await settle()
    assert closes(pool) == {"expired": 3}


@virtual
async def test_max_waiters_sheds_load():
    pool, _ = await full_pool(max_size=1, max_waiters=2)
    admitted = [await started(use(pool, 0.1)) for _ in range(3)]
    with pytest.raises(TooManyWaiters, match=r"the queue is full \(max_waiters 2\)"):
        await use(pool)
    assert await asyncio.gather(*admitted) == [0, 0, 0]
    assert pool.stats().rejections == 1


@pytest.mark.parametrize("option", ["max_waiters", "acquire_timeout"])
@virtual
async def test_waiting_for_a_ping_or_a_reset_is_not_queueing(option):
    connector = FakeConnector(ping=takes(0.01), reset=takes(0.01))
    pool, _ = await full_pool(connector, max_size=1, **{option: 0})
    await asyncio.sleep(1)
    assert [await use(pool), await use(pool)] == [0, 0]


@virtual
async def test_growing_serves_the_waiters_at_once():
    pool, _ = await full_pool(max_size=1)
    for _ in range(3):
        await started(hold(pool))
    pool.reconfigure(max_size=5)
    await settle()
    assert (pool.stats().in_use, pool.stats().idle, pool.config.min_idle) == (3, 2, 5)


@virtual
async def test_shrinking_closes_idle_connections_now_and_drains_the_rest():
    pool, _ = await full_pool(max_size=5, validate_after=None)
    for seconds in (1, 2, 3):
        await started(hold(pool, seconds))
    pool.reconfigure(max_size=1)
    await settle()
    assert pool.stats().size == 3
    began = now()
    await use(pool)
    assert now() - began == pytest.approx(3)
    assert closes(pool) == {"shrink": 4}


@virtual
async def test_new_limits_apply_to_the_connections_that_exist():
    pool, _ = await full_pool(max_size=5)
    pool.reconfigure(max_idle=3)
    assert pool.stats().idle == 3
    pool.reconfigure(min_idle=0, idle_timeout=0.2, acquire_timeout=0.1)
    await asyncio.sleep(0.21)
    assert pool.stats().size == 0
    pool.suspend()
    with pytest.raises(PoolTimeout, match=r"after 0\.1s"):
        await use(pool)


@virtual
async def test_new_connect_args_replace_every_connection():
    pool, connector = await full_pool(max_size=2, connect_args={"host": "a"})
    pool.reconfigure(connect_args={"host": "a"})
    assert not closes(pool)
    pool.reconfigure(connect_args={"host": "b"})
    await settle()
    assert [conn.arguments for conn in connector.live] == [{"host": "b"}] * 2


@pytest.mark.parametrize("trouble", [hang, refuse])
@virtual
async def test_a_new_target_does_not_wait_for_the_old_one(trouble):
    pool = await new_pool(FakeConnector(connect=trouble), max_size=1, open_timeout=None)
    await asyncio.sleep(5)
    pool.connector.steps.clear()
    pool.reconfigure(connect_args={"host": "b"})
    await settle()
    assert pool.stats().idle == 1


@pytest.mark.parametrize("bad", [{"min_idle": 99}, {"name": "other"}, {"pool_size": 3}])
@virtual
async def test_a_refused_change_changes_nothing(bad):
    pool, _ = await full_pool()
    before = pool.config
    with pytest.raises(ConfigError):
        pool.reconfigure(acquire_timeout=1, **bad)
    assert pool.config is before
