"""The protocol messages that the pool writes and reads for itself."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from asyncpool.drivers.postgres import BEGIN_RESET
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, TEMP_QUERY

#: How a guard's error starts. A guard fails on purpose, by reading a setting of this name.
GUARD_MESSAGE = "asyncpool will repeat this reset, as "
RAN_PREPARE = "a function ran PREPARE"
_PREPARED_QUERY = f"SELECT '{RAN_PREPARE}' FROM pg_catalog.pg_prepared_statement() WHERE from_sql"
_find_fatal_error = re.compile(rb"E\0\0..(S[^\0]+\0V(?:FATAL|PANIC)\0.*)\0\0\Z", re.S).search


def frame(kind: bytes, body: bytes = b"") -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


SYNC = frame(b"S")
_EXECUTE = frame(b"E", bytes(5))


def _parse(name: bytes, sql: str) -> bytes:
    # Closing a statement that does not exist is no error, while preparing one that does is.
    close = frame(b"C", b"S%b\0" % name) if name else b""
    return close + frame(b"P", b"%b\0%b\0\0\0" % (name, sql.encode()))


def _execute(name: bytes, arguments: Sequence[bytes] = ()) -> bytes:
    values = b"".join([len(value).to_bytes(4) + value for value in arguments])
    bind = b"\0%b\0\0\0%b%b\0\0" % (name, len(arguments).to_bytes(2), values)
    return frame(b"B", bind) + _EXECUTE


_parse_cached = functools.lru_cache(maxsize=64)(_parse)


def statement(sql: str, arguments: Sequence[bytes] = ()) -> bytes:
    """The messages that run `sql` once, with parameters as text."""
    return _parse_cached(b"", sql) + _execute(b"", arguments)


class Reset:
    """The forms of one reset, each as a list of its statements' messages."""

    def __init__(self, statements: Sequence[str], missed_query: str, prepares: bool) -> None:
        """`prepares` says whether it may keep named statements on the server."""
        reset_all, *rest = statements
        guard, prepared_guard = _guard(missed_query), _guard(_PREPARED_QUERY)
        usual = (BEGIN_RESET, guard, reset_all, prepared_guard, *rest, "COMMIT")
        names = {sql: b"asyncpool_%d" % n for n, sql in enumerate(usual) if prepares}

        def messages(*sqls: str) -> list[bytes]:
            return [_execute(names[sql]) if sql in names else statement(sql) for sql in sqls]

        self.usual = messages(*usual)
        self.discarding = messages(BEGIN_RESET, *usual[2:-1], TEMP_QUERY, DISCARD_PLANS, "COMMIT")
        # This form depends on nothing that a borrower can break, and prepares the others.
        start = (BEGIN_RESET, reset_all, "SET LOCAL statement_timeout = 0")
        self.fresh = [*map(statement, (*start, *rest, prepared_guard, TEMP_QUERY, DISCARD_PLANS))]
        parses = [_parse(name, sql) for sql, name in names.items()]
        self.fresh.append(b"".join(parses) + statement("COMMIT"))


#: Sessions that are alike share one.
shared_reset = functools.lru_cache(maxsize=8)(Reset)


def _guard(query: str) -> str:
    """Fails if `query` gives a reason to."""
    return f"SELECT pg_catalog.current_setting('{GUARD_MESSAGE}' || why) FROM ({query}) AS q(why)"


def rows(reply: bytes, encoding: str) -> list[list[str | None]]:
    """The rows in the reply to a simple query."""
    found, start = [], 0
    while start + 5 <= len(reply):
        end = start + 1 + int.from_bytes(reply[start + 1 : start + 5])
        if reply.startswith(b"D", start):
            row: list[str | None] = []
            at = start + 7
            while at < end:
                size = int.from_bytes(reply[at : at + 4], signed=True)
                row.append(None if size < 0 else reply[at + 4 : at + 4 + size].decode(encoding))
                at += 4 + max(size, 0)
            found.append(row)
        start = end
    return found


def fatal_error(data: bytes) -> dict[str, str] | None:
    """The fields of the error that `data` ends with, if that error ends the session."""
    match = _find_fatal_error(data)
    if match is None:
        return None
    return {field[:1]: field[1:] for field in match[1].decode(errors="replace").split("\0")}
