"""A group of pools on the virtual clock, against a server that counts its connections."""

import asyncio
import contextlib
import gc
import random
import weakref
from collections import Counter, defaultdict

import pytest

from asyncpool import ConfigError, PoolClosed, PoolDeadlock, PoolError, PoolGroup, PoolTimeout
from tests.core import fakes
from tests.core.virtual import closes, hold, now, settle, spawn, started, use, virtual


class Server:
    """Counts a connection from the start of its connect to the end of its close."""

    def __init__(self, limit, kind=fakes.FakeConnector, **steps):
        self.limit, self.connecting, self.peak = limit, 0, 0
        self.live = set()
        self.steps = defaultdict(lambda: dict(steps))  # by tenant
        self.asked = Counter()
        server = self

        class Connector(kind):
            async def connect(self):
                server.connecting += 1
                server.peak = max(server.peak, server.connecting + len(server.live))
                try:
                    conn = await super().connect()
                finally:
                    server.connecting -= 1
                conn.tenant = self.tenant
                server.live.add(conn)
                return conn

            async def close(self, conn):
                await super().close(conn)
                server.live.discard(conn)

            def abort(self, conn):
                super().abort(conn)
                server.live.discard(conn)

        self._connector = Connector

    def url_for(self, tenant):
        self.asked[tenant] += 1
        connector = self._connector()
        connector.tenant, connector.steps = tenant, self.steps[tenant]
        return connector

    @property
    def tenants(self):
        return sorted(conn.tenant for conn in self.live)


@contextlib.asynccontextmanager
async def group_of(max_total, steps=(), kind=fakes.FakeConnector, **options):
    server = Server(max_total, kind, **dict(steps))
    async with PoolGroup(server.url_for, max_total=max_total, name="g", **options) as group:
        asyncio.get_running_loop().groups.append(group)
        yield group, server
    assert server.peak <= max_total
    assert not server.live


async def timed(work):
    began = now()
    await work
    return now() - began


async def keep_busy(group, tenant, served, seconds=0.01):
    while True:
        with contextlib.suppress(PoolTimeout):
            await use(group[tenant], seconds)
            served[tenant] += 1


def cancel(tasks):
    for task in tasks:
        task.cancel()


SLOW = {"connect": fakes.takes(0.01), "close": fakes.takes(0.005)}


@virtual
async def test_the_longest_idle_connection_makes_room():
    async with group_of(3, SLOW) as (group, server):
        for tenant in "abca":
            await use(group[tenant], 0.01)
        assert await timed(use(group["d"])) == pytest.approx(0.015)
        assert server.tenants == ["a", "c", "d"]
        assert closes(group) == {"max_total": 1}


@pytest.mark.parametrize("kind", [fakes.FakeConnector, fakes.QuickConnector])
@pytest.mark.parametrize("steps", [{}, SLOW], ids=["instant", "slow"])
@virtual
async def test_callers_are_served_in_order_across_tenants(kind, steps):
    async with group_of(1, steps, kind) as (group, _):
        served = []

        async def call(number, tenant):
            async with group[tenant].acquire() as conn:
                served.append(number)
                await conn.query(0.001)

        tenants = "aabacbbdaac"
        await asyncio.gather(*(call(*pair) for pair in enumerate(tenants)))
        assert served == list(range(len(tenants)))
        assert group.stats().connects == 8  # one for each change of tenant


@virtual
async def test_a_task_that_borrows_again_at_once_does_not_keep_the_slot():
    async with group_of(2, SLOW, fakes.QuickConnector) as (group, _):
        busy = [spawn(keep_busy(group, "busy", Counter())) for _ in range(2)]
        await asyncio.sleep(1)
        assert await timed(use(group["quiet"])) <= 0.0251
        assert closes(group) == {"max_total": 1}
        cancel(busy)


@virtual
async def test_busy_tenants_share_the_slots_without_passing_them_to_and_fro():
    async with group_of(8, SLOW, fakes.QuickConnector) as (group, _):
        served = Counter()
        busy = [spawn(keep_busy(group, "a", served)) for _ in range(20)]
        await asyncio.sleep(0.5)
        busy += [spawn(keep_busy(group, "b", served, 0.011)) for _ in range(20)]
        served.clear()
        await asyncio.sleep(3)
        assert min(served.values()) > 0.4 * served.total() > 0.4 * 2000
        assert group.stats().connects < 30
        cancel(busy)


