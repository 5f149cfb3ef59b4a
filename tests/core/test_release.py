"""Giving a connection back: the handle dies, and the next borrower finds nothing."""

import asyncio
import contextlib
import contextvars
import gc

import pytest

from asyncpool import ConnectionReleased, PoolError, PoolTimeout, UncommittedWork
from tests.core import fakes
from tests.core.fakes import BareConnector, FakeConnection, FakeConnector, QuickConnector, takes
from tests.core.virtual import (
    closes,
    full_pool,
    hold,
    new_pool,
    now,
    settle,
    spawn,
    started,
    use,
    virtual,
)

TROUBLE = [fakes.explode, fakes.hang, fakes.raise_cancelled, fakes.swallow_cancel]


@virtual
async def test_the_reset_runs_off_the_borrowers_path_and_before_the_next_lease():
    pool, connector = await full_pool(FakeConnector(reset=takes(0.05)), max_size=1)
    began = now()
    await use(pool)
    assert (now(), pool.stats().resetting) == (began, 1)
    async with pool.acquire():
        assert connector.made[0].is_clean
    assert pool.stats().awaited_resets == 1


@virtual
async def test_a_lease_that_called_nothing_needs_no_reset():
    pool, connector = await full_pool(max_size=1, max_uses=9)
    await hold(pool, 0)
    await settle()
    assert connector.calls["rollback"] == connector.calls["reset"] == 0


@virtual
async def test_reset_modes():
    async def hook(conn):
        seen.append((conn.in_transaction, request.get(None)))

    seen, request = [], contextvars.ContextVar("request")
    request.set("private")
    for mode, session_resets in (("session", 1), ("transaction", 0), (hook, 0)):
        pool, connector = await full_pool(max_size=1, reset=mode)
        async with pool.acquire() as conn:
            await conn.begin()
        assert (connector.calls["rollback"], connector.calls["reset"]) == (1, session_resets)
    assert seen == [(False, None)]


@virtual
async def test_a_reset_hook_runs_even_if_the_driver_could_reset_without_waiting():
    pool, _ = await full_pool(QuickConnector(), max_size=1, reset=FakeConnection.begin)
    await use(pool)
    await settle()
    assert closes(pool) == {"reset_failed": 1}  # the hook left a transaction open


@pytest.mark.parametrize("trouble", TROUBLE)
@pytest.mark.parametrize("step", ["rollback", "reset"])
@virtual
async def test_a_failed_reset_costs_one_connection_and_is_reported(step, trouble, caplog):
    pool, connector = await full_pool(max_size=1)
    connector.once[step] = trouble
    assert [await use(pool, timeout=2.1) for _ in range(2)] == [0, 1]
    assert closes(pool) == {"reset_failed": 1}
    assert "could not be reset" in caplog.text


@pytest.mark.parametrize("trouble", TROUBLE[:3])
@virtual
async def test_a_failed_close_is_aborted(trouble, caplog):
    pool, connector = await full_pool(FakeConnector(close=trouble), max_size=1, max_uses=1)
    assert [await use(pool, timeout=1.1) for _ in range(2)] == [0, 1]
    assert connector.made[0].closed
    assert "a close failed" in caplog.text


@pytest.mark.parametrize("trouble", TROUBLE)
@pytest.mark.parametrize("step", ["init", "set_baseline"])
@virtual
async def test_a_failed_init_costs_one_connection_and_is_reported(step, trouble, caplog):
    connector = FakeConnector()
    connector.once[step] = trouble
    pool = await new_pool(
        connector, max_size=1, open_timeout=None, init=lambda _: connector.step("init")
    )
    assert await use(pool) == 1
    assert closes(pool) == {"init_failed": 1}
    assert "cannot connect, will retry" in caplog.text


@pytest.mark.parametrize(
    "method",
    ["needs_ping", "try_reset", "in_transaction", "classify", "host_count", "pool_closed"],
)
@virtual
async def test_a_synchronous_method_that_raises_loses_no_slot(method):
    connector = FakeConnector()
    setattr(connector, method, lambda *_: 1 / 0)
    pool, _ = await full_pool(connector, max_size=1)
    for _ in range(3):
        await asyncio.sleep(0.01)
        with contextlib.suppress(KeyError):
            async with pool.acquire(timeout=1) as conn:
                await conn.fail(KeyError())
        await use(pool, timeout=1)
    assert pool.stats().requests == 6


