"""An `AsyncEngine` whose connections need no new greenlet or task to run a query."""

from __future__ import annotations

import asyncio
import functools
from typing import Any

from sqlalchemy import Connection, TwoPhaseTransaction
from sqlalchemy.ext import asyncio as base

from asyncpool.integrations.sqlalchemy.checkout import Checkout
from asyncpool.integrations.sqlalchemy.private import finish_execute


class AsyncConnection(base.AsyncConnection):
    __slots__ = ()

    async def start(self, is_ctxmanager: bool = False) -> base.AsyncConnection:
        if self.sync_connection is not None:
            return await super().start(is_ctxmanager)
        engine: Any = self.sync_engine
        super().__init__(self.engine, await engine.dialect.greenlets.run(engine.connect))
        return self

    async def execute(
        self, statement: Any, parameters: Any = None, *, execution_options: Any = None
    ) -> Any:
        conn: Any = self.sync_connection
        if conn is None:
            return await super().execute(statement)  # which raises
        call = functools.partial(
            conn.execute, statement, parameters, execution_options=execution_options
        )
        return await finish_execute(await conn.dialect.greenlets.run(call), self.execute)

    async def __aexit__(self, type_: Any, value: Any, traceback: Any) -> None:
        conn = self.sync_connection
        if type_ is None and conn is not None and (checkout := _plain_checkout(conn)):
            if checkout.is_idle():
                conn.close()
                return await asyncio.sleep(0)  # as SQLAlchemy would: the block may have had no wait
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
