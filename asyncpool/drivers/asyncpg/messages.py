"""The protocol messages that the pool writes and reads for itself."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from asyncpool.drivers.postgres.baseline import BEGIN_RESET, GUARD_MESSAGE
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, TEMP_QUERY

RAN_PREPARE = "a function ran PREPARE"
RAN_PLPGSQL = "the session has begun to run functions"
_HAS_RUN_PLPGSQL = "pg_catalog.current_setting('plpgsql.variable_conflict', true) IS NOT NULL"
_UNLOCK = "SELECT WHERE pg_catalog.pg_advisory_unlock_all() IS NULL"
_PREPARED_QUERY = f"SELECT '{RAN_PREPARE}' FROM pg_catalog.pg_prepared_statement() WHERE from_sql"
_find_fatal_error = re.compile(rb"E\0\0..(S[^\0]+\0V(?:FATAL|PANIC)\0.*)\0\0\Z", re.S).search


def frame(kind: bytes, body: bytes = b"") -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


SYNC, FLUSH = frame(b"S"), frame(b"H")
_EXECUTE = frame(b"E", bytes(5))


def parse(name: bytes, sql: str) -> bytes:
    # Closing a statement that does not exist is no error, while preparing one that does is.
    close = frame(b"C", b"S%b\0" % name) if name else b""
    return close + frame(b"P", b"%b\0%b\0\0\0" % (name, sql.encode()))


def execute(name: bytes, arguments: Sequence[bytes] = (), *, binary: bool = False) -> bytes:
    """Runs a prepared statement. Its parameters are text, as are its rows unless `binary`."""
    values = b"".join([len(value).to_bytes(4) + value for value in arguments])
    formats = b"\0\1\0\1" if binary else b"\0\0"
    bind = b"\0%b\0\0\0%b%b%b" % (name, len(arguments).to_bytes(2), values, formats)
    return frame(b"B", bind) + _EXECUTE


_parse_cached = functools.lru_cache(maxsize=64)(parse)


def statement(sql: str, arguments: Sequence[bytes] = ()) -> bytes:
    """The messages that run `sql` once, with parameters as text."""
    return _parse_cached(b"", sql) + execute(b"", arguments)


@functools.lru_cache(maxsize=8)
def statements(sqls: tuple[str, ...]) -> bytes:
    """The same for several that have no parameters, and are sent often."""
    return b"".join(map(statement, sqls))


BEGIN, BEGIN_READ_ONLY = statement("BEGIN"), statement("BEGIN READ ONLY")
ROLLBACK = statement("ROLLBACK")
_BEGIN_SETUP, _COMMIT = statement("START TRANSACTION"), statement("COMMIT")


class Reset:
    """The forms of one reset, each as a list of its statements' messages.

    The guards make a reset a third slower, and only a function can give them cause. So a session
    does without them while it runs statements that it has run before, and has run no PL/pgSQL.
    """

    def __init__(self, statements: Sequence[str], missed_query: str, prepares: bool) -> None:
        """`prepares` says whether it may keep named statements on the server."""
        reset_all, *rest, select = statements
        guard, prepared_guard = _guard(missed_query), _guard(_PREPARED_QUERY)
        failure = f"CASE WHEN {_HAS_RUN_PLPGSQL} THEN '{GUARD_MESSAGE}{RAN_PLPGSQL}' END"
        or_fail = f"OR pg_catalog.current_setting({failure}) IS NOT NULL"
        failing, unlocking = f"{select} {or_fail}", f"{_UNLOCK} {or_fail}"
        telling = f"{select} OR {_HAS_RUN_PLPGSQL}"  # gives a row with no columns
        usual = (BEGIN_RESET, reset_all, *rest, failing, "COMMIT")
        named = (*usual, guard, prepared_guard, telling, unlocking) if prepares else ()
        names = {sql: b"asyncpool_%d" % n for n, sql in enumerate(named)}

        def messages(*sqls: str) -> list[bytes]:
            return [execute(names[sql]) if sql in names else statement(sql) for sql in sqls]

        checked = (*rest, prepared_guard, telling)
        discarding = (*checked, TEMP_QUERY, DISCARD_PLANS)
        self.usual = messages(*usual)
        #: For a session whose only transaction was read-only, and has been rolled back.
        self.after_read = messages(BEGIN_RESET, unlocking, "COMMIT")
        self.guarded = messages(BEGIN_RESET, guard, reset_all, *checked, "COMMIT")
        self.discarding = messages(BEGIN_RESET, reset_all, *discarding, "COMMIT")
        # This form depends on nothing that a borrower can break, and prepares the others.
        start = (BEGIN_RESET, reset_all, "SET LOCAL statement_timeout = 0")
        parses = b"".join(parse(name, sql) for sql, name in names.items())
        self.fresh = [*map(statement, (*start, *discarding)), parses + statement("COMMIT")]

    def merge(self, due: Sequence[bytes], form: Sequence[bytes]) -> Sequence[bytes]:
        """The reset for when `form` is called for, and `due` has yet to be sent."""
        if _BEGIN_SETUP in due:  # each of these does all that any other would have
            return self.fresh if self.fresh[-1] in due else self.discarding
        return due if form is self.usual or due in (self.discarding, self.fresh) else form

    def after_failure(self, sent: Sequence[bytes], reason: str) -> Sequence[bytes]:
        """What to send in place of a reset, and any setup, that failed for a guard's `reason`."""
        setup_at = sent.index(_BEGIN_SETUP) if _BEGIN_SETUP in sent else len(sent)
        again = list(self.fresh if setup_at > 1 else ())  # not for a ROLLBACK alone
        if reason.startswith(RAN_PREPARE):
            again.insert(1, statement("DEALLOCATE ALL"))
        return (ROLLBACK, *again, *sent[setup_at:])


