"""Meeting demand: pinging idle connections for waiters, and opening new ones (fillPool)."""

from __future__ import annotations

import logging
import random
from collections.abc import Callable

from asyncpool.base.clock import NEVER, Timer
from asyncpool.base.errors import PoolError
from asyncpool.base.events import describe
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.state import State

# Connects in flight start few, so that a spike is served by the connections already there, and
# grow by one with each that succeeds while demand lasts.
_FIRST_WINDOW, _WIDEST_WINDOW = 2, 8
# After this long, work in progress no longer counts as a connection on its way.
_PING_LATE_AFTER, CONNECT_LATE_AFTER = 0.1, 0.5
# Pauses between failed connects. The first is also the longest while anyone waits.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.3, 10.0
# Most leases are over sooner than this, and then need no spare in their place.
_TOP_UP_DELAY = 0.02


class Filler:
    """Decides, after every change, what the pool should be doing to get connections."""

    def __init__(self, state: State, lifecycle: Lifecycle) -> None:
        self._state = state
        self._bag = state.bag
        self._lifecycle = lifecycle
        self.timer = Timer(state.clock, state.changed)
        # open() and health() want a working connection. Each says here whether it has its answer.
        self.probes: list[Callable[[], bool]] = []
        self.failures = 0  # since the last connect that worked
        self._window = 1
        self.failed_at = -NEVER
        self.failed_after = 0.0  # how long the last connect took, if it failed
        self._backoff_jitter = 1.0
        self.connect_late_after = CONNECT_LATE_AFTER

    def top_up_soon(self, now: float) -> None:
        if len(self._bag.idle) < self._state.config.min_idle:
            self.timer.fire_by(now + _TOP_UP_DELAY)

    def balance(self, rejected: int = 0) -> None:
        """Start whatever pings and connects are called for now."""
        bag = self._bag
        if bag.paused or self._state.stopping:
            return
        now = self._state.clock.now()
        demand = self.demand() + rejected
        if demand:
            while bag.idle and demand > self._on_time(bag.checking, _PING_LATE_AFTER, now):
                self._lifecycle.check(bag.next_to_check())
        if self._state.share is not None:
            self._state.share.ask(rejected)
            return
        if self._state.room == 0 and len(bag.connecting) > 1:
            # A borrower who finds no room does not call here, so keep looking for one.
            self.timer.fire_by(now + CONNECT_LATE_AFTER)
            if demand:
                self._give_up_stuck_connect(now)
        for _ in range(self.connects_wanted(demand, now)):
            self.start_connect(now)

    def demand(self) -> int:
        return len(self._bag.waiters) + (not all(answered() for answered in self.probes))

    def connects_wanted(self, demand: int, now: float) -> int:
        """How many connects to start now. If that will change with time, the timer is set."""
        bag, config, room = self._bag, self._state.config, self._state.room
        if room <= 0:
            return 0
        wanted = max(
            demand + config.min_idle - bag.spare,
            config.min_total - bag.spare - len(bag.lent),
        )
        if demand:
            coming = self._on_time(bag.checking, _PING_LATE_AFTER, now)
            coming += self._on_time(bag.resetting, _PING_LATE_AFTER, now)
            wanted = max(wanted, demand - coming)
        if wanted <= 0:
            self._window = min(self._window, _FIRST_WINDOW)
            return 0
        if now < (retry_at := self._retry_at(urgent=demand > 0)):
            self.timer.fire_by(retry_at)
            return 0
        under_way = self._on_time(bag.connecting, self.connect_late_after, now)
        return min(min(wanted, self._window) - under_way, room)

    def give_up(self, entry: Entry, why: str, now: float) -> None:
        """Fail a late connect. The next has twice as long, in case the server is only slow."""
        took = now - entry.created_at
        self._lifecycle.retire(entry, CloseReason.INTERRUPTED)
        if not self._bag.connecting:
            self._note_failure(TimeoutError(f"no answer after {took:.1f}s, and {why}"), took, now)
            self.connect_late_after *= 2

    def _give_up_stuck_connect(self, now: float) -> None:
        """Free a slot for a fresh attempt when all are late. The older ones may only be slow."""
        connecting = self._bag.connecting
        all_late = not self._on_time(connecting, self.connect_late_after, now)
        if all_late and all(entry.conn is None for entry in connecting):
            self._lifecycle.retire(next(reversed(connecting)), CloseReason.INTERRUPTED)

    def _on_time(self, work: dict[Entry, float], late_after: float, now: float) -> int:
        """Count the work that is not yet late, and look again when some of it is."""
        count, late_at = 0, NEVER
        for began in reversed(work.values()):
            if began + late_after <= now:
                break
            count, late_at = count + 1, began + late_after
        self.timer.fire_by(late_at)
        return count

    def _retry_at(self, *, urgent: bool) -> float:
        if not self.failures:
            return -NEVER
        doublings = 0 if urgent else min(self.failures - 1, 10)
        pause = min(_FIRST_BACKOFF * 2**doublings, _LONGEST_BACKOFF)
        return self.failed_at + pause * self._backoff_jitter

    def start_connect(self, now: float) -> None:
        state = self._state
        entry = Entry(state.generation, now)
        self._bag.reserve(entry, self._bag.connecting, now)
        limit = state.config.connect_timeout
        try:
            limit = limit and limit * state.connector.host_count()
        except Exception as error:
            state.events.warn("host_count", "the connector's host_count raised", error=error)
        state.start_job(entry, "connect", self._connect(entry), limit, self._connected)
        self.timer.fire_by(now + self.connect_late_after)

    async def _connect(self, entry: Entry) -> None:
        connector, config = self._state.connector, self._state.config
        conn = await connector.connect(**await config.connect_arguments())
        if conn is None:
            raise PoolError(f"{type(connector).__name__}.connect returned None")
        if entry not in self._bag.connecting:
            # The attempt was given up, but ignored its cancellation.
            await self._lifecycle.close_unwanted(conn)
            return
        entry.conn = conn
        entry.handle_type = connector.proxies.handle_type(type(conn))
        if config.init is not None:
            await config.init(conn)
            if entry not in self._bag.connecting:
                return
        await connector.set_baseline(conn)
        if config.ping_query is not None:
            await connector.ping(conn)  # so that a mistake in it shows at once

    def _connected(self, entry: Entry, error: BaseException | None) -> None:
        state = self._state
        now = state.clock.now()
        took = now - entry.created_at
        if error is not None:
            self._lifecycle.retire(entry, CloseReason.INIT_FAILED)
            self._note_failure(error, took, now)
            return
        if self.failures:
            state.events.log(logging.INFO, "connected after %d failed attempts", self.failures)
        if state.share is not None:
            state.share.budget.note_connect(took)
        self.failures, self.failed_after = 0, 0.0
        state.connect_error = state.connect_traceback = None
        self._window = min(self._window + 1, _WIDEST_WINDOW)
        self.connect_late_after = max(CONNECT_LATE_AFTER, 2 * took)
        state.successes += 1
        state.counters.connects += 1
        state.counters.connect_time += took
        entry.created_at = entry.idle_since = now
        state.mark_alive(entry, now)
        self._lifecycle.make_available(entry, now, is_new=True)
        state.events.emit("on_connect", took)

    def _note_failure(self, error: BaseException, took: float, now: float) -> None:
        state = self._state
        self.failures += 1
        self._window = 1
        self.failed_at, self.failed_after = now, took
        self._backoff_jitter = random.uniform(0.6, 1)
        state.connect_error, state.connect_traceback = error, error.__traceback__
        state.counters.connect_failures += 1
        # A failure that open() is about to raise needs no second report.
        if isinstance(error, Exception) and (state.successes or state.config.open_timeout != 0):
            state.events.warn("connect", "cannot connect, will retry: %s", describe(error))
        state.events.emit("on_connect_error", error)
