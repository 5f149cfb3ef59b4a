"""An `AsyncEngine` whose connections open and close outside a greenlet, if no listener can wait.

The two greenlets, and the task that shields the second, cost a quarter of a short query's time.
"""

from __future__ import annotations

import asyncio
from typing import Any

from sqlalchemy import Connection, TwoPhaseTransaction
from sqlalchemy.ext import asyncio as base

from asyncpool.integrations.sqlalchemy.checkout import Checkout


class AsyncConnection(base.AsyncConnection):
    __slots__ = ()

    async def start(self, is_ctxmanager: bool = False) -> base.AsyncConnection:
        engine: Any = self.sync_engine
        if self.sync_connection is not None or not _only_borrowing_waits(engine):
            return await super().start(is_ctxmanager)
        borrowed = engine.dialect.borrowed
        borrowed.append(mine := await engine.dialect.borrow())
        try:
            if not _only_borrowing_waits(engine):  # that has changed during the wait
                return await super().start(is_ctxmanager)
            super().__init__(self.engine, engine.connect())
            return self
        finally:
            if mine in borrowed:
                borrowed.remove(mine)
                mine[0].release()

    async def __aexit__(self, type_: Any, value: Any, traceback: Any) -> None:
        conn = self.sync_connection
        if type_ is None and conn is not None and (checkout := _plain_checkout(conn)):
            if checkout.is_idle():
                return conn.close()
            if conn.in_transaction() and (send_rollback := checkout.defer_rollback()):
                try:
                    conn.close()
                    if checkout.lease.waited:
                        # The next waiter runs first, and its statement takes the ROLLBACK along.
                        # SQLAlchemy's own task would send that no sooner.
                        await asyncio.sleep(0)
                finally:
                    send_rollback()
                return None
        await super().__aexit__(type_, value, traceback)


class AsyncEngine(base.AsyncEngine):
    __slots__ = ()

    def connect(self) -> AsyncConnection:
        return AsyncConnection(self)


def _only_borrowing_waits(engine: Any) -> bool:
    pool, dialect = engine.pool, engine.dialect
    events = pool.dispatch
    if not pool.has_connected or len(events.connect) > dialect.own_listeners:
        return False
    others = events.checkout or events.first_connect or dialect.dispatch.do_connect
    return not (others or engine.dispatch.engine_connect)


def _plain_checkout(conn: Connection) -> Checkout | None:
    """The DBAPI connection, if its rollback is the only step of `conn.close()` that may wait."""
    if conn.closed or conn.invalidated or isinstance(conn.get_transaction(), TwoPhaseTransaction):
        return None
    engine, proxy = conn.engine, conn.connection
    events = engine.pool.dispatch
    if conn.dispatch.rollback or events.reset or events.checkin or events.close:
        return None  # a listener may run statements
    checkout = proxy.dbapi_connection
    return checkout if isinstance(checkout, Checkout) and not proxy.is_detached else None
