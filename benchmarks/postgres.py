"""Real work on PostgreSQL. Only asyncpool and the default asyncpg.Pool reset the session."""

import asyncio
import contextlib

from sqlalchemy import text

from . import databases, pools
from .loads import closed_loop, steady_arrivals
from .pools import ASYNCPG, ASYNCPG_NO_RESET, NO_POOL, PSYCOPG, SQLALCHEMY
from .scenario import ASYNCPOOL, Scenario, Target, using

POINT = "select name from items where id = $1"
POINT_PSYCOPG = "select name from items where id = %s"
POINT_SQLALCHEMY = text("select name from items where id = :id")
ID, NAME = 42, "item 42"
TENANT = {"app.tenant": "7"}
RECORDS = [(n, f"item {n}") for n in range(databases.ITEMS)]

# A pool cannot beat the driver under it, so "no slower" means level, to within the noise.
LEVEL = 0.95


async def point_query(pool):
    async with pool.acquire() as conn:
        return await conn.fetchval(POINT, ID)


async def point_query_psycopg(pool):
    async with pool.connection() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


async def point_query_sqlalchemy(engine):
    async with engine.connect() as conn:
        return await conn.scalar(POINT_SQLALCHEMY, {"id": ID})


async def point_query_bare(conn):
    return await conn.fetchval(POINT, ID)


async def transaction(pool):
    async with pool.transaction() as conn:
        return await conn.fetchval(POINT, ID)


async def transaction_asyncpg(pool):
    async with pool.acquire() as conn, conn.transaction():
        return await conn.fetchval(POINT, ID)


async def transaction_psycopg(pool):
    async with pool.connection() as conn, conn.transaction():
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


async def transaction_sqlalchemy(engine):
    async with engine.begin() as conn:
        return await conn.scalar(POINT_SQLALCHEMY, {"id": ID})


async def tenant_transaction(pool):
    async with pool.transaction(settings=TENANT) as conn:
        return await conn.fetchval("select current_setting('app.tenant')")


async def tenant_transaction_asyncpg(pool):
    async with pool.acquire() as conn, conn.transaction():
        await conn.execute("select set_config($1, $2, true)", "app.tenant", "7")
        return await conn.fetchval("select current_setting('app.tenant')")


async def fetch_all_items(pool_or_conn):
    return len(await pool_or_conn.fetch("select id, name from items"))


async def copy_in_bare(conn):
    await conn.execute("create unlogged table if not exists copied (like items); truncate copied")
    return await conn.copy_records_to_table("copied", records=RECORDS)


async def copy_in(pool):
    async with pool.acquire() as conn:
        return await copy_in_bare(conn)


def in_new_task(request):
    """Run each request in a task of its own, as a web server does."""

    async def spawn(pool):
        return await asyncio.create_task(request(pool))

    return spawn


def open_fill_and_close(open_pool, method):
    """Pools differ in how much `open` waits for, so each is timed until it is full."""

    async def request(url):
        async with pools.open_acquirer(url, open_pool, method):
            pass

    return using(contextlib.nullcontext, request)


def ours_and_asyncpg(request, request_asyncpg=None):
    return {
        ASYNCPOOL: using(pools.open_asyncpool, request),
        ASYNCPG: using(pools.open_asyncpg, request_asyncpg or request),
    }


def without_reset(request):
    return {ASYNCPG_NO_RESET: using(pools.open_asyncpg_without_reset, request)}


def on_postgres(name, title, contenders, load, *targets, database=databases.postgres, **rest):
    return Scenario(name, title, contenders, load, database, targets, **rest)


POINT_QUERY_POOLS = {
    **ours_and_asyncpg(point_query),
    **without_reset(point_query),
    PSYCOPG: using(pools.open_psycopg, point_query_psycopg),
    SQLALCHEMY: using(pools.open_sqlalchemy, point_query_sqlalchemy),
}
POINT_QUERY = POINT_QUERY_POOLS | {NO_POOL: using(pools.open_dedicated, point_query_bare)}
TRANSACTION = ours_and_asyncpg(transaction, transaction_asyncpg) | without_reset(
    transaction_asyncpg
)
ROLLBACK_ONLY = 'asyncpool, reset="transaction"'

FETCH_FAMILY = {
    "fetchval": lambda pool: pool.fetchval(POINT, ID),
    "fetchrow": lambda pool: pool.fetchrow(POINT, ID),
    "fetch": lambda pool: pool.fetch("select id, name from items where id <= $1", 10),
    "execute": lambda pool: pool.execute(POINT, ID),
    "executemany": lambda pool: pool.executemany(POINT, [(ID,)] * 10),
}

