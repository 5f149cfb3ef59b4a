"""Queued writes that share a commit. tests/differential compares their outcomes with sqlite3's."""

import asyncio
import contextlib
import decimal
import enum
import random
import sqlite3
import sys
import threading

import pytest

from asyncpool import PoolClosed, PoolTimeout
from asyncpool.drivers.aiosqlite import AiosqliteConnector, bytecode, group_commit
from asyncpool.drivers.aiosqlite.file import OpenFile
from asyncpool.sql import write_group
from asyncpool.sql.commits import on_commit
from tests.core.fakes import Recorder
from tests.rig.waiting import eventually

ADD = "insert into items (name) values (?)"


class Trace(list):
    """The statements that have started. It can hold the thread at the start of one."""

    def __init__(self):
        self.hold_at, self.is_holding, self.go_on = None, False, threading.Event()

    async def init(self, conn):
        await conn.set_trace_callback(self.note)

    def note(self, sql):
        self.append(sql)
        if self.hold_at is not None and self.hold_at in sql:
            self.hold_at, self.is_holding = None, True
            self.go_on.wait(20)

    def held(self):
        return eventually(lambda: self.is_holding)


@pytest.fixture
def trace():
    trace = Trace()
    yield trace
    trace.go_on.set()


@pytest.fixture
async def pool(open_pool, trace):
    return await open_pool(max_size=1, init=trace.init)


@pytest.fixture
def no_time_limits(monkeypatch):
    """Has load play no part in who shares with whom."""
    monkeypatch.setattr(write_group, "_OPEN_FOR", 60)
    monkeypatch.setattr(group_commit, "_TIME_LIMIT", 60)


async def queue_up(pool, *writes):
    """Start writes that reach the front of the queue together. A name stands for its insert."""
    async with pool.transaction():
        calls = [pool.execute(ADD, each) if isinstance(each, str) else each for each in writes]
        tasks = [asyncio.create_task(call) for call in calls]
        await asyncio.sleep(0)
        assert pool.stats().waiting == len(tasks)
    return tasks


def added(outsider):
    return "".join(name for (name,) in outsider.execute("select name from items where id >= 100"))


async def outcomes(tasks):
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return [type(each) if isinstance(each, BaseException) else each for each in results]


@pytest.mark.usefixtures("no_time_limits")
async def test_one_commit_comes_before_every_answer(pool, trace, outsider):
    trace.hold_at = "'c'"
    tasks = await queue_up(
        pool,
        "a",
        pool.execute("insert into items values (100, 'taken by a')"),
        pool.fetchval(ADD + " returning id", "b"),
        pool.executemany(ADD, [("c",), ("d",)]),
    )
    answered = []
    for task in tasks:
        task.add_done_callback(answered.append)
    await trace.held()
    trace.clear()
    assert (answered, added(outsider), len(pool.holders())) == ([], "", 1)
    trace.go_on.set()
    assert await outcomes(tasks) == [1, sqlite3.IntegrityError, 101, None]
    assert (answered, added(outsider), trace.count("COMMIT")) == (tasks, "abcd", 1)


@pytest.mark.usefixtures("no_time_limits")
async def test_steady_writers_keep_sharing_and_a_lone_one_does_not_wait(pool, trace, hops):
    async def write():
        for _ in range(10):
            await pool.execute(ADD, "a")

    await asyncio.gather(*(write() for _ in range(50)))
    assert trace.count("COMMIT") <= 12
    trace.clear(), hops.clear()
    await write()
    assert (len(hops), len(trace)) == (10, 30)


@pytest.mark.usefixtures("no_time_limits")
async def test_a_transaction_keeps_its_place_among_them(pool, trace, outsider):
    async def transaction():
        async with pool.transaction() as conn:
            assert added(outsider) == "ab"
            await conn.execute(ADD, ("c",))

    await asyncio.gather(*await queue_up(pool, "a", "b", transaction(), "d", "e"))
    assert (added(outsider), trace.count("COMMIT")) == ("abcde", 4)


@pytest.mark.usefixtures("no_time_limits")
@pytest.mark.parametrize(
    ("hold_at", "victim", "stored"),
    [
        ("'b'", 0, "bcd"),  # the leader, whose group is lost
        ("'b'", 2, "abd"),  # not started
        ("'c'", 1, "abcd"),  # too late
        ("'d'", 3, "abcd"),
    ],
)
async def test_cancelling_one_changes_no_other(pool, trace, outsider, hold_at, victim, stored):
    trace.hold_at = hold_at
    tasks = await queue_up(pool, *"abcd")
    await trace.held()
    tasks[victim].cancel()
    await asyncio.sleep(0)
    trace.go_on.set()
    assert await outcomes(tasks) == [asyncio.CancelledError if n == victim else 1 for n in range(4)]
    assert added(outsider) == stored


