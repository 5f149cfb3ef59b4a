"""asyncmy."""

import contextlib

from asyncmy import errors
from asyncmy.cursors import DictCursor, SSCursor

from ..databases import mysql
from ..generate import Read, Statement, Write
from ..outcome import Status
from .base import QUERIES, Driver

_LOST = (0, 1927, 2006, 2013)


class Asyncmy(Driver):
    database = mysql.MySQL
    actions = {  # noqa: RUF012
        Statement: (*QUERIES, "execute"),
        Read: (*QUERIES, "dict_cursor", "unbuffered_cursor"),
        Write: ("execute", "execute", "fetch", "executemany", "executemany_lazily"),
    }
    client_changes = ("set_autocommit", "select_db")

    def outlives(self, call):
        # Half a batch must not be committed. asyncmy prevents that by closing the connection.
        return not call.action.startswith("executemany")

    def error_name(self, error):
        code = error.args[0] if isinstance(error, errors.Error) and error.args else ""
        return f"{type(error).__name__} {code}".strip()

    def is_connection_lost(self, error):
        return isinstance(error, errors.Error) and error.args[0] in _LOST

    async def connect(self, url):
        return await mysql.connect(url)

    async def close(self, conn):
        with contextlib.suppress(errors.Error):
            await conn.rollback()  # now, so that the next lease's `status` does not see its rows
        conn.close()

    async def start(self, conn, lease):
        for name, value in (lease.settings or {}).items():
            await conn.query(self.database.set(name, value))
        if lease.isolation:
            await conn.query(f"set transaction isolation level {lease.isolation}")
        await conn.query("start transaction read only" if lease.readonly else "begin")

    async def start_shortcut(self, conn, call):
        if call.action.startswith("executemany"):
            await conn.begin()  # all rows or none, even with autocommit

    async def status(self, conn, database, before, failed):
        if await database.has_uncommitted_rows():
            return Status.WRITTEN
        # The server does not tell a write lock, or a write that was undone, from lost work.
        return Status.UNSURE if failed or conn.get_transaction_status() else Status.IDLE

    async def executemany(self, conn, sql, rows):
        await super().executemany(conn, sql, list(rows))  # asyncmy takes no iterator

    async def dict_cursor(self, conn, sql, args):
        async with conn.cursor(DictCursor) as cursor:
            await cursor.execute(sql, args or None)
            return await cursor.fetchall()

    async def unbuffered_cursor(self, conn, sql, args):
        async with conn.cursor(SSCursor) as cursor:
            await cursor.execute(sql, args or None)
            return await cursor.fetchone()

    async def set_autocommit(self, conn):
        await conn.autocommit(True)

    async def select_db(self, conn):
        await conn.select_db("mysql")
