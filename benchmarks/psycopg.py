"""asyncpool on psycopg, beside psycopg_pool, which never resets the session.

So reset="transaction" is like for like, and the default shows what the full reset costs.
"""

from . import databases, pools
from .loads import closed_loop
from .pools import PSYCOPG, ROLLBACK_ONLY
from .postgres import ID, NAME, POINT_PSYCOPG, point_query_psycopg
from .scenario import ASYNCPOOL, Scenario, using, with_tasks


def open_ours(url, autocommit, **options):
    url = url.replace("postgresql:", "postgresql+psycopg:", 1)
    return pools.open_asyncpool(url, connect_args={"autocommit": autocommit}, **options)


async def read(pool):
    async with pool.acquire() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


async def read_and_commit(pool):
    async with pool.transaction() as conn:
        cursor = await conn.execute(POINT_PSYCOPG, (ID,))
        return (await cursor.fetchone())[0]


async def read_on_reader(pool):
    return await pool.reader().fetchval(POINT_PSYCOPG, ID)


def compare(name, title, tasks, ours=read, *, autocommit=False, like_for_like=False, **rest):
    contenders = {
        ASYNCPOOL: using(open_ours, ours, autocommit=autocommit),
        # Outside autocommit, psycopg_pool commits at the end of the block.
        PSYCOPG: using(pools.open_psycopg, point_query_psycopg, autocommit=autocommit),
    }
    if like_for_like:
        contenders[ROLLBACK_ONLY] = using(
            open_ours, ours, autocommit=autocommit, reset="transaction"
        )
    title, load = with_tasks(f"psycopg {title}", tasks), closed_loop(tasks)
    return Scenario(
        f"{name}-{tasks}", title, contenders, load, databases.postgres, answer=NAME, **rest
    )


SCENARIOS = [
    compare("point", "point query", 1),
    compare("point", "point query", 100, headline=PSYCOPG),
    compare("autocommit", "point query in autocommit", 100, autocommit=True, like_for_like=True),
    compare("transaction", "one-statement transaction", 100, read_and_commit),
    compare("reader", "`reader().fetchval` in autocommit", 100, read_on_reader, autocommit=True),
]
