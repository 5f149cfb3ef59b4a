"""The reset without a round trip: it travels just ahead of the next borrower's first message.

`Wire` sits between asyncpg's protocol object and its transport. It adds a *prelude* to a write,
and takes the prelude's replies out of the stream, so asyncpg never knows. Why that is safe:

- The prelude is in the extended protocol and has no Sync. After an error the server skips every
  message until a Sync, so a borrower's statement cannot run behind a reset that failed. And as
  it never ran, it can be sent again behind a second prelude that depends on nothing.
- The reset has its own BEGIN and COMMIT. Otherwise it would share a transaction with the
  borrower's statement, and be undone if that failed.
- A session must not sit on its last borrower's locks. If no message comes soon, the reset goes
  alone, with a Sync so that the server shows it as idle. That Sync ends the protection above,
  so anything written meanwhile waits here until the reset is known to have worked.

A transaction's BEGIN and settings can ride in the prelude too.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context
from typing import Any, NoReturn

from asyncpool.drivers.asyncpg.tap import Tap
from asyncpool.drivers.postgres import BEGIN_RESET

_FLUSH_AFTER = 0.01
_ATTEMPTS = 3
# The server's own report that a statement may have made or dropped prepared statements, or
# made a function that will.
_find_prepared_tag = re.compile(
    rb"C\0\0\0.(?:PREPARE|DEALLOCATE|DISCARD|DO\0|CREATE (?:FUNC|PROC))", re.S
).search
# A short one could end the session just as the next borrower writes, so its reset must not wait.
_find_idle_timeout = re.compile(rb"idle_session_timeout", re.I).search
_QUERY, _PARSE = b"QP"
_LONGEST_TAG, _LONGEST_SEARCH = 32, 2048


def frame(kind: bytes, body: bytes = b"") -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


_EXECUTE = frame(b"E", bytes(5))


def _parse(name: bytes, sql: bytes) -> bytes:
    # Closing a statement that does not exist is no error, while preparing one that does is.
    close = frame(b"C", b"S%b\0" % name) if name else b""
    return close + frame(b"P", b"%b\0%b\0\0\0" % (name, sql))


def _execute(name: bytes, arguments: Sequence[bytes] = ()) -> bytes:
    values = b"".join([len(value).to_bytes(4) + value for value in arguments])
    bind = b"\0%b\0\0\0%b%b\0\0" % (name, len(arguments).to_bytes(2), values)
    return frame(b"B", bind) + _EXECUTE


@functools.lru_cache(maxsize=64)
def _parse_unnamed(sql: str) -> bytes:
    return _parse(b"", sql.encode())


def statement(sql: str, arguments: Sequence[bytes] = ()) -> bytes:
    """The messages that run `sql` once, with parameters as text."""
    return _parse_unnamed(sql) + _execute(b"", arguments)


_SYNC = frame(b"S")
_BEGIN = statement("BEGIN")
_NO_TIMEOUT = statement("SET LOCAL statement_timeout = 0")
_RECOVER = _SYNC + statement("ROLLBACK")


@functools.lru_cache(maxsize=8)
def _read_buffer(thread: int) -> memoryview:
    # Left to itself, asyncio allocates this much for each read, which can cost more than a query.
    return memoryview(bytearray(256 * 1024))


class Wire(Tap, asyncio.BufferedProtocol):
    """To asyncpg a transport, and to the transport a protocol."""

    def __init__(
        self,
        protocol: Any,
        transport: asyncio.Transport,
        reset: Sequence[str],
        forget_statements: Callable[[], dict[bytes, bytes]],
    ) -> None:
        """`forget_statements` empties asyncpg's cache, and returns the SQL of each name in it."""
        super().__init__(protocol)
        self._transport = transport
        self._forget_statements = forget_statements
        self._buffer = _read_buffer(threading.get_ident())
        self.abort = transport.abort
        self.pause_reading = transport.pause_reading
        self.resume_reading = transport.resume_reading

        self._reset_sql = (BEGIN_RESET, *reset, "COMMIT")
        self._reset = b"".join(_execute(b"asyncpool_%d" % n) for n in range(len(self._reset_sql)))
        # By how many statements: the last replies that held nothing else, to skip the next at once.
        self._usual_replies: dict[int, bytes] = {}
        self.is_prepared = False

        # Waiting to go out with the next write.
        self.reset_due = False
        self._opening: Sequence[bytes] = ()  # BEGIN, then statements that are the borrower's own
        self._resets_deferred = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_context = Context()

        # The prelude in flight.
        self._owed = 0  # CommandCompletes still to come
        self._sync_owed = False  # it went alone, and its ReadyForQuery is still to come
        self._sent: tuple[bool, Sequence[bytes]] = (False, ())  # a reset? which opening?
        self._behind: list[bytes] = []  # all that asyncpg has written since
        self._failures = 0
        self._partial = b""  # the start of a frame

        self._is_simple_query = False
        self.is_in_doubt = False

    def install(self) -> None:
        """Take over an idle connection."""
        # asyncpg has no setter for its transport. connection_made stores it, then asks it a
        # question, then starts the handshake: `get_extra_info` stops it halfway.
        with contextlib.suppress(_Installed):
            self._protocol.connection_made(self)
        self._transport.set_protocol(self)

    def get_extra_info(self, name: str) -> NoReturn:
        raise _Installed

    @property
    def is_resetting(self) -> bool:
        """Whether a reset is due or in flight. asyncpg then has no frame half read."""
        return self.reset_due or self._sync_owed

    def defer_reset(self) -> None:
        """Reset the session before it does anything else. The wire must be quiet."""
        self._resets_deferred += not self.reset_due
        self.reset_due = True
        if self._timer is None:
            self._flush_later()

    def defer_begin(self, statements: Sequence[bytes]) -> None:
        """Begin a transaction with `statements` ahead of the next write. The wire must be quiet."""
        self._opening, self._tail = (_BEGIN, *statements), b""

    def write(self, data: bytes | memoryview) -> None:
        self._tail = b""  # not quiet until this is answered
        kind = data[0]
        self._is_simple_query = kind == _QUERY
        if kind in (_QUERY, _PARSE) and _find_idle_timeout(data):
            self.is_in_doubt = True
        if self._sync_owed:
            self._behind.append(bytes(data))
            self._protocol.pause_writing()
        elif self._owed:
            self._behind.append(bytes(data))
            self._transport.write(data)
        elif self.reset_due or self._opening:
            self._behind = [first := bytes(data)]
            self._sent, self.reset_due, self._opening = (self.reset_due, self._opening), False, ()
            self._transport.write(self._prelude() + first)
        else:
            self._transport.write(data)

    def writelines(self, chunks: Iterable[memoryview]) -> None:
        self.write(b"".join(chunks))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._buffer[:nbytes].tobytes()
        if self._owed and not (self._sync_owed or self._partial):
            usual = self._usual_replies.get(self._owed)
            if usual is not None and data.startswith(usual):
                data, self._owed = data[len(usual) :], 0
                self._behind, self._failures = [], 0
        if self._owed or self._sync_owed or self.reset_due or self._opening or self._partial:
            data = self._strip_prelude(data)
        if not data:
            return
        if len(data) > _LONGEST_SEARCH:
            # Only a simple query can have a tag in the middle of its reply.
            self.is_in_doubt |= self._is_simple_query
            recent = data[-_LONGEST_TAG:]
        else:
            recent = self._tail + data
        if _find_prepared_tag(recent):
            self.is_in_doubt = True
        self._tail = recent[-_LONGEST_TAG:]
        self._protocol.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stop_timer()
        super().connection_lost(exc)

    def stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _prelude(self) -> bytes:
        with_reset, opening = self._sent
        self._owed = len(opening)
        if not with_reset:
            return b"".join(opening)
        self._owed += len(self._reset_sql)
        if self.is_prepared:
            return self._reset + b"".join(opening) if opening else self._reset
        self.is_prepared = True
        # Each is parsed only when its turn comes, as parsing can take a snapshot.
        steps = [
            _parse(b"asyncpool_%d" % n, sql.encode()) + _execute(b"asyncpool_%d" % n)
            for n, sql in enumerate(self._reset_sql)
        ]
        steps.insert(2, _NO_TIMEOUT)  # after RESET ALL, in case a timeout failed the last attempt
        self._owed += 1
        return b"".join((*steps, *opening))

    def _flush_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(
            _FLUSH_AFTER, self._flush, self._resets_deferred, context=self._timer_context
        )

    def _flush(self, resets_deferred: int) -> None:
        self._timer = None
        if not self.reset_due or self._protocol.is_closed():
            return
        if resets_deferred != self._resets_deferred or self._sync_owed:
            self._flush_later()
        else:
            self._sent, self.reset_due, self._sync_owed = (True, ()), False, True
            self._transport.write(self._prelude() + _SYNC)

    def _strip_prelude(self, data: bytes) -> bytes:
        """Consume the prelude's replies, and return the rest."""
        if self._partial:
            data, self._partial = self._partial + data, b""
        at, for_asyncpg = 0, b""
        owed, is_usual = self._owed, not (self._sync_owed or self._failures)
        # While a prelude is waiting to go, frames are counted so that its reply starts on one.
        while self._owed or self._sync_owed or self.reset_due or self._opening:
            end = at + 1 + int.from_bytes(data[at + 1 : at + 5])
            if len(data) < max(end, at + 5):
                self._partial = data[at:]
                return for_asyncpg
            kind, start, at = data[at : at + 1], at, end
            if kind in b"SA" or not (self._owed or self._sync_owed):
                for_asyncpg += data[start:end]  # ParameterStatus and notifications are asyncpg's
                is_usual = False
            elif kind == b"C":
                self._owed -= 1
                if is_usual and not self._owed and end <= _LONGEST_SEARCH:
                    self._usual_replies[owed] = data[:end]
            elif kind == b"E":
                for_asyncpg += self._on_error(data[start:end])
                is_usual = False
            elif kind == b"Z" and not self._owed:
                self._send_what_waited()
        self._behind, self._failures = [], 0
        return for_asyncpg + data[at:]

    def _send_what_waited(self) -> None:
        waited = self._unless_cancelled(self._behind)
        self._sync_owed, self._behind, self._failures = False, [], 0
        self._protocol.resume_writing()
        for data in waited:
            self.write(data)

    def _unless_cancelled(self, requests: list[bytes]) -> list[bytes]:
        # A cancelled request that has not run never should. asyncpg only awaits a ReadyForQuery.
        # Not so the start of a batch: the rest of it would follow, and commit alone.
        is_whole = requests and (requests[0].startswith(b"Q") or requests[-1].endswith(_SYNC))
        return [_SYNC] if is_whole and self._protocol._is_cancelling() else requests

    def _on_error(self, error: bytes) -> bytes:
        """Deal with an error in the prelude. Returns it if asyncpg is to see it."""
        self._failures += 1
        is_fatal = b"\0VERROR\0" not in error
        if is_fatal or self._failures >= _ATTEMPTS or self._protocol.is_closed():
            self._owed, self._sync_owed = 0, False
            self._transport.abort()
            return error  # asyncpg gives it as the reason why the connection closed
        if self._owed < len(self._sent[1]):
            # The borrower's own settings are at fault, and have aborted its transaction.
            self._owed = 0
            if self._behind[0].startswith(b"Q"):
                self._transport.write(_SYNC)  # a simple query brings none, and was skipped
            return error

        # The usual cause is a DEALLOCATE ALL inside a function, which also took the statement
        # that the borrower is about to use.
        self.is_prepared = False
        known = self._forget_statements()
        if self._sync_owed:
            self._behind[:1] = [_with_parse(first, known) for first in self._behind[:1]]
            follows = [_SYNC]
        else:
            self._behind[0] = _with_parse(self._behind[0], known)
            follows = self._behind = self._unless_cancelled(self._behind)
        self._transport.write(b"".join((_RECOVER, self._prelude(), *follows)))
        self._owed += 1  # for the ROLLBACK
        return b""


def _with_parse(request: bytes, known: dict[bytes, bytes]) -> bytes:
    """If `request` binds a cached statement, have it prepare that first."""
    name = request[5:].split(b"\0", 2)[1] if request.startswith(b"B") else b""
    return _parse(name, known[name]) + request if name in known else request


class _Installed(Exception):
    pass
