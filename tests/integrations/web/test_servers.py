"""Both integrations in real server processes."""

import asyncio
import contextlib
import random
import signal

import aiohttp
import pytest

from tests.integrations.web.process import is_listening, server_process
from tests.integrations.web.shop import saved
from tests.rig import eventually, free_port

UVICORN = ["-m", "uvicorn", "--no-access-log", "--factory"]
SERVICES = "tests.integrations.web.services"
SERVERS = {
    "uvicorn": [*UVICORN, f"{SERVICES}:fastapi_app", "--port"],
    "middleware": [*UVICORN, f"{SERVICES}:fastapi_app_with_middleware", "--port"],
    "workers": [*UVICORN, f"{SERVICES}:fastapi_app", "--workers=2", "--port"],
    "aiohttp": ["-m", SERVICES],
    "cancelling": ["-m", "tests.integrations.web.services", "--cancel"],
}


@contextlib.asynccontextmanager
async def running(server, url, **variables):
    port = free_port()
    variables |= {"DATABASE_URL": url, "ASYNCPOOL_MAX_SIZE": "3"}
    async with server_process([*SERVERS[server], str(port)], port, **variables) as process:
        process.port = port
        one_use = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=one_use) as client:
            yield process, client


async def ask(client, method, path, **query):
    async with client.request(method, path, params=query) as answer:
        return answer.status, await answer.text()


async def has_busy(client, count):
    return await ask(client, "GET", "/state") in [
        (200, f'{{"busy":{gap}{count},{gap}"dropped":{gap}0}}') for gap in ("", " ")
    ]


@pytest.mark.parametrize(
    ("server", "url"),
    [
        ("uvicorn", "postgres"),
        ("middleware", "sqlite"),
        ("aiohttp", "sqlite"),
        ("cancelling", "postgres"),
    ],
    indirect=["url"],
)
async def test_clients_that_disconnect_and_then_sigterm(server, url, pool, tmp_path):
    chance, confirmed = random.Random(0), set()

    async def visit(n):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(chance.uniform(0, 0.15) if n % 4 else None):
                status, _ = await ask(client, "POST", "/stream" if n % 4 == 1 else f"/orders/{n}")
                assert status == 201
                confirmed.add(n)

    async def has_stopped_listening():
        return not await is_listening(process.port)

    async with pool, running(server, url) as (process, client):
        async with client.post("/stream") as stream:
            assert await stream.content.readline() == b"1\n"
            assert await has_busy(client, 1)
        for batch in range(4):
            await asyncio.gather(*map(visit, range(batch * 32, batch * 32 + 32)))
        await eventually(lambda: has_busy(client, 0))
        assert len(confirmed) >= 32 and confirmed <= set(await saved(pool))

        gate = tmp_path / "gate"
        last = asyncio.create_task(ask(client, "POST", "/orders/1000", wait_for=str(gate)))
        await eventually(lambda: has_busy(client, 1))
        process.terminate()
        await eventually(has_stopped_listening, interval=0.05)
        gate.touch()
        assert (await last)[0] == 201 and 1000 in await saved(pool)
        assert await asyncio.to_thread(process.wait, 60) in (0, -signal.SIGTERM)
        assert "Traceback" not in process.output() and "Warning" not in process.output()


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
@pytest.mark.parametrize("server", ["uvicorn", "aiohttp"])
async def test_starting_before_the_database(server, url, relay):
    async def is_healthy():
        return (await ask(client, "GET", "/health"))[0] == 200

    link = relay(url)
    link.stop_listening()
    options = {"ASYNCPOOL_OPEN_TIMEOUT": "none", "ASYNCPOOL_ACQUIRE_TIMEOUT": "1"}
    async with running(server, link.url, **options) as (process, client):
        answers = await asyncio.gather(
            ask(client, "GET", "/health"), ask(client, "POST", "/orders/1")
        )
        assert [status for status, _ in answers] == [503, 503]
        assert "unreachable" in answers[0][1] and "connect" not in str(answers).lower()
        assert "last connect error" in process.output()
        link.restore()
        await eventually(is_healthy, interval=0.05)
        assert (await ask(client, "POST", "/orders/1"))[0] == 201


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_several_workers(url, pool):
    workers, sent = set(), []

    async def both_have_served():
        sent.extend(batch := range(len(sent), len(sent) + 16))
        answers = await asyncio.gather(*(ask(client, "POST", f"/orders/{n}") for n in batch))
        assert {status for status, _ in answers} == {201}
        workers.update(body for _, body in answers)
        return len(workers) == 2

    async with pool, running("workers", url) as (process, client):
        await eventually(both_have_served, timeout=60)
        assert await saved(pool) == sent
        process.terminate()
        await asyncio.to_thread(process.wait, 60)
        assert process.output().count("shutdown complete") == 2
