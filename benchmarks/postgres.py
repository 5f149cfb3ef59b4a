"""Real work on PostgreSQL. Only asyncpool and the default asyncpg.Pool reset the session."""

import asyncio
import contextlib

from . import databases, pools
from .loads import closed_loop, steady_arrivals
from .pools import ASYNCPG, ASYNCPG_NO_RESET, NO_POOL, PSYCOPG, ROLLBACK_ONLY
from .scenario import ASYNCPOOL, Scenario, using

POINT = "select name from items where id = $1"
POINT_PSYCOPG = "select name from items where id = %s"
ID, NAME = 42, "item 42"
TENANT = {"app.tenant": "7"}


async def point_query(pool):
    async with pool.acquire() as conn:
        return await conn.fetchval(POINT, ID)


async def point_query_psycopg(pool):
    async with pool.connection() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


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


async def tenant_transaction(pool):
    async with pool.transaction(settings=TENANT) as conn:
        return await conn.fetchval("select current_setting('app.tenant')")


async def tenant_transaction_asyncpg(pool):
    async with pool.acquire() as conn, conn.transaction():
        await conn.execute("select set_config($1, $2, true)", "app.tenant", "7")
        return await conn.fetchval("select current_setting('app.tenant')")


async def fetch_all_items(pool_or_conn):
    return len(await pool_or_conn.fetch("select id, name from items"))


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


def on_postgres(name, title, contenders, load, database=databases.postgres, **rest):
    return Scenario(name, title, contenders, load, database, **rest)


POINT_QUERY = ours_and_asyncpg(point_query) | without_reset(point_query)
POINT_QUERY_PSYCOPG = {PSYCOPG: using(pools.open_psycopg, point_query_psycopg)}
POINT_QUERY_BARE = {NO_POOL: using(pools.open_dedicated, point_query_bare)}
TRANSACTION = ours_and_asyncpg(transaction, transaction_asyncpg) | without_reset(
    transaction_asyncpg
)

SCENARIOS = [
    on_postgres(
        "point-1",
        "Point query on a lease, 1 task",
        POINT_QUERY | POINT_QUERY_PSYCOPG,
        closed_loop(tasks=1),
        answer=NAME,
    ),
    on_postgres(
        "point-100",
        "Point query on a lease, 100 tasks",
        {
            **POINT_QUERY,
            ROLLBACK_ONLY: using(pools.open_asyncpool, point_query, reset="transaction"),
            "asyncpool, pipelining=False": using(
                pools.open_asyncpool, point_query, pipelining=False
            ),
            **POINT_QUERY_PSYCOPG,
            **POINT_QUERY_BARE,
        },
        closed_loop(tasks=100),
        answer=NAME,
        headline=ASYNCPG,
    ),
    on_postgres(
        "point-2ms",
        "Point query on a lease over 2 ms, 100 tasks",
        POINT_QUERY | POINT_QUERY_BARE,
        closed_loop(tasks=100),
        databases.distant_postgres,
        answer=NAME,
    ),
    on_postgres(
        "fetchrow",
        "`pool.fetchrow`, each in a new task, 100 at once",
        ours_and_asyncpg(in_new_task(lambda pool: pool.fetchrow(POINT, ID))),
        closed_loop(tasks=100),
    ),
    on_postgres(
        "arrivals",
        "Point queries arriving at 2,000 a second",
        POINT_QUERY | POINT_QUERY_PSYCOPG,
        steady_arrivals(per_second=2000),
        figures=["p99", "client_cpu", "server_cpu"],
        answer=NAME,
    ),
    on_postgres(
        "transaction",
        "One-statement transaction, 100 tasks",
        TRANSACTION | {PSYCOPG: using(pools.open_psycopg, transaction_psycopg)},
        closed_loop(tasks=100),
        answer=NAME,
        headline=ASYNCPG,
    ),
    on_postgres(
        "transaction-2ms",
        "One-statement transaction over 2 ms, 100 tasks",
        TRANSACTION,
        closed_loop(tasks=100),
        databases.distant_postgres,
        answer=NAME,
    ),
    on_postgres(
        "transaction-settings",
        "Transaction with a setting, 100 tasks",
        ours_and_asyncpg(tenant_transaction, tenant_transaction_asyncpg),
        closed_loop(tasks=100),
        answer="7",
    ),
    on_postgres(
        "large-result",
        "`pool.fetch` of 100,000 rows, 1 task",
        ours_and_asyncpg(fetch_all_items),
        closed_loop(tasks=1),
        answer=databases.ITEMS,
    ),
    on_postgres(
        "open-close",
        "Open a pool, fill it and close it",
        {
            ASYNCPOOL: open_fill_and_close(pools.open_asyncpool, "acquire"),
            ASYNCPG: open_fill_and_close(pools.open_asyncpg, "acquire"),
            PSYCOPG: open_fill_and_close(pools.open_psycopg, "connection"),
        },
        closed_loop(tasks=1),
    ),
]
