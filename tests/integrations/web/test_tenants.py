"""Both frameworks on a group, with a pool that is chosen for each request."""

import contextlib
import sqlite3
from typing import Annotated, Any

import httpx
import pytest
from aiohttp import test_utils, web
from fastapi import Depends, FastAPI, Header, HTTPException, Response

from asyncpool import ConfigError, PoolGroup
from asyncpool.integrations import aiohttp as on_aiohttp
from asyncpool.integrations.fastapi import connection, health_router, lifespan, transaction

TENANTS = ("a", "b", "c")


@pytest.fixture
def group(tmp_path):
    for tenant in TENANTS:
        with contextlib.closing(sqlite3.connect(tmp_path / tenant)) as conn:
            conn.execute("create table notes (status)")
    return PoolGroup(lambda tenant: f"sqlite:///{tmp_path}/{tenant}", max_total=1)


@contextlib.asynccontextmanager
async def fastapi_service(group):
    def tenant_pool(x_tenant: Annotated[str, Header()]):  # FastAPI runs this in a thread
        if x_tenant not in TENANTS:
            raise HTTPException(404)
        return group[x_tenant]

    app = FastAPI(lifespan=lifespan(group))
    app.include_router(health_router(group))

    @app.post("/{status}")
    async def write(
        status: int,
        first: Annotated[Any, connection(tenant_pool)],
        second: Annotated[Any, transaction(Depends(tenant_pool))],
    ):
        assert first is second
        await first.execute("insert into notes values (?)", [status])
        return Response(status_code=status)

    async with app.router.lifespan_context(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as c:
            yield c


@contextlib.asynccontextmanager
async def aiohttp_service(group):
    async def write(request):
        tenant, status = request.headers["x-tenant"], int(request.match_info["status"])
        if tenant not in TENANTS:
            raise web.HTTPNotFound
        pool = request.app[on_aiohttp.GROUP][tenant]
        conn = await on_aiohttp.transaction(request, pool)
        assert conn is await on_aiohttp.connection(request, group[tenant])
        with pytest.raises(ConfigError, match=r"group\[tenant\]"):
            await on_aiohttp.connection(request)
        await conn.execute("insert into notes values (?)", [status])
        return web.Response(status=status)

    app = web.Application()
    on_aiohttp.setup(app, group, health_path="/health")
    app.router.add_post("/{status}", write)
    async with test_utils.TestServer(app) as server:
        async with httpx.AsyncClient(base_url=str(server.make_url("")), trust_env=False) as client:
            yield client


@pytest.mark.parametrize("service", [fastapi_service, aiohttp_service])
async def test_each_request_commits_in_its_tenants_database(group, service):
    for round in (1, 2):  # as when each test starts the app
        async with service(group) as client:

            async def post(tenant, status):
                return (await client.post(f"/{status}", headers={"x-tenant": tenant})).status_code

            sent = [("a", 200), ("b", 201), ("c", 409), ("a", 400), ("nobody", 200)]
            assert [await post(*request) for request in sent] == [200, 201, 409, 400, 404]
            saved = [await group[t].fetchval("select total(status) from notes") for t in TENANTS]
            assert saved == [200 * round, 201 * round, 0]

            impatient = group["b"]
            impatient.reconfigure(acquire_timeout=0.01)
            async with group["a"].acquire():
                assert await post("b", 200) == 503
                assert (await client.get("/health")).status_code == 200
        assert group.is_closed and group.stats().size == 0


def test_fastapi_refuses_a_group_in_place_of_a_pool(group):
    with pytest.raises(ConfigError, match=r"a dependency that returns one.*got a PoolGroup"):
        transaction(group)
