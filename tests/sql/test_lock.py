"""`pool.lock`, on the virtual clock."""

import asyncio
import contextlib

import anyio
import pytest

from asyncpool import ConfigError, LockLost, PoolClosed, PoolDeadlock, PoolGroup, PoolTimeout
from asyncpool.sql.lock import key_of
from tests.core.fakes import explode, hang, refuse, takes
from tests.core.virtual import full_pool, hold, now, settle, spawn, started, use, virtual
from tests.sql.fakes import Server, SessionConnector, lent, seeded


async def locked(pool, name="a", seconds=3600, **options):
    async with pool.lock(name, **options):
        await asyncio.sleep(seconds)


async def two_processes(**options):
    server = Server()
    pools = [(await full_pool(SessionConnector(server), **options))[0] for _ in range(2)]
    return *pools, server


def test_keys_never_change():
    assert key_of("abc") == 0xBA7816BF8F01CFEA - 2**64  # the start of SHA-256's own test vector


@virtual
async def test_any_number_of_locks_and_waiters_keep_one_connection():
    ours, theirs, server = await two_processes(max_size=2)
    await started(locked(theirs, "taken"))
    for number in range(50):
        spawn(locked(ours, "taken"))
        spawn(locked(ours, f"job {number}"))
    await asyncio.sleep(1)
    assert len(server.held()) == 51
    [holder] = ours.holders()
    assert "job 0" in holder.label and "waiting for taken" in holder.label
    await use(ours)


@virtual
async def test_tasks_of_one_process_get_the_lock_in_order():
    pool, _ = await full_pool(SessionConnector(), max_size=1)
    order = []

    async def take(number):
        async with pool.lock("a"):
            order.append(number)
            await asyncio.sleep(1)
            order.append(number)

    await asyncio.gather(*map(take, range(4)))
    assert order == [0, 0, 1, 1, 2, 2, 3, 3]
    assert pool.holders() == []


@pytest.mark.parametrize("timeout", [0, 2])
@virtual
async def test_timeout(timeout):
    ours, theirs, _ = await two_processes()
    holder = await started(locked(theirs))
    for pool in (ours, theirs):
        began = now()
        with pytest.raises(TimeoutError, match="'a' was still taken"):
            await locked(pool, timeout=timeout)
        assert now() - began == pytest.approx(timeout, abs=0.01)
    holder.cancel()
    await settle()
    await locked(ours, seconds=0, timeout=timeout)


@virtual
async def test_one_of_several_that_will_not_wait_gets_a_free_lock():
    pool, _ = await full_pool(SessionConnector())
    attempts = [locked(pool, seconds=1, timeout=0) for _ in range(3)]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert [type(each) for each in outcomes] == [type(None), TimeoutError, TimeoutError]


@virtual
async def test_a_holder_is_no_leak_and_is_never_overdue():
    pool, _ = await full_pool(SessionConnector(), max_size=1, max_checkout_time=5, max_lifetime=20)
    holder = await started(locked(pool, seconds=100))
    with pytest.raises(PoolTimeout, match=r"(?s)raise max_size.*lock\(a\).*test_lock\.py"):
        await use(pool)
    await holder
    assert (pool.stats().leaks, pool.stats().claimed_overdue) == (0, 0)


@virtual
async def test_only_true_deadlocks_are_reported():
    pool, _ = await full_pool(SessionConnector(), max_size=2)
    await started(locked(pool, seconds=1))
    async with pool.acquire():
        await use(pool)  # served when the lock's connection goes back
    async with pool.lock("a"):
        with pytest.raises(PoolDeadlock, match="which it holds"):
            await locked(pool)
        async with pool.acquire():
            with pytest.raises(PoolDeadlock):
                await use(pool)


