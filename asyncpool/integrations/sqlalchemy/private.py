"""Every private name of SQLAlchemy that the engine depends on."""

from __future__ import annotations

from typing import Any

import sqlalchemy
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.pool import NullPool, PoolProxiedConnection

for _owner, _name in (
    (NullPool, "_invalidate"),
    (PGDialect_asyncpg, "_invalidate_schema_cache_asof"),
):
    if not hasattr(_owner, _name):
        raise ImportError(
            f"asyncpool does not support SQLAlchemy {sqlalchemy.__version__}, "
            f"whose {_owner.__name__} has no {_name}"
        )


class DisconnectAwarePool(NullPool):
    """No event reports a disconnect, which a `handle_error` listener can also declare."""

    def on_disconnect(self, connection: Any) -> None:
        """Distrust every connection that is as old as this DBAPI connection."""

    def _invalidate(
        self, connection: PoolProxiedConnection, exception: Any = None, _checkin: bool = True
    ) -> None:
        self.on_disconnect(connection.dbapi_connection)  # the caller invalidates that one


def schema_changed_at(dialect: PGDialect_asyncpg) -> float:
    """When the engine last ran DDL or met a stale statement, which no event reports either."""
    return dialect._invalidate_schema_cache_asof
