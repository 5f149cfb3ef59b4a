"""A cached statement or plan gives what a new connection would, whatever came before."""

import asyncio
import datetime as dt
from decimal import Decimal

import asyncpg
import pytest

import asyncpool

INSERT = "insert into t (n) values ($1)"


@pytest.fixture
def on_new_connection(postgres_url):
    async def run(work):
        conn = await asyncpg.connect(postgres_url)
        try:
            async with conn.transaction():
                return await work(conn)
        finally:
            await conn.close()

    return run


READINGS = [
    ("timezone", "Asia/Tokyo", "extract(epoch from '2024-01-02'::timestamptz)"),
    ("datestyle", "ISO, DMY", "'01/02/2024'::date"),
    ("intervalstyle", "sql_standard", "extract(epoch from '-1 2:00'::interval)"),
    ("transform_null_equals", "on", "1 = null"),
    ("array_nulls", "off", "('{NULL}'::text[])[1] is null"),
    ("timezone_abbreviations", "India", "extract(epoch from '2024-01-02 0:00 IST'::timestamptz)"),
    ("extra_float_digits", "-3", "(1 / 3::float8)::text"),
]
WAYS = {
    "settings": None,
    "set": lambda conn, name, value: conn.execute(f"/* why */ SET {name} = '{value}'"),
    "local": lambda conn, name, value: conn.fetch(f"set local {name} = '{value}'"),
    "set_config": lambda conn, *pair: conn.execute("select set_config($1, $2, true)", *pair),
    "function": lambda conn, *pair: conn.fetch("select change($1, $2)", *pair),
    "do": lambda conn, name, value: conn.execute(f"do $$ begin set {name} = '{value}'; end $$"),
}
CHANGE = """create function change(text, text) returns text language plpgsql
    as $$ begin return set_config($1, $2, false); end $$"""


def answer_function(name, expression):
    return (
        f"create function {name}() returns text language plpgsql"
        f" as $$ begin return (select ({expression})::text); end $$"
    )


@pytest.mark.parametrize("way", WAYS)
async def test_each_borrower_reads_literals_in_its_own_settings(
    make_pool, other, on_new_connection, way
):
    await other.execute(CHANGE)
    for name, value, expression in READINGS:
        await other.execute(answer_function(f"under_{name}", expression))

        async def read(conn, sql=f"select ({expression})::text, under_{name}()"):
            return tuple(await conn.fetchrow(sql))

        async def change_and_read(conn, name=name, value=value):
            await (WAYS[way] or WAYS["set"])(conn, name, value)
            return await read(conn)

        usual, changed = await on_new_connection(read), await on_new_connection(change_and_read)
        assert usual[0] != changed[0] and usual[1] != changed[1]
        async with make_pool() as pool:
            for _ in range(3):
                settings = None if WAYS[way] else {name: value}
                async with pool.transaction(settings=settings) as conn:
                    assert await (read if settings else change_and_read)(conn) == changed, name
                assert await read(pool) == usual, name
            assert pool.stats().connects == 1


@pytest.mark.parametrize("name", ["timezone", "transform_null_equals"])
async def test_a_setting_changed_by_a_statement_that_seemed_harmless_stays_in_its_lease(
    make_pool, other, name
):
    [(value, expression)] = [rest for known, *rest in READINGS if known == name]
    await other.execute(f"{CHANGE}; {answer_function('answer', expression)}")
    usual = await other.fetchval("select answer()")
    sql = "select change($1, $2), case when $3 then answer() end"
    async with make_pool() as pool:
        async with pool.acquire() as conn:
            await conn.fetch(sql, "app.harmless", "", False)
            await conn.fetch("select 1")
        assert (await pool.fetchrow(sql, name, value, True))[1] != usual
        assert await pool.fetchval("select answer()") == usual


async def test_a_literal_now_is_read_anew(make_pool):
    async with make_pool() as pool:
        assert len({await pool.fetchval("select 'now'::timestamptz") for _ in range(3)}) == 3


async def test_a_statement_is_lexed_in_its_own_string_syntax(make_pool):
    async with make_pool() as pool:
        for syntax, length in [("on", 2), ("off", 1), ("on", 2)]:
            async with pool.transaction(settings={"standard_conforming_strings": syntax}) as conn:
                assert await conn.fetchval(r"select length('\n')") == length


