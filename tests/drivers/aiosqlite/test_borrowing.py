"""aiosqlite's interface, cancellation, and what must not pass between borrowers."""

import asyncio
import contextlib
import gc
import sqlite3
import threading

import aiosqlite
import pytest

from asyncpool import ConnectionReleased, UncommittedWork

ITEMS = "select id from items order by id"


async def tour(conn):
    """Use most of aiosqlite's interface, and return all that it showed."""
    seen = [isinstance(conn, aiosqlite.Connection), conn.isolation_level]
    for limit in (0, 1, 2, 15, 16, 17, 100):
        async with conn.execute(f"{ITEMS} limit ?", (limit,)) as cursor:
            seen += [isinstance(cursor, aiosqlite.Cursor), cursor.description, cursor.rowcount]
            seen += [await cursor.fetchone(), await cursor.fetchmany(), await cursor.fetchmany(14)]
            seen += [await cursor.fetchmany(3), await cursor.fetchall(), await cursor.fetchone()]
        with pytest.raises(sqlite3.ProgrammingError, match="closed cursor"):
            await cursor.fetchone()
        seen.append([row async for row in await conn.execute(f"{ITEMS} limit {limit}")])

    cursor = await conn.execute("select * from items")
    cursor.row_factory = aiosqlite.Row
    seen += [dict(row) for row in await cursor.fetchmany(20)]
    await cursor.execute("select iif(id = 5, json('{'), id) from items")
    seen += [tuple(row) for row in await cursor.fetchmany(4)]
    with pytest.raises(sqlite3.OperationalError, match="JSON"):
        await cursor.fetchone()

    async with conn.cursor() as cursor:
        seen.append(await cursor.execute("insert into items (name) values ('new')") is cursor)
        seen += [cursor.lastrowid, cursor.rowcount, conn.in_transaction]
        await cursor.executemany("delete from items where id = ?", ((n,) for n in range(5)))
        seen.append(cursor.rowcount)
    seen.append(await conn.execute_insert("insert into items (name) values (:n)", {"n": "named"}))
    seen.append(conn.total_changes)
    await conn.rollback()
    traced = []
    await conn.set_trace_callback(traced.append)
    await conn.execute("select 1")
    await conn.executescript("create table t (x); drop table t;")
    await conn.set_trace_callback(None)
    seen += [traced, [line async for line in conn.iterdump()]]
    seen.append(await conn.execute_fetchall("pragma busy_timeout"))
    return seen


async def test_a_handle_behaves_as_aiosqlite_does(single, path):
    await single.execute("update counter set n = 0")
    async with single.acquire() as pooled, aiosqlite.connect(path) as plain:
        assert await tour(pooled) == await tour(plain)


async def test_backup_in_both_directions(pool, open_pool):
    other = await open_pool("sqlite://")
    async with pool.acquire() as source, other.acquire() as target:
        async with aiosqlite.connect(":memory:") as between:
            await source.backup(between)
            await between.backup(target)
    assert await other.fetchval("select count(*) from items") == 100


async def test_nothing_outlives_the_lease(single):
    async with single.acquire() as conn:
        cursor = await conn.execute(ITEMS)
        assert cursor.connection is conn
        rows, late = aiter(cursor), conn.execute("delete from items")
        await anext(rows)
    for use in (cursor.fetchone, lambda: anext(rows), lambda: late, conn.commit):
        with pytest.raises(ConnectionReleased):
            await use()
    assert len(await single.fetch(ITEMS)) == 100


async def test_a_clean_lease_makes_no_extra_hop(open_pool, hops):
    pool = await open_pool(max_size=1, validate_after=0)
    hops.clear()
    async with pool.acquire() as conn:
        conn.row_factory = aiosqlite.Row
        async with conn.execute("select n from counter") as cursor:
            assert (await cursor.fetchone())["n"] == 0
        await conn.commit()
    assert await pool.execute("update counter set n = 1") == 1
    assert await pool.fetch("select n from counter") == [(1,)]
    async with pool.acquire():
        assert len(hops) == 3


