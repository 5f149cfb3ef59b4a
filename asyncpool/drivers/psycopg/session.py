"""A pooled psycopg connection: its baseline, and the way back to it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakSet

import psycopg
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from asyncpool.drivers import postgres
from asyncpool.drivers.postgres.session import PostgresSession
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.cancel import request_cancel
from asyncpool.drivers.psycopg.pipeline import Prefix
from asyncpool.drivers.psycopg.reset import Reset
from asyncpool.drivers.psycopg.statements import Statements
from asyncpool.drivers.psycopg.waiter import (
    ACTIVE,
    BROKEN,
    FAILED,
    IDLE,
    IN_TRANSACTION,
    Waiter,
    pass_notifications_on,
)

Result = TypeVar("Result")


class PooledConnection(private.Hooked):
    """psycopg's connection, waiting through its session's `Waiter`."""

    session: Session

    def wait(self, gen: PQGen[Result], *args: Any, **limits: Any) -> Any:
        if args or limits:  # only `notifies` has them, and they differ between versions
            return self._wait_in_psycopg(gen, *args, **limits)
        return self.session.wait(gen)

    async def _wait_in_psycopg(self, gen: PQGen[Result], *args: Any, **limits: Any) -> Result:
        await self.session.catch_up()
        self.session.note_exchange()
        return await self.session.waiter.wait_in_psycopg(super().wait(gen, *args, **limits))

    async def notifies(self, **limits: Any) -> AsyncGenerator[psycopg.Notify, None]:
        await self.session.catch_up_in_turn()  # psycopg drops those that another exchange reads
        async with contextlib.aclosing(super().notifies(**limits)) as notifications:
            async for notification in notifications:
                yield notification

    async def tpc_recover(self) -> list[psycopg.Xid]:
        await self.session.catch_up_in_turn()  # or it would roll back a BEGIN that it took along
        return await super().tpc_recover()

    async def stop_statement(self) -> None:
        waiter = self.session.waiter
        await waiter.finish_background()
        if self.pgconn.transaction_status == ACTIVE:
            try:
                async with asyncio.timeout(waiter.cancel_timeout):
                    await request_cancel(self)
            except (psycopg.Error, TimeoutError):
                waiter.drop()

    async def close(self) -> None:
        private.mark_closed(self)
        self.session.abort()


@functools.cache
def _pooled(base: type[private.Connection]) -> type[PooledConnection]:
    """A user's subclass goes first, so that its methods reach ours through `super`."""
    bases = (PooledConnection,) if base is psycopg.AsyncConnection else (base, PooledConnection)
    return type(base.__name__, bases, {"__module__": base.__module__})


