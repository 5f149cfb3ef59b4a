"""What MySQL's session reset clears and must not, or keeps and must not."""

import asyncio
from decimal import Decimal

import pytest
from asyncmy.cursors import DictCursor

import asyncpool
from asyncpool import ConfigError
from tests.drivers.conformance.drivers import Asyncmy

rows = Asyncmy("asyncmy").rows
AWKWARD = "it's \\ é 🐘'; drop table items; --"
STATE = """select @text, collation(@text), @number, @exact, @real, @bytes, @`a``b`, @nothing,
    @@time_zone, @@foreign_key_checks, @@sql_mode, @@long_query_time, @@collation_connection,
    @@autocommit, database(), @@collation_database"""
ISOLATION = "show variables like 't%_isolation'"


@pytest.mark.parametrize("pipelining", [True, False])
async def test_all_that_init_and_settings_set_survives(open_pool, pipelining):
    seen = []

    async def init(conn):
        await rows(conn, "set names utf8mb4 collate utf8mb4_bin, sql_mode = 'NO_BACKSLASH_ESCAPES'")
        await rows(conn, "set @number = 5, @exact = 1.50, @real = 0.1e0, @bytes = x'00ff'")
        await rows(conn, "set @`a``b` = ?, foreign_key_checks = 0", AWKWARD)
        await rows(conn, "set session transaction isolation level read committed")
        await conn.autocommit(True)
        await conn.select_db("information_schema")
        seen.extend([*await rows(conn, STATE), *await rows(conn, ISOLATION)])

    settings = {"@text": AWKWARD, "Time_Zone": "+02:00", "long_query_time": "12.5"}
    pool = await open_pool(init=init, settings=settings, pipelining=pipelining)
    assert seen[0][:7] == (AWKWARD, seen[0][1], 5, Decimal("1.50"), 0.1, b"\0\xff", AWKWARD)
    for _ in range(5):
        async with pool.acquire() as conn:
            assert await rows(conn, STATE) + await rows(conn, ISOLATION) == seen
            assert await rows(conn, "select ?", AWKWARD) == [(AWKWARD,)]
            await rows(conn, "set @text = 1, @nothing = 1, sql_mode = '', sql_select_limit = 0")
            await conn.set_charset("latin1")
            await conn.autocommit(False)
            await conn.select_db("mysql")
    assert pool.stats().connects == 1


@pytest.mark.parametrize("baseline", [None, "usual"])
async def test_the_role_returns_to_the_baseline(open_pool, baseline):
    seen = []

    async def init(conn):
        for role in ("usual", "special"):
            await rows(conn, f"create role if not exists {role}")
            await rows(conn, f"grant {role} to current_user")
        await rows(conn, f"set role {baseline or 'none'}")
        seen.extend(await rows(conn, "select current_role()"))

    pool = await open_pool(init=init)
    await pool.execute("set role special")
    assert await pool.fetch("select current_role()") == seen
    assert ("usual" in str(seen)) == bool(baseline)


async def test_a_database_chosen_where_there_was_none_costs_the_connection(open_pool, mariadb):
    pool = await open_pool(mariadb.url_for(""))
    assert [await pool.fetchval("select database()") for _ in range(2)] == [None, None]
    assert pool.stats().connects == 1
    await pool.execute("use mysql")
    assert await pool.fetchval("select database()") is None


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_client_side_state_is_restored(open_pool, reset):
    pool = await open_pool(reset=reset, connect_args={"stmt_cache_size": 10})
    for _ in range(3):
        async with pool.acquire() as conn:
            assert (conn.get_autocommit(), conn.character_set_name()) == (False, "utf8mb4")
            assert await rows(conn, "select ?, @@autocommit", "🐘") == [("🐘", 0)]
            await conn.autocommit(True)
            await conn.set_charset("latin1")
            assert not hasattr(conn, "tenant")
            conn._cursor_cls, conn.tenant = DictCursor, 1


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_statements_left_prepared_are_closed(open_pool, reset):
    pool = await open_pool(reset=reset)
    count = "show global status like 'Prepared_stmt_count'"
    before = await pool.fetch(count)
    async with pool.acquire() as conn:
        await conn.prepare("select 1")
        assert await rows(conn, count) != before
    assert await pool.fetch(count) == before


