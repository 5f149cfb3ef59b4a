"""Asking PostgreSQL what it is doing for a connection, and whose lock is in its way."""

from __future__ import annotations

import re
import struct
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from asyncpool.base.config import Arguments
from asyncpool.base.stalls import Backend, Conn, Findings
from asyncpool.drivers.postgres.hosts import only_address
from asyncpool.drivers.postgres.session import PostgresSession
from asyncpool.drivers.stalls import SESSION_HAS_ENDED, WAITS_FOR_CLIENT, SocketProbe

_QUERY_CANCELED = "57014"
_CLIENT_WAITS = ("ClientRead", "ClientWrite", "idle")
_REPLACED = "it has since been restarted, or a standby has taken its place"
# Only the role that logged in may see and signal its other sessions.
_AS_LOGIN_ROLE = "SET LOCAL ROLE NONE; "
_BYTES_COPIED = (
    "(SELECT param1 FROM pg_catalog.pg_stat_get_progress_info('COPY') p WHERE p.pid = involved.pid)"
)


def _epoch(time: str) -> str:
    """A time as an exact number, whatever the session's settings."""
    return f"(pg_catalog.date_part('epoch', {time}) * 1000000)::bigint"


# It has no operator or cast, which a new session takes long to look up. JSON ignores DateStyle.
_IDENTITY = (
    "SELECT pg_catalog.pg_backend_pid(), pg_catalog.to_json(pg_catalog.clock_timestamp()), "
    "pg_catalog.to_json(pg_catalog.pg_postmaster_start_time()), pg_catalog.pg_is_in_recovery(), "
    "pg_catalog.inet_server_addr(), pg_catalog.inet_server_port()"
)


class Identity(NamedTuple):
    """Which session of which server a connection has. Times are the server's, in microseconds."""

    pid: int
    seen_at: int  # a session with this pid that began later is another
    server_start: int
    is_standby: bool
    server_address: str

    @property
    def backend(self) -> Backend:
        return Backend((self.server_address, self.server_start), self.pid)


async def identify(session: PostgresSession) -> Identity:
    [(pid, now, start, in_recovery, host, port)] = await session.fetch(_IDENTITY)
    is_standby, address = in_recovery == "t", f"{host} {port}"
    return Identity(int(pid), _microseconds(now), _microseconds(start), is_standby, address)


def _microseconds(json: str) -> int:
    return round(datetime.fromisoformat(json.strip('"')).timestamp() * 1000000)


