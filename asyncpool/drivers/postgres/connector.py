"""What the two PostgreSQL connectors share: options, poolers, other servers and failover."""

from __future__ import annotations

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from asyncpool.base.config import Config
from asyncpool.base.connector import Conn, Fault, ListenConnector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.failover import Demoted, Failover
from asyncpool.drivers.postgres import locks, poolers, replication, stalls
from asyncpool.drivers.postgres.baseline import Baseline, survey
from asyncpool.drivers.postgres.reads import CANNOT_UNDO
from asyncpool.drivers.postgres.replication import WalStatus
from asyncpool.drivers.postgres.session import PoolerMode, PostgresSession
from asyncpool.drivers.postgres.settings import check_options, setting_texts, settings_statement
from asyncpool.drivers.postgres.transactions import READ_ONLY_TRANSACTION

Session = TypeVar("Session", bound=PostgresSession)

_logger = logging.getLogger("asyncpool")

# Servers that speak the protocol without being PostgreSQL, by a parameter that each reports.
_OTHER_SERVERS = {
    "crdb_version": "CockroachDB",
    "padb_revision": "Redshift",
    "crate_version": "CrateDB",
}
_READ_ONLY_SETTINGS = ("in_hot_standby", "default_transaction_read_only")
# Gives a row if being read-only is the server's doing, and not a SET in this session.
_DEMOTED_QUERY = (
    "SELECT FROM pg_catalog.pg_settings WHERE name = 'default_transaction_read_only' "
    "AND (reset_val = 'on' OR pg_catalog.pg_is_in_recovery())"
)
_BACKEND_EXIT = 0.05  # about how long a server needs to see that a client has left
_FOUND_TRANSACTION_MODE = (
    "the database is behind a pooler in transaction mode, where each transaction may run in a "
    "different server session"
)


