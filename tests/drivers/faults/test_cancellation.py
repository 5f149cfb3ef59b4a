"""Cancellation at the worst moments, on real sockets."""

import asyncio
import contextlib
import itertools
import types

import anyio
import pytest

from tests.drivers.conformance.database import INSERT
from tests.drivers.conformance.drivers import POSTGRES, on
from tests.rig import eventually

from .checks import PATIENCE, cancelled, filled, full_capacity


def cancel_at(point, moment, work):
    """Run `work` in a task that is cancelled at its suspension number `point`, if it gets there."""

    def cancel(waited_for):
        if moment == "as it wakes" and waited_for is not None:
            waited_for.add_done_callback(lambda _: task.cancel())
        else:
            task.cancel()

    @types.coroutine
    def stepped():
        resume, value = work.send, None
        for count in itertools.count():
            try:
                waited_for = resume(value)
            except StopIteration:
                return count
            if count == point or (count > point and moment == "from then on"):
                cancel(waited_for)
            try:
                resume, value = work.send, (yield waited_for)
            except BaseException as error:
                resume, value = work.throw, error

    async def run():
        suspensions = await stepped()
        assert suspensions <= point, "the cancellation was swallowed"

    task = asyncio.create_task(run())
    return task


@pytest.mark.parametrize("moment", ["as it sleeps", "as it wakes", "from then on"])
async def test_cancelling_at_every_suspension_point_leaves_a_whole_pool(driver, db, moment):
    value = driver.setting_values[0]

    async def life(pool, acknowledged, number):
        await pool.open()
        async with pool.transaction(settings={driver.setting: value}) as conn:
            await driver.rows(conn, INSERT, number, "x")
        acknowledged.append(number)
        async with pool.acquire() as conn:
            await driver.run(conn, driver.set_setting.format(value))
            await driver.begin(conn)
            await driver.rows(conn, "select id from items")
        await pool.close()

    acknowledged = []
    for point in itertools.count():
        pool = db.create_pool(max_size=1, validate_after=0)
        task = cancel_at(point, moment, life(pool, acknowledged, point))
        await asyncio.wait([task], timeout=PATIENCE)
        assert task.done()
        assert pool.stats().in_use == pool.stats().waiting == 0
        await pool.open()
        async with pool.acquire(timeout=PATIENCE) as conn:
            assert not pool.connector.in_transaction(conn)
            assert await driver.value(conn, driver.setting_query) != value
        await pool.close()
        await eventually(lambda: not db.sessions())
        if not task.cancelled():
            task.result()
            break
    assert point > 8
    assert set(acknowledged) <= set(await db.committed(pool))
    assert asyncio.all_tasks() == {asyncio.current_task()}


@on(POSTGRES)
async def test_anyio_cancelling_the_drivers_own_transaction_and_its_clean_up(driver, db, pool):
    with anyio.CancelScope() as scope:
        async with pool.acquire() as conn, conn.transaction():
            await driver.rows(conn, INSERT, 1, "cancelled")
            asyncio.get_running_loop().call_later(0.02, scope.cancel)
            await driver.rows(conn, driver.slow_query)
    assert scope.cancelled_caught
    await eventually(lambda: not db.open_transactions())
    async with pool.acquire() as conn, conn.transaction():
        await driver.rows(conn, INSERT, 2, "next")
    assert await db.committed(pool) == [2]
    assert pool.stats().connects == 1


async def test_a_cancel_that_meets_a_handoff_wins_and_passes_the_connection_on(pool):
    conn = await pool.acquire()
    first, second = (asyncio.create_task(pool.fetchval("select 1")) for _ in range(2))
    await eventually(lambda: pool.stats().waiting == 2)
    await pool.release(conn)
    first.cancel()
    await cancelled(first)
    assert await second == 1
    assert pool.stats().connects == 1


