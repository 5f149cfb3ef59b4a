"""`pool.reader()` on asyncpg, beside the quickest way that each peer has to read one row."""

import itertools
import random

from . import databases, pools
from .loads import closed_loop
from .pools import ASYNCPG, ASYNCPG_NO_RESET, PSQLPY, PSYCOPG
from .postgres import (
    ID,
    NAME,
    POINT,
    TENANT,
    on_postgres,
    point_query_psycopg,
    tenant_transaction_asyncpg,
)
from .scenario import ASYNCPOOL, using

OUR_FETCH = "our pool.fetch"
SLOW = "select name from items, pg_sleep(0.01) where id = $1"
LARGE = "select id, name from items where id <= $1"
LARGE_ROWS = 5000


async def read(pool):
    return (await pool.reader().fetchrow(POINT, ID))[0]


async def read_asyncpg(pool):
    return (await pool.fetchrow(POINT, ID))[0]


async def read_psqlpy(pool):
    async with pool.acquire() as conn:
        return await conn.fetch_val(POINT, [ID])


async def read_as_tenant(pool):
    return await pool.reader(settings=TENANT).fetchval("select current_setting('app.tenant')")


def quick_and_slow(source):
    """One read in 20 is slow, in an order that is irregular and the same for everyone."""
    statements = itertools.cycle(random.Random(0).sample([POINT] * 950 + [SLOW] * 50, 1000))

    async def request(pool):
        return (await source(pool).fetch(next(statements), ID))[0][0]

    return request


def large(source):
    async def request(pool):
        return len(await source(pool).fetch(LARGE, LARGE_ROWS))

    return request


def against_fetch(make_request):
    return {
        ASYNCPOOL: using(pools.open_asyncpool, make_request(lambda pool: pool.reader())),
        OUR_FETCH: using(pools.open_asyncpool, make_request(lambda pool: pool)),
    }


FETCHROW = {
    ASYNCPOOL: using(pools.open_asyncpool, read),
    ASYNCPG: using(pools.open_asyncpg, read_asyncpg),
    ASYNCPG_NO_RESET: using(pools.open_asyncpg_without_reset, read_asyncpg),
    PSYCOPG: using(pools.open_psycopg, point_query_psycopg),
    PSQLPY: using(pools.open_psqlpy, read_psqlpy),
}

SCENARIOS = [
    on_postgres(
        "fetchrow-1", "`reader().fetchrow`, 1 task", FETCHROW, closed_loop(tasks=1), answer=NAME
    ),
    on_postgres(
        "fetchrow-100",
        "`reader().fetchrow`, 100 tasks",
        FETCHROW,
        closed_loop(tasks=100),
        answer=NAME,
        headline=ASYNCPG,
    ),
    on_postgres(
        "fetchrow-2ms",
        "`reader().fetchrow` over 2 ms, 100 tasks",
        FETCHROW | {"asyncpool, max_size=2": using(pools.open_asyncpool, read, size=2)},
        closed_loop(tasks=100),
        databases.distant_postgres,
        answer=NAME,
        headline=ASYNCPG,
    ),
    on_postgres(
        "settings",
        "A read with a setting of its own, 100 tasks",
        {
            ASYNCPOOL: using(pools.open_asyncpool, read_as_tenant),
            ASYNCPG: using(pools.open_asyncpg, tenant_transaction_asyncpg),
        },
        closed_loop(tasks=100),
        answer="7",
    ),
    on_postgres(
        "mixed",
        "Reads of which one in 20 takes 10 ms, 100 tasks",
        against_fetch(quick_and_slow),
        closed_loop(tasks=100, latency_share=1),
        figures=["rate", "p99"],
        answer=NAME,
    ),
    on_postgres(
        "large",
        f"Reads of {LARGE_ROWS:,} rows, 20 tasks",
        against_fetch(large),
        closed_loop(tasks=20, latency_share=1),
        figures=["rate", "p99"],
        answer=LARGE_ROWS,
    ),
]