@virtual
async def test_a_tenant_at_its_max_size_holds_up_nobody():
    async with group_of(3, max_size=2) as (group, server):
        busy = [await started(hold(group["a"])) for _ in range(5)]
        assert await timed(use(group["b"])) == await timed(use(group["c"])) == 0
        assert server.tenants == ["a", "a", "c"]
        cancel(busy)


@pytest.mark.parametrize("step", ["connect", "set_baseline"])
@pytest.mark.parametrize("trouble", [fakes.hang, fakes.refuse])
@pytest.mark.parametrize("max_total", [2, 4])
@virtual
async def test_unreachable_tenants_do_not_hold_the_budget(max_total, trouble, step):
    async with group_of(max_total, SLOW) as (group, server):
        served, dead = Counter(), [f"dead{number}" for number in range(max_total + 1)]
        for tenant in dead:
            server.steps[tenant][step] = trouble
        tasks = [spawn(keep_busy(group, tenant, served, 0.5)) for tenant in dead * 3]
        await settle()
        assert await timed(use(group["first"])) < 1.6
        await asyncio.sleep(3)
        for number in range(60):
            assert await timed(use(group[number % 5])) < (0.8 if number < 10 else 0.1)
            await asyncio.sleep(0.3)
        for tenant in dead:
            server.steps[tenant].clear()
        await asyncio.sleep(11)
        assert set(served) == set(dead)
        cancel(tasks)


@virtual
async def test_a_slow_server_is_reached_though_others_keep_the_group_full():
    async with group_of(2, SLOW) as (group, server):
        server.steps["slow"]["connect"] = fakes.takes(3)
        tasks = [spawn(keep_busy(group, number, Counter())) for number in range(4)]
        assert await timed(use(group["slow"])) < 9
        cancel(tasks)


@virtual
async def test_tenants_that_are_all_slow_are_all_served():
    async with group_of(10, {"connect": fakes.takes(1.5)}) as (group, _):
        assert await timed(asyncio.gather(*(use(group[number]) for number in range(60)))) < 15


@virtual
async def test_a_cancelled_connect_counts_until_it_has_hung_up():
    async def hang_up_slowly():
        try:
            await fakes.hang()
        finally:
            await asyncio.sleep(0.2)

    async with group_of(1) as (group, server):
        server.steps["dead"]["connect"] = hang_up_slowly
        dead = await started(use(group["dead"]))
        assert 0.7 <= await timed(use(group["b"])) < 1
        dead.cancel()


@virtual
async def test_spares_take_only_free_slots_and_go_with_their_tenant():
    async with group_of(4, SLOW, min_idle=3, idle_timeout=20) as (group, server):
        await use(group["a"])
        await asyncio.sleep(1)
        assert server.tenants == ["a"] * 3
        for tenant in "bc":
            await use(group[tenant])
        await asyncio.sleep(15)
        assert group.stats().connects == 5
        await asyncio.sleep(10)
        assert not server.live and not list(group)


@virtual
async def test_a_timeout_names_the_budget_and_who_holds_it():
    async with group_of(3) as (group, _):
        holders = [await started(hold(group[tenant], label="report")) for tenant in "aab"]
        with pytest.raises(PoolTimeout) as caught:
            await use(group["c"], timeout=2)
        lines = str(caught.value).splitlines()
        assert lines[0].startswith("g[c]: no connection after 2s: its group has reached max_total")
        assert lines[1] == "  g has 3 connections (max_total 3):"
        assert lines[2].startswith("    g[a]: 2 in use, 0 idle, 0 waiting; the longest held 2.0s")
        assert lines[3].startswith("    g[b]: 1 in use") and "for 'report'" in lines[3]
        assert (await group["c"].health()).status == "saturated"
        cancel(holders)
        assert await group["c"].health() and await group.health()


@virtual
async def test_a_borrower_who_will_not_wait_is_served_at_its_next_try():
    async with group_of(1, SLOW) as (group, _):
        await use(group["a"])
        await settle()
        with pytest.raises(PoolTimeout, match="max_total"):
            await use(group["b"], timeout=0)
        await asyncio.sleep(0.1)
        await use(group["b"], timeout=0)


@pytest.mark.parametrize("inner", ["a", "b", "c"])
@virtual
async def test_a_deadlock_over_the_budget_fails_one_task(inner):
    async def nested(group, outer):
        async with group[outer].acquire():
            await asyncio.sleep(0.1)
            await use(group[inner])

    async with group_of(2) as (group, _):
        both = asyncio.gather(nested(group, "a"), nested(group, "b"), return_exceptions=True)
        assert await timed(both) < 1
        assert {type(outcome) for outcome in await both} == {PoolDeadlock, type(None)}


