"""For the tests of applications that use a pool."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from asyncpool import Pool, PoolError
from asyncpool.base.connector import Conn
from asyncpool.drivers import driver_of

__all__ = ["rollback"]


@asynccontextmanager
async def rollback(pool: Pool[Conn]) -> AsyncIterator[Pool[Conn]]:
    """Undo, when the block ends, all that was written through `pool` inside it.

    On SQLite, borrowers get a copy of the database. On asyncpg, they share one
    transaction that never commits. A pool that is not open is opened for the block.
    """
    driver = driver_of(pool.connector)
    if driver == "aiosqlite":
        from asyncpool.testing.sqlite import isolated_connector
    elif driver == "asyncpg":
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