async def test_a_half_read_cursor_is_closed(single, outsider):
    async with single.acquire() as conn:
        kept = await conn.execute(ITEMS)
        await kept.fetchone()
    outsider.execute("update counter set n = 7")
    assert await single.fetchval("select n from counter") == 7
    assert await single.execute("update counter set n = 8") == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda cursor: cursor.execute(ITEMS),
        lambda cursor: cursor.execute("select json('{')"),
        lambda cursor: cursor.executemany("insert into items values (?, '')", [(1,)]),
    ],
)
async def test_dropping_a_cursor_does_not_wait_for_a_running_query(single, outsider, use):
    loop, started, resume = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def slow():
        loop.call_soon_threadsafe(started.set)
        return resume.wait(5)

    async with single.acquire() as conn:
        await conn.create_function("slow", 0, slow)
        cursor = await conn.cursor()
        with contextlib.suppress(sqlite3.Error):
            await use(cursor)
        await conn.rollback()
        query = asyncio.ensure_future(conn.execute_fetchall("select slow()"))
        await started.wait()
        del cursor
        gc.collect()
        resume.set()
        assert await query == [(True,)]
        outsider.execute("update counter set n = 7")
        assert await conn.execute_fetchall("select n from counter") == [(7,)]


async def test_the_last_borrowers_rowid_is_not_shown(single):
    again = "insert or ignore into items values (777, 'mine')"
    async with single.transaction() as conn:
        assert (await conn.execute(again)).lastrowid == 777
        assert await conn.execute_fetchall("select last_insert_rowid()") == [(777,)]
    for counter in ("last_insert_rowid", "LAST_INSERT_ROWID", "changes", "changes"):
        with pytest.raises(sqlite3.ProgrammingError, match="RETURNING"):
            await single.fetchval(f"select {counter}()")
    async with single.transaction() as conn:
        assert (await conn.execute(again)).lastrowid == 0
        assert await conn.execute_insert(again) == (0,)
    await single.execute(
        "create trigger t after insert on items begin update counter set n = changes(); end"
    )
    assert await single.fetchval("insert into items (name) values ('a') returning id") == 778
    script = "insert into items (name) values ('b'); select last_insert_rowid()"
    assert await single.fetchval(script) == 779


COUNTERS = "select last_insert_rowid(), changes(), total_changes()"


@pytest.mark.parametrize(
    "earlier",
    [
        "insert into items values (777, 'mine')",
        "update items set name = 'mine'",
        "insert into items values (777, 'mine'), (1, 'fails')",
    ],
)
@pytest.mark.parametrize("borrow", ["acquire", "transaction"])
async def test_the_counters_start_at_zero(single, earlier, borrow):
    async def write():
        with contextlib.suppress(sqlite3.IntegrityError):
            await single.execute(earlier)

    await write()
    async with getattr(single, borrow)() as conn:
        assert await conn.execute_fetchall(COUNTERS) == [(0, 0, 0)]
        cursor = await conn.execute(
            "insert into items values (1, '') on conflict do update set name = ''"
        )
        assert (cursor.lastrowid, conn.total_changes) == (0, 1)
        assert await conn.execute_fetchall(COUNTERS) == [(0, 1, 1)]
        await conn.commit()
    await single.expire_connections()
    for _ in range(2):  # the second time, the statement is cached
        await single.execute("delete from items where id = 777")
        await write()
        await single.execute("update counter set n = last_insert_rowid() + changes()")
        assert await single.fetchval("select n from counter") == 0


