"""The reset without a round trip: it travels just ahead of the next borrower's first message.

`Pipeline` sits between asyncpg's protocol object and its transport. It adds a *prefix* to a write,
and takes the prefix's replies out of the stream, so asyncpg never knows. Why that is safe:

- The prefix is in the extended protocol and has no Sync. After an error the server skips every
  message until a Sync, so a borrower's statement cannot run behind a reset that failed. And as
  it never ran, it can be sent again behind a second reset that depends on nothing.
- A reset that finds the session changed in a way that it does not undo fails on purpose.
- The reset has its own BEGIN and COMMIT. Otherwise it would share a transaction with the
  borrower's statement, and be undone if that failed.
- A session must not sit on its last borrower's locks. If no message comes soon, the reset goes
  alone, with a Sync so that the server shows it as idle. That Sync ends the protection above,
  so anything written meanwhile is held here until the reset is known to have worked.

A transaction's BEGIN and settings can be part of the prefix too. So can a ROLLBACK, which is sent
ahead of the rest: the server runs it at once, and keeps its reply until the next Sync.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn

import asyncpg

from asyncpool.drivers.asyncpg import messages, private
from asyncpool.drivers.asyncpg.messages import BEGIN, ROLLBACK, SYNC
from asyncpool.drivers.postgres.flush import FlushTimer

if TYPE_CHECKING:
    from asyncpool.drivers.asyncpg.session import Session

_ATTEMPTS = 3
_READY = b"Z\0\0\0\5"
_IDLE, _FAILED = _READY + b"I", _READY + b"E"
_LONGEST_ERROR = 1024
_QUERY, _PARSE, _COPY_DATA = b"QPd"
_COPY_IN_RESPONSE = re.compile(rb"G\0\0..[\0\1]", re.S)


@functools.lru_cache(maxsize=8)
def _read_buffer(thread: int) -> memoryview:
    # Left to itself, asyncio allocates this much for each read, which can cost more than a query.
    return memoryview(bytearray(256 * 1024))


class Pipeline(asyncio.BufferedProtocol):
    """To asyncpg a transport, and to the transport a protocol."""

    def __init__(
        self, protocol: private.DriverProtocol, transport: asyncio.Transport, session: Session
    ) -> None:
        """Take over an idle connection."""
        self._protocol = protocol
        self._transport = transport
        self._session = session
        self._buffer = _read_buffer(threading.get_ident())
        self._tail = _IDLE  # the last bytes received, since the last write
        #: If this is set, it is given all that asyncpg receives.
        self.on_data: Callable[[bytes], object] | None = None
        #: Messages to count as the start of asyncpg's next request.
        self.ahead = b""
        #: Statements that give no rows, to run behind the next one that asyncpg executes. They go
        #: ahead of its Sync, so an error skips them, and asyncpg takes their replies for its own.
        self.ending = b""
        self.reset: messages.Reset
        self.reads = 0
        self._last_request = 0  # the type of the message that began the last write

        # Waiting to go out with the next write, as one item for each statement.
        self._due: Sequence[bytes] = ()  # a reset, then what `defer_setup` has added
        self.opening: Sequence[bytes] = ()  # a BEGIN, then statements that are the borrower's own
        #: Whether the server has yet to report the settings that a reset restores.
        self.is_unreported = False
        self._unsent = b""  # a ROLLBACK, which `_owed` counts already
        self._needs_sync = False  # nothing has followed a ROLLBACK
        self._timer = FlushTimer(self._flush_unused)

        # The prefix in flight.
        self._owed = 0  # CommandCompletes still to come
        self.is_holding = False  # it went alone, and its ReadyForQuery is still to come
        self._awaited: asyncio.Future[None] | None = None  # done when that has come
        self._sent_reset: Sequence[bytes] = ()
        self._sent_opening: Sequence[bytes] = ()
        self._behind: list[bytes] = []  # all that asyncpg has written since
        self._failures = 0
        self._partial = b""  # the start of a frame
        # By the number of statements: the last replies that held nothing else, to skip at once.
        self._usual_replies: dict[int, bytes] = {}

        # asyncpg has no setter for its transport. connection_made stores it, then asks it a
        # question, then starts the handshake: `get_extra_info` stops it halfway.
        with contextlib.suppress(_Installed):
            protocol.connection_made(self)
        transport.set_protocol(self)

    @property
    def is_idle(self) -> bool:
        """Whether the server's last message was that it is ready, outside any transaction.

        It is not after a prepare, which asyncpg sends with no Sync, nor after a fatal error.
        """
        return self._tail == _IDLE

    @property
    def is_ready(self) -> bool:
        return self._tail[:-1] == _READY

    @property
    def is_aborted(self) -> bool:
        return self._tail == _FAILED

    @property
    def awaits_reply(self) -> bool:
        """Not while asyncpg has paused reading, as it does for a COPY's slow output."""
        is_unsent = self.opening and not self.is_holding
        is_prepared = self._last_request == _PARSE and self._tail
        return not (self.is_ready or is_unsent or is_prepared) and self._transport.is_reading()

    @property
    def is_copying_in(self) -> bool:
        if self._last_request == _QUERY:
            return _COPY_IN_RESPONSE.search(self._tail) is not None
        return self._last_request == _COPY_DATA

    @property
    def has_prefix(self) -> bool:
        return bool(self._due or self.opening or self.is_holding or self._needs_sync)

    @property
    def has_fatal_error(self) -> bool:
        """Whether the server has ended the session. It closes the socket a moment later."""
        return messages.fatal_error(self._tail) is not None

    def explain(self, error: BaseException) -> None:
        """Add to asyncpg's "connection is closed" the reason that the server gave."""
        fields = messages.fatal_error(self._tail)
        if fields is not None and error.args and fields["M"] not in str(error):
            error.args = (f"{error.args[0]}: {fields['M']}", *error.args[1:])
            error.__cause__ = asyncpg.PostgresError.new(fields)

    def defer_reset(self, form: Sequence[bytes]) -> None:
        """Reset the session before it does anything else. It must be idle."""
        self._timer.start(not self._due)
        self._due = self.reset.merge(self._due, form) if self._due else form
        self.is_unreported = True

    def prepare_reset(self) -> None:
        """Prepare the reset ahead of the next write, however late: no lock waits for it."""
        self._due = self.reset.fresh

    def drop_reset(self) -> None:
        """Spare a session that is about to end its reset."""
        self._due = ()

    def defer_begin(self, statements: Sequence[bytes], begin: bytes = BEGIN) -> None:
        """Begin a transaction with `statements` ahead of the next write. It must be idle."""
        self.opening, self._tail = (begin, *statements), b""

    def defer_setup(self, statements: Sequence[bytes]) -> None:
        """Commit `statements` after any reset. As with that, nothing runs behind their failure."""
        self._due = messages.with_setup(self._due, statements)

    def defer_commit(self) -> bool:
        """Make a setup of a transaction that is still to be sent, if there is one."""
        if self._tail or not self.opening or self.opening[0] is not BEGIN:
            return False
        self.defer_setup(self.opening[1:])
        self.opening, self._tail = (), _IDLE
        return True

    def defer_restart(self, opening: Sequence[bytes]) -> None:
        """Replace the failed transaction that `opening` began with a new one."""
        self.opening, self._tail = (ROLLBACK, *opening), b""

    def defer_rollback(self) -> None:
        """End the transaction, and be idle at once. It must be ready. `send_rollback` follows."""
        self.is_holding = True  # so that asyncpg's own ROLLBACK goes nowhere
        try:
            private.feign_rollback(self._protocol)
        finally:
            self.is_holding, self._behind = False, []
        self._sent_reset = self._sent_opening = ()
        self._tail, self._owed, self._needs_sync = _IDLE, 1, True
        self._unsent = ROLLBACK
        self._timer.start(postpone=True)

    def send_rollback(self) -> None:
        """Send the ROLLBACK alone, unless another write has taken it along."""
        unsent, self._unsent = self._unsent, b""
        if unsent and not self._transport.is_closing():
            self._transport.write(unsent)

    def flush(self) -> None:
        """Send a reset that is due, alone, or the Sync that a ROLLBACK lacks."""
        is_due = self._due or self._needs_sync
        if is_due and not self.is_holding and not self._transport.is_closing():
            self._sent_reset, self._sent_opening, self._due = self._due, (), ()
            self.is_holding, self._needs_sync = True, False
            self._send_prefix(SYNC)

    def send_reset(self) -> asyncio.Future[None]:
        """`flush`. The future is done once the reset has worked, or the connection is lost."""
        self._awaited = asyncio.get_running_loop().create_future()
        self.flush()
        return self._awaited

    def stop_timer(self) -> None:
        self._timer.cancel()

    def _flush_unused(self) -> None:
        self.flush()
        if (self._due or self._needs_sync) and not self._transport.is_closing():
            self._timer.start()

    # What asyncpg calls.

    def write(self, data: bytes | memoryview) -> None:
        if self._transport.is_closing():
            return  # uvloop would raise. asyncpg is told by `connection_lost`
        self._tail, self._needs_sync, self._last_request = b"", False, data[0]
        if self.ahead:
            data, self.ahead = self.ahead + data, b""
        elif self.ending and messages.ends_with_execute(data):
            data, self.ending = b"".join((data[: -len(SYNC)], self.ending, SYNC)), b""
        if self.is_holding:
            self._behind.append(bytes(data))
        elif self._owed and self._behind:
            self._behind.append(bytes(data))
            self._transport.write(data)
        elif self._due or self.opening or self._owed:
            self._behind = [first := bytes(data)]
            self._sent_reset, self._sent_opening = self._due, self.opening
            self._due = self.opening = ()
            self._send_prefix(first)
        else:
            self._transport.write(data)

    def writelines(self, chunks: Iterable[memoryview]) -> None:
        self.write(b"".join(chunks))

    def abort(self) -> None:
        self._transport.abort()

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def get_extra_info(self, name: str) -> NoReturn:
        raise _Installed

    # What the transport calls.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = self._buffer[:nbytes].tobytes()
        self.reads += 1
        if self._owed and not self._partial:
            usual = self._usual_replies.get(self._owed)
            if usual is not None and data.startswith(usual):
                data, self._owed = data[len(usual) :], 0
                if not self.is_holding:
                    self._behind, self._failures = [], 0
                elif data == _IDLE:
                    return self._send_held()
        is_waiting = self._due or self.opening or self._needs_sync
        if self._owed or self.is_holding or is_waiting or self._partial:
            data = self._strip_prefix(data)
        if not data:
            return
        recent = self._tail + data if self._tail else data
        if recent[-6:-1] == _READY:
            self._tail, self.is_unreported = recent[-6:], False
        elif (self.is_ready or self.opening) and messages.is_one_error(data):
            # An error that answers no request ends the session. It would only confuse asyncpg.
            self._tail = data
            self._transport.abort()
            return
        elif not (self.is_idle and messages.are_reports(data)):
            self._tail = recent[-_LONGEST_ERROR:]
        if self.on_data is not None:
            self.on_data(data)
        self._protocol.data_received(data)
        if b"S\0\0" in recent:  # as a ParameterStatus starts
            self._session.on_report()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.stop_timer()
        self._protocol.connection_lost(exc)
        self._protocol.resume_writing()  # or a COPY or a batch would wait for ever to write
        if self._awaited is not None and not self._awaited.done():
            error: Exception = asyncpg.ConnectionDoesNotExistError("connection was closed")
            if messages.is_one_error(self._tail):
                error = asyncpg.PostgresError.new(messages.error_fields(self._tail[5:-2]))
            self._awaited.set_exception(error)
        self._session.on_connection_lost()

    def _send_prefix(self, follows: bytes, first: bytes = b"") -> None:
        parts = [self._unsent + first, *self._sent_reset, *self._sent_opening, follows]
        self._owed, self._unsent = self._owed + len(parts) - 2, b""
        self._transport.write(b"".join(parts))

    def _strip_prefix(self, data: bytes) -> bytes:
        """Consume the prefix's replies, and return the rest."""
        if self._partial:
            data, self._partial = self._partial + data, b""
        at, for_asyncpg = 0, b""
        owed, is_usual = self._owed, not self._failures
        # While a prefix is waiting to go, frames are counted so that its reply starts on one.
        while self._owed or self.has_prefix:
            end = at + 1 + int.from_bytes(data[at + 1 : at + 5])
            if len(data) < max(end, at + 5):
                self._partial = data[at:]
                return for_asyncpg
            kind, start, at = data[at : at + 1], at, end
            is_usual &= kind in b"123CD"
            if kind in b"SA" or not (self._owed or self.is_holding):
                for_asyncpg += data[start:end]  # ParameterStatus and notifications are asyncpg's
            elif kind == b"C":
                self._owed -= 1
                if is_usual and not self._owed:
                    self._usual_replies[owed] = data[:end]
            elif kind == b"D":
                self._session.on_finding(data[start + 11 : end].decode() or messages.RAN_PLPGSQL)
            elif kind == b"E":
                for_asyncpg += self._on_error(data[start:end])
            elif kind == b"Z" and not self._owed:
                self._send_held()
        self._behind, self._failures = [], 0
        return for_asyncpg + data[at:]

    def _send_held(self) -> None:
        held = self._unless_cancelled(self._behind)
        self.is_holding, self._behind, self._failures = False, [], 0
        self.is_unreported = bool(self._due)
        for data in held:
            self.write(data)
        if self._awaited is not None and not self._awaited.done():
            self._awaited.set_result(None)

    def _unless_cancelled(self, requests: list[bytes]) -> list[bytes]:
        # A cancelled request that has not run never should. asyncpg only awaits a ReadyForQuery.
        # Not so the start of a batch: the rest of it would follow, and commit alone.
        is_whole = requests and (requests[0].startswith(b"Q") or requests[-1].endswith(SYNC))
        return [SYNC] if is_whole and self._session.is_cancelling else requests

    def _on_error(self, error: bytes) -> bytes:
        """Deal with an error in the prefix. Returns it if asyncpg is to see it."""
        self._failures += 1
        is_fatal = b"\0VERROR\0" not in error
        if is_fatal or self._failures >= _ATTEMPTS or self._protocol.is_closed():
            self._owed, self.is_holding = 0, False
            self._transport.abort()
            return error  # it is given as the reason why the connection closed
        opening = self._sent_opening
        if opening and self._owed < len(opening) - opening.count(ROLLBACK):
            # The borrower's own settings are at fault, and have aborted its transaction.
            self._owed = 0
            if self._behind[0].startswith(b"Q"):
                self._transport.write(SYNC)  # a simple query brings none, and was skipped
            return error

        # A guard has failed, or a function has dropped the reset's statements.
        reason = messages.guard_reason(error)
        self._session.clear_statement_cache()
        if reason:
            self._session.on_finding(reason)
        self._sent_reset, self._owed = self.reset.after_failure(self._sent_reset, reason), 0
        if not self.is_holding:
            self._behind = self._unless_cancelled(self._behind)
        self._send_prefix(SYNC if self.is_holding else b"".join(self._behind), first=SYNC)
        return b""


class _Installed(Exception):
    pass
