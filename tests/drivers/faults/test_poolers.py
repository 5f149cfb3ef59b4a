"""Poolers that the pool was not told of, and servers that only speak PostgreSQL's protocol."""

import asyncio
import contextlib
import struct

import psycopg
import pytest

from asyncpool import ConfigError
from asyncpool.drivers.postgres import poolers
from tests.drivers.conformance.drivers import POSTGRES, on
from tests.rig import PgBouncer
from tests.rig.ports import HOST, with_port

from .checks import filled

pytestmark = on(POSTGRES)

WHO = "select current_user::text"
both_orders = pytest.mark.parametrize("in_rotation", [0, 1])


def seen_by_others(url, query):
    """What `query` gives in each of the pooler's four server sessions."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(4)]
        return {client.execute(query).fetchone()[0] for client in clients}


@both_orders
@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"role": "pg_monitor"}},
        {"init": lambda conn: conn.execute("set role pg_monitor")},
    ],
    ids=["settings", "init"],
)
async def test_no_state_is_set_through_transaction_mode(db, postgres, options, in_rotation):
    with PgBouncer(postgres, server_round_robin=in_rotation) as pooler:
        url = pooler.route(db.url)
        assert seen_by_others(url, WHO) == {"postgres"}
        with pytest.raises(ConfigError, match=r"transaction mode.*pgbouncer=True"):
            await db.open(url, **options)
        assert seen_by_others(url, WHO) == {"postgres"}


@pytest.mark.parametrize("mode", ["transaction", "statement"])
async def test_a_plain_pool_adapts_to_shared_sessions(driver, db, postgres, caplog, mode):
    with PgBouncer(postgres, pool_mode=mode) as pooler:
        pool = await db.open(pooler.route(db.url), max_size=6)
        sql = driver.sql("select 0 + ?")
        assert await asyncio.gather(*(pool.fetchval(sql, n) for n in range(80))) == list(range(80))
        assert not await pool.fetch("select name from pg_prepared_statements")
        assert caplog.text.count("pass pgbouncer=True") == 1
        with pytest.raises(ConfigError, match="transaction mode"):
            pool.reconfigure(settings={"role": "pg_monitor"})
        await pool.close()


@pytest.mark.parametrize("sessions", [1, 8])
async def test_session_mode_keeps_the_baseline_and_resets_the_rest(driver, db, postgres, sessions):
    tokyo = "timezone=Asia/Tokyo" if "asyncpg" in driver.name else "application_name=Asia/Tokyo"
    state = (
        f"select concat_ws(' ', current_setting('{tokyo.partition('=')[0]}'), current_user, "
        "current_setting('lock_timeout'))"
    )
    with PgBouncer(postgres, pool_mode="session", default_pool_size=sessions) as pooler:
        url = f"{pooler.route(db.url)}?{tokyo}"
        pool = await db.open(url, max_size=1, settings={"role": "pg_monitor"})
        for _ in range(2):
            assert await pool.fetchval(state) == "Asia/Tokyo pg_monitor 0"
            await pool.execute("set timezone = 'UTC'; set lock_timeout = 5000; reset role")
        assert pool.stats().connects == 1
        await pool.close()


async def test_session_mode_is_not_mistaken_while_a_pool_fills(db, postgres):
    with PgBouncer(postgres, pool_mode="session", default_pool_size=4) as pooler:
        options = {"max_size": 4, "settings": {"role": "pg_monitor"}}
        pool = await filled(await db.open(pooler.route(db.url), **options))
        assert set(await asyncio.gather(*(pool.fetchval(WHO) for _ in range(8)))) == {"pg_monitor"}
        await pool.close()


@pytest.mark.parametrize(
    "limit",
    [
        {"max_client_conn": 1},
        {"default_pool_size": 1},
        {"default_pool_size": 1, "query_wait_timeout": 0.05},
    ],
    ids=["one client", "one session", "waiters are refused"],
)
async def test_a_plain_pool_opens_at_the_limits_of_session_mode(db, postgres, limit):
    with PgBouncer(postgres, pool_mode="session", **limit) as pooler:
        pool = await db.open(pooler.route(db.url), max_size=1, connect_timeout=1, open_timeout=10)
        await pool.execute("set role pg_monitor")
        assert await pool.fetchval(WHO) == "postgres"
        await pool.close()


async def test_no_state_is_set_through_a_pooler_that_admits_one_client(db, postgres):
    with PgBouncer(postgres, max_client_conn=1, server_round_robin=0) as pooler:
        with pytest.raises(ConnectionError, match=r"second connection.*max_client_conn"):
            await db.open(pooler.route(db.url), settings={"role": "pg_monitor"}, open_timeout=0.5)


async def test_a_busy_pooler_is_not_mistaken_for_session_mode(db, postgres, monkeypatch):
    """Another client takes the only session just as the pool's second connection asks for it."""
    find_mode = poolers.find_mode

    async def interrupted(first, connect, *limits):
        async def connect_late():
            other = await connect()
            await stranger.execute("select 1")
            commits.append(asyncio.create_task(commit_later()))
            return other

        return await find_mode(first, connect_late, *limits)

    async def commit_later():
        await asyncio.sleep(0.2)
        await stranger.commit()

    monkeypatch.setattr(poolers, "find_mode", interrupted)
    monkeypatch.setattr(poolers, "_QUEUED_AFTER", 0.02)
    with PgBouncer(postgres, default_pool_size=1) as pooler:
        url, commits = pooler.route(db.url), []
        async with await psycopg.AsyncConnection.connect(url) as stranger:
            with pytest.raises(ConfigError, match="transaction mode"):
                await db.open(url, max_size=1, settings={"role": "pg_monitor"})
            await asyncio.gather(*commits)


