"""SQLite on a file. Everyone has WAL, full durability and five connections."""

import contextlib
import itertools
import sqlite3

from sqlalchemy import text

from . import databases, pools
from .loads import closed_loop
from .pools import AIOSQLITEPOOL, SQLALCHEMY, SQLITE_SIZE
from .scenario import ASYNCPOOL, Scenario, using, with_tasks

POINT = "select name from items where id = ?"
POINT_SQLALCHEMY = text("select name from items where id = :id")
ALL_ITEMS = "select id, name from items"
READ_COUNTER = "select n from counter"
WRITE_COUNTER = "update counter set n = ?"
ADD_TO_COUNTER = "update counter set n = n + 1"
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


async def fetch_point(pool):
    return (await pool.fetch(POINT, ID))[0][0]


async def fetch_point_aiosqlitepool(pool):
    async with pool.connection() as conn:
        return (await conn.execute_fetchall(POINT, (ID,)))[0][0]


async def fetch_point_on_reader(pool):
    return await pool.reader().fetchval(POINT, ID)


async def fetch_all_items(pool):
    return len(await pool.fetch(ALL_ITEMS))


async def fetch_all_items_aiosqlitepool(pool):
    async with pool.connection() as conn:
        return len(await conn.execute_fetchall(ALL_ITEMS))


async def write(pool):
    await pool.execute(ADD_TO_COUNTER)


async def write_aiosqlitepool(pool):
    async with pool.connection() as conn:
        await conn.execute(ADD_TO_COUNTER)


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
    }
    return {
        name: using(openers[name], request, size=SQLITE_SIZE) for name, request in requests.items()
    }


def on_sqlite(name, title, contenders, tasks, **rest):
    title = with_tasks(f"SQLite {title}", tasks)
    return Scenario(name, title, contenders, closed_loop(tasks), databases.sqlite, **rest)


POINT_QUERY = readers(
    {
        ASYNCPOOL: point_query,
        AIOSQLITEPOOL: point_query_aiosqlitepool,
        SQLALCHEMY: point_query_sqlalchemy,
    }
)
FETCH = readers({ASYNCPOOL: fetch_point, AIOSQLITEPOOL: fetch_point_aiosqlitepool})
READER = readers({ASYNCPOOL: fetch_point_on_reader, AIOSQLITEPOOL: fetch_point_aiosqlitepool})
LARGE_RESULT = readers({ASYNCPOOL: fetch_all_items, AIOSQLITEPOOL: fetch_all_items_aiosqlitepool})
# In autocommit, the peer needs no second call to commit.
WRITE = {
    ASYNCPOOL: counting_writes(pools.open_asyncpool, None, write, 0),
    AIOSQLITEPOOL: counting_writes(
        pools.open_aiosqlitepool, None, write_aiosqlitepool, 0, isolation_level=None
    ),
}

SCENARIOS = [
    on_sqlite("point-50", "point query on a lease", POINT_QUERY, 50, answer=NAME),
    on_sqlite("fetch-1", "`pool.fetch` of one row", FETCH, 1, answer=NAME),
    on_sqlite(
        "fetch-50", "`pool.fetch` of one row", FETCH, 50, answer=NAME, headline=AIOSQLITEPOOL
    ),
    on_sqlite("reader-50", "`reader().fetchval`", READER, 50, answer=NAME),
    on_sqlite("large-result", "fetch of 100,000 rows", LARGE_RESULT, 1, answer=databases.ITEMS),
    on_sqlite("execute-1", "`pool.execute` of one durable write", WRITE, 1),
    on_sqlite(
        "execute-50",
        "`pool.execute` of one durable write",
        WRITE,
        50,
        headline=AIOSQLITEPOOL,
    ),
    on_sqlite("writes", "read-then-write transactions", writers(0), 50),
    on_sqlite("mixed", "nine reads to one such transaction", writers(READS_PER_WRITE), 50),
]
