"""A pool's numbers, for Prometheus."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from asyncpool import Listener, Pool, PoolStats
from asyncpool.integrations.roster import BUCKETS, Instrumentation, Roster

__all__ = ["Instrumentation", "instrument"]

# Metric: its field of PoolStats, and its help.
_GAUGES = {
    "max_connections": ("max_size", "The most connections that the pool may have."),
    "min_idle_connections": ("min_idle", "The spare connections that the pool keeps ready."),
    "waiting": ("waiting", "Borrowers that are waiting for a connection."),
}
_COUNTERS = {
    "requests": ("requests", "Leases granted."),
    "waits": ("had_to_wait", "Requests that had to wait."),
    "timeouts": ("timeouts", "Requests that timed out."),
    "deadlocks": ("deadlocks", "Requests that were failed to break a deadlock."),
    "rejections": ("rejections", "Requests that max_waiters turned away."),
    "connects": ("connects", "Connections made."),
    "connect_failures": ("connect_failures", "Attempts to connect that failed."),
    "bad_connections": ("bad_connections", "Connections that broke, or failed a ping or a reset."),
    "claimed_overdue": ("claimed_overdue", "Leases ended by max_checkout_time."),
    "leaks": ("leaks", "Leases that passed leak_threshold."),
    "dropped_handles": ("dropped_handles", "Handles that were dropped without release."),
    "loop_stalls": ("loop_stalls", "Times that the event loop was found blocked."),
}
_HISTOGRAMS = {
    "wait": "Time from asking for a connection to getting it.",
    "use": "Time for which a connection was held.",
    "create": "Time taken to make a connection.",
}
_STATES = ("idle", "in_use", "connecting", "checking", "resetting", "closing")


def instrument(pool: Pool[Any], registry: CollectorRegistry = REGISTRY) -> Instrumentation:
    """Report on `pool` in `registry`, with the pool's name as the label `pool`."""
    with _lock:
        if registry not in _collectors:
            collector = _Collector()
            registry.register(collector)
            _collectors[registry] = collector
    return _collectors[registry].roster.add(pool)


class _Timings(Listener):
    def __init__(self, wait: Histogram, use: Histogram, create: Histogram) -> None:
        self._wait, self._use, self._create = wait.observe, use.observe, create.observe

    def on_acquire(self, waited: float) -> None:
        self._wait(waited)

    def on_release(self, held: float) -> None:
        self._use(held)

    def on_connect(self, took: float) -> None:
        self._create(took)


class _Collector(Collector):
    """All the pools of one registry. Gauges and counters are read only when it is scraped."""

    def __init__(self) -> None:
        self._histograms = [
            Histogram(f"asyncpool_{name}_seconds", text, ["pool"], registry=None, buckets=BUCKETS)
            for name, text in _HISTOGRAMS.items()
        ]
        self.roster = Roster(self._listener_for, self._forget)

    def _listener_for(self, name: str) -> Listener:
        return _Timings(*(histogram.labels(name) for histogram in self._histograms))

    def _forget(self, name: str) -> None:
        for histogram in self._histograms:
            histogram.remove(name)

    def collect(self) -> Iterator[Metric]:
        pools = [stats for stats, _ in self.roster.snapshots()]
        yield from _breakdowns(pools)
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                family = kind(f"asyncpool_{name}", text, labels=["pool"])
                for stats in pools:
                    family.add_metric([stats.name], getattr(stats, field))
                yield family
        for histogram in self._histograms:
            yield from histogram.collect()

    describe = collect  # so that a clash of names shows at registration


def _breakdowns(pools: list[PoolStats]) -> tuple[Metric, Metric]:
    states = GaugeMetricFamily(
        "asyncpool_connections", "Connections, by state.", labels=["pool", "state"]
    )
    closes = CounterMetricFamily(
        "asyncpool_closes", "Connections closed, by reason.", labels=["pool", "reason"]
    )
    for stats in pools:
        for state in _STATES:
            states.add_metric([stats.name, state], getattr(stats, state))
        for reason, count in stats.closes.items():
            closes.add_metric([stats.name, reason.value], count)
    return states, closes


_collectors: weakref.WeakKeyDictionary[CollectorRegistry, _Collector] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
