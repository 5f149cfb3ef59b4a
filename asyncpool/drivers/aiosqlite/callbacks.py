"""Functions and callbacks on a sqlite3 connection, which an authorizer does not see."""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable
from typing import Any

FUNCTION_MAKERS = ("create_function", "create_aggregate", "create_window_function")
#: The methods that SQLite has no way to undo.
IRREVERSIBLE = ("create_collation", "load_extension", "deserialize", "setlimit", "setconfig")
# The other methods, and the arguments that undo them.
_REMOVALS: dict[str, tuple[Any, ...]] = {
    "set_progress_handler": (None, 0),
    "set_trace_callback": (None,),
    "enable_load_extension": (False,),
}

#: A function's name and number of arguments, or else the method's name.
Key = tuple[str, int] | str


def remove(raw: sqlite3.Connection, key: Key) -> None:
    """Take away a function or a callback."""
    if isinstance(key, tuple):
        # Of the three makers, only this one takes None to mean removal.
        sqlite3.Connection.create_window_function(raw, *key, None)
    else:
        getattr(sqlite3.Connection, key)(raw, *_REMOVALS[key])


@functools.cache
def reporting(base: type[sqlite3.Connection]) -> type[sqlite3.Connection]:
    """A subclass of `base` that hands those methods' calls to its `_register`, once it has one.

    aiosqlite lacks several of them, so its users call them on the sqlite3 connection.
    """

    def reported(method: str) -> Callable[..., Any]:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._register is None:  # still in the constructor of the user's own class
                return getattr(base, method)(self, *args, **kwargs)
            return self._register(method, *args, **kwargs)

        return call

    methods = (*FUNCTION_MAKERS, *IRREVERSIBLE, *_REMOVALS, "set_authorizer")
    members = {method: reported(method) for method in methods if hasattr(base, method)}
    return type(base.__name__, (base,), {**members, "_register": None})
