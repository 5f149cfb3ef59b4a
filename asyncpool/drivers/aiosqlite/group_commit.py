"""Running several callers' writes in one transaction, with one commit.

Nobody is answered before that commit, and only writes that can be repeated unnoticed take part. So
if anything but a constraint goes wrong, the transaction is dropped and the writes are run again:
the one at fault alone, where it meets just the error that it would have met anyway.

Only COMMIT checks deferred foreign keys. It vouches for each write as long as none could have
repaired an earlier one's violation, so a write that could is left for the next transaction.
"""

from __future__ import annotations

import copy
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from aiosqlite import Connection

from asyncpool.base.group_commit import Write
from asyncpool.drivers.aiosqlite import scripts, shortcuts
from asyncpool.drivers.aiosqlite.bytecode import Kind
from asyncpool.drivers.aiosqlite.connection import runner_of
from asyncpool.drivers.aiosqlite.control import error_code
from asyncpool.drivers.aiosqlite.statements import Statements

# The text only rules things out. It must, as SQLite applies a PRAGMA even to explain it.
_FIRST_WORDS = (*scripts.WRITING_WORDS, "with")
_LONGEST_SQL, _MOST_ROWS = 10_000, 100
_REMEMBER_FOR = 0.1
_NATIVE_TYPES = (type(None), int, float, str, bytes, bytearray, memoryview)
# A statement that is still running then is stopped, as it holds up the answers to those before it.
_TIME_LIMIT, _STEPS_BETWEEN_LOOKS = 0.05, 10_000
# After these, SQLite has undone the statement and nothing else, if the transaction is still open.
_CONSTRAINTS = (
    *(sqlite3.SQLITE_CONSTRAINT_CHECK, sqlite3.SQLITE_CONSTRAINT_FOREIGNKEY),
    *(sqlite3.SQLITE_CONSTRAINT_NOTNULL, sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY),
    *(sqlite3.SQLITE_CONSTRAINT_TRIGGER, sqlite3.SQLITE_CONSTRAINT_UNIQUE),
)
# After these, a COMMIT is known to have stored nothing.
_NOT_STORED = (
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE),
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_INTERRUPT),
)

Take = Callable[[sqlite3.Cursor], Any]


@dataclass(slots=True, eq=False, kw_only=True)
class _Write(Write):
    sql: str
    rows: Sequence[Any]  # of parameters
    is_many: bool
    take: Take | None
    kind: Kind = "alone"


class GroupCommit:
    """`takes` maps the connector's methods for one row of parameters to what they read."""

    def __init__(self, takes: Mapping[object, Take | None], executemany: object) -> None:
        self._takes, self._executemany = takes, executemany
        # Texts that lately had to run alone. To find that out each time would cost a trip.
        self._refused: set[str] = set()
        self._forget_at = 0.0

    def new_write(self, operation: object, sql: str, args: Any) -> Write | None:
        method = getattr(operation, "__func__", None)  # an override is unknown, and runs alone
        if is_many := method is self._executemany:
            if type(args) not in (list, tuple) or not 0 < len(args) <= _MOST_ROWS:
                return None
        elif method not in self._takes:
            return None
        if scripts.first_word(sql) not in _FIRST_WORDS or len(sql) > _LONGEST_SQL:
            return None
        if sql in self._refused and monotonic() < self._forget_at:
            return None
        rows = args if is_many else (shortcuts.parameters_of(args),)
        if not all(map(_can_be_bound_again, rows)):
            return None
        return _Write(sql=sql, rows=rows, is_many=is_many, take=self._takes.get(method))

    async def run(self, conn: Connection, first: _Write, others: deque[_Write]) -> None:
        runner = runner_of(conn)
        if await runner.run(_run_group, runner.statements, first, others):
            await runner.peers.offer_lock()
            return
        if (now := monotonic()) >= self._forget_at:
            self._refused.clear()
            self._forget_at = now + _REMEMBER_FOR
        self._refused.add(first.sql)

    def call_when_idle(self, conn: Connection, callback: Callable[[], None]) -> None:
        runner_of(conn).worker.call_when_idle(callback)


