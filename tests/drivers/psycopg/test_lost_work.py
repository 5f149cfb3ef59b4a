"""A block that ends normally has committed its work, or raises."""

import asyncio
import contextlib

import psycopg
import pytest

from asyncpool import UncommittedWork

from .test_interface import INSERT, ids

SLOW = "insert into items select %s from pg_sleep(60)"


async def slow_statement(conn):
    await conn.execute(SLOW, [2])


async def slow_batch(conn):
    await conn.cursor().executemany(SLOW, [[2], [3]])


async def slow_pipeline(conn):
    async with conn.pipeline():
        await conn.execute(SLOW, [2])


async def slow_stream(conn):
    async for _ in conn.cursor().stream("select pg_sleep(60)"):
        pass


async def slow_copy(conn):
    async with conn.cursor().copy("copy items from stdin") as copy:
        await copy.write_row([2])
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def own_block(pool):
    async with pool.acquire() as conn, conn.transaction():
        yield conn


@contextlib.asynccontextmanager
async def connection_block(pool):
    async with pool.acquire() as conn, conn:
        yield conn


@pytest.mark.parametrize(
    "slow", [slow_statement, slow_batch, slow_pipeline, slow_stream, slow_copy]
)
@pytest.mark.parametrize("block", [lambda pool: pool.transaction(), own_block, connection_block])
async def test_a_caught_timeout_is_no_success(open_pool, block, slow):
    pool = await open_pool(validation_timeout=10)
    with pytest.raises(UncommittedWork):
        async with block(pool) as conn:
            await conn.execute(INSERT, [1])
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.02):
                    await slow(conn)
    assert (await ids(pool), pool.stats().connects) == ([], 1)


async def test_a_connection_lost_while_listening_is_no_success(postgres, url, pool):
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.execute(INSERT, [1])
            postgres.terminate_backends(url)
            with pytest.raises(psycopg.OperationalError):
                await anext(conn.notifies())


@pytest.mark.parametrize("has_begun", [False, True])
async def test_a_lost_connection_fails_a_block_only_with_work_to_commit(open_pool, has_begun):
    pool = await open_pool(connect_args={"autocommit": True})
    with pytest.raises(psycopg.OperationalError) if has_begun else contextlib.nullcontext():
        async with connection_block(pool) as conn:
            await conn.execute(("begin; " if has_begun else "") + "insert into items values (1)")
            with pytest.raises(psycopg.OperationalError):
                await conn.execute("select pg_terminate_backend(pg_backend_pid())")
    assert await ids(pool) == ([] if has_begun else [1])


async def test_an_error_caught_in_a_pipeline_is_no_success(pool):
    with pytest.raises(UncommittedWork):
        async with pool.transaction() as conn, conn.pipeline() as pipeline:
            with pytest.raises(psycopg.IntegrityError):
                await conn.cursor().executemany(INSERT, [[1], [1]])
                await pipeline.sync()
    assert await ids(pool) == []


@pytest.mark.parametrize("count", [3, 5000])
async def test_a_batch_after_a_migration_commits_every_row_or_raises(postgres, url, pool, count):
    sql = "insert into items (id) values (%s) returning *"
    await pool.executemany(sql, [[-1]])
    postgres.sql("alter table items add name text", database=url)
    try:
        await pool.executemany(sql, ([n] for n in range(count)))
    except psycopg.errors.FeatureNotSupported:
        assert await ids(pool) == [-1]
        await pool.executemany(sql, ([n] for n in range(count)))
    assert await ids(pool) == list(range(-1, count))


@pytest.mark.parametrize("cursor", [psycopg.AsyncCursor, psycopg.AsyncClientCursor])
@pytest.mark.parametrize(
    "statement",
    [
        "notify jobs",
        "/* trace */ select 1; NOTIFY jobs, 'x'",
        "select pg_notify('jobs', 'x')",
        "do $$ begin notify jobs; end $$",
    ],
)
async def test_a_notification_left_uncommitted_is_reported(open_pool, cursor, statement):
    pool = await open_pool(connect_args={"cursor_factory": cursor})
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.execute(statement)
    async with pool.acquire() as conn:
        await conn.execute(statement)
        await conn.commit()
        await conn.execute("select notify from (select 'notify me' as notify) t order by notify")
        await conn.execute("update items set id = 1")


@pytest.fixture
def add_foreign_table(postgres, url):
    yield lambda: postgres.sql(
        f"""
        create extension postgres_fdw;
        create server here foreign data wrapper postgres_fdw
            options (host '127.0.0.1', port '{postgres.port}', dbname '{url.rpartition("/")[2]}');
        create user mapping for public server here options (user 'postgres');
        create foreign table remote (id int) server here options (table_name 'items')
        """,
        database=url,
    )
    postgres.sql("drop extension postgres_fdw cascade", database=url)


@pytest.mark.parametrize(
    ("statement", "is_new"),
    [
        ("insert into remote values (1)", True),
        ("with made as (insert into remote values (1) returning id) select * from made", False),
    ],
)
async def test_a_write_to_a_foreign_table_left_uncommitted_is_reported(
    open_pool, add_foreign_table, statement, is_new
):
    if not is_new:
        add_foreign_table()
    pool = await open_pool()
    if is_new:
        add_foreign_table()
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.execute(statement)
    async with pool.acquire() as conn:
        assert await (await conn.execute("select * from remote")).fetchall() == []


async def test_a_stream_may_follow_a_batch_that_timed_out(open_pool):
    pool = await open_pool(connect_args={"autocommit": True}, validation_timeout=10)
    async with pool.acquire() as conn:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02):
                await slow_batch(conn)
        assert [row async for row in conn.cursor().stream("select 1")] == [(1,)]


async def test_a_batch_raises_its_first_error(pool):
    for _ in range(30):
        with pytest.raises(psycopg.errors.UniqueViolation):
            await pool.executemany(INSERT, [[1], [1], *([n] for n in range(2, 12))])
    assert await ids(pool) == []


async def test_a_named_cursor_may_follow_a_batch_that_timed_out(open_pool):
    pool = await open_pool(connect_args={"autocommit": True}, validation_timeout=10)
    async with pool.acquire() as conn:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.02):
                await slow_batch(conn)
        async with conn.cursor("named", withhold=True) as cursor:
            assert await (await cursor.execute("select 1")).fetchall() == [(1,)]
