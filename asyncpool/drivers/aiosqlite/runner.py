"""Running statements from the event loop, where a wait for SQLite's lock can be cancelled."""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from asyncpool.base.errors import PoolDeadlock
from asyncpool.drivers.aiosqlite.statements import Busy, Statements
from asyncpool.drivers.aiosqlite.worker import Worker

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.008


class SelfDeadlock(PoolDeadlock, sqlite3.OperationalError):
    """Also the error that sqlite3 would raise, once its busy timeout was over."""

    def __init__(self) -> None:
        super().__init__(
            "the database is locked by this same task, which has an uncommitted write on another "
            "connection; commit that first, or write on that connection"
        )


class Peers:
    """One pool's connections, and those of their jobs that wait for a lock."""

    def __init__(self) -> None:
        self.runners: set[Runner] = set()
        self.waiters: dict[object, asyncio.Event] = {}  # oldest first
        self.acquire_timeout: float | None = None  # the longest that one waits for another

    async def wait_for_lock(self, waiter: object, seconds: float) -> None:
        """Wait for `offer_lock`, but not for long: another process gives no word."""
        woken = self.waiters.setdefault(waiter, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await woken.wait()
        woken.clear()

    async def offer_lock(self) -> None:
        """Let the oldest waiter try for a lock that was just freed, ahead of any newcomer."""
        if self.waiters:
            next(iter(self.waiters.values())).set()
            await asyncio.sleep(_FIRST_PAUSE)


class Runner:
    """The pool's side of one connection. Borrowers never see it."""

    def __init__(self, worker: Worker, statements: Statements, peers: Peers) -> None:
        self.worker, self.statements, self.peers = worker, statements, peers
        self.raw, self.session = statements.raw, statements.session
        #: Set for a writer from the write queue. It is called whenever a lock is refused, and
        #: raises to end the wait.
        self.check_deadline: Callable[[BaseException], None] | None = None
        #: Any other statement waits for this long, or for the busy timeout if that is longer.
        self.lock_timeout = 0.0
        self.began_in: object = None  # the task that opened the transaction
        peers.runners.add(self)

    async def run(
        self, work: Callable[..., T], *args: Any, polls: bool = True, read_only: bool = False
    ) -> T:
        """Run SQL in the thread. With `polls`, `work` is repeated until it gets its lock."""
        statements = self.statements
        job = partial(statements.attempt, work, args, polls, read_only)
        was_open = self.in_transaction
        try:
            try:
                result = await self.worker.call(job)
            except Busy as busy:
                error = busy.error
            else:
                if was_open and not statements.is_open:
                    await self.peers.offer_lock()
                return result
            return await self._retry(job, error)
        finally:
            if not was_open and statements.is_open:
                self.began_in = asyncio.current_task()

    async def _retry(self, job: Callable[[], T], error: sqlite3.Error) -> T:
        task, peers = asyncio.current_task(), self.peers
        busy_timeout = self.statements.control.busy_timeout
        if any(other.began_in is task for other in self._other_writers()):
            raise SelfDeadlock from error
        began, waited, pause = monotonic(), 0.0, _FIRST_PAUSE
        limit = max(busy_timeout, self.lock_timeout)
        try:
            while True:
                if self.check_deadline is not None:
                    self.check_deadline(error)
                elif waited >= limit:
                    raise error
                await peers.wait_for_lock(job, pause)
                pause, waited = min(2 * pause, _LONGEST_PAUSE), monotonic() - began
                if self._other_writers():  # the busy timeout is for writers outside the pool
                    renewed, most = waited + busy_timeout, peers.acquire_timeout
                    limit = max(limit, renewed if most is None else min(renewed, most))
                with contextlib.suppress(Busy):
                    return await self.worker.call(job)
        finally:
            peers.waiters.pop(job, None)

    def _other_writers(self) -> list[Runner]:
        runners = self.peers.runners
        return [other for other in runners if other is not self and other.holds_write_lock]

    @property
    def in_transaction(self) -> bool:
        """Whether a transaction is open. This never waits for a running statement."""
        is_busy = self.worker.pending or self.worker.is_stopped
        return self.statements.is_open if is_busy else self.raw.in_transaction

    @property
    def may_be_in_transaction(self) -> bool:
        """Whether a transaction is open, was lost unnoticed, or may be opened by a queued job."""
        if self.worker.pending or self.statements.lost_to:
            return True
        return self.statements.is_open if self.worker.is_stopped else self.raw.in_transaction

    @property
    def holds_write_lock(self) -> bool:
        """Whether an open transaction is known to keep other writers out."""
        return self.statements.holds_write_lock and self.in_transaction

    async def commit(self) -> None:
        if self.may_be_in_transaction:
            await self.run(self.raw.commit)

    async def finish_write(self) -> None:
        """Follow up a job that writes and commits. If readers held that up, it is still open."""
        await (self.commit() if self.statements.is_open else self.peers.offer_lock())

    def stop(self) -> None:
        if not self.worker.is_stopped:
            self.peers.runners.discard(self)
            self.statements.file.remove_stale_wal()
            self.worker.stop()
