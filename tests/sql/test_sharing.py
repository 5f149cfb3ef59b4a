"""Which reads share a connection, on the virtual clock."""

import asyncio
import random

import pytest

from asyncpool import PoolClosed, PoolDeadlock, PoolTimeout, TooManyWaiters
from tests.core.fakes import FakeConnector, Recorder
from tests.core.virtual import full_pool, hold, now, settle, spawn, started, use, virtual

ROUND_TRIP = 0.002
QUICK = 0.00001


class Refused(Exception):
    pass


class FakeBatch:
    """A statement's arguments are its one value, its running time, and its size or an error."""

    size, is_observed = 0, False

    def __init__(self, conn, connector):
        self.conn, self.connector = conn, connector
        self.reads, self.finished = [], []

    def add(self, method, sql, args, settings):
        self.reads.append(args)
        return True

    async def send(self, on_reply, flush):
        self.connector.batches.append((self.conn.number, len(self.reads)))
        await self.conn.round_trip()
        self.conn.dirty = True
        await asyncio.sleep(self.connector.round_trip)
        if not flush:
            await asyncio.sleep(sum(seconds for _, seconds, _ in self.reads))
        await self.conn.round_trip()
        for value, seconds, size in self.reads:
            if flush:
                await asyncio.sleep(seconds)
            if size is Refused:
                return False
            self.finished.append(([(value,)], seconds, size))
            self.connector.most_bytes = max(self.connector.most_bytes, self.received)
            if on_reply is not None:
                on_reply(self.received)
                if asyncio.current_task().cancelling():
                    await asyncio.sleep(0)
        return True

    @property
    def received(self):
        return sum(size for *_, size in self.finished)

    def has_input(self):
        return False

    def answers(self):
        return iter(self.finished)


class BatchingConnector(FakeConnector):
    def __init__(self):
        super().__init__()
        self.batches = []
        self.most_bytes = 0
        self.round_trip = ROUND_TRIP

    def new_batch(self, conn):
        return FakeBatch(conn, self)

    async def fetchval(self, conn, sql, args):
        value, seconds, size = args
        await conn.query(self.round_trip + seconds)
        if size is Refused:
            raise Refused(value)
        return value


def read(pool, value=0, seconds=QUICK, size=10, sql="usual"):
    return pool.reader().fetchval(sql, value, seconds, size)


async def timed(awaitable):
    began = now()
    await awaitable
    return now() - began


async def warm_pool(**options):
    pool, connector = await full_pool(BatchingConnector(), **options)
    for _ in range(3):
        await read(pool)
    await settle()
    connector.batches.clear()
    return pool, connector


@virtual
async def test_a_burst_takes_a_few_round_trips_on_two_connections():
    pool, connector = await warm_pool(max_size=2)
    began = now()
    assert await asyncio.gather(*(read(pool, n) for n in range(1000))) == list(range(1000))
    assert now() - began < 10 * ROUND_TRIP
    assert max(depth for _, depth in connector.batches) == 128


@pytest.mark.parametrize("seconds", [QUICK, 0.002])
@virtual
async def test_the_first_burst_on_a_distant_server_shares(seconds):
    pool, connector = await full_pool(BatchingConnector(), max_size=1)
    connector.round_trip = 0.05
    took = await timed(asyncio.gather(*(read(pool, n, seconds) for n in range(100))))
    assert took < 100 * seconds + 12 * 0.05


@virtual
async def test_sharing_goes_on_when_the_round_trip_grows():
    pool, connector = await warm_pool(max_size=2)
    connector.round_trip = 0.05
    assert await timed(asyncio.gather(*(read(pool) for _ in range(200)))) < 8 * 0.05


@virtual
async def test_a_statement_that_sometimes_fails_goes_on_sharing():
    pool, _ = await warm_pool(max_size=2)
    for _ in range(10):
        reads = (read(pool, size=10 if n % 50 else Refused) for n in range(1, 101))
        await asyncio.gather(*reads, return_exceptions=True)
    assert pool.stats().batched_reads > 800


