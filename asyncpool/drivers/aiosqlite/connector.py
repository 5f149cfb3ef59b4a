"""The connector for SQLite on aiosqlite."""

from __future__ import annotations

import copy
import math
import re
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from aiosqlite import Connection

from asyncpool.base.batch import FetchMethod
from asyncpool.base.config import Config
from asyncpool.base.connector import Fault, SqlConnector, WriteLockNeeded
from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.drivers.aiosqlite import pragmas, reads, scripts, shortcuts
from asyncpool.drivers.aiosqlite.connect import check_arguments, connect, parse_argument
from asyncpool.drivers.aiosqlite.connection import runner_of
from asyncpool.drivers.aiosqlite.control import error_code
from asyncpool.drivers.aiosqlite.database import Database
from asyncpool.drivers.aiosqlite.group_commit import GroupCommit, Take
from asyncpool.drivers.aiosqlite.handle import PROXIES, ConnectionReleased, restore_attributes
from asyncpool.drivers.aiosqlite.runner import Peers, Runner, SelfDeadlock
from asyncpool.drivers.urls import parse_sqlite_url

_BROKEN = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_MOST_REMEMBERED = 2048
_COUNTER_CALL = re.compile(r"\b(last_insert_rowid|changes)\s*\(", re.IGNORECASE)


class _WriteLock:
    """What the pool's write queue needs to know about SQLite's own lock."""

    def __init__(self, writes: dict[str, bool]) -> None:
        self._writes = writes

    def is_known_to_write(self, sql: str) -> bool | None:
        if (writes := self._writes.get(sql)) is not None:
            return writes
        # To be tried read-only first costs a write its place, but is what refuses the counters.
        return scripts.first_word(sql) in scripts.WRITING_WORDS and not _COUNTER_CALL.search(sql)

    def raise_if_held_by(self, conn: Connection) -> None:
        if runner_of(conn).holds_write_lock:
            raise SelfDeadlock

    def set_deadline_check(
        self, conn: Connection, check: Callable[[BaseException], None] | None
    ) -> None:
        runner_of(conn).check_deadline = check


