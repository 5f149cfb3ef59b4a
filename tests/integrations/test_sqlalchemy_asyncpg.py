"""SQLAlchemy on asyncpg: codecs, prepared statements and transactions."""

import asyncio
import contextlib
import ipaddress
import json
from decimal import Decimal

import pytest
import sqlalchemy
from pgvector import Vector
from pgvector.asyncpg import register_vector
from sqlalchemy import event, text
from sqlalchemy.ext import asyncio as stock

import asyncpool
from asyncpool import compat
from asyncpool.integrations.sqlalchemy import create_async_engine
from tests.rig import eventually

SCHEMA = """
    create type mood as enum ('calm'); create type pair as (n int, doc jsonb);
    create domain document as jsonb; create table docs (doc jsonb, docs json[]);
"""
TYPES = """
    select '{"a": 1}'::json, '[1]'::jsonb, array['[2]'::json], array['[3]'::jsonb],
    array['[4]'::document], (5, '[5]')::pair, array[(6, '[6]')::pair], row(7, '[7]'::jsonb),
    array['calm'::mood], array[8], '10.0.0.1'::inet
"""
PREPARED = "select name from pg_prepared_statements where statement = $1"


async def one(engine, sql, **parameters):
    async with engine.connect() as conn:
        return tuple((await conn.execute(text(sql), parameters)).one())


async def with_json_codecs(conn):
    for name in ("json", "jsonb"):
        await conn.set_type_codec(
            name, schema="pg_catalog", encoder=json.dumps, decoder=lambda s: ("init", s)
        )


@pytest.fixture
async def pool(postgres_url):
    async with asyncpool.create_pool(postgres_url, max_size=1) as pool:
        await pool.execute(SCHEMA)
        yield pool


@pytest.fixture
def engine(pool):
    return create_async_engine(pool)


@pytest.mark.parametrize("options", [{}, {"native_inet_types": False, "json_deserializer": len}])
@pytest.mark.parametrize("route", ["pipelined", "awaited", "pgbouncer"])
async def test_each_side_has_its_own_codecs(request, postgres, postgres_url, route, options):
    postgres.sql(SCHEMA, database=postgres_url)
    reference = stock.create_async_engine(postgres_url.replace(":", "+asyncpg:", 1), **options)
    expected = await one(reference, TYPES)
    await reference.dispose()

    url = request.getfixturevalue("pgbouncer_url") if route == "pgbouncer" else postgres_url
    modes = {"pgbouncer": route == "pgbouncer", "pipelining": route == "pipelined"}
    async with asyncpool.create_pool(url, max_size=1, **modes) as pool:
        engine = create_async_engine(pool, **options)
        raw = await pool.fetchrow(TYPES)
        assert (raw[1], raw[-1]) == ("[1]", ipaddress.ip_address("10.0.0.1"))
        for variant in ("", "", " -- prepared afresh"):
            assert await one(engine, TYPES + variant) == expected
            async with engine.connect() as conn:
                assert [tuple(row) async for row in await conn.stream(text(TYPES))] == [expected]
            assert await pool.fetchrow(TYPES + variant) == raw
        assert pool.stats().connects == 1


async def test_the_codecs_of_init_serve_raw_borrowers_only(pool, engine):
    pool.reconfigure(init=with_json_codecs)
    async with engine.begin() as conn:
        docs = await conn.run_sync(
            lambda c: sqlalchemy.Table("docs", sqlalchemy.MetaData(), autoload_with=c)
        )
        await conn.execute(docs.insert(), [{"doc": {"a": 1}, "docs": [{"b": 2}]}] * 2)
    query = "select * from docs limit 1"
    assert await one(engine, query) == ({"a": 1}, [{"b": 2}])
    assert await pool.fetchrow(query) == (("init", '{"a": 1}'), [("init", '{"b": 2}')])


async def test_codecs_from_a_connect_event_win_and_do_not_leak(pool, engine):
    event.listen(engine.sync_engine, "connect", lambda conn, _: conn.run_async(with_json_codecs))
    query = "select '[1]'::jsonb"
    for _ in range(2):
        assert await one(engine, query) == (("init", "[1]"),)
        assert await one(create_async_engine(pool), query) == ([1],)
        assert await pool.fetchval(query) == "[1]"


