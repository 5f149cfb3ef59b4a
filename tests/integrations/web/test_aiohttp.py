"""The aiohttp integration, on its own server."""

import asyncio
import contextlib
import inspect

import aiohttp
import pytest
from aiohttp import test_utils, web

import asyncpool
from asyncpool.integrations.aiohttp import POOL, connection, setup, transaction
from asyncpool.testing import rollback
from tests.integrations.web.shop import INTEGRITY_ERRORS, NOBODY, insert, run, saved, scalar
from tests.rig import eventually

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)
cancelling_or_not = pytest.mark.parametrize("cancels", [True, False])


def app_with(pool, handler, path="/{tail:.*}", middlewares=()):
    app = web.Application(middlewares=middlewares)
    setup(app, pool, health_path="/health")
    app.router.add_get(path, handler)
    return app


@contextlib.asynccontextmanager
async def serving(app, cancels=False):
    runner = web.AppRunner(app, handler_cancellation=cancels)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession("http://{}:{}".format(*runner.addresses[0])) as client:
            yield client
    finally:
        await runner.cleanup()


async def get(client, path):
    async with client.get(path, allow_redirects=False) as answer:
        return answer.status, await answer.text()


@cancelling_or_not
async def test_the_status_tells_whether_the_write_was_committed(pool, cancels):
    async def write(request):
        n, customer, how, status = request.match_info["tail"].split("/")
        conn = await transaction(request)
        await conn.execute(insert(n, customer))
        if how == "raise":
            raise web.HTTPSeeOther("/") if status == "303" else web.HTTPNotFound()
        if how == "crash":
            raise ZeroDivisionError
        if how == "catch":
            with contextlib.suppress(*INTEGRITY_ERRORS):
                await conn.execute(insert(n))
        if how == "stream":
            response = web.StreamResponse(status=int(status))
            await response.prepare(request)
            await response.write(b"%d in use" % pool.stats().in_use)
            return response
        return web.Response(status=int(status))

    cases = [("return", 201), ("return", 400), ("raise", 303), ("raise", 404), ("catch", 409)]
    cases += [("stream", 200), ("stream", 400), ("crash", 500)]
    async with serving(app_with(pool, write), cancels) as client:
        for n, (how, status) in enumerate(cases):
            if status < 400:
                code, text = await get(client, f"/{n}/{NOBODY}/{how}/{status}")
                assert (code, text[:3]) == (500, "500")
            code, text = await get(client, f"/{n}/1/{how}/{status}")
            assert code == status and (how != "stream" or text == "0 in use")
            assert (n in await saved(pool)) == (status < 400), (how, status)
            assert pool.stats().in_use == 0
    assert not pool.is_open


@on_sqlite
async def test_a_handler_that_returns_no_response_commits_nothing(pool):
    async def write(request):
        await (await transaction(request)).execute(insert(1))

    async with serving(app_with(pool, write)) as client:
        with contextlib.suppress(aiohttp.ServerDisconnectedError):  # how aiohttp 3.10 answers
            assert (await get(client, "/"))[0] == 500
        assert (await saved(pool), pool.stats().in_use) == ([], 0)


@on_postgres
async def test_a_caught_sql_error_is_no_success(pool):
    async def write(request):
        conn = await transaction(request)
        await conn.execute(insert(1))
        with contextlib.suppress(*INTEGRITY_ERRORS):
            await conn.execute(insert(1))
        return web.Response(status=201)

    async with serving(app_with(pool, write)) as client:
        assert (await get(client, "/"))[0] == 500


@on_sqlite
@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_an_error_that_middleware_turns_into_a_page_commits_nothing(pool, depth):
    @web.middleware
    async def apologise(request, handler):
        try:
            return await handler(request)
        except ZeroDivisionError:
            return web.Response(text="sorry")

    async def write(request):
        await (await transaction(request)).execute(insert(1))
        raise ZeroDivisionError

    apps = [web.Application() for _ in range(depth + 1)]
    app = apps[0]
    setup(app, pool)
    apps[-1].router.add_get("/", write)
    apps[-1].middlewares.append(apologise)
    while len(apps) > 1:
        sub_app = apps.pop()
        apps[-1].add_subapp("/sub", sub_app)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:
        assert await get(client, "/sub" * depth + "/") == (200, "sorry")
        assert await saved(pool) == []


async def test_middleware_handler_and_child_tasks_share_one_lease(pool):
    @web.middleware
    async def authenticate(request, handler):
        await scalar(await connection(request), "select 1")
        return await handler(request)

    async def count(request):
        conn, *others = await asyncio.gather(
            transaction(request), connection(request), transaction(request)
        )
        assert others == [conn, conn]
        await conn.execute(
            f"update counter set n = {await scalar(conn, 'select n from counter')}+1"
        )
        return web.Response()

    # PostgreSQL's default isolation would let two such requests count the same number.
    pool.reconfigure(max_size=4 if pool.connector.write_lock else 1)
    async with serving(app_with(pool, count, middlewares=[authenticate])) as client:
        assert set(await asyncio.gather(*(get(client, "/") for _ in range(20)))) == {(200, "")}
        assert await pool.fetchval("select n from counter") == 20


