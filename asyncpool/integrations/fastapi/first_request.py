"""For an app that has not run `lifespan(pool)`, as under httpx's `ASGITransport`.

Its first request installs the middleware. That request is already past the place where the
middleware goes, so its route starts again inside it, before anything has been borrowed.
"""

from __future__ import annotations

from typing import Any, NoReturn
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from asyncpool.integrations.fastapi.middleware import find_layer, install, wrap
from asyncpool.integrations.responses import OverloadLog


class _Restart(HTTPException):
    """An exception handler is the only way from a dependency to the request's `send`."""

    body: bytes


async def install_and_restart(request: HTTPConnection) -> NoReturn:
    install(request.app, OverloadLog())
    if layer := find_layer(ExceptionMiddleware, request.app.middleware_stack):
        layer.add_exception_handler(_Restart, _restart)
    # Where the route cannot be started again here, the client is asked to repeat its request.
    redirect = {"Location": f"?{request.url.query}"}
    restart = _Restart(307, headers=redirect)
    if isinstance(request, Request):
        try:
            restart.body = await request.body()
        except RuntimeError:  # it has been parsed as a form, and not kept
            if "x-www-form-urlencoded" not in request.headers.get("content-type", ""):
                raise HTTPException(307, headers=redirect) from None
            restart.body = urlencode((await request.form()).multi_items()).encode()
    raise restart


async def _restart(request: Any, restart: Any) -> ASGIApp | None:
    route = wrap(request.app, request.scope["route"].handle, OverloadLog())
    if isinstance(request, WebSocket):
        await route(request.scope, request.receive, request.send)
        return None

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": restart.body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await route(scope, receive_again, send)

    return respond
