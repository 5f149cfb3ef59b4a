"""A pool for each tenant, under one limit on their connections."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import os
import re
import threading
import weakref
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any, Self, Unpack

from asyncpool.base.config import Config, Options, build_config
from asyncpool.base.connector import Connector
from asyncpool.base.errors import ConfigError, PoolClosed
from asyncpool.base.events import Listener, check_listener
from asyncpool.base.parsing import count_parser
from asyncpool.base.stats import Counters, Health, Holder, PoolStats
from asyncpool.core.budget import Budget
from asyncpool.core.share import Share
from asyncpool.core.state import snapshot
from asyncpool.drivers import connector_for
from asyncpool.pool import Pool

# Any other key may be a URL or hold a password, so it stays out of names, logs and errors.
_PLAIN_KEY = re.compile(r"[\w .@-]{1,64}")


class PoolGroup:
    """Gives each key a pool, made on first use. Together they hold at most `max_total` connections.

    `url_for(key)` returns a URL or a `Connector`. `options` are those of `create_pool`, for each
    pool, but `min_idle` defaults to 0.
    """

    def __init__(
        self,
        url_for: Callable[[Any], object],
        *,
        max_total: int | str = 80,
        **options: Unpack[Options],
    ) -> None:
        if not callable(url_for) or inspect.iscoroutinefunction(url_for):
            raise ConfigError("url_for must be a function, not async, from a key to a URL")
        self._url_for = url_for
        self._options = options
        self._config = build_config({"name": f"group-{next(_numbers)}", "min_idle": 0, **options})
        _refuse_replicas(self._config)
        self._budget = Budget(self._config.name, count_parser(1)("max_total", max_total) or 1)
        self._is_open = self._is_closed = False
        self._listeners: tuple[Listener, ...] = ()
        # A pool lives while it is awake or the program refers to it, so a key never has two.
        self._pools: weakref.WeakValueDictionary[Hashable, _Member] = weakref.WeakValueDictionary()
        self._awake: dict[Share, _Member] = {}
        self._totals = Counters()  # less the counters of the pools that are awake
        self._lock = threading.RLock()  # `[]` and `stats` may be called from any thread
        _groups.add(self)

    @property
    def config(self) -> Config:
        """The group's name, and the options of each pool."""
        return self._config

    @property
    def max_total(self) -> int:
        """The most connections that the pools may have together."""
        return self._budget.max_total

    @property
    def is_open(self) -> bool:
        """Whether the group has been opened and has not begun to close."""
        return self._is_open

    @property
    def is_closed(self) -> bool:
        """Whether the group is closing or closed. One that was never opened is neither."""
        return self._is_closed

    def __getitem__(self, key: Hashable) -> Pool[Any]:
        """The pool for `key`, ready to use. This does no I/O, and raises what `url_for` raises."""
        self._require_open()
        pool = self._pools.get(key)
        if pool is not None and pool.is_open:
            return pool
        target = self._url_for(key)  # outside the lock, as another thread's may be slow
        connector = target if isinstance(target, Connector) else connector_for(target)
        with self._lock:
            self._require_open()
            pool = self._pools.get(key)
            if pool is None or not pool.is_open:
                pool = self._pools[key] = _Member(self, key, connector)
            return pool

    def __iter__(self) -> Iterator[Any]:
        """The keys whose pools are in use."""
        with self._lock:
            return iter({pool.key: None for pool in self._awake.values()})

    async def open(self) -> Self:
        """Start the group on the running loop. It connects to nothing yet."""
        loop = self._budget.loop
        if self._is_closed or (loop is not None and loop.is_closed()):
            await self.close()
        if not self._is_open:
            self._budget = Budget(self._config.name, self.max_total)
        self._budget.require_own_loop()
        self._is_open, self._is_closed = True, False
        return self

    async def close(self) -> None:
        """Close every pool at once, as `Pool.close` does. If this is cancelled, they terminate."""
        loop = self._budget.loop
        if loop is not None and not loop.is_closed():
            self._budget.require_own_loop()
        pools = self._stop()
        try:
            await asyncio.gather(*(pool.close() for pool in pools))
        finally:
            for pool in pools:
                pool.terminate()

    def terminate(self) -> None:
        """Drop every connection now, lent or not."""
        for pool in self._stop():
            pool.terminate()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def stats(self) -> PoolStats:
        """The sums over all pools, forgotten ones too. Safe to call from any thread."""
        with self._lock:
            states = [share.engine.state for share in self._awake]
            totals = Counters()
            for counters in (self._totals, *(state.counters for state in states)):
                totals.add(counters)
        return snapshot(self._config.name, self.max_total, totals, states)

    def holders(self) -> list[Holder]:
        """List who holds each lent connection of every pool, the longest held first."""
        holders = [holder for pool in self._awake.values() for holder in pool.holders()]
        return sorted(holders, key=lambda holder: -holder.held_for)

    async def health(self) -> Health:
        """Whether the group is open, and has room. One tenant's database says nothing of that."""
        if not self._is_open:
            return Health("closed", f"{self._config.name} is not open")
        self._budget.require_own_loop()
        if self._budget.serve() is None:
            return Health("healthy", f"{self._config.name}: healthy")
        return Health("saturated", f"{self._config.name}: saturated{self._budget.explain()}")

    def add_listener(self, listener: Listener) -> None:
        """Start telling `listener` of the events of every pool, present and future."""
        check_listener(listener)
        with self._lock:
            self._listeners += (listener,)
            for pool in self._pools.values():
                pool.add_listener(listener)

    def remove_listener(self, listener: Listener) -> None:
        """Stop telling `listener` of the pools' events."""
        with self._lock:
            self._listeners = tuple(other for other in self._listeners if other is not listener)
            for pool in self._pools.values():
                pool.remove_listener(listener)

    def __repr__(self) -> str:
        stats = self.stats()
        state = f"{stats.in_use} in use, {stats.idle} idle, {stats.waiting} waiting"
        return f"<PoolGroup {stats.name}: {state if self._is_open else 'closed'}>"

    def _require_open(self) -> None:
        if self._is_closed:
            raise PoolClosed(f"{self._config.name} is closed")
        if not self._is_open:
            raise PoolClosed(f"{self._config.name} is not open: `await group.open()` first")

    def _stop(self) -> list[_Member]:
        """Make no more pools, and return those that have something to close."""
        with self._lock:
            self._is_closed = self._is_closed or self._is_open
            self._is_open = False
            self._budget.close()
            awake = set(self._awake.values())
            for pool in self._pools.values():
                if pool not in awake:
                    pool.terminate()
            self._pools.clear()
            return list(awake)

    def _restart_after_fork(self) -> None:
        self._lock = threading.RLock()
        for share in self._awake:
            self._totals.add(share.engine.state.counters)
        self._awake.clear()
        self._budget.close()
        self._budget = Budget(self._config.name, self.max_total)
        for pool in self._pools.values():
            if pool.is_open:
                pool.join_new_budget()


