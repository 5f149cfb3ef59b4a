"""What the pool keeps beside one asyncmy connection: its reset, and its transaction's fate."""

from __future__ import annotations

import asyncio
import operator
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from asyncmy import errors
from asyncmy.constants import COMMAND, CR, SERVER_STATUS

from asyncpool.base.errors import UncommittedWork
from asyncpool.drivers.asyncmy import baseline, private
from asyncpool.drivers.asyncmy.baseline import Baseline, Settings, packet, read_counters
from asyncpool.drivers.asyncmy.cancel import Canceller
from asyncpool.drivers.asyncmy.private import Connection, result_of
from asyncpool.drivers.asyncmy.reset import Reset
from asyncpool.drivers.asyncmy.writes import WriteDetector
from asyncpool.drivers.failover import WriteAccess

T = TypeVar("T")

IN_TRANSACTION: int = SERVER_STATUS.SERVER_STATUS_IN_TRANS
AUTOCOMMIT: int = SERVER_STATUS.SERVER_STATUS_AUTOCOMMIT

# Stand-ins for error codes: a statement was cancelled, a batch of them was, or a commit failed.
_CANCELLED, _BATCH_CANCELLED, _COMMIT_FAILED = -1, -2, -3
# If a transaction ends with one of these, it was rolled back. Other errors may come from a
# statement such as CREATE TABLE, which commits first.
_ROLLS_BACK = (
    *(1213, 1205, 1020, 1206),  # deadlock, lock wait timeout, snapshot conflict, full lock table
    *(1180, 1402, 1613, 1614, 3101, 1637),  # a failed commit, and the like in XA and clusters
    *(_CANCELLED, _COMMIT_FAILED),
)
_UNSET = object()

session_of: Callable[[object], Session] = operator.attrgetter("_asyncpool_session")


