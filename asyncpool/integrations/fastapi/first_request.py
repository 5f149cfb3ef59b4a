"""For an app that has not run `lifespan(pool)`, as under httpx's `ASGITransport`.

Its first request installs the middleware, but is already past the place where that goes. So the
dependency ends that request's leases itself, by what the handler returned.
"""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import fastapi
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, empty_send
from starlette.responses import FileResponse, Response
from starlette.websockets import WebSocket

from asyncpool import ConfigError
from asyncpool.integrations.fastapi.handlers import watch, watcher, yields
from asyncpool.integrations.fastapi.middleware import REQUEST, AsgiRequest, install
from asyncpool.integrations.fastapi.routes import route_of
from asyncpool.integrations.fastapi.streaming import PooledStream
from asyncpool.integrations.request_lease import FIRST_ERROR_STATUS
from asyncpool.integrations.responses import BUSY_HEADERS, BUSY_TEXT, OverloadLog, deserves_503

# These versions end every dependency after the response, which is too late to commit.
_EXITS_LATE = fastapi.__version__.startswith(("0.118.", "0.119.", "0.120."))
_ADVICE = "write FastAPI(lifespan=lifespan(pool)), and run that lifespan in tests"


@asynccontextmanager
async def without_middleware(
    request: HTTPConnection, response: Response
) -> AsyncIterator[AsgiRequest]:
    """Hold the request's leases. `response` is the one on which a handler may set a status."""
    if _EXITS_LATE:
        raise ConfigError(f"on FastAPI {fastapi.__version__}, {_ADVICE}")
    scope, log = request.scope, OverloadLog()
    install(request.app, log)
    route = route_of(scope).route
    if isinstance(request, WebSocket):
        leases = AsgiRequest(scope, request.send)
        request.send = leases.send  # type: ignore[method-assign]
    else:
        leases = AsgiRequest(scope, empty_send)
        leases.results = [None] if yields(route.dependant) else []
        watch(route.dependant)
        watcher.set(leases)
    scope[REQUEST] = leases
    try:
        yield leases
        if leases.results:
            await _end(leases, leases.results[0], response.status_code or route.status_code or 200)
        elif not leases.has_ended and _may_bypass_handler(scope["route"]):
            raise ConfigError(f"{leases} gave no result to commit by; {_ADVICE}")
    except Exception as error:
        await leases.fail(error)
        if not leases.has_ended:  # a redirect
            await leases.commit()
        if not _has_handler(request.app, error) and deserves_503(error, leases, log):
            raise HTTPException(503, BUSY_TEXT, BUSY_HEADERS) from None
        raise
    finally:
        del scope[REQUEST]
        leases.release()


async def _end(leases: AsgiRequest, result: object, status: int) -> None:
    if isinstance(result, PooledStream):
        result.inherit_settings(leases)
    if isinstance(result, Response):
        status = result.status_code
    has_no_file = isinstance(result, FileResponse) and not os.path.isfile(result.path)
    await (leases.roll_back() if has_no_file or status >= FIRST_ERROR_STATUS else leases.commit())


def _may_bypass_handler(route: object) -> bool:
    """With any other route, a handler that did not run means that the request has failed."""
    stock = APIRoute.get_route_handler
    return getattr(type(route), "get_route_handler", stock) is not stock


def _has_handler(app: fastapi.FastAPI, error: Exception) -> bool:
    return any(kind in app.exception_handlers for kind in {*type(error).__mro__} - {Exception})
