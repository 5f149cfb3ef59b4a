"""The FastAPI integration, through test clients."""

import asyncio
import contextlib
import functools
import inspect
import re
import traceback
from typing import Annotated, Any

import anyio.from_thread
import fastapi
import httpx
import pytest
from fastapi import (
    APIRouter,
    BackgroundTasks,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Request,
    Response,
    WebSocket,
)
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, StreamingResponse
from fastapi.testclient import TestClient

import asyncpool
from asyncpool.integrations.fastapi import (
    PooledStream,
    connection,
    health_router,
    lifespan,
    transaction,
)
from asyncpool.testing import rollback
from tests.integrations.web.shop import INTEGRITY_ERRORS, NOBODY, insert, run, saved, scalar
from tests.rig import eventually

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
TENANT = "select coalesce(current_setting('app.tenant', true), '')"
FASTAPI = tuple(map(int, fastapi.__version__.split(".")[:2]))
EXITS_LATE = (0, 118) <= FASTAPI < (0, 121)
without_lifespan = pytest.mark.skipif(EXITS_LATE, reason="this FastAPI needs the lifespan")


def exits_before_response(dependency):
    if EXITS_LATE:
        pytest.skip("this FastAPI has no such dependencies")
    return Depends(dependency, **({"scope": "function"} if FASTAPI >= (0, 121) else {}))


@contextlib.contextmanager
def raises_within(pattern):
    """Some versions of Starlette raise a stream's error in a group."""
    with pytest.raises(Exception) as raised:
        yield
    error = raised.value
    while isinstance(error, ExceptionGroup):
        [error] = error.exceptions
    assert re.search(pattern, "".join(traceback.format_exception_only(error)))


@pytest.fixture
def app(pool):
    return FastAPI(lifespan=lifespan(pool))


@contextlib.asynccontextmanager
async def serving(app, raises=False):
    transport = httpx.ASGITransport(app, raise_app_exceptions=raises)
    async with app.router.lifespan_context(app):
        async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
            yield client


async def test_the_status_tells_whether_the_write_was_committed(app, pool):
    @app.post("/{id}/{how}/{status}", status_code=201)
    async def write(
        id: int, how: str, status: int, response: Response, conn: Annotated[Any, transaction(pool)]
    ):
        await conn.execute(insert(id, NOBODY if how == "violate" else 1))
        if how == "raise":
            raise HTTPException(status)
        if how == "crash":
            raise ZeroDivisionError
        if how == "catch":
            with contextlib.suppress(*INTEGRITY_ERRORS):
                await conn.execute(insert(id))
        if how == "set":
            response.status_code = status
        elif how in ("return", "catch"):
            return JSONResponse({}, status)

    cases = [("plain", 201), ("violate", 500), ("crash", 500), ("catch", 409), ("set", 400)]
    cases += [(how, status) for how in ("raise", "return") for status in (303, 404, 503)]
    async with serving(app) as client:
        for n, (how, status) in enumerate(cases):
            assert (await client.post(f"/{n}/{how}/{status}")).status_code == status
            assert (n in await saved(pool)) == (status < 400), (how, status)
            assert pool.stats().in_use == 0


@on_postgres
async def test_a_caught_sql_error_is_no_success(app, pool):
    @app.post("/", status_code=201)
    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        with contextlib.suppress(*INTEGRITY_ERRORS):
            await conn.execute(insert(1))

    async with serving(app) as client:
        assert (await client.post("/")).status_code == 500
        assert await saved(pool) == []


async def test_a_write_left_uncommitted_on_a_connection_is_no_success(app, pool):
    @app.post("/")
    async def write(conn: Annotated[Any, connection(pool)]):
        await conn.execute("begin")
        await conn.execute(insert(1))

    async with serving(app) as client:
        assert (await client.post("/")).status_code == 500


@on_sqlite
async def test_an_error_that_a_dependency_swallows_commits_nothing(app, pool):
    async def swallow():
        with contextlib.suppress(ZeroDivisionError):
            yield

    @app.post("/")
    async def write(
        conn: Annotated[Any, transaction(pool)],
        _: Annotated[Any, exits_before_response(swallow)],
    ):
        await conn.execute(insert(1))
        raise ZeroDivisionError

    async with serving(app) as client:
        assert (await client.post("/")).status_code == 500
        assert await saved(pool) == []


