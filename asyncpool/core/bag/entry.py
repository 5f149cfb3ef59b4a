"""The bag's record of one connection."""

from __future__ import annotations

import itertools
import random
from typing import Any

from asyncpool.base.clock import NEVER
from asyncpool.base.handle import Handle
from asyncpool.base.stats import CloseReason

_keys = itertools.count()


class Entry:
    """One of the pool's `max_size` slots, from the start of its connect to the end of its close.

    It is in exactly one state: idle (in `Bag.idle`), in use (in `Bag.lent`), reserved
    (`reservation` is set), or removed (not in `Bag.entries`).
    """

    __slots__ = (
        *("key", "generation", "conn", "handle_type", "reservation"),
        *("created_at", "jitter", "uses", "idle_since", "alive_at", "trusted_until"),
        *("needs_ping", "close_reason"),
    )

    handle_type: type[Handle[Any]]

    def __init__(self, generation: int, now: float) -> None:
        self.key = next(_keys)  # never reused, in any pool, so a stale hint finds nothing
        self.generation = generation
        self.conn: Any = None
        self.reservation: dict[Entry, float] | None = None
        self.created_at = now
        self.jitter = random.random()  # keeps connections opened together from expiring together
        self.uses = 0
        self.idle_since = now
        self.alive_at = now  # when it last showed that it works
        self.trusted_until = -NEVER  # until then it may be lent without a second look
        self.needs_ping = False
        # If set, it is closed as soon as it is free. Only `Lifecycle` sets it.
        self.close_reason: CloseReason | None = None
