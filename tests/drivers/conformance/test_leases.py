"""Borrowing, returning, and what is left of a handle afterwards."""

import asyncio
import gc

import pytest

from asyncpool import ConnectionReleased, PoolClosed, PoolDeadlock, PoolTimeout, UncommittedWork
from tests.rig import eventually

from .cancelling import CANCELLERS
from .database import INSERT


async def test_a_block_lends_the_drivers_own_connection(driver, pool):
    async with pool.acquire() as conn:
        assert isinstance(conn, driver.connection_type)
        assert await driver.value(conn, "select 1 + ?", 2) == 3
        assert pool.stats().in_use == 1
    assert pool.stats().in_use == 0


async def test_an_awaited_acquire_is_released_by_hand_once(driver, pool):
    first = await pool.acquire()
    assert await driver.value(first, "select 1") == 1
    await pool.release(first)
    async with pool.acquire() as second:
        await pool.release(first)
        assert pool.stats().in_use == 1
        assert await driver.value(second, "select 2") == 2


async def test_close_on_a_handle_releases_and_keeps_the_connection(driver, pool):
    conn = await pool.acquire()
    await driver.value(conn, "select 1")
    await conn.close()
    await conn.close()
    assert pool.stats().in_use == 0
    assert await pool.fetchval("select 2") == 2
    assert pool.stats().connects == 1


async def test_a_released_handle_is_dead_even_while_its_connection_is_lent_again(driver, pool):
    async with pool.acquire() as old:
        await driver.value(old, "select 1")
    async with pool.acquire() as new:
        with pytest.raises(ConnectionReleased, match=r"test_leases\.py"):
            await driver.value(old, "select 1")
        assert "released" in repr(old)
        assert await driver.value(new, "select 2") == 2


async def test_a_bound_method_dies_with_its_handle(driver, pool):
    async with pool.acquire() as conn:
        call = driver.bound_call(conn)
        await call()
    with pytest.raises(ConnectionReleased):
        await call()


async def test_a_half_read_cursor_dies_with_its_handle_and_troubles_nobody(driver, db, pool):
    await pool.executemany(db.insert, [(n, "x") for n in range(5)])
    async with pool.acquire() as conn:
        read = await driver.cursor_read(conn, "select id from items order by id")
        assert (await read())[0] == 1
    with pytest.raises(ConnectionReleased):
        await read()
    await pool.execute(db.insert, 5, "x")
    assert await pool.fetchval("select count(*) from items") == 6


async def test_a_dropped_handle_is_taken_back_with_a_warning(driver, pool, caplog):
    await driver.value(await pool.acquire(), "select 1")
    gc.collect()
    assert await pool.fetchval("select 2") == 2
    assert "test_leases.py" in caplog.text


async def test_many_tasks_share_a_few_connections_and_get_their_own_answers(driver, db):
    pool = await db.open(max_size=3)

    async def ask(number):
        async with pool.acquire() as conn:
            return await driver.value(conn, "select 0 + ?", number)

    assert await asyncio.gather(*map(ask, range(100))) == list(range(100))
    assert pool.stats().connects <= 3


async def test_a_timeout_names_the_holder(pool):
    conn = await pool.acquire()
    with pytest.raises(PoolTimeout, match=r"test_leases\.py"):
        await pool.acquire(timeout=0.01)
    await pool.release(conn)


async def test_waiting_for_oneself_is_a_deadlock(pool):
    async with pool.acquire():
        with pytest.raises(PoolDeadlock):
            await pool.fetchval("select 1")


async def test_a_closed_pool_refuses_and_can_be_opened_again(pool):
    await pool.close()
    with pytest.raises(PoolClosed):
        await pool.fetchval("select 1")
    await pool.open()
    assert await pool.fetchval("select 1") == 1


