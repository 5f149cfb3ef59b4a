"""What the pool does for drivers that defer resets, see sockets close, or have one writer."""

import asyncio

import pytest

from asyncpool import ConnectionReleased
from tests.core.fakes import FakeConnector, QuickConnector, Recorder, SingleWriterConnector, takes
from tests.core.virtual import (
    closes,
    full_pool,
    hold,
    now,
    settle,
    spawn,
    started,
    use,
    virtual,
    virtual_loop,
)


class DeferringConnector(QuickConnector):
    def __init__(self):
        super().__init__()
        self.deferred = set()

    def try_reset(self, conn, whole_session):
        self.deferred.add(conn)
        return super().try_reset(conn, whole_session)

    def flush(self, conn):
        self.deferred.discard(conn)


class WatchingConnector(FakeConnector):
    def is_closed(self, conn):
        return conn.dead


def test_a_deferred_reset_is_sent_before_the_loop_stops():
    with virtual_loop() as loop:
        pool, connector = loop.run_until_complete(full_pool(DeferringConnector(), max_size=2))
        loop.run_until_complete(use(pool))
        assert pool.stats().quick_resets == 1
        assert not connector.deferred


def test_so_is_that_of_the_job_which_opens_the_pool():
    async def job():
        pool, connector = await full_pool(DeferringConnector(), max_size=2)
        await use(pool)
        await settle()
        assert connector.deferred  # the loop cannot be done while this task runs
        return connector

    with virtual_loop() as loop:
        assert not loop.run_until_complete(job()).deferred


@virtual
async def test_resets_stay_deferred_while_another_statement_runs():
    pool, connector = await spawn(full_pool(DeferringConnector(), max_size=2))
    slow = await started(use(pool, 1))
    await use(pool)
    await settle()
    assert len(connector.deferred) == 1
    await slow
    assert not connector.deferred


@pytest.mark.parametrize("how", ["block", "by hand"])
def test_a_job_that_times_out_is_rolled_back_before_the_loop_stops(how):
    async def job(pool):
        async with asyncio.timeout(1):
            if how == "block":
                async with pool.transaction():
                    await asyncio.sleep(5)
            conn = await pool.acquire()
            try:
                await conn.begin()
                await asyncio.sleep(5)
            finally:
                await pool.release(conn)

    with virtual_loop() as loop:
        connector = FakeConnector(rollback=takes(0.05))
        pool, _ = loop.run_until_complete(full_pool(connector, max_size=1))
        with pytest.raises(TimeoutError):
            loop.run_until_complete(job(pool))
        assert connector.made[0].is_clean


@pytest.mark.parametrize(("reports", "within"), [(True, 0.01), (False, 0.51)])
@virtual
async def test_an_idle_pool_replaces_connections_that_the_server_closed(reports, within):
    pool, connector = await full_pool(WatchingConnector(), max_size=3)
    for conn in connector.made:
        conn.dead = True
    if reports:
        connector.on_disconnect()
    await asyncio.sleep(within)
    assert [conn.number for conn in connector.live] == [3, 4, 5]
    assert pool.stats().idle == 3


@virtual
async def test_a_full_pool_is_unreachable_once_all_its_connections_are_closed():
    pool, connector = await full_pool(WatchingConnector(), max_size=2)
    for _ in range(2):
        await started(hold(pool))
    statuses = []
    for conn in connector.made:
        conn.dead = True
        statuses.append((await pool.health()).status)
    assert statuses == ["saturated", "unreachable"]


@virtual
async def test_closing_a_handle_stops_its_running_statement_at_once():
    pool, connector = await full_pool(max_size=1)
    conn = await pool.acquire()
    await started(conn.query(60))
    await conn.close()
    await settle()
    assert connector.made[0].closed
    assert closes(pool) == {"interrupted": 1}
    with pytest.raises(ConnectionReleased, match="closed while a statement was running"):
        await conn.query()


@virtual
async def test_time_in_the_write_queue_is_reported():
    pool, _ = await full_pool(SingleWriterConnector(), max_size=2)
    pool.add_listener(recorder := Recorder())

    async def write():
        async with pool.transaction():
            await asyncio.sleep(1)

    await asyncio.gather(write(), write())
    assert recorder.seen["on_acquire"] == pytest.approx([0, 1], abs=0.01)
    assert pool.stats().request_time == pytest.approx(1, abs=0.01)


@virtual
async def test_check_connections_waits_for_its_pings():
    pool, connector = await full_pool(FakeConnector(ping=takes(0.05)), max_size=2)
    connector.made[0].dead = True
    began = now()
    await pool.check_connections()
    assert now() - began == pytest.approx(0.05, abs=0.01)
    assert closes(pool) == {"ping_failed": 1}
