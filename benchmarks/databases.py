"""The databases that scenarios run on. Servers start on first use and serve the whole run."""

import contextlib
import dataclasses
import functools
import sqlite3
import tempfile
from collections.abc import Callable

from tests import rig
from tests.rig.postgres import find_postgres_with_pgvector

ITEMS = 100_000
ROUND_TRIP = 0.002

running = contextlib.ExitStack()


@dataclasses.dataclass(frozen=True)
class Database:
    """Where a contender connects, and the server's CPU clock if there is a server."""

    url: str | None
    cpu_seconds: Callable[[], float] | None = None


def no_database():
    """For scenarios on null connections."""
    return Database(None)


def _start_postgres(**options):
    server = running.enter_context(
        rig.Postgres(shared_buffers="128MB", max_wal_size="1GB", **options)
    )
    server.sql("create table items (id int primary key, name text not null)")
    server.sql(f"insert into items select n, 'item ' || n from generate_series(1, {ITEMS}) n")
    server.sql("vacuum analyze items")
    return server


@functools.cache
def _primary():
    return _start_postgres()


@functools.cache
def distant(url):
    """Return a URL of the same server, a 2 ms round trip away."""
    return running.enter_context(rig.DelayLine(url, ROUND_TRIP)).url


def postgres():
    """PostgreSQL on loopback."""
    return Database(_primary().url, _primary().cpu_seconds)


def distant_postgres():
    """The same server, a 2 ms round trip away."""
    return dataclasses.replace(postgres(), url=distant(postgres().url))


@functools.cache
def standbys():
    """Return the URLs of two streaming standbys of `postgres`."""
    return [running.enter_context(_primary().standby()).url for _ in range(2)]


@functools.cache
def postgres_with_pgvector():
    """Another PostgreSQL on loopback, which has the type `vector`."""
    server = _start_postgres(programs=find_postgres_with_pgvector())
    server.sql("create extension vector")
    return Database(server.url, server.cpu_seconds)


@functools.cache
def _mariadb_server():
    server = running.enter_context(rig.MariaDB())
    server.sql("create database bench")
    server.sql("create table bench.items (id int primary key, name varchar(20) not null)")
    fill = f"insert into items select seq, concat('item ', seq) from seq_1_to_{ITEMS}"
    server.sql(fill, database="bench")
    return server


def mariadb():
    """MariaDB on loopback."""
    return Database(_mariadb_server().url_for("bench"), _mariadb_server().cpu_seconds)


def distant_mariadb():
    """The same server, a 2 ms round trip away."""
    return dataclasses.replace(mariadb(), url=distant(mariadb().url))


def sqlite():
    """A new file for each contender, in WAL mode, which also has a table `counter(n)`."""
    path = running.enter_context(tempfile.TemporaryDirectory(prefix="asyncpool-")) + "/bench.db"
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"""
            pragma journal_mode = wal;
            create table counter as select 0 as n;
            create table items (id integer primary key, name text not null);
            with recursive ids(n) as (select 1 union all select n + 1 from ids where n < {ITEMS})
            insert into items select n, 'item ' || n from ids;
        """)
    return Database(f"sqlite:///{path}")


def versions():
    """Return the servers' names and versions."""
    [(postgres_version,)] = _primary().sql("show server_version")
    [(mariadb_version,)] = _mariadb_server().sql("select version()")
    return [f"PostgreSQL {postgres_version.split()[0]}", f"MariaDB {mariadb_version.split('-')[0]}"]


def sqlite_path(url):
    """Return the file of a URL from `sqlite`."""
    return url.removeprefix("sqlite:///")
