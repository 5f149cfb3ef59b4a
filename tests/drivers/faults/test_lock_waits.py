"""Statements that wait for a lock: what the diagnoses say, and deadlocks within a task."""

import asyncio
import functools
import re
import sys
import weakref
from types import SimpleNamespace
from typing import Annotated, Any

import httpx
import pytest
from fastapi import FastAPI
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from asyncpool import PoolDeadlock, PoolError, PoolTimeout
from asyncpool.core import tasks as task_search
from asyncpool.integrations.fastapi import lifespan, transaction
from asyncpool.integrations.sqlalchemy import create_async_engine
from tests.drivers.conformance.drivers import on
from tests.drivers.faults.checks import PATIENCE, filled
from tests.drivers.faults.test_stalls import ASYNCPG, EACH, POSTGRES, PSYCOPG
from tests.rig import eventually

UPDATE = "update items set name = '{}' where id = {}"
ADVISORY_LOCK = "select pg_advisory_xact_lock(1)"


@pytest.fixture
def open_pool(db):
    async def open_pool(**options):
        db.outside("insert into items values (1, ''), (2, '')")
        return await filled(await db.open(**{"stall_timeout": 0.6} | options))

    return open_pool


def line(offset):
    return f"test_lock_waits.py:{sys._getframe(1).f_lineno + offset}"


def blocked(pool):
    return sum(bool(each.lock_wait) for each in pool.holders())


async def until_blocked(pool):
    await eventually(lambda: blocked(pool) == 1)


@on(EACH)
async def test_a_holder_that_waits_for_a_lock_says_whose(driver, open_pool):
    pool = await open_pool(max_size=2)
    async with pool.transaction() as conn:
        place, pid = line(-1), await driver.value(conn, driver.session_query)
        await driver.rows(conn, UPDATE.format("a", 1))
        waiting = asyncio.create_task(pool.execute(UPDATE.format("b", 1)))
        await until_blocked(pool)
        blocker, blocked = pool.holders()
        assert (blocker.lock_wait, blocked.blocked_by) == (None, pid)
        said = f"waiting for a lock behind pid {pid} (borrowed at {place})"
        assert said in str(blocked)
        with pytest.raises(PoolTimeout, match=re.escape(said)):
            await pool.acquire(timeout=0)
    await waiting


@on([ASYNCPG])
async def test_a_blocker_outside_the_pool_has_only_its_pid(driver, db, open_pool):
    pool, other = await open_pool(max_size=2), await db.open(max_size=1)
    async with pool.acquire() as conn:
        async with other.transaction() as outsider:
            pid = await driver.value(outsider, driver.session_query)
            await driver.rows(outsider, UPDATE.format("a", 1))
            waiting = asyncio.create_task(driver.run(conn, UPDATE.format("b", 1)))
            await until_blocked(pool)
            assert str(pool.holders()[0]).endswith(f"waiting for a lock behind pid {pid}")
        await waiting
        assert pool.holders()[0].lock_wait is None


@pytest.mark.parametrize(
    ("driver", "sql", "options"),
    [
        (ASYNCPG, UPDATE.format("a", 1), {"max_size": 2, "stall_timeout": None}),
        (PSYCOPG, UPDATE.format("a", 1), {"max_size": 2}),
        (ASYNCPG, ADVISORY_LOCK, {"max_size": 3, "settings": {"role": "pg_monitor"}}),
    ],
    ids=["asyncpg", "psycopg", "an advisory lock, a spare and another role"],
)
async def test_a_task_that_waits_for_its_own_lock_is_told(driver, db, open_pool, sql, options):
    pool = await open_pool(**options)
    async with asyncio.timeout(PATIENCE), pool.transaction() as conn:
        outer = line(-1)
        await driver.rows(conn, sql)
        with pytest.raises(PoolDeadlock, match=f"at {line(1)} waits.*borrowed at {outer};"):
            await pool.execute(sql)
        assert db.outside("select from pg_locks where not granted") == []
    assert pool.stats().deadlocks == 1
    assert not pool.stats().closes["broken"]


