"""The session reset, whose replies the next borrower reads.

COM_RESET_CONNECTION is written as a lease ends, which frees its locks. A SET then restores the
baseline, and fails if the database or the role is wrong. The server runs each command whether or
not the one before failed, so no statement may simply be sent behind those two. But within one
command it stops at the first statement that fails. So where borrowers come faster than the
replies, the SET is held back and sent as `SET ...; <the borrower's statement>`, and it also fails
if the reset did. The statement then runs in a session that is known to be right, or not at all.
"""

from __future__ import annotations

from asyncmy import errors
from asyncmy.constants.COMMAND import COM_QUERY
from asyncmy.constants.SERVER_STATUS import SERVER_MORE_RESULTS_EXISTS

from asyncpool.drivers.asyncmy import private
from asyncpool.drivers.asyncmy.baseline import Baseline
from asyncpool.drivers.asyncmy.private import Connection

_STATUS_OFFSET = 3  # in an OK packet that has no rows or id to report


class Reset:
    """One connection's reset. A cancellation at any await leaves it able to go on."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        self._unread = 0  # replies that are owed
        self._unsent: list[bytes] = []
        self._last_reply = b""
        self._is_in_demand = False  # the last borrower came before the replies did
        self._hook = self._send_first_command

    def set_baseline(self, baseline: Baseline) -> None:
        self._baseline, self._commands = baseline, baseline.quick

    @property
    def is_pending(self) -> bool:
        return bool(self._unread or self._unsent)

    def start(self) -> None:
        if self._unread or self._unsent:  # nothing has run since the last one
            return
        commands, baseline = self._commands, self._baseline
        if self._is_in_demand and baseline.prefix and commands is baseline.quick:
            self._write(commands[:1])
            self._unsent = commands[1:]
        else:
            self._write(commands)

    async def finish(self) -> None:
        """Wait until the session is known to be at its baseline."""
        if self._unread:
            self._is_in_demand = not private.has_unread_input(self._conn)
        while self._unread or self._unsent:
            if self._unsent:
                self._write(self._unsent)
            while not self.take_replies():
                await private.wait_for_input(self._conn)

    def try_finish_with_next_command(self) -> bool:
        """Leave the rest to the next command that asyncmy sends, if that can save a wait."""
        conn = self._conn
        if not (self._unsent and self._unread) or private.is_closed(conn):
            return False
        self._is_in_demand = not private.has_unread_input(conn)
        return private.intercept_command(conn, self._hook)

    def take_replies(self) -> bool:
        """Consume and check the replies that are owed, once all of them have come."""
        if not self._unread:
            return True
        if (replies := private.take_replies(self._conn, self._unread)) is None:
            return False
        self._unread, self._last_reply = 0, replies[-1]
        for reply in replies:
            if reply[0]:
                self._failed(reply)
                break
        return True

    def _write(self, commands: list[bytes]) -> None:
        private.open_transport(self._conn).write(b"".join(commands))
        self._unread += len(commands)
        self._unsent = []

    def _failed(self, failure: bytes) -> None:
        # Only if the SET failed is it sure that no statement has run behind it.
        if self._commands is self._baseline.quick and self._last_reply[0]:
            # Where one borrower changes the database or the role, the next is likely to.
            self._unsent = self._commands = self._baseline.full
            return
        private.abort(self._conn)
        if not self._baseline.has_database:
            raise RuntimeError("the borrower selected a database, which cannot be undone")
        errors.raise_mysql_exception(failure)

    async def _send_first_command(self, command: int, sql: str | bytes) -> None:
        conn, baseline = self._conn, self._baseline
        private.swap_interceptor(conn, None)
        body = sql.encode(private.encoding_of(conn)) if isinstance(sql, str) else sql
        is_short_query = command == COM_QUERY and len(body) < baseline.room_after_prefix
        if is_short_query and self._unsent and self._unread:
            await private.send_command(conn, command, baseline.prefix + body)
            self._unread, self._unsent = self._unread + 1, []
            while not self.take_replies():
                await private.wait_for_reply(conn)
            if not self._unsent and has_more_results(self._last_reply):
                private.count_reply(conn)
                return
        await self.finish()
        await private.send_command(conn, command, sql)


def has_more_results(reply: bytes) -> bool:
    """False ahead of an empty statement, which the server drops, though it refuses one alone."""
    return bool(reply[_STATUS_OFFSET] & SERVER_MORE_RESULTS_EXISTS)