@pytest.mark.parametrize("reader_first", [True, False])
async def test_one_lease_for_all_dependencies(app, pool, reader_first):
    async def read(conn: Annotated[Any, connection(pool)]):
        return conn, await scalar(conn, "select n from counter")

    router = APIRouter()

    @router.post("/count")
    async def count(seen: Annotated[Any, Depends(read)], conn: Annotated[Any, connection(pool)]):
        assert seen[0] is conn
        assert [(h.label, h.in_transaction) for h in pool.holders()] == [("POST /v1/count", True)]
        await conn.execute(f"update counter set n = {seen[1] + 1}")

    pool.reconfigure(max_size=1)
    order = [Depends(read), transaction(pool)]
    app.include_router(router, prefix="/v1", dependencies=order if reader_first else order[::-1])
    async with serving(app, raises=True) as client:
        await asyncio.gather(*(client.post("/v1/count") for _ in range(20)))
        assert await pool.fetchval("select n from counter") == 20


@on_sqlite
async def test_a_request_that_will_write_waits_for_its_turn_without_a_connection(app, pool):
    @app.post("/")
    async def write(
        reader: Annotated[Any, connection(pool)], conn: Annotated[Any, transaction(pool)]
    ):
        await conn.execute(insert(1))

    async with serving(app) as client:
        async with pool.transaction():
            request = asyncio.create_task(client.post("/"))
            await eventually(lambda: pool.stats().waiting == 1)
            assert pool.stats().in_use == 1
        assert (await request).status_code == 200


@on_postgres
async def test_settings_from_a_dependency_that_itself_reads(app, pool):
    async def tenant(x_token: Annotated[str, Header()], conn: Annotated[Any, connection(pool)]):
        return {"app.tenant": await conn.fetchval("select upper($1)", x_token)}

    for_tenant = transaction(pool, settings=Depends(tenant), isolation="Repeatable Read")

    @app.post("/{id}", dependencies=[for_tenant])
    async def write(id: int, conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(id, id))
        return [await conn.fetchval(TENANT), await conn.fetchval("show transaction_isolation")]

    @app.get("/")
    async def read(conn: Annotated[Any, connection(pool)]):
        return await conn.fetchval(TENANT)

    pool.reconfigure(max_size=1)
    async with serving(app) as client:
        answer = await client.post("/1", headers={"x-token": "a'; --"})
        assert answer.json() == ["A'; --", "repeatable read"]
        assert (await client.post(f"/{NOBODY}", headers={"x-token": "b"})).status_code == 500
        assert (await client.post("/2")).status_code == 422
        assert (await client.get("/")).json() == ""
        assert await saved(pool) == [1]


async def test_readonly(app, pool):
    @app.post("/")
    async def write(conn: Annotated[Any, transaction(pool, readonly=True)]):
        await conn.execute(insert(1))

    async with serving(app, raises=True) as client:
        with pytest.raises(Exception, match=r"read-?only"):
            await client.post("/")


@on_sqlite
async def test_options_that_cannot_work_are_named(app, pool):
    async def nothing():
        return {}

    app.post("/a/{id}", dependencies=[transaction(pool), transaction(pool, readonly=True)])(nothing)
    app.post("/b", dependencies=[transaction(pool), transaction(pool, settings=nothing)])(nothing)
    async with serving(app, raises=True) as client:
        with pytest.raises(asyncpool.ConfigError, match=r"POST /a/\{id\} .* `readonly`"):
            await client.post("/a/1")
        with pytest.raises(asyncpool.ConfigError, match=r"settings=\.\.\.\) first"):
            await client.post("/b")
    with pytest.raises(asyncpool.ConfigError, match="isolation"):
        transaction(pool, isolation="strong")
    with pytest.raises(asyncpool.ConfigError, match="got a str"):
        connection("sqlite://")
    with pytest.raises(asyncpool.ConfigError, match=r"lifespan\(pool\)"):
        lifespan(app)  # as FastAPI(lifespan=lifespan) would


