"""Starting `last_insert_rowid()`, `changes()` and `total_changes()` at 0 for each borrower.

Only a write resets the first two, and one to a database attached for the purpose takes longer than
a small transaction. So a cursor hides the old rowid, and that write is kept for SQL that needs it.
"""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar

from asyncpool.drivers.aiosqlite.control import Control, quoted

T = TypeVar("T")

_READ = "SELECT last_insert_rowid(), changes() -- asyncpool"
# Before a statement that starts with WITH, sqlite3 does not begin a transaction.
_COUNTED = "WITH counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < ?)"
_TABLE = "asyncpool_counters.asyncpool_counters"


class Counters:
    """One connection's counters."""

    def __init__(self, control: Control) -> None:
        self._control, self._raw = control, control.raw
        self.are_old = False  # they may still tell of an earlier borrower
        self.are_called = False  # by some statement, which may now be cached
        self.is_attached = False
        self.before_lease = self.before_transaction = 0  # SQLite's `total_changes` at those times
        # It keeps the table in being. Creating that in a borrower's transaction would have a
        # rollback close their cursors.
        self._keeper: sqlite3.Connection | None = None
        self._raw.create_function("total_changes", 0, self.total_changes)

    def total_changes(self) -> int:
        """The rows that this lease has changed."""
        return self._raw.total_changes - self.before_lease

    def watch(self, work: Callable[..., T], cursor: sqlite3.Cursor, sql: str, *args: Any) -> T:
        """Have `work` run a statement, any insert to its end, and see whether it sets the rowid."""
        # The text only rules things out: each insert has the one word, and each upsert the other.
        if not self.are_old or "into" not in (text := str(sql).lower()):
            return work(cursor, sql, *args)
        if "conflict" in text:  # nothing tells afterwards whether it inserted
            self.zero()
            return work(cursor, sql, *args)
        old_rowid, old_total = self._control.execute(_READ)[0][0], self._raw.total_changes
        try:
            return work(cursor, sql, *args)
        finally:
            if cursor.lastrowid not in (None, old_rowid):
                self.are_old = False
            else:
                with contextlib.suppress(sqlite3.Error):  # the statement has its own to raise
                    [(rowid, changes)] = self._control.execute(_READ)
                    has_changed = changes and self._raw.total_changes != old_total
                    if rowid != old_rowid or (has_changed and self._sets_rowid(sql)):
                        self.are_old = False

    def _sets_rowid(self, sql: str) -> bool:
        """Whether it inserts into a table with rowids, where the old one may have come up again."""
        action, database, table = self._control.first_write(sql)
        is_insert = action == sqlite3.SQLITE_INSERT
        return is_insert and self._control.compiles(
            f"SELECT _rowid_ FROM {quoted(database)}.{quoted(table)}"
        )

    def zero(self) -> None:
        """Clear what is left from earlier borrowers, and keep this one's `changes()`."""
        if not self.are_old:
            return
        control, raw = self._control, self._raw
        [(rowid, changes)] = control.execute(_READ)
        own_changes = changes if self.total_changes() else 0
        if (rowid, changes) != (0, own_changes) and self._attach():
            read_only, total = control.read_only, raw.total_changes
            if control.pragma("query_only"):
                control.set_mode(control.lock_wait, read_only=False)
            try:
                sql = f"{_COUNTED} REPLACE INTO {_TABLE} (rowid) SELECT 0 FROM counted"
                control.execute(sql, (own_changes,))
                if not own_changes:
                    control.execute(f"{_COUNTED} DELETE FROM {_TABLE} WHERE 0", (0,))
            finally:
                self.before_lease += raw.total_changes - total
                self.before_transaction += raw.total_changes - total
            control.set_mode(control.lock_wait, read_only)
        self.are_old = False

    def _attach(self) -> bool:
        control, uri = self._control, f"file:asyncpool-{id(self)}?mode=memory&cache=shared"
        if self._keeper is None:
            script = f"PRAGMA encoding = '{control.pragma('encoding')}';"
            self._keeper = sqlite3.connect(uri, uri=True, check_same_thread=False)
            self._keeper.executescript(script + "CREATE TABLE asyncpool_counters (n)")
        names = control.databases() - {"main", "temp"}
        if "asyncpool_counters" not in names:
            if len(names) >= self._raw.getlimit(sqlite3.SQLITE_LIMIT_ATTACHED):
                return False
            self.is_attached = True
            control.execute("ATTACH ? AS asyncpool_counters", (uri,))
        return True

    def detach(self) -> None:
        """Detach what `zero` attached. If that fails, the reset does it."""
        with contextlib.suppress(sqlite3.Error):
            self._control.execute("DETACH asyncpool_counters")
            self.is_attached = False

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.close()
