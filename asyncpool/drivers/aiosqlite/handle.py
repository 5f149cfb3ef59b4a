"""Where a borrowed aiosqlite connection must do more than forward the call."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, Self

import aiosqlite

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies
from asyncpool.drivers.aiosqlite.private import Result


class ConnectionReleased(errors.ConnectionReleased, ValueError):
    """Also the error that aiosqlite raises for a closed connection."""


def _awaited_or_entered(name: str) -> Callable[..., Any]:
    def method(self: AiosqliteHandle, /, *args: Any, **kwargs: Any) -> Any:
        return Result(self._track(getattr(self._use(), name)(*args, **kwargs)))

    return method


def _attribute(name: str) -> property:
    # The general rule would take a factory that is a method for one of the connection's own.
    return property(lambda self: getattr(self._peek(), name))


class AiosqliteHandle(Handle[aiosqlite.Connection]):
    __slots__ = ()

    cursor = _awaited_or_entered("cursor")
    execute = _awaited_or_entered("execute")
    execute_fetchall = _awaited_or_entered("execute_fetchall")
    execute_insert = _awaited_or_entered("execute_insert")
    executemany = _awaited_or_entered("executemany")
    executescript = _awaited_or_entered("executescript")
    row_factory = _attribute("row_factory")
    text_factory = _attribute("text_factory")

    def __setattr__(self, name: str, value: object) -> None:
        conn = self._use()
        if not isinstance(getattr(type(conn), name, None), property):
            vars(conn).setdefault("_before_lease", dict(vars(conn)))
        setattr(conn, name, value)

    def stop(self) -> Awaitable[None]:
        """Give the connection back. As in aiosqlite, this works awaited or not."""
        self._lease.close()
        done = asyncio.get_running_loop().create_future()
        done.set_result(None)
        return done

    async def __aenter__(self) -> Self:
        self._peek()
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        await self._lease.__aexit__(kind, error, traceback)


def restore_attributes(conn: aiosqlite.Connection) -> None:
    """Undo what a borrower has assigned to a connection."""
    attributes = vars(conn)
    if before := attributes.get("_before_lease"):
        attributes.clear()
        attributes.update(before)


class AiosqliteCursor(Dependent[aiosqlite.Cursor]):
    __slots__ = ()

    row_factory = _attribute("row_factory")

    @property
    def connection(self) -> Handle[Any]:
        self._peek()
        return self._handle

    async def fetchone(self) -> Any:
        return await self._lease.track(self._peek().fetchone())  # a row needs no guard

    async def __aiter__(self) -> AsyncIterator[Any]:
        while rows := await self.fetchmany(self.iter_chunk_size):
            for row in rows:
                yield row
                self._peek()

    async def close(self) -> None:
        if self._lease.conn is not None:  # otherwise the pool has seen to it
            await self._lease.track(self._target.close())

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


PROXIES = Proxies(AiosqliteHandle, {aiosqlite.Cursor: AiosqliteCursor, AsyncIterable: Dependent})
