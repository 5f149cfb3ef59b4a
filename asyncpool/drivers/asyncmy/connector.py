"""The connector for MySQL and MariaDB on asyncmy."""

from __future__ import annotations

import contextlib
import functools
import re
import select
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import asyncmy
from asyncmy import errors
from asyncmy.cursors import Cursor, SSCursor

from asyncpool.base.config import Config
from asyncpool.base.connector import Fault, SqlConnector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.asyncmy import baseline
from asyncpool.drivers.asyncmy.dialer import Dialer
from asyncpool.drivers.asyncmy.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.asyncmy.reset import Reset, bare_reset
from asyncpool.drivers.asyncmy.session import AUTOCOMMIT, IN_TRANSACTION, Session
from asyncpool.drivers.failover import Demoted, Failover
from asyncpool.drivers.sockets import has_input

# Server gone, connection lost, shutting down, connection killed (twice), closed for being idle.
_DEAD = (2006, 2013, 1053, 1927, 3169, 4031)
_OPTION_PREVENTS_STATEMENT, _READ_ONLY_MODE = 1290, 1836
_READ_ONLY_QUERY = "SELECT @@global.read_only OR @@global.innodb_read_only" + baseline.ALL_ROWS
_CAN_SEE_HANGUP = hasattr(select, "POLLRDHUP")
_TRACK_TRANSACTIONS = "SET SESSION session_track_transaction_info = 'STATE'"
# The server's report on a transaction: eight flags, of which the fifth is for a lock to write.
_find_transaction_state = re.compile(rb"\x05\x09\x08[TI_][r_][R_][w_]([W_])").search
# It reports only when a flag changes. UUID() sets one, but so does any LIMIT before it; reading a
# table that has no transactions sets another, and every user may read this one.
_AUDIT = "DO UUID(), (SELECT 1 FROM performance_schema.session_status LIMIT 0); ROLLBACK"
_WEAKER_AUDIT = "DO UUID(); ROLLBACK"


