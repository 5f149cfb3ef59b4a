"""Borrowers who cannot be served at once: who may wait, and the errors for the rest."""

from __future__ import annotations

from collections.abc import Callable

from asyncpool.base.errors import PoolDeadlock, PoolError, PoolTimeout, TooManyWaiters
from asyncpool.base.events import describe
from asyncpool.core.bag.entry import Loan
from asyncpool.core.diagnosis import Explainer, borrowed_at
from asyncpool.core.filler import Filler
from asyncpool.core.state import Runtime
from asyncpool.sql.write_queue import WriteTurn


class Admission:
    """Puts borrowers in line, and fails those for whom waiting is pointless."""

    def __init__(
        self, runtime: Runtime, filler: Filler, explainer: Explainer, turn: WriteTurn | None
    ) -> None:
        self._runtime = runtime
        self._bag = runtime.bag
        self._filler = filler
        self._explainer = explainer
        self._turn = turn
        self._wait_of: Callable[[object], Loan | None] = (
            self._bag.waiters.get if turn is None else self._wait_in_either_line
        )

    def admit(self, loan: Loan, timeout: float | None) -> None:
        """Put `loan` in line for a connection, or raise."""
        bag, config = self._bag, self._runtime.config
        max_waiters = config.max_waiters
        if timeout == 0 or (max_waiters is not None and len(bag.waiters) >= max_waiters):
            # Waiting for a ping or a reset is not queueing behind other borrowers.
            if bag.spare <= len(bag.waiters) or bag.paused:
                self._filler.balance(turned_away=1)
                raise self.timed_out(loan) if timeout == 0 else self._turned_away()
            if timeout == 0:
                timeout = config.cleanup_timeout
        bag.handoff.enter(loan, timeout)
        if bag.idle or len(bag.entries) < config.max_size:
            self._filler.balance()
        else:
            self.break_deadlock(loan)

    def admit_writer(self, loan: Loan, timeout: float | None, turn: WriteTurn) -> None:
        """Put `loan` in line for the write turn, which someone else has, or raise."""
        holder, max_waiters = turn.holder, self._runtime.config.max_waiters
        assert holder is not None
        if holder.entry is not None and holder.task is loan.task:
            self._runtime.counters.deadlocks += 1
            raise self._error(
                PoolDeadlock,
                f"the write at {borrowed_at(loan)} would wait for its own task's transaction, "
                f"begun at {borrowed_at(holder)}; use that transaction's connection",
            )
        if max_waiters is not None and len(turn.line.waiters) >= max_waiters:
            raise self._turned_away()
        turn.line.enter(loan, timeout)
        self.break_deadlock(loan)

    def break_deadlock(self, newest: Loan | None = None) -> None:
        """Fail one waiter if every connection is held by a task that is in line for another."""
        bag = self._bag
        victim = None
        for entry in bag.entries.values():
            holder = entry.loan
            if holder is None or not holder.scoped:
                return
            waiter = self._wait_of(holder.task)
            if waiter is None or waiter.future.done():
                return
            if victim is None or waiter is newest:
                victim = waiter
        if victim is not None and self._filler.room <= 0:
            line = bag.handoff
            if self._turn is not None and victim.task not in bag.waiters:
                line = self._turn.line
            line.fail(victim, self._deadlocked)

    def _wait_in_either_line(self, task: object) -> Loan | None:
        """To wait behind a writer who is waiting for a connection is to wait for one too."""
        waiters, turn = self._bag.waiters, self._turn
        assert turn is not None
        writer = turn.holder and waiters.get(turn.holder.task)
        if task in waiters or writer is None or writer.future.done():
            return waiters.get(task)
        return turn.line.waiters.get(task)

    def charge_bad_connection(self, error: BaseException) -> None:
        """Count a failed ping against the oldest waiter, whose connection it would have been."""
        config = self._runtime.config
        oldest = next(iter(self._bag.waiters.values()), None)
        if oldest is None or config.bad_connection_tolerance is None:
            return
        oldest.bad_connections += 1
        if oldest.bad_connections > config.max_size + config.bad_connection_tolerance:
            headline = (
                f"gave up after {oldest.bad_connections} bad connections in a row, "
                f"the last with {describe(error)}"
            )
            self._runtime.counters.timeouts += 1
            self._bag.handoff.fail(oldest, lambda _: self._error(PoolTimeout, headline, error))

    def timed_out(self, loan: Loan, cause: str | None = None) -> PoolError:
        self._runtime.counters.timeouts += 1
        waited = self._runtime.clock.now() - loan.since
        return self._error(
            PoolTimeout, f"no connection after {waited:.3g}s: {cause or self._explainer.cause()}"
        )

    def _turned_away(self) -> PoolError:
        self._runtime.counters.rejections += 1
        limit = self._runtime.config.max_waiters
        return self._error(
            TooManyWaiters, f"the line is full (max_waiters {limit}): {self._explainer.cause()}"
        )

    def _deadlocked(self, loan: Loan) -> PoolError:
        self._runtime.counters.deadlocks += 1
        return self._error(
            PoolDeadlock,
            f"deadlock at {borrowed_at(loan)}: every connection is held by a task that is "
            "waiting for another; pass the first connection on instead",
        )

    def _error(
        self, kind: type[PoolError], headline: str, cause: BaseException | None = None
    ) -> PoolError:
        runtime = self._runtime
        error = kind(self._explainer.explain(headline))
        error.__cause__ = cause or runtime.connect_error
        runtime.emit_soon("on_acquire_error", error)
        return error
