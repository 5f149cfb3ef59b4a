"""A sqlite3 connection that notices what is done to it, and can undo that."""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable
from typing import Any

from asyncpool.drivers.aiosqlite import pragmas

_SCHEMA_ACTIONS = frozenset(
    code
    for name, code in vars(sqlite3).items()
    if name.startswith(("SQLITE_CREATE_", "SQLITE_DROP_", "SQLITE_ALTER_", "SQLITE_ANALYZE"))
)
_ROW_ACTIONS = (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE)
_FUNCTION_MAKERS = ("create_function", "create_aggregate", "create_window_function")
# The arguments that take a registration away again.
_REMOVALS: dict[str, tuple[Any, ...]] = {
    "set_progress_handler": (None, 0),
    "set_trace_callback": (None,),
    "enable_load_extension": (False,),
}
_FOR_GOOD = ("create_collation", "load_extension", "deserialize", "setlimit", "setconfig")
# These would show, or suffer from, the values that `Session.overlay` puts in place.
_OVERLAID = ("busy_timeout", "query_only", "wal_checkpoint")
# Nothing resets these, so to a borrower that cannot write they only tell of earlier ones.
_COUNTERS = ("last_insert_rowid", "changes", "total_changes")
#: How long SQLite itself waits for a lock, which nothing can interrupt, under the overlay.
BUSY_SLICE = 0.001