class AsyncmyConnector(SqlConnector[asyncmy.Connection]):
    """MySQL and MariaDB through asyncmy. `connect_args` are those of `asyncmy.connect`."""

    proxies = PROXIES
    released_error = ConnectionReleased

    def __init__(self, url: object) -> None:
        self._dialer = Dialer(url)
        self.pool_options = self._dialer.pool_options
        self._failover = Failover()

    def configure(self, config: Config) -> None:
        if config.pgbouncer:
            raise ConfigError("pgbouncer is for PostgreSQL, and this pool is for MySQL")
        settings = baseline.check_settings(config.settings or {})
        super().configure(config)
        self._settings = settings

    async def connect(self, **arguments: Any) -> Any:
        conn = await self._dialer.dial(arguments)
        session = Session(conn, self._dial_again, self.config.cleanup_timeout)
        try:
            await session.identify()
            with contextlib.suppress(errors.Error):  # without it, `rows_written` is asked instead
                await conn.query(_TRACK_TRANSACTIONS)
            if self._settings:
                await conn.query(baseline.set_statement(self._settings))
        except BaseException:
            session.drop()
            raise
        return conn

    async def _dial_again(self) -> Any:
        return await self._dialer.dial(await self.config.connect_arguments())

    async def set_baseline(self, conn: Any) -> None:
        session: Session = conn.session
        await conn.commit()  # with autocommit off, the first rollback would take init with it
        session.born_writable = not await _is_read_only(session)
        session.write_access = self._failover.watch(is_writable=session.born_writable)
        if self.config.reset != "session":
            session.mark_baseline(None)
            return
        ran_init = self.config.init is not None or conn._init_command is not None
        wipe = functools.partial(bare_reset, conn)
        state = await baseline.survey(session.fetch, wipe, self._settings, ran_init)
        await conn.query(baseline.set_statement(state.variables))
        session.mark_baseline(state)
        await self.reset(conn)
        await session.prepare()

    async def close(self, conn: Any) -> None:
        session: Session = conn.session
        try:
            if session.is_busy:
                await session.kill("CONNECTION")
            else:
                await session.settled()
                await conn.ensure_closed()
        finally:
            session.drop()

    def abort(self, conn: Any) -> None:
        conn.session.drop()

    async def ping(self, conn: Any) -> None:
        session: Session = conn.session
        await session.prepare()
        if self.config.ping_query:
            await conn.query(self.config.ping_query)
            await session.rollback()
        if await _is_read_only(session) and session.born_writable:
            raise Demoted("the server has turned read-only")

    def needs_ping(self, conn: Any) -> bool:
        session: Session = conn.session
        if conn._stream_broken:
            return True
        if session.reset is not None and session.reset.replies_owed:
            return _has_hung_up(session.fileno)
        # A server that hangs up may say why first.
        return conn._proto.length > conn._proto.pos or has_input(session.fileno)

    def try_reset(self, conn: Any, whole_session: bool) -> bool:
        session: Session = conn.session
        if session.needs_care or not session.is_at_rest:
            return False
        if not whole_session:
            return not (conn.server_status ^ session.clean_status) & (IN_TRANSACTION | AUTOCOMMIT)
        reset = session.reset
        if conn.server_status & IN_TRANSACTION or reset is None or not self._can_defer(reset):
            return False  # a rollback may take long, so it is awaited under a deadline
        session.send_reset(reset)
        return True

    def _can_defer(self, reset: Reset) -> bool:
        """Tell whether the next borrower may be left to read the replies to a reset."""
        return self.config.pipelining and reset.always_works and _CAN_SEE_HANGUP

    def in_transaction(self, conn: Any) -> bool:
        session: Session = conn.session
        if conn.server_status & IN_TRANSACTION or session.lost_at is not None:
            return True
        if not conn._connected:
            return False
        return session.status_in_doubt or session.is_busy or not session.is_at_rest

    async def has_uncommitted_writes(self, conn: Any) -> bool:
        session: Session = conn.session
        had_work = session.may_have_work or not session.is_at_rest
        await session.drain()
        if session.lost_at is not None and await session.has_lost_work():
            return True
        if not had_work:
            return False  # the one statement that may have begun a transaction failed
        try:
            await conn.query(_AUDIT)
        except errors.Error:  # that table is out of reach, as it is under LOCK TABLES
            await conn.query(_WEAKER_AUDIT)
        state = _find_transaction_state(conn._result.message or b"")
        was_open = conn.server_status & IN_TRANSACTION
        await conn.next_result()
        session.status_in_doubt = False
        if not was_open or (state and state[1] == b"_"):
            return False
        before, session.rows_written = (
            session.rows_written,
            await baseline.rows_written(session.fetch),
        )
        return session.rows_written is None or session.rows_written != before

    async def rollback(self, conn: Any) -> None:
        session: Session = conn.session
        await session.drain()
        if self.config.reset == "session":
            return  # the reset rolls back as well, and gets out of XA too
        if self.in_transaction(conn):
            await session.rollback()
        if session.needs_care:
            charset = conn._charset
            session.restore_client()
            if conn._charset != charset:
                await conn.set_charset(conn._charset)
        if (conn.server_status ^ session.clean_status) & AUTOCOMMIT:
            await conn.autocommit(bool(session.clean_status & AUTOCOMMIT))
        if session.undo_settings:
            await conn.query(session.undo_settings)
        while session.statements:
            await session.statements.pop().close()
        session.forget_lease()

    async def reset(self, conn: Any) -> None:
        session: Session = conn.session
        if session.reset is None:
            raise RuntimeError('this connection was made before reset became "session"')
        must_wait = self.in_transaction(conn) or not self._can_defer(session.reset)
        session.send_reset(session.reset)
        if must_wait:
            await session.prepare()

    def classify(self, conn: Any, error: BaseException) -> Fault:
        session: Session = conn.session
        if isinstance(error, Demoted):
            return Fault.FAILOVER
        if session.is_given_up:
            return Fault.INTERRUPTED
        code = error.args[0] if isinstance(error, errors.Error) and error.args else None
        if code in _DEAD or conn._stream_broken:
            return Fault.DEAD
        is_out_of_step = isinstance(error, errors.InternalError) and not isinstance(code, int)
        if is_out_of_step or (conn._expected_local_infile and not isinstance(error, Exception)):
            return Fault.INTERRUPTED
        is_refused_write = code == _READ_ONLY_MODE or (
            code == _OPTION_PREVENTS_STATEMENT and re.search("read.only", str(error))
        )
        is_failover = is_refused_write and session.write_access.note_refused_write()
        return Fault.FAILOVER if is_failover else Fault.NONE

    async def begin(
        self, conn: Any, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        variables = baseline.check_settings(settings or {})
        await conn.session.perform(_begin(conn.session, readonly, isolation, variables))

    async def commit(self, conn: Any) -> None:
        await conn.session.perform(conn.session.commit())

    async def execute(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        count, _ = await conn.session.perform(_statement(conn, conn.cursor(Cursor), sql, args))
        return count

    async def executemany(self, conn: Any, sql: str, rows: Iterable[Any]) -> None:
        rows = list(rows)
        if conn.server_status & AUTOCOMMIT:
            await self.begin(conn, False, None, None)
        await conn.session.perform(conn.cursor(Cursor).executemany(sql, rows))
        await self.commit(conn)

    async def fetch(self, conn: Any, sql: str, args: Sequence[Any]) -> list[Any]:
        _, rows = await conn.session.perform(_statement(conn, conn.cursor(), sql, args))
        return list(rows)

    async def fetchrow(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        _, rows = await conn.session.perform(_statement(conn, conn.cursor(), sql, args))
        return rows[0] if rows else None

    async def fetchval(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        _, rows = await conn.session.perform(_statement(conn, conn.cursor(Cursor), sql, args))
        return rows[0][0] if rows else None


def _has_hung_up(fileno: int) -> bool:
    """Tell whether the server has closed the socket, even behind input that is still unread."""
    poller = select.poll()
    poller.register(fileno, select.POLLRDHUP)
    return bool(poller.poll(0))


async def _is_read_only(session: Session) -> bool:
    [[answer]], _ = await session.fetch(_READ_ONLY_QUERY)
    return bool(answer == "1")


async def _begin(
    session: Session, readonly: bool, isolation: str | None, variables: Mapping[str, str]
) -> None:
    conn = session.conn
    if conn.server_status & IN_TRANSACTION:
        await session.commit()  # what the setup hook began
    if variables:
        # MySQL has no SET LOCAL.
        usual = await baseline.read_variables(session.fetch, variables)
        session.undo_settings, session.needs_care = baseline.set_statement(usual), True
        await conn.query(baseline.set_statement(variables))
    if isolation:
        session.needs_care = session.status_in_doubt = True
        await conn.query(f"SET TRANSACTION ISOLATION LEVEL {isolation.replace('_', ' ')}")
    await conn.query("START TRANSACTION READ ONLY" if readonly else "START TRANSACTION")


async def _statement(conn: Any, cursor: Any, sql: str, args: Sequence[Any]) -> tuple[int, Any]:
    """Run and commit a statement, and return its row count and rows."""
    session: Session = conn.session
    by_name = len(args) == 1 and isinstance(args[0], Mapping)
    session.is_streaming = is_unbuffered = isinstance(cursor, SSCursor)
    try:
        count = await cursor.execute(sql, dict(args[0]) if by_name else args or None)
        rows = await cursor.fetchall() if cursor.description else ()
        await cursor.close()  # which raises if a later statement in `sql` failed
    finally:
        session.is_streaming = False
    if is_unbuffered or conn.server_status & IN_TRANSACTION:
        await session.commit()
    return count, rows
