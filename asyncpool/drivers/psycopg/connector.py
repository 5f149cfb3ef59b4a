"""The connector for PostgreSQL on psycopg 3."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import psycopg
from psycopg.rows import AsyncRowFactory, TupleRow, tuple_row

from asyncpool.base.batch import FetchMethod
from asyncpool.base.config import Config
from asyncpool.base.connector import Fault
from asyncpool.base.errors import ConfigError
from asyncpool.drivers import postgres
from asyncpool.drivers.postgres.connector import PostgresConnector
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, Effect, Effects, Plans
from asyncpool.drivers.psycopg import private, reads
from asyncpool.drivers.psycopg.connect import ConnectionFactory
from asyncpool.drivers.psycopg.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.psycopg.session import PooledConnection, Session
from asyncpool.drivers.psycopg.stalls import PsycopgProbe
from asyncpool.drivers.psycopg.waiter import ABORTED, BROKEN, IDLE, IN_TRANSACTION
from asyncpool.drivers.sockets import has_hung_up, has_input, wait_for_hang_up

Connection = psycopg.AsyncConnection[TupleRow]

_logger = logging.getLogger("asyncpool")

# A write to a foreign table gives the transaction no id, and shows only as a lock. Asking for that
# costs more than the rest of a reset, so it is done only where there are such tables.
_FOREIGN_TABLES = "SELECT FROM pg_catalog.pg_foreign_table"
_WRITES_WITH_FOREIGN_TABLES = (
    f"{postgres.WRITES_QUERY} UNION ALL {_FOREIGN_TABLES} WHERE ftrelid IN ("
    "SELECT relation FROM pg_catalog.pg_lock_status() "
    "WHERE pid = pg_catalog.pg_backend_pid() AND mode = 'RowExclusiveLock')"
)


class PsycopgConnector(PostgresConnector[Connection, Session]):
    """PostgreSQL through psycopg 3. `connect_args` are those of `connection_class.connect`."""

    proxies = PROXIES
    released_error = ConnectionReleased
    #: Whether the session reset leaves advisory locks held, as psycopg_pool does.
    keeps_advisory_locks = False

    def __init__(
        self, url: object, *, connection_class: type[private.Connection] = psycopg.AsyncConnection
    ) -> None:
        super().__init__()
        self._factory = ConnectionFactory(url, connection_class=connection_class)
        self.pool_options = self._factory.pool_options
        self._host_count = 1
        self._effects = Effects()
        self.stall_probe = PsycopgProbe(self._session, self.log_in)
        self._is_own_class = connection_class is not psycopg.AsyncConnection
        self._is_libpq_used = False

    def _connect_arguments(
        self, config: Config, given: Mapping[str, Any], *, transaction_mode: bool
    ) -> Mapping[str, Any]:
        self._host_count = self._factory.host_count(given)
        if not transaction_mode:
            return given
        threshold = given.get("prepare_threshold", self._factory.prepare_threshold)
        if threshold is not None and config.pgbouncer:
            raise ConfigError(
                "prepare_threshold must be None with pgbouncer=True, as a prepared statement "
                "stays behind in one server session"
            )
        return {**given, "prepare_threshold": threshold}

    def host_count(self) -> int:
        return self._host_count

    async def _open(self, arguments: Mapping[str, Any]) -> Connection:
        conn = await self._factory.connect(arguments, self.config.connect_timeout)
        return Session(conn, self.config.cleanup_timeout, self._on_libpq_use).conn

    def _on_libpq_use(self) -> None:
        if not self._is_libpq_used:
            self._is_libpq_used = True
            message = "%s: each reset now takes a round trip, as a borrower has called libpq itself"
            _logger.info(message, self.config.name)
            for session in self._sessions:
                session.prefix.is_allowed = False

    def _why_not_pipelined(self, session: Session) -> str | None:
        if self._is_libpq_used:
            return "a borrower has called libpq itself"
        if self._is_own_class:
            return "a connection class of your own can call libpq unseen"
        if not psycopg.capabilities.has_pipeline():
            return "libpq is older than version 14"
        return super()._why_not_pipelined(session)

    def _session(self, conn: Connection) -> Session:
        pooled: PooledConnection = conn  # type: ignore[assignment]
        return pooled.session

    async def set_baseline(self, conn: Connection) -> None:
        session = self._session(conn)
        await conn.commit()  # psycopg begins a transaction unasked, which would take init with it
        await super().set_baseline(conn)
        if session.is_own_postgres_session:
            session.statements.plans = await Plans.start(self._effects, session.fetch)
        if session.other_server is None:
            with contextlib.suppress(psycopg.errors.InsufficientPrivilege):
                if await session.fetch(f"{_FOREIGN_TABLES} LIMIT 1"):
                    session.writes_query = _WRITES_WITH_FOREIGN_TABLES
        if self._why_not_pipelined(session) is None:
            session.prefix.allow()
        session.mark_baseline(unlock=not self.keeps_advisory_locks)

    async def close(self, conn: Connection) -> None:
        try:
            await self._session(conn).conn.stop_statement()  # or the server would run on with it
            async with contextlib.nullcontext() if conn.closed else wait_for_hang_up(conn.fileno()):
                await conn.close()
        finally:
            self.abort(conn)

    async def ping(self, conn: Connection) -> None:
        session = self._session(conn)
        session.waiter.raise_if_closed()
        await super().ping(conn)
        session.waiter.raise_if_closed()  # the server's goodbye may be right behind its reply
        if self.is_closed(conn):
            raise psycopg.OperationalError("the server closed the connection")

    def is_closed(self, conn: Connection) -> bool:
        return conn.closed or has_hung_up(conn.fileno())

    def needs_ping(self, conn: Connection) -> bool:
        return bool(conn.closed or self._session(conn).waiter.fatal_error()) or has_input(
            conn.fileno()
        )

    def _resets_session(self, session: Session) -> bool:
        return self.config.reset == "session" and session.is_own_postgres_session

    def try_reset(self, conn: Connection, whole_session: bool) -> bool:
        session = self._session(conn)
        resets = whole_session and session.pooler != "transaction"
        if resets and not session.prefix.is_allowed:
            return False
        if (
            conn.pgconn.transaction_status != IDLE
            or session.is_busy
            or session.waiter.fatal_error()
        ):
            return False
        self._end_lease(session)
        return not resets or session.try_defer_reset()

    def flush(self, conn: Connection) -> None:
        self._session(conn).prefix.flush()

    def _end_lease(self, session: Session) -> None:
        statements, session.prefix.opening = session.statements, ()
        statements.end_lease()
        if session.is_altered and session.restore_client() > 0:
            message = "%s: a connection was released with a notify handler, which has been removed"
            _logger.warning(message, self.config.name)
        elif statements.is_listening and self._resets_session(session):
            message = "%s: a connection was released after LISTEN, which ends it. Use pool.listen()"
            _logger.warning(message, self.config.name)
        statements.is_listening = False

    def in_transaction(self, conn: Connection) -> bool:
        session = self._session(conn)
        status = session.status
        return session.may_have_written if status == BROKEN else status != IDLE

    async def has_uncommitted_writes(self, conn: Connection) -> bool:
        session = self._session(conn)
        if session.blocks:  # ending those will roll back, so ask first
            return await session.has_written()
        if session.is_busy:
            try:
                async with asyncio.timeout(self.config.cleanup_timeout / 2):
                    await session.end_operations()
            except TimeoutError:  # an abandoned stream can have many rows on their way
                return session.may_have_written
        status = conn.pgconn.transaction_status
        if status != IN_TRANSACTION:
            # An aborted transaction answers no questions, but may have failed at its first step.
            return status == ABORTED and session.may_have_written
        if session.statements.has_work:
            return True
        results = await self._roll_back(session, f"{session.writes_query}; ROLLBACK")
        return bool(results[0].ntuples)

    async def rollback(self, conn: Connection) -> None:
        session = self._session(conn)
        rollback = session.take_rollback()
        if session.is_reset and not session.is_altered:  # by `has_uncommitted_writes`
            return
        if session.is_busy:
            await session.end_operations()
        session.waiter.raise_if_closed()
        if conn.pgconn.transaction_status != IDLE or rollback != "ROLLBACK":
            await self._roll_back(session, rollback)
        else:
            self._end_lease(session)

    async def _roll_back(self, session: Session, sql: str) -> list[psycopg.pq.abc.PGresult]:
        """The reset goes in the same message, which is sent even if the loop then stops."""
        self._end_lease(session)
        if self._resets_session(session):
            return await session.await_reset(f"{sql}; ")
        session.statements.note(Effect.END)
        return await session.run(sql)

    def should_replace(self, conn: Connection) -> bool:
        plans = self._session(conn).statements.plans
        is_slow = plans is not None and plans.checks_left <= 0
        return is_slow and self.config.reset == "session" and not self.keeps_advisory_locks

    async def _reset_to_baseline(self, conn: Connection) -> None:
        session = self._session(conn)
        if not session.is_reset:
            await session.await_reset()
        session.is_reset = False
        session.waiter.raise_if_closed()

    def classify(self, conn: Connection, error: BaseException) -> Fault:
        session = self._session(conn)
        if self.is_closed(conn) or error is session.waiter.fatal_error():
            return Fault.DEAD
        if isinstance(error, psycopg.Error):
            if error.sqlstate == postgres.UNKNOWN_PREPARED_STATEMENT:
                session.clear_statement_cache()
            elif error.diag.source_function == "RevalidateCachedQuery":  # a table has changed shape
                for sibling in self._sessions:
                    sibling.statements.expire()
        return super().classify(conn, error)

    async def begin(
        self,
        conn: Connection,
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
        deferrable: bool = False,
    ) -> None:
        session = self._session(conn)
        sql, values = postgres.local_settings(settings) if settings else ("", [])
        if session.status != IDLE:
            await conn.commit()  # what the setup hook, or the borrower, began
        opening = [private.begin_statement(conn)]
        if readonly or isolation or deferrable:
            modes = postgres.transaction_modes(readonly, isolation, deferrable)
            opening.append(f"SET TRANSACTION {modes}")
        plans = session.statements.plans
        if settings and plans is not None and plans.begin(postgres.setting_texts(settings)):
            opening.append(DISCARD_PLANS)
        if not session.prefix.is_allowed:
            await session.run("; ".join(opening))
            if settings:
                await session.run(sql, values)
            return
        session.waiter.raise_if_closed()
        last = [(sql.encode(), session.encode(values))] if settings else []
        session.prefix.opening = [*((text.encode(), None) for text in opening), *last]
        if settings or isolation or opening[0] != "BEGIN":  # which the server may refuse
            await session.catch_up()

    async def commit(self, conn: Connection) -> None:
        await conn.commit()

    def watch_commits(self, conn: Connection) -> Callable[[], bool]:
        statements = self._session(conn).statements
        before = statements.commits_sent
        return lambda: statements.commits_sent != before

    async def execute_in_transaction(self, conn: Connection, sql: str) -> None:
        await conn.execute(sql.encode(), prepare=False)

    async def listen(
        self, conn: Connection, channel: str, deliver: Callable[[str, str], None]
    ) -> Callable[[Connection], Awaitable[object]]:
        session, name = self._session(conn), postgres.identifier(channel)

        def on_notification(note: psycopg.pq.PGnotify) -> None:
            encoding = conn.info.encoding
            deliver(note.relname.decode(encoding), note.extra.decode(encoding, "replace"))

        async def unlisten(_: Connection) -> None:
            if channel not in session.baseline.channels:
                await session.run(f"UNLISTEN {name}")

        await session.catch_up()
        session.alter()
        session.pgconn.notify_handler = on_notification
        await session.run(f"LISTEN {name}")
        return unlisten

    async def wait_until_closed(self, conn: Connection) -> None:
        await self._session(conn).read_until_closed()

    async def _statement(
        self,
        conn: Connection,
        sql: Any,
        args: Sequence[Any],
        rows: AsyncRowFactory[Any] | None = None,
    ) -> psycopg.AsyncCursor[Any]:
        """Run and commit a statement, and return its cursor."""
        cursor = conn.cursor(row_factory=rows or conn.row_factory)
        was_autocommit = conn.autocommit
        # BEGIN and COMMIT would be two round trips for nothing, unless BEGIN carries a mode.
        private.set_autocommit(conn, was_autocommit or private.begin_statement(conn) == "BEGIN")
        try:
            await cursor.execute(sql, _parameters(args))
        finally:
            private.set_autocommit(conn, was_autocommit)
        if conn.pgconn.transaction_status != IDLE:
            await conn.commit()
        return cursor

    async def execute(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return (await self._statement(conn, sql, args)).rowcount

    async def executemany(self, conn: Connection, sql: str, rows: Iterable[Any]) -> None:
        await self.begin(conn, False, None, None)
        await conn.cursor().executemany(sql, rows)
        await conn.commit()

    async def fetch(self, conn: Connection, sql: str, args: Sequence[Any]) -> list[Any]:
        rows: list[Any] = await _result(await self._statement(conn, sql, args), "fetch")
        return rows

    async def fetchrow(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return await _result(await self._statement(conn, sql, args), "fetchrow")

    async def fetchval(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return await _result(await self._statement(conn, sql, args, tuple_row), "fetchval")

    async def read(
        self,
        conn: Connection,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        settings: Mapping[str, Any] | None,
    ) -> Any:
        texts = postgres.setting_texts(settings) if settings else {}
        cursor = conn.cursor(row_factory=tuple_row if method == "fetchval" else conn.row_factory)
        session, take = self._session(conn), functools.partial(_result, cursor, method)
        return await reads.read(session, self.config, cursor, sql, _parameters(args), texts, take)


def _parameters(args: Sequence[Any]) -> Any:
    return args[0] if len(args) == 1 and isinstance(args[0], Mapping) else args or None


async def _result(cursor: psycopg.AsyncCursor[Any], method: FetchMethod) -> Any:
    if cursor.rownumber is None:
        return [] if method == "fetch" else None
    if method == "fetch":
        return await cursor.fetchall()
    row = await cursor.fetchone()
    if method == "fetchrow":
        return row
    return row[0] if row else None