@virtual
async def test_an_overdue_lease_is_claimed_for_another_tenant():
    async with group_of(2, max_checkout_time=1) as (group, _):
        holders = [await started(hold(group["a"])) for _ in range(2)]
        await asyncio.sleep(5)
        assert await timed(use(group["b"])) < 0.3
        assert group.stats().claimed_overdue == 1
        cancel(holders)


@virtual
async def test_unused_pools_leave_nothing_behind():
    loop = asyncio.get_running_loop()
    async with group_of(3, idle_timeout=5) as (group, _):
        pools = weakref.WeakSet()
        for tenant in range(200):
            pools.add(group[tenant])
            await use(group[tenant])
            assert len(list(group)) <= 5
        await asyncio.sleep(6)
        gc.collect()
        assert not pools and not loop.timers() and len(loop._asyncgens) == 1  # group_of
        assert asyncio.all_tasks() == {asyncio.current_task()}
        stats = group.stats()
        assert (stats.requests, stats.connects, stats.size, stats.max_size) == (200, 200, 0, 3)


@virtual
async def test_tenants_that_only_wait_cost_no_ticks_and_go_when_they_give_up():
    async with group_of(1) as (group, _):
        holder = await started(hold(group["a"]))
        waiters = [spawn(use(group[tenant])) for tenant in range(20)]
        await asyncio.sleep(1)
        assert sum(timer.when() < now() + 5 for timer in asyncio.get_running_loop().timers()) == 2
        cancel(waiters[:10])
        await asyncio.gather(*waiters, return_exceptions=True)
        await asyncio.sleep(0.01)
        assert list(group) == ["a"]
        holder.cancel()


@virtual
async def test_a_pool_or_lease_that_was_kept_still_works_under_the_budget():
    async with group_of(1, idle_timeout=1) as (group, server):
        pool, lease = group["a"], group["b"].acquire()
        await use(pool)
        await asyncio.sleep(60)
        gc.collect()
        assert not list(group) and pool.is_open
        async with lease:
            assert group["b"].stats().in_use == 1
            waiter = await started(use(pool))
            assert not waiter.done()
        await waiter
        assert group["a"] is pool and await pool is pool
        assert server.asked == {"a": 1, "b": 1}
        stats = group.stats()
        assert (stats.requests, stats.loop_stalls, stats.clock_jumps) == (3, 0, 0)


@virtual
async def test_closing_one_pool_has_the_next_use_ask_for_its_url_again():
    async with group_of(2) as (group, server):
        old = group["a"]
        await use(old)
        await old.close()
        await use(group["a"])
        assert server.asked["a"] == 2
        with pytest.raises(PoolClosed, match="take a new pool"):
            await old.open()


@virtual
async def test_close_fails_the_waiters_and_gives_all_holders_one_close_timeout():
    async with group_of(2, close_timeout=3) as (group, server):
        asleep = group["asleep"]
        holders = [await started(hold(group[tenant])) for tenant in "ab"]
        waiters = [await started(use(group[tenant])) for tenant in "acd"]
        assert 3 <= await timed(group.close()) < 3.5
        assert all(isinstance(waiter.exception(), PoolClosed) for waiter in waiters)
        assert not server.live and not await group.health()
        with pytest.raises(PoolClosed, match="g is closed"):
            group["a"]
        await group.open()
        await use(group["a"])
        with pytest.raises(PoolClosed, match="is closed"):
            await use(asleep)
        cancel(holders)


@virtual
async def test_a_cancelled_close_terminates():
    async with group_of(2) as (group, server):
        holder = await started(hold(group["a"]))
        cancel([await started(group.close()), holder])
        await settle()
        assert not server.live


@virtual
async def test_listeners_hear_every_pool_and_one_report_of_a_clock_jump():
    async with group_of(4) as (group, _):
        early, recorder = group["a"], fakes.Recorder()
        group.add_listener(recorder)
        for pool in (early, group["b"]):
            await use(pool)
        asyncio.get_running_loop().wall_offset += 60
        await asyncio.sleep(1)
        group.remove_listener(recorder)
        await use(early)
        assert (len(recorder.seen["on_acquire"]), len(recorder.seen["on_clock_jump"])) == (2, 1)