@pytest.mark.parametrize("way", ["settings", "set"])
async def test_a_plan_made_under_a_planner_setting_stays_in_its_lease(make_pool, other, way):
    await other.execute("create table t (n int primary key)")
    sql = "select n from t where n = 1"
    async with make_pool() as pool:
        off = {"enable_indexscan": "off", "enable_bitmapscan": "off"}
        async with pool.transaction(settings=off if way == "settings" else None) as conn:
            for name in off if way == "set" else ():
                await conn.execute(f"set local {name} = off")
            await conn.fetch(sql)
        async with pool.transaction() as conn:
            scans = "select pg_stat_get_xact_numscans('t_pkey'::regclass)"
            before = await conn.fetchval(scans)
            await conn.fetch(sql)
            assert await conn.fetchval(scans) == before + 1


@pytest.mark.parametrize("delete", ["delete from t where n = $1", "select remove($1)"])
@pytest.mark.parametrize(
    "shadow",
    ["create temp table t as select 1 as n", "select 1 as n into temp t", "select shadow('t')"],
)
async def test_a_temporary_table_hides_the_real_one(make_pool, other, shadow, delete):
    await other.execute(
        """create table t as select 1 as n;
        create function remove(int) returns void language plpgsql
            as $$ begin delete from t where n = $1; end $$;
        create function shadow(text) returns void language plpgsql
            as $$ begin execute format('create temp table %I as select 1 as n', $1); end $$"""
    )
    async with make_pool() as pool:
        await pool.fetch("select shadow('any')")
        for within_lease in (False, True):
            await pool.execute(delete, 0)
            async with pool.transaction() as conn:
                if within_lease:
                    await conn.execute(delete, 0)
                await conn.fetch(shadow)
                await conn.execute(delete, 1)
                assert await conn.fetchval("select count(*) from pg_temp.t") == 0
            assert await other.fetchval("select count(*) from t") == 1
        assert pool.stats().connects == 1


async def test_a_function_sees_the_temporary_table_that_it_makes(make_pool, other):
    await other.execute(
        """create table t as select 'real' as which;
        create function read(shadow bool) returns text language plpgsql as $$ begin
            if shadow then create temp table t as select 'temp' as which; end if;
            return (select which from t);
        end $$"""
    )
    async with make_pool() as pool:
        for shadow in (False, True) * 3:
            assert await pool.fetchval("select read($1)", shadow) == ("temp" if shadow else "real")


@pytest.mark.parametrize("way", ["settings", "local", "set_config", "function"])
async def test_each_tenant_has_its_own_types_and_keeps_its_statements(make_pool, other, way):
    await other.execute(CHANGE)
    for tenant in "ab":
        await other.execute(
            f"create schema {tenant}; create type {tenant}.mood as enum ('{tenant}');"
            f"create table {tenant}.t (n {tenant}.mood)"
        )
    prepared = (
        "select array_agg(name order by name) from pg_prepared_statements where statement = $1"
    )
    names = []
    async with make_pool() as pool:
        for tenant in "ababab":
            settings = None if WAYS[way] else {"search_path": tenant}
            async with pool.transaction(settings=settings) as conn:
                if not settings:
                    await WAYS[way](conn, "search_path", tenant)
                await conn.execute(INSERT, tenant)
                await conn.copy_records_to_table("t", records=[(tenant,)])
                names.append(await conn.fetchval(prepared, INSERT))
    assert names[1] == names[-1] and len(names[-1]) == 2
    assert await other.fetchval("select count(*) from b.t") == 6


async def insert_one(conn, value):
    await conn.execute(INSERT, value)


async def insert_many(conn, value):
    await conn.executemany(INSERT, [(None,), (value,)])


async def insert_by_cursor(conn, value):
    async for _ in conn.cursor(f"{INSERT} returning 1", value):
        pass


async def copy(conn, value):
    await conn.copy_records_to_table("t", records=[(value,)])


