"""Each of SQLAlchemy's checkouts is one lease, whichever the driver."""

from __future__ import annotations

import contextlib
import inspect
import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from time import monotonic
from types import FrameType
from typing import Any

import sqlalchemy
from sqlalchemy import event
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.util import await_only

from asyncpool import ConfigError, ConnectionReleased, Lease, Pool, PoolDeadlock, PoolTimeout
from asyncpool.base.config import POOL_DEFAULT
from asyncpool.integrations.sqlalchemy.greenlets import Greenlets
from asyncpool.integrations.sqlalchemy.private import BasePool
from asyncpool.sql.commits import report_commit

_NOT_THE_USER = ("sqlalchemy.", "sqlmodel.", "contextlib", "asyncpool.integrations.sqlalchemy.")
_AWAITS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_GENERATOR


class CheckoutTimeout(PoolTimeout, sqlalchemy.exc.TimeoutError):
    """A `PoolTimeout` that is also what SQLAlchemy's own pool raises."""


class _CheckoutDeadlock(CheckoutTimeout, PoolDeadlock):
    pass


class Checkout:
    """A mixin for SQLAlchemy's DBAPI connections. No way out waits, so none can be cancelled."""

    lease: Lease[Any]
    handle: Any
    borrowed_at: float
    is_detached = False

    @property
    def driver_connection(self) -> Any:
        return self.handle

    def run_async(self, function: Callable[[Any], Awaitable[Any]]) -> Any:
        return await_only(function(self.driver_connection))

    def finish_setup(self) -> None:
        """Say that the listeners for "connect" and "checkout" have run."""

    def is_idle(self) -> bool:
        """Whether `commit` and `rollback` are known to have nothing to do."""
        return False

    def defer_rollback(self) -> Callable[[], None] | None:
        """Roll back, if that needs no waiting. Returns the function that sends the message."""
        return None

    def close(self) -> None:
        """Give the connection back."""
        self.lease.release()

    def terminate(self) -> None:
        """Give the connection back to be closed. The caller knows that its work is lost."""
        if self.is_detached:  # as by the garbage collector, which may run in any thread
            self.lease.end_from_any_thread()
        else:
            self.evict()
            self.lease.end()

    def evict(self) -> None:
        """Have the connection closed when it is given back."""
        with contextlib.suppress(ConnectionReleased):
            self.lease.evict()


class LeasingDialect(DefaultDialect):
    """A mixin for dialects: to connect is to borrow from `source`."""

    def __init__(self, source: Pool[Any], **options: Any) -> None:
        super().__init__(**options)
        self.source = source
        self.greenlets = Greenlets()
        self.has_terminate = True  # whatever the driver's own connections can do

    @abstractmethod
    def wrap(self, lease: Lease[Any], handle: Any) -> Checkout:
        """Make a DBAPI connection of a borrowed one."""

    def create_connect_args(self, url: sqlalchemy.URL) -> tuple[list[Any], dict[str, Any]]:
        return [], {}

    def connect(self, *args: Any, **keywords: Any) -> Any:
        if args or keywords:
            raise ConfigError("a do_connect listener has no effect; see the pool's connect_args")
        lease, handle = await_only(self._borrow())
        checkout = self.wrap(lease, handle)
        checkout.lease, checkout.handle, checkout.borrowed_at = lease, handle, monotonic()
        return checkout

    async def _borrow(self) -> tuple[Lease[Any], Any]:
        lease = self.source.new_lease(POOL_DEFAULT, None, _users_frame(sys._getframe(1)))
        try:
            return lease, await lease
        except PoolTimeout as error:
            kind = _CheckoutDeadlock if isinstance(error, PoolDeadlock) else CheckoutTimeout
            raise kind(*error.args) from error.__cause__

    def get_driver_connection(self, connection: Any) -> Any:
        return connection.driver_connection

    def do_commit(self, dbapi_connection: Any) -> None:
        super().do_commit(dbapi_connection)  # type: ignore[no-untyped-call]
        report_commit()  # a web request must not be told to retry after this

    def set_isolation_level(self, dbapi_connection: Any, level: Any) -> None:
        super().set_isolation_level(dbapi_connection, level)
        if level == "AUTOCOMMIT":
            report_commit()  # any statement may be one

    def do_terminate(self, dbapi_connection: Any) -> None:
        dbapi_connection.terminate()


class LeasingPool(BasePool):
    """To SQLAlchemy a pool. It keeps nothing, and passes on what concerns every connection."""

    def __init__(self, creator: Any, dialect: LeasingDialect, **options: Any) -> None:
        super().__init__(creator, dialect=dialect, **options)
        self._source = dialect.source
        self._expired_at = 0.0

    def connect(self) -> Any:
        proxy: Any = super().connect()
        proxy.dbapi_connection.finish_setup()
        return proxy

    def on_disconnect(self, connection: Checkout | None) -> None:
        if connection is None or connection.borrowed_at > self._expired_at:
            self.dispose()

    def dispose(self) -> None:
        self._expired_at = monotonic()
        if self._source.is_open:
            await_only(self._source.expire_connections())

    def status(self) -> str:
        return repr(self._source)


@event.listens_for(LeasingPool, "soft_invalidate")
def _evict(connection: Checkout, record: object, error: object) -> None:
    connection.evict()


@event.listens_for(LeasingPool, "close_detached")
def _note_detached(connection: Checkout) -> None:
    connection.is_detached = True


def _users_frame(frame: FrameType) -> FrameType:
    while frame.f_globals.get("__name__", "").startswith(_NOT_THE_USER):
        caller = frame.f_back
        if caller is None or not caller.f_code.co_flags & _AWAITS:
            break  # a task that SQLAlchemy made, as it does to commit at the end of a block
        frame = caller
    return frame