class AiosqliteConnector(SqlConnector[Connection]):
    """SQLite through aiosqlite, for a `sqlite:` or `file:` URL or a `pathlib.Path`."""

    proxies = PROXIES
    released_error = ConnectionReleased

    def __init__(self, url: object) -> None:
        parsed = parse_sqlite_url(url)
        self.pool_options = parsed.pool_options
        self.holds_data = parsed.in_memory
        self.database = Database(parsed)
        self._arguments = {name: parse_argument(name, v) for name, v in parsed.parameters.items()}
        self._peers = Peers()
        # Whether each statement that the `fetch` family has seen lately writes.
        self._writes: dict[str, bool] = {}
        self.write_lock = _WriteLock(self._writes)
        self.group_commit = GroupCommit(_ONE_ROW_METHODS, _EXECUTEMANY)

    def for_copy(self, path: Path) -> Self:
        """A connector like this one, for a copy of its database."""
        other = copy.copy(self)  # which keeps what a subclass adds
        AiosqliteConnector.__init__(other, path.as_uri() + "?mode=ro" * self.database.url.read_only)
        other._arguments = self._arguments
        return other

    def configure(self, config: Config) -> None:
        if config.pgbouncer:
            raise ConfigError("pgbouncer is for PostgreSQL, not SQLite")
        if isinstance(config.connect_args, Mapping):
            check_arguments(config.connect_args)
        settings = pragmas.checked(config.settings or {})
        super().configure(config)
        self._peers.acquire_timeout = config.acquire_timeout
        self._settings = settings

    async def connect(self, **arguments: Any) -> Connection:
        check_arguments(arguments)
        return await connect(
            self.database, self._peers, self._arguments | arguments, self._settings
        )

    async def set_baseline(self, conn: Connection) -> None:
        runner = runner_of(conn)
        if runner.may_be_in_transaction:
            raise PoolError("the init hook left a transaction open; end it with conn.commit()")

        def set_baseline() -> None:
            runner.statements.close_cursors()
            runner.session.set_baseline()
            runner.statements.file.note_wal(runner.session.control)

        await runner.worker.call(set_baseline)

    async def close(self, conn: Connection) -> None:
        await conn.close()

    def abort(self, conn: Connection) -> None:
        conn.stop()

    def pool_closed(self) -> None:
        self.database.drop_if_in_memory()

    async def ping(self, conn: Connection) -> None:
        runner, sql = runner_of(conn), self.config.ping_query
        if runner.worker.is_stopped:
            raise ValueError("Connection closed")
        runner.statements.file.check()
        if sql is not None:
            await _run_and_commit(runner, sql, (), None, writes=True)

    def needs_ping(self, conn: Connection) -> bool:
        return self.is_closed(conn)

    def is_closed(self, conn: Connection) -> bool:
        runner = runner_of(conn)
        return runner.worker.is_stopped or runner.statements.file.has_changed()

    def classify(self, conn: Connection, error: BaseException) -> Fault:
        is_broken = error_code(error) & 0xFF in _BROKEN or self.is_closed(conn)
        return Fault.DEAD if is_broken else Fault.NONE

    def try_reset(self, conn: Connection, whole_session: bool) -> bool:
        runner = runner_of(conn)
        statements = runner.statements
        if runner.may_be_in_transaction or statements.half_read or statements.pragmas_before:
            return False
        if statements.file.has_changed_lately():  # a connection in steady use is never pinged
            return False
        if runner.session.was_changed_by_read:
            return False
        runner.began_in, runner.lock_timeout = None, 0
        statements.is_managed = runner.session.stays_read_only = False
        if not whole_session:
            return True
        restore_attributes(conn)
        return runner.session.try_restore()

    async def rollback(self, conn: Connection) -> None:
        await self.has_uncommitted_writes(conn)
        runner = runner_of(conn)
        runner.statements.file.check()
        if runner.session.was_changed_by_read:
            await runner.worker.call(runner.session.restore)

    async def reset(self, conn: Connection) -> None:
        if not self.try_reset(conn, True):
            runner = runner_of(conn)
            await runner.worker.call(runner.session.restore)

    def in_transaction(self, conn: Connection) -> bool:
        return runner_of(conn).may_be_in_transaction

    async def has_uncommitted_writes(self, conn: Connection) -> bool:
        # The same job rolls back, so the lock is freed even if the loop stops before it is done.
        runner = runner_of(conn)
        runner.began_in, runner.lock_timeout = None, 0
        lost_work = await runner.worker.call(runner.statements.end_lease)
        await self._peers.offer_lock()
        return lost_work

    async def begin(
        self,
        conn: Connection,
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
    ) -> None:
        # SQLite is always serializable, which satisfies every level of isolation.
        texts = pragmas.checked(settings, pragmas.RESTORABLE) if settings else {}
        runner = runner_of(conn)
        await runner.run(runner.statements.begin, readonly, texts)

    async def begin_deferrable(
        self,
        conn: Connection,
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
    ) -> None:
        await self.begin(conn, readonly, isolation, settings)  # a reader never has to be repeated

    async def execute_in_transaction(self, conn: Connection, sql: str) -> None:
        runner = runner_of(conn)
        await runner.run(runner.statements.execute_fetchall, sql, ())

    async def commit(self, conn: Connection) -> None:
        runner = runner_of(conn)
        if runner.statements.half_read:  # an unfinished INSERT ... RETURNING would prevent it
            await runner.worker.call(runner.statements.close_cursors)
        await runner.commit()

    async def execute(self, conn: Connection, sql: str, args: Sequence[Any]) -> int:
        count: int = await _run_and_commit(runner_of(conn), sql, args, None, writes=True)
        return count

    async def executemany(self, conn: Connection, sql: str, rows: Iterable[Any]) -> None:
        runner = runner_of(conn)
        await runner.run(shortcuts.run_many, runner.statements, sql, rows)
        await runner.finish_write()

    async def fetch(self, conn: Connection, sql: str, args: Sequence[Any]) -> list[Any]:
        rows: list[Any] = await self._fetch(conn, sql, args, sqlite3.Cursor.fetchall)
        return rows

    async def fetchrow(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return await self._fetch(conn, sql, args, sqlite3.Cursor.fetchone)

    async def fetchval(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return await self._fetch(conn, sql, args, _first_value)

    async def read(
        self,
        conn: Connection,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        settings: Mapping[str, Any] | None,
    ) -> Any:
        runner, parameters = runner_of(conn), shortcuts.parameters_of(args)
        await runner.commit()  # what the setup hook began
        if settings:
            await self.begin(conn, True, None, settings)
        runner.session.stays_read_only = True
        return await runner.run(reads.read, runner.statements, sql, parameters, _TAKES[method])

    def _fetch(
        self, conn: Connection, sql: str, args: Sequence[Any], take: Callable[[Any], Any]
    ) -> Awaitable[Any]:
        runner = runner_of(conn)
        is_from_queue = runner.check_deadline is not None
        if is_from_queue or self._writes.get(sql) is False:
            return _run_and_commit(runner, sql, args, take, writes=is_from_queue)
        return self._fetch_if_read(runner, sql, args, take)

    async def _fetch_if_read(
        self, runner: Runner, sql: str, args: Sequence[Any], take: Callable[[Any], Any]
    ) -> Any:
        """Run a new statement read-only, so that SQLite tells whether it writes."""
        if len(self._writes) >= _MOST_REMEMBERED:
            self._writes.clear()
        try:
            result = await _run_and_commit(runner, sql, args, take, writes=False, read_only=True)
        except sqlite3.OperationalError as error:
            if error_code(error) != sqlite3.SQLITE_READONLY:
                raise
            self._writes[sql] = True
            raise WriteLockNeeded from None
        self._writes[sql] = False
        return result

    async def add_default_function(
        self, conn: Connection, name: str, count: int, function: Callable[..., Any], **options: Any
    ) -> None:
        """Give `conn` an SQL function for good, unless SQLite or `init` has one of that name."""
        runner = runner_of(conn)
        add = runner.session.add_default_function
        await runner.worker.call(partial(add, name, count, function, **options))

    def wait_for_locks(self, conn: Connection, seconds: float | None) -> None:
        """Until its lease ends, have `conn` wait that long for a lock, or for its busy timeout."""
        runner_of(conn).lock_timeout = math.inf if seconds is None else seconds


async def _run_and_commit(
    runner: Runner,
    sql: str,
    args: Sequence[Any],
    take: Callable[[Any], Any] | None,
    writes: bool,
    read_only: bool = False,
) -> Any:
    statements, parameters = runner.statements, shortcuts.parameters_of(args)
    result = await runner.run(
        shortcuts.run, statements, sql, parameters, take, writes, read_only=read_only
    )
    if statements.is_open or (writes and runner.peers.waiters):
        await runner.finish_write()
    return result


def _first_value(cursor: sqlite3.Cursor) -> Any:
    cursor.row_factory = None
    row = cursor.fetchone()
    return None if row is None else row[0]


_TAKES: dict[str, Take] = {
    "fetch": sqlite3.Cursor.fetchall,
    "fetchrow": sqlite3.Cursor.fetchone,
    "fetchval": _first_value,
}
# The methods as defined here. A subclass's override is not one of them.
_EXECUTEMANY = AiosqliteConnector.executemany
_ONE_ROW_METHODS: dict[object, Take | None] = {
    AiosqliteConnector.execute: None,
    **{getattr(AiosqliteConnector, method): take for method, take in _TAKES.items()},
}
