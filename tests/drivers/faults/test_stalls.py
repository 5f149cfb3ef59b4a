"""A statement fails once its server or path has gone, and never for being slow."""

import asyncio
import gc
import inspect
import time

import asyncmy
import asyncpg
import psycopg
import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from asyncpool.compat.asyncpg import create_pool as create_compat_pool
from asyncpool.integrations.sqlalchemy import create_async_engine
from tests.drivers.conformance import drivers
from tests.drivers.conformance.drivers import on
from tests.drivers.faults.checks import PATIENCE, filled
from tests.rig import PgBouncer, eventually

ASYNCPG, _, PSYCOPG, ASYNCMY = drivers.SERVERS
EACH, POSTGRES = [ASYNCPG, PSYCOPG, ASYNCMY], [ASYNCPG, PSYCOPG]
LOST = {
    "asyncpg": asyncpg.PostgresConnectionError,
    "psycopg": psycopg.OperationalError,
    "asyncmy": asyncmy.errors.OperationalError,
}
STALL = 0.3
SLOW = 0.5  # longer than a cut would take
QUICK = {"stall_timeout": STALL, "validate_after": None}
STEADY = {**QUICK, "stall_timeout": 1}  # for data that must keep coming, on a busy machine


async def is_cut(driver, awaitable, seen):
    with pytest.raises(LOST[driver.name], match=f"stall_timeout.*{seen}.*outcome.* is unknown"):
        async with asyncio.timeout(PATIENCE):
            await awaitable


def slow(driver, pool, seconds=SLOW):
    return pool.execute(driver.pause_query.format(seconds))


async def copy_in(driver, conn, chunks):
    if driver is ASYNCPG:
        return await conn.copy_to_table("items", source=chunks)
    async with conn.cursor().copy("copy items from stdin") as copy:
        async for chunk in chunks:
            await copy.write(chunk)


async def copy_out(driver, conn, query, sink):
    if driver is ASYNCPG:
        return await conn.copy_from_query(query, output=sink)
    async with conn.cursor().copy(f"copy ({query}) to stdout") as copy:
        async for chunk in copy:
            await sink(chunk)


class Cases:
    """Each mostly sleeps, so they run side by side. Every `link` is a relay of the case's own."""

    def __init__(self):
        self._cases = []

    def on(self, these):
        return lambda case: self._cases.append((case, these)) or case

    async def run(self, relay, **fixtures):
        async with asyncio.TaskGroup() as group:
            for case, these in self._cases:
                if fixtures["driver"] in these:
                    fixtures["link"] = relay(fixtures["db"].url)
                    given = fixtures | {"relay": relay}
                    group.create_task(case(*map(given.get, inspect.signature(case).parameters)))


CUT, KEPT = Cases(), Cases()


@on(EACH)
async def test_a_statement_whose_path_has_gone_fails(driver, db, spare_db, relay):
    await CUT.run(relay, driver=driver, db=db, spare_db=spare_db)
    gc.collect()  # which would report a future that a COPY left unread


@on(EACH)
async def test_a_statement_that_is_only_slow_is_kept(driver, db, spare_db, relay):
    await KEPT.run(relay, driver=driver, db=db, spare_db=spare_db)


@CUT.on(EACH)
async def when_all_traffic_goes_silent_every_statement_fails(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=4, **QUICK))
    async with pool.acquire() as conn:
        link.black_hole()
        calls = [pool.fetchval("select 1"), pool.execute(db.insert, 7, "a")]
        calls.append(driver.rows(conn, "select 1"))
        await asyncio.gather(*(is_cut(driver, call, "got no answer") for call in calls))
    link.drop_all()
    link.restore()
    assert await pool.fetchval("select 1") == 1


@CUT.on(POSTGRES)
async def a_copy_or_a_cursor_on_a_silent_socket_fails(driver, db, link):
    pool = await filled(
        await db.open(link.url, max_size=3, settings={"role": "pg_monitor"}, **QUICK)
    )
    db.outside("grant all on items to pg_monitor")
    begun = asyncio.Barrier(3)

    async def go_silent():
        await begun.wait()
        link.black_hole_existing()

    async def source():
        yield b"1\ta\n"
        await go_silent()
        while True:
            yield b"x" * 2**20

    async def sink(chunk, first=iter([True])):  # noqa: B008
        if next(first, False):
            await go_silent()

    async def read_cursor(conn):
        if driver is ASYNCPG:
            cursor = await conn.cursor("select 1")
            await go_silent()
            return await cursor.fetchrow()
        async with conn.cursor("rows") as cursor:
            await cursor.execute("select 1")
            await go_silent()
            return await cursor.fetchone()

    endless = "select repeat('x', 100000), generate_series(1, 100000000)"
    works = (
        lambda conn: copy_in(driver, conn, source()),
        lambda conn: copy_out(driver, conn, endless, sink),
        read_cursor,
    )
    calls = (pool.run_transaction(work, retry_for=0) for work in works)
    await asyncio.gather(*(is_cut(driver, call, "waiting for this one") for call in calls))