@virtual
async def test_init_runs_once_per_connection_and_setup_in_each_borrowers_task():
    inits, setups = [], []

    async def init(conn):
        inits.append(conn.number)

    async def setup(conn):
        setups.append((conn.number, asyncio.current_task()))

    pool, _ = await full_pool(max_size=1, init=init, setup=setup)
    tasks = [spawn(use(pool)) for _ in range(2)]
    await asyncio.gather(*tasks)
    assert (inits, setups) == ([0], [(0, task) for task in tasks])


@pytest.mark.parametrize(
    ("trouble", "error"),
    [(fakes.explode, RuntimeError), (fakes.hang, PoolTimeout), (fakes.swallow_cancel, PoolTimeout)],
)
@virtual
async def test_a_failed_setup_fails_its_borrower_within_the_budget(trouble, error):
    connector = FakeConnector()
    pool, _ = await full_pool(connector, max_size=1, setup=lambda _: connector.step("setup"))
    await started(hold(pool, 1))
    connector.once["setup"], began = trouble, now()
    with pytest.raises(error):
        await use(pool, timeout=3)
    assert now() - began <= 3.001
    assert await use(pool) == 1
    assert closes(pool) == {"setup_failed": 1}


@virtual
async def test_uncommitted_writes_are_rolled_back_and_raised():
    pool, connector = await full_pool(max_size=1)
    with pytest.raises(UncommittedWork, match=r"test_release.py:\d+ ended with a transaction"):
        async with pool.acquire() as conn:
            await conn.begin("row")
    assert connector.made[0].is_clean
    with pytest.raises(KeyError):
        async with pool.acquire() as conn:
            await conn.begin("row")
            raise KeyError


@virtual
async def test_writes_count_as_lost_if_the_driver_cannot_say():
    pool, _ = await full_pool(FakeConnector(has_uncommitted_writes=fakes.hang), max_size=1)
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.begin()


@virtual
async def test_uncommitted_writes_are_logged_when_nobody_can_be_told(caplog):
    pool, _ = await full_pool(max_size=1)
    conn = await pool.acquire()
    await conn.begin("row")
    await pool.release(conn)
    await settle()
    assert "rolled back uncommitted writes" in caplog.text


@virtual
async def test_a_listener_that_terminates_the_pool_does_not_strand_the_releaser():
    pool, _ = await full_pool(max_size=1)
    pool.add_listener(fakes.Recorder(on_release=lambda _: pool.terminate()))
    with pytest.raises(UncommittedWork):
        async with asyncio.timeout(1), pool.acquire() as conn:
            await conn.begin("row")


@virtual
async def test_a_late_release_does_not_touch_the_next_lease():
    pool, _ = await full_pool(max_size=1)
    async with pool.acquire() as first:
        await first.close()
        second = await pool.acquire()
        await pool.release(first)
    assert pool.stats().in_use == 1
    assert await second.query() == 0


@virtual
async def test_mixed_up_leases_are_refused():
    (pool, _), (other, _) = await full_pool(), await full_pool()
    lease = pool.acquire()
    async with lease as conn:
        with pytest.raises(PoolError, match="was not borrowed from"):
            await other.release(conn)
        with pytest.raises(PoolError, match="each acquire"):
            await lease.__aenter__()


class Client(FakeConnection):
    async def rows(self):
        yield 1
        yield 2

    @contextlib.asynccontextmanager
    async def pipeline(self):
        yield self

    def itself(self):
        return self


class ClientConnector(BareConnector):
    async def connect(self):
        self.made.append(Client(len(self.made), {}))
        return self.made[-1]


