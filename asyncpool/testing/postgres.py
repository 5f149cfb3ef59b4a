"""`rollback` on asyncpg: connections that look like the driver's and share one session."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from asyncpool import Config, Connector, Fault, Pool, PoolError, SqlConnector
from asyncpool.base.batch import FetchMethod
from asyncpool.base.handle import Dependent, Proxies
from asyncpool.drivers import postgres
from asyncpool.drivers.asyncpg import AsyncpgConnector
from asyncpool.drivers.asyncpg.handle import AsyncpgHandle
from asyncpool.testing.session_state import Borrower
from asyncpool.testing.shared_session import HAS_WRITTEN, SharedSession

_CONTROL = re.compile(
    r"\s*(?:(?P<begin>begin|start\s+transaction)|(?P<commit>commit|end)|rollback|abort)\b"
    r"(?!.*\b(?:to|prepared|chain)\b)(?P<modes>[a-z\s,]*)[;\s]*",
    re.IGNORECASE | re.DOTALL,
)
_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)
_ends_transaction = re.compile(r"[\s;]*(commit|end|rollback|abort)\b", re.IGNORECASE).match


@asynccontextmanager
async def isolated_connector(pool: Pool[Any]) -> AsyncIterator[tuple[Connector[Any], Config]]:
    """Give a connector whose connections all live in one transaction of the pool."""
    if isinstance(pool.connector, _SharingConnector):
        raise PoolError("this pool is already inside rollback(), which does not nest on PostgreSQL")
    assert isinstance(pool.connector, AsyncpgConnector)
    config = pool.config
    async with pool.acquire(label="rollback()") as conn:
        pool.evict(conn)  # it stands for many sessions, and is not worth cleaning
        session = SharedSession(pool.lease_of(conn).conn, config.acquire_timeout)
        await session.start()
        try:
            # These have been applied to the real connection.
            options = {"init": None, "connect_args": None, "reset": "transaction"}
            yield _SharingConnector(session, pool.connector), config.changed(options)
        finally:
            await session.stop()


class _Routed:
    """One of the real connection's objects, whose queries run in the shared session."""

    def __init__(
        self, shared: SharedSession, borrower: Borrower, target: Any, sql: str = ""
    ) -> None:
        self._sql = sql  # of a prepared statement
        self._shared = shared
        self._borrower = borrower
        self._real = target

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        is_query = inspect.ismethod(value) and inspect.iscoroutinefunction(inspect.unwrap(value))
        return functools.partial(self._run, value) if is_query else value

    def cursor(self, *args: Any, **options: Any) -> _Cursors:
        if self._borrower.transaction is None:
            raise asyncpg.NoActiveSQLTransactionError(
                "cursor cannot be created outside of a transaction"
            )
        return _Cursors(self._shared, self._borrower, self._real.cursor(*args, **options))

    async def _run(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        texts = [text for text in (self._sql, *args, *kwargs.values()) if isinstance(text, str)]
        return await self._shared.run(self._borrower, lambda: method(*args, **kwargs), texts)


class _Connection(_Routed):
    """What a borrower takes for an asyncpg connection."""

    def __init__(self, shared: SharedSession) -> None:
        super().__init__(shared, shared.new_borrower(), shared.conn)
        self.commits_sent = 0

    def end_lease(self) -> None:
        self._shared.release(self._borrower)
        self._borrower = self._shared.new_borrower()

    def is_in_transaction(self) -> bool:
        return self._borrower.transaction is not None

    def transaction(
        self, *, isolation: str | None = None, readonly: bool = False, deferrable: bool = False
    ) -> _Transaction:
        self._real.transaction(isolation=isolation)  # which only checks the name
        return _Transaction(self, readonly)

    async def execute(self, query: str, *args: Any, timeout: float | None = None) -> Any:
        control = _CONTROL.fullmatch(_COMMENT.sub(" ", query))
        if control is None:
            return await self._run(self._real.execute, query, *args, timeout=timeout)
        if control["begin"]:
            if not self.is_in_transaction():
                await self._shared.begin(self._borrower, "only" in control["modes"].lower())
            return "BEGIN"
        self.commits_sent += bool(control["commit"])
        if self.is_in_transaction():
            return await self._shared.end(self._borrower, commit=bool(control["commit"]))
        return "COMMIT" if control["commit"] else "ROLLBACK"

    async def prepare(self, query: str, **options: Any) -> _Routed:
        statement = await self._run(self._real.prepare, query, **options)
        return _Routed(self._shared, self._borrower, statement, query)

    def terminate(self) -> None:
        self.end_lease()


class _Cursors(_Routed):
    """What `cursor` returns, to be awaited or iterated."""

    def __await__(self) -> Any:
        cursor = yield from self._run(lambda: self._real).__await__()
        return _Routed(self._shared, self._borrower, cursor)

    async def __aiter__(self) -> AsyncIterator[Any]:
        rows = aiter(self._real)
        while (row := await self._run(anext, rows, None)) is not None:
            yield row


class _Transaction:
    """asyncpg's `Transaction`, in statements that `_Connection.execute` understands."""

    def __init__(self, conn: _Connection, readonly: bool = False) -> None:
        self._conn = conn
        self._readonly = readonly
        self._savepoint = ""

    async def start(self) -> None:
        if self._conn.is_in_transaction():
            self._savepoint = f"SAVEPOINT asyncpool_{id(self)}"
        await self._conn.execute(self._savepoint or "BEGIN" + " READ ONLY" * self._readonly)

    async def commit(self) -> None:
        sql = f"RELEASE {self._savepoint}" if self._savepoint else "COMMIT"
        if await self._conn.execute(sql) == "ROLLBACK":
            raise postgres.aborted_transaction()

    async def rollback(self) -> None:
        await self._conn.execute("ROLLBACK" + (self._savepoint and f" TO {self._savepoint}"))

    async def __aenter__(self) -> None:
        await self.start()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await (self.commit() if kind is None else self.rollback())


class _Handle(AsyncpgHandle):
    __slots__ = ()

    async def reset(self, *, timeout: float | None = None) -> None:
        conn: Any = self._use()
        conn.end_lease()


class _SharingConnector(AsyncpgConnector):
    """Keeps the real connector's type and its `fetch` family, and replaces the rest."""

    proxies = Proxies(_Handle, {_Routed: Dependent, _Transaction: Dependent})

    configure = SqlConnector.configure
    flush = Connector.flush
    host_count = Connector.host_count
    needs_ping = Connector.needs_ping
    new_batch = SqlConnector.new_batch
    ping = Connector.ping
    set_baseline = Connector.set_baseline

    def __init__(self, shared: SharedSession, real: AsyncpgConnector) -> None:
        self._shared = shared
        self._real = real

    def address(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return self._real.address(arguments)

    async def connect(self, **arguments: Any) -> Any:
        return _Connection(self._shared)

    async def close(self, conn: Any) -> None:
        conn.end_lease()

    def abort(self, conn: Any) -> None:
        conn.end_lease()

    def try_reset(self, conn: Any, whole_session: bool) -> bool:
        conn.end_lease()
        return True

    async def rollback(self, conn: Any) -> None:
        conn.end_lease()

    reset = rollback

    def classify(self, conn: Any, error: BaseException) -> Fault:
        self._real.classify(self._shared.conn, error)  # which also mends its caches
        return Fault.NONE

    def in_transaction(self, conn: Any) -> bool:
        return bool(conn.is_in_transaction())

    async def has_uncommitted_writes(self, conn: Any) -> bool:
        try:
            return bool(await conn.fetchval(HAS_WRITTEN))
        except asyncpg.InFailedSQLTransactionError:
            return True

    async def begin(
        self,
        conn: Any,
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
        deferrable: bool = False,
    ) -> None:
        await conn.transaction(readonly=readonly).start()
        if settings:
            sql, values = postgres.local_settings(settings)
            await conn.execute(sql, *values)

    async def commit(self, conn: Any) -> None:
        await _Transaction(conn).commit()

    def watch_commits(self, conn: Any) -> Callable[[], bool]:
        before = conn.commits_sent
        return lambda: conn.commits_sent != before

    async def rollback_transaction(self, conn: Any) -> None:
        await _Transaction(conn).rollback()

    async def read(
        self,
        conn: Any,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        settings: Mapping[str, Any] | None,
    ) -> Any:
        if _ends_transaction(_COMMENT.sub(" ", sql)):  # it would end the test's, not the read's
            return [] if method == "fetch" else None
        await self.begin(conn, True, None, settings)
        result = await getattr(conn, method)(sql, *args)
        await self.rollback_transaction(conn)
        return result

    async def run(self, conn: Any, operation: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        return await conn._run(operation, self._shared.conn, *args)
