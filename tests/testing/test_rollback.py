"""asyncpool.testing.rollback, on real databases."""

import asyncio
import contextlib
import sqlite3
from typing import Annotated, Any

import asyncpg
import httpx
import pytest
from fastapi import FastAPI
from sqlalchemy import text

import asyncpool
from asyncpool.integrations.fastapi import lifespan, transaction
from asyncpool.integrations.sqlalchemy import create_async_engine
from asyncpool.testing import rollback
from tests.integrations.web.shop import INTEGRITY_ERRORS, SCHEMA, insert, scalar
from tests.rig import eventually

COUNT = "select count(*) from orders"
TENANT = "select coalesce(current_setting('app.tenant', true), '')"

on_postgres = pytest.mark.parametrize("pool", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("pool", ["sqlite", "memory"], indirect=True)


@pytest.fixture(params=["postgres", "sqlite", "memory"])
async def pool(request, tmp_path):
    """An open pool with one order, which must be all that is there after the test."""
    urls = {
        "sqlite": f"sqlite:///{tmp_path}/a shop #1.db".replace("#", "%23"),
        "memory": "sqlite://",
    }
    url = urls.get(request.param) or request.getfixturevalue("postgres_url")
    async with asyncpool.create_pool(url, max_size=4, acquire_timeout=20) as pool:
        for statement in SCHEMA:
            await pool.execute(statement)
        await pool.execute(insert(0))
        yield pool
        assert [tuple(row) for row in await pool.fetch("select id from orders")] == [(0,)]
        assert await pool.fetchval("select n from counter") == 0
        assert pool.stats().in_use == 0


def client_of(pool):
    app = FastAPI(lifespan=lifespan(pool))

    @app.post("/orders/{id}", status_code=201)
    async def create(id: int, conn: Annotated[Any, transaction(pool)], customer: int = 1):
        n = await scalar(conn, "select n from counter")
        await conn.execute(insert(id, customer))
        await conn.execute(f"update counter set n = {n + 1}")

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://shop")


async def test_undoes_every_way_of_writing(pool):
    mark = "$1" if "Asyncpg" in type(pool.connector).__name__ else "?"
    async with rollback(pool):
        await pool.execute(insert(1))
        await pool.executemany(f"insert into orders values ({mark}, 1)", [(2,), (3,)])
        assert await pool.fetchval(insert(4) + " returning id") == 4
        assert (await pool.fetchrow(insert(5) + " returning id"))[0] == 5
        assert len(await pool.fetch(insert(6) + " returning id")) == 1
        async with pool.transaction() as conn:
            await conn.execute(insert(7))
        async with pool.acquire() as conn:
            await conn.execute("begin")
            await conn.execute(insert(8))
            await conn.execute("COMMIT;")
        await pool.execute("create table extra (n int)")
        assert await pool.fetchval(COUNT) == 9
    await pool.execute("create table extra (n int)")


async def test_undoes_a_test_that_fails(pool):
    with pytest.raises(ZeroDivisionError):
        async with rollback(pool):
            await pool.execute(insert(1))
            raise ZeroDivisionError


async def test_a_failure_undoes_only_its_own_work(pool):
    async with rollback(pool):
        await pool.execute(insert(1))
        with pytest.raises(INTEGRITY_ERRORS):
            await pool.execute(insert(1))
        with pytest.raises(ZeroDivisionError):
            async with pool.transaction() as conn:
                await conn.execute(insert(2))
                raise ZeroDivisionError
        async with pool.acquire() as conn:
            with pytest.raises((asyncpg.PostgresError, sqlite3.Error)):
                await conn.execute("select * from nowhere")
            assert await scalar(conn, COUNT) == 2


async def test_work_left_uncommitted_is_reported_as_usual(pool):
    async with rollback(pool):
        await pool.execute(insert(1))
        async with pool.acquire() as conn:
            await conn.execute("begin")
            assert await scalar(conn, COUNT) == 2
        with pytest.raises(asyncpool.UncommittedWork):
            async with pool.acquire() as conn:
                await conn.execute("begin")
                await conn.execute(insert(2))
        assert await pool.fetchval(COUNT) == 2
        with pytest.raises(asyncpool.ConnectionReleased):
            await conn.execute(insert(3))


async def test_concurrent_requests_and_deferred_constraints(pool):
    async with rollback(pool), client_of(pool) as client:
        posts = (client.post(f"/orders/{n}?customer={1 + n % 2}") for n in range(1, 21))
        assert [answer.status_code for answer in await asyncio.gather(*posts)] == [500, 201] * 10
        assert await pool.fetchval(COUNT) == 11
        assert await pool.fetchval("select n from counter") == 10


async def test_constraints_stay_deferred_until_each_commit(pool):
    async with rollback(pool):
        for n in (2, 3):
            async with pool.transaction() as conn:
                await conn.execute(insert(n, customer=n))
                await conn.execute(f"insert into customers values ({n})")
        with pytest.raises(INTEGRITY_ERRORS):
            await pool.execute(insert(4, customer=4))
        assert await pool.fetchval(COUNT) == 3


async def test_holding_a_connection_while_calling_the_app(pool):
    async with rollback(pool), client_of(pool) as client, pool.acquire() as conn:
        assert await scalar(conn, COUNT) == 1
        assert (await client.post("/orders/1")).status_code == 201
        assert await scalar(conn, COUNT) == 2


async def test_a_readonly_transaction_refuses_writes_and_only_its_own(pool):
    async with rollback(pool):
        with pytest.raises(Exception, match=r"read-?only"):
            async with pool.transaction(readonly=True) as conn:
                await conn.execute(insert(1))
        async with pool.transaction(readonly=True) as conn:
            assert await scalar(conn, COUNT) == 1
        await pool.execute(insert(1))


async def test_a_lifespan_can_run_inside(pool):
    async with rollback(pool):
        for n in (1, 2):
            async with lifespan(pool)(FastAPI()):
                await pool.execute(insert(n))
                assert await pool.fetchval(COUNT) == n + 1


async def test_sqlalchemy_on_the_pool(pool):
    engine = create_async_engine(pool)
    async with rollback(pool):
        with pytest.raises(Exception, match=r"(?i)unique"):
            async with engine.begin() as conn:
                await conn.execute(text(insert(1)))
                await conn.execute(text(insert(1)))
        async with engine.begin() as conn:
            await conn.execute(text("insert into orders values (:n, 1)"), [{"n": 1}, {"n": 2}])
            assert len(await (await conn.stream(text("select * from orders"))).all()) == 3
        assert await pool.fetchval(COUNT) == 3


@pytest.mark.parametrize("pool", ["postgres", "sqlite"], indirect=True)
async def test_opens_a_closed_pool_for_the_block(pool):
    await pool.close()
    async with rollback(pool):
        await pool.execute(insert(1))
    assert not pool.is_open
    await pool.open()


@on_sqlite
async def test_commit_on_the_handle_and_scripts(pool):
    async with rollback(pool):
        async with pool.acquire() as conn:
            await conn.execute(insert(1))
            await conn.commit()
            await conn.executescript(f"begin; {insert(2)}; commit;")
        assert await pool.fetchval(COUNT) == 3


async def test_sqlite_keeps_its_options_and_refuses_attached_databases(tmp_path):
    async def attach(conn):
        await conn.execute("attach ? as other", [str(tmp_path / "other.db")])

    url = f"sqlite:///{tmp_path}/a.db?isolation_level=none"
    async with rollback(asyncpool.create_pool(url, settings={"cache_size": 123})) as pool:
        async with pool.acquire() as conn:
            assert (conn.isolation_level, await scalar(conn, "pragma cache_size")) == (None, 123)
    with pytest.raises(asyncpool.PoolError, match="attached"):
        async with rollback(asyncpool.create_pool(url, init=attach)):
            pass


@on_postgres
async def test_the_handle_works_like_asyncpg(pool):
    async with rollback(pool), pool.acquire() as conn:
        assert isinstance(conn, asyncpg.Connection)
        prepared = await conn.prepare("insert into orders values ($1, 1) returning id")
        assert await prepared.fetchval(1) == 1
        with pytest.raises(asyncpg.UniqueViolationError):
            await prepared.fetchval(1)
        await conn.copy_records_to_table("orders", records=[(2, 1)])
        async with conn.transaction(isolation="serializable"):
            await conn.executemany("insert into orders values ($1, 1)", [(3,)])
            with pytest.raises(asyncpg.UniqueViolationError):
                async with conn.transaction():
                    await conn.execute(insert(4))
                    await conn.execute(insert(4))
            query = "select id from orders order by id"
            assert [row["id"] async for row in conn.cursor(query)] == [0, 1, 2, 3]
            assert len(await (await conn.cursor(query)).fetch(2)) == 2
        assert not conn.is_in_transaction()


@on_postgres
async def test_a_caught_error_still_fails_the_commit(pool):
    async with rollback(pool):
        with pytest.raises(asyncpool.UncommittedWork):
            async with pool.transaction() as conn:
                await conn.execute(insert(1))
                with contextlib.suppress(asyncpg.UniqueViolationError):
                    await conn.execute(insert(1))
        with pytest.raises(asyncpool.UncommittedWork):
            async with pool.acquire() as conn, conn.transaction():
                with contextlib.suppress(asyncpg.UniqueViolationError):
                    await conn.execute(insert(0))
        assert await pool.fetchval(COUNT) == 1


@on_postgres
@pytest.mark.parametrize("script", [f"{insert(2)}; commit", f"rollback; {insert(2)}"])
async def test_a_script_cannot_commit(pool, script):
    async with rollback(pool):
        await pool.execute(insert(1))
        for statement in (script, insert(3)):
            with pytest.raises(asyncpool.PoolError, match="a script ran COMMIT or ROLLBACK"):
                await pool.execute(statement)


@on_postgres
async def test_holding_a_transaction_while_calling_the_app(pool):
    async with rollback(pool), client_of(pool) as client, pool.transaction() as conn:
        await conn.execute(insert(1))
        posts = (client.post(f"/orders/{n}?customer={n - 1}") for n in (2, 3))
        assert [answer.status_code for answer in await asyncio.gather(*posts)] == [201, 500]
        assert await conn.fetchval(COUNT) == 3


@on_postgres
async def test_waiting_for_a_stranger_inside_a_transaction_says_why(pool):
    async def stranger():
        await may_go.wait()
        await pool.execute(insert(1))

    pool.reconfigure(acquire_timeout=0.5)
    async with rollback(pool):
        may_go = asyncio.Event()
        task = asyncio.create_task(stranger())
        async with pool.transaction():
            may_go.set()
            with pytest.raises(asyncpool.PoolTimeout, match="one at a time"):
                await task
    pool.reconfigure(acquire_timeout=20)


async def test_settings_belong_to_their_lease_or_transaction(postgres_url):
    async def init(conn):
        await conn.execute("set app.region = 'north'")

    pool = asyncpool.create_pool(postgres_url, init=init, settings={"statement_timeout": "7s"})
    async with rollback(pool):
        async with pool.transaction(settings={"app.tenant": "7", "role": "pg_monitor"}) as conn:
            assert await pool.fetchval(TENANT) == ""
            assert await conn.fetchval(TENANT) == "7"
            assert await conn.fetchval("select current_user") == "pg_monitor"
        async with pool.acquire() as conn:
            assert await conn.fetchval("select current_user = session_user")
            await conn.execute("set app.tenant = '8'; set statement_timeout = '9s'")
            async with conn.transaction():
                await conn.execute("set local app.tenant = '9'")
            assert await pool.fetchval(TENANT) == ""
            assert await conn.fetchval(TENANT) == "8"
        assert await pool.fetchval(TENANT) == ""
        assert await pool.fetchval("show statement_timeout") == "7s"
        assert await pool.fetchval("show app.region") == "north"


@on_postgres
async def test_cancelled_borrowers_do_not_spoil_the_test(pool, postgres):
    async def write(n, sleep=0):
        async with pool.transaction() as conn:
            await conn.execute(insert(n))
            await conn.execute(f"select pg_sleep({sleep})")
            await asyncio.Event().wait()

    sleeping = "select 1 from pg_stat_activity where wait_event = 'PgSleep'"
    async with rollback(pool):
        await pool.execute(insert(1))
        for work in (write(2, 60), pool.execute("select pg_sleep(60)")):
            task = asyncio.create_task(work)
            await eventually(lambda: postgres.sql(sleeping))
            task.cancel()
            assert await pool.fetchval(COUNT) == 2
        for steps in range(60):
            task = asyncio.create_task(write(2))
            for _ in range(steps):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        assert await pool.fetchval(COUNT) == 2


async def test_behind_pgbouncer(pgbouncer_url):
    async with asyncpool.create_pool(pgbouncer_url, pgbouncer=True, max_size=2) as pool:
        await pool.execute("create table orders (id int)")
        async with rollback(pool):
            await pool.execute("insert into orders values ($1)", 1)
            assert await pool.fetchval(COUNT) == 1
        assert await pool.fetchval(COUNT) == 0


@on_postgres
@pytest.mark.parametrize(("last", "rows"), [("select 1", [0, 2]), ("commit", [0, 1])])
async def test_run_transaction_repeats_only_what_was_not_committed(pool, last, rows):
    attempts = []

    async def work(conn):
        attempts.append(conn)
        await conn.execute(insert(len(attempts)))
        await conn.execute(last)
        if len(attempts) == 1:
            await conn.execute("do $$ begin raise exception using errcode = '40001'; end $$")

    async with rollback(pool):
        with contextlib.suppress(asyncpg.SerializationError):
            await pool.run_transaction(work)
        assert [id for (id,) in await pool.fetch("select id from orders order by id")] == rows


@on_postgres
async def test_a_pool_that_is_opened_again_inside_can_lock_and_listen(pool):
    async with rollback(pool):
        await pool.close()
        async with pool, pool.lock("a"), pool.listen("a"):
            await pool.execute(insert(1))
            assert await pool.fetchval(COUNT) == 2


@on_postgres
async def test_arguments_by_keyword_count_as_in_production(pool):
    async with rollback(pool), pool.acquire() as conn:
        await conn.fetch(query="create temp table t () on commit drop")
        assert await conn.fetchval("select to_regclass('t')") is None
        with pytest.raises(ValueError, match="isolation"):
            conn.transaction(isolation="serialisable")


async def test_other_connectors_are_refused():
    class Plain(asyncpool.Connector):
        async def connect(self):
            return object()

        async def close(self, conn):
            pass

    with pytest.raises(asyncpool.PoolError, match="not on Plain"):
        async with rollback(asyncpool.create_pool(Plain())):
            pass


async def outcomes(pool, leases):
    """The value or error of each statement. A list of statements is one lease."""
    seen = []
    for statements in leases:
        async with pool.acquire() as conn:
            for sql in statements:
                try:
                    is_query = sql.startswith(("select", "show", "fetch"))
                    seen.append((sql, await (conn.fetchval if is_query else conn.execute)(sql)))
                except asyncpg.PostgresError as error:
                    seen.append((sql, error.sqlstate))
    return seen


def committed(*statements):
    return ["begin", *statements, "commit"]


LOCKS = "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
MIDNIGHT = "select timestamptz '2024-01-02'"
ROWS = "select count(*) from t"
STAGE = """
    create function stage() returns int language plpgsql
    as $$ begin create temp table t (n int) on commit drop; return 1; end $$
"""
LEASES = {
    "on commit drop": [committed("create temp table t (n int) on commit drop", ROWS) * 2] * 2,
    "drop without begin": [["create temp table t on commit drop as select 1", ROWS] * 2],
    "drop by any spelling": [
        committed("""CREATE LOCAL TEMPORARY TABLE "T 1" (s text default ';')\nON COMMIT DROP""") * 2
    ],
    "drop in a function": [committed("select stage()") * 2 + ["select stage()"] * 2],
    "drop one of two": [
        ["create temp table t (); create temp table u () on commit drop", ROWS, "select from u"]
    ],
    "one name, two clauses": [
        [*committed("create temp table t () on commit drop"), "create temp table t ()", ROWS]
    ],
    "on commit delete rows": [
        [
            "create temp table t (n int) on commit delete rows",
            *committed("insert into t values (1)", ROWS) * 2,
            *("insert into t values (1)", ROWS),
        ]
    ],
    "temporary objects": [
        [
            "create temp table t (n serial); create temp view v as table t",
            "create function pg_temp.f() returns int as 'select 1' language sql",
            *("create type pg_temp.pair as (n int)", "insert into t default values", ROWS),
        ]
    ]
    * 2,
    "cursors": [
        [
            *committed("declare c cursor for select 1") * 2,
            *committed("declare held cursor with hold for select 1"),
            *("fetch c", "fetch held"),
        ]
    ]
    * 2,
    "prepared statements": [["begin", "prepare p as select 1", "rollback", "execute p"]] * 2,
    "transaction locks": [
        [*committed("select pg_advisory_xact_lock(1)", LOCKS), LOCKS],
        ["select set_config('app.tenant', '1', false), pg_advisory_xact_lock(1)", LOCKS, TENANT],
    ],
    "session locks": [
        ["select pg_advisory_lock(-1), pg_advisory_lock_shared(-2, 3)"] * 2 + [LOCKS],
        [LOCKS],
    ],
    "local settings": [
        ["select set_config('app.tenant', '1', true)", TENANT],
        ["set local app.tenant = 2; select 1", TENANT],
        ["set app.tenant = 3", *committed("set local app.tenant = 4", TENANT), TENANT],
    ],
    "time zones": [
        [*committed("set local timezone = 'Asia/Tokyo'", MIDNIGHT), MIDNIGHT],
        [MIDNIGHT, "set timezone = 'America/Lima'", MIDNIGHT],
        [MIDNIGHT],
    ],
    "a temp table hides a real one": [
        [COUNT],
        [*committed("create temp table orders () on commit drop", COUNT), COUNT],
        ["create temp table orders ()", COUNT],
        [COUNT],
    ],
    "comments beside begin and commit": [
        ["/* a */ begin", "set local app.tenant = 1", TENANT, "commit; /* b */", TENANT],
        ["BEGIN -- not read only", "create temp table t ()", "-- c\nrollback", ROWS],
    ],
    "session settings": [
        [*committed("set app.tenant = 1", "set local app.tenant = 2"), TENANT],
        [TENANT, "begin", "set app.tenant = 3", "rollback", TENANT],
        ["set app.tenant = 4", *committed("reset app.tenant"), TENANT],
    ],
}


@on_postgres
@pytest.mark.parametrize("leases", LEASES.values(), ids=LEASES)
async def test_what_a_commit_or_a_release_ends_is_as_in_production(pool, leases):
    await pool.execute(STAGE)
    expected = await outcomes(pool, leases)
    async with rollback(pool):
        assert await outcomes(pool, leases) == expected


@on_postgres
async def test_temp_tables_last_as_long_as_their_lease_or_transaction(pool):
    engine = create_async_engine(pool)
    async with rollback(pool), pool.acquire() as holder, engine.connect() as conn:
        await holder.execute("create temp table mine as select 1")
        for _ in range(2):
            await pool.execute("create temp table theirs ()")
            await conn.execute(text("create temp table t () on commit drop"))
            await conn.execute(text("set app.tenant = '7'"))
            await conn.commit()
            assert await pool.fetchval(TENANT) == ""
        assert await conn.scalar(text(TENANT)) == "7"
        assert await holder.fetchval("table mine") == 1


async def test_readers_see_the_test_and_cannot_write_or_end_it(pool):
    refused = (asyncpg.PostgresError, sqlite3.Error)
    reader = pool.reader()
    async with rollback(pool):
        await pool.execute(insert(1))
        for sql in (insert(2), "select nothing"):
            with pytest.raises(refused):
                await reader.fetch(sql)
        for sql in ("commit", "/* a */ rollback and chain", "begin", "select pg_advisory_lock(1)"):
            with contextlib.suppress(*refused):
                await reader.fetch(sql)
        assert await asyncio.gather(*(reader.fetchval(COUNT) for _ in range(8))) == [2] * 8
        await pool.execute(insert(2))
    assert await reader.fetchval(COUNT) == 1


@on_postgres
async def test_a_read_leaves_nothing_in_the_shared_session(pool):
    locks = "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
    async with rollback(pool):
        assert await pool.reader({"app.tenant": 7}).fetchval(TENANT) == "7"
        await pool.reader().fetch(
            "select set_config('app.tenant', '8', false), pg_advisory_lock(1)"
        )
        assert (await pool.fetchval(TENANT), await pool.fetchval(locks)) == ("", 0)
