"""What the parts of an open pool share."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any, Protocol

from asyncpool.base.clock import Clock, after
from asyncpool.base.config import Config
from asyncpool.base.connector import Connector
from asyncpool.base.events import Events, describe
from asyncpool.base.stats import Counters, PoolStats
from asyncpool.core.bag.bag import Bag
from asyncpool.core.bag.entry import Entry
from asyncpool.core.bag.handoff import Handoff
from asyncpool.core.job import Job, Work

if TYPE_CHECKING:
    from asyncpool.core.lease import Lease
    from asyncpool.core.share import Share

# How long one look at a connection holds good. It spares a busy pool from looking at all.
_TRUST = 0.001
_LIFETIME_JITTER = 0.25


class LockQueue(Protocol):
    """An exclusive lock that some leases wait for before they borrow.

    The core only looks at it: to find deadlocks and overdue holders, and to count and fail waiters.
    """

    holder: Lease[Any] | None  # set whenever anyone waits
    handoff: Handoff[Lease[Any]]


class State:
    """The data of one run of a pool, from an open to a close.

    `changed` has the pool look again at supply and demand, once the current step is over.
    """

    def __init__(
        self,
        config: Config,
        connector: Connector[Any],
        counters: Counters,
        events: Events,
        changed: Callable[[], None],
        timeout_error: Callable[[Lease[Any]], BaseException],
    ) -> None:
        self.connector = connector
        self.counters = counters
        self.events = events
        self.changed = changed
        self.clock = Clock()
        self.bag = Bag(Handoff(self.clock, counters, timeout_error), counters, self.is_lendable)
        self.lock_queue: LockQueue | None = None
        self.share: Share | None = None  # set if the pool is one of a group
        self.jobs: dict[Entry, Job] = {}  # one for each reserved entry
        self.tasks: set[asyncio.Task[Any]] = set()  # theirs, and those of cancelled jobs
        # For a lease that waits for a lock: the pid in its way, with its lease if it is one of
        # ours, then the pid in the way of that one, and so on.
        self.lock_waits: dict[Lease[Any], list[tuple[int, Lease[Any] | None]]] = {}
        # For a lease whose statement the pool has stopped: what to raise in place of an error.
        self.replaced_errors: dict[Lease[Any], Callable[[Exception], Exception | None]] = {}
        self.generation = 0
        self.successes = 0  # connects and pings that worked
        self.connect_error: BaseException | None = None  # until a connect succeeds
        self.connect_traceback: TracebackType | None = None  # or each raise would add to it
        self.stopping = False
        self.set_config(config)

    def set_config(self, config: Config) -> None:
        self.config = config
        self._trust = min(_TRUST, after(0, config.validate_after))

    @property
    def room(self) -> int:
        """How many more connections the pool may open."""
        return self.config.max_size - len(self.bag.entries)

    @property
    def surplus(self) -> int:
        """How many connections must still go after a shrink."""
        return -self.room - len(self.bag.closing)

    def expiry(self, entry: Entry) -> float:
        lifetime = self.config.max_lifetime
        return after(
            entry.created_at, lifetime and lifetime * (1 - _LIFETIME_JITTER * entry.jitter)
        )

    def is_lendable(self, entry: Entry, now: float) -> bool:
        """Tell whether a free entry may be lent without a ping."""
        stale_at = after(entry.alive_at, self.config.validate_after)
        if now >= stale_at or entry.needs_ping or now >= self.expiry(entry):
            return False
        entry.needs_ping = ask(self.connector.needs_ping, entry.conn)
        if not entry.needs_ping:
            entry.trusted_until = min(now + _TRUST, stale_at)
        return not entry.needs_ping

    def mark_alive(self, entry: Entry, now: float) -> None:
        entry.alive_at = now
        if not entry.needs_ping:
            entry.trusted_until = now + self._trust

    def start_job(
        self,
        entry: Entry,
        what: str,
        work: Work,
        limit: float | None,
        done: Callable[[Entry, BaseException | None], None],
        if_cancelled: Callable[[], None] | None = None,
    ) -> None:
        """Work on a reserved entry in the background, then call `done` or `if_cancelled`."""

        def finish(error: BaseException | None) -> None:
            del self.jobs[entry]
            done(entry, error)
            self.changed()

        self.jobs[entry] = Job(self.clock, self.tasks, what, work, limit, finish, if_cancelled)

    def emit_soon(self, event: str, detail: object) -> None:
        """Tell listeners once this step is over, as they may call back into the pool."""
        if self.events.listeners:
            self.clock.call_soon(lambda: self.events.emit(event, detail))

    def warn_of_failure(self, topic: str, message: str, error: BaseException, *args: str) -> None:
        """Log a job that failed. One that the program cancelled on its way out did not."""
        if not isinstance(error, asyncio.CancelledError):
            self.events.warn(topic, message + ": %s", *args, describe(error))


def snapshot(name: str, max_size: int, counters: Counters, states: Sequence[State]) -> PoolStats:
    """The statistics of one pool, or of a group's pools together."""
    gauges: dict[str, Any] = {
        purpose: sum(len(getattr(state.bag, purpose)) for state in states)
        for purpose in ("idle", "connecting", "checking", "resetting", "closing")
    }
    in_use = sum(len(state.bag.lent) for state in states)
    queues = [state.bag.handoff for state in states]
    queues += [state.lock_queue.handoff for state in states if state.lock_queue is not None]
    return PoolStats(
        name=name,
        max_size=max_size,
        min_idle=sum(state.config.min_idle for state in states),
        size=in_use + gauges["idle"] + gauges["checking"] + gauges["resetting"],
        in_use=in_use,
        waiting=sum(len(queue.waiters) for queue in queues),
        **gauges,
        **{**vars(counters), "closes": MappingProxyType(dict(counters.closes))},
    )


def ask(question: Callable[[Any], bool], conn: object) -> bool:
    """Ask a connector whether something is amiss with `conn`. If it raises, assume so."""
    try:
        return question(conn)
    except Exception:
        return True
