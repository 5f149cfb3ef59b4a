"""aiosqlite's connection, made to wait for locks in the event loop and to heed cancellation."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import aiosqlite

from asyncpool.drivers.aiosqlite.cursor import Cursor
from asyncpool.drivers.aiosqlite.private import BaseConnection, contextmanager
from asyncpool.drivers.aiosqlite.runner import Runner


class Connection(BaseConnection):
    """What `init` and a `reset` hook are given. It adds no public name to aiosqlite's."""

    @contextmanager
    async def cursor(self) -> aiosqlite.Cursor:
        return Cursor(self, self._runner)

    @contextmanager
    async def execute(self, sql: str, parameters: Iterable[Any] | None = None) -> aiosqlite.Cursor:
        return await Cursor(self, self._runner).execute(sql, parameters)

    @contextmanager
    async def executemany(self, sql: str, parameters: Iterable[Iterable[Any]]) -> aiosqlite.Cursor:
        return await Cursor(self, self._runner).executemany(sql, parameters)

    @contextmanager
    async def executescript(self, sql_script: str) -> aiosqlite.Cursor:
        return await Cursor(self, self._runner).executescript(sql_script)

    @contextmanager
    async def execute_fetchall(self, sql: str, parameters: Iterable[Any] | None = None) -> Any:
        work = self._runner.statements.execute_fetchall
        return await self._runner.run(work, sql, () if parameters is None else parameters)

    @contextmanager
    async def execute_insert(self, sql: str, parameters: Iterable[Any] | None = None) -> Any:
        work = self._runner.statements.execute_insert
        return await self._runner.run(work, sql, () if parameters is None else parameters)

    async def commit(self) -> None:
        await self._runner.commit()

    async def rollback(self) -> None:
        runner = self._runner
        if runner.may_be_in_transaction:
            await runner.worker.call(runner.statements.rollback)
            await runner.peers.offer_lock()

    @property
    def in_transaction(self) -> bool:
        return self._runner.in_transaction

    @property
    def total_changes(self) -> int:
        statements, is_busy = self._runner.statements, self._runner.worker.pending
        return statements.total_changes if is_busy else statements.counters.total_changes()

    async def close(self) -> None:
        self.stop()
        await self._runner.worker.join()

    def stop(self) -> asyncio.Future[None]:
        self._mark_closed()
        self._runner.stop()
        return self._runner.worker.finished

    def __del__(self) -> None:
        self._runner.worker.stop()


#: Gives the pool's side of a connection that it has opened.
runner_of: Callable[[aiosqlite.Connection], Runner] = attrgetter("_runner")
