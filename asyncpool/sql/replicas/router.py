"""Choosing, for each read, between the replicas and the primary."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from asyncpool.base.clock import NEVER, Timer, after
from asyncpool.base.errors import PoolTimeout, TooManyWaiters
from asyncpool.core.engine import Engine
from asyncpool.drivers.postgres.replication import needs_primary
from asyncpool.sql.reader import Read
from asyncpool.sql.reads import Reads
from asyncpool.sql.replicas.primary import Primary
from asyncpool.sql.replicas.replica import Replica, ReplicaChanged

Work = TypeVar("Work")

# Seconds between questions: to a replica while there are reads, to every server in the minute
# after the last read, and from then on.
_BUSY_PERIOD, _PERIOD, _IDLE_PERIOD = 0.05, 1.0, 10.0
_IDLE_AFTER = 60.0
_TRY_ELSEWHERE = (ReplicaChanged, PoolTimeout, TooManyWaiters)


class Router:
    """One run of a pool with replicas. It is the source of that pool's reads."""

    def __init__(self, engine: Engine, engines: Sequence[Engine], served: list[int]) -> None:
        self._engine, self._state, self._reads = engine, engine.state, Reads(engine)
        self.primary = Primary(engine, self._primary_changed)
        self.replicas: list[Replica] = []
        for each in engines:
            self.replicas.append(Replica(each, self.primary, self.replicas, self._recall))
        self.served = served  # by the primary, and by each replica
        self._timer = Timer(self._state.clock, self._tick)
        self._is_busy = False
        self._used_at = -NEVER
        # Work with a `max_lag` that is on the primary for want of a replica, by its scope.
        self._fallbacks: dict[asyncio.Timeout, float] = {}

    def now(self) -> float:
        return self._state.clock.now()

    def attempt(self, read: Read) -> Awaitable[Any]:
        if read.deadline is None:
            self._engine.require_open()
            read.deadline = after(self.now(), self._state.config.acquire_timeout)
        elif read.losses > 1 and not self.primary.is_down:
            return self.run(self._read_on, read, 0, self.replicas)  # no conflict cancels it there
        return self.run(self._read_on, read, read.max_lag)

    def _read_on(self, replica: Replica | None, read: Read) -> Awaitable[Any]:
        if replica is None:
            return self._reads.attempt(read)
        if replica.is_pooled:
            return self._read_through_pooler(replica, read)
        return replica.reads.attempt(read)

    async def _read_through_pooler(self, replica: Replica, read: Read) -> Any:
        """A pooler hides a restart, so the result counts once the same server answers again."""
        result = await replica.reads.attempt(read)
        await replica.wait_for_answer()
        return result

    async def run(
        self,
        run_on: Callable[[Replica | None, Work], Awaitable[Any]],
        work: Work,
        max_lag: float,
        tried: Sequence[Replica] = (),
    ) -> Any:
        """Await `run_on(replica, work)`, with None for the primary. It may be cut and repeated."""
        began = now = self._state.clock.now()
        primary = self.primary
        while True:
            self._used_at = now
            if not self._is_busy:
                self._is_busy = True
                self._timer.fire_by(now)
            replica = self._choose(now, max_lag, tried)
            if replica is None and not max_lag:
                result = await run_on(None, work)
                break
            scope = asyncio.Timeout(None)
            try:
                async with scope:
                    if replica is None:
                        self._fallbacks[scope] = max_lag
                        result = await run_on(None, work)
                        break
                    task, tried = asyncio.current_task(self._state.clock.loop), (*tried, replica)
                    replica.visits[task], replica.chosen_at = (scope, now), now
                    if primary.asked_at <= began - max_lag / 2:
                        primary.ask()
                    if replica.is_fresh(began, max_lag) or await replica.wait_until_fresh(
                        began, max_lag
                    ):
                        result = await run_on(replica, work)
                        break
            except Exception as error:
                if replica is None:
                    if not scope.expired():
                        raise
                    tried = ()
                elif needs_primary(error) and not primary.is_down:
                    tried, max_lag = self.replicas, 0
                elif task in replica.visits and not isinstance(error, _TRY_ELSEWHERE):
                    raise  # otherwise it was called away, though the error may have come first
            finally:
                if replica is None:
                    self._fallbacks.pop(scope, None)
                else:
                    replica.visits.pop(task, None)
            now = self._state.clock.now()
        self.served[0 if replica is None else replica.number] += 1
        return result

    def _choose(self, now: float, max_lag: float, tried: Sequence[Replica]) -> Replica | None:
        """The least loaded, and among equals the one that was chosen the longest ago."""
        if self._state.bag.paused or self._state.stopping:
            return None
        best, least = None, (NEVER, NEVER)
        for replica in self.replicas:
            load = len(replica.visits) + len(replica.state.bag.lent), replica.chosen_at
            if load < least and replica not in tried and replica.is_worth_trying(now, max_lag):
                best, least = replica, load
        return best

    def _primary_changed(self) -> None:
        for replica in self.replicas:
            replica.primary_changed()
        self._recall()

    def _recall(self) -> None:
        """Take back the work that waits for a primary which is down, if a replica can do it."""
        if self._fallbacks and self.primary.is_down:
            now = self.now()
            for scope, max_lag in list(self._fallbacks.items()):
                replica = self._choose(now, max_lag, ())
                if replica is not None and replica.is_fresh(now, max_lag):
                    del self._fallbacks[scope]
                    scope.reschedule(-NEVER)

    def _tick(self) -> None:
        if self._state.stopping:  # in a forked child, the parent's timer may still be set
            return
        now, primary = self.now(), self.primary
        has_work = bool(self._fallbacks) or any(each.visits for each in self.replicas)
        self._is_busy = has_work or now < self._used_at + _BUSY_PERIOD
        period = _PERIOD if now < self._used_at + _IDLE_AFTER else _IDLE_PERIOD
        self._timer.fire_by(now + (_BUSY_PERIOD if self._is_busy else period))
        if primary.status is None or now >= primary.asked_at + _PERIOD - _BUSY_PERIOD:
            primary.ask()
        for replica in self.replicas:
            if not replica.is_asking and now >= replica.asked_at + _BUSY_PERIOD / 2:
                replica.ask()

    def start(self) -> None:
        """Start asking, once the pools have started."""
        self._used_at = self.now()
        for server in (self.primary, *self.replicas):
            server.start()
        self._timer.fire_by(self.now() + _PERIOD)

    def is_settled(self) -> bool:
        """Whether each replica is in use, or the reason why not is known."""
        return self.primary.failures > 0 or all(each.is_settled() for each in self.replicas)

    def stop(self) -> None:
        """Ask no more. What is under way may finish."""
        self._timer.close()
        for server in (self.primary, *self.replicas):
            server.stop()
