"""`transaction(join=True)` and `transaction(deferrable=True)`."""

import asyncio
import contextlib

import anyio
import pytest

from asyncpool import ConfigError, UncommittedWork
from asyncpool.testing import rollback

from .database import INSERT
from .drivers import ASYNCPG, POSTGRES, SERVERS, SHARED, on


async def add(driver, pool, *ids):
    async with pool.transaction(join=True) as conn:
        for each in ids:
            await driver.rows(conn, INSERT, each, "a")
        return conn


async def nest(driver, pool):
    async with pool.transaction() as outer:
        assert await add(driver, pool, 1) is outer
        with pytest.raises(driver.integrity_error):
            async with pool.transaction(join=True):
                await add(driver, pool, 2)
                await add(driver, pool, 3, 1)
        await add(driver, pool, 4)
    with pytest.raises(KeyError):
        async with pool.transaction(join=True):
            await add(driver, pool, 5)
            raise KeyError
    await add(driver, pool, 6)


async def test_joined_blocks_are_savepoints(driver, db, pool):
    await nest(driver, pool)
    assert await db.committed(pool) == [1, 4, 6]
    assert pool.stats().connects == 1


@on([*ASYNCPG, SHARED[-1]])
async def test_the_same_under_testing_rollback(driver, db, pool):
    async with rollback(pool):
        await pool.run_transaction(lambda conn: add(driver, pool, 7), isolation="serializable")
        await nest(driver, pool)
        assert sorted(row[0] for row in await pool.fetch("select id from items")) == [1, 4, 6, 7]
    assert await db.committed(pool) == []


@on(SERVERS)
async def test_a_child_task_has_its_own_transaction(driver, db):
    pool = await db.open(max_size=2)
    with pytest.raises(KeyError):
        async with pool.transaction() as outer:
            await add(driver, pool, 1)
            assert await asyncio.create_task(add(driver, pool, 2)) is not outer
            raise KeyError
    assert await db.committed(pool) == [2]


@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_a_timeout_undoes_only_the_joined_block(driver, db, library):
    pool = await db.open(max_size=1, validation_timeout=10)
    loop = asyncio.get_running_loop()
    async with pool.transaction():
        await add(driver, pool, 1)
        with contextlib.suppress(TimeoutError), anyio.CancelScope() as scope:
            async with asyncio.timeout(None) as timeout, pool.transaction(join=True) as conn:
                await driver.rows(conn, INSERT, 2, "a")
                if library == "anyio":
                    scope.deadline = loop.time() + 0.02
                else:
                    timeout.reschedule(loop.time() + 0.02)
                await driver.rows(conn, driver.slow_query)
        await add(driver, pool, 3)
    assert await db.committed(pool) == [1, 3]


@on(POSTGRES)
async def test_a_swallowed_error_loses_only_the_joined_block(driver, db, pool):
    async with pool.transaction():
        await add(driver, pool, 1)
        with pytest.raises(UncommittedWork, match="joined block"):
            async with pool.transaction(join=True) as conn:
                await driver.rows(conn, INSERT, 2, "a")
                with pytest.raises(driver.integrity_error):
                    await driver.rows(conn, INSERT, 1, "again")
    assert await db.committed(pool) == [1]


async def test_deferrable(driver, pool):
    mode = {"isolation": "serializable", "readonly": True, "settings": {driver.setting: 11}}
    is_refused = driver.family == "mariadb"
    with pytest.raises(ConfigError, match="deferrable") if is_refused else contextlib.nullcontext():
        for deferrable, shown in [(True, "on"), (False, "off")]:
            async with pool.transaction(deferrable=deferrable, **mode) as conn:
                if driver.family == "postgres":
                    assert await driver.value(conn, "show transaction_deferrable") == shown
