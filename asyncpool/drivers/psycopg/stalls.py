"""Telling when a psycopg connection waits for its server."""

from __future__ import annotations

import psycopg

from asyncpool.drivers.postgres.stalls import PostgresProbe
from asyncpool.drivers.psycopg.session import PooledConnection


class PsycopgProbe(PostgresProbe[PooledConnection]):
    def _fileno(self, conn: PooledConnection) -> int | None:
        return None if conn.closed else conn.session.waiter.fileno

    def _waiting(self, conn: PooledConnection) -> object:
        waiter = conn.session.waiter
        return waiter.wakeups if waiter.is_waiting else None

    def connection_error(self, message: str) -> Exception:
        return psycopg.OperationalError(message)
