"""What the parts of an open pool share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any

from asyncpool.base.clock import Clock, after
from asyncpool.base.config import Config
from asyncpool.base.connector import Connector
from asyncpool.base.events import Events, describe
from asyncpool.base.stats import Counters
from asyncpool.core.bag.bag import Bag
from asyncpool.core.bag.entry import Entry, Loan
from asyncpool.core.bag.handoff import Handoff
from asyncpool.core.job import Chore

# How long one look at a connection holds good. It spares a busy pool from looking at all.
_TRUST = 0.001
_LIFETIME_JITTER = 0.25


class Runtime:
    """The state of one run of a pool, from an open to a close. `Engine` adds the moving parts."""

    def __init__(
        self, config: Config, connector: Connector[Any], counters: Counters, events: Events
    ) -> None:
        self.connector = connector
        self.counters = counters
        self.events = events
        self.clock = Clock()
        self.bag = Bag(Handoff(self.clock, counters, self.timed_out), counters, self.is_lendable)
        self.tasks: set[asyncio.Task[Any]] = set()
        self.generation = 0
        self.proofs = 0  # connects and pings that succeeded
        self.connect_error: BaseException | None = None  # until a connect succeeds
        self.connect_traceback: TracebackType | None = None  # or each raise would add to it
        self.stopping = False
        self.adopt(config)

    def adopt(self, config: Config) -> None:
        self.config = config
        self._trust = min(_TRUST, after(0, config.validate_after))

    def changed(self) -> None:
        """Have the pool look again at supply and demand, once this step is over."""
        raise NotImplementedError

    def timed_out(self, loan: Loan) -> BaseException:
        """The error for a waiter whose deadline has passed."""
        raise NotImplementedError

    def expiry(self, entry: Entry) -> float:
        lifetime = self.config.max_lifetime
        return after(entry.born, lifetime and lifetime * (1 - _LIFETIME_JITTER * entry.jitter))

    def is_lendable(self, entry: Entry, now: float) -> bool:
        """Tell whether a free entry may be lent without a ping."""
        stale_at = after(entry.alive_at, self.config.validate_after)
        if now >= stale_at or entry.suspect or now >= self.expiry(entry):
            return False
        try:
            entry.suspect = self.connector.needs_ping(entry.conn)
        except Exception:
            entry.suspect = True
        if not entry.suspect:
            entry.trusted_until = min(now + _TRUST, stale_at)
        return not entry.suspect

    def mark_alive(self, entry: Entry, now: float) -> None:
        entry.alive_at = now
        if not entry.suspect:
            entry.trusted_until = now + self._trust

    def in_transaction(self, conn: Any) -> bool:
        try:
            return self.connector.in_transaction(conn)
        except Exception:
            return True

    def start_chore(
        self,
        entry: Entry,
        what: str,
        work: Coroutine[Any, Any, object],
        limit: float | None,
        done: Callable[[Entry, BaseException | None], None],
        if_cancelled: Callable[[], None] | None = None,
    ) -> None:
        """Work on a reserved entry in the background, then call `done` or `if_cancelled`."""

        def finish(error: BaseException | None) -> None:
            entry.chore = None
            done(entry, error)
            self.changed()

        entry.chore = Chore(self.clock, self.tasks, what, work, limit, finish, if_cancelled)

    def emit_soon(self, event: str, detail: object) -> None:
        """Tell listeners once this step is over, as they may call back into the pool."""
        if self.events.listeners:
            self.clock.call_soon(lambda: self.events.emit(event, detail))

    def warn_of_failure(self, topic: str, message: str, error: BaseException, *args: str) -> None:
        """Log a chore that failed. One that the program cancelled on its way out did not."""
        if not isinstance(error, asyncio.CancelledError):
            self.events.warn(topic, message + ": %s", *args, describe(error))
