"""One pool's part in its group's budget: when it asks for a slot, gives one up, or sleeps."""

from __future__ import annotations

import itertools
from typing import Protocol

from asyncpool.base.clock import NEVER, after
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry
from asyncpool.core.budget import Budget
from asyncpool.core.engine import Engine

# Moving a slot costs a close and a connect. Between two pools that are both getting through their
# queues, that is worth it only once one is this far behind.
_ALLOWED_LAG = 0.1
# For this long, a borrower who would not wait still counts, so that its next try is served.
_REJECTION_COUNTS_FOR = 0.5
# For this long, an empty pool stays awake after a failed connect, to keep its backoff.
_FAILURE_KEPT_FOR = 2.0


class Member(Protocol):
    """The pool that a share belongs to."""

    def on_start(self, share: Share) -> None:
        """Its engine is about to start. Raising prevents that."""

    def on_stop(self, share: Share) -> None:
        """Its engine has gone to sleep, or has closed."""


class Share:
    """Stands between a pool's filler and the budget, which starts each connect."""

    def __init__(self, budget: Budget, engine: Engine, member: Member) -> None:
        self.budget = budget
        self.engine = engine
        self.member = member  # so that a lease alone keeps its pool from being made again
        self._state = engine.state
        self._filler = engine.filler
        self.bag = engine.state.bag
        # What the budget knows of it. Only the budget sets these.
        self.held = self.closing = self.promised = 0
        self.place = NEVER
        self.released_at = self._rejected_at = self._started_at = -NEVER

    def start(self) -> None:
        self.member.on_start(self)
        self._started_at = self._state.clock.now()

    def stop(self) -> None:
        self._state.connector.on_disconnect = lambda: None  # the program may keep the connector
        self.member.on_stop(self)

    @property
    def can_spare_idle(self) -> bool:
        """Whether none of its idle connections is about to be pinged for a waiter."""
        return self.bag.paused or len(self.bag.waiters) <= len(self.bag.checking)

    @property
    def has_hung(self) -> bool:
        return self._filler.failed_after >= self.budget.late_after

    @property
    def is_held_back(self) -> bool:
        """Whether it would connect now, but for the budget."""
        return self.place != NEVER or self.promised > 0

    @property
    def needs_ticks(self) -> bool:
        """Thousands of pools may be waiting for their first slot, and that must cost nothing."""
        only_waits = self.is_held_back and self.bag.waiters and not self.bag.entries
        return self.engine.started and not (only_waits and not self._filler.failures)

    def is_wanted(self) -> bool:
        """Whether some pool of the group still waits for a slot."""
        self.budget.update(self)
        return self.budget.serve() is not None

    def find_place(self) -> float:
        """Its place in the budget's queue, or NEVER if it needs no slot now."""
        bag, filler, now = self.bag, self._filler, self._state.clock.now()
        supply = bag.spare + len(bag.connecting) + self.promised
        if self._demand(now) <= supply or not self._may_connect(now) or self.late_connects(now):
            return NEVER
        waiter = next(itertools.islice(bag.waiters.values(), supply, None), None)
        place = min(self.place, now) if waiter is None else waiter.place
        # A pool that cannot connect has had its turn, however old its waiters are.
        return max(place, filler.failed_at) if filler.failures else place

    def _demand(self, now: float) -> int:
        return self._filler.demand() + (now < self._rejected_at + _REJECTION_COUNTS_FOR)

    def _may_connect(self, now: float) -> bool:
        if self.bag.paused or self._state.stopping or not self.engine.started:
            return False
        if self._filler.connects_wanted(self._demand(now), now) <= self.promised:
            return False
        return not self.has_hung or self.budget.has_room_to_retry

    def connect(self) -> None:
        self._rejected_at = -NEVER
        self.engine.watchdog.tick_soon()
        self._filler.start_connect(self._state.clock.now())

    def ask(self, rejected: int) -> None:
        """Queue for the slots that borrowers need. Spares and second tries get only free ones."""
        budget, bag, now = self.budget, self.bag, self._state.clock.now()
        if rejected:
            self._rejected_at = now
        budget.update(self)
        budget.serve()
        while (
            budget.has_free_slot
            and self._may_connect(now)
            and (self._demand(now) or not self._is_unused(now))
            and not (len(bag.connecting) > 1 and self.late_connects(now))
        ):
            self.connect()
            budget.update(self)

    def late_connects(self, now: float) -> list[Entry]:
        """Those that have taken longer than is usual, both for this pool and for the group."""
        limit = max(self._filler.connect_late_after, self.budget.late_after)
        return [entry for entry, began in self.bag.connecting.items() if now - began >= limit]

    def give_up_connect(self, entry: Entry, now: float) -> None:
        why = f"other pools of {self.budget.name} were waiting"
        self._filler.give_up(entry, why, now)
        self.budget.update(self)

    def give_up_if_owed(self, entry: Entry, now: float) -> bool:
        """Close a connection that has just become free, if another pool has an older waiter."""
        first = self.budget.serve()
        if first is None:
            return False
        oldest = None if self.bag.paused else next(iter(self.bag.waiters.values()), None)
        place = self.budget.next_place(now) if oldest is None else oldest.place
        is_moving = now - first.released_at < _ALLOWED_LAG
        has_its_part = first.held - first.closing >= max(1, self.held - self.closing - 1)
        lag = _ALLOWED_LAG if is_moving and has_its_part else 0
        if first is self or place < first.place + lag:
            if oldest is None:
                self._state.changed()  # it goes after all, unless it is borrowed again at once
            return False
        self.engine.lifecycle.retire(entry, CloseReason.MAX_TOTAL)
        self.budget.update(self)
        self.budget.serve()
        return True

    def review(self) -> None:
        """After any change, and twice a second: pass freed slots on, and sleep if unused."""
        state, bag, now = self._state, self.bag, self._state.clock.now()
        if self._is_unused(now):
            for entry in list(bag.idle.values()):  # which `min_idle` would keep for ever
                self.engine.lifecycle.retire(entry, CloseReason.IDLE_TIMEOUT)
        self.budget.update(self)
        self.budget.serve()
        is_needed = (
            bag.entries
            or state.tasks
            or bag.paused
            or self.promised
            or self._demand(now)
            or self._filler.probes
            or now < self._filler.failed_at + _FAILURE_KEPT_FOR
            or (state.lock_queue is not None and state.lock_queue.holder is not None)
            or state.connector.holds_data
        )
        if not is_needed and not state.stopping:
            self.engine.sleep()

    def _is_unused(self, now: float) -> bool:
        unused_at = after(max(self.released_at, self._started_at), self._state.config.idle_timeout)
        return now >= unused_at and not self.bag.lent and not self._demand(now)
