"""What SQLAlchemy on asyncpg does not wait for: a query's rollback, and "connect" events."""

import asyncio
import contextlib
import itertools

import pytest
import sqlalchemy
from pgvector import Vector
from pgvector.asyncpg import register_vector
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import AsyncSession

import asyncpool
from asyncpool.drivers.asyncpg.pipeline import Pipeline
from asyncpool.integrations.sqlalchemy import create_async_engine
from tests.rig.waiting import block_until, eventually

QUERY = text("select count(*) from t where n in (1, 2)")
LOCKS = "select 1 from pg_locks where relation = 't'::regclass"
PING = (b"SELECT 1\0", b"SHOW transaction_read_only\0")  # the second before PostgreSQL 14


@pytest.fixture
async def pool(postgres_url):
    options = {"max_size": 1, "validate_after": None, "settings": {"timezone": "UTC"}}
    async with asyncpool.create_pool(postgres_url, **options) as pool:
        await pool.execute("create table t as select 1 as n")
        yield pool


@pytest.fixture
def engine(pool):
    return create_async_engine(pool)


@pytest.fixture
def requests(monkeypatch):
    """What asyncpg has written and then waited for."""
    seen, write = [], Pipeline.write

    def spy(self, data):
        # What is held is written again. A ping may meet the reply to a reset that went alone.
        if not (self.is_holding or bytes(data).endswith(PING)):
            seen.append(bytes(data))
        write(self, data)

    monkeypatch.setattr(Pipeline, "write", spy)
    return seen


async def scalar(engine, sql, **parameters):
    async with engine.connect() as conn:
        return await conn.scalar(text(sql), parameters)


def on_connect(engine, listener):
    event.listen(engine.sync_engine, "connect", lambda conn, _: listener(conn))


@pytest.mark.parametrize("opener", [lambda engine: engine.connect(), AsyncSession])
@pytest.mark.parametrize("ending", [None, "rollback", "close"])
async def test_a_query_takes_one_round_trip_and_its_locks_go_at_once(
    postgres, postgres_url, engine, requests, opener, ending
):
    def wait_with_the_loop_stopped():
        block_until(lambda: not postgres.sql(LOCKS, database=postgres_url), "the rollback", 10)

    await scalar(engine, QUERY.text)
    requests.clear()
    async with opener(engine) as conn:
        assert await conn.scalar(QUERY) == 1
        if ending:
            await getattr(conn, ending)()
            wait_with_the_loop_stopped()
    wait_with_the_loop_stopped()
    assert len(requests) == 1


@pytest.mark.parametrize(
    "sql",
    [
        "select n from t for update",
        "update t set n = 2",
        "select pg_advisory_xact_lock(1)",
        "select count(*) from claim ()",
        "select 1; lock table t",
    ],
)
async def test_the_rollback_of_writes_and_locks_is_awaited(pool, engine, requests, sql):
    await pool.execute("create function claim() returns int language sql as 'table t for update'")
    async with engine.connect() as conn:
        await conn.execute(QUERY)
        driver = (await conn.get_raw_connection()).driver_connection
        await (driver.execute(sql) if ";" in sql else conn.execute(text(sql)))
        await conn.execute(QUERY)
    assert b"ROLLBACK" in requests[-1]


async def test_waiters_never_run_in_the_last_borrowers_transaction(pool, engine):
    await pool.execute("""
        create function add() returns bigint language sql
        as 'insert into t values (2); select count(*) from t'
    """)

    async def borrow(number):
        if number % 3:
            return await scalar(engine, "select add()") - 1
        return await pool.fetchval("select count(*) from t")

    assert await asyncio.gather(*map(borrow, range(30))) == [1] * 30


async def test_a_cancel_at_the_end_of_a_block_still_sends_the_rollback(
    postgres, postgres_url, pool, engine
):
    async def wait_and_query():
        async with engine.connect() as conn:
            await conn.execute(QUERY)
            asyncio.current_task().cancel()

    async with pool.acquire():
        task = asyncio.create_task(wait_and_query())
        await eventually(lambda: pool.stats().waiting)
    with pytest.raises(asyncio.CancelledError):
        await task
    block_until(lambda: not postgres.sql(LOCKS, database=postgres_url), "the rollback", 10)


