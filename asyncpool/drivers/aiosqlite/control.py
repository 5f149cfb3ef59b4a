"""The pool's own SQL on a connection, and the mode in which a borrower's SQL runs."""

from __future__ import annotations

import contextlib
import sqlite3
from typing import Any

_UNKNOWN: Any = object()  # an interrupt left it open whether a PRAGMA took effect


class Control:
    """Use it only in the connection's thread."""

    def __init__(self, raw: sqlite3.Connection) -> None:
        self.raw = raw
        self.is_running = False  # the borrower's callbacks do not see these statements
        self.writes: list[tuple[int, str, str]] | None = None  # for the authorizer to deny and fill
        # What `set_mode` has put in place, and the borrower's own values.
        self.lock_wait: float | None = None
        self.read_only: bool | None = None
        self.busy_timeout = 0.0  # in seconds
        self._query_only = 0

    def execute(self, sql: str, parameters: Any = ()) -> list[Any]:
        """Run a statement, untouched by the borrower's factories and callbacks."""
        raw = self.raw
        text_factory = raw.text_factory
        self.is_running, raw.text_factory = True, str
        try:
            return sqlite3.Cursor(raw).execute(sql, parameters).fetchall()
        finally:
            self.is_running, raw.text_factory = False, text_factory

    def pragma(self, name: str) -> Any:
        """The value of a PRAGMA, in a form that sets it again."""
        if name == "case_sensitive_like":  # it has no getter
            return self.execute("SELECT 'a' NOT LIKE 'A'")[0][0]
        rows = self.execute(f"PRAGMA {name}")
        value = rows[0][0] if rows else 0
        return "fast" if (name, value) == ("secure_delete", 2) else value

    def set_pragma(self, name: str, value: object) -> None:
        """Set a PRAGMA whose name has been checked. These take no parameters."""
        text = str(value).replace("'", "''")
        self.execute(f"PRAGMA {name} = '{text}'")

    def set_mode(self, lock_wait: float | None = None, read_only: bool | None = None) -> None:
        """Limit SQLite's wait for a lock to `lock_wait` seconds, and forbid or allow writes.

        For None, the borrower's own `busy_timeout` or `query_only` applies again.
        """
        if lock_wait != self.lock_wait:
            if self.lock_wait is None:
                self.busy_timeout = self.pragma("busy_timeout") / 1000
            seconds = self.busy_timeout if lock_wait is None else min(lock_wait, self.busy_timeout)
            self.lock_wait = _UNKNOWN
            self.set_pragma("busy_timeout", round(seconds * 1000))
            self.lock_wait = lock_wait
        if read_only is not self.read_only:
            if self.read_only is None:
                self._query_only = self.pragma("query_only")
            self.read_only = _UNKNOWN
            self.set_pragma("query_only", self._query_only if read_only is None else read_only)
            self.read_only = read_only

    def databases(self) -> set[str]:
        """The names of `main`, `temp` and those that are attached."""
        return {row[1].lower() for row in self.execute("PRAGMA database_list")}

    def compiles(self, sql: str) -> bool:
        """Whether SQLite can prepare a statement, with the schema as it last read it."""
        try:
            self.execute(f"EXPLAIN {sql}")
        except sqlite3.Error as error:
            return not isinstance(error, sqlite3.OperationalError)  # else parameters are missing
        return True

    def first_write(self, sql: str) -> tuple[int, str, str]:
        """The authorizer's action, database and table for a statement, which is not run."""
        writes: list[tuple[int, str, str]] = []
        self.writes = writes
        try:
            with contextlib.suppress(sqlite3.Error):
                self.execute(f"EXPLAIN QUERY PLAN {sql}")
        finally:
            self.writes = None
        return writes[0] if writes else (0, "", "")

    def reread_schema(self) -> None:
        """Have SQLite notice other clients' migrations.

        It looks for them when a statement runs, so DDL can fail to compile on the old schema.
        """
        for name in self.databases():
            self.execute(f"SELECT 1 FROM {quoted(name)}.sqlite_master LIMIT 0")

    def roll_back(self) -> None:
        """End the transaction, if one is open."""
        if self.raw.in_transaction:
            self.execute("ROLLBACK")


def quoted(name: str) -> str:
    """A name, as SQL."""
    return '"' + name.replace('"', '""') + '"'


def error_code(error: BaseException) -> int:
    """SQLite's extended result code, or 0 for an error that has none."""
    return getattr(error, "sqlite_errorcode", 0)
