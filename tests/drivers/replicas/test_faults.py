"""Servers that die, go silent, or are not what their URL says."""

import asyncio
import contextlib
import itertools
import shutil
import time

import anyio
import psutil
import pytest

import asyncpool
from tests.drivers.replicas.cluster import (
    COUNT,
    PORT,
    catch_up,
    in_transaction,
    paused,
    ports_used,
    reads_reach,
    statuses,
    url_of,
    value,
)
from tests.rig import Postgres, eventually
from tests.rig.server import run_tool

DRIVERS = ("asyncpg", "psycopg")


async def test_a_silent_replica_is_left_and_rejoins(cluster, driver, relay):
    standby, primary = cluster.standbys[0], cluster.primary.port
    link = relay(url_of(standby))
    link.black_hole()
    # With no stall timeout, a read that stayed on the silent replica would never end.
    async with cluster.pool(driver, replicas=[link.url], stall_timeout=None) as pool:
        assert await ports_used(pool) == {primary}
        assert await pool.health()
        link.restore()
        await reads_reach(pool, standby.port)

        slow = "select inet_server_port() from pg_sleep(60 * pg_is_in_recovery()::int)"
        under_way = asyncio.create_task(pool.reader(max_lag=60).fetchval(slow))
        await eventually(lambda: pool.holders() or under_way.done())
        link.black_hole()
        reads = under_way, in_transaction(pool, PORT, max_lag=60), pool.reader().fetchval(PORT)
        async with asyncio.timeout(5):
            assert await asyncio.gather(*reads) == [primary] * 3
        await eventually(lambda: statuses(pool) == ["unreachable"])
        link.restore()
        await reads_reach(pool, standby.port)
    standby.terminate_backends()


@pytest.mark.parametrize("fault", ["black_hole", "drop_all"])
async def test_a_replica_that_is_lost_after_a_transactions_last_statement(
    cluster, driver, relay, fault
):
    standby = cluster.standbys[0]
    link = relay(url_of(standby))
    async with cluster.pool(driver, replicas=[link.url], stall_timeout=None) as pool:

        async def ends_well_on_the_standby():
            async with asyncio.timeout(5), pool.transaction(readonly=True) as conn:
                if is_there := await value(conn, PORT) == standby.port:
                    getattr(link, fault)()
            return is_there

        await eventually(ends_well_on_the_standby)
        assert not pool.holders()
        link.restore()


async def test_max_lag_while_the_primary_is_silent(cluster, driver, relay):
    link = relay(url_of(cluster.primary))
    async with cluster.pool(driver, link.url, stall_timeout=None, close_timeout=0) as pool:
        n = cluster.commit()
        await reads_reach(pool, *cluster.ports)
        link.black_hole()
        await asyncio.sleep(0.02)
        # These fall back to the primary, which is not yet known to be down.
        reads = pool.reader(max_lag=0.01).fetchval(COUNT), in_transaction(pool, COUNT, max_lag=0.01)
        async with asyncio.timeout(10):
            assert await asyncio.gather(*reads) == [n, n]
        link.restore()


@pytest.mark.parametrize("size", [1, 2])
async def test_a_server_with_no_room_beyond_max_size(cluster, driver, size):
    role = f"limited_{driver}_{size}"
    cluster.primary.sql(f"create role {role} login connection limit {size} in role app")
    catch_up(cluster.primary, *cluster.standbys)
    primary, standby = cluster.primary, cluster.standbys[0]
    urls = primary.url_for(user=role), [standby.url_for(user=role)]
    async with cluster.pool(driver, *urls, max_size=size, acquire_timeout=5) as pool:
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(size):
                await stack.enter_async_context(pool.acquire())
        await reads_reach(pool, standby.port)
        await eventually(lambda: pool.stats().replicas[0].pool.idle == size)
        with paused(standby):
            n = cluster.commit()
            assert await pool.reader().fetchval(COUNT) == n
        await reads_reach(pool, standby.port)


async def test_a_read_that_a_standby_keeps_cancelling_ends_on_the_primary(cluster, driver):
    standby = cluster.standbys[0]
    standby.configure(max_standby_streaming_delay=0)
    sql = f"{PORT} from ledger, pg_sleep(60 * pg_is_in_recovery()::int) where id = 0"
    async with cluster.pool(driver, replicas=[standby]) as pool:
        await reads_reach(pool, standby.port)
        before = pool.stats().primary_reads
        reads = asyncio.gather(
            pool.reader(max_lag=60).fetchval(sql),
            pool.run_transaction(lambda conn: value(conn, sql), readonly=True, max_lag=60),
        )

        async def ends_after_a_conflict():
            await pool.execute("do $$ begin lock ledger; update ledger set n = n; end $$")
            return reads.done()

        await eventually(ends_after_a_conflict)
        assert await reads == [cluster.primary.port] * 2
        assert pool.stats().primary_reads == before + 2
    standby.configure(max_standby_streaming_delay="30s")