async def test_streams_and_background_tasks_do_not_pin_the_connection(app, pool):
    async def use(conn):
        assert pool.stats().in_use == 0
        await conn.execute(insert(2))

    @app.post("/background")
    async def write(tasks: BackgroundTasks, conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        tasks.add_task(use, conn)

    @app.post("/stream")
    async def stream(conn: Annotated[Any, connection(pool)]):
        async def chunks():
            yield await use(conn)

        return StreamingResponse(chunks())

    async with serving(app, raises=True) as client:
        for path in ("/background", "/stream"):
            with raises_within(r"ConnectionReleased: .*PooledStream.*borrows its own"):
                await client.post(path)
        assert await saved(pool) == [1]


@pytest.mark.skipif(FASTAPI < (0, 134), reason="handlers cannot yield")
async def test_a_handler_that_yields_sends_no_success_for_a_write_it_cannot_make(app, pool):
    @app.post("/write")
    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        yield "saved"

    async def audit(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(2))

    @app.get("/read", dependencies=[Depends(audit), connection(pool)])
    async def read():
        yield await saved(pool)

    async with serving(app) as client:
        assert (await client.post("/write")).status_code == 500
        assert (await client.get("/read")).json() == [2]
    async with serving(app, raises=True) as client:
        with pytest.raises(asyncpool.ConfigError, match=r"POST /write yields.*PooledStream"):
            await client.post("/write")


async def test_a_pooled_stream_borrows_after_the_request_and_before_the_headers(app, pool):
    async def rows(conn):
        [holder] = pool.holders()
        yield f"{holder.label} {holder.borrowed_at.partition(':')[0]} "
        yield str(await scalar(conn, "select count(*) from orders"))

    @app.post("/export")
    async def write_and_export(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        return PooledStream(pool, rows, media_type="text/csv")

    @app.get("/export")
    async def export():
        return PooledStream(pool, rows)

    pool.reconfigure(max_size=1)
    async with serving(app, raises=True) as client:
        assert (await client.post("/export")).text == "POST /export request_lease.py 1"
        assert (await client.get("/export")).text == "GET /export test_fastapi.py 1"
        async with pool.acquire():
            pool.reconfigure(acquire_timeout=0)
            assert (await client.get("/export")).status_code == 503
            # FastAPI either answers HEAD without the body, or does not allow it.
            assert (await client.head("/export")).status_code in (200, 405)
    with pytest.raises(asyncpool.ConfigError, match="takes a function"):
        PooledStream(pool, rows(None))


@on_sqlite
async def test_a_handler_that_drops_a_handle_loses_no_slot(app, pool, caplog):
    @app.get("/")
    async def forgetful():
        await pool.acquire()

    async with serving(app) as client:
        assert [(await client.get("/")).status_code for _ in range(3)] == [200] * 3
        await eventually(lambda: pool.stats().in_use == 0)
    assert f"borrowed at test_fastapi.py:{inspect.getsourcelines(forgetful)[1] + 2}" in caplog.text


@on_sqlite
async def test_holders_show_the_route_and_the_line_awaited(app, pool):
    sub_app, may_end = FastAPI(), asyncio.Event()
    app.mount("/v2", sub_app)

    @sub_app.get("/orders/{id}")
    async def slow(id: int, conn: Annotated[Any, connection(pool)]):
        await may_end.wait()

    async with serving(app) as client:
        request = asyncio.create_task(client.get("/v2/orders/7?token=secret"))
        line = f"test_fastapi.py:{inspect.getsourcelines(slow)[1] + 2}"
        await eventually(lambda: [holder.awaiting for holder in pool.holders()] == [line])
        assert pool.holders()[0].label == "GET /v2/orders/{id}"
        may_end.set()
        await request


@on_sqlite
@pytest.mark.parametrize("limit", [{"acquire_timeout": 0.01}, {"max_waiters": 0}])
@pytest.mark.parametrize("path", ["/depends", "/own", "/group", "/middleware", "/sub/depends"])
def test_exhaustion_is_503_and_only_the_log_says_why(app, pool, caplog, limit, path):
    sub_app = FastAPI()
    app.mount("/sub", sub_app)
    app.add_middleware(CORSMiddleware, allow_origins=["*"])

    @app.middleware("http")
    async def borrow(request, call_next):
        if request.url.path == "/middleware":
            await pool.fetch("select 1")
        return await call_next(request)

    @app.get("/depends")
    @sub_app.get("/depends")
    async def depends(conn: Annotated[Any, connection(pool)]): ...

    @app.get("/own")
    async def own():
        await pool.fetch("select 1")

    @app.get("/group")
    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(pool.fetch("select 1"))

    async def hold():
        conn = await pool.acquire(label="the hog")
        pool.reconfigure(**limit)
        return conn

    pool.reconfigure(max_size=1)
    with TestClient(app) as client:
        conn = client.portal.call(hold)
        answer = client.get(path, headers={"origin": "http://site"})
        client.portal.call(conn.close)
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert answer.json() == {"detail": "Service Unavailable"}
    assert ("access-control-allow-origin" in answer.headers) == (path != "/middleware")
    assert f"GET {path}" in caplog.text and "the hog" in caplog.text


@on_sqlite
async def test_the_apps_own_handler_for_timeouts_wins(app, pool):
    app.add_exception_handler(asyncpool.PoolTimeout, lambda *_: JSONResponse({}, 429))
    app.get("/", dependencies=[connection(pool)])(lambda: None)
    async with serving(app) as client, pool.acquire(), pool.acquire():
        pool.reconfigure(acquire_timeout=0)
        assert (await client.get("/")).status_code == 429


def test_lifespans_combine_and_run_again(pool):
    other, events = asyncpool.create_pool("sqlite://"), []

    async def own(app):
        await other.execute("create table notes (n int)")
        yield {"greeting": "hello"}
        events.append((await saved(pool), await other.fetchval("select count(*) from notes")))

    app = FastAPI(lifespan=lifespan(own, pool, other))

    @app.post("/{id}")
    def sync_handler(
        id: int,
        request: Request,
        first: Annotated[Any, transaction(pool)],
        second: Annotated[Any, transaction(other)],
    ):
        anyio.from_thread.run(first.execute, insert(id))
        anyio.from_thread.run(second.execute, "insert into notes values (1)")
        return request.state.greeting

    for n in (1, 2):
        with TestClient(app) as client:
            assert client.post(f"/{n}").json() == "hello"
        assert not pool.is_open and not other.is_open
    assert events == [([1], 1), ([1, 2], 1)]


def test_rollback_with_the_synchronous_test_client(app, pool):
    @app.post("/")
    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))

    with TestClient(app) as client:
        with client.portal.wrap_async_context_manager(rollback(pool)):
            client.post("/")
            assert client.portal.call(saved, pool) == [1]
        assert client.portal.call(saved, pool) == []


