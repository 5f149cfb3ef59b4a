"""`Pool.execute` and its family: a statement or a script, and its commit, in one trip."""

from __future__ import annotations

import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile
from typing import Any

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.aiosqlite import scripts
from asyncpool.drivers.aiosqlite.control import error_code
from asyncpool.drivers.aiosqlite.statements import Statements


def run(
    statements: Statements,
    sql: str,
    parameters: Any,
    take: Callable[[sqlite3.Cursor], Any] | None,
    writes: bool,
) -> Any:
    """Run a statement or a script. Returns what `take` reads, or else the row count."""
    cursor, session = statements.raw.cursor(), statements.session
    session.is_lone_statement = True
    try:
        try:
            statements.execute(cursor, sql, parameters)
        except sqlite3.DatabaseError as error:
            may_be_script = isinstance(error, sqlite3.ProgrammingError) or session.refusal
            if parameters or not may_be_script or len(script := scripts.parse(sql)) < 2:
                raise
            session.refusal = None
            _run_script(statements, cursor, script)
        result = read(cursor, take, writes)
    finally:
        session.is_lone_statement = False
        cursor.close()
    if statements.raw.in_transaction:
        _commit_unless_locked(statements)
    return result


def read(cursor: sqlite3.Cursor, take: Callable[[sqlite3.Cursor], Any] | None, writes: bool) -> Any:
    """What `take` reads from a statement that has been executed, or else its row count."""
    rows = None if take is None else take(cursor)
    if writes:
        deque(cursor, maxlen=0)  # closing it early would hide an error in its last step
    return cursor.rowcount if take is None else rows


def parameters_of(args: Sequence[Any]) -> Any:
    """Take `(sql, 1, 2)`, and also sqlite3's own `(sql, (1, 2))` and `(sql, {"name": 1})`."""
    if len(args) == 1 and isinstance(only := args[0], (tuple, list, dict, sqlite3.Row)):
        return args if (type(only), sqlite3.PrepareProtocol) in sqlite3.adapters else only
    return args


def run_many(statements: Statements, sql: str, rows: Iterable[Any]) -> None:
    """Run a statement for each row, as one transaction. No row is taken before the lock."""
    _lock_and_stop_polling(statements)
    statements.raw.executemany(sql, rows)
    _commit_unless_locked(statements)


def _run_script(
    statements: Statements, cursor: sqlite3.Cursor, script: list[scripts.Statement]
) -> None:
    """Run a script as one transaction, unless it has its own."""
    # PRAGMAs at the top go first, as SQLite ignores or refuses some inside a transaction.
    body = list(dropwhile(lambda statement: statement.is_setting, script))
    statements.session.is_lone_statement = not body
    statements.run_each(cursor, script[: len(script) - len(body)])
    if not body:
        return
    cursor.fetchall()
    _lock_and_stop_polling(statements)
    if not any(statement.is_begin for statement in body):
        statements.run_in_transaction(cursor, body)
        return
    statements.control.roll_back()  # it only served to wait for the lock
    try:
        statements.run_as_written(cursor, "".join(statement.sql for statement in body[:-1]))
    except sqlite3.Error as error:
        is_out_of_order = "no such table" in str(error) or "FOREIGN KEY" in str(error)
        has_keys = statements.session.switches["foreign_keys"]
        if not (is_out_of_order and has_keys and len(body) == len(script) and _is_dump(body)):
            raise
        _load_dump(statements, cursor, body)
    was_open = statements.raw.in_transaction
    cursor.execute(body[-1].sql)
    if was_open and statements.raw.in_transaction:
        raise UncommittedWork("the script's last transaction has no COMMIT; it was rolled back")


def _is_dump(script: list[scripts.Statement]) -> bool:
    """Whether a script is a single transaction that starts by creating something."""
    ends = [each for each in script if each.action == sqlite3.SQLITE_TRANSACTION]
    return ends == [script[0], script[-1]] and script[1].name == "sqlite_master"


def _load_dump(
    statements: Statements, cursor: sqlite3.Cursor, script: list[scripts.Statement]
) -> None:
    """Check foreign keys only at the end: `iterdump()` fills tables in the order of their names."""
    statements.control.roll_back()
    cursor.execute("PRAGMA foreign_keys = off")  # as the borrower, so that the reset undoes it
    statements.run_as_written(cursor, "".join(statement.sql for statement in script[:-1]))
    for table, _, parent, _ in statements.control.execute("PRAGMA foreign_key_check"):
        raise sqlite3.IntegrityError(
            f"FOREIGN KEY constraint failed: a row of {table} has none in {parent}. To load it "
            "anyway, put PRAGMA foreign_keys = off first in the script"
        )


def _lock_and_stop_polling(statements: Statements) -> None:
    statements.raw.execute("BEGIN IMMEDIATE")
    statements.control.set_mode()  # what follows cannot be tried again


def _commit_unless_locked(statements: Statements) -> None:
    if statements.was_interrupted:
        raise sqlite3.OperationalError("interrupted")
    try:
        statements.raw.execute("COMMIT")  # unlike commit(), it is compiled only once
    except sqlite3.OperationalError as error:
        # Without WAL, readers hold up a commit. The caller then waits for them.
        if error_code(error) != sqlite3.SQLITE_BUSY or not statements.raw.in_transaction:
            raise
