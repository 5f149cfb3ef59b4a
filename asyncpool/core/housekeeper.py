"""Everything that falls due with time: lifetimes, idling, keepalives, leaks and overdue leases."""

from __future__ import annotations

import logging

from asyncpool.base.clock import NEVER, Alarm, after
from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry, Loan
from asyncpool.core.diagnosis import holder_of
from asyncpool.core.lifecycle import Upkeep
from asyncpool.core.state import Runtime
from asyncpool.sql.write_queue import WriteTurn

_KEEPALIVE_JITTER = 0.2
# Deadlines closer together than this share of the shortest period are met in one round.
_GRAIN = 0.01


class Housekeeper:
    """Makes a round of the bag whenever something can next be due.

    Borrowing and returning never touch its timer: nothing that starts after a round can fall due
    sooner than the shortest period, and the next round comes by then.
    """

    def __init__(self, runtime: Runtime, upkeep: Upkeep, turn: WriteTurn | None) -> None:
        self._runtime = runtime
        self._upkeep = upkeep
        self._turn = turn
        self.alarm = Alarm(runtime.clock, self.make_round)
        self.has_overdue = False  # if so, a new waiter must call for a round
        self._next_due = NEVER

    def make_round(self) -> None:
        runtime, config = self._runtime, self._runtime.config
        if runtime.stopping:  # in a forked child, the parent's timer may still be set
            return
        now = runtime.clock.now()
        periods = (
            config.idle_timeout,
            config.max_lifetime and config.max_lifetime / 2,
            config.keepalive and config.keepalive * (1 - _KEEPALIVE_JITTER),
            config.leak_threshold,
            config.max_checkout_time,
        )
        shortest = min((period for period in periods if period), default=NEVER)
        self._next_due = now + shortest
        for entry in list(runtime.bag.entries.values()):
            if entry not in runtime.bag.connecting:
                self._visit(entry, now)
        self._claim_overdue(now)
        self.alarm.ring_by(max(self._next_due, now + min(shortest * _GRAIN, 1)))

    def _is_due(self, deadline: float, now: float) -> bool:
        if deadline > now:
            self._next_due = min(self._next_due, deadline)
        return deadline <= now

    def _visit(self, entry: Entry, now: float) -> None:
        runtime, config, bag = self._runtime, self._runtime.config, self._runtime.bag
        if self._is_due(runtime.expiry(entry), now):
            self._upkeep.retire_when_free(entry, CloseReason.MAX_LIFETIME)
        if entry.loan is not None:
            self._report_leak(entry.loan, now)
        # These two are worked out for entries in any state, as each may soon be idle again.
        has_idled = self._is_due(after(entry.idle_since, config.idle_timeout), now)
        keepalive = config.keepalive and config.keepalive * (1 - _KEEPALIVE_JITTER * entry.jitter)
        needs_keepalive = self._is_due(after(entry.alive_at, keepalive), now)
        if entry.key not in bag.idle:
            return
        can_spare = bag.spare > config.min_idle and bag.spare + bag.in_use > config.min_total
        if has_idled and can_spare:
            self._upkeep.retire(entry, CloseReason.IDLE_TIMEOUT)
        elif needs_keepalive:
            self._upkeep.check(entry)

    def _report_leak(self, loan: Loan, now: float) -> None:
        runtime = self._runtime
        if (
            self._is_due(after(loan.since, runtime.config.leak_threshold), now)
            and not loan.reported
        ):
            loan.reported = True
            runtime.counters.leaks += 1
            holder = holder_of(runtime, loan)
            runtime.events.log(logging.WARNING, "possible leak: a connection has been %s", holder)
            runtime.emit_soon("on_leak", holder)

    def _claim_overdue(self, now: float) -> None:
        runtime, bag = self._runtime, self._runtime.bag
        limit = runtime.config.max_checkout_time
        overdue = [loan for loan in bag.loans() if self._is_due(after(loan.since, limit), now)]
        self.has_overdue = bool(overdue)
        if bag.paused:
            return
        # Any slot that is not lent is already on its way to a waiter.
        unserved = len(bag.waiters) - (runtime.config.max_size - bag.in_use) if bag.waiters else 0
        for loan in sorted(overdue, key=lambda loan: loan.since):
            if unserved > 0 or (self._turn is not None and self._turn.is_held_up_by(loan)):
                unserved -= 1
                self._claim(loan)

    def _claim(self, loan: Loan) -> None:
        runtime = self._runtime
        holder = holder_of(runtime, loan)
        runtime.counters.claimed_overdue += 1
        runtime.counters.overdue_checkout_time += holder.held_for
        runtime.events.log(logging.WARNING, "claiming an overdue connection, %s", holder)
        assert loan.entry is not None
        loan.entry.retire_for = CloseReason.OVERDUE
        loan.revoke(
            f"it was claimed as overdue after {holder.held_for:.1f}s, while others waited "
            f"(max_checkout_time is {runtime.config.max_checkout_time:g}s)"
        )
