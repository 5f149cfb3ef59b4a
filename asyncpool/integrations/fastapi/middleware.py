"""The ASGI middleware that ends a request's leases as its response starts, and answers 503."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Coroutine
from typing import Any

import anyio
from fastapi import exception_handlers
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from asyncpool import Pool, UncommittedWork
from asyncpool.integrations.fastapi.routes import all_routes, route_of
from asyncpool.integrations.request_lease import FIRST_ERROR_STATUS, Commits, RequestLeases
from asyncpool.integrations.responses import BUSY_HEADERS, BUSY_TEXT, OverloadLog, deserves_503

#: The key in the ASGI scope of the innermost `AsgiRequest`.
REQUEST = "asyncpool.request"

# The messages that start a response, with the status of those that carry none.
_STARTS = {
    "http.response.start": 200,
    "websocket.http.response.start": 403,
    "websocket.accept": 101,
    "websocket.close": 403,
}


class _AlreadyAnswered(UncommittedWork):
    """Stops a response, and its background tasks, after the client has been sent an error."""


class AsgiRequest(RequestLeases):
    """A request, as one layer of the middleware sees it. The innermost holds the leases."""

    advice = (
        "A request's connection goes back before its response starts. For a stream, return "
        "`PooledStream(pool, generate)`. A background task, or a WebSocket once accepted, borrows "
        "its own with `async with pool.transaction()` or `pool.acquire()`"
    )

    __slots__ = ("outer", "status", "stream_error", "results", "_scope", "_send")

    def __init__(self, scope: Scope, send: Send) -> None:
        outer: AsgiRequest | None = scope.get(REQUEST)
        super().__init__(scope.get("method", "WEBSOCKET"), outer.commits if outer else Commits())
        self.outer: tuple[AsgiRequest, ...] = (outer, *outer.outer) if outer else ()
        self.status = 0  # until the response starts
        self.stream_error: Exception | None = None
        self.results: list[object] | None = None  # the handler's, where no middleware will commit
        self._scope, self._send = scope, send

    def route(self) -> str:
        template = getattr(route_of(self._scope).route, "path", None)
        return str(self._scope.get("root_path", "") + template if template else self._scope["path"])

    def commit(self, keep: Pool[Any] | None = None) -> Coroutine[Any, Any, None]:
        for layer in self.outer:
            if layer.status >= FIRST_ERROR_STATUS and any(held.mode for held in self.held.values()):
                self.commit_error = _AlreadyAnswered(f"middleware has sent {layer.status}")
        return super().commit(keep)

    def note_result(self, result: object) -> object:
        if self.results is not None:
            self.results.append(result)
        return result

    async def fail(self, error: BaseException) -> None:
        """Roll back at once, as the app may yet answer `error` with a redirect or a 200."""
        if not isinstance(error, Exception):
            self.release()
        elif not isinstance(error, HTTPException) or error.status_code >= FIRST_ERROR_STATUS:
            await self.roll_back()

    async def send(self, message: Message) -> None:
        if not self.status and message["type"] in _STARTS:
            status = message.get("status") or _STARTS[message["type"]]
            if status >= FIRST_ERROR_STATUS:
                await self.roll_back()
            elif asyncio.current_task() is self._task:
                await self.commit()
            else:  # a stream's task, whose cancellation at a disconnect would go unreported
                with anyio.CancelScope(shield=True):
                    await self.commit()
            if self.outer and status < FIRST_ERROR_STATUS:
                self.note_possible_commit()
            self.status = status
        elif self.stream_error is not None:
            # BaseHTTPMiddleware would end the body as if it were whole, and only then raise.
            raise self.stream_error
        await self._send(message)


class _Middleware:
    def __init__(self, app: ASGIApp, log: OverloadLog) -> None:
        self.app = app
        self._log = log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        request = scope[REQUEST] = AsgiRequest(scope, send)
        try:
            await self.app(scope, receive, request.send)
        except Exception as error:
            await request.roll_back()
            if isinstance(request.commit_error, _AlreadyAnswered):
                return
            # Starlette took the response for started, and may have replaced a commit's error.
            cause = request.commit_error if isinstance(request.commit_error, Exception) else error
            if request.status or not deserves_503(cause, request, self._log):
                raise cause from cause.__cause__
            await JSONResponse({"detail": BUSY_TEXT}, 503, BUSY_HEADERS)(scope, receive, send)
        finally:
            scope[REQUEST] = request.outer[0] if request.outer else None  # middleware may retry
            request.release()


def install(app: Starlette, log: OverloadLog) -> None:
    """Add the middleware to an app that has started, when `add_middleware` is no longer allowed."""
    # The layer around the router commits. The app's own middleware can then borrow after
    # `call_next` without holding two connections, and a 503 still passes through CORS.
    if not isinstance(app.router.middleware_stack, _Middleware):
        app.router.middleware_stack = _Middleware(_router_of(app), log)
    # The layer around the app's own middleware sees what the client is really sent.
    if app.user_middleware:
        app.middleware_stack = app.middleware_stack or app.build_middleware_stack()
        outer = _find_layer(ServerErrorMiddleware, app.middleware_stack)
        if outer is not None and not isinstance(outer.app, _Middleware):
            outer.app = _Middleware(outer.app, log)
    # A mounted app's own lifespan is never run.
    for route in all_routes(app.routes):
        mounted = _find_layer(Starlette, getattr(route, "app", None))
        if mounted is not None and mounted is not app:
            install(mounted, log)


def _find_layer(kind: type, app: object) -> Any:
    """The outermost ASGI app of this kind, among `app` and those that it wraps."""
    while app is not None and not isinstance(app, kind):
        app = getattr(app, "app", None)
    return app


def _router_of(app: Starlette) -> ASGIApp:
    """The app's router, with exception handlers that roll back before they answer."""
    routes: ASGIApp = app.router.middleware_stack
    # The handlers for 500 and `Exception` run outside all middleware.
    handlers = {key: h for key, h in app.exception_handlers.items() if key not in (500, Exception)}
    if any(inspect.getmodule(handler) is not exception_handlers for handler in handlers.values()):
        routes = ExceptionMiddleware(routes, {key: _rolling_back(h) for key, h in handlers.items()})
    return routes


def _rolling_back(handler: Any) -> Any:
    """An exception handler of the app's own may answer a failure with a redirect or a 200."""

    async def handle(request: Request, error: Exception) -> Any:
        await request.scope[REQUEST].fail(error)
        if inspect.iscoroutinefunction(handler):
            return await handler(request, error)
        response = await run_in_threadpool(handler, request, error)
        return await response if inspect.isawaitable(response) else response

    return handle
