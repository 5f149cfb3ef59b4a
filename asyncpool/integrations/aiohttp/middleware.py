"""The middleware that ends a request's leases as its response starts, and answers 503."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncpool.integrations.request_lease import FIRST_ERROR_STATUS, Commits, RequestLeases
from asyncpool.integrations.responses import BUSY_HEADERS, BUSY_TEXT, OverloadLog, deserves_503


class _Leases(RequestLeases):
    advice = (
        "A request's connection goes back before its response starts. A stream, a WebSocket or a "
        "background task borrows its own with `async with pool.acquire()` or `pool.transaction()`"
    )

    __slots__ = ("match", "has_returned")

    match: web.UrlMappingMatchInfo
    has_returned: bool  # the handler has, and left the commit to `_end_before_headers`

    def route(self) -> str:
        resource = self.match.route.resource
        return "(no route)" if resource is None else resource.canonical


# Where aiohttp has no `RequestKey`, any key will do.
_Key: Any = getattr(web, "RequestKey", web.AppKey)
LEASES: web.RequestKey[_Leases] = _Key("leases", _Leases)
_LOG = web.AppKey("overload", OverloadLog)


def install(app: web.Application) -> None:
    """Put the middleware outermost, so that the app's own shares the lease and sets the status."""
    if _LOG not in app:
        app[_LOG] = OverloadLog()
        app.middlewares.insert(0, _end_with_response)
        app.on_response_prepare.append(_end_before_headers)


def guard_handlers(app: web.Application) -> None:
    """At start-up: have a handler's error roll back before middleware can turn it into a page."""
    if not app.middlewares.frozen:  # more may have been added since
        app.middlewares.remove(_end_with_response)
        app.middlewares.insert(0, _end_with_response)
    _guard_routes(app, has_middleware=False)


def _guard_routes(app: web.Application, has_middleware: bool) -> None:
    # A sub-app's list of middleware is frozen by now, so this wraps what its router finds.
    has_middleware |= any(other is not _end_with_response for other in app.middlewares)
    for resource in app.router.resources():
        if (sub_app := resource.get_info().get("app")) is not None:
            _guard_routes(sub_app, has_middleware)
    if not has_middleware:
        return
    resolve, guarded = app.router.resolve, functools.cache(_guarded)

    async def resolve_and_guard(request: web.Request) -> web.UrlMappingMatchInfo:
        match = await resolve(request)
        if match.http_exception is not None or match.apps or isinstance(match, _GuardedMatch):
            return match
        return _GuardedMatch(match, guarded(match.route))

    app.router.resolve = resolve_and_guard  # type: ignore[method-assign]


class _GuardedMatch(web.UrlMappingMatchInfo):
    def __init__(self, match: web.UrlMappingMatchInfo, handler: Handler) -> None:
        super().__init__(match, match.route)
        self.guard: Handler | None = handler

    @property
    def handler(self) -> Handler:
        return self.guard or super().handler


def _guarded(route: web.AbstractRoute) -> Handler:
    @functools.wraps(route.handler)
    async def handle(request: web.Request) -> web.StreamResponse:
        return await _roll_back_on_error(request, route.handler)

    return handle


async def _roll_back_on_error(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BaseException as error:
        if not _is_redirect(error):
            await _fail(request, error)
        raise


@web.middleware
async def _end_with_response(request: web.Request, handler: Handler) -> web.StreamResponse:
    if len(request) and LEASES in request:  # a parent app's; a miss alone costs an exception
        return await _roll_back_on_error(request, handler)
    leases = request[LEASES] = _Leases(request.method, Commits())
    leases.match = match = request.match_info
    leases.has_returned = False
    if type(match) is _GuardedMatch:
        match.guard = None  # aiohttp has taken it. Middleware that looks must see the app's own.
    try:
        response = await handler(request)
        # aiohttp answers 500 for a handler that forgot to return a response.
        if getattr(response, "status", 500) >= FIRST_ERROR_STATUS:
            await leases.roll_back()
        elif isinstance(response, web.Response) or response.prepared:
            await leases.commit()
        else:  # a FileResponse learns its status only as it is sent, which may never happen
            _release_with_task(leases)
    except BaseException as error:
        await (_commit(request, leases) if _is_redirect(error) else _fail(request, error))
        raise
    return response


def _release_with_task(leases: _Leases) -> None:
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: leases.release())
    leases.has_returned = True


async def _commit(request: web.Request, leases: _Leases) -> None:
    try:
        await leases.commit()
    except Exception as error:
        await _fail(request, error)
        raise


def _is_redirect(error: BaseException) -> bool:
    return isinstance(error, web.HTTPException) and error.status < FIRST_ERROR_STATUS


async def _fail(request: web.Request, error: BaseException) -> None:
    leases = request[LEASES]
    if not isinstance(error, Exception):
        return leases.release()
    await leases.roll_back()
    if not request.writer.output_size and deserves_503(error, leases, request.config_dict[_LOG]):
        raise web.HTTPServiceUnavailable(text=BUSY_TEXT, headers=BUSY_HEADERS) from None


async def _end_before_headers(request: web.Request, response: web.StreamResponse) -> None:
    """For a FileResponse, and for a handler that calls `prepare` itself."""
    leases = request.get(LEASES)
    if leases is None or (leases.has_ended and leases.commit_error is None):
        return
    if response.status >= FIRST_ERROR_STATUS:
        await leases.roll_back()
        return
    try:
        await leases.commit()
    except Exception as error:
        # The writer has been set up for this response, but is about to send an error page.
        request.writer.chunked = False  # type: ignore[attr-defined]
        request.writer.length = None
        if leases.has_returned:  # this late, aiohttp would only close the socket
            page = web.Response(status=500, text="500 Internal Server Error")
            if deserves_503(error, leases, request.config_dict[_LOG]):
                page = web.Response(status=503, text=BUSY_TEXT, headers=BUSY_HEADERS)
            page.force_close()
            await page.prepare(request)
            await page.write_eof()
        raise