@virtual
async def test_an_error_from_url_for_reaches_the_caller_and_is_not_remembered():
    urls = {"bad": "oracle://u:hunter2@h/db"}
    async with PoolGroup(urls.__getitem__) as group:
        with pytest.raises(KeyError):
            group["a"]
        with pytest.raises(ConfigError, match="no driver for oracle"):
            group["bad"]
        urls["a"] = fakes.FakeConnector()
        await use(group["a"])
        assert list(group) == ["a"]


@pytest.mark.parametrize(
    "key", ["postgresql://u:hunter2@h/db", "host=h password=hunter2", ("u", "hunter2"), "\nhunter2"]
)
@virtual
async def test_a_key_that_may_hold_a_password_is_never_shown(key):
    async with group_of(1) as (group, _):
        async with group[key].acquire():
            with pytest.raises(PoolTimeout, match=r"g\[#\w{6}\]: 1 in use") as caught:
                await use(group["b"], timeout=0.01)
        assert "hunter2" not in f"{caught.value} {group[key]!r} {group[key].config} {group!r}"


def test_mistakes_are_refused_at_once():
    async def url_for(key):
        pass

    for wrong in (url_for, "postgresql://h/db"):
        with pytest.raises(ConfigError, match="url_for must be a function"):
            PoolGroup(wrong)
    for options in ({"max_total": 0}, {"max_total": None}, {"max_sise": 1}):
        with pytest.raises(ConfigError, match=next(iter(options))):
            PoolGroup(str, **options)
    assert PoolGroup(str, max_total=" 12 ").max_total == 12
    with pytest.raises(PoolClosed, match="g is not open"):
        PoolGroup(str, name="g")["a"]


_TROUBLE = (fakes.hang, fakes.refuse, fakes.explode, fakes.takes(0.7))
_STEPS = ("connect", "set_baseline", "ping", "rollback", "close")


@pytest.mark.parametrize("seed", range(40))
@virtual
async def test_random_histories(seed):
    """The loop checks the invariants on every turn. In the end, every slot can be had again."""
    rng = random.Random(seed)
    max_total = rng.randint(1, 5)
    choices = {
        "max_size": [1, 2, 5],
        "min_idle": [0, 0, 1],
        "idle_timeout": [0.4, 600],
        "max_lifetime": [1, 1800],
        "max_waiters": [None, None, 2],
        "max_checkout_time": [None, 0.3],
    }
    options = {name: rng.choice(values) for name, values in choices.items()}
    kind = rng.choice([fakes.FakeConnector, fakes.QuickConnector, fakes.SingleWriterConnector])

    # `terminate` does not wait for a connect that ignores its cancellation.
    terminates = seed % 2
    troubles = _TROUBLE if terminates else (*_TROUBLE, fakes.swallow_cancel)

    async def borrow(pool, tenant):
        with contextlib.suppress(PoolError, OSError):
            begin = rng.choice([pool.acquire, pool.transaction])
            async with begin(timeout=rng.choice([0, 0.2, 5, None])) as conn:
                assert conn.tenant == tenant
                await conn.query(rng.choice([0, 0.01, 0.5]))
                if rng.random() < 0.1:
                    await use(group[rng.randrange(8)])

    async with group_of(max_total, rng.choice([{}, SLOW]), kind, **options) as (group, server):
        tasks, kept = [], {}
        for _ in range(120):
            tenant, action = rng.randrange(8), rng.random()
            if action < 0.55:
                kept[tenant] = pool = kept.get(tenant) or group[tenant]
                assert pool is group[tenant]
                tasks.append(spawn(borrow(pool, tenant)))
            elif action < 0.62 and tasks:
                rng.choice(tasks[-8:]).cancel()
            elif action < 0.68:
                server.steps[tenant][rng.choice(_STEPS)] = rng.choice(troubles)
            elif action < 0.72:
                server.steps[tenant].clear()
            elif action < 0.75:
                tasks.append(spawn(group[tenant].health()))
            elif action < 0.78:
                pool = kept.pop(tenant, group[tenant])
                pool.terminate() if terminates else tasks.append(await started(pool.close()))
            elif action < 0.8:
                kept.clear()
            else:
                await asyncio.sleep(rng.choice([0, 0.001, 0.05, 0.3, 1.1]))
        for tenant in range(8):
            server.steps[tenant].clear()
        done, stuck = await asyncio.wait(tasks, timeout=60)
        assert not stuck and all(task.cancelled() or not task.exception() for task in done)
        pools = [group[f"new{number}"] for number in range(max_total)]
        assert await timed(asyncio.gather(*(hold(pool, 20) for pool in pools))) < 25
        await asyncio.sleep(3)
        assert len(list(group)) <= max_total
