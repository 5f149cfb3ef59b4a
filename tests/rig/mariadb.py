"""A throwaway MariaDB server."""

import asyncio
import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import asyncmy

from .ports import HOST
from .server import Server, find_program, make_folder, run_tool

_SMALL_AND_QUICK = [
    "--innodb-buffer-pool-size=32M",
    "--innodb-log-file-size=8M",
    "--innodb-flush-log-at-trx-commit=2",
    "--innodb-use-native-aio=0",
    "--debug-no-sync",
]

_database_numbers = itertools.count(1)


@functools.cache
def _pristine_data():
    data = make_folder("install-db") / "data"
    run_tool(
        find_program("mariadb-install-db", "mariadb-server"),
        "--no-defaults",
        f"--datadir={data}",
        f"--tmpdir={data.parent}",
        "--auth-root-authentication-method=normal",
        "--skip-test-db",
        *_SMALL_AND_QUICK,
    )
    return data


class MariaDB(Server):
    """MariaDB with a user `root` who needs no password. Keyword arguments are server options.

    Wherever a method takes `database`, that is a name or a URL. `url` leads to `mysql`.
    """

    def __init__(self, **options):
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
            "max_connections": 250,
            "character_set_server": "utf8mb4",
        } | options
        run_tool("cp", "-Rp", _pristine_data(), self.folder / "data")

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
        return [self._program, "--no-defaults", *_SMALL_AND_QUICK, *options]

    def _is_ready(self):
        try:
            return self.sql("select 1")
        except (asyncmy.errors.OperationalError, OSError):
            return False