class Session(PostgresSession):
    """What the pool keeps beside one connection."""

    reset: Reset  # once the baseline is set, if the session is our own

    def __init__(self, conn: Any, cancel_timeout: float, on_libpq_use: Callable[[], None]) -> None:
        conn.__class__ = _pooled(conn.__class__)
        conn.session = self
        self.conn: PooledConnection = conn
        self.pgconn = self.conn.pgconn
        self.waiter = Waiter(conn, cancel_timeout)
        self.prefix = self.conn.prefix = Prefix(self)
        self.statements = self.conn.hooks = Statements(conn, self._fetch_behind_prefix)
        self.statements.record = lambda texts: self.init_texts.extend(texts)
        self._on_libpq_use = on_libpq_use
        self.writes_query = postgres.WRITES_QUERY
        self.is_reset = False  # and nothing has been sent since

        # Set by a borrower's doings.
        self.is_altered = False
        self.blocks: list[Any] = []  # transaction(), pipeline() and copy(), entered and not left
        self.streams: WeakSet[AsyncGenerator[Any, None]] = WeakSet()
        #: Whether the last exchange to start on a working transaction found it already begun.
        self.may_have_written = False

    @property
    def announced_pid(self) -> int:
        return self.conn.info.backend_pid

    def reported(self, name: str) -> str | None:
        return self.conn.info.parameter_status(name)

    def clear_statement_cache(self) -> None:
        self.statements.names.clear()
        self.statements.to_drop.clear()
        self.statements.has_strays = True

    def abort(self) -> None:
        self.prefix.stop_timer()
        self.waiter.drop()

    @property
    def status(self) -> int:
        """libpq's transaction status, as it would be if nothing had been deferred."""
        status: int = self.pgconn.transaction_status
        if status == BROKEN or not self.prefix.is_pending or self.pgconn.pipeline_status:
            return status
        return IN_TRANSACTION if self.prefix.opening else IDLE

    def wait(self, gen: PQGen[Result]) -> Awaitable[Result]:
        """Run an exchange, whether psycopg's or the pool's."""
        if (
            self.waiter.background is not None
            or private.is_entering_pipeline(self.conn)
            or self.prefix.holds_up(gen)
        ):
            return self._wait_when_ready(gen)
        self.note_exchange()
        return self.waiter.wait(gen)

    async def _wait_when_ready(self, gen: PQGen[Result]) -> Result:
        await self.waiter.finish_background()
        if self.prefix.holds_up(gen):
            await self.catch_up()
        self.note_exchange()
        if private.is_entering_pipeline(self.conn):
            # Two exchanges, as one that is cancelled is still finished, and nothing would leave it.
            await self.waiter.wait(self.statements.before_pipeline())
        return await self.waiter.wait(gen)

    async def catch_up(self) -> None:
        """Have all that was deferred sent, and wait for the answer."""
        await self.waiter.finish_background()
        if self.prefix.is_pending:
            self.note_exchange()
            await self.waiter.wait(self.prefix.catch_up())

    async def catch_up_in_turn(self) -> None:
        """The same, for a call that looks at libpq's state before it takes psycopg's lock."""
        async with self.conn.lock:
            await self.catch_up()

    def hand_over_libpq(self) -> None:
        """Let the borrower call libpq itself. Those calls cannot await what was deferred."""
        self.alter()
        self._on_libpq_use()
        waiter = self.waiter
        waiter.block()
        if self.prefix.is_pending and self.pgconn.transaction_status not in (ACTIVE, BROKEN):
            waiter.start(self.prefix.catch_up())
            waiter.block()
        waiter.share(True)

    def note_exchange(self) -> None:
        """Say that an exchange is about to start."""
        self.is_reset = False
        status = self.pgconn.transaction_status
        if status == IDLE:
            self.may_have_written, self.statements.has_work = bool(self.prefix.opening), False
        # Outside a pipeline, an exchange on an active connection continues a stream or a COPY.
        elif status == IN_TRANSACTION or (status == ACTIVE and self.pgconn.pipeline_status):
            self.may_have_written = True
        elif status == BROKEN:
            self.waiter.raise_if_closed()

    async def run(self, sql: str, values: list[str] | None = None) -> list[PGresult]:
        """Run the pool's own SQL, in no transaction but one that is open already."""
        return await self.wait(self.run_steps(sql, values))

    async def fetch(self, sql: str) -> list[list[str | None]]:
        return await self.wait(self.fetch_steps(sql))

    def encode(self, values: list[str]) -> list[bytes]:
        encoding = self.conn.info.encoding
        return [value.encode(encoding) for value in values]

    def run_steps(self, sql: str, values: list[str] | None = None) -> PQGen[list[PGresult]]:
        """`run`, as part of another exchange."""
        if values:
            self.pgconn.send_query_params(sql.encode(), self.encode(values))
        else:
            self.pgconn.send_query(
                sql.encode("ascii" if sql.isascii() else self.conn.info.encoding)
            )
        results: list[PGresult] = yield from private.generators.execute(self.pgconn)
        if results[-1].status == FAILED:  # an error ends the message
            raise private.error_from(results[-1], self.conn.info.encoding)
        return results

    def _fetch_behind_prefix(self, sql: str) -> PQGen[list[list[str | None]]]:
        yield from self.prefix.catch_up()
        return (yield from self.fetch_steps(sql))

    def fetch_steps(self, sql: str) -> PQGen[list[list[str | None]]]:
        """`fetch`, as part of another exchange."""
        results = yield from self.run_steps(sql)
        encoding = self.conn.info.encoding

        def text(result: PGresult, row: int, column: int) -> str | None:
            value = result.get_value(row, column)
            return None if value is None else value.decode(encoding)

        return [
            [text(result, row, column) for column in range(result.nfields)]
            for result in results
            for row in range(result.ntuples)
        ]

    async def read_until_closed(self) -> None:
        """Pass on notifications as they come. libpq reads only when it is asked to."""
        await self.wait(self._read_for_ever())

    def _read_for_ever(self) -> PQGen[None]:
        pgconn = self.pgconn
        while True:
            pass_notifications_on(pgconn)
            yield private.WAIT_TO_READ
            pgconn.consume_input()

    def mark_baseline(self, *, unlock: bool) -> None:
        """Take the client's state as it is now for the baseline, and write the reset."""
        conn, plans = self.conn, self.statements.plans
        if plans is not None:
            self.reset = Reset(self, plans, unlock=unlock)
        self.statements.record = None
        self.statements.is_listening = False
        conn.adapters  # noqa: B018  (psycopg makes them when they are first asked for)
        self._attributes = dict(vars(conn))
        self._cache_limits = (conn.prepare_threshold, conn.prepared_max)
        self._callbacks = (self.pgconn.notice_handler, self.pgconn.notify_handler)

    def alter(self) -> None:
        """Give the borrower its own copies of the client's state, to change as it likes."""
        if not self.is_altered:
            self.is_altered = True
            private.copy_adapters_and_handlers(self.conn)

    def restore_client(self) -> int:
        """Undo `alter`, and return how many notify handlers the borrower had left."""
        conn, pgconn = self.conn, self.pgconn
        handlers = private.count_notify_handlers(conn)
        vars(conn).clear()
        vars(conn).update(self._attributes)
        conn.prepare_threshold, conn.prepared_max = self._cache_limits
        pgconn.notice_handler, pgconn.notify_handler = self._callbacks
        pgconn.untrace()
        pgconn.nonblocking = 1
        self.waiter.share(False)
        self.is_altered = False
        return handlers - private.count_notify_handlers(conn)

    @property
    def is_busy(self) -> bool:
        """Whether anything that the borrower began is still going on, a transaction aside."""
        return bool(
            self.blocks
            or self.conn.lock.locked()
            or self.waiter.background
            or self.pgconn.transaction_status in (ACTIVE, BROKEN)
            or self.pgconn.pipeline_status
        )

    async def has_written(self) -> bool:
        """Whether the open transaction has work to commit. Yes, if the server cannot be asked."""
        can_ask = (
            self.pgconn.transaction_status == IN_TRANSACTION and not self.pgconn.pipeline_status
        )
        return not can_ask or self.statements.has_work or bool(await self.fetch(self.writes_query))

    async def stream(self, rows: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        """Leaving a stream early aborts the transaction, so ask before it whether that wrote."""
        async with contextlib.aclosing(rows):
            await self.waiter.finish_background()  # which may have a pipeline to leave
            async with self.conn.lock:
                await self.catch_up()
                has_written = await self.has_written()
            async for row in rows:
                self.may_have_written &= has_written
                yield row

    async def end_operations(self) -> None:
        """End what the borrower left going, or the garbage collector would, in another's lease."""
        await self.waiter.finish_background()
        for stream in list(self.streams):
            await stream.aclose()
        while self.blocks:
            await self.blocks.pop().__aexit__(GeneratorExit, GeneratorExit(), None)
        async with self.conn.lock:  # held by a stream that the collector is closing
            if self.pgconn.transaction_status == ACTIVE:
                await self.waiter.discard_statement()
        self.waiter.raise_if_closed()
        if self.is_busy:
            raise RuntimeError("the borrower left a pipeline or a COPY unfinished")

    def try_defer_reset(self) -> bool:
        """Leave the reset for the next statement, unless it is known to have more to do."""
        statements, prefix = self.statements, self.prefix
        assert statements.plans is not None
        if (
            statements.plans.always_checks
            or statements.has_strays
            or statements.to_drop
            or not prefix.can_defer_reset()
            or self.waiter.has_unread_input()
        ):
            return False
        self.reset.discards |= statements.reset()
        if self.reset.discards:
            return False
        private.keep_notifications(self.conn, self.baseline.channels)
        prefix.defer_reset()
        return True

    async def await_reset(self, first: str = "") -> list[PGresult]:
        """Reset now. The statements in `first` go ahead, and so do their results."""
        self.reset.discards |= self.statements.reset()
        results = await self.wait(self.reset.run(first))
        if self.baseline.init_objects:
            await self.check_init_objects()
        private.keep_notifications(self.conn, self.baseline.channels)
        self.prefix.note_baseline()
        self.statements.has_strays, self.is_reset = False, True
        return results