async def test_pgvector_registered_in_init(pgvector_postgres, pgvector_url):
    pgvector_postgres.sql("create extension vector", database=pgvector_url)
    async with compat.create_pool(pgvector_url, max_size=1, init=register_vector) as pool:
        row = await one(create_async_engine(pool), "select cast(:v as vector), '1'::json", v=[1, 2])
    assert row == (Vector([1, 2]), 1)


async def test_statements_stay_prepared_across_checkouts_and_raw_leases(pool, engine):
    query, names = "select '[1]'::jsonb", set()
    for _ in range(3):
        assert await one(engine, query) == ([1],)
        assert await pool.fetchval(query) == "[1]"
        names |= {row["name"] for row in await pool.fetch(PREPARED, query)}
    assert len(names) == 2
    before = pool.stats().awaited_resets
    await one(engine, query)
    await pool.execute("select 1")
    assert pool.stats().awaited_resets == before


async def test_the_number_of_prepared_statements_is_bounded(pool, engine):
    pool.reconfigure(connect_args={"statement_cache_size": 5})
    for number in range(40):
        assert await one(engine, f"select {number}") == (number,)
    assert await pool.fetchval("select count(*) from pg_prepared_statements") < 20


@pytest.mark.parametrize("sql", ["deallocate all", "discard all", "select forget()"])
async def test_statements_are_prepared_again_after_a_borrower_drops_them(pool, engine, sql):
    await pool.execute("create function forget() returns void as 'deallocate all' language sql")
    for _ in range(3):
        assert await one(engine, "select '[1]'::jsonb") == ([1],)
        await pool.execute(sql)


async def test_a_schema_change_from_elsewhere_shows_in_the_columns(pool, engine):
    await pool.execute("create table t as select 1 as a")
    assert await one(engine, "select * from t") == (1,)
    await pool.execute("alter table t add b int default 2")
    async with engine.connect() as conn:
        assert (await conn.execute(text("select * from t"))).mappings().one() == {"a": 1, "b": 2}


async def test_types_are_looked_up_once_and_serve_anonymous_records(pool, engine):
    for number in (1, 1, 2):
        query = f"select 'calm'::mood, row('calm'::mood, {number})"
        assert await one(engine, query) == ("calm", ("calm", number))
        async with engine.connect() as conn:
            assert await (await conn.stream(text(query))).all() == [("calm", ("calm", number))]
    runs = (
        "select sum(generic_plans + custom_plans) from pg_prepared_statements where statement ~ $1"
    )
    if (await pool.fetchval("select current_setting('server_version_num')::int")) >= 140000:
        assert await pool.fetchval(runs, "WITH RECURSIVE typeinfo_tree") == 1


async def test_transaction_modes(engine):
    names = ("isolation", "read_only", "deferrable")
    query = "select " + ", ".join(f"current_setting('transaction_{name}')" for name in names)
    strict = engine.execution_options(
        isolation_level="SERIALIZABLE", postgresql_readonly=True, postgresql_deferrable=True
    )
    assert await one(strict, query) == ("serializable", "on", "on")
    assert await one(engine, query) == ("read committed", "off", "off")


async def test_a_commit_after_a_caught_error_succeeds_only_if_the_work_is_kept(pool, engine):
    async with engine.begin() as conn:
        with pytest.raises(sqlalchemy.exc.DBAPIError):
            await conn.execute(text("select cast(:n as int)"), {"n": "cannot be encoded"})
        await conn.execute(text("insert into docs values ('1')"))
    with pytest.raises(asyncpool.UncommittedWork):
        async with engine.begin() as conn:
            await conn.execute(text("insert into docs values ('2')"))
            with pytest.raises(sqlalchemy.exc.DBAPIError, match="division by zero"):
                await conn.execute(text("select 1 / 0"))
    assert await one(engine, "select doc from docs") == (1,)