@virtual
async def test_a_handle_and_all_that_was_taken_from_it_die_with_the_lease():
    pool, _ = await full_pool(ClientConnector(), max_size=1)
    async with pool.acquire() as conn:
        assert isinstance(conn, Client)
        assert conn.itself() is conn
        async with conn.pipeline() as inner:
            assert inner is conn
        assert [row async for row in conn.rows()] == [1, 2]
        conn.note = "forwarded"
        assert pool.connector.made[0].note == "forwarded"
        method, rows, unstarted = conn.query, conn.rows(), conn.query()
    async with pool.acquire() as fresh:
        assert fresh is not conn
        for late in (conn.query, method, lambda: anext(rows), lambda: unstarted):
            with pytest.raises(ConnectionReleased, match=r"borrowed at test_release.py:\d+"):
                await late()
        with pytest.raises(ConnectionReleased):
            _ = conn.number
    assert "released" in repr(conn)


@virtual
async def test_a_connector_that_only_overrides_reset_has_it_called():
    class Resetting(BareConnector):
        reset = FakeConnector.reset

    pool, connector = await full_pool(Resetting(), max_size=1)
    assert [await use(pool), await use(pool)] == [0, 0]
    assert connector.calls["reset"] >= 1


@pytest.mark.parametrize("connector", [FakeConnector, QuickConnector])
@pytest.mark.parametrize(("ending", "next_number"), [("ends", 0), ("cancelled", 1), ("stuck", 1)])
@virtual
async def test_a_call_that_outlasts_its_lease_is_settled_or_destroyed(
    connector, ending, next_number
):
    pool, _ = await full_pool(connector(), max_size=1)
    async with pool.acquire() as conn:
        straggler = await started(conn.query(60 if ending == "stuck" else 0.2))
    if ending == "cancelled":
        straggler.cancel()
    assert await use(pool, timeout=2.1) == next_number


@virtual
async def test_a_dropped_handle_gives_its_slot_back(caplog):
    pool, connector = await full_pool(max_size=1)
    conn = await pool.acquire()
    await conn.begin()
    del conn
    assert await use(pool, timeout=0.1) == 0
    assert connector.calls["rollback"] >= 1
    assert pool.stats().dropped_handles == 1
    assert "took back the connection borrowed at test_release.py:" in caplog.text


@pytest.mark.parametrize("kept_by", ["result", "traceback"])
@virtual
async def test_a_finished_task_does_not_keep_its_dropped_handle_alive(kept_by):
    pool, _ = await full_pool(max_size=1)

    async def leak():
        conn = await pool.acquire()
        if kept_by == "traceback":
            raise KeyError
        return conn

    await asyncio.gather(leak(), return_exceptions=True)
    await asyncio.sleep(0.6)
    gc.collect()
    await use(pool, timeout=0.1)
    assert pool.stats().dropped_handles == 1


@virtual
async def test_an_abandoned_generator_gives_its_connection_back():
    pool, _ = await full_pool(max_size=1)

    async def stream():
        async with pool.acquire() as conn:
            yield conn

    rows = stream()
    conn = await anext(rows)
    await rows.aclose()
    with pytest.raises(ConnectionReleased):
        await conn.query()
    assert await use(pool, timeout=0.1) == 0


@virtual
async def test_a_quick_reset_does_not_skip_the_look_for_lost_writes():
    pool, connector = await full_pool(max_size=1)
    connector.try_reset = lambda conn, whole_session: True
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.begin("row")


@virtual
async def test_a_connection_found_dead_by_its_reset_casts_doubt_on_the_rest():
    pool, connector = await full_pool(max_size=3)
    async with pool.acquire() as conn:
        await conn.query()
        for each in connector.made:
            each.dead = True
    await settle()
    assert closes(pool) == {"broken": 1, "ping_failed": 2}


@virtual
async def test_a_connection_due_to_close_is_rolled_back_first():
    pool, connector = await full_pool(QuickConnector(), max_size=1, max_uses=1)
    await use(pool)
    await settle()
    assert (connector.calls["rollback"], connector.calls["close"]) == (1, 1)


@virtual
async def test_an_old_lease_cannot_condemn_a_connection_that_has_moved_on():
    pool, connector = await full_pool(max_size=2)
    for seconds in (0.1, 5):  # settled in time and lent again, then destroyed
        lease = pool.acquire()
        async with lease as conn:
            straggler = await started(conn.query(seconds))
        await straggler
        await asyncio.sleep(0.1)
        lease.report_error(OSError())
        await settle()
        assert connector.calls["ping"] == 0
