"""A reader's statement, in one round trip."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import psycopg

from asyncpool.base.config import Config
from asyncpool.drivers.postgres.plans import DISCARD_PLANS
from asyncpool.drivers.postgres.reads import read_ending
from asyncpool.drivers.postgres.settings import settings_statement
from asyncpool.drivers.psycopg import private
from asyncpool.drivers.psycopg.session import Session
from asyncpool.drivers.psycopg.waiter import IDLE


async def read(
    session: Session,
    config: Config,
    cursor: psycopg.AsyncCursor[Any],
    sql: Any,
    parameters: Any,
    settings: Mapping[str, str],
) -> None:
    """Execute `sql` on `cursor` between BEGIN READ ONLY and ROLLBACK."""
    conn, plans = session.conn, session.statements.plans
    if session.status != IDLE:
        await conn.commit()  # what the setup hook began
    opening = [f"{private.begin_statement(conn)} READ ONLY"]
    ending, was_autocommit = read_ending(session, config), conn.autocommit
    private.set_autocommit(conn, True)  # or psycopg would send a BEGIN of its own, and await it
    try:
        # In a pipeline the server takes one statement at a time, so none can follow a COMMIT.
        async with conn.pipeline():
            if settings:
                opening.append(settings_statement(settings, is_local=True))
                if plans is not None and plans.begin(settings):
                    opening.append(DISCARD_PLANS)
            for command in opening:
                await conn.wait(private.queue_command(conn, command))
            await cursor.execute(sql, parameters)
            for command in ending:
                await conn.wait(private.queue_command(conn, command))
    except BaseException:
        if session.pgconn.transaction_status != IDLE:
            session.read_ending = ending
        raise
    finally:
        private.set_autocommit(conn, was_autocommit)
