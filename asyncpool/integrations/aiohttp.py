"""aiohttp on a pool, where a successful response means that the request's work is committed.

app = web.Application()
setup(app, asyncpool.from_env())

async def create(request):
    conn = await transaction(request)
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from sys import _getframe
from types import FrameType
from typing import Any, TypedDict, Unpack, overload

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncpool import ConfigError, ConnectionReleased, Pool
from asyncpool.base.connector import Conn
from asyncpool.integrations.request_lease import FIRST_ERROR_STATUS, Mode, RequestLease
from asyncpool.integrations.responses import (
    BUSY_HEADERS,
    BUSY_TEXT,
    HealthCheck,
    RefusalLog,
    overload_in,
)

__all__ = ["POOL", "connection", "setup", "transaction"]

#: Where `setup` keeps the pool, unless it is given another key.
POOL: web.AppKey[Pool[Any]] = web.AppKey("pool", Pool)

_ADVICE = (
    "A request's connection goes back before its response starts. A stream, a WebSocket or a "
    "background task borrows its own with `async with pool.acquire()` or `pool.transaction()`"
)


def setup(
    app: web.Application,
    pool: Pool[Conn],
    *,
    key: web.AppKey[Pool[Conn]] = POOL,
    health_path: str | None = None,
) -> None:
    """Open and close `pool` with `app`, keep it in `app[key]`, and serve it to requests.

    A pool with nothing to lend gives 503. `health_path` adds a route that answers 200 while the
    pool works, even if it is busy, and 503 otherwise.
    """
    if not isinstance(pool, Pool):
        raise ConfigError(f"expected a pool from create_pool(); got a {type(pool).__name__}")
    if key in app:
        raise ConfigError("this app already has a pool under that key; pass key=web.AppKey(...)")
    app[key] = pool

    async def run(app: web.Application) -> AsyncIterator[None]:
        if not app.middlewares.frozen:  # more may have been added since
            _surround_middleware(app)
        _guard_sub_apps(app)
        async with pool:
            yield

    app.cleanup_ctx.insert(0, run)  # the app's own contexts may use the pool
    if _LOG not in app:
        app[_LOG] = RefusalLog()
        _surround_middleware(app)
        app.on_response_prepare.append(_end_before_headers)
    if health_path is not None:
        check = HealthCheck(pool)

        async def health(request: web.Request) -> web.Response:
            status, body, headers = await check.answer()
            return web.json_response(body, status=status, headers=headers)

        app.router.add_get(health_path, health)


@overload
async def connection(request: web.Request) -> Any: ...
@overload
async def connection(request: web.Request, key: web.AppKey[Pool[Conn]]) -> Conn: ...
async def connection(request: web.Request, key: web.AppKey[Pool[Any]] = POOL) -> Any:
    """The request's connection, released before the response starts."""
    return await _leases_of(request).get(request, key, None, _getframe(1))


class _Options(TypedDict, total=False):
    readonly: bool
    isolation: str | None
    settings: Mapping[str, Any] | None


