"""The Prometheus and OpenTelemetry exporters, read back through the official libraries."""

import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from importlib.metadata import version

import pytest
from opentelemetry.sdk import metrics as sdk
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from packaging.version import Version
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import asyncpool
from asyncpool.integrations import opentelemetry, prometheus
from tests.rig import eventually

POOL_NAME, STATE = "db.client.connection.pool.name", "db.client.connection.state"
# The kind and unit of each instrument in the conventions.
CONVENTIONS = {
    **dict.fromkeys(["count", "limit", "idle.min", "idle.max"], ("level", "{connection}")),
    **dict.fromkeys(["wait_time", "use_time", "create_time"], ("histogram", "s")),
    "pending_requests": ("level", "{request}"),
    "timeouts": ("counter", "{timeout}"),
}
CAN_ADVISE_BUCKETS = Version(version("opentelemetry-sdk")) >= Version("1.30")


class Connector(asyncpool.Connector):
    async def connect(self):
        return threading.Event()

    async def close(self, conn):
        pass


def new_pool(name, max_size=2, **options):
    return asyncpool.create_pool(Connector(), name=name, max_size=max_size, **options)


async def borrow(pool, times=1):
    for _ in range(times):
        async with pool.acquire():
            await asyncio.sleep(0)


class Prometheus:
    def __init__(self):
        self.registry = CollectorRegistry()

    def instrument(self, pool):
        return prometheus.instrument(pool, registry=self.registry)

    def samples(self, name):
        families = text_string_to_metric_families(generate_latest(self.registry).decode())
        return [sample for family in families for sample in family.samples if sample.name == name]

    def by_pool(self, name, **labels):
        samples = self.samples(f"asyncpool_{name}")
        return {s.labels["pool"]: s.value for s in samples if labels.items() <= s.labels.items()}

    def max_sizes(self):
        return self.by_pool("max_connections")

    def leases(self):
        return self.by_pool("use_seconds_count")


class OpenTelemetry:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = sdk.MeterProvider([self.reader], shutdown_on_exit=False)

    def instrument(self, pool):
        return opentelemetry.instrument(pool, meter_provider=self.provider)

    def metrics(self):
        data = self.reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        return {metric.name: metric for scope in scopes for metric in scope.metrics}

    def by_pool(self, name, field="value", state=None):
        metric = self.metrics().get(f"db.client.connection.{name}")
        return {
            point.attributes[POOL_NAME]: getattr(point, field)
            for point in (metric.data.data_points if metric else [])
            if point.attributes.get(STATE) == state
        }

    def max_sizes(self):
        return self.by_pool("limit")

    def leases(self):
        return self.by_pool("use_time", "count")


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def exporter(request):
    return request.param()


async def test_several_pools_are_told_apart_by_name(exporter):
    odd = 'a "quoted"\nname\\'
    async with new_pool("orders", 2) as orders, new_pool(odd, 3) as other:
        exporter.instrument(orders)
        exporter.instrument(other)
        await borrow(orders, 4)
        await borrow(other)
        orders.reconfigure(max_size=5)
        assert exporter.max_sizes() == {"orders": 5, odd: 3}
        assert exporter.leases() == {"orders": 4, odd: 1}


async def test_a_group_is_one_label_however_many_tenants_it_has(exporter):
    async with asyncpool.PoolGroup(lambda _: Connector(), max_total=3, name="tenants") as group:
        exporter.instrument(group)
        for tenant in range(50):
            await borrow(group[tenant])
        assert (exporter.max_sizes(), exporter.leases()) == ({"tenants": 3}, {"tenants": 50})


async def test_instrumenting_twice_counts_once_and_can_be_undone(exporter):
    async with new_pool("orders") as pool:
        first = exporter.instrument(pool)
        assert exporter.instrument(pool) is first
        await borrow(pool)
        assert exporter.leases() == {"orders": 1}
        first.uninstrument()
        await borrow(pool)
        assert exporter.max_sizes() == {}
        assert exporter.leases().get("orders", 1) == 1
        exporter.instrument(pool)
        first.uninstrument()
        assert exporter.max_sizes() == {"orders": 2}


async def test_a_name_is_refused_until_its_pool_has_closed(exporter):
    first, second = new_pool("orders", 1), new_pool("orders", 2)
    exporter.instrument(first)
    with pytest.raises(asyncpool.ConfigError, match="another pool named 'orders'"):
        exporter.instrument(second)
    async with first:
        with pytest.raises(asyncpool.ConfigError):
            exporter.instrument(second)
    exporter.instrument(second)
    assert exporter.max_sizes() == {"orders": 2}


