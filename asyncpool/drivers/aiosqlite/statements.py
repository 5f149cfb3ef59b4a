"""Running statements in a connection's thread, and keeping track of their transaction."""

from __future__ import annotations

import sqlite3
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, dropwhile, islice
from time import monotonic
from typing import Any, TypeVar

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.aiosqlite import pragmas, scripts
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


class Busy(Exception):
    """A statement had no effect for want of a lock, and may be tried again."""

    def __init__(self, error: sqlite3.Error) -> None:
        self.error = error


class Statements:
    """What runs in the thread. The loop reads the attributes between jobs."""

    def __init__(self, session: Session, file: OpenFile) -> None:
        self.session, self.raw, self.file = session, session.raw, file
        #: Each of these holds a snapshot, which a rollback does not release.
        self.half_read: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()
        self.is_managed = False  # inside `Pool.transaction`
        self.lost_to: str | None = None  # why SQLite rolled back on its own
        self.pragmas_before: dict[str, Any] = {}  # those that one transaction has changed
        # As the last job left them. Asking a recent SQLite instead would block the loop, and
        # with it every thread, for as long as a statement runs.
        self.is_open = self.holds_write_lock = False
        self.total_changes = 0
        self._was_interrupted = False  # during the running job
        # These three are about the current transaction.
        self._began_with_lock = self._tried_to_write = False
        self._changes_before = 0

    def attempt(
        self,
        work: Callable[..., T],
        args: tuple[Any, ...],
        polls: bool,
        read_only: bool,
        is_shortcut: bool,
    ) -> T:
        """Do a borrower's `work`. With `polls`, this may raise `Busy`."""
        raw, session = self.raw, self.session
        if self.lost_to is not None:
            raise UncommittedWork(f"SQLite rolled the transaction back after {self.lost_to}")
        was_open, began = raw.in_transaction, 0.0
        has_work_to_lose = was_open and self._has_changed()
        try:
            # Zeroing takes time, so it is done only if SQL or a cursor may show the counters.
            if session.calls_counters or (session.may_have_rowid and not (is_shortcut or was_open)):
                self._zero_counters()
            if not was_open:
                self._forget_transaction()
            session.set_mode(_POLL if polls else None, read_only or session.stays_read_only)
            began = monotonic()
            result = work(*args)
        except sqlite3.Error as error:
            if refusal := session.refusal:
                session.refusal = None
                raise refusal from None
            if session.needs_rerun:
                session.needs_rerun = False
                if not was_open:
                    self._end_transaction()
                if not (session.calls_counters and session.has_old_counters):
                    polls = read_only = False  # it is a PRAGMA that the mode gets in the way of
                return self.attempt(work, args, polls, read_only, is_shortcut)
            if session.lock_wait is not None and error_code(error) in _LOCK_ERRORS:
                if not was_open:
                    self._end_transaction()
                    raise Busy(error) from None
                # Where waiting would be a deadlock, SQLite refuses without sleeping first.
                if raw.in_transaction and monotonic() - began >= _POLL:
                    raise Busy(error) from None
            session.may_have_rowid = True  # even an insert that failed leaves one
            if was_open:
                self._note_if_lost(error, has_work_to_lose)
            else:
                self._tried_to_write = not session.stays_read_only  # sqlite3 began it for that
            raise
        if self.file.is_immutable:
            self.file.check()
        elif not raw.in_transaction and self._has_changed():
            self.file.check()
            self.file.limit_wal(session, lambda: self._was_interrupted)
        return result

    def _zero_counters(self) -> None:
        if self.session.has_old_counters:
            self.session.zero_counters()
            self._changes_before = self.raw.total_changes

    def _forget_transaction(self) -> None:
        self._changes_before = self.raw.total_changes
        self._began_with_lock = self._tried_to_write = self.session.altered_schema = False

    def _has_changed(self) -> bool:
        return self.session.altered_schema or self.raw.total_changes != self._changes_before

    def _note_if_lost(self, error: sqlite3.Error, had_work: bool) -> None:
        """Some errors end the whole transaction. The borrower may catch one and go on."""
        if (self.is_managed or (had_work and self._has_changed())) and not self.raw.in_transaction:
            self.lost_to = f"an error ({error})"

    def interrupt(self) -> None:
        """Stop the running job. This is called from the loop."""
        self._was_interrupted = True
        self.raw.interrupt()

    def after_job(self) -> None:
        """Update what the loop may read while a later job runs."""
        if self._was_interrupted:
            self._was_interrupted = False
            self.close_cursors()  # nothing else runs while one is open
        self.is_open, self.total_changes = self.raw.in_transaction, self.session.total_changes()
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
            if error_code(error) != sqlite3.SQLITE_ERROR or self.session.compiles(sql):
                raise
            self.session.reread_schema()
            cursor.execute(sql, parameters)
        if cursor.lastrowid:
            self.session.may_have_rowid = True
        if cursor.rowcount >= 0:
            self._tried_to_write = True
        elif not was_open and self.raw.in_transaction:
            self._began_with_lock = scripts.begins_with_write_lock(sql)
        return cursor

    def executemany(
        self, cursor: sqlite3.Cursor, sql: str, first: list[Any], rest: Iterator[Any]
    ) -> None:
        """`first` keeps a row for the next attempt. Past that row there can be none."""

        def stop_polling() -> Iterator[Any]:
            self._tried_to_write = self.session.may_have_rowid = True
            self.session.set_mode(None, self.session.stays_read_only)
            yield from ()

        first += islice(rest, 1 - len(first))
        cursor.executemany(sql, chain(first, stop_polling(), rest))

    def executescript(self, cursor: sqlite3.Cursor, script: str) -> None:
        """sqlite3 commits before a script, which must not happen in `Pool.transaction`."""
        if self.is_managed:
            self._run_in_transaction(cursor, scripts.parse(script))
            cursor.fetchall()
            return
        self.raw.commit()
        self.file.check()
        self._forget_transaction()
        try:
            self._run_as_written(cursor, script)
        except sqlite3.Error:
            if not self.raw.in_transaction:
                self._forget_transaction()  # what the script changed before is committed
            raise

    def execute_fetchall(self, sql: str, parameters: Any) -> list[Any]:
        cursor = self.raw.cursor()
        try:
            return self.execute(cursor, sql, parameters).fetchall()
        finally:
            cursor.close()

    def execute_insert(self, sql: str, parameters: Any) -> Any:
        self.execute_fetchall(sql, parameters)
        return self.raw.execute("SELECT last_insert_rowid()").fetchone()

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

    # For `Pool.transaction` and the shortcuts, such as `Pool.execute`

    def begin(self, readonly: bool, settings: Mapping[str, str]) -> None:
        session = self.session
        if settings:
            session.set_mode()
            # First, as SQLite ignores or refuses some of them inside a transaction.
            for name, value in settings.items():
                self.pragmas_before.setdefault(name, session.pragma(name))
                session.set_pragma(name, value)
            session.set_mode(_POLL)
        self.raw.execute("BEGIN" if readonly else "BEGIN IMMEDIATE")
        self.is_managed = True
        self._began_with_lock, session.stays_read_only = not readonly, readonly

    def run_and_commit(
        self, sql: str, parameters: Any, take: Callable[[sqlite3.Cursor], Any] | None, writes: bool
    ) -> Any:
        """Run a statement or a script. Returns what `take` reads, or else the row count."""
        cursor, session = self.raw.cursor(), self.session
        session.is_lone_statement = True
        try:
            try:
                self.execute(cursor, sql, parameters)
            except sqlite3.DatabaseError as error:
                may_be_script = isinstance(error, sqlite3.ProgrammingError) or session.refusal
                if parameters or not may_be_script or len(script := scripts.parse(sql)) < 2:
                    raise
                session.refusal = None
                self._run_script(cursor, script)
            rows = None if take is None else take(cursor)
            if writes:
                deque(cursor, maxlen=0)  # closing it early would hide an error in its last step
            result = cursor.rowcount if take is None else rows
        finally:
            session.is_lone_statement = False
            cursor.close()
        if self.raw.in_transaction:
            self._commit_unless_locked()
        return result

    def run_many_and_commit(self, sql: str, rows: Iterable[Any]) -> None:
        """Run a statement for each row, as one transaction. No row is taken before the lock."""
        self._lock_and_stop_polling()
        self.session.may_have_rowid = True
        self.raw.executemany(sql, rows)
        self._commit_unless_locked()

    def _run_script(self, cursor: sqlite3.Cursor, script: list[scripts.Statement]) -> None:
        """Run a script as one transaction, unless it has its own."""
        # PRAGMAs at the top go first, as SQLite ignores or refuses some inside a transaction.
        body = list(dropwhile(lambda statement: statement.is_setting, script))
        self.session.is_lone_statement = not body
        self._run_each(cursor, script[: len(script) - len(body)])
        if not body:
            return
        cursor.fetchall()
        self._lock_and_stop_polling()
        if not any(statement.is_begin for statement in body):
            self._run_in_transaction(cursor, body)
            return
        self._end_transaction()  # it only served to wait for the lock
        self._run_as_written(cursor, "".join(statement.sql for statement in body[:-1]))
        was_open = self.raw.in_transaction
        cursor.execute(body[-1].sql)
        if was_open and self.raw.in_transaction:
            raise UncommittedWork("the script's last transaction has no COMMIT; it was rolled back")

    def _run_as_written(self, cursor: sqlite3.Cursor, script: str) -> None:
        # Here no statement can be run again, so nothing may be out of date.
        self._zero_counters()
        self.session.reread_schema()
        self.session.may_have_rowid = True
        cursor.executescript(script)

    def _run_in_transaction(self, cursor: sqlite3.Cursor, script: list[scripts.Statement]) -> None:
        # Turning foreign keys on again at the very end is the one change that may be ignored.
        is_on = self.session.switches["foreign_keys"]
        for statement in dropwhile(lambda last: last.is_setting, reversed(script)):
            value = statement.value if statement.is_setting else None
            if statement.name == "foreign_keys" and value and pragmas.is_on(value) != is_on:
                raise ignored_pragma(value)
        self._run_each(cursor, script)

    def _run_each(self, cursor: sqlite3.Cursor, script: list[scripts.Statement]) -> None:
        """The rows of the last statement are left in `cursor`."""
        for statement in script:
            cursor.fetchall()
            try:
                self.execute(cursor, statement.sql, ())
            except sqlite3.Error:
                if not (self.session.needs_rerun and self.session.lock_wait is None):
                    raise
                self.session.needs_rerun = False  # of this statement alone, not the script
                self._zero_counters()
                self.execute(cursor, statement.sql, ())

    def _lock_and_stop_polling(self) -> None:
        self.raw.execute("BEGIN IMMEDIATE")
        self.session.set_mode()  # what follows cannot be tried again

    def _commit_unless_locked(self) -> None:
        if self._was_interrupted:
            raise sqlite3.OperationalError("interrupted")
        try:
            self.raw.commit()
        except sqlite3.OperationalError as error:
            # Without WAL, readers hold up a commit. The caller then waits for them.
            if error_code(error) != sqlite3.SQLITE_BUSY or not self.raw.in_transaction:
                raise

    # For the end of a lease

    def end_lease(self) -> bool:
        """End everything that a lease has left going, and tell whether writes were lost."""
        session = self.session
        self.close_cursors()  # SQLite counts a statement's changes when it ends
        lost_work = self.lost_to is not None or (self.raw.in_transaction and self._has_changed())
        self._end_transaction()
        self.lost_to, self.is_managed, session.stays_read_only = None, False, False
        while self.pragmas_before:
            session.set_mode()
            session.set_pragma(*self.pragmas_before.popitem())
        return lost_work

    def close_cursors(self) -> None:
        for cursor in list(self.half_read):
            cursor.close()
        self.half_read.clear()

    def _end_transaction(self) -> None:
        if self.raw.in_transaction:
            self.session.execute("ROLLBACK")

    def close(self) -> None:
        self.close_cursors()
        self.file.before_close(self.session)
        self.raw.close()


def error_code(error: BaseException) -> int:
    """SQLite's extended result code, or 0 for an error that has none."""
    return getattr(error, "sqlite_errorcode", 0)
