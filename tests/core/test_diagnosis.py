"""A stuck pool says why."""

import asyncio
import contextlib
import inspect
import re
from unittest import mock

import pytest

import asyncpool.core.diagnosis
from asyncpool import PoolDeadlock, PoolTimeout
from tests.core.fakes import FakeConnector, SingleWriterConnector, hang, refuse
from tests.core.virtual import full_pool, hold, new_pool, now, settle, spawn, started, use, virtual


def place(function, text):
    """The line of `function` that contains `text`, as a diagnosis writes it."""
    lines, first = inspect.getsourcelines(function)
    [offset] = [offset for offset, line in enumerate(lines) if text in line]
    return f"test_diagnosis.py:{first + offset}"


async def call_payment_api():
    await asyncio.sleep(3600)


@contextlib.asynccontextmanager
async def dependency(pool):
    async with pool.acquire(label="POST /orders") as conn:
        yield conn


async def handler(pool):
    async with dependency(pool) as conn:
        await conn.begin()
        await call_payment_api()


async def timeout_of(pool, timeout=1):
    with pytest.raises(PoolTimeout) as caught:
        await use(pool, timeout=timeout)
    return caught.value


@virtual
async def test_holders_tell_who_since_when_and_where_they_are_now():
    pool, _ = await full_pool()
    task = await started(handler(pool))
    await asyncio.sleep(2)
    async with pool.acquire():
        oldest, own = pool.holders()
    assert oldest.held_for == pytest.approx(2)
    assert (oldest.in_transaction, oldest.label) == (True, "POST /orders")
    assert oldest.task == task.get_name()
    assert oldest.borrowed_at == place(dependency, "acquire")
    assert oldest.awaiting == place(call_payment_api, "sleep")
    assert (own.in_transaction, own.label) == (False, None)


@virtual
async def test_a_holder_is_found_inside_a_generator_and_while_it_runs():
    pool, _ = await full_pool()

    def look():
        return pool.holders()[-1].awaiting

    async def stream():
        async with pool.acquire():
            seen.append(look())
            yield await hang_here()

    async def hang_here():
        await asyncio.Future()

    async def consume():
        async for _ in stream():
            pass

    seen = []
    await started(consume())
    assert seen == [place(look, "holders")]
    assert look() == place(hang_here, "Future")


@virtual
async def test_a_timeout_groups_the_holders_by_place():
    pool, _ = await full_pool(max_size=3, name="orders")
    await started(handler(pool))
    await started(handler(pool))
    kept = await spawn(pool.acquire())
    headline, group, single = str(await timeout_of(pool)).splitlines()
    assert headline == (
        "orders: no connection after 1s: all connections are busy "
        "(3 in use, 0 idle, 0 waiting, max_size 3)"
    )
    assert group == (
        "  2 held up to 1.0s in a transaction for 'POST /orders', "
        f"borrowed at {place(dependency, 'acquire')}, now at {place(call_payment_api, 'sleep')}"
    )
    assert single.endswith("by a task that has finished")
    await pool.release(kept)


@virtual
async def test_cannot_connect_reads_differently_and_gives_the_cause():
    pool = await new_pool(FakeConnector(connect=refuse), open_timeout=None)
    error = await timeout_of(pool)
    assert "cannot connect to the database" in str(error)
    assert "last connect error: ConnectionRefusedError: nobody home" in str(error)
    assert isinstance(error.__cause__, ConnectionRefusedError)
    assert isinstance(error, TimeoutError)
    del pool.connector.steps["connect"]
    await use(pool)
    pool.suspend()
    error = await timeout_of(pool)
    assert error.__cause__ is None
    assert "the pool is suspended" in str(error)


@virtual
async def test_many_timeouts_share_one_short_look_at_the_holders():
    pool, _ = await full_pool(max_size=30)
    for number in range(30):
        await started(hold(pool, label=f"route {number}"))
    with mock.patch.object(
        asyncpool.core.diagnosis, "holders_of", wraps=asyncpool.core.diagnosis.holders_of
    ) as look:
        errors = await asyncio.gather(*(timeout_of(pool) for _ in range(1000)))
    assert look.call_count == 1
    assert str(errors[-1]).endswith("25 more elsewhere: see pool.holders()")
    assert len(str(errors[-1])) < 700


@virtual
async def test_labels_stay_text_and_cannot_break_a_diagnosis():
    class Unprintable:
        def __str__(self):
            raise KeyError

    pool, _ = await full_pool(max_size=2)
    await started(hold(pool, label=Unprintable()))
    await started(hold(pool, label="a\nforged %s line"))
    text = str(await timeout_of(pool))
    assert "<unprintable Unprintable>" in text
    assert len(text.splitlines()) == 3


async def nested(pool, pause=0.1):
    async with pool.acquire() as outer:
        await asyncio.sleep(pause)
        async with pool.acquire() as inner:
            return outer.number, inner.number


