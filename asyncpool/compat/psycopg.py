"""psycopg_pool's `AsyncConnectionPool`, on asyncpool. docs/switching.md lists the differences."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import Awaitable, Callable, Mapping
from sys import _getframe
from time import monotonic
from typing import Any, Self

import psycopg
import psycopg_pool
from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests
from psycopg_pool.abc import ACT

import asyncpool
from asyncpool import CloseReason, Lease, Listener
from asyncpool.base.config import Hook
from asyncpool.drivers.psycopg import PsycopgConnector
from asyncpool.sql.commits import ReportingLease

__all__ = ["AsyncConnectionPool", "PoolClosed", "PoolTimeout", "TooManyRequests"]

_NOT_THE_USER = ("psycopg_pool", "contextlib", __name__)
_PAUSE_AFTER_FAILED_CHECKS = 0.1
_BAD_RETURNS = (CloseReason.BROKEN, CloseReason.INTERRUPTED, CloseReason.RESET_FAILED)


class _ClosingLease(ReportingLease[Any]):
    """Unless `close_returns` is set, a borrower's `close()` ends the connection."""

    __slots__ = ()

    def close(self) -> None:
        if self.conn is not None:
            self.evict()
        super().close()


class AsyncConnectionPool(psycopg_pool.AsyncConnectionPool[ACT]):
    """A `psycopg_pool.AsyncConnectionPool` whose connections an `asyncpool.Pool` keeps.

    It takes psycopg_pool's arguments, and as `options` those of asyncpool's that have another name.
    """

    #: The pool underneath, for `holders()`, `health()`, `stats()` and the exporters.
    native: asyncpool.Pool[ACT]

    def __init__(
        self,
        conninfo: Any = "",
        *,
        connection_class: type[ACT] = psycopg.AsyncConnection,  # type: ignore[assignment]
        kwargs: Any = None,
        min_size: int = 4,
        max_size: int | None = None,
        open: bool | None = None,
        configure: Hook | None = None,
        check: Hook | None = None,
        reset: Hook | str | None = None,
        name: str | None = None,
        close_returns: bool = False,
        timeout: float = 30.0,
        max_waiting: int = 0,
        max_lifetime: float = 60 * 60.0,
        max_idle: float = 10 * 60.0,
        reconnect_timeout: float = 5 * 60.0,
        reconnect_failed: Callable[[Any], Any] | None = None,
        num_workers: int = 3,
        **options: Any,
    ) -> None:
        # The base class is never opened. It keeps the attributes that libraries read and set.
        super().__init__(
            conninfo,
            connection_class=connection_class,
            kwargs=kwargs,
            min_size=min_size,
            max_size=max_size,
            open=False,
            name=name,
            timeout=timeout,
            max_waiting=max_waiting,
            max_lifetime=max_lifetime,
            max_idle=max_idle,
            reconnect_timeout=reconnect_timeout,
            reconnect_failed=reconnect_failed,
            num_workers=num_workers,
        )
        self.close_returns = close_returns
        if check is psycopg_pool.AsyncConnectionPool.check_connection:
            # The pool's own ping does the same, and needs no reset after it.
            check, options = None, {"validate_after": 0, **options}
        if reset is not None:
            options["reset"] = reset if isinstance(reset, str) else _leaving_idle(reset)
        defaults: dict[str, Any] = {
            "name": self.name,
            "min_idle": 0,
            "min_total": min_size,
            "max_size": max_size or min_size,
            "max_waiters": max_waiting or None,
            "max_lifetime": max_lifetime,
            "idle_timeout": max_idle,
            "acquire_timeout": max(timeout, 0),
            "open_timeout": None,
            "close_timeout": None,
            "leak_threshold": None,  # a listener, such as saq's, keeps its connection for good
            "init": configure,
            "connect_args": self._connect_arguments,
        }
        if conninfo and isinstance(conninfo, str):
            defaults |= PsycopgConnector(conninfo).pool_options
        if isinstance(kwargs, Mapping) and float(kwargs.get("connect_timeout") or 0) > 0:
            defaults["connect_timeout"] = kwargs["connect_timeout"]
        connector: Any = PsycopgConnector("postgresql://", connection_class=connection_class)
        # Programs such as saq elect a leader by a lock that they leave on a returned connection.
        connector.keeps_advisory_locks = reset is None
        self.native = asyncpool.Pool(connector, **{**defaults, **options})
        base_method = psycopg_pool.AsyncConnectionPool.reconnect_failed
        if reconnect_failed is not None or type(self).reconnect_failed is not base_method:
            self.native.add_listener(_OutageTimer(self))

        self._check_hook = check
        self._leases: weakref.WeakKeyDictionary[ACT, Lease[ACT]] = weakref.WeakKeyDictionary()
        self._requests_made = 0
        self._popped_totals: dict[str, int] = {}
        self._background: set[asyncio.Future[Any]] = set()
        self._was_opened, self._was_closed = open is None or open, False
        if self._was_opened:
            with contextlib.suppress(RuntimeError):  # with no loop yet, the first use opens it
                asyncio.get_running_loop()
                self._start(self._open_unless_closed())

    @property
    def min_size(self) -> int:
        """The fewest connections that the pool keeps."""
        return self.native.config.min_total

    @property
    def max_size(self) -> int:
        """The most connections that the pool makes."""
        return self.native.config.max_size

    @property
    def closed(self) -> bool:
        """Whether the pool has been closed, or not yet opened."""
        return self._was_closed or not self._was_opened

    async def open(self, wait: bool = False, timeout: float = 30.0) -> None:
        """Start connecting, and with `wait` do as `wait()` does."""
        self._was_opened = True
        await self._require_open()
        if wait:
            await self.wait(timeout)

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def wait(self, timeout: float = 30.0) -> None:
        """Wait for `min_size` connections, or close the pool and raise `PoolTimeout`."""

        def is_full() -> bool:
            return self.native.stats().size >= self.min_size

        await self._require_open()
        await self.native.wait_until(is_full, timeout)
        await self._require_open()
        if not is_full():
            cause = self.native.connect_error
            await self.close()
            raise PoolTimeout(f"{self.name} was not full after {timeout} s") from cause

    async def close(self, timeout: float = 5.0) -> None:
        """Fail the waiters and close the idle connections. Lent ones close as they come back."""
        if self.closed:
            return
        self._was_closed = True
        closing = self._start(self.native.close())
        await asyncio.wait([closing], timeout=0 if self.native.stats().in_use else timeout)

    async def getconn(self, timeout: float | None = None) -> ACT:
        """Borrow a connection, to be given back with `putconn`. `connection()` does both."""
        limit = self.timeout if timeout is None else timeout
        deadline, failed_checks = monotonic() + limit, 0
        self._requests_made += 1
        conn = await self._borrow(limit)
        while self._check_hook is not None:
            try:
                await self._check_hook(conn)
                break
            except BaseException as error:
                lease = self._leases.pop(conn)
                if lease.conn is not None:
                    lease.evict(CloseReason.PING_FAILED)
                lease.end()
                if not isinstance(error, Exception):
                    raise
                await asyncio.sleep(_PAUSE_AFTER_FAILED_CHECKS * min(failed_checks, 1))
                if (left := deadline - monotonic()) <= 0:
                    raise PoolTimeout(f"no connection passed the check in {limit} s") from error
            conn, failed_checks = await self._borrow(left), failed_checks + 1
        return conn

    async def putconn(self, conn: ACT) -> None:
        """Give back a connection from `getconn`. An open transaction is rolled back."""
        if conn not in self._leases:
            raise ValueError(
                f"can't return connection to pool {self.name!r}, which did not lend it"
            )
        await self._leases.pop(conn).release_and_wait()

    async def check(self) -> None:
        """Ping the idle connections, and replace those that do not answer."""
        if self.native.is_open:
            await self.native.check_connections()

    async def drain(self) -> None:
        """Replace every connection: the idle ones now, the lent ones as they come back."""
        if self.native.is_open:
            await self.native.expire_connections()

    async def resize(self, min_size: int, max_size: int | None = None) -> None:
        """Change the pool's size. `max_size` defaults to `min_size`."""
        most = min_size if max_size is None else max_size
        self.native.reconfigure(min_total=min_size, max_size=most)

    def get_stats(self) -> dict[str, int]:
        """The gauges, and those of the counters that are not zero, under psycopg_pool's names."""
        stats, popped = self.native.stats(), self._popped_totals
        counts = {name: total - popped.get(name, 0) for name, total in self._totals().items()}
        return {name: count for name, count in counts.items() if count} | {
            "pool_min": self.min_size,
            "pool_max": self.max_size,
            "pool_size": max(stats.size + stats.connecting, self.min_size),
            "pool_available": stats.size - stats.in_use,
            "requests_waiting": stats.waiting,
        }

    def pop_stats(self) -> dict[str, int]:
        """`get_stats`, after which the counters start again from zero."""
        stats, self._popped_totals = self.get_stats(), self._totals()
        return stats

    def _totals(self) -> dict[str, int]:
        stats = self.native.stats()
        return {
            "requests_num": self._requests_made,
            "requests_queued": stats.had_to_wait,
            "requests_wait_ms": int(1000 * stats.wait_time),
            "requests_errors": stats.timeouts + stats.rejections + stats.deadlocks,
            "usage_ms": int(1000 * stats.checkout_time),
            "returns_bad": sum(stats.closes[reason] for reason in _BAD_RETURNS),
            "connections_num": stats.connects + stats.connect_failures,
            "connections_ms": int(1000 * stats.connect_time),
            "connections_errors": stats.connect_failures,
            "connections_lost": stats.closes[CloseReason.PING_FAILED],
        }

    async def _borrow(self, timeout: float) -> ACT:
        if self.closed or not self.native.is_open:
            await self._require_open()
        caller = _getframe(1)
        while caller.f_back and caller.f_globals.get("__name__", "").startswith(_NOT_THE_USER):
            caller = caller.f_back
        kind: type[Lease[Any]] = ReportingLease if self.close_returns else _ClosingLease
        lease = self.native.new_lease(max(timeout, 0), None, caller, kind=kind)
        # psycopg_pool's timeout is no TimeoutError, and programs tell the two apart.
        try:
            conn = await lease
        except asyncpool.PoolTimeout as error:
            raise PoolTimeout(*error.args) from error
        except asyncpool.TooManyWaiters as error:
            raise TooManyRequests(*error.args) from error
        except asyncpool.PoolClosed as error:
            raise PoolClosed(*error.args) from error
        self._leases[conn] = lease
        return conn

    async def _require_open(self) -> None:
        if self.closed:
            state = "already closed" if self._was_closed else "not open yet"
            raise PoolClosed(f"the pool {self.name!r} is {state}")
        await self._open_unless_closed()

    async def _open_unless_closed(self) -> None:
        if not (self.closed or self.native.is_open):
            await self.native.open()

    async def _connect_arguments(self) -> dict[str, Any]:
        conninfo, kwargs = await _resolved(self.conninfo), await _resolved(self.kwargs)
        return {"conninfo": conninfo or "", **(kwargs or {})}

    def _start(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task


class _OutageTimer(Listener):
    """Calls `reconnect_failed` each time that connects have failed for `reconnect_timeout`."""

    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        self._pool = pool
        self._timer: asyncio.TimerHandle | None = None

    def on_connect_error(self, error: BaseException) -> None:
        if self._timer is None:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._pool.reconnect_timeout, self._report)

    def on_connect(self, took: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _report(self) -> None:
        self._timer = None
        if not self._pool.closed:
            self._pool._start(self._pool.reconnect_failed())


def _leaving_idle(reset: Hook) -> Hook:
    async def checked(conn: psycopg.AsyncConnection[Any]) -> None:
        await reset(conn)
        if conn.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            raise psycopg.ProgrammingError("the reset function left a transaction open")

    return checked


async def _resolved(value: Any) -> Any:
    """An argument that may also be given as a function, plain or async."""
    if callable(value):
        value = value()
    return await value if inspect.isawaitable(value) else value
