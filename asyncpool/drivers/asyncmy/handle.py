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
from asyncpool.drivers.asyncmy.session import Session, overlap


class ConnectionReleased(errors.ConnectionReleased, driver_errors.InterfaceError):
    """Also the error that asyncmy raises for a closed connection."""


def _speaks(name: str, *, alters: bool = False) -> Callable[..., Any]:
    async def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        operation = getattr(self._use(), name)(*args, **kwargs)
        session: Session = self._lease.conn.session
        session.needs_care |= alters
        return await self._track(session.perform(operation))

    method.__name__ = name
    return method


def _calls(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._peek(), name)(*args, **kwargs)

    method.__name__ = name
    return method


class AsyncmyHandle(Handle[Any]):
    __slots__ = ()

    begin = _speaks("begin")
    kill = _speaks("kill")
    query = _speaks("query")
    next_result = _speaks("next_result")
    select_db = _speaks("select_db")
    show_warnings = _speaks("show_warnings")
    autocommit = _speaks("autocommit", alters=True)
    set_charset = _speaks("set_charset", alters=True)
    get_autocommit = _calls("get_autocommit")
    get_transaction_status = _calls("get_transaction_status")
    thread_id = _calls("thread_id")

    def __setattr__(self, name: str, value: object) -> None:
        self._use().session.needs_care = True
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
        session: Session = self._use().session
        await self._track(session.perform(session.commit()))

    async def rollback(self) -> None:
        session: Session = self._use().session
        await self._track(session.perform(session.rollback()))

    async def prepare(self, query: Any) -> Any:
        conn = self._use()
        statement = await self._track(conn.session.perform(conn.prepare(query)))
        conn.session.needs_care = True
        conn.session.statements.add(statement._target)
        return statement

    async def ping(self, reconnect: bool = True) -> None:
        """Check the connection. It never reconnects, which would lose the session in silence."""
        conn = self._use()
        await self._track(conn.session.perform(conn.ping(False)))

    async def connect(self) -> None:
        await self.ping()

    async def ensure_closed(self) -> None:
        self._lease.release()

    async def __aenter__(self) -> Any:
        self._peek()
        return self

    async def __aexit__(self, *outcome: Any) -> None:
        """Where asyncmy would close the connection, end the lease as its own block would."""
        lease: Any = self._lease
        await lease.__aexit__(*outcome)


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

    execute = _speaks("execute")
    execute_bulk = _speaks("execute_bulk")

    async def close(self) -> None:
        if (conn := self._lease.conn) is not None:
            await self._track(conn.session.perform(self._use().close()))
            conn.session.statements.discard(self._target)


class BufferedCursor(_Closable):
    """Its rows are already here, so fetching them needs no turn on the connection."""

    __slots__ = ()

    executemany = _speaks("executemany")
    callproc = _speaks("callproc")
    nextset = _speaks("nextset")

    async def execute(self, query: Any, args: Any = None) -> Any:
        # `_speaks`, `_track` and `perform` in one frame, as this is the path of every query.
        lease = self._lease
        if lease.conn is None:
            raise lease.released_error()
        session: Session = lease.conn.session
        if session.is_busy:
            raise overlap()
        lease.used = session.is_busy = True
        lease.in_flight += 1
        try:
            if session.is_behind:
                await session.prepare()
            return await self._target.execute(query, args)
        except BaseException as error:
            try:
                if isinstance(error, Exception):
                    await session.failed(error)
            finally:
                lease.report_error(error)
            raise
        finally:
            session.is_busy = False
            lease.in_flight -= 1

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
        cursor, conn = self._target, self._lease.conn
        # After an error, what is left to read is the next command's to skip, or the pool's.
        if kind is None and conn is not None and cursor._result is not None:
            await self.close()
        cursor.connection = None

    async def close(self) -> None:
        cursor, conn = self._target, self._lease.conn
        result = cursor._result
        if (
            conn is not None
            and result is not None
            and (result.has_next or result.unbuffered_active)
        ):
            await self._close()
        cursor.connection = None

    _close = _speaks("close")


def _streams(name: str, *, starts: bool = False) -> Callable[..., Any]:
    async def method(self: StreamingCursor, /, *args: Any, **kwargs: Any) -> Any:
        cursor = self._use()
        session: Session = self._lease.conn.session
        if session.is_busy:
            raise overlap()
        if not starts and cursor._result in session.cut_short:
            raise driver_errors.InterfaceError(
                CR.CR_COMMANDS_OUT_OF_SYNC,
                "the rest of this cursor's rows were skipped, for another use of its connection",
            )
        result = session.conn._result
        if starts and result is not None and result.unbuffered_active:
            session.cut_short.append(result)
        session.is_streaming = session.is_behind = session.needs_care = True
        session.status_in_doubt = True
        session.has_streamed |= not session.conn.get_autocommit()
        try:
            return await self._track(session.perform(getattr(cursor, name)(*args, **kwargs)))
        finally:
            session.is_streaming = False

    method.__name__ = name
    return method


class StreamingCursor(BufferedCursor):
    """An unbuffered cursor, which reads from the connection as it is fetched from."""

    __slots__ = ()

    execute = _streams("execute", starts=True)
    executemany = _streams("executemany", starts=True)
    callproc = _streams("callproc", starts=True)
    nextset = _streams("nextset")
    read_next = _streams("read_next")
    fetchone = _streams("fetchone")
    fetchmany = _streams("fetchmany")
    fetchall = _streams("fetchall")
    scroll = _streams("scroll")


PROXIES = Proxies(
    AsyncmyHandle,
    {SSCursor: StreamingCursor, Cursor: BufferedCursor, PreparedStatement: Statement},
)
