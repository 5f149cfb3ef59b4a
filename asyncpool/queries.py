"""The half of `Pool` that speaks SQL: transactions and one-statement shortcuts."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from sys import _getframe
from types import FrameType
from typing import Any, Generic

from asyncpool.base.config import POOL_DEFAULT, Seconds, parse_seconds
from asyncpool.base.connector import Conn
from asyncpool.core.engine import Engine
from asyncpool.core.lease import Lease
from asyncpool.sql.transaction import Transaction, WriterLease, sql_connector
from asyncpool.sql.write_queue import write_lock_of


class Queries(Generic[Conn]):
    """Methods that borrow a connection, use it and give it back."""

    _engine: Engine

    def transaction(
        self,
        *,
        readonly: bool = False,
        isolation: str | None = None,
        settings: Mapping[str, Any] | None = None,
        timeout: Seconds = POOL_DEFAULT,
        label: object = None,
    ) -> Transaction[Conn]:
        """Borrow a connection inside a transaction, which commits if the block ends normally.

        `settings` hold for this transaction alone. `timeout` and `label` are as in `acquire`.
        """
        lease = self._lease(not readonly, timeout, label, _getframe(1))
        return Transaction(
            lease, sql_connector(self._engine.connector), readonly, isolation, settings
        )

    async def execute(self, sql: str, *args: Any) -> Any:
        """Run and commit one statement. Returns the driver's status or row count."""
        return await self._run(
            sql_connector(self._engine.connector).execute, sql, args, writes=True
        )

    async def executemany(self, sql: str, rows: Iterable[Any]) -> None:
        """Run a statement for each row of arguments, and commit all of them or none."""
        await self._run(sql_connector(self._engine.connector).executemany, sql, rows, writes=True)

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        """Run and commit one statement, and return its rows."""
        rows: list[Any] = await self._run(sql_connector(self._engine.connector).fetch, sql, args)
        return rows

    async def fetchrow(self, sql: str, *args: Any) -> Any:
        """Run and commit one statement, and return its first row or None."""
        return await self._run(sql_connector(self._engine.connector).fetchrow, sql, args)

    async def fetchval(self, sql: str, *args: Any) -> Any:
        """Run and commit one statement, and return the first column of its first row or None."""
        return await self._run(sql_connector(self._engine.connector).fetchval, sql, args)

    def _lease(
        self, writes: bool, timeout: Seconds, label: object, caller: FrameType
    ) -> Lease[Conn]:
        engine = self._engine
        kind = WriterLease if writes and engine.turn is not None else Lease
        if timeout is POOL_DEFAULT:
            return kind.new(engine, engine.config.acquire_timeout, label, caller)
        return kind.new(engine, parse_seconds("timeout", timeout), label, caller)

    async def _run(
        self, operation: Callable[..., Awaitable[Any]], sql: str, args: object, writes: bool = False
    ) -> Any:
        # Run as a task of its own, a shortcut has no caller but the loop, or none at all.
        shortcut = _getframe(1)
        caller = shortcut.f_back or shortcut
        engine = self._engine
        if engine.turn is not None:
            return await self._run_in_turn(operation, sql, args, writes, caller)
        lease: Lease[Conn] = Lease.new(engine, engine.config.acquire_timeout, None, caller)
        async with lease:
            return await lease.call(operation, sql, args)

    async def _run_in_turn(
        self,
        operation: Callable[..., Awaitable[Any]],
        sql: str,
        args: object,
        writes: bool,
        caller: FrameType,
    ) -> Any:
        """Run a statement that takes the write turn if it is known, or found, to write."""
        engine = self._engine
        budget, lock = engine.config.acquire_timeout, write_lock_of(engine.connector)
        if not (writes or (lock is not None and lock.is_known_to_write(sql))):
            asked_at = engine.clock.now()
            reader: Lease[Conn] = Lease.new(engine, budget, None, caller)
            try:
                async with reader:
                    return await reader.call(operation, sql, args)
            except Exception as error:
                if lock is None or not isinstance(error, lock.TurnNeeded):
                    raise
            budget = budget and max(budget - (engine.clock.now() - asked_at), 0)
        writer: WriterLease[Conn] = WriterLease.new(engine, budget, None, caller)
        async with writer:
            return await writer.start_writing(operation, sql, args)