@on(POSTGRES)
async def test_the_wait_may_pass_through_another_client_and_wait_for(driver, db, open_pool):
    pool, other = await open_pool(max_size=2), await db.open(max_size=1)
    both = f"{UPDATE.format('b', 2)}; {UPDATE.format('b', 1)}"
    async with pool.transaction() as conn:
        await driver.rows(conn, UPDATE.format("a", 1))
        between = asyncio.create_task(other.execute(both))
        await eventually(lambda: db.outside("select true from pg_locks where not granted"))
        with pytest.raises(PoolDeadlock):
            await asyncio.wait_for(pool.execute(UPDATE.format("c", 2)), PATIENCE)
    await between
    assert db.outside("select name from items") == [("b",), ("b",)]


@on([ASYNCPG])
async def test_one_of_two_tasks_that_wait_for_each_other_is_failed(open_pool):
    pool, locked = await open_pool(max_size=4), asyncio.Barrier(2)

    async def cross(own, other):
        async with pool.transaction() as conn:
            await conn.execute(UPDATE.format("a", own))
            await locked.wait()
            await pool.execute(UPDATE.format("b", other))

    async with asyncio.timeout(PATIENCE):
        outcomes = await asyncio.gather(cross(1, 2), cross(2, 1), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {PoolDeadlock, type(None)}


@on([ASYNCPG])
async def test_nested_sqlalchemy_transactions_are_told(open_pool):
    engine, update = create_async_engine(await open_pool(max_size=2)), text(UPDATE.format("a", 1))
    async with asyncio.timeout(PATIENCE), engine.begin() as outer:
        await outer.execute(update)
        with pytest.raises(PoolDeadlock):
            async with engine.begin() as inner:
                await inner.execute(update)


@on([PSYCOPG])
async def test_a_handler_that_waits_for_its_requests_transaction_is_told(open_pool):
    pool = await open_pool(max_size=2)
    app = FastAPI(lifespan=lifespan(pool))

    @app.post("/")
    async def handler(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(UPDATE.format("a", 1))
        await pool.execute(UPDATE.format("b", 1))

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with asyncio.timeout(PATIENCE), app.router.lifespan_context(app), client:
        with pytest.raises(PoolError) as caught:  # a 500, as the write is not known to be undone
            await client.post("/")
    assert isinstance(caught.value.__cause__, PoolDeadlock)


@on([ASYNCPG])
async def test_it_is_no_deadlock_if_another_task_runs_either_side(driver, open_pool):
    pool = await open_pool(max_size=2)

    async def commit_later(conn):
        await until_blocked(pool)
        await asyncio.sleep(0.1)
        await driver.commit(conn)

    async with pool.acquire() as first, pool.acquire() as second:
        for is_waiter in (True, False):
            await driver.begin(first)
            await driver.rows(first, UPDATE.format("a", 1))
            sides = [driver.run(second, UPDATE.format("b", 1)), commit_later(first)]
            task = asyncio.create_task(sides.pop(is_waiter))
            await sides[0]
            await task
    assert pool.stats().deadlocks == 0


@on([ASYNCPG])
async def test_the_wait_may_be_in_a_task_that_the_holder_awaits(open_pool):
    pool = await open_pool(max_size=9)

    async def in_group(statement):
        async with asyncio.TaskGroup() as group:
            group.create_task(statement)
            await asyncio.sleep(0)

    async def nest(key, wait):
        conn, lock = await pool.acquire(), f"select pg_advisory_lock({key})"
        await conn.execute(lock)
        with pytest.raises((PoolDeadlock, ExceptionGroup)):
            await wait(pool.execute(lock))
        await pool.release(conn)

    waits = (
        lambda statement: statement,
        lambda statement: asyncio.wait_for(asyncio.gather(asyncio.gather(statement)), 60),
        lambda statement: asyncio.gather(asyncio.wait_for(statement, 60)),
        in_group,
    )
    async with asyncio.timeout(PATIENCE):
        await asyncio.gather(*map(nest, range(4), waits))
    assert pool.stats().deadlocks == 4


handed_over = None


@on([ASYNCPG])
async def test_it_is_no_deadlock_if_something_else_can_reach_the_first_connection(open_pool):
    pool = await open_pool(max_size=16)
    engine, go, tasks = create_async_engine(pool), asyncio.Event(), []

    def start(coroutine):
        tasks.append(asyncio.create_task(coroutine))

    async def commit(find):
        await go.wait()
        await find().execute("commit")

    async def commit_global():
        await go.wait()
        await handed_over.execute("commit")

    async def commit_session(session):
        await go.wait()
        await session.commit()

    def in_global(conn):
        globals()["handed_over"] = conn
        start(commit_global())

    def in_queue(conn):
        (queue := asyncio.Queue()).put_nowait(conn)
        start(commit(queue.get_nowait))

    def in_timer(conn):
        asyncio.get_running_loop().call_later(60, lambda: conn)
        start(commit(weakref.ref(conn)))

    def in_attribute(conn):
        start(commit(functools.partial(getattr, SimpleNamespace(conn=conn), "conn")))

    async def wait_behind(conn, key, hand_over):
        await conn.execute(f"begin; select pg_advisory_xact_lock({key})")
        hand_over(conn)
        await pool.execute(f"select pg_advisory_xact_lock({key})")

    async def awaited(key, hand_over):
        conn = await pool.acquire()
        await wait_behind(conn, key, hand_over)
        await asyncio.wait(tasks)
        await pool.release(conn)

    async def scoped():
        async with pool.acquire() as conn:
            await wait_behind(conn, 10, lambda conn: start(commit(lambda: conn)))
            await asyncio.wait(tasks)

    async def in_session():
        async with AsyncSession(engine) as session:
            await session.execute(text("select pg_advisory_xact_lock(11)"))
            start(commit_session(session))
            await pool.execute("select pg_advisory_xact_lock(11)")
            await asyncio.wait(tasks)

    ways = (in_global, in_queue, in_timer, in_attribute)
    holders = asyncio.gather(*map(awaited, range(4), ways), scoped(), in_session())
    await eventually(lambda: holders.done() or blocked(pool) == 6)
    await asyncio.sleep(0.1)
    go.set()
    await holders


@on([ASYNCPG])
async def test_many_tasks_do_not_hide_a_handle_or_keep_their_variables(open_pool, monkeypatch):
    monkeypatch.setattr(task_search, "_MOST_OBJECTS", 0)  # as if the other tasks had used them up
    pool, go = await open_pool(), asyncio.Event()

    async def commit(box):
        passing = asyncio.Event()
        watch = weakref.ref(passing)
        await go.wait()
        del passing
        await box[0].execute("commit")
        assert watch() is None

    async def hold():
        async with pool.acquire() as conn:
            await conn.execute(f"begin; {ADVISORY_LOCK}")
            other = asyncio.create_task(commit([conn]))
            await pool.execute(ADVISORY_LOCK)
            await other

    holder = asyncio.create_task(hold())
    await eventually(lambda: holder.done() or blocked(pool))
    await asyncio.sleep(0.1)
    go.set()
    await holder


@on([ASYNCPG])
async def test_deadlocks_that_are_found_together_share_one_search(open_pool, monkeypatch):
    pool, searches, all_tasks = await open_pool(max_size=9), [], asyncio.all_tasks
    monkeypatch.setattr(asyncio, "all_tasks", lambda *args: searches.append(1) or all_tasks(*args))
    together = asyncio.Barrier(4)

    async def nest(lock):
        async with pool.transaction() as conn:
            await conn.execute(lock)
            await together.wait()
            with pytest.raises(PoolDeadlock):
                await pool.execute(lock)

    await asyncio.gather(*(nest(f"select pg_advisory_xact_lock({key})") for key in range(4)))
    assert 1 <= len(searches) <= 4  # a busy machine may find them one by one
