"""Asking MySQL or MariaDB what it is doing for a connection, and whose lock is in its way."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from asyncmy import errors
from asyncmy.constants import CR

from asyncpool.base.config import Arguments
from asyncpool.base.stalls import Backend, Findings
from asyncpool.drivers.asyncmy import private
from asyncpool.drivers.asyncmy.baseline import fetch
from asyncpool.drivers.asyncmy.private import Connection
from asyncpool.drivers.asyncmy.session import IN_TRANSACTION, Session, session_of
from asyncpool.drivers.stalls import SESSION_HAS_ENDED, WAITS_FOR_CLIENT, SocketProbe

# With the account, as the sessions of another are hidden, and would seem to have ended.
_SERVER = "HEX(CONCAT_WS('/', @@hostname, @@port, @@server_id, CURRENT_USER()))"
_NETWORK_STATES = (
    *("Reading from net", "Writing to net"),  # MariaDB
    *("Receiving from client", "Sending to client"),  # MySQL
)
# These need the PROCESS privilege on MariaDB, and SELECT on performance_schema on MySQL.
_ROW_LOCKS_ON_MARIADB = """SELECT w.trx_mysql_thread_id, b.trx_mysql_thread_id
    FROM information_schema.innodb_lock_waits
    JOIN information_schema.innodb_trx w ON w.trx_id = requesting_trx_id
    JOIN information_schema.innodb_trx b ON b.trx_id = blocking_trx_id"""
_ROW_LOCKS_ON_MYSQL = """SELECT w.processlist_id, b.processlist_id
    FROM performance_schema.data_lock_waits
    JOIN performance_schema.threads w ON w.thread_id = requesting_thread_id
    JOIN performance_schema.threads b ON b.thread_id = blocking_thread_id"""


class AsyncmyProbe(SocketProbe[Connection]):
    def __init__(self, log_in: Callable[[Arguments], Awaitable[Connection]]) -> None:
        self._log_in = log_in
        self._backends: WeakKeyDictionary[Session, Backend] = WeakKeyDictionary()

    async def identify(self, conn: Connection) -> None:
        """Find out which session a new connection has, unless a proxy may give it others."""
        with contextlib.suppress(errors.Error):
            [[server, session_id]] = await fetch(conn, f"SELECT {_SERVER}, CONNECTION_ID()")
            if int(session_id) == conn.thread_id():  # a proxy announces a number of its own
                self._backends[session_of(conn)] = Backend(server, int(session_id))

    def _fileno(self, conn: Connection) -> int | None:
        return None if private.is_closed(conn) else session_of(conn).fileno

    def _waiting(self, conn: Connection) -> object:
        return private.waiter_of(conn)

    def backend(self, conn: Connection) -> Backend | None:
        return self._backends.get(session_of(conn))

    async def connect(self, address: Any, arguments: Arguments) -> Connection:
        return await self._log_in(arguments)

    async def inspect(self, other: Connection, conns: Sequence[Connection]) -> Findings:
        findings = Findings()
        known = {conn: backend for conn in conns if (backend := self.backend(conn))}
        if not known:
            return findings  # that the login worked is all there is to know
        await session_of(other).catch_up()
        [[server, version]] = await fetch(other, f"SELECT {_SERVER}, VERSION()")
        known = {conn: backend for conn, backend in known.items() if backend.server == server}
        ids = ", ".join(str(backend.pid) for backend in known.values()) or "NULL"
        sql = f"SELECT id, command, state FROM information_schema.processlist WHERE id IN ({ids})"
        activity = {int(row[0]): row[1:] for row in await fetch(other, sql)}
        for conn, backend in known.items():
            command, state = activity.get(backend.pid, (None, None))
            if command is None:
                findings.lost[conn] = SESSION_HAS_ENDED
            elif command == "Sleep" or state in _NETWORK_STATES:
                findings.lost[conn] = WAITS_FOR_CLIENT
            elif state and state.startswith(("Waiting for", "User")) and state.endswith(" lock"):
                findings.blockers[backend] = []
        if len(findings.lost) < len(known):
            sql = _ROW_LOCKS_ON_MARIADB if "MariaDB" in version else _ROW_LOCKS_ON_MYSQL
            with contextlib.suppress(errors.Error):
                for waiting, blocking in await fetch(other, sql):
                    if waiting and blocking:
                        ahead = findings.blockers.setdefault(Backend(server, int(waiting)), [])
                        ahead.append(Backend(server, int(blocking)))
        if other.server_status & IN_TRANSACTION:
            await other.rollback()
        return findings

    async def end_session(self, other: Connection, conn: Connection) -> None:
        await session_of(other).catch_up()
        with contextlib.suppress(errors.Error):  # it has just ended
            await session_of(conn).canceller.kill_from(other, "CONNECTION")

    def connection_error(self, message: str) -> Exception:
        error: Exception = errors.OperationalError(CR.CR_SERVER_LOST, message)
        return error
