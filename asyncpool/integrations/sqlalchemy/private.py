"""Every private name of SQLAlchemy that the engine depends on."""

# SQLAlchemy has no annotations for its asyncpg adapter.
# mypy: disable-error-code="no-untyped-call"

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import Any

import sqlalchemy
from greenlet import getcurrent  # type: ignore[import-untyped]
from sqlalchemy.dialects.postgresql.asyncpg import (
    AsyncAdapt_asyncpg_connection,
    AsyncAdapt_asyncpg_cursor,
    PGDialect_asyncpg,
)
from sqlalchemy.ext.asyncio import result
from sqlalchemy.pool import NullPool, PoolProxiedConnection, base
from sqlalchemy.util import await_only, greenlet_spawn

for _owner, _name in (
    (base, "_ConnectionRecord"),
    (result, "_ensure_sync_result"),
    (NullPool, "_create_connection"),
    (NullPool, "_invalidate"),
    (AsyncAdapt_asyncpg_cursor, "_adapt_connection"),
    (AsyncAdapt_asyncpg_cursor, "_rows"),
    (AsyncAdapt_asyncpg_connection, "_execute_mutex"),
    (AsyncAdapt_asyncpg_connection, "_handle_exception"),
    (AsyncAdapt_asyncpg_connection, "_start_transaction"),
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
_row_count = re.compile(rb"(?:SELECT|UPDATE|DELETE|INSERT \d+) (\d+)").match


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


class Cursor(AsyncAdapt_asyncpg_cursor):
    """Runs a statement in one step, where SQLAlchemy's cursor prepares it and then fetches.

    The driver may prepare a statement anew after a migration, so only then are its columns known.
    """

    __slots__ = ("description", "rowcount")  # which later versions make read-only

    description: Any
    rowcount: int

    def __init__(self, adapter: Any) -> None:
        super().__init__(adapter)
        self.description, self.rowcount = None, -1

    def execute(self, operation: str, parameters: Any = None) -> None:
        columns, rows, status = await_only(_execute(self._adapt_connection, operation, parameters))
        self.description = [
            (name, kind.oid, None, None, None, None, None) for name, kind in columns
        ] or None
        count = _row_count(status or b"")
        self.rowcount = int(count[1]) if count else -1
        self._rows.clear()
        self._rows.extend(rows)

    def executemany(self, operation: str, seq_of_parameters: Any) -> None:
        self.description = None
        super().executemany(operation, seq_of_parameters)


async def _execute(adapter: Any, sql: str, args: Any) -> Any:
    async with adapter._execute_mutex:
        if adapter._transaction is None:
            await adapter._start_transaction()
        try:
            return await adapter.driver.run_statement(sql, args or ())
        except Exception as error:
            adapter._handle_exception(error)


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
