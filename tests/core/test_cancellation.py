"""A cancellation at any suspension point loses nothing and is never swallowed."""

import asyncio
import contextlib
import itertools
import types

import anyio
import pytest

from asyncpool import UncommittedWork
from tests.core.fakes import FakeConnector, QuickConnector, SingleWriterConnector, hang, takes
from tests.core.invariants import check_closed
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
    virtual_loop,
)


class Saboteur:
    """Cancels a coroutine at one of its suspensions: as it begins, or once the wait is over."""

    def __init__(self, point, manner, late):
        self.point, self.manner, self.late = point, manner, late
        self.struck = False

    async def run(self, work):
        """Returns whether `work` was cancelled."""
        self.task = asyncio.current_task()
        try:
            with anyio.CancelScope() as self.scope:
                await self._drive(work)
        except asyncio.CancelledError:
            return True
        return self.scope.cancelled_caught

    def _strike(self, _=None):
        self.struck = True
        if self.manner == "anyio":
            self.scope.cancel()
        else:
            self.task.cancel()

    @types.coroutine
    def _drive(self, work):
        error = None
        for point in itertools.count():
            try:
                awaited = work.send(None) if error is None else work.throw(error)
            except StopIteration:
                return
            if point == self.point and self.late and awaited is not None:
                awaited.add_done_callback(self._strike)  # runs just before the task wakes
            elif point == self.point or (self.struck and self.manner == "repeated"):
                asyncio.get_running_loop().call_soon(self._strike) if awaited else self._strike()
            try:
                error = yield awaited
            except BaseException as thrown:
                error = thrown


async def behind_a_holder(pool):
    await started(use(pool, 0.1))


async def behind_a_writer(pool):
    await started(write(pool, "other", 0.1))


async def gone_stale(pool):
    await asyncio.sleep(1)


async def emptied(pool):
    await pool.expire_connections()


async def write(pool, row="row", seconds=0.01):
    async with pool.transaction() as conn:
        await conn.begin(row)
        await asyncio.sleep(seconds)


async def by_hand(pool):
    conn = await pool.acquire()
    try:
        await conn.query(0.01)
    finally:
        await pool.release(conn)


async def forget_to_commit(pool):
    with contextlib.suppress(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.begin("lost")


async def shortcut(pool):
    await pool.execute("statement")


async def health(pool):
    await pool.health()


def at_every_point(scenario, manner):
    """Run `scenario` with a cancellation at each suspension point in turn."""
    for late in (False, True):
        for point in itertools.count():
            saboteur = Saboteur(point, manner, late)
            with virtual_loop() as loop:
                loop.run_until_complete(scenario(saboteur))
            if not saboteur.struck:
                break
        assert point > 0


def slow(kind=FakeConnector):
    steps = ("connect", "ping", "rollback", "reset", "begin", "commit", "close", "setup")
    return kind(**dict.fromkeys(steps, takes(0.01)))


manners = pytest.mark.parametrize("manner", ["once", "repeated", "anyio"])


@manners
@pytest.mark.parametrize("kind", [FakeConnector, QuickConnector, SingleWriterConnector])
@pytest.mark.parametrize("work", [use, by_hand, write, forget_to_commit, shortcut])
def test_borrowing(work, kind, manner):
    for prepare in (behind_a_holder, behind_a_writer, gone_stale, emptied):

        async def scenario(saboteur, prepare=prepare):
            connector = slow(kind)
            pool, _ = await full_pool(
                connector, max_size=1, setup=lambda _: connector.step("setup")
            )
            await prepare(pool)
            victim = spawn(saboteur.run(work(pool)))
            await asyncio.sleep(0)
            await spawn(write(pool, "next"))
            cancelled = await victim
            # anyio holds back a cancellation until the next wait, if the present one is over.
            assert cancelled == saboteur.struck or (manner == "anyio" and saboteur.late)
            assert ("row" in connector.committed) == (work is write and not cancelled)
            await asyncio.sleep(0.1)
            assert pool.stats().idle == 1
            assert "ping_failed" not in closes(pool)

        at_every_point(scenario, manner)


@manners
def test_open(manner):
    async def scenario(saboteur):
        pool = new_pool(slow(), max_size=2)
        if await spawn(saboteur.run(pool.open())):
            await settle()
            assert not pool.is_open
            check_closed(pool)
        await pool.open()
        await use(pool)

    at_every_point(scenario, manner)


@manners
def test_close(manner):
    async def scenario(saboteur):
        pool, _ = await full_pool(slow(), max_size=3, close_timeout=1)
        await started(hold(pool))
        await started(use(pool, 0.1))
        cancelled = await spawn(saboteur.run(pool.close()))
        assert cancelled == saboteur.struck or manner == "anyio"
        await settle()
        check_closed(pool)

    at_every_point(scenario, manner)


@manners
def test_health(manner):
    async def scenario(saboteur):
        pool, connector = await full_pool(slow(), max_size=1)
        await spawn(saboteur.run(health(pool)))
        await asyncio.sleep(1)
        assert (pool.stats().idle, closes(pool)) == (1, {})
        assert connector.calls["ping"] <= 1

    at_every_point(scenario, manner)


@pytest.mark.parametrize("cancel_first", [True, False])
@virtual
async def test_when_cancel_and_handoff_coincide_the_next_waiter_gets_the_connection(cancel_first):
    pool, _ = await full_pool(max_size=1)
    conn = await pool.acquire()
    first, second = await started(hold(pool)), await started(hold(pool, 0))
    if cancel_first:
        first.cancel()
    await pool.release(conn)
    first.cancel()
    await settle()
    assert first.cancelled()
    assert second.result() == 0


@virtual
async def test_the_reply_to_a_cancelled_query_never_reaches_the_next_borrower():
    pool, _ = await full_pool(QuickConnector(), max_size=1)
    (await started(use(pool, 1))).cancel()
    assert await use(pool) == 1
    assert closes(pool) == {"interrupted": 1}


@virtual
async def test_a_cancelled_transaction_on_a_silent_socket_ends_promptly_and_frees_its_slot():
    pool, connector = await full_pool(max_size=1)
    writer = await started(write(pool, seconds=60))
    connector.steps["close"] = hang
    connector.made[0].silent = True
    began = now()
    writer.cancel()
    await asyncio.wait([writer])
    assert now() - began == pytest.approx(0.2)  # its short wait for the rollback
    assert await use(pool, timeout=3.1) == 1


@virtual
async def test_a_waiter_cancelled_just_before_the_pool_stops_is_settled_once():
    pool, _ = await full_pool(max_size=1)
    await started(hold(pool))
    waiter = await started(use(pool))
    waiter.cancel()
    pool.terminate()
    await settle()
    assert waiter.cancelled()


@virtual
async def test_lost_writes_are_logged_if_their_borrower_is_cancelled_before_it_is_told(caplog):
    pool, _ = await full_pool(slow(), max_size=1)
    (await started(forget_to_commit(pool))).cancel()
    await asyncio.sleep(1)
    assert "rolled back uncommitted writes" in caplog.text