@pytest.mark.parametrize("insert", [insert_one, insert_many, insert_by_cursor, copy])
async def test_an_argument_is_sent_as_the_columns_new_type(make_pool, other, insert):
    async with make_pool() as pool:
        for old, new, value in [
            ("int", "numeric", Decimal("19.99")),
            ("int", "bigint", 2**40),
            ("int", "float8", 1.5),
            ("int", "text", "two"),
            ("float4", "float8", 0.1),
            ("float8", "numeric", Decimal("0.12345678901234567891")),
            ("date", "timestamp", dt.datetime(2024, 1, 2, 3, 4)),
            ("int[]", "numeric[]", [[Decimal("1.5")]]),
            ("int[]", "bigint[]", [1, -(2**40), 2]),
            ("float4[]", "float8[]", [0.5, 0.1]),
        ]:
            await other.execute(f"drop table if exists t; create table t (n {old})")
            await pool.expire_connections()
            for argument in (None, value):
                async with pool.transaction() as conn:
                    await conn.execute("select 1")
                    await insert(conn, argument)
                await other.execute(f"alter table t alter n type {new}")
            assert await other.fetchval("select n from t where n is not null") == value, new


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_first_statement_outlives_a_migration(make_pool, other, in_transaction):
    sql = f"{INSERT} returning *"
    await other.execute("create type mood as enum ('a'); create type pair as (x int)")
    for old, before, migration, after in [
        ("int", 1, "alter table t add m int", 1),
        ("text", "1", "alter table t alter n type jsonb using n::jsonb", "1"),
        ("mood", "a", "drop type mood cascade; create type mood as enum ('b')", "b"),
        ("pair", (1,), "alter type pair add attribute y int", (1, 2)),
    ]:
        await other.execute(f"drop table if exists t; create table t (n {old})")
        async with make_pool() as pool:
            await pool.fetch(sql, before)
            await other.execute(f"{migration}; alter table t add if not exists n mood; truncate t")
            errors = 0
            for _ in range(2):
                try:
                    async with pool.transaction() if in_transaction else pool.acquire() as conn:
                        assert (await conn.fetchrow(sql, after))["n"] == after
                except asyncpg.PostgresError:
                    errors += 1
            # A BEGIN that has been sent by itself is not sent again.
            assert errors <= (in_transaction and not pool.config.pipelining), migration
            assert await other.fetchval("select count(*) from t") == 2 - errors


async def test_a_restarted_transaction_keeps_its_settings_and_can_roll_back(postgres_url, other):
    await other.execute("create table t (n int)")
    sql = f"{INSERT} returning *, current_setting('app.x', true) as x"
    async with asyncpool.create_pool(postgres_url, max_size=1) as pool:
        await pool.fetch(sql, 1)
        await other.execute("alter table t add m int")
        with pytest.raises(KeyError):
            async with pool.transaction(isolation="serializable", settings={"app.x": "a"}) as conn:
                assert (await conn.fetchrow(sql, 2))["x"] == "a"
                assert await conn.fetchval("show transaction_isolation") == "serializable"
                raise KeyError
    assert await other.fetchval("select count(*) from t") == 1


@pytest.mark.parametrize("count", [3, 20_000])
@pytest.mark.parametrize("kind", [list, iter])
async def test_a_batch_after_a_migration_commits_every_row(make_pool, other, kind, count):
    await other.execute("create table t (n int)")
    sql, rows, logged = f"{INSERT} returning *", [(n,) for n in range(count)], []
    async with make_pool() as pool, pool.acquire() as conn:
        conn.add_query_logger(logged.append)
        await conn.executemany(sql, [(0,)])
        await other.execute("truncate t; alter table t add a int")
        await conn.executemany(sql, given := kind(rows))
        await other.execute("alter table t add b int")
        assert len(await conn.fetchmany(sql, kind(rows))) == count
    assert await other.fetchval("select count(*) from t") == 2 * count
    assert any(query.args is given for query in logged)


WIPE = "create function run(text) returns void language plpgsql as $$ begin execute $1; end $$"


async def test_a_cancelled_first_statement_does_not_hide_a_wipe(make_pool, other):
    await other.execute(WIPE)
    async with make_pool() as pool:
        await pool.fetchval("select $1::int", 1)
        await pool.fetch("select pg_sleep($1)", 0)
        await pool.fetch("select run($1)", "deallocate all")
        async with pool.acquire() as conn:
            first = asyncio.create_task(conn.fetch("select pg_sleep($1)", 30))
            await asyncio.sleep(0)
            first.cancel()
            await asyncio.wait([first])
            assert await conn.fetchval("select $1::int", 2) == 2