def test_a_websocket_commits_and_releases_at_its_handshake(app, pool):
    router = APIRouter()

    @router.websocket("/chat/{customer}")
    async def chat(customer: int, socket: WebSocket, conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(customer, customer))
        [holder] = pool.holders()
        await socket.accept()
        await socket.send_json([holder.label, pool.stats().in_use, await saved(pool)])
        await socket.close()

    app.include_router(router, prefix="/v1")
    with TestClient(app) as client:
        with client.websocket_connect("/v1/chat/1") as socket:
            assert socket.receive_json() == ["WEBSOCKET /v1/chat/{customer}", 0, [1]]
        with pytest.raises(INTEGRITY_ERRORS), client.websocket_connect(f"/v1/chat/{NOBODY}"):
            pass


@on_sqlite
async def test_dependency_overrides(app, pool):
    @app.get("/")
    async def read(
        first: Annotated[Any, connection(pool)],
        second: Annotated[Any, transaction(pool, settings={"cache_size": 5})],
    ):
        return [conn if isinstance(conn, str) else conn.in_transaction for conn in (first, second)]

    async with serving(app, raises=True) as client:
        assert (await client.get("/")).json() == [True, True]
        app.dependency_overrides[transaction(pool, settings={"cache_size": 5})] = lambda: "writer"
        assert (await client.get("/")).json() == [False, "writer"]
        app.dependency_overrides[connection(pool).dependency] = lambda: "reader"
        assert (await client.get("/")).json() == ["reader", "writer"]
        app.dependency_overrides.clear()
        assert (await client.get("/")).json() == [True, True]


