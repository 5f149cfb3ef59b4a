"""Opening, closing and opening again."""

import asyncio
import traceback

import pytest

import asyncpool
from asyncpool import ConnectionReleased, PoolClosed, PoolTimeout
from tests.core.fakes import BareConnector, FakeConnector, hang, refuse, swallow_cancel, takes
from tests.core.invariants import check_closed
from tests.core.virtual import full_pool, hold, new_pool, now, settle, spawn, started, use, virtual


@virtual
async def test_a_pool_lends_only_while_it_is_open():
    pool = new_pool()
    with pytest.raises(PoolClosed, match="is not open"):
        await use(pool)
    assert not pool.connector.calls
    for _ in range(2):
        async with pool:
            await use(pool)
        check_closed(pool)
        assert not asyncio.get_running_loop().timers()
        with pytest.raises(PoolClosed, match="is closed"):
            await use(pool)


@pytest.mark.parametrize("limit", [0, 3])
@virtual
async def test_a_failed_open_raises_the_drivers_error_and_leaves_nothing(limit):
    pool = new_pool(FakeConnector(connect=refuse), open_timeout=limit)
    began = now()
    with pytest.raises(ConnectionRefusedError):
        await pool.open()
    assert now() - began == pytest.approx(limit)
    assert not pool.is_open
    check_closed(pool)


@virtual
async def test_open_keeps_trying_for_open_timeout():
    connector = FakeConnector(connect=refuse)
    asyncio.get_running_loop().call_later(2, connector.steps.clear)
    pool = await new_pool(connector, open_timeout=3)
    assert pool.stats().connects >= 1


@pytest.mark.parametrize(
    ("limit", "error", "message"),
    [(0, TimeoutError, "connect took longer than 10s"), (2, PoolTimeout, "open_timeout 2s")],
)
@virtual
async def test_open_does_not_hang_on_a_silent_server(limit, error, message):
    with pytest.raises(error, match=message):
        await new_pool(FakeConnector(connect=hang), open_timeout=limit)


@virtual
async def test_concurrent_opens_share_one_start():
    pool = new_pool(max_size=2)
    for opened in (2, 4):
        await asyncio.gather(*(pool.open() for _ in range(5)))
        await settle()
        assert len(pool.connector.made) == opened
        await asyncio.gather(pool.close(), pool.close())
        check_closed(pool)


@virtual
async def test_concurrent_opens_all_hear_the_real_error_without_piling_up_its_traceback():
    pool = new_pool(FakeConnector(connect=refuse))
    errors = await asyncio.gather(*(pool.open() for _ in range(50)), return_exceptions=True)
    assert {type(error) for error in errors} == {ConnectionRefusedError}
    assert len(traceback.extract_tb(errors[-1].__traceback__)) < 15


@virtual
async def test_an_async_listener_is_refused():
    class Async(asyncpool.Listener):
        async def on_release(self, held):
            pass

    with pytest.raises(asyncpool.ConfigError, match="on_release must not be async"):
        new_pool().add_listener(Async())


@virtual
async def test_close_interrupts_open():
    pool = new_pool(FakeConnector(connect=hang))
    opening = await started(pool.open())
    await pool.close()
    with pytest.raises(PoolClosed):
        await opening


@virtual
async def test_close_fails_waiters_at_once_and_lets_borrowers_finish(caplog):
    pool, connector = await full_pool(max_size=1)
    borrower = await started(use(pool, 2))
    waiters = [await started(use(pool)) for _ in range(20)]
    began = now()
    closing = await started(pool.close())
    assert all(isinstance(waiter.exception(), PoolClosed) for waiter in waiters)
    await closing
    assert (borrower.result(), now() - began) == (0, pytest.approx(2))
    assert connector.calls["abort"] == 0
    assert not caplog.records


@virtual
async def test_close_ends_at_close_timeout_and_names_the_holder(caplog):
    pool, _ = await full_pool(FakeConnector(close=hang), max_size=2)
    leaked = await pool.acquire(label="the leak")
    began = now()
    await pool.close()
    assert 10 <= now() - began < 10.3
    assert "close_timeout is over" in caplog.text and "'the leak'" in caplog.text
    check_closed(pool)
    with pytest.raises(ConnectionReleased, match="its pool was closed"):
        await leaked.query()


@virtual
async def test_a_waiter_served_just_before_close_leaves_no_timer():
    pool, _ = await full_pool(max_size=1, setup=lambda _: asyncio.sleep(0))
    conn = await pool.acquire()
    waiter = await started(hold(pool, 0))
    await pool.release(conn)
    await pool.close()
    assert waiter.result() == 0
    assert not asyncio.get_running_loop().timers()


@virtual
async def test_a_waiter_served_just_before_terminate_is_told():
    pool, _ = await full_pool(max_size=1)
    conn = await pool.acquire()
    waiter = await started(use(pool))
    await pool.release(conn)
    pool.terminate()
    with pytest.raises(PoolClosed):
        await waiter


async def swallow_one_cancel():
    await swallow_cancel()
    await hang()


@pytest.mark.parametrize("stop", ["close", "terminate"])
@pytest.mark.parametrize("trouble", [hang, swallow_cancel])
@pytest.mark.parametrize("step", ["connect", "set_baseline", "ping", "rollback", "reset", "close"])
@virtual
async def test_nothing_remains_of_work_that_was_stuck(step, trouble, stop):
    pool, connector = await full_pool(max_size=1, validate_after=0, max_uses=2)
    connector.once[step] = trouble
    borrowers = [spawn(use(pool)) for _ in range(3)]
    await settle()
    assert not connector.once and not all(borrower.done() for borrower in borrowers)
    if stop == "terminate":
        pool.terminate()
        assert not connector.live
    else:
        await pool.close()
    await settle()
    check_closed(pool)


@virtual
async def test_close_cancels_again_what_ignored_it_once():
    pool = await new_pool(FakeConnector(connect=swallow_one_cancel), open_timeout=None)
    await settle()
    await pool.close()
    check_closed(pool)


@virtual
async def test_work_that_ignores_its_deadline_does_not_linger():
    pool, connector = await full_pool(max_size=1)
    connector.once["rollback"] = swallow_one_cancel
    await use(pool)
    await asyncio.sleep(3.1)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@virtual
async def test_close_waits_for_a_connector_that_cannot_abort():
    pool, _ = await full_pool(BareConnector(close=takes(0.7)), close_timeout=0)
    await started(hold(pool))
    await pool.close()
    check_closed(pool)


@virtual
async def test_a_lease_from_before_a_reopen_does_not_touch_the_new_run():
    pool, connector = await full_pool(max_size=1)
    connector.pool_closed = lambda: connector.calls.update(["pool_closed"])
    old = await pool.acquire()
    pool.terminate()
    await pool.open()
    async with pool.acquire():
        await pool.release(old)
        assert pool.stats().in_use == 1
    assert connector.calls["pool_closed"] == 1


@virtual
async def test_cancelling_one_open_leaves_the_others_to_finish():
    pool = new_pool(FakeConnector(connect=takes(1)))
    first, second = await started(pool.open()), await started(pool.open())
    first.cancel()
    assert (await second).is_open
