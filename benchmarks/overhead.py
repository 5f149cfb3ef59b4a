"""What a lease costs when it does no work."""

from asyncio import sleep

from . import databases, pools
from .loads import closed_loop
from .pools import ASYNCIO_CONNECTION_POOL, ASYNCPG, ASYNCPG_NO_RESET, PSYCOPG, SQLALCHEMY
from .scenario import ASYNCPOOL, Scenario, Target, using

_POSTGRES_POOLS = {
    ASYNCPOOL: (pools.open_asyncpool, "acquire"),
    ASYNCPG: (pools.open_asyncpg, "acquire"),
    ASYNCPG_NO_RESET: (pools.open_asyncpg_without_reset, "acquire"),
    PSYCOPG: (pools.open_psycopg, "connection"),
    SQLALCHEMY: (pools.open_sqlalchemy, "connect"),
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
        "Acquire and release, 1 task",
        database=databases.postgres,
        contenders=_contenders(_POSTGRES_POOLS, _borrow),
        load=closed_loop(tasks=1),
        targets=[Target(4, PSYCOPG)],
        headline=True,
    ),
    Scenario(
        "lease-100",
        "Acquire, yield and release, 100 tasks",
        database=databases.postgres,
        contenders=_contenders(_POSTGRES_POOLS, _borrow_and_yield),
        load=closed_loop(tasks=100),
        targets=[Target(3, [ASYNCPG, ASYNCPG_NO_RESET, PSYCOPG, SQLALCHEMY])],
        headline=True,
    ),
    Scenario(
        "null-1",
        "Null connections, 1 task",
        contenders=_contenders(_NULL_POOLS, _borrow),
        load=closed_loop(tasks=1),
        targets=[Target(1.5, ASYNCIO_CONNECTION_POOL)],
    ),
    *(
        Scenario(
            f"null-{tasks}",
            f"Null connections with one yield, {tasks:,} tasks",
            contenders=_contenders(_NULL_POOLS, _borrow_and_yield),
            load=closed_loop(tasks),
            targets=[Target(1, ASYNCIO_CONNECTION_POOL)],
        )
        for tasks in (100, 10_000)
    ),
]
