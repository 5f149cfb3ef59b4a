"""A pool's numbers, under OpenTelemetry's `db.client.connection.*` conventions."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Histogram, MeterProvider, Observation

from asyncpool import Config, Listener, Pool, PoolStats
from asyncpool.integrations.roster import BUCKETS, Instrumentation, Roster

__all__ = ["Instrumentation", "instrument"]

_PREFIX = "db.client.connection."
_POOL_NAME, _STATE = f"{_PREFIX}pool.name", f"{_PREFIX}state"

_Reading = Callable[[PoolStats, Config], int]
# Instrument: its unit, its description and how to read it.
_LEVELS: dict[str, tuple[str, str, _Reading]] = {
    "max": ("{connection}", "The most connections allowed.", lambda stats, _: stats.max_size),
    "idle.min": ("{connection}", "The spares kept ready.", lambda stats, _: stats.min_idle),
    "idle.max": (
        "{connection}",
        "The most idle connections allowed.",
        lambda stats, config: stats.max_size if config.max_idle is None else config.max_idle,
    ),
    "pending_requests": ("{request}", "Borrowers now waiting.", lambda stats, _: stats.waiting),
}
_HISTOGRAMS = {
    "wait_time": "Time from asking for a connection to getting it.",
    "use_time": "Time for which a connection was held.",
    "create_time": "Time taken to make a connection.",
}


def instrument(pool: Pool[Any], meter_provider: MeterProvider | None = None) -> Instrumentation:
    """Report on `pool` to `meter_provider`, or to the global one, even if that is set later."""
    current = metrics.get_meter_provider()
    provider = meter_provider or current
    with _lock:
        if provider not in _rosters:
            _rosters[provider] = _global_roster() if provider is current else _start(provider)
    return _rosters[provider].add(pool)


@functools.cache
def _global_roster() -> Roster:
    # A placeholder hands its instruments to the real provider, which ignores a second set.
    return _start(metrics.get_meter_provider())


def _start(provider: MeterProvider) -> Roster:
    """Make a provider's instruments, which serve all its pools."""
    meter = provider.get_meter("asyncpool")
    histograms = [
        meter.create_histogram(
            _PREFIX + name, "s", text, explicit_bucket_boundaries_advisory=BUCKETS
        )
        for name, text in _HISTOGRAMS.items()
    ]
    roster = Roster(lambda name: _Timings(name, *histograms))

    def observe(read: _Reading, _: CallbackOptions) -> Iterator[Observation]:
        for stats, config in roster.snapshots():
            yield Observation(read(stats, config), {_POOL_NAME: stats.name})

    def count(_: CallbackOptions) -> list[Observation]:
        return [
            Observation(value, {_POOL_NAME: stats.name, _STATE: state})
            for stats, _config in roster.snapshots()
            # One that is being pinged or reset is not lent, and so counts as idle.
            for state, value in (("used", stats.in_use), ("idle", stats.size - stats.in_use))
        ]

    meter.create_observable_up_down_counter(
        f"{_PREFIX}count", [count], "{connection}", "Connections, by state."
    )
    for name, (unit, text, read) in _LEVELS.items():
        callback = functools.partial(observe, read)
        meter.create_observable_up_down_counter(_PREFIX + name, [callback], unit, text)
    timeouts = functools.partial(observe, lambda stats, _: stats.timeouts)
    meter.create_observable_counter(
        f"{_PREFIX}timeouts", [timeouts], "{timeout}", "Requests that timed out."
    )
    return roster


class _Timings(Listener):
    def __init__(self, name: str, wait: Histogram, use: Histogram, create: Histogram) -> None:
        self._attributes = {_POOL_NAME: name}
        self._wait, self._use, self._create = wait, use, create

    def on_acquire(self, waited: float) -> None:
        self._wait.record(waited, self._attributes)

    def on_release(self, held: float) -> None:
        self._use.record(held, self._attributes)

    def on_connect(self, took: float) -> None:
        self._create.record(took, self._attributes)


_rosters: weakref.WeakKeyDictionary[MeterProvider, Roster] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
