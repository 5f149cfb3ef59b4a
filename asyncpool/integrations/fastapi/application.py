"""What belongs to the app as a whole: start-up and shutdown, 503 and the health route."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import APIRouter
from fastapi.routing import iter_route_contexts
from starlette.applications import Starlette
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncpool import ConfigError, Pool
from asyncpool.integrations.fastapi.routes import Label
from asyncpool.integrations.responses import (
    BUSY_HEADERS,
    BUSY_TEXT,
    HealthCheck,
    RefusalLog,
    overload_in,
)


def lifespan(
    *parts: Pool[Any] | Callable[[Any], Any],
) -> Callable[[Any], AbstractAsyncContextManager[Any]]:
    """A lifespan that opens and closes pools, and answers 503 when one has nothing to lend.

    `parts` are pools and any lifespans of the app's own, which run while all the pools are open.
    """
    pools = [part for part in parts if isinstance(part, Pool)]
    others = [part for part in parts if not isinstance(part, Pool)]
    if not pools or not all(map(callable, others)):
        raise ConfigError("write FastAPI(lifespan=lifespan(pool)), or lifespan(pool, my_lifespan)")

    @asynccontextmanager
    async def run(app: Starlette) -> AsyncIterator[dict[str, Any] | None]:
        _answer_503_in(app, RefusalLog())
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


def health_router(pool: Pool[Any], *more_pools: Pool[Any], path: str = "/health") -> APIRouter:
    """For `app.include_router`: 200 while the pools work, even if busy, and 503 otherwise."""
    check, router = HealthCheck(pool, *more_pools), APIRouter()

    @router.get(path, include_in_schema=False)
    async def health() -> JSONResponse:
        status, body, headers = await check.answer()
        return JSONResponse(body, status, headers)

    return router


class _Answer503:
    """Middleware for the refusals that the app's own exception handlers leave alone."""

    def __init__(self, app: ASGIApp, log: RefusalLog) -> None:
        self.app = app
        self.log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = scope["type"] == "lifespan"

        def note_and_send(message: Message) -> Any:
            nonlocal has_started
            has_started = True
            return send(message)

        try:
            await self.app(scope, receive, note_and_send)
        except Exception as error:
            refusal = overload_in(error)
            if refusal is None or has_started:
                raise
            self.log.note(Label(scope), refusal)
            await JSONResponse({"detail": BUSY_TEXT}, 503, BUSY_HEADERS)(scope, receive, send)


def _answer_503_in(app: Starlette, log: RefusalLog) -> None:
    # By start-up the middleware is built, and `add_exception_handler` would do nothing.
    # Around the router, the 503 still passes through the app's middleware, such as CORS.
    app.router.middleware_stack = _wrapped(app.router.middleware_stack, log)
    if app.user_middleware:  # which may borrow too
        app.middleware_stack = outermost = app.middleware_stack or app.build_middleware_stack()
        if isinstance(outermost, ServerErrorMiddleware):
            outermost.app = _wrapped(outermost.app, log)
    # A mounted app would turn the error into a 500 by itself, and its lifespan is never run.
    for route in iter_route_contexts(app.routes):
        mounted = getattr(route, "app", None)
        while mounted is not None and not isinstance(mounted, Starlette):
            mounted = getattr(mounted, "app", None)
        if mounted is not None and mounted is not app:
            _answer_503_in(mounted, log)


def _wrapped(app: ASGIApp, log: RefusalLog) -> _Answer503:
    return _Answer503(app.app if isinstance(app, _Answer503) else app, log)
