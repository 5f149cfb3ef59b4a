"""asyncpg."""

import contextlib
import itertools
import re

import asyncpg

from ..databases.postgres import Postgres
from ..generate import Copy, Read, Statement, Write
from ..outcome import Status
from .base import QUERIES, Driver

_BATCHES = ("executemany", "executemany_lazily", "fetchmany")


class Asyncpg(Driver):
    database = Postgres
    actions = {  # noqa: RUF012
        Statement: (*QUERIES, "execute", "prepare"),
        Read: (*QUERIES, *QUERIES, "prepare", "cursor", "half_read_cursor", "copy_out"),
        Write: (
            *("execute", "fetch", *_BATCHES) * 3,
            *("prepare", "executemany_and_raise", "executemany_thousands"),
        ),
        Copy: ("copy_in",),
    }
    client_changes = ("set_codec",)

    def placeholders(self, sql):
        numbers = itertools.count(1)
        return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)

    def error_name(self, error):
        return f"{type(error).__name__} {getattr(error, 'sqlstate', None) or ''}".strip()

    def is_connection_lost(self, error):
        if isinstance(error, asyncpg.InterfaceError):
            return "connection is closed" in str(error)
        lost = asyncpg.ConnectionDoesNotExistError, asyncpg.AdminShutdownError, ConnectionError
        return isinstance(error, lost)

    def aborts_transaction(self, error_name):
        return not error_name.endswith("OutdatedSchemaCacheError")  # the client raises that one

    async def connect(self, url):
        return await asyncpg.connect(url)

    async def close(self, conn):
        conn.terminate()

    @contextlib.asynccontextmanager
    async def transaction(self, conn, lease):
        transaction = conn.transaction(readonly=lease.readonly, isolation=lease.isolation)
        await transaction.start()
        for name, value in (lease.settings or {}).items():
            await conn.execute("select set_config($1, $2, true)", name, value)
        yield
        await transaction.commit()

    async def status(self, conn, database, before, failed):
        if not conn.is_in_transaction():
            return Status.IDLE
        try:
            answer = await conn.execute("select where txid_current_if_assigned() is not null")
        except asyncpg.InFailedSQLTransactionError:
            return Status.ABORTED
        # Only a borrower begins a transaction here, perhaps for a NOTIFY.
        return Status.WRITTEN if answer == "SELECT 1" else Status.UNSURE

    async def commit(self, conn):
        return await conn.execute("commit")

    async def rollback(self, conn):
        await conn.execute("rollback")

    def savepoint(self, conn):
        return conn.transaction()

    async def execute(self, conn, sql, args):
        return await conn.execute(sql, *args)

    async def fetch(self, conn, sql, args):
        return await conn.fetch(sql, *args)

    async def fetchrow(self, conn, sql, args):
        return await conn.fetchrow(sql, *args)

    async def fetchval(self, conn, sql, args):
        return await conn.fetchval(sql, *args)

    async def executemany(self, conn, sql, rows):
        await conn.executemany(sql, rows)

    async def executemany_thousands(self, conn, sql, rows):
        """More than asyncpg sends in one write."""
        await conn.executemany(sql, iter(rows * 1200))

    async def fetchmany(self, conn, sql, rows):
        return await conn.fetchmany(sql, iter(rows))

    async def prepare(self, conn, sql, args):
        statement = await conn.prepare(sql)
        return await statement.fetch(*args), statement.get_statusmsg()

    async def cursor(self, conn, sql, args):
        return [row async for row in conn.cursor(sql, *args, prefetch=2)]

    async def half_read_cursor(self, conn, sql, args):
        return await (await conn.cursor(sql, *args)).fetchrow()

    async def copy_in(self, conn, table, rows):
        return await conn.copy_records_to_table(table, records=rows, columns=["n"])

    async def copy_out(self, conn, sql, args):
        async def keep(data):
            received.extend(data)

        received = bytearray()
        return await conn.copy_from_query(sql, *args, output=keep), received

    async def set_codec(self, conn):
        await conn.set_type_codec(
            "int4", schema="pg_catalog", encoder=str, decoder=lambda text: f"#{text}"
        )
