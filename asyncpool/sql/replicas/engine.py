"""One run of a pool with replicas: their pools start, change and stop with the primary's."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from asyncpool.base.config import Config
from asyncpool.base.connector import Connector
from asyncpool.base.events import Events
from asyncpool.base.stats import Counters, PoolStats, ReplicaStats
from asyncpool.core.engine import Engine
from asyncpool.core.state import snapshot
from asyncpool.sql.replicas.options import replica_config, replica_connectors
from asyncpool.sql.replicas.router import Router

# How long `open` waits for the replicas, so that the first reads can use them.
_OPEN_WAIT, _OPEN_POLL = 0.5, 0.005


class _ReplicaEvents(Events):
    """Leaves it to the primary's pool to report what befalls the whole process."""

    def emit(self, event: str, detail: object) -> None:
        if event not in ("on_loop_stall", "on_clock_jump"):
            super().emit(event, detail)

    def warn(
        self, topic: Hashable, message: str, *args: object, error: BaseException | None = None
    ) -> None:
        if topic not in ("stall", "clock"):
            super().warn(topic, message, *args, error=error)


class EngineWithReplicas(Engine):
    """The primary's engine. The `earlier` run gives its connectors and totals to this one."""

    def __init__(
        self,
        config: Config,
        connector: Connector[Any],
        counters: Counters,
        events: Events,
        earlier: EngineWithReplicas | None = None,
    ) -> None:
        super().__init__(config, connector, counters, events)
        self.replicas: Sequence[Engine]
        if earlier is None:
            connectors = enumerate(replica_connectors(connector, config), 1)
            configs = ((replica_config(config, each, number), each) for number, each in connectors)
            self.replicas = [
                Engine(own, each, Counters(), _ReplicaEvents(own.name)) for own, each in configs
            ]
        else:
            states = (each.state for each in earlier.replicas)
            self.replicas = [Engine(s.config, s.connector, s.counters, s.events) for s in states]
        served = [0] * (len(self.replicas) + 1) if earlier is None else earlier.router.served
        self.router: Router = Router(self, self.replicas, served)

    def start(self) -> None:
        super().start()
        for engine in self.replicas:
            engine.start()
        self.router.start()

    async def wait_for_first_connection(self) -> None:
        await super().wait_for_first_connection()
        if self.state.config.open_timeout is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_OPEN_WAIT):
                    while not (self.state.stopping or self.router.is_settled()):
                        await asyncio.sleep(_OPEN_POLL)
            self.require_open()

    def set_paused(self, paused: bool) -> None:
        super().set_paused(paused)
        for engine in self.replicas:
            engine.set_paused(paused)

    def reconfigure(self, config: Config) -> None:
        states = [engine.state for engine in self.replicas]
        configs = [replica_config(config, s.connector, n) for n, s in enumerate(states, 1)]
        try:
            for state, own in zip(states, configs, strict=True):
                state.connector.configure(own)
            super().reconfigure(config)
        except BaseException:
            for state in states:
                state.connector.configure(state.config)
            raise
        for engine, own in zip(self.replicas, configs, strict=True):
            engine.reconfigure(own)

    async def close(self) -> None:
        self.router.stop()
        closing = [asyncio.create_task(engine.close()) for engine in self.replicas]
        try:
            await super().close()
            await asyncio.wait(closing)
        finally:
            for engine in self.replicas:
                engine.terminate()

    def terminate(self) -> None:
        """This leaves the replicas' pools alone, as `close` ends with it while they still close."""
        self.router.stop()
        super().terminate()

    def disown(self, why: str) -> None:
        super().disown(why)
        for engine in self.replicas:
            engine.disown(why)

    def add_replica_stats(self, stats: PoolStats) -> PoolStats:
        served, replicas = [*self.router.served], []
        for replica, reads in zip(self.router.replicas, served[1:], strict=True):
            state, (status, detail, lag) = replica.state, replica.report()
            name, share = state.config.name, reads / (sum(served) or 1)
            pool = snapshot(name, state.config.max_size, state.counters, [state])
            replicas.append(ReplicaStats(name, status, detail, lag, reads, share, pool))
        return dataclasses.replace(stats, replicas=tuple(replicas), primary_reads=served[0])
