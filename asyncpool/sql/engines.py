"""Making, opening and closing a pool's engine, together with those of its replicas."""

from __future__ import annotations

import asyncio

from asyncpool.base.config import Config
from asyncpool.base.connector import Conn, Connector
from asyncpool.base.events import Events
from asyncpool.base.stats import Counters, Holder, PoolStats
from asyncpool.core.diagnosis import holders_of
from asyncpool.core.engine import Engine
from asyncpool.core.state import snapshot
from asyncpool.sql.replicas.engine import EngineWithReplicas


def first(config: Config, connector: Connector[Conn]) -> Engine:
    """The engine of a new pool."""
    kind = EngineWithReplicas if config.replicas else Engine
    return kind(config, connector, Counters(), Events(config.name))


def successor(engine: Engine) -> Engine:
    """The engine for the pool's next run, which carries on its totals."""
    old = engine.state
    parts = old.config, old.connector, old.counters, old.events
    if isinstance(engine, EngineWithReplicas):
        return EngineWithReplicas(*parts, earlier=engine)
    return Engine(*parts)


def with_replicas(engine: Engine) -> tuple[Engine, ...]:
    return (engine, *engine.replicas) if isinstance(engine, EngineWithReplicas) else (engine,)


def stats(engine: Engine) -> PoolStats:
    state = engine.state
    own = snapshot(state.config.name, state.config.max_size, state.counters, [state])
    return engine.add_replica_stats(own) if isinstance(engine, EngineWithReplicas) else own


def holders(engine: Engine) -> list[Holder]:
    found = (holder for each in with_replicas(engine) for holder in holders_of(each.state))
    return sorted(found, key=lambda holder: -holder.held_for)


async def start(engine: Engine) -> None:
    """Start it unless it runs, and wait as `open_timeout` says. A failure closes it."""
    if not engine.started:
        engine.start()
        for each in with_replicas(engine):
            each.lender.cleaner.set_opener(asyncio.current_task())
    engine.lender.require_own_loop()
    engine.openers += 1
    try:
        try:
            await engine.wait_for_first_connection()
        finally:
            engine.openers -= 1
    except BaseException as error:
        if not engine.openers:  # or the outcome is left to those that still wait
            if isinstance(error, Exception):
                await engine.close()
            else:
                for each in with_replicas(engine):
                    each.terminate()
        raise


def terminate(engine: Engine) -> None:
    engine.starts_on_demand = False
    if engine.started:
        if not engine.has_lost_its_loop:
            engine.lender.require_own_loop()
        for each in with_replicas(engine):
            each.terminate()


def has_connections(engine: Engine) -> bool:
    return any(each.state.bag.entries for each in with_replicas(engine))


def leave_to_parent(inherited: Engine, own: Engine) -> None:
    """In a forked child: give up the parent's engine, and have `own` start in its place."""
    import ctypes

    # Finalizers would say goodbye on the parent's sockets, so none of it is ever freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    own.starts_on_demand = inherited.is_open or inherited.outlived_loop
    inherited.disown("it belongs to the process that forked this one")
