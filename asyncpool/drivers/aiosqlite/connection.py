"""aiosqlite's connection, made to wait for locks in the event loop and to heed cancellation."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import monotonic
from typing import Any

import aiosqlite
from aiosqlite.context import contextmanager

from asyncpool.base.errors import PoolDeadlock
from asyncpool.drivers.aiosqlite import forks
from asyncpool.drivers.aiosqlite.cursor import Cursor
from asyncpool.drivers.aiosqlite.database import Database
from asyncpool.drivers.aiosqlite.session import Session, reporting
from asyncpool.drivers.aiosqlite.statements import LockedOut, Statements
from asyncpool.drivers.aiosqlite.worker import Worker

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.008


class OwnLock(PoolDeadlock, sqlite3.OperationalError):
    """Also the error that sqlite3 would raise, once its busy timeout was over."""

    def __init__(self) -> None:
        super().__init__(
            "the database is locked by this same task, which has an uncommitted write on another "
            "connection; commit that first, or write on that connection"
        )


class Connection(aiosqlite.Connection):
    """A pooled connection. This is what `init` and a `reset` hook are given."""

    raw: sqlite3.Connection
    session: Session
    statements: Statements

    def __init__(self, database: Database, siblings: set[Connection], iter_chunk_size: int) -> None:
        super().__init__(lambda: self.raw, iter_chunk_size)
        self.database = database
        self.siblings = siblings
        self.worker = worker = Worker()
        self._tx, self._thread = worker.jobs, worker.thread
        self.began_in: object = None  # the task that opened the transaction
        #: Called each time that a lock is refused, and raises to stop the wait. Without it, the
        #: busy timeout applies.
        self.check_patience: Callable[[BaseException], None] | None = None
        self.borrowers_attributes: list[str] = []
        # Filled in the thread, so that a connect that was cancelled is closed too.
        self._opened: list[sqlite3.Connection] = []
        worker.start()

    async def open(self, arguments: Mapping[str, Any]) -> None:
        """Open the database. After a failure, `stop` must follow."""
        factory = reporting(arguments.get("factory", sqlite3.Connection))
        arguments = {**arguments, "factory": factory, "uri": True, "check_same_thread": False}
        forks.watch(self)
        await self.in_thread(lambda: self._opened.append(self.database.open(arguments)))
        raw: Any = self._opened[0]
        self._connection = self.raw = raw
        self.session = raw.session = Session(raw)
        self.statements = Statements(self.session, self.worker)
        self.worker.interrupt = raw.interrupt
        self.worker.close_cursors = self.statements.close_cursors
        self.worker.after_job = self.statements.publish
        self.siblings.add(self)

    async def in_thread(self, job: Callable[[], Any]) -> Any:
        """Run `job` in the connection's thread."""
        future = self.worker.submit(job)
        try:
            return await future
        except asyncio.CancelledError:
            self.worker.abandon(future)
            raise
        finally:
            del future  # it may hold an error, whose traceback holds this frame

    async def run(
        self,
        work: Callable[..., Any],
        args: tuple[Any, ...] = (),
        *,
        hasty: bool = True,
        guarded: bool = False,
    ) -> Any:
        """Run SQL in the thread. If `hasty`, `work` is repeated until it gets its lock."""
        job = partial(self.statements.attempt, hasty, guarded, work, args)
        was_open = self.in_transaction
        try:
            try:
                result = await self.in_thread(job)
            except LockedOut as refusal:
                error = refusal.error
            else:
                if was_open and self.database.waiters and not self.statements.is_open:
                    await self.database.offer_lock()
                return result
            return await self._keep_trying(job, error)
        finally:
            if not was_open and self.statements.is_open:
                self.began_in = asyncio.current_task()

    async def _keep_trying(self, job: Callable[[], Any], error: sqlite3.Error) -> Any:
        began, waited, pause = monotonic(), 0.0, _FIRST_PAUSE
        patience, budget = self.session.busy_timeout, self.database.acquire_timeout
        if any(other is not self and other.blocks_this_task() for other in self.siblings):
            raise OwnLock from error
        try:
            while True:
                if self.check_patience is not None:
                    self.check_patience(error)
                elif waited >= patience:
                    raise error
                await self.database.wait_for_lock(job, pause)
                pause, waited = min(2 * pause, _LONGEST_PAUSE), monotonic() - began
                if self._is_held_by_sibling():  # the busy timeout is for outsiders
                    renewed = waited + self.session.busy_timeout
                    patience = max(patience, renewed if budget is None else min(renewed, budget))
                with contextlib.suppress(LockedOut):
                    return await self.in_thread(job)
        finally:
            self.database.waiters.pop(job, None)

    def _is_held_by_sibling(self) -> bool:
        return any(other is not self and other.holds_write_lock() for other in self.siblings)

    def blocks_this_task(self) -> bool:
        """Whether the running task has taken the write lock on this connection."""
        return self.began_in is asyncio.current_task() and self.holds_write_lock()

    def holds_write_lock(self) -> bool:
        """Whether an open transaction is known to keep other writers out."""
        return self._running and self.statements.holds_write_lock and self.in_transaction

    def new_cursor(self) -> Cursor:
        """Make a cursor, which needs no trip to the thread."""
        return Cursor(self, self._conn.cursor())

    async def _execute(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        return await self.run(partial(fn, *args, **kwargs), hasty=False)

    @contextmanager
    async def cursor(self) -> aiosqlite.Cursor:
        return self.new_cursor()

    @contextmanager
    async def execute(self, sql: str, parameters: Iterable[Any] | None = None) -> aiosqlite.Cursor:
        return await self.new_cursor().execute(sql, parameters)

    @contextmanager
    async def executemany(self, sql: str, parameters: Iterable[Iterable[Any]]) -> aiosqlite.Cursor:
        return await self.new_cursor().executemany(sql, parameters)

    @contextmanager
    async def executescript(self, sql_script: str) -> aiosqlite.Cursor:
        return await self.new_cursor().executescript(sql_script)

    @contextmanager
    async def execute_fetchall(self, sql: str, parameters: Iterable[Any] | None = None) -> Any:
        return await self.run(
            self.statements.fetchall, (sql, () if parameters is None else parameters)
        )

    @contextmanager
    async def execute_insert(self, sql: str, parameters: Iterable[Any] | None = None) -> Any:
        return await self.run(
            self.statements.insert, (sql, () if parameters is None else parameters)
        )

    async def commit(self) -> None:
        if self.may_be_in_transaction():
            await self.run(self.raw.commit)

    async def rollback(self) -> None:
        if self.may_be_in_transaction():
            await self.in_thread(self.statements.rollback)
            if self.database.waiters:
                await self.database.offer_lock()

    def may_be_in_transaction(self) -> bool:
        """Whether a transaction is open, was lost unnoticed, or may be opened by a queued job."""
        return bool(self.worker.unfinished or self.in_transaction or self.statements.lost_to)

    def try_restore(self) -> bool:
        """Undo what a borrower did, and say whether that was possible without the thread."""
        while self.borrowers_attributes:
            delattr(self, self.borrowers_attributes.pop())
        return self.session.try_restore()

    def may_hold_locks(self) -> bool:
        """Whether SQLite holds more than it does for an idle connection."""
        return self._connection is not None and (
            self.raw.in_transaction or bool(self.statements.half_read)
        )

    @property
    def in_transaction(self) -> bool:
        raw = self._conn
        return self.statements.is_open if self.worker.unfinished else raw.in_transaction

    @property
    def total_changes(self) -> int:
        return self.statements.total_changes - self.session.changes_before_lease

    async def close(self) -> None:
        await asyncio.shield(self.stop())
        self._thread.join()  # it has nothing left to do

    def stop(self) -> asyncio.Future[None]:
        self._running, self._connection = False, None
        self.siblings.discard(self)
        self.worker.stop(partial(_close_all, self._opened))
        return self.worker.stopped


def _close_all(opened: list[sqlite3.Connection]) -> None:
    for raw in opened:
        raw.close()