@pytest.mark.parametrize("turns", [-1, 0, 1])
async def test_a_cancellation_as_the_read_is_sent_elsewhere(cluster, driver, turns):
    """The router cancels the caller's task too, here that many turns of the loop earlier."""
    standby = cluster.standbys[0]
    async with cluster.pool(driver, replicas=[standby]) as pool:
        [replica] = pool._engine.router.replicas

        async def read(scope):
            with scope:
                await pool.reader(max_lag=60).fetchval("select pg_sleep(60)")
            return asyncio.current_task().cancelling()

        for by_anyio in (False, True):
            await reads_reach(pool, standby.port)
            scope = anyio.CancelScope()
            task = asyncio.create_task(read(scope))
            await eventually(pool.holders)
            steps = [replica.call_away, scope.cancel if by_anyio else task.cancel]
            steps.pop(turns < 0)()
            for _ in range(abs(turns)):
                await asyncio.sleep(0)
            steps.pop()()
            await asyncio.wait([task], timeout=10)
            assert task.result() == 0 if by_anyio else task.cancelled()
            await eventually(lambda: not pool.holders())


async def test_a_slow_read_is_not_taken_for_silence(cluster):
    async with cluster.pool("asyncpg") as pool:

        async def slow_read_ends_on_a_standby():
            port = await pool.reader().fetchval("select inet_server_port() from pg_sleep(0.6)")
            return port in cluster.ports

        await reads_reach(pool, *cluster.ports)
        await eventually(slow_read_ends_on_a_standby)


async def test_a_url_that_comes_to_lead_to_a_server_further_behind(cluster, driver, relay):
    fresh, behind = cluster.standbys
    balancer = relay(url_of(fresh))
    with paused(behind):
        n = cluster.commit()
        async with cluster.pool(driver, replicas=[balancer.url], max_size=4, min_idle=0) as pool:
            await reads_reach(pool, fresh.port)
            balancer.target_port = behind.port
            slow = f"{COUNT} and (select true from pg_sleep(0.03))"
            reads = [pool.reader().fetchval(slow) for _ in range(6)]
            assert await asyncio.gather(*reads, in_transaction(pool, COUNT)) == [n] * 7
            balancer.drop_all()
            assert behind.port not in await ports_used(pool)


async def test_servers_that_are_no_standby_of_the_primary(cluster, driver):
    urls = [cluster.primary, cluster.standbys[0].url_for("template1", user="app")]
    async with cluster.pool(driver, replicas=urls) as pool:
        await eventually(lambda: statuses(pool) == ["untrusted"] * 2)
        details = [replica.detail for replica in pool.stats().replicas]
        assert details == ["it is the primary itself", "its URL names another database"]
        assert await ports_used(pool, max_lag=60) == {cluster.primary.port}


@pytest.mark.parametrize("is_copy", [False, True], ids=["another cluster", "a copy of the cluster"])
async def test_a_standby_of_another_primary(cluster, is_copy):
    other = Postgres()  # the rig's servers are all copies of one cluster
    if not is_copy:
        shutil.rmtree(other.data)
        run_tool(other.programs / "initdb", "-U", "postgres", "-A", "trust", "-N", other.data)
        other._write_settings({"port": other.port, "unix_socket_directories": other.folder})
    with other:
        other.create_role("app")
        [(position,)] = cluster.primary.sql("select pg_current_wal_lsn()")
        while other.sql(f"select where pg_current_wal_lsn() - '{position}' < 2e6"):
            other.sql("select txid_current(); select pg_switch_wal()")
        with other.standby() as stranger:
            for driver in DRIVERS:
                async with cluster.pool(driver, replicas=[stranger]) as pool:
                    assert await ports_used(pool, max_lag=60) == {cluster.primary.port}
                    await eventually(lambda: "another" in pool.stats().replicas[0].detail)


async def test_max_lag_while_the_primary_is_down(own_cluster):
    cluster = own_cluster
    fresh, behind = cluster.standbys
    async with cluster.pool("asyncpg") as one, cluster.pool("psycopg") as other:
        catch_up(cluster.primary, behind)
        with paused(behind):
            n = cluster.commit()
            for pool in (one, other):
                await reads_reach(pool, fresh.port)
            cluster.primary.crash()
            await asyncio.sleep(0.2)
            for pool in (one, other):
                assert await ports_used(pool, max_lag=0.1) == {fresh.port}
                assert await pool.reader(max_lag=0.1).fetchval(COUNT) == n
                pool.reconfigure(acquire_timeout=0.1)
                with pytest.raises(asyncpool.PoolTimeout):
                    await pool.reader().fetchval(COUNT)
        async with cluster.pool("asyncpg", open_timeout=None) as late:  # it can verify nothing
            await eventually(lambda: statuses(late) == ["untrusted"] * 2)


