"""A throwaway PostgreSQL server."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
from pathlib import Path
from urllib.parse import quote, urlsplit

import psycopg
import trustme
from psycopg.sql import SQL, Identifier, Literal

from .ports import HOST
from .server import MissingServer, Server, hand_over, make_folder, run_tool
from .waiting import block_until

_SETTINGS = {
    "listen_addresses": HOST,
    "max_connections": 250,
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # in the data folder, so a crash leaves nothing behind
    "fsync": "off",
    "full_page_writes": "off",
    "autovacuum": "off",
    "jit": "off",
    "password_encryption": "scram-sha-256",  # the default from PostgreSQL 14
    "wal_keep_size": "64MB",
    "wal_retrieve_retry_interval": "100ms",
}

_ACCESS_RULES = f"""
local all         all                       trust
host  replication all             {HOST}/32 trust
host  all         +password_users {HOST}/32 scram-sha-256
host  all         all             {HOST}/32 trust
"""

# Where tests/run puts conda-forge's build if the system's PostgreSQL has no pgvector. Root's home
# will not do, as the account that runs the servers cannot enter it.
PGVECTOR_BUILD = (
    Path("/opt") if os.geteuid() == 0 else Path.home() / ".cache"
) / "asyncpool-pgvector"

_database_numbers = itertools.count(1)


def _installations():
    if chosen := os.environ.get("TEST_POSTGRES_BIN"):
        folders = [Path(chosen)]
    else:
        debian = Path("/usr/lib/postgresql").glob("*/bin")
        folders = sorted(debian, key=lambda folder: -float(folder.parent.name))
        if on_path := shutil.which("initdb"):
            folders.append(Path(on_path).resolve().parent)
    return [folder for folder in folders if (folder / "initdb").exists()]


def find_postgres():
    """Return the folder that holds PostgreSQL's server programs."""
    for folder in _installations():
        return folder
    raise MissingServer(
        "PostgreSQL was not found: install it (on Debian, apt install postgresql), "
        "or set TEST_POSTGRES_BIN to the folder that holds initdb"
    )


def find_postgres_with_pgvector():
    """Like `find_postgres`, for an installation that has the pgvector extension."""
    for folder in [*_installations(), PGVECTOR_BUILD / "bin"]:
        prefix = folder.parent
        shares = [prefix / "share", prefix / "share/postgresql"]
        shares.append(Path("/usr/share/postgresql", prefix.name))
        if any((share / "extension/vector.control").exists() for share in shares):
            return folder
    raise MissingServer(
        "pgvector was not found: install it (apt install postgresql-<version>-pgvector), "
        "or install micromamba and run tests/run"
    )


@functools.cache
def _pristine_cluster(programs):
    data = make_folder("initdb") / "data"
    options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
    run_tool(programs / "initdb", *options, "--wal-segsize=1", data)
    (data / "pg_hba.conf").write_text(_ACCESS_RULES)
    return data


def _database_name(url_or_name):
    return urlsplit(url_or_name).path.lstrip("/")


