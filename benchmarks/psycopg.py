"""asyncpool on psycopg, beside psycopg_pool, which never resets the session.

So reset="transaction" is like for like, and the default shows what the full reset costs.
"""

import contextlib

import psycopg_pool

from . import databases, pools
from .loads import closed_loop
from .pools import PSYCOPG
from .postgres import ID, NAME, POINT_PSYCOPG, ROLLBACK_ONLY
from .scenario import ASYNCPOOL, Scenario, Target, using


def open_ours(url, autocommit, **options):
    url = url.replace("postgresql:", "postgresql+psycopg:", 1)
    return pools.open_asyncpool(url, connect_args={"autocommit": autocommit}, **options)


@contextlib.asynccontextmanager
async def open_theirs(url, autocommit):
    options = {"min_size": pools.SIZE, "kwargs": {"autocommit": autocommit}, "open": False}
    async with psycopg_pool.AsyncConnectionPool(url, **options) as pool:
        await pool.wait()
        yield pool


async def borrow(pool):
    async with pool.acquire():
        pass


async def borrow_theirs(pool):
    async with pool.connection():
        pass


async def read(pool):
    async with pool.acquire() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


async def read_and_commit(pool):
    async with pool.transaction() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


async def read_theirs(pool):
    """psycopg_pool commits at the end of the block."""
    async with pool.connection() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


def compare(name, title, tasks, ours, theirs, *, autocommit=False, factor=1, **rest):
    contenders = {
        ASYNCPOOL: using(open_ours, ours, autocommit=autocommit),
        ROLLBACK_ONLY: using(open_ours, ours, autocommit=autocommit, reset="transaction"),
        PSYCOPG: using(open_theirs, theirs, autocommit=autocommit),
    }
    targets = [Target(factor, PSYCOPG, subject=ROLLBACK_ONLY), Target(None, PSYCOPG)]
    title = f"psycopg: {title}, {tasks} task{'s' * (tasks > 1)}"
    return Scenario(
        name, title, contenders, closed_loop(tasks), databases.postgres, targets, **rest
    )


def query(name, title, tasks, ours=read, **rest):
    return compare(f"{name}-{tasks}", title, tasks, ours, read_theirs, answer=NAME, **rest)


SCENARIOS = [
    compare("acquire", "acquire and release", 1, borrow, borrow_theirs, factor=2),
    query("autocommit", "point query in autocommit", 1, autocommit=True),
    query("autocommit", "point query in autocommit", 100, autocommit=True),
    query("point", "point query with the driver's defaults", 1),
    query("point", "point query with the driver's defaults", 100),
    query("transaction", "transaction with one query", 100, read_and_commit),
]
