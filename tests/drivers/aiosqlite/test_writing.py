"""The write queue, SQLite's own lock, and transactions."""

import asyncio
import contextlib
import random
import sqlite3

import pytest

import asyncpool
from asyncpool import ConfigError, PoolDeadlock, PoolTimeout, UncommittedWork
from asyncpool.drivers.aiosqlite import statements
from tests.rig.waiting import eventually

COUNT, BUMP = "select n from counter", "update counter set n = n + 1"


async def in_transaction(pool):
    async with pool.transaction() as conn:
        [(n,)] = await conn.execute_fetchall(COUNT)
        await conn.execute("update counter set n = ?", (n + 1,))


async def by_execute(pool):
    assert await pool.execute(BUMP) == 1


async def by_executemany(pool):
    await pool.executemany("update counter set n = n + ?", iter([(3,), (-2,)]))


async def by_fetch(pool):
    assert await pool.fetchval(BUMP + " returning n") > 0


async def by_hand(pool):
    async with pool.acquire() as conn:
        await conn.execute(BUMP)
        await conn.commit()


async def by_hand_for_each(pool):
    async with pool.acquire() as conn:
        cursor = await conn.executemany("update counter set n = n + ?", iter([(3,), (-2,)]))
        assert cursor.rowcount == 2
        await conn.commit()


QUEUED = [in_transaction, by_execute, by_executemany, by_fetch]
WRITERS = [*QUEUED, by_hand, by_hand_for_each]


def locked_out(pool):
    return eventually(lambda: pool.connector._peers.waiters)


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
async def test_every_kind_of_writer_at_once_loses_nothing(open_pool, journal_mode):
    pool = await open_pool(settings={"journal_mode": journal_mode, "synchronous": "off"})
    readers = (pool.fetch("select * from items") for _ in range(100))
    await asyncio.gather(*(write(pool) for write in WRITERS * 40), *readers)
    assert await pool.fetchval(COUNT) == 240


async def test_cancelling_at_random_spoils_nothing(open_pool):
    pool, chance = await open_pool(settings={"synchronous": "off"}), random.Random(5)
    acknowledged = begun = 0

    async def new_query(pool):
        await pool.fetch(f"select {chance.random()} from items")

    async def client():
        nonlocal acknowledged, begun
        for _ in range(200):
            work = chance.choice([*WRITERS, new_query, new_query])
            begun += work in WRITERS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(chance.uniform(0, 0.002)):
                    await work(pool)
                acknowledged += work in WRITERS

    await asyncio.gather(*(client() for _ in range(4)))
    assert acknowledged <= await pool.fetchval(COUNT) <= begun
    assert not any(pool.stats().closes.values())
    async with pool.acquire() as a, pool.acquire() as b, pool.acquire() as c:
        for conn in (a, b, c):
            assert await conn.execute_fetchall("pragma busy_timeout") == [(5000,)]
            await conn.execute(BUMP)
            await conn.commit()


async def test_writers_wait_in_order_without_a_connection_while_readers_pass(pool, outsider):
    insert = "insert into items (name) values (?) returning id"
    async with pool.transaction():
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            outsider.execute("begin immediate")
        writers = [asyncio.create_task(pool.execute(insert, str(n))) for n in range(20)]
        await eventually(lambda: pool.stats().waiting == 20)
        assert pool.stats().in_use == 1
        assert await pool.fetchval(COUNT) == 0
        async with pool.transaction(readonly=True) as reader:
            assert await reader.execute_fetchall(COUNT) == [(0,)]
    await asyncio.gather(*writers)
    names = await pool.fetch("select name from items where id >= 100 order by id")
    assert names == [(str(n),) for n in range(20)]


async def test_a_fetch_that_writes_takes_the_turn_even_if_its_statement_is_cached(open_pool):
    pool, sql = await open_pool(max_size=2), BUMP + " returning n"
    async with pool.acquire() as first, pool.acquire() as second:
        for conn in (first, second):
            await conn.execute_fetchall(sql)
            await conn.rollback()
    async with pool.transaction():
        writer = asyncio.create_task(pool.fetch(sql))
        await eventually(lambda: pool.stats().waiting == pool.stats().in_use == 1)
    assert await writer == [(1,)]