@pytest.fixture(params=["mariadb_url", "ordinary_url"])
def any_url(request):
    return request.getfixturevalue(request.param)


def running(*statements):
    async def init(conn):
        for statement in statements:
            await rows(conn, statement)

    return init


@pytest.mark.parametrize(
    "statements",
    [
        ["create temporary table t (n int)"],
        ["drop temporary table if exists t", "CREATE /**/ TEMPORARY TABLE`t`AS SELECT 1"],
        ["create temporary table `a ``b` (n int)"],
        ["create procedure p() create temporary table t (n int)", "call p"],
        ["do get_lock('x', 0)"],
        ["prepare p from 'select 1'"],
    ],
)
async def test_what_no_reset_could_keep_is_refused_at_open(open_pool, any_url, statements):
    with pytest.raises(ConfigError, match="setup hook"):
        await open_pool(any_url, init=running(*statements))


async def test_an_init_that_leaves_no_temporary_table_is_accepted(open_pool, any_url):
    init = running(
        "create temporary table t (n int)",
        "create table kept as select 'temporary' as n",
        "drop table t",
        "set time_zone = '+03:00'",
    )
    pool = await open_pool(any_url, init=init)
    assert await pool.fetch("select n, @@time_zone from kept") == [("temporary", "+03:00")]


@pytest.mark.parametrize("source", ["init", "init_command"])
@pytest.mark.parametrize(
    "statement",
    [
        "set @`the tenant` = 42",
        "select 6 * 7 into @'The Tenant'",
        "do 'a@b', @\"the tenant\" := 42",
    ],
)
async def test_a_user_variable_survives_for_any_account(open_pool, any_url, source, statement):
    statement += "; set @a.b = 'x'"
    if source == "init":
        pool = await open_pool(any_url, init=running(statement))
    else:
        pool = await open_pool(any_url, connect_args={"init_command": statement})
    for _ in range(3):
        assert await pool.fetch("select @`the tenant`, @a.b") == [(42, "x")]
        await pool.execute("set @`the tenant` = 1")


async def test_a_user_variable_from_init_connect_survives(open_pool, oracle, ordinary_url):
    oracle.sql("set global init_connect = 'set @tenant = 42'")
    try:
        pool = await open_pool(ordinary_url)
    finally:
        oracle.sql("set global init_connect = ''")
    assert [await pool.fetchval("select @tenant") for _ in range(2)] == [42, 42]


@pytest.mark.parametrize("call", ["call p", "do f()"])
async def test_variables_that_a_stored_program_may_have_set_are_kept_or_refused(
    open_pool, oracle, ordinary_url, call
):
    oracle.sql("create procedure p() set @tenant = 42", database=ordinary_url)
    oracle.sql(
        "create function f() returns int begin set @tenant = 42; return 1; end",
        database=ordinary_url,
    )
    with pytest.raises(ConfigError, match="Grant SELECT"):
        await open_pool(ordinary_url, init=running(call))
    right = "select on performance_schema.user_variables_by_thread"
    oracle.sql(f"grant {right} to app")
    try:
        pool = await open_pool(ordinary_url, init=running(call))
    finally:
        oracle.sql(f"revoke {right} from app")
    assert [await pool.fetchval("select @tenant") for _ in range(2)] == [42, 42]


async def test_a_pool_opens_while_others_commit(ordinary_url, open_pool):
    """Each commit moves the GTID position, which is listed among the session's variables."""
    writer = await open_pool(ordinary_url)
    await writer.execute("create table log (n int)")

    async def write():
        while True:
            await writer.execute("insert into log values (1)")

    writing = asyncio.create_task(write())
    try:
        for _ in range(5):
            assert await (await open_pool(ordinary_url)).fetchval("select count(*) from log") > 0
    finally:
        writing.cancel()
        await asyncio.wait([writing])


