"""Stopping a statement whose reply nobody will read."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from asyncmy import errors
from asyncmy.constants import COMMAND
from asyncmy.constants.SERVER_STATUS import SERVER_STATUS_IN_TRANS

from asyncpool.drivers.asyncmy import private
from asyncpool.drivers.asyncmy.baseline import fetch, packet
from asyncpool.drivers.asyncmy.private import Connection

# Most cancelled statements are about to end anyway, and a kill takes a connection of its own.
_KILL_AFTER, _KILL_AGAIN = 0.02, 0.25


class Canceller:
    """Kills a statement and skips its replies in the background, or else closes the connection."""

    def __init__(
        self, conn: Connection, connect: Callable[[], Awaitable[Connection]], timeout: float
    ) -> None:
        self._conn = conn
        self._connect = connect
        self._timeout = timeout
        self._identity: list[list[Any]] = []
        self._marker = b""
        self.task: asyncio.Task[None] | None = None
        self.is_closing = False

    async def identify(self) -> None:
        """Find out what to kill, while the connection is free to ask."""
        [[self._id]] = await fetch(self._conn, "SELECT CONNECTION_ID()")
        with contextlib.suppress(errors.Error):
            self._identity = await self._look_up(self._conn)

    def start(self, take_earlier: Callable[[], bool], close: bool, is_commit: bool) -> None:
        """Nothing is skipped until `take_earlier` says that it has the replies that it needs."""
        self._take_earlier = take_earlier
        private.forget_result(self._conn)
        self.is_closing = close
        if not close:
            self.send_marker()
        self.task = asyncio.Task(self._run(is_commit), name="asyncpool cancel", context=Context())
        self.task.add_done_callback(self._ended, context=Context())

    def send_marker(self, after: bytes = b"") -> None:
        """Ask for a reply that shows where those before it end."""
        self._marker = secrets.token_hex(16).encode()
        sql = b"SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '%b'" % self._marker
        private.open_transport(self._conn).write(after + packet(COMMAND.COM_QUERY, sql))

    async def wait(self) -> None:
        if self.task is not None:
            await asyncio.wait([self.task])

    async def kill(self, what: str) -> None:
        """Stop this session's QUERY or CONNECTION, by way of another."""
        other = await self._connect()
        try:
            await self.kill_from(other, what)
            await other.ensure_closed()
        finally:
            private.abort(other)

    async def kill_from(self, other: Connection, what: str) -> None:
        # The address may lead to another server by now, where the number is someone else's.
        if self._identity and await self._look_up(other) == self._identity:
            await other.query(f"KILL {what} {self._id}")

    async def _run(self, is_commit: bool) -> None:
        async with asyncio.timeout(self._timeout):
            if self.is_closing:
                await self.kill("CONNECTION")
                return
            if is_commit:  # it is left to finish, and raises here if it failed
                await self._conn.read_packet()
                self._conn.server_status &= ~SERVER_STATUS_IN_TRANS
            pause = _KILL_AFTER
            while not await self._skip_to_marker(pause):
                await self.kill("QUERY")
                self.send_marker()
                pause = _KILL_AGAIN
        self.task = None

    def _ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() or task.exception() or self.task is task:
            self.task = None
            private.abort(self._conn)

    async def _skip_to_marker(self, limit: float) -> bool:
        conn = self._conn
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not (self._take_earlier() and private.skip_input(conn, self._marker)):
                    await private.wait_for_input(conn)
                return True
        return False

    async def _look_up(self, conn: Connection) -> list[list[Any]]:
        """Say which server `conn` leads to, and whose this session's number is there."""
        place = "HEX(CONCAT_WS('/', @@hostname, @@port, host))"
        sql = f"SELECT {place} FROM information_schema.processlist WHERE id = {self._id}"
        return await fetch(conn, sql)
