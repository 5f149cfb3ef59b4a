"""Prepared statements and plans give each borrower what a new connection would."""

import asyncio
import contextlib
import datetime
from decimal import Decimal

import psycopg
import pytest

from .test_interface import both_resets, value

EPOCH = "extract(epoch from '1970-01-02'::timestamptz)::int"
UTC, TOKYO = 24 * 3600, 15 * 3600


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
def outside(postgres, url):
    return lambda sql: postgres.sql(sql, database=url)


@pytest.fixture
async def pool(open_pool):
    return await open_pool(connect_args={"prepare_threshold": 0})


async def test_a_temporary_table_hides_the_real_one_from_cached_plans(pool, outside):
    outside(
        "create table t as select 1 n; create function total() returns int language plpgsql "
        "as $$ begin return (select sum(n) from t); end $$"
    )
    delete = "delete from t where n = %s"
    await pool.execute("create temp table scratch ()")
    await pool.execute(delete, 0)
    assert await pool.fetchval("select total()") == 1
    async with pool.transaction() as conn:
        await conn.execute(delete, [0])
        await conn.execute("create temp table t as select generate_series(1, 3) n")
        await conn.execute(delete, [1])
        assert await value(conn, "select total()") == 5
    assert outside("select n from t") == [(1,)]


@contextlib.asynccontextmanager
async def tokyo_by_sql(pool):
    async with pool.transaction() as conn:
        await conn.execute("set local timezone = 'Asia/Tokyo'")
        yield conn


@contextlib.asynccontextmanager
async def tokyo_in_a_pipeline(pool):
    async with pool.transaction() as conn, conn.pipeline():
        await conn.execute("set local timezone = 'Asia/Tokyo'")
        yield conn


@both_resets
@pytest.mark.parametrize("query", [f"select {EPOCH}", "select midnight()"])
@pytest.mark.parametrize(
    "tokyo",
    [
        lambda pool: pool.transaction(settings={"timezone": "Asia/Tokyo"}),
        tokyo_by_sql,
        tokyo_in_a_pipeline,
    ],
)
async def test_each_borrower_gets_its_own_time_zone(open_pool, outside, reset, query, tokyo):
    outside(
        f"create function midnight() returns int language plpgsql "
        f"as $$ begin return {EPOCH}; end $$"
    )
    pool = await open_pool(
        reset=reset, settings={"timezone": "UTC"}, connect_args={"prepare_threshold": 0}
    )
    for _ in range(3):
        async with tokyo(pool) as conn:
            assert await value(conn, query) == TOKYO
        assert await pool.fetchval(query) == UTC


@pytest.mark.parametrize("by_sql", [False, True])
async def test_each_tenant_keeps_its_own_statements(pool, outside, by_sql):
    for tenant in "ab":
        outside(
            f"create schema {tenant}; set search_path = {tenant}; "
            "create type mood as enum ('ok'); create table t (m mood)"
        )
    for tenant in "ababab":
        async with pool.transaction(settings=None if by_sql else {"search_path": tenant}) as conn:
            if by_sql:
                await conn.execute("select set_config('search_path', %s, true)", [tenant])
            await conn.execute("insert into t values (%s)", ["ok"])
    assert outside("select count(*) from a.t union all select count(*) from b.t") == [(3,), (3,)]
    cached = "select count(*) from pg_prepared_statements where statement like %s"
    assert await pool.fetchval(cached, "insert%") == 2


@pytest.mark.parametrize(
    ("before", "after", "first", "second", "stored"),
    [
        ("int", "numeric", 1, Decimal("19.99"), Decimal("19.99")),
        ("int", "numeric", "1", "19.99", Decimal("19.99")),
        ("real", "float8", "0.5", "0.1234567891", 0.1234567891),
        (
            "date",
            "timestamp",
            "2024-01-01",
            "2024-01-02 10:30",
            datetime.datetime(2024, 1, 2, 10, 30),
        ),
        ("int", "bigint", 1, 2**40, 2**40),
    ],
)
async def test_a_widened_column_takes_the_whole_value(
    pool, outside, before, after, first, second, stored
):
    outside(f"create table t (v {before})")
    await pool.execute("insert into t values (%s)", first)
    outside(f"truncate t; alter table t alter v type {after}")
    await pool.execute("insert into t values (%s)", second)
    assert outside("select v from t") == [(stored,)]


async def test_a_migration_fails_one_statement_at_most(pool, outside):
    outside("create table t (v int)")
    statements = ["insert into t values (%s)", "update t set v = %s", "delete from t where v = %s"]
    for statement in statements:
        await pool.execute(statement, "1")
    outside("alter table t alter v type text")
    failures = 0
    for statement in statements * 2:
        try:
            await pool.execute(statement, "one")
        except psycopg.Error:
            failures += 1
    assert failures <= 1


async def test_a_table_that_was_rolled_back_leaves_no_statement(pool):
    for columns in ("1 a", "1 a, 2 b"):
        with pytest.raises(ZeroDivisionError):
            async with pool.transaction() as conn:
                await conn.execute(f"create table t as select {columns}")
                assert await value(conn, "select * from t") == 1
                raise ZeroDivisionError


