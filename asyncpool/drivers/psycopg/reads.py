"""A reader's statement, in one round trip."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import psycopg

from asyncpool.base.config import Config
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, Effect
from asyncpool.drivers.postgres.reads import read_ending
from asyncpool.drivers.postgres.settings import settings_statement
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.session import Session
from asyncpool.drivers.psycopg.waiter import IDLE

# psycopg reads and writes values by these, so the server must report them first.
_FORMATS = frozenset(
    ("client_encoding", "datestyle", "intervalstyle", "standard_conforming_strings", "timezone")
)


async def read(
    session: Session,
    config: Config,
    cursor: psycopg.AsyncCursor[Any],
    sql: Any,
    parameters: Any,
    settings: Mapping[str, str],
    take: Callable[[], Awaitable[Any]],
) -> Any:
    """Execute `sql` on `cursor` between BEGIN READ ONLY and ROLLBACK, and return `take()`."""
    conn, plans = session.conn, session.statements.plans
    if session.status != IDLE:
        await conn.commit()  # what the setup hook began
    opening = [f"{private.begin_statement(conn)} READ ONLY"]
    if settings:
        opening.append(settings_statement(settings, is_local=True))
        if plans is not None and plans.begin(settings):
            opening.append(DISCARD_PLANS)
    ending, was_autocommit = read_ending(session, config), conn.autocommit
    private.set_autocommit(conn, True)  # or psycopg would send a BEGIN of its own, and await it
    # No statement may follow a COMMIT. A text with no semicolon has no second one, and in
    # psycopg's pipeline, which is slower, the server refuses it.
    is_plain = isinstance(sql, str) and ";" not in sql.rstrip("; \t\r\n")
    run = _behind_prefix if is_plain and session.prefix.is_allowed else _in_pipeline
    try:
        if _FORMATS.isdisjoint(settings):
            await run(session, opening, cursor, sql, parameters, ending)
            return await take()
        await session.run("; ".join(opening))
        await _in_pipeline(session, (), cursor, sql, parameters, ())
        result = await take()
        session.statements.note(Effect.END)
        await session.run("; ".join(ending))
        return result
    except BaseException:
        if session.pgconn.transaction_status != IDLE:
            session.read_ending = ending
        raise
    finally:
        private.set_autocommit(conn, was_autocommit)


async def _behind_prefix(
    session: Session,
    opening: Sequence[str],
    cursor: psycopg.AsyncCursor[Any],
    sql: Any,
    parameters: Any,
    ending: Sequence[str],
) -> None:
    prefix = session.prefix
    prefix.opening = [(command.encode(), None) for command in opening]
    prefix.closing = [(command.encode(), None) for command in ending]
    try:
        await cursor.execute(sql, parameters)
        if prefix.closing:  # the statement had to go alone
            await session.run("; ".join(ending))
    finally:
        prefix.closing = ()
        session.statements.note(Effect.END)  # even if nothing was sent, as `plans` has the settings


async def _in_pipeline(
    session: Session,
    opening: Sequence[str],
    cursor: psycopg.AsyncCursor[Any],
    sql: Any,
    parameters: Any,
    ending: Sequence[str],
) -> None:
    conn = session.conn
    async with conn.pipeline():
        for command in opening:
            await conn.wait(private.queue_command(conn, command))
        await cursor.execute(sql, parameters)
        for command in ending:
            await conn.wait(private.queue_command(conn, command))