@pytest.mark.parametrize("how", ["script", "own transaction", "batch", "in a transaction"])
async def test_scripts_and_batches_see_no_old_counters(single, how):
    await single.execute("insert into items values (777, 'mine')")
    await single.execute("update items set name = 'mine'")
    sql = "update counter set n = 1 + last_insert_rowid() + changes()"
    if how == "batch":
        await single.executemany(sql, iter([()]))
    elif how == "in a transaction":
        async with single.transaction() as conn:
            await conn.execute("update items set name = 'again'")
        async with single.transaction() as conn:
            await conn.executescript(f"create table t (x); {sql}")
    else:
        await single.execute(
            f"create table t (x); {sql}" if how == "script" else f"begin; {sql}; end"
        )
    assert await single.fetchval("select n from counter") == 1
    assert len(await single.fetch("pragma database_list")) == 1


KINDS_OF_WRITE = [
    "insert into other values (777)",  # the same rowid as the last borrower's
    "insert into other values (777) returning id",
    "with one as (select 777) insert into other select * from one",
    "insert into other values (777) on conflict do nothing",
    "insert into words (rowid, w) values (777, 'a')",
    "insert into keyed values (1)",
    "insert or fail into other values (5), (5)",
    "insert into shown values (1)",
    "insert or ignore into items values (1, '')",
    "insert into items values (1, '') on conflict do update set name = ''",
    "update items set name = 'into'",
    "select 'into'",
]


@pytest.mark.parametrize("sql", KINDS_OF_WRITE)
@pytest.mark.parametrize("method", ["execute", "execute_insert", "executemany"])
async def test_the_counters_are_as_on_a_new_connection(single, path, sql, method):
    async def look(conn):
        await conn.execute("update items set name = 'some' where id < 3")
        with contextlib.suppress(sqlite3.ProgrammingError, sqlite3.IntegrityError):
            result = await getattr(conn, method)(sql, [()] if method == "executemany" else ())
            if method == "execute":
                await result.fetchall()
            seen.append(getattr(result, "lastrowid", result))
        seen.append((await conn.execute("select 1")).lastrowid)
        seen.append(await conn.execute_fetchall(COUNTERS))
        await conn.rollback()

    await single.execute("""
        create table other (id integer primary key); create virtual table words using fts5(w);
        create table keyed (k primary key) without rowid; create view shown as select 1 as k;
        create trigger a after insert on keyed begin insert into counter values (1); end;
        create trigger b instead of insert on shown begin insert into counter values (1); end;
        insert into items values (777, 'mine')
    """)
    seen = []
    async with single.acquire() as conn:
        await look(conn)
    pooled, seen = seen, []
    async with aiosqlite.connect(path) as conn:
        await look(conn)
    assert pooled == seen


async def test_zeroing_the_counters_disturbs_nothing(open_pool, tmp_path):
    pool = await open_pool(tmp_path / "new.db", max_size=1, settings={"encoding": "utf-16le"})
    await pool.execute("create table t (id integer primary key)")
    await pool.executemany("insert into t values (?)", [(n,) for n in range(50)])
    async with pool.transaction() as conn:
        half_read = await conn.execute("select * from t")
        await conn.execute("savepoint a")
        assert (
            await conn.execute("insert into t values (1) on conflict do nothing")
        ).lastrowid == 0
        await conn.execute("rollback to a")
        assert len(await half_read.fetchall()) == 50
        await conn.execute("insert into t values (50)")
    async with pool.acquire() as conn:
        await conn.execute("pragma query_only = on")
        assert await conn.execute_fetchall(COUNTERS) == [(0, 0, 0)]
        assert await conn.execute_fetchall("pragma query_only") == [(1,)]
        assert len(await conn.execute_fetchall("pragma database_list")) == 1


@pytest.mark.parametrize("before", [str, bytes, lambda data: data.decode("latin-1")])
@pytest.mark.parametrize("after", [str, bytes, lambda data: data.decode(errors="replace")])
async def test_text_factory_may_be_set_after_execute(single, path, before, after):
    async def read(conn):
        conn.text_factory = before
        cursor = await conn.execute("values ('é', x'61', 1), (cast(x'ff' as text), null, 2)")
        conn.text_factory = after
        try:
            return await cursor.fetchall()
        except sqlite3.OperationalError as error:
            return str(error).startswith("Could not decode to UTF-8")

    async with single.acquire() as pooled, aiosqlite.connect(path) as plain:
        assert repr(await read(pooled)) == repr(await read(plain))


