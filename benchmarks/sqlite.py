"""SQLite on a file. Everyone has WAL, full durability and five connections."""

import contextlib
import itertools
import sqlite3

from sqlalchemy import text

from . import databases, pools
from .loads import closed_loop
from .pools import AIOSQLITEPOOL, NO_POOL, SQLALCHEMY, SQLITE_SIZE
from .scenario import ASYNCPOOL, Scenario, Target, using

POINT = "select name from items where id = ?"
POINT_SQLALCHEMY = text("select name from items where id = :id")
ALL_ITEMS = "select id, name from items"
READ_COUNTER = "select n from counter"
WRITE_COUNTER = "update counter set n = ?"
ID, NAME = 42, "item 42"
READS_PER_WRITE = 9


async def point_query(pool):
    async with pool.acquire() as conn:
        cursor = await conn.execute(POINT, (ID,))
        return (await cursor.fetchone())[0]


async def point_query_aiosqlitepool(pool):
    async with pool.connection() as conn:
        cursor = await conn.execute(POINT, (ID,))
        return (await cursor.fetchone())[0]


async def point_query_sqlalchemy(engine):
    async with engine.connect() as conn:
        return await conn.scalar(POINT_SQLALCHEMY, {"id": ID})


async def point_query_bare(queue):
    conn = await queue.get()
    try:
        cursor = await conn.execute(POINT, (ID,))
        return (await cursor.fetchone())[0]
    finally:
        queue.put_nowait(conn)


async def fetch_point(pool):
    return (await pool.fetch(POINT, ID))[0][0]


async def fetch_point_aiosqlitepool(pool):
    async with pool.connection() as conn:
        return (await conn.execute_fetchall(POINT, (ID,)))[0][0]


async def fetch_point_bare(queue):
    conn = await queue.get()
    try:
        return (await conn.execute_fetchall(POINT, (ID,)))[0][0]
    finally:
        queue.put_nowait(conn)


async def fetch_all_items(pool):
    return len(await pool.fetch(ALL_ITEMS))


async def fetch_all_items_aiosqlitepool(pool):
    async with pool.connection() as conn:
        return len(await conn.execute_fetchall(ALL_ITEMS))


async def fetch_all_items_sqlalchemy(engine):
    async with engine.connect() as conn:
        return len((await conn.exec_driver_sql(ALL_ITEMS)).all())


async def _read_then_write(conn):
    [(count,)] = await conn.execute_fetchall(READ_COUNTER)
    await conn.execute(WRITE_COUNTER, (count + 1,))


async def increment(pool):
    async with pool.transaction() as conn:
        await _read_then_write(conn)


async def increment_aiosqlitepool(pool):
    async with pool.connection() as conn:
        await conn.execute("begin immediate")  # without it, increments are lost
        await _read_then_write(conn)
        await conn.commit()


async def increment_sqlalchemy(engine):
    async with engine.begin() as conn:
        await conn.exec_driver_sql("begin immediate")
        count = (await conn.exec_driver_sql(READ_COUNTER)).scalar_one()
        await conn.exec_driver_sql(WRITE_COUNTER, (count + 1,))


def counting_writes(open_pool, read, write, reads_per_write, **options):
    """Make a contender that mixes requests, and fails if the counter misses a successful write."""

    @contextlib.asynccontextmanager
    async def contender(url):
        turns = itertools.cycle([write] + [read] * reads_per_write)
        writes = 0

        async def request():
            nonlocal writes
            turn = next(turns)
            await turn(pool)
            writes += turn is write

        async with open_pool(url, SQLITE_SIZE, **options) as pool:
            yield request
        with contextlib.closing(sqlite3.connect(databases.sqlite_path(url))) as connection:
            [(count,)] = connection.execute(READ_COUNTER)
        if count != writes:
            raise AssertionError(f"{writes} writes succeeded, but the counter is at {count}")

    return contender


def writers(reads_per_write):
    table = {
        ASYNCPOOL: (pools.open_asyncpool, fetch_point, increment),
        AIOSQLITEPOOL: (
            pools.open_aiosqlitepool,
            fetch_point_aiosqlitepool,
            increment_aiosqlitepool,
        ),
    }
    contenders = {name: counting_writes(*row, reads_per_write) for name, row in table.items()}
    contenders[SQLALCHEMY] = counting_writes(
        pools.open_sqlalchemy,
        point_query_sqlalchemy,
        increment_sqlalchemy,
        reads_per_write,
        autocommit=False,
    )
    return contenders


def readers(requests):
    openers = {
        ASYNCPOOL: pools.open_asyncpool,
        AIOSQLITEPOOL: pools.open_aiosqlitepool,
        SQLALCHEMY: pools.open_sqlalchemy,
        NO_POOL: pools.open_sqlite_queue,
    }
    return {
        name: using(openers[name], request, size=SQLITE_SIZE) for name, request in requests.items()
    }


def on_sqlite(name, title, contenders, tasks, factor, **rest):
    title = f"SQLite {title}, {tasks} task{'s' if tasks > 1 else ''}"
    targets = [Target(factor, AIOSQLITEPOOL)]
    return Scenario(name, title, contenders, closed_loop(tasks), databases.sqlite, targets, **rest)


POINT_QUERY = readers(
    {
        ASYNCPOOL: point_query,
        AIOSQLITEPOOL: point_query_aiosqlitepool,
        SQLALCHEMY: point_query_sqlalchemy,
        NO_POOL: point_query_bare,
    }
)
FETCH = readers(
    {ASYNCPOOL: fetch_point, AIOSQLITEPOOL: fetch_point_aiosqlitepool, NO_POOL: fetch_point_bare}
)
LARGE_RESULT = readers(
    {
        ASYNCPOOL: fetch_all_items,
        AIOSQLITEPOOL: fetch_all_items_aiosqlitepool,
        SQLALCHEMY: fetch_all_items_sqlalchemy,
    }
)

SCENARIOS = [
    on_sqlite("point-1", "execute and fetchone", POINT_QUERY, 1, 2.5, answer=NAME),
    on_sqlite("point-50", "execute and fetchone", POINT_QUERY, 50, 2.5, answer=NAME, headline=True),
    on_sqlite("fetch-1", "read in one thread hop", FETCH, 1, 3, answer=NAME),
    on_sqlite("fetch-50", "read in one thread hop", FETCH, 50, 3, answer=NAME, headline=True),
    on_sqlite("writes", "read-then-write transactions", writers(0), 50, 2),
    on_sqlite("mixed", "nine reads to one write", writers(READS_PER_WRITE), 50, 2),
    on_sqlite("large-result", "fetch of 100,000 rows", LARGE_RESULT, 1, 2, answer=databases.ITEMS),
]
