"""Connections that die, servers that turn read-only, and loops that stop."""

import asyncio
import contextlib

import pytest
from asyncmy import errors

import asyncpool
from tests.drivers.conformance.drivers import Asyncmy
from tests.rig import eventually
from tests.rig.waiting import block_until

rows = Asyncmy("asyncmy").rows
both_resets = pytest.mark.parametrize("reset", ["session", "transaction"])
OTHERS = """select id from information_schema.processlist
    where db = database() and id <> connection_id()"""


@pytest.mark.parametrize("was_used", [False, True])
async def test_idle_connections_that_are_killed_are_replaced(open_pool, outside, was_used):
    pool = await open_pool(max_size=2, min_idle=2)
    await eventually(lambda: pool.stats().idle == 2)
    if was_used:
        await pool.execute("do 1")
    killed = outside(OTHERS)
    for (number,) in killed:
        outside(f"kill {number}")
    await eventually(lambda: len(set(outside(OTHERS)) - set(killed)) == 2)


async def test_health_sees_that_the_lent_connections_are_dead(open_pool, relay, mariadb_url):
    link = relay(mariadb_url)
    pool = await open_pool(link.url)
    async with pool.acquire() as conn:
        link.stop_listening()
        link.drop_all()
        await eventually(lambda: pool.connector.is_closed(conn))
        assert (await pool.health(timeout=0.2)).status == "unreachable"


async def test_close_stops_a_running_statement(pool, outside, caplog):
    running = f"{OTHERS} and info like 'select sleep%'"
    conn = await pool.acquire()
    query = asyncio.create_task(rows(conn, "select sleep(60)"))
    await eventually(lambda: outside(running))
    conn.close()
    with pytest.raises(errors.Error):
        await query
    await eventually(lambda: not outside(running))
    assert await pool.fetchval("select 1") == 1
    assert [record for record in caplog.records if record.name == "asyncpool"] == []


async def test_the_servers_reason_for_closing_reaches_the_borrower(open_pool, ordinary_url):
    pool = await open_pool(ordinary_url)
    async with pool.acquire() as conn:
        await rows(conn, "set wait_timeout = 1")
        await eventually(lambda: pool.connector.is_closed(conn))
        with pytest.raises(errors.OperationalError, match="because of inactivity") as caught:
            await rows(conn, "select 1")
    assert caught.value.args[0] in (2006, 2013)  # by whether the loop had read the close yet


@both_resets
async def test_a_borrowers_read_only_session_is_no_failover(open_pool, reset):
    pool = await open_pool(max_size=2, min_idle=2, reset=reset, validate_after=0)
    await eventually(lambda: pool.stats().idle == 2)
    async with pool.acquire() as conn:
        await rows(conn, "set session transaction read only")
        with pytest.raises(errors.OperationalError, match="READ ONLY"):
            await rows(conn, "insert into items (id) values (1)")
    async with pool.acquire(), pool.acquire():
        assert pool.stats().connects == 2


async def test_a_failover_is_noticed_and_heals_after_a_reconfigure(open_pool, own_mariadb):
    own_mariadb.sql("create database app; create table app.t (n int); create user writer")
    own_mariadb.sql("grant insert on app.* to writer")
    pool = await open_pool(own_mariadb.url_for("app", "writer"))
    pool.reconfigure(validate_after=0)
    own_mariadb.sql("set global read_only = on")
    await pool.execute("do 1")
    assert pool.stats().connects == 2  # a ping was enough
    # The new connection has reached the old primary too, as it does while DNS lags.
    async with asyncio.timeout(20):
        while pool.stats().connects == 2:
            with pytest.raises(errors.OperationalError, match="read-only"):
                await pool.execute("insert into t values (1)")
            await asyncio.sleep(0.05)


async def leave_a_named_lock(pool):
    async with pool.acquire() as conn:
        await rows(conn, "do get_lock(database(), 0)")


async def time_out_between_statements(pool):
    async with asyncio.timeout(None) as timeout, pool.transaction() as conn:
        await rows(conn, "update items set n = 1")
        timeout.reschedule(0)
        await asyncio.sleep(60)


async def time_out_in_a_statement(pool):
    async with asyncio.timeout(None) as timeout, pool.transaction() as conn:
        await rows(conn, "update items set n = 1")
        timeout.reschedule(0)
        await rows(conn, "do sleep(0.5)")


async def fail_with_results_unread(pool):
    async with pool.transaction() as conn:
        await conn.cursor().execute("update items set n = 1; do sleep(0.5)")
        raise TimeoutError


@pytest.mark.parametrize(
    ("job", "reset"),
    [
        (leave_a_named_lock, "session"),
        *(
            (job, reset)
            for job in (
                time_out_between_statements,
                time_out_in_a_statement,
                fail_with_results_unread,
            )
            for reset in ("session", "transaction")
        ),
    ],
)
def test_a_job_leaves_no_locks_while_its_loop_is_stopped(
    loop_factory, mariadb_url, outside, relay, job, reset
):
    def is_free():
        free_rows = outside("select id from items for update skip locked")
        return free_rows and outside("select is_free_lock(database())") == [(1,)]

    outside("insert into items (id) values (1)")
    link = relay(mariadb_url)
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        pool = asyncpool.create_pool(link.url, max_size=1, reset=reset, close_timeout=0.1)
        runner.run(pool.open())
        link.delay_connects(60)  # so that no kill gets through in time
        with contextlib.suppress(TimeoutError):
            runner.run(job(pool))
        block_until(is_free, "the locks to be freed")
        link.restore()
        runner.run(pool.close())
