"""asyncpool.compat. Tests that take `create_pool` run on asyncpg's own pool too."""

import asyncio
import gc
import inspect
import io
import json
import socket
import ssl
import sys
from urllib.parse import urlsplit

import asyncpg
import httpx
import pytest
from fastapi import FastAPI
from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pgvector import Vector
from pgvector.asyncpg import register_vector

import asyncpool
from asyncpool import compat
from asyncpool.integrations.fastapi import lifespan
from tests.rig import eventually, free_port, with_port

PID = "select pg_backend_pid()"
ONE = {"min_size": 1, "max_size": 1}


@pytest.fixture(params=[asyncpg, compat], ids=["asyncpg", "compat"])
def create_pool(request, loop_errors):
    yield request.param.create_pool
    if request.param is asyncpg:
        # It is only the oracle, and logs an error when its close cancels a connect.
        gc.collect()
        loop_errors.clear()


@pytest.fixture
def url(postgres):
    """For tests that leave nothing behind."""
    return postgres.url


def require_parameters(create_pool, names):
    if (
        create_pool is asyncpg.create_pool
        and names - inspect.signature(create_pool).parameters.keys()
    ):
        pytest.skip("this version of asyncpg has no init_size")


def test_every_public_name_and_parameter_of_asyncpg_is_there():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind) for p in found if p.kind is not p.VAR_KEYWORD]

    pairs = [(asyncpg.create_pool, compat.create_pool)]
    names = [name for name in dir(asyncpg.Pool) if not name.startswith("_")]
    pairs += [(getattr(asyncpg.Pool, name), getattr(compat.Pool, name)) for name in names]
    for theirs, ours in pairs:
        shared = [parameter for parameter in parameters(ours) if parameter in parameters(theirs)]
        assert shared == parameters(theirs), theirs


async def test_a_program_in_the_style_of_asyncpgs_manual(create_pool, postgres_url):
    async def init(conn):
        await conn.set_type_codec(
            "json", encoder=json.dumps, decoder=json.loads, schema="pg_catalog"
        )

    class Row(asyncpg.Record):
        pass

    async with create_pool(postgres_url, min_size=2, max_size=3, init=init) as pool:
        assert isinstance(pool, asyncpg.Pool)
        assert (pool.get_min_size(), pool.get_max_size()) == (2, 3)
        assert (pool.get_size(), pool.get_idle_size(), pool.is_closing()) == (2, 2, False)
        assert await pool.execute("create table t (id int, doc json)") == "CREATE TABLE"
        insert = "insert into t values ($1, $2)"
        assert await pool.execute(insert, 1, {"a": 1}, timeout=5) == "INSERT 0 1"
        assert await pool.executemany(insert, [(2, [2])], timeout=5) is None
        assert await pool.fetchmany(f"{insert} returning id", [(3, 3), (4, 4)]) == [(3,), (4,)]
        assert await pool.fetchval("select * from t where id = 1", column=1) == {"a": 1}
        assert type(await pool.fetchrow("select 1", record_class=Row)) is Row
        assert [type(row) for row in await pool.fetch(query="select 1", record_class=Row)] == [Row]

        assert await pool.copy_records_to_table("t", records=[(5,)], columns=["id"]) == "COPY 1"
        assert await pool.copy_to_table("t", source=io.BytesIO(b"6,6\n"), format="csv") == "COPY 1"
        output = io.BytesIO()
        await pool.copy_from_query("select id from t where id > $1", 4, output=output)
        assert output.getvalue() == b"5\n6\n"
        assert await pool.copy_from_table("t", output=output) == "COPY 6"

        async with pool.acquire() as conn:
            assert isinstance(conn, asyncpg.Connection)
            assert (pool.get_size(), pool.get_idle_size()) == (2, 1)
            async with conn.transaction():
                with pytest.raises(asyncpg.DivisionByZeroError):
                    async with conn.transaction():
                        await conn.execute("delete from t; select 1 / 0")
                ids = [row["id"] async for row in conn.cursor("select id from t order by id")]
            assert ids == [1, 2, 3, 4, 5, 6]
            statement = await conn.prepare("select 2 ^ $1")
            assert await statement.fetchval(10) == 1024

        conn = await pool.acquire(timeout=None)
        heard = asyncio.Queue()

        def listener(connection, pid, channel, payload):
            heard.put_nowait((connection is conn, payload))

        await conn.add_listener("news", listener)
        await pool.execute("notify news, 'hello'")
        assert await heard.get() == (True, "hello")
        await conn.remove_listener("news", listener)
        await pool.release(conn, timeout=5)
        await pool.release(connection=conn)
    assert (pool.is_closing(), pool.get_size()) == (True, 0)