async def test_a_statement_that_any_function_prepares_is_gone_for_the_next(make_pool, other):
    async with make_pool() as pool:
        await other.execute(WIPE)
        await pool.fetch("select run($1)", "select")
        for _ in range(3):
            await pool.fetch("select run($1)", "prepare mine as select")
        assert (
            await pool.fetchval("select count(*) from pg_prepared_statements where from_sql") == 0
        )
        assert pool.stats().connects == 1


async def test_a_new_trigger_cannot_leave_a_statement_behind(make_pool, other):
    await other.execute("create table t (n int)")
    async with make_pool() as pool:
        for n in range(2):
            await pool.execute(INSERT, n)
        await other.execute(
            """create function prep() returns trigger language plpgsql
                as $$ begin execute 'prepare mine as select'; return new; end $$;
            create trigger prep before insert on t for each row execute function prep()"""
        )
        for n in range(3):
            await pool.execute(INSERT, n)
    assert await other.fetchval("select count(*) from t") == 5


async def test_what_a_function_only_mentions_has_no_effect(postgres_url, other):
    await other.execute(
        "create function f() returns int language plpgsql"
        " as $$ begin /* we prepare rows as needed */ return 1; end $$"
    )
    async with asyncpool.create_pool(postgres_url, max_size=1) as pool:
        assert [await pool.fetchval("select f()") for _ in range(3)] == [1, 1, 1]
        assert pool.stats().awaited_resets == 0


async def test_reported_settings_agree_with_the_server(make_pool):
    async with make_pool(settings={"timezone": "UTC"}) as pool:
        for _ in range(2):
            async with pool.acquire() as conn:
                assert conn.get_settings().TimeZone == "UTC"
                await conn.execute("set timezone = 'Asia/Tokyo'")
                assert conn.get_settings().TimeZone == "Asia/Tokyo"


async def test_a_transactions_encoding_applies_to_its_first_statement(make_pool, other):
    await other.execute("create table t (n text)")
    async with make_pool() as pool:
        await pool.execute(INSERT, "é")
        async with pool.transaction(settings={"client_encoding": "LATIN1"}) as conn:
            await conn.execute(INSERT, "é")
        await pool.execute(INSERT, "é")
    assert await other.fetchval("select array_agg(n) from t") == ["é"] * 3


async def test_a_check_takes_no_snapshot_before_the_borrower_does(make_pool, other):
    await other.execute("create table t (n int)")
    async with make_pool() as pool, pool.transaction() as conn:
        await conn.fetch("set local lock_timeout = '5s'")
        await conn.execute("set local app.a = 1; set local app.b = 2")
        await conn.fetch("set transaction isolation level repeatable read")
        await conn.fetch("lock table t in access share mode")
        await other.execute(INSERT, 1)
        assert await conn.fetchval("select count(*) from t") == 1


async def test_a_script_may_start_by_choosing_its_isolation(make_pool):
    async with make_pool() as pool, pool.transaction() as conn:
        await conn.execute("set transaction isolation level serializable; select 1")
        assert await conn.fetchval("show transaction_isolation") == "serializable"


async def test_statements_that_change_nothing_are_not_checked_again(make_pool):
    async with make_pool() as pool:
        for _ in range(2):
            async with pool.transaction(settings={"app.tenant": "a"}) as conn:
                await conn.execute("select set_config('app.user', $1, true)", "b")
                before = conn.session.protocol.queries_count
                for n in range(3):
                    await conn.fetchval("select $1::int", n)
                sent = conn.session.protocol.queries_count - before
        assert sent == 3


async def count_round_trips(pool, work):
    for _ in range(2):  # the first time, the pool learns what each statement does
        async with pool.transaction() as conn:
            await conn.execute("select 1")
            await conn.execute("select 1")
            pipeline, writes = conn.session.pipeline, []
            pipeline.write = lambda data, write=pipeline.write, to=writes: to.append(write(data))
            await work(conn)
            del pipeline.write
    return len(writes)