async def test_reading_virtual_tables_takes_no_turn(pool):
    await pool.execute("create virtual table words using fts5(w); insert into words values ('a')")
    await pool.expire_connections()
    async with pool.transaction():
        assert await pool.fetchval("select w from words where words match 'a'") == "a"
        assert await pool.fetchval("select count(*) from json_each('[1, 2]')") == 2


@pytest.mark.parametrize("write", QUEUED)
async def test_the_turn_outwaits_the_busy_timeout(open_pool, outsider, write):
    pool = await open_pool(settings={"busy_timeout": 1})
    outsider.execute("begin immediate")
    writer = asyncio.create_task(write(pool))
    await locked_out(pool)
    assert not (await asyncio.wait([writer], timeout=0.05))[0]
    outsider.execute("commit")
    await writer
    assert outsider.execute(COUNT).fetchall() == [(1,)]


@pytest.mark.parametrize("write", QUEUED)
async def test_the_wait_for_an_outsider_ends_with_the_budget(open_pool, outsider, write):
    pool = await open_pool(max_size=1, acquire_timeout=0.1, validate_after=None)
    outsider.execute("begin immediate")
    with pytest.raises(PoolTimeout, match="holds the write lock"):
        await write(pool)


@pytest.mark.parametrize("write", WRITERS)
async def test_a_wait_for_the_lock_can_be_cancelled(open_pool, outsider, write):
    pool = await open_pool(max_size=1, settings={"busy_timeout": 600_000})
    outsider.execute("begin immediate")
    writer = asyncio.create_task(write(pool))
    await locked_out(pool)
    writer.cancel()
    assert await pool.fetchval(COUNT) == 0
    outsider.execute("commit")
    await by_execute(pool)
    assert (await pool.fetchval(COUNT), pool.stats().connects) == (1, 1)


async def test_a_raw_writer_keeps_to_the_busy_timeout(open_pool, outsider):
    pool = await open_pool(settings={"busy_timeout": 20})
    outsider.execute("begin immediate")
    with pytest.raises(sqlite3.OperationalError, match="locked"):
        await by_hand(pool)


async def test_a_raw_writer_outwaits_the_busy_timeout_for_the_pools_own_writers(open_pool):
    pool = await open_pool(settings={"busy_timeout": 20})
    async with pool.transaction():
        writer = asyncio.create_task(by_hand(pool))
        await locked_out(pool)
        assert not (await asyncio.wait([writer], timeout=0.1))[0]
    await writer
    async with pool.transaction():
        pool.reconfigure(acquire_timeout=0.1, validate_after=None)
        with pytest.raises(sqlite3.OperationalError, match="locked"):
            await asyncio.create_task(by_hand(pool))
    assert await pool.fetchval(COUNT) == 1


async def test_a_raw_writer_is_not_starved_by_the_line(pool):
    async def slow():
        async with pool.transaction():
            await asyncio.sleep(0.02)

    line = asyncio.gather(*(slow() for _ in range(100)))
    await eventually(lambda: pool.stats().in_use)
    await by_hand(pool)
    assert pool.stats().waiting > 50
    line.cancel()
    await asyncio.wait([line])
    line.exception()


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("opening", [BUMP, "begin immediate", "begin /* now */ exclusive"])
async def test_waiting_for_ones_own_raw_write_is_an_error(pool, write, opening):
    async with pool.acquire() as conn:
        await conn.execute(opening)
        with pytest.raises(PoolDeadlock, match="this same task"):
            await write(pool)
        # The same, once another task has the turn and waits for this one's lock.
        other = asyncio.create_task(by_execute(pool))
        await locked_out(pool)
        with pytest.raises(PoolDeadlock, match="this same task"):
            await write(pool)
        await conn.rollback()
    await other
    assert await pool.fetchval(COUNT) == 1


@pytest.mark.parametrize("write", WRITERS)
async def test_waiting_for_ones_own_turn_is_an_error(pool, write):
    async with pool.transaction():
        with pytest.raises(PoolDeadlock):
            await write(pool)
    await write(pool)


@pytest.mark.parametrize(
    "opening",
    [
        *("begin", "/* trace */ BEGIN", "-- immediate\nbegin deferred", "/**/savepoint a"),
        "insert into scratch values (1)",
    ],
)
async def test_a_raw_reader_may_write_through_the_pool(pool, opening):
    async with pool.acquire() as conn:
        if "scratch" in opening:
            await conn.execute("create temp table scratch (x)")
        await conn.execute(opening)
        await conn.execute(COUNT)
        other = asyncio.create_task(in_transaction(pool))
        await asyncio.sleep(0)
        await by_execute(pool)
        await other
        await conn.commit()
    assert await pool.fetchval(COUNT) == 2


