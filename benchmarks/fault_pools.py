"""Each pool behind one small interface, for the fault trials."""

import contextlib

import asyncpg
import psycopg_pool
from sqlalchemy.ext.asyncio import create_async_engine

import asyncpool

from . import pools

#: The default of asyncpool, psycopg_pool and SQLAlchemy. asyncpg.Pool has none, and is given it.
ACQUIRE_TIMEOUT = 30


class _OnAsyncpg:
    async def run(self, conn, sql):
        """Run a statement, and return the first value that it gives."""
        return await conn.fetchval(sql)

    async def commit(self, conn):
        """Commit, if the driver began a transaction by itself."""


class _OnPsycopg:
    async def run(self, conn, sql):
        cursor = await conn.execute(sql)
        row = cursor.description and await cursor.fetchone()
        return row[0] if row else None

    async def commit(self, conn):
        await conn.commit()


class Contender:
    """A pool, used as its own documentation shows.

    `lease()` and `transaction()` are context managers; `borrow()` and `give_back()` are by hand.
    """

    def __init__(self, **options):
        self.options = options

    async def open(self, url, size=pools.SIZE, warm=None):
        """Open a pool of at most `size` connections, and wait until `warm` of them are there."""
        self.pool = await self._create(url, warm or size, size)
        await pools.fill(self.lease, warm or size)

    async def request(self, sql="select 1"):
        """Borrow a connection for one statement, and commit that."""
        async with self.lease() as conn:
            value = await self.run(conn, sql)
            await self.commit(conn)
            return value

    async def borrow(self):
        return await self.lease()

    async def give_back(self, conn):
        await self.pool.release(conn)

    async def close(self):
        await self.pool.close()


class Asyncpool(_OnAsyncpg, Contender):
    async def _create(self, url, warm, size):
        return await asyncpool.create_pool(url, min_idle=warm, max_size=size, **self.options)

    def lease(self):
        return self.pool.acquire()

    def transaction(self):
        return self.pool.transaction()


class AsyncpoolOnPsycopg(_OnPsycopg, Asyncpool):
    async def _create(self, url, warm, size):
        return await super()._create(url.replace(":", "+psycopg:", 1), warm, size)


class AsyncpgPool(_OnAsyncpg, Contender):
    async def _create(self, url, warm, size):
        return await asyncpg.create_pool(url, min_size=warm, max_size=size)

    def lease(self):
        return self.pool.acquire(timeout=ACQUIRE_TIMEOUT)

    @contextlib.asynccontextmanager
    async def transaction(self):
        async with self.lease() as conn, conn.transaction():
            yield conn


class PsycopgPool(_OnPsycopg, Contender):
    async def _create(self, url, warm, size):
        pool = psycopg_pool.AsyncConnectionPool(
            url, min_size=warm, max_size=size, open=False, **self.options
        )
        await pool.open(wait=True)
        return pool

    def lease(self):
        return self.pool.connection()

    transaction = lease

    async def borrow(self):
        return await self.pool.getconn()

    async def give_back(self, conn):
        await self.pool.putconn(conn)


class SqlAlchemy(Contender):
    async def _create(self, url, warm, size):
        url = url.replace(":", "+asyncpg:", 1)
        return create_async_engine(url, pool_size=size, max_overflow=0, **self.options)

    def lease(self):
        return self.pool.connect()

    def transaction(self):
        return self.pool.begin()

    async def run(self, conn, sql):
        result = await conn.exec_driver_sql(sql)
        return result.scalar() if result.returns_rows else None

    async def commit(self, conn):
        await conn.commit()

    async def give_back(self, conn):
        await conn.close()

    async def close(self):
        await self.pool.dispose()


PUBLISHED = {
    "asyncpool": Asyncpool(),
    pools.ASYNCPG: AsyncpgPool(),
    pools.PSYCOPG: PsycopgPool(),
    f"{pools.PSYCOPG} with check": PsycopgPool(
        check=psycopg_pool.AsyncConnectionPool.check_connection
    ),
    pools.SQLALCHEMY: SqlAlchemy(),
    pools.PRE_PING: SqlAlchemy(pool_pre_ping=True),
}
POOLS = PUBLISHED | {
    "asyncpool-unpipelined": Asyncpool(pipelining=False),
    "asyncpool-psycopg": AsyncpoolOnPsycopg(),
}
