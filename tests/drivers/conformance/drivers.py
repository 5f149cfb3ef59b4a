"""How the drivers differ, so that a test can be written once. SQL here uses `?` placeholders."""

# ruff: noqa: RUF012

import contextlib
import itertools
import re
import sqlite3
from dataclasses import dataclass, field

import aiosqlite
import asyncmy
import asyncpg
import psycopg
import pytest


@dataclass(frozen=True)
class Dirt:
    """Something a borrower can leave in a session, and a query whose rows show it."""

    statements: tuple[str, ...]
    probe: str


class Postgres:
    """What is the same on both of PostgreSQL's drivers."""

    family = "postgres"
    setting, setting_query = "lock_timeout", "select current_setting('lock_timeout')"
    setting_values = ("11s", "22s", "33s")
    set_setting = "set lock_timeout = '{}'"
    slow_query = "select pg_sleep(60)"
    brief_query = "select 7 from pg_sleep(0.1)"
    pause_query = "select pg_sleep({})"
    session_query = "select pg_backend_pid()"
    dirt = {
        "set": Dirt(("set work_mem = '77MB'",), "show work_mem"),
        "set_config": Dirt(
            ("select set_config('app.tenant', '42', false)",),
            "select coalesce(current_setting('app.tenant', true), '')",
        ),
        "role": Dirt(("set role pg_monitor",), "select current_user::text"),
        "advisory_lock": Dirt(
            ("select pg_advisory_lock(42)",),
            "select objid::int from pg_locks"
            " where locktype = 'advisory' and pid = pg_backend_pid()",
        ),
        "temp_table": Dirt(
            ("create temp table scratch (n int)",), "select to_regclass('pg_temp.scratch')::text"
        ),
        "listen": Dirt(("listen news",), "select pg_listening_channels()"),
        "held_cursor": Dirt(
            ("declare held cursor with hold for select 1",),
            "select name from pg_cursors where is_holdable",
        ),
        "set_in_function": Dirt(
            (
                "create or replace function sneak() returns void language plpgsql"
                " as $$ begin set search_path = pg_catalog, public; end $$",
                "select sneak()",
            ),
            "show search_path",
        ),
    }


@dataclass(frozen=True)
class Driver:
    """A driver in the DB-API's style: cursors, and a transaction that begins by itself."""

    name: str
    options: dict = field(default_factory=dict)

    def url(self, url):
        """Turn a server's URL into the one that chooses this driver."""
        return url

    def sql(self, text):
        """Put in the driver's own placeholders."""
        return text.replace("?", "%s")

    async def rows(self, conn, text, *args):
        """Run a statement through the driver's own interface, without committing."""
        async with conn.cursor() as cursor:
            await cursor.execute(self.sql(text), args or None)
            return [tuple(row) for row in await cursor.fetchall()] if cursor.description else []

    async def value(self, conn, text, *args):
        return (await self.rows(conn, text, *args))[0][0]

    async def run(self, conn, text, *args):
        """Run a statement and commit it."""
        rows = await self.rows(conn, text, *args)
        await self.commit(conn)
        return rows

    async def begin(self, conn):
        """Make sure that the statements to come are in a transaction."""

    async def commit(self, conn):
        await conn.commit()

    async def cursor_read(self, conn, text):
        """Return an async function that reads one row more from a half-read cursor."""
        cursor = conn.cursor()
        await cursor.execute(text)
        await cursor.fetchone()
        return cursor.fetchone

    def bound_call(self, conn):
        """Return an async function that calls a method which was looked up just now."""
        return conn.commit

    async def is_connected_with_args(self, conn):
        """Tell whether `connect_args` are in force."""
        return await self.value(conn, self.setting_query) == self.setting_values[0]


class Asyncpg(Postgres, Driver):
    connection_type = asyncpg.Connection
    error, integrity_error = asyncpg.PostgresError, asyncpg.IntegrityConstraintViolationError
    connect_args = {"server_settings": {"lock_timeout": "11s"}}

    def sql(self, text):
        numbers = itertools.count(1)
        return re.sub(r"\?", lambda _: f"${next(numbers)}", text)

    async def rows(self, conn, text, *args):
        return [tuple(row) for row in await conn.fetch(self.sql(text), *args)]

    async def begin(self, conn):
        await conn.execute("begin")

    async def commit(self, conn):
        if conn.is_in_transaction():
            await conn.execute("commit")

    async def cursor_read(self, conn, text):
        await conn.transaction().start()
        cursor = await conn.cursor(text)
        await cursor.fetchrow()
        return cursor.fetchrow

    def bound_call(self, conn):
        fetchval = conn.fetchval
        return lambda: fetchval("select 1")


