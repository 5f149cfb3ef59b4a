"""A pool's numbers, for Prometheus."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from asyncpool.integrations import metrics
from asyncpool.integrations.metrics import Exporter, Instrumentation, Source, Timings

__all__ = ["Instrumentation", "instrument"]

_STATES = ("idle", "in_use", "connecting", "checking", "resetting", "closing")
_collectors: weakref.WeakKeyDictionary[CollectorRegistry, _Collector] = weakref.WeakKeyDictionary()
_lock = threading.Lock()  # each thread's loop may have a pool to instrument


def instrument(pool: Source, registry: CollectorRegistry = REGISTRY) -> Instrumentation:
    """Report on `pool` in `registry`, with the pool's name as the label `pool`."""
    with _lock:
        if registry not in _collectors:
            collector = _Collector()
            registry.register(collector)
            _collectors[registry] = collector
    return _collectors[registry].add(pool)


class _Collector(Exporter, Collector):
    """All the pools of one registry. Gauges and counters are read only when it is scraped."""

    def __init__(self) -> None:
        super().__init__()
        self._histograms = [
            Histogram(
                f"asyncpool_{name}_seconds", text, ["pool"], registry=None, buckets=metrics.BUCKETS
            )
            for name, text in metrics.HISTOGRAMS.items()
        ]

    def timings_for(self, name: str) -> Timings:
        return Timings(*(histogram.labels(name).observe for histogram in self._histograms))

    def forget(self, name: str) -> None:
        for histogram in self._histograms:
            histogram.remove(name)

    def collect(self) -> Iterator[Metric]:
        pools = [stats for _, stats in self.snapshots()]
        states = GaugeMetricFamily(
            "asyncpool_connections", metrics.STATES_HELP, labels=["pool", "state"]
        )
        closes = CounterMetricFamily(
            "asyncpool_closes", "Connections closed, by reason.", labels=["pool", "reason"]
        )
        for stats in pools:
            for state in _STATES:
                states.add_metric([stats.name, state], getattr(stats, state))
            for reason, count in stats.closes.items():
                closes.add_metric([stats.name, reason.value], count)
        yield from (states, closes)
        tables = (GaugeMetricFamily, metrics.GAUGES), (CounterMetricFamily, metrics.COUNTERS)
        for kind, table in tables:
            for metric in table:
                family = kind(f"asyncpool_{metric.prometheus}", metric.help, labels=["pool"])
                for stats in pools:
                    family.add_metric([stats.name], getattr(stats, metric.field))
                yield family
        for figure in metrics.REPLICA_METRICS:
            if samples := figure.samples(pools):
                kind = CounterMetricFamily if figure.is_counter else GaugeMetricFamily
                family = kind(f"asyncpool_{figure.prometheus}", figure.help, labels=["pool"])
                for name, value in samples:
                    family.add_metric([name], value)
                yield family
        for histogram in self._histograms:
            yield from histogram.collect()

    describe = collect  # so that a clash of names shows at registration