@pytest.fixture
async def cockroach_url(db):
    """The test's PostgreSQL, announcing itself as CockroachDB does."""
    body = b"crdb_version\0v24.1\0"
    announcement = b"S" + struct.pack("!i", 4 + len(body)) + body
    key_data = b"K\0\0\0\x0c"

    async def forward(reader, writer, to_insert):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if to_insert and key_data in data:
                    data, to_insert = data.replace(key_data, to_insert + key_data, 1), None
                writer.write(data)

    async def serve(reader, writer):
        handlers.append(asyncio.current_task())
        replies, requests = await asyncio.open_connection(HOST, db.server.port)
        await asyncio.gather(
            forward(reader, requests, None), forward(replies, writer, announcement)
        )

    handlers = []
    async with await asyncio.start_server(serve, HOST, 0) as server:
        yield with_port(db.url, server.sockets[0].getsockname()[1]) + "?sslmode=disable"
        await db.close_pools()
        await asyncio.gather(*handlers)


async def test_another_server_is_reset_with_what_it_has(driver, db, cockroach_url):
    pool = await db.open(cockroach_url, max_size=1, settings={"lock_timeout": "7s"})
    state = driver.sql(
        "select concat_ws(' ', current_user, current_setting('lock_timeout'), 0 + ?)"
    )
    for _ in range(8):
        assert await pool.fetchval(state, 1) == "postgres 7s 1"
        await pool.execute("set role pg_monitor; set lock_timeout = 1")
    assert pool.stats().connects == 1


async def test_another_server_refuses_a_reset_that_would_undo_init(db, cockroach_url):
    options = {"max_size": 1, "init": lambda conn: conn.execute("set role pg_monitor")}
    with pytest.raises(ConfigError, match=r'CockroachDB.*reset="transaction"'):
        await db.open(cockroach_url, **options)
    pool = await db.open(cockroach_url, reset="transaction", **options)
    assert [await pool.fetchval(WHO) for _ in range(2)] == ["pg_monitor"] * 2
