"""A connection's thread.

It stands in for aiosqlite's, which runs a cancelled job to its end and keeps Python from exiting.
"""

from __future__ import annotations

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from asyncpool.drivers.aiosqlite.statements import Statements
from asyncpool.drivers.aiosqlite.wakeup import Wakeup

T = TypeVar("T")

# SQLite forgets an interrupt that comes just before a statement starts, so it is repeated.
_INTERRUPT_EVERY = 0.005


class Worker:
    """Runs jobs in order. A cancelled job is dropped, or interrupted if it has started."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.statements: Statements | None = None  # set by the job that opens the database
        self.jobs: SimpleQueue[Any] = SimpleQueue()  # (future, function), then None
        self.pending: set[asyncio.Future[Any]] = set()
        self.is_stopped = False
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self.busy = threading.Lock()  # held during each job
        self.busy_since = 0.0
        self._running: asyncio.Future[Any] | None = None
        self._interrupting = threading.Lock()
        self.thread = threading.Thread(target=self._serve, name="asyncpool-sqlite", daemon=True)
        self._wakeup = Wakeup(self._loop, self._deliver)
        try:
            self.thread.start()
        except BaseException:
            self._wakeup.close()
            raise

    async def call(self, job: Callable[[], T]) -> T:
        """Run `job` in the thread."""
        if self.is_stopped:
            raise ValueError("Connection closed")
        future: asyncio.Future[T] = self._loop.create_future()
        self.pending.add(future)
        self.jobs.put((future, job))
        try:
            return await future
        except asyncio.CancelledError:
            self._interrupt(future)
            raise
        finally:
            del future  # it may hold an error, whose traceback holds this frame

    def call_when_idle(self, callback: Callable[[], None]) -> None:
        """Have the loop call back once the jobs so far have ended."""
        future: asyncio.Future[Any] = self.finished
        if not self.is_stopped:
            future = self._loop.create_future()
            self.pending.add(future)
            self.jobs.put((future, lambda: None))
            future.add_done_callback(asyncio.Future.exception)  # it fails if `stop` comes first
        future.add_done_callback(lambda _: callback())

    def stop(self) -> None:
        """Interrupt the running job, fail the queued ones, and close the database."""
        self.is_stopped = True
        self._interrupt(self._running)
        self.jobs.put(None)

    async def join(self) -> None:
        """Wait for the thread to end, after `stop`."""
        await asyncio.shield(self.finished)
        self.thread.join()  # it has nothing left to do

    def _interrupt(self, future: asyncio.Future[Any] | None) -> None:
        with self._interrupting:
            if future is None or future is not self._running or self.statements is None:
                return
            self.statements.interrupt()
        if not self._loop.is_closed():
            self._loop.call_later(_INTERRUPT_EVERY, self._interrupt, future, context=Context())

    def _serve(self) -> None:
        while item := self.jobs.get():
            outcome = self._run(*item)
            del item
            self._wakeup.send(outcome)
        try:
            with self.busy:
                if self.statements is not None:
                    self.statements.close()
        finally:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self._loop.call_soon_threadsafe(self._finish)

    def _run(self, future: asyncio.Future[Any], job: Callable[[], object]) -> list[Any]:
        # The loop empties this list: a cursor kept alive here would keep its snapshot.
        outcome: list[Any] = [future, None, None]
        with self.busy:
            self._running, self.busy_since = future, monotonic()
            try:
                if self.is_stopped:
                    raise ValueError("Connection closed")
                if not future.cancelled():
                    outcome[1] = job()
            except BaseException as error:
                outcome[2] = error
            with self._interrupting:  # so that no interrupt lands on the next job
                self._running = None
            try:
                if self.statements is not None:
                    self.statements.after_job()
            except sqlite3.Error as error:  # someone has closed the sqlite3 connection itself
                outcome[2] = error
        return outcome

    def _finish(self) -> None:
        self._wakeup.close()
        self.finished.set_result(None)

    def _deliver(self, outcome: list[Any]) -> None:
        future, result, error = outcome
        outcome.clear()
        self.pending.discard(future)
        if future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(RuntimeError(error) if type(error) is StopIteration else error)