@virtual
async def test_every_read_is_counted_and_told_to_listeners():
    pool, _ = await warm_pool(max_size=2)
    pool.add_listener(recorder := Recorder())
    before = pool.stats()
    await asyncio.gather(*(read(pool) for _ in range(500)))
    after = pool.stats()
    assert after.requests - before.requests == 500
    assert after.batched_reads > 490
    assert len(recorder.seen["on_acquire"]) == len(recorder.seen["on_release"]) == 500
    for total, event in ("request_time", "on_acquire"), ("checkout_time", "on_release"):
        grown = getattr(after, total) - getattr(before, total)
        assert grown == pytest.approx(sum(recorder.seen[event]))


@virtual
async def test_a_batch_shows_among_the_holders():
    pool, _ = await warm_pool(max_size=2)
    for _ in range(20):
        spawn(read(pool))
    await settle()
    shared = pool.holders()[-1]
    assert shared.label == "19 reads"


@pytest.mark.parametrize("position", [1, 20, 99])
@pytest.mark.parametrize(("sql", "size"), [("usual", 5), ("usual", 2), ("other", 2)])
@virtual
async def test_nobody_waits_behind_a_read_that_blocks(position, sql, size):
    pool, _ = await warm_pool(max_size=size)
    for _ in range(2):
        await read(pool, sql=sql)
    reads = [read(pool, 0, 60, sql=sql) if n == position else read(pool) for n in range(100)]
    reads = [spawn(timed(each)) for each in reads]
    blocked = reads.pop(position)
    assert max(await asyncio.gather(*reads)) < 0.05
    assert await blocked < 60.1


@virtual
async def test_a_slow_statement_spreads_over_the_connections():
    pool, _ = await warm_pool(max_size=5)
    assert await timed(asyncio.gather(*(read(pool, 0, 1, sql="slow") for _ in range(10)))) < 2.1
    assert await timed(asyncio.gather(*(read(pool, 0, 1, sql="slow") for _ in range(10)))) < 2.01


@virtual
async def test_quick_reads_get_past_more_blocked_ones_than_there_are_connections():
    pool, _ = await warm_pool(max_size=2)
    await read(pool, sql="other")
    reads = [read(pool, 0, 60, sql="other") if n % 10 == 5 else read(pool) for n in range(50)]
    reads = [spawn(timed(each)) for each in reads]
    assert max(await asyncio.gather(*(t for n, t in enumerate(reads) if n % 10 != 5))) < 0.05


@virtual
async def test_a_statement_soon_shares_again_after_one_slow_run():
    pool, _ = await warm_pool(max_size=2)
    await read(pool, seconds=1)
    assert await timed(asyncio.gather(*(read(pool) for _ in range(100)))) < 5 * ROUND_TRIP


@virtual
async def test_a_statement_that_is_often_slow_stops_sharing():
    pool, _ = await warm_pool(max_size=5)
    for _ in range(10):
        before = pool.stats().batched_reads
        await asyncio.gather(*(read(pool, 0, QUICK if n % 20 else 0.05) for n in range(1, 101)))
    assert pool.stats().batched_reads == before


@virtual
async def test_a_statement_that_is_often_a_little_slow_stays_out_of_batches():
    pool, _ = await warm_pool(max_size=4)

    async def run(count):
        await asyncio.gather(*(read(pool, 0, QUICK if n % 20 else 0.015) for n in range(count)))

    await run(1000)
    before = pool.stats().batched_reads
    await run(3000)
    assert pool.stats().batched_reads == before


@virtual
async def test_a_statement_that_has_become_slower_is_seldom_measured():
    pool, connector = await warm_pool(max_size=5)
    await asyncio.gather(*(read(pool) for _ in range(100)))
    connector.batches.clear()
    took = await timed(asyncio.gather(*(read(pool, 0, 0.008) for _ in range(500))))
    assert took < 100 * (0.008 + ROUND_TRIP) + 0.05
    assert len(connector.batches) < 50


