"""Choosing among several hosts, on both drivers."""

import asyncio
import gc
import itertools
import sys
from urllib.parse import quote

import asyncpg
import psycopg
import pytest

from asyncpool.drivers.asyncpg.connect import ConnectionFactory
from asyncpool.drivers.postgres import hosts
from tests.rig import Postgres, eventually

PORT = "select inet_server_port()"


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Keeps a loaded machine from making the preferred host too slow."""
    monkeypatch.setattr(hosts, "_ATTEMPT_DELAY", 30)
    monkeypatch.setattr(hosts, "_PRIMARY_ATTEMPT_DELAY", 30)


@pytest.fixture
def short_delay(monkeypatch):
    monkeypatch.setattr(hosts, "_ATTEMPT_DELAY", 0.02)
    monkeypatch.setattr(hosts, "_PRIMARY_ATTEMPT_DELAY", 0.02)


def url_of(*servers, target="any", user="postgres"):
    listed = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://{user}@{listed}/postgres?target_session_attrs={target}"


@pytest.mark.parametrize(
    ("order", "target"),
    [
        ("primary standby", "any"),
        ("down standby primary", "any"),
        ("standby primary", "read-write"),
        ("standby primary", "primary"),
        ("primary standby", "standby"),
        ("primary standby", "read-only"),
        ("primary standby", "prefer-standby"),
        ("down primary", "prefer-standby"),
    ],
)
async def test_the_host_is_libpqs(client, primary, standby, down, one_at_a_time, order, target):
    servers = {"primary": primary, "standby": standby, "down": down}
    url = url_of(*map(servers.get, order.split()), target=target)
    libpq = psycopg.pq.PGconn.connect(url.encode())
    expected = int(libpq.port)
    libpq.finish()
    assert await client.ask(url, PORT) == expected
    await eventually(lambda: not primary.backends() and not standby.backends())


@pytest.mark.parametrize("target", ["any", "read-write", "prefer-standby"])
async def test_a_silent_host_is_passed_over_and_hung_up_on(
    client, primary, silent, short_delay, target
):
    tasks = asyncio.all_tasks()
    assert await client.ask(url_of(silent, primary, target=target), PORT) == primary.port
    await eventually(lambda: asyncio.all_tasks() == tasks)
    silent.restore()
    await eventually(lambda: not silent.connections)


async def test_a_slow_host_can_still_win(client, primary, silent, relay, short_delay):
    other = relay(primary.url)
    other.black_hole()
    asking = asyncio.create_task(client.ask(url_of(silent, other), PORT))
    await eventually(lambda: other.connections)
    silent.restore()
    assert await asking == primary.port


async def test_a_server_that_takes_no_connections_yet_is_passed_over(client, primary):
    cold = Postgres(standby_of=primary, hot_standby="off")
    cold._is_ready = lambda: "entering standby mode" in cold.log()
    with cold:
        assert await client.ask(url_of(cold, primary), PORT) == primary.port


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
async def test_an_eager_task_factory(client, primary):
    loop = asyncio.get_running_loop()
    loop.set_task_factory(
        lambda loop, work, **options: asyncio.Task(
            work, loop=loop, **options | {"eager_start": True}
        )
    )
    try:
        url = f"postgresql://postgres@/postgres?host=/nowhere,127.0.0.1&port={primary.port}"
        assert await client.ask(url, PORT) == primary.port
    finally:
        loop.set_task_factory(None)


@pytest.mark.parametrize(("target", "attempts"), [("read-write", 1), ("any", 2)])
async def test_only_a_primary_is_remembered(
    client, primary, relay, one_at_a_time, target, attempts
):
    first = relay(primary.url)
    first.refuse()
    factory = client.factory(url_of(first, primary, target=target) + "&sslmode=disable")
    for _ in range(2):
        assert await client.ask(factory, PORT) == primary.port
    assert first.attempts == attempts


async def test_load_balancing_reaches_every_host(client, primary, standby):
    factory = client.factory(url_of(primary, standby) + "&load_balance_hosts=random")
    seen = set()

    async def has_seen_both():
        seen.add(await client.ask(factory, PORT))
        return len(seen) == 2

    await eventually(has_seen_both, timeout=60)


async def test_a_refusal_does_not_divert_to_a_standby(
    client, primary, secure, standby, one_at_a_time
):
    url = url_of(secure, standby, user=f"app:{quote(primary.password, safe='')}")
    with pytest.raises((asyncpg.PostgresError, psycopg.OperationalError), match='role "app"'):
        await client.ask(url, PORT)
    assert await client.ask(url, PORT, target_session_attrs="standby") == standby.port


async def test_the_most_telling_error_is_raised(ask, primary, standby, down):
    with pytest.raises(asyncpg.TargetServerAttributeNotMatched) as caught:
        await ask(url_of(down, standby, down, target="read-write"), PORT)
    assert f"127.0.0.1:{down.port}: ConnectionRefusedError" in caught.value.__notes__[0]
    with pytest.raises(asyncpg.InvalidPasswordError):
        await ask(url_of(down, primary, down, target="read-write", user="app:wrong"), PORT)


@pytest.mark.parametrize("count", [1, 2])
async def test_a_timeout_names_the_host(client, silent, count):
    kind = TimeoutError if client.name == "asyncpg" else psycopg.errors.ConnectionTimeout
    with pytest.raises(kind, match=rf":{silent.port} did not answer in 0\.05 s"):
        await client.factory(url_of(*[silent] * count)).connect({}, 0.05)


@pytest.mark.parametrize("repeatedly", [False, True])
async def test_cancelling_at_any_step_leaks_nothing(primary, monkeypatch, repeatedly):
    # Connections are made beforehand, so that the steps do not depend on the network's timing.
    monkeypatch.setattr(hosts, "_ATTEMPT_DELAY", 0)
    tasks = asyncio.all_tasks()
    given_out = []

    async def connect(port, **_):
        for _ in range({1: 11, 2: 8, 3: 1000}[port]):
            await asyncio.sleep(0)
        given_out.append(spares.pop(port))
        return given_out[-1]

    factory = ConnectionFactory("postgresql://a:1,b:2,c:3", connect=connect)
    spares = {}
    for steps in itertools.count():
        for port in (1, 2):
            spares[port] = spares.get(port) or await asyncpg.connect(primary.url)
        connecting = asyncio.create_task(factory.connect({}, None))
        for _ in range(steps):
            await asyncio.sleep(0)
        while connecting.cancel() and repeatedly:
            await asyncio.sleep(0)
        await asyncio.wait([connecting])
        await eventually(lambda: asyncio.all_tasks() == tasks)
        await asyncio.sleep(0)
        still_open = [conn for conn in given_out if not conn.is_closed()]
        if not connecting.cancelled():
            break
        assert not still_open
    assert steps > 8
    assert still_open == [connecting.result()]
    for conn in (*still_open, *spares.values()):
        await conn.close()


async def test_a_primary_that_is_read_only_by_default(client, primary, secure, one_at_a_time):
    primary.create_role("reader")
    secure.create_role("reader")
    secure.sql("alter role reader set default_transaction_read_only = on")
    for target, wrong, right in ("read-write", secure, primary), ("read-only", primary, secure):
        url = url_of(wrong, right, target=target, user="reader")
        assert await client.ask(url, PORT) == right.port


@pytest.mark.parametrize("turns", range(4))
async def test_an_answer_to_a_cancelled_tls_request_logs_nothing(ask, loop_errors, turns):
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    async with server:
        url = f"postgresql://app@127.0.0.1:{server.sockets[0].getsockname()[1]}"
        connecting = asyncio.create_task(ask(url, PORT))
        reader, writer = await accepted.get()
        await reader.readexactly(8)
        connecting.cancel()
        for _ in range(turns):
            await asyncio.sleep(0)
        writer.write(b"N")
        await asyncio.wait([connecting])
        writer.close()
    assert loop_errors == []


async def test_cancelling_at_any_step_on_a_unix_socket_logs_nothing(ask, primary, loop_errors):
    url = f"postgresql://postgres@/postgres?host={primary.folder}&port={primary.port}"
    for turns in range(12):
        connecting = asyncio.create_task(ask(url, "select pg_sleep(0.1)"))
        for _ in range(turns):
            await asyncio.sleep(0)
        connecting.cancel()
        await asyncio.wait([connecting])
    await eventually(lambda: not primary.backends())
    await asyncio.sleep(hosts._CANCEL_TIMEOUT)  # until then, a timer refers to each attempt
    gc.collect()
    assert loop_errors == []
