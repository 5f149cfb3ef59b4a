"""Work that does not commit is reported, and a connection that dies says so."""

import asyncio
import io
from urllib.parse import urlsplit

import asyncpg
import pytest

import asyncpool
from asyncpool.drivers.asyncpg.messages import frame
from tests.rig import eventually


async def test_a_caught_timeout_does_not_hide_the_rollback(make_pool, other):
    await other.execute("create table t (n int)")
    async with make_pool() as pool, pool.acquire() as conn:
        with pytest.raises(asyncpool.UncommittedWork):
            async with conn.transaction():
                await conn.execute("insert into t values (1)")
                with pytest.raises(TimeoutError):
                    await conn.execute("select pg_sleep(30)", timeout=0.2)
        async with conn.transaction():
            assert await conn.fetchval("select count(*) from t") == 0


@pytest.mark.parametrize(
    "work",
    ["notify news", "select pg_notify('news', '')", "select tell()", "insert into far values (1)"],
)
async def test_work_that_takes_no_transaction_id_is_reported(make_pool, postgres, other, work):
    user, database = await other.fetchrow("select user, current_database()")
    password = urlsplit(postgres.url).password
    await other.execute(
        f"""create function tell() returns void language sql as $$ notify news $$;
        create table near (n int); create extension postgres_fdw;
        create server here foreign data wrapper postgres_fdw options (host '127.0.0.1',
            port '{postgres.port}', dbname '{database}');
        create user mapping for public server here
            options (user '{user}', password '{password}');
        create foreign table far (n int) server here options (table_name 'near')"""
    )
    async with make_pool() as pool:
        with pytest.raises(asyncpool.UncommittedWork):
            async with pool.acquire() as conn:
                await conn.execute("begin")
                await conn.execute(work)
        async with pool.acquire() as conn:
            await conn.execute(work)
            await conn.execute("begin")
            await conn.fetch("select count(*) from far")


@pytest.mark.parametrize("operation", ["copy", "records", "batch"])
@pytest.mark.parametrize("reset_in_flight", [True, False])
async def test_a_bulk_write_ends_when_its_connection_does(
    postgres_url, other, relay, operation, reset_in_flight
):
    await other.execute("create table t (n text)")
    rows = [("x" * 4000,)] * 5000
    operate = {
        "copy": lambda conn: conn.copy_to_table("t", source=io.BytesIO(b"x\n" * 10**7)),
        "records": lambda conn: conn.copy_records_to_table("t", records=rows),
        "batch": lambda conn: conn.executemany("insert into t values ($1)", rows),
    }[operation]
    link = relay(postgres_url)
    async with asyncpool.create_pool(link.url, max_size=1, validate_after=None) as pool:
        await pool.executemany("insert into t values ($1)", [("x",)])
        async with pool.acquire() as conn:
            link.black_hole_existing()
            if reset_in_flight:
                conn.session.pipeline.flush()
            asyncio.get_running_loop().call_later(0.1, link.drop_all)
            with pytest.raises((asyncpg.ConnectionDoesNotExistError, asyncpg.InterfaceError)):
                await operate(conn)


async def test_an_idle_pool_refills_and_listens_again(make_pool, other):
    heard = asyncio.Event()
    async with make_pool(init=lambda c: c.add_listener("news", lambda *_: heard.set())) as pool:
        pid = await pool.fetchval("select pg_backend_pid()")
        await other.execute("select pg_terminate_backend($1)", pid)
        await eventually(lambda: pool.stats().connects == 2 and pool.stats().idle == 1)
        await other.execute("notify news")
        await heard.wait()


@pytest.mark.parametrize("step", ["statement", "prepared", "commit", "running"])
async def test_the_servers_reason_reaches_the_borrower(make_pool, other, step):
    async with make_pool() as pool:
        with pytest.raises(Exception, match="administrator command") as caught:
            async with pool.transaction() as conn:
                statement = await conn.prepare("select 1")
                if step == "running":
                    await conn.execute("select pg_terminate_backend(pg_backend_pid())")
                await other.execute("select pg_terminate_backend($1)", conn.get_server_pid())
                await eventually(conn.is_closed)
                if step != "commit":
                    await (statement.fetch() if step == "prepared" else conn.fetch("select 1"))
    assert isinstance(caught.value.__cause__, asyncpg.AdminShutdownError)


async def test_a_statement_between_the_servers_reason_and_its_hang_up_finds_a_closed_connection(
    make_pool,
):
    goodbye = frame(b"E", b"SFATAL\0VFATAL\0C57P01\0Mgoodbye\0\0")
    async with make_pool() as pool, pool.acquire() as conn:
        await conn.execute("select 1")
        conn.session.pipeline.get_buffer(-1)[: len(goodbye)] = goodbye
        conn.session.pipeline.buffer_updated(len(goodbye))
        with pytest.raises(asyncpg.ConnectionDoesNotExistError, match="goodbye"):
            await conn.execute("select 1")
        assert conn.is_closed()


async def test_health_is_unreachable_once_the_lent_connections_are_dead(postgres_url, relay):
    link = relay(postgres_url)
    async with asyncpool.create_pool(link.url, max_size=1) as pool, pool.acquire() as conn:
        await conn.execute("select 1")
        link.refuse()
        link.drop_all()
        await eventually(conn.is_closed)
        assert (await pool.health()).status == "unreachable"


async def test_close_stops_a_running_statement(make_pool, postgres):
    running = "select 1 from pg_stat_activity where pid = %s and wait_event = 'PgSleep'"
    async with make_pool() as pool:
        conn = await pool.acquire()
        pid = conn.get_server_pid()
        statement = asyncio.create_task(conn.execute("select pg_sleep(60)"))
        await eventually(lambda: postgres.sql(running, [pid]))
        await conn.close()
        with pytest.raises((asyncpg.PostgresError, asyncpg.InterfaceError)):
            await statement
        await eventually(lambda: not postgres.sql(running, [pid]))
        assert await pool.fetchval("select 1") == 1


@pytest.mark.parametrize("pipelining", [True, False])
@pytest.mark.parametrize("times_out", [False, True])
def test_a_job_leaves_no_lock_when_its_loop_stops(
    postgres, postgres_url, loop_factory, pipelining, times_out
):
    async def job():
        if not times_out:
            return await pool.fetchval("select pg_backend_pid() from pg_advisory_lock(7)")
        with pytest.raises(TimeoutError):
            async with pool.transaction() as conn:
                pid = await conn.fetchval("select pg_backend_pid() from pg_advisory_xact_lock(7)")
                await conn.execute("select pg_sleep(30)", timeout=0.1)
        return pid

    locks = "select 1 from pg_locks where locktype = 'advisory' and pid = %s"
    pool = asyncpool.create_pool(postgres_url, max_size=1, pipelining=pipelining)
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(pool.open())
        try:
            pid = runner.run(job())
            with asyncio.Runner(loop_factory=loop_factory) as watcher:
                watcher.run(eventually(lambda: not postgres.sql(locks, [pid])))
        finally:
            runner.run(pool.close())
