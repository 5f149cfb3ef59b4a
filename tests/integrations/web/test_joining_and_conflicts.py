"""`join=True` inside a request, and the answer to a serialization failure, in both frameworks."""

import asyncio
import contextlib
from typing import Annotated, Any

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from fastapi import BackgroundTasks, FastAPI, Response

import asyncpool
from asyncpool.integrations import aiohttp as on_aiohttp
from asyncpool.integrations import fastapi as on_fastapi
from tests.integrations.web.shop import insert, run, saved

CONFLICT = "do $$ begin raise serialization_failure; end $$"
CONFLICT_AT_COMMIT = """
    create function conflict() returns trigger language plpgsql
        as $$ begin raise deadlock_detected; end $$;
    create constraint trigger conflict after insert on orders initially deferred
        for each row execute function conflict()
"""
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


@contextlib.asynccontextmanager
async def serve_fastapi(pool, handle, has_middleware=False, has_lifespan=True, afterwards=None):
    app = FastAPI(lifespan=on_fastapi.lifespan(pool))
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))

    @app.post("/")
    async def route(conn: Annotated[Any, on_fastapi.transaction(pool)], tasks: BackgroundTasks):
        if afterwards:
            tasks.add_task(afterwards)
        return Response(status_code=await handle(conn))

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with app.router.lifespan_context(app) if has_lifespan else pool:
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            yield client


@contextlib.asynccontextmanager
async def serve_aiohttp(pool, handle, is_file=False):
    async def route(request):
        # It is the request's transaction, though a child task began it.
        status = await handle(await asyncio.create_task(on_aiohttp.transaction(request)))
        if is_file:
            return web.FileResponse(__file__, status=status)
        return web.Response(status=status)

    app = web.Application()
    on_aiohttp.setup(app, pool)
    app.router.add_post("/", route)
    async with TestServer(app) as server:
        async with httpx.AsyncClient(base_url=str(server.make_url("")), trust_env=False) as client:
            yield client


SERVERS = {
    "fastapi": serve_fastapi,
    "fastapi_middleware": lambda *args: serve_fastapi(*args, has_middleware=True),
    "fastapi_no_lifespan": lambda *args: serve_fastapi(*args, has_lifespan=False),
    "aiohttp": serve_aiohttp,
    "aiohttp_file": lambda *args: serve_aiohttp(*args, is_file=True),
}


@pytest.fixture(params=SERVERS)
def serve(request):
    return SERVERS[request.param]


async def add(pool, order):
    async with pool.transaction(join=True) as conn:
        await run(conn, insert(order))
        return conn


async def test_a_joined_block_shares_the_requests_fate(pool, serve):
    statuses = [409, 201]

    async def handle(conn):
        assert await add(pool, statuses[-1]) is conn
        return statuses.pop()

    async with serve(pool, handle) as client:
        assert [(await client.post("/")).status_code for _ in range(2)] == [201, 409]
        assert await saved(pool) == [201]
    assert not pool._transactions


async def test_a_background_task_begins_its_own(pool):
    async def handle(conn):
        return 201

    async def afterwards():
        await add(pool, 1)

    async with serve_fastapi(pool, handle, afterwards=afterwards) as client:
        await client.post("/")
        assert await saved(pool) == [1]


@on_postgres
@pytest.mark.parametrize("when", ["statement", "commit", "after another commit"])
async def test_a_conflict_answers_503_unless_something_was_committed(pool, serve, when):
    async def handle(conn):
        if when == "after another commit":
            await pool.execute(insert(1))
        await conn.execute(insert(2) if when == "commit" else CONFLICT)
        return 200

    async with serve(pool, handle) as client:
        if when == "commit":
            await pool.execute(CONFLICT_AT_COMMIT)
        answer = await client.post("/")
        expected = (500, None, [1]) if when == "after another commit" else (503, "1", [])
        assert (
            answer.status_code,
            answer.headers.get("Retry-After"),
            await saved(pool),
        ) == expected


async def test_a_deadlock_on_mysql_answers_503(mariadb_url):
    pool = asyncpool.create_pool(mariadb_url, max_size=1)

    async def handle(conn):
        await run(conn, "signal sqlstate '40001' set mysql_errno = 1213")

    async with serve_fastapi(pool, handle) as client:
        assert (await client.post("/")).status_code == 503
