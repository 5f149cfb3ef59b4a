"""The state of a sqlite3 connection: noticing what a borrower changes, and undoing it."""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable
from typing import Any

from asyncpool.drivers.aiosqlite import callbacks, pragmas
from asyncpool.drivers.aiosqlite.refusals import Refusal, ignored_pragma, old_counter, undone_pragma

_SCHEMA_ACTIONS = frozenset(
    code
    for name, code in vars(sqlite3).items()
    if name.startswith(("SQLITE_CREATE_", "SQLITE_DROP_", "SQLITE_ALTER_", "SQLITE_ANALYZE"))
)
_ROW_ACTIONS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
# These would show, or suffer from, the values that `Session.set_mode` puts in place.
_MODE_PRAGMAS = ("busy_timeout", "query_only", "wal_checkpoint")
_COUNTERS = ("last_insert_rowid", "changes")
# Only a write resets those two. These can be repeated after an interrupt.
_ZERO_COUNTERS = (
    "CREATE TABLE IF NOT EXISTS asyncpool_counters.t (n)",
    "REPLACE INTO asyncpool_counters.t (rowid) VALUES (0)",
    "DELETE FROM asyncpool_counters.t WHERE 0",
)
_UNKNOWN: Any = object()  # an interrupt left it open whether a PRAGMA took effect