async def test_a_dead_pool_is_not_kept_alive(exporter):
    async with new_pool("orders") as pool:
        instrumentation = exporter.instrument(pool)
        await borrow(pool)
    connector = weakref.ref(pool.connector)
    del pool
    await eventually(lambda: gc.collect() >= 0 and connector() is None)
    assert exporter.max_sizes() == {}
    instrumentation.uninstrument()


async def test_scrapes_from_another_thread_while_pools_are_busy(exporter):
    async with new_pool("busy", max_uses=5) as pool:
        exporter.instrument(pool)
        scrapes = asyncio.get_running_loop().run_in_executor(
            None, lambda: [exporter.max_sizes()["busy"] for _ in range(20)]
        )
        leases = 0
        while not (leases and scrapes.done()):
            instrumentation = exporter.instrument(passing := new_pool("passing"))
            await asyncio.gather(*(borrow(pool) for _ in range(5)))
            instrumentation.uninstrument()
            await passing.close()
            leases += 5
        assert await scrapes == [2] * 20
        assert exporter.leases()["busy"] == leases


async def exhaust(pool):
    """Leave one connection held, one borrower waiting, and one timeout behind."""
    held = await pool.acquire()
    with pytest.raises(asyncpool.PoolTimeout):
        await pool.acquire(timeout=0.02)
    waiter = asyncio.create_task(borrow(pool))
    await eventually(lambda: pool.stats().waiting)
    return held, waiter


async def test_prometheus_figures():
    scrape, pool = Prometheus(), new_pool("p", 1)
    scrape.instrument(pool)
    async with pool:
        held, waiter = await exhaust(pool)
        for name in ("waiting", "timeouts_total", "requests_total", "create_seconds_count"):
            assert scrape.by_pool(name) == {"p": 1}, name
        assert scrape.by_pool("connections", state="in_use") == {"p": 1}
        assert scrape.by_pool("connections", state="idle") == {"p": 0}
        pool.evict(held)
        await pool.release(held)
        await waiter
        assert scrape.by_pool("closes_total", reason="evicted") == {"p": 1}
        assert scrape.by_pool("wait_seconds_count") == {"p": 2}
        assert scrape.by_pool("use_seconds_sum")["p"] == pytest.approx(pool.stats().checkout_time)


def test_prometheus_defaults_to_the_global_registry():
    pool = new_pool("global")
    instrumentation = prometheus.instrument(pool)
    assert REGISTRY.get_sample_value("asyncpool_max_connections", {"pool": "global"}) == 2
    instrumentation.uninstrument()
    assert b'pool="global"' not in generate_latest()


async def test_opentelemetry_figures_follow_the_conventions():
    export, pool = OpenTelemetry(), new_pool("p", 1, min_idle=0)
    export.instrument(pool)
    async with pool:
        held, waiter = await exhaust(pool)
        for name in ("pending_requests", "timeouts", "idle.max"):
            assert export.by_pool(name) == {"p": 1}, name
        assert export.by_pool("idle.min") == {"p": 0}
        assert export.by_pool("count", state="used") == {"p": 1}
        assert export.by_pool("count", state="idle") == {"p": 0}
        await pool.release(held)
        await waiter
        assert export.by_pool("use_time", "sum")["p"] == pytest.approx(pool.stats().checkout_time)
        metrics = export.metrics()

    assert metrics.keys() == {f"db.client.connection.{name}" for name in CONVENTIONS}
    for name, (kind, unit) in CONVENTIONS.items():
        ours = metrics[f"db.client.connection.{name}"]
        assert ours.unit == unit
        if kind == "histogram":
            assert (0.0001 in ours.data.data_points[0].explicit_bounds) == CAN_ADVISE_BUCKETS
        else:
            assert ours.data.is_monotonic == (kind == "counter")


def test_opentelemetrys_global_provider_may_be_set_between_two_pools():
    # It can be set only once in a process.
    program = """if True:
        import asyncpool
        from asyncpool.integrations.opentelemetry import instrument
        from opentelemetry.metrics import set_meter_provider
        from opentelemetry.sdk.metrics import MeterProvider, export

        pools = [asyncpool.create_pool("postgresql://", name=name) for name in "abc"]
        provider = MeterProvider([reader := export.InMemoryMetricReader()])
        instrument(pools[0])
        set_meter_provider(provider)
        instrument(pools[1])
        instrument(pools[2], provider)
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        [points] = [m.data.data_points for m in scope.metrics if m.name.endswith(".limit")]
        print(*sorted(name for point in points for name in point.attributes.values()))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "a b c\n"
