"""The connector for PostgreSQL on asyncpg."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

import asyncpg

from asyncpool.base.config import Config
from asyncpool.base.connector import Fault, SqlConnector
from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.drivers import postgres
from asyncpool.drivers.asyncpg.connect import ConnectionFactory
from asyncpool.drivers.asyncpg.connection import plain_execute
from asyncpool.drivers.asyncpg.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.asyncpg.session import LITERAL_SETTINGS, Session
from asyncpool.drivers.asyncpg.wire import Wire, statement
from asyncpool.drivers.failover import Demoted, Failover
from asyncpool.drivers.sockets import has_input

# The wire leans on asyncpg's internals and the server's ways. Others get the awaited reset.
_FAMILIAR_ASYNCPG = ("0.32.",)
_FAMILIAR_SERVERS = range(14, 19)
_LITERAL_SETTINGS = frozenset(map(str.lower, LITERAL_SETTINGS))


class AsyncpgConnector(SqlConnector["asyncpg.Connection[asyncpg.Record]"]):
    """PostgreSQL through asyncpg. `connect` replaces `asyncpg.connect`, and gets its keywords."""

    proxies = PROXIES
    released_error = ConnectionReleased

    def __init__(
        self, url: object, *, connect: Callable[..., Awaitable[Any]] | None = None
    ) -> None:
        self._factory = ConnectionFactory(url, connect=connect)
        self.pool_options = self._factory.pool_options
        self._sessions: set[Session] = set()
        self._failover = Failover()
        self._functions_prepare = False
        self._last_arguments: Mapping[str, Any] = {}

    def configure(self, config: Config) -> None:
        postgres.check_options(config)
        if isinstance(config.connect_args, Mapping):
            self._last_arguments = self._arguments(config, config.connect_args)
        else:
            self._arguments(config, {})
        super().configure(config)

    def _arguments(self, config: Config, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not config.pgbouncer:
            return given
        if given.get("statement_cache_size", self._factory.statement_cache_size):
            raise ConfigError(
                "statement_cache_size must be 0 with pgbouncer=True, as a prepared statement "
                "stays behind in one server session"
            )
        at_start = postgres.setting_texts(config.settings or {}) | given.get("server_settings", {})
        return {**given, "statement_cache_size": 0, "server_settings": at_start}

    def host_count(self) -> int:
        return self._factory.host_count(self._last_arguments)

    async def connect(self, **arguments: Any) -> Any:
        config = self.config
        self._last_arguments = arguments = dict(self._arguments(config, arguments))
        conn = await self._factory.connect(arguments, config.connect_timeout)
        try:
            session = Session(conn, self._sessions, config.cleanup_timeout)
            if config.settings and not config.pgbouncer:
                await session.run(postgres.settings_statement(config.settings))
        except BaseException:
            conn.terminate()
            raise
        self._sessions.add(session)
        if config.init is not None:
            conn.add_query_logger(session.note_query)
        return conn

    async def set_baseline(self, conn: Any) -> None:
        session: Session = conn.session
        config = self.config
        if self.in_transaction(conn):
            raise PoolError("the init hook left a transaction open")
        conn.remove_query_logger(session.note_query)
        await asyncio.sleep(0)  # asyncpg calls its loggers on the next turn of the loop
        if config.pgbouncer or not _is_real_postgres(conn):
            session.baseline = postgres.Baseline(0, {})
            settings = [postgres.settings_statement(config.settings)] if config.settings else []
            session.reset_sql = "\n".join((conn.get_reset_query(), *settings))
        else:
            texts = None if config.init is None else session.init_texts
            session.baseline = await postgres.survey(session.fetch, config.settings, texts)
            statements = session.baseline.reset_statements()
            session.reset_sql = "; ".join((postgres.BEGIN_RESET, *statements, "COMMIT"))
            if config.init is not None and config.reset == "session":
                await session.run(session.reset_sql)  # shows now if the baseline cannot be restored
            if config.pipelining and _can_pipeline(conn, session.baseline):
                wire = Wire(conn._protocol, conn._transport, statements, session.forget_statements)
                wire.install()
                session.tap = session.wire = wire
                session.plain_execute = plain_execute(conn)
                if config.reset == "session":
                    await self._ready_for_quick_resets(session, wire)
        session.init_texts = []
        session.mark_baseline()
        session.born_writable = not session.is_read_only
        session.write_access = self._failover.watch(is_writable=session.born_writable)

    async def _ready_for_quick_resets(self, session: Session, wire: Wire) -> None:
        # This prepares the reset's statements. While a borrower runs they must exist, as their
        # loss is the only sign of a DEALLOCATE ALL inside a function.
        wire.is_prepared = False
        wire.defer_reset()
        self._functions_prepare = await session.gives_row(postgres.PREPARING_FUNCTIONS_QUERY)
        wire.is_in_doubt = False

    async def close(self, conn: Any) -> None:
        try:
            await conn.close()
        finally:
            self.abort(conn)

    def abort(self, conn: Any) -> None:
        session: Session = conn.session
        self._sessions.discard(session)
        session.stop_timer()
        if session.wire is not None:
            session.wire.stop_timer()
        conn._aborted = conn._aborted or conn._loop.is_closed()
        with contextlib.suppress(asyncpg.InternalClientError):  # it objects if already cut off
            conn.terminate()

    async def ping(self, conn: Any) -> None:
        await conn.session.run(self.config.ping_query or "SELECT 1")
        self._check_write_access(conn.session)

    def needs_ping(self, conn: Any) -> bool:
        # The server may have hung up since the loop last looked.
        return conn.is_closed() or not conn.session.tap.is_quiet or has_input(conn.session.fileno)

    def try_reset(self, conn: Any, whole_session: bool) -> bool:
        session: Session = conn.session
        if session.has_listeners:
            session.drop_listeners()
        if session.has_own_literals:
            session.forget_own_literals()
        protocol, wire = conn._protocol, session.wire
        if session.needs_plain_reset or conn._top_xact is not None or protocol is None:
            return False
        if protocol._is_cancelling() or protocol.is_closed() or not session.tap.is_quiet:
            return False
        if whole_session:
            if wire is None:
                return False
            # asyncpg would encode the next borrower's arguments before hearing of the reset.
            wrong_encoding = session.server.get_text_codec() is not session.encoding
            if wrong_encoding or wire.is_in_doubt or self._functions_prepare or session.codecs:
                return False
            wire.defer_reset()
        return True

    async def rollback(self, conn: Any) -> None:
        session: Session = conn.session
        session.drop_listeners()
        session.forget_own_literals()
        conn._check_open()
        await conn._protocol._wait_for_cancellation()
        conn._check_open()
        session.stop_timer()
        is_open, conn._top_xact = conn.is_in_transaction(), None
        if is_open:
            await session.run("ROLLBACK")
        elif not session.tap.is_quiet:
            await session.run("SELECT 1")  # ends what an unfinished prepare began
        session.needs_plain_reset = False

    async def reset(self, conn: Any) -> None:
        session: Session = conn.session
        baseline = session.baseline
        if baseline.backend_pid:
            drift = baseline.prepared_drift_query(session.cached_statements())
            if await session.gives_row(f"{session.reset_sql}; {drift}") or session.named_statements:
                await session.restore_prepared()
        elif session.reset_sql:
            await session.run(session.reset_sql)
        if baseline.fixtures and await session.gives_row(baseline.fixtures_query()):
            raise RuntimeError("the borrower changed the locks, cursors or temp objects of init")
        await session.restore_codecs()
        if session.wire is not None and session.wire.is_in_doubt:
            await self._ready_for_quick_resets(session, session.wire)
        self._check_write_access(session)

    def _check_write_access(self, session: Session) -> None:
        refused, session.refused_write = session.refused_write, False
        if (session.born_writable or refused) and session.is_read_only:
            raise Demoted("the server has turned read-only")

    def in_transaction(self, conn: Any) -> bool:
        protocol = conn._protocol
        if conn._top_xact is not None:
            return protocol is None or conn.is_in_transaction()
        return protocol is not None and protocol.is_in_transaction()

    async def has_uncommitted_writes(self, conn: Any) -> bool:
        try:
            return bool(await conn.session.gives_row(postgres.WRITES_QUERY))
        except asyncpg.InFailedSQLTransactionError:
            return True

    def classify(self, conn: Any, error: BaseException) -> Fault:
        session: Session = conn.session
        if isinstance(error, Demoted):
            return Fault.FAILOVER
        if conn.is_closed():
            return Fault.DEAD
        if isinstance(error, asyncpg.InternalClientError):
            return Fault.INTERRUPTED
        state = getattr(error, "sqlstate", None)
        if state == postgres.UNKNOWN_PREPARED_STATEMENT:
            conn._drop_local_statement_cache()
        is_refused = state == postgres.READ_ONLY_TRANSACTION and session.is_read_only
        if is_refused and session.write_access.note_refused_write():
            # The borrower may have asked for this. A clean session will tell.
            session.refused_write = session.needs_plain_reset = True
            return Fault.SUSPECT
        return Fault.NONE

    async def begin(
        self, conn: Any, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        session: Session = conn.session
        sql, values = postgres.local_settings(settings) if settings else ("", [])
        # asyncpg's own object, so that conn.transaction() inside makes a savepoint.
        transaction = conn.transaction(isolation=isolation, readonly=readonly)
        wire = session.wire
        if wire is None or not wire.is_quiet or conn._protocol._is_cancelling():
            await transaction.start()
            if settings:
                await conn.execute(sql, *values)
            return
        opening = []
        if readonly or isolation:
            # Apart from BEGIN, so that a refusal leaves an aborted transaction, not autocommit.
            modes = postgres.transaction_modes(readonly, isolation)
            opening.append(statement(f"SET TRANSACTION {modes}"))
        if settings:
            session.has_own_literals |= not _LITERAL_SETTINGS.isdisjoint(values)
            encoding = session.server.get_text_codec().name
            opening.append(statement(sql, [value.encode(encoding) for value in values]))
        wire.defer_begin(opening)
        conn._top_xact = session.deferred_transaction = transaction

    async def commit(self, conn: Any) -> None:
        status = await conn.execute("COMMIT")
        conn._top_xact = None
        if status != "COMMIT":
            raise postgres.aborted_transaction()

    async def execute(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        return await conn.execute(sql, *args)

    async def executemany(self, conn: Any, sql: str, rows: Iterable[Any]) -> None:
        await conn.executemany(sql, rows)

    async def fetch(self, conn: Any, sql: str, args: Sequence[Any]) -> list[Any]:
        rows: list[Any] = await conn.fetch(sql, *args)
        return rows

    async def fetchrow(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        return await conn.fetchrow(sql, *args)

    async def fetchval(self, conn: Any, sql: str, args: Sequence[Any]) -> Any:
        return await conn.fetchval(sql, *args)


def _is_real_postgres(conn: Any) -> bool:
    """Tell PostgreSQL from the databases that only speak its protocol."""
    return bool(conn._server_caps.advisory_locks)


def _can_pipeline(conn: Any, baseline: postgres.Baseline) -> bool:
    return (
        asyncpg.__version__.startswith(_FAMILIAR_ASYNCPG)
        and conn.get_server_version().major in _FAMILIAR_SERVERS
        and conn.get_server_pid() == baseline.backend_pid  # a proxy makes up its own
        and not (baseline.fixtures or baseline.prepared)  # checking on those takes an answer
    )
