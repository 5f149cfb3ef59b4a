"""A statement that is sent behind a reset runs in a clean session, once, or not at all."""

import asyncio
from urllib.parse import urlsplit

import asyncmy
import pytest
from asyncmy import errors
from asyncmy.constants import COMMAND

from asyncpool.drivers.asyncmy.baseline import packet
from asyncpool.drivers.asyncmy.session import session_of
from tests.drivers.conformance.drivers import Asyncmy
from tests.rig.waiting import block_until

rows = Asyncmy("asyncmy").rows
LOG = "create table log (place varchar(200))"
NOTE = "insert into {}.log values (concat_ws('/', database(), current_role(), @a, @@time_zone))"


@pytest.fixture(params=["mariadb_url", "ordinary_url"])
def any_url(request):
    """MariaDB in plain text, and Oracle's MySQL over TLS."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def server(request, any_url):
    is_oracle = request.node.callspec.params["any_url"] == "ordinary_url"
    return request.getfixturevalue("oracle" if is_oracle else "mariadb")


@pytest.fixture
def open_autocommit(open_pool, any_url):
    async def open_autocommit(url=any_url, connect_args=(), **options):
        return await open_pool(url, connect_args=dict(connect_args, autocommit=True), **options)

    return open_autocommit


async def keep_busy(pool, sql):
    """Once a borrower has come before the reset's replies, the next is not made to wait."""
    for _ in range(2):
        await pool.execute(sql)


async def test_a_statement_does_not_wait_for_the_reset(open_autocommit, server, any_url):
    server.sql(LOG, database=any_url)
    pool = await open_autocommit(settings={"time_zone": "+03:00"})

    async def on_a_lease(sql):
        async with pool.acquire() as conn:
            await rows(conn, sql)

    def log():
        return server.sql("select * from log", database=any_url)

    for run in (pool.execute, on_a_lease):
        server.sql("delete from log", database=any_url)
        await keep_busy(pool, "set time_zone = '+09:00'")
        statement = asyncio.create_task(run("insert into log values (@@time_zone)"))
        await asyncio.sleep(0)  # it starts, and the loop reads nothing yet
        block_until(log, "the statement to run")
        await statement
        assert log() == [("+03:00",)]


async def announce_another_id(conn):
    session_of(conn).conn.server_thread_id = (0,)  # as a proxy's greeting does


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": announce_another_id},
        {"settings": {"wait_timeout": 99_999}},
        {"settings": {"character_set_client": "latin1"}},
        {"connect_args": {"local_infile": True}},
        {"stall_timeout": None},
        {"pipelining": False},
    ],
)
async def test_where_the_set_is_not_held_back(open_pool, options):
    pool = await open_pool(**options)
    await keep_busy(pool, "do 1")
    async with pool.acquire() as conn:
        assert bool(session_of(conn).reset._unsent) == (not options)


async def test_locks_are_freed_though_the_loop_stops(open_autocommit, server):
    pool = await open_autocommit()
    await keep_busy(pool, "do get_lock('busy', 0)")
    block_until(lambda: server.sql("select is_free_lock('busy')") == [(1,)], "the lock")


@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize("fault", ["database", "role", "refused reset"])
async def test_nothing_runs_behind_a_failure(open_autocommit, server, any_url, fault, is_cancelled):
    server.sql(LOG, database=any_url)
    server.sql("create role if not exists elevated")
    pool = await open_autocommit(settings={"time_zone": "+03:00"})
    name, user = await pool.fetchrow("select database(), current_user()")
    server.sql("grant elevated to '{}'@'{}'".format(*user.split("@")))
    await pool.execute(note := NOTE.format(name))
    async with pool.acquire() as conn:
        await rows(conn, "set @a = 1, time_zone = '+09:00'")
        if fault == "refused reset":  # which no server does on request
            session_of(conn).reset._baseline.quick[0] = packet(COMMAND.COM_INIT_DB, b"missing")
        else:
            await rows(conn, "set role elevated" if fault == "role" else "use information_schema")
    async with pool.acquire() as conn:
        if is_cancelled:
            statement = asyncio.create_task(rows(conn, note))
            await asyncio.sleep(0)
            statement.cancel()
            with pytest.raises(asyncio.CancelledError):
                await statement
        await rows(conn, note)
    first, second = await pool.fetch("select * from log")
    assert first == second
    assert pool.stats().connects == 1


async def test_a_baseline_that_cannot_be_restored_fails_the_statement(
    open_autocommit, server, any_url
):
    server.sql(LOG, database=any_url)
    server.sql("create role if not exists brief")
    user = await (await open_autocommit()).fetchval("select current_user()")
    server.sql("grant brief to '{}'@'{}'".format(*user.split("@")))
    pool = await open_autocommit(connect_args={"init_command": "set role brief"})
    async with pool.acquire() as conn:
        await rows(conn, "set role none")
        server.sql("drop role brief")
    with pytest.raises(errors.Error, match="brief"):
        await pool.execute("insert into log values (1)")
    assert server.sql("select * from log", database=any_url) == []


STATEMENTS = [
    *(
        "",
        " ;\n",
        "; select 1",
        "-- nothing",
        "/* nothing */;",
        "\n\nselect\n1,\nfrom",
        "select 1;",
    ),
    *("select 1; select 2", "select 1; oops", "do 1 / 0", "show warnings", "select row_count()"),
    *("select '\\' as \"a b\"", "select 1 || 2, count (*)", "select 1 as à", "/*!select 5*/"),
    "select info from information_schema.processlist where id = connection_id()",
    f"select length('{'x' * 20_000}')",
    f"select length('{'x' * 2**20}')",
]


async def outcome(conn, sql):
    results = []
    try:
        async with conn.cursor() as cursor:
            while await (cursor.nextset() if results else cursor.execute(sql)) is not None:
                results.append((cursor.description, cursor.rowcount, await cursor.fetchall()))
    except errors.Error as error:
        results.append(error.args)
    return results


@pytest.mark.parametrize("charset", ["utf8mb4", "latin1"])
async def test_statements_mean_what_they_do_alone(open_autocommit, relay, any_url, charset):
    link = relay(any_url)
    arguments = {"init_command": "set sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES'", "charset": charset}
    pool = await open_autocommit(link.url, arguments)
    url = urlsplit(any_url)
    arguments |= {"host": url.hostname, "port": url.port, "database": url.path[1:]}
    arguments |= {"user": url.username, "password": url.password or "", "autocommit": True}
    link.split_replies(9)
    for sql in STATEMENTS:
        async with asyncmy.connect(**arguments) as bare:
            expected = await outcome(bare, sql)
        await keep_busy(pool, "do 1")
        async with pool.acquire() as conn:
            assert await outcome(conn, sql) == expected, sql[:80]