@pytest.mark.parametrize("pipelining", [True, False])
async def test_a_checkout_goes_on_after_a_commit_that_failed(pool, engine, pipelining):
    pool.reconfigure(pipelining=pipelining)
    await pool.execute("create table t (n int unique deferrable initially deferred)")
    async with engine.connect() as conn:
        await conn.execute(text("insert into t values (1), (1)"))
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            await conn.commit()
        await conn.rollback()
        await conn.execute(text("insert into t values (2)"))
        await conn.commit()
    assert await one(engine, "select n from t") == (2,)


async def test_a_commit_inside_the_drivers_own_transaction_does_not_end_it(pool, engine):
    async with engine.connect() as conn:
        outer = (await conn.get_raw_connection()).driver_connection.transaction()
        await outer.start()
        await conn.execute(text("insert into docs values ('1')"))
        await conn.commit()
        await outer.rollback()
    assert await pool.fetch("select from docs") == []


async def test_session_state_does_not_reach_the_next_checkout(engine):
    async with engine.begin() as conn:
        await conn.execute(text("set application_name = 'mine'"))
    assert await one(engine, "show application_name") == ("",)


async def test_a_disconnect_replaces_each_connection_once(postgres, postgres_url, pool, engine):
    pool.reconfigure(max_size=2)
    async with engine.connect() as first, engine.connect() as second:
        waiters = asyncio.gather(*(one(engine, "select 1") for _ in range(10)))
        await eventually(lambda: pool.stats().waiting == 10)
        postgres.terminate_backends(postgres_url)
        for conn in (first, second):
            with pytest.raises(sqlalchemy.exc.DBAPIError) as caught:
                await conn.execute(text("select 1"))
            assert caught.value.connection_invalidated
    assert await waiters == [(1,)] * 10
    await eventually(lambda: pool.stats().size == 2)
    assert pool.stats().connects == 4


async def test_a_holder_is_awaiting_at_the_users_line(pool, engine):
    task = asyncio.create_task(one(engine, "select pg_sleep(30)"))
    [holder] = await eventually(pool.holders)
    task.cancel()
    await asyncio.wait([task])
    assert "test_sqlalchemy_asyncpg.py" in holder.awaiting


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
async def test_a_batch_after_a_migration_commits_all_its_rows_or_fails(pool, level):
    engine = create_async_engine(pool, isolation_level=level)

    async def write():
        async with engine.begin() as conn:
            rows = [{"n": n} for n in range(3)]
            await conn.execute(text("insert into t (n) values (:n) returning *"), rows)

    await pool.execute("create table t (n int)")
    await write()
    await pool.execute("alter table t add extra int")
    try:
        await write()
    except sqlalchemy.exc.NotSupportedError:  # once, as in a transaction on SQLAlchemy's own pool
        assert level != "AUTOCOMMIT"
        await write()
    assert await pool.fetchval("select count(*) from t") == 6


async def test_a_failed_batch_that_is_caught_fails_the_commit(pool, engine):
    await pool.execute("create table t (n int)")
    statement = text("insert into t values (:n)")
    for _ in range(2):  # the second time, no prepare goes ahead of the batch
        with pytest.raises(asyncpool.UncommittedWork):
            async with engine.begin() as conn:
                with pytest.raises(sqlalchemy.exc.DBAPIError):
                    await conn.execute(text("insert into t values (1 / :n)"), [{"n": 1}, {"n": 0}])
        async with engine.connect() as conn:
            with pytest.raises(sqlalchemy.exc.DBAPIError):
                await conn.execute(statement, [{"n": 1}] * 20000 + [{"n": "text"}])
            await conn.execute(statement, {"n": 2})
    assert await pool.fetchval("select count(*) from t") == 0


