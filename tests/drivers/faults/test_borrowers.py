"""Whatever a borrower does to its PostgreSQL session, the next one neither sees it nor fails."""

import asyncio
import contextlib
import json

import psycopg
import pytest

from tests.drivers.conformance.database import INSERT
from tests.drivers.conformance.drivers import ASYNCPG, POSTGRES, on
from tests.rig import eventually

PSYCOPG = [driver for driver in POSTGRES if driver not in ASYNCPG]
ENOUGH_TO_PREPARE = 7  # psycopg prepares a statement at its sixth use

MISCHIEF = {
    "discard all": ["discard all"],
    "discard plans": ["discard plans"],
    "deallocate all": ["deallocate all"],
    "deallocate in a block": ["do $$ begin execute 'deallocate all'; end $$"],
    "deallocate one by one": [
        "do $$ declare each record; begin for each in select name from pg_prepared_statements loop"
        " execute format('deallocate %I', each.name); end loop; end $$"
    ],
    "prepare": ["prepare mine as select 1"],
    "prepare in a block": ["do $$ begin execute 'prepare mine as select 1'; end $$"],
    "reset all": ["reset all"],
    "statement timeout": ["set statement_timeout = 1"],
    "idle session timeout": ["set idle_session_timeout = 1"],
    "idle transaction timeout": ["set idle_in_transaction_session_timeout = 1"],
    "client encoding": ["set client_encoding = 'LATIN1'"],
    "multibyte client encoding": ["set client_encoding = 'SJIS'"],
    "backslash escapes": ["set standard_conforming_strings = off"],
    "date style": ["set datestyle = 'German'", "set timezone = 'Asia/Tokyo'"],
    "session authorization": ["set session authorization pg_monitor"],
    "role": ["set role pg_monitor"],
    "read-only default": ["set default_transaction_read_only = on"],
    "refused write": [
        "set session characteristics as transaction isolation level serializable, read only",
        "insert into items values (0, 'refused')",
    ],
    "empty search path": ["set search_path = ''"],
    "shadowing temp table": ["create temp table items (other text)", "select * from items"],
    "replica role": ["set session_replication_role = replica"],
    "chatter": ["set client_min_messages = debug5", "set debug_print_plan = on"],
    "exit on error": ["set exit_on_error = on"],
    "notifications": ["listen news", "notify news, 'old'"],
    "aborted transaction": ["begin", "savepoint inner_one", "select 1 / 0"],
    "sequence": ["create sequence if not exists numbers", "select nextval('numbers')"],
    "own backend ended": ["select pg_terminate_backend(pg_backend_pid())"],
    "own backend cancelled": ["select pg_cancel_backend(pg_backend_pid())"],
}

STATE = """
    select current_user::text, session_user::text, current_setting('app.tenant'), (
        select string_agg(name || '=' || setting, ',' order by name) from pg_settings
        where name !~ '^plpgsql'
    ), (select count(*) from pg_prepared_statements where from_sql)
"""


@on(POSTGRES)
@pytest.mark.parametrize("statements", MISCHIEF.values(), ids=MISCHIEF)
async def test_the_next_borrower_is_not_harmed(driver, db, statements):
    pool = await db.open(max_size=1, settings={"app.tenant": "é", "lock_timeout": "9s"})

    async def usual_work():
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 1, "é☃\\")
            assert await driver.rows(conn, "delete from items returning name") == [("é☃\\",)]
        assert await pool.fetchval(driver.sql("select ?::text"), "é☃") == "é☃"

    for _ in range(ENOUGH_TO_PREPARE):
        await usual_work()
    state = tuple(await pool.fetchrow(STATE))
    for pause in (0, 0.01):
        with contextlib.suppress(Exception):
            async with pool.acquire() as conn:
                if driver in PSYCOPG:
                    await conn.set_autocommit(True)
                for statement in statements:
                    await conn.execute(statement)
        if pause:
            await asyncio.sleep(pause)
        await usual_work()
        assert tuple(await pool.fetchrow(STATE)) == state


