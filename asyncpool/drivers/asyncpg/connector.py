"""The connector for PostgreSQL on asyncpg."""

# Borrowers see asyncpg's own type, while the methods here get the subclass that `_open` made.
# mypy: disable-error-code="override"

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any

import asyncpg

from asyncpool.base.batch import FetchMethod, ReadBatch
from asyncpool.base.config import Config
from asyncpool.base.connector import Fault
from asyncpool.base.errors import ConfigError, PoolError
from asyncpool.drivers import postgres
from asyncpool.drivers.asyncpg import messages, private, reads
from asyncpool.drivers.asyncpg.connect import ConnectionFactory
from asyncpool.drivers.asyncpg.handle import PROXIES, ConnectionReleased
from asyncpool.drivers.asyncpg.private import Connection
from asyncpool.drivers.asyncpg.read_batch import AsyncpgReadBatch, can_batch
from asyncpool.drivers.asyncpg.session import Session
from asyncpool.drivers.asyncpg.stalls import AsyncpgProbe
from asyncpool.drivers.asyncpg.transcoder import Transcoder
from asyncpool.drivers.postgres.connector import PostgresConnector
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, Effect, Effects, Plans
from asyncpool.drivers.postgres.reads import read_ending
from asyncpool.drivers.sockets import has_hung_up, has_input

_logger = logging.getLogger("asyncpool")
_SPARE_TRANSCODERS = 512


