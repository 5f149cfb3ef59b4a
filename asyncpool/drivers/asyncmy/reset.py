"""The session reset, sent in one write. Its replies can wait until the connection is next used."""

from __future__ import annotations

import contextlib
from typing import Any

from asyncmy import errors
from asyncmy.constants import COMMAND, CR

from asyncpool.drivers.asyncmy.baseline import AUTOCOMMIT_VARIABLE, Baseline, set_statement

_RESET_CONNECTION = 0x1F
_OK = 0
# After this many failed checks in a row, the long form is the cheaper one to start with.
_MISSES_TOLERATED = 3


def packet(command: int, body: bytes = b"") -> bytes:
    return (len(body) + 1).to_bytes(3, "little") + bytes((0, command)) + body


async def bare_reset(conn: Any) -> None:
    await conn._execute_command(_RESET_CONNECTION, b"")
    await conn._read_ok_packet()


def hang_up(conn: Any) -> None:
    """Close a connection without waiting for what is still to be written."""
    with contextlib.suppress(RuntimeError):  # its loop is closed
        if conn._transport is not None:
            conn._transport.abort()
    conn._transport = None
    conn.close()


class Reset:
    """COM_RESET_CONNECTION, and what must follow it.

    That keeps the database, and on MariaDB the role. Borrowers seldom change them, so the short
    form only checks them: its SET fails if they are wrong, and then the long form is sent.
    """

    def __init__(self, conn: Any, baseline: Baseline) -> None:
        self._conn = conn
        #: With no database to go back to, a borrower's USE cannot be undone.
        self.always_works = baseline.database is not None
        self.replies_owed = 0

        def query(sql: str) -> bytes:
            return packet(COMMAND.COM_QUERY, sql.encode(conn._encoding))

        variables = baseline.variables
        checked = f"IF({baseline.is_in_place}, {variables[AUTOCOMMIT_VARIABLE]}, 2)"
        check = query(set_statement({**variables, AUTOCOMMIT_VARIABLE: checked}))
        self._short = [packet(_RESET_CONNECTION), check]
        # The role comes first, as the rest may need its rights.
        self._long = [packet(_RESET_CONNECTION)]
        if baseline.role is not None:
            self._long.append(query(f"SET ROLE {baseline.role}"))
        if baseline.database is not None:
            self._long.append(packet(COMMAND.COM_INIT_DB, baseline.database.encode(conn._encoding)))
        self._long.append(query(set_statement(variables)) if self.always_works else check)
        self._sent = self._short
        self._usual = self._short
        self._usual_replies = b""
        self._misses = 0

    def send(self) -> None:
        """Start the reset, unless nothing has been sent since the last one."""
        if not self.replies_owed:
            self._write(self._usual)

    def _write(self, commands: list[bytes]) -> None:
        self._conn._write_bytes(b"".join(commands))
        self._sent, self.replies_owed = commands, len(commands)

    async def finish(self) -> None:
        """Wait until the reset has worked, or close the connection and raise."""
        conn = self._conn
        proto = conn._proto
        while self.replies_owed:
            # Nothing is consumed until all has come, so a cancellation here does no harm.
            while (refusals := self._take_replies()) is None:
                if conn._stream_broken:
                    lost = "Lost connection to MySQL server"
                    raise errors.OperationalError(CR.CR_SERVER_LOST, lost)
                await proto.wait_for_data(proto.length - proto.pos + 1)
            self.replies_owed = 0
            if not refusals:
                self._misses = 0 if self._sent is self._short else self._misses
            elif self._sent is self._long:
                hang_up(conn)
                if not self.always_works:
                    raise RuntimeError("the borrower selected a database, which cannot be undone")
                errors.raise_mysql_exception(refusals[0])
            else:
                self._misses += 1
                if self._misses == _MISSES_TOLERATED:
                    self._usual, self._usual_replies = self._long, b""
                self._write(self._long)

    def _take_replies(self) -> list[bytes] | None:
        """Consume the replies and give those that are errors, or None if some are still to come."""
        proto = self._conn._proto
        buffer, at, end = proto.buffer, proto.pos, proto.length
        is_usual = self._sent is self._usual
        if is_usual and self._usual_replies and buffer.startswith(self._usual_replies, at, end):
            proto.pos = at + len(self._usual_replies)
            return []
        refusals = []
        for _ in range(self.replies_owed):
            start, at = at + 4, at + 4 + int.from_bytes(buffer[at : at + 3], "little")
            if at > end:
                return None
            if buffer[start] != _OK:
                refusals.append(bytes(buffer[start:at]))
        if is_usual and not refusals:
            self._usual_replies = bytes(buffer[proto.pos : at])
        proto.pos = at
        return refusals
