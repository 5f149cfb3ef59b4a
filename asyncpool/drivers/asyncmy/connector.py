"""The connector for MySQL and MariaDB on asyncmy."""

from __future__ import annotations

import functools
import re
import select
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import asyncmy
from asyncmy import errors
from asyncmy.constants.COMMAND import COM_QUIT
from asyncmy.constants.ER import NET_PACKET_TOO_LARGE
from asyncmy.cursors import Cursor, SSCursor

from asyncpool.base.batch import FetchMethod
from asyncpool.base.config import Config
from asyncpool.base.connector import Fault, LockConnector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.asyncmy import baseline, private, reads
from asyncpool.drivers.asyncmy.baseline import parse_settings
from asyncpool.drivers.asyncmy.cancel import Canceller
from asyncpool.drivers.asyncmy.commits import CommitWatch
from asyncpool.drivers.asyncmy.connect import Server
from asyncpool.drivers.asyncmy.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.asyncmy.session import (
    AUTOCOMMIT,
    IN_TRANSACTION,
    Session,
    error_code,
    session_of,
)
from asyncpool.drivers.asyncmy.stalls import AsyncmyProbe
from asyncpool.drivers.failover import Demoted, Failover
from asyncpool.drivers.sockets import has_hung_up, has_input

# Server gone, connection lost, shutting down, connection killed (twice), closed for being idle.
_DEAD = (2006, 2013, 1053, 1927, 3169, 4031)
_OPTION_PREVENTS_STATEMENT, _READ_ONLY_MODE = 1290, 1836
_CAN_SEE_HANGUP = hasattr(select, "POLLRDHUP")


