"""Waiting on libpq's socket, in place of psycopg's own loop.

psycopg writes each exchange as a generator that yields whenever it would block. In its own loop a
cancelled task stays until the server has answered (10 s on a silent network, or for ever on 3.2),
and a second cancellation, as from anyio, loses the connection while the statement runs on. Here
the task leaves at once, and the exchange is finished in the background. The socket also stays
registered between exchanges, which is faster.
"""

from __future__ import annotations

import asyncio
import contextlib
import selectors
import socket
import time
from collections.abc import Awaitable
from contextvars import Context, copy_context
from typing import Any, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn, PGresult

from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.cancel import request_cancel
from asyncpool.drivers.psycopg.private import READ, WRITE, generators
from asyncpool.drivers.sockets import has_input

Result = TypeVar("Result")

# As plain numbers, which compare faster.
IDLE = int(pq.TransactionStatus.IDLE)
ACTIVE = int(pq.TransactionStatus.ACTIVE)
IN_TRANSACTION = int(pq.TransactionStatus.INTRANS)
ABORTED = int(pq.TransactionStatus.INERROR)
BROKEN = int(pq.TransactionStatus.UNKNOWN)
FAILED = int(pq.ExecStatus.FATAL_ERROR)

# A cancel request that overtakes its statement has no effect, so it is sent again after this.
_CANCEL_AGAIN_AFTER = 0.1
_REGISTER_AGAIN_AFTER = 0.1
# For this long after an answer, the socket is not asked whether the session has ended since.
_TRUST = 0.001
# How much a pipeline or a COPY that never has to wait may do before other tasks get to run.
_STEPS_AT_ONCE = 128


