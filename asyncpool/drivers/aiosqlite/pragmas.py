"""PRAGMAs: which belong to a connection, and how users' settings become statements."""

from __future__ import annotations

import contextlib
import functools
import re
import sqlite3
from collections.abc import Collection, Mapping
from typing import Any

from asyncpool.base.errors import ConfigError
from asyncpool.base.parsing import closest_name

_BOOLEAN = "on|off|true|false|yes|no|0|1"
_INTEGER = r"[+-]?\d+"
_SWITCHES = (
    *("automatic_index", "cell_size_check", "checkpoint_fullfsync", "count_changes"),
    *("defer_foreign_keys", "empty_result_callbacks", "foreign_keys", "full_column_names"),
    *("fullfsync", "ignore_check_constraints", "legacy_alter_table", "query_only"),
    *("read_uncommitted", "recursive_triggers", "reverse_unordered_selects"),
    *("short_column_names", "trusted_schema", "writable_schema", "case_sensitive_like"),
)
_NUMBERS = (
    *("analysis_limit", "busy_timeout", "cache_size", "journal_size_limit", "max_page_count"),
    *("mmap_size", "threads", "wal_autocheckpoint"),
)
#: Those that a connection can be put back to, and their values. SQLite would take a misspelt
#: value for "off".
RESTORABLE = {
    **dict.fromkeys(_SWITCHES, _BOOLEAN),
    **dict.fromkeys(_NUMBERS, _INTEGER),
    "secure_delete": f"fast|{_BOOLEAN}",
    "synchronous": f"normal|full|extra|2|3|{_BOOLEAN}",
    "temp_store": "default|file|memory|0|1|2",
}
_VALUES = {
    **RESTORABLE,
    **dict.fromkeys(("application_id", "page_size", "user_version"), _INTEGER),
    "auto_vacuum": "none|full|incremental|0|1|2",
    "journal_mode": "delete|truncate|persist|memory|wal|off",
    "locking_mode": "normal|exclusive",
}
#: Those that write to the file's header, as part of a transaction.
STORED = frozenset(("application_id", "schema_version", "user_version"))
#: Those whose argument leaves nothing behind on the connection.
STATELESS = STORED | {
    *("foreign_key_check", "foreign_key_list", "incremental_vacuum", "index_info", "index_list"),
    *("index_xinfo", "integrity_check", "optimize", "quick_check", "table_info", "table_list"),
    *("table_xinfo", "wal_checkpoint"),
}


def checked(settings: Mapping[str, Any], allowed: Collection[str] | None = None) -> dict[str, str]:
    """Return `settings` as text under SQLite's own names, or raise `ConfigError`."""
    texts = {}
    for given, value in settings.items():
        name = str(given).strip().lower()
        if name not in _known():
            nearest = closest_name(name, _known())
            hint = f"; did you mean {nearest}?" if nearest else ""
            raise ConfigError(f"settings: SQLite has no PRAGMA {given!r}{hint}")
        if allowed is not None and name not in allowed:
            raise ConfigError(f"settings: PRAGMA {name} cannot be set for one transaction")
        text = str(int(value) if isinstance(value, bool) else value).strip()
        pattern = _VALUES.get(name, "[^\0]+")
        if value is None or not re.fullmatch(pattern, text, re.I | re.A):
            wanted = "a whole number" if pattern == _INTEGER else _VALUES.get(name, "text")
            raise ConfigError(f"settings: {name} takes {wanted.replace('|', ', ')}; got {value!r}")
        texts[name] = text
    return texts


def is_on(value: str) -> bool:
    """What SQLite makes of a switch's value."""
    return value.lower() in ("on", "true", "yes") or (value.isdecimal() and int(value) != 0)


@functools.cache
def _known() -> frozenset[str]:
    with contextlib.closing(sqlite3.connect(":memory:")) as raw:
        return frozenset((*_VALUES, *(name for (name,) in raw.execute("PRAGMA pragma_list"))))
