"""A cursor that brings its first rows back with `execute`.

aiosqlite's own makes a trip to the thread for each call. Saving those makes a point query more
than twice as fast.
"""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic
from typing import Any, Self, cast

import aiosqlite

from asyncpool.drivers.aiosqlite.control import error_code
from asyncpool.drivers.aiosqlite.runner import Runner

_ROWS_AHEAD, _SECONDS_AHEAD = 16, 0.001


class _Text(bytes):
    """A TEXT value that is yet to go through `text_factory`."""


class Cursor(aiosqlite.Cursor):
    """aiosqlite's cursor, on a pooled connection."""

    _text_type: type = str  # of the TEXT values in the rows that were read ahead
    _failure: Exception | None = None  # met while reading ahead, and due after those rows
    _has_more = False  # SQLite's statement is still running
    _has_old_rowid = False
    _ran_many = False  # sqlite3 then keeps the statement, though it has ended

    def __init__(self, conn: aiosqlite.Connection, runner: Runner) -> None:
        self._raw = runner.raw.cursor()
        super().__init__(conn, self._raw)
        self._runner = runner
        self._ahead: list[Any] = []  # plain tuples, as the factories may yet be changed

    @property
    def lastrowid(self) -> int | None:
        return 0 if self._has_old_rowid else self._raw.lastrowid

    async def execute(self, sql: str, parameters: Iterable[Any] | None = None) -> Self:
        await self._runner.run(self._start, sql, () if parameters is None else parameters)
        return self

    async def executemany(self, sql: str, parameters: Iterable[Iterable[Any]]) -> Self:
        await self._runner.run(self._start_many, sql, [], iter(parameters))
        return self

    async def executescript(self, sql_script: str) -> Self:
        runner = self._runner
        await runner.run(runner.statements.executescript, self._raw, sql_script, polls=False)
        return self

    async def fetchone(self) -> Any:
        rows = self._take(1) if self._ahead else await self._fetch(1)
        return rows[0] if rows else None

    async def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self.arraysize if size is None else size
        return await self._fetch(size if size > 0 else None)

    async def fetchall(self) -> list[Any]:
        return await self._fetch(None)

    async def close(self) -> None:
        if self._has_more or self._runner.worker.pending:
            await self._runner.worker.call(self._close)
        else:
            self._close()

    def __del__(self) -> None:
        # Freeing a statement waits for any other that is running, which would block the loop.
        if self._has_more or self._ran_many:
            statements, busy = self._runner.statements, self._runner.worker.busy
            if busy.acquire(blocking=False):
                with contextlib.suppress(sqlite3.Error):  # the connection has been closed
                    statements.close_cursor(self._raw)
                busy.release()
            else:
                statements.dropped.append(self._raw)

    async def _fetch(self, count: int | None) -> list[Any]:
        worker, is_enough = self._runner.worker, count is not None and count <= len(self._ahead)
        if worker.pending or (self._has_more and not is_enough):
            return await worker.call(partial(self._read, count))
        return self._read(count)

    def _take(self, count: int | None) -> list[Any]:
        rows = self._ahead[:count]
        del self._ahead[:count]
        if self._text_type is not str or self._runner.raw.text_factory is not str:
            rows = [tuple(map(self._convert_text, row)) for row in rows]
        factory: Any = self._raw.row_factory
        return rows if factory is None else [factory(self._raw, row) for row in rows]

    def _convert_text(self, value: Any) -> Any:
        if type(value) is not self._text_type:
            return value
        data = value.encode() if isinstance(value, str) else bytes(cast(_Text, value))
        factory = self._runner.raw.text_factory
        if factory is not str:
            return factory(data)
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise sqlite3.OperationalError(f"Could not decode to UTF-8: {error}") from None

    def _read(self, count: int | None) -> list[Any]:
        rows = self._take(count)
        if len(rows) == count:
            return rows
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        # With no statement running, this only raises if the cursor is closed.
        rows += self._runner.statements.fetch(self._raw, count and count - len(rows))
        if len(rows) != count:
            self._forget()
        return rows

    def _start(self, sql: str, parameters: Any) -> None:
        counters = self._runner.statements.counters
        if self._ahead or self._has_more:
            self._forget()
        try:
            counters.watch(self._execute_and_read_ahead, self._raw, sql, parameters)
        except BaseException:
            # A cursor that failed keeps its statement. See `__del__`.
            with contextlib.suppress(sqlite3.Error):
                self._raw.execute("")
            raise
        finally:
            self._has_old_rowid = counters.are_old

    def _execute_and_read_ahead(self, cursor: sqlite3.Cursor, sql: str, parameters: Any) -> None:
        if self._runner.statements.execute(cursor, sql, parameters).description is None:
            return
        raw, ahead = self._runner.raw, self._ahead
        row_factory, text_factory = cursor.row_factory, raw.text_factory
        deadline = monotonic() + _SECONDS_AHEAD
        cursor.row_factory = None
        raw.text_factory = self._text_type = str if text_factory is str else _Text
        try:
            for row in cursor:
                ahead.append(row)
                if len(ahead) > 1 and (len(ahead) == _ROWS_AHEAD or monotonic() > deadline):
                    break
            else:
                return
            if cursor.rowcount >= 0:
                # Until its RETURNING rows are read, a write is not counted, checked or committed.
                ahead += cursor
                return
        except Exception as error:
            if error_code(error) not in (0, sqlite3.SQLITE_ERROR):
                ahead.clear()
                raise  # not about one row: it may have ended the transaction
            if error_code(error):  # else a value was not converted, and its row is read again
                self._failure = error
        finally:
            cursor.row_factory, raw.text_factory = row_factory, text_factory
        self._has_more = True
        self._runner.statements.half_read.add(cursor)

    def _start_many(self, sql: str, first: list[Any], rest: Iterator[Any]) -> None:
        self._forget()
        self._ran_many = True
        self._runner.statements.executemany(self._raw, sql, first, rest)

    def _close(self) -> None:
        self._raw.close()
        self._forget()

    def _forget(self) -> None:
        self._ahead.clear()
        if self._has_more:
            self._has_more, self._failure = False, None
            self._runner.statements.half_read.discard(self._raw)