class Waiter:
    """Runs the exchanges of one connection, one at a time, and knows why it has closed."""

    def __init__(self, conn: psycopg.AsyncConnection[Any], cancel_timeout: float) -> None:
        self._conn = conn
        self._pgconn = conn.pgconn
        self._loop = asyncio.get_running_loop()
        self.fileno = conn.pgconn.socket
        #: How long a cancelled exchange may take to end, before the connection is dropped.
        self.cancel_timeout = cancel_timeout
        #: An exchange that no task is waiting for: one that was cancelled, or a reset.
        self.background: asyncio.Future[None] | None = None
        self._exchange: tuple[PQGen[Any], Context, asyncio.Future[Any]] | None = None
        self._registered_for = 0
        self._timer: asyncio.TimerHandle | None = None
        self._steps = 0
        self._answered_at = 0.0
        self.wakeups = 0  # how often the socket has been ready
        self._is_shared = False  # a borrower may be watching the socket too
        self._is_in_psycopg = False
        self._is_dropped = False

        # libpq takes an error that comes between statements for a notice.
        self._fatal_error: psycopg.Error | None = None
        self._pass_notice_on = self._pgconn.notice_handler
        self._pgconn.notice_handler = self._on_notice

    @property
    def is_waiting(self) -> bool:
        """Whether an exchange waits for the server."""
        return self._exchange is not None and not self._exchange[2].done()

    def _on_notice(self, notice: PGresult) -> None:
        field = pq.DiagnosticField
        if notice.error_field(field.SEVERITY_NONLOCALIZED) in (b"FATAL", b"PANIC"):
            # Not built on `notice`, which libpq frees when this returns.
            state = (notice.error_field(field.SQLSTATE) or b"").decode()
            kind: type[psycopg.Error] = psycopg.OperationalError
            with contextlib.suppress(KeyError):
                kind = psycopg.errors.lookup(state)
            reason = notice.error_field(field.MESSAGE_PRIMARY) or b""
            self._fatal_error = kind(reason.decode(self._conn.info.encoding, "replace"))
        if self._pass_notice_on is not None:
            self._pass_notice_on(notice)

    def fatal_error(self) -> psycopg.Error | None:
        """The error with which the server ended the session, if that has been read."""
        if self._pgconn.transaction_status != BROKEN:
            self._pgconn.is_busy()  # which parses what has been read
        return self._fatal_error

    def has_unread_input(self) -> bool:
        """Whether the server has spoken unasked, as it does when it ends the session."""
        return time.monotonic() - self._answered_at > _TRUST and has_input(self.fileno)

    def raise_if_closed(self) -> None:
        if self.fatal_error() or self._pgconn.transaction_status == BROKEN:
            raise self._fatal_error or psycopg.OperationalError("the connection is closed")

    async def wait(self, gen: PQGen[Result]) -> Result:
        """Run an exchange, and return its result. `finish_background` must come first."""
        try:
            try:
                wanted = self._step(gen, None)
            except StopIteration as done:
                self._steps += 1
                if self._steps >= _STEPS_AT_ONCE and self._pgconn.transaction_status == ACTIVE:
                    self._steps = 0
                    if self._pgconn.flush():  # psycopg 3.2 would put a whole COPY in memory
                        gen = _started(_flush(self._pgconn))  # type: ignore[assignment]
                        await self._continue(gen, READ | WRITE)
                    await asyncio.sleep(0)
                result: Result = done.value
            else:
                result = await self._continue(gen, wanted)
            return result
        except psycopg.OperationalError as error:
            if error.sqlstate is None and self._fatal_error is not None:
                raise self._fatal_error from error
            raise
        except (asyncio.CancelledError, KeyboardInterrupt, SystemExit):
            private.replace_pipeline_exit(self._conn, self._leave_pipeline)
            if self._pgconn.transaction_status == ACTIVE:
                self._cancel(gen)
            raise
        finally:
            self._exchange = None
            self._unregister_if_unsafe()

    @property
    def is_free(self) -> bool:
        return self.background is None and self._exchange is None

    def start(self, gen: PQGen[None]) -> None:
        """Run an exchange in the background. If it fails, the connection is dropped."""
        self.background = reply = Context().run(self._continue, gen, READ)
        reply.add_done_callback(self._stopped, context=Context())
        self._on_ready(None)

    def block(self) -> None:
        """Finish what `start` began, for a caller that cannot await."""
        if self._exchange is None or (reply := self._exchange[2]) is not self.background:
            return
        deadline = time.monotonic() + self.cancel_timeout
        while not reply.done():
            with selectors.DefaultSelector() as selector:
                selector.register(self.fileno, self._registered_for)
                if ready := selector.select(deadline - time.monotonic()):
                    self._on_ready(ready[0][1])
                else:
                    self.drop()
        self._stopped(reply)

    async def wait_in_psycopg(self, waiting: Awaitable[Result]) -> Result:
        """Leave the socket to psycopg's own loop until `waiting` is done."""
        self._unregister()
        self._is_in_psycopg = True
        try:
            return await waiting
        finally:
            self._is_in_psycopg = False
            if self._is_dropped:
                self.drop()

    def _step(self, gen: PQGen[Any], ready: Any) -> int:
        """Run `gen` until it has to wait, and return what for."""
        wanted: int = gen.send(ready)
        if wanted & WRITE:
            for _ in range(_STEPS_AT_ONCE):
                if not wanted & WRITE or self._pgconn.flush():  # the socket is full
                    break
                wanted = gen.send(WRITE)
        return wanted

    def _continue(self, gen: PQGen[Any], wanted: int) -> asyncio.Future[Any]:
        reply = self._loop.create_future()
        self._exchange = (gen, copy_context(), reply)
        self._steps = 0
        if wanted != self._registered_for:
            Context().run(self._register, wanted)
        return reply

    def _on_ready(self, ready: int | None) -> None:
        if self._exchange is None or self._exchange[2].done():
            self._answered_at = 0.0
            self._unregister()
            return
        gen, context, reply = self._exchange
        self.wakeups += 1
        try:
            wanted = context.run(self._step, gen, ready)
            if wanted != self._registered_for:
                self._register(wanted)
            return
        except StopIteration as done:
            reply.set_result(done.value)
            self._answered_at = time.monotonic()
        except BaseException as error:
            reply.set_exception(error)
        self._unregister_if_unsafe()

    def _register(self, wanted: int) -> None:
        self._unregister()
        self._registered_for = wanted
        if wanted & READ:
            self._loop.add_reader(self.fileno, self._on_ready, READ)
        if wanted & WRITE:
            self._loop.add_writer(self.fileno, self._on_ready, WRITE)
        self._timer = self._loop.call_later(_REGISTER_AGAIN_AFTER, self._register_again)

    def _register_again(self) -> None:
        # uvloop reports a reset socket once and then forgets it, perhaps before all has been read.
        if self._exchange is None:
            self._unregister()
        else:
            self._register(self._registered_for)

    def _unregister(self) -> None:
        registered, self._registered_for = self._registered_for, 0
        if self._timer is not None:
            self._timer.cancel()
        if registered & WRITE:
            with contextlib.suppress(OSError):  # libpq has closed it
                self._loop.remove_writer(self.fileno)
        if registered & READ:
            self._loop.remove_reader(self.fileno)

    def _unregister_if_unsafe(self) -> None:
        # libpq closes a socket that fails, and its number may be in use again at once.
        if self._is_shared or self._pgconn.transaction_status == BROKEN:
            self._unregister()

    def share(self, is_shared: bool) -> None:
        """Say whether a borrower may be watching, or closing, the socket itself."""
        self._is_shared = is_shared
        if self._exchange is None:
            self._unregister_if_unsafe()

    def _leave_pipeline(self) -> None:
        if self._pgconn.transaction_status == BROKEN:
            return
        if self.background is not None or not _left_pipeline_mode(self._pgconn):
            self._cancel(_started(_skip_pipeline(self._pgconn)))

    async def discard_statement(self) -> None:
        """Stop a statement that no exchange is waiting for, and skip its results."""
        self._cancel(_started(_skip_results(self._pgconn)))
        await self.finish_background()

    async def finish_background(self) -> None:
        """Wait until no exchange is left in the background."""
        while self.background is not None:
            await asyncio.wait([self.background])

    def _cancel(self, gen: PQGen[Any]) -> None:
        """Have the server stop its statement, and finish `gen`, before any other exchange."""
        work = self._stop(gen, after=self.background)
        task = asyncio.Task(work, loop=self._loop, name="asyncpool cancel", context=Context())
        task.add_done_callback(self._stopped, context=Context())
        self.background = task

    async def _stop(self, gen: PQGen[Any], after: asyncio.Future[None] | None) -> None:
        async with asyncio.timeout(self.cancel_timeout):
            if after is not None:
                await after
            await request_cancel(self._conn)
            # With nothing ready, `gen` says again what it is waiting for.
            reply = self._continue(gen, self._registered_for)
            self._on_ready(0)
            try:
                while not reply.done():
                    await asyncio.wait([reply], timeout=_CANCEL_AGAIN_AFTER)
                    if not reply.done():
                        await request_cancel(self._conn)
            finally:
                self._exchange = None
                if reply.done():
                    reply.exception()  # the statement's error is nobody's business now

    def _stopped(self, task: asyncio.Future[None]) -> None:
        if self.background is task:
            self.background = self._exchange = None
        if task.cancelled() or task.exception() is not None:
            self.drop()

    def drop(self) -> None:
        """Close the connection now. An exchange under way fails."""
        self._is_dropped = True
        if not self._loop.is_closed():
            if self._is_in_psycopg:
                self._shut_down()  # its loop watches the socket, so the number must stay taken
                return
            self._unregister()
            if self.background is not None:
                self.background.cancel()
            if self._exchange is not None and not self._exchange[2].done():
                error = psycopg.OperationalError("the connection is closed")
                self._exchange[2].set_exception(error)
        self._pgconn.finish()

    def _shut_down(self) -> None:
        with contextlib.suppress(OSError, psycopg.OperationalError):
            sock = socket.socket(fileno=self._pgconn.socket)
            try:
                sock.shutdown(socket.SHUT_RDWR)
            finally:
                sock.detach()