def _can_be_bound_again(row: Any) -> bool:
    """Whether sqlite3 takes each value as it is, or has an adapter registered for its type."""
    if not isinstance(row, (tuple, list, dict)):
        return False
    return all(
        isinstance(value, _NATIVE_TYPES)
        or (type(value), sqlite3.PrepareProtocol) in sqlite3.adapters
        for value in (row.values() if isinstance(row, dict) else row)
    )


def _run_group(statements: Statements, first: _Write, others: deque[_Write]) -> bool:
    """Returns False, having run nothing, if `first` cannot share a transaction."""
    if not statements.session.allows_group_commit:
        return False
    statements.bytecode.refresh()
    first.kind = statements.bytecode.kind_of(first.sql, first.rows[0])
    if first.kind == "alone":
        return False
    statements.raw.execute("BEGIN")
    try:
        _run(statements, first)  # this takes the lock, and is repeated until it has it
        group = [first]
        if statements.bytecode.is_current() and _run_others(statements, others, group):
            _commit(statements, group)
    finally:
        statements.control.roll_back()
    return True


def _run_others(statements: Statements, others: deque[_Write], group: list[_Write]) -> bool:
    """Add writes to `group` as they run, and tell whether the transaction is fit to commit."""
    deadline = monotonic() + _TIME_LIMIT
    may_be_violated = group[0].kind == "may_violate"
    set_handler = sqlite3.Connection.set_progress_handler  # not as a borrower's change
    set_handler(statements.raw, lambda: monotonic() > deadline, _STEPS_BETWEEN_LOOKS)
    try:
        for write in _popped(others):
            write.has_started = True  # first, so that a caller who cancels later will see it
            if write.is_cancelled():
                continue
            write.kind = kind = statements.bytecode.kind_of(write.sql, write.rows[0])
            if kind == "may_repair" and may_be_violated:
                break
            write.must_run_alone = True  # unless it gets to its end
            if kind == "alone":
                break
            may_be_violated |= kind == "may_violate"
            _run(statements, write)
            write.must_run_alone = False
            group.append(write)
            if statements.was_interrupted or monotonic() > deadline:
                break
    except BaseException:  # its own caller will meet that again
        return False
    finally:
        set_handler(statements.raw, None, 0)
    # An interrupt that hit an EXPLAIN, or came between statements, has raised nothing.
    return statements.raw.in_transaction and not statements.was_interrupted


def _popped(writes: deque[_Write]) -> Iterator[_Write]:
    while True:
        try:
            yield writes.popleft()  # the loop pops too, so a test beforehand would not do
        except IndexError:
            return


def _run(statements: Statements, write: _Write) -> None:
    """Note a write's result, or the constraint that it broke. Raise anything else."""
    cursor = statements.raw.cursor()
    write.result = write.error = None
    try:
        if write.is_many:
            cursor.executemany(write.sql, write.rows)
        else:
            cursor.execute(write.sql, write.rows[0])
            write.result = shortcuts.read(cursor, write.take, writes=True)
    except sqlite3.IntegrityError as error:
        is_undone = error_code(error) in _CONSTRAINTS and not write.is_many
        if not (is_undone and statements.raw.in_transaction):
            raise
        write.error = error
    finally:
        cursor.close()


def _commit(statements: Statements, group: list[_Write]) -> None:
    try:
        statements.raw.execute("COMMIT")
        statements.file.check()
    except sqlite3.Error as error:
        if statements.raw.in_transaction or error_code(error) in _NOT_STORED:
            # After any other error, some may fit on the disk, and each can wait for readers.
            is_violated = error_code(error) == sqlite3.SQLITE_CONSTRAINT_FOREIGNKEY
            for write in group:
                write.must_run_alone = write.kind == "may_violate" or not is_violated
            return
        for write in group:  # it may have been stored, so nothing may be repeated
            write.error, write.is_done = copy.copy(error), True
        raise
    for write in group:
        write.is_done = True