class Postgres(Server):
    """PostgreSQL with a superuser `postgres` who needs no password.

    Keyword arguments are server settings. Wherever a method takes `database`, that is a name or
    a URL. `url` leads to the database `postgres`.
    """

    _stop_signal = signal.SIGINT
    _crash_signal = signal.SIGQUIT

    def __init__(self, *, programs=None, standby_of=None, **settings):
        self.programs = programs or find_postgres()
        super().__init__()
        self.data = self.folder / "data"
        self.url = self.url_for()
        if standby_of is None:
            run_tool("cp", "-Rp", _pristine_cluster(self.programs), self.data)
        else:
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            run_tool(
                self.programs / "pg_basebackup", *options, "-d", standby_of.url, "-D", self.data
            )
        self._write_settings(
            _SETTINGS | {"port": self.port, "unix_socket_directories": self.folder} | settings
        )

    def url_for(self, database="postgres", user="postgres", password=None):
        """Return a TCP URL."""
        secret = "" if password is None else ":" + quote(password, safe="")
        address = f"{HOST}:{self.port}/{_database_name(database)}"
        return f"postgresql://{quote(user, safe='')}{secret}@{address}"

    def socket_url(self, database="postgres"):
        """Return a URL for the Unix socket."""
        query = f"host={self.folder}&port={self.port}"
        return f"postgresql://postgres@/{_database_name(database)}?{query}"

    def sql(self, statement, parameters=None, *, database="postgres"):
        """Run a statement (placeholders are %s) as superuser on a new session; return its rows."""
        with psycopg.connect(
            self.socket_url(database), autocommit=True, application_name="rig"
        ) as connection:
            cursor = connection.execute(statement, parameters)
            return [] if cursor.description is None else cursor.fetchall()

    @contextlib.contextmanager
    def database(self):
        """Give the URL of a new, empty database, and drop it afterwards."""
        name = f"test_{next(_database_numbers)}"
        self.sql(f"create database {name}")
        try:
            yield self.url_for(name)
        finally:
            self.sql(f"drop database if exists {name} with (force)")

    def backends(self, database="postgres"):
        """Return {pid: state} for the clients of a database, the rig's own sessions excepted."""
        rows = self.sql(
            "select pid, state from pg_stat_activity where datname = %s"
            " and backend_type = 'client backend' and application_name <> 'rig'",
            [_database_name(database)],
        )
        return dict(rows)

    def terminate_backends(self, database="postgres"):
        """End every client session of a database, wait until they are gone, return how many."""
        pids = list(self.backends(database))
        self.sql("select pg_terminate_backend(pid) from unnest(%s::int[]) pid", [pids])
        block_until(lambda: self.backends(database).keys().isdisjoint(pids), "backends to end")
        return len(pids)

    def configure(self, **settings):
        """Change reloadable settings under the open connections. For others, `restart` as well."""
        loaded = "select pg_conf_load_time()"
        before = self.sql(loaded)
        self._write_settings(settings)
        self.sql("select pg_reload_conf()")
        block_until(lambda: self.sql(loaded) != before, "the configuration to be reloaded")

    def create_role(self, name, password=None):
        """Create a login role, or change its password. With one, TCP logins must pass SCRAM."""
        for role in ("password_users", name):
            with contextlib.suppress(psycopg.errors.DuplicateObject):
                self.sql(SQL("create role {}").format(Identifier(role)))
        self.sql(SQL("alter role {} login password {}").format(Identifier(name), Literal(password)))
        if password is not None:
            self.sql(SQL("grant password_users to {}").format(Identifier(name)))

    def enable_tls(self):
        """Offer TLS as 127.0.0.1 and localhost; return the file to give as `sslrootcert`."""
        authority = trustme.CA()
        authority_file = self.folder / "authority.pem"
        authority.cert_pem.write_to_path(authority_file)
        key_file = self.folder / "server.pem"
        certificate = authority.issue_cert(HOST, "localhost")
        certificate.private_key_and_cert_chain_pem.write_to_path(key_file)
        key_file.chmod(0o600)
        hand_over(key_file)
        self.configure(ssl="on", ssl_cert_file=key_file, ssl_key_file=key_file)
        return authority_file

    @contextlib.contextmanager
    def standby(self, *, synchronous=False):
        """Give a running streaming standby. If `synchronous`, commits here wait for it."""
        with Postgres(programs=self.programs, standby_of=self) as standby:
            if synchronous:
                self.configure(synchronous_standby_names="*")
            streaming = "select from pg_stat_replication where state = 'streaming'"
            streaming += " and sync_state = 'sync'" if synchronous else ""
            block_until(lambda: self.sql(f"select exists ({streaming})")[0][0], "replication")
            yield standby

    def promote(self):
        """Turn this standby into a primary."""
        if self.sql("select pg_promote()") != [(True,)]:
            raise RuntimeError(f"the standby was not promoted:\n{self.log()}")

    def _write_settings(self, settings):
        with open(self.data / "postgresql.conf", "a") as file:
            for name, value in settings.items():
                escaped = str(value).replace("'", "''")
                file.write(f"{name} = '{escaped}'\n")

    def _command(self):
        return [self.programs / "postgres", "-D", self.data]

    def _is_ready(self):
        try:
            return self.sql("select 1")
        except psycopg.OperationalError:
            return False
