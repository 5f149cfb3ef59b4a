"""aiosqlite."""

import asyncio

import aiosqlite

from ..databases.sqlite import SQLite
from ..generate import Read, Statement, Write
from ..outcome import Status
from .base import QUERIES, Driver, column_names


class Aiosqlite(Driver):
    database = SQLite
    actions = {  # noqa: RUF012
        Statement: (*QUERIES, "cursor"),
        Read: (*QUERIES, "cursor", "iterate", "half_read_cursor"),
        Write: ("execute", "fetch", "executemany", "executemany_lazily", "executemany_and_raise"),
    }
    client_changes = ("set_row_factory", "set_text_factory", "replace_function")
    needs_init = True

    def placeholders(self, sql):
        return sql

    def error_name(self, error):
        return repr(error) if isinstance(error, aiosqlite.Error) else type(error).__name__

    def is_connection_lost(self, error):
        return False

    async def init(self, conn, database, statements):
        await conn.create_function("stall", 0, database.stall)
        await super().init(conn, database, statements)

    def create_pool(self, url, settings, **options):
        settings = {"synchronous": "off", **(settings or {})}
        return super().create_pool(url, settings=settings, **options)

    async def connect(self, url):
        conn = await aiosqlite.connect(url.removeprefix("sqlite:///"))
        await self.configure(conn)
        return conn

    async def configure(self, conn):
        await conn.executescript("pragma foreign_keys = on; pragma synchronous = off")

    async def close(self, conn):
        self._unfinished = None  # it would keep its locks even after the close
        await conn.close()

    async def start(self, conn, lease):
        pragmas = (lease.settings or {}) | ({"query_only": "on"} if lease.readonly else {})
        settings = "".join(f"pragma {name} = {value}; " for name, value in pragmas.items())
        # Some take effect only outside a transaction, and some only inside.
        begin = "begin" if lease.readonly else "begin immediate"
        await conn.executescript(f"{settings} {begin}; {settings}")

    async def interrupt(self, conn, database, running):
        await conn.interrupt()
        await asyncio.gather(running, return_exceptions=True)
        self._unfinished = None  # or every later statement would be interrupted too

    async def script(self, conn, sql):
        await conn.executescript(sql)

    async def status(self, conn, database, before, failed):
        if before is Status.ABORTED:
            return before
        if conn.in_transaction:
            [(rows,)] = await conn.execute_fetchall("select count(*) from main.t")
            return Status.UNSURE if rows == database.committed_rows() else Status.WRITTEN
        return Status.ABORTED if failed and before is not Status.IDLE else Status.IDLE

    async def execute(self, conn, sql, args):
        async with conn.execute(sql, args) as cursor:
            return cursor.rowcount

    async def fetch(self, conn, sql, args):
        return list(await conn.execute_fetchall(sql, args))

    async def fetchrow(self, conn, sql, args):
        async with conn.execute(sql, args) as cursor:
            return await cursor.fetchone()

    async def executemany(self, conn, sql, rows):
        await conn.executemany(sql, rows)

    async def cursor(self, conn, sql, args):
        async with conn.execute(sql, args) as cursor:
            return column_names(cursor), await cursor.fetchone()

    async def iterate(self, conn, sql, args):
        async with conn.execute(sql, args) as cursor:
            return [row async for row in cursor]

    async def half_read_cursor(self, conn, sql, args):
        self._unfinished = await conn.execute(sql, args)  # kept, so that it keeps its snapshot
        return await self._unfinished.fetchone()

    async def set_row_factory(self, conn):
        conn.row_factory = lambda cursor, row: list(row)

    async def set_text_factory(self, conn):
        conn.text_factory = bytes

    async def replace_function(self, conn):
        await conn.create_function("like", 2, lambda pattern, text: True)
