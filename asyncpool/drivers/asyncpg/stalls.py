"""Telling when an asyncpg connection waits for its server."""

from __future__ import annotations

import asyncpg

from asyncpool.drivers.asyncpg.private import Connection
from asyncpool.drivers.postgres.stalls import PostgresProbe
from asyncpool.drivers.stalls import is_full


class AsyncpgProbe(PostgresProbe[Connection]):
    def _fileno(self, conn: Connection) -> int | None:
        return None if conn.is_closed() else conn.session.fileno

    def _waiting(self, conn: Connection) -> object:
        pipeline = conn.session.pipeline
        awaits_source = pipeline.is_copying_in and not is_full(conn.session.fileno)
        return pipeline.reads if pipeline.awaits_reply and not awaits_source else None

    def connection_error(self, message: str) -> Exception:
        return asyncpg.ConnectionDoesNotExistError(message)
