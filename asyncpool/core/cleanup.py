"""Cleaning a returned connection, off the borrower's path."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable

from asyncpool.base.stats import CloseReason
from asyncpool.core.bag.entry import Entry, Loan
from asyncpool.core.diagnosis import borrowed_at
from asyncpool.core.lifecycle import Upkeep
from asyncpool.core.state import Runtime

_IN_FLIGHT_POLL = 0.005


class Cleaning:
    """The awaited rollback and reset of one connection."""

    def __init__(self, entry: Entry, loan: Loan, *, audit: bool) -> None:
        self.entry = entry
        self.loan = loan
        # With `audit`, an open transaction counts as lost work until the driver says otherwise.
        self.lost_work = audit
        self.when_done: list[Callable[[Cleaning], None]] = []

    def finish(self) -> None:
        for callback in self.when_done:
            callback(self)


class Recycler:
    """Makes a used connection fit for the next borrower, or has it closed."""

    def __init__(self, runtime: Runtime, upkeep: Upkeep) -> None:
        self._runtime = runtime
        self._upkeep = upkeep

    def count_use(self, entry: Entry) -> None:
        config = self._runtime.config
        entry.uses += 1
        if config.max_uses is not None and entry.uses >= config.max_uses:
            entry.retire_for = entry.retire_for or CloseReason.MAX_USES

    def reset_at_once(self, entry: Entry, loan: Loan, now: float) -> bool:
        """Have the connector clean a used connection without waiting, if it can."""
        runtime = self._runtime
        if loan.in_flight:
            return False
        if entry.retire_for is not None:
            # It is about to be closed, but closing could cut short a cancel that is under way.
            return entry.retire_for in (CloseReason.BROKEN, CloseReason.INTERRUPTED)
        mode = runtime.config.reset
        try:
            if callable(mode) or not runtime.connector.try_reset(entry.conn, mode == "session"):
                return False
        except Exception as error:
            runtime.events.warn("try_reset", "the connector's try_reset raised", error=error)
            return False
        runtime.counters.quick_resets += 1
        runtime.mark_alive(entry, now)
        return True

    def recycle(
        self, entry: Entry, loan: Loan, now: float, *, is_clean: bool, audit: bool
    ) -> Cleaning | None:
        """Take over a returned entry. Returns the work still going on, if there is any."""
        runtime = self._runtime
        config = runtime.config
        if is_clean:
            self._upkeep.restock(entry, now)
            return None

        cleaning = Cleaning(entry, loan, audit=audit)
        runtime.bag.reserve(entry, runtime.bag.resetting, now)
        runtime.bag.remember(entry)
        if loan.in_flight:
            loan.settling = entry
        work, cleaned = self._clean(cleaning), functools.partial(self._cleaned, cleaning)
        runtime.start_chore(entry, "reset", work, config.cleanup_timeout, cleaned, cleaning.finish)
        return cleaning

    def warn_of_lost_work(self, cleaning: Cleaning) -> None:
        if cleaning.lost_work:
            place = borrowed_at(cleaning.loan)
            self._runtime.events.warn(
                ("uncommitted", place),
                "rolled back uncommitted writes on the connection borrowed at %s",
                place,
            )

    async def _clean(self, cleaning: Cleaning) -> None:
        runtime, entry = self._runtime, cleaning.entry
        connector, conn = runtime.connector, entry.conn
        # Another task may still be inside a call that it began before the release.
        while cleaning.loan.in_flight:
            await asyncio.sleep(_IN_FLIGHT_POLL)
        cleaning.loan.settling = None
        if cleaning.lost_work:
            cleaning.lost_work = await connector.has_uncommitted_writes(conn)
        await connector.rollback(conn)
        mode = runtime.config.reset
        if entry.retire_for is None:
            if callable(mode):
                await mode(conn)
                if connector.in_transaction(conn):
                    raise RuntimeError("the reset hook left a transaction open")
            elif mode == "session":
                await connector.reset(conn)
            runtime.counters.awaited_resets += 1

    def _cleaned(self, cleaning: Cleaning, entry: Entry, error: BaseException | None) -> None:
        runtime = self._runtime
        now = runtime.clock.now()
        if error is None:
            runtime.mark_alive(entry, now)
        else:
            if entry.retire_for is None:
                message = "closing the connection borrowed at %s, as it could not be reset"
                runtime.warn_of_failure("reset", message, error, borrowed_at(cleaning.loan))
                entry.retire_for = CloseReason.RESET_FAILED
            self._upkeep.react(entry, error)
        self._upkeep.restock(entry, now)
        cleaning.finish()
