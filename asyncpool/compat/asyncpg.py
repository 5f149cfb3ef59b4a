"""asyncpg's `create_pool` and `Pool`, on asyncpool. docs/switching.md lists the differences."""

from __future__ import annotations

import asyncio
import inspect
from sys import _getframe
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import asyncpg

import asyncpool
from asyncpool import CloseReason, ConfigError, Lease, Options
from asyncpool.base.config import POOL_DEFAULT, Hook, Seconds, is_pool_option
from asyncpool.base.parsing import parse_seconds
from asyncpool.compat.asyncpg_connector import CompatConnector, Connect, as_connect_error
from asyncpool.core.cleanup import Cleanup
from asyncpool.sql.commits import ReportingLease, on_commit

if TYPE_CHECKING:
    _Connection = asyncpg.Connection[asyncpg.Record]
    _AsyncpgPool = asyncpg.Pool[asyncpg.Record]
else:
    _Connection, _AsyncpgPool = asyncpg.Connection, asyncpg.Pool

_DEFAULT_MIN_SIZE = 10
_CONNECT_KEYWORDS = inspect.signature(asyncpg.connect).parameters
_ASYNCPG_POOL_MODULE = vars(asyncpg.pool)


class PoolClosed(asyncpool.PoolClosed, asyncpg.InterfaceError):
    """Also the error that asyncpg raises for a pool that is not open."""


def create_pool(
    dsn: object = None,
    *,
    init_size: int | None = None,
    min_size: int | None = None,
    max_size: int | None = None,
    max_queries: float = 50000,
    max_inactive_connection_lifetime: float = 300.0,
    connect: Connect | None = None,
    setup: Hook | None = None,
    init: Hook | None = None,
    reset: Hook | str | None = None,
    loop: asyncio.AbstractEventLoop | None = None,
    connection_class: type[Any] = asyncpg.Connection,
    record_class: type[asyncpg.Record] = asyncpg.Record,
    **keywords: Any,
) -> Pool:
    """Make a pool as `asyncpg.create_pool` does. Open it with `await` or `async with`.

    `keywords` are those of `asyncpg.connect`, and asyncpool's own options. `max_size` defaults
    to 10, and `min_size` to 10 or `max_size`, whichever is less. The pool runs on the loop that
    opens it, whatever `loop` is.
    """
    for given, base in ((connection_class, asyncpg.Connection), (record_class, asyncpg.Record)):
        if not issubclass(given, base):
            raise TypeError(f"{given!r} is not a subclass of asyncpg.{base.__name__}")
    if not max_queries > 0:
        raise ConfigError(f"max_queries must be more than zero; got {max_queries!r}")
    own = {name: keywords.pop(name) for name in list(keywords) if _is_ours(name, connect)}
    classes = {"connection_class": connection_class, "record_class": record_class}
    connector = CompatConnector(dsn, keywords, connect, classes)
    chosen = {"max_size": max_size, "min_total": min_size, "reset": reset}
    chosen |= {"init": init, "setup": setup, "connect_timeout": keywords.get("timeout")}
    idle = parse_seconds("max_inactive_connection_lifetime", max_inactive_connection_lifetime)
    options = {
        "min_idle": 0,
        "idle_timeout": idle or None,
        **connector.pool_options,
        **{name: value for name, value in chosen.items() if value is not None},
        **own,
    }
    pool = Pool(connector, options, init_size, max_queries)
    resets = ("reset", "get_reset_query")
    is_stock = all(getattr(connection_class, n) is getattr(asyncpg.Connection, n) for n in resets)
    if not is_stock and "reset" not in options and not pool.config.pgbouncer:
        pool.reconfigure(reset=lambda conn: conn.reset())
    return pool


def _is_ours(keyword: str, connect: Connect | None) -> bool:
    """Another pool's word for an option counts, so that the error names the right one."""
    if keyword in Options.__annotations__:
        return True
    return connect is None and keyword not in _CONNECT_KEYWORDS and is_pool_option(keyword)


class _Lease(Lease[_Connection]):
    __slots__ = ("max_queries",)

    max_queries: float

    async def __aenter__(self) -> _Connection:
        try:
            return await super().__aenter__()
        except asyncpool.PoolClosed as error:
            raise PoolClosed(*error.args) from None
        except asyncpool.PoolTimeout as error:
            if not isinstance(failure := error.__cause__, Exception):
                raise
            refusal = as_connect_error(error, failure)
        raise refusal  # out here, as the timeout is no part of the failure's own context

    def end(self, audit: bool = False) -> Cleanup | None:
        if (
            self.used
            and self.conn is not None
            and self.conn.session.protocol.queries_count >= self.max_queries
        ):
            self.evict(CloseReason.MAX_USES)
        return super().end(audit)


class _ReportingLease(_Lease, ReportingLease[_Connection]):
    __slots__ = ()


