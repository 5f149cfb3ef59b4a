"""What each metrics exporter adds to a lease. The difference in client CPU is its cost."""

import contextlib

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

from asyncpool.integrations import opentelemetry, prometheus

from . import pools
from .loads import closed_loop
from .scenario import ASYNCPOOL, Scenario, using

_INSTRUMENTERS = {
    ASYNCPOOL: lambda pool: None,
    "asyncpool, with Prometheus": lambda pool: prometheus.instrument(pool, CollectorRegistry()),
    "asyncpool, with OpenTelemetry": lambda pool: opentelemetry.instrument(
        pool, MeterProvider([InMemoryMetricReader()])
    ),
}


@contextlib.asynccontextmanager
async def _open(url, instrument):
    async with pools.open_null_asyncpool() as pool:
        instrument(pool)
        await pools.fill(pool.acquire, pools.SIZE)
        yield pool


async def _borrow(pool):
    async with pool.acquire():
        pass


SCENARIOS = [
    Scenario(
        "lease",
        "Acquire and release with no database",
        contenders={
            name: using(_open, _borrow, instrument=instrument)
            for name, instrument in _INSTRUMENTERS.items()
        },
        load=closed_loop(tasks=1),
        figures=["client_cpu"],
    )
]