@pytest.mark.parametrize(
    "name", ["connect", "checkout", "engine_connect", "rollback", "reset", "checkin", "close"]
)
async def test_a_listener_may_run_statements_as_a_block_begins_or_ends(engine, name):
    seen = []

    def listener(conn, *_):
        is_dbapi = not isinstance(conn, sqlalchemy.Connection)
        dbapi = conn if is_dbapi else conn.connection.dbapi_connection
        seen.append(dbapi.run_async(lambda driver: driver.fetchval("select 7")))

    await scalar(engine, "select 1")
    event.listen(engine.sync_engine, name, listener)
    await scalar(engine, "select 1")
    assert seen == [7]


async def test_raw_statements_keep_the_types_of_their_anonymous_records(pool, engine):
    codec = {"schema": "pg_catalog", "encoder": str, "decoder": str}
    on_connect(engine, lambda conn: conn.run_async(lambda c: c.set_type_codec("xml", **codec)))
    for turn in range(3):
        await scalar(engine, f"select {turn // 2}")
        assert tuple(await pool.fetchrow("select array[1], row(array[2])")) == ([1], ([2],))


async def test_pgvector_in_a_connect_event_costs_nothing_and_does_not_leak(
    pgvector_postgres, pgvector_url, requests
):
    pgvector_postgres.sql("create extension vector", database=pgvector_url)
    query = "select '[1,2]'::vector"
    async with asyncpool.create_pool(pgvector_url, max_size=1, validate_after=None) as pool:
        engine = create_async_engine(pool)
        on_connect(engine, lambda conn: conn.run_async(register_vector))
        for turn in range(3):
            requests.clear()
            assert await scalar(engine, query) == Vector([1, 2])
            assert await scalar(engine, "select cast(:v as vector)", v=[3]) == Vector([3])
            assert await pool.fetchval(query) == "[1,2]"
            assert turn == 0 or len(requests) == 3
        async with engine.connect() as conn:
            driver = (await conn.get_raw_connection()).driver_connection
            assert await driver.fetchval(query) == Vector([1, 2])
        assert await pool.fetchval(query) == "[1,2]"


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_each_checkout_has_the_codecs_that_its_own_event_set(pool, engine, requests, reset):
    await pool.execute("create type mood as enum ('calm'); create type pair as (a int, b int)")
    types = {"public.mood": "text", "public.pair": "tuple", "pg_catalog.jsonb": "text"}
    query = "select 'calm'::mood, (1, 2)::pair, '3'::jsonb, array['calm'::mood]"

    async def set_codecs(conn, tag):
        for name, format in types.items():
            schema, name = name.split(".")
            codec = {"encoder": str, "decoder": lambda value: (tag, value), "format": format}
            await conn.set_type_codec(name, schema=schema, **codec)
        with contextlib.suppress(ValueError):
            await conn.set_type_codec("missing", encoder=str, decoder=str)

    def row(tag):
        return (tag, "calm"), (tag, (1, 2)), (tag, "3"), [(tag, "calm")]

    pool.reconfigure(init=lambda conn: set_codecs(conn, "init"), reset=reset)
    turns = itertools.count()
    on_connect(engine, lambda conn: conn.run_async(lambda c: set_codecs(c, next(turns))))
    for turn in range(3):
        requests.clear()
        async with engine.connect() as conn:
            assert (await conn.execute(text(query))).one() == row(turn)
        assert tuple(await pool.fetchrow(query)) == row("init")
        assert turn == 0 or len(requests) == 2


@pytest.mark.parametrize("ending", ["closes the handle", "sets another codec"])
async def test_an_events_codec_is_removed_however_the_checkout_ends(pool, engine, ending):
    def set_codec(conn, decoder=int):
        return conn.set_type_codec("text", schema="pg_catalog", encoder=str, decoder=decoder)

    await scalar(engine, "select 1")
    on_connect(engine, lambda conn: conn.run_async(set_codec))
    for _ in range(2):
        async with engine.connect() as conn:
            driver = (await conn.get_raw_connection()).driver_connection
            assert await driver.fetchval("select '1'") == 1
            await (driver.close() if "handle" in ending else set_codec(driver, list))
            if "codec" in ending:
                assert await driver.fetchval("select '1'") == ["1"]
        assert await pool.fetchval("select '1'") == "1"


