"""A pooled psycopg connection: its baseline, and the way back to it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakSet

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from asyncpool.drivers import postgres
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, HAS_TEMP
from asyncpool.drivers.postgres.session import PostgresSession
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.cancel import request_cancel
from asyncpool.drivers.psycopg.statements import Statements
from asyncpool.drivers.psycopg.waiter import ACTIVE, BROKEN, IDLE, IN_TRANSACTION, Waiter

Result = TypeVar("Result")

_FAILED = int(pq.ExecStatus.FATAL_ERROR)
# A message is one transaction. If read-only, it would wait when left serializable and deferrable.
_PLAIN_ISOLATION = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
# Planning the check that opens a reset is half of its work, so it is prepared when others are.
_CHECK_NAME = "asyncpool_check"


class PooledConnection(private.Hooked):
    """psycopg's connection, waiting through its session's `Waiter`."""

    session: Session

    def wait(self, gen: PQGen[Result], *args: Any, **limits: Any) -> Any:
        if args or limits:  # only `notifies` has them, and they differ between versions
            self.session.note_exchange()
            return self.session.waiter.wait_in_psycopg(super().wait(gen, *args, **limits))
        return self.session.wait(gen)

    async def stop_statement(self) -> None:
        waiter = self.session.waiter
        await waiter.finish_cancel()
        if self.pgconn.transaction_status == ACTIVE:
            try:
                async with asyncio.timeout(waiter.cancel_timeout):
                    await request_cancel(self)
            except (psycopg.Error, TimeoutError):
                waiter.drop()

    async def close(self) -> None:
        private.mark_closed(self)
        self.session.waiter.drop()


@functools.cache
def _pooled(base: type[private.Connection]) -> type[PooledConnection]:
    """A user's subclass goes first, so that its methods reach ours through `super`."""
    bases = (PooledConnection,) if base is psycopg.AsyncConnection else (base, PooledConnection)
    return type(base.__name__, bases, {"__module__": base.__module__})