async def test_asyncpgs_except_clauses_still_catch(create_pool, url):
    pool = create_pool(url, **ONE)
    with pytest.raises(asyncpg.InterfaceError):
        await pool.acquire()
    async with pool:
        async with pool.acquire() as conn:
            statement = await conn.prepare("select 1")
            for timeout in (0.01, 0, -1):
                with pytest.raises(asyncio.TimeoutError):
                    await pool.acquire(timeout=timeout)
        for stale in (lambda: conn.fetchval("select 1"), statement.fetchval):
            with pytest.raises(asyncpg.InterfaceError):
                await stale()
        with pytest.raises(asyncio.TimeoutError):
            await pool.execute("select pg_sleep(30)", timeout=0.02)
        with pytest.raises(asyncpg.UndefinedTableError):
            await pool.fetch("select * from missing")
        with pytest.raises(asyncpg.InterfaceError):
            await pool.release(object())
    with pytest.raises(asyncpg.InterfaceError):
        await pool.fetchval("select 1")
    await pool.expire_connections()


async def test_errors_from_connecting_still_catch(create_pool, url):
    with pytest.raises(asyncpg.InvalidCatalogNameError):
        await create_pool(url, database="missing")
    async with create_pool(with_port(url, free_port()), min_size=0) as pool:
        with pytest.raises(ConnectionRefusedError):
            await pool.acquire(timeout=0.5)
        pool.set_connect_args(url, database="missing")
        with pytest.raises(asyncpg.InvalidCatalogNameError, match="missing"):
            await pool.acquire(timeout=1.5)


class Refused(Exception):
    def __init__(self, *, code):
        super().__init__(f"refused with {code}")
        self.code = code


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("this class is final")


