"""The contract of `pool.reader()`: no writes, nothing left in the session, and so repeats."""

import asyncio
import contextlib
import itertools

import pytest

from asyncpool import ConfigError, Fault
from asyncpool.drivers.asyncmy import reads as mysql_reads
from asyncpool.sql.commits import on_commit
from tests.rig import PgBouncer, eventually

from .drivers import ALL, ASYNCPG, POSTGRES, SERVERS, SHARED, Dirt, on

MYSQL = [driver for driver in ALL if driver.family == "mariadb"]
INSERT = "insert into items values (1, 'a')"
ROUTINES = {
    "postgres": (
        "create or replace function add_item() returns int language sql "
        f"as $$ {INSERT} returning id $$",
        "create or replace procedure commit_and_add() language plpgsql "
        f"as $$ begin commit; set transaction read write; {INSERT}; commit; end $$",
        "create or replace function prepare_mine() returns void language plpgsql "
        "as $$ begin execute 'pre' || 'pare mine as select 1'; end $$",
    ),
    "mariadb": (
        "drop procedure if exists commit_and_add",
        "create procedure commit_and_add() "
        f"begin commit; start transaction read write; {INSERT}; commit; end",
    ),
    "sqlite": (),
}
WRITES = {
    "postgres": (
        "select add_item()",
        f"with added as ({INSERT} returning id) select * from added",
        "select set_config('transaction_read_only', 'off', true), add_item()",
        f"commit; {INSERT}",
        f"set transaction read write; {INSERT}; commit",
        f"do $$ begin commit; {INSERT}; commit; end $$",
        "call commit_and_add()",
        "select * from items for update",
        "truncate items",
    ),
    "mariadb": (
        f"commit; {INSERT}; commit",
        f"set session transaction read write; start transaction; {INSERT}; commit",
        "call commit_and_add()",
        "truncate items",
        "lock tables items write",
    ),
    "sqlite": (
        f"{INSERT} returning id",
        f"pragma query_only = off; {INSERT}",
        "pragma user_version = 7",
        "pragma journal_mode = truncate",
        "vacuum",
        "vacuum into '{folder}/copy.db'",
        "attach '{folder}/other.db' as other",
    ),
}
# These fail or do nothing, as the server sees fit.
OPENINGS = (
    *("commit", "rollback", "begin", "set transaction read write", "pragma query_only = off"),
    *("set session transaction read write", "set default_transaction_read_only = off"),
)
READ_WRITE = {
    "postgres": ({"transaction_read_only": "off"}, {"default_transaction_read_only": False}),
    "mariadb": ({"tx_read_only": 0}, {"transaction_read_only": 0}, {"autocommit": 1}),
    "sqlite": ({"query_only": "off"},),
}
_LOCKS = "select objid::int from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
_PREPARED = "select name from pg_prepared_statements where from_sql"
DIRT = {
    "postgres": (
        Dirt(("set work_mem = '77MB'",), "show work_mem"),
        Dirt(("select set_config('timezone', 'Asia/Tokyo', false)",), "show timezone"),
        Dirt(("set role pg_monitor",), "select current_user::text"),
        Dirt(("select pg_advisory_lock(42)",), _LOCKS),
        Dirt(("prepare mine as select 1",), _PREPARED),
        Dirt(("select prepare_mine()",), _PREPARED),
        Dirt(("listen news",), "select pg_listening_channels()"),
        Dirt(("declare c cursor with hold for select 1",), "select count(*) from pg_cursors"),
        Dirt(("deallocate all",), "select 1"),
    ),
    "mariadb": (
        Dirt(("set session sql_mode = 'ANSI'",), "select @@session.sql_mode"),
        Dirt(("select @tenant := 42",), "select @tenant"),
        Dirt(("select get_lock('held', 5)",), "select is_free_lock('held')"),
        Dirt(("use mysql",), "select database()"),
        Dirt(("set names latin1",), "select @@session.character_set_client"),
        Dirt(("select last_insert_id(7)",), "select last_insert_id()"),
    ),
    "sqlite": (
        Dirt(("pragma recursive_triggers = on",), "pragma recursive_triggers"),
        Dirt(("pragma foreign_keys = off",), "pragma foreign_keys"),
        Dirt(("attach ':memory:' as other",), "select name from pragma_database_list"),
    ),
}
# Each takes a lock, and then fails.
LOCK_AND_FAIL = {
    "postgres": Dirt(
        ("select pg_advisory_lock(42), 1 / (2 - n) from generate_series(1, 2) as n",), _LOCKS
    ),
    "mariadb": Dirt(
        ("select get_lock('held', 5), (select 1 union select 2 where rand() < 2)",),
        "select is_free_lock('held')",
    ),
}