@overload
async def transaction(request: web.Request, **options: Unpack[_Options]) -> Any: ...
@overload
async def transaction(
    request: web.Request, key: web.AppKey[Pool[Conn]], **options: Unpack[_Options]
) -> Conn: ...
async def transaction(
    request: web.Request,
    key: web.AppKey[Pool[Any]] = POOL,
    *,
    readonly: bool = False,
    isolation: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """The request's connection, from now on in a transaction.

    It commits before a response with a status below 400 starts, and otherwise rolls back.
    """
    mode = Mode.of(readonly, isolation, settings)
    return await _leases_of(request).get(request, key, mode, _getframe(1))


class _Label:
    """Reads like "POST /orders/{id}". It is worked out only if someone asks."""

    __slots__ = ("_method", "_route")

    def __init__(self, request: web.Request) -> None:
        self._method, self._route = request.method, request.match_info.route

    def __str__(self) -> str:
        resource = self._route.resource
        return f"{self._method} {'(no route)' if resource is None else resource.canonical}"


class _Leases:
    """One request's leases."""

    __slots__ = ("held", "is_settled", "_has_ended", "_failure", "_is_busy", "_is_free")

    def __init__(self) -> None:
        self.held: dict[Pool[Any], RequestLease[Any]] = {}
        self._has_ended = False
        self.is_settled = False  # all have ended, and no commit failed
        self._failure: BaseException | None = None
        # A lock, without the cost of one for the many requests that ask only once.
        self._is_busy = False
        self._is_free: asyncio.Event | None = None

    async def get(
        self,
        request: web.Request,
        key: web.AppKey[Pool[Conn]],
        mode: Mode | None,
        caller: FrameType,
    ) -> Conn:
        try:
            pool = request.app[key]
        except KeyError:
            pool = _inherited_pool(request, key)
        while self._is_busy:  # a handler's child tasks may ask together
            self._is_free = self._is_free or asyncio.Event()
            await self._is_free.wait()
        self._is_busy = True
        try:
            lease: RequestLease[Conn] | None = self.held.get(pool)
            if lease is None and not self._has_ended:
                lease = RequestLease(pool, _Label(request), _ADVICE, mode)
                await lease.borrow(caller)
                if self._has_ended:  # a child task waited for longer than its request lasted
                    await lease.end(succeeded=False)
                else:
                    self.held[pool] = lease
            if lease is None or self._has_ended:
                raise ConnectionReleased(f"the request's turn with the pool is over. {_ADVICE}")
            if mode is not None and mode is not lease.mode:
                await _join_transaction(lease, mode, _Label(request))
            return lease.conn
        finally:
            self._is_busy = False
            if self._is_free is not None:
                self._is_free.set()
                self._is_free = None

    async def end(self, succeeded: bool) -> None:
        """Commit or roll back. Once a commit has failed, no success gets past this."""
        self._has_ended = True
        while self.held:
            try:
                await self.held.popitem()[1].end(succeeded and self._failure is None)
            except BaseException as error:
                self._failure = error
        self.is_settled = self._failure is None
        if succeeded and self._failure is not None:
            raise self._failure


_LEASES = web.RequestKey("leases", _Leases)
_LOG = web.AppKey("refusals", RefusalLog)


def _leases_of(request: web.Request) -> _Leases:
    try:
        return request[_LEASES]
    except KeyError:
        raise ConfigError(
            "this request did not pass through the middleware of setup(app, pool)"
        ) from None


def _inherited_pool(request: web.Request, key: web.AppKey[Pool[Conn]]) -> Pool[Conn]:
    pool = request.config_dict.get(key)
    if pool is None:
        raise ConfigError(f"there is no pool under {key!r}: call setup(app, pool, key=...)")
    return pool


async def _join_transaction(lease: RequestLease[Any], mode: Mode, label: _Label) -> None:
    if lease.mode is None:
        await lease.begin(mode)
    elif lease.mode.joined(mode, label) != lease.mode:
        raise ConfigError(
            f"the transaction of {label} has already begun without these options. Give "
            "`isolation` and `settings` in the first transaction() call"
        )


def _surround_middleware(app: web.Application) -> None:
    theirs = [m for m in app.middlewares if m not in (_end_with_response, _end_with_error)]
    app.middlewares[:] = [_end_with_response, *theirs, *[_end_with_error] * bool(theirs)]


def _guard_sub_apps(app: web.Application) -> None:
    # `add_subapp` freezes the public list, so this extends the chain that was built from it.
    for sub_app in app._subapps:
        chain = tuple(sub_app._middlewares_handlers or ())  # innermost first
        if sub_app.middlewares and chain[0][0] is not _end_with_error:
            sub_app._middlewares_handlers = ((_end_with_error, True), *chain)
        _guard_sub_apps(sub_app)


def _is_redirect(error: BaseException) -> bool:
    return isinstance(error, web.HTTPException) and error.status < FIRST_ERROR_STATUS


def _raise_503_if_refused(request: web.Request, error: BaseException) -> None:
    refusal = overload_in(error)
    if refusal is not None and not request.writer.output_size:
        request.config_dict[_LOG].note(_Label(request), refusal)
        raise web.HTTPServiceUnavailable(text=BUSY_TEXT, headers=BUSY_HEADERS) from None


@web.middleware
async def _end_with_response(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Outermost, so that the app's middleware shares the lease and can change the status."""
    if len(request) and _LEASES in request:  # a parent app's; a miss alone costs an exception
        return await _end_with_error(request, handler)
    leases = request[_LEASES] = _Leases()
    try:
        response = await handler(request)
    except BaseException as error:
        await leases.end(_is_redirect(error))
        _raise_503_if_refused(request, error)
        raise
    # aiohttp answers 500 for a handler that forgot to return a response.
    await leases.end(getattr(response, "status", 500) < FIRST_ERROR_STATUS)
    return response


@web.middleware
async def _end_with_error(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Innermost, so that it sees an error before the app's middleware turns it into a page."""
    try:
        return await handler(request)
    except Exception as error:
        if not _is_redirect(error):
            await request[_LEASES].end(succeeded=False)
            _raise_503_if_refused(request, error)
        raise


async def _end_before_headers(request: web.Request, response: web.StreamResponse) -> None:
    """For a handler that calls `prepare` itself."""
    leases = request.get(_LEASES)
    if leases is None or leases.is_settled:
        return
    try:
        await leases.end(response.status < FIRST_ERROR_STATUS)
    except Exception:
        # The writer has been set up for this response, but is about to send an error page.
        request.writer.chunked = False  # type: ignore[attr-defined]
        request.writer.length = None
        raise