class Psycopg(Postgres, Driver):
    connection_type = psycopg.AsyncConnection
    error, integrity_error = psycopg.Error, psycopg.IntegrityError
    connect_args = {"options": "-c lock_timeout=11s"}

    def url(self, url):
        return url.replace("postgresql://", "postgresql+psycopg://", 1)


class Asyncmy(Driver):
    family = "mariadb"
    connection_type = asyncmy.Connection
    error, integrity_error = asyncmy.errors.Error, asyncmy.errors.IntegrityError
    setting, setting_query = "lock_wait_timeout", "select @@session.lock_wait_timeout"
    setting_values = (11, 22, 33)
    set_setting = "set session lock_wait_timeout = {}"
    slow_query = "select sleep(60)"
    brief_query = "select 7 + sleep(0.1)"
    pause_query = "select sleep({})"
    session_query = "select connection_id()"
    connect_args = {"init_command": "set session lock_wait_timeout = 11"}
    dirt = {
        "set": Dirt(("set session sql_mode = 'ANSI'",), "select @@session.sql_mode"),
        "user_variable": Dirt(("set @tenant = 42",), "select @tenant"),
        "named_lock": Dirt(("select get_lock('held', 5)",), "select is_free_lock('held')"),
        "temp_table": Dirt(
            ("create temporary table items (id int)", "insert into items values (99)"),
            "select id from items",
        ),
        "database": Dirt(("use mysql",), "select database()"),
        "autocommit": Dirt(("set autocommit = 1",), "select @@session.autocommit"),
        "names": Dirt(("set names latin1",), "select @@session.character_set_client"),
        "read_only": Dirt(
            ("set session transaction read only",), "show variables like 't%_read_only'"
        ),
    }


class Aiosqlite(Driver):
    family = "sqlite"
    connection_type = aiosqlite.Connection
    error, integrity_error = sqlite3.Error, sqlite3.IntegrityError
    setting, setting_query = "cache_size", "pragma cache_size"
    setting_values = (11, 22, 33)
    set_setting = "pragma cache_size = {}"
    _COUNT = "with recursive n(i) as (select 1 union all select i + 1 from n where i < {}) "
    slow_query = _COUNT.format(10**10) + "select count(*) from n"
    brief_query = _COUNT.format(200_000) + "select min(i) + 6 from n"
    connect_args = {"isolation_level": "EXCLUSIVE"}
    dirt = {
        "pragma": Dirt(("pragma recursive_triggers = on",), "pragma recursive_triggers"),
        "query_only": Dirt(("pragma query_only = on",), "pragma query_only"),
        "temp_table": Dirt(
            ("create temp table scratch (n int)",), "select name from sqlite_temp_master"
        ),
        "attach": Dirt(
            ("attach ':memory:' as other",),
            "select name from pragma_database_list where name = 'other'",
        ),
    }

    def sql(self, text):
        return text

    async def rows(self, conn, text, *args):
        async with conn.execute(text, args) as cursor:
            return [tuple(row) for row in await cursor.fetchall()]

    async def cursor_read(self, conn, text):
        cursor = await conn.execute(text)
        await cursor.fetchone()
        return cursor.fetchone

    async def is_connected_with_args(self, conn):
        return conn.isolation_level == "EXCLUSIVE"


def read_sqlite(path, statement):
    """Run a statement on a connection that is no pool's."""
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


ASYNCPG = [Asyncpg("asyncpg"), Asyncpg("asyncpg_plain", {"pipelining": False})]
POSTGRES = [*ASYNCPG, Psycopg("psycopg")]
SERVERS = [*POSTGRES, Asyncmy("asyncmy")]
SQLITE_MEMORY = Aiosqlite("sqlite_memory")
SHARED = [*SERVERS, Aiosqlite("sqlite_file")]  # those whose database can be opened from outside
ALL = [*SHARED, SQLITE_MEMORY]


def on(drivers):
    """Run a test on these drivers only."""
    return pytest.mark.parametrize("driver", drivers, ids=lambda driver: driver.name)


def each_dirt(drivers):
    """Run a test for every kind of session state that each of these drivers can leave."""
    cases = [
        pytest.param(driver, dirt, id=f"{driver.name}-{name}")
        for driver in drivers
        for name, dirt in driver.dirt.items()
    ]
    return pytest.mark.parametrize(("driver", "dirt"), cases)