@on_postgres
async def test_transaction_options(pool):
    async def read(request):
        options = {"isolation": "serializable", "settings": {"app.tenant": request.path}}
        conn = await transaction(request, readonly=True, **options)
        assert await transaction(request, readonly=True) is conn
        with pytest.raises(asyncpool.ConfigError, match="`settings`"):
            await transaction(request, readonly=True, settings={"app.tenant": "other"})
        names = ("app.tenant", "transaction_isolation", "transaction_read_only")
        return web.Response(text=" ".join([await conn.fetchval(f"show {name}") for name in names]))

    async with serving(app_with(pool, read)) as client:
        assert await get(client, "/7") == (200, "/7 serializable on")


@on_sqlite
async def test_a_websocket_does_not_pin_the_connection(pool):
    async def chat(request):
        conn = await transaction(request)
        await conn.execute(insert(1))
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        for late in (lambda: conn.execute("select 1"), lambda: transaction(request)):
            with pytest.raises(asyncpool.ConnectionReleased, match="borrows its own"):
                await late()
        await socket.send_json([pool.stats().in_use, await saved(pool)])
        await socket.close()
        return socket

    async with serving(app_with(pool, chat)) as client, client.ws_connect("/") as socket:
        assert await socket.receive_json() == [0, [1]]


@on_sqlite
async def test_exhaustion_is_503_and_only_the_log_says_why(pool, caplog):
    async def slow(request):
        await connection(request)
        await may_end.wait()
        return web.Response()

    may_end = asyncio.Event()
    pool.reconfigure(max_size=1)
    async with serving(app_with(pool, slow, "/orders/{id}")) as client:
        assert await get(client, "/health") == (200, '{"status": "healthy"}')
        hog = asyncio.create_task(get(client, "/orders/1"))
        line = f"test_aiohttp.py:{inspect.getsourcelines(slow)[1] + 2}"
        await eventually(lambda: [holder.awaiting for holder in pool.holders()] == [line])
        for limit in ({"acquire_timeout": 0.01}, {"max_waiters": 0}):
            pool.reconfigure(**limit)
            async with client.get("/orders/2") as answer:
                assert (answer.status, answer.headers["retry-after"]) == (503, "1")
                assert await answer.text() == "Service Unavailable"
        assert await get(client, "/health") == (200, '{"status": "saturated"}')
        may_end.set()
        await hog
        pool.suspend()
        assert await get(client, "/health") == (503, '{"status": "suspended"}')
    assert "for 'GET /orders/{id}', borrowed at test_aiohttp.py" in caplog.text


@cancelling_or_not
async def test_a_client_that_leaves(pool, cancels):
    async def write(request):
        await (await transaction(request)).execute(insert(1))
        has_written.set()
        await eventually(lambda: request.transport is None)
        return web.Response()

    has_written = asyncio.Event()
    async with serving(app_with(pool, write), cancels) as client:
        request = asyncio.create_task(get(client, "/"))
        await has_written.wait()
        request.cancel()
        await eventually(lambda: pool.stats().in_use == 0)
        assert await saved(pool) == ([] if cancels else [1])


async def test_several_pools_and_a_sub_app(pool):
    notes_key, notes = web.AppKey("notes", asyncpool.Pool), asyncpool.create_pool("sqlite://")

    async def write(request):
        await (await transaction(request, notes_key)).execute("insert into notes values (1)")
        await (await transaction(request)).execute(insert(request.query["n"], request.query["n"]))
        return web.Response()

    app, sub_app = web.Application(), web.Application()
    setup(app, pool)
    setup(sub_app, notes, key=notes_key)
    sub_app.router.add_get("/", write)
    app.add_subapp("/sub", sub_app)
    with pytest.raises(asyncpool.ConfigError, match="key="):
        setup(app, notes)
    async with serving(app) as client, rollback(app[POOL]):
        await notes.execute("create table notes (n int)")
        assert [(await get(client, f"/sub/?n={n}"))[0] for n in (1, NOBODY)] == [200, 500]
        assert (await saved(pool), await notes.fetchval("select count(*) from notes")) == ([1], 1)


async def test_forgetting_setup_is_named(caplog):
    app = web.Application()
    app.router.add_get("/", connection)
    async with serving(app) as client:
        assert (await get(client, "/"))[0] == 500
    assert "setup(app, pool)" in caplog.text


async def test_a_file_response_commits_only_if_it_has_its_file(pool):
    async def write(request):
        n, customer, name = request.match_info["tail"].split("/")
        await (await transaction(request)).execute(insert(n, customer))
        return web.FileResponse(__file__ if name == "file" else "/no/such/file")

    async with serving(app_with(pool, write)) as client:
        paths = ["/1/1/file", "/2/1/missing", f"/3/{NOBODY}/file"]
        assert [(await get(client, path))[0] for path in paths] == [200, 404, 500]
        assert (await saved(pool), pool.stats().in_use) == ([1], 0)


