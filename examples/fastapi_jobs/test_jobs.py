"""In this folder: `DATABASE_URL=postgresql://... python -m pytest`, on a database of its own.

It needs pytest-asyncio and httpx. Notifications need real commits, so nothing is rolled back.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator

import httpx
import pytest
import pytest_asyncio
from jobs import FREE_CREDITS, app, pool

pytestmark = pytest.mark.asyncio

LEADER = "select pid from pg_locks join pg_database d on d.oid = database"
LEADER += " where locktype = 'advisory' and datname = current_database()"


@pytest_asyncio.fixture
async def client() -> AsyncIterator[httpx.AsyncClient]:
    transport, headers = httpx.ASGITransport(app), {"X-Tenant": str(uuid.uuid4())}
    async with app.router.lifespan_context(app):
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            client.headers.update(headers)
            yield client


async def run_job(client: httpx.AsyncClient, text: str) -> tuple[str, str]:
    path = f"/jobs/{(await client.post('/jobs', params={'text': text})).json()['id']}"
    async with asyncio.timeout(30):
        while (result := (await client.get(path)).json()["result"]) is None:
            await asyncio.sleep(0.01)
    return path, result


async def leader() -> int:
    async with asyncio.timeout(30):
        while (pid := await pool.fetchval(LEADER)) is None:
            await asyncio.sleep(0.01)
    return int(pid)


async def test_a_job_is_run_and_shown_to_its_tenant_alone(client: httpx.AsyncClient) -> None:
    path, result = await run_job(client, "tea")
    assert result == "TEA"
    assert (await client.get(path, headers={"X-Tenant": "other"})).status_code == 404


async def test_credits_are_never_overspent(client: httpx.AsyncClient) -> None:
    requests = (client.post("/jobs", params={"text": "tea"}) for _ in range(FREE_CREDITS + 5))
    statuses = sorted(answer.status_code for answer in await asyncio.gather(*requests))
    assert statuses == [201] * FREE_CREDITS + [402] * 5


async def test_the_worker_and_the_leader_outlive_their_sessions(client: httpx.AsyncClient) -> None:
    first = await leader()
    await run_job(client, "before")
    async with pool.acquire() as conn:
        await conn.execute(
            "select pg_terminate_backend(pid) from pg_stat_activity"
            " where datname = current_database() and pid <> pg_backend_pid()"
        )
        while await conn.fetchval(LEADER) in (first, None):
            await asyncio.sleep(0.01)
    assert (await run_job(client, "after"))[1] == "AFTER"
