"""A borrowed asyncmy connection. All that speaks to the server goes through its session."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any

from asyncmy import errors as driver_errors
from asyncmy.connection import PreparedStatement
from asyncmy.constants import CR
from asyncmy.cursors import Cursor, SSCursor

from asyncpool.base import errors
from asyncpool.base.handle import Dependent, Handle, Proxies, Proxy
from asyncpool.drivers.asyncmy.baseline import parse_settings
from asyncpool.drivers.asyncmy.private import Connection, result_of
from asyncpool.drivers.asyncmy.session import (
    AUTOCOMMIT,
    IN_TRANSACTION,
    overlap_error,
    session_of,
)


class ConnectionReleased(errors.ConnectionReleased, driver_errors.InterfaceError):
    """Also the error that asyncmy raises for a closed connection."""


def _exclusive(name: str, *, is_query: bool = False) -> Callable[..., Any]:
    """Forward a method that talks to the server."""

    async def method(self: Proxy[Any], /, *args: Any, **kwargs: Any) -> Any:
        operation = getattr(self._use(), name)(*args, **kwargs)
        return await self._track(session_of(self._lease.conn).run(operation, is_query=is_query))

    method.__name__ = name
    return method


def _local(name: str) -> Callable[..., Any]:
    """Forward a method that changes nothing, and so calls for no reset."""

    def method(self: Proxy[Any], /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._peek(), name)(*args, **kwargs)

    method.__name__ = name
    return method


class AsyncmyHandle(Handle[Connection]):
    __slots__ = ()

    begin = _exclusive("begin", is_query=True)
    kill = _exclusive("kill")
    query = _exclusive("query", is_query=True)
    next_result = _exclusive("next_result")
    select_db = _exclusive("select_db")
    show_warnings = _exclusive("show_warnings")
    autocommit = _exclusive("autocommit")
    get_autocommit = _local("get_autocommit")
    get_transaction_status = _local("get_transaction_status")
    thread_id = _local("thread_id")

    def __setattr__(self, name: str, value: object) -> None:
        session_of(self._use()).remember_attribute(name)
        super().__setattr__(name, value)

    @property
    def connected(self) -> bool:
        conn = self._lease.conn
        return conn is not None and bool(conn.connected)

    def cursor(self, cursor: type | None = None) -> Any:
        lease = self._lease
        if lease.conn is None:
            raise lease.released_error()
        return self._guard(lease.conn.cursor(cursor))

    async def commit(self) -> None:
        session = session_of(self._use())
        await self._lease.track(session.run(session.commit()))

    async def rollback(self) -> None:
        session = session_of(self._use())
        await self._lease.track(session.run(session.rollback()))

    async def set_charset(self, charset: str) -> None:
        session = session_of(self._use())
        names = dict.fromkeys(("character_set_client", "character_set_connection"), charset)
        await self._lease.track(session.run(session.change_settings(parse_settings(names))))

    async def prepare(self, query: Any) -> Any:
        conn = self._use()
        session = session_of(conn)
        statement = await self._track(session.run(conn.prepare(query)))
        session.needs_cleanup = True
        session.statements.add(statement._target)
        return statement

    async def ping(self, reconnect: bool = True) -> None:
        """Check the connection. It never reconnects, which would lose the session in silence."""
        session = session_of(self._use())
        await self._lease.track(session.run(session.conn.ping(False)))

    async def connect(self) -> None:
        await self.ping()

    async def ensure_closed(self) -> None:
        self._lease.close()

    async def __aenter__(self) -> Any:
        self._peek()
        return self

    async def __aexit__(self, *outcome: Any) -> None:
        """Where asyncmy would close the connection, end the lease as its own block would."""
        await self._lease.__aexit__(*outcome)


class _Closable(Dependent[Any]):
    __slots__ = ()

    async def __aenter__(self) -> Any:
        if self._lease.conn is None:
            raise self._lease.released_error()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        await self.close()


class Statement(_Closable):
    __slots__ = ()

    execute = _exclusive("execute")
    execute_bulk = _exclusive("execute_bulk")

    async def close(self) -> None:
        if (conn := self._lease.conn) is not None:
            await self._track(session_of(conn).run(self._use().close()))
            session_of(conn).statements.discard(self._target)


class BufferedCursor(_Closable):
    """Its rows are already here, so they can be fetched while the connection is busy."""

    __slots__ = ()

    callproc = _exclusive("callproc", is_query=True)
    nextset = _exclusive("nextset")

    async def execute(self, query: Any, args: Any = None) -> Any:
        # `_exclusive`, `_track` and `run` in one frame, as this is the path of every query.
        lease = self._lease
        if lease.conn is None:
            raise lease.released_error()
        session = session_of(lease.conn)
        if session.is_busy:
            raise overlap_error()
        lease.used = session.is_busy = True
        lease.in_flight += 1
        try:
            if session.has_backlog and not session.try_pipeline():
                await session.catch_up()
            return await self._target.execute(query, args)
        except BaseException as error:
            session.failed(error)
            lease.report_error(error)
            raise
        finally:
            session.is_busy = False
            lease.in_flight -= 1

    async def executemany(self, query: Any, args: Any) -> Any:
        batch = self._use().executemany(query, args)
        return await self._track(session_of(self._lease.conn).run_batch(batch))

    async def fetchone(self) -> Any:
        if self._lease.conn is None:
            raise self._lease.released_error()
        return await self._target.fetchone()

    async def fetchmany(self, size: int | None = None) -> Any:
        return await self._peek().fetchmany(size)

    async def fetchall(self) -> Any:
        return await self._peek().fetchall()

    async def __anext__(self) -> Any:
        row = await self.fetchone()
        if row is None:
            raise StopAsyncIteration
        return row

    def __await__(self) -> Generator[Any, None, Any]:
        return self.__aenter__().__await__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        # After an error, what is left to read is the next command's to skip, or the pool's.
        cursor = self._target
        result = result_of(cursor)
        if kind is None and result is not None and (result.has_next or result.unbuffered_active):
            await self.close()
        cursor.connection = None

    async def close(self) -> None:
        result = result_of(self._target)
        has_more = result is not None and (result.has_next or result.unbuffered_active)
        if has_more and self._lease.conn is not None:
            await self._close()
        self._target.connection = None

    _close = _exclusive("close")


def _streaming(name: str, *, starts: bool = False) -> Callable[..., Any]:
    """Forward a method of an unbuffered cursor."""

    async def method(self: StreamingCursor, /, *args: Any, **kwargs: Any) -> Any:
        cursor = self._use()
        session = session_of(self._lease.conn)
        if session.is_busy:
            raise overlap_error()
        result = result_of(cursor)
        was_skipped = result and result in session.open_streams and not result.unbuffered_active
        if was_skipped and not starts:
            raise driver_errors.InterfaceError(
                CR.CR_COMMANDS_OUT_OF_SYNC,
                "the rest of this cursor's rows were skipped, for another use of its connection",
            )
        session.is_streaming = session.needs_cleanup = True
        try:
            outcome = await self._track(session.run(getattr(cursor, name)(*args, **kwargs)))
        finally:
            session.is_streaming = False
        session.open_streams.discard(result)
        if (result := result_of(cursor)) and result.unbuffered_active:
            session.open_streams.add(result)
            if not session.conn.server_status & AUTOCOMMIT:
                # asyncmy takes no status from the end of an unbuffered result.
                session.conn.server_status |= IN_TRANSACTION
        return outcome

    method.__name__ = name
    return method


class StreamingCursor(BufferedCursor):
    """An unbuffered cursor, which reads from the connection as it is fetched from."""

    __slots__ = ()

    execute = _streaming("execute", starts=True)
    executemany = _streaming("executemany", starts=True)
    callproc = _streaming("callproc", starts=True)
    nextset = _streaming("nextset")
    read_next = _streaming("read_next")
    fetchone = _streaming("fetchone")
    fetchmany = _streaming("fetchmany")
    fetchall = _streaming("fetchall")
    scroll = _streaming("scroll")


PROXIES = Proxies(
    AsyncmyHandle,
    {SSCursor: StreamingCursor, Cursor: BufferedCursor, PreparedStatement: Statement},
)