@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
async def test_a_batch_that_is_cancelled_while_it_sends_ends_and_commits_nothing(
    pool, postgres, level
):
    async def write():
        async with create_async_engine(pool, isolation_level=level).begin() as conn:
            rows = [{"filler": "x" * 100_000}] * 400
            await conn.execute(text("insert into t select :filler from pg_sleep(30)"), rows)

    await pool.execute("create table t (filler text)")
    task = asyncio.create_task(write())
    await eventually(
        lambda: postgres.sql("select 1 from pg_stat_activity where wait_event = 'PgSleep'")
    )
    task.cancel()
    await eventually(task.done)
    assert task.cancelled()
    assert await pool.fetchval("select count(*) from t") == 0


@pytest.mark.parametrize("deferrable", [False, True])
async def test_a_caught_timeout_fails_the_commit(pool, engine, deferrable):
    engine = engine.execution_options(postgresql_deferrable=deferrable)
    with pytest.raises(asyncpool.UncommittedWork):
        async with engine.begin() as conn:
            await conn.execute(text("insert into docs values ('1')"))
            driver = (await conn.get_raw_connection()).driver_connection
            with pytest.raises(TimeoutError):
                await driver.execute("select pg_sleep(30)", timeout=0.05)
    with pytest.raises(sqlalchemy.exc.PendingRollbackError):
        async with engine.begin() as conn:
            await conn.execute(text("insert into docs values ('1')"))
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await conn.execute(text("select pg_sleep(30)"))
    assert await pool.fetch("select from docs") == []


async def test_arguments_keep_their_value_after_a_column_changes_type(pool, engine):
    async def write(*values):
        async with engine.begin() as conn:
            await conn.execute(text("insert into t values (:n)"), [{"n": n} for n in values])

    for values in ([2**40], [1, 2**40], [Decimal("19.99")], [1, Decimal("19.99")]):
        await pool.execute("drop table if exists t; create table t (n int)")
        await engine.dispose()
        await write(0)
        await pool.execute("truncate t; alter table t alter n type numeric")
        await write(*values)
        assert [row["n"] for row in await pool.fetch("select n from t")] == values


async def test_a_stale_statement_fails_at_most_once(pool, engine):
    await pool.execute("create table t as select 1 as n")
    query = "select count(*) from t where n = :n"
    assert await one(engine, query, n=1) == (1,)
    await pool.execute("alter table t alter n type text")
    with contextlib.suppress(sqlalchemy.exc.DBAPIError):
        await one(engine, query, n="1")
    assert await one(engine, query, n="1") == (1,)


async def in_transaction(engine, first, sql, **parameters):
    async with engine.begin() as conn:
        await conn.execute(text(first))
        return await conn.scalar(text(sql), parameters)


@pytest.mark.parametrize("zones", [("UTC", "Asia/Tokyo"), ("Asia/Tokyo", "UTC")])
@pytest.mark.parametrize("query", ["select at >= '2024-01-02' from t", "select is_late()"])
async def test_each_checkout_reads_literals_in_its_own_time_zone(pool, engine, zones, query):
    pool.reconfigure(settings={"timezone": "UTC"})
    await pool.execute("""
        create table t as select timestamptz '2024-01-01 20:00Z' as at;
        create function is_late() returns bool language plpgsql
        as $$ begin return (select at >= '2024-01-02' from t); end $$
    """)
    for zone in zones * 2:
        is_late = await in_transaction(engine, f"set local timezone = '{zone}'", query)
        assert is_late == (zone == "Asia/Tokyo")


async def test_a_temp_table_hides_the_real_one_from_a_cached_statement(pool, engine):
    await pool.execute("create table t as select 1 as n; create temp table other ()")
    delete = "delete from t where n = :n returning n"
    assert await in_transaction(engine, "select 1", delete, n=0) is None
    assert await in_transaction(engine, "create temp table t as select 1 as n", delete, n=1) == 1
    assert await pool.fetchval("select count(*) from t") == 1


async def test_tenants_with_a_schema_each_share_the_text_of_their_statements(pool, engine):
    for name in "ab":
        await pool.execute(
            f"create schema {name}; create type {name}.kind as enum ('x');"
            f"create table {name}.t (kind {name}.kind)"
        )
    for name in "abab":
        path = f"set local search_path = {name}"
        assert await in_transaction(engine, path, "insert into t values (:k) returning 1", k="x")