def test_nothing_shows_in_the_schema():
    pool = asyncpool.create_pool("sqlite://")

    async def tenant(x_tenant: Annotated[str, Header()]): ...

    async def create(id: int): ...

    ours, plain = FastAPI(lifespan=lifespan(pool)), FastAPI()
    ours.include_router(health_router(pool))
    ours.post("/{id}", dependencies=[connection(pool), transaction(pool, settings=tenant)])(create)
    plain.post("/{id}", dependencies=[Depends(tenant)])(create)
    assert ours.openapi() == plain.openapi()


@on_sqlite
async def test_health(app, pool, caplog):
    async def health():
        answer = await client.get("/health")
        return answer.status_code, answer.json()

    app.include_router(health_router(pool))
    async with serving(app) as client:
        assert await health() == (200, {"status": "healthy"})
        async with pool.acquire(), pool.acquire():
            assert await health() == (200, {"status": "saturated"})
        pool.suspend()
        assert await health() == (503, {"status": "suspended"})
    assert "max_size 2" in caplog.text


@pytest.mark.parametrize("how", ["dependency", "no file", "no file, as a page", "bad body"])
@pytest.mark.parametrize("apologises", [False, True])
async def test_an_error_after_the_handler_rolls_back(app, pool, tmp_path, how, apologises):
    async def fail_on_exit():
        yield
        raise RuntimeError

    first = exits_before_response(fail_on_exit) if how == "dependency" else Depends(lambda: None)

    @app.post("/")
    async def write(_: Annotated[Any, first], conn: Annotated[Any, transaction(pool)]) -> int:
        await conn.execute(insert(1))
        return {"dependency": 1, "bad body": "x"}.get(how) or FileResponse(tmp_path / "missing")

    if apologises:
        page = FileResponse(__file__) if "page" in how else RedirectResponse("/sorry", 303)
        for kind in (RuntimeError, fastapi.exceptions.ResponseValidationError):
            app.add_exception_handler(kind, lambda *_: page)
    async with serving(app) as client:
        assert (await client.post("/")).status_code == (page.status_code if apologises else 500)
        assert await saved(pool) == []


async def test_a_dependency_may_write_as_it_exits(app, pool):
    async def audit(conn: Annotated[Any, transaction(pool)]):
        yield
        await conn.execute(insert(1))

    @app.post("/")
    async def handler(_: Annotated[Any, exits_before_response(audit)]): ...

    async with serving(app, raises=True) as client:
        await client.post("/")
        assert await saved(pool) == [1]


@pytest.mark.parametrize("streams", [False, True])
async def test_a_failed_commit_reaches_the_apps_exception_handlers(app, pool, streams):
    @app.post("/")
    async def write(tasks: BackgroundTasks, conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1, NOBODY))
        tasks.add_task(pytest.fail, "the order was not saved")
        return StreamingResponse(iter("ok")) if streams else None

    for kind in INTEGRITY_ERRORS:
        app.add_exception_handler(kind, lambda *_: JSONResponse({}, 409))
    async with serving(app, raises=True) as client:
        assert (await client.post("/")).status_code == 409


