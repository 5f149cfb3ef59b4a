"""SQL text with several statements. SQLite says where each ends, and of what kind it is."""

from __future__ import annotations

import contextlib
import functools
import re
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from asyncpool.drivers.aiosqlite import pragmas

# Passing over quotes and comments keeps SQLite from rereading the text at each semicolon in them.
_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?(?:\*/|\Z))|'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^]]*]?"""
    r"""|[^-/'"`[;\s][^-/'"`[;]*|\S""",
    re.DOTALL,
)
_FIRST_WORD = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
#: Whatever starts with one of these is a write.
WRITING_WORDS = ("insert", "update", "delete", "replace")


class Statement(NamedTuple):
    """One statement, and the first thing that it asks of SQLite's authorizer."""

    sql: str
    action: int | None = None
    name: str = ""  # of a PRAGMA, or "begin", "commit" or "rollback"
    value: str | None = None

    @property
    def is_begin(self) -> bool:
        return self.action == sqlite3.SQLITE_TRANSACTION and self.name == "begin"

    @property
    def is_setting(self) -> bool:
        """Whether it is a PRAGMA that stores nothing in the database."""
        return self.action == sqlite3.SQLITE_PRAGMA and self.name not in pragmas.STORED


def parse(script: str) -> list[Statement]:
    """The statements of a script. None of them is run."""
    statements: list[Statement] = []

    def note(action: int, name: str | None, value: str | None, *_: object) -> int:
        statements[-1] = Statement(statements[-1].sql, action, (name or "").lower(), value)
        return sqlite3.SQLITE_DENY

    with contextlib.closing(sqlite3.connect(":memory:")) as empty:
        empty.set_authorizer(note)
        for sql in _split(script):
            statements.append(Statement(sql))
            with contextlib.suppress(sqlite3.Error):
                empty.execute(sql)
    return statements


def first_word(sql: object) -> str:
    """The keyword that a statement starts with, in lower case."""
    match = _FIRST_WORD.match(sql) if isinstance(sql, str) else None
    return match[1].lower() if match else ""


def _split(script: str) -> Iterator[str]:
    start = checked = 0
    is_blank = True
    for token in _TOKEN.finditer(script):
        if token[0] != ";":
            is_blank = is_blank and token.lastgroup == "comment"
            continue
        # Only a trigger goes on past a semicolon, and what it held before that does not matter.
        context = "" if checked == start else "CREATE TRIGGER;"
        is_complete = sqlite3.complete_statement(context + script[checked : token.end()])
        checked = token.end()
        if is_complete:
            if not is_blank:
                yield script[start:checked]
            start, is_blank = checked, True
    if not is_blank:
        yield script[start:]


@functools.lru_cache(64)
def begins_with_write_lock(sql: str) -> bool:
    """Whether a BEGIN or SAVEPOINT statement takes the write lock."""
    with contextlib.closing(sqlite3.connect(":memory:")) as empty:
        empty.execute("PRAGMA query_only = 1")
        try:
            empty.execute(sql)
        except sqlite3.Error as error:
            return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_READONLY
    return False