@pytest.mark.parametrize("is_listening", [False, True])
@virtual
async def test_waiters_that_have_borrowed_every_connection_fail_one_of_them(is_listening):
    pool, _ = await full_pool(SessionConnector(), max_size=3 + is_listening)

    async def listen():
        async with pool.listen("jobs"):
            await hang()

    async def request(number):
        async with pool.transaction():
            await asyncio.sleep(0.01 * number)
            await locked(pool, seconds=0.5)

    if is_listening:
        await started(listen())
    outcomes = await asyncio.gather(*map(request, range(10)), return_exceptions=True)
    assert [type(each) for each in outcomes if each] == [PoolDeadlock]


@virtual
async def test_a_waiter_that_has_borrowed_waits_for_the_lock_but_not_for_a_connection():
    ours, theirs, _ = await two_processes(max_size=2, acquire_timeout=3)
    await started(locked(theirs, seconds=100))
    async with ours.acquire():
        await locked(ours, seconds=0)
    await settle()
    kept = [await ours.acquire(), await ours.acquire()]  # another task could release these
    with pytest.raises(PoolTimeout, match=r"no connection for lock\(\) after 3s"):
        await locked(ours)
    for conn in kept:
        await ours.release(conn)


@virtual
async def test_borrowers_behind_the_locks_connection_time_out_on_time():
    pool, _ = await full_pool(SessionConnector(), max_size=1)
    await started(hold(pool))
    borrower = await started(use(pool, timeout=1))
    await started(locked(pool))
    await asyncio.sleep(1.1)
    assert type(borrower.exception()) is PoolTimeout


@virtual
async def test_a_loss_is_reported_through_a_task_that_others_await_too():
    pool, _ = await full_pool(SessionConnector())
    duties = spawn(hang())
    await started(asyncio.wait_for(duties, None))
    with pytest.raises(LockLost):
        async with pool.lock("a"):
            lent(pool).dead = True
            await duties
    assert asyncio.current_task().cancelling() == 0


@virtual
async def test_an_outer_anyio_scope_that_is_cancelled_with_the_loss_ends_the_block():
    pool, _ = await full_pool(SessionConnector())
    with anyio.CancelScope() as scope:
        async with pool.lock("a"):
            pool.terminate()
            scope.cancel()
            await hang()
    assert scope.cancelled_caught and asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize(("fault", "within"), [("dead", 0.06), ("silent", 5.01)])
@virtual
async def test_a_lost_lock_cancels_its_block_and_is_free_for_others(fault, within):
    ours, theirs, _ = await two_processes()
    with pytest.raises(LockLost, match="'a' was lost"):
        async with ours.lock("a"):
            setattr(lent(ours), fault, True)
            began = now()
            await asyncio.sleep(60)
    assert now() - began <= within
    assert asyncio.current_task().cancelling() == 0
    await locked(theirs, seconds=0, timeout=1)


@pytest.mark.parametrize("error", [None, ConnectionResetError()])
@virtual
async def test_a_loss_that_is_found_only_at_the_end_is_reported(error):
    pool, _ = await full_pool(SessionConnector())
    with pytest.raises(LockLost) as caught:
        async with pool.lock("a"):
            lent(pool).dead = True
            if error:
                raise error
    assert error in (None, caught.value.__cause__)


@virtual
async def test_a_blocked_loop_does_not_lose_the_lock():
    pool, connector = await full_pool(SessionConnector())
    async with pool.lock("a"):
        connector.steps["ping"] = takes(1.5)
        await asyncio.sleep(1.1)
        asyncio.get_running_loop().now += 60
        await asyncio.sleep(0.1)
        del connector.steps["ping"]


@virtual
async def test_a_waiter_outlasts_an_outage():
    pool, connector = await full_pool(SessionConnector(), max_size=2)
    connector.steps["connect"] = refuse
    for conn in connector.live:
        conn.dead = True
    waiter = await started(locked(pool, seconds=0))
    with pytest.raises(PoolTimeout, match="cannot connect"):
        await locked(pool, "b", timeout=100)
    del connector.steps["connect"]
    await waiter


@virtual
async def test_a_refused_statement_fails_only_its_own_block():
    pool, connector = await full_pool(SessionConnector())
    async with pool.lock("a"):
        connector.once["try_lock"] = explode
        with pytest.raises(RuntimeError, match="boom"):
            await locked(pool, "b")
        assert connector.server.held() == [key_of("a")]