@pytest.mark.parametrize(
    "sql",
    [
        "SET LOCAL app.tenant = 'a'",
        'set "request.jwt.claims" to 1',
        "set local statement_timeout = '5s'; set local app.rate_limit = 2",
        "set constraints all deferred",
    ],
)
async def test_a_setting_that_no_plan_depends_on_costs_no_check(make_pool, sql):
    async def work(conn):
        await conn.execute(sql)
        await conn.fetch("select 2")

    async with make_pool() as pool:
        assert await count_round_trips(pool, work) == 2


async def test_a_cursor_leaves_no_statement_to_close(make_pool):
    async def work(conn):
        for _ in range(3):
            await conn.cursor("select 2")

    async with make_pool() as pool:
        assert await count_round_trips(pool, work) == 6


@pytest.mark.parametrize("largest", [10, 15_000])
async def test_cursors_over_a_new_type_can_take_turns(make_pool, other, largest):
    await other.execute("create type mood as enum ('a', 'b')")
    async with make_pool(connect_args={"max_cacheable_statement_size": largest}) as pool:
        async with pool.transaction() as conn:
            moods = await conn.cursor("select array[unnest(enum_range(null::mood))]")
            numbers = await conn.cursor("select generate_series(1, 2)")
            rows = [(await cursor.fetchrow())[0] for cursor in (moods, numbers) * 2]
        assert rows == [["a"], 1, ["b"], 2]


@pytest.mark.parametrize("savepoint", [False, True])
async def test_the_end_of_a_transaction_may_leave_the_baseline(make_pool, other, savepoint):
    await other.execute("create table t (n numeric); create schema b; create table b.t (n float8)")
    async with make_pool() as pool:
        async with pool.acquire() as conn:
            await conn.execute("set search_path = b")
            async with conn.transaction():
                await conn.execute("set local search_path to default")
                if savepoint:
                    await conn.execute("savepoint s")
                    await conn.execute("rollback to s")
                await conn.execute("delete from t")
            await conn.execute(INSERT, 1.5)
        await pool.execute(INSERT, 1 / 3)
    await other.execute(INSERT, 1 / 3)
    assert await other.fetchval("select count(distinct n) from t") == 1


async def test_a_prepared_statements_cursor_gets_no_earlier_borrowers_plan(make_pool, other):
    name, value, expression = READINGS[0]
    await other.execute(answer_function("answer", expression))
    async with make_pool() as pool:
        usual = await pool.fetchval("select answer()")
        async with pool.transaction() as conn:
            await conn.execute(f"set local {name} = '{value}'")
            statement = await conn.prepare("select answer()")
            assert [row[0] async for row in statement.cursor()] != [usual]


@pytest.mark.parametrize("by_init", [False, True])
async def test_a_past_temporary_table_does_not_slow_the_pool_for_good(
    make_pool, monkeypatch, caplog, by_init
):
    monkeypatch.setattr("asyncpool.drivers.postgres.plans._MOST_CHECKS", 10)
    temp = "create temp table scratch (); drop table scratch"
    async with make_pool(init=(lambda conn: conn.execute(temp)) if by_init else None) as pool:
        await pool.execute(temp)
        for _ in range(15):
            async with pool.transaction() as conn:
                assert [await conn.fetchval("select $1::int", n) for n in range(3)] == [0, 1, 2]
        assert pool.stats().connects == (1 if by_init else 2)
    assert not caplog.records


async def test_bad_input_is_run_once_and_empties_no_cache(make_pool, other):
    await other.execute("create sequence runs")
    sql = "select nextval('runs'), date_trunc($1, now())"
    prepared = "select name from pg_prepared_statements where statement = $1"
    async with make_pool() as pool:
        await pool.fetch(sql, "day")
        name = await pool.fetchval(prepared, prepared)
        with pytest.raises(asyncpg.FeatureNotSupportedError):
            await pool.fetch(sql, "timezone")
        assert await pool.fetchval(prepared, prepared) == name
    assert await other.fetchval("select last_value from runs") == 2


async def test_preparing_takes_no_snapshot_before_the_borrower_does(make_pool):
    async with make_pool() as pool, pool.transaction() as conn:
        await conn.execute("set local search_path = public")
        await (await conn.prepare("set transaction isolation level serializable")).fetch()
        assert await conn.fetchval("show transaction_isolation") == "serializable"
