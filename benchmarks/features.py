"""Retries, locks, notifications and groups, beside the same written by hand on asyncpg.Pool."""

import asyncio
import contextlib
import itertools

import asyncpg

import asyncpool

from . import pools
from .loads import closed_loop
from .pools import ASYNCPG
from .postgres import ID, NAME, POINT, on_postgres, ours_and_asyncpg, point_query_bare
from .scenario import ASYNCPOOL

NOTIFY = "select pg_notify($1, 'ready')"
TENANTS, TENANT_SIZE = range(5), 2


async def retried(pool):
    return await pool.run_transaction(point_query_bare, isolation="serializable")


async def retried_asyncpg(pool):
    while True:
        with contextlib.suppress(asyncpg.SerializationError):
            async with pool.acquire() as conn, conn.transaction(isolation="serializable"):
                return await point_query_bare(conn)


async def lock(pool):
    async with pool.lock("report"):
        pass


async def lock_asyncpg(pool):
    async with pool.acquire() as conn:  # the pool's reset frees the lock
        await conn.execute("select pg_advisory_lock($1)", 1)


@contextlib.asynccontextmanager
async def listening(url):
    async def request():
        await pool.fetchval(NOTIFY, "ours")
        return (await anext(notifications)).payload

    async with pools.open_asyncpool(url) as pool, pool.listen("ours") as notifications:
        yield request


@contextlib.asynccontextmanager
async def listening_asyncpg(url):
    payloads = asyncio.Queue()

    async def request():
        await pool.fetchval(NOTIFY, "theirs")
        return await payloads.get()

    def receive(conn, pid, channel, payload):
        payloads.put_nowait(payload)

    async with pools.open_asyncpg(url) as pool, pool.acquire() as conn:
        await conn.add_listener("theirs", receive)
        yield request
        await conn.remove_listener("theirs", receive)


def each_tenant_in_turn(pool_of):
    tenants = itertools.cycle(TENANTS)
    return lambda: pool_of[next(tenants)].fetchval(POINT, ID)


@contextlib.asynccontextmanager
async def group(url):
    async with asyncpool.PoolGroup(lambda tenant: url, max_size=TENANT_SIZE) as pool_of:
        yield each_tenant_in_turn(pool_of)


@contextlib.asynccontextmanager
async def group_asyncpg(url):
    async with contextlib.AsyncExitStack() as stack:
        yield each_tenant_in_turn(
            [await stack.enter_async_context(pools.open_asyncpg(url, TENANT_SIZE)) for _ in TENANTS]
        )


SCENARIOS = [
    on_postgres(
        "run-transaction",
        "`run_transaction` with no conflict, 100 tasks",
        ours_and_asyncpg(retried, retried_asyncpg),
        closed_loop(tasks=100),
        answer=NAME,
    ),
    on_postgres(
        "lock",
        "`lock`, taken and freed, 1 task",
        ours_and_asyncpg(lock, lock_asyncpg),
        closed_loop(tasks=1),
    ),
    on_postgres(
        "listen",
        "`listen`, a notification sent and received, 1 task",
        {ASYNCPOOL: listening, ASYNCPG: listening_asyncpg},
        closed_loop(tasks=1),
        answer="ready",
    ),
    on_postgres(
        "group",
        f"`PoolGroup`, point queries of {len(TENANTS)} tenants, 100 tasks",
        {ASYNCPOOL: group, ASYNCPG: group_asyncpg},
        closed_loop(tasks=100),
        answer=NAME,
    ),
]