class _Member(Pool[Any]):
    """A group's pool. It starts when it is used, and the group puts it to sleep when it is not."""

    def __init__(self, group: PoolGroup, key: Hashable, connector: Connector[Any]) -> None:
        shown = str(key) if _PLAIN_KEY.fullmatch(str(key)) else f"#{hash(key) % 16**6:06x}"
        options: Any = {"min_idle": 0, **connector.pool_options, **group._options}
        super().__init__(connector, **{**options, "name": f"{group.config.name}[{shown}]"})
        _refuse_replicas(self.config)  # from the URL
        self._group, self.key = group, key
        self._state.share = Share(group._budget, self._engine, self)
        self._engine.starts_on_demand = True
        for listener in group._listeners:
            self.add_listener(listener)

    def _renew(self) -> None:
        super()._renew()
        self._state.share = Share(self._group._budget, self._engine, self)

    def join_new_budget(self) -> None:
        self._renew()
        self._engine.starts_on_demand = True

    async def open(self) -> Self:
        if self._state.share is None:  # while it is `served_by` another connector
            return await super().open()
        if not self.is_open:
            raise PoolClosed(f"{self.config.name} is closed; take a new pool from its group")
        return self

    def terminate(self) -> None:
        super().terminate()
        self._state.stopping = True  # even if it was asleep

    def on_start(self, share: Share) -> None:
        group = self._group
        share.budget.require_own_loop()
        with group._lock:
            group._awake[share] = self
            group._totals.add(share.engine.state.counters, times=-1)

    def on_stop(self, share: Share) -> None:
        group = self._group
        with group._lock:
            if group._awake.pop(share, None) is not None:
                group._totals.add(share.engine.state.counters)


def _refuse_replicas(config: Config) -> None:
    if config.replicas:
        raise ConfigError(
            "a PoolGroup cannot have replicas, as each key has a database of its own; "
            "use create_pool(url, replicas=...)"
        )


def _after_fork() -> None:
    for group in _groups:
        group._restart_after_fork()


_numbers = itertools.count(1)
_groups: weakref.WeakSet[PoolGroup] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)  # after the pools' own
