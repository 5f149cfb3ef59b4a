"""Cancellations that asyncpg alone handles badly."""

import asyncio
import itertools

import pytest

import asyncpool

INSERT = "insert into numbers values ($1)"


async def through_statement(conn, rows):
    await (await conn.prepare(INSERT)).executemany(rows)


@pytest.mark.parametrize(
    "run", [lambda conn, rows: conn.executemany(INSERT, rows), through_statement]
)
async def test_a_batch_cancelled_midway_ends_and_commits_nothing(postgres_url, run):
    async with asyncpool.create_pool(postgres_url, max_size=1) as pool:
        await pool.execute("create table numbers (n int)")

        def endless():
            for n in itertools.count():
                if n == 10_000:
                    task.cancel()
                yield (n,)

        async def load():
            async with pool.acquire() as conn:
                await run(conn, endless())

        task = asyncio.create_task(load())
        await asyncio.wait([task])
        assert task.cancelled()
        assert await pool.fetchval("select count(*) from numbers") == 0


async def test_an_acknowledged_cancel_leaves_no_deadline_behind(postgres_url):
    async with asyncpool.create_pool(postgres_url, validation_timeout=0.5, max_size=1) as pool:
        async with pool.acquire() as conn:
            with pytest.raises(TimeoutError):
                await conn.execute("select pg_sleep(30)", timeout=0.05)
            await asyncio.sleep(pool.config.cleanup_timeout + 0.1)
            assert await conn.fetchval("select 1") == 1


async def test_a_cancelled_rollback_on_a_silent_network_ends(postgres_url, relay):
    link = relay(postgres_url)
    async with asyncpool.create_pool(link.url, validation_timeout=0.2, max_size=1) as pool:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as limit, pool.acquire() as conn, conn.transaction():
                link.black_hole_existing()
                limit.reschedule(0)
                await asyncio.Event().wait()
        assert await pool.fetchval("select 1") == 1