class AsyncmyConnector(LockConnector[asyncmy.Connection]):
    """MySQL and MariaDB through asyncmy. `connect_args` are those of `asyncmy.connect`."""

    proxies = PROXIES
    released_error = ConnectionReleased

    def __init__(self, url: object) -> None:
        self._server = Server(url)
        self._failover = Failover()
        self.stall_probe = self._probe = AsyncmyProbe(self._log_in)
        # Whether new connections find a baseline, whatever `reset` is. None until the first read.
        self._resets_reads: bool | None = None
        self.pool_options = self._server.pool_options

    def configure(self, config: Config) -> None:
        if config.pgbouncer:
            raise ConfigError("pgbouncer is for PostgreSQL, and this pool is for MySQL")
        settings = parse_settings(config.settings or {})
        super().configure(config)
        self._settings = settings

    async def connect(self, **arguments: Any) -> asyncmy.Connection:
        conn = await self._log_in(arguments)
        try:
            await self._probe.identify(conn)
            await session_of(conn).start(self._settings, self.on_disconnect)
        except BaseException:
            private.abort(conn)
            raise
        return cast(asyncmy.Connection, conn)

    async def _log_in(self, arguments: Mapping[str, Any]) -> private.Connection:
        conn = await self._server.connect(arguments)
        try:
            Session(conn, Canceller(conn, self._connect_again, self.config.cleanup_timeout))
        except BaseException:
            private.abort(conn)
            raise
        return conn

    async def _connect_again(self) -> private.Connection:
        return await self._server.connect(await self.config.connect_arguments())

    async def set_baseline(self, conn: asyncmy.Connection) -> None:
        session = session_of(conn)
        sql_sent = private.take_recorded_sql(session.conn)
        await session.catch_up()
        await conn.commit()  # with autocommit off, the first rollback would take init with it
        session.write_access = self._failover.watch(is_writable=not await _is_read_only(session))
        status, state = session.conn.server_status, None
        is_for_reads = self.config.reset != "session"
        if self._resets_reads or not is_for_reads:
            ran_init = self.config.init is not None or private.has_init_command(session.conn)
            # A KILL QUERY that falls between two statements of a command ends it with no reply.
            may_prefix = self.config.pipelining and self.config.stall_timeout is not None
            try:
                if is_for_reads and await reads.has_prepared_statements(session.conn):
                    raise ConfigError("init left a prepared statement")
                state = await baseline.find_baseline(
                    session.conn, self._settings, sql_sent, ran_init, may_prefix
                )
            except (ConfigError, errors.Error) as error:
                if not is_for_reads or private.is_closed(session.conn):
                    raise
                self._resets_reads = False
                raise ConnectionError(
                    f"each read will close its connection, as the session cannot be reset: {error}"
                ) from error
        await session.mark_baseline(state, status, is_for_reads)

    async def close(self, conn: asyncmy.Connection) -> None:
        session = session_of(conn)
        try:
            if session.is_busy:
                private.abort(session.conn)  # the borrower's call fails at once
                await session.canceller.kill("CONNECTION")
            else:
                await session.canceller.wait()
                # asyncmy's own close returns while the server still counts the connection.
                if not private.is_closed(session.conn):
                    private.open_transport(session.conn).write(baseline.packet(COM_QUIT))
                while not private.is_closed(session.conn):
                    await private.wait_for_input(session.conn)
        finally:
            session.abort()

    def abort(self, conn: asyncmy.Connection) -> None:
        session_of(conn).abort()

    async def ping(self, conn: asyncmy.Connection) -> None:
        session = session_of(conn)
        await session.catch_up()
        if self.config.ping_query:
            await session.conn.query(self.config.ping_query)
            await session.rollback()
        if await _is_read_only(session) and session.write_access.is_expected:
            raise Demoted
        if self.needs_ping(conn):  # it was closed right behind its answer
            await session.conn.ping(False)

    def is_closed(self, conn: asyncmy.Connection) -> bool:
        session = session_of(conn)
        return private.is_closed(session.conn) or has_hung_up(session.fileno)

    def needs_ping(self, conn: asyncmy.Connection) -> bool:
        session = session_of(conn)
        if private.is_closed(session.conn):
            return True
        if session.reset.is_pending:
            return has_hung_up(session.fileno)
        # A server that hangs up may say why first.
        return private.has_unread_input(session.conn) or has_input(session.fileno)

    def try_reset(self, conn: asyncmy.Connection, whole_session: bool) -> bool:
        session = session_of(conn)
        if session.needs_cleanup or not session.is_at_rest:
            return False
        status = session.conn.server_status
        if not (whole_session or session.reset.is_pending):  # as it is after a read
            is_changed = (status ^ session.clean_status) & (IN_TRANSACTION | AUTOCOMMIT)
            return not (is_changed or session.has_backlog)
        if status & IN_TRANSACTION or not self._can_defer(session):
            return False  # a rollback may take long, so it is awaited under a deadline
        try:
            session.send_reset()
        except errors.OperationalError:  # it is closed, which the awaited reset will report
            return False
        return True

    def _can_defer(self, session: Session) -> bool:
        """Tell whether the next borrower may be left to read the replies to a reset."""
        state = session.read_baseline
        return self.config.pipelining and _CAN_SEE_HANGUP and bool(state and state.has_database)

    def in_transaction(self, conn: asyncmy.Connection) -> bool:
        return session_of(conn).in_transaction()

    async def has_uncommitted_writes(self, conn: asyncmy.Connection) -> bool:
        return await session_of(conn).has_uncommitted_writes()

    async def rollback(self, conn: asyncmy.Connection) -> None:
        session = session_of(conn)
        await session.stop_work()
        if self.config.reset == "session":  # which rolls back as well, and gets out of XA too
            return
        if not session.is_reading:
            await session.restore_without_reset()
        elif session.read_baseline is not None:
            session.send_reset()
            await session.catch_up()

    def should_replace(self, conn: asyncmy.Connection) -> bool:
        session = session_of(conn)
        return session.is_reading and session.read_baseline is None

    async def reset(self, conn: asyncmy.Connection) -> None:
        session = session_of(conn)
        if session.baseline is None:
            raise RuntimeError('this connection was made before reset became "session"')
        must_wait = session.in_transaction() or not self._can_defer(session)
        session.send_reset()
        if must_wait:
            await session.catch_up()

    def classify(self, conn: asyncmy.Connection, error: BaseException) -> Fault:
        session, code = session_of(conn), error_code(error)
        if isinstance(error, Demoted):
            return Fault.FAILOVER
        # The server hangs up on a statement that is too long, and would on any other connection.
        if session.canceller.is_closing or code == NET_PACKET_TOO_LARGE:
            return Fault.INTERRUPTED
        if code in _DEAD or private.is_closed(session.conn):
            return Fault.DEAD
        if isinstance(error, errors.InternalError) and code is None:  # packets are out of order
            return Fault.INTERRUPTED
        is_refused_write = code == _READ_ONLY_MODE or (
            code == _OPTION_PREVENTS_STATEMENT and re.search("read.only", str(error))
        )
        if is_refused_write and session.write_access.note_refused_write():
            return Fault.FAILOVER
        return Fault.NONE

    async def begin(
        self,
        conn: asyncmy.Connection,
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
    ) -> None:
        session = session_of(conn)
        if session.in_transaction():
            await self.commit(conn)  # what the setup hook began
        await session.run(_begin(session, readonly, isolation, settings), is_query=True)

    async def commit(self, conn: asyncmy.Connection) -> None:
        session = session_of(conn)
        await session.run(session.commit())

    def watch_commits(self, conn: asyncmy.Connection) -> Callable[[], bool]:
        return CommitWatch(session_of(conn)).end

    async def execute_in_transaction(self, conn: asyncmy.Connection, sql: str) -> None:
        session = session_of(conn)
        await session.run(session.conn.query(sql))

    async def execute(self, conn: asyncmy.Connection, sql: str, args: Sequence[Any]) -> Any:
        session = session_of(conn)
        count, _ = await session.run(_statement(session, Cursor, sql, args), is_query=True)
        return count

    async def executemany(self, conn: asyncmy.Connection, sql: str, rows: Iterable[Any]) -> None:
        session, rows = session_of(conn), list(rows)
        if session.conn.server_status & AUTOCOMMIT:
            await self.begin(conn, False, None, None)
        await session.run(conn.cursor(Cursor).executemany(sql, rows), is_query=True)
        await self.commit(conn)

    async def fetch(self, conn: asyncmy.Connection, sql: str, args: Sequence[Any]) -> list[Any]:
        session = session_of(conn)
        _, rows = await session.run(_statement(session, None, sql, args), is_query=True)
        return list(rows)

    async def fetchrow(self, conn: asyncmy.Connection, sql: str, args: Sequence[Any]) -> Any:
        session = session_of(conn)
        _, rows = await session.run(_statement(session, None, sql, args), is_query=True)
        return rows[0] if rows else None

    async def fetchval(self, conn: asyncmy.Connection, sql: str, args: Sequence[Any]) -> Any:
        session = session_of(conn)
        _, rows = await session.run(_statement(session, Cursor, sql, args), is_query=True)
        return rows[0][0] if rows else None

    async def read(
        self,
        conn: asyncmy.Connection,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        settings: Mapping[str, Any] | None,
    ) -> Any:
        session, parsed = session_of(conn), parse_settings(settings or {})
        if self._resets_reads is None:
            self._resets_reads = True
        if session.in_transaction():
            await self.commit(conn)  # what the setup hook began
        kind = Cursor if method == "fetchval" else None
        statement = functools.partial(_statement, session, kind, sql, args)
        read = reads.read(session, statement, parsed)
        _, rows = await session.run(read, is_query=True)
        if method == "fetch":
            return list(rows)
        return (rows[0] if method == "fetchrow" else rows[0][0]) if rows else None

    async def heartbeat(self, conn: asyncmy.Connection) -> None:
        session_of(conn).write_access.note_refused_write()  # so that a read-only server fails
        await self.ping(conn)

    async def prepare_for_locks(
        self, conn: asyncmy.Connection, timeout: float
    ) -> Callable[[asyncmy.Connection], Awaitable[object]]:
        canceller = session_of(conn).canceller
        return lambda _: canceller.kill("CONNECTION")

    async def try_lock(self, conn: asyncmy.Connection, key: int) -> bool:
        session = session_of(conn)
        if session.write_access.is_on_old_primary:
            return False
        sql = f"SELECT GET_LOCK({_lock_name(key)}, 0)"
        return await session.run(baseline.fetch(session.conn, sql)) == [["1"]]

    async def unlock(self, conn: asyncmy.Connection, key: int) -> None:
        session = session_of(conn)
        await session.run(session.conn.query(f"DO RELEASE_LOCK({_lock_name(key)})"))


