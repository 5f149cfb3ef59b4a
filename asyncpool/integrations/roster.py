"""What the metrics exporters share: the pools that one of them reports on."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from asyncpool import Config, ConfigError, Listener, Pool, PoolStats

#: Seconds. A healthy wait is far below the client libraries' smallest default bucket.
BUCKETS = (0.0001, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Instrumentation:
    """One pool's place in one exporter. It need not be kept, and does not keep the pool alive."""

    def __init__(self, roster: Roster, pool: Pool[Any], listener: Listener) -> None:
        self._roster = roster
        self._pool = weakref.ref(pool)
        self._name = pool.config.name
        self._listener = listener

    def uninstrument(self) -> None:
        """Stop reporting on the pool. Doing so twice is harmless."""
        self._roster.remove(self)


class Roster:
    """Pools by name. It is read from the exporter's thread."""

    def __init__(
        self, listener_for: Callable[[str], Listener], forget: Callable[[str], None] | None = None
    ) -> None:
        self._listener_for = listener_for
        self._forget = forget
        self._members: dict[str, Instrumentation] = {}
        self._lock = threading.RLock()

    def add(self, pool: Pool[Any]) -> Instrumentation:
        """Report on `pool`, once however often it is added. It replaces a closed namesake."""
        if not isinstance(pool, Pool):
            raise ConfigError(f"instrument takes an asyncpool.Pool, not a {type(pool).__name__}")
        name = pool.config.name
        with self._lock:
            if (member := self._members.get(name)) is not None:
                namesake = member._pool()
                if namesake is pool:
                    return member
                if namesake is not None and not _has_closed(namesake):
                    raise ConfigError(
                        f"another pool named {name!r} is instrumented already; give each its own "
                        "name, or close or uninstrument that one first"
                    )
                self.remove(member)
            member = self._members[name] = Instrumentation(self, pool, self._listener_for(name))
            pool.add_listener(member._listener)
            return member

    def remove(self, member: Instrumentation) -> None:
        with self._lock:
            if self._members.get(member._name) is member:
                del self._members[member._name]
                if (pool := member._pool()) is not None:
                    pool.remove_listener(member._listener)
                if self._forget is not None:
                    self._forget(member._name)

    def snapshots(self) -> list[tuple[PoolStats, Config]]:
        """The state of each pool that still exists."""
        found = []
        with self._lock:
            for member in list(self._members.values()):
                if (pool := member._pool()) is None:
                    self.remove(member)
                else:
                    found.append((pool.stats(), pool.config))
        return found


def _has_closed(pool: Pool[Any]) -> bool:
    stats = pool.stats()
    return not pool.is_open and stats.connects + stats.connect_failures > 0
