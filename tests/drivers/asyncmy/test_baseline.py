"""What MySQL's session reset clears and must not, or keeps and must not."""

from decimal import Decimal

import pytest
from asyncmy.cursors import DictCursor

import asyncpool
from asyncpool import ConfigError
from tests.drivers.conformance.drivers import Asyncmy

rows = Asyncmy("asyncmy").rows
AWKWARD = "it's \\ é 🐘'; drop table items; --"
STATE = """select @text, collation(@text), @number, @exact, @real, @bytes, @`a``b`, @nothing,
    @@time_zone, @@foreign_key_checks, @@sql_mode, @@max_statement_time, @@collation_connection,
    @@tx_isolation, @@autocommit, database(), @@collation_database"""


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
        seen.extend(await rows(conn, STATE))

    settings = {"@text": AWKWARD, "Time_Zone": "+02:00", "max_statement_time": "12.5"}
    pool = await open_pool(init=init, settings=settings, pipelining=pipelining)
    assert seen[0][:7] == (AWKWARD, seen[0][1], 5, Decimal("1.50"), 0.1, b"\0\xff", AWKWARD)
    for _ in range(5):
        async with pool.acquire() as conn:
            assert await rows(conn, STATE) == seen
            assert await rows(conn, "select ?", AWKWARD) == [(AWKWARD,)]
            await rows(conn, "set @text = 1, @nothing = 1, sql_mode = '', sql_select_limit = 0")
            await conn.set_charset("latin1")
            await conn.autocommit(False)
            await conn.select_db("mysql")
    assert pool.stats().connects == 1


@pytest.mark.parametrize("baseline", [None, "usual"])
async def test_the_role_returns_to_the_baseline(open_pool, baseline):
    async def init(conn):
        await rows(conn, "create or replace role usual, special")  # granted to their maker
        await rows(conn, f"set role {baseline or 'none'}")

    pool = await open_pool(init=init)
    await pool.execute("set role special")
    assert await pool.fetchval("select current_role()") == baseline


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
            conn._cursor_cls = DictCursor


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_statements_left_prepared_are_closed(open_pool, reset):
    pool = await open_pool(reset=reset)
    count = "show global status like 'Prepared_stmt_count'"
    before = await pool.fetch(count)
    async with pool.acquire() as conn:
        await conn.prepare("select 1")
        assert await rows(conn, count) != before
    assert await pool.fetch(count) == before


@pytest.mark.parametrize(
    "statement",
    ["create temporary table t (n int)", "do get_lock('x', 0)", "prepare p from 'select 1'"],
)
async def test_what_no_reset_could_keep_is_refused_at_open(open_pool, statement):
    with pytest.raises(ConfigError, match="setup hook"):
        await open_pool(init=lambda conn: rows(conn, statement))


@pytest.mark.parametrize("settings", [{"a = 1, b": 1}, {"sql_mode": None}, {"x": float("nan")}])
def test_a_setting_that_is_no_name_and_value_is_refused_at_once(settings):
    with pytest.raises(ConfigError):
        asyncpool.create_pool("mysql://app@db.invalid/app", settings=settings)
