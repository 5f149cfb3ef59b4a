"""Everything that falls due with time: lifetimes, idling, keepalives, leaks and overdue leases."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from asyncpool.base.clock import NEVER, Timer, after
from asyncpool.base.stats import CloseReason, Holder
from asyncpool.core.bag.entry import Entry
from asyncpool.core.diagnosis import holder_of
from asyncpool.core.lifecycle import Lifecycle
from asyncpool.core.state import State

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease

_KEEPALIVE_JITTER = 0.2
# Deadlines closer together than this share of the shortest period are met in one run.
_GRAIN = 0.01


class Housekeeper:
    """Looks over the bag whenever something can next be due.

    Borrowing and returning never touch its timer: nothing that starts after a run can fall due
    sooner than the shortest period, and the next run comes by then.
    """

    def __init__(self, state: State, lifecycle: Lifecycle) -> None:
        self._state = state
        self._lifecycle = lifecycle
        self.timer = Timer(state.clock, self.run)
        self.has_overdue = False  # if so, a new waiter must call for a run
        self._next_due = NEVER

    def run(self) -> None:
        state, config = self._state, self._state.config
        if state.stopping:  # in a forked child, the parent's timer may still be set
            return
        now = state.clock.now()
        periods = (
            config.idle_timeout,
            config.max_lifetime and config.max_lifetime / 2,
            config.keepalive and config.keepalive * (1 - _KEEPALIVE_JITTER),
            config.leak_threshold,
            config.max_checkout_time,
        )
        shortest = min((period for period in periods if period), default=NEVER)
        self._next_due = now + shortest
        for entry in list(state.bag.entries.values()):
            if entry not in state.bag.connecting:
                self._visit(entry, now)
        self._claim_overdue(now)
        self.timer.fire_by(max(self._next_due, now + min(shortest * _GRAIN, 1)))

    def _is_due(self, deadline: float, now: float) -> bool:
        if deadline > now:
            self._next_due = min(self._next_due, deadline)
        return deadline <= now

    def _visit(self, entry: Entry, now: float) -> None:
        state, config, bag = self._state, self._state.config, self._state.bag
        if self._is_due(state.expiry(entry), now):
            self._lifecycle.retire_when_free(entry, CloseReason.MAX_LIFETIME)
        if entry in bag.lent and not bag.lent[entry].is_dedicated:
            self._report_leak(bag.lent[entry], now)
        # These two are worked out for entries in any state, as each may soon be idle again.
        has_idled = self._is_due(after(entry.idle_since, config.idle_timeout), now)
        keepalive = config.keepalive and config.keepalive * (1 - _KEEPALIVE_JITTER * entry.jitter)
        needs_keepalive = self._is_due(after(entry.alive_at, keepalive), now)
        if entry.key not in bag.idle:
            return
        can_spare = bag.spare > config.min_idle and bag.spare + len(bag.lent) > config.min_total
        if has_idled and can_spare:
            self._lifecycle.retire(entry, CloseReason.IDLE_TIMEOUT)
        elif needs_keepalive:
            self._lifecycle.check(entry)

    def _report_leak(self, lease: Lease[Any], now: float) -> None:
        state = self._state
        if (
            self._is_due(after(lease.since, state.config.leak_threshold), now)
            and not lease.is_reported
        ):
            lease.is_reported = True
            state.counters.leaks += 1
            holder = holder_of(state, lease)
            state.events.log(logging.WARNING, "possible leak: a connection has been %s", holder)
            state.emit_soon("on_leak", holder)

    def _claim_overdue(self, now: float) -> None:
        state, bag, lock = self._state, self._state.bag, self._state.lock_queue
        limit = state.config.max_checkout_time
        overdue = [
            (entry, lease)
            for entry, lease in bag.lent.items()
            if not lease.is_dedicated and self._is_due(after(lease.since, limit), now)
        ]
        self.has_overdue = bool(overdue)
        if bag.paused:
            return
        # Any slot that is not lent is already on its way to a waiter.
        unserved = len(bag.waiters) - (state.config.max_size - len(bag.lent)) if bag.waiters else 0
        for entry, lease in overdue:
            if (
                unserved > 0
                or (lock is not None and lock.holder is lease and lock.handoff.waiters)
                or (state.share is not None and state.share.is_wanted())
            ):
                unserved -= 1
                self._claim(entry, holder_of(state, lease))

    def _claim(self, entry: Entry, holder: Holder) -> None:
        state = self._state
        state.counters.claimed_overdue += 1
        state.counters.overdue_checkout_time += holder.held_for
        state.events.log(logging.WARNING, "claiming an overdue connection, %s", holder)
        self._lifecycle.revoke(
            entry,
            CloseReason.OVERDUE,
            f"it was claimed as overdue after {holder.held_for:.1f}s, while others waited "
            f"(max_checkout_time is {state.config.max_checkout_time:g}s)",
        )
