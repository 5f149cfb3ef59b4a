"""A throwaway MariaDB server, or Oracle's MySQL in its place."""

import asyncio
import contextlib
import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote, urlsplit

import asyncmy

from .ports import HOST
from .postgres import PGVECTOR_BUILD
from .server import MissingServer, Server, find_program, make_folder, run_tool

# Where tests/run puts conda-forge's build of Oracle's MySQL.
ORACLE_BUILD = PGVECTOR_BUILD.with_name("asyncpool-mysql")

_SMALL_AND_QUICK = [
    "--innodb-buffer-pool-size=32M",
    "--innodb-flush-log-at-trx-commit=2",
    "--innodb-use-native-aio=0",
]
_FOR_MARIADB = [*_SMALL_AND_QUICK, "--innodb-log-file-size=8M", "--debug-no-sync"]
_FOR_ORACLE = [
    *_SMALL_AND_QUICK,
    "--innodb-redo-log-capacity=8M",
    "--innodb-flush-method=nosync",
    "--innodb-doublewrite=off",
    "--sync-binlog=0",
    "--log-bin-trust-function-creators=1",
    "--mysqlx=off",  # it would listen on a fixed port
]

_database_numbers = itertools.count(1)


def find_oracle_mysql():
    """Return the folder that holds the `mysqld` of Oracle's MySQL."""
    folder = Path(os.environ.get("TEST_MYSQL_BIN") or ORACLE_BUILD / "bin")
    if not (folder / "mysqld").exists():
        raise MissingServer(
            "Oracle's MySQL was not found: install it (conda-forge has mysql-server), and set "
            "TEST_MYSQL_BIN to the folder of mysqld"
        )
    return folder


@functools.cache
def _pristine_data(is_oracle):
    data = make_folder("install-db") / "data"
    if is_oracle:
        script = data.with_name("init.sql")  # its own root can only use the socket
        script.write_text(
            f"create user root@'{HOST}';\ngrant all on *.* to root@'{HOST}' with grant option;\n"
        )
        program = find_oracle_mysql() / "mysqld"
        options = ["--initialize-insecure", f"--init-file={script}", *_FOR_ORACLE]
    else:
        program = find_program("mariadb-install-db", "mariadb-server")
        options = ["--auth-root-authentication-method=normal", "--skip-test-db", *_FOR_MARIADB]
    run_tool(program, "--no-defaults", f"--datadir={data}", f"--tmpdir={data.parent}", *options)
    return data


class MariaDB(Server):
    """MariaDB with a user `root` who needs no password. Keyword arguments are server options.

    With `oracle=True`, or if TEST_MYSQL_BIN is set, Oracle's MySQL runs in its place.
    Wherever a method takes `database`, that is a name or a URL. `url` leads to `mysql`.
    """

    def __init__(self, *, oracle=False, **options):
        self.is_oracle = oracle or bool(os.environ.get("TEST_MYSQL_BIN"))
        if self.is_oracle:
            self._program = find_oracle_mysql() / "mysqld"
        else:
            self._program = find_program("mariadbd", "mariadb-server")
        super().__init__()
        self.url = self.url_for()
        self.socket = self.folder / "socket"
        self._options = {
            "datadir": self.folder / "data",
            "tmpdir": self.folder,
            "socket": self.socket,
            "bind_address": HOST,
            "port": self.port,
            "skip_name_resolve": 1,
            "local_infile": 1,
            "max_connections": 250,
            "character_set_server": "utf8mb4",
        } | options
        run_tool("cp", "-Rp", _pristine_data(self.is_oracle), self.folder / "data")

    def url_for(self, database="mysql", user="root", password=None):
        """Return a TCP URL."""
        secret = "" if password is None else ":" + quote(password, safe="")
        name = urlsplit(database).path.lstrip("/")
        return f"mysql://{quote(user, safe='')}{secret}@{HOST}:{self.port}/{name}"

    def sql(self, statement, parameters=None, *, database="mysql"):
        """Run a statement (placeholders are %s) as root on a new session; return its rows."""

        async def run():
            connection = await asyncmy.connect(
                unix_socket=str(self.socket),
                user="root",
                database=urlsplit(database).path.lstrip("/"),
                autocommit=True,
            )
            async with connection, connection.cursor() as cursor:
                await cursor.execute(statement, parameters)
                return list(await cursor.fetchall())

        # The driver is async, and the calling thread may be running a loop already.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, run()).result()

    @contextlib.contextmanager
    def database(self):
        """Give the URL of a new, empty database, and drop it afterwards."""
        name = f"test_{next(_database_numbers)}"
        self.sql(f"create database {name}")
        try:
            yield self.url_for(name)
        finally:
            # A session left in a transaction would block the drop.
            sessions = self.sql(
                "select id from information_schema.processlist where db = %s", [name]
            )
            for (session,) in sessions:
                with contextlib.suppress(asyncmy.errors.OperationalError):
                    self.sql(f"kill {session}")
            self.sql(f"drop database if exists {name}")

    def _command(self):
        options = [f"--{name}={value}" for name, value in self._options.items()]
        usual = _FOR_ORACLE if self.is_oracle else _FOR_MARIADB
        return [self._program, "--no-defaults", *usual, *options]

    def _is_ready(self):
        try:
            return self.sql("select 1")
        except (asyncmy.errors.OperationalError, OSError):
            return False
