"""One service in both frameworks, for real server processes. DATABASE_URL configures it."""

import asyncio
import os
import sys
from typing import Annotated, Any

from aiohttp import web
from fastapi import FastAPI

import asyncpool
from asyncpool.integrations import aiohttp as on_aiohttp
from asyncpool.integrations import fastapi as on_fastapi
from tests.integrations.web.shop import insert, scalar

pool = asyncpool.from_env()


async def write(conn, order, wait_for=None):
    await conn.execute(insert(order))
    await asyncio.sleep(0.002)
    while wait_for and not os.path.exists(wait_for):
        await asyncio.sleep(0.01)
    return {"pid": os.getpid()}


async def forever(conn):
    while True:
        yield f"{await scalar(conn, 'select 1')}\n".encode()
        await asyncio.sleep(0.01)


def state():
    stats = pool.stats()
    return {"busy": stats.in_use + stats.waiting, "dropped": stats.dropped_handles}


def fastapi_app():
    app = FastAPI(lifespan=on_fastapi.lifespan(pool))
    app.include_router(on_fastapi.health_router(pool))

    @app.post("/orders/{id}", status_code=201)
    async def create(
        id: int, conn: Annotated[Any, on_fastapi.transaction(pool)], wait_for: str = ""
    ):
        return await write(conn, id, wait_for)

    @app.post("/stream")
    async def stream():
        return on_fastapi.PooledStream(pool, forever)

    @app.get("/state")
    async def show_state():
        return state()

    return app


def fastapi_app_with_middleware():
    app = fastapi_app()

    @app.middleware("http")
    async def pass_on(request, call_next):
        return await call_next(request)

    return app


def aiohttp_app():
    async def create(request):
        conn = await on_aiohttp.transaction(request)
        body = await write(conn, request.match_info["id"], request.query.get("wait_for"))
        return web.json_response(body, status=201)

    async def stream(request):
        response = web.StreamResponse()
        async with pool.acquire() as conn:
            try:
                await response.prepare(request)
                async for chunk in forever(conn):
                    await response.write(chunk)
            except ConnectionError:
                return response

    async def show_state(request):
        return web.json_response(state())

    app = web.Application()
    on_aiohttp.setup(app, pool, health_path="/health")
    app.add_routes(
        [
            web.post("/orders/{id}", create),
            web.post("/stream", stream),
            web.get("/state", show_state),
        ]
    )
    return app


if __name__ == "__main__":
    port, cancels = int(sys.argv[-1]), "--cancel" in sys.argv
    web.run_app(aiohttp_app(), host="127.0.0.1", port=port, handler_cancellation=cancels)
