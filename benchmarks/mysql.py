"""asyncpool on asyncmy, beside asyncmy's own pool, which never resets the session.

So reset="transaction" is like for like, and the default shows what the full reset costs.
"""

from urllib.parse import urlsplit

import asyncmy

from . import databases, pools
from .loads import closed_loop
from .pools import ROLLBACK_ONLY
from .postgres import ID, NAME
from .scenario import ASYNCPOOL, Scenario, using, with_tasks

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


async def read_on_reader(pool):
    return await pool.reader().fetchval(POINT, ID)


def on_a_lease(request, autocommit):
    return {
        ASYNCPOOL: using(open_ours, request, autocommit=autocommit),
        ROLLBACK_ONLY: using(open_ours, request, autocommit=autocommit, reset="transaction"),
        ASYNCMY: using(open_theirs, request, autocommit=autocommit),
    }


def compare(name, title, tasks, contenders, database=databases.mariadb, **rest):
    title = with_tasks(f"MySQL {title}", tasks)
    return Scenario(name, title, contenders, closed_loop(tasks), database, answer=NAME, **rest)


# Every request ends outside a transaction, or asyncmy's pool would close the connection.
AUTOCOMMIT = on_a_lease(read, autocommit=True)
READER = {
    ASYNCPOOL: using(open_ours, read_on_reader, autocommit=True),
    ASYNCMY: AUTOCOMMIT[ASYNCMY],
}

SCENARIOS = [
    Scenario(
        "acquire",
        with_tasks("MySQL acquire and release, with no query and so no reset", 1),
        {
            ASYNCPOOL: using(open_ours, borrow, autocommit=True),
            ASYNCMY: using(open_theirs, borrow, autocommit=True),
        },
        closed_loop(1),
        databases.mariadb,
    ),
    compare("autocommit-100", "point query in autocommit", 100, AUTOCOMMIT, headline=ASYNCMY),
    compare(
        "autocommit-2ms",
        "point query in autocommit over 2 ms",
        100,
        AUTOCOMMIT,
        databases.distant_mariadb,
    ),
    compare("commit-100", "point query and commit", 100, on_a_lease(read_and_commit, False)),
    compare("reader-100", "`reader().fetchval` in autocommit", 100, READER),
]
