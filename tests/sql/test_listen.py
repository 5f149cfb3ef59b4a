"""`pool.listen`, on the virtual clock."""

import asyncio
import contextlib

import anyio
import pytest

from asyncpool import ConfigError, Notification, PoolClosed, PoolTimeout
from tests.core.fakes import explode, refuse
from tests.core.virtual import full_pool, hold, now, spawn, started, use, virtual
from tests.sql.fakes import SessionConnector, lent, seeded


async def unread(notifications):
    payloads = []
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            async for note in notifications:
                payloads.append(note.payload)
    return payloads


@virtual
async def test_listeners_share_a_connection_until_the_last_leaves():
    pool, connector = await full_pool(SessionConnector(), max_size=2)
    server = connector.server
    async with pool.listen("a", "b", "a") as both:
        async with pool.listen("b", "c") as other:
            for channel in "abc":
                server.notify(channel, channel * 2)
            assert (await unread(both), await unread(other)) == (["aa", "bb"], ["bb", "cc"])
            [holder] = pool.holders()
            assert holder.label == "listen(a, b, c)" and "test_listen.py" in holder.borrowed_at
        assert sorted(channel for _, channel in server.channels) == ["a", "b"]
        assert [note async for note in other] == []
    assert (pool.holders(), server.channels) == ([], {})


@virtual
async def test_a_listener_is_no_leak_is_never_overdue_and_outlives_max_lifetime():
    pool, connector = await full_pool(
        SessionConnector(), max_size=1, max_checkout_time=5, max_lifetime=20
    )
    async with pool.listen("a") as notifications:
        waiter = spawn(use(pool, timeout=None))
        await asyncio.sleep(100)
        connector.server.notify("a", "x")
        assert await unread(notifications) == ["x"]
    await waiter
    assert (pool.stats().leaks, pool.stats().claimed_overdue) == (0, 0)


@pytest.mark.parametrize("fault", ["dead", "silent", "expired", "outage"])
@virtual
async def test_a_gap_is_reported_once_listening_has_resumed(fault):
    pool, connector = await full_pool(SessionConnector(), max_size=1)
    async with pool.listen("a", "b") as notifications:
        if fault == "expired":
            await pool.expire_connections()
        else:
            setattr(lent(pool), "silent" if fault == "silent" else "dead", True)
        if fault == "outage":
            connector.steps["connect"] = refuse
            await asyncio.sleep(100)
            assert await unread(notifications) == []
            del connector.steps["connect"]
        async with asyncio.timeout(5.1):
            first = await anext(notifications)
        connector.server.notify(first.channel, "x")
        await asyncio.sleep(0.01)
        assert first.payload is None
        assert sorted(await unread(notifications), key=bool) == [None, "x"]


@virtual
async def test_only_the_slow_consumer_misses_any():
    pool, connector = await full_pool(SessionConnector())
    async with pool.listen("a", buffer=2) as slow, pool.listen("a") as fast:
        for payload in "1234":
            connector.server.notify("a", payload)
        assert await unread(slow) == ["1", "2", None]
        connector.server.notify("a", "")
        assert await anext(slow) == Notification("a", "")
        assert await unread(fast) == [*"1234", ""]


@virtual
async def test_a_read_that_is_cancelled_loses_nothing():
    pool, connector = await full_pool(SessionConnector())
    async with pool.listen("a") as notifications:
        reader = await started(anext(notifications))
        connector.server.notify("a", "x")
        reader.cancel()
        assert await unread(notifications) == ["x"] and reader.cancelled()


@virtual
async def test_a_refused_channel_fails_only_its_own_block():
    pool, connector = await full_pool(SessionConnector())
    async with pool.listen("a") as notifications:
        connector.once["listen"] = explode
        with pytest.raises(RuntimeError, match="boom"):
            await pool.listen("b").__aenter__()
        connector.server.notify("a", "x")
        assert await unread(notifications) == ["x"]


@virtual
async def test_entering_has_the_acquire_timeout():
    pool, _ = await full_pool(SessionConnector(), max_size=1, acquire_timeout=3)
    await started(hold(pool))
    with pytest.raises(PoolTimeout, match=r"listen\(\) after 3s: all connections are busy"):
        await pool.listen("a").__aenter__()
    await asyncio.sleep(0.01)
    assert pool.stats().waiting == 0


@virtual
async def test_close_does_not_wait():
    pool, connector = await full_pool(SessionConnector())
    async with pool.listen("a") as notifications:
        connector.server.notify("a", "x")
        began = now()
        await pool.close()
        assert now() == began
        assert (await anext(notifications)).payload == "x"
        with pytest.raises(PoolClosed):
            await anext(notifications)


@virtual
async def test_bad_input():
    pool, _ = await full_pool(SessionConnector())
    for channels in [(), ("",), (["a"],), ("a\0",), ("é" * 32,)]:
        with pytest.raises(ConfigError, match="channel"):
            await pool.listen(*channels).__aenter__()
    with pytest.raises(ConfigError, match="buffer"):
        await pool.listen("a", buffer=0).__aenter__()
    with pytest.raises(ConfigError, match="needs PostgreSQL"):
        await (await full_pool())[0].listen("a").__aenter__()


@pytest.mark.parametrize("seed", range(30))
@virtual
async def test_nothing_is_ever_missed_without_a_word(seed):
    with seeded(seed) as chance:
        pool, connector = await full_pool(SessionConnector(), max_size=2)
        sent, checked = dict.fromkeys("ab", 0), []

        def delay():
            return asyncio.sleep(chance.choice([0, 0, 0.002, 0.05]))

        async def consume(channel):
            async with pool.listen(channel, buffer=3) as notifications:
                seen = caught_up = sent[channel]
                with contextlib.suppress(TimeoutError):
                    while True:
                        async with asyncio.timeout(30):
                            note = await anext(notifications)
                        if note.payload is None:
                            caught_up = sent[channel]
                        else:
                            assert int(note.payload) <= max(seen, caught_up) + 1
                            seen = int(note.payload)
                        await delay()
                checked.append(max(seen, caught_up) == sent[channel])

        connector.steps = dict.fromkeys(["listen", "ping", "connect"], delay)
        tasks = []
        for _ in range(200):
            channel, event = chance.choice("ab"), chance.random()
            if event < 0.1 or not tasks:
                tasks.append(spawn(consume(channel)))
            elif event < 0.15:
                chance.choice(tasks).cancel()
            elif event < 0.18 and connector.live:
                setattr(chance.choice(connector.live), chance.choice(["dead"] * 5 + ["silent"]), 1)
            else:
                sent[channel] += 1
                connector.server.notify(channel, str(sent[channel]))
            await delay()
        await asyncio.wait(tasks)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert checked and all(checked)
    assert pool.holders() == []


@virtual
async def test_a_reader_in_another_task_ends_though_leaving_is_cancelled():
    pool, _ = await full_pool(SessionConnector())
    with anyio.move_on_after(1):
        async with pool.listen("jobs") as notifications:
            reader = await started(anext(notifications, "ended"))
            await asyncio.sleep(60)
    assert await reader == "ended"


@virtual
async def test_a_pool_that_is_always_full_does_not_keep_a_listener_out():
    pool, _ = await full_pool(SessionConnector(), max_size=1, max_waiters=1)

    async def keep_busy():
        while True:
            await hold(pool, 0.1)

    for _ in range(2):
        await started(keep_busy())
    began = now()
    async with pool.listen("jobs"):
        assert now() - began < 0.2