@CUT.on([ASYNCPG])
async def sqlalchemy_sees_a_disconnect(driver, db, link):
    engine = create_async_engine(await db.open(link.url, max_size=1, **QUICK))
    with pytest.raises(DBAPIError, match="stall_timeout") as caught:
        async with asyncio.timeout(PATIENCE), engine.begin() as conn:
            await conn.execute(text("select 1"))
            link.black_hole_existing()
    assert caught.value.connection_invalidated


@CUT.on([ASYNCPG])
async def the_extra_connection_of_a_compat_pool_has_its_arguments(driver, db, link):
    address = {"host": "127.0.0.1", "port": link.port, "user": "postgres", "database": db.name}
    async with create_compat_pool(**address, min_size=1, max_size=1, **QUICK) as pool:
        link.black_hole_existing()
        await is_cut(driver, pool.fetchval("select 1"), "waiting for this one")


@CUT.on([PSYCOPG])
async def the_look_goes_to_the_host_that_has_the_statement(driver, db, spare_db, link):
    url = link.url.replace(f":{link.port}/", f":{link.port},127.0.0.1:{spare_db.server.port}/")
    pool = await db.open(url, max_size=1, connect_timeout=0.3, **QUICK)
    link.black_hole()
    await is_cut(driver, pool.fetchval("select 1"), "got no answer")


@CUT.on([ASYNCPG])
async def a_later_session_with_the_same_pid_is_another_and_is_not_ended(driver, db, link):
    pool = await db.open(link.url, max_size=1, **QUICK)
    async with pool.acquire() as conn:
        session = pool.lease_of(conn).conn.session
        session.identity = session.identity._replace(seen_at=session.identity.seen_at - 10**8)
        link.black_hole_existing()
        await is_cut(driver, conn.fetchval("select 1"), "the session has ended")
        await eventually(lambda: not pool._state.tasks)
        assert session.identity.pid in db.sessions()


@KEPT.on(EACH)
async def slow_statements_and_lock_waits_share_one_extra_connection(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=4, **QUICK))
    update = "update items set name = 'b' where id = 9"
    await pool.execute(db.insert, 9, "a")
    async with pool.transaction() as conn:
        await driver.rows(conn, update)
        waiting = asyncio.create_task(pool.execute(update))
        await asyncio.gather(slow(driver, pool), slow(driver, pool))
    await waiting
    await eventually(lambda: link.connections == 4)
    assert (
        link.attempts > 4 and link.peak_connections <= 6
    )  # the relay may be slow to see one close
    assert not pool.stats().closes["broken"]


@KEPT.on(EACH)
async def a_spare_connection_serves_and_is_lent_again(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=2, stall_timeout=2))
    statement = asyncio.create_task(slow(driver, pool, 60))
    await eventually(lambda: pool.stats().checking, interval=0)
    async with pool.acquire() as conn:
        assert await driver.value(conn, "select 1") == 1
    assert link.attempts == 2
    statement.cancel()


@KEPT.on(EACH)
async def a_server_that_takes_no_new_connection_keeps_its_statements(driver, db, relay):
    user = f"limited_{driver.name}"
    if driver.family == "postgres":
        db.outside(f"create role {user} login connection limit 1")
    else:
        db.outside(f"create user {user}@'%' with max_user_connections 1")
        db.outside(f"grant select on {db.name}.* to {user}@'%'")
    resetting, deaf = relay(db.url), relay(db.url)
    urls = db.server.url_for(db.name, user), resetting.url
    pools = [await db.open(url, max_size=1, **QUICK) for url in urls]
    busy = await filled(await db.open(deaf.url, max_size=2, **QUICK))
    resetting.refuse()
    deaf.delay_connects(3600)
    async with busy.acquire() as conn:  # whose answers show that the server is there
        statements = asyncio.gather(*(slow(driver, pool, 0.7) for pool in (*pools, busy)))
        while not statements.done():
            await driver.rows(conn, driver.pause_query.format(0.01))
    await statements
    assert resetting.attempts > 1 and deaf.attempts > 2


@KEPT.on(POSTGRES)
async def a_slow_source_or_consumer_or_a_wait_for_notifications_is_no_stall(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=5, **QUICK))
    received = []

    async def source(first, pause_at):
        for number in (0, 1):
            await asyncio.sleep(SLOW * (number == pause_at))
            yield b"%d\ta\n" % (first + number)

    async def sink(chunk):
        await asyncio.sleep(0 if received else SLOW)
        received.append(len(chunk))

    async def notifications(conn):
        if driver is PSYCOPG:
            assert [note async for note in conn.notifies(timeout=SLOW)] == []

    large = "select repeat('x', 99999) from generate_series(1, 20)"
    await asyncio.gather(
        pool.run_transaction(lambda conn: copy_in(driver, conn, source(0, 0)), retry_for=0),
        pool.run_transaction(lambda conn: copy_in(driver, conn, source(2, 1)), retry_for=0),
        pool.run_transaction(lambda conn: copy_out(driver, conn, large, sink), retry_for=0),
        pool.run_transaction(notifications, retry_for=0),
    )
    assert ((await db.committed(pool))[:4], sum(received)) == ([0, 1, 2, 3], 2_000_000)