class AsyncpgConnector(PostgresConnector["asyncpg.Connection[asyncpg.Record]", Session]):
    """PostgreSQL through asyncpg. `connect` replaces `asyncpg.connect`, and gets its keywords."""

    proxies = PROXIES
    released_error = ConnectionReleased
    _passes_settings_to_pgbouncer = True

    def __init__(
        self, url: object, *, connect: Callable[..., Awaitable[Any]] | None = None
    ) -> None:
        super().__init__()
        self.set_url(url, connect=connect)
        self._last_arguments: Mapping[str, Any] = {}
        self._effects = Effects()
        self.stall_probe = AsyncpgProbe(self._session, self.log_in)
        self._transcoders: deque[Transcoder] = deque(maxlen=_SPARE_TRANSCODERS)
        self._logged_reasons: set[str] = set()

    def set_url(self, url: object, *, connect: Callable[..., Awaitable[Any]] | None = None) -> None:
        """Make new connections with this connection string and this function."""
        self._factory = ConnectionFactory(url, connect=connect)
        self.pool_options = self._factory.pool_options

    def configure(self, config: Config) -> None:
        super().configure(config)
        if isinstance(config.connect_args, Mapping):
            self._last_arguments = config.connect_args

    def _connect_arguments(
        self, config: Config, given: Mapping[str, Any], *, transaction_mode: bool
    ) -> Mapping[str, Any]:
        if not transaction_mode:
            return given
        if given.get("statement_cache_size", self._factory.statement_cache_size):
            raise ConfigError(
                "statement_cache_size must be 0 with pgbouncer=True, as a prepared statement "
                "stays behind in one server session"
            )
        at_start = postgres.setting_texts(config.settings or {}) | given.get("server_settings", {})
        return {**given, "statement_cache_size": 0, "server_settings": at_start}

    def address(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The first host with its port, the user and the database, given `connect_args`."""
        return self._factory.address(arguments)

    def host_count(self) -> int:
        return self._factory.host_count(self._last_arguments)

    async def _open(self, arguments: Mapping[str, Any]) -> Connection:
        config, self._last_arguments = self.config, arguments
        opened = await self._factory.connect(arguments, config.connect_timeout)
        try:
            conn = private.adopt(opened)
            session = Session(conn, self._sessions, config.cleanup_timeout, self.on_disconnect)
        except BaseException:
            opened.terminate()
            raise
        if config.init is not None:
            conn.add_query_logger(session.note_query)
        return conn

    def _session(self, conn: Connection) -> Session:
        return conn.session

    async def set_baseline(self, conn: Connection) -> None:
        session, config = conn.session, self.config
        if self.in_transaction(conn):
            raise PoolError("the init hook left a transaction open")
        conn.remove_query_logger(session.note_query)
        await asyncio.sleep(0)  # asyncpg calls its loggers on the next turn of the loop
        await super().set_baseline(conn)
        if session.is_own_postgres_session:
            statements = tuple(session.baseline.reset_statements())
            if config.init is not None and config.reset == "session":
                await session.run("; ".join(statements))  # shows now if it cannot be restored
            session.plans = plans = await Plans.start(self._effects, session.fetch)
            prepares = session.statements.is_in_use
            session.pipeline.reset = messages.shared_reset(statements, plans.missed_query, prepares)
        session.mark_baseline()
        session.awaited_because = super()._why_not_pipelined(session)
        if session.plans and config.reset == "session" and not session.baseline.needs_checking:
            session.prepare_reset()
            # The first connection shows whether it works. The others need not wait for that.
            if session.awaited_because or len(self._sessions) == 1:
                await session.catch_up()

    def _why_not_pipelined(self, session: Session) -> str | None:
        return session.awaited_because

    async def close(self, conn: Connection) -> None:
        conn.session.pipeline.drop_reset()
        try:
            await conn.close()
        finally:
            self.abort(conn)

    def is_closed(self, conn: Connection) -> bool:
        return conn.is_closed() or has_hung_up(conn.session.fileno)

    def needs_ping(self, conn: Connection) -> bool:
        # The server may have hung up since the loop last looked.
        return (
            conn.is_closed() or not conn.session.pipeline.is_idle or has_input(conn.session.fileno)
        )

    in_transaction = staticmethod(private.may_be_in_transaction)  # type: ignore[assignment]

    def try_reset(self, conn: Connection, whole_session: bool) -> bool | asyncio.Future[None]:
        reset = conn.session.try_reset(whole_session)
        if reset is not True and whole_session and self.config.pipelining:
            self._log_why_awaited(conn.session)
        return reset

    def _log_why_awaited(self, session: Session) -> None:
        why = session.awaited_because
        if why and why not in self._logged_reasons and session.pooler != "transaction":
            self._logged_reasons.add(why)
            _logger.warning("%s: each reset takes a round trip, as %s", self.config.name, why)

    def flush(self, conn: Connection) -> None:
        conn.session.pipeline.flush()

    async def rollback(self, conn: Connection) -> None:
        session = conn.session
        rollback = session.take_rollback()
        session.restore_listeners()
        await session.wait_for_cancel()
        is_open = conn.is_in_transaction()
        private.set_transaction(conn, None)
        if is_open or rollback != "ROLLBACK":
            if session.plans is not None:
                session.plans.note(Effect.END, "")
            await session.run(rollback)
        elif not session.pipeline.is_idle:
            await session.catch_up()  # ends what an unfinished prepare began

    def should_replace(self, conn: Connection) -> bool:
        plans = conn.session.plans
        return self.config.reset == "session" and plans is not None and plans.checks_left <= 0

    async def reset(self, conn: Connection) -> None:
        session = conn.session
        await session.restore_codecs()
        await super().reset(conn)
        session.needs_awaited_reset = False

    async def _reset_to_baseline(self, conn: Connection) -> None:
        await conn.session.reset()

    async def has_uncommitted_writes(self, conn: Connection) -> bool:
        return await conn.session.runner.may_have_work()

    def classify(self, conn: Connection, error: BaseException) -> Fault:
        session = conn.session
        if session.plans is not None:
            session.plans.note_error()
        if isinstance(
            error,
            asyncpg.InternalClientError | asyncpg.InterfaceError | asyncpg.PostgresConnectionError,
        ):
            session.pipeline.explain(error)
        if conn.is_closed() or session.pipeline.has_fatal_error:
            return Fault.DEAD
        if isinstance(error, asyncpg.InternalClientError):
            return Fault.INTERRUPTED
        if isinstance(error, asyncpg.InvalidSQLStatementNameError):
            session.clear_statement_cache()
        return super().classify(conn, error)

    async def begin(
        self,
        conn: Connection,
        readonly: bool,
        isolation: Any,
        settings: Mapping[str, Any] | None,
        deferrable: bool = False,
    ) -> None:
        session = conn.session
        texts = postgres.setting_texts(settings) if settings else {}
        # asyncpg must hear of another encoding before it encodes the first statement's arguments.
        if not session.can_defer_begin() or "client_encoding" in texts:
            await conn.transaction(
                isolation=isolation, readonly=readonly, deferrable=deferrable
            ).start()
            if texts:
                if session.enter_scope(texts):
                    await session.run(DISCARD_PLANS)
                await private.execute_unchecked(conn, *postgres.local_settings(texts))
            return
        opening = []
        if readonly or isolation or deferrable:
            # Apart from BEGIN, so that a refusal leaves an aborted transaction, not autocommit.
            modes = postgres.transaction_modes(readonly, isolation, deferrable)
            opening.append(messages.statement(f"SET TRANSACTION {modes}"))
        session.defer_begin(isolation, opening + session.settings_messages(texts))

    async def commit(self, conn: Connection) -> None:
        try:
            status = await conn.execute("COMMIT")
        finally:
            _forget_transaction(conn)
        if status != "COMMIT":
            raise postgres.aborted_transaction()

    def watch_commits(self, conn: Connection) -> Callable[[], bool]:
        before = conn.session.runner.commits_sent
        return lambda: conn.session.runner.commits_sent != before

    async def execute_in_transaction(self, conn: Connection, sql: str) -> None:
        await conn.execute(sql)

    async def listen(
        self, conn: Connection, channel: str, deliver: Callable[[str, str], None]
    ) -> Callable[[Connection], Awaitable[object]]:
        def on_notification(_conn: object, _pid: int, _channel: str, payload: Any) -> None:
            deliver(channel, payload)

        await conn.add_listener(channel, on_notification)
        return lambda conn: conn.remove_listener(channel, on_notification)

    async def rollback_transaction(self, conn: Connection) -> None:
        """End what `begin` began, in the middle of a lease."""
        try:
            await conn.execute("ROLLBACK")
        finally:
            _forget_transaction(conn)

    def run(
        self, conn: Connection, operation: Callable[..., Awaitable[Any]], *args: Any
    ) -> Awaitable[Any]:
        """Call one of the methods of `PrivateStatements`. `testing.rollback` steps in here."""
        return operation(conn, *args)

    def new_batch(self, conn: Connection) -> ReadBatch | None:
        if not can_batch(conn):
            return None
        return AsyncpgReadBatch(conn, self._transcoders, read_ending(conn.session, self.config))

    async def execute(self, conn: Connection, sql: str, args: Sequence[Any]) -> str:
        return await conn.execute(sql, *args)

    async def executemany(self, conn: Connection, sql: str, rows: Iterable[Any]) -> None:
        await conn.executemany(sql, rows)

    async def fetch(self, conn: Connection, sql: str, args: Sequence[Any]) -> list[Any]:
        return await conn.fetch(sql, *args)

    async def fetchrow(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return await conn.fetchrow(sql, *args)

    async def fetchval(self, conn: Connection, sql: str, args: Sequence[Any]) -> Any:
        return await conn.fetchval(sql, *args)

    def read(
        self,
        conn: Connection,
        method: FetchMethod,
        sql: str,
        args: Sequence[Any],
        settings: Mapping[str, Any] | None,
    ) -> Coroutine[Any, Any, Any]:
        texts = postgres.setting_texts(settings) if settings else {}
        return reads.read(conn.session, self.config, getattr(conn, method), sql, args, texts)


def _forget_transaction(conn: Connection) -> None:
    if not conn.session.pipeline.opening:  # or its BEGIN is still to be sent
        private.set_transaction(conn, None)