@pytest.mark.parametrize("hook", ["connect", "init"])
@pytest.mark.parametrize(
    ("failure", "attribute"),
    [
        (socket.gaierror(-2, "Name or service not known"), "errno"),
        (ssl.SSLCertVerificationError(1, "certificate verify failed"), "strerror"),
        (asyncpg.PostgresError.new({"C": "28P01", "M": "no", "D": "wrong password"}), "detail"),
        (asyncpg.TargetServerAttributeNotMatched("no primary"), None),
        (ValueError("unknown type: public.vector"), None),
        (Refused(code=7), "code"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"), "reason"),
        (ExceptionGroup("two", [KeyError(), EOFError()]), "exceptions"),
        (Final("final"), "args"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_any_error_of_connect_or_init_keeps_its_class(url, hook, failure, attribute):
    async def fail(*args, **keywords):
        raise failure

    with pytest.raises(type(failure)):
        await compat.create_pool(url, **ONE, **{hook: fail})
    async with compat.create_pool(url, **ONE, **{hook: fail}, open_timeout=None) as pool:
        await eventually(lambda: pool.connect_error)
        with pytest.raises(type(failure)) as caught:
            await pool.acquire(timeout=0.01)
    error = caught.value
    assert str(failure).splitlines()[0] in str(error)
    assert error is failure or (isinstance(error, TimeoutError) and error.__cause__ is failure)
    assert attribute is None or getattr(error, attribute) == getattr(failure, attribute)


async def test_a_bad_dsn_raises_asyncpgs_error(create_pool):
    with pytest.raises(asyncpg.ClientConfigurationError):
        await create_pool("http://localhost/db")


async def test_opening_fails_if_a_later_connection_does(create_pool, postgres, postgres_url):
    made = []

    async def init(conn):
        made.append(conn)
        if len(made) == 2:
            raise LookupError("the second")

    with pytest.raises(LookupError):
        await create_pool(postgres_url, min_size=2, init=init)
    if create_pool is asyncpg.create_pool:
        made[0].terminate()  # which asyncpg forgets before 0.32
    await eventually(lambda: not postgres.backends(postgres_url))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_size": 0}, ValueError),
        ({"min_size": -1}, ValueError),
        ({"min_size": 3, "max_size": 2}, ValueError),
        ({"min_size": 3, "init_size": 2}, ValueError),
        ({"init_size": 11}, ValueError),
        ({"max_queries": 0}, ValueError),
        ({"max_inactive_connection_lifetime": -1}, ValueError),
        ({"connection_class": dict}, TypeError),
        ({"record_class": dict}, TypeError),
    ],
)
async def test_bad_arguments(create_pool, url, options, error):
    require_parameters(create_pool, options)
    with pytest.raises(error):
        create_pool(url, **options)


async def test_keywords_or_the_environment_serve_without_a_dsn(create_pool, url, monkeypatch):
    address = urlsplit(url)
    keywords = {"host": address.hostname, "port": address.port, "user": "postgres"}
    settings = {"application_name": "shop"}
    async with create_pool(**ONE, **keywords, server_settings=settings, timeout=30) as pool:
        assert await pool.fetchval("show application_name") == "shop"
    for name, value in keywords.items():
        monkeypatch.setenv(f"PG{name.upper()}", str(value))
    async with create_pool(**ONE, command_timeout=0.2, loop=asyncio.get_running_loop()) as pool:
        with pytest.raises(asyncio.TimeoutError):
            await pool.execute("select pg_sleep(30)")


async def test_min_size_is_a_floor_on_the_total(create_pool, postgres, postgres_url):
    sizes = {"min_size": 2, "init_size": 4, "max_size": 6}
    require_parameters(create_pool, sizes)
    async with create_pool(postgres_url, **sizes, max_inactive_connection_lifetime=1) as pool:
        assert (pool.get_size(), pool.get_init_size(), pool.get_min_size()) == (4, 4, 2)
        async with pool.acquire(), pool.acquire():
            await eventually(lambda: pool.get_size() == 2)
            assert pool.get_idle_size() == 0
        await pool.expire_connections()
        await pool.execute("select 1")
        await eventually(lambda: len(postgres.backends(postgres_url)) == pool.get_size() == 2)


async def test_max_queries_counts_queries_not_leases(create_pool, url):
    async with create_pool(url, **ONE, max_queries=30) as pool:
        first = await pool.fetchval(PID)
        assert await pool.fetchval(PID) == first
        async with pool.acquire() as conn:
            assert {await conn.fetchval(PID) for _ in range(30)} == {first}
        assert await pool.fetchval(PID) != first


async def test_set_connect_args_replaces_them_for_new_connections(create_pool, url, postgres_url):
    where = "select current_database(), current_setting('application_name')"
    async with create_pool(url, **ONE, server_settings={"application_name": "old"}) as pool:
        pool.set_connect_args(postgres_url)
        assert await pool.fetchrow(where) == ("postgres", "old")
        await pool.expire_connections()
        assert await pool.fetchrow(where) == (urlsplit(postgres_url).path[1:], "")


async def test_hooks_and_classes(create_pool, url):
    calls = []

    class Connection(asyncpg.Connection):
        async def answer(self):
            return await self.fetchrow("select 42")

    class Row(asyncpg.Record):
        pass

    async def connect(instance, *, flavour, **keywords):
        calls.append((instance, flavour, sorted(keywords)))
        return await asyncpg.connect(url, **keywords)

    def hook(name):
        async def run(conn):
            calls.append((name, isinstance(conn, asyncpg.Connection)))

        return run

    hooks = {name: hook(name) for name in ("init", "setup", "reset")}
    classes = {"connection_class": Connection, "record_class": Row}
    async with create_pool("a:b:c", connect=connect, flavour=1, **ONE, **hooks, **classes) as pool:
        async with pool.acquire() as conn:
            assert type(await conn.answer()) is Row
            await conn.execute("set application_name = kept")
        assert await pool.fetchval("show application_name") == "kept"
        assert calls[:5] == [
            ("a:b:c", 1, ["connection_class", "loop", "record_class"]),
            *((name, True) for name in ("init", "setup", "reset", "setup")),
        ]


async def test_a_connection_class_can_have_its_own_reset(create_pool, url):
    class Connection(asyncpg.Connection):
        def get_reset_query(self):
            return "set application_name = cleaned"

    async with create_pool(url, **ONE, connection_class=Connection) as pool:
        await pool.execute("select 1")
        assert await pool.fetchval("show application_name") == "cleaned"


async def test_pgvector(create_pool, pgvector_postgres, pgvector_url):
    pgvector_postgres.sql("create extension vector", database=pgvector_url)
    for hook in ("init", "setup"):
        async with create_pool(pgvector_url, **ONE, **{hook: register_vector}) as pool:
            for _ in range(2):
                assert await pool.fetchval("select $1::vector", [1, 2]) == Vector([1, 2])


async def test_opentelemetrys_instrumentation_sees_queries(create_pool, url):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with create_pool(url, **ONE) as pool:
        AsyncPGInstrumentor().instrument(tracer_provider=provider)
        try:
            await pool.fetchval("select 'shortcut'")
            async with pool.acquire() as conn:
                await conn.fetch("select 'handle'")
        finally:
            AsyncPGInstrumentor().uninstrument()
    texts = {value for span in spans.get_finished_spans() for value in span.attributes.values()}
    assert {"select 'shortcut'", "select 'handle'"} <= texts


async def test_asyncpools_options_and_methods_stand_beside_asyncpgs(url):
    pool = compat.create_pool(
        f"{url}?max_size=2",
        name="orders",
        acquire_timeout=20,
        settings={"work_mem": "5MB"},
        connect_args=lambda: {"server_settings": {"application_name": "first"}},
    )
    async with pool:
        assert (pool.stats().name, pool.get_min_size(), pool.get_max_size()) == ("orders", 2, 2)
        assert await pool.fetchval("show application_name") == "first"
        async with pool.transaction(readonly=True) as conn:
            assert await conn.fetchval("show work_mem") == "5MB"
            held = await pool.acquire()
            pool.reconfigure(acquire_timeout=0.01)
            with pytest.raises(asyncpool.PoolTimeout, match="all connections are busy"):
                await pool.acquire(timeout=None)
            await pool.release(held)
        pool.reconfigure(acquire_timeout=5, connect_args={"database": "template1"})
        assert await pool.fetchval("select current_database()") == "template1"
    with pytest.raises(asyncpool.ConfigError, match="max_lifetime"):
        compat.create_pool(url, pool_recycle=60)


@pytest.mark.parametrize(("commits", "status"), [(True, 500), (False, 503)])
async def test_a_request_that_may_have_committed_is_not_told_to_retry(url, commits, status):
    pool = compat.create_pool(url, **ONE)
    app = FastAPI(lifespan=lifespan(pool))

    @app.post("/")
    async def run_and_then_wait():
        if commits:
            await pool.execute("notify orders")
        async with pool.transaction(readonly=True):
            await pool.acquire(timeout=0.01)

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    client = httpx.AsyncClient(transport=transport, base_url="http://app")
    async with app.router.lifespan_context(app), client:
        assert (await client.post("/")).status_code == status


async def test_holders_name_the_callers_line(url):
    places = []

    async def setup(conn):
        places.append(pool.holders()[0].borrowed_at)

    async with compat.create_pool(url, **ONE, setup=setup) as pool:
        line = sys._getframe().f_lineno
        await pool.fetchval("select 1")
        await pool.release(await pool.acquire())
    assert [place.rpartition("/")[2] for place in places] == [
        f"test_asyncpg.py:{line + offset}" for offset in (1, 2)
    ]


async def test_a_waiter_gets_asyncpgs_error_when_the_pool_is_terminated(url):
    async with compat.create_pool(url, **ONE) as pool, pool.acquire():
        waiter = asyncio.create_task(pool.fetchval("select 1"))
        await eventually(lambda: pool.stats().waiting)
        pool.terminate()
        with pytest.raises(asyncpg.InterfaceError) as caught:
            await waiter
    assert isinstance(caught.value, asyncpool.PoolClosed)
