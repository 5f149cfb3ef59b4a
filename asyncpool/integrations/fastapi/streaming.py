"""A streaming response that reads from the database."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from sys import _getframe
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from asyncpool import ConfigError, Pool, SqlConnector
from asyncpool.base.config import Seconds
from asyncpool.base.connector import Conn
from asyncpool.base.parsing import parse_period
from asyncpool.integrations.fastapi.middleware import REQUEST, AsgiRequest
from asyncpool.integrations.request_lease import FIRST_ERROR_STATUS, Mode, RequestLease
from asyncpool.integrations.responses import SEND_TIMEOUT

_CLIENT_HAS_LEFT = 499  # as nginx logs it
_PIECE = 64 * 1024  # the send timeout applies to this many bytes, however large a chunk is


class PooledStream(StreamingResponse):
    """Streams what `generate(conn)` yields, from a read-only transaction.

    It has its connection before the headers go out, so an exhausted pool gives 503. It releases
    when the stream ends, the client goes away, or the client stops reading for `send_timeout`.
    `isolation`, `settings` and `max_lag` are as in `Pool.transaction`, and the rest as in
    `StreamingResponse`. `settings` defaults to those of the request's transaction on `pool`.
    """

    def __init__(
        self,
        pool: Pool[Conn],
        generate: Callable[[Conn], AsyncIterable[str | bytes]],
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        media_type: str | None = None,
        background: BackgroundTask | None = None,
        *,
        isolation: str | None = None,
        settings: Mapping[str, Any] | None = None,
        max_lag: Seconds = 0,
        send_timeout: float | None = SEND_TIMEOUT,
    ) -> None:
        if not callable(generate):
            raise ConfigError(
                "PooledStream takes a function that is given a connection and yields chunks, as "
                f"in PooledStream(pool, rows); got a {type(generate).__name__}"
            )
        super().__init__((), status_code, headers, media_type, background)
        self._no_body = self.body_iterator
        self._generate: Callable[[Any], AsyncIterable[str | bytes]] = generate
        self._send_timeout = parse_period("send_timeout", send_timeout)
        # Read-only, because the success goes out first and no write could be committed before it.
        is_sql = isinstance(pool.connector, SqlConnector) or isolation or settings
        self._mode = Mode.of(True, isolation, settings, max_lag) if is_sql else None
        self._held: RequestLease[Any] = RequestLease(pool, self._mode)
        self._held.lease.borrowed_by(_getframe(1))
        self._has_borrowed = self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.body_iterator is not self._no_body:  # FastAPI replaces it to answer HEAD
            return await StreamingResponse(
                self.body_iterator, self.status_code, self.headers, None, self.background
            )(scope, receive, send)
        self._request = request = scope.get(REQUEST) or AsgiRequest(scope, send)
        self.inherit_settings(request)
        self._held.lease.label = request
        try:
            if self.status_code >= FIRST_ERROR_STATUS:
                await request.roll_back()
            elif request.held:
                await self._take_over(request)
            await super().__call__(scope, receive, send)
        finally:
            self._held.forbid_join()
            self._held.lease.release()
        if not self._has_started:
            # The client left before the headers went out. Middleware still expects a response.
            await Response(status_code=_CLIENT_HAS_LEFT)(scope, receive, send)

    def inherit_settings(self, request: AsgiRequest) -> None:
        """Without the tenant's settings, a stream could read past row-level security."""
        theirs = request.held.get(self._held.pool)
        if theirs and theirs.mode and self._mode and self._mode.settings is None:
            self._mode = replace(self._mode, settings=theirs.mode.settings)
            self._held = RequestLease(theirs.pool, self._mode)

    async def _take_over(self, request: AsgiRequest) -> None:
        """Keep the request's connection through its commit: a refusal then would be too late."""
        pool = self._held.pool
        if (theirs := request.held.get(pool)) is not None and theirs.is_on_replica:
            await request.commit()  # that replica may lack what has been committed since
            return
        await request.get(pool, None, None)
        self._held, self._has_borrowed = request.held[pool], True
        await request.commit(keep=pool)
        if self._mode is not None:
            await self._held.join(self._mode)

    async def stream_response(self, send: Send) -> None:
        """Borrow, send and release, all in the task that a disconnect cancels."""
        held = self._held
        if not self._has_borrowed:
            held.conn = await held.block.__aenter__()
            held.follow_transaction()
        async with AsyncExitStack() as borrowed:
            borrowed.push_async_exit(held.block)
            self.body_iterator = chunks = self._generate(held.conn)
            if isinstance(chunks, AsyncGenerator):
                borrowed.push_async_callback(chunks.aclose)

            async def send_or_release(message: Message) -> None:
                if message.get("more_body") is False:
                    # After the end, the server reports a disconnect, which would cancel the commit.
                    await borrowed.aclose()
                    await send(message)
                else:
                    await self._send_in_time(send, message)
                self._has_started = True

            try:
                await super().stream_response(send_or_release)
            except Exception as error:
                for layer in self._request.outer:
                    layer.stream_error = error if self._has_started else None
                raise

    async def _send_in_time(self, send: Send, message: Message) -> None:
        body = message.get("body", b"")
        for start in range(0, len(body) or 1, _PIECE):
            piece = {**message, "body": body[start : start + _PIECE]} if body else message
            try:
                async with asyncio.timeout(self._send_timeout):
                    await send(piece)
            except TimeoutError as error:
                error.add_note(f"the client of {self._request} has stopped reading (send_timeout)")
                raise