SCENARIOS = [
    on_postgres(
        "point-1",
        "Point query, 1 task",
        POINT_QUERY,
        closed_loop(tasks=1),
        Target(2, ASYNCPG),
        Target(1, ASYNCPG_NO_RESET),
        answer=NAME,
        headline=True,
    ),
    on_postgres(
        "point-100",
        "Point query, 100 tasks",
        POINT_QUERY,
        closed_loop(tasks=100),
        Target(2, ASYNCPG),
        Target(1, ASYNCPG_NO_RESET),
        answer=NAME,
        headline=True,
    ),
    on_postgres(
        "point-2ms",
        "Point query over a 2 ms round trip, 100 tasks",
        POINT_QUERY,
        closed_loop(tasks=100),
        Target(1.9, ASYNCPG),
        Target(0.9, NO_POOL),
        database=databases.distant_postgres,
        answer=NAME,
        headline=True,
    ),
    on_postgres(
        "point-no-reset",
        "Point query without a session reset, 100 tasks",
        {
            ROLLBACK_ONLY: using(pools.open_asyncpool, point_query, reset="transaction"),
            **without_reset(point_query),
            NO_POOL: POINT_QUERY[NO_POOL],
        },
        closed_loop(tasks=100),
        Target(1.5, ASYNCPG_NO_RESET, subject=ROLLBACK_ONLY),
        answer=NAME,
    ),
    on_postgres(
        "transaction",
        "One-statement transaction, 100 tasks",
        {
            **TRANSACTION,
            PSYCOPG: using(pools.open_psycopg, transaction_psycopg),
            SQLALCHEMY: using(pools.open_sqlalchemy, transaction_sqlalchemy, autocommit=False),
        },
        closed_loop(tasks=100),
        Target(2, ASYNCPG),
        answer=NAME,
        headline=True,
    ),
    on_postgres(
        "transaction-2ms",
        "One-statement transaction over a 2 ms round trip, 100 tasks",
        TRANSACTION,
        closed_loop(tasks=100),
        Target(2, ASYNCPG),
        database=databases.distant_postgres,
        answer=NAME,
    ),
    on_postgres(
        "transaction-settings",
        "Transaction with a setting, 100 tasks",
        ours_and_asyncpg(tenant_transaction, tenant_transaction_asyncpg),
        closed_loop(tasks=100),
        Target(2, ASYNCPG),
        answer="7",
    ),
    *(
        on_postgres(
            method,
            f"pool.{method}, 100 tasks",
            ours_and_asyncpg(request),
            closed_loop(tasks=100),
            Target(None, ASYNCPG),
        )
        for method, request in FETCH_FAMILY.items()
    ),
    on_postgres(
        "task-per-request",
        "Point query in a new task each time, 100 at once",
        ours_and_asyncpg(in_new_task(point_query)) | without_reset(in_new_task(point_query)),
        closed_loop(tasks=100),
        Target(None, ASYNCPG),
        answer=NAME,
    ),
    on_postgres(
        "arrivals",
        "Point queries arriving at 2,000 a second",
        POINT_QUERY_POOLS,
        steady_arrivals(per_second=2000),
        Target(None, ASYNCPG, figure="p99"),
        answer=NAME,
    ),
    on_postgres(
        "large-result",
        "Fetch 100,000 rows",
        ours_and_asyncpg(fetch_all_items) | {NO_POOL: using(pools.open_dedicated, fetch_all_items)},
        closed_loop(tasks=1),
        Target(LEVEL, NO_POOL),
        answer=databases.ITEMS,
    ),
    on_postgres(
        "copy",
        "COPY 100,000 rows in",
        ours_and_asyncpg(copy_in) | {NO_POOL: using(pools.open_dedicated, copy_in_bare)},
        closed_loop(tasks=1),
        Target(LEVEL, NO_POOL),
        answer=f"COPY {databases.ITEMS}",
    ),
    on_postgres(
        "open-close",
        "Open a pool, fill it with 10 connections and close it",
        {
            ASYNCPOOL: open_fill_and_close(pools.open_asyncpool, "acquire"),
            ASYNCPG: open_fill_and_close(pools.open_asyncpg, "acquire"),
            PSYCOPG: open_fill_and_close(pools.open_psycopg, "connection"),
        },
        closed_loop(tasks=1),
        Target(None, [ASYNCPG, PSYCOPG]),
    ),
]