async def test_a_promotion_with_a_cascading_standby(relay):
    """The old primary lives on, and keeps one standby. The other follows the promoted one."""
    with contextlib.ExitStack() as servers:
        old = servers.enter_context(Postgres(full_page_writes="on"))
        old.create_role("app")
        old.sql("create table ledger as select 0 as id, 0 as n; grant all on ledger to app")
        heir, standby = (servers.enter_context(old.standby()) for _ in range(2))
        cascading, address = servers.enter_context(heir.standby()), relay(old.url)
        moves = asyncpool.create_pool(
            address.url, replicas=[standby.url, cascading.url], max_size=2
        )
        stays = asyncpool.create_pool(url_of(old), replicas=url_of(cascading), max_size=2)
        async with moves, stays:
            await reads_reach(moves, standby.port, cascading.port)
            await reads_reach(stays, cascading.port)
            heir.promote()

            # This role cannot see the standby's new timeline, only its position.
            heir.sql("update ledger set n = 10; select pg_switch_wal()")
            catch_up(heir, cascading)
            old.sql("update ledger set n = 1")
            assert await stays.reader().fetchval(COUNT) == 1
            await eventually(lambda: statuses(stays) == ["untrusted"])

            address.target_port = heir.port
            await moves.expire_connections()
            assert await moves.reader().fetchval(COUNT) == 10
            await reads_reach(moves, cascading.port)
            assert standby.port not in await ports_used(moves, max_lag=60)
            await eventually(lambda: "timeline 1" in moves.stats().replicas[0].detail)


class Ledger:
    """Writers count up, each in its own row. No read may give less than was committed before it."""

    def __init__(self, pools):
        self.pools = pools
        self.history = {row: [(0, 0)] for row in range(1, 5)}  # each count, with its commit's time
        self.ports = set()
        self.distrusted = None  # a port
        self.is_over = False

    async def write(self, row, number):
        pool = self.pools[row % len(self.pools)]
        settings = {"synchronous_commit": number % 3 != 0}
        sql = f"update ledger set n = n + 1 where id = {row} returning n"
        async with pool.transaction(settings=settings) as conn:
            n = await value(conn, sql)
        self.history[row].append((n, time.monotonic()))

    async def read(self, pool, number):
        row, max_lag = number % 4 + 1, 0.2 * (number % 3 == 0)
        limit, distrusted = time.monotonic() - max_lag, None if max_lag else self.distrusted
        least = next(n for n, at in reversed(self.history[row]) if at <= limit)
        sql = f"select array[id, n, inet_server_port()] from ledger where id = {row}"
        if number % 5:
            found = await pool.reader(max_lag=max_lag).fetchval(sql)
        else:
            found = await pool.run_transaction(
                lambda conn: value(conn, sql), readonly=True, max_lag=max_lag
            )
        assert found[0] == row
        assert found[1] >= least
        assert found[2] != distrusted
        self.ports.add(found[2])

    async def repeat(self, step, *args):
        for number in itertools.count():
            if self.is_over:
                break
            await step(*args, number)
            await asyncio.sleep(0.005)

    async def reads_reach(self, *ports):
        self.ports.clear()
        await eventually(lambda: self.ports >= set(ports), timeout=30)


@contextlib.contextmanager
def frozen(server):
    root = psutil.Process(server._process.pid)
    processes = [root]
    root.suspend()
    try:
        for child in root.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.suspend()
                processes.append(child)
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


async def test_the_ledger_under_kills_pauses_and_a_promotion(own_cluster, relay):
    cluster = own_cluster
    one, two = cluster.standbys
    primary, link = cluster.primary.port, relay(url_of(two))
    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        pools = [cluster.pool(driver, replicas=[one, link.url], max_size=3) for driver in DRIVERS]
        ledger = Ledger([await stack.enter_async_context(pool) for pool in pools])
        for row in ledger.history:
            tasks.create_task(ledger.repeat(ledger.write, row))
        for pool in pools * 4:
            tasks.create_task(ledger.repeat(ledger.read, pool))

        await ledger.reads_reach(one.port, two.port)
        with paused(one, two):
            await asyncio.sleep(0.3)
            await ledger.reads_reach(primary)
        await ledger.reads_reach(one.port, two.port)
        await asyncio.to_thread(two.terminate_backends)
        await asyncio.to_thread(one.crash)
        await ledger.reads_reach(two.port)
        await asyncio.to_thread(one.start)
        await ledger.reads_reach(one.port, two.port)
        link.black_hole()
        with frozen(one):
            await eventually(lambda: all(statuses(each) == ["unreachable"] * 2 for each in pools))
            await ledger.reads_reach(primary)
        link.restore()
        await ledger.reads_reach(one.port, two.port)
        await asyncio.to_thread(one.promote)
        ledger.distrusted = one.port
        await asyncio.to_thread(one.sql, "select txid_current(); select pg_switch_wal()")
        await eventually(lambda: all(statuses(each)[0] == "untrusted" for each in pools))
        await ledger.reads_reach(two.port)
        ledger.is_over = True
