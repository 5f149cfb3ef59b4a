"""Finding out whether an open transaction has written, which MySQL does not say outright."""

from __future__ import annotations

import contextlib
import re

from asyncmy.constants.SERVER_STATUS import SERVER_STATUS_IN_TRANS
from asyncmy.errors import Error

from asyncpool.drivers.asyncmy.baseline import read_counters
from asyncpool.drivers.asyncmy.private import Connection, result_of

# The server's report on a transaction: eight flags, of which the fifth is for a lock to write.
_TRANSACTION_STATE = re.compile(rb"\x05\x09\x08[TI_][r_][R_][w_]([W_])")
# It reports only when a flag changes. UUID() sets one, but so does any LIMIT before it; reading a
# table that has no transactions sets another, and every user may read this one.
_REPORT_AND_ROLL_BACK = (
    "DO UUID(), (SELECT 1 FROM performance_schema.session_status LIMIT 0); ROLLBACK"
)


class WriteDetector:
    """Goes by the server's report of a transaction's locks, and then by its counts of rows."""

    def __init__(self, conn: Connection) -> None:
        self._conn = conn
        self.rows_written = 0  # when last counted; a reset makes it 0 again

    async def start(self) -> None:
        with contextlib.suppress(Error):  # without it, only the counts are used
            await self._conn.query("SET SESSION session_track_transaction_info = 'STATE'")

    async def roll_back(self) -> bool:
        """Roll back, and tell whether that undid a write."""
        conn = self._conn
        try:
            await conn.query(_REPORT_AND_ROLL_BACK)
        except Error:  # that table is out of reach, as it is under LOCK TABLES
            await conn.query("DO UUID(); ROLLBACK")
        result, was_open = result_of(conn), conn.server_status & SERVER_STATUS_IN_TRANS
        state = _TRANSACTION_STATE.search((result and result.message) or b"")
        await conn.next_result()
        if not was_open or (state and state[1] == b"_"):
            return False
        return await self.count_rows()

    async def count_rows(self) -> bool:
        """Tell whether the session has tried to change a row since they were last counted."""
        conn = self._conn
        counts = await read_counters(conn, "Handler_write", "Handler_update", "Handler_delete")
        before, self.rows_written = self.rows_written, sum(counts.values())
        await conn.rollback()  # on Oracle's MySQL, reading them sets flags of the next report
        # A borrower's sql_select_limit may have cut the list short.
        return len(counts) < 3 or self.rows_written != before
