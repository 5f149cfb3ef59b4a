"""For the tests of applications that use a pool."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from asyncpool import Pool, PoolError
from asyncpool.base.connector import Conn

__all__ = ["rollback"]


@asynccontextmanager
async def rollback(pool: Pool[Conn]) -> AsyncIterator[Pool[Conn]]:
    """Undo, when the block ends, all that was written through `pool` inside it.

    On SQLite, borrowers get a copy of the database. On asyncpg, they share one
    transaction that never commits. A pool that is not open is opened for the block.
    """
    if _is_on(pool, "aiosqlite", "AiosqliteConnector"):
        from asyncpool.testing.sqlite import isolated_connector
    elif _is_on(pool, "asyncpg", "AsyncpgConnector"):
        from asyncpool.testing.postgres import isolated_connector
    else:
        raise PoolError(
            f"rollback() works on asyncpg and SQLite pools, not on {type(pool.connector).__name__}"
            ". Give each test a database of its own, or empty the tables afterwards"
        )
    async with AsyncExitStack() as stack:
        if not pool.is_open:
            await stack.enter_async_context(pool)
        connector, config = await stack.enter_async_context(isolated_connector(pool))
        await stack.enter_async_context(pool.served_by(connector, config))
        yield pool


def _is_on(pool: Pool[Any], driver: str, connector: str) -> bool:
    """Tell without importing a driver that the pool does not use."""
    module = sys.modules.get(f"asyncpool.drivers.{driver}")
    return isinstance(pool.connector, getattr(module, connector, ()))
