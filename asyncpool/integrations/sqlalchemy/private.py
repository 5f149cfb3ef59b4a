"""Every private name of SQLAlchemy that the engine depends on."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import sqlalchemy
from greenlet import getcurrent  # type: ignore[import-untyped]
from sqlalchemy.dialects.postgresql.asyncpg import AsyncAdapt_asyncpg_connection, PGDialect_asyncpg
from sqlalchemy.ext.asyncio import result
from sqlalchemy.pool import NullPool, PoolProxiedConnection, base
from sqlalchemy.util import greenlet_spawn

for _owner, _name in (
    (base, "_ConnectionRecord"),
    (result, "_ensure_sync_result"),
    (NullPool, "_create_connection"),
    (NullPool, "_invalidate"),
    (AsyncAdapt_asyncpg_connection, "_transaction"),
    (PGDialect_asyncpg, "_invalidate_schema_cache_asof"),
):
    if not hasattr(_owner, _name):
        raise ImportError(
            f"asyncpool does not support SQLAlchemy {sqlalchemy.__version__}, "
            f"whose {_owner.__name__} has no {_name}"
        )


#: The last step of `AsyncConnection.execute`, given its result and the method.
finish_execute: Callable[[Any, Any], Awaitable[Any]] = result._ensure_sync_result


class _Record(base._ConnectionRecord):
    """If a listener or a reset fails, SQLAlchemy drops the connection unclosed, with its slot."""

    def __init__(self, pool: NullPool) -> None:
        try:
            super().__init__(pool)
        except BaseException:
            self._terminate()
            raise

    def checkin(self, _fairy_was_created: bool = True) -> None:
        try:
            super().checkin(_fairy_was_created)
        except BaseException:
            self._terminate()
            raise

    def _terminate(self) -> None:
        if self.dbapi_connection is not None:
            self.dbapi_connection.terminate()


class BasePool(NullPool):
    """Acts on what no event reports: a listener that fails, and a disconnect."""

    def on_disconnect(self, connection: Any) -> None:
        """Distrust every connection that is as old as this DBAPI connection."""

    def _create_connection(self) -> _Record:
        return _Record(self)

    def _invalidate(
        self, connection: PoolProxiedConnection, exception: Any = None, _checkin: bool = True
    ) -> None:
        self.on_disconnect(connection.dbapi_connection)  # the caller invalidates that one


async def new_greenlet(function: Callable[..., Any]) -> Any:
    """A greenlet in which `await_only` works. Its class has no name that all versions share."""
    sample = await greenlet_spawn(getcurrent)
    return type(sample)(function, getcurrent())


def transaction_of(adapter: Any) -> object:
    """What asyncpg's DBAPI connection got from `transaction()`, while that is open."""
    return adapter._transaction


def forget_transaction(adapter: Any) -> None:
    """The end of its `rollback`, which can only be called in a greenlet."""
    adapter._transaction, adapter._started = None, False


def schema_changed_at(dialect: PGDialect_asyncpg) -> float:
    """When the engine last ran DDL or met a stale statement, which no event reports either."""
    return dialect._invalidate_schema_cache_asof
