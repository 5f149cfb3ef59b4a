"""A cursor that brings its first rows back with `execute`, which saves most trips to the thread."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import aiosqlite

if TYPE_CHECKING:
    from asyncpool.drivers.aiosqlite.connection import Connection

_ROWS_AHEAD, _SECONDS_AHEAD = 16, 0.001


class Cursor(aiosqlite.Cursor):
    """aiosqlite's cursor, on a pooled connection."""

    _conn: Connection

    def __init__(self, conn: Connection, cursor: sqlite3.Cursor) -> None:
        self.iter_chunk_size = conn._iter_chunk_size
        self._conn = conn
        self._cursor = cursor
        self._ahead: list[Any] = []  # plain tuples, as `row_factory` may yet be changed
        self._failure: Exception | None = None  # met while reading ahead, and due after those rows
        self._has_more = False  # SQLite's statement is still running

    async def execute(self, sql: str, parameters: Iterable[Any] | None = None) -> Self:
        await self._conn.run(self._start, (sql, () if parameters is None else parameters))
        return self

    async def executemany(self, sql: str, parameters: Iterable[Iterable[Any]]) -> Self:
        await self._conn.run(self._start_many, (sql, [], iter(parameters)))
        return self

    async def executescript(self, sql_script: str) -> Self:
        await self._conn.run(self._start_script, (sql_script,), hasty=False)
        return self

    async def fetchone(self) -> Any:
        rows = self._take(1) if self._ahead else await self._fetch(1)
        return rows[0] if rows else None

    async def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self.arraysize if size is None else size
        return await self._fetch(size if size > 0 else None)

    async def fetchall(self) -> list[Any]:
        return await self._fetch(None)

    @property
    def lastrowid(self) -> int | None:
        # SQLite cannot forget the last borrower's. A new connection would say 0.
        rowid = self._cursor.lastrowid
        return rowid if self._has_more or self._conn.total_changes else rowid and 0

    async def close(self) -> None:
        if self._has_more or self._conn.worker.unfinished:
            await self._conn.in_thread(self._close)
        else:
            self._close()

    async def _fetch(self, count: int | None) -> list[Any]:
        is_enough = count is not None and count <= len(self._ahead)
        if self._conn.worker.unfinished or (self._has_more and not is_enough):
            rows: list[Any] = await self._conn.in_thread(lambda: self._read(count))
            return rows
        return self._read(count)

    def _take(self, count: int | None) -> list[Any]:
        rows = self._ahead[:count]
        del self._ahead[:count]
        cursor = self._cursor
        factory: Any = cursor.row_factory
        return rows if factory is None else [factory(cursor, row) for row in rows]

    def _read(self, count: int | None) -> list[Any]:
        rows = self._take(count)
        if len(rows) == count:
            return rows
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        statements, cursor = self._conn.statements, self._cursor
        try:
            # With no statement running, this only raises if the cursor is closed.
            rows += cursor.fetchall() if count is None else cursor.fetchmany(count - len(rows))
        except sqlite3.Error as error:
            if statements.is_managed and self._has_more:
                statements.note_failure(error)
            raise
        if len(rows) != count:
            self._forget()
        return rows

    def _start(self, sql: str, parameters: Any) -> None:
        statements, cursor = self._conn.statements, self._cursor
        self._forget()
        statements.execute(cursor, sql, parameters)
        if cursor.description is None:
            return
        ahead, factory, deadline = self._ahead, cursor.row_factory, monotonic() + _SECONDS_AHEAD
        cursor.row_factory = None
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
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) != sqlite3.SQLITE_ERROR:
                ahead.clear()
                raise  # not about one row: it may have ended the transaction
            self._failure = error
        finally:
            cursor.row_factory = factory
        self._has_more = True
        statements.half_read.add(cursor)

    def _start_many(self, sql: str, first: list[Any], rest: Iterator[Any]) -> None:
        self._forget()
        self._conn.statements.execute_for_each(self._cursor, sql, first, rest)

    def _start_script(self, script: str) -> None:
        self._conn.statements.script(self._cursor, script)

    def _close(self) -> None:
        self._cursor.close()
        self._forget()

    def _forget(self) -> None:
        self._ahead.clear()
        if self._has_more:
            self._has_more, self._failure = False, None
            self._conn.statements.half_read.discard(self._cursor)
