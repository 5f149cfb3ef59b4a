"""How a psycopg connection begins and ends."""

import asyncio
import contextlib
import subprocess
import sys

import psycopg
import pytest

import asyncpool
from asyncpool.drivers.psycopg import PsycopgConnector
from tests.rig import eventually
from tests.rig.waiting import block_until

from .test_interface import INSERT, value


async def test_a_connection_class_keeps_its_own_methods(url):
    closed = []

    class Mine(psycopg.AsyncConnection):
        async def answer(self):
            return await value(self, "select 42")

        async def close(self):
            await super().close()
            closed.append(self.closed)

    async with asyncpool.create_pool(
        PsycopgConnector(url, connection_class=Mine), max_size=1
    ) as pool:
        async with pool.acquire() as conn:
            assert isinstance(conn, Mine)
            assert await conn.answer() == 42
    assert closed == [True]


def test_a_psycopg_without_a_private_name_is_refused_on_import():
    code = "import psycopg; del psycopg.errors.error_from_result; import asyncpool.drivers.psycopg"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "ImportError: asyncpool cannot work with psycopg" in process.stderr


@pytest.mark.parametrize("has_init", [False, True])
async def test_a_role_that_may_not_read_the_catalogs_can_open_a_pool(
    postgres, postgres_url, open_pool, has_init
):
    postgres.create_role("restricted")
    postgres.sql("revoke select on pg_proc, pg_foreign_table from public", database=postgres_url)
    init = (lambda conn: conn.execute("set app.tenant = '7'")) if has_init else None
    pool = await open_pool(postgres.url_for(postgres_url, user="restricted"), init=init)
    await pool.execute("set app.tenant = '8'")
    assert await pool.fetchval("show app.tenant") == ("7" if has_init else "")


async def test_an_idle_pool_refills_after_its_sessions_are_ended(postgres, url, open_pool):
    await open_pool(max_size=2)
    await eventually(lambda: len(postgres.backends(url)) == 2)
    postgres.terminate_backends(url)
    await eventually(lambda: len(postgres.backends(url)) == 2)


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize(
    "call", [lambda conn: conn.execute("select 1"), lambda conn: conn.commit()]
)
async def test_the_servers_reason_for_ending_a_session_reaches_the_borrower(
    postgres, url, pool, call, was_read
):
    with pytest.raises(psycopg.Error, match="idle-in-transaction timeout"):
        async with pool.acquire() as conn:
            await conn.execute("set idle_in_transaction_session_timeout = 20")
            await eventually(lambda: not postgres.backends(url))
            if was_read:
                conn.pgconn.consume_input()
                conn.pgconn.is_busy()
            await call(conn)


async def test_close_stops_a_running_statement(postgres, url, open_pool):
    pool = await open_pool(validation_timeout=60)
    conn = await pool.acquire()
    pid = conn.info.backend_pid
    running = asyncio.create_task(conn.execute("select pg_sleep(600)"))
    await eventually(lambda: postgres.backends(url)[pid] == "active")
    await conn.close()
    with pytest.raises(psycopg.OperationalError):
        await running
    await eventually(lambda: pid not in postgres.backends(url))


async def test_a_notify_handler_that_is_left_behind_is_logged(pool, caplog):
    async with pool.acquire() as conn:
        conn.add_notify_handler(print)
    await eventually(lambda: "released with a notify handler" in caplog.text)


@pytest.mark.parametrize("then", ["nothing", "unlisten", "read"])
async def test_a_listen_that_is_left_behind_is_logged(open_pool, caplog, then):
    pool = await open_pool(init=lambda conn: conn.execute("listen of_init"))
    async with pool.transaction() as conn:
        await conn.execute("listen jobs")
        if then == "unlisten":
            await conn.execute("unlisten jobs")
        elif then == "read":
            assert [note async for note in conn.notifies(timeout=0)] == []
    for _ in range(2):
        assert await pool.fetch("select pg_listening_channels()") == [("of_init",)]
    assert caplog.text.count("released after LISTEN") == (then == "nothing")


async def test_a_ping_fails_if_the_session_ends_right_behind_its_reply(postgres, url):
    async def keep(conn):
        connections.append(conn)

    connector, connections = PsycopgConnector(url), []
    async with asyncpool.create_pool(connector, max_size=1, init=keep) as pool, pool.acquire():
        ping = asyncio.create_task(connector.ping(connections[0]))
        await asyncio.sleep(0)
        answered = "select from pg_stat_activity where query = 'SELECT 1' and state = 'idle'"
        block_until(lambda: postgres.sql(answered), "the reply")
        postgres.terminate_backends(url)
        block_until(lambda: not postgres.backends(url), "the session to end")
        with pytest.raises(psycopg.OperationalError):
            await ping


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    "also",
    [
        "select 1",
        "prepare mine as select 1",
        "do $$ begin execute 'deallocate all'; end $$",
        "set default_transaction_read_only = on",
    ],
)
async def test_every_kind_of_reset_frees_locks(open_pool, also, is_warm):
    pool = await open_pool(connect_args={"autocommit": True})
    left = (
        "select from pg_locks where locktype = 'advisory' and pid = pg_backend_pid() "
        "union all select from pg_prepared_statements where from_sql"
    )
    for _ in range(8 * is_warm):
        await pool.fetch(left)
    for _ in range(3):
        await pool.execute(f"select pg_advisory_lock(1); {also}")
        assert await pool.fetch(left) == []
    assert pool.stats().connects == 1


async def leave_lock(pool):
    await pool.execute("select pg_advisory_lock(1)")


async def leave_lock_and_transaction(pool):
    conn = await pool.acquire()
    await conn.execute("select pg_advisory_lock(1)")
    await conn.execute(INSERT, [1])
    await conn.close()


async def time_out(pool):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline, pool.transaction() as conn:
            await conn.execute("select pg_advisory_lock(1)")
            await conn.execute(INSERT, [1])
            deadline.reschedule(0)
            await asyncio.Event().wait()


@pytest.mark.parametrize("job", [leave_lock, leave_lock_and_transaction, time_out])
def test_a_job_leaves_no_lock_when_its_loop_stops(postgres, url, job):
    locks = "select from pg_locks where locktype = 'advisory' or relation = 'items'::regclass"
    with asyncio.Runner() as runner:
        loop, pool = runner.get_loop(), asyncpool.create_pool(PsycopgConnector(url), max_size=1)
        loop.run_until_complete(pool.open())
        try:
            loop.run_until_complete(job(pool))
            block_until(lambda: not postgres.sql(locks, database=url), "the locks to go")
        finally:
            loop.run_until_complete(pool.close())