async def _no_reset(conn):
    pass


RESETS = pytest.mark.parametrize("reset", ["session", "transaction", _no_reset])


@pytest.fixture
def routines(driver, db):
    for sql in ROUTINES[driver.family]:
        db.outside(sql)


async def probe(driver, pool, dirt):
    async with pool.acquire() as conn:
        return await driver.run(conn, dirt.probe)


async def assert_nothing_is_left(driver, pool):
    reader = pool.reader()
    for dirt in DIRT[driver.family]:
        clean = await probe(driver, pool, dirt)
        for _ in range(2):  # the second time, it is cached
            await reader.fetch(*dirt.statements)
            assert await probe(driver, pool, dirt) == clean, dirt
    if dirt := LOCK_AND_FAIL.get(driver.family):
        clean = await probe(driver, pool, dirt)
        with pytest.raises(driver.error):
            await reader.fetch(*dirt.statements)
        assert await probe(driver, pool, dirt) == clean


async def test_results_and_errors_are_those_of_the_pool(driver, db, pool):
    await pool.executemany(db.insert, [(1, "a"), (2, "é")])
    query = driver.sql("select id, name from items where id >= ? order by id")
    for method, least in itertools.product(("fetch", "fetchrow", "fetchval"), (1, 2, 3)):
        right = await getattr(pool, method)(query, least)
        got = await getattr(pool.reader(), method)(query, least)
        assert (type(got), repr(got)) == (type(right), repr(right))
    for bad in (("select nothing from items",), ("selec",), (query, 1, 2)):
        with pytest.raises(Exception) as right:
            await pool.fetch(*bad)
        with pytest.raises(right.type) as got:
            await pool.reader().fetch(*bad)
        assert str(got.value) == str(right.value)
    assert await pool.reader().fetchval("select count(*) from items") == 2


async def test_the_server_refuses_writes(driver, db, pool, routines, tmp_path):
    reader = pool.reader()
    everywhere = (INSERT, "create table made (n int)", "create temporary table made (n int)")
    for sql in (*everywhere, "drop table items"):
        with pytest.raises(driver.error, match=r"(?i)read.?only"):
            await reader.fetch(sql)
    for sql in WRITES[driver.family]:
        with pytest.raises(driver.error):
            await reader.fetch(sql.replace("{folder}", str(tmp_path)))
    for sql in OPENINGS:
        with contextlib.suppress(driver.error):
            await reader.fetch(sql)
        with pytest.raises(driver.error):
            await reader.fetch(INSERT)
    for settings in READ_WRITE[driver.family]:
        with pytest.raises(driver.error):
            await pool.reader(settings).fetch(INSERT)
    assert await db.committed(pool) == []
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} <= {"test.db"}
    await pool.execute(f"{INSERT}; insert into items values (2, 'b')")
    assert await db.committed(pool) == [1, 2]
    assert pool.stats().connects == 1


@RESETS
async def test_what_a_read_did_to_its_session_is_undone(driver, db, routines, reset):
    pool = await db.open(max_size=1, reset=reset, settings={driver.setting: 11})
    before = await pool.fetchval(driver.setting_query)
    await assert_nothing_is_left(driver, pool)
    assert await pool.fetchval(driver.setting_query) == before
    await pool.execute(INSERT)
    # Without the session reset, MySQL learns how to undo a read only on a new connection.
    assert pool.stats().connects == 1 + (driver.family == "mariadb" and reset != "session")


@on(POSTGRES)
async def test_nothing_reaches_another_client_of_pgbouncer(driver, db, server, routines, caplog):
    with PgBouncer(server, default_pool_size=1) as pgbouncer:
        pool = await db.open(pgbouncer.route(db.url), max_size=1, pgbouncer=True)
        await assert_nothing_is_left(driver, pool)
        assert await pool.reader({"role": "pg_monitor"}).fetchval("select user") == "pg_monitor"
        with pytest.raises(driver.error, match="pg_nobody"):
            await pool.reader({"role": "pg_nobody"}).fetch("select 1")
        faults, classify = [], pool.connector.classify
        pool.connector.classify = lambda *args: faults.append(classify(*args)) or faults[-1]
        with pytest.raises(driver.error, match="read-only"):
            await pool.reader().fetch(INSERT)
        await pool.execute(INSERT)
        assert (faults, pool.stats().connects) == ([Fault.NONE], 1)  # no sign of a failover
        await pool.close()
    assert not [record for record in caplog.records if record.name == "asyncpool"]


