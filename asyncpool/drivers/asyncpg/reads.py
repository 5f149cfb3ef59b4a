"""A reader's statement on a connection of its own, in one round trip."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import asyncpg

from asyncpool.base.config import Config
from asyncpool.drivers.asyncpg import messages, private
from asyncpool.drivers.asyncpg.cache import is_outdated
from asyncpool.drivers.asyncpg.session import Session
from asyncpool.drivers.postgres.plans import DISCARD_PLANS, Effect
from asyncpool.drivers.postgres.reads import read_ending
from asyncpool.drivers.postgres.settings import settings_statement

_NO_EFFECT = Effect.NONE  # a name is found faster than an enum's member


async def read(
    session: Session,
    config: Config,
    fetch: Callable[..., Awaitable[Any]],
    sql: str,
    args: Sequence[Any],
    settings: Mapping[str, str],
) -> Any:
    """Await `fetch(sql, *args)` between BEGIN READ ONLY and ROLLBACK."""
    conn, pipeline, plans = session.conn, session.pipeline, session.plans
    if session.cancel_watch is not None or (plans is not None and plans.needs_check(_NO_EFFECT)):
        await session.runner.check_scope(sql, None)  # a stale statement is retried only if first
    scope = () if plans is None else plans.scope
    session.read_ending = ending = read_ending(session, config)
    private.set_transaction(conn, session)  # from here on, a failure leads to `rollback`
    is_alone = False  # whether the read is all that a reset will have to undo
    is_pipelined = config.pipelining and not session.other_server and pipeline.is_idle
    if is_pipelined and "client_encoding" not in settings:
        opening = session.settings_messages(settings) if settings else ()
        session.defer_begin(None, opening, messages.BEGIN_READ_ONLY)
        if type(conn) is private.Connection:  # a subclass may run a statement of its own first
            pipeline.ending = messages.statements(ending)
            is_alone = pipeline.is_unreported  # nothing has run since the last lease ended
        try:
            result = await fetch(sql, *args)
        finally:
            pipeline.ending = b""
    else:
        result = await _fetch_after_begin(session, fetch, sql, args, settings)
    if not pipeline.is_idle:
        await session.run("; ".join(ending))
    if plans is not None:
        inside = plans.scope
        plans.roll_back_to(scope)
        if plans.scope is not inside:
            session.statements.enter(plans.scope)
    if is_alone:  # if more runs in this lease, its end will bring the whole reset
        pipeline.defer_reset(pipeline.reset.after_read)
    session.read_ending = ()
    private.set_transaction(conn, None)
    return result


async def _fetch_after_begin(
    session: Session,
    fetch: Callable[..., Awaitable[Any]],
    sql: str,
    args: Sequence[Any],
    settings: Mapping[str, str],
) -> Any:
    opening = "BEGIN READ ONLY"
    if settings:
        opening += f"; {settings_statement(settings, is_local=True)}"
        if session.enter_scope(settings):
            opening += f"; {DISCARD_PLANS}"
    await session.run(opening)
    cached = session.statements.find((sql, session.protocol.get_record_class(), False))
    try:
        return await fetch(sql, *args)
    except asyncpg.PostgresError as error:
        if cached is None or not is_outdated(error):
            raise
    await session.run(f"ROLLBACK; {opening}")
    return await fetch(sql, *args)