def set_mood(conn):
    return conn.set_type_codec("mood", encoder=str, decoder=str.upper)


async def test_an_event_may_create_the_type_that_it_has_missed(engine):
    async def set_up(conn):
        try:
            await set_mood(conn)
        except ValueError:
            await conn.execute("create type mood as enum ('calm')")
            await set_mood(conn)

    on_connect(engine, lambda conn: conn.run_async(set_up))
    assert [await scalar(engine, "select 'calm'::mood") for _ in range(2)] == ["CALM"] * 2


async def test_an_events_codec_follows_a_type_that_is_made_again(pool, engine):
    create = "drop type if exists mood; create type mood as enum ('calm')"
    await pool.execute(create)
    on_connect(engine, lambda conn: conn.run_async(set_mood))
    assert await scalar(engine, "select 'calm'::mood") == "CALM"
    await pool.execute(create)
    await scalar(engine, "select 'calm'::mood")  # the server says that this is out of date
    assert await scalar(engine, "select 'calm'::mood") == "CALM"
    assert pool.stats().connects == 1


async def test_a_loop_of_empty_checkouts_lets_other_tasks_run(engine):
    await scalar(engine, "select 1")
    other = asyncio.create_task(asyncio.sleep(0))
    for _ in range(3):
        async with engine.connect():
            pass
    assert other.done()


def run_sets(conn, how, *statements):
    conn.autocommit = how == "autocommit"
    for sql in statements:
        if how == "driver":
            conn.run_async(lambda driver, sql=sql: driver.execute(sql))
        else:
            conn.cursor().execute(sql)
    conn.autocommit = False
    if how in ("commit", "rollback"):
        getattr(conn, how)()


@pytest.mark.parametrize("how", ["autocommit", "commit", "driver", "left open", "rollback"])
async def test_sets_in_a_connect_event_cost_no_round_trip_and_do_not_leak(
    pool, engine, requests, how
):
    await pool.execute("create schema mine; create table mine.t as select 2 as n")
    sets = ("SET search_path TO mine", "set app.who = 'me';", "SET TIME ZONE 'Asia/Tokyo'")
    query = """
        select n, nullif(current_setting('app.who', true), ''),
        extract(epoch from '1970-01-01'::timestamptz)::int from t
    """
    new, set_up = (1, None, 0), (2, "me", -9 * 3600)
    on_connect(engine, lambda conn: run_sets(conn, how, *sets))
    for turn in range(4):
        requests.clear()
        async with engine.connect() as conn:
            for _ in range(2):
                assert (await conn.execute(text(query))).one() == (
                    new if how == "rollback" else set_up
                )
            assert turn < 2 or how == "rollback" or len(requests) == 2
            await conn.rollback()
            is_kept = how not in ("left open", "rollback")
            assert (await conn.execute(text(query))).one() == (set_up if is_kept else new)
        assert tuple(await pool.fetchrow(query)) == new
        async with engine.connect():
            pass
        assert tuple(await pool.fetchrow(query)) == new
    assert pool.stats().connects == 1


async def test_each_checkout_has_the_value_that_its_own_event_set(engine):
    tenants = iter("abab")
    on_connect(engine, lambda conn: run_sets(conn, "commit", f"set app.t = '{next(tenants)}'"))
    assert [await scalar(engine, "show app.t") for _ in range(4)] == list("abab")


async def test_nothing_runs_behind_a_set_that_has_stopped_working(pool, engine):
    role = await pool.fetchval("select 'role_of_' || current_database()")
    await pool.execute(f"create role {role}")
    on_connect(engine, lambda conn: run_sets(conn, "autocommit", f"set role {role}"))
    for _ in range(2):
        assert await scalar(engine, "select current_user") == role
    await pool.execute(f"drop role {role}")
    for reason in ("closed", "does not exist"):  # the second time, on a new connection
        with pytest.raises(sqlalchemy.exc.DBAPIError, match=reason):
            await scalar(engine.execution_options(isolation_level="AUTOCOMMIT"), "delete from t")
    assert await pool.fetchval("select n from t") == 1
