"""Running statements in a connection's thread, and keeping track of their transaction."""

from __future__ import annotations

import re
import sqlite3
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from time import monotonic
from typing import Any

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.aiosqlite import pragmas
from asyncpool.drivers.aiosqlite.session import BUSY_SLICE, Session
from asyncpool.drivers.aiosqlite.worker import Worker

_takes_no_lock = re.compile(r"\s*(?:savepoint|begin(?!\s+(?:immediate|exclusive)))", re.I).match
_WORTH_WAITING = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_BUSY_RECOVERY,
    sqlite3.SQLITE_LOCKED_SHAREDCACHE,
)


class LockedOut(Exception):
    """A statement had no effect for want of a lock, and may be tried again."""

    def __init__(self, error: sqlite3.Error) -> None:
        self.error = error


class Statements:
    """What runs in the thread. The loop reads the attributes between jobs."""

    def __init__(self, session: Session, worker: Worker) -> None:
        self.session = session
        self.raw = session.raw
        self._worker = worker
        #: Each of these holds a snapshot, which a rollback does not release.
        self.half_read: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        self.is_managed = False  # inside `Pool.transaction`
        self.lost_to: str | None = None  # why SQLite rolled back behind the borrower's back
        self.pragmas_before: dict[str, Any] = {}  # those that one transaction has changed
        # As the last job left them. Asking a recent SQLite instead would block the loop, and
        # with it every thread, for as long as a statement runs.
        self.is_open = self.holds_write_lock = False
        self.total_changes = 0
        self._took_lock = False
        self._changes_before = 0

    def has_writes(self) -> bool:
        """Whether a rollback would lose work, or already has. This ends the lease's cursors."""
        self.close_cursors()  # SQLite counts a statement's changes when it ends
        return self.lost_to is not None or (self.raw.in_transaction and self._has_changed())

    def publish(self) -> None:
        """Update what the loop may read while a later job runs."""
        self.is_open, self.total_changes = self.raw.in_transaction, self.raw.total_changes
        self.holds_write_lock = self.is_open and (self._took_lock or self._has_changed())

    def _has_changed(self) -> bool:
        return self.session.altered_schema or self.raw.total_changes != self._changes_before

    def attempt(
        self, hasty: bool, guarded: bool, work: Callable[..., Any], args: tuple[Any, ...]
    ) -> Any:
        """Do `work` under an overlay. If it is `hasty`, this may raise `LockedOut`."""
        raw, session = self.raw, self.session
        if self.lost_to is not None:
            raise UncommittedWork(f"SQLite rolled the transaction back after {self.lost_to}")
        was_open = raw.in_transaction
        if not was_open:
            self._changes_before = raw.total_changes
            self._took_lock = session.altered_schema = False
        session.overlay(hasty, guarded or session.stays_read_only)
        began = monotonic()
        try:
            return work(*args)
        except sqlite3.Error as error:
            if session.refused_counter is not None:
                name, session.refused_counter = session.refused_counter, None
                raise sqlite3.ProgrammingError(
                    f"{name}() would tell of another borrower's write. Use RETURNING, or call "
                    "it inside the pool.transaction() that writes"
                ) from None
            if session.needs_bare_run:
                session.needs_bare_run = False
                if not was_open:
                    self._end_transaction()
                return self.attempt(False, False, work, args)
            if session.is_hasty and getattr(error, "sqlite_errorcode", None) in _WORTH_WAITING:
                if not was_open:
                    self._end_transaction()
                    raise LockedOut(error) from None
                # Where waiting would be a deadlock, SQLite refuses without sleeping first.
                if raw.in_transaction and monotonic() - began >= BUSY_SLICE:
                    raise LockedOut(error) from None
            if was_open:
                self.note_failure(error)
            else:
                self._took_lock = not session.stays_read_only  # sqlite3 began it for a write
            raise

    def note_failure(self, error: BaseException) -> None:
        """Remember if an error ended the open transaction, where the borrower cannot know."""
        is_unforeseen = self.is_managed or (self._worker.was_interrupted and self._has_changed())
        if is_unforeseen and not self.raw.in_transaction:
            self.lost_to = f"an error ({error})"

    def execute(self, cursor: sqlite3.Cursor, sql: str, parameters: Any) -> sqlite3.Cursor:
        """Run a borrower's statement."""
        raw = self.raw
        was_open = raw.in_transaction
        cursor.execute(sql, parameters)
        if raw.in_transaction and (cursor.rowcount >= 0 or not (was_open or _takes_no_lock(sql))):
            self._took_lock = True
        return cursor

    def execute_for_each(
        self, cursor: sqlite3.Cursor, sql: str, first: list[Any], rest: Iterator[Any]
    ) -> None:
        """Run a borrower's statement for each row. `first` keeps a row for the next attempt."""

        def past_trying_again() -> Iterator[Any]:
            self._took_lock = True
            self.session.overlay(False, self.session.stays_read_only)
            yield from ()

        first += islice(rest, 1 - len(first))
        cursor.executemany(sql, chain(first, past_trying_again(), rest))

    def fetchall(self, sql: str, parameters: Any) -> list[Any]:
        """Run a borrower's statement, and return its rows."""
        cursor = self.raw.cursor()
        try:
            return self.execute(cursor, sql, parameters).fetchall()
        finally:
            cursor.close()

    def insert(self, sql: str, parameters: Any) -> Any:
        """Run a borrower's statement, and return a row with the last rowid of this lease."""
        self.fetchall(sql, parameters)
        is_own = self.raw.total_changes != self.session.changes_before_lease
        return self.raw.execute("SELECT last_insert_rowid()" if is_own else "SELECT 0").fetchone()

    def script(self, cursor: sqlite3.Cursor, script: str) -> None:
        """Run a script. sqlite3 would commit first, which `Pool.transaction` must not."""
        if not self.is_managed:
            cursor.executescript(script)
            return
        for sql in _split(script):
            cursor.execute(sql).fetchall()

    def begin(self, readonly: bool, settings: Mapping[str, str]) -> None:
        """Open the transaction of `Pool.transaction`."""
        session = self.session
        if settings:
            session.overlay(False, False)
            # First, as SQLite ignores or refuses some of them inside a transaction.
            for name, value in settings.items():
                self.pragmas_before.setdefault(name, session.pragma(name))
                session.own(pragmas.assignment(name, value))
            session.overlay(True, False)
        self.raw.execute("BEGIN" if readonly else "BEGIN IMMEDIATE")
        self.is_managed, self._took_lock, session.stays_read_only = True, not readonly, readonly

    def alone(
        self,
        take: Callable[[sqlite3.Cursor], Any] | None,
        sql: str,
        parameters: Any,
        writes: bool = False,
    ) -> Any:
        """Run SQL as a transaction of its own. Returns what `take` reads, or the row count."""
        cursor = self.raw.cursor()
        try:
            try:
                cursor.execute(sql, parameters)
            except sqlite3.ProgrammingError:
                if parameters or len(script := list(_split(sql))) < 2:
                    raise
                self._begin_for_good()
                for statement in script:
                    cursor.fetchall()
                    cursor.execute(statement)
            result = take and take(cursor)
            if writes:
                deque(cursor, maxlen=0)  # closing it early would hide an error in its last step
            if take is None:
                result = cursor.rowcount
        finally:
            cursor.close()
        if self.raw.in_transaction:
            self._commit_unless_locked()
        return result

    def alone_for_each(self, sql: str, rows: Iterable[Any]) -> None:
        """Run a statement for each row, as one transaction. No row is taken before the lock."""
        self._begin_for_good()
        self.raw.executemany(sql, rows)
        self._commit_unless_locked()

    def _begin_for_good(self) -> None:
        self.raw.execute("BEGIN IMMEDIATE")
        self.session.overlay(False, False)  # what follows cannot be tried again

    def _commit_unless_locked(self) -> None:
        if self._worker.was_interrupted:
            raise sqlite3.OperationalError("interrupted")
        try:
            self.raw.commit()
        except sqlite3.OperationalError as error:
            # Without WAL, readers hold up a commit. The caller then waits for them.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not self.raw.in_transaction:
                raise

    def rollback(self) -> None:
        """Roll back for the borrower."""
        self.lost_to = None
        self.raw.rollback()

    def settle(self) -> None:
        """End everything that a lease has left going."""
        session = self.session
        self.close_cursors()
        self._end_transaction()
        self.lost_to, self.is_managed, session.stays_read_only = None, False, False
        if self.pragmas_before:
            session.overlay(False, False)
            while self.pragmas_before:
                session.own(pragmas.assignment(*self.pragmas_before.popitem()))

    def close_cursors(self) -> None:
        """Close the half-read cursors. After an interrupt, nothing runs while one is open."""
        for cursor in list(self.half_read):
            cursor.close()
        self.half_read.clear()

    def _end_transaction(self) -> None:
        if self.raw.in_transaction:
            self.session.own("ROLLBACK")


def _split(script: str) -> Iterator[str]:
    start = 0
    for semicolon in re.finditer(";", script):
        if sqlite3.complete_statement(sql := script[start : semicolon.end()]):
            yield sql
            start = semicolon.end()
    if script[start:].strip():
        yield script[start:]
