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


def aiohttp_by_hand(open_pool, url):
    key = web.AppKey("pool", object)

    async def run(app):
        async with open_pool(url) as app[key]:
            yield

    async def item(request):
        async with request.app[key].acquire() as conn:
            name = await conn.fetchval(POINT, int(request.match_info["id"]))
        return web.json_response({"name": name})

    app = web.Application()
    app.cleanup_ctx.append(run)
    app.router.add_get("/items/{id}", item)
    return app


def aiohttp_integrated(url):
    async def item(request):
        conn = await on_aiohttp.connection(request)
        return web.json_response(
            {"name": await conn.fetchval(POINT, int(request.match_info["id"]))}
        )

    app = web.Application()
    on_aiohttp.setup(app, open_asyncpool(url))
    app.router.add_get("/items/{id}", item)
    return app


def fastapi_app(lifespan, dependency):
    app = FastAPI(lifespan=lifespan)

    @app.get("/items/{id}")
    async def item(id: int, conn: Annotated[Any, dependency]):
        return {"name": await conn.fetchval(POINT, id)}

    return app


def fastapi_by_hand(open_pool, url):
    pool = None

    @contextlib.asynccontextmanager
    async def lifespan(app):
        nonlocal pool
        async with open_pool(url) as pool:
            yield

    async def connection():
        async with pool.acquire() as conn:
            yield conn

    return fastapi_app(lifespan, Depends(connection))


def fastapi_integrated(url):
    pool = open_asyncpool(url)
    return fastapi_app(on_fastapi.lifespan(pool), on_fastapi.connection(pool))


APPS = {
    "aiohttp-asyncpg": lambda url: aiohttp_by_hand(open_asyncpg, url),
    "aiohttp-by-hand": lambda url: aiohttp_by_hand(open_asyncpool, url),
    "aiohttp-integrated": aiohttp_integrated,
    "fastapi-asyncpg": lambda url: fastapi_by_hand(open_asyncpg, url),
    "fastapi-by-hand": lambda url: fastapi_by_hand(open_asyncpool, url),
    "fastapi-integrated": fastapi_integrated,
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
