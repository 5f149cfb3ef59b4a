"""The contenders' pools. Each opener takes a URL and is an async context manager.

All have the same fixed size. Apart from that asyncpool has its defaults, and the others have
theirs unless their documentation offers a faster way: psycopg and SQLAlchemy run in autocommit
mode, where asyncpg always does, and so send no BEGIN around a single statement.
"""

import asyncio
import contextlib

import aiosqlite
import aiosqlitepool
import asyncio_connection_pool
import asyncpg
import psqlpy
import psycopg_pool
from sqlalchemy.ext.asyncio import create_async_engine

import asyncpool

from .databases import sqlite_path

ASYNCPG = "asyncpg.Pool"
ASYNCPG_NO_RESET = "asyncpg.Pool without reset"
PSYCOPG = "psycopg_pool"
PSQLPY = "psqlpy"
SQLALCHEMY = "SQLAlchemy"
PRE_PING = "SQLAlchemy with pool_pre_ping"
AIOSQLITEPOOL = "aiosqlitepool"
ASYNCIO_CONNECTION_POOL = "asyncio-connection-pool"
NO_POOL = "no pool"
ROLLBACK_ONLY = 'asyncpool, reset="transaction"'

SIZE = 10
SQLITE_SIZE = 5


def open_asyncpool(url, size=SIZE, **options):
    """asyncpool, on a URL or a connector."""
    return asyncpool.create_pool(url, max_size=size, **options)


def open_asyncpg(url, size=SIZE, **options):
    """asyncpg.Pool, which resets the session on every release."""
    return asyncpg.create_pool(url, min_size=size, max_size=size, **options)


def open_asyncpg_without_reset(url, size=SIZE):
    """asyncpg.Pool with its reset turned off, so that session state leaks between borrowers."""

    async def do_nothing(connection):
        pass

    return open_asyncpg(url, size, reset=do_nothing)


@contextlib.asynccontextmanager
async def open_psycopg(url, size=SIZE, autocommit=True):
    """psycopg_pool, which does not reset the session."""
    options = {"min_size": size, "kwargs": {"autocommit": autocommit}, "open": False}
    async with psycopg_pool.AsyncConnectionPool(url, **options) as pool:
        await pool.wait()
        yield pool


@contextlib.asynccontextmanager
async def open_psqlpy(url, size=SIZE):
    """psqlpy's pool, written in Rust, which by default does not reset the session."""
    with psqlpy.ConnectionPool(url, max_db_pool_size=size) as pool:
        yield pool


@contextlib.asynccontextmanager
async def open_sqlalchemy(url, size=SIZE, autocommit=True):
    """A SQLAlchemy engine with its own async pool, which does not reset the session."""
    scheme, rest = url.split(":", 1)
    driver = {"postgresql": "asyncpg", "sqlite": "aiosqlite", "mysql": "asyncmy"}[scheme]
    options = {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True}
    engine = create_async_engine(
        f"{scheme}+{driver}:{rest}", pool_size=size, max_overflow=0, **options if autocommit else {}
    )
    try:
        yield engine
    finally:
        await engine.dispose()


@contextlib.asynccontextmanager
async def open_dedicated(url, size=SIZE):
    """The limit on PostgreSQL: a list of asyncpg connections, each for one task alone."""
    connections = []
    try:
        for _ in range(size):
            connections.append(await asyncpg.connect(url))
        yield connections
    finally:
        for connection in connections:
            await connection.close()


def open_aiosqlitepool(url, size=SQLITE_SIZE, **options):
    """aiosqlitepool."""

    async def connect():
        connection = await aiosqlite.connect(sqlite_path(url), **options)
        await connection.execute("pragma synchronous = full")  # asyncpool's default
        return connection

    return aiosqlitepool.SQLiteConnectionPool(connect, pool_size=size)


class NullConnection:
    """Costs nothing, which leaves only the pool to be measured."""


def open_null_asyncpool(url=None, size=SIZE, **options):
    """asyncpool on null connections."""

    class NullConnector(asyncpool.Connector):
        async def connect(self):
            return NullConnection()

        async def close(self, conn):
            pass

    return open_asyncpool(NullConnector(), size, **options)


class _NullStrategy(asyncio_connection_pool.ConnectionStrategy):
    async def make_connection(self):
        return NullConnection()

    def connection_is_closed(self, conn):
        return False

    async def close_connection(self, conn):
        pass


@contextlib.asynccontextmanager
async def open_null_asyncio_connection_pool(url=None, size=SIZE):
    """asyncio-connection-pool on null connections. It has no timeouts, validation or close."""
    yield asyncio_connection_pool.ConnectionPool(strategy=_NullStrategy(), max_size=size)


async def fill(acquire, size):
    """Wait until a pool has all its connections, by holding them all at once."""
    everyone_is_served = asyncio.Barrier(size)

    async def hold():
        async with acquire():
            await everyone_is_served.wait()

    await asyncio.gather(*(hold() for _ in range(size)))


@contextlib.asynccontextmanager
async def open_acquirer(url, open_pool, method):
    """Give a full pool's method for borrowing, for requests that are the same on every pool."""
    async with open_pool(url) as pool:
        acquire = getattr(pool, method)
        await fill(acquire, SIZE)
        yield acquire
