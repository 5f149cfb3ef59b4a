"""A SQLAlchemy engine that borrows its connections from a pool."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import greenlet  # type: ignore[import-untyped]
import sqlalchemy
from sqlalchemy.dialects import registry
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio
from sqlalchemy.util import await_
from sqlalchemy.util.concurrency import in_greenlet

from asyncpool import ConfigError, Pool, PoolDeadlock, PoolTimeout

__all__ = ["CheckoutTimeout", "create_async_engine"]

_BACKENDS = {"asyncpg": "postgresql", "aiosqlite": "sqlite"}
# The engine's options that are now the pool's business, and what the pool calls them.
_POOL_OPTIONS = {
    "pool_size": "max_size",
    "max_overflow": "max_size",
    "pool_timeout": "acquire_timeout",
    "pool_recycle": "max_lifetime",
    "pool_pre_ping": "validate_after",
    "pool_use_lifo": "idle_timeout",
    "connect_args": "connect_args",
    "creator": "connect_args",
    "async_creator": "connect_args",
    "poolclass": "options",
}
_NOT_THE_USER = ("sqlalchemy.", "sqlmodel.", "contextlib")
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR


class CheckoutTimeout(PoolTimeout, sqlalchemy.exc.TimeoutError):
    """A `PoolTimeout` that is also what SQLAlchemy's own pool raises."""


class _CheckoutDeadlock(CheckoutTimeout, PoolDeadlock):
    pass


def create_async_engine(pool: Pool[Any], **engine_options: Any) -> sqlalchemy_asyncio.AsyncEngine:
    """Make an `AsyncEngine` on an asyncpg or aiosqlite pool, which stays yours to open and close.

    `engine_options` are those of SQLAlchemy's function, less the ones about pooling.
    """
    if not isinstance(pool, Pool):
        kind = type(pool).__name__
        raise ConfigError(f"create_async_engine takes asyncpool.create_pool(url), not a {kind}")
    for name in engine_options:
        if name in _POOL_OPTIONS:
            raise ConfigError(f"{name} has no effect here; see the pool's {_POOL_OPTIONS[name]}")
    return sqlalchemy_asyncio.create_async_engine(
        f"{_register_dialect(pool)}+asyncpool://", poolclass=_Lender, source=pool, **engine_options
    )


def _register_dialect(pool: Pool[Any]) -> str:
    modules = [kind.__module__ for kind in type(pool.connector).__mro__]
    for driver, backend in _BACKENDS.items():
        package = f"asyncpool.drivers.{driver}"
        if any(module.startswith(package) for module in modules):
            module = "sqlite" if backend == "sqlite" else "postgres"
            registry.register(f"{backend}.asyncpool", f"{__name__}.{module}", "Dialect")
            return backend
    raise ConfigError(
        f"SQLAlchemy needs a pool on {' or '.join(_BACKENDS)}, "
        f"not on {type(pool.connector).__name__}"
    )


class _Lender(sqlalchemy.Pool):
    """To SQLAlchemy a pool. It keeps nothing: each checkout is a lease."""

    _dialect: Any

    def __init__(self, creator: Callable[..., Any] | None, source: Pool[Any], **kw: Any) -> None:
        super().__init__(self._borrow, **kw)
        self._source = source
        self._expired_at = 0.0

    def _borrow(self) -> Any:
        lease = self._source.acquire()
        if (caller := _awaiting_frame()) is not None:
            lease.borrowed_by(caller)
        del caller  # a frame would keep all of the user's locals for as long as this one waits
        try:
            handle = await_(lease)
        except PoolTimeout as error:
            kind = _CheckoutDeadlock if isinstance(error, PoolDeadlock) else CheckoutTimeout
            raise kind(*error.args) from error.__cause__
        return self._dialect.adapt(self._source, lease, handle)

    def _do_get(self) -> Any:
        record: Any = self._create_connection()
        record.starttime = time.time()  # not when it began to wait
        return record

    def _do_return_conn(self, record: Any) -> None:
        if record.dbapi_connection is not None and record._soft_invalidate_time:
            record.dbapi_connection.evict()
        record.close()

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        if terminate and not in_greenlet():
            connection.abandon()
        else:
            super()._close_connection(connection, terminate=terminate)

    def _invalidate(self, connection: Any, exception: Any = None, _checkin: bool = True) -> None:
        """SQLAlchemy has seen a disconnect, and trusts no connection as old as that one."""
        record = getattr(connection, "_connection_record", None)
        if record is None or record.starttime > self._expired_at:
            self.dispose()
        if _checkin and getattr(connection, "is_valid", False):
            connection.invalidate(exception)

    def dispose(self) -> None:
        self._expired_at = time.time()
        if self._source.is_open:
            await_(self._source.expire_connections())

    def recreate(self) -> _Lender:
        return _Lender(
            None,
            self._source,
            echo=self.echo,
            logging_name=self._orig_logging_name,
            reset_on_return=self._reset_on_return,
            dialect=self._dialect,
            _dispatch=self.dispatch,
        )

    def status(self) -> str:
        return repr(self._source)


def _awaiting_frame() -> FrameType | None:
    """The user's line. SQLAlchemy runs this in a greenlet, so that is on the parent's stack."""
    parent = greenlet.getcurrent().parent
    frame: FrameType | None = None if parent is None else parent.gr_frame
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USER):
        if frame.f_back is None or not frame.f_back.f_code.co_flags & _AWAITS:
            break  # a task that SQLAlchemy made, as it does to commit at the end of a block
        frame = frame.f_back
    return frame
