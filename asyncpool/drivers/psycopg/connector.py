"""The connector for PostgreSQL on psycopg 3."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psycopg
from psycopg.rows import TupleRow, tuple_row

from asyncpool.base.config import Config
from asyncpool.base.connector import Fault, SqlConnector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers import postgres
from asyncpool.drivers.failover import Demoted, Failover
from asyncpool.drivers.psycopg.connect import ConnectionFactory
from asyncpool.drivers.psycopg.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.psycopg.link import ABORTED, BROKEN, IDLE, IN_TRANSACTION
from asyncpool.drivers.psycopg.session import AsyncConnection, Session
from asyncpool.drivers.sockets import has_input

_AUDIT = f"{postgres.WRITES_QUERY}; ROLLBACK; "


class PsycopgConnector(SqlConnector[psycopg.AsyncConnection[TupleRow]]):
    """PostgreSQL through psycopg 3. `connect_args` are those of `AsyncConnection.connect`."""

    proxies = PROXIES
    released_error = ConnectionReleased

    def __init__(self, url: object) -> None:
        self._factory = ConnectionFactory(url, connection_class=AsyncConnection)
        self.pool_options = self._factory.pool_options
        self._sessions: set[Session] = set()
        self._failover = Failover()
        self._host_count = 1

    def configure(self, config: Config) -> None:
        postgres.check_options(config)
        given = config.connect_args
        self._keywords(config, given if isinstance(given, Mapping) else {})
        super().configure(config)

    def _keywords(self, config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
        keywords = dict(given)
        self._host_count = self._factory.host_count(given)
        threshold = self._factory.prepare_threshold
        if config.pgbouncer and keywords.setdefault("prepare_threshold", threshold) is not None:
            raise ConfigError(
                "prepare_threshold must be None with pgbouncer=True, as a prepared statement "
                "stays behind in one server session"
            )
        return keywords

    def host_count(self) -> int:
        return self._host_count

    async def connect(self, **arguments: Any) -> Any:
        config = self.config
        arguments = self._keywords(config, arguments)
        conn: Any = await self._factory.connect(arguments, config.connect_timeout)
        session = conn.session
        session.link.patience = config.cleanup_timeout
        try:
            if config.settings:
                await session.run(postgres.settings_statement(config.settings))
        except BaseException:
            session.link.drop()
            raise
        self._sessions.add(session)
        if config.init is not None:
            session.record_statements()
        return conn

    async def set_baseline(self, conn: Any) -> None:
        session: Session = conn.session
        config = self.config
        await conn.commit()  # psycopg begins a transaction unasked, which would take init with it
        if config.pgbouncer:
            session.mark_baseline(postgres.Baseline(0, {}))
        else:
            texts = None if config.init is None else session.init_texts
            session.mark_baseline(await postgres.survey(session.fetch, config.settings, texts))
        session.born_writable = not session.is_read_only
        session.write_access = self._failover.watch(is_writable=session.born_writable)

    async def close(self, conn: Any) -> None:
        try:
            await conn._try_cancel()  # or the server would run on with it
        finally:
            self.abort(conn)

    def abort(self, conn: Any) -> None:
        self._sessions.discard(conn.session)
        conn.session.link.drop()

    async def ping(self, conn: Any) -> None:
        if error := conn.session.last_words():
            raise error
        await conn.session.run(self.config.ping_query or "SELECT 1")
        self._check_write_access(conn.session)

    def needs_ping(self, conn: Any) -> bool:
        session: Session = conn.session
        return bool(conn.closed or session.last_words()) or has_input(session.link.fileno)

    def try_reset(self, conn: Any, whole_session: bool) -> bool:
        session: Session = conn.session
        if whole_session or conn.pgconn.transaction_status != IDLE or not session.is_at_rest:
            return False
        if conn._num_transactions or conn._tpc or session.last_words():
            return False
        if session.is_altered:
            session.restore_client()
        return True

    def in_transaction(self, conn: Any) -> bool:
        status = conn.pgconn.transaction_status
        return bool(conn.session.link.had_work if status == BROKEN else status != IDLE)

    async def has_uncommitted_writes(self, conn: Any) -> bool:
        session: Session = conn.session
        if session.blocks:  # ending those will roll back, so ask first if that can be done
            can_ask = conn.pgconn.transaction_status == IN_TRANSACTION and not conn._pipeline
            return not can_ask or bool(await session.fetch(postgres.WRITES_QUERY))
        if not session.is_at_rest:
            try:
                async with asyncio.timeout(self.config.cleanup_timeout / 2):
                    await session.come_to_rest()
            except TimeoutError:  # an abandoned stream can have many rows on their way
                return session.link.had_work
        status = conn.pgconn.transaction_status
        if status != IN_TRANSACTION:
            # An aborted transaction answers no questions, but may have failed at its first step.
            return bool(status == ABORTED and session.link.had_work)
        if session.is_altered:
            session.restore_client()
        if self.config.reset == "session":
            results = await session.reset(_AUDIT.encode())
            session.is_reset = True
        else:
            results = await session.run(_AUDIT)
        return bool(results[0].ntuples)

    async def rollback(self, conn: Any) -> None:
        session: Session = conn.session
        if not session.is_at_rest:
            await session.come_to_rest()
        if error := session.last_words():
            raise error
        conn._num_transactions, conn._tpc, conn._pipeline = 0, None, None
        if session.is_altered:
            session.restore_client()
        if conn.pgconn.transaction_status != IDLE:
            await session.run("ROLLBACK")

    async def reset(self, conn: Any) -> None:
        session: Session = conn.session
        is_reset, session.is_reset = session.is_reset, False
        if not is_reset:
            await session.reset()
        if error := session.last_words():
            raise error
        self._check_write_access(session)

    def _check_write_access(self, session: Session) -> None:
        refused, session.refused_write = session.refused_write, False
        if (session.born_writable or refused) and session.is_read_only:
            raise Demoted("the server has turned read-only")

    def classify(self, conn: Any, error: BaseException) -> Fault:
        session: Session = conn.session
        if isinstance(error, Demoted):
            return Fault.FAILOVER
        if conn.closed or error is session.last_words():
            return Fault.DEAD
        if not isinstance(error, psycopg.Error):
            return Fault.NONE
        if error.sqlstate == postgres.UNKNOWN_PREPARED_STATEMENT:
            session.forget_statements()
        elif error.diag.source_function == "RevalidateCachedQuery":  # a table has changed shape
            for sibling in self._sessions:
                sibling.forget_statements()
        elif (
            error.sqlstate == postgres.READ_ONLY_TRANSACTION
            and session.is_read_only
            and (session.write_access.note_refused_write())
        ):
            # The borrower may have asked for this. A clean session will tell.
            session.refused_write = True
            return Fault.SUSPECT
        return Fault.NONE

    async def begin(
        self, conn: Any, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        session: Session = conn.session
        sql, values = postgres.local_settings(settings) if settings else ("", [])
        if conn.pgconn.transaction_status != IDLE:
            await conn.commit()  # what the setup hook began
        opening = conn._get_tx_start_command().decode()
        if readonly or isolation:
            opening += f"; SET TRANSACTION {postgres.transaction_modes(readonly, isolation)}"
        await session.run(opening)
        if settings:
            await session.run(sql, values)

    async def commit(self, conn: Any) -> None:
        await conn.commit()

    async def _statement(self, conn: Any, sql: str, args: Sequence[Any], rows: Any = None) -> Any:
        """Run and commit a statement, and return its cursor."""
        cursor = conn.cursor(row_factory=rows)
        was_autocommit = conn._autocommit
        # BEGIN and COMMIT would be two round trips for nothing, unless BEGIN carries a mode.
        conn._autocommit |= conn._get_tx_start_command() == b"BEGIN"
        try:
            by_name = len(args) == 1 and isinstance(args[0], Mapping)
            await cursor.execute(sql, args[0] if by_name else args or None)
        finally:
            conn._autocommit = was_autocommit
        if conn.pgconn.transaction_status != IDLE:
            await conn.commit()
        return cursor

    async def execute(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        return (await self._statement(conn, sql, args)).rowcount

    async def executemany(self, conn: Any, sql: str, rows: Iterable[Any]) -> None:
        await self.begin(conn, False, None, None)
        await conn.cursor().executemany(sql, rows)
        await conn.commit()

    async def fetch(self, conn: Any, sql: str, args: Sequence[Any]) -> list[Any]:
        cursor = await self._statement(conn, sql, args)
        return [] if cursor.rownumber is None else await cursor.fetchall()

    async def fetchrow(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        cursor = await self._statement(conn, sql, args)
        return None if cursor.rownumber is None else await cursor.fetchone()

    async def fetchval(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        cursor = await self._statement(conn, sql, args, tuple_row)
        row = None if cursor.rownumber is None else await cursor.fetchone()
        return row[0] if row else None
