"""Where a borrowed asyncpg connection must do more than forward the call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import asyncpg
from asyncpg.connresource import ConnectionResource
from asyncpg.prepared_stmt import PreparedStatement
from asyncpg.transaction import Transaction

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies
from asyncpool.drivers.asyncpg import private
from asyncpool.drivers.postgres import aborted_transaction

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.session import Session


class ConnectionReleased(errors.ConnectionReleased, asyncpg.InterfaceError):
    """Also the error that asyncpg raises for a released connection."""


class _Settings:
    """`get_settings()`, with the values that the server will report after the deferred reset."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        session = self._session
        value = session.baseline_reports.get(name) if session.pipeline.is_unreported else None
        return getattr(session.server, name) if value is None else value


class AsyncpgHandle(Handle[private.Connection], private.ConnectionProxy):  # type: ignore[misc]
    __slots__ = ()

    def _listening(self) -> private.Connection:
        conn = self._use()
        conn.session.listening_handle = self  # what the callbacks are given
        return conn

    async def add_listener(self, channel: str, callback: Any) -> None:
        await self._track(self._listening().add_listener(channel, callback))

    def add_log_listener(self, callback: Any) -> None:
        self._listening().add_log_listener(callback)

    def add_termination_listener(self, callback: Any) -> None:
        self._listening().add_termination_listener(callback)

    def get_settings(self) -> Any:
        session = self._peek().session
        return _Settings(session) if session.pipeline.is_unreported else session.server

    def get_server_pid(self) -> int:
        return self._peek().get_server_pid()

    def is_closed(self) -> bool:
        return self._lease.conn is None or self._peek().is_closed()

    def terminate(self) -> None:
        conn = self._lease.conn
        if conn is not None:
            self._lease.evict()
            self._lease.release()
            conn.terminate()


def _runs_statement(name: str) -> Callable[..., Any]:
    async def run(session: Session, statement: Any, args: Any, options: dict[str, Any]) -> Any:
        timeout = options.get("timeout")
        await session.runner.before(statement.get_query(), timeout)
        call = functools.partial(getattr(statement, name), *args, **options)
        return await (session.runner.run_batch(call, timeout) if name.endswith("many") else call())

    async def method(self: AsyncpgStatement, /, *args: Any, **options: Any) -> Any:
        statement = self._peek()
        return await self._track(run(self._lease.conn.session, statement, args, options))

    return method


class AsyncpgStatement(Dependent["PreparedStatement[Any]"]):
    __slots__ = ()

    fetch = _runs_statement("fetch")
    fetchrow = _runs_statement("fetchrow")
    fetchval = _runs_statement("fetchval")
    fetchmany = _runs_statement("fetchmany")
    executemany = _runs_statement("executemany")


class AsyncpgTransaction(Dependent[Transaction]):
    __slots__ = ()

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        conn: private.Connection | None = self._lease.conn
        if kind is not None and conn is None:
            return  # the pool has rolled back, and the error on its way is the one that matters
        ending = self._track(self._use().__aexit__(kind, *details))
        assert conn is not None
        if kind is asyncio.CancelledError:
            # The timeout that cancelled this task has been spent, and will not end the rollback.
            session = conn.session
            timer = asyncio.get_running_loop().call_later(session.cancel_timeout, session.abort)
            try:
                with contextlib.suppress(Exception):  # or it would replace the cancellation
                    await ending
            finally:
                timer.cancel()
            return
        await ending
        if kind is None:
            _require_commit(conn)

    async def commit(self) -> None:
        conn = self._lease.conn
        await self._track(self._use().commit())
        _require_commit(conn)


def _require_commit(conn: private.Connection) -> None:
    # The server answers the COMMIT of a failed transaction by rolling back, with no error.
    if conn.session.last_status == "ROLLBACK":
        raise aborted_transaction()


PROXIES = Proxies(
    AsyncpgHandle,
    {
        Transaction: AsyncpgTransaction,
        PreparedStatement: AsyncpgStatement,
        ConnectionResource: Dependent,
    },
)
