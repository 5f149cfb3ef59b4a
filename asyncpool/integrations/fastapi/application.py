"""What belongs to the app as a whole: start-up, shutdown and the health route."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import APIRouter
from starlette.applications import Starlette
from starlette.responses import JSONResponse

from asyncpool import ConfigError, Pool, PoolGroup
from asyncpool.integrations.fastapi.middleware import install
from asyncpool.integrations.responses import HealthCheck, OverloadLog


def lifespan(
    *parts: Pool[Any] | PoolGroup | Callable[[Any], Any],
) -> Callable[[Any], AbstractAsyncContextManager[Any]]:
    """A lifespan that opens and closes pools, and sets the app up to commit and to answer 503.

    `parts` are pools, groups, and any lifespans of the app's own, which run while all are open.
    """
    pools = [part for part in parts if isinstance(part, Pool | PoolGroup)]
    others = [part for part in parts if not isinstance(part, Pool | PoolGroup)]
    if not pools or not all(map(callable, others)):
        raise ConfigError("write FastAPI(lifespan=lifespan(pool)), or lifespan(pool, my_lifespan)")

    @asynccontextmanager
    async def run(app: Starlette) -> AsyncIterator[dict[str, Any] | None]:
        install(app, OverloadLog())
        async with AsyncExitStack() as stack:
            for pool in pools:
                await stack.enter_async_context(pool)
            state: dict[str, Any] = {}
            for other in others:
                if inspect.isasyncgenfunction(other):
                    other = asynccontextmanager(other)
                state.update(await stack.enter_async_context(other(app)) or {})
            yield state or None

    return run


def health_router(
    pool: Pool[Any] | PoolGroup, *more_pools: Pool[Any] | PoolGroup, path: str = "/health"
) -> APIRouter:
    """For `app.include_router`: 200 while the pools work, even if busy, and 503 otherwise."""
    check, router = HealthCheck(pool, *more_pools), APIRouter()

    @router.get(path, include_in_schema=False)
    async def health() -> JSONResponse:
        status, body, headers = await check.answer()
        return JSONResponse(body, status, headers)

    return router
