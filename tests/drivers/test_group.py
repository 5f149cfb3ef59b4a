"""A group of pools on real servers."""

import asyncio
import gc
import subprocess
import sys
import textwrap
import uuid

import pytest

from asyncpool import PoolError, PoolGroup
from tests.integrations.web.process import ROOT
from tests.rig import eventually

LIMIT = 4


@pytest.fixture(params=["asyncpg", "psycopg"])
def driver(request):
    return lambda url: url.replace(":", f"+{request.param}:", 1)


async def test_the_server_never_counts_more_than_max_total(postgres, driver):
    user = f"u{uuid.uuid4().hex}"
    postgres.sql(f"create role {user} login connection limit {LIMIT}")
    async with PoolGroup(lambda _: driver(postgres.url_for(user=user)), max_total=LIMIT) as group:
        for tenant in range(20):
            assert await group[tenant].fetchval(f"select {tenant}") == tenant
        calls = [group[number % 30].fetchval(f"select {number}") for number in range(90)]
        assert await asyncio.gather(*calls) == list(range(90))
        assert group.stats().connect_failures == 0


async def test_mysql_never_counts_more_than_max_total(mariadb, mariadb_url):
    user, database = f"u{uuid.uuid4().hex[:16]}", mariadb_url.rpartition("/")[2]
    mariadb.sql(f"create user {user} with max_user_connections {LIMIT}")
    mariadb.sql(f"grant select on {database}.* to {user}")
    async with PoolGroup(lambda _: mariadb.url_for(database, user), max_total=LIMIT) as group:
        calls = [group[number % 10].fetchval(f"select {number}") for number in range(30)]
        assert await asyncio.gather(*calls) == list(range(30))
        assert group.stats().connect_failures == 0


async def test_a_tenant_that_only_listens_and_locks_is_kept(postgres_url, driver):
    async with PoolGroup(lambda _: driver(postgres_url), max_total=3) as group:
        async with group["a"].listen("jobs") as notifications, group["a"].lock("leader"):
            gc.collect(1)
            await asyncio.gather(*(group[n].execute(f"notify jobs, '{n}'") for n in range(5)))
            assert {(await anext(notifications)).payload for _ in range(5)} == set("01234")
            labels = sorted(holder.label for holder in group.holders())
            assert labels == ["listen(jobs)", "lock(leader)"]
        await asyncio.gather(*(group[n].fetchval("select pg_sleep(0.05)") for n in range(3)))
        await eventually(lambda: "a" not in group)


async def test_a_slot_is_free_only_once_the_server_has_let_go(postgres_url, relay, driver):
    path = relay(postgres_url)
    urls = {"far": driver(path.route(postgres_url)), "near": driver(postgres_url)}
    async with PoolGroup(urls.get, max_total=1, validation_timeout=30) as group:
        await group["far"].fetchval("select 1")
        path.delay(0.3)
        count = (
            "select count(*) from pg_stat_activity"
            " where datname = current_database() and backend_type = 'client backend'"
        )
        assert await group["near"].fetchval(count) == 1


async def test_a_slot_is_free_only_once_mysql_has_let_go(mariadb_url, relay):
    path = relay(mariadb_url)
    urls = {"far": path.url, "near": mariadb_url}
    async with PoolGroup(urls.get, max_total=1, validation_timeout=30) as group:
        await group["far"].fetchval("select 1")
        await asyncio.sleep(0.05)  # for the reset's replies, which would reset a closed socket
        path.delay(0.3)
        count = "select count(*) from information_schema.processlist where db = database()"
        assert await group["near"].fetchval(count) == 1


async def test_a_silent_tenant_and_killed_connections_stop_nobody(postgres, postgres_url, relay):
    path = relay(postgres_url)
    path.black_hole()
    urls = {"silent": path.route(postgres_url)}
    async with PoolGroup(
        lambda tenant: urls.get(tenant, postgres_url), max_total=1, connect_timeout=None
    ) as group:
        silent = asyncio.create_task(group["silent"].fetchval("select 1"))
        await eventually(lambda: group.stats().connecting)
        assert await group["a"].fetchval("select 1") == 1
        path.restore()
        assert await silent == 1
        postgres.terminate_backends(postgres_url)
        assert [await group[tenant].fetchval("select 1") for tenant in ("silent", "a")] == [1, 1]
    await eventually(lambda: not postgres.backends(postgres_url))


@pytest.mark.parametrize("in_memory", [False, True])
async def test_sqlite_tenants_keep_their_data(tmp_path, in_memory):
    def url_for(tenant):
        return "sqlite:///:memory:" if in_memory else f"sqlite:///{tmp_path}/{tenant}.db"

    async with PoolGroup(url_for, max_total=2) as group:
        await asyncio.gather(*(group[n].execute(f"create table t as select {n}") for n in range(6)))
        await eventually(lambda: len(list(group)) == (6 if in_memory else 2))
        assert [await group[n].fetchval("select * from t") for n in range(6)] == list(range(6))


async def test_a_pool_can_be_taken_in_any_thread_but_used_on_one_loop(tmp_path):
    async with PoolGroup(lambda _: f"sqlite:///{tmp_path}/a.db") as group:
        pools = await asyncio.gather(*(asyncio.to_thread(group.__getitem__, 1) for _ in range(4)))
        assert all(pool is group[1] for pool in pools)
        with pytest.raises(PoolError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, group[1].fetchval("select 1"))
        assert await group[1].fetchval("select 1") == 1


def test_a_forked_child_has_a_budget_of_its_own(postgres_url):
    program = """
        import asyncio, os, sys
        import asyncpool

        group = asyncpool.PoolGroup(lambda _: sys.argv[1], max_total=1)
        PID = "select pg_backend_pid()"

        async def before():
            await group.open()
            asleep = group["asleep"]
            await asleep.fetchval(PID)
            conn = await group["a"].acquire()
            return asleep, group["a"], conn, await conn.fetchval(PID)

        async def child():
            pools = (asleep, awake, group["new"])
            assert pid not in await asyncio.gather(*(pool.fetchval(PID) for pool in pools))
            assert (group.stats().size, group.stats().requests) == (1, 5)
            await group.close()

        async def after():
            assert await conn.fetchval(PID) == pid
            await awake.release(conn)

        with asyncio.Runner() as runner:  # the group is left open
            asleep, awake, conn, pid = runner.run(before())
            if os.fork() == 0:
                asyncio.run(child())
                os._exit(0)
            assert os.wait()[1] == 0
            runner.run(after())
    """
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(program), postgres_url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
