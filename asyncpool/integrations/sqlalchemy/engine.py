"""An `AsyncEngine` whose connections close without a task and a greenlet, if nothing can wait."""

from __future__ import annotations

import asyncio
from typing import Any

from sqlalchemy import Connection, TwoPhaseTransaction
from sqlalchemy.ext import asyncio as base

from asyncpool.integrations.sqlalchemy.checkout import Checkout


class AsyncConnection(base.AsyncConnection):
    __slots__ = ()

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
