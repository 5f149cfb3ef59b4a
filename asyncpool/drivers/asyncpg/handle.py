"""Where a borrowed asyncpg connection must do more than forward the call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import asyncpg
from asyncpg.connresource import ConnectionResource
from asyncpg.prepared_stmt import PreparedStatement
from asyncpg.transaction import Transaction

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies
from asyncpool.drivers.asyncpg.batch import run_batch
from asyncpool.drivers.postgres import aborted_transaction

# A real base class is the only thing that satisfies isinstance(conn, asyncpg.Connection).
_ConnectionProxy: Any = asyncpg.connection._ConnectionProxy


class ConnectionReleased(errors.ConnectionReleased, asyncpg.InterfaceError):
    """Also the error that asyncpg raises for a released connection."""


def _query(name: str) -> Callable[..., Any]:
    """`Handle._use` and `_track` in one frame, for the calls that most leases consist of."""

    @functools.wraps(getattr(asyncpg.Connection, name))
    async def method(self: AsyncpgHandle, /, *args: Any, **kwargs: Any) -> Any:
        lease = self._lease
        if lease.conn is None:
            raise lease.released_error()
        lease.used = True
        lease.in_flight += 1
        try:
            return await getattr(lease.conn, name)(*args, **kwargs)
        except BaseException as error:
            lease.report_error(error)
            raise
        finally:
            lease.in_flight -= 1

    return method


def _changes_listeners(name: str) -> Callable[..., Any]:
    def method(self: AsyncpgHandle, *args: Any, **kwargs: Any) -> Any:
        conn = self._use()
        conn.session.has_listeners = True
        if name in ("add_log_listener", "add_termination_listener"):
            conn.session.listening_handle = self
        return getattr(conn, name)(*args, **kwargs)

    return method


class AsyncpgHandle(Handle[Any], _ConnectionProxy):  # type: ignore[misc]
    __slots__ = ()

    execute = _query("execute")
    fetch = _query("fetch")
    fetchrow = _query("fetchrow")
    fetchval = _query("fetchval")
    executemany = _query("executemany")
    fetchmany = _query("fetchmany")
    add_log_listener = _changes_listeners("add_log_listener")
    remove_log_listener = _changes_listeners("remove_log_listener")
    add_termination_listener = _changes_listeners("add_termination_listener")
    remove_termination_listener = _changes_listeners("remove_termination_listener")
    add_query_logger = _changes_listeners("add_query_logger")
    remove_query_logger = _changes_listeners("remove_query_logger")
    query_logger = _changes_listeners("query_logger")

    async def add_listener(self, channel: str, callback: Any) -> None:
        conn = self._use()
        conn.session.has_listeners, conn.session.listening_handle = True, self
        await self._track(conn.add_listener(channel, callback))

    async def remove_listener(self, channel: str, callback: Any) -> None:
        conn = self._use()
        conn.session.has_listeners = True
        await self._track(conn.remove_listener(channel, callback))

    async def reset(self, *, timeout: float | None = None) -> None:
        conn = self._use()
        conn.session.has_listeners = True
        await self._track(conn.reset(timeout=timeout))

    async def prepare(self, query: str, *, name: str | None = None, **options: Any) -> Any:
        conn = self._use()
        conn.session.needs_plain_reset |= bool(name)
        statement = await self._track(conn.prepare(query, name=name, **options))
        if name:
            conn.session.named_statements.append(statement._target._state)
        return statement

    def get_settings(self) -> Any:
        conn = self._peek()
        conn.session.report_baseline()
        return conn.get_settings()

    def get_server_pid(self) -> Any:
        return self._peek().get_server_pid()

    def is_closed(self) -> bool:
        conn = self._lease.conn
        return conn is None or bool(conn.is_closed())

    def terminate(self) -> None:
        conn = self._lease.conn
        if conn is not None:
            self._lease.evict()
            self._lease.release()
            conn.terminate()


class AsyncpgStatement(Dependent[Any]):
    __slots__ = ()

    async def executemany(self, args: Any, **options: Any) -> None:
        await self._batch("executemany", args, options)

    async def fetchmany(self, args: Any, **options: Any) -> Any:
        return await self._batch("fetchmany", args, options)

    async def _batch(self, name: str, rows: Any, options: dict[str, Any]) -> Any:
        await self._track(self._use()._connection.session.finish_begin())
        batch = getattr(self._use(), name)(rows, **options)
        return await self._track(run_batch(self._lease.conn, batch))


class AsyncpgTransaction(Dependent[Any]):
    __slots__ = ()

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        conn = self._lease.conn
        if kind is not None and conn is None:
            return  # the pool has rolled back, and the error on its way is the one that matters
        ending = self._track(self._use().__aexit__(kind, *details))
        if kind is None:
            await self._committing(ending)
            return
        if kind is not asyncio.CancelledError:
            await ending
            return
        # The timeout that cancelled this task has been spent, and will not end the rollback.
        timer = asyncio.get_running_loop().call_later(conn.session.cancel_limit, conn.terminate)
        try:
            with contextlib.suppress(Exception):  # or it would replace the cancellation
                await ending
        finally:
            timer.cancel()

    async def commit(self) -> None:
        await self._committing(self._track(self._use().commit()))

    async def _committing(self, commit: Awaitable[None]) -> None:
        # The server answers the COMMIT of a failed transaction by rolling back, with no error.
        was_aborted = self._lease.conn.session.tap.is_aborted
        await commit
        if was_aborted:
            raise aborted_transaction()


PROXIES = Proxies(
    AsyncpgHandle,
    {
        Transaction: AsyncpgTransaction,
        PreparedStatement: AsyncpgStatement,
        ConnectionResource: Dependent,
    },
)