@virtual
async def test_a_read_that_fails_late_gives_its_own_error():
    pool, _ = await full_pool(BatchingConnector(), max_size=1, acquire_timeout=1)
    failing = await started(read(pool, 0, 2, Refused))
    await asyncio.sleep(1.5)
    spawn(use(pool, 10))
    with pytest.raises(Refused):
        await failing


@virtual
async def test_large_replies_are_not_piled_up():
    pool, connector = await warm_pool(max_size=2)
    reads = [read(pool, n, size=2**20) for n in range(100)]
    assert await asyncio.gather(*reads) == list(range(100))
    assert connector.most_bytes <= 3 * 2**20


@virtual
async def test_readers_and_borrowers_take_turns():
    pool, _ = await warm_pool(max_size=2)

    async def longest_wait(work):
        return max([await timed(work()) for _ in range(30)])

    readers = [spawn(longest_wait(lambda: read(pool))) for _ in range(200)]
    borrowers = [spawn(longest_wait(lambda: use(pool, ROUND_TRIP))) for _ in range(4)]
    assert max(await asyncio.gather(*readers, *borrowers)) < 8 * ROUND_TRIP


@virtual
async def test_queued_reads_meet_the_usual_limits():
    pool, _ = await warm_pool(max_size=1, max_waiters=5, acquire_timeout=1)
    async with pool.acquire():
        with pytest.raises(PoolDeadlock):
            await read(pool)
    await started(hold(pool))
    errors = await asyncio.gather(*(read(pool) for _ in range(7)), return_exceptions=True)
    assert [type(error) for error in errors] == [PoolTimeout] * 5 + [TooManyWaiters] * 2


@virtual
async def test_a_pool_with_a_setup_hook_does_not_share():
    async def setup(conn):
        await asyncio.sleep(0)

    pool, connector = await warm_pool(max_size=2, setup=setup)
    assert await asyncio.gather(*(read(pool, n) for n in range(50))) == list(range(50))
    assert not connector.batches


@pytest.mark.parametrize("turns", range(4))
@virtual
async def test_terminating_the_pool_answers_every_read(turns):
    pool, _ = await warm_pool(max_size=2)
    reads = asyncio.gather(*(read(pool) for _ in range(300)), return_exceptions=True)
    for _ in range(turns):
        await asyncio.sleep(0)
    pool.terminate()
    lone = {int, ConnectionResetError}  # a read that has its own connection ends as fetch would
    assert {type(outcome) for outcome in await reads} - lone == {PoolClosed}


@pytest.mark.parametrize("seed", range(10))
@virtual
async def test_each_read_gets_its_own_outcome_whatever_its_neighbours_do(seed):
    rng = random.Random(seed)
    pool, connector = await warm_pool(max_size=rng.randint(1, 4))
    expected = {}
    for value in range(600):
        odd = rng.choice(["slow", "large", "fails"]) if rng.random() < 0.02 else None
        size = {"large": 2**22, "fails": Refused}.get(odd, 10)
        sql = f"statement {rng.randrange(4)}"
        task = spawn(read(pool, value, 0.1 if odd == "slow" else QUICK, size, sql))
        expected[task] = (Refused, value) if odd == "fails" else value
        step = rng.random()
        if step < 0.05:
            victim = rng.choice(list(expected)[-20:])
            if victim.cancel():
                expected[victim] = "cancelled"
        elif step < 0.06 and connector.live:
            rng.choice(connector.live).dead = True
        elif step < 0.15:
            await asyncio.sleep(rng.choice([0, 0, ROUND_TRIP]))

    def outcome(task):
        if task.cancelled():
            return "cancelled"
        error = task.exception()
        return task.result() if error is None else (type(error), *error.args)

    await asyncio.wait(expected)
    assert {task: outcome(task) for task in expected} == expected
    assert pool.stats().batched_reads
    await asyncio.sleep(1)
    assert pool.stats().in_use == pool.stats().waiting == 0
