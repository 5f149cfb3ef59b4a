"""The state of a sqlite3 connection: noticing what a borrower changes, and undoing it."""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable
from typing import Any

from asyncpool.drivers.aiosqlite import callbacks, pragmas
from asyncpool.drivers.aiosqlite.control import Control, quoted
from asyncpool.drivers.aiosqlite.counters import Counters
from asyncpool.drivers.aiosqlite.refusals import (
    Refusal,
    ignored_pragma,
    lasting_change,
    old_counter,
    undone_pragma,
)

_SCHEMA_ACTIONS = frozenset(
    code
    for name, code in vars(sqlite3).items()
    if name.startswith(("SQLITE_CREATE_", "SQLITE_DROP_", "SQLITE_ALTER_", "SQLITE_ANALYZE"))
)
_ROW_ACTIONS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
_HARMLESS = (sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_READ, sqlite3.SQLITE_SELECT)
# These would show, or suffer from, the values that `Control.set_mode` puts in place.
_MODE_PRAGMAS = ("busy_timeout", "query_only", "wal_checkpoint")
_COUNTERS = ("last_insert_rowid", "changes")


class Session:
    """Watches one connection through SQLite's authorizer.

    Only `try_restore` runs outside the connection's thread.
    """

    def __init__(self, raw: sqlite3.Connection) -> None:
        self.raw, self.control = raw, Control(raw)
        self.counters = Counters(self.control)
        self.altered_schema = False
        self.wrote_private_table = False  # a temporary one, or one that the borrower attached
        self.stays_read_only = False
        self.is_reading = False  # a reader's statement is running
        self.was_changed_by_read = False  # so it is restored, whatever the pool's `reset` is
        self.is_lone_statement = False  # the connection is reset straight after it
        #: Why the authorizer has just denied a statement, which the caller must clear: an error
        #: for the borrower, or that the statement should be run again in another mode.
        self.refusal: Refusal | None = None
        self.needs_rerun = False
        #: The PRAGMAs that a table rebuild depends on, as they are now.
        self.switches = {"foreign_keys": False, "legacy_alter_table": False}

        self._is_dirty = False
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

        vars(raw)["_register"] = self._register
        self._watch()

    def _watch(self) -> None:
        """Install the authorizer. It then also sees the cached statements once more."""
        sqlite3.Connection.set_authorizer(self.raw, self._authorize)

    def _authorize(self, action: int, first: Any, second: Any, database: Any, source: Any) -> int:
        if not self.control.is_running:
            if action not in _HARMLESS and not self._allows(
                action, first, second, database, source
            ):
                return sqlite3.SQLITE_DENY
            theirs = self._authorizer
            if theirs and (verdict := theirs(action, first, second, database, source)) != 0:
                return verdict
        elif self.control.writes is not None and action in _ROW_ACTIONS:
            self.control.writes.append((action, database, first))
            return sqlite3.SQLITE_DENY
        if action == sqlite3.SQLITE_PRAGMA and second is not None:
            name = first.lower()
            if name in self.switches and not (name == "foreign_keys" and self.raw.in_transaction):
                self.switches[name] = pragmas.is_on(second)
        return sqlite3.SQLITE_OK

    def _allows(self, action: int, first: Any, second: Any, database: Any, source: Any) -> bool:
        if self.is_reading and not self._allows_in_read(action, first, second, database):
            return False
        if action == sqlite3.SQLITE_PRAGMA:
            return self._allows_pragma(first.lower(), second, database)
        if action == sqlite3.SQLITE_FUNCTION and second in _COUNTERS:
            if self.control.read_only and source is None:  # a trigger is part of a write
                self.refusal = old_counter(second)
                return False
            self.counters.are_called, self.needs_rerun = True, self.counters.are_old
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

    def _allows_in_read(self, action: int, first: Any, second: Any, database: Any) -> bool:
        if action == sqlite3.SQLITE_ATTACH:  # which VACUUM INTO also runs
            if first not in ("", ":memory:"):
                self.refusal = lasting_change("ATTACH or VACUUM INTO")
                return False
        elif action == sqlite3.SQLITE_PRAGMA:
            name = first.lower()
            if second is None or name in pragmas.STATELESS:
                return True
            if name not in pragmas.RESTORABLE or database not in (None, "main"):
                self.refusal = lasting_change(f"PRAGMA {name} = {second}")
                return False
        elif action != sqlite3.SQLITE_DETACH:
            return True
        self.was_changed_by_read = True
        return True

    def _allows_pragma(self, name: str, value: str | None, database: str | None) -> bool:
        if (
            name == "query_only"
            and value is not None
            and self.stays_read_only
            and not pragmas.is_on(value)
        ):
            return False
        if name in _MODE_PRAGMAS and self.control.lock_wait is not None:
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
            args = (lambda *a: None if self.control.is_running else callback(*a), *args[1:])
        call = functools.partial(getattr(sqlite3.Connection, method), self.raw, *args, **kwargs)
        result = call()
        self._registered[key] = call
        return result

    def _has_function(self, name: str) -> bool:
        """Whether the baseline has a function of that name."""
        if self._function_names is None:
            self._function_names = {row[0] for row in self.control.execute("PRAGMA function_list")}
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
        self.control.set_mode()
        names = (*pragmas.RESTORABLE, "journal_mode", "locking_mode")
        self._baseline_pragmas = {name: self.control.pragma(name) for name in names}
        self._baseline_registered, self._function_names = self._registered, None
        self._baseline_authorizer = self._authorizer
        self._baseline_attributes = (raw.row_factory, raw.text_factory, raw.isolation_level)
        self._baseline_databases = self.control.databases() | {"temp"}
        self._has_baseline_temp = bool(self._temp_objects())
        self._mark_clean()

    @property
    def allows_group_commit(self) -> bool:
        """Whether the session is at its baseline, and that has nothing in the way."""
        return not (
            self._is_dirty
            or self._baseline_pragmas["defer_foreign_keys"]
            or self._baseline_pragmas["journal_mode"] == "off"  # there is no rollback
            or "set_progress_handler" in self._baseline_registered  # a group sets its own
        )

    def try_restore(self) -> bool:
        """Return to the baseline if that takes no SQL. No transaction may be open."""
        raw = self.raw
        raw.row_factory, raw.text_factory, isolation_level = self._baseline_attributes
        if raw.isolation_level != isolation_level:
            raw.isolation_level = isolation_level
        counters = self.counters
        counters.before_lease, counters.are_old = raw.total_changes, True
        return not (self._is_dirty or counters.is_attached)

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
        self.control.set_mode()
        if not self._has_baseline_temp and (objects := self._temp_objects()):
            for name in ("foreign_keys", "query_only"):
                self._changed_pragmas.add(name)
                self.control.set_pragma(name, 0)
            for kind, name in objects:
                self.control.execute(f"DROP {kind} IF EXISTS temp.{quoted(name)}")
        for name in self.control.databases() - self._baseline_databases:
            self.control.execute(f"DETACH {quoted(name)}")
        for name in self._changed_pragmas:
            self.control.set_pragma(name, self._baseline_pragmas[name])
        self._mark_clean()

    def _mark_clean(self) -> None:
        self._is_dirty = self.wrote_private_table = self.counters.is_attached = False
        self.was_changed_by_read = False
        self._irreversible, self._changed_pragmas, self._registered = None, set(), {}
        self._watch()
        self.try_restore()

    def _temp_objects(self) -> list[Any]:
        if "temp" not in self.control.databases():
            return []
        # Virtual tables, which have no root page, go before the tables that they are kept in.
        return self.control.execute(
            "SELECT type, name FROM temp.sqlite_master "
            "WHERE substr(name, 1, 7) != 'sqlite_' ORDER BY rootpage"
        )
