"""The rest of the pool, with replicas: its controls, its reports and the integrations."""

import asyncio
import re
import subprocess
import sys
from typing import Annotated, Any

import httpx
import pytest
from aiohttp import test_utils, web
from fastapi import FastAPI
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry

import asyncpool
from asyncpool.cli.check import check
from asyncpool.integrations import aiohttp as on_aiohttp
from asyncpool.integrations import fastapi as on_fastapi
from asyncpool.integrations import opentelemetry, prometheus
from asyncpool.testing import rollback
from tests.drivers.replicas.cluster import COUNT, PORT, in_transaction, paused, reads_reach, url_of
from tests.integrations.web.process import ROOT
from tests.rig import eventually


def backends(cluster):
    return {pid for server in (cluster.primary, *cluster.standbys) for pid in server.backends()}


async def test_the_controls_reach_the_replicas(cluster, driver):
    tasks = asyncio.all_tasks()
    pool = cluster.pool(driver, acquire_timeout=5)
    with pytest.raises(asyncpool.PoolClosed):
        await in_transaction(pool, PORT)
    async with pool:
        await reads_reach(pool, *cluster.ports)
        old = backends(cluster)
        pool.reconfigure(settings={"application_name": "changed"}, max_size=3)
        await reads_reach(pool, *cluster.ports)
        assert await pool.reader().fetchval("show application_name") == "changed"
        await eventually(lambda: not old & backends(cluster))

        pool.suspend()
        read = asyncio.create_task(pool.reader(max_lag=60).fetchval("select 1"))
        await eventually(lambda: pool.stats().waiting)
        pool.resume()
        assert await read == 1

        async with pool.transaction(readonly=True, max_lag=60, label="report"):
            [holder] = pool.holders()
            assert (holder.label, holder.borrowed_at[:12]) == ("report", "test_pool.py")
            closing = asyncio.create_task(pool.close())
            await eventually(lambda: pool.is_closed)
            await asyncio.sleep(0.05)  # the commit would fail if this took its connection
        await closing
    assert asyncio.all_tasks() == tasks
    await eventually(lambda: not backends(cluster))

    reads = pool.stats().replicas[0].reads
    await pool.open()
    await reads_reach(pool, *cluster.ports)
    assert pool.stats().replicas[0].reads > reads
    pool.terminate()
    await eventually(lambda: not backends(cluster))
    with pytest.raises(asyncpool.PoolClosed):
        await pool.reader().fetchval(PORT)


FORKS = """
import asyncio, os, sys, asyncpool
pool = asyncpool.create_pool(sys.argv[1], replicas=sys.argv[2], max_size=1)

async def read():
    while not await pool.reader().fetchval("select pg_is_in_recovery()"):
        await asyncio.sleep(0.01)

async def main():
    await pool.open()
    await read()
    if not os.fork():
        asyncio.run(read())
        os._exit(0)
    assert os.wait()[1] == 0
    await read()
    assert pool.stats().replicas[0].pool.bad_connections == 0

asyncio.run(main())  # which must close the pool
"""


def test_a_forked_child_and_a_pool_that_is_left_open(cluster):
    urls = [url_of(cluster.primary), url_of(cluster.standbys[0])]
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", FORKS, *urls]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr


async def test_inside_rollback_reads_see_its_uncommitted_rows(cluster):
    async with cluster.pool("asyncpg") as pool:
        async with rollback(pool):
            await pool.execute("update ledger set n = -1")
            assert await pool.reader(max_lag=60).fetchval(COUNT) == -1
            assert await in_transaction(pool, COUNT, max_lag=60) == -1
        await reads_reach(pool, *cluster.ports)


async def test_the_exporters(cluster):
    registry, reader = CollectorRegistry(), InMemoryMetricReader()
    async with cluster.pool("asyncpg", name="shop") as pool:
        prometheus.instrument(pool, registry)
        opentelemetry.instrument(pool, MeterProvider([reader]))
        await reads_reach(pool, *cluster.ports)
        stats, labels = pool.stats(), {"pool": "shop/replica-2"}
        total = stats.primary_reads + sum(each.reads for each in stats.replicas)
        assert stats.replicas[1].share == stats.replicas[1].reads / total
        expected = {
            "reads_total": stats.replicas[1].reads,
            "replica_ready": 1,
            "max_connections": 2,
        }
        for name, value in expected.items():
            assert registry.get_sample_value(f"asyncpool_{name}", labels) == value
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        points = {metric.name: len(metric.data.data_points) for metric in scope.metrics}
        assert (points["asyncpool.reads"], points["asyncpool.replica.lag"]) == (3, 2)


async def test_check(cluster):
    urls = [f"{url_of(standby)}?min_idle=2" for standby in cluster.standbys]
    with paused(cluster.standbys[1]):
        cluster.commit()
        report = await check(url_of(cluster.primary), 30, [*urls, url_of(cluster.primary)])
    assert re.fullmatch(r"ready, [\d.]+ s behind, \d+% of reads", report["replica 1"])
    assert re.fullmatch(r"ready \(.*paused\), [\d.]+ s behind, 0% of reads", report["replica 2"])
    assert report["replica 3"] == "untrusted (it is the primary itself), 0% of reads"
    assert report["connections"].endswith("each pool takes up to 11")


async def test_fastapi(cluster):
    pool = cluster.pool("asyncpg")
    app = FastAPI(lifespan=on_fastapi.lifespan(pool))

    @app.get("/port")
    async def port(conn: Annotated[Any, on_fastapi.transaction(pool, readonly=True, max_lag=60)]):
        [holder] = pool.holders()
        assert holder.label == "GET /port"
        return await conn.fetchval(PORT)

    async def count(conn):
        yield str(await conn.fetchval(COUNT))

    @app.get("/stream")
    async def stream(_: Annotated[Any, on_fastapi.transaction(pool, readonly=True, max_lag=60)]):
        return on_fastapi.PooledStream(pool, count)

    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t")
    async with app.router.lifespan_context(app), client:
        await reads_reach(pool, *cluster.ports)
        with paused(*cluster.standbys):
            n = cluster.commit()

            async def is_on_a_standby():
                return (await client.get("/port")).json() in cluster.ports

            await eventually(is_on_a_standby)
            assert (await client.get("/stream")).json() == n
        assert not pool.holders()


async def test_aiohttp(cluster):
    async def port(request):
        conn = await on_aiohttp.transaction(request, readonly=True)
        assert await on_aiohttp.connection(request) is conn
        return web.json_response(await conn.fetchval(PORT), status=int(request.query["status"]))

    app, pool = web.Application(), cluster.pool("asyncpg")
    on_aiohttp.setup(app, pool)
    app.router.add_get("/", port)
    async with test_utils.TestClient(test_utils.TestServer(app)) as client:

        async def is_on_a_standby(status):
            return await (await client.get(f"/?status={status}")).json() in cluster.ports

        await eventually(lambda: is_on_a_standby(200))
        await eventually(lambda: is_on_a_standby(404))
        assert not pool.holders()
