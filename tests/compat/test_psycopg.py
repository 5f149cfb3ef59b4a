"""asyncpool.compat.psycopg. Tests that take `Pool` run on psycopg_pool's own class too."""

import asyncio
import inspect
import subprocess
import sys

import psycopg
import psycopg_pool
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

import asyncpool
from asyncpool.compat import psycopg as compat
from tests.rig import eventually, free_port, with_port

ONE = {"min_size": 1, "open": False}


@pytest.fixture(params=[psycopg_pool, compat], ids=["psycopg_pool", "compat"])
def Pool(request):
    return request.param.AsyncConnectionPool


@pytest.fixture
def url(postgres):
    """For tests that leave nothing behind."""
    return postgres.url


async def value(pool, sql):
    async with pool.connection() as conn:
        return (await (await conn.execute(sql)).fetchone())[0]


async def pid(pool):
    return await value(pool, "select pg_backend_pid()")


def skip_before_3_3(Pool):
    if Pool is psycopg_pool.AsyncConnectionPool and not hasattr(Pool, "drain"):
        pytest.skip("psycopg_pool 3.2 does this differently or not at all")


def test_every_public_method_has_psycopg_pools_parameters_and_defaults():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind is not p.VAR_KEYWORD]

    for name, theirs in inspect.getmembers(psycopg_pool.AsyncConnectionPool, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            ours = parameters(getattr(compat.AsyncConnectionPool, name))
            if not hasattr(psycopg_pool.AsyncConnectionPool, "drain"):  # before 3.3
                ours = [parameter for parameter in ours if parameter[0] != "close_returns"]
            assert ours == parameters(theirs)


def test_compat_for_asyncpg_does_not_import_psycopg():
    program = "import sys, asyncpool.compat; sys.exit('psycopg' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_block_commits_or_rolls_back(Pool, postgres_url):
    conninfo = make_conninfo(postgres_url, application_name="my shop")
    async with Pool[psycopg.AsyncConnection](conninfo, min_size=2, max_size=3, name="a") as pool:
        assert isinstance(pool, psycopg_pool.AsyncConnectionPool)
        assert (pool.name, pool.min_size, pool.max_size, pool.closed) == ("a", 2, 3, False)
        async with pool.connection() as conn:
            assert isinstance(conn, psycopg.AsyncConnection)
            await conn.execute("create table t as select %s::int as n", [1])
        with pytest.raises(ZeroDivisionError):
            async with pool.connection() as conn:
                await conn.execute("insert into t values (2)")
                raise ZeroDivisionError
        conn = await pool.getconn()
        await conn.execute("insert into t values (3)")
        await pool.putconn(conn)
        assert await value(pool, "select array_agg(n) from t") == [1]
        assert await value(pool, "show application_name") == "my shop"
    assert pool.closed


async def test_a_connection_goes_back_once_and_to_its_own_pool(Pool, url):
    async with Pool(url, **ONE) as pool, Pool(url, **ONE) as other:
        conn = await pool.getconn()
        with pytest.raises(ValueError, match="can't return"):
            await other.putconn(conn)
        await pool.putconn(conn)
        with pytest.raises(ValueError, match="can't return"):
            await pool.putconn(conn)


async def test_refusals_have_psycopg_pools_classes(Pool, url):
    skip_before_3_3(Pool)
    pool = Pool(url, **ONE, max_waiting=1)
    assert pool.closed
    with pytest.raises(psycopg_pool.PoolClosed, match="not open yet"):
        await pool.getconn()
    await pool.close()
    await pool.open(wait=True)
    async with pool.connection() as conn:
        for timeout in (0.01, 0, -1):
            with pytest.raises(psycopg_pool.PoolTimeout) as caught:
                await pool.getconn(timeout)
            assert not isinstance(caught.value, TimeoutError)
        waiter = asyncio.create_task(pool.getconn())
        await eventually(lambda: pool.get_stats()["requests_waiting"])
        with pytest.raises(psycopg_pool.TooManyRequests):
            await pool.getconn()
        await pool.close()
        with pytest.raises(psycopg_pool.PoolClosed):
            await waiter
        await conn.execute("select 'a borrower may finish'")
    assert conn.closed
    for use in (pool.getconn, pool.open, pool.wait):
        with pytest.raises(psycopg_pool.PoolClosed):
            await use()


async def test_closing_ends_every_connection(Pool, postgres, postgres_url):
    async with Pool(postgres_url, min_size=3) as pool:
        await pool.wait()
        conn = await pool.getconn()
    await eventually(lambda: len(postgres.backends(postgres_url)) == 1)
    await pool.putconn(conn)
    await eventually(lambda: not postgres.backends(postgres_url))


@pytest.mark.filterwarnings("ignore:opening the async pool")
@pytest.mark.parametrize("options", [{}, {"open": True}])
async def test_the_constructor_opens_the_pool(Pool, url, options):
    pool = Pool(url, min_size=2, **options)
    assert not pool.closed
    await eventually(lambda: pool.get_stats()["pool_available"] == 2)
    assert await value(pool, "select 1") == 1
    await pool.close()


async def test_a_server_that_is_down(Pool, url):
    failures = []
    options = {"reconnect_timeout": 0.05, "reconnect_failed": failures.append}
    async with Pool(with_port(url, free_port()), **ONE, **options) as pool:
        await eventually(lambda: pool in failures)
        assert pool.get_stats()["connections_errors"]
        with pytest.raises(psycopg_pool.PoolTimeout):
            await pool.getconn(0.01)
        with pytest.raises(psycopg_pool.PoolTimeout):
            await pool.wait(0.01)
        assert pool.closed


@pytest.mark.parametrize("sizes", [(-1, None), (0, None), (3, 2)])
async def test_bad_sizes(Pool, url, sizes):
    with pytest.raises(ValueError):
        Pool(url, min_size=sizes[0], max_size=sizes[1], open=False)
    async with Pool(url, **ONE) as pool:
        with pytest.raises(ValueError):
            await pool.resize(*sizes)


async def test_resize_drain_and_check(Pool, postgres, postgres_url):
    skip_before_3_3(Pool)

    def backends():
        return set(postgres.backends(postgres_url))

    async with Pool(postgres_url, **ONE, max_idle=0.05) as pool:
        await pool.resize(3)
        await pool.wait()
        assert (pool.min_size, pool.max_size, len(backends())) == (3, 3, 3)
        await pool.resize(1, 3)
        await eventually(lambda: len(backends()) == 1)
        await pool.resize(1)
        first = await pid(pool)
        await pool.drain()
        assert await pid(pool) != first
        postgres.terminate_backends(postgres_url)
        await pool.check()
        assert await value(pool, "select 1") == 1


async def test_statistics(Pool, url):
    async with Pool(url, min_size=2, open=False) as pool:
        await pool.wait()
        async with pool.connection(), pool.connection():
            with pytest.raises(psycopg_pool.PoolTimeout):
                await pool.getconn(0.02)
        stats = pool.pop_stats()
        gauges = {"pool_min": 2, "pool_max": 2, "pool_size": 2, "pool_available": 2}
        assert pool.get_stats() == gauges | {"requests_waiting": 0}
    assert min(stats.pop(name) for name in ("usage_ms", "requests_wait_ms")) >= 15
    stats.pop("connections_ms", None)
    counts = {"requests_num": 3, "requests_queued": 1, "requests_errors": 1, "connections_num": 2}
    assert stats == gauges | counts | {"requests_waiting": 0}


async def test_hooks_and_a_connection_class(Pool, url):
    skip_before_3_3(Pool)
    calls = []

    class Connection(psycopg.AsyncConnection):
        async def answer(self):
            return await (await self.execute("show application_name")).fetchone()

    async def configure(conn):
        conn.row_factory = dict_row
        await conn.execute("set application_name = configured")
        await conn.commit()

    async def check(conn):
        calls.append("check")
        if len(calls) == 1:
            raise LookupError

    async def reset(conn):
        calls.append("reset")

    async def conninfo():
        return url

    hooks = {"configure": configure, "check": check, "reset": reset}
    async with Pool(conninfo, **ONE, **hooks, connection_class=Connection) as pool:
        for _ in range(2):
            async with pool.connection() as conn:
                assert isinstance(conn, Connection)
                assert await conn.answer() == {"application_name": "configured"}
    assert calls.count("check") == 3
    assert "reset" in calls


async def test_a_check_that_never_passes_times_out(Pool, url):
    async def check(conn):
        raise LookupError

    async with Pool(url, **ONE, check=check) as pool:
        with pytest.raises(psycopg_pool.PoolTimeout):
            await pool.getconn(0.2)


async def test_a_reset_that_leaves_a_transaction_costs_the_connection(Pool, url):
    async with Pool(url, **ONE, reset=lambda conn: conn.execute("select 1")) as pool:
        assert await pid(pool) != await pid(pool)


@pytest.mark.parametrize("close_returns", [False, True])
async def test_closing_a_borrowed_connection(Pool, url, close_returns):
    skip_before_3_3(Pool)
    async with Pool(url, **ONE, close_returns=close_returns) as pool:
        first = await pid(pool)
        conn = await pool.getconn()
        await conn.close()
        if not close_returns:
            await pool.putconn(conn)
        assert (await pid(pool) == first) == close_returns


async def test_as_procrastinate_uses_it(Pool, postgres, postgres_url):
    check = psycopg_pool.AsyncConnectionPool.check_connection
    async with Pool(conninfo=postgres_url, **ONE, check=check) as pool:
        await pool.open(wait=True)
        postgres.terminate_backends(postgres_url)
        assert await value(pool, "select 1") == 1
        # Its listener has a connection of its own, made from the pool's arguments.
        conninfo, kwargs = pool.conninfo, pool.kwargs
        if hasattr(pool, "_resolve_conninfo"):  # from psycopg_pool 3.3
            conninfo, kwargs = await pool._resolve_conninfo(), await pool._resolve_kwargs()
        await (await pool.connection_class.connect(conninfo, **kwargs)).close()


async def test_as_saq_uses_it(Pool, url, caplog):
    async def listen():
        async with pool.connection() as conn:
            await conn.execute("listen jobs")
            is_listening.set()
            async for note in conn.notifies():
                heard.append(note.payload)

    pool, heard, is_listening = Pool(url, open=False), [], asyncio.Event()
    pool.kwargs = {"autocommit": True}
    await pool.open()
    await pool.resize(min_size=1, max_size=2)
    listener = asyncio.create_task(listen())
    await is_listening.wait()
    async with pool.connection() as conn, conn.cursor() as cursor, conn.transaction():
        assert conn.autocommit
        await cursor.execute("notify jobs, 'one'")
    await eventually(lambda: heard == ["one"])
    listener.cancel()
    await asyncio.wait([listener])
    await pool.close()
    assert "LISTEN" not in caplog.text


async def test_a_leader_keeps_its_lock_on_a_returned_connection(Pool, postgres_url):
    elect = "select pg_try_advisory_lock(7)"
    async with Pool(postgres_url, **ONE) as leader, Pool(postgres_url, **ONE) as rival:
        assert await value(leader, elect)
        for _ in range(8):
            assert await value(leader, "select 1")
            assert not await value(rival, elect)


async def test_a_full_reset_frees_locks_when_asked_for(postgres_url):
    async with compat.AsyncConnectionPool(postgres_url, **ONE, reset="session") as pool:
        assert await value(pool, "select pg_try_advisory_lock(7)")
        assert not await value(pool, "select pg_advisory_unlock(7)")


async def test_as_langgraph_uses_it(Pool, postgres_url):
    kwargs = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    async with Pool(postgres_url, **ONE, kwargs=kwargs) as pool:
        async with pool.connection() as conn:
            await conn.execute("create table t (n int)")
            await conn.execute("create index concurrently on t (n)")
        for total in (2, 4):
            async with pool.connection() as conn, conn.pipeline():
                async with conn.cursor(binary=True) as cursor:
                    await cursor.executemany("insert into t values (%s)", [[1], [2]])
                    await cursor.execute("select count(*) from t")
                    assert [row async for row in cursor] == [{"count": total}]


@pytest.mark.parametrize(("reset", "expected"), [(None, ""), ("transaction", "mine")])
async def test_the_session_is_reset_unless_told_otherwise(url, reset, expected):
    async with compat.AsyncConnectionPool(url, **ONE, reset=reset) as pool:
        await value(pool, "select set_config('application_name', 'mine', false)")
        assert await value(pool, "show application_name") == expected


async def test_asyncpools_options_and_diagnoses(url):
    async with compat.AsyncConnectionPool(url, **ONE, settings={"work_mem": "5MB"}) as pool:
        assert await value(pool, "show work_mem") == "5MB"
        place = f"test_psycopg.py:{sys._getframe().f_lineno + 1}"
        async with pool.connection():
            with pytest.raises(compat.PoolTimeout, match=place):
                await asyncio.create_task(pool.getconn(0.01))
        assert await pool.native.health()
    with pytest.raises(asyncpool.ConfigError, match="max_lifetime"):
        compat.AsyncConnectionPool(url, pool_recycle=60)


def test_the_connect_timeout_comes_from_conninfo_or_kwargs():
    for arguments in ({"conninfo": "connect_timeout=25"}, {"kwargs": {"connect_timeout": 25}}):
        assert compat.AsyncConnectionPool(**arguments, **ONE).native.config.connect_timeout == 25


@pytest.mark.parametrize("unset", [None, 0, "0", -1])
def test_libpqs_ways_to_give_no_connect_timeout(unset):
    pool = compat.AsyncConnectionPool(kwargs={"connect_timeout": unset}, **ONE)
    assert pool.native.config.connect_timeout == 10


async def test_cancelling_at_any_step_gives_the_slot_back(url):
    async def check(conn):
        await conn.execute("select 1")

    async with compat.AsyncConnectionPool(url, **ONE, check=check) as pool:
        for steps in range(20):
            task = asyncio.create_task(value(pool, "select pg_sleep(30)"))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (task.cancelled(), pool.native.stats().in_use) == (True, 0)
        assert await value(pool, "select 1") == 1
