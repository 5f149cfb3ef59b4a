"""The connector for SQLite on aiosqlite."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import aiosqlite

from asyncpool.base.config import Config
from asyncpool.base.connector import Fault, SqlConnector, WriteLockNeeded
from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.drivers.aiosqlite import pragmas
from asyncpool.drivers.aiosqlite.connection import Connection, OwnLock
from asyncpool.drivers.aiosqlite.database import Database
from asyncpool.drivers.aiosqlite.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.urls import parse_sqlite_url

_URL_ARGUMENTS: dict[str, Callable[[str], Any]] = {
    "timeout": float,
    "detect_types": int,
    "cached_statements": int,
    "iter_chunk_size": int,
    "isolation_level": lambda text: None if text.lower() in ("none", "autocommit") else text,
    "check_same_thread": str,  # accepted from habit; the pool decides
}
_ARGUMENTS = (*_URL_ARGUMENTS, "factory", "uri")
_BROKEN = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class WriteLock:
    """What the pool's write turn needs to know about SQLite's own lock."""

    def __init__(self, database: Database) -> None:
        self.is_known_to_write = database.writes.get

    def raise_if_held_by(self, conn: Any) -> None:
        if conn.holds_write_lock():
            raise OwnLock

    def set_deadline_check(self, conn: Any, check: Callable[[BaseException], None] | None) -> None:
        conn.check_patience = check


class AiosqliteConnector(SqlConnector[aiosqlite.Connection]):
    """SQLite through aiosqlite, for a `sqlite:` or `file:` URL or a `pathlib.Path`."""

    proxies = PROXIES
    released_error = ConnectionReleased

    def __init__(self, url: object) -> None:
        parsed = parse_sqlite_url(url)
        self.pool_options = parsed.pool_options
        self._url_arguments = {name: _read(name, text) for name, text in parsed.parameters.items()}
        self._is_read_only = parsed.read_only
        self._database = Database(parsed)
        self._connections: set[Connection] = set()
        self.write_lock = WriteLock(self._database)

    def configure(self, config: Config) -> None:
        if config.pgbouncer:
            raise ConfigError("pgbouncer is for PostgreSQL, not SQLite")
        if isinstance(config.connect_args, Mapping):
            _check_arguments(config.connect_args)
        settings = pragmas.checked(config.settings or {})
        super().configure(config)
        self._database.acquire_timeout = config.acquire_timeout
        self._settings = settings

    async def connect(self, **arguments: Any) -> aiosqlite.Connection:
        _check_arguments(arguments)
        arguments = self._url_arguments | arguments
        database = self._database
        database.prepare()
        conn = Connection(database, self._connections, arguments.pop("iter_chunk_size", 64))
        try:
            await conn.open(arguments)
            conn.check_patience = lambda _: None  # connect_timeout is the limit
            await self._apply_settings(conn)
            conn.check_patience = None
        except Exception as error:
            await conn.close()
            if isinstance(error, sqlite3.Error):
                database.name_in(error)
            raise
        except BaseException:
            conn.stop()
            raise
        return conn

    async def _apply_settings(self, conn: Connection) -> None:
        durability = "off" if self._database.is_scratch else "full"
        settings = {"foreign_keys": "on", "synchronous": durability} | self._settings
        journal_mode = settings.pop("journal_mode", None)
        overlaid = {name: settings.pop(name, None) for name in ("busy_timeout", "query_only")}
        session = conn.session

        def apply() -> None:
            for name, value in settings.items():
                session.own(pragmas.assignment(name, value))
            # After the others, because page_size and auto_vacuum need a file that is still empty.
            try:
                session.own(pragmas.assignment("journal_mode", journal_mode or "wal"))
            except sqlite3.OperationalError as error:
                is_refused = self._is_read_only or _primary_code(error) == sqlite3.SQLITE_READONLY
                if journal_mode or not is_refused:
                    raise
            session.own("SELECT count(*) FROM sqlite_master")  # fails if it is no database
            session.overlay(False, False)
            for name, text in overlaid.items():
                if text is not None:
                    session.own(pragmas.assignment(name, text))

        await conn.run(apply)

    async def set_baseline(self, conn: Any) -> None:
        if conn.may_be_in_transaction():
            raise PoolError("the init hook left a transaction open; end it with conn.commit()")
        if conn.statements.half_read:
            await self.rollback(conn)
        await conn.in_thread(conn.session.mark_baseline)

    async def close(self, conn: Any) -> None:
        await conn.close()

    def abort(self, conn: Any) -> None:
        conn.stop()

    def pool_closed(self) -> None:
        self._database.let_go()

    async def ping(self, conn: Any) -> None:
        if self.needs_ping(conn):
            raise ValueError("Connection closed")
        if self.config.ping_query is not None:
            await conn.run(
                conn.statements.alone, (sqlite3.Cursor.fetchall, self.config.ping_query, ())
            )

    def needs_ping(self, conn: Any) -> bool:
        return not conn._running

    def try_reset(self, conn: Any, whole_session: bool) -> bool:
        statements = conn.statements
        if conn.may_be_in_transaction() or statements.half_read or statements.pragmas_before:
            return False
        conn.began_in = None
        statements.is_managed = conn.session.stays_read_only = False
        return not whole_session or conn.try_restore()

    async def rollback(self, conn: Any) -> None:
        conn.began_in = None
        await conn.in_thread(conn.statements.settle)
        if self._database.waiters:
            await self._database.offer_lock()

    async def reset(self, conn: Any) -> None:
        if not conn.try_restore():
            await conn.in_thread(conn.session.restore)

    def in_transaction(self, conn: Any) -> bool:
        return bool(conn.may_be_in_transaction())

    async def has_uncommitted_writes(self, conn: Any) -> bool:
        conn.began_in = None
        return bool(await conn.in_thread(conn.statements.has_writes))

    def classify(self, conn: Any, error: BaseException) -> Fault:
        return Fault.DEAD if not conn._running or _primary_code(error) in _BROKEN else Fault.NONE

    async def begin(
        self, conn: Any, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        # SQLite is always serializable, which satisfies every level of isolation.
        texts = pragmas.checked(settings, pragmas.RESTORABLE) if settings else {}
        await conn.run(conn.statements.begin, (readonly, texts))

    async def commit(self, conn: Any) -> None:
        if conn.statements.half_read:  # an unfinished INSERT ... RETURNING would prevent it
            await conn.in_thread(conn.statements.close_cursors)
        await conn.commit()

    async def execute(self, conn: Any, sql: str, args: Sequence[Any]) -> int:
        count: int = await self._write(
            conn, conn.statements.alone, None, sql, _parameters(args), True
        )
        return count

    async def executemany(self, conn: Any, sql: str, rows: Iterable[Any]) -> None:
        await self._write(conn, conn.statements.alone_for_each, sql, rows)

    async def fetch(self, conn: Any, sql: str, args: Sequence[Any]) -> list[Any]:
        rows: list[Any] = await self._query(conn, sqlite3.Cursor.fetchall, sql, args)
        return rows

    async def fetchrow(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        return await self._query(conn, sqlite3.Cursor.fetchone, sql, args)

    async def fetchval(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        return await self._query(conn, _first_value, sql, args)

    async def _write(self, conn: Connection, work: Callable[..., Any], *args: Any) -> Any:
        result = await conn.run(work, args)
        if conn.in_transaction:
            await conn.commit()
        elif self._database.waiters:
            await self._database.offer_lock()
        return result

    async def _query(
        self, conn: Connection, take: Callable[[Any], Any], sql: str, args: Sequence[Any]
    ) -> Any:
        database, job = self._database, (take, sql, _parameters(args))
        if conn.check_patience is not None:  # it has the write turn
            return await self._write(conn, conn.statements.alone, *job, True)
        if database.writes.get(sql) is False:
            result = await conn.run(conn.statements.alone, job)
            if conn.in_transaction:
                await conn.commit()
            return result
        try:
            result = await conn.run(conn.statements.alone, job, guarded=True)
        except sqlite3.OperationalError as error:
            if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_READONLY:
                raise
            database.remember(sql, True)
            raise WriteLockNeeded from None
        database.remember(sql, False)
        return result


def _first_value(cursor: sqlite3.Cursor) -> Any:
    cursor.row_factory = None
    row = cursor.fetchone()
    return None if row is None else row[0]


def _parameters(args: Sequence[Any]) -> Any:
    """Take `(sql, 1, 2)`, and also sqlite3's own `(sql, (1, 2))` and `(sql, {"name": 1})`."""
    if len(args) == 1 and isinstance(only := args[0], (tuple, list, dict)):
        return args if (type(only), sqlite3.PrepareProtocol) in sqlite3.adapters else only
    return args


def _primary_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _read(name: str, text: str) -> Any:
    if name not in _URL_ARGUMENTS:
        raise ConfigError(
            f"a SQLite URL has no parameter {name!r}. It takes SQLite's own (mode, immutable, "
            f"vfs, ...), pool options and {', '.join(_URL_ARGUMENTS)}; PRAGMAs go in settings"
        )
    try:
        return _URL_ARGUMENTS[name](text)
    except ValueError:
        raise ConfigError(f"{name} in a SQLite URL must be a number; got {text!r}") from None


def _check_arguments(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in _ARGUMENTS:
            raise ConfigError(f"connect_args for SQLite are {', '.join(_ARGUMENTS)}; not {name!r}")
