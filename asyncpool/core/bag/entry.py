"""The bag's records: a slot with its connection, and a borrower's claim on one."""

from __future__ import annotations

import asyncio
import itertools
import random
from types import CodeType
from typing import Any, Protocol

from asyncpool.base.clock import NEVER
from asyncpool.base.handle import Handle
from asyncpool.base.stats import CloseReason

_keys = itertools.count()


class Cancellable(Protocol):
    """Background work, as far as the bag needs to know."""

    def cancel(self) -> None: ...


class FinishedTask:
    """Stands in for a borrower's task, whose result or traceback would keep its handle alive."""

    def __init__(self, name: str) -> None:
        self._name = name

    def get_name(self) -> str:
        return self._name

    def done(self) -> bool:
        return True


class Entry:
    """One of the pool's `max_size` slots, from the start of its connect to the end of its close.

    It is in exactly one state: not in use (in `Bag.idle`), in use (`loan` is set), reserved
    (`reservation` is set), or removed (not in `Bag.entries`).
    """

    __slots__ = (
        *("key", "generation", "conn", "handle_type", "loan", "reservation", "chore"),
        *("born", "jitter", "uses", "idle_since", "alive_at", "trusted_until"),
        *("suspect", "retire_for"),
    )

    handle_type: type[Handle]

    def __init__(self, generation: int, now: float) -> None:
        self.key = next(_keys)  # never reused, in any pool, so a stale hint finds nothing
        self.generation = generation
        self.conn: Any = None
        self.loan: Loan | None = None
        self.reservation: dict[Entry, float] | None = None
        self.chore: Cancellable | None = None
        self.born = now
        self.jitter = random.random()  # keeps connections opened together from expiring together
        self.uses = 0
        self.idle_since = now
        self.alive_at = now  # when it last showed that it works
        self.trusted_until = -NEVER  # until then it may be lent without a second look
        self.suspect = False  # must pass a ping before it is lent again
        self.retire_for: CloseReason | None = None  # to be closed as soon as it is free


class Loan:
    """One borrower's claim: first waiting, then holding an entry, then over."""

    __slots__ = (
        *("task", "code", "offset", "label", "scoped", "since"),
        *("entry", "conn", "used", "in_flight", "ending", "reported", "settling"),
        *("future", "deadline", "timer", "bad_connections"),
    )

    task: asyncio.Task[Any] | FinishedTask | None
    code: CodeType  # with `offset`, where it was borrowed; the line is worked out on demand
    offset: int
    label: object
    scoped: bool  # in an `async with`, so its own task is sure to be the one that returns it
    since: float  # when it asked, and later when it was served

    entry: Entry | None
    conn: Any  # the entry's connection; None makes every proxy of this loan raise
    used: bool
    in_flight: int
    ending: str | None  # why the pool took it back, if it did
    reported: bool  # as a possible leak
    settling: Entry | None  # set only if it ended with calls in flight, until those are over

    # Set only while it waits.
    future: asyncio.Future[None]
    deadline: float
    timer: asyncio.TimerHandle | None
    bad_connections: int

    def revoke(self, why: str) -> None:
        """End the loan against its holder's will, and close the connection."""
        raise NotImplementedError