@KEPT.on([ASYNCPG])
async def a_method_that_waits_for_something_else_is_no_stall(db):
    class Patient(asyncpg.Connection):
        async def wait(self, *, prepare):
            if prepare:
                await self.prepare("select 1")  # which the server answers with no ReadyForQuery
            await asyncio.sleep(SLOW)
            return await self.fetchval("select 1")

    pool = await db.open(max_size=2, connect_args={"connection_class": Patient}, **QUICK)

    async def wait(prepare):
        async with pool.transaction() as conn:
            return await conn.wait(prepare=prepare)

    assert await asyncio.gather(wait(True), wait(False)) == [1, 1]


@KEPT.on(EACH)
async def a_result_that_trickles_in_is_no_stall(driver, db, link):
    pool = await db.open(link.url, max_size=1, **QUICK)
    link.split_replies(1)  # the server has long been idle while these are on their way
    began, size = time.monotonic(), 1000
    while time.monotonic() - began < SLOW:
        began, size = time.monotonic(), size * 3
        assert await pool.fetchval(f"select repeat('x', {size})") == "x" * size


@KEPT.on([ASYNCPG, ASYNCMY])
async def another_server_at_the_same_address_is_not_believed(driver, db, spare_db, link):
    pool = await db.open(link.url, max_size=1, **QUICK)
    link.target_port = spare_db.server.port
    await slow(driver, pool)
    assert link.attempts > 1


@KEPT.on([ASYNCPG])
async def a_statement_that_a_pooler_holds_back_is_left_alone(driver, db, relay):
    with PgBouncer(db.server, default_pool_size=1) as pooler:
        link = relay(pooler.route(db.url))
        pool = await filled(await db.open(link.url, max_size=3, pgbouncer=True, **QUICK))
        await asyncio.gather(slow(driver, pool), pool.fetchval("select 1"))
        link.black_hole()
        await is_cut(driver, pool.fetchval("select 1"), "got no answer")


@KEPT.on([ASYNCMY])
async def a_login_that_is_answered_but_slow_is_a_sign_of_life(driver, db):
    connect_args = {"init_command": "do sleep(2 * (select count(*) from items where id = 10))"}
    pool = await db.open(max_size=1, connect_args=connect_args, **QUICK)
    await pool.execute(db.insert, 10, "a")
    await slow(driver, pool, 0.7)


@KEPT.on(POSTGRES)
async def a_copy_that_trickles_out_of_a_tunnel_is_no_stall(driver, db, link):
    if int(db.outside("show server_version_num")[0][0]) < 140000:
        return  # it does not tell how far a COPY has got
    pool = await db.open(link.url, max_size=1, **STEADY)

    async def source():
        for _ in range(220):
            yield b"x" * 999 + b"\n"

    async with pool.transaction() as conn:
        await driver.rows(conn, "create temp table items (name text)")
        link.throttle_requests(150_000)
        await copy_in(driver, conn, source())


@on([ASYNCPG])
async def test_a_statement_is_kept_while_it_blocks_logins_or_the_loop_is_blocked(db):
    pool = await db.open(max_size=1, **QUICK)
    async with pool.transaction() as conn:
        await conn.execute("lock pg_class; select pg_sleep(0.8)")  # as VACUUM FULL does
    asyncio.get_running_loop().call_later(STALL / 6, time.sleep, STALL)
    await slow(ASYNCPG, pool, 0.45)


@on(EACH)
async def test_a_commit_on_a_silent_socket_fails_once_and_frees_its_locks(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=3, **QUICK))
    attempts, writing = [], asyncio.Barrier(3)

    async def work(conn):
        attempts.append(conn)
        await driver.rows(conn, "insert into items values (?, 'a')", len(attempts))
        await writing.wait()
        link.black_hole_existing()

    commits = (is_cut(driver, pool.run_transaction(work), "waiting for this one") for _ in "abc")
    await asyncio.gather(*commits)
    assert len(attempts) == 3
    await eventually(lambda: db.open_transactions() == 0)
    assert await db.committed(pool) == []


@on([PSYCOPG, ASYNCMY])
async def test_a_session_that_ended_unheard_is_found_past_a_silent_spare(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=2, **QUICK))
    link.black_hole_existing()
    db.kill_sessions()
    await is_cut(driver, pool.fetchval("select 1"), "the session has ended")


@on([ASYNCPG])
async def test_a_server_that_restarted_unheard_has_lost_the_statement(driver, spare_db, relay):
    link = relay(spare_db.url)
    pool = await spare_db.open(link.url, max_size=1, **QUICK)
    link.black_hole_existing()
    spare_db.server.restart()
    await is_cut(driver, pool.fetchval("select 1"), "restarted")
