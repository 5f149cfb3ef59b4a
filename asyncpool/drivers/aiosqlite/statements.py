"""Running statements in a connection's thread, and keeping track of their transaction."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, dropwhile, islice
from time import monotonic
from typing import Any, TypeVar

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.aiosqlite import pragmas, scripts
from asyncpool.drivers.aiosqlite.bytecode import Bytecode
from asyncpool.drivers.aiosqlite.control import error_code
from asyncpool.drivers.aiosqlite.file import OpenFile
from asyncpool.drivers.aiosqlite.refusals import ignored_pragma
from asyncpool.drivers.aiosqlite.session import Session

T = TypeVar("T")

# SQLite's own wait for a lock cannot be interrupted. So it waits only this long, and the event
# loop tries again.
_POLL = 0.001
_LOCK_ERRORS = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_BUSY_RECOVERY,
    sqlite3.SQLITE_LOCKED_SHAREDCACHE,
)
# Before it says so, SQLite looks for a newer schema, but gives up in silence if that is locked.
_NAME_IS_MISSING = re.compile("^no such | has no column named ")


class Busy(Exception):
    """A statement had no effect for want of a lock, and may be tried again."""

    def __init__(self, error: sqlite3.Error) -> None:
        self.error = error


class Statements:
    """What runs in the thread. The loop reads the attributes between jobs."""

    def __init__(self, session: Session, file: OpenFile) -> None:
        self.session, self.raw, self.file = session, session.raw, file
        self.control, self.counters = session.control, session.counters
        self.bytecode = Bytecode(self.control)
        #: Each of these holds a snapshot, which a rollback does not release.
        self.half_read: set[sqlite3.Cursor] = set()
        self.dropped: list[sqlite3.Cursor] = []  # those of them that nobody can read any more
        self.is_managed = False  # inside `Pool.transaction`
        self.lost_to: str | None = None  # why SQLite rolled back on its own
        self.pragmas_before: dict[str, Any] = {}  # those that one transaction has changed
        # As the last job left them. Asking a recent SQLite instead would block the loop, and
        # with it every thread, for as long as a statement runs.
        self.is_open = self.holds_write_lock = False
        self.total_changes = 0
        self.was_interrupted = False  # during the running job
        # These two are about the current transaction.
        self._began_with_lock = self._tried_to_write = False

    def attempt(
        self, work: Callable[..., T], args: tuple[Any, ...], polls: bool, read_only: bool
    ) -> T:
        """Do a borrower's `work`. With `polls`, this may raise `Busy`."""
        raw, session, control, counters = self.raw, self.session, self.control, self.counters
        if self.lost_to is not None:
            raise UncommittedWork(f"SQLite rolled the transaction back after {self.lost_to}")
        while self.dropped:
            self.close_cursor(self.dropped.pop())
        was_open, began = raw.in_transaction, 0.0
        has_work_to_lose = was_open and self._has_changed()
        if not was_open:
            self._forget_transaction()
        lock_wait = _POLL if polls else None
        forbids_writes = read_only or session.stays_read_only or None
        try:
            if lock_wait is not control.lock_wait or forbids_writes is not control.read_only:
                control.set_mode(lock_wait, forbids_writes)
            if counters.are_called:
                counters.zero()
            began = monotonic()
            result = work(*args)
        except sqlite3.Error as error:
            if refusal := session.refusal:
                session.refusal = None
                raise refusal from None
            if session.needs_rerun:
                session.needs_rerun = False
                if not was_open:
                    self.control.roll_back()
                if not (counters.are_called and counters.are_old):
                    polls = read_only = False  # it is a PRAGMA that the mode gets in the way of
                return self.attempt(work, args, polls, read_only)
            if control.lock_wait is not None and error_code(error) in _LOCK_ERRORS:
                if not was_open:
                    self.control.roll_back()
                    raise Busy(error) from None
                # Where waiting would be a deadlock, SQLite refuses without sleeping first.
                if raw.in_transaction and monotonic() - began >= _POLL:
                    raise Busy(error) from None
            if was_open:
                self._note_if_lost(error, has_work_to_lose)
            else:
                self._tried_to_write = not session.stays_read_only  # sqlite3 began it for that
            raise
        if self.file.is_immutable:
            self.file.check()
        elif not raw.in_transaction and self._has_changed():
            self.file.check()
            self.file.limit_wal(control, lambda: self.was_interrupted)
        return result

    def _forget_transaction(self) -> None:
        self.counters.before_transaction = self.raw.total_changes
        self._began_with_lock = self._tried_to_write = self.session.altered_schema = False

    def _has_changed(self) -> bool:
        changed_rows = self.raw.total_changes != self.counters.before_transaction
        return changed_rows or self.session.altered_schema

    def _note_if_lost(self, error: sqlite3.Error, had_work: bool) -> None:
        """Some errors end the whole transaction. The borrower may catch one and go on."""
        if (self.is_managed or (had_work and self._has_changed())) and not self.raw.in_transaction:
            self.lost_to = f"an error ({error})"

    def interrupt(self) -> None:
        """Stop the running job. This is called from the loop."""
        self.was_interrupted = True
        self.raw.interrupt()

    def after_job(self) -> None:
        """Update what the loop may read while a later job runs."""
        if self.was_interrupted:
            self.was_interrupted = False
            self.close_cursors()  # nothing else runs while one is open
        self.is_open, self.total_changes = self.raw.in_transaction, self.counters.total_changes()
        if self.counters.is_attached and not (self.is_open or self.half_read):
            self.counters.detach()
        self.holds_write_lock = self.is_open and (self._began_with_lock or self._wrote_to_file())

    def _wrote_to_file(self) -> bool:
        has_written = self._tried_to_write or self._has_changed()
        return has_written and not self.session.wrote_private_table

    # For a borrowed connection and its cursors

    def execute(self, cursor: sqlite3.Cursor, sql: str, parameters: Any) -> sqlite3.Cursor:
        was_open = self.raw.in_transaction
        try:
            cursor.execute(sql, parameters)
        except sqlite3.OperationalError as error:
            if not self._may_be_old_schema(error, sql):
                raise
            self.control.reread_schema()
            cursor.execute(sql, parameters)
        if cursor.rowcount >= 0:
            self._tried_to_write = True
        elif not was_open and self.raw.in_transaction:
            self._began_with_lock = scripts.begins_with_write_lock(sql)
        return cursor

    def _may_be_old_schema(self, error: sqlite3.Error, sql: str) -> bool:
        """Whether a statement did not compile, and might once the schema has been read again."""
        if error_code(error) != sqlite3.SQLITE_ERROR:
            return False
        return bool(_NAME_IS_MISSING.search(str(error))) or not self.control.compiles(sql)

    def executemany(
        self, cursor: sqlite3.Cursor, sql: str, first: list[Any], rest: Iterator[Any]
    ) -> None:
        """`first` keeps a row for the next attempt. Past that row there can be none."""

        def stop_polling() -> Iterator[Any]:
            self._tried_to_write = True
            self.control.set_mode(None, self.control.read_only)
            yield from ()

        first += islice(rest, 1 - len(first))
        rows = chain(first, stop_polling(), rest)
        if "returning" in str(sql).lower():  # sqlite3 may leave it unfinished, and so uncounted
            self.counters.zero()
        try:
            self.counters.watch(type(cursor).executemany, cursor, sql, rows)
        except sqlite3.OperationalError as error:
            is_past_first = self.control.lock_wait is None
            if is_past_first or not self._may_be_old_schema(error, sql):
                raise
            self.control.reread_schema()
            rows = chain(first, stop_polling(), rest)
            self.counters.watch(type(cursor).executemany, cursor, sql, rows)

    def executescript(self, cursor: sqlite3.Cursor, script: str) -> None:
        """sqlite3 commits before a script, which must not happen in `Pool.transaction`."""
        if self.is_managed:
            self.run_in_transaction(cursor, scripts.parse(script))
            cursor.fetchall()
            return
        self.raw.commit()
        self.file.check()
        self._forget_transaction()
        try:
            self.run_as_written(cursor, script)
        except sqlite3.Error:
            if not self.raw.in_transaction:
                self._forget_transaction()  # what the script changed before is committed
            raise

    def execute_fetchall(self, sql: str, parameters: Any) -> list[Any]:
        cursor = self.raw.cursor()
        try:
            return self.counters.watch(self._execute_and_read, cursor, sql, parameters)
        finally:
            cursor.close()

    def _execute_and_read(self, cursor: sqlite3.Cursor, sql: str, parameters: Any) -> list[Any]:
        return self.execute(cursor, sql, parameters).fetchall()

    def execute_insert(self, sql: str, parameters: Any) -> Any:
        self.execute_fetchall(sql, parameters)
        rowid = 0 if self.counters.are_old else self.raw.execute("SELECT 1").lastrowid
        return self.raw.execute('SELECT ? AS "last_insert_rowid()"', (rowid,)).fetchone()

    def fetch(self, cursor: sqlite3.Cursor, count: int | None) -> list[Any]:
        """Read on in a half-read cursor."""
        was_open = self.raw.in_transaction
        try:
            rows = cursor.fetchall() if count is None else cursor.fetchmany(count)
        except sqlite3.Error as error:
            if was_open:
                self._note_if_lost(error, had_work=True)
            raise
        if self.file.is_immutable:
            self.file.check()
        return rows

    def rollback(self) -> None:
        self.lost_to = None
        self.raw.rollback()

    # For `Pool.transaction`

    def begin(self, readonly: bool, settings: Mapping[str, str]) -> None:
        control = self.control
        if settings:
            control.set_mode()
            # First, as SQLite ignores or refuses some of them inside a transaction.
            for name, value in settings.items():
                self.pragmas_before.setdefault(name, control.pragma(name))
                control.set_pragma(name, value)
            control.set_mode(_POLL)
        self.raw.execute("BEGIN" if readonly else "BEGIN IMMEDIATE")
        self.is_managed = True
        self._began_with_lock, self.session.stays_read_only = not readonly, readonly

    # For scripts

    def run_as_written(self, cursor: sqlite3.Cursor, script: str) -> None:
        # Here no statement can be run again, so nothing may be out of date.
        self.counters.zero()
        self.control.reread_schema()
        cursor.executescript(script)

    def run_in_transaction(self, cursor: sqlite3.Cursor, script: list[scripts.Statement]) -> None:
        # Turning foreign keys on again at the very end is the one change that may be ignored.
        is_on = self.session.switches["foreign_keys"]
        for statement in dropwhile(lambda last: last.is_setting, reversed(script)):
            value = statement.value if statement.is_setting else None
            if statement.name == "foreign_keys" and value and pragmas.is_on(value) != is_on:
                raise ignored_pragma(value)
        self.run_each(cursor, script)

    def run_each(self, cursor: sqlite3.Cursor, script: list[scripts.Statement]) -> None:
        """The rows of the last statement are left in `cursor`."""
        self.counters.zero()  # no statement can be run again, so nothing may be out of date
        for statement in script:
            cursor.fetchall()
            self.execute(cursor, statement.sql, ())

    # For the end of a lease

    def end_lease(self) -> bool:
        """End everything that a lease has left going, and tell whether writes were lost."""
        session, control = self.session, self.control
        self.close_cursors()  # SQLite counts a statement's changes when it ends
        lost_work = self.lost_to is not None or (self.raw.in_transaction and self._has_changed())
        self.control.roll_back()
        self.lost_to, self.is_managed, session.stays_read_only = None, False, False
        while self.pragmas_before:
            control.set_mode()
            control.set_pragma(*self.pragmas_before.popitem())
        return lost_work

    def close_cursor(self, cursor: sqlite3.Cursor) -> None:
        cursor.close()
        self.half_read.discard(cursor)

    def close_cursors(self) -> None:
        for cursor in list(self.half_read):
            self.close_cursor(cursor)

    def close(self) -> None:
        self.close_cursors()
        self.file.before_close(self.control)
        self.raw.close()
        self.counters.close()
