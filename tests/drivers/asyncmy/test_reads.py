"""What is particular to readers on MySQL. The conformance tests have their contract."""

import asyncio
import contextlib

import pytest
from asyncmy import errors

from tests.rig.waiting import block_until, eventually


@pytest.mark.parametrize("size", [17_000, 2**23])
async def test_a_read_that_is_too_long_is_not_repeated(open_pool, mariadb, size):
    mariadb.sql("set global max_allowed_packet = 16384")
    try:
        pool = await open_pool(acquire_timeout=5)
        with pytest.raises(errors.OperationalError, match="max_allowed_packet"):
            await pool.reader().fetch("select %s", "x" * size)
        assert await pool.reader().fetchval("select 7") == 7
    finally:
        mariadb.sql("set global max_allowed_packet = default")
    assert (pool.stats().connects, pool.stats().bad_connections) == (2, 0)


@pytest.mark.parametrize("sql", ["insert into items (id) values (1)", "do 1; select * from items"])
async def test_a_transaction_of_setup_that_no_reply_has_shown(open_pool, outside, sql):
    outside("insert into items (id) values (1)")

    async def setup(conn):
        with contextlib.suppress(errors.IntegrityError):
            await conn.query(sql)

    pool = await open_pool(setup=setup)
    assert await pool.reader().fetchval("select id from items") == 1
    async with pool.transaction(isolation="serializable"):
        pass


@pytest.mark.parametrize("is_kept", [True, False])
async def test_a_statement_that_init_prepared_outlasts_reads(open_pool, is_kept):
    async def init(conn):
        await conn.cursor().execute("select %s", [1])  # the cache can be filled again
        conn.seven = await conn.prepare("select 7")
        if not is_kept:
            await conn.seven.close()

    pool = await open_pool(reset="transaction", init=init, connect_args={"stmt_cache_size": 4})
    for _ in range(3):
        assert await pool.reader().fetchval("select 1") == 1
    async with pool.acquire() as conn:
        if is_kept:
            assert (await conn.seven.execute()).rows == ((7,),)
        else:
            assert pool.stats().connects == 2


async def test_a_cancelled_read_frees_its_locks_though_the_loop_stops(open_pool, outside):
    pool = await open_pool(reset="transaction", validate_after=60)
    for _ in range(2):  # from then on, a read is sent without waiting for anything
        await pool.reader().fetch("select 1")
    await pool.execute("do 1")
    await eventually(lambda: pool.stats().idle)
    read = asyncio.create_task(pool.reader().fetch("select get_lock('read', 0), sleep(0.3)"))
    await asyncio.sleep(0)
    block_until(lambda: outside("select is_used_lock('read')") != [(None,)], "the read")
    for _ in range(5):  # again and again, as anyio does, so that it does not wait for its cleanup
        read.cancel()
        await asyncio.sleep(0)
    assert read.cancelled()
    block_until(lambda: outside("select is_free_lock('read')") == [(1,)], "the lock")