def _lock_name(key: int) -> str:
    # The server has one set of names for all its databases, each of at most 64 characters.
    return f"SHA2(CONVERT(CONCAT_WS(':', HEX(DATABASE()), '{key:d}') USING ascii), 256)"


async def _is_read_only(session: Session) -> bool:
    # As text, since MariaDB 12 has several kinds of read-only, which all count as the number 0.
    sql = "SELECT CONCAT(@@global.read_only), CONCAT(@@global.innodb_read_only)"
    [switches] = await baseline.fetch(session.conn, sql)
    return any(switch not in ("0", "OFF") for switch in switches)


async def _begin(
    session: Session, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
) -> None:
    conn = session.conn
    if settings:
        await session.change_settings(parse_settings(settings))
    if isolation:
        await conn.query(f"SET TRANSACTION ISOLATION LEVEL {isolation.replace('_', ' ')}")
    await conn.query("START TRANSACTION READ ONLY" if readonly else "START TRANSACTION")


async def _statement(
    session: Session, cursor_class: type | None, sql: str, args: Sequence[Any]
) -> tuple[int, Any]:
    """Run and commit a statement, and return its row count and rows."""
    cursor = session.conn.cursor(cursor_class)
    by_name = len(args) == 1 and isinstance(args[0], Mapping)
    session.is_streaming = is_unbuffered = isinstance(cursor, SSCursor)
    try:
        count = await cursor.execute(sql, dict(args[0]) if by_name else args or None)
        rows = await cursor.fetchall() if cursor.description else ()
        await cursor.close()  # which raises if a later statement in `sql` failed
    finally:
        session.is_streaming = False
    if (is_unbuffered or session.conn.server_status & IN_TRANSACTION) and not session.is_reading:
        await session.commit()
    return count, rows