@pytest.mark.parametrize("prefix", ["", "/sub"])
async def test_a_handler_that_outlasts_a_504_commits_nothing(app, pool, prefix):
    sub_app, has_written, has_answered = FastAPI(), asyncio.Event(), asyncio.Event()
    app.mount("/sub", sub_app)

    @app.middleware("http")
    async def give_up(request, call_next):
        waiting = asyncio.create_task(call_next(request))
        await has_written.wait()
        waiting.cancel()
        tasks = BackgroundTasks()
        tasks.add_task(asyncio.get_running_loop().call_soon_threadsafe, has_answered.set)
        return JSONResponse({}, 504, background=tasks)

    @app.post("/")
    @sub_app.post("/")
    async def write(tasks: BackgroundTasks, conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        tasks.add_task(pytest.fail, "the order was not saved")
        has_written.set()
        await has_answered.wait()

    async with serving(app, raises=True) as client:
        assert (await client.post(f"{prefix}/")).status_code == 504
        assert await saved(pool) == []


@on_sqlite
async def test_middleware_may_retry_and_borrow_afterwards(app, pool):
    def retrying(app):
        async def retry(scope, receive, send):
            await app(scope, receive, asyncio.Queue().put)
            await app(scope, receive, send)

        return retry

    app.add_middleware(retrying)

    @app.middleware("http")
    async def audit(request, call_next):
        response = await call_next(request)
        await pool.execute(insert(3))
        return response

    @app.post("/")
    async def write(conn: Annotated[Any, transaction(pool)]):
        order = orders.pop()
        await conn.execute(insert(order))
        return JSONResponse({}, 409 if orders else 200)

    orders = [2, 1]
    pool.reconfigure(max_size=1)
    async with serving(app, raises=True) as client:
        assert (await client.post("/")).status_code == 200
        assert await saved(pool) == [2, 3]


@pytest.mark.parametrize("writer", ["transaction", "connection", "pool"])
@pytest.mark.parametrize("refused", ["middleware", "stream", "handler"])
async def test_no_503_follows_a_commit(url, pool, writer, refused):
    busy = asyncpool.create_pool(url, max_size=1)
    app = FastAPI(lifespan=lifespan(pool, busy))
    dependency = {"transaction": transaction(pool), "connection": connection(pool)}.get(writer)

    @app.middleware("http")
    async def borrow_afterwards(request, call_next):
        response = await call_next(request)
        if refused == "middleware":
            await busy.fetch("select 1")
        return response

    @app.post("/")
    async def write(conn: Annotated[Any, dependency or Depends(lambda: pool)]):
        await conn.execute(insert(1))
        if writer == "connection" and url.startswith("sqlite"):
            await conn.commit()
        if refused == "handler":
            await busy.fetch("select 1")
        return PooledStream(busy, pytest.fail) if refused == "stream" else None

    async with serving(app) as client, busy.acquire():
        busy.reconfigure(acquire_timeout=0)
        answer = await client.post("/")
        can_roll_back = writer == "transaction" and refused != "middleware"
        outcome = answer.status_code, answer.headers.get("retry-after"), await saved(pool)
        assert outcome == ((503, "1", []) if can_roll_back else (500, None, [1]))


async def test_a_stream_after_a_write_is_not_overtaken_and_blocks_no_writer(app, pool):
    async def rows(conn):
        assert not others["waiting"].done()
        others["waiting"].cancel()
        await pool.release(others["holding"])
        yield str(await scalar(conn, "select count(*) from orders"))
        await pool.execute(insert(2))

    @app.post("/")
    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        others.update(holding=await pool.acquire(), waiting=asyncio.ensure_future(pool.acquire()))
        await eventually(lambda: pool.stats().waiting)
        return PooledStream(pool, rows)

    others = {}
    async with serving(app, raises=True) as client:
        assert (await client.post("/")).text == "1"
        assert await saved(pool) == [1, 2]
        assert pool.stats().in_use == 0


@on_sqlite
@pytest.mark.parametrize("has_middleware", [False, True])
async def test_a_client_that_stops_reading_loses_its_stream(app, pool, has_middleware):
    async def rows(conn):
        for _ in range(10):
            yield "x" * 100_000

    async def send(message):
        if message.get("body"):
            await eventually(lambda: pool.stats().in_use == 0)
        sent.append(message)

    app.get("/")(lambda: PooledStream(pool, rows, send_timeout=0.05))
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    sent = []
    async with serving(app):
        with raises_within("stopped reading"):
            await app(scope, asyncio.Event().wait, send)
        assert pool.stats().in_use == 0
    assert all(message["more_body"] for message in sent[1:])  # it must not look complete
    assert inspect.signature(PooledStream).parameters["send_timeout"].default == 20


@pytest.mark.parametrize("borrows", [False, True])
async def test_a_stream_cannot_write(app, pool, borrows):
    async def rows(conn):
        yield await conn.execute(insert(1))

    app.get("/", dependencies=[transaction(pool)] * borrows)(lambda: PooledStream(pool, rows))
    async with serving(app, raises=True) as client:
        with raises_within("(?i)read-?only"):
            await client.get("/")
        assert (await saved(pool), pool.stats().in_use) == ([], 0)


async def test_settings_from_a_lookup_on_every_driver(tenants):
    pool, name, query = tenants
    app = FastAPI(lifespan=lifespan(pool))

    async def tenant(conn: Annotated[Any, connection(pool)]):
        return {name: await scalar(conn, "select tenant from api_keys")}

    @app.post("/{status}", dependencies=[transaction(pool, settings=Depends(tenant))])
    async def use(status: int, conn: Annotated[Any, transaction(pool, settings=Depends(tenant))]):
        await run(conn, "update api_keys set uses = uses + 1")
        return JSONResponse(int(await scalar(conn, query)), status)

    async with serving(app, raises=True) as client:
        assert [(await client.post(f"/{status}")).json() for status in (200, 409)] == [7, 7]
        assert await pool.fetchval("select uses from api_keys") == 1


@pytest.mark.parametrize("status", [200, 404])
async def test_a_stream_has_the_settings_of_its_request(tenants, status):
    pool, name, query = tenants
    app = FastAPI(lifespan=lifespan(pool))

    async def rows(conn):
        yield str(await scalar(conn, query))

    @app.get("/", dependencies=[transaction(pool, settings={name: 7})])
    async def export(own: int = 0):
        return PooledStream(pool, rows, status, settings={name: own} if own else None)

    async with serving(app, raises=True) as client:
        assert [(await client.get(path)).text for path in ("/", "/?own=8")] == ["7", "8"]


@on_sqlite
async def test_a_router_that_is_included_twice(app, pool):
    router = APIRouter()

    async def read(conn: Annotated[Any, connection(pool)]):
        return [pool.holders()[0].label, conn.in_transaction]

    @router.get("/{id}")
    async def show(seen: Annotated[Any, Depends(read)]):
        return seen

    app.include_router(router, prefix="/a", dependencies=[Depends(read), transaction(pool)])
    app.include_router(router, prefix="/b")
    async with serving(app, raises=True) as client:
        assert (await client.get("/a/1")).json() == ["GET /a/{id}", True]
        assert (await client.get("/b/1")).json() == ["GET /b/{id}", False]


@on_sqlite
@without_lifespan
@pytest.mark.parametrize("status", [201, 409, 500])
@pytest.mark.parametrize("kind", ["json", "data", "files"])
@pytest.mark.parametrize("has_middleware", [False, True])
async def test_the_first_requests_of_an_app_without_the_lifespan(
    pool, status, kind, has_middleware
):
    app, router, calls = FastAPI(), APIRouter(), []
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))

    source = fastapi.Body(embed=True) if kind == "json" else fastapi.Form()

    @router.post("/{id}", dependencies=[Depends(lambda id: calls.append(id))])
    async def write(id: int, note: Annotated[str, source], conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(id, NOBODY if status == 500 else 1))
        return JSONResponse(note, status if status < 500 else 201)

    app.include_router(router, prefix="/v1")
    body = {kind: {"note": (None, "a&é") if kind == "files" else "a&é"}}
    async with pool, serving(app) as client:
        answers = await asyncio.gather(*(client.post(f"/v1/{n}", **body) for n in (1, 2)))
        answers.append(await client.post("/v1/3", **body))
        assert [answer.status_code for answer in answers] == [status] * 3
        assert status == 500 or {answer.json() for answer in answers} == {"a&é"}
        assert (await saved(pool), pool.stats().in_use) == ([1, 2, 3] * (status == 201), 0)
    assert sorted(calls) == ["1", "2", "3"]