async def test_a_borrower_cannot_reach_the_pools_state(single, path):
    async with single.acquire() as conn, aiosqlite.connect(path) as plain:
        names = {name for name in dir(conn) if not name.startswith("_")}
        assert names - {"stop"} <= set(dir(plain))
        assert not hasattr(conn, "raw")
        conn.database = conn.session = conn.raw = conn.commit = "mine"
        assert conn.database == "mine"
    async with single.acquire() as conn:
        assert not hasattr(conn, "database")
        await conn.execute("update counter set n = 1")
        await conn.commit()
    assert single.stats().connects == 1


async def test_stop_gives_the_connection_back(single):
    await (await single.acquire()).stop()
    (await single.acquire()).stop()
    assert (await single.fetchval("select 1"), single.stats().connects) == (1, 1)


async def test_close_stops_a_running_query(open_pool, endless, caplog):
    pool = await open_pool(max_size=1)
    conn, started, loop = await pool.acquire(), asyncio.Event(), asyncio.get_running_loop()
    await conn.create_function(
        "started", 0, lambda: bool(loop.call_soon_threadsafe(started.set)), True
    )
    query = asyncio.ensure_future(conn.execute(endless + "select sum(started()) from numbers"))
    await started.wait()
    await conn.close()
    with pytest.raises(sqlite3.OperationalError, match="interrupted"):
        await query
    assert await pool.fetchval("select 1") == 1
    assert not [record for record in caplog.records if record.name == "asyncpool"]


async def snapshot(pool):
    names = ("foreign_keys", "cache_size", "busy_timeout", "query_only", "synchronous")
    async with pool.acquire() as conn:
        queries = (
            *(f"pragma {name}" for name in (*names, "locking_mode")),
            "select name from pragma_database_list where name != 'temp'",
            "select name from temp.sqlite_master where name != 'sqlite_sequence'",
            "select 'a' like 'A', lower('A'), from_init()",
        )
        rows = [await conn.execute_fetchall(query) for query in queries]
        return rows, conn.row_factory, conn.text_factory, conn.isolation_level, hasattr(conn, "tag")


async def register(conn):
    await conn.create_function("from_init", 0, lambda: "init")
    await conn.execute("pragma cache_size = 123")
    await conn.execute("attach ':memory:' as side")


def running(*statements):
    async def change(conn):
        for sql in statements:
            await conn.execute(sql)
        await conn.commit()

    return change


async def set_attributes(conn):
    conn.row_factory, conn.text_factory, conn.isolation_level = aiosqlite.Row, bytes, None
    conn.tag = "mine"


def set_authorizer(conn, authorizer):
    """As it is done on aiosqlite 0.20, which has no method for it."""
    return conn._execute(conn._conn.set_authorizer, authorizer)


UNDONE = {
    "pragmas": running(
        *("pragma foreign_keys = off", "PRAGMA Cache_Size(9)", "pragma busy_timeout = 7"),
        *("pragma main.synchronous = 0", "pragma case_sensitive_like = 1", "pragma query_only = 1"),
    ),
    "attach": running('attach \':memory:\' as "odd""name"'),
    "temp": running(
        "create temp table a (id integer primary key autoincrement)",
        "create table temp.b (a references a)",
        *("insert into a values (1)", "insert into b values (1)"),
        "create temp view v as select 1",
        "create virtual table temp.words using fts5(w)",
        "create temp trigger t after insert on items begin select 1; end",
    ),
    "attributes": set_attributes,
    "function": lambda conn: conn.create_function("from_init", 0, lambda: "mine"),
    "authorizer": lambda conn: set_authorizer(conn, lambda *_: sqlite3.SQLITE_DENY),
    "progress": lambda conn: conn.set_progress_handler(lambda: 1, 1),
}
FOR_GOOD = {
    "built-in": lambda conn: conn.create_function("lower", 1, lambda _: "mine"),
    "locking": running("pragma locking_mode = exclusive"),
    "detach": running("detach side"),
}


