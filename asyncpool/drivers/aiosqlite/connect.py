"""From a URL's arguments and the pool's settings to an open connection."""

from __future__ import annotations

import math
import os
import sqlite3
from collections.abc import Callable, Mapping
from typing import Any

from asyncpool.base.errors import ConfigError
from asyncpool.base.events import logger
from asyncpool.drivers.aiosqlite import callbacks, forks
from asyncpool.drivers.aiosqlite.connection import Connection
from asyncpool.drivers.aiosqlite.control import error_code
from asyncpool.drivers.aiosqlite.database import Database
from asyncpool.drivers.aiosqlite.file import OpenFile
from asyncpool.drivers.aiosqlite.runner import Peers, Runner
from asyncpool.drivers.aiosqlite.session import Session
from asyncpool.drivers.aiosqlite.statements import Statements

_URL_ARGUMENTS: dict[str, Callable[[str], Any]] = {
    "timeout": float,
    "detect_types": int,
    "cached_statements": int,
    "iter_chunk_size": int,
    "isolation_level": lambda text: None if text.lower() in ("none", "autocommit") else text,
    "check_same_thread": str,  # accepted from habit; the pool decides
}
_ARGUMENTS = (*_URL_ARGUMENTS, "factory", "uri")
_FOR_AN_EMPTY_FILE = ("encoding", "page_size", "auto_vacuum")  # in this order
_CANNOT_WRITE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)


def parse_argument(name: str, text: str) -> Any:
    """The value of a URL parameter that is meant for `sqlite3.connect`."""
    if name not in _URL_ARGUMENTS:
        raise ConfigError(
            f"a SQLite URL has no parameter {name!r}. It takes SQLite's own (mode, immutable, "
            f"vfs, ...), pool options and {', '.join(_URL_ARGUMENTS)}; PRAGMAs go in settings"
        )
    try:
        return _URL_ARGUMENTS[name](text)
    except ValueError:
        raise ConfigError(f"{name} in a SQLite URL must be a number; got {text!r}") from None


def check_arguments(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in _ARGUMENTS:
            raise ConfigError(f"connect_args for SQLite are {', '.join(_ARGUMENTS)}; not {name!r}")


async def connect(
    database: Database, peers: Peers, arguments: Mapping[str, Any], settings: Mapping[str, str]
) -> Connection:
    """Open a connection, with its settings in place."""
    database.create_if_in_memory()
    for runner in peers.runners:
        runner.statements.file.remove_stale_wal()
    try:
        try:
            return await _open(database, peers, arguments, settings, immutable=False)
        except sqlite3.OperationalError as error:
            # To read a WAL file, SQLite must make its side files if no writer has.
            if error_code(error) & 0xFF not in _CANNOT_WRITE or not _is_at_rest(database.path):
                raise
        return await _open(database, peers, arguments, settings, immutable=True)
    except sqlite3.Error as error:
        folder = os.path.dirname(database.path)
        is_missing = not database.url.in_memory and not os.path.isdir(folder)
        hint = f" (there is no folder {folder})" if is_missing else ""
        error.args = (f"{error}: {database.path}{hint}",)  # SQLite leaves the path out
        raise


def _is_at_rest(path: str) -> bool:
    """Whether a file is read-only to this process, and holds all of its database."""
    path = os.path.realpath(path)
    has_log = os.path.exists(path + "-wal") or os.path.exists(path + "-journal")
    return os.path.isfile(path) and not has_log and not os.access(path, os.W_OK)


async def _open(
    database: Database,
    peers: Peers,
    arguments: Mapping[str, Any],
    settings: Mapping[str, str],
    immutable: bool,
) -> Connection:
    options = {**arguments, "uri": True, "check_same_thread": False}
    options["factory"] = callbacks.reporting(options.get("factory", sqlite3.Connection))
    iter_chunk_size = options.pop("iter_chunk_size", 64)
    uri = database.uri(immutable="1") if immutable else database.uri()
    worker = forks.start_worker(database.path, peers)

    def open_database() -> Statements:
        # The worker keeps it, so that a connect that was cancelled is closed too.
        file = OpenFile(database, immutable)
        worker.statements = Statements(Session(sqlite3.connect(uri, **options)), file)
        return worker.statements

    stop = worker.stop
    try:
        runner = Runner(worker, await worker.call(open_database), peers)
        stop = runner.stop
        runner.lock_timeout = math.inf  # connect_timeout is the limit
        await runner.run(_apply_settings, runner.statements, database, settings)
        runner.lock_timeout = 0
    except BaseException as error:
        stop()
        if isinstance(error, Exception):
            await worker.join()
        raise
    return Connection(runner, iter_chunk_size)


def _apply_settings(statements: Statements, database: Database, given: Mapping[str, str]) -> None:
    control = statements.control
    durability = "off" if database.is_temporary else "full"
    settings = {"foreign_keys": "on", "synchronous": durability, **given}
    journal_mode = settings.pop("journal_mode", "wal").lower()
    last = {name: settings.pop(name) for name in ("busy_timeout", "query_only") if name in given}
    first = {name: given[name] for name in _FOR_AN_EMPTY_FILE if name in given}
    for name, value in (first | settings).items():
        control.set_pragma(name, value)
    has_no_wal = database.url.read_only or database.is_shared_memory or statements.file.is_immutable
    is_optional = "journal_mode" not in given
    try:
        control.set_pragma("journal_mode", journal_mode)
    except sqlite3.OperationalError as error:
        has_no_wal = has_no_wal or error_code(error) & 0xFF == sqlite3.SQLITE_READONLY
        if not (is_optional and has_no_wal):
            raise
    control.execute("SELECT count(*) FROM sqlite_master")  # fails if it is no database

    # SQLite declines these without an error.
    asked = {name: given[name].lower() for name in ("page_size", "auto_vacuum") if name in given}
    if not (is_optional and has_no_wal):
        asked["journal_mode"] = journal_mode
    for name, value in asked.items():
        actual = control.pragma(name)
        spelled = ("none", "full", "incremental")[actual] if name == "auto_vacuum" else str(actual)
        if value not in (str(actual), spelled) and name not in database.declined:
            database.declined.add(name)
            message = "SQLite declined %s=%s for %s, and keeps %s"
            logger.warning(message, name, value, database.path, spelled)

    statements.file.note_wal(control)
    control.set_mode()
    for name, value in last.items():
        control.set_pragma(name, value)