class Session(PostgresSession):
    """What the pool keeps beside one connection."""

    def __init__(self, conn: Any, cancel_timeout: float) -> None:
        conn.__class__ = _pooled(conn.__class__)
        conn.session = self
        self.conn: PooledConnection = conn
        self.pgconn = self.conn.pgconn
        self.waiter = Waiter(conn, cancel_timeout)
        self.statements = self.conn.hooks = Statements(conn, self._fetch)
        self.statements.record = lambda texts: self.init_texts.extend(texts)
        self.writes_query = postgres.WRITES_QUERY
        self.is_reset = False  # and nothing has been sent since
        self._last_prepared: tuple[bytes | None, int] | None = None  # as of the last comparison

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

    def abort(self) -> None:
        self.waiter.drop()

    def wait(self, gen: PQGen[Result]) -> Awaitable[Result]:
        """Run an exchange, whether psycopg's or the pool's."""
        if self.waiter.cancel_task is not None or private.is_entering_pipeline(self.conn):
            return self._wait_when_ready(gen)
        self.note_exchange()
        return self.waiter.wait(gen)

    async def _wait_when_ready(self, gen: PQGen[Result]) -> Result:
        await self.waiter.finish_cancel()
        self.note_exchange()
        if private.is_entering_pipeline(self.conn):
            # Two exchanges, as one that is cancelled is still finished, and nothing would leave it.
            await self.waiter.wait(self.statements.before_pipeline())
        return await self.waiter.wait(gen)

    def note_exchange(self) -> None:
        """Say that an exchange is about to start."""
        self.is_reset = False
        status = self.pgconn.transaction_status
        if status == IDLE:
            self.may_have_written = self.statements.has_work = False
        # Outside a pipeline, an exchange on an active connection continues a stream or a COPY.
        elif status == IN_TRANSACTION or (status == ACTIVE and self.pgconn.pipeline_status):
            self.may_have_written = True
        elif status == BROKEN:
            self.waiter.raise_if_closed()

    async def run(self, sql: str, values: list[str] | None = None) -> list[PGresult]:
        """Run the pool's own SQL, in no transaction but one that is open already."""
        return await self.wait(self._run(sql, values))

    async def fetch(self, sql: str) -> list[list[str | None]]:
        return await self.wait(self._fetch(sql))

    def _attempt(self, send: Callable[..., None], *arguments: Any) -> PQGen[list[PGresult]]:
        send(*arguments)
        results: list[PGresult] = yield from private.generators.execute(self.pgconn)
        return results

    def _run(self, sql: str, values: list[str] | None = None) -> PQGen[list[PGresult]]:
        pgconn = self.pgconn
        if values:
            encoded = [value.encode(self.conn.info.encoding) for value in values]
            results = yield from self._attempt(pgconn.send_query_params, sql.encode(), encoded)
        else:
            encoding = "ascii" if sql.isascii() else self.conn.info.encoding
            results = yield from self._attempt(pgconn.send_query, sql.encode(encoding))
        if results[-1].status == _FAILED:  # an error ends the message
            raise private.error_from(results[-1], self.conn.info.encoding)
        return results

    def _fetch(self, sql: str) -> PQGen[list[list[str | None]]]:
        results = yield from self._run(sql)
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
            while (notification := pgconn.notifies()) is not None:
                if pgconn.notify_handler is not None:
                    pgconn.notify_handler(notification)
            yield private.WAIT_TO_READ
            pgconn.consume_input()

    def mark_baseline(self, *, unlock: bool) -> None:
        """Take the client's state as it is now for the baseline, and write the reset."""
        conn, plans = self.conn, self.statements.plans
        if plans is not None:
            calls = self.baseline.unlock_calls if unlock else []
            self._check_sql = _check(plans.missed_query, *calls)
            self._reset_sql = "; ".join(self.baseline.reset_statements(unlock=False))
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
            or self.waiter.cancel_task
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
            await self.waiter.finish_cancel()  # which may have a pipeline to leave
            async with self.conn.lock:
                has_written = await self.has_written()
            async for row in rows:
                self.may_have_written &= has_written
                yield row

    async def end_operations(self) -> None:
        """End what the borrower left going, or the garbage collector would, in another's lease."""
        await self.waiter.finish_cancel()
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

    async def reset(self, first: str = "") -> list[PGresult]:
        """Return the server's session to the baseline, in one round trip as a rule.

        The statements in `first` go ahead in the same message, and so do their results.
        """
        pgconn, statements = self.pgconn, self.statements
        discards = statements.reset()
        if pgconn.parameter_status(b"default_transaction_read_only") != b"off":
            first += _PLAIN_ISOLATION
        check = f"EXECUTE {_CHECK_NAME}" if statements.is_check_prepared else self._check_sql
        sql = f"{first}{check}; {self._reset_sql}; {DISCARD_PLANS if discards else ''}"
        results = await self.wait(self._attempt(pgconn.send_query, sql.encode()))
        if results[-1].status != _FAILED:
            found = results[first.count(";")]
        elif pgconn.transaction_status == IDLE:  # the check has gone, or the borrower set a timeout
            again = f"{_PLAIN_ISOLATION}{self._reset_sql}; {DISCARD_PLANS}; {self._check_sql}"
            found = (await self.run(again))[-1]
            self._last_prepared = None
        else:
            raise private.error_from(results[-1], self.conn.info.encoding)
        # A changed setting is no news after a SET, for which the plans have been discarded.
        if (missed := found.get_value(0, 1)) and (missed == HAS_TEMP.encode() or not discards):
            assert statements.plans is not None
            statements.plans.always_checks = True
            if not discards:
                await self.run(DISCARD_PLANS)
        prepared = found.get_value(0, 0)
        if (prepared, len(statements.names)) != self._last_prepared:
            await self._restore_prepared(prepared)
        if self.baseline.init_objects:
            await self.check_init_objects()
        private.keep_notifications(self.conn, self.baseline.channels)
        self.is_reset = True
        return results

    async def _restore_prepared(self, prepared: bytes | None) -> None:
        """Drop the statements that a borrower prepared by name, and forget those it dropped."""
        cached, check = self.statements.names, _CHECK_NAME.encode()
        present = set((prepared or b"").split())
        self._last_prepared = None
        self.statements.is_check_prepared = check in present
        present.discard(check)
        if present != set(cached.values()) or self.baseline.prepared:
            for key in [key for key, name in cached.items() if name not in present]:
                del cached[key]
            ours = {name.decode() for name in (*cached.values(), check)}
            await self.drop_prepared(lambda name: name not in ours)
        elif self.statements.is_check_prepared or not cached:
            self._last_prepared = (prepared, len(cached))
        if cached and not self.statements.is_check_prepared:
            prepare = self._attempt(self.pgconn.send_prepare, check, self._check_sql.encode())
            self.statements.is_check_prepared = (await self.wait(prepare))[0].status != _FAILED


@functools.lru_cache(maxsize=8)
def _check(missed_query: str, *calls: str) -> str:
    """Gives the prepared statements, with * for any made in SQL, and what `Plans` has missed."""
    names = "pg_catalog.string_agg(CASE WHEN from_sql THEN '*' ELSE name END, ' ')"
    columns = ", ".join((names, f"({missed_query})", *calls))
    return f"SELECT {columns} FROM pg_catalog.pg_prepared_statement()"