@pytest.mark.parametrize("reset", ["session", "transaction"])
@pytest.mark.parametrize("given_to", ["pool", "transaction"])
@pytest.mark.parametrize("name", ["character_set_client", "Character_Set_Results"])
async def test_the_client_follows_a_character_set_in_settings(
    open_pool, outside, reset, given_to, name
):
    outside("create table words (word varchar(9), data json)")
    settings = {given_to: {name: "LATIN1"}}
    pool = await open_pool(reset=reset, settings=settings.get("pool"))
    state = "select @@character_set_client, @@character_set_results, @@collation_connection"
    before = await pool.fetch(state)
    async with pool.transaction(settings=settings.get("transaction")) as conn:
        assert await rows(conn, f"select @@{name}") == [("latin1",)]
        await rows(conn, "insert into words values (?, ?)", "é", '"é"')
        assert await rows(conn, "select * from words") == [("é", '"é"')]
    await pool.execute("insert into words values (%s, %s)", "é", '"é"')
    assert await pool.fetch("select * from words") == [("é", '"é"')] * 2
    assert outside("select * from words") == [("é", '"é"')] * 2
    assert await pool.fetch(state) == before


@pytest.mark.parametrize(
    "settings",
    [
        {"a = 1, b": 1},
        {"sql_mode": None},
        {"x": float("nan")},
        {"character_set_client": "klingon"},
        {"character_set_client": "latin1", "character_set_results": "utf8mb4"},
    ],
)
def test_a_setting_that_is_no_name_and_value_is_refused_at_once(settings):
    with pytest.raises(ConfigError):
        asyncpool.create_pool("mysql://app@db.invalid/app", settings=settings)


async def test_a_row_limit_in_init_does_not_hide_the_rest(open_pool):
    pool = await open_pool(init=running("set sql_select_limit = 1, time_zone = '+03:00'"))
    for _ in range(2):
        assert await pool.fetch("select @@time_zone union select 'cut'") == [("+03:00",)]


@pytest.mark.parametrize("has_database", [True, False])
async def test_an_account_with_a_connection_limit(open_pool, mariadb, mariadb_url, has_database):
    mariadb.sql("create user if not exists limited with max_user_connections 4")
    mariadb.sql("grant all on * to limited", database=mariadb_url)
    url = mariadb.url_for(mariadb_url if has_database else "", "limited")
    pool = await open_pool(url, connect_args={"init_command": "set time_zone = '+09:00'"})
    for _ in range(2):
        assert await pool.fetchval("select @@time_zone") == "+09:00"
    assert pool.stats().connects == 1


async def test_a_read_only_variable_that_changes_during_a_connect(open_pool, mariadb):
    async def init(conn):
        mariadb.sql("set global max_allowed_packet = @@global.max_allowed_packet + 1024")

    try:
        pool = await open_pool(init=init)
        assert await pool.fetchval("select 1") == 1
    finally:
        mariadb.sql("set global max_allowed_packet = default")


@pytest.mark.parametrize(
    ("assignments", "question", "answer"),
    [
        ("max_join_size = 100000, sql_big_selects = 1", "@@sql_big_selects", 1),
        ("max_join_size = 100000", "@@sql_big_selects", 0),
        ("timestamp = 1000", "unix_timestamp()", 1000),
    ],
)
async def test_variables_that_do_not_show_as_changed(open_pool, assignments, question, answer):
    pool = await open_pool(connect_args={"init_command": f"set {assignments}"})
    for _ in range(2):
        assert await pool.fetchval(f"select {question}") == answer


async def test_a_clock_that_init_restarts_keeps_running(open_pool):
    pool = await open_pool(connect_args={"init_command": "set timestamp = default"})
    assert await pool.fetchval("select now(6)") < await pool.fetchval("select now(6)")