async def test_an_ordinary_error_is_the_drivers_own_and_costs_no_connection(driver, pool):
    with pytest.raises(driver.error, match="nowhere"):
        async with pool.acquire() as conn:
            await driver.rows(conn, "select * from nowhere")
    assert await pool.fetchval("select 1") == 1
    assert pool.stats().connects == 1


async def test_writes_left_uncommitted_are_rolled_back_and_reported(driver, db, pool):
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await driver.begin(conn)
            await driver.rows(conn, INSERT, 1, "lost")
    await pool.execute(db.insert, 2, "kept")
    assert await db.committed(pool) == [2]


async def test_writes_left_at_a_release_by_hand_are_rolled_back_and_logged(
    driver, db, pool, caplog
):
    conn = await pool.acquire()
    await driver.begin(conn)
    await driver.rows(conn, INSERT, 1, "lost")
    await pool.release(conn)
    await pool.execute(db.insert, 2, "kept")
    assert await db.committed(pool) == [2]
    assert "uncommitted" in caplog.text


async def test_a_transaction_that_only_read_may_be_left_open(driver, pool):
    async with pool.acquire() as conn:
        await driver.begin(conn)
        assert await driver.rows(conn, "select id from items") == []


async def test_writes_that_the_borrower_committed_stay(driver, db, pool):
    async with pool.acquire() as conn:
        await driver.begin(conn)
        await driver.run(conn, INSERT, 1, "kept")
        assert await driver.value(conn, "select count(*) from items") == 1
    assert await db.committed(pool) == [1]


async def test_an_error_in_the_block_is_not_masked_by_its_uncommitted_writes(driver, db, pool):
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            await driver.begin(conn)
            await driver.rows(conn, INSERT, 1, "lost")
            raise ZeroDivisionError
    await pool.execute(db.insert, 2, "kept")
    assert await db.committed(pool) == [2]


@pytest.mark.parametrize("cancel", CANCELLERS)
async def test_a_cancelled_transaction_is_undone_and_frees_its_slot(driver, db, pool, cancel):
    async def work():
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 1, "cancelled")
            await driver.rows(conn, driver.slow_query)

    async with asyncio.timeout(20):
        assert await cancel(work(), 0.05)
        # This waits for the row's lock if the server is still running the cancelled work.
        await pool.execute(db.insert, 1, "next")
    assert await pool.fetchval("select name from items") == "next"


@pytest.mark.parametrize("cancel", CANCELLERS)
async def test_the_answer_to_a_cancelled_query_goes_to_nobody(driver, pool, cancel):
    async with asyncio.timeout(20):
        assert await cancel(pool.fetchval(driver.slow_query), 0.05)
        assert await pool.fetchval("select 2") == 2


async def test_an_operation_in_flight_at_release_is_settled_before_the_next_lease(driver, pool):
    async with pool.acquire() as conn:
        straggler = asyncio.create_task(driver.value(conn, driver.brief_query))
        await asyncio.sleep(0)
    assert await pool.fetchval("select 2") == 2
    [outcome] = await asyncio.gather(straggler, return_exceptions=True)
    assert outcome == 7 or isinstance(outcome, ConnectionReleased)


async def test_an_endless_operation_at_release_does_not_keep_the_slot(driver, db):
    pool = await db.open(max_size=1, validation_timeout=0.2)
    conn = await pool.acquire()
    straggler = asyncio.create_task(driver.value(conn, driver.slow_query))
    await asyncio.sleep(0.05)
    await pool.release(conn)
    async with asyncio.timeout(20):
        assert await pool.fetchval("select 2") == 2
        [outcome] = await asyncio.gather(straggler, return_exceptions=True)
    assert isinstance(outcome, Exception)


async def test_an_evicted_connection_is_replaced(db, pool):
    await pool.execute(db.insert, 1, "kept")
    async with pool.acquire() as conn:
        pool.evict(conn)
    await eventually(lambda: pool.stats().connects == 2)
    assert await pool.fetchval("select name from items") == "kept"