@pytest.mark.parametrize(
    "sql", [BUMP, "create table t (x)", "pragma user_version = 3", "pragma query_only = 0"]
)
async def test_readonly_is_enforced(single, sql):
    await by_execute(single)  # so that the statement is cached
    async with single.transaction(readonly=True) as conn:
        await conn.execute("pragma query_only = on")
        with pytest.raises(sqlite3.DatabaseError, match=r"readonly|not authorized"):
            await conn.execute(sql)
    await by_hand(single)
    assert await single.fetchval(COUNT) == 2


@pytest.mark.parametrize("borrow", ["transaction", "acquire"])
async def test_a_swallowed_rollback_is_not_success(pool, borrow):
    with pytest.raises(UncommittedWork, match="UNIQUE"):
        async with getattr(pool, borrow)() as conn:
            await conn.execute(BUMP)
            with pytest.raises(sqlite3.IntegrityError):
                await conn.execute("insert or rollback into items values (1, 'again')")
            with pytest.raises(UncommittedWork):
                await conn.execute(BUMP)
            if borrow == "acquire":
                await conn.commit()
    assert await pool.fetchval(COUNT) == 0


async def test_an_error_that_lost_no_earlier_write_needs_no_rollback(pool):
    async with pool.acquire() as conn:
        await conn.execute("begin")
        with pytest.raises(sqlite3.IntegrityError):
            await conn.execute("insert or rollback into items values (1, 'again')")
        await conn.execute(BUMP)
        with pytest.raises(sqlite3.OperationalError, match="nonsense"):
            await conn.executescript(f"{BUMP}; select nonsense")
        await conn.commit()
    assert await pool.fetchval(COUNT) == 2


@pytest.mark.parametrize("borrow", ["transaction", "acquire"])
async def test_async_with_on_a_connection_does_not_drop_its_writes(pool, borrow):
    with pytest.raises(UncommittedWork):
        async with getattr(pool, borrow)() as conn, conn:
            await conn.execute(BUMP)
    async with await pool.acquire() as conn:
        await conn.execute(BUMP)
        await conn.commit()
    assert (await pool.fetchval(COUNT), pool.stats().in_use) == (1, 0)


@pytest.mark.parametrize("ending", ["timeout", "timeout in a statement", "release"])
def test_the_lock_is_free_between_two_runs_of_the_loop(path, outsider, endless, ending):
    async def job():
        if ending == "release":
            conn = await pool.acquire()
            await conn.execute(BUMP)
            return await conn.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline, pool.transaction() as conn:
                await conn.execute(BUMP)
                deadline.reschedule(loop.time() + 0.02)
                if ending == "timeout":
                    await asyncio.Event().wait()
                await conn.execute(endless + "select count(*) from numbers")

    pool = asyncpool.create_pool(path, max_size=1)
    outsider.execute("pragma busy_timeout = 20000")
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(pool.open())
        loop.run_until_complete(job())
        outsider.execute(BUMP)
        loop.run_until_complete(by_execute(pool))
        loop.run_until_complete(pool.close())
    assert outsider.execute(COUNT).fetchall() == [(2,)]


async def test_a_swallowed_error_that_undid_one_statement_commits_the_rest(pool):
    async with pool.transaction() as conn:
        await conn.execute(BUMP)
        with pytest.raises(sqlite3.IntegrityError):
            await conn.execute("insert into items values (1, 'again')")
    assert await pool.fetchval(COUNT) == 1


async def test_a_script_stays_inside_its_transaction(pool):
    with pytest.raises(KeyError):
        async with pool.transaction() as conn:
            await conn.executescript(f"{BUMP}; insert into items (name) values ('a;b');")
            raise KeyError
    with pytest.raises(sqlite3.IntegrityError):
        await pool.execute(f"{BUMP}; insert into items values (1, 'again')")
    assert await pool.fetchval(COUNT) == 0