@on_sqlite
@pytest.mark.parametrize("status", [504, 200])
async def test_a_handler_that_middleware_times_out_commits_nothing(pool, status):
    @web.middleware
    async def give_up(request, handler):
        assert request.match_info.handler is write
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as timeouts["request"]:
                await handler(request)
        return web.Response(status=status)

    async def write(request):
        await (await transaction(request)).execute(insert(1))
        timeouts["request"].reschedule(0)
        await asyncio.Event().wait()

    timeouts = {}
    async with serving(app_with(pool, write, middlewares=[give_up])) as client:
        assert (await get(client, "/"))[0] == status
        assert await saved(pool) == []


@on_postgres
@pytest.mark.parametrize("writer", ["transaction", "connection", "pool"])
async def test_no_503_follows_a_commit(url, pool, writer):
    async def write(request):
        borrow = {"transaction": transaction, "connection": connection}.get(writer)
        await (await borrow(request) if borrow else pool).execute(insert(1))
        await busy.fetch("select 1")

    app = app_with(pool, write)
    app.router.add_post("/", write)
    async with asyncpool.create_pool(url, max_size=1) as busy, busy.acquire():
        busy.reconfigure(acquire_timeout=0)
        async with serving(app) as client, client.post("/") as answer:
            outcome = answer.status, await saved(pool)
    assert outcome == ((503, []) if writer == "transaction" else (500, [1]))


async def test_a_transaction_after_a_lookup_on_every_driver(tenants):
    pool, name, query = tenants

    async def use(request):
        tenant = await scalar(await connection(request), "select tenant from api_keys")
        conn = await transaction(request, settings={name: tenant})
        await run(conn, "update api_keys set uses = uses + 1")
        return web.Response(text=str(await scalar(conn, query)), status=int(request.path[1:]))

    async with serving(app_with(pool, use)) as client:
        assert [await get(client, path) for path in ("/200", "/409")] == [(200, "7"), (409, "7")]
        assert await pool.fetchval("select uses from api_keys") == 1


@on_postgres
async def test_a_transaction_cannot_begin_inside_the_handlers_own(pool, caplog):
    async def write(request):
        await (await connection(request)).execute(f"begin; {insert(1)}")
        await transaction(request)

    async with serving(app_with(pool, write)) as client:
        assert ((await get(client, "/"))[0], await saved(pool)) == (500, [])
    assert "a transaction of its own" in caplog.text


@on_sqlite
@pytest.mark.parametrize("owner", [0, 1])
@pytest.mark.parametrize("fails", ["never", "at start-up", "at clean-up"])
async def test_the_pool_outlives_all_sub_apps(pool, owner, fails):
    async def use(app):
        seen.append(await saved(pool))
        if fails == "at start-up":
            raise ZeroDivisionError
        yield
        seen.append(await saved(pool))
        if fails == "at clean-up":
            raise ZeroDivisionError

    apps, seen = [web.Application() for _ in range(3)], []
    setup(apps[owner], pool)
    apps[2].cleanup_ctx.append(use)
    apps[1].add_subapp("/sub", apps[2])
    apps[0].add_subapp("/sub", apps[1])
    runner = web.AppRunner(apps[0])
    for step in (runner.setup, runner.cleanup):
        with contextlib.suppress(ZeroDivisionError):
            await step()
    assert seen == ([[]] if fails == "at start-up" else [[], []])
    # After a failed start, aiohttp cleans up no sub-app.
    assert pool.is_open == (owner == 1 and fails == "at start-up")
    await pool.close()


@on_sqlite
async def test_a_client_that_stops_reading_is_dropped_only_if_it_holds_a_connection(pool):
    async def stream(request):
        response = web.StreamResponse()
        with contextlib.suppress(ConnectionError):
            async with pool.acquire() if request.path == "/db" else contextlib.nullcontext():
                await response.prepare(request)
                while True:
                    await response.write(b"x" * 1_000_000)
        ended.append(request.path)
        return response

    app, ended = web.Application(), []
    setup(app, pool, send_timeout=0.1)
    app.router.add_get("/{tail}", stream)
    async with serving(app) as client, client.get("/plain"), client.get("/db"):
        await eventually(lambda: ended)
        assert (ended, pool.stats().in_use) == (["/db"], 0)


@pytest.mark.parametrize("when", ["before", "inside"])
async def test_no_503_follows_a_commit_beside_the_requests_transaction(url, pool, when):
    async def write(request):
        conn = await (connection if when == "before" else transaction)(request)
        await conn.execute(insert(1))
        await (transaction(request) if when == "before" else conn.execute("commit"))
        await busy.fetch("select 1")

    app = app_with(pool, write)
    app.router.add_post("/", write)
    async with asyncpool.create_pool(url, max_size=1) as busy, busy.acquire():
        busy.reconfigure(acquire_timeout=0)
        async with serving(app) as client, client.post("/") as answer:
            assert (answer.status, await saved(pool)) == (500, [1])