@on_sqlite
@without_lifespan
@pytest.mark.parametrize(
    ("how", "status"),
    {
        "plain": 201,
        "def": 409,
        "set": 409,
        "redirect": 303,
        "raise": 404,
        "invalid": 422,
        "bad body": 500,
        "no file": 500,
        "busy": 503,
        "busy, with a handler": 429,
    }.items(),
)
async def test_the_status_of_a_first_request_tells_what_was_committed(pool, how, status):
    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))

    async def handler(n: int, response: Response) -> int:
        if how in ("redirect", "raise"):
            raise HTTPException(status)
        if how == "set":
            response.status_code = status
        if how.startswith("busy"):
            await pool.acquire(timeout=0)
        return {"bad body": "x", "no file": FileResponse("/no/such/file")}.get(how, n)

    app = FastAPI()
    if "handler" in how:
        app.add_exception_handler(asyncpool.PoolTimeout, lambda *_: JSONResponse({}, 429))
    add = app.post("/", status_code=201, dependencies=[Depends(write), connection(pool)])
    add((lambda: JSONResponse({}, status)) if how == "def" else handler)
    pool.reconfigure(max_size=1)
    async with pool, serving(app) as client:
        answer = await client.post("/?n=x" if how == "invalid" else "/?n=1")
        assert (answer.status_code, pool.stats().in_use) == (status, 0)
        assert await saved(pool) == [1] * (status < 400)


