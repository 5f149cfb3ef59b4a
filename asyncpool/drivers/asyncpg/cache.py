"""The statement cache. It replaces asyncpg's, to keep each scope's statements apart."""

from __future__ import annotations

import array
import contextlib
import datetime
import math
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import asyncpg

from asyncpool.drivers.asyncpg import private
from asyncpool.drivers.postgres.plans import Scope, reads_clock

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.private import Statement

#: As asyncpg makes it: the SQL, the record class, and whether custom codecs are ignored.
Key = tuple[str, type, bool]
Fits = Callable[[Any], bool]

_FIRST_USER_OID = 16384
_FLOAT4 = struct.Struct("f")
# The statement has gone, or a parameter's type suits its place no longer (five ways).
_OUTDATED = ("26000", "42804", "42883", "42846", "42725", "42P08")

# asyncpg squeezes other values into these types without an error, as 19 for Decimal("19.99").
# Such a value may mean that a migration has changed the column since the statement was prepared.
_FITS: dict[str, Fits] = {
    "int2": lambda value: isinstance(value, int) and -(2**15) <= value < 2**15,
    "int4": lambda value: isinstance(value, int) and -(2**31) <= value < 2**31,
    "int8": lambda value: isinstance(value, int),
    "float4": lambda value: _FLOAT4.unpack(_FLOAT4.pack(value))[0] == value,
    "float8": lambda value: isinstance(value, float) or float(value) == value,
    "date": lambda value: not isinstance(value, datetime.datetime),
    "time": lambda value: value.tzinfo is None,
}


def _for_array(name: str, fits: Fits) -> Fits:
    def all_fit(value: Any) -> bool:
        if not isinstance(value, list | tuple):
            return value is None or fits(value)
        # A long list of ids or a vector must not cost a call for each element.
        kinds = set(map(type, value))
        if kinds == {int} and name.startswith("int"):
            return fits(min(value)) and fits(max(value))
        if kinds == {float} and name.startswith("float"):
            return name == "float8" or array.array("f", value).tolist() == list(value)
        return all(map(all_fit, value))

    return all_fit


_FITS |= {f"{name}[]": _for_array(name, fits) for name, fits in _FITS.items()}


def is_encoding_error(error: asyncpg.PostgresError) -> bool:
    """Whether asyncpg, and not the server, has refused an argument."""
    is_own = isinstance(error, asyncpg.DataError) and error.severity is None
    return is_own and str(error).startswith("invalid input")  # a decoder's comes after the run


def is_outdated(error: asyncpg.PostgresError) -> bool:
    """Whether the server has refused a cached statement, before it ran, as the schema changed."""
    if error.context is not None and not error.context.startswith("unnamed portal"):
        return False  # it is a function's error
    if error.sqlstate == "XX000":  # which extensions also raise for bad input
        return "cache lookup failed" in str(error) or "OID" in str(error)
    return error.sqlstate in _OUTDATED or isinstance(error, asyncpg.InvalidCachedStatementError)


@dataclass(slots=True)
class Cached:
    statement: Statement
    expires_at: float
    checks: Sequence[tuple[int, Fits]]  # by the parameter's position
    takes_user_types: bool
    _gives_rows: bool | None = None

    def gives_rows(self) -> bool:
        if self._gives_rows is None:
            self._gives_rows = private.has_columns(self.statement)
        return self._gives_rows

    def fits(self, rows: Sequence[Sequence[Any]]) -> bool:
        """Whether all these arguments would reach the server as they are."""
        try:
            for at, fits in self.checks:
                for row in rows:
                    if row[at] is not None and not fits(row[at]):
                        return False
        except Exception:  # asyncpg will say what is wrong with them
            return False
        return True