@pytest.mark.parametrize("name", [*UNDONE, *FOR_GOOD])
async def test_the_next_borrower_gets_the_baseline(open_pool, name):
    pool = await open_pool(max_size=1, init=register)
    baseline = await snapshot(pool)
    for _ in range(2):  # the second time, the statements are cached
        async with pool.acquire() as conn:
            await (UNDONE | FOR_GOOD)[name](conn)
        assert await snapshot(pool) == baseline
    assert pool.stats().connects == (1 if name in UNDONE else 3)


async def test_functions_and_callbacks_are_taken_away(single):
    traced = []
    async with single.acquire() as conn:
        await conn.create_function("mine", 0, lambda: 1)
        await conn.set_trace_callback(traced.append)
        await set_authorizer(conn, None)  # which must not blind the pool
        await conn.execute("pragma foreign_keys = off")
    with pytest.raises(sqlite3.OperationalError, match="no such function"):
        await single.fetch("select mine()")
    assert await single.fetchval("pragma foreign_keys") == 1
    assert len(traced) == single.stats().connects == 1


async def test_what_init_made_stays_as_init_left_it(open_pool):
    async def init(conn):
        conn.row_factory = lambda cursor, row: {cursor.description[0][0]: row[0]}
        await conn.executescript("create temp table t (x); insert into t values (1)")

    pool = await open_pool(max_size=1, init=init)
    await pool.execute("insert into t values (2)")
    assert await pool.fetch("select x from t") == [{"x": 1}]
    assert await pool.fetchval("select x from t") == 1


async def cancelled(work, delay=0.02):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(delay):
            await work


async def test_a_cancelled_statement_is_interrupted_whenever_it_is_caught(single, endless):
    for step in range(30):
        await cancelled(single.fetch(endless + "select count(*) from numbers"), step * 0.0001)
        assert await single.fetchval("select 1") == 1
    assert single.stats().connects == 1


async def test_a_borrower_can_go_on_after_a_timeout(single, endless):
    async with single.acquire() as conn:
        half_read = await conn.execute(ITEMS)
        await cancelled(conn.execute(endless + "select count(*) from numbers"), 0.1)
        assert await conn.execute_fetchall("select 1") == [(1,)]
        with pytest.raises(sqlite3.ProgrammingError, match="closed cursor"):
            await half_read.fetchall()


async def test_a_cancelled_write_that_was_queued_never_runs(single, endless):
    async with single.acquire() as conn:
        conn.isolation_level = None
        slow = asyncio.ensure_future(conn.execute(endless + "select count(*) from numbers"))
        await asyncio.sleep(0)
        await cancelled(conn.execute("delete from items"))
        assert (conn.in_transaction, conn.total_changes) == (False, 0)  # without waiting for it
        slow.cancel()
    assert len(await single.fetch(ITEMS)) == 100


@pytest.mark.parametrize("borrow", ["acquire", "transaction"])
@pytest.mark.parametrize("commits", [False, True])
async def test_writes_lost_to_an_interrupt_are_reported(single, endless, borrow, commits):
    started = asyncio.Event()
    loop = asyncio.get_running_loop()
    with pytest.raises(UncommittedWork):
        async with getattr(single, borrow)() as conn:
            await conn.create_function(
                "started", 0, lambda: bool(loop.call_soon_threadsafe(started.set)), True
            )
            await conn.execute("delete from items")
            write = asyncio.ensure_future(
                conn.execute(
                    endless + "update counter set n = (select sum(started()) from numbers)"
                )
            )
            await started.wait()
            write.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await write
            if commits:
                await conn.commit()
    await single.execute("update counter set n = 1")
    assert len(await single.fetch(ITEMS)) == 100