class PostgresProbe(SocketProbe[Conn]):
    """The base class of the asyncpg and psycopg probes."""

    _first_message = struct.pack("!ii", 8, 80877103)  # SSLRequest

    def __init__(
        self,
        session_of: Callable[[Conn], PostgresSession],
        log_in: Callable[[Arguments], Awaitable[Any]],
    ) -> None:
        self._session = session_of
        self._log_in = log_in
        # At the last look: the client's progress, and the bytes that the server's COPY had taken.
        self._copies: WeakKeyDictionary[PostgresSession, tuple[object, Any]] = WeakKeyDictionary()

    def _identity(self, conn: Conn) -> Identity | None:
        session = self._session(conn)
        return None if session.pooler == "transaction" else session.identity

    def backend(self, conn: Conn) -> Backend | None:
        identity = self._identity(conn)
        return None if identity is None else identity.backend

    async def connect(self, address: Any, arguments: Arguments) -> Conn:
        only_address.set(address)  # each look has a context of its own
        conn: Conn = await self._log_in(arguments)
        return conn

    async def inspect(self, other: Conn, conns: Sequence[Conn]) -> Findings:
        findings, session = Findings(), self._session(other)
        known = {conn: identity for conn in conns if (identity := self._identity(conn))}
        if not known:
            return findings  # that the login worked is all there is to know
        here = await identify(session)
        server = here.backend.server
        pids = ", ".join(str(each.pid) for each in known.values() if each.backend.server == server)
        query = _activity_query(pids, session.reported("server_version"))
        rows = await session.fetch(query) if pids else []
        activity = {int(pid): rest for pid, *rest, _ in rows}
        for pid, *_, ahead in rows:
            if ahead:
                blockers = [Backend(server, int(each)) for each in ahead.split()]
                findings.blockers[Backend(server, int(pid))] = blockers
        for conn, identity in known.items():
            # A pooler may hold a statement back while the session is idle.
            if self._session(conn).pooler:
                continue
            if identity.backend.server != server:
                if await _has_replaced(session, here, identity):
                    findings.lost[conn] = _REPLACED
                continue
            began, event, copied = activity[identity.pid]
            if began == "gone" or int(began or 0) > identity.seen_at:
                findings.lost[conn] = SESSION_HAS_ENDED
            elif event in _CLIENT_WAITS and not self._has_copied(conn, copied):
                findings.lost[conn] = WAITS_FOR_CLIENT
        return findings

    def _has_copied(self, conn: Conn, copied: str | None) -> bool:
        """A tunnel may take all of a COPY at once, and pass it on slowly."""
        session, progress = self._session(conn), self.progress(conn)
        before, self._copies[session] = self._copies.get(session), (progress, copied)
        return before is not None and before[0] == progress and before[1] != copied

    async def end_session(self, other: Conn, conn: Conn) -> None:
        await self._signal(other, conn, "pg_terminate_backend", "true")

    async def cancel_lock_wait(self, other: Conn, conn: Conn) -> bool:
        is_blocked = "pg_catalog.cardinality(pg_catalog.pg_blocking_pids(pid)) > 0"
        return await self._signal(other, conn, "pg_cancel_backend", is_blocked)

    def is_cancellation(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) == _QUERY_CANCELED

    async def _signal(self, other: Conn, conn: Conn, function: str, condition: str) -> bool:
        identity = self._identity(conn)
        assert identity is not None
        return bool(await self._session(other).fetch(signal_query(identity, function, condition)))


def signal_query(identity: Identity, function: str, condition: str = "true") -> str:
    """Calls `function` on that session if it still exists. Its pid may be another's by now."""
    return (
        f"{_AS_LOGIN_ROLE}SELECT pg_catalog.{function}(pid) "
        f"FROM pg_catalog.pg_stat_get_activity({identity.pid}) "
        f"WHERE {_epoch('backend_start')} <= {identity.seen_at} AND {condition} "
        f"AND {_epoch('pg_catalog.pg_postmaster_start_time()')} = {identity.server_start}"
    )


def _activity_query(pids: str, version: str | None) -> str:
    """Gives these sessions and all in their way. What the role may not see is null."""
    copied = _BYTES_COPIED if int(re.split(r"\D", version or "")[0] or 0) >= 14 else "NULL"
    return (
        f"{_AS_LOGIN_ROLE}WITH RECURSIVE involved (pid) AS ("
        f"SELECT pg_catalog.unnest(ARRAY[{pids}]) "
        "UNION SELECT pg_catalog.unnest(pg_catalog.pg_blocking_pids(pid)) FROM involved) "
        "SELECT pid, "
        f"CASE WHEN a.pid IS NULL THEN 'gone' ELSE {_epoch('backend_start')}::text END, "
        "COALESCE(wait_event, pg_catalog.split_part(state, ' ', 1)), "
        f"{copied}, pg_catalog.array_to_string(pg_catalog.pg_blocking_pids(pid), ' ') "
        "FROM involved LEFT JOIN pg_catalog.pg_stat_get_activity(NULL) a USING (pid)"
    )


async def _has_replaced(session: PostgresSession, here: Identity, old: Identity) -> bool:
    """Tell whether this primary came after that one. A load balancer may lead to either of two."""
    if here.is_standby or old.is_standby:
        return False
    if here.server_address == old.server_address and here.server_start > old.seen_at:
        return True
    replayed_at = _epoch("pg_catalog.pg_last_xact_replay_timestamp()")
    return bool(await session.fetch(f"SELECT WHERE {replayed_at} > {old.seen_at}"))
