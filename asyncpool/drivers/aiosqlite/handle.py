"""Where a borrowed aiosqlite connection must do more than forward the call."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, Self

import aiosqlite
from aiosqlite.context import Result

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies


class ConnectionReleased(errors.ConnectionReleased, ValueError):
    """Also the error that aiosqlite raises for a closed connection."""


def _awaited_or_entered(name: str) -> Callable[..., Any]:
    def method(self: Handle, /, *args: Any, **kwargs: Any) -> Any:
        return Result(self._track(getattr(self._use(), name)(*args, **kwargs)._coro))

    return method


def _attribute(name: str) -> property:
    # The general rule would take a factory that is a method for one of the connection's own.
    return property(lambda self: getattr(self._peek(), name))


class AiosqliteHandle(Handle[Any]):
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
        if not hasattr(conn, name):
            conn.borrowers_attributes.append(name)
        setattr(conn, name, value)

    def stop(self) -> None:
        self._lease.release()

    async def __aenter__(self) -> Self:
        self._peek()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._lease.release()


class AiosqliteCursor(Dependent[Any]):
    __slots__ = ()

    row_factory = _attribute("row_factory")

    @property
    def connection(self) -> Handle:
        self._peek()
        return self._handle

    async def __aiter__(self) -> AsyncIterator[Any]:
        while rows := await self.fetchmany(self.iter_chunk_size):
            for row in rows:
                yield row
                self._peek()

    async def close(self) -> None:
        if self._lease.conn is not None:  # otherwise the pool has seen to it
            await self._track(self._target.close())

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


PROXIES = Proxies(AiosqliteHandle, {aiosqlite.Cursor: AiosqliteCursor, AsyncIterable: Dependent})
