"""A connection's thread. Unlike aiosqlite's own, it drops or interrupts a cancelled job."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from typing import Any

from asyncpool.drivers.aiosqlite.mailbox import open_mailbox

# SQLite forgets an interrupt that comes just before a statement starts, so it is repeated.
_INTERRUPT_EVERY = 0.005


class Worker:
    """Runs jobs in order. It does not refer to its connection, which can thus be collected."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.jobs: SimpleQueue[tuple[asyncio.Future[Any] | None, Callable[[], Any]]] = SimpleQueue()
        # A daemon, so that a pool that was never closed does not keep Python from exiting.
        self.thread = threading.Thread(target=self._serve, name="asyncpool-sqlite", daemon=True)
        self.unfinished: set[asyncio.Future[Any]] = set()
        self.stopping = False
        self.stopped: asyncio.Future[None] = self.loop.create_future()
        self.busy = threading.Lock()  # held during each job
        self.interrupt: Callable[[], object] = lambda: None
        # Called in the thread after an interrupt, and before the last job.
        self.close_cursors: Callable[[], object] = lambda: None
        self.after_job: Callable[[], object] = lambda: None  # called in the thread
        self.was_interrupted = False  # during the running job
        self._running: asyncio.Future[Any] | None = None
        self._interrupting = threading.Lock()
        self._last_job: Callable[[], object] | None = None

    def start(self) -> None:
        """Start the thread, which runs until `stop`."""
        self._mailbox = open_mailbox(self.loop, self._settle)
        try:
            self.thread.start()
        except BaseException:
            self._mailbox.close()
            raise

    def submit(self, job: Callable[[], Any]) -> asyncio.Future[Any]:
        """Queue a job. Whoever is cancelled while awaiting it must call `abandon`."""
        if self.stopping:
            raise ValueError("Connection closed")
        future = self.loop.create_future()
        self.unfinished.add(future)
        self.jobs.put((future, job))
        return future

    def abandon(self, future: asyncio.Future[Any] | None) -> None:
        """Interrupt a cancelled job for as long as it runs."""
        with self._interrupting:
            if future is None or self._running is not future:
                return
            self.was_interrupted = True
            self.interrupt()
        if not self.loop.is_closed():
            self.loop.call_later(_INTERRUPT_EVERY, self.abandon, future, context=Context())

    def stop(self, last_job: Callable[[], object]) -> None:
        """Interrupt the running job, fail the queued ones, and end the thread with `last_job`."""
        if not self.stopping:
            self.stopping, self._last_job = True, last_job
            self.abandon(self._running)
            self.jobs.put((None, last_job))

    def _serve(self) -> None:
        while True:
            future, job = self.jobs.get()
            if job is self._last_job:
                break
            # The loop empties this list: a cursor kept alive here would keep its snapshot.
            report: list[Any] = [future, None, None]
            self._running = future
            try:
                if self.stopping:
                    raise ValueError("Connection closed")
                if future is None or not future.cancelled():
                    with self.busy:
                        try:
                            report[1] = job()
                        finally:
                            self.after_job()
            except BaseException as error:
                report[2] = error
            with self._interrupting:  # so that no interrupt lands on the next job
                self._running = None
            if self.was_interrupted:
                self.close_cursors()
                self.was_interrupted = False
            del future, job
            self._mailbox.send(report)
        try:
            with self.busy:
                self.close_cursors()
                job()
        finally:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                self.loop.call_soon_threadsafe(self._finish)

    def _finish(self) -> None:
        self._mailbox.close()
        self.stopped.set_result(None)

    def _settle(self, report: list[Any]) -> None:
        future, result, error = report
        report.clear()
        self.unfinished.discard(future)
        if future is None or future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(RuntimeError(error) if type(error) is StopIteration else error)
