"""What the drivers have in common. The defaults suit one in the style of the DB-API."""

import asyncio
import contextlib

import asyncpool

from ..program import Transaction
from ..run import ApplicationError

# An action that is listed twice is chosen twice as often.
QUERIES = ("fetch", "fetch", "fetchrow", "fetchval")


class Driver:
    """A subclass lists its `actions` for each kind of statement, and its `client_changes`.

    Each is a method. It gets a pooled or a bare connection, and must treat the two alike. For the
    bare side a subclass also supplies `connect`, `start` (a transaction as the pool would start
    it) and `status`; and for errors, `error_name` and `is_connection_lost`.
    """

    needs_init = False
    leaving_means_rollback = False

    def __init__(self, name, **pool_options):
        self.name, self.pool_options = name, pool_options

    def placeholders(self, sql):
        return sql.replace("?", "%s")

    def outlives(self, call):
        """Tell whether a lease can go on after this call was cancelled."""
        return True

    async def call(self, conn, call):
        arguments = (self.placeholders(call.sql), call.args) if call.sql else ()
        return await getattr(self, call.action)(conn, *arguments)

    async def init(self, conn, database, statements):
        for sql in statements:
            await self.execute(conn, sql, ())
        if statements:
            await self.commit(conn)

    # The pool

    def create_pool(self, url, **options):
        return asyncpool.create_pool(url, **options, **self.pool_options)

    def borrow(self, pool, lease):
        if isinstance(lease, Transaction):
            return pool.transaction(
                settings=lease.settings, readonly=lease.readonly, isolation=lease.isolation
            )
        return pool.acquire()

    async def shortcut(self, pool, call):
        sql = self.placeholders(call.sql)
        if call.action == "executemany":
            return await pool.executemany(sql, call.args)
        if call.action == "executemany_lazily":
            return await pool.executemany(sql, iter(call.args))
        return await getattr(pool, call.action)(sql, *call.args)

    # The bare connection

    async def configure(self, conn):
        """Give a bare connection the pool's documented defaults."""

    async def close(self, conn):
        await conn.close()

    @contextlib.asynccontextmanager
    async def transaction(self, conn, lease):
        await self.start(conn, lease)
        yield
        await self.commit(conn)

    async def start_shortcut(self, conn, call):
        pass

    async def interrupt(self, conn, database, running):
        await database.interrupt()
        await asyncio.gather(running, return_exceptions=True)

    async def script(self, conn, sql):
        await self.execute(conn, sql, ())
        await self.commit(conn)

    def aborts_transaction(self, error_name):
        return True

    # Actions

    async def begin(self, conn):
        await self.execute(conn, "begin", ())

    async def commit(self, conn):
        await conn.commit()

    async def rollback(self, conn):
        await conn.rollback()

    @contextlib.asynccontextmanager
    async def savepoint(self, conn):
        await self.execute(conn, "savepoint nested", ())
        try:
            yield
        except Exception:
            await self.execute(conn, "rollback to savepoint nested", ())
            await self.execute(conn, "release savepoint nested", ())
            raise
        await self.execute(conn, "release savepoint nested", ())

    async def execute(self, conn, sql, args):
        async with conn.cursor() as cursor:
            await cursor.execute(sql, args or None)
            return cursor.rowcount

    async def fetch(self, conn, sql, args):
        async with conn.cursor() as cursor:
            await cursor.execute(sql, args or None)
            return list(await cursor.fetchall()) if cursor.description else []

    async def fetchrow(self, conn, sql, args):
        return next(iter(await self.fetch(conn, sql, args)), None)

    async def fetchval(self, conn, sql, args):
        row = await self.fetchrow(conn, sql, args)
        return row[0] if isinstance(row, tuple) else row

    async def executemany(self, conn, sql, rows):
        async with conn.cursor() as cursor:
            await cursor.executemany(sql, rows)

    async def executemany_lazily(self, conn, sql, rows):
        await self.executemany(conn, sql, iter(rows))

    async def executemany_and_raise(self, conn, sql, rows):
        def failing_rows():
            yield from rows
            raise ApplicationError

        await self.executemany(conn, sql, failing_rows())


def column_names(cursor):
    return [column[0] for column in cursor.description or ()]