@on(POSTGRES)
async def test_what_init_made_is_kept_without_the_session_reset(driver, db):
    async def init(conn):
        await driver.run(conn, "select pg_advisory_lock_shared(7)")
        await driver.run(conn, "prepare of_init as select 1")

    pool = await db.open(max_size=1, reset="transaction", init=init)
    await pool.reader().fetch("prepare mine as select 1")
    assert pool.stats().connects == 1
    for sql in ("select 1", "select pg_advisory_lock(8)", "deallocate of_init"):
        with contextlib.suppress(driver.error):
            await pool.reader().fetch(sql)
        assert [row[0] for row in await pool.fetch(_LOCKS)] == [7]
        assert [row[0] for row in await pool.fetch(_PREPARED)] == ["of_init"]


@on(SERVERS)
async def test_no_transaction_outlasts_a_read(driver, db, pool):
    for _ in range(2):
        await pool.reader().fetch("select * from items")
        db.outside("truncate items")  # the loop is blocked, and a lock would keep it so


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_settings_hold_for_one_read(driver, db, reset):
    pool = await db.open(max_size=1, reset=reset)
    usual = await pool.fetchval(driver.setting_query)
    for value in driver.setting_values:
        assert await pool.reader({driver.setting: value}).fetchval(driver.setting_query) == value
        assert await pool.reader().fetchval(driver.setting_query) == usual
    assert await pool.fetchval(driver.setting_query) == usual
    for bad in ({"no_such_setting": 1}, {driver.setting: None}, {driver.setting: "wrong"}):
        with pytest.raises((ConfigError, driver.error)) as right:
            async with pool.transaction(settings=bad):
                pass
        with pytest.raises(right.type) as got:
            await pool.reader(bad).fetch("select 1")
        assert str(got.value) == str(right.value)


@on(POSTGRES)
async def test_values_are_read_by_the_settings_of_their_read(driver, pool):
    sql = "select array['2024-02-01 20:00Z'::timestamptz], ?::text, chr(233)"
    for settings in ({"TimeZone": "Asia/Tokyo"}, {"client_encoding": "LATIN1"}):
        async with pool.transaction(settings=settings) as conn:
            [right] = await driver.rows(conn, sql, "é")
        for _ in range(3):
            row = await pool.reader(settings).fetchrow(driver.sql(sql), "é")
            assert repr(tuple(row)) == repr(right)


@on(POSTGRES)
async def test_row_level_security(driver, db):
    db.outside(
        "insert into items values (1, 'a'), (2, 'o''b\\é%'); grant select on items to pg_monitor;"
        "alter table items enable row level security;"
        "create policy own on items using (name = current_setting('app.tenant', true))"
    )
    pool = await db.open(max_size=2)

    async def visible(tenant):
        settings = tenant and {"role": "pg_monitor", "app.tenant": tenant}
        return [row[0] for row in await pool.reader(settings).fetch("select id from items")]

    tenants = ("a", None, "o'b\\é%", "nobody") * 8
    assert await asyncio.gather(*map(visible, tenants)) == [[1], [1, 2], [2], []] * 8


async def test_the_setup_hook_runs_and_a_read_is_no_commit(driver, db):
    async def setup(conn):
        await driver.rows(conn, driver.set_setting.format(driver.setting_values[0]))

    pool, commits = await db.open(max_size=1, setup=setup), []
    token = on_commit.set(lambda: commits.append(1))
    for _ in range(3):
        assert await pool.reader().fetchval(driver.setting_query) == driver.setting_values[0]
    on_commit.reset(token)
    assert not commits