@pytest.mark.parametrize("size", [1, 4])
@virtual
async def test_a_deadlock_fails_one_waiter_at_once_and_names_both_places(size):
    pool, _ = await full_pool(max_size=size)
    began = now()
    results = await asyncio.gather(*(nested(pool) for _ in range(size)), return_exceptions=True)
    [error] = [result for result in results if isinstance(result, BaseException)]
    assert isinstance(error, PoolDeadlock)
    assert now() - began == pytest.approx(0.1)
    assert f"deadlock at {place(nested, 'as inner')}" in str(error)
    assert f"borrowed at {place(nested, 'as outer')}" in str(error)
    assert pool.stats().deadlocks == 1


@virtual
async def test_a_deadlock_made_by_a_shrink_is_seen():
    pool, connector = await full_pool(max_size=2, min_idle=0)
    connector.steps["connect"] = refuse
    task = await started(nested(pool, 0))
    assert not task.done()
    pool.reconfigure(max_size=1)
    await settle()
    assert isinstance(task.exception(), PoolDeadlock)


@virtual
async def test_no_false_alarm_for_a_handle_that_was_passed_on():
    pool, _ = await full_pool(max_size=1)
    conn = await pool.acquire()

    async def finish_elsewhere():
        await asyncio.sleep(1)
        await pool.release(conn)

    spawn(finish_elsewhere())
    assert await use(pool) == 0


@virtual
async def test_no_false_alarm_while_one_holder_can_still_finish():
    pool, _ = await full_pool(max_size=2)
    await started(hold(pool, 1))
    assert sorted(await nested(pool)) == [0, 1]


@virtual
async def test_no_false_alarm_when_the_other_waiter_has_just_been_cancelled():
    pool, _ = await full_pool(max_size=2)
    async with pool.acquire():
        other = await started(nested(pool, 0))
        other.cancel()
        await use(pool)
    assert pool.stats().deadlocks == 0


@virtual
async def test_a_write_inside_its_own_transaction_is_a_deadlock_for_a_single_writer():
    pool, _ = await full_pool(SingleWriterConnector())
    async with pool.transaction():
        with pytest.raises(PoolDeadlock, match="its own task's transaction"):
            await pool.execute("statement")
        with pytest.raises(PoolTimeout, match="another writer still holds the write lock"):
            await spawn(pool.execute("statement"))


@virtual
async def test_a_leak_is_logged_once_and_again_when_it_comes_back(caplog):
    pool, _ = await full_pool(leak_threshold=0.3)
    await asyncio.sleep(0.17)
    holder = await started(hold(pool, 2))
    await asyncio.sleep(0.29)
    assert not caplog.messages
    await asyncio.sleep(0.02)
    assert pool.stats().leaks == 1
    await holder
    leak, relief = caplog.messages
    assert re.search(r"possible leak: a connection has been held 0.3s, borrowed at \S+, now", leak)
    assert relief.endswith("was no leak: it came back after 2.0s")


@virtual
async def test_health_is_proved_by_a_fresh_ping():
    pool, connector = await full_pool()
    health = await pool.health()
    assert health and health.status == "healthy"
    assert connector.calls["ping"] == 1
    assert pool.stats().requests == 0


@virtual
async def test_health_does_not_queue_behind_a_saturated_pool():
    pool, _ = await full_pool(max_size=1)
    await started(handler(pool))
    await started(use(pool))
    began = now()
    health = await pool.health()
    assert (health.status, bool(health), now()) == ("saturated", False, began)
    assert "POST /orders" in health.detail


@pytest.mark.parametrize(("trouble", "within"), [(refuse, 0.01), (hang, 2.001)])
@virtual
async def test_health_finds_an_unreachable_server_in_bounded_time(trouble, within):
    pool, connector = await full_pool()
    connector.steps.update(ping=trouble, connect=trouble)
    began = now()
    assert (await pool.health()).status == "unreachable"
    assert now() - began <= within
    connector.steps.clear()
    assert await pool.health()


@virtual
async def test_health_shows_a_rotated_password_while_old_connections_still_work():
    pool, connector = await full_pool(max_size=2)
    connector.steps["connect"] = refuse
    async with pool.acquire() as conn:
        pool.evict(conn)
    await settle()
    health = await pool.health()
    assert health.status == "healthy"
    assert isinstance(health.connect_error, ConnectionRefusedError)
    assert "nobody home" in health.detail


@virtual
async def test_health_of_a_pool_that_is_not_lending():
    pool = new_pool(min_idle=0, open_timeout=None)
    assert (await pool.health()).status == "closed"
    await pool.open()
    assert (await pool.health()).status == "healthy"
    pool.suspend()
    assert (await pool.health()).status == "suspended"
    await pool.close()
    assert (await pool.health()).status == "closed"


@pytest.mark.parametrize("size", [1, 2])
@virtual
async def test_waiting_behind_a_writer_who_has_no_connection_is_a_deadlock_too(size):
    pool, _ = await full_pool(SingleWriterConnector(), max_size=size)
    if size == 2:
        await started(hold(pool, 1))
    async with pool.acquire():
        writer = await started(pool.execute("statement"))
        with pytest.raises(PoolDeadlock) if size == 1 else contextlib.nullcontext():
            await pool.execute("statement")
    await writer
    assert pool.stats().deadlocks == (size == 1)
