"""The health check."""

from __future__ import annotations

from typing import Literal

from asyncpool.base.stats import Health
from asyncpool.core.engine import Engine


async def check_health(engine: Engine, timeout: float | None) -> Health:
    """Get a fresh ping or connect if a slot is free for one. It never joins the line."""
    if engine.stopping or not (engine.started or engine.starts_on_demand):
        return Health("closed", f"{engine.config.name} is not open")
    engine.require_open()
    bag, counters = engine.bag, engine.counters
    proofs, failures = engine.proofs, counters.connect_failures

    def is_saturated() -> bool:
        max_size = engine.config.max_size
        coming = len(bag.resetting)
        return bag.in_use + coming >= max_size and (len(bag.waiters) >= coming)

    def is_answered() -> bool:
        refused = counters.connect_failures > failures and not bag.spare
        return engine.proofs > proofs or refused or bag.paused or is_saturated()

    if not is_answered():
        await engine.probe(is_answered, timeout)

    status: Literal["healthy", "saturated", "unreachable", "suspended", "closed"]
    if engine.stopping:
        status = "closed"
    elif bag.paused:
        status = "suspended"
    elif engine.proofs > proofs:
        status = "healthy"
    else:
        status = "saturated" if is_saturated() else "unreachable"
    return Health(status, engine.explainer.explain(status), engine.connect_error)