class StatementCache:
    """The least recently used statement goes first."""

    __slots__ = (
        *("codecs", "_scope", "_conn", "_entries", "_max_size", "_lifetime", "_is_bypassed"),
        "has_batch_statements",
    )

    def __init__(self, conn: private.Connection, max_size: int, lifetime: float) -> None:
        self.codecs = self._scope = ""
        self._entries: dict[tuple[Key, str], Cached] = {}
        self._max_size = max_size
        self._lifetime = lifetime or math.inf
        self._conn = conn
        self._is_bypassed = False
        #: Whether the statements that go around a batch's reads are known to be prepared.
        self.has_batch_statements = False

    def enter(self, scope: Scope) -> None:
        self._scope = self.codecs + repr(scope)  # a string's hash is computed only once

    def enter_codecs(self, name: str) -> None:
        """Keep apart the statements that are bound to the codecs of this name."""
        self.codecs, self._scope = name, name + self._scope.removeprefix(self.codecs)

    def find(self, key: Key) -> Cached | None:
        scoped = (key, self._scope)
        entry = self._entries.pop(scoped, None)
        if entry is not None:
            if entry.statement.closed or time.monotonic() >= entry.expires_at:
                self._drop(entry)
                return None
            self._entries[scoped] = entry
        return entry

    def find_in(self, scope: Scope, key: Key) -> Cached | None:
        own = self._scope
        self.enter(scope)
        entry, self._scope = self.find(key), own
        return entry

    def remove(self, key: Key) -> None:
        if entry := self._entries.pop((key, self._scope), None):
            self._drop(entry)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Have statements prepared anew, and not kept."""
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = False

    @property
    def is_in_use(self) -> bool:
        return self._max_size > 0 and not self._is_bypassed

    async def forget_if_outdated(
        self, error: asyncpg.PostgresError, key: Key, used: Cached | None
    ) -> bool:
        """Drop what may have caused `error`, and say whether the statement may work now."""
        session = self._conn.session
        if is_encoding_error(error):
            entry = self.find(key)
            if entry is None or entry.takes_user_types:
                session.server.clear_type_cache()
                self.clear()
                return True
            self.remove(key)
            return used is not None
        if not is_outdated(error):
            if used is not None and error.sqlstate.startswith(("08P", "22", "42", "XX")):
                self.remove(key)  # an argument may have been sent as the wrong type
            return False
        if isinstance(error, asyncpg.InvalidSQLStatementNameError):
            self.clear()
            return True
        if used is None and not isinstance(error, asyncpg.InvalidCachedStatementError):
            return False
        await self._conn.reload_schema_state()  # on every connection of the pool
        if session.plans is not None:
            session.plans.effects.clear()  # in case a statement has changed the scope unseen
        return True

    # The rest is the interface of asyncpg's own cache.

    def get(self, key: Key) -> Statement | None:
        entry = None if self._is_bypassed else self.find(key)
        return None if entry is None else entry.statement

    def put(self, key: Key, statement: Statement) -> None:
        if not self.is_in_use:
            return
        self.remove(key)
        types = private.parameter_types(statement)
        checks = [(at, _FITS[kind.name]) for at, kind in enumerate(types) if kind.name in _FITS]
        takes_user_types = any(kind.oid >= _FIRST_USER_OID for kind in types)
        expires_at = 0 if reads_clock(key[0]) else time.monotonic() + self._lifetime
        statement.attach()
        self._entries[key, self._scope] = Cached(statement, expires_at, checks, takes_user_types)
        if len(self._entries) > self._max_size:
            self._drop(self._entries.pop(next(iter(self._entries))))

    def get_max_size(self) -> int:
        return self._max_size

    def has(self, key: Key) -> bool:
        return False  # asyncpg asks only before it closes a statement, and ours are attached

    def iter_statements(self) -> Iterator[Statement]:
        return (entry.statement for entry in self._entries.values())

    def clear(self) -> None:
        self.has_batch_statements = False
        while self._entries:
            self._drop(self._entries.popitem()[1])

    def _drop(self, entry: Cached) -> None:
        entry.statement.detach()
        private.close_if_unused(self._conn, entry.statement)
