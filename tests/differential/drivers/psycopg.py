"""psycopg."""

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from ..databases.postgres import Postgres
from ..generate import Copy, Read, Statement, Write
from ..outcome import Status
from .base import QUERIES, Driver, column_names


class Psycopg(Driver):
    database = Postgres
    actions = {  # noqa: RUF012
        Statement: (*QUERIES, "execute", "prepare"),
        Read: (*QUERIES, "prepare", "prepare", "server_cursor", "stream", "pipeline", "copy_out"),
        Write: (
            *("execute", "fetch", "prepare", "executemany", "executemany_lazily") * 2,
            *("fetchmany", "pipeline"),
        ),
        Copy: ("copy_in",),
    }
    client_changes = ("set_autocommit", "set_read_only", "set_row_factory", "set_loader")

    def create_pool(self, url, **options):
        return super().create_pool(url.replace("://", "+psycopg://", 1), **options)

    def error_name(self, error):
        # It is up to timing whether a batch raises its first error, or one that follows from it.
        while isinstance(error, psycopg.errors.PipelineAborted) and error.__context__:
            error = error.__context__
        return f"{type(error).__name__} {getattr(error, 'sqlstate', None) or ''}".strip()

    def is_connection_lost(self, error):
        return type(error) in (psycopg.OperationalError, psycopg.errors.AdminShutdown)

    async def connect(self, url):
        return await psycopg.AsyncConnection.connect(url)

    async def start(self, conn, lease):
        isolation = f"isolation level {lease.isolation}" if lease.isolation else ""
        modes = f"{isolation} {'read only' if lease.readonly else ''}".strip()
        await conn.execute(f"set transaction {modes}" if modes else "select")
        for setting in (lease.settings or {}).items():
            await conn.execute("select set_config(%s, %s, true)", setting)

    async def start_shortcut(self, conn, call):
        await conn.set_autocommit(not call.action.startswith("executemany"))

    async def status(self, conn, database, before, failed):
        if conn.info.transaction_status == TransactionStatus.IDLE:
            return Status.IDLE
        if conn.info.transaction_status == TransactionStatus.INERROR:
            return Status.ABORTED
        written = "select where txid_current_if_assigned() is not null"
        cursor = await conn.execute(written, prepare=False)
        return Status.WRITTEN if cursor.rowcount else Status.READING

    def savepoint(self, conn):
        return conn.transaction()

    async def fetch(self, conn, sql, args, prepare=None):
        cursor = await conn.execute(sql, args or None, prepare=prepare)
        return await cursor.fetchall() if cursor.description else []

    async def prepare(self, conn, sql, args):
        return await self.fetch(conn, sql, args, prepare=True)

    async def fetchmany(self, conn, sql, rows):
        cursor = conn.cursor()
        await cursor.executemany(sql, rows, returning=True)
        return cursor.description and await cursor.fetchall()

    async def pipeline(self, conn, sql, args):
        async with conn.pipeline():
            cursor = await conn.execute(sql, args or None)
        return cursor.description and await cursor.fetchall()

    async def server_cursor(self, conn, sql, args):
        async with conn.cursor("named") as cursor:
            await cursor.execute(sql, args or None)
            return column_names(cursor), await cursor.fetchmany(2)

    async def stream(self, conn, sql, args):
        try:
            return [row async for row in conn.cursor().stream(sql, args or None)]
        finally:
            await conn.execute("")  # or libpq stays in single-row mode, which breaks a pipeline

    async def copy_in(self, conn, table, rows):
        async with conn.cursor().copy(f"copy {table} (n) from stdin") as copy:
            for row in rows:
                await copy.write_row(row)

    async def copy_out(self, conn, sql, args):
        async with conn.cursor().copy(f"copy ({sql}) to stdout", args or None) as copy:
            return b"".join([bytes(data) async for data in copy])

    async def set_autocommit(self, conn):
        await conn.set_autocommit(True)

    async def set_read_only(self, conn):
        await conn.set_read_only(True)

    async def set_row_factory(self, conn):
        conn.row_factory = dict_row

    async def set_loader(self, conn):
        conn.adapters.register_loader("int4", TextLoader)
