"""SQLAlchemy's engine over the pool, against its own engine without any pool."""

import contextlib
import functools
import itertools
import re

import sqlalchemy
from sqlalchemy.exc import DBAPIError, PendingRollbackError
from sqlalchemy.ext.asyncio import AsyncConnection, create_async_engine

from asyncpool.integrations import sqlalchemy as integration

from ..generate import Copy, Read, Statement, Write
from ..program import Transaction
from .base import Driver


class SQLAlchemy(Driver):
    """`inner` is the driver underneath, and `scheme` is SQLAlchemy's name for it."""

    actions = {  # noqa: RUF012
        Statement: ("fetch",),
        Read: ("fetch", "fetch", "fetch", "stream"),
        Write: ("execute", "fetch", "executemany"),
        Copy: (),
    }
    client_changes = ("set_autocommit", "set_serializable")
    leaving_means_rollback = True

    def __init__(self, name, inner, scheme):
        super().__init__(name)
        self.inner, self.scheme = inner, scheme
        self.database, self.needs_init = inner.database, inner.needs_init

    def placeholders(self, sql):
        numbers = itertools.count()
        return re.sub(r"\?", lambda _: f"(:p{next(numbers)})", sql.replace(":", r"\:"))

    def outlives(self, call):
        return False  # SQLAlchemy invalidates the connection

    def error_name(self, error):
        cause = error.orig.__cause__ or error.orig if isinstance(error, DBAPIError) else None
        return f"{type(error).__name__} {self.inner.error_name(cause) if cause else ''}".strip()

    def is_connection_lost(self, error):
        if isinstance(error, DBAPIError):
            return error.connection_invalidated
        return isinstance(error, PendingRollbackError) or self.inner.is_connection_lost(error)

    def aborts_transaction(self, error_name):
        return self.inner.aborts_transaction(error_name)

    async def init(self, conn, database, statements):
        if isinstance(conn, AsyncConnection):
            conn = await _driver_connection(conn)
        await self.inner.init(conn, database, statements)

    def create_pool(self, url, **options):
        pool = self.inner.create_pool(url, **options)
        self._engine = integration.create_async_engine(pool)
        return pool

    @contextlib.asynccontextmanager
    async def borrow(self, pool, lease):
        async with self._engine.connect() as conn:
            if isinstance(lease, Transaction):
                async with self.transaction(conn, lease):
                    yield conn
            else:
                yield conn

    async def shortcut(self, pool, call):
        async with self._engine.connect() as conn:
            result = await self.call(conn, call)
            await conn.commit()
            return result

    async def connect(self, url):
        conn = await _bare_engine(re.sub(r"^\w+", self.scheme, url)).connect()
        await self.inner.configure(await _driver_connection(conn))
        return conn

    @contextlib.asynccontextmanager
    async def transaction(self, conn, lease):
        await conn.begin()
        await self.execute(conn, "select 1", ())
        for name, value in (lease.settings or {}).items():
            await self.execute(conn, self.database.set(name, value, local=True), ())
        yield
        await conn.commit()

    async def script(self, conn, sql):
        await self.inner.script(await _driver_connection(conn), sql)

    async def interrupt(self, conn, database, running):
        inner = await _driver_connection(conn)
        await self.inner.interrupt(inner, database, running)
        await self.inner.rollback(inner)  # SQLite's close would wait for the cursor's collection
        await conn.invalidate()

    async def status(self, conn, database, before, failed):
        return await self.inner.status(await _driver_connection(conn), database, before, failed)

    async def begin(self, conn):
        await conn.begin()

    async def commit(self, conn):
        try:
            await conn.commit()
        except Exception:
            await conn.rollback()  # SQLAlchemy asks for that after any commit that failed
            raise

    def savepoint(self, conn):
        return conn.begin_nested()

    async def execute(self, conn, sql, args):
        return (await conn.execute(sqlalchemy.text(sql), _named(args))).rowcount

    async def fetch(self, conn, sql, args):
        result = await conn.execute(sqlalchemy.text(sql), _named(args))
        return result.mappings().all() if result.returns_rows else []

    async def executemany(self, conn, sql, rows):
        await conn.execute(sqlalchemy.text(sql), [_named(row) for row in rows])

    async def stream(self, conn, sql, args):
        async with conn.stream(sqlalchemy.text(sql), _named(args)) as result:
            return await result.fetchmany(2)

    async def set_autocommit(self, conn):
        await conn.execution_options(isolation_level="AUTOCOMMIT")

    async def set_serializable(self, conn):
        await conn.execution_options(isolation_level="SERIALIZABLE")


@functools.lru_cache(maxsize=1)
def _bare_engine(url):
    return create_async_engine(url, poolclass=sqlalchemy.NullPool)


async def _driver_connection(conn):
    return (await conn.get_raw_connection()).driver_connection


def _named(args):
    return {f"p{number}": value for number, value in enumerate(args)}
