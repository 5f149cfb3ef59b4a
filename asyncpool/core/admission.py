"""Borrowers who cannot be served at once: who may wait, and the errors for the rest."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from asyncpool.base.errors import PoolDeadlock, PoolError, PoolTimeout, TooManyWaiters
from asyncpool.base.events import describe
from asyncpool.core.bag.handoff import Handoff
from asyncpool.core.diagnosis import Explainer
from asyncpool.core.filler import Filler
from asyncpool.core.housekeeper import Housekeeper
from asyncpool.core.state import State

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease


class Admission:
    """Puts borrowers in a queue, and fails those for whom waiting is pointless."""

    def __init__(
        self, state: State, filler: Filler, housekeeper: Housekeeper, explainer: Explainer
    ) -> None:
        self._state = state
        self._bag = state.bag
        self._filler = filler
        self._housekeeper = housekeeper
        self._explainer = explainer
        # The oldest waiter's future, and how many pings have failed while it was the oldest.
        self._bad_connections: tuple[object, int] = (None, 0)

    def admit(self, lease: Lease[Any], queue: Handoff[Lease[Any]]) -> None:
        """Put `lease` in the bag's queue or the lock's, or raise."""
        bag, config = self._bag, self._state.config
        if lease.asked_at is None:
            lease.asked_at, timeout = lease.since, lease.timeout
        else:
            timeout = lease.time_left()
        max_waiters = None if lease.is_dedicated else config.max_waiters
        if timeout == 0 or (max_waiters is not None and len(queue.waiters) >= max_waiters):
            timeout = self._admit_over_limit(lease, queue, timeout)
        if (share := self._state.share) is not None:
            lease.place = share.budget.next_place(lease.since)
        queue.enter(lease, timeout)
        if lease.is_dedicated:  # any number of tasks may wait for it, with connections in hand
            if share is not None:
                lease.place = next(iter(queue.waiters.values())).place
            queue.move_to_front(lease)
        if queue is bag.handoff and (bag.idle or len(bag.entries) < config.max_size):
            self._filler.balance()
        else:
            self.break_deadlock(lease)
        if self._housekeeper.has_overdue:
            self._housekeeper.timer.fire_by(lease.since)

    def _admit_over_limit(
        self, lease: Lease[Any], queue: Handoff[Lease[Any]], timeout: float | None
    ) -> float | None:
        """Let a borrower wait for a ping or a reset, but not behind other borrowers."""
        bag, config = self._bag, self._state.config
        if queue is bag.handoff:
            if bag.spare > len(bag.waiters) and not bag.paused:
                return config.cleanup_timeout if timeout == 0 else timeout
            self._filler.balance(rejected=1)
        if timeout == 0:
            raise queue.timeout_error(lease)
        self._state.counters.rejections += 1
        cause = self._explainer.cause()
        raise self._error(
            TooManyWaiters, f"the queue is full (max_waiters {config.max_waiters}): {cause}"
        )

    def break_deadlock(self, newest: Lease[Any] | None = None) -> None:
        """Fail one waiter if every connection is held by a task that is waiting for another."""
        bag, lock = self._bag, self._state.lock_queue
        victim = None
        for holder in bag.lent.values():
            if lock is None and holder.task not in bag.waiters:
                return  # the usual case, at the first holder
            queue = bag.handoff
            waiter = bag.waiters.get(holder.task)
            if waiter is None and lock is not None and self._is_waiting(lock.holder):
                # To wait for the lock's holder, who waits for a connection, is to wait for one.
                queue = lock.handoff
                waiter = queue.waiters.get(holder.task)
            if waiter is None or waiter.future.done() or not holder.is_scoped:
                return
            if victim is None or waiter is newest:
                victim = queue, waiter
        if victim is not None and self._state.room <= 0 and len(bag.lent) == len(bag.entries):
            queue, waiter = victim
            queue.fail(waiter, self.all_held_error)

    def _is_waiting(self, lease: Lease[Any] | None) -> bool:
        waiter = lease and self._bag.waiters.get(lease.task)
        return waiter is not None and not waiter.future.done()

    def count_bad_connection(self, error: BaseException) -> None:
        """Count a failed ping against the oldest waiter, whose connection it would have been."""
        config = self._state.config
        oldest = next(iter(self._bag.waiters.values()), None)
        if oldest is None or config.bad_connection_tolerance is None:
            return
        future, count = self._bad_connections
        count = count + 1 if future is oldest.future else 1
        self._bad_connections = oldest.future, count
        if count > config.max_size + config.bad_connection_tolerance:
            headline = (
                f"gave up after {count} bad connections in a row, the last with {describe(error)}"
            )
            self._state.counters.timeouts += 1
            self._bag.handoff.fail(oldest, lambda _: self._error(PoolTimeout, headline, error))

    def timeout_error(self, lease: Lease[Any], cause: str | None = None) -> PoolError:
        self._state.counters.timeouts += 1
        waited = self._state.clock.now() - lease.since + lease.waited
        return self._error(
            PoolTimeout, f"no connection after {waited:.3g}s: {cause or self._explainer.cause()}"
        )

    def deadlock_error(self, headline: str) -> PoolError:
        self._state.counters.deadlocks += 1
        return self._error(PoolDeadlock, headline)

    def all_held_error(self, lease: Lease[Any]) -> PoolError:
        return self.deadlock_error(
            f"deadlock at {lease.borrowed_at}: every connection is held by a task that is "
            "waiting for another; pass the first connection on instead"
        )

    def _error(
        self, kind: type[PoolError], headline: str, cause: BaseException | None = None
    ) -> PoolError:
        error = kind(self._explainer.explain(headline))
        error.__cause__ = cause or self._state.connect_error
        self._state.emit_soon("on_acquire_error", error)
        return error