class Pool(asyncpool.Pool[_Connection], _AsyncpgPool):
    """An `asyncpool.Pool` that is also an `asyncpg.Pool`. Make one with `create_pool`."""

    def __init__(
        self,
        connector: CompatConnector,
        options: dict[str, Any],
        init_size: int | None,
        max_queries: float,
    ) -> None:
        super().__init__(connector, **options)
        self._set_arguments = connector.set_arguments
        self._max_queries = max_queries

        config = self.config
        if "min_total" not in options:
            sizes = (_DEFAULT_MIN_SIZE, config.max_size, config.max_idle, init_size)
            self.reconfigure(min_total=min(size for size in sizes if size is not None))
        self._init_size = self.get_min_size() if init_size is None else init_size
        if not self.get_min_size() <= self._init_size <= config.max_size:
            raise ConfigError(f"init_size ({init_size}) must be between min_size and max_size")
        if self._init_size == 0 and "open_timeout" not in options:
            self.reconfigure(open_timeout=None)

    async def open(self) -> Self:
        """Start the pool and make `init_size` connections, or raise what stopped that."""
        if self.is_open or self.config.open_timeout is None:
            return await super().open()
        min_size, enough = self.get_min_size(), self.stats().connects + self._init_size
        self.reconfigure(min_total=min(self._init_size, self.get_max_size()))
        try:
            await super().open()
            await self._wait_for_connects(enough)
        except BaseException:
            self.terminate()
            raise
        finally:
            self.reconfigure(min_total=min_size)
        return self

    async def _wait_for_connects(self, enough: int) -> None:
        limit = self.config.open_timeout

        def is_full() -> bool:
            return self.stats().connects >= enough or self.get_size() >= self.config.min_total

        def is_over() -> bool:
            return is_full() or (not limit and self.connect_error is not None)

        await self.wait_until(is_over, limit or None)
        if not is_full() and isinstance(self.connect_error, Exception):
            raise self.connect_error

    def acquire(  # type: ignore[override]
        self, *, timeout: Seconds = None, label: object = None
    ) -> Lease[_Connection]:
        """Borrow a connection. Without a `timeout`, the pool's `acquire_timeout` applies."""
        caller = _getframe(1)
        if caller.f_globals is _ASYNCPG_POOL_MODULE:
            caller = caller.f_back or caller
        limit = POOL_DEFAULT if timeout is None else timeout
        kind = _Lease if on_commit.get() is None else _ReportingLease
        return self.new_lease(limit, label, caller, kind=kind)

    def new_lease(
        self,
        timeout: Seconds,
        label: object,
        caller: FrameType,
        *,
        writes: bool = False,
        kind: type[Lease[_Connection]] = _Lease,
    ) -> Lease[_Connection]:
        # What is left of a deadline may be less than nothing, which asyncpg allows.
        if timeout is not POOL_DEFAULT and isinstance(timeout, int | float) and timeout < 0:
            timeout = 0
        borrowed = super().new_lease(timeout, label, caller, kind=kind)
        assert isinstance(borrowed, _Lease)
        borrowed.max_queries = self._max_queries
        return borrowed

    async def release(  # type: ignore[override]
        self, connection: _Connection, *, timeout: float | None = None
    ) -> None:
        """Give a connection back. The reset is not awaited, so `timeout` has nothing to limit."""
        try:
            borrowed = self.lease_of(connection)
        except asyncpool.PoolError as error:
            raise asyncpg.InterfaceError(*error.args) from None
        await borrowed.release_and_wait()

    # asyncpg's own shortcuts need nothing but `acquire`. So do the ones that are inherited.
    execute = asyncpg.Pool.execute  # type: ignore[assignment]
    executemany = asyncpg.Pool.executemany  # type: ignore[assignment]
    fetch = asyncpg.Pool.fetch  # type: ignore[assignment]
    fetchrow = asyncpg.Pool.fetchrow  # type: ignore[assignment]
    fetchval = asyncpg.Pool.fetchval  # type: ignore[assignment]

    def set_connect_args(self, dsn: object = None, **keywords: Any) -> None:
        """Replace the DSN and all the keywords, for new connections. Those that exist stay."""
        self._set_arguments(dsn, keywords)

    async def expire_connections(self) -> None:
        """Replace every connection: the idle ones now, the lent ones as they come back."""
        if self.is_open:
            await super().expire_connections()

    def is_closing(self) -> bool:
        """Whether the pool is closing or closed."""
        return self.is_closed

    def get_size(self) -> int:
        """How many connections the pool has."""
        return self.stats().size

    def get_idle_size(self) -> int:
        """How many of them are not lent."""
        stats = self.stats()
        return stats.size - stats.in_use

    def get_init_size(self) -> int:
        """How many connections opening the pool makes."""
        return self._init_size

    def get_min_size(self) -> int:
        """The fewest connections that the pool keeps."""
        return self.config.min_total

    def get_max_size(self) -> int:
        """The most connections that the pool makes."""
        return self.config.max_size
