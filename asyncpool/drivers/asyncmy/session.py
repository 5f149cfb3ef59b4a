"""What the pool keeps beside one asyncmy connection, and its own exchanges with the server."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any

from asyncmy import errors
from asyncmy.constants import COMMAND, CR, SERVER_STATUS

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.asyncmy import baseline
from asyncpool.drivers.asyncmy.baseline import ALL_ROWS, Baseline
from asyncpool.drivers.asyncmy.reset import Reset, hang_up, packet

IN_TRANSACTION: int = SERVER_STATUS.SERVER_STATUS_IN_TRANS
AUTOCOMMIT: int = SERVER_STATUS.SERVER_STATUS_AUTOCOMMIT

# Errors with which the server may roll back the whole transaction: deadlock, lock wait timeout,
# a snapshot conflict, a full lock table, a failed commit, and their like in XA and clusters.
_MAY_ROLL_BACK = frozenset((1213, 1205, 1020, 1206, 1180, 1402, 1613, 1614, 3101, 1637))
# Most cancelled statements are about to end anyway, and a kill takes a connection of its own.
_KILL_AFTER, _KILL_AGAIN = 0.02, 0.25
# What asyncmy keeps in C, outside the connection's __dict__.
_C_ATTRIBUTES = (
    *("_encoding", "_cursor_cls", "_echo", "_query_callback", "_read_timeout"),
    "_stmt_cache_size",
)


class Session:
    """Runs one operation at a time, and keeps the connection in step when one is cancelled."""

    def __init__(self, conn: Any, dial: Callable[[], Awaitable[Any]], patience: float) -> None:
        self.conn = conn
        self.fileno: int = conn._transport.get_extra_info("socket").fileno()
        self._dial = dial
        self._patience = patience
        self._id = 0
        self._identity: object = None
        self.born_writable = False
        self.condemned_from = 0.0

        self.is_busy = False
        self.is_committing = False
        self.is_given_up = False  # to be closed, once the server has been told to stop
        #: Whether `prepare` has something to do before the next operation.
        self.is_behind = False
        self.reset: Reset | None = None  # unless the pool only rolls back
        self._settling: asyncio.Task[None] | None = None

        # Set by a borrower's doings.
        self.needs_care = False  # any of the rest is set, so there is no quick way back
        self.has_streamed = False  # asyncmy takes no status from the end of an unbuffered result
        self.status_in_doubt = False  # an error packet does not say whether a transaction is open
        self.lost_at: object = None  # `fresh_starts`, when the server rolled a transaction back
        self.is_streaming = False  # the operation under way is an unbuffered cursor's
        self.cut_short: list[Any] = []  # unbuffered results that another operation threw away
        self.statements: set[Any] = set()
        self.undo_settings = ""
        self.rows_written: int | None = 0

        conn.session = self
        conn._close_on_cancel = self._on_cancel

    async def identify(self) -> None:
        [[number]], _ = await self.fetch("SELECT CONNECTION_ID()" + ALL_ROWS)
        self._id = int(number)
        with contextlib.suppress(errors.Error):
            self._identity = await self._look_up(self.conn)

    async def _look_up(self, conn: Any) -> object:
        """Say which server `conn` leads to, and whose this session's number is there."""
        await conn.query(
            "SELECT HEX(CONCAT_WS('/', @@hostname, @@port, host)) "
            f"FROM information_schema.processlist WHERE id = {self._id}{ALL_ROWS}"
        )
        return conn._result.rows

    def mark_baseline(self, state: Baseline | None) -> None:
        conn = self.conn
        self._attributes = dict(vars(conn))
        self._c_attributes = [(name, getattr(conn, name)) for name in _C_ATTRIBUTES]
        self.clean_status = conn.server_status
        self.reset = None if state is None else Reset(conn, state)

    def restore_client(self) -> None:
        conn = self.conn
        vars(conn).clear()
        vars(conn).update(self._attributes)
        for name, value in self._c_attributes:
            setattr(conn, name, value)
        conn._text_meta_cache.clear()
        conn._last_text_meta = None

    def forget_lease(self) -> None:
        self.needs_care = self.has_streamed = self.status_in_doubt = False
        self.lost_at, self.undo_settings = None, ""
        self.cut_short.clear()
        self.statements.clear()

    @property
    def is_at_rest(self) -> bool:
        """Whether every reply to the borrower has been read."""
        result = self.conn._result
        if result is not None and (result.has_next or result.unbuffered_active):
            return False
        return self._settling is None and self.conn._connected

    @property
    def may_have_work(self) -> bool:
        """Whether a statement has succeeded in a transaction that is not known to have ended."""
        return bool(self.conn.server_status & IN_TRANSACTION) or self.has_streamed

    # A borrower's operations

    async def perform(self, operation: Coroutine[Any, Any, Any]) -> Any:
        """Await one of the driver's operations, with the connection to itself."""
        if self.is_busy:
            operation.close()
            raise overlap()
        self.is_busy = True
        try:
            if self.is_behind:
                await self.prepare()
            return await operation
        except Exception as error:
            await self.failed(error)
            raise
        finally:
            self.is_busy = False
            operation.close()

    async def prepare(self) -> None:
        """Wait for what must be over before the next command."""
        if self._settling is not None:
            await self.settled()
        if self.reset is not None and self.reset.replies_owed:
            await self.reset.finish()
        result = self.conn._result
        if result is not None and result.unbuffered_active:
            if not self.is_streaming:
                self.cut_short.append(result)
            return
        self.is_behind = self.is_streaming

    async def failed(self, error: Exception) -> None:
        """Find out what an error left of the exchange, and of the transaction."""
        self.needs_care = self.status_in_doubt = True
        if not isinstance(error, errors.Error | UncommittedWork):
            self._on_cancel()  # a value that cannot be decoded leaves the rest of a reply unread
        elif "(read timeout)" in str(error) and not self.conn.connected:
            self._start_settling(can_keep=False)
        elif error.args and error.args[0] in _MAY_ROLL_BACK and self.may_have_work:
            with contextlib.suppress(errors.Error):
                await self._check_transaction()

    async def _check_transaction(self) -> None:
        earlier, self.lost_at = self.lost_at, "unknown"  # until the server has answered
        await self.conn.ping(False)
        is_open = self.conn.server_status & IN_TRANSACTION
        self.lost_at = earlier if is_open else await baseline.fresh_starts(self.fetch)

    async def commit(self) -> None:
        if self.lost_at is not None and await self.has_lost_work():
            await self.rollback()
            raise UncommittedWork(
                "the server rolled the transaction back, as it does in a deadlock, and the error "
                "was caught. Let it propagate, or roll back and do the whole transaction again"
            )
        self.is_committing = True
        try:
            await self.conn.commit()
        finally:
            self.is_committing = False
        self.status_in_doubt = self.has_streamed = False

    async def rollback(self) -> None:
        await self.conn.rollback()
        self.status_in_doubt = self.has_streamed = False
        self.lost_at = None

    async def has_lost_work(self) -> bool:
        """Tell whether the server rolled back, and the borrower has not started afresh since."""
        if isinstance(self.lost_at, dict) and self.lost_at != await baseline.fresh_starts(
            self.fetch
        ):
            self.lost_at = None
        return self.lost_at is not None

    # The pool's own exchanges

    async def fetch(self, sql: str) -> tuple[list[list[Any]], list[int]]:
        """Give rows as text, whatever the user's converters, and the type of each column."""
        await self.conn.query(sql)
        result, encoding = self.conn._result, self.conn._encoding

        def text(value: object) -> str | None:
            if isinstance(value, bytes):
                return value.decode(encoding, "replace")
            return None if value is None else str(value)

        rows = [list(map(text, row)) for row in result.rows or ()]
        return rows, [column[1] for column in result.description or ()]

    async def drain(self) -> None:
        """Read what is left of the borrower's results."""
        conn = self.conn
        await self.prepare()
        while (result := conn._result) is not None and not self.is_at_rest and conn.connected:
            try:
                if result.unbuffered_active:
                    await result._finish_unbuffered_query()
                if result.has_next:
                    await conn.next_result()
            except errors.Error as error:
                if conn._stream_broken:
                    raise
                conn._result = None
                await self.failed(error)

    def send_reset(self, reset: Reset) -> None:
        """Return the session to its baseline. The replies are checked before the next command."""
        conn = self.conn
        if self.needs_care:
            self.restore_client()
            self.forget_lease()
        reset.send()
        self.is_behind = True
        conn._result = None
        conn._affected_rows = self.rows_written = 0
        conn.server_status = self.clean_status
        conn._stmt_cache.clear()

    # Cancellation

    def _on_cancel(self) -> None:
        """Stands in for asyncmy's method, which hangs up and leaves the statement running."""
        conn = self.conn
        if self._settling is not None or not conn.connected:
            return
        result, conn._result = conn._result, None
        if result is not None and result.unbuffered_active:
            result.unbuffered_active = False
            self.cut_short.append(result)
        # A stream that is cancelled as it opens closes its connection when it is collected.
        self._start_settling(can_keep=not (self.is_streaming or conn._expected_local_infile))

    def _start_settling(self, can_keep: bool) -> None:
        self.is_given_up = not can_keep
        had_work = self.may_have_work and not self.is_committing
        self.is_behind = self.needs_care = self.status_in_doubt = True
        self._settling = asyncio.Task(
            self._settle(had_work), name="asyncpool cancel", context=Context()
        )
        self._settling.add_done_callback(self._settled, context=Context())

    async def _settle(self, had_work: bool) -> None:
        async with asyncio.timeout(self._patience):
            if self.is_given_up:
                await self.kill("CONNECTION")
                self.conn.close()
                return
            pause = _KILL_AFTER
            while not await self._skip_replies(pause):
                await self.kill("QUERY")
                pause = _KILL_AGAIN
            if had_work:
                await self._check_transaction()

    async def settled(self) -> None:
        if self._settling is not None:
            await asyncio.wait([self._settling])

    def _settled(self, task: asyncio.Task[None]) -> None:
        self._settling = None
        if task.cancelled() or task.exception() is not None:
            self.drop()

    async def _skip_replies(self, limit: float) -> bool:
        """Discard input up to the answer to a marker, and say whether that came in time."""
        conn = self.conn
        proto = conn._proto
        marker = secrets.token_hex(16).encode()
        sql = b"SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = '%b'" % marker
        conn._write_bytes(packet(COMMAND.COM_QUERY, sql))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while not proto.buffer.endswith(marker, proto.pos, proto.length):
                    if conn._stream_broken:
                        raise ConnectionResetError
                    proto.pos = max(proto.pos, proto.length - len(marker))
                    await proto.wait_for_data(proto.length - proto.pos + 1)
                proto.pos = proto.length
                return True
        return False

    async def kill(self, what: str) -> None:
        """Stop this session's QUERY or CONNECTION, by way of another."""
        other = await self._dial()
        try:
            # The address may lead to another server by now, where the number is someone else's.
            if self._identity and await self._look_up(other) == self._identity:
                await other.query(f"KILL {what} {self._id}")
            await other.ensure_closed()
        finally:
            hang_up(other)

    def drop(self) -> None:
        """Close the connection now. An operation under way fails."""
        if self._settling is not None and not self.conn.loop.is_closed():
            self._settling.cancel()
        hang_up(self.conn)


def overlap() -> errors.InterfaceError:
    return errors.InterfaceError(
        CR.CR_COMMANDS_OUT_OF_SYNC,
        "another operation is in progress on this connection; each task must borrow its own",
    )
