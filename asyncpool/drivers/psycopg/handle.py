"""Where a borrowed psycopg connection must do more than forward the call."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from contextlib import _AsyncGeneratorContextManager
from types import AsyncGeneratorType
from typing import Any

import psycopg
import psycopg.copy
from psycopg import pq

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies, Proxy

_CURSOR_STREAM = psycopg.AsyncCursor.stream.__code__


class ConnectionReleased(errors.ConnectionReleased, psycopg.OperationalError):
    """Also the error that psycopg raises for a closed connection."""


def _alters(name: str) -> Callable[..., Any]:
    def method(self: PsycopgHandle, *args: Any, **kwargs: Any) -> Any:
        conn = self._use()
        conn.session.alter()
        result = getattr(conn, name)(*args, **kwargs)
        return result if result is None else self._track(result)

    return method


class PsycopgHandle(Handle[Any]):
    __slots__ = ()

    add_notice_handler = _alters("add_notice_handler")
    remove_notice_handler = _alters("remove_notice_handler")
    add_notify_handler = _alters("add_notify_handler")
    remove_notify_handler = _alters("remove_notify_handler")
    set_autocommit = _alters("set_autocommit")
    set_isolation_level = _alters("set_isolation_level")
    set_read_only = _alters("set_read_only")
    set_deferrable = _alters("set_deferrable")

    def __setattr__(self, name: str, value: object) -> None:
        self._use().session.alter()
        super().__setattr__(name, value)

    @property
    def adapters(self) -> Any:
        conn = self._use()
        conn.session.alter()
        return conn.adapters

    @property
    def closed(self) -> bool:
        conn = self._lease.conn
        return conn is None or bool(conn.closed)

    @property
    def broken(self) -> bool:
        conn = self._lease.conn
        return conn is not None and bool(conn.broken)

    @property
    def pgconn(self) -> Any:
        pgconn = self._peek().pgconn
        # psycopg's C code takes only the real thing, as when sql.Identifier is given a handle.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("psycopg."):
            return pgconn
        return self._guard(pgconn)

    @property
    def info(self) -> psycopg.ConnectionInfo:
        return psycopg.ConnectionInfo(self._guard(self._peek().pgconn))

    def fileno(self) -> Any:
        return self._guard(self._peek().pgconn).socket

    async def __aenter__(self) -> Any:
        self._peek()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        """Commit or roll back. As with psycopg's own pool, the connection stays borrowed."""
        conn = self._lease.conn
        if conn is None:
            return
        if kind is None:
            await self._track(conn.commit())
        else:
            await _unwind(self, conn.rollback(), kind)


async def _unwind(proxy: Proxy, undo: Any, kind: type[BaseException]) -> Any:
    """Await the driver's tidying up after an error, which nothing here may replace."""
    link = proxy._lease.conn.session.link
    # The timeout that cancelled this task has been spent, and will not end a wait for the server.
    is_cancelled = issubclass(kind, asyncio.CancelledError)
    timer = (
        asyncio.get_running_loop().call_later(link.patience, link.drop) if is_cancelled else None
    )
    try:
        return await proxy._track(undo)
    except psycopg.Error:
        return False
    finally:
        if timer is not None:
            timer.cancel()


class PgConn(Dependent[Any]):
    """libpq's connection, with which a borrower can change anything."""

    __slots__ = ()

    _ONLY_READ = frozenset(("parameter_status", "info", "get_error_message"))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._peek(), name)
        if name == "socket" or (callable(value) and name not in self._ONLY_READ):
            self._use()
            return super().__getattr__(name)
        return value

    def _use(self) -> Any:
        pgconn = super()._use()
        session = self._lease.conn.session
        session.alter()
        session.link.share(True)
        return pgconn


class Cursor(Dependent[Any]):
    __slots__ = ()

    @property
    def closed(self) -> bool:
        return self._lease.conn is None or bool(self._target.closed)

    async def close(self) -> None:
        if self._lease.conn is not None:
            await self._track(self._target.close())

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            await self.close()
        elif self._lease.conn is not None:
            await _unwind(self, self._target.close(), kind)


class Stream(Dependent[Any]):
    """What `stream`, `notifies` and the like return."""

    __slots__ = ()

    def _use(self) -> Any:
        stream = super()._use()
        self._lease.conn.session.streams.add(stream)
        return stream

    async def __anext__(self) -> Any:
        is_new = self._peek() not in self._lease.conn.session.streams
        stream = self._use()
        if is_new and stream.ag_code is _CURSOR_STREAM:
            return await self._track(self._lease.conn.session.first_row(stream))
        return await self._track(stream.__anext__())

    def __aiter__(self) -> Any:
        self._peek()
        return self


class Block(Dependent[Any]):
    """What `transaction`, `pipeline` and `copy` return."""

    __slots__ = ()

    async def __aenter__(self) -> Any:
        block = self._use()
        blocks = self._lease.conn.session.blocks
        blocks.append(block)
        try:
            return await self._track(block.__aenter__())
        except BaseException:
            if block in blocks:
                blocks.remove(block)
            raise

    async def __aexit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> Any:
        if kind is not None and self._lease.conn is None:
            return False  # the pool has rolled back, and the error on its way is what matters
        block = self._use()
        conn = self._lease.conn
        conn.session.blocks.remove(block)
        if kind is None:
            was_closed = conn.closed
            await self._track(block.__aexit__(None, None, None))
            if was_closed:  # psycopg leaves a transaction on a lost connection without a word
                raise errors.UncommittedWork("the connection was lost before the block ended")
            return False
        if isinstance(error, psycopg.Rollback) and isinstance(error.transaction, Dependent):
            error.transaction = error.transaction._target
        return await _unwind(self, block.__aexit__(kind, error, traceback), kind)


PROXIES = Proxies(
    PsycopgHandle,
    {
        psycopg.AsyncCursor: Cursor,
        pq.PGconn: PgConn,
        AsyncGeneratorType: Stream,
        _AsyncGeneratorContextManager: Block,
        psycopg.AsyncTransaction: Dependent,
        psycopg.AsyncPipeline: Dependent,
        psycopg.AsyncCopy: Dependent,
        psycopg.copy.AsyncLibpqWriter: Dependent,
    },
)
