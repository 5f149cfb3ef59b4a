"""The health check."""

from __future__ import annotations

from typing import Literal

from asyncpool.base.stats import CloseReason, Health
from asyncpool.core.engine import Engine
from asyncpool.core.state import State, ask


async def check_health(engine: Engine, timeout: float | None) -> Health:
    """Get a fresh ping or connect if a slot is free for one. It never joins the queue."""
    state = engine.state
    if not engine.is_open:
        return Health("closed", f"{state.config.name} is not open")
    engine.require_open()
    bag, counters = state.bag, state.counters
    successes, failures = state.successes, counters.connect_failures

    def is_saturated() -> bool:
        coming = len(bag.resetting)
        return len(bag.lent) + coming >= state.config.max_size and len(bag.waiters) >= coming

    def is_answered() -> bool:
        refused = counters.connect_failures > failures and not bag.spare
        return state.successes > successes or refused or bag.paused or is_saturated()

    if not is_answered():
        await engine.probe(is_answered, timeout)

    status: Literal["healthy", "saturated", "unreachable", "suspended", "closed"]
    if state.stopping:
        status = "closed"
    elif bag.paused:
        status = "suspended"
    elif state.successes > successes:
        status = "healthy"
    elif state.share is not None and state.share.is_held_back and state.connect_error is None:
        status = "saturated"
    else:
        status = "saturated" if is_saturated() and _has_live_connection(state) else "unreachable"
    return Health(status, engine.explainer.explain(status), state.connect_error)


def _has_live_connection(state: State) -> bool:
    return any(
        entry.close_reason is not CloseReason.BROKEN
        and not ask(state.connector.is_closed, entry.conn)
        for entry in (*state.bag.lent, *state.bag.resetting)
    )
