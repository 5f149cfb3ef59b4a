"""A pool's numbers, under OpenTelemetry's `db.client.connection.*` conventions."""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider

from asyncpool.integrations import metrics
from asyncpool.integrations.metrics import Exporter, Instrumentation, Source, Timings

__all__ = ["Instrumentation", "instrument"]

_PREFIX = "db.client.connection."
_POOL_NAME, _STATE = f"{_PREFIX}pool.name", f"{_PREFIX}state"
_BUCKETS_OPTION = "explicit_bucket_boundaries_advisory"
_exporters: weakref.WeakKeyDictionary[MeterProvider, _Instruments] = weakref.WeakKeyDictionary()
_lock = threading.Lock()  # each thread's loop may have a pool to instrument


def instrument(pool: Source, meter_provider: MeterProvider | None = None) -> Instrumentation:
    """Report on `pool` to `meter_provider`, or to the global one, even if that is set later."""
    current = get_meter_provider()
    provider = meter_provider or current
    with _lock:
        if provider not in _exporters:
            _exporters[provider] = _global() if provider is current else _Instruments(provider)
    return _exporters[provider].add(pool)


@functools.cache
def _global() -> _Instruments:
    # A placeholder hands its instruments to the real provider, which ignores a second set.
    return _Instruments(get_meter_provider())


class _Instruments(Exporter):
    """A provider's instruments, which serve all its pools."""

    def __init__(self, provider: MeterProvider) -> None:
        super().__init__()
        meter = provider.get_meter("asyncpool")
        # Before OpenTelemetry 1.30, only a View of the application's can choose the buckets.
        can_advise = _BUCKETS_OPTION in inspect.signature(meter.create_histogram).parameters
        buckets: dict[str, Any] = {_BUCKETS_OPTION: metrics.BUCKETS} if can_advise else {}
        self._histograms = [
            meter.create_histogram(f"{_PREFIX}{name}_time", "s", text, **buckets)
            for name, text in metrics.HISTOGRAMS.items()
        ]
        gauge, counter = meter.create_observable_up_down_counter, meter.create_observable_counter
        gauge(f"{_PREFIX}count", [self._count], "{connection}", metrics.STATES_HELP)
        gauge(f"{_PREFIX}idle.max", [self._max_idle], "{connection}", "The most idle allowed.")
        for create, table in (gauge, metrics.GAUGES), (counter, metrics.COUNTERS):
            for metric in table:
                if metric.opentelemetry:
                    read = functools.partial(self._read, metric.field)
                    create(_PREFIX + metric.opentelemetry, [read], metric.unit, metric.help)
        for figure in metrics.REPLICA_METRICS:
            observe = counter if figure.is_counter else meter.create_observable_gauge
            read = functools.partial(self._read_replicas, figure)
            observe(f"asyncpool.{figure.opentelemetry}", [read], figure.unit, figure.help)

    def timings_for(self, name: str) -> Timings:
        labels = {_POOL_NAME: name}
        return Timings(*(functools.partial(h.record, attributes=labels) for h in self._histograms))

    def forget(self, name: str) -> None:
        """OpenTelemetry has no way to."""

    def _read(self, field: str, _: CallbackOptions) -> Iterator[Observation]:
        for _pool, stats in self.snapshots():
            yield Observation(getattr(stats, field), {_POOL_NAME: stats.name})

    def _read_replicas(
        self, figure: metrics.ReplicaMetric, _: CallbackOptions
    ) -> Iterator[Observation]:
        for name, value in figure.samples(stats for _pool, stats in self.snapshots()):
            yield Observation(value, {_POOL_NAME: name})

    def _max_idle(self, _: CallbackOptions) -> Iterator[Observation]:
        for pool, stats in self.snapshots():
            limit = pool.config.max_idle
            yield Observation(stats.max_size if limit is None else limit, {_POOL_NAME: stats.name})

    def _count(self, _: CallbackOptions) -> Iterator[Observation]:
        for _pool, stats in self.snapshots():
            # One that is being pinged or reset is not lent, and so counts as idle.
            for state, value in ("used", stats.in_use), ("idle", stats.size - stats.in_use):
                yield Observation(value, {_POOL_NAME: stats.name, _STATE: state})
