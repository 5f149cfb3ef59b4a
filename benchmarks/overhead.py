"""What a lease costs when it does no work."""

from asyncio import sleep

from . import databases, pools
from .loads import closed_loop
from .pools import ASYNCIO_CONNECTION_POOL, ASYNCPG, ASYNCPG_NO_RESET, PSYCOPG
from .scenario import ASYNCPOOL, Scenario, using

_POSTGRES_POOLS = {
    ASYNCPOOL: (pools.open_asyncpool, "acquire"),
    ASYNCPG: (pools.open_asyncpg, "acquire"),
    ASYNCPG_NO_RESET: (pools.open_asyncpg_without_reset, "acquire"),
    PSYCOPG: (pools.open_psycopg, "connection"),
}
_NULL_POOLS = {
    ASYNCPOOL: (pools.open_null_asyncpool, "acquire"),
    ASYNCIO_CONNECTION_POOL: (pools.open_null_asyncio_connection_pool, "get_connection"),
}


async def _borrow(acquire):
    async with acquire():
        pass


async def _borrow_and_yield(acquire):
    async with acquire():
        await sleep(0)


def _contenders(table, request):
    return {
        name: using(pools.open_acquirer, request, open_pool=open_pool, method=method)
        for name, (open_pool, method) in table.items()
    }


SCENARIOS = [
    Scenario(
        "lease-1",
        "Acquire and release with no query, so nothing to reset, 1 task",
        database=databases.postgres,
        contenders=_contenders(_POSTGRES_POOLS, _borrow),
        load=closed_loop(tasks=1),
        headline=PSYCOPG,
    ),
    Scenario(
        "lease-100",
        "Acquire, yield and release with no query, 100 tasks",
        database=databases.postgres,
        contenders=_contenders(_POSTGRES_POOLS, _borrow_and_yield),
        load=closed_loop(tasks=100),
    ),
    Scenario(
        "null-1",
        "Acquire and release with no database, 1 task",
        contenders=_contenders(_NULL_POOLS, _borrow),
        load=closed_loop(tasks=1),
    ),
    Scenario(
        "null-10000",
        "Acquire, yield and release with no database, 10,000 tasks",
        contenders=_contenders(_NULL_POOLS, _borrow_and_yield),
        load=closed_loop(tasks=10_000),
    ),
]