class PostgresConnector(ListenConnector[Conn], Generic[Conn, Session]):
    """The base class of the asyncpg and psycopg connectors."""

    #: Whether `_connect_arguments` passes `settings` at start-up when `pgbouncer` is on.
    _passes_settings_to_pgbouncer: ClassVar[bool] = False

    #: Set by a pool with replicas, which must know the server that each connection leads to.
    check_new_connection: Callable[[Conn], Awaitable[None]] | None = None
    #: Also set by it. If the server is full, this says whether it could free a connection there.
    make_room: Callable[[], bool] | None = None

    def __init__(self) -> None:
        self._sessions: set[Session] = set()
        self._failover = Failover()
        self._found_mode: PoolerMode | None = None

    @abstractmethod
    def _connect_arguments(
        self, config: Config, given: Mapping[str, Any], *, transaction_mode: bool
    ) -> Mapping[str, Any]:
        """Check and complete `connect_args`. In transaction mode, turn the statement cache off."""

    @abstractmethod
    async def _open(self, arguments: Mapping[str, Any]) -> Conn:
        """Open a connection and give it its session, without running any statement."""

    @abstractmethod
    def _session(self, conn: Conn) -> Session:
        """The session that `_open` gave to `conn`."""

    @abstractmethod
    async def _reset_to_baseline(self, conn: Conn) -> None:
        """Run the baseline's reset. This is only asked for a PostgreSQL session of our own."""

    @abstractmethod
    async def begin(
        self,
        conn: Conn,
        readonly: bool,
        isolation: str | None,
        settings: Mapping[str, Any] | None,
        deferrable: bool = False,
    ) -> None: ...

    def configure(self, config: Config) -> None:
        check_options(config)
        given = config.connect_args if isinstance(config.connect_args, Mapping) else {}
        self._connect_arguments(config, given, transaction_mode=self._is_transaction_mode(config))
        if self._sessions:  # otherwise the next `connect` fails
            self._refuse_session_state(config)
        super().configure(config)
        if self._found_mode == "session":  # the new options may lead to another pooler
            self._found_mode = None

    def _is_transaction_mode(self, config: Config) -> bool:
        return config.pgbouncer or self._found_mode == "transaction"

    def _refuse_session_state(self, config: Config) -> None:
        if self._found_mode == "transaction" and (config.settings or config.init):
            raise ConfigError(
                f"{_FOUND_TRANSACTION_MODE}, so what {'settings' if config.settings else 'init'} "
                "sets would reach other clients. Pass pgbouncer=True, and set a role or the like "
                "with pool.transaction(settings=...)"
            )

    async def connect(self, **given: Any) -> Conn:
        config = self.config
        transaction_mode = self._is_transaction_mode(config)
        self._refuse_session_state(config)
        arguments = self._connect_arguments(config, given, transaction_mode=transaction_mode)
        try:
            conn = await self._open(arguments)
        except Exception as error:
            if not (self.make_room and replication.is_server_full(error) and self.make_room()):
                raise
            await asyncio.sleep(_BACKEND_EXIT)
            conn = await self._open(arguments)
        session = self._session(conn)
        try:
            names = (name for marker, name in _OTHER_SERVERS.items() if session.reported(marker))
            session.other_server = next(names, None)
            session.pooler = (
                "transaction" if transaction_mode else await self._find_pooler(session, arguments)
            )
            if transaction_mode or session.pooler != "transaction":
                await self._set_up(session, config)
                return conn
        except BaseException:
            session.abort()
            raise
        session.abort()
        return await self.connect(**given)  # with the arguments for transaction mode

    async def log_in(self, given: Mapping[str, Any]) -> Conn:
        """`connect`, without any statement."""
        config, mode = self.config, self._is_transaction_mode(self.config)
        return await self._open(self._connect_arguments(config, given, transaction_mode=mode))

    async def _find_pooler(
        self, session: Session, arguments: Mapping[str, Any]
    ) -> PoolerMode | None:
        if session.other_server is None:
            session.identity = await stalls.identify(session)
        pid = session.identity.pid if session.identity else await session.backend_pid()
        if pid == session.announced_pid:
            return None
        config = self.config
        sets_state = config.settings or config.init
        # With no connection left, the pooler may have restarted in another mode.
        if self._found_mode is not None and (self._sessions or not sets_state):
            return self._found_mode

        async def connect() -> Session:
            return self._session(await self._open(arguments))

        # A pooler may be several processes that share no sessions. But each client costs time, and
        # one too many for a role's limit makes PgBouncer open no session for 15 s.
        clients = 3 if sets_state else 1
        try:
            mode = await poolers.find_mode(
                session, connect, clients, (config.connect_timeout or 10) / 2
            )
        except poolers.NoSecondClient as error:
            if not sets_state:
                return "session"  # the reset is then run, which is the safe mistake
            raise ConnectionError(
                "before it sets anything through a pooler, the pool needs a second connection for "
                f"a moment, to find the pooler's mode. That failed: {error.__cause__!r}"
            ) from error.__cause__
        if self._found_mode != "transaction":
            self._found_mode = mode
            if mode == "transaction":
                message = "%s: %s. Sessions cannot be reset there; pass pgbouncer=True"
                _logger.warning(message, config.name, _FOUND_TRANSACTION_MODE)
        return self._found_mode

    async def _set_up(self, session: Session, config: Config) -> None:
        session.settings = setting_texts(config.settings or {})
        if session.pooler and session.is_own_postgres_session:
            rows = await session.fetch(poolers.STARTUP_SETTINGS_QUERY)
            session.settings = {name.lower(): value for name, value in rows} | session.settings
        elif session.other_server and session.pooler != "transaction":
            await self._require_discard_all(session)
        if config.settings and not (config.pgbouncer and self._passes_settings_to_pgbouncer):
            await session.run(settings_statement(config.settings))
        session.init_texts = []
        self._sessions.add(session)

    async def _require_discard_all(self, session: Session) -> None:
        if self.config.reset != "session":
            return
        try:
            await session.run("DISCARD ALL")
        except Exception as error:
            if not str(getattr(error, "sqlstate", "")).startswith(("0A", "42")):
                raise
            raise _cannot_reset(session, "it has no DISCARD ALL") from error

    async def set_baseline(self, conn: Conn) -> None:
        session, config = self._session(conn), self.config
        if self.check_new_connection is not None:
            await self.check_new_connection(conn)
        if session.is_own_postgres_session:
            texts = None if config.init is None else session.init_texts
            session.baseline = await survey(session.fetch, session.settings, texts)
        elif session.init_texts and config.reset == "session" and session.pooler != "transaction":
            raise _cannot_reset(session, "the reset would undo the statements of init")
        else:
            session.baseline = Baseline({})
        session.init_texts = []
        session.write_access = self._failover.watch(is_writable=not await _is_read_only(session))

    def abort(self, conn: Conn) -> None:
        session = self._session(conn)
        self._sessions.discard(session)
        session.abort()

    async def ping(self, conn: Conn) -> None:
        session = self._session(conn)
        await session.run(self.config.ping_query or "SELECT 1")
        if (
            session.write_access.is_expected
            and await _is_read_only(session)
            and await session.fetch(_DEMOTED_QUERY)
        ):
            raise Demoted

    async def reset(self, conn: Conn) -> None:
        session = self._session(conn)
        if session.is_own_postgres_session:
            await self._reset_to_baseline(conn)
        elif session.pooler != "transaction":
            await session.run("DISCARD ALL")
            session.clear_statement_cache()
            if session.settings:
                await session.run(settings_statement(session.settings))

    def classify(self, conn: Conn, error: BaseException) -> Fault:
        if isinstance(error, Demoted):
            return Fault.FAILOVER
        sqlstate, session = getattr(error, "sqlstate", None), self._session(conn)
        if sqlstate == CANNOT_UNDO:
            return Fault.INTERRUPTED
        if sqlstate != READ_ONLY_TRANSACTION or session.read_ending:
            return Fault.NONE
        if _reported_read_only(session) is not False and session.write_access.note_refused_write():
            return Fault.SUSPECT  # the borrower may have asked for this, and the pings will tell
        return Fault.NONE

    async def begin_deferrable(
        self, conn: Conn, readonly: bool, isolation: str | None, settings: Mapping[str, Any] | None
    ) -> None:
        await self.begin(conn, readonly, isolation, settings, deferrable=True)

    def require_own_session(self, feature: str, conn: Conn | None) -> None:
        if self._is_transaction_mode(self.config):
            raise ConfigError(
                f"{feature} cannot work here: {_FOUND_TRANSACTION_MODE}. Give it a pool that "
                "connects to the server directly, or through a pooler in session mode"
            )
        if conn is not None and (server := self._session(conn).other_server):
            raise ConfigError(f"{feature} needs PostgreSQL itself, and this server is {server}")

    async def heartbeat(self, conn: Conn) -> None:
        self._session(conn).write_access.note_refused_write()  # so that a read-only server fails
        await self.ping(conn)

    async def prepare_for_locks(
        self, conn: Conn, timeout: float
    ) -> Callable[[Conn], Awaitable[object]]:
        session = self._session(conn)
        await session.run(locks.prepare_query(timeout))

        async def end_session(other: Conn) -> None:
            if session.identity and not session.pooler:  # which may have given it to another client
                query = stalls.signal_query(session.identity, "pg_terminate_backend")
                await self._session(other).run(query)

        return end_session

    async def try_lock(self, conn: Conn, key: int) -> bool:
        session = self._session(conn)
        if session.write_access.is_on_old_primary:
            return False
        return bool(await session.fetch(locks.try_lock_query(key)))

    async def unlock(self, conn: Conn, key: int) -> None:
        await self._session(conn).run(locks.unlock_query(key))

    async def prepare_wal_status(self, conn: Conn) -> bool:
        """For a connection that is never lent. Returns what `wal_status` takes as `is_prepared`."""
        session = self._session(conn)
        if not session.pooler:
            await session.run(replication.PREPARE_STATUS)
        return not session.pooler

    async def wal_status(
        self, conn: Conn, primary: WalStatus | None = None, is_prepared: bool = False
    ) -> WalStatus:
        """Where the server is in the write-ahead log, and if it has the commits of `primary`."""
        [[answer]] = await self._session(conn).fetch(replication.status_query(primary, is_prepared))
        return WalStatus.parse(str(answer))

    def shares_sessions(self, conn: Conn) -> bool:
        """Tell whether each transaction on `conn` may run in another server session."""
        return self._session(conn).pooler == "transaction"

    def _why_not_pipelined(self, session: Session) -> str | None:
        """Why resets and BEGINs cannot travel with the next statement, or None if they can."""
        if not self.config.pipelining:
            return "pipelining is off"
        if session.pooler:
            return "a pooler or proxy stands before the server"
        if session.other_server:
            return f"the server is {session.other_server}"
        if session.baseline.needs_checking:
            return "init left locks, cursors, prepared statements or temporary objects"
        return None

    def describe(self, conn: Conn) -> dict[str, str]:
        """What the pool has found out about a connection, by heading."""
        session, config = self._session(conn), self.config
        why = "reset is a function" if callable(config.reset) else self._why_not_pipelined(session)
        facts = {
            "reset": f"awaited: {why}" if why else "pipelined",
            "pooler": f"yes, in {session.pooler} mode" if session.pooler else "none",
        }
        if session.pooler == "transaction":
            facts["reset"] = "rollback only: the pooler shares server sessions among its clients"
            if not config.pgbouncer:
                facts["pooler"] += "; pass pgbouncer=True"
        elif session.other_server and config.reset == "session":
            facts["reset"] = f"awaited: {session.other_server} is reset with DISCARD ALL"
        return facts


def _reported_read_only(session: PostgresSession) -> bool | None:
    """None if unknown: PostgreSQL reports this from version 14, and a pooler may not pass it on."""
    if session.other_server:
        return False
    values = [session.reported(name) for name in _READ_ONLY_SETTINGS]
    return None if session.pooler or None in values else "on" in values


async def _is_read_only(session: PostgresSession) -> bool:
    if (is_read_only := _reported_read_only(session)) is not None:
        return is_read_only
    [(value,)] = await session.fetch("SHOW transaction_read_only")
    return bool(value == "on")


def _cannot_reset(session: PostgresSession, why: str) -> ConfigError:
    return ConfigError(
        f'reset="session" cannot work on {session.other_server}: {why}. Pass reset="transaction", '
        "and keep what a borrower sets inside its transaction"
    )