@pytest.mark.usefixtures("no_time_limits")
@pytest.mark.parametrize("victim", [0, 1])
async def test_cancelling_between_the_commit_and_the_answers(
    pool, trace, outsider, monkeypatch, victim
):
    monkeypatch.setattr(write_group, "CLEANUP_WAIT", 60)
    tasks = await queue_up(pool, *"abc")
    trace.hold_at = "just committed"
    monkeypatch.setattr(OpenFile, "check", lambda _: trace.note("just committed"))
    await trace.held()
    tasks[victim].cancel()
    assert not (await asyncio.wait(tasks[1:], timeout=0.01))[0]
    trace.go_on.set()
    assert await outcomes(tasks) == [asyncio.CancelledError if n == victim else 1 for n in range(3)]
    assert added(outsider) == "abc"


async def test_cancelling_at_random_loses_and_repeats_nothing(open_pool, outsider):
    pool, chance = await open_pool(settings={"synchronous": "off"}), random.Random(3)
    acknowledged, begun = set(), []

    async def client():
        for _ in range(60):
            begun.append(name := str(len(begun)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(chance.choice([None, chance.uniform(0, 0.002)])):
                    await pool.execute(ADD, name)
                acknowledged.add(name)

    await asyncio.gather(*(client() for _ in range(20)))
    await pool.execute("select 1")
    stored = [name for (name,) in outsider.execute("select name from items where id >= 100")]
    assert stored == sorted(set(stored), key=int)
    assert acknowledged <= set(stored)
    assert not any(pool.stats().closes.values())


@pytest.mark.parametrize("ahead", ["", "ab"])
async def test_a_slow_write_delays_no_earlier_one_and_no_timeout(pool, outsider, endless, ahead):
    async def impatient():
        pool.reconfigure(acquire_timeout=0.3, validate_after=None)
        await pool.execute(ADD, "x")

    pool.reconfigure(acquire_timeout=None)
    slow = pool.execute(endless + "update counter set n = (select count(*) from numbers)")
    *earlier, slow, patient, impatient = await queue_up(pool, *ahead, slow, "c", impatient())
    await asyncio.gather(*earlier)
    assert (await outcomes([impatient]), added(outsider)) == ([PoolTimeout], ahead)
    slow.cancel()
    await patient
    assert added(outsider) == ahead + "c"


async def test_writers_stay_queued_while_another_process_has_the_lock(pool, outsider):
    tasks = await queue_up(pool, *"abcd")
    outsider.execute("begin immediate")
    await eventually(lambda: pool.connector._peers.waiters and pool.stats().waiting == 3)
    tasks[0].cancel()
    outsider.execute("commit")
    assert await outcomes(tasks[1:]) == [1, 1, 1]
    assert added(outsider) == "bcd"


async def test_a_reader_that_holds_up_the_commit_fails_nobody(open_pool, outsider):
    pool = await open_pool(settings={"journal_mode": "delete"})
    tasks = await queue_up(pool, *"abc")
    reading = outsider.execute("select * from items")
    await eventually(lambda: pool.connector._peers.waiters)
    reading.close()
    assert (await outcomes(tasks), added(outsider)) == ([1, 1, 1], "abc")


@pytest.mark.usefixtures("no_time_limits")
async def test_close_lets_a_group_finish_and_fails_the_rest(pool, trace, outsider):
    trace.hold_at = "'b'"
    tasks = await queue_up(pool, "a", "b", pool.execute("update counter set n = changes()"), "c")
    await trace.held()
    closing = asyncio.create_task(pool.close())
    await asyncio.sleep(0)
    trace.go_on.set()
    assert (await outcomes(tasks), added(outsider)) == ([1, 1, PoolClosed, PoolClosed], "ab")
    await closing


@pytest.mark.usefixtures("no_time_limits")
async def test_terminate_answers_everyone(pool, trace, outsider):
    trace.hold_at = "'b'"
    tasks = await queue_up(pool, *"abc")
    await trace.held()
    pool.terminate()
    trace.go_on.set()
    leader, *followers = await outcomes(tasks)
    assert issubclass(leader, Exception)
    assert (followers, added(outsider)) == ([PoolClosed, PoolClosed], "")


@pytest.mark.usefixtures("no_time_limits")
async def test_a_commit_to_a_deleted_file_fails_everyone(pool, trace, path):
    trace.hold_at = "'c'"
    tasks = await queue_up(pool, *"abc")
    await trace.held()
    path.unlink()
    trace.go_on.set()
    assert await outcomes(tasks) == [sqlite3.OperationalError] * 3


async def test_counters_do_not_pass_from_one_caller_to_the_next(pool, outsider):
    await pool.execute(
        "create trigger peek after update on counter begin "
        "insert into items (name) values (changes()); end"
    )
    peeks = [
        pool.execute("insert into items (name) values (last_insert_rowid())"),
        pool.execute("insert into items (name) values (total_changes())"),
        pool.execute("update counter set n = 1"),
    ]
    await asyncio.gather(*await queue_up(pool, "a", peeks[0], "b", peeks[1], "c", peeks[2]))
    assert added(outsider) == "a0b0c0"


@pytest.mark.usefixtures("no_time_limits")
async def test_adapted_parameters_share(pool, trace, outsider, monkeypatch):
    adapted, letter = [], enum.StrEnum("Letter", "a").a
    key = decimal.Decimal, sqlite3.PrepareProtocol
    monkeypatch.setitem(sqlite3.adapters, key, lambda n: adapted.append(n) or str(n))
    values = decimal.Decimal(1), letter, decimal.Decimal(2)
    tasks = await queue_up(pool, *(pool.execute(ADD, value) for value in values))
    trace.clear()
    await asyncio.gather(*tasks)
    assert (added(outsider), adapted, trace.count("COMMIT")) == ("1a2", [1, 2], 1)


@pytest.mark.usefixtures("no_time_limits")
@pytest.mark.parametrize(
    ("writes", "failed", "commits"),
    [
        ("item 100, order 1, order 100, order 2", None, 1),
        ("order 1, order 2, item 100, order 100", None, 2),
        ("order 100, item 100, item 101, order 100", 0, 3),
        ("item 101, order 1, order 100, item 100", 2, 5),
        ("order 100, item 200, item 201, item 202", 0, 3),
    ],
)
async def test_deferred_foreign_keys_share(pool, trace, outsider, writes, failed, commits):
    outsider.executescript(
        "create table orders (id references items deferrable initially deferred);"
        "insert into orders values (200)"  # an orphan, whose repair would cancel out a violation
    )
    rows = map(str.split, writes.split(","))
    calls = [pool.execute(f"insert into {table}s (id) values (?)", int(n)) for table, n in rows]
    tasks = await queue_up(pool, *calls)
    trace.clear()
    assert await outcomes(tasks) == [sqlite3.IntegrityError if n == failed else 1 for n in range(4)]
    assert trace.count("COMMIT") == commits


@pytest.mark.parametrize("opcode", ["FkCounter", "Halt", "Function"])
async def test_nothing_shares_if_sqlite_renames_an_opcode(pool, trace, monkeypatch, opcode):
    def renamed(program, builtins, kind_of=bytecode._kind_of):
        rows = [(n, name.replace(opcode, "New"), *rest) for n, name, *rest in program]
        return kind_of(rows, builtins)

    monkeypatch.setattr(bytecode, "_kind_of", renamed)
    monkeypatch.setattr(bytecode, "_reads_samples_right", bytecode._reads_samples_right.__wrapped__)
    tasks = await queue_up(pool, *"abc")
    trace.clear()
    assert (await outcomes(tasks), trace.count("COMMIT")) == ([1, 1, 1], 3)


async def test_a_migration_by_another_process_is_noticed(single, outsider):
    def round_of_writes():
        orders = (single.execute("insert into orders values (?)", n) for n in (1, 100))
        return queue_up(single, *orders, "a")

    outsider.execute("create table orders (item)")
    assert await outcomes(await round_of_writes()) == [1, 1, 1]
    outsider.executescript(
        "delete from items where id = 100; drop table orders;"
        "create table orders (item references items deferrable initially deferred)"
    )
    assert await outcomes(await round_of_writes()) == [1, sqlite3.IntegrityError, 1]


async def test_what_a_borrower_leaves_without_a_reset_is_heeded(open_pool):
    pool = await open_pool(max_size=1, reset="transaction", settings={"foreign_keys": False})
    await pool.execute("create table orders (item references items deferrable initially deferred)")
    await asyncio.gather(
        *await queue_up(pool, pool.execute("insert into orders values (?)", 1), "")
    )
    async with pool.acquire() as conn:
        await conn.execute("pragma foreign_keys = on")
    tasks = await queue_up(pool, pool.execute("insert into orders values (?)", 101), "a")
    assert await outcomes(tasks) == [sqlite3.IntegrityError, 1]


@pytest.mark.parametrize("hook", ["setup", "reset", "override"])
async def test_hooks_run_for_each_write(open_pool, path, hook):
    calls = []

    async def note(conn):
        calls.append(conn)

    class Overriding(AiosqliteConnector):
        async def execute(self, conn, sql, args):
            await note(conn)
            return await super().execute(conn, sql, args)

    pool = await (open_pool(Overriding(path)) if hook == "override" else open_pool(**{hook: note}))
    await asyncio.gather(*(pool.execute(ADD, "a") for _ in range(10)))
    await eventually(lambda: len(calls) == 10)


async def test_the_progress_handler_of_init_stays(open_pool):
    steps = []
    pool = await open_pool(
        max_size=1, init=lambda conn: conn.set_progress_handler(lambda: steps.append(1), 1)
    )
    await asyncio.gather(*await queue_up(pool, *"abc"))
    steps.clear()
    await pool.fetch("select * from items")
    assert steps


async def test_each_write_is_counted_and_reported(pool):
    async def write(name):
        on_commit.set(lambda: reported.append(name))
        await pool.execute("insert into items (name) values (?)", name)

    reported, listener, before = [], Recorder(), pool.stats()
    pool.add_listener(listener)
    await asyncio.gather(*(write(name) for name in "abcde"))
    after = pool.stats()
    assert reported == list("abcde")
    assert after.requests - before.requests == 5
    assert len(listener.seen["on_acquire"]) == len(listener.seen["on_release"]) == 5
    assert (after.waiting, after.in_use) == (0, 0)


LEDGER = """
import asyncio, itertools, os, resource, sqlite3, sys
import asyncpool

async def main():
    numbers = itertools.count(int(sys.argv[2]))

    async def client():
        while (n := next(numbers)) < int(sys.argv[3]):
            try:
                await pool.execute("insert into ledger values (?, 1), (?, zeroblob(?))", n, n, 900)
                os.write(1, b"stored %d\\n" % n)
            except sqlite3.OperationalError:
                os.write(1, b"failed %d\\n" % n)

    url, settings = "sqlite:///" + sys.argv[1], {"journal_mode": os.path.basename(sys.argv[1])}
    async with asyncpool.create_pool(url, max_size=1, settings=settings) as pool:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[4]),) * 2)
        await asyncio.gather(*(client() for _ in range(50)))

asyncio.run(main())
"""


async def run_ledger(path, first, last, file_size=2**40, kill_after=None):
    """Returns the numbers that a child process was told are stored, and those that are."""
    arguments = map(str, (path, first, last, file_size))
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", LEDGER, *arguments, stdout=asyncio.subprocess.PIPE
    )
    answers = {b"stored": set(), b"failed": set()}
    async for line in child.stdout:
        answers[line.split()[0]].add(int(line.split()[1]))
        if len(answers[b"stored"]) == kill_after:
            child.kill()
    assert await child.wait() == (-9 if kill_after else 0)
    with contextlib.closing(sqlite3.connect(path)) as raw:
        assert raw.execute("pragma integrity_check").fetchall() == [("ok",)]
        counts = dict(raw.execute("select n, count(*) from ledger group by n"))
    assert set(counts.values()) == {2}
    return answers[b"stored"], answers[b"failed"], set(counts)


@pytest.fixture(params=["wal", "delete"])
def ledger(tmp_path, request):
    """A file that is named after its journal mode."""
    path = tmp_path / request.param
    with contextlib.closing(sqlite3.connect(path)) as raw:
        raw.execute("create table ledger (n, data)")
    return path


async def test_every_answered_write_survives_kill_9(ledger):
    for first in (0, 10**6):
        kill_after = random.randrange(200, 2000)
        answered, _, stored = await run_ledger(ledger, first, 10**9, kill_after=kill_after)
        assert answered <= stored
        assert max(stored) - first + 1 == len({n for n in stored if n >= first})  # no gaps


async def test_a_disk_that_fills_at_the_commit_fails_only_what_does_not_fit(ledger):
    # Fifty together need more than is left, but the first few of them fit.
    answered, failed, stored = await run_ledger(ledger, 0, 51, file_size=45_000)
    assert answered == stored
    assert len(answered) > 1
    assert failed == set(range(51)) - stored != set()
