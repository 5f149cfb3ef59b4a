"""A streaming response with a connection of its own."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Mapping
from contextlib import AsyncExitStack
from sys import _getframe
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from asyncpool import ConfigError, Lease, Pool, SqlConnector, Transaction
from asyncpool.base.connector import Conn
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
        has_started = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_started
            await send(message)
            has_started = True

        await super().__call__(scope, receive, send_and_note)
        if not has_started:
            # The client left before the headers went out. Middleware still expects a response.
            await Response(status_code=_CLIENT_HAS_LEFT)(scope, receive, send)

    async def stream_response(self, send: Send) -> None:
        """Borrow, send and release, all in the task that a disconnect cancels."""
        if self.body_iterator is not self._no_body:  # FastAPI replaces it to answer HEAD
            await super().stream_response(send)
            return
        async with AsyncExitStack() as borrowed:
            conn = await borrowed.enter_async_context(self._block)
            self.body_iterator = chunks = self._generate(conn)
            if isinstance(chunks, AsyncGenerator):
                borrowed.push_async_callback(chunks.aclose)

            async def release_before_the_end(message: Message) -> None:
                # After the end, the server reports a disconnect, which would cancel the commit.
                if message.get("more_body") is False:
                    await borrowed.aclose()
                await send(message)

            await super().stream_response(release_before_the_end)
