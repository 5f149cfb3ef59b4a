"""The ConcurrentBag: which entry is where. Synchronous bookkeeping, so it needs no locks."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic

from asyncpool.base.stats import Counters
from asyncpool.core.bag.entry import Entry
from asyncpool.core.bag.handoff import B, Handoff

# A context keeps its variables for good, so bags share a few instead of making one each.
_hint_variables = itertools.cycle(
    [ContextVar(f"asyncpool.hint{number}", default=-1) for number in range(16)]
)


class Bag(Generic[B]):
    """Lends from three tiers: the task's own last entry, the shared list, then the handoff."""

    __slots__ = (
        *("entries", "idle", "lent", "connecting", "checking", "resetting", "closing"),
        *("handoff", "waiters", "paused", "_hint", "_counters", "_is_lendable"),
    )

    def __init__(
        self, handoff: Handoff[B], counters: Counters, is_lendable: Callable[[Entry, float], bool]
    ) -> None:
        self.entries: dict[int, Entry] = {}
        # The shared list, last returned at the end. Lending from there lets spares go idle.
        self.idle: dict[int, Entry] = {}
        self.lent: dict[Entry, B] = {}  # the longest held first
        # Reserved entries, by what for, each with the time it began; oldest first.
        self.connecting: dict[Entry, float] = {}
        self.checking: dict[Entry, float] = {}
        self.resetting: dict[Entry, float] = {}
        self.closing: dict[Entry, float] = {}
        # Unless paused, nobody waits while an idle entry is lendable.
        self.handoff = handoff
        self.waiters = handoff.waiters
        self.paused = False
        # The task-local cache is only a key to look for in `idle`. Child tasks inherit it, but it
        # owns nothing, so they cannot come to share a connection or keep one alive.
        self._hint = next(_hint_variables)
        self._counters = counters
        self._is_lendable = is_lendable

    @property
    def spare(self) -> int:
        """Entries that are free, or will be once the pool has checked or reset them."""
        return len(self.idle) + len(self.checking) + len(self.resetting)

    def borrow(self, borrower: B, now: float) -> bool:
        """Give `borrower` an idle entry, if one is lendable. Nobody may be waiting."""
        idle = self.idle
        entry = idle.get(self._hint.get())
        if entry is not None and (now < entry.trusted_until or self._is_lendable(entry, now)):
            self._counters.cache_hits += 1
        elif (entry := self._find_lendable(now)) is not None:
            self._counters.shared_hits += 1
        else:
            return False
        del idle[entry.key]
        self.lent[entry] = borrower
        borrower.entry = entry
        borrower.conn = entry.conn
        return True

    def give_back(self, entry: Entry, now: float) -> bool:
        """Take back a free entry. Returns False if it must be pinged before a waiter has it."""
        if not self.waiters:
            self.idle[entry.key] = entry
            if self._hint.get() != entry.key:
                self._hint.set(entry.key)
            return True
        if (now < entry.trusted_until or self._is_lendable(entry, now)) and self.serve(entry, now):
            return True
        self.idle[entry.key] = entry
        return False

    def remember(self, entry: Entry) -> None:
        """Have this task look for `entry` first, though it is not free yet."""
        if not self.waiters:
            self._hint.set(entry.key)

    def serve(self, entry: Entry, now: float) -> bool:
        """Give a free entry to the oldest live waiter, if there is one."""
        borrower = None if self.paused else self.handoff.wake_oldest(now)
        if borrower is None:
            return False
        self._counters.handoffs += 1
        self.lent[entry] = borrower
        borrower.since = now
        borrower.entry = entry
        borrower.conn = entry.conn
        return True

    def serve_from_idle(self, now: float) -> None:
        """Serve the waiters after lending was paused or its rules changed."""
        while self.waiters and (entry := self._find_lendable(now)) and self.serve(entry, now):
            del self.idle[entry.key]

    def next_to_check(self) -> Entry:
        """The idle entry that this task would have been given, had it been lendable."""
        return self.idle.get(self._hint.get()) or next(reversed(self.idle.values()))

    def reserve(self, entry: Entry, purpose: dict[Entry, float], now: float) -> None:
        """Set aside an entry that is new, idle, just returned or already reserved."""
        self.unreserve(entry)
        self.idle.pop(entry.key, None)
        self.entries[entry.key] = entry
        purpose[entry] = now
        entry.reservation = purpose

    def unreserve(self, entry: Entry) -> None:
        if entry.reservation is not None:
            del entry.reservation[entry]
            entry.reservation = None

    def remove(self, entry: Entry) -> None:
        """Free the slot of an entry in any state."""
        self.unreserve(entry)
        self.idle.pop(entry.key, None)
        self.lent.pop(entry, None)
        del self.entries[entry.key]
        entry.conn = None

    def _find_lendable(self, now: float) -> Entry | None:
        for entry in reversed(self.idle.values()):
            if now < entry.trusted_until or self._is_lendable(entry, now):
                return entry
        return None