def with_setup(due: Sequence[bytes], setup: Sequence[bytes]) -> Sequence[bytes]:
    """`due`, and then `setup` in a transaction that it shares with any earlier setup."""
    start = due[:-1] if _BEGIN_SETUP in due else (*due, _BEGIN_SETUP)
    return (*start, *setup, _COMMIT)


#: Sessions that are alike share one.
shared_reset = functools.lru_cache(maxsize=8)(Reset)


def _guard(query: str) -> str:
    """Fails if `query` gives a reason to."""
    return f"SELECT pg_catalog.current_setting('{GUARD_MESSAGE}' || why) FROM ({query}) AS q(why)"


def guard_reason(error: bytes) -> str:
    """Why a guard failed, or nothing if the error is not a guard's."""
    _, _, rest = error.partition(GUARD_MESSAGE.encode())
    return rest.partition(b'"')[0].partition(b"\0")[0].decode(errors="replace")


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


def ends_with_execute(request: bytes | memoryview) -> bool:
    """Whether it ends with an Execute, which has four bytes for a limit on rows, and a Sync."""
    return request[-15:-9] == _EXECUTE[:6] and request[-5:] == SYNC


def is_one_error(data: bytes) -> bool:
    """Its first byte is not enough to go by: a read may start anywhere in a row."""
    return data.startswith(b"E") and int.from_bytes(data[1:5]) == len(data) - 1


def are_reports(data: bytes) -> bool:
    """Whether `data` is nothing but whole ParameterStatus messages, as a reset may bring."""
    at = 0
    while data.startswith(b"S", at) and at + 5 <= len(data):
        at += 1 + int.from_bytes(data[at + 1 : at + 5])
    return at == len(data)


def fatal_error(data: bytes) -> dict[str, str] | None:
    """The fields of the error that `data` ends with, if that error ends the session."""
    match = _find_fatal_error(data)
    return None if match is None else error_fields(match[1])


def error_fields(body: bytes) -> dict[str, str]:
    return {field[:1]: field[1:] for field in body.decode(errors="replace").split("\0")}