class Session:
    """Watches one connection through SQLite's authorizer.

    Only `try_restore` runs outside the connection's thread.
    """

    def __init__(self, raw: sqlite3.Connection) -> None:
        self.raw = raw
        self.altered_schema = False
        self.wrote_private_table = False  # a temporary one, or one that the borrower attached
        self.stays_read_only = False
        self.is_lone_statement = False  # the connection is reset straight after it
        #: Why the authorizer has just denied a statement, which the caller must clear: an error
        #: for the borrower, or that the statement should be run again in another mode.
        self.refusal: Refusal | None = None
        self.needs_rerun = False
        #: The PRAGMAs that a table rebuild depends on, as they are now.
        self.switches = {"foreign_keys": False, "legacy_alter_table": False}

        self.changes_before_lease = 0
        self._changes_when_zeroed = 0
        self.may_have_rowid = self.calls_counters = False
        self._inherited_counters = self._can_zero_counters = False

        self.lock_wait: float | None = None
        self._is_read_only = False
        self.busy_timeout = 0.0  # the borrower's own, in seconds
        self._query_only = 0  # likewise

        self._is_own_statement = self._is_dirty = False
        self._irreversible: str | None = None
        self._changed_pragmas: set[str] = set()
        self._registered: dict[callbacks.Key, Callable[[], object]] = {}
        self._authorizer: Callable[..., int] | None = None
        self._function_names: set[str] | None = None

        self._baseline_pragmas: dict[str, Any] = {}
        self._baseline_registered: dict[callbacks.Key, Callable[[], object]] = {}
        self._baseline_authorizer: Callable[..., int] | None = None
        self._baseline_attributes: tuple[Any, ...] = ()
        self._baseline_databases: set[str] = set()
        self._has_baseline_temp = False

        raw.create_function("total_changes", 0, self.total_changes)
        vars(raw)["_register"] = self._register
        self._watch()

    def execute(self, sql: str, is_script: bool = False) -> list[Any]:
        """Run SQL of the pool's, untouched by the borrower's factories and callbacks."""
        raw = self.raw
        cursor, text_factory = sqlite3.Cursor(raw), raw.text_factory
        self._is_own_statement, raw.text_factory = True, str
        try:
            return (cursor.executescript(sql) if is_script else cursor.execute(sql)).fetchall()
        finally:
            self._is_own_statement, raw.text_factory = False, text_factory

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

    def set_mode(self, lock_wait: float | None = None, read_only: bool = False) -> None:
        """Have SQLite wait for a lock for at most `lock_wait` seconds, or refuse to write.

        Without arguments, the borrower's own `busy_timeout` and `query_only` apply again.
        """
        if lock_wait != self.lock_wait:
            if self.lock_wait is None:
                self.busy_timeout = self.pragma("busy_timeout") / 1000
            seconds = self.busy_timeout if lock_wait is None else min(lock_wait, self.busy_timeout)
            self.lock_wait = _UNKNOWN
            self.set_pragma("busy_timeout", round(seconds * 1000))
            self.lock_wait = lock_wait
        if read_only is not self._is_read_only:
            if self._is_read_only is False:
                self._query_only = self.pragma("query_only")
            self._is_read_only = _UNKNOWN
            self.set_pragma("query_only", 1 if read_only else self._query_only)
            self._is_read_only = read_only

    def compiles(self, sql: str) -> bool:
        """Whether SQLite can prepare a statement, with the schema as it last read it."""
        try:
            self.execute(f"EXPLAIN {sql}")
        except sqlite3.Error as error:
            return not isinstance(error, sqlite3.OperationalError)  # else parameters are missing
        return True

    def reread_schema(self) -> None:
        """Have SQLite notice other clients' migrations.

        It looks for them when a statement runs, so DDL can fail to compile on the old schema.
        """
        for name in self._databases():
            self.execute(f"SELECT 1 FROM {_quoted(name)}.sqlite_master LIMIT 0")

    def total_changes(self) -> int:
        """The rows that this lease has changed. SQLite counts from the connection's start."""
        return self.raw.total_changes - self.changes_before_lease

    @property
    def has_old_counters(self) -> bool:
        """Whether `last_insert_rowid()` or `changes()` would tell of an earlier borrower."""
        return self._inherited_counters and self.total_changes() == 0

    def zero_counters(self) -> None:
        """Make them zero, by writing to a database that is attached for a moment."""
        self.set_mode(self.lock_wait)  # which allows writes
        if "asyncpool_counters" not in self._databases():
            self.execute("ATTACH 'file:counters?mode=memory' AS asyncpool_counters")
        if self.raw.in_transaction:
            self._is_dirty = True  # only the reset can detach it
            for sql in _ZERO_COUNTERS:
                self.execute(sql)
        else:
            self.execute(";".join((*_ZERO_COUNTERS, "DETACH asyncpool_counters")), is_script=True)
        self._changes_when_zeroed = self.changes_before_lease = self.raw.total_changes
        self._inherited_counters = self.may_have_rowid = False

    def _watch(self) -> None:
        """Install the authorizer. It then also sees the cached statements once more."""
        sqlite3.Connection.set_authorizer(self.raw, self._authorize)

    def _authorize(self, action: int, first: Any, second: Any, database: Any, source: Any) -> int:
        if not self._is_own_statement:
            if not self._allows(action, first, second, database, source):
                return sqlite3.SQLITE_DENY
            theirs = self._authorizer
            if theirs and (verdict := theirs(action, first, second, database, source)) != 0:
                return verdict
        if action == sqlite3.SQLITE_PRAGMA and second is not None:
            name = first.lower()
            if name in self.switches and not (name == "foreign_keys" and self.raw.in_transaction):
                self.switches[name] = pragmas.is_on(second)
        return sqlite3.SQLITE_OK

    def _allows(self, action: int, first: Any, second: Any, database: Any, source: Any) -> bool:
        if action == sqlite3.SQLITE_PRAGMA:
            return self._allows_pragma(first.lower(), second, database)
        if action == sqlite3.SQLITE_FUNCTION and second in _COUNTERS:
            if self._is_read_only and source is None:  # a trigger is part of a write
                self.refusal = old_counter(second)
                return False
            self.calls_counters, self.needs_rerun = True, self.has_old_counters
            return not self.needs_rerun
        if action == sqlite3.SQLITE_ATTACH:
            self._is_dirty = True
        elif action == sqlite3.SQLITE_DETACH:
            if first is None or first.lower() in self._baseline_databases:
                self._cannot_undo("DETACH")
        elif action in _SCHEMA_ACTIONS or action in _ROW_ACTIONS:
            self.altered_schema |= action in _SCHEMA_ACTIONS
            if database == "temp":
                self._is_dirty = self.wrote_private_table = True
                if self._has_baseline_temp:
                    self._cannot_undo("a change to the temporary tables, some of which init made")
            elif database is not None and database.lower() not in self._baseline_databases:
                self.wrote_private_table = True
        return True

    def _allows_pragma(self, name: str, value: str | None, database: str | None) -> bool:
        if (
            name == "query_only"
            and value is not None
            and self.stays_read_only
            and not pragmas.is_on(value)
        ):
            return False
        if name in _MODE_PRAGMAS and self.lock_wait is not None:
            self.needs_rerun = True
            return False
        if value is None or name in pragmas.STATELESS:
            self.altered_schema |= value is not None and name in pragmas.STORED
            return True
        if name in self.switches and pragmas.is_on(value) != self.switches[name]:
            if self.is_lone_statement:
                self.refusal = undone_pragma(name, value)
                return False
            if name == "foreign_keys" and self.switches[name] and self.raw.in_transaction:
                self.refusal = ignored_pragma(value)
                return False
        if name in pragmas.RESTORABLE and database in (None, "main"):
            self._is_dirty = True
            self._changed_pragmas.add(name)
        elif value.lower() != self._baseline_pragmas.get(name):
            self._cannot_undo(f"PRAGMA {name}")
        return True

    def _cannot_undo(self, change: str) -> None:
        self._is_dirty, self._irreversible = True, change

    def _register(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call one of sqlite3's methods that change the connection, and take note."""
        self._is_dirty = True
        values = (*args, *kwargs.values())
        key: callbacks.Key = method
        if method == "set_authorizer":  # the borrower's goes behind the pool's
            self._authorizer = values[0]
            return self._watch()
        if method in callbacks.FUNCTION_MAKERS:
            key = (str(values[0]).lower(), values[1])
            if self._has_function(key[0]) and key not in self._baseline_registered:
                self._cannot_undo(f"replacing the function {key[0]}")
        elif method in callbacks.IRREVERSIBLE:
            self._cannot_undo(method)
        elif args and callable(callback := args[0]):
            args = (lambda *a: None if self._is_own_statement else callback(*a), *args[1:])
        call = functools.partial(getattr(sqlite3.Connection, method), self.raw, *args, **kwargs)
        result = call()
        self._registered[key] = call
        return result

    def _has_function(self, name: str) -> bool:
        """Whether the baseline has a function of that name."""
        if self._function_names is None:
            self._function_names = {row[0] for row in self.execute("PRAGMA function_list")}
        return name in self._function_names

    def add_default_function(self, name: str, count: int, *args: Any, **kwargs: Any) -> None:
        """Add a function to the baseline, unless that has one of the same name."""
        if not self._has_function(name):
            create = sqlite3.Connection.create_function
            call = functools.partial(create, self.raw, name, count, *args, **kwargs)
            call()
            self._baseline_registered[name, count] = call

    def set_baseline(self) -> None:
        """Take the present state as the one to return to."""
        raw = self.raw
        self.set_mode()
        names = (*pragmas.RESTORABLE, "journal_mode", "locking_mode")
        self._baseline_pragmas = {name: self.pragma(name) for name in names}
        self._baseline_registered, self._function_names = self._registered, None
        self._baseline_authorizer = self._authorizer
        self._baseline_attributes = (raw.row_factory, raw.text_factory, raw.isolation_level)
        self._baseline_databases = self._databases() | {"temp"}
        self._has_baseline_temp = bool(self._temp_objects())
        can_attach = len(self._baseline_databases) - 2 < raw.getlimit(sqlite3.SQLITE_LIMIT_ATTACHED)
        self._can_zero_counters = can_attach and not self._baseline_pragmas["query_only"]
        self._mark_clean()

    def try_restore(self) -> bool:
        """Return to the baseline if that takes no SQL. No transaction may be open."""
        raw = self.raw
        raw.row_factory, raw.text_factory, isolation_level = self._baseline_attributes
        if raw.isolation_level != isolation_level:
            raw.isolation_level = isolation_level
        self.changes_before_lease = changes = raw.total_changes
        have_moved = self.may_have_rowid or changes != self._changes_when_zeroed
        self._inherited_counters = have_moved and self._can_zero_counters
        return not self._is_dirty

    def restore(self) -> None:
        """Return to the baseline, or raise if there is no way back."""
        if self._irreversible is not None:
            raise RuntimeError(f"SQLite cannot undo {self._irreversible}; do that in init")
        self._authorizer = self._baseline_authorizer
        for key in self._registered:
            if key in self._baseline_registered:
                self._baseline_registered[key]()
            else:
                callbacks.remove(self.raw, key)
        self.set_mode()
        if not self._has_baseline_temp and (objects := self._temp_objects()):
            for name in ("foreign_keys", "query_only"):
                self._changed_pragmas.add(name)
                self.set_pragma(name, 0)
            for kind, name in objects:
                self.execute(f"DROP {kind} IF EXISTS temp.{_quoted(name)}")
        for name in self._databases() - self._baseline_databases:
            self.execute(f"DETACH {_quoted(name)}")
        for name in self._changed_pragmas:
            self.set_pragma(name, self._baseline_pragmas[name])
        self._mark_clean()

    def _mark_clean(self) -> None:
        self._is_dirty = self.wrote_private_table = False
        self._irreversible, self._changed_pragmas, self._registered = None, set(), {}
        self._watch()
        self.try_restore()

    def _databases(self) -> set[str]:
        return {row[1].lower() for row in self.execute("PRAGMA database_list")}

    def _temp_objects(self) -> list[Any]:
        if "temp" not in self._databases():
            return []
        # Virtual tables, which have no root page, go before the tables that they are kept in.
        return self.execute(
            "SELECT type, name FROM temp.sqlite_master "
            "WHERE substr(name, 1, 7) != 'sqlite_' ORDER BY rootpage"
        )


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
