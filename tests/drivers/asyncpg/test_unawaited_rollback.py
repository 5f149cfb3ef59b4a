"""A rollback that is sent at once, and whose reply comes with the next statement's."""

import asyncio

import asyncpg
import pytest

import asyncpool
from tests.rig.waiting import block_until, eventually

INSERT = "insert into t values ($1)"
COUNT = "select count(*) from t"


@pytest.fixture(params=["session", "transaction"])
async def pool(request, postgres_url, other):
    await other.execute("create table t (n int)")
    async with asyncpool.create_pool(postgres_url, max_size=1, reset=request.param) as pool:
        yield pool


async def write_and_roll_back(conn, fails=False):
    await conn.execute("begin; set local application_name = 'undone'; insert into t values (1)")
    if fails:
        with pytest.raises(asyncpg.DivisionByZeroError):
            await conn.execute("select 1 / 0")
    assert conn.session.try_rollback()
    conn.session.pipeline.send_rollback()
    assert not conn.is_in_transaction()


async def in_a_transaction(conn):
    async with conn.transaction():
        await conn.execute(INSERT, 2)


async def after_a_failed_batch(conn):
    with pytest.raises(asyncpg.DataError):
        await conn.executemany(INSERT, [*((n,) for n in range(6000)), ("no number",)])
    await conn.execute(INSERT, 2)


async def after_the_sync(conn):
    conn.session.pipeline.flush()
    await conn.execute(INSERT, 2)


FOLLOWERS = {
    "simple": lambda conn: conn.execute("insert into t values (2)"),
    "extended": lambda conn: conn.execute(INSERT, 2),
    "copy": lambda conn: conn.copy_records_to_table("t", records=[(2,)]),
    "transaction": in_a_transaction,
    "batch": after_a_failed_batch,
    "sync": after_the_sync,
}


async def test_whatever_follows_runs_behind_it(pool, other):
    for name, follow in FOLLOWERS.items():
        for in_same_lease in (True, False):
            async with pool.acquire() as conn:
                await write_and_roll_back(conn, fails=in_same_lease)
                if in_same_lease:
                    await follow(conn)
            if not in_same_lease:
                async with pool.acquire() as conn:
                    await follow(conn)
            assert await other.fetch("delete from t returning n") == [(2,)], name
    assert await pool.fetchval("show application_name") != "undone"
    assert pool.stats().connects == 1


async def test_its_locks_go_while_the_loop_stands_still(pool, postgres):
    async with pool.acquire() as conn:
        pid = [conn.get_server_pid()]
        await write_and_roll_back(conn)
        locks = "select 1 from pg_locks where pid = %s"
        block_until(lambda: not postgres.sql(locks, pid), "the locks to go", timeout=10)
        is_idle = "select 1 from pg_stat_activity where pid = %s and state = 'idle'"
        await eventually(lambda: postgres.sql(is_idle, pid))
        assert await conn.fetchval(COUNT) == 0


async def test_the_next_statement_keeps_its_timeout(pool):
    async with pool.acquire() as conn, asyncio.timeout(20):
        await conn.execute("begin")
        assert conn.session.try_rollback()
        with pytest.raises(TimeoutError):
            await conn.session.run("select pg_sleep(5)", timeout=0.02)
        assert await conn.fetchval(COUNT) == 0


async def test_it_is_left_to_be_awaited_under_a_running_statement_or_another_encoding(pool):
    async with pool.acquire() as conn:
        await conn.execute("begin")
        running = asyncio.ensure_future(conn.execute("show timezone"))
        await asyncio.sleep(0)
        assert not conn.session.try_rollback()
        await running
        await conn.execute("set local client_encoding = latin1")
        assert not conn.session.try_rollback()
        await conn.execute("rollback")
