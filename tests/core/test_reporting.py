"""Statistics, listeners and the log."""

import asyncio
import contextlib
import dataclasses
import logging

import pytest

from asyncpool import CloseReason, PoolError, PoolTimeout
from tests.core.fakes import FakeConnector, Recorder, refuse, takes
from tests.core.virtual import full_pool, hold, new_pool, settle, started, use, virtual

EVENTS = list(Recorder().seen)


@virtual
async def test_stats_add_up():
    pool, _ = await full_pool(FakeConnector(connect=takes(0.25)), max_size=1, validate_after=None)
    first, second = await started(hold(pool, 2)), await started(hold(pool, 4))
    busy = pool.stats()
    with pytest.raises(PoolTimeout):
        await use(pool, timeout=1)
    await asyncio.gather(first, second)
    assert (busy.size, busy.idle, busy.in_use, busy.waiting, busy.max_size) == (1, 0, 1, 1, 1)
    stats = pool.stats()
    expected = {
        "requests": 2,
        "had_to_wait": 2,
        "timeouts": 1,
        "request_time": 2,
        "average_request_time": 1,
        "wait_time": 3,
        "average_wait_time": 1.5,
        "checkout_time": 6,
        "average_checkout_time": 3,
        "connects": 1,
        "connect_time": 0.25,
    }
    assert {name: getattr(stats, name) for name in expected} == pytest.approx(expected, abs=0.01)


@virtual
async def test_a_snapshot_is_frozen_and_totals_outlast_a_reopen():
    pool, _ = await full_pool(max_size=1)
    before = pool.stats()
    with pytest.raises(dataclasses.FrozenInstanceError):
        before.idle = 5
    await pool.close()
    await pool.open()
    assert (before.connects, before.closes[CloseReason.POOL_CLOSED]) == (1, 0)
    assert (pool.stats().connects, pool.stats().closes[CloseReason.POOL_CLOSED]) == (2, 1)
    assert before.average_wait_time == 0


async def cause_every_event(pool):
    loop = asyncio.get_running_loop()
    pool.connector.once["connect"] = refuse
    await pool.open()
    holder = await started(use(pool, 2))
    with contextlib.suppress(PoolError):
        await use(pool, timeout=1)
    await asyncio.wait([holder])
    await settle()
    loop.now += 3
    await asyncio.sleep(0.01)
    loop.wall_offset += 60
    with contextlib.suppress(PoolError):
        await hold(pool, 0.1)
    await asyncio.sleep(1)


def eventful_pool(listener):
    pool = new_pool(max_size=1, open_timeout=None, leak_threshold=1, max_uses=1)
    pool.add_listener(listener)
    return pool


@virtual
async def test_a_listener_hears_every_event_until_it_is_removed():
    recorder = Recorder()
    pool = eventful_pool(recorder)
    await cause_every_event(pool)
    seen = recorder.seen
    assert all(seen.values())
    assert 0.18 <= seen["on_acquire"][0] <= 0.31
    assert seen["on_release"] == pytest.approx([2, 0.1])
    assert seen["on_close"] == [CloseReason.MAX_USES] * 2
    assert isinstance(seen["on_acquire_error"][0], PoolTimeout)
    assert isinstance(seen["on_connect_error"][0], ConnectionRefusedError)
    assert seen["on_leak"][0].held_for == pytest.approx(1, abs=0.02)
    assert 2.5 <= seen["on_loop_stall"][0] <= 3.01
    assert seen["on_clock_jump"] == pytest.approx([60])
    assert pool.stats().loop_stalls == pool.stats().connect_failures == 1
    pool.remove_listener(recorder)
    await use(pool)
    assert len(seen["on_acquire"]) == 2


@virtual
async def test_a_listener_added_later_hears_of_leases_that_call_nothing():
    pool, _ = await full_pool()
    pool.add_listener(recorder := Recorder())
    await hold(pool, 1)
    assert recorder.seen["on_acquire"] + recorder.seen["on_release"] == pytest.approx([0, 1])


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
@virtual
async def test_a_listener_that_raises_harms_nothing(error, caplog):
    def fail(_):
        raise error

    pool = eventful_pool(Recorder(**dict.fromkeys(EVENTS, fail)))
    pool.add_listener(bystander := Recorder())
    await cause_every_event(pool)
    assert all(bystander.seen.values())
    assert (pool.stats().requests, pool.stats().idle) == (2, 1)
    assert "listener Recorder.on_acquire raised" in caplog.text


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("call", ["terminate", "holders", "resize", "retarget"])
@virtual
async def test_a_listener_may_call_back_into_the_pool(event, call, caplog):
    calls = {
        "terminate": lambda _: pool.terminate(),
        "holders": lambda _: pool.holders(),
        "resize": lambda _: pool.reconfigure(max_size=1),
        "retarget": lambda _: pool.reconfigure(connect_args={"host": "b"}),
    }
    pool = eventful_pool(recorder := Recorder(**{event: calls[call]}))
    await cause_every_event(pool)
    assert recorder.seen[event]
    assert (pool.stats().in_use, pool.stats().idle) == (0, call != "terminate")
    assert "raised" not in caplog.text


@virtual
async def test_the_log_is_quiet_when_all_is_well(caplog):
    caplog.set_level(logging.INFO, "asyncpool")
    pool, _ = await full_pool(max_lifetime=20, keepalive=5)
    await asyncio.gather(*(use(pool, 1) for _ in range(50)))
    await asyncio.sleep(60)
    await pool.close()
    assert not caplog.records


@virtual
async def test_an_outage_does_not_flood_the_log(caplog):
    caplog.set_level(logging.INFO, "asyncpool")
    pool = await new_pool(FakeConnector(connect=refuse), open_timeout=None, name="100%s")
    waiter = await started(use(pool, timeout=None))
    await asyncio.sleep(59)
    pool.connector.steps.clear()
    await waiter
    *warnings, relief = caplog.messages
    assert len(warnings) == 6
    assert warnings[0] == "100%s: cannot connect, will retry: ConnectionRefusedError: nobody home"
    assert warnings[1].endswith("more like it)")
    assert relief == f"100%s: connected after {pool.stats().connect_failures} failed attempts"
    assert {record.name for record in caplog.records} == {"asyncpool"}