async def test_a_cancel_during_a_ping_is_not_a_failed_ping(db, link):
    pool = await db.open(link.url, max_size=1, validate_after=0, validation_timeout=PATIENCE)
    link.black_hole()
    borrower = asyncio.create_task(pool.fetchval("select 1"))
    await eventually(lambda: pool.stats().checking)
    borrower.cancel()
    await cancelled(borrower)
    link.restore()
    assert await pool.fetchval("select 2") == 2
    assert (pool.stats().connects, pool.stats().bad_connections) == (1, 0)


async def test_rows_that_were_half_read_never_reach_the_next_borrower(driver, db, link):
    pool = await db.open(link.url, max_size=1)
    await pool.executemany(db.insert, [(number, "x" * 50) for number in range(2000)])
    link.split_replies(8)
    reader = asyncio.create_task(pool.fetch("select * from items"))
    await asyncio.sleep(0.1)
    reader.cancel()
    await cancelled(reader)
    link.restore()
    assert [tuple(row) for row in await pool.fetch("select -1")] == [(-1,)]


async def in_a_shortcut(driver, pool, go_silent):
    await pool.fetchval("select 1")
    go_silent()
    await pool.fetchval("select 1")


async def at_begin(driver, pool, go_silent):
    go_silent()
    async with pool.transaction() as conn:
        await driver.rows(conn, "select 1")


async def at_commit(driver, pool, go_silent):
    async with pool.transaction() as conn:
        await driver.rows(conn, INSERT, 1, "in doubt")
        go_silent()


async def in_a_transaction(driver, pool, go_silent):
    async with pool.transaction() as conn:
        await driver.rows(conn, INSERT, 1, "cancelled")
        go_silent()
        await driver.rows(conn, "select 1")


@pytest.mark.parametrize("work", [in_a_shortcut, at_begin, in_a_transaction, at_commit])
async def test_a_cancel_on_a_silent_socket_does_not_wait_for_the_network(driver, db, link, work):
    # Were the caller to wait for any deadline of the pool's, it would outlast our patience.
    pool = await db.open(link.url, max_size=1, validate_after=None, validation_timeout=60)
    silent = asyncio.Event()
    task = asyncio.create_task(work(driver, pool, lambda: (link.black_hole(), silent.set())))
    await silent.wait()
    await asyncio.sleep(0.02)
    task.cancel()
    await asyncio.wait([task], timeout=4)
    assert task.cancelled()
    assert pool.stats().in_use == 0
    link.restore()
    assert await pool.fetchval("select 2") == 2


async def test_a_cancel_request_that_hangs_too_is_ended_at_a_deadline(driver, db, link):
    pool = await db.open(link.url, max_size=1)
    pool.reconfigure(validation_timeout=0.1)
    with pytest.raises(TimeoutError):
        async with pool.transaction() as conn, asyncio.timeout(0.05):
            link.black_hole()
            await driver.rows(conn, "select 1")
    await eventually(lambda: pool.stats().size == 0)
    pool.reconfigure(validation_timeout=1)
    link.drop_all()
    link.restore()
    await full_capacity(driver, pool)


@on(POSTGRES)
async def test_the_drivers_own_transaction_does_not_hang_when_cancelled_in_silence(
    driver, db, link
):
    pool = await db.open(link.url, max_size=1, validation_timeout=0.2, validate_after=None)

    async def work():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit, pool.acquire() as conn, conn.transaction():
                link.black_hole()
                limit.reschedule(0)
                await driver.rows(conn, "select 1")

    done, _ = await asyncio.wait([asyncio.create_task(work())], timeout=PATIENCE)
    done.pop().result()
    assert pool.stats().in_use == 0


@on(POSTGRES)
async def test_a_late_cancel_request_never_hits_the_next_borrower(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=1))
    link.delay_connects(0.2)  # the cancel request needs a connection of its own
    with contextlib.suppress(TimeoutError):
        async with pool.acquire() as conn, asyncio.timeout(0.02):
            await driver.rows(conn, driver.pause_query.format(0.05))
    assert await pool.fetchval("select 7 from pg_sleep(0.4)") == 7