async def test_a_transaction_may_change_the_encoding(pool, outside):
    outside("create table t (v text)")
    async with pool.transaction(settings={"client_encoding": "LATIN1", "app.name": "é"}) as conn:
        await conn.execute("insert into t values (%s), (current_setting('app.name'))", ["é"])
    await pool.execute("insert into t values (%s)", "é")
    assert outside("select v from t") == [("é",)] * 3


async def test_the_isolation_level_can_follow_another_setting(pool):
    async with pool.transaction() as conn:
        await conn.execute("set local timezone = 'Asia/Tokyo'")
        await conn.execute("set transaction isolation level serializable")
        assert await value(conn, "show transaction_isolation") == "serializable"


async def test_without_a_cache_nothing_is_prepared(open_pool):
    pool = await open_pool(connect_args={"prepare_threshold": None})
    for _ in range(8):
        assert await pool.fetch("select name from pg_prepared_statements") == []


async def test_a_pipeline_follows_a_setting_that_a_function_changed(open_pool, outside):
    outside(
        "create function midnight() returns int language plpgsql "
        f"as $$ begin return {EPOCH}; end $$;"
        "create function travel() returns void language plpgsql "
        "as $$ begin set timezone = 'Asia/Tokyo'; end $$"
    )
    pool = await open_pool(settings={"timezone": "UTC"})
    assert await pool.fetchval("select midnight()") == UTC
    async with pool.transaction() as conn:
        await conn.execute("select travel()")
        async with conn.pipeline():
            assert await value(conn, "select midnight()") == TOKYO
    assert await pool.fetchval("select midnight()") == UTC


@pytest.mark.parametrize("wait", [0, 0.02])
async def test_a_pipeline_that_is_cancelled_as_it_begins_keeps_the_connection(open_pool, wait):
    pool = await open_pool(validation_timeout=10)
    with pytest.raises(TimeoutError):
        async with pool.transaction() as conn:
            await conn.execute("set local timezone = 'Asia/Tokyo'")
            async with asyncio.timeout(wait):
                await conn.cursor().executemany("select pg_sleep(%s)", [[60]])
    assert (await pool.fetchval("select 1"), pool.stats().connects) == (1, 1)


@pytest.mark.parametrize("use", ["executemany", "pipeline"])
async def test_a_lease_goes_on_after_a_pipeline_was_cancelled_as_it_began(open_pool, use):
    pool = await open_pool(connect_args={"autocommit": True}, validation_timeout=10)
    async with pool.acquire() as conn:
        await conn.execute("set timezone = 'Asia/Tokyo'")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                async with conn.pipeline() if use == "pipeline" else contextlib.nullcontext():
                    await conn.cursor().executemany("select pg_sleep(%s)", [[60]])
        assert await value(conn, "select 1") == 1


async def test_a_literal_that_reads_the_clock_is_read_for_each_borrower(pool):
    assert len({await pool.fetchval("select 'now'::timestamptz") for _ in range(3)}) == 3


@pytest.mark.parametrize("command", ["deallocate all", "discard all"])
async def test_a_borrower_may_drop_every_prepared_statement(open_pool, command):
    pool = await open_pool(connect_args={"autocommit": True})
    for _ in range(8):
        await pool.fetchval("select 1")
    async with pool.acquire() as conn:
        await conn.execute(command)
        assert await value(conn, "select 1") == 1


@pytest.mark.parametrize("query", [None, 5])
async def test_a_query_of_the_wrong_type_gets_psycopgs_error(pool, query):
    with pytest.raises(TypeError, match="expected bytes"):
        await pool.execute(query)


async def test_a_savepoints_rollback_does_not_end_the_transactions_settings(pool):
    query = "select '{NULL}'::text[] = array[null::text]"
    async with pool.acquire() as conn:
        for _ in range(2):  # by now the pool knows that the query sets nothing
            assert await value(conn, query)
        await conn.commit()
        async with conn.transaction():
            await conn.execute("set local array_nulls = off")
            async with conn.transaction(force_rollback=True):
                pass
            assert not await value(conn, query)
        assert await value(conn, query)


async def test_a_session_that_had_a_temporary_table_is_replaced_in_the_end(open_pool, monkeypatch):
    monkeypatch.setattr("asyncpool.drivers.postgres.plans._MOST_CHECKS", 5)
    pool = await open_pool()
    await pool.execute("create temp table scratch ()")
    schemas = [await pool.fetchval("select pg_my_temp_schema()") for _ in range(20)]
    assert (bool(schemas[0]), schemas[-1], pool.stats().connects) == (True, 0, 2)


async def test_the_settings_of_a_read_that_was_never_sent_are_forgotten(open_pool):
    pool, query = await open_pool(reset="transaction"), "select 1 = null"
    reader = pool.reader(settings={"transform_null_equals": "on"})
    async with pool.transaction() as conn:  # so that it is known to change no setting
        for _ in range(3):
            await conn.execute(query)
    with pytest.raises(psycopg.ProgrammingError):
        await reader.fetchval(query, "one argument too many")
    for _ in range(7):
        assert await pool.fetchval(query) is None
    assert await reader.fetchval(query) is False
