"""The web servers under test: `python -m benchmarks.web_apps APP URL PORT LOOP`."""

import asyncio
import contextlib
import sys
from typing import Annotated, Any

import asyncpg
import uvicorn
import uvloop
from aiohttp import web
from fastapi import Depends, FastAPI

import asyncpool
from asyncpool.integrations import aiohttp as on_aiohttp
from asyncpool.integrations import fastapi as on_fastapi

POINT = "select name from items where id = $1"
SIZE = 10


def open_asyncpg(url):
    return asyncpg.create_pool(url, min_size=SIZE, max_size=SIZE)


def open_asyncpool(url):
    return asyncpool.create_pool(url, max_size=SIZE)


def aiohttp_on_asyncpg(url):
    key = web.AppKey("pool", object)

    async def run(app):
        async with open_asyncpg(url) as app[key]:
            yield

    async def item(request):
        async with request.app[key].acquire() as conn:
            name = await conn.fetchval(POINT, int(request.match_info["id"]))
        return web.json_response({"name": name})

    app = web.Application()
    app.cleanup_ctx.append(run)
    app.router.add_get("/items/{id}", item)
    return app


def aiohttp_app(pool, item):
    app = web.Application()
    on_aiohttp.setup(app, pool)
    app.router.add_get("/items/{id}", item)
    return app


def aiohttp_with_lease(url):
    async def item(request):
        conn = await on_aiohttp.connection(request)
        name = await conn.fetchval(POINT, int(request.match_info["id"]))
        return web.json_response({"name": name})

    return aiohttp_app(open_asyncpool(url), item)


def aiohttp_with_reader(url):
    pool = open_asyncpool(url)

    async def item(request):
        name = await pool.reader().fetchval(POINT, int(request.match_info["id"]))
        return web.json_response({"name": name})

    return aiohttp_app(pool, item)


def fastapi_app(lifespan, dependency):
    app = FastAPI(lifespan=lifespan)

    @app.get("/items/{id}")
    async def item(id: int, conn: Annotated[Any, dependency]):
        return {"name": await conn.fetchval(POINT, id)}

    return app


def fastapi_on_asyncpg(url):
    pool = None

    @contextlib.asynccontextmanager
    async def lifespan(app):
        nonlocal pool
        async with open_asyncpg(url) as pool:
            yield

    async def connection():
        async with pool.acquire() as conn:
            yield conn

    return fastapi_app(lifespan, Depends(connection))


def fastapi_with_lease(url):
    pool = open_asyncpool(url)
    return fastapi_app(on_fastapi.lifespan(pool), on_fastapi.connection(pool))


APPS = {
    "aiohttp-asyncpg": aiohttp_on_asyncpg,
    "aiohttp-lease": aiohttp_with_lease,
    "aiohttp-reader": aiohttp_with_reader,
    "fastapi-asyncpg": fastapi_on_asyncpg,
    "fastapi-lease": fastapi_with_lease,
}


def main(name, url, port, loop):
    app, address = APPS[name](url), {"host": "127.0.0.1", "port": int(port)}
    if isinstance(app, FastAPI):
        uvicorn.run(app, **address, loop=loop, http="httptools", access_log=False)
    else:
        new_loop = uvloop.new_event_loop if loop == "uvloop" else asyncio.new_event_loop
        web.run_app(app, **address, loop=new_loop(), access_log=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
