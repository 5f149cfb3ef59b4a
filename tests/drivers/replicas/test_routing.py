"""Which server a read runs on, and that it misses no commit there."""

import asyncio
import contextlib

import psycopg
import pytest

from asyncpool import PoolError
from tests.drivers.replicas.cluster import (
    COUNT,
    PORT,
    catch_up,
    in_transaction,
    paused,
    ports_used,
    reads_reach,
    value,
)
from tests.rig import PgBouncer, eventually


async def test_reads_spread_over_the_standbys_and_the_rest_stays(cluster, driver):
    async with cluster.pool(driver) as pool:
        await reads_reach(pool, *cluster.ports)

        async def transaction_is_on_a_standby():
            return await in_transaction(pool, PORT) in cluster.ports

        await eventually(transaction_is_on_a_standby)
        primary = cluster.primary.port
        assert await pool.fetchval(PORT) == primary
        assert await in_transaction(pool, PORT, isolation="serializable") == primary
        async with pool.transaction() as conn:
            assert await value(conn, PORT) == primary


@pytest.mark.parametrize("synchronous_commit", ["on", "off"])
async def test_a_read_sees_the_commit_before_it(cluster, driver, synchronous_commit):
    settings = {"synchronous_commit": synchronous_commit}
    async with cluster.pool(driver, settings=settings) as pool:
        await reads_reach(pool, *cluster.ports)
        for _ in range(5):
            n = await pool.fetchval("update ledger set n = n + 1 where id = 0 returning n")
            assert await pool.reader().fetchval(COUNT) == n
            n = await pool.fetchval("update ledger set n = n + 1 where id = 0 returning n")
            assert await in_transaction(pool, COUNT) == n


async def test_a_paused_standby_is_left_out_until_it_has_caught_up(cluster, driver):
    behind, other = cluster.standbys
    async with cluster.pool(driver) as pool:
        await reads_reach(pool, *cluster.ports)
        with paused(behind):
            cluster.commit()
            assert behind.port not in await ports_used(pool)
            await reads_reach(pool, other.port)
            await eventually(lambda: (pool.stats().replicas[0].lag or 0) > 0.02)
        await reads_reach(pool, behind.port)
        assert pool.stats().replicas[0].lag == 0


async def test_wal_that_holds_no_commit_keeps_no_read_from_the_standbys(cluster, driver):
    """Each case leaves the insert position beyond all that the primary will send for now."""
    primary = cluster.primary
    async with cluster.pool(driver) as pool:
        primary.sql("select pg_switch_wal()")
        await reads_reach(pool, *cluster.ports)
    with psycopg.connect(primary.url) as unfinished:
        unfinished.execute("update ledger set n = n where id = 1")
        n = cluster.commit()
        unfinished.execute("update ledger set n = n where id = 1")
        async with cluster.pool(driver) as pool:
            await reads_reach(pool, *cluster.ports)
            assert await pool.reader().fetchval(COUNT) == n
            # This commit is in the log behind that WAL, where no standby can have it yet.
            unfinished.execute("set local synchronous_commit = off; update ledger set n = n + 1")
            unfinished.commit()
            assert await pool.reader().fetchval(COUNT) == n + 1


async def test_max_lag_accepts_that_much_staleness_and_no_more(cluster, driver):
    async with cluster.pool(driver) as pool:
        n = cluster.commit()
        await reads_reach(pool, *cluster.ports)
        with paused(*cluster.standbys):
            await asyncio.sleep(0.15)  # with nothing to replay, they are not behind
            await reads_reach(pool, *cluster.ports, max_lag=0.1)
            cluster.commit()
            await reads_reach(pool, *cluster.ports, max_lag=60)
            stale = await pool.reader(max_lag=60).fetchrow(f"select ({COUNT}), ({PORT})")
            assert stale[0] == n + (stale[1] == cluster.primary.port)
            await asyncio.sleep(0.1)
            assert await pool.reader(max_lag=0.1).fetchval(COUNT) == n + 1
            assert await in_transaction(pool, COUNT, max_lag="100ms") == n + 1


async def test_max_lag_on_a_standby_that_was_behind_before_the_pool_opened(cluster):
    standby, n = cluster.standbys[0], cluster.commit()
    catch_up(cluster.primary, standby)
    with paused(standby):
        cluster.commit()
        await asyncio.sleep(0.1)
        async with cluster.pool("asyncpg", replicas=[standby]) as pool:
            await reads_reach(pool, standby.port, max_lag=60)
            assert await pool.reader(max_lag=0.1).fetchval(COUNT) == n + 1
            assert pool.stats().replicas[0].lag >= 0.1


async def test_reads_share_questions_and_max_lag_saves_them(cluster):
    async with cluster.pool("asyncpg") as pool:
        await reads_reach(pool, *cluster.ports)
        questions, ask = [], pool.connector.wal_status
        pool.connector.wal_status = lambda *args: questions.append(args) or ask(*args)
        await asyncio.gather(*(pool.reader().fetchval(PORT) for _ in range(100)))
        assert 1 <= len(questions) < 10
        for _ in range(100):
            await pool.reader(max_lag=60).fetchval(PORT)
        assert len(questions) < 20


async def test_borrowers_of_the_primary_hold_up_no_read(cluster, driver):
    async with cluster.pool(driver, max_size=1) as pool, pool.acquire():

        async def read():
            with contextlib.suppress(PoolError):  # a standby was late, on a busy machine
                return await pool.reader().fetchval(PORT) in cluster.ports

        await eventually(read)


async def test_the_less_loaded_standby_is_preferred(cluster, driver):
    async with cluster.pool(driver) as pool:
        await reads_reach(pool, *cluster.ports)

        async def reads_avoid_the_busy_one():
            async with pool.transaction(readonly=True, max_lag=60) as conn:
                others = cluster.ports - {await value(conn, PORT)}
                return await ports_used(pool, max_lag=60) == others and len(others) == 1

        await eventually(reads_avoid_the_busy_one)


async def test_what_a_standby_refuses_is_repeated_on_the_primary(cluster, driver):
    async with cluster.pool(driver) as pool:
        await reads_reach(pool, *cluster.ports)
        sql = "select n from scratch"
        assert await pool.reader(max_lag=60).fetchval(sql) == 7
        assert await pool.run_transaction(lambda c: value(c, sql), readonly=True, max_lag=60) == 7
        with pytest.raises(Exception, match="read-only transaction"):
            await pool.reader().fetch("update ledger set n = 0")


async def test_joined_blocks_stay_with_their_transaction(cluster, driver):
    async with cluster.pool(driver) as pool:
        async with pool.transaction(readonly=True, join=True) as outer:
            port = await value(outer, PORT)
            async with pool.transaction(readonly=True, join=True) as inner:
                assert inner is outer
            async with pool.transaction(readonly=True) as other:
                assert other is not outer
            assert await value(outer, PORT) == port
            pool.evict(outer)


async def test_standbys_behind_a_pooler(cluster, driver):
    standby = cluster.standbys[0]
    with PgBouncer(standby) as pooler:
        async with cluster.pool(driver, replicas=[f"{pooler.url}?pgbouncer=true"]) as pool:
            await reads_reach(pool, standby.port)
            assert await ports_used(pool) <= {standby.port, cluster.primary.port}
            catch_up(cluster.primary, standby)
            with paused(standby):
                cluster.commit()
                assert await ports_used(pool) == {cluster.primary.port}