async def test_unread_returning_rows_do_not_prevent_a_commit(pool):
    async with pool.transaction() as conn:
        unread = await conn.execute("update items set name = 'a' returning id")
        assert await unread.fetchone()
    assert await pool.fetchrow("update items set name = name || 'b' returning name") == ("ab",)
    assert await pool.fetchval("select count(*) from items where name = 'ab'") == 100


@pytest.mark.parametrize("start", ["", "with unused as (select 1) "])
async def test_unread_returning_rows_do_not_hide_a_forgotten_commit(pool, start):
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.execute("begin")
            unread = await conn.execute(start + "update items set name = 'a' returning id")
            assert await unread.fetchone()


async def test_unread_returning_rows_do_not_hide_a_failed_autocommit(open_pool):
    pool = await open_pool(connect_args={"isolation_level": None})
    await pool.execute("create table orders (item references items deferrable initially deferred)")
    async with pool.acquire() as conn:
        with pytest.raises(sqlite3.IntegrityError):
            await conn.execute("insert into orders select id + 1 from items returning item")
        cursor = await conn.execute("insert into orders select id from items returning item")
        assert await pool.fetchval("select count(*) from orders") == 100
        assert len(await cursor.fetchall()) == 100


@pytest.mark.parametrize("isolation_level", ["", None])
async def test_a_constraint_that_fails_at_commit_is_raised(open_pool, isolation_level):
    pool = await open_pool(connect_args={"isolation_level": isolation_level})
    await pool.execute("create table orders (item references items deferrable initially deferred)")
    with pytest.raises(sqlite3.IntegrityError):
        await pool.fetchval("insert into orders values (500), (501), (502) returning item")
    assert await pool.fetch("select * from orders") == []


@pytest.mark.parametrize("sql", ["vacuum", "pragma wal_checkpoint(truncate)", "analyze", "begin"])
async def test_statements_that_need_no_transaction(single, sql):
    await single.execute(sql)
    await single.fetch(sql)
    await by_execute(single)
    assert single.stats().connects == 1


async def test_parameters_in_either_style(pool):
    assert await pool.fetchrow("select ?, ?", 1, 2) == (1, 2)
    assert await pool.fetchrow("select ?, ?", (1, 2)) == (1, 2)
    assert await pool.fetchrow("select :a", {"a": 1}) == (1,)


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_settings_hold_for_one_transaction(open_pool, reset):
    pool = await open_pool(max_size=1, reset=reset)
    await pool.execute("create table orders (item references items)")
    async with pool.transaction(settings={"foreign_keys": False}) as conn:
        await conn.execute("insert into orders values (500)")
    async with pool.transaction(settings={"defer_foreign_keys": True}) as conn:
        await conn.execute("insert into orders values (501)")
        await conn.execute("insert into items values (501, 'late')")
    with pytest.raises(sqlite3.IntegrityError):
        await pool.execute("insert into orders values (502)")
    for bad in ({"journal_mode": "off"}, {"cache_size": "1; drop table items"}):
        with pytest.raises(ConfigError):
            async with pool.transaction(settings=bad):
                pass


@pytest.mark.parametrize("sql", [BUMP, "create table t (x)", "pragma user_version = 3"])
async def test_a_forgotten_commit_is_an_error(single, sql):
    for _ in range(2):
        with pytest.raises(UncommittedWork):
            async with single.acquire() as conn:
                await conn.execute("begin")
                await conn.execute(sql)
    async with single.acquire() as conn:
        await conn.execute("begin immediate")
        assert await conn.execute_fetchall(COUNT) == [(0,)]


@pytest.mark.parametrize(
    ("method", "sql", "parameters"),
    [
        ("execute", "select * from new", ()),
        ("execute", "insert into counter (new) values (?)", (1,)),
        ("executemany", "insert into new values (?)", [(1,), (2,)]),
    ],
)
async def test_a_lock_does_not_hide_a_migration(
    open_pool, path, monkeypatch, method, sql, parameters
):
    pool = await open_pool(max_size=1, settings={"journal_mode": "delete"})
    with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as other:
        other.executescript("create table new (n); alter table counter add new; begin exclusive")
        # The lock is freed just after the statement has failed to compile.
        error_code = statements.error_code
        monkeypatch.setattr(statements, "error_code", lambda e: other.commit() or error_code(e))
        async with pool.acquire() as conn:
            cursor = await getattr(conn, method)(sql, parameters)
            await conn.commit()
            assert cursor.rowcount == (len(parameters) or -1)
