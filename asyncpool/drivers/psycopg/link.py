"""Waiting on libpq's socket, in place of psycopg's own loop.

psycopg writes each exchange as a generator that yields whenever it would block. Its loop registers
the socket and a timer at every yield, and a cancelled task stays in it until the server has
answered. Here the socket stays registered, and a cancelled exchange is finished in the background.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
from collections.abc import Iterator
from contextvars import Context, copy_context
from typing import Any

import psycopg
from psycopg import errors, generators, pq, waiting
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn

# As plain numbers, which compare faster.
IDLE = int(pq.TransactionStatus.IDLE)
ACTIVE = int(pq.TransactionStatus.ACTIVE)
IN_TRANSACTION = int(pq.TransactionStatus.INTRANS)
ABORTED = int(pq.TransactionStatus.INERROR)
BROKEN = int(pq.TransactionStatus.UNKNOWN)
_WANTS_INPUT, _HAS_INPUT = int(waiting.WAIT_R), int(waiting.READY_R)

# A cancel request that overtakes its statement has no effect, so it is sent again after this.
_CANCEL_AGAIN = 0.1
_POLL_INTERVAL = 0.1
_UNFINISHED = object()


class Link:
    """Runs the exchanges of one connection, one at a time."""

    def __init__(self, conn: psycopg.AsyncConnection[Any]) -> None:
        self._conn = conn
        self._pgconn = pgconn = conn.pgconn
        self._loop = asyncio.get_running_loop()
        self.fileno = pgconn.socket
        #: How long a cancelled exchange may take to end, before the connection is dropped.
        self.patience = 2.0
        self.settling: asyncio.Task[None] | None = None
        #: Whether the last exchange to start on a working transaction found it already begun.
        self.had_work = False
        self._is_shared = False
        self._watch: asyncio.TimerHandle | None = None  # set while the socket is registered
        self._is_busy = False
        self._is_dropped = False
        self._exchange: tuple[PQGen[Any], Context, asyncio.Future[Any]] | None = None

    async def wait(
        self, gen: PQGen[Any], interval: float = _POLL_INTERVAL, timeout: float | None = None
    ) -> Any:
        """Run an exchange to its end, and return its result."""
        if self.settling is not None:
            await self.settled()
        pgconn = self._pgconn
        status = pgconn.transaction_status
        # Outside a pipeline, an exchange on an active connection continues a stream or a COPY.
        if status < ABORTED and (status != ACTIVE or pgconn.pipeline_status):
            self.had_work = status != IDLE
        self._is_busy = True
        rest = gen
        try:
            # Streams, COPY, pipelines and long writes gain nothing here, and are left to psycopg.
            is_plain = status != ACTIVE and timeout is None and not pgconn.pipeline_status
            if is_plain and not self._is_shared:
                try:
                    wanted = next(gen)
                except StopIteration as done:
                    return done.value
                if wanted == _WANTS_INPUT:
                    reply = self._loop.create_future()
                    self._exchange = (gen, copy_context(), reply)
                    if self._watch is None:
                        Context().run(self._start_watching)
                    result = await reply
                    if result is not _UNFINISHED:
                        return result
                rest = _resumed(gen)
            self._stop_watching()
            return await waiting.wait_async(rest, pgconn.socket, interval, timeout)
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
            if (pipeline := self._conn._pipeline) is not None:
                vars(pipeline)["_exit"] = functools.partial(self._leave_pipeline, pipeline)
            if pgconn.transaction_status == ACTIVE and not self._is_dropped:
                self._cancel(gen)
            raise
        finally:
            self._exchange = None
            self._is_busy = False
            if self._is_dropped or pgconn.transaction_status == BROKEN:
                self._let_go()

    def _on_input(self) -> None:
        if self._exchange is None or self._exchange[2].done():
            self._stop_watching()
            return
        gen, context, reply = self._exchange
        try:
            if context.run(gen.send, _HAS_INPUT) != _WANTS_INPUT:
                reply.set_result(_UNFINISHED)
        except StopIteration as done:
            reply.set_result(done.value)
        except BaseException as error:
            reply.set_exception(error)
        # libpq closes a socket that fails, and its number may be in use again by the next turn.
        if self._pgconn.transaction_status == BROKEN:
            self._stop_watching()

    def share(self, is_shared: bool) -> None:
        """Say whether a borrower may be watching, or closing, the socket itself."""
        self._is_shared = is_shared
        if self._exchange is None:
            self._stop_watching()

    def _start_watching(self) -> None:
        self._loop.add_reader(self.fileno, self._on_input)
        self._watch = self._loop.call_later(_POLL_INTERVAL, self._renew_watch)

    def _renew_watch(self) -> None:
        # uvloop reports a reset socket once and then forgets it, perhaps before all has been read.
        self._stop_watching()
        if self._exchange is not None and not self._exchange[2].done():
            self._start_watching()

    def _stop_watching(self) -> None:
        if self._watch is not None:
            self._watch.cancel()
            self._watch = None
            self._loop.remove_reader(self.fileno)

    def _leave_pipeline(self, pipeline: Any, error: BaseException | None) -> None:
        """Stands in for psycopg's method, whose error would replace the cancellation."""
        pipeline.level -= 1
        if pipeline.level or self._pgconn.transaction_status == BROKEN:
            return
        if self.settling is not None or not _left_pipeline_mode(self._pgconn):
            gen = _skip_pipeline(self._pgconn)
            next(gen)
            self._cancel(gen)

    async def discard_statement(self) -> None:
        """Stop a statement that no exchange is waiting for, and skip its results."""
        gen = _skip_results(self._pgconn)
        next(gen)
        self._cancel(gen)
        await self.settled()

    def _cancel(self, gen: PQGen[Any]) -> None:
        """Have the server stop its statement, and finish `gen`, before any other exchange."""
        self._stop_watching()
        work = self._settle(gen, after=self.settling)
        self.settling = asyncio.Task(
            work, loop=self._loop, name="asyncpool cancel", context=Context()
        )
        self.settling.add_done_callback(self._settled, context=Context())

    async def settled(self) -> None:
        while self.settling is not None:
            await asyncio.wait([self.settling])

    async def _settle(self, gen: PQGen[Any], after: asyncio.Task[None] | None) -> None:
        async with asyncio.timeout(self.patience):
            if after is not None:
                await after
            while True:
                await self._conn.cancel_safe(timeout=0)
                try:
                    await waiting.wait_async(
                        _resumed(gen), self.fileno, _POLL_INTERVAL, _CANCEL_AGAIN
                    )
                except errors._WaitTimeout:
                    continue
                except Exception:
                    pass  # the statement's error is nobody's business now
                return

    def _settled(self, task: asyncio.Task[None]) -> None:
        if self.settling is task:
            self.settling = None
        self._is_dropped |= task.cancelled() or task.exception() is not None
        if self._is_dropped:
            self._let_go()

    def drop(self) -> None:
        """Close the connection now. An exchange under way fails."""
        self._is_dropped = True
        if self._loop.is_closed():
            self._pgconn.finish()
            return
        if not self._is_busy and self.settling is None:
            self._let_go()
            return
        # The loop still watches the socket, so its number must stay taken until that has stopped.
        with contextlib.suppress(OSError, errors.OperationalError), self.socket() as sock:
            sock.shutdown(socket.SHUT_RDWR)
        if self.settling is not None:
            self.settling.cancel()

    def _let_go(self) -> None:
        self._stop_watching()
        if self._is_dropped:
            self._pgconn.finish()

    @contextlib.contextmanager
    def socket(self) -> Iterator[socket.socket]:
        """Lend out libpq's socket."""
        sock = socket.socket(fileno=self._pgconn.socket)
        try:
            yield sock
        finally:
            sock.detach()


def _resumed(gen: PQGen[Any]) -> PQGen[Any]:
    """Give an exchange that has begun the look of a new one."""
    try:
        wanted = gen.send(waiting.READY_NONE)  # it asks again for what it is waiting for
        while True:
            wanted = gen.send((yield wanted))
    except StopIteration as done:
        return done.value


def _left_pipeline_mode(pgconn: PGconn) -> bool:
    try:
        pgconn.exit_pipeline_mode()
    except errors.OperationalError:
        return False
    return True


def _skip_pipeline(pgconn: PGconn) -> PQGen[None]:
    yield waiting.WAIT_RW
    pgconn.pipeline_sync()
    yield from generators.send(pgconn)
    while pgconn.transaction_status != BROKEN and not _left_pipeline_mode(pgconn):
        yield from generators.fetch(pgconn)


def _skip_results(pgconn: PGconn) -> PQGen[None]:
    yield waiting.WAIT_RW
    results = yield from generators.execute(pgconn)
    if results and results[-1].status == pq.ExecStatus.COPY_OUT:
        while isinstance((yield from generators.copy_from(pgconn)), memoryview):
            pass
