"""SQLAlchemy's aiosqlite dialect, on borrowed connections."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sqlalchemy import URL
from sqlalchemy.dialects.sqlite import aiosqlite as base
from sqlalchemy.util import await_only

from asyncpool import Lease, Pool, UncommittedWork
from asyncpool.integrations.sqlalchemy.checkout import Checkout, LeasingDialect

#: For each connection that has SQLAlchemy's SQL functions, its last checkout.
_last_checkout: weakref.WeakKeyDictionary[Any, weakref.ref[_Connection]] = (
    weakref.WeakKeyDictionary()
)


def engine_url(pool: Pool[Any]) -> URL:
    """The pool's database, for logs and traces."""
    connector: Any = pool.connector
    return URL.create("sqlite+asyncpool", database=connector.database.path)


class _Connection(Checkout, base.AsyncAdapt_aiosqlite_connection):
    @property
    def isolation_level(self) -> Any:
        return self.handle.isolation_level

    @isolation_level.setter
    def isolation_level(self, level: str | None) -> None:
        if level is None:
            self.commit()  # as sqlite3 would, but not on the event loop's thread
        self.handle.isolation_level = level

    def commit(self) -> None:
        try:
            super().commit()
        except UncommittedWork:
            self.rollback()  # SQLAlchemy takes a commit that failed to have ended the transaction
            raise

    def rollback(self) -> None:
        if self.lease.conn is not None:  # else the pool has taken it back, and rolled back
            super().rollback()


class Dialect(LeasingDialect, base.SQLiteDialect_aiosqlite):
    """Adds SQLAlchemy's SQL functions once for each connection, not at each checkout."""

    supports_statement_cache = True

    def wrap(self, lease: Lease[Any], handle: Any) -> Checkout:
        connector: Any = self.source.connector
        connector.wait_for_locks(lease.conn, lease.timeout)  # as `Pool.transaction` does
        lease.used = True  # so that the reset undoes that
        return _Connection(self.dbapi, handle)

    def on_connect(self) -> Callable[[Any], None]:
        functions: list[tuple[Any, ...]] = []
        recorder: Any = SimpleNamespace(create_function=lambda *a, **k: functions.append((*a, k)))
        super().on_connect()(recorder)
        connector: Any = self.source.connector

        def add_functions(checkout: _Connection) -> None:
            conn = checkout.lease.conn
            if conn not in _last_checkout:
                for name, count, function, options in functions:
                    guarded = functools.partial(_call_for_engine, weakref.ref(conn), function)
                    add = functools.partial(connector.add_default_function, **options)
                    await_only(checkout.lease.call(add, name, count, guarded))
            _last_checkout[conn] = weakref.ref(checkout)

        return add_functions


def _call_for_engine(conn: Callable[[], Any], function: Callable[..., Any], *args: Any) -> Any:
    """Any other borrower would not have the function on a new connection."""
    checkout = _last_checkout[conn()]()
    if checkout is None or checkout.lease.conn is None:
        raise LookupError("this function is SQLAlchemy's")
    return function(*args)