@virtual
async def test_an_anyio_scope_cancels_a_block():
    pool, connector = await full_pool(SessionConnector())
    with anyio.move_on_after(1) as scope:
        await locked(pool)
    await settle()
    assert scope.cancelled_caught and connector.server.held() == []


@virtual
async def test_close_does_not_wait():
    pool, _ = await full_pool(SessionConnector())
    holder, waiter = await started(locked(pool)), await started(locked(pool))
    began = now()
    await pool.close()
    await settle()
    assert now() == began
    assert (type(holder.exception()), type(waiter.exception())) == (LockLost, PoolClosed)
    async with pool:
        await locked(pool, seconds=0)


@pytest.mark.parametrize("cancel_first", [True, False])
@virtual
async def test_a_cancellation_that_comes_with_the_loss_is_not_swallowed(cancel_first):
    pool, _ = await full_pool(SessionConnector())
    holder = await started(locked(pool))
    for step in [holder.cancel, pool.terminate][:: 1 if cancel_first else -1]:
        step()
    await settle()
    assert holder.cancelled()


@virtual
async def test_close_fails_a_block_that_has_no_connection_yet():
    pool, _ = await full_pool(SessionConnector(), max_size=1)
    await started(hold(pool, 1))
    waiter = await started(locked(pool))
    await pool.close()
    assert type(waiter.exception()) is PoolClosed


@virtual
async def test_bad_input():
    pool, _ = await full_pool(SessionConnector())
    for name, timeout in [("", None), (7, None), ("a", -1)]:
        with pytest.raises(ConfigError):
            await locked(pool, name, timeout=timeout)
    with pytest.raises(ConfigError, match="needs PostgreSQL or MySQL"):
        await locked((await full_pool())[0])


@pytest.mark.parametrize("seed", range(30))
@virtual
async def test_random_cancellations_and_kills_never_overlap_or_leave_a_lock(seed):
    with seeded(seed) as chance:
        *pools, server = await two_processes(max_size=2)
        inside, finished, kills = {}, [], seed % 2

        def delay():
            return asyncio.sleep(chance.choice([0, 0, 0.002, 0.01]))

        async def block():
            name, pool = chance.choice("ab"), chance.choice(pools)
            with contextlib.suppress(TimeoutError, LockLost):
                async with pool.lock(name, timeout=chance.choice([None, 0, 0.05])):
                    session = server.locks.get(key_of(name))
                    assert session is lent(pool) or kills
                    # An overlap needs a connection that has just died.
                    others = inside.setdefault(name, [])
                    assert all(other.dead for other in others) or session.dead
                    others.append(session)
                    try:
                        await delay()
                    finally:
                        others.remove(session)
                finished.append(name)

        for pool in pools:
            pool.connector.steps = dict.fromkeys(["try_lock", "unlock", "ping", "reset"], delay)
        tasks = []
        for _ in range(80):
            tasks.append(spawn(block()))
            await delay()
            if chance.random() < 0.5:
                chance.choice(tasks[-4:]).cancel()
            if kills and chance.random() < 0.1 and (live := chance.choice(pools).connector.live):
                chance.choice(live).dead = True
        await asyncio.wait(tasks)
        await asyncio.sleep(3)
    assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
    assert finished and server.held() == []
    assert [pool.holders() for pool in pools] == [[], []]


@virtual
async def test_a_tenant_of_a_group_keeps_its_lock_while_others_wait():
    server = Server()
    options = {"max_total": 2, "max_checkout_time": 5, "idle_timeout": 5}
    async with PoolGroup(lambda _: SessionConnector(server), **options) as group:
        async with group["acme"].lock("a"):
            await asyncio.gather(*(use(group[number], 2) for number in range(10)))
            with pytest.raises(TimeoutError, match="still taken"):
                await locked(group["acme"], timeout=0)
        assert server.held() == []
