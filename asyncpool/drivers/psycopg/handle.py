"""Where a borrowed psycopg connection must do more than forward the call."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from types import AsyncGeneratorType
from typing import Any

import psycopg
import psycopg.copy
from psycopg import pq

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies, Proxy
from asyncpool.drivers.postgres.plans import Effect
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.session import PooledConnection, Session
from asyncpool.drivers.psycopg.waiter import IDLE


class ConnectionReleased(errors.ConnectionReleased, psycopg.OperationalError):
    """Also the error that psycopg raises for a closed connection."""


def _session(proxy: Proxy[Any]) -> Session:
    conn: PooledConnection = proxy._lease.conn
    return conn.session


def _alters(name: str) -> Callable[..., Any]:
    def method(self: PsycopgHandle, *args: Any, **kwargs: Any) -> Any:
        conn = self._use()
        conn.session.alter()
        result = getattr(conn, name)(*args, **kwargs)
        return result if result is None else self._track(result)

    return method


class PsycopgHandle(Handle[PooledConnection]):
    __slots__ = ()

    add_notice_handler = _alters("add_notice_handler")
    remove_notice_handler = _alters("remove_notice_handler")
    add_notify_handler = _alters("add_notify_handler")
    remove_notify_handler = _alters("remove_notify_handler")
    set_autocommit = _alters("set_autocommit")
    set_isolation_level = _alters("set_isolation_level")
    set_read_only = _alters("set_read_only")
    set_deferrable = _alters("set_deferrable")
    tpc_begin = _alters("tpc_begin")

    def wait(self, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        """For a cursor that was built on the handle, whose statements the pool cannot see."""
        conn = self._use()
        conn.session.statements.note(Effect.SCRIPT)
        return self._track(conn.wait(*args, **kwargs))

    def notifies(self, **limits: Any) -> Any:
        conn = self._use()
        conn.session.statements.is_listening = False
        return self._guard(conn.notifies(**limits))

    def __setattr__(self, name: str, value: object) -> None:
        self._use().session.alter()
        super().__setattr__(name, value)

    @property
    def adapters(self) -> psycopg.adapt.AdaptersMap:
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
        # psycopg's C code takes only the real thing, as when sql.Identifier is given a handle,
        # while a borrower's must die with the lease. Only the caller tells the two apart.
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
        if conn is None or (conn.closed and conn.autocommit and not conn.session.may_have_written):
            return
        session = conn.session
        if kind is None:
            # With nothing to commit, the call is saved unless a subclass could tell.
            is_plain = session.prefix.is_allowed and not (session.is_altered or session.is_busy)
            if session.status != IDLE or not is_plain:
                await self._track(conn.commit())
        else:
            await _unwind(self, conn.rollback(), kind)


async def _unwind(proxy: Proxy[Any], undo: Awaitable[Any], kind: type[BaseException]) -> Any:
    """Await the driver's tidying up after an error, which nothing here may replace."""
    waiter = _session(proxy).waiter
    # The timeout that cancelled this task has been spent, and will not end a wait for the server.
    timer = None
    if issubclass(kind, asyncio.CancelledError):
        timer = asyncio.get_running_loop().call_later(waiter.cancel_timeout, waiter.drop)
    try:
        return await proxy._track(undo)
    except psycopg.Error:
        return False
    finally:
        if timer is not None:
            timer.cancel()


class PgConn(Dependent[pq.abc.PGconn]):
    """libpq's connection, with which a borrower can change anything."""

    __slots__ = ()

    _ONLY_READ = frozenset(("parameter_status", "info", "get_error_message"))

    @property
    def transaction_status(self) -> int:
        self._peek()
        return _session(self).status

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._peek(), name)
        if name == "socket" or (callable(value) and name not in self._ONLY_READ):
            self._use()
            return super().__getattr__(name)
        return value

    def _use(self) -> pq.abc.PGconn:
        pgconn = super()._use()
        _session(self).hand_over_libpq()
        return pgconn


class Cursor(Dependent[psycopg.AsyncCursor[Any]]):
    __slots__ = ()

    @property
    def closed(self) -> bool:
        return self._lease.conn is None or self._target.closed

    def stream(self, *args: Any, **kwargs: Any) -> Any:
        rows: Any = self._use().stream(*args, **kwargs)
        return self._guard(_session(self).stream(rows))

    async def close(self) -> None:
        if self._lease.conn is not None:
            await self._track(self._target.close())

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        if kind is None:
            await self.close()
        elif self._lease.conn is not None:
            await _unwind(self, self._target.close(), kind)


class ServerCursor(Cursor):
    __slots__ = ()

    async def execute(self, *args: Any, **kwargs: Any) -> Any:
        self._peek()
        await self._track(_session(self).catch_up_in_turn())  # which may have a pipeline to leave
        return await self._track(self._peek().execute(*args, **kwargs))


class Copy(Dependent[psycopg.AsyncCopy]):
    __slots__ = ()

    async def write_row(self, row: Sequence[Any]) -> None:
        """Most rows only go into a buffer, and tracking each would take longer than that."""
        if data := private.buffer_row(copy := self._peek(), row):
            await self._track(copy.writer.write(data))


class Stream(Dependent[AsyncGenerator[Any, None]]):
    """What `stream`, `notifies` and the like return."""

    __slots__ = ("_is_known",)

    _is_known: bool  # to the session, which takes too long to tell for each row

    def __init__(self) -> None:
        object.__setattr__(self, "_is_known", False)

    def _peek(self) -> AsyncGenerator[Any, None]:
        stream = super()._peek()
        if not self._is_known:
            object.__setattr__(self, "_is_known", True)
            _session(self).streams.add(stream)
        return stream


class Block(Dependent[AbstractAsyncContextManager[Any]]):
    """What `transaction`, `pipeline` and `copy` return."""

    __slots__ = ()

    async def __aenter__(self) -> Any:
        block = self._use()
        session = _session(self)
        session.blocks.append(block)
        try:
            return await self._track(block.__aenter__())
        except BaseException:
            if block in session.blocks:
                session.blocks.remove(block)
                session.alter()  # psycopg may still count it as entered
            raise

    async def __aexit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> Any:
        if kind is not None and self._lease.conn is None:
            return False  # the pool has rolled back, and the error on its way is what matters
        block = self._use()
        session = _session(self)
        session.blocks.remove(block)
        if kind is not None or session.is_busy:
            session.alter()  # if leaving is cancelled, psycopg still counts it as entered
        if kind is None:
            was_closed = session.conn.closed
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
        psycopg.AsyncServerCursor: ServerCursor,
        psycopg.AsyncCursor: Cursor,
        pq.PGconn: PgConn,
        AsyncGeneratorType: Stream,
        private.BlockType: Block,
        psycopg.AsyncTransaction: Dependent,
        psycopg.AsyncPipeline: Dependent,
        psycopg.AsyncCopy: Copy,
        psycopg.copy.AsyncLibpqWriter: Dependent,
    },
)