@on_sqlite
@without_lifespan
async def test_a_stream_that_is_the_first_request_has_its_settings(pool):
    async def rows(conn):
        yield str(await scalar(conn, "pragma cache_size"))

    app, for_tenant = FastAPI(), transaction(pool, settings={"cache_size": 7})
    app.get("/", dependencies=[for_tenant])(lambda: PooledStream(pool, rows))
    async with pool, serving(app, raises=True) as client:
        assert [(await client.get("/")).text for _ in range(2)] == ["7", "7"]


@on_sqlite
@without_lifespan
def test_a_websocket_may_be_the_first_request_of_an_app_with_its_own_lifespan(pool):
    @contextlib.asynccontextmanager
    async def own(app):
        async with pool:
            yield

    app, router = FastAPI(lifespan=own), APIRouter()

    @router.websocket("/chat")
    async def chat(socket: WebSocket):
        await socket.accept()
        await socket.send_json([await socket.receive_text(), await saved(pool)])
        await socket.close()

    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))

    app.include_router(router, prefix="/v1", dependencies=[Depends(write)])
    with TestClient(app) as client, client.websocket_connect("/v1/chat") as socket:
        socket.send_text("hello")
        assert socket.receive_json() == ["hello", [1]]


@on_sqlite
@pytest.mark.parametrize("catcher", ["route class", "dependency"])
@pytest.mark.parametrize("is_async", [True, False])
async def test_an_error_that_the_route_turns_into_a_redirect_commits_nothing(
    app, pool, catcher, is_async
):
    class Apologising(fastapi.routing.APIRoute):
        def get_route_handler(self):
            handler = super().get_route_handler()

            async def apologise(request):
                with contextlib.suppress(ZeroDivisionError):
                    return await handler(request)
                return RedirectResponse("/sorry", 303)

            return apologise

    async def apologise():
        try:
            yield
        except ZeroDivisionError:
            raise HTTPException(303, headers={"location": "/sorry"}) from None

    is_class = catcher == "route class"
    router = APIRouter(**{"route_class": Apologising} if is_class else {})

    async def write(conn: Annotated[Any, transaction(pool)]):
        await conn.execute(insert(1))
        raise ZeroDivisionError

    def write_in_a_thread(conn: Annotated[Any, transaction(pool)]):
        anyio.from_thread.run(write, conn)

    add = router.post("/", dependencies=[] if is_class else [Depends(apologise)])
    add(write if is_async else write_in_a_thread)
    app.include_router(router)
    async with serving(app) as client:
        for _ in range(2):
            assert ((await client.post("/")).status_code, await saved(pool)) == (303, [])


@on_sqlite
async def test_a_decorator_may_refuse_before_its_async_handler_starts(app, pool):
    async def write(conn: Annotated[Any, transaction(pool)]): ...

    @app.post("/")
    @functools.wraps(write)
    def forbid(conn):
        raise HTTPException(403)

    async with serving(app) as client:
        assert ((await client.post("/")).status_code, pool.stats().in_use) == (403, 0)