def pass_notifications_on(pgconn: PGconn) -> None:
    """Give those that libpq has read to its handler, as each of psycopg's exchanges does."""
    while (notification := pgconn.notifies()) is not None:
        if pgconn.notify_handler is not None:
            pgconn.notify_handler(notification)


def _started(gen: PQGen[None]) -> PQGen[None]:
    next(gen)
    return gen


def _left_pipeline_mode(pgconn: PGconn) -> bool:
    try:
        pgconn.exit_pipeline_mode()
    except psycopg.OperationalError:
        return False
    return True


def _flush(pgconn: PGconn) -> PQGen[None]:
    yield private.PAUSE
    yield from generators.send(pgconn)


def _skip_pipeline(pgconn: PGconn) -> PQGen[None]:
    yield private.PAUSE
    pgconn.pipeline_sync()
    yield from generators.send(pgconn)
    while pgconn.transaction_status != BROKEN and not _left_pipeline_mode(pgconn):
        yield from generators.fetch(pgconn)


def _skip_results(pgconn: PGconn) -> PQGen[None]:
    yield private.PAUSE
    results = yield from generators.execute(pgconn)
    if results and results[-1].status == pq.ExecStatus.COPY_OUT:
        while isinstance((yield from generators.copy_from(pgconn)), memoryview):
            pass
