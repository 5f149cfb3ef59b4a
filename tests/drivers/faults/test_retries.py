"""`pool.run_transaction` under conflicts and lost connections."""

import asyncio
import contextlib

import pytest

from tests.drivers.conformance.database import INSERT
from tests.drivers.conformance.drivers import POSTGRES, SERVERS, on
from tests.rig.waiting import block_until, eventually


async def test_twenty_serializable_increments_of_one_row_all_succeed(driver, db):
    pool = await db.open()
    await pool.execute(db.insert, 1, "0")

    async def increment(conn):
        count = int(await driver.value(conn, "select name from items")) + 1
        await driver.rows(conn, "update items set name = ?", str(count))
        return count

    runs = [pool.run_transaction(increment, isolation="serializable") for _ in range(20)]
    assert sorted(await asyncio.gather(*runs)) == list(range(1, 21))


async def test_a_deadlock_inside_a_joined_block_repeats_the_whole_work(driver, db):
    settings = {"deadlock_timeout": "20ms"} if driver.family == "postgres" else {}
    pool = await db.open(max_size=2, settings=settings)
    await pool.executemany(db.insert, [(1, ""), (2, "")])
    both_have_one, attempts = asyncio.Barrier(2), []

    def in_order(first, second):
        async def work(conn):
            attempts.append(first)
            update = "update items set name = concat(name, 'x') where id = ?"
            await driver.rows(conn, update, first)
            if attempts.count(first) == 1:
                await both_have_one.wait()
            async with pool.transaction(join=True):
                await driver.rows(conn, update, second)

        return pool.run_transaction(work)

    await asyncio.gather(in_order(1, 2), in_order(2, 1))
    assert len(attempts) > 2 and db.outside("select name from items") == [("xx",), ("xx",)]


@pytest.mark.parametrize("when", ["before a statement", "caught", "just before COMMIT"])
async def test_a_connection_lost_before_commit_is_repeated(driver, db, pool, when):
    attempts = []

    async def work(conn):
        attempts.append(conn)
        await driver.rows(conn, INSERT, len(attempts), "a")
        if len(attempts) == 1:
            db.kill_sessions()
            # The kernel has the hang-up, but the loop has not run since.
            raw = pool.lease_of(conn).conn
            block_until(lambda: pool.connector.is_closed(raw), "the hang-up")
            if when != "just before COMMIT":
                with contextlib.suppress(Exception if when == "caught" else ()):
                    await driver.rows(conn, "select 1")

    await pool.run_transaction(work)
    assert await db.committed(pool) == [2]


@pytest.mark.parametrize("sender", ["the pool", "the work"])
async def test_a_commit_whose_answer_is_lost_is_never_repeated(driver, db, link, sender):
    pool = await db.open(link.url, max_size=1)
    attempts, is_committing = [], asyncio.Event()

    async def work(conn):
        attempts.append(conn)
        await driver.rows(conn, INSERT, len(attempts), "a")
        link.black_hole_existing()
        is_committing.set()
        if sender == "the work":
            await driver.commit(conn)

    run = asyncio.create_task(pool.run_transaction(work))
    await is_committing.wait()
    await eventually(lambda: pool.lease_of(attempts[0]).in_flight)
    link.drop_all()
    with pytest.raises((driver.error, OSError)):
        await run
    assert len(attempts) == 1


@on(POSTGRES)
async def test_work_that_has_committed_a_part_is_never_repeated(driver, db, pool):
    async def work(conn):
        await conn.execute("insert into items values (1, 'a'); commit")
        await conn.execute("do $$ begin raise serialization_failure; end $$")

    with pytest.raises(driver.error) as caught:
        await pool.run_transaction(work)
    assert caught.value.sqlstate == "40001"


@on(SERVERS[-1:])
@pytest.mark.parametrize(
    ("sql", "commits"),
    [
        ("COMMIT", True),
        ("commit and chain", True),
        ("start transaction", True),
        ("create table other (n int)", True),
        ("call commits()", True),
        ("create temporary table other (n int)", False),
        ("select 'commit'", False),
    ],
)
async def test_work_that_mysql_has_committed_is_never_repeated(driver, db, pool, sql, commits):
    db.outside("drop table if exists other")
    db.outside("drop procedure if exists commits")
    db.outside("create procedure commits() commit")
    attempts = []

    async def work(conn):
        attempts.append(conn)
        await conn.begin()  # with nothing before it to commit
        await driver.rows(conn, INSERT, len(attempts), "a")
        if len(attempts) == 1:
            await driver.rows(conn, sql)
            db.kill_sessions()
            await driver.rows(conn, "select 1")

    with pytest.raises(driver.error) if commits else contextlib.nullcontext():
        await pool.run_transaction(work)
    assert await db.committed(pool) == [1 if commits else 2]


@on(SERVERS[-1:])
@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("join", [False, True])
async def test_a_mysql_deadlock_is_not_taken_for_a_commit(driver, db, autocommit, join):
    pool = await db.open(max_size=2, connect_args={"autocommit": autocommit})
    await pool.executemany(db.insert, [(1, ""), (2, "")])
    both_have_one, attempts = asyncio.Barrier(2), []

    async def work(conn, first, second):
        attempts.append(first)
        update = "update items set name = concat(name, 'x') where id = ?"
        await driver.rows(conn, update, first)
        if attempts.count(first) == 1:
            await both_have_one.wait()
        try:
            async with pool.transaction(join=True) if join else contextlib.nullcontext():
                await driver.rows(conn, update, second)
        except driver.error:
            with contextlib.suppress(driver.error):
                await conn.rollback()
            raise

    await asyncio.gather(
        pool.run_transaction(lambda conn: work(conn, 1, 2)),
        pool.run_transaction(lambda conn: work(conn, 2, 1)),
    )
    assert db.outside("select name from items") == [("xx",), ("xx",)]
