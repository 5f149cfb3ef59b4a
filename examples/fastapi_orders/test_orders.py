"""In this folder: `python -m pytest`. It needs pytest-asyncio and httpx."""

import asyncio
from collections.abc import AsyncIterator

import httpx
import pytest
import pytest_asyncio
from orders import app, pool

from asyncpool.testing import rollback

pytestmark = pytest.mark.asyncio


@pytest_asyncio.fixture
async def client() -> AsyncIterator[httpx.AsyncClient]:
    transport = httpx.ASGITransport(app)
    async with app.router.lifespan_context(app), rollback(pool):
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            yield client


async def test_an_order_is_saved(client: httpx.AsyncClient) -> None:
    created = await client.post("/orders", json={"item": "tea", "units": 2})
    assert created.status_code == 201
    found = await client.get(f"/orders/{created.json()['id']}")
    assert found.json() == {"item": "tea", "units": 2}
    assert (await client.get("/orders")).json() == {"id": 1, "item": "tea", "units": 2}


async def test_stock_is_never_oversold(client: httpx.AsyncClient) -> None:
    orders = (client.post("/orders", json={"item": "tea", "units": 1}) for _ in range(15))
    statuses = sorted(answer.status_code for answer in await asyncio.gather(*orders))
    assert statuses == [201] * 10 + [409] * 5
    assert await pool.fetchval("select count(*) from orders") == 10
