"""A streaming response with a connection of its own."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping
from sys import _getframe
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from asyncpool import ConfigError, Lease, Pool, SqlConnector, Transaction
from asyncpool.connector import Conn
from asyncpool.integrations.fastapi.routes import Label

_CLIENT_HAS_LEFT = 499  # as nginx logs it


class PooledStream(StreamingResponse):
    """Streams what `generate(conn)` yields, from a read-only transaction.

    It borrows after the request's own connection has gone back and before the headers go out, so
    an exhausted pool gives 503. It releases when the stream ends or the client goes away.
    `isolation` and `settings` are as in `Pool.transaction`, and the rest as in `StreamingResponse`.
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
    ) -> None:
        if not callable(generate):
            raise ConfigError(
                "PooledStream takes a function that is given a connection and yields chunks, as "
                f"in PooledStream(pool, rows); got a {type(generate).__name__}"
            )
        super().__init__((), status_code, headers, media_type, background)
        self._no_body = self.body_iterator
        self._generate: Callable[[Any], AsyncIterable[str | bytes]] = generate
        self._block: Lease[Any] | Transaction[Any]
        # Read-only, because the success goes out first and no write could be committed before it.
        if isinstance(pool.connector, SqlConnector) or isolation or settings:
            self._block = pool.transaction(readonly=True, isolation=isolation, settings=settings)
            self._lease = self._block.lease
        else:
            self._block = self._lease = pool.acquire()
        self._lease.borrowed_by(_getframe(1))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._lease.label = Label(scope)
        await super().__call__(scope, receive, send)
        if self.body_iterator is self._no_body:
            # The client left while this waited in line. Middleware still expects a response.
            await Response(status_code=_CLIENT_HAS_LEFT)(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        """Borrow, send and release, all in the task that a disconnect cancels."""
        if self.body_iterator is not self._no_body:  # FastAPI replaces it to answer HEAD
            await super().stream_response(send)
            return
        async with self._block as conn:
            self.body_iterator = chunks = self._generate(conn)
            try:
                await super().stream_response(send)
            finally:
                if isinstance(chunks, AsyncGenerator):
                    await chunks.aclose()