class Session:
    """Runs one operation at a time, and keeps the connection in step when one is cancelled."""

    write_access: WriteAccess

    def __init__(self, conn: Connection, canceller: Canceller) -> None:
        self.conn = conn
        self.canceller = canceller
        self.fileno: int = private.open_transport(conn).get_extra_info("socket").fileno()

        self.is_busy = False
        self.is_streaming = False  # the operation under way is an unbuffered cursor's
        self.has_backlog = False  # `catch_up` has something to do before the next operation
        self.reset = Reset(conn)
        self._is_committing = False
        self._writes = WriteDetector(conn)

        # Set by a borrower's doings, and cleared by `restore_client`.
        self.needs_cleanup = False  # any of the rest is set
        self.is_reading = False  # a reader's statement has run, which only the reset undoes
        self.status_is_stale = False  # an error packet does not say whether a transaction is open
        self._unchecked_error: int | None = None  # one that may have ended the transaction
        self._has_lost_work = False
        self._restarts: dict[str, int] | None = None  # ROLLBACKs and BEGINs when it was lost
        self.open_streams: set[object] = set()  # results that their cursors have not finished
        self.statements: set[Any] = set()
        self._old_attributes: dict[str, object] = {}
        self._old_variables: dict[str, str] = {}

        vars(conn)["_asyncpool_session"] = self

    async def start(self, settings: Settings, on_disconnect: Callable[[], None]) -> None:
        def on_close() -> None:
            self.has_backlog = True
            on_disconnect()

        private.watch(self.conn, self._on_cancel, on_close)
        await self.canceller.identify()
        await self._writes.start()
        await self._apply(settings)

    async def mark_baseline(self, state: Baseline | None, status: int, is_for_reads: bool) -> None:
        self.baseline = None if is_for_reads else state  # None if the pool only rolls back
        self.read_baseline = state
        self.clean_status = status
        self._charset = self.conn.character_set_name()
        if state is None:
            await self._writes.count_rows()
        else:
            self.reset.set_baseline(state)
            self.send_reset()
            await self.catch_up()

    @property
    def is_at_rest(self) -> bool:
        """Whether every reply to the borrower has been read."""
        result = result_of(self.conn)
        if result is not None and (result.has_next or result.unbuffered_active):
            return False
        return self.canceller.task is None

    @property
    def is_checking_transaction(self) -> bool:
        """Whether a command that is sent now is the pool's own, after an error."""
        return self._unchecked_error is not None

    def in_transaction(self) -> bool:
        if self.conn.server_status & IN_TRANSACTION:
            return True
        if self.needs_cleanup and (self._has_lost_work or self._unchecked_error):
            return True
        is_unknown = self.status_is_stale or self.is_busy or not self.is_at_rest
        return is_unknown and not private.is_closed(self.conn)

    # A borrower's operations

    async def run(self, operation: Coroutine[Any, Any, T], *, is_query: bool = False) -> T:
        """Await one of the driver's operations, with the connection to itself.

        `is_query` says that it starts with a statement that asyncmy sends, which is no COMMIT.
        """
        if self.is_busy:
            operation.close()
            raise overlap_error()
        self.is_busy = True
        try:
            if self.has_backlog and not (is_query and self.try_pipeline()):
                await self.catch_up()
            return await operation
        except BaseException as error:
            self.failed(error)
            raise
        finally:
            self.is_busy = False
            operation.close()

    async def run_batch(self, batch: Coroutine[Any, Any, T]) -> T:
        try:
            return await self.run(batch, is_query=True)
        except asyncio.CancelledError:
            # Nobody knows how many of its rows were written, so it must not be committed.
            if self.conn.server_status & (IN_TRANSACTION | AUTOCOMMIT) != AUTOCOMMIT:
                self._unchecked_error = _BATCH_CANCELLED
                self.has_backlog = self.needs_cleanup = True
            raise

    def try_pipeline(self) -> bool:
        """In place of `catch_up`, have the next statement sent behind the reset."""
        return not self.needs_cleanup and self.reset.try_finish_with_next_command()

    async def catch_up(self) -> None:
        """Wait for what must be over before the next command."""
        if self.canceller.task is not None:
            await self.canceller.wait()
        if self.reset.is_pending:
            await self.reset.finish()
        private.open_transport(self.conn)
        if self._unchecked_error is not None:
            await self._check_transaction()
        self.has_backlog = False

    def failed(self, error: BaseException) -> None:
        self.needs_cleanup = self.status_is_stale = True
        if private.is_read_timeout(error):
            self._cancel(close=True)
        elif not isinstance(error, errors.Error | UncommittedWork):
            # A value that cannot be decoded leaves the rest of a reply unread.
            is_sending = private.may_be_sending_file(self.conn)
            if (is_sending or isinstance(error, Exception)) and not private.is_closed(self.conn):
                self._cancel(close=is_sending)
        elif (code := error_code(error)) in (CR.CR_SERVER_GONE_ERROR, CR.CR_SERVER_LOST):
            private.add_servers_reason(self.conn, error)
        elif code:
            self._check_later(code)

    def _on_cancel(self) -> None:
        if not self.is_busy:  # a hook has the bare connection, and would not wait for the canceller
            private.abort(self.conn)
        elif not private.is_closed(self.conn):
            # A stream that is cancelled as it opens closes its connection when it is collected.
            self._cancel(close=self.is_streaming or private.may_be_sending_file(self.conn))

    def _cancel(self, close: bool) -> None:
        if self.canceller.task is None:
            self.canceller.start(self.reset.take_replies, close, self._is_committing)
            self.has_backlog = self.needs_cleanup = self.status_is_stale = True
            if not self._is_committing:
                self._check_later(_CANCELLED)

    def _check_later(self, code: int) -> None:
        if self.conn.server_status & IN_TRANSACTION:
            self._unchecked_error = self._unchecked_error or code
            self.has_backlog = True

    async def _check_transaction(self) -> None:
        """Ask whether an error ended the transaction, before another statement begins the next."""
        conn = self.conn
        await conn.ping(False)
        has_ended = not conn.server_status & IN_TRANSACTION
        is_lost = self._unchecked_error == _BATCH_CANCELLED
        if has_ended and not is_lost:
            # A procedure's handler may roll back and then raise any error.
            is_lost = self._unchecked_error in _ROLLS_BACK or all(
                (await read_counters(conn, "Com_call_procedure", "Com_rollback")).values()
            )
        if is_lost:
            self._has_lost_work, self._restarts = True, None
            if has_ended and conn.server_status & AUTOCOMMIT:
                await conn.begin()  # or the rest of the transaction would commit by itself
            self._restarts = await read_counters(conn, "Com_rollback", "Com_begin")
        self._unchecked_error = None

    async def has_lost_work(self) -> bool:
        """Tell whether work was lost, and the borrower has not started afresh since."""
        if self._has_lost_work and self._restarts is not None:
            restarts = await read_counters(self.conn, "Com_rollback", "Com_begin")
            self._has_lost_work = restarts == self._restarts
        return self._has_lost_work

    async def commit(self) -> None:
        if self._has_lost_work and await self.has_lost_work():
            await self.rollback()
            raise UncommittedWork(
                "part of the transaction was lost, as in a deadlock or a cancelled executemany, "
                "and the error was caught. Let it propagate, or roll back and do the whole "
                "transaction again"
            )
        if not self.is_at_rest:
            await self.conn.ping(False)  # so that the next reply is the COMMIT's
        self._is_committing = True
        try:
            await self.conn.commit()
        except errors.Error:
            self._check_later(_COMMIT_FAILED)
            raise
        finally:
            self._is_committing = False
        self.status_is_stale = False

    async def rollback(self) -> None:
        await self.conn.rollback()
        self.status_is_stale = self._has_lost_work = False

    async def change_settings(self, settings: Settings) -> None:
        """Set variables until the lease ends, as MySQL has no SET LOCAL."""
        # Setting a character set changes the collation.
        names = {**settings.variables, baseline.system_variable("collation_connection"): ""}
        self._old_variables = await baseline.read_variables(self.conn, names) | self._old_variables
        self.needs_cleanup = True
        await self._apply(settings)

    async def _apply(self, settings: Settings) -> None:
        if settings.variables:
            await self.conn.query(baseline.set_statement(settings.variables))
        if settings.charset:
            private.use_charset(self.conn, settings.charset)

    def remember_attribute(self, name: str) -> None:
        self.needs_cleanup = True
        self._old_attributes.setdefault(name, getattr(self.conn, name, _UNSET))

    # The end of a lease

    async def has_uncommitted_writes(self) -> bool:
        conn = self.conn
        had_work = conn.server_status & IN_TRANSACTION or not self.is_at_rest
        if self.has_backlog:
            await self.catch_up()
        while (result := result_of(conn)) is not None and not self.is_at_rest:
            try:
                await private.skip_rows(result)
                if result.has_next:
                    await conn.next_result()
            except errors.Error as error:
                private.forget_result(conn)
                self.failed(error)
                await self.catch_up()
        if self._has_lost_work and await self.has_lost_work():
            return True
        if not had_work:
            return False  # the one statement that may have begun a transaction failed
        has_written = await self._writes.roll_back()
        self.status_is_stale = False
        return has_written

    async def stop_work(self) -> None:
        """End whatever the borrower left running. This waits only if there is any."""
        if not self.is_at_rest and not self.canceller.is_closing:
            self._cancel(close=False)
            # The server frees the locks when it gets here, even if the loop has stopped by then.
            rollback = packet(COMMAND.COM_QUERY, b"ROLLBACK")
            will_reset = self.baseline or self.is_reading  # ROLLBACK cannot end a read's XA
            self.canceller.send_marker(baseline.RESET_CONNECTION if will_reset else rollback)
        self._unchecked_error = None
        if self.has_backlog:
            await self.catch_up()

    async def restore_without_reset(self) -> None:
        """Roll back, and undo what was changed through the pool or asyncmy's own methods."""
        conn, variables = self.conn, self._old_variables
        if self.in_transaction():
            await self.rollback()
        while self.statements:
            await self.statements.pop().close()
        self.restore_client()
        if variables:
            await conn.query(baseline.set_statement(variables))
        await conn.autocommit(bool(self.clean_status & AUTOCOMMIT))

    def restore_client(self) -> None:
        for name, value in self._old_attributes.items():
            if value is _UNSET:
                vars(self.conn).pop(name, None)
            else:
                setattr(self.conn, name, value)
        if self._old_attributes or self._old_variables:
            private.use_charset(self.conn, self._charset)
        self.needs_cleanup = self.status_is_stale = self._has_lost_work = self.is_reading = False
        self._unchecked_error = None
        self.open_streams, self.statements = set(), set()
        self._old_attributes, self._old_variables = {}, {}

    def send_reset(self) -> None:
        """Return the session to its baseline. The replies are checked before it is used."""
        if self.needs_cleanup:
            self.restore_client()
        self.reset.start()
        private.forget_session(self.conn)
        self.conn.server_status = self.clean_status
        self._writes.rows_written = 0
        self.has_backlog = True

    def abort(self) -> None:
        """Close the connection now. An operation under way fails."""
        if (task := self.canceller.task) is not None and not task.get_loop().is_closed():
            task.cancel()
        private.abort(self.conn)


def error_code(error: BaseException) -> int | None:
    code = error.args[0] if isinstance(error, errors.Error) and error.args else None
    return code if isinstance(code, int) else None


def overlap_error() -> errors.InterfaceError:
    return errors.InterfaceError(
        CR.CR_COMMANDS_OUT_OF_SYNC,
        "another operation is in progress on this connection; each task must borrow its own",
    )