@on(POSTGRES)
@pytest.mark.parametrize("statement", ["prepare mine as select 1", "create temp table mine ()"])
async def test_each_borrower_can_use_the_same_name(driver, pool, statement):
    for _ in range(3):
        await pool.execute(statement)


@on(POSTGRES)
async def test_an_unfinished_copy_does_not_reach_the_next_borrower(db):
    pool = await db.open(max_size=1, validation_timeout=0.3)
    with pytest.raises((TimeoutError, psycopg.ProgrammingError)):
        async with pool.acquire() as conn, asyncio.timeout(0.05):
            await conn.execute("copy items from stdin")
    await pool.execute(db.insert, 1, "a")
    assert await db.committed(pool) == [1]


@on(POSTGRES)
async def test_the_last_sequence_value_does_not_leak(driver, db, pool):
    db.outside("create sequence if not exists numbers")
    await pool.fetchval("select nextval('numbers')")
    with pytest.raises(driver.error, match="not yet defined"):
        await pool.fetchval("select lastval()")


@on(POSTGRES)
async def test_a_setting_made_by_a_trigger_at_commit_does_not_leak(db, pool):
    db.outside("""
        create or replace function mark() returns trigger language plpgsql
        as $$ begin perform set_config('app.tenant', '42', false); return null; end $$;
        create constraint trigger marks after insert on items initially deferred
        for each row execute function mark()
    """)
    await pool.execute(db.insert, 1, "a")
    assert await pool.fetchval("select current_setting('app.tenant')") == ""


@on(POSTGRES)
@pytest.mark.parametrize("wipe", ["reset all", "reset role", "set app.tenant = 'other'"])
async def test_a_role_and_settings_from_init_survive_the_borrower(driver, db, wipe):
    async def init(conn):
        await driver.run(conn, "set statement_timeout = '17s'")
        await driver.run(conn, "select set_config(?, 'base', false)", "app.tenant")
        await driver.run(conn, "set role pg_monitor")

    pool = await db.open(max_size=1, init=init)
    await pool.execute(wipe)
    row = await pool.fetchrow(
        "select current_user, current_setting('statement_timeout'), current_setting('app.tenant')"
    )
    assert tuple(row) == ("pg_monitor", "17s", "base")


@on(POSTGRES)
@pytest.mark.parametrize(
    "change",
    ["alter table items add extra int", "alter table items alter name type text"],
    ids=["new column", "new type"],
)
@pytest.mark.parametrize("made", ["in the pool", "outside"])
async def test_a_schema_change_fails_one_transaction_at_most(driver, db, change, made):
    pool = await db.open(max_size=4)
    everyone_is_served = asyncio.Barrier(4)
    query = "select * from items where id = ?"

    async def warm():
        async with pool.acquire() as conn:
            for _ in range(ENOUGH_TO_PREPARE):
                await driver.run(conn, query, 1)
            await everyone_is_served.wait()

    await asyncio.gather(*(warm() for _ in range(4)))
    if made == "outside":
        db.outside(change)
    else:
        await pool.execute(change)

    failures, one_at_a_time = [], asyncio.Lock()

    async def read():
        async with pool.acquire() as conn:
            await everyone_is_served.wait()
            async with one_at_a_time:
                try:
                    async with conn.transaction():
                        await driver.rows(conn, query, 1)
                except driver.error as error:
                    failures.append(error)

    for _ in range(2):
        await asyncio.gather(*(read() for _ in range(4)))
    assert len(failures) <= 1


