"""asyncpool on asyncmy, beside asyncmy's own pool, which never resets the session.

So reset="transaction" is like for like, and the default shows what the full reset costs.
"""

from urllib.parse import urlsplit

import asyncmy

from . import databases, pools
from .loads import closed_loop
from .postgres import ID, NAME, ROLLBACK_ONLY, in_new_task
from .scenario import ASYNCPOOL, Scenario, Target, using

ASYNCMY = "asyncmy.Pool"
POINT = "select name from items where id = %s"


def open_ours(url, autocommit, **options):
    return pools.open_asyncpool(url, connect_args={"autocommit": autocommit}, **options)


def open_theirs(url, autocommit):
    parts = urlsplit(url)
    address = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
    size = {"minsize": pools.SIZE, "maxsize": pools.SIZE}
    return asyncmy.create_pool(user=parts.username, autocommit=autocommit, **address, **size)


async def borrow(pool):
    async with pool.acquire():
        pass


async def read(pool):
    async with pool.acquire() as conn, conn.cursor() as cursor:
        await cursor.execute(POINT, (ID,))
        return (await cursor.fetchone())[0]


async def read_and_commit(pool):
    async with pool.acquire() as conn, conn.cursor() as cursor:
        await cursor.execute(POINT, (ID,))
        row = await cursor.fetchone()
        await conn.commit()
        return row[0]


def compare(name, title, tasks, request, *, autocommit=False, factor=1, **rest):
    contenders = {
        ASYNCPOOL: using(open_ours, request, autocommit=autocommit),
        ROLLBACK_ONLY: using(open_ours, request, autocommit=autocommit, reset="transaction"),
        ASYNCMY: using(open_theirs, request, autocommit=autocommit),
    }
    targets = [Target(factor, ASYNCMY, subject=ROLLBACK_ONLY), Target(None, ASYNCMY)]
    title = f"MariaDB: {title}, {tasks} task{'s' * (tasks > 1)}"
    return Scenario(name, title, contenders, closed_loop(tasks), databases.mariadb, targets, **rest)


def query(name, title, tasks, request=read, **rest):
    return compare(f"{name}-{tasks}", title, tasks, request, answer=NAME, **rest)


SCENARIOS = [
    compare("acquire", "acquire and release", 1, borrow, factor=2),
    query("autocommit", "point query in autocommit", 1, autocommit=True),
    query("autocommit", "point query in autocommit", 100, autocommit=True),
    query("web", "the same, a new task for each request", 100, in_new_task(read), autocommit=True),
    query("commit", "point query and commit", 100, read_and_commit),
    # asyncmy's pool closes a connection that comes back in a transaction.
    query("point", "point query with the driver's defaults", 100),
]