@on(SHARED)
async def test_a_cancelled_read_is_listed_and_then_stopped(driver, db, pool):
    async def slow():
        await pool.reader().fetch(driver.slow_query)

    task, requests = asyncio.create_task(slow()), pool.stats().requests
    [holder] = await eventually(pool.holders)
    assert holder.borrowed_at.startswith("test_reads.py")
    assert pool.stats().requests == requests + 1
    if driver.family != "sqlite":
        await eventually(db.open_transactions if driver.family == "postgres" else pool.holders)
    task.cancel()
    await asyncio.wait([task])
    await pool.execute(f"{INSERT}; insert into items values (2, 'b')")
    assert await db.committed(pool) == [1, 2]
    assert pool.stats().connects == 1


@on(SERVERS)
async def test_a_read_is_repeated_when_its_connection_dies(driver, db, pool):
    pause = driver.pause_query.format("60 * (1 - (select count(*) from items))")
    read = asyncio.create_task(pool.reader().fetchval(f"select 7, ({pause})"))
    await eventually(pool.holders)
    db.kill_sessions()
    db.outside(INSERT)
    assert await read == 7
    assert pool.stats().bad_connections == 1


@on(SERVERS)
async def test_a_read_is_repeated_when_the_setup_hook_finds_its_connection_dead(driver, db):
    kills = [db.kill_sessions]

    async def setup(conn):
        while kills:
            kills.pop()()
        await driver.rows(conn, "select 1")

    pool = await db.open(max_size=1, setup=setup)
    assert await pool.reader().fetchval("select 7") == 7
    assert pool.stats().connects == 2


@on(SERVERS)
async def test_a_read_that_kills_its_connection_gives_up(driver, db):
    kill = {
        "postgres": "select pg_terminate_backend(pg_backend_pid()), pg_sleep(5)",
        "mariadb": "kill connection_id()",
    }
    pool = await db.open(max_size=1)
    pool.reconfigure(acquire_timeout=0.2)
    with pytest.raises((driver.error, TimeoutError)):
        await pool.reader().fetch(kill[driver.family])
    assert pool.stats().connects < 20


@on(MYSQL)
async def test_a_server_without_xa_still_refuses_writes(driver, db, pool, monkeypatch):
    monkeypatch.setattr(mysql_reads, "_BEGIN", "signal sqlstate '42000' set mysql_errno = 1235")
    assert await pool.reader({"@n": 7}).fetchval("select @n") == 7
    for sql in (INSERT, "drop table items", f"commit; {INSERT}; commit"):
        with pytest.raises(driver.error, match="READ ONLY"):
            await pool.reader().fetch(sql)


@on(MYSQL)
async def test_a_session_that_cannot_be_reset_is_replaced(driver, db, caplog):
    async def init(conn):
        await driver.run(conn, "create temporary table of_init select 7")

    pool = await db.open(max_size=1, reset="transaction", init=init)
    for _ in range(2):
        row = await pool.reader().fetchrow("select *, @n, @n := 1 from of_init")
        assert row == (7, None, 1)
    assert "each read will close its connection" in caplog.text


@on(ASYNCPG)
async def test_loggers_and_codecs_of_init_apply(driver, db):
    logged = []

    async def init(conn):
        await conn.set_type_codec("json", schema="pg_catalog", encoder=str, decoder=len)
        conn.add_query_logger(lambda query: logged.append(query.query))

    db.outside("drop type if exists mood; create type mood as enum ('ok')")
    pool = await db.open(max_size=1, init=init)
    reader = pool.reader({"app.tenant": 1})
    # The driver looks the type up first, and the statement must still be in the transaction.
    sql = "select '[1]'::json, array['ok'::mood], current_setting('transaction_read_only')"
    for _ in range(3):
        assert tuple(await reader.fetchrow(sql)) == (3, ["ok"], "on")
    await asyncio.sleep(0)
    assert [text for text in logged if "typeinfo" not in text and "jit" not in text] == [sql] * 3


@on(ASYNCPG)
async def test_a_read_outlives_a_migration(driver, db, pool):
    db.outside(INSERT)
    for columns in range(2, 5):
        assert len(await pool.reader().fetchrow("select * from items")) == columns
        db.outside(f"alter table items add column extra_{columns} int")


@on([driver for driver in ALL if driver.name == "sqlite_file"])
async def test_a_read_does_not_wait_for_writers(driver, db):
    pool = await db.open(max_size=2)
    async with pool.transaction() as conn:
        await conn.execute(INSERT)
        assert await pool.reader().fetchval("select count(*) from items") == 0
        with pytest.raises(driver.error, match="readonly"):
            await pool.reader().fetch(INSERT)