@on(ASYNCPG)
async def test_asyncpg_listeners_and_loggers_end_with_the_lease(db, pool):
    heard = []

    def hear(*details):
        heard.append(details)

    async def make_noise(conn):
        await conn.execute("listen news; notify news; do $$ begin raise notice 'hello'; end $$")
        await conn.execute("select 1")
        await asyncio.sleep(0)

    async with pool.acquire() as conn:
        await conn.add_listener("news", hear)
        conn.add_log_listener(hear)
        conn.add_query_logger(hear)
        conn.add_termination_listener(hear)
        await make_noise(conn)
        assert {len(details) for details in heard} == {1, 2, 4}  # query, notice, notification
    heard.clear()
    async with pool.acquire() as conn:
        await make_noise(conn)
    await pool.close()
    await asyncio.sleep(0)
    assert heard == []


@on(ASYNCPG)
async def test_asyncpg_listens_again_for_the_next_borrower(db, pool):
    for lease in range(2):
        heard = asyncio.Queue()
        async with pool.acquire() as conn:
            await conn.add_listener("news", lambda *details, to=heard: to.put_nowait(details[-1]))
            db.outside(f"notify news, '{lease}'")
            await eventually(heard.qsize)
            assert heard.get_nowait() == str(lease)


@on(ASYNCPG)
async def test_asyncpg_codecs_return_to_those_of_init(db):
    async def decode(conn, name, decoder):
        await conn.set_type_codec(name, encoder=str, decoder=decoder, schema="pg_catalog")

    pool = await db.open(max_size=1, init=lambda conn: decode(conn, "json", json.loads))
    query = "select '[1]'::json, '[1]'::jsonb"
    assert tuple(await pool.fetchrow(query)) == ([1], "[1]")
    async with pool.acquire() as conn:
        await decode(conn, "json", len)
        await decode(conn, "jsonb", len)
        assert tuple(await conn.fetchrow(query)) == (3, 3)
    assert tuple(await pool.fetchrow(query)) == ([1], "[1]")


@on(ASYNCPG)
async def test_asyncpg_named_statements_do_not_collide(pool):
    for number in range(3):
        async with pool.acquire() as conn:
            statement = await conn.prepare(f"select {number}", name="mine")
            assert await statement.fetchval() == number


@on(POSTGRES)
async def test_an_unfinished_transaction_object_does_not_confuse_the_next_borrower(
    driver, db, pool
):
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            abandoned = conn.transaction()
            await abandoned.__aenter__()
            await driver.rows(conn, INSERT, 1, "lost")
            raise ZeroDivisionError
    async with pool.acquire() as conn, conn.transaction():
        await driver.rows(conn, INSERT, 2, "kept")
        del abandoned  # its finalizer must not touch a connection that is now another's
    assert await db.committed(pool) == [2]


@on(PSYCOPG)
async def test_psycopg_attributes_adapters_and_handlers_end_with_the_lease(driver, pool):
    heard = []

    def state(conn):
        names = "autocommit read_only isolation_level deferrable row_factory prepare_threshold"
        return [getattr(conn, name) for name in [*names.split(), "cursor_factory", "prepared_max"]]

    async with pool.acquire() as conn:
        clean = state(conn)
        await conn.set_autocommit(True)
        await conn.set_read_only(True)
        await conn.set_deferrable(True)
        await conn.set_isolation_level(psycopg.IsolationLevel.SERIALIZABLE)
        conn.row_factory, conn.cursor_factory = psycopg.rows.dict_row, psycopg.AsyncClientCursor
        conn.prepare_threshold, conn.prepared_max = 0, 1
        conn.adapters.register_loader("int4", psycopg.types.string.TextLoader)
        conn.add_notice_handler(heard.append)
        conn.add_notify_handler(heard.append)
    async with pool.acquire() as conn:
        assert state(conn) == clean
        await driver.run(conn, "listen news; notify news; do $$ begin raise notice 'hi'; end $$")
        assert await driver.rows(conn, "select 1") == [(1,)]
    assert heard == []


@on(PSYCOPG)
async def test_psycopg_notifications_do_not_wait_for_the_next_borrower(driver, pool):
    async with pool.acquire() as conn:
        await driver.run(conn, "listen news; notify news, 'private'")
    async with pool.acquire() as conn:
        assert [notify async for notify in conn.notifies(timeout=0.02)] == []
