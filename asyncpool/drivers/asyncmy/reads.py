"""A reader's statement, in one round trip.

START TRANSACTION READ ONLY is not enough: DDL, a second statement or a procedure can commit, and
then write. The server lets nothing commit an XA transaction, so a read runs in one that is
read-only. That is begun in the statement's own command, where the server stops at the first
failure. It is never prepared, and the session reset rolls it back.
"""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from asyncmy import errors
from asyncmy.constants.COMMAND import COM_QUERY
from asyncmy.constants.ER import NET_PACKET_TOO_LARGE, NOT_SUPPORTED_YET

from asyncpool.drivers.asyncmy import baseline, private
from asyncpool.drivers.asyncmy.baseline import Settings
from asyncpool.drivers.asyncmy.reset import has_more_results
from asyncpool.drivers.asyncmy.session import Session, error_code

T = TypeVar("T")

_SQL_MODE = baseline.system_variable("sql_mode")
_NOT_ALLOWED_IN_XA, _READ_ONLY_TRANSACTION, _TEMPORARY_TABLE_IN_XA = 1399, 1792, 4091
_BEGIN = "XA START '{}'"
# A Galera cluster has no XA, and Oracle's MySQL reads no temporary table in it. Only an explicit
# READ WRITE gets past these.
_BEGIN_WITHOUT_XA = ("SET SESSION TRANSACTION READ ONLY", "START TRANSACTION")


async def read(session: Session, statement: Callable[[], Awaitable[T]], settings: Settings) -> T:
    """Await `statement` with writes refused, and start the reset if the session has one."""
    conn, state, opening = session.conn, session.read_baseline, []
    session.is_reading = session.needs_cleanup = True
    if settings.charset or _SQL_MODE in settings.variables:  # asyncmy encodes arguments by these
        await session.change_settings(settings)
    elif settings.variables:
        opening.append(baseline.set_statement(settings.variables))
    name = secrets.token_hex(16)
    room = state.room_after_prefix if state else 0
    has_begun = is_too_long = False

    async def run(*begin: str) -> T:
        async def begin_and_send(command: int, sql: str | bytes) -> None:
            nonlocal has_begun, is_too_long
            is_too_long = state is not None and len(sql) >= state.max_packet
            private.swap_interceptor(conn, earlier.pop())
            await _send_behind(conn, begin, command, sql, room)
            has_begun = True

        earlier = [private.swap_interceptor(conn, begin_and_send)]
        try:
            return await statement()
        finally:
            if earlier:  # it failed before it sent anything
                private.swap_interceptor(conn, earlier.pop())

    ending = [f"XA END '{name}'", f"XA ROLLBACK '{name}'"]
    try:
        result = await run(*opening, "SET TRANSACTION READ ONLY", _BEGIN.format(name))
    except errors.Error as error:
        if is_too_long and private.is_closed(conn):  # the server's own error is often lost
            message = "Got a packet bigger than 'max_allowed_packet' bytes"
            raise errors.OperationalError(NET_PACKET_TOO_LARGE, message) from error
        if error_code(error) == _NOT_ALLOWED_IN_XA:  # whose message would explain nothing
            message = "Cannot execute statement in a READ ONLY transaction, as it would end that"
            raise errors.OperationalError(_READ_ONLY_TRANSACTION, message) from error
        if error_code(error) != (_TEMPORARY_TABLE_IN_XA if has_begun else NOT_SUPPORTED_YET):
            raise
        result = await run(*(ending if has_begun else ()), *_BEGIN_WITHOUT_XA)
        ending = ["ROLLBACK"]
    if state is not None:
        session.send_reset()
    else:  # the connection will be closed, but the tables' locks should not wait for that
        for each in ending:
            await conn.query(each)
    return result


async def has_prepared_statements(conn: private.Connection) -> bool:
    """Whether a reset would destroy any that asyncmy's cache does not prepare again."""
    counts = await baseline.read_counters(conn, "Com_stmt_%prepare", "Com_stmt_close")
    # When the server prepares a statement again, it counts that in both ways.
    still_open = counts.pop("com_stmt_prepare", 0) - sum(counts.values())
    return still_open > private.count_cached_statements(conn)


async def _send_behind(
    conn: private.Connection, opening: Sequence[str], command: int, sql: str | bytes, room: int
) -> None:
    """Send a command once `opening` has worked: as part of it, if the two fit in `room`."""
    encoding = private.encoding_of(conn)
    prefix = f"{';'.join(opening)};".encode(encoding)
    body = sql.encode(encoding) if isinstance(sql, str) else sql
    if command == COM_QUERY and len(prefix) + len(body) < room:
        await private.send_command(conn, command, prefix + body)
        for _ in opening:
            while (replies := private.take_replies(conn, 1)) is None:
                await private.wait_for_reply(conn)
            if replies[0][0]:
                errors.raise_mysql_exception(replies[0])
            private.count_reply(conn)
        if replies and has_more_results(replies[0]):
            return
    else:
        for each in opening:
            await conn.query(each)
    await private.send_command(conn, command, sql)