class Session:
    """The state of one sqlite3 connection. Only `try_restore` runs outside its thread."""

    def __init__(self, raw: sqlite3.Connection) -> None:
        self.raw = raw
        self.borrowers_authorizer: Callable[..., int] | None = None
        self.altered_schema = False
        self.stays_read_only = False
        self.needs_bare_run = False  # a statement was refused because of the overlay
        self.refused_counter: str | None = None
        self.busy_timeout = 0.0  # the one under the overlay, in seconds
        self.changes_before_lease = 0
        # None after an interrupt has left it unknown whether a change took effect.
        self.is_hasty: bool | None = False
        self._is_guarded: bool | None = False
        self._is_own_statement = False
        self._was_query_only = 0

        self._is_dirty = False
        self._spoiled_by: str | None = None
        self._set_pragmas: set[str] = set()
        self._registered: dict[object, Callable[[], object]] = {}
        self._native_functions: set[str] | None = None

        self._baseline_pragmas: dict[str, Any] = {}
        self._baseline_registered: dict[object, Callable[[], object]] = {}
        self._baseline_authorizer: Callable[..., int] | None = None
        self._baseline_attributes: tuple[Any, ...] = ()
        self._baseline_databases: set[str] = set()
        self._has_baseline_temp = False
        self.watch()

    def watch(self) -> None:
        """Install the authorizer. It then also sees the cached statements once more."""
        sqlite3.Connection.set_authorizer(self.raw, self._authorize)

    def own(self, sql: str) -> list[Any]:
        """Run a statement of the pool's, untouched by the borrower's factories and authorizer."""
        raw = self.raw
        cursor, text_factory = sqlite3.Cursor(raw), raw.text_factory
        self._is_own_statement, raw.text_factory = True, str
        try:
            return cursor.execute(sql).fetchall()
        finally:
            self._is_own_statement, raw.text_factory = False, text_factory

    def pragma(self, name: str) -> Any:
        """The value of a PRAGMA, in a form that sets it again."""
        if name == "case_sensitive_like":  # it has no getter
            return self.own("SELECT 'a' NOT LIKE 'A'")[0][0]
        rows = self.own(f"PRAGMA {name}")
        value = rows[0][0] if rows else 0
        return "fast" if (name, value) == ("secure_delete", 2) else value

    def overlay(self, hasty: bool, guarded: bool) -> None:
        """Have statements give up on a lock almost at once, or refuse to write, or neither."""
        if hasty is not self.is_hasty:
            if self.is_hasty is False:
                self.busy_timeout = self.pragma("busy_timeout") / 1000
            seconds = min(BUSY_SLICE, self.busy_timeout) if hasty else self.busy_timeout
            self.is_hasty = None
            self.own(f"PRAGMA busy_timeout = {round(seconds * 1000)}")
            self.is_hasty = hasty
        if guarded is not self._is_guarded:
            if self._is_guarded is False:
                self._was_query_only = self.pragma("query_only")
            self._is_guarded = None
            self.own(f"PRAGMA query_only = {1 if guarded else self._was_query_only}")
            self._is_guarded = guarded

    def _authorize(self, action: int, first: Any, second: Any, database: Any, source: Any) -> int:
        if self._is_own_statement:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_PRAGMA:
            if not self._note_pragma(first.lower(), second, database):
                return sqlite3.SQLITE_DENY
        elif self._is_guarded and action == sqlite3.SQLITE_FUNCTION:
            if second in _COUNTERS and source is None:  # a trigger is part of a write
                self.refused_counter = second
                return sqlite3.SQLITE_DENY
        elif action == sqlite3.SQLITE_ATTACH:
            self._is_dirty = True
        elif action == sqlite3.SQLITE_DETACH:
            if first is None or first.lower() in self._baseline_databases:
                self._spoil("DETACH")
        elif action in _SCHEMA_ACTIONS or action in _ROW_ACTIONS:
            self.altered_schema |= action in _SCHEMA_ACTIONS
            if database == "temp":
                self._is_dirty = True
                if self._has_baseline_temp:
                    self._spoil("a change to the temporary tables, some of which init made")
        theirs = self.borrowers_authorizer
        return theirs(action, first, second, database, source) if theirs else sqlite3.SQLITE_OK

    def _note_pragma(self, name: str, value: str | None, database: str | None) -> bool:
        if name == "query_only" and value is not None and self.stays_read_only:
            return False
        if name in _OVERLAID and self.is_hasty:
            self.needs_bare_run = True
            return False
        if value is None or name in pragmas.TRACELESS:
            self.altered_schema |= value is not None and name in pragmas.STORED
        elif name in pragmas.RESTORABLE and database in (None, "main"):
            self._is_dirty = True
            self._set_pragmas.add(name)
        elif value.lower() != self._baseline_pragmas.get(name):
            self._spoil(f"PRAGMA {name}")
        return True

    def _spoil(self, cause: str) -> None:
        self._is_dirty, self._spoiled_by = True, cause

    def register(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call one of sqlite3's methods that change the connection, and take note."""
        key: object = method
        if method in _FUNCTION_MAKERS:
            name, count = (*args, *kwargs.values())[:2]
            key = (str(name).lower(), count)
            if self._native_functions is None:
                self._native_functions = {row[0] for row in self.own("PRAGMA function_list")}
            is_native = str(name).lower() in self._native_functions
            if is_native and key not in self._baseline_registered:
                self._spoil(f"replacing the function {name}")
        elif method in _FOR_GOOD:
            self._spoil(method)
        elif method in ("set_trace_callback", "set_progress_handler") and args and args[0]:
            args = (self._muted(args[0]), *args[1:])
        call = functools.partial(getattr(sqlite3.Connection, method), self.raw, *args, **kwargs)
        result = call()
        self._is_dirty, self._registered[key] = True, call
        return result

    def _muted(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: None if self._is_own_statement else callback(*args)

    def set_authorizer(self, authorizer: Callable[..., int] | None) -> None:
        """Put a borrower's authorizer behind the pool's."""
        self._is_dirty, self.borrowers_authorizer = True, authorizer
        self.watch()

    def mark_baseline(self) -> None:
        """Take the present state as the one to return to."""
        raw = self.raw
        self.overlay(False, False)
        names = (*pragmas.RESTORABLE, "journal_mode", "locking_mode")
        self._baseline_pragmas = {name: self.pragma(name) for name in names}
        self._baseline_registered, self._native_functions = self._registered, None
        self._baseline_authorizer = self.borrowers_authorizer
        self._baseline_attributes = (raw.row_factory, raw.text_factory, raw.isolation_level)
        self._baseline_databases = self._databases() | {"temp"}
        self._has_baseline_temp = bool(self._temp_objects())
        self._mark_clean()

    def try_restore(self) -> bool:
        """Return to the baseline if that takes no SQL. No transaction may be open."""
        raw = self.raw
        raw.row_factory, raw.text_factory, isolation_level = self._baseline_attributes
        if raw.isolation_level != isolation_level:
            raw.isolation_level = isolation_level
        self.changes_before_lease = raw.total_changes
        return not self._is_dirty

    def restore(self) -> None:
        """Return to the baseline, or raise if there is no way back."""
        if self._spoiled_by is not None:
            raise RuntimeError(f"SQLite cannot undo {self._spoiled_by}; do that in init")
        if self._is_dirty:
            self.borrowers_authorizer = self._baseline_authorizer
            self._restore_registered()
            self.overlay(False, False)
            self._drop_temp_objects()
            for name in self._databases() - self._baseline_databases:
                self.own(f"DETACH {_quoted(name)}")
            for name in self._set_pragmas:
                self.own(pragmas.assignment(name, self._baseline_pragmas[name]))
            self._mark_clean()
        self.try_restore()

    def _restore_registered(self) -> None:
        for key in self._registered:
            if key in self._baseline_registered:
                self._baseline_registered[key]()
            elif isinstance(key, tuple):
                # Of the three makers, only this one takes None to mean removal.
                sqlite3.Connection.create_window_function(self.raw, key[0], key[1], None)
            else:
                getattr(sqlite3.Connection, str(key))(self.raw, *_REMOVALS[str(key)])

    def _drop_temp_objects(self) -> None:
        if not self._has_baseline_temp and (objects := self._temp_objects()):
            for name in ("foreign_keys", "query_only"):
                self._set_pragmas.add(name)
                self.own(f"PRAGMA {name} = 0")
            for kind, name in objects:
                self.own(f"DROP {kind} IF EXISTS temp.{_quoted(name)}")

    def _mark_clean(self) -> None:
        self._is_dirty, self._spoiled_by = False, None
        self._set_pragmas, self._registered = set(), {}
        self.changes_before_lease = self.raw.total_changes
        self.watch()

    def _databases(self) -> set[str]:
        return {row[1].lower() for row in self.own("PRAGMA database_list")}

    def _temp_objects(self) -> list[Any]:
        if "temp" not in self._databases():
            return []
        # Virtual tables, which have no root page, go before the tables that they are kept in.
        return self.own(
            "SELECT type, name FROM temp.sqlite_master "
            "WHERE substr(name, 1, 7) != 'sqlite_' ORDER BY rootpage"
        )


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@functools.cache
def reporting(base: type[sqlite3.Connection]) -> Any:
    """`base`, telling its `session` of the changes that an authorizer does not see."""

    def reported(method: str) -> Callable[..., Any]:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.session is None:  # still in the constructor of the user's own class
                return getattr(base, method)(self, *args, **kwargs)
            return self.session.register(method, *args, **kwargs)

        return call

    def set_authorizer(self: Any, authorizer_callback: Any) -> None:
        self.session.set_authorizer(authorizer_callback)

    methods = (*_FUNCTION_MAKERS, *_REMOVALS, *_FOR_GOOD)
    members = {method: reported(method) for method in methods if hasattr(base, method)}
    return type(
        base.__name__, (base,), members | {"session": None, "set_authorizer": set_authorizer}
    )
