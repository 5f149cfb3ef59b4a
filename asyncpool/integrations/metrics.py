"""What the exporters share: the table of metrics, and the pools that an exporter reports on."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from asyncpool import ConfigError, Listener, Pool, PoolGroup, PoolStats, ReplicaStats

#: A group is reported as one pool, so that its tenants add no labels.
Source: TypeAlias = Pool[Any] | PoolGroup

#: Seconds. A healthy wait is far below the client libraries' smallest default bucket.
BUCKETS = (0.0001, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metric(NamedTuple):
    """A figure, by its name in each exporter. OpenTelemetry has only those of its conventions."""

    field: str  # of PoolStats
    prometheus: str
    help: str
    opentelemetry: str = ""
    unit: str = "{connection}"


GAUGES = (
    Metric("max_size", "max_connections", "The most connections allowed.", "limit"),
    Metric("min_idle", "min_idle_connections", "The idle connections kept ready.", "idle.min"),
    Metric("waiting", "waiting", "Borrowers that are waiting.", "pending_requests", "{request}"),
)
COUNTERS = (
    Metric("requests", "requests", "Leases granted."),
    Metric("had_to_wait", "waits", "Requests that had to wait."),
    Metric("timeouts", "timeouts", "Requests that timed out.", "timeouts", "{timeout}"),
    Metric("deadlocks", "deadlocks", "Requests that were failed to break a deadlock."),
    Metric("rejections", "rejections", "Requests that max_waiters turned away."),
    Metric("connects", "connects", "Connections made."),
    Metric("connect_failures", "connect_failures", "Attempts to connect that failed."),
    Metric("bad_connections", "bad_connections", "Connections that broke, or failed a check."),
    Metric("claimed_overdue", "claimed_overdue", "Leases ended by max_checkout_time."),
    Metric("leaks", "leaks", "Leases that passed leak_threshold."),
    Metric("dropped_handles", "dropped_handles", "Handles that were dropped without release."),
    Metric("loop_stalls", "loop_stalls", "Times that the event loop was found blocked."),
)
STATES_HELP = "Connections, by state."
#: In the order of the arguments of `Timings`.
HISTOGRAMS = {
    "wait": "Time from asking for a connection to getting it.",
    "use": "Time for which a connection was held.",
    "create": "Time taken to make a connection.",
}


class ReplicaMetric(NamedTuple):
    """A figure that only pools with replicas have. OpenTelemetry has no conventions for these."""

    prometheus: str
    opentelemetry: str
    help: str
    unit: str
    is_counter: bool
    of_replica: Callable[[ReplicaStats], float | None]
    of_primary: Callable[[PoolStats], float | None] = lambda _: None

    def samples(self, pools: Iterable[PoolStats]) -> list[tuple[str, float]]:
        """The values that are known, each with the name of its pool."""
        found = []
        for stats in pools:
            if stats.replicas:
                found.append((stats.name, self.of_primary(stats)))
                found += [(each.name, self.of_replica(each)) for each in stats.replicas]
        return [(name, value) for name, value in found if value is not None]


REPLICA_METRICS = (
    ReplicaMetric(
        *("replica_ready", "replica.ready", "1 if the replica answers and is trusted.", "1"),
        is_counter=False,
        of_replica=lambda replica: int(replica.status == "ready"),
    ),
    ReplicaMetric(
        *("replica_lag_seconds", "replica.lag", "How far the replica is behind.", "s"),
        is_counter=False,
        of_replica=lambda replica: replica.lag,
    ),
    ReplicaMetric(
        *("reads", "reads", "Reads and read-only transactions that this server took.", "{read}"),
        is_counter=True,
        of_replica=lambda replica: replica.reads,
        of_primary=lambda stats: stats.primary_reads,
    ),
)

_Record = Callable[[float], object]


class Timings(Listener):
    """Records one pool's times in an exporter's histograms."""

    def __init__(self, wait: _Record, use: _Record, create: _Record) -> None:
        self._wait, self._use, self._create = wait, use, create

    def on_acquire(self, waited: float) -> None:
        self._wait(waited)

    def on_release(self, held: float) -> None:
        self._use(held)

    def on_connect(self, took: float) -> None:
        self._create(took)


class Instrumentation:
    """One pool's place in one exporter. It need not be kept, and does not keep the pool alive."""

    def __init__(self, exporter: Exporter, pool: Source) -> None:
        self._exporter = exporter
        self._name = pool.config.name
        self.pool = weakref.ref(pool)
        self._timings = exporter.timings_for(self._name)
        pool.add_listener(self._timings)

    def uninstrument(self) -> None:
        """Stop reporting on the pool. Doing so twice is harmless."""
        with self._exporter.lock:
            if self._exporter.pools.get(self._name) is self:
                del self._exporter.pools[self._name]
                if (pool := self.pool()) is not None:
                    pool.remove_listener(self._timings)
                self._exporter.forget(self._name)


class Exporter(ABC):
    """The pools that report to one registry or provider, by name."""

    def __init__(self) -> None:
        self.pools: dict[str, Instrumentation] = {}
        self.lock = threading.RLock()  # metrics are read from a thread of the library's

    @abstractmethod
    def timings_for(self, name: str) -> Timings:
        """A listener that records in the histograms of the pool of this name."""

    @abstractmethod
    def forget(self, name: str) -> None:
        """Drop a pool's histograms."""

    def add(self, pool: Source) -> Instrumentation:
        """Report on `pool`, once however often it is added. It replaces a closed namesake."""
        if not isinstance(pool, Pool | PoolGroup):
            raise ConfigError(f"instrument takes an asyncpool.Pool, not a {type(pool).__name__}")
        name = pool.config.name
        with self.lock:
            if (known := self.pools.get(name)) is not None:
                namesake = known.pool()
                if namesake is pool:
                    return known
                if namesake is not None and not namesake.is_closed:
                    raise ConfigError(
                        f"another pool named {name!r} is instrumented already; give each its own "
                        "name, or close or uninstrument that one first"
                    )
                known.uninstrument()
            added = self.pools[name] = Instrumentation(self, pool)
            return added

    def snapshots(self) -> list[tuple[Source, PoolStats]]:
        """The state of each pool that still exists, and of its replicas' pools."""
        found = []
        with self.lock:
            for known in [*self.pools.values()]:
                if (pool := known.pool()) is None:
                    known.uninstrument()
                else:
                    stats = pool.stats()
                    found += [(pool, stats), *((pool, each.pool) for each in stats.replicas)]
        return found
