"""Faults like those of benchmarks/fault_trials.py. Options only size a pool or cut a wait."""

import asyncio
import contextlib
import itertools
import random
import time

import pytest

from asyncpool import PoolClosed, PoolTimeout, UncommittedWork
from tests.drivers.conformance.cancelling import CANCELLERS
from tests.drivers.conformance.database import INSERT
from tests.drivers.conformance.drivers import SERVERS, each_dirt
from tests.rig import eventually

from .checks import PATIENCE, filled, full_capacity, past_the_trust_window


async def fifty_requests(driver, pool):
    for number in range(50):
        assert await pool.fetchval(driver.sql("select 0 + ?"), number) == number


@pytest.mark.parametrize("loop_is", ["running", "blocked"])
async def test_a_restart_under_an_idle_pool_fails_no_request(driver, spare_db, loop_is):
    pool = await spare_db.open()
    await full_capacity(driver, pool)
    await filled(pool)
    if loop_is == "running":
        await asyncio.to_thread(spare_db.server.restart)
    else:
        spare_db.server.restart()
    await fifty_requests(driver, pool)
    await full_capacity(driver, pool)


@pytest.mark.parametrize("loop_is", ["running", "blocked"])
async def test_terminating_every_idle_backend_fails_no_request(driver, db, loop_is):
    pool = await db.open()
    await full_capacity(driver, pool)
    await filled(pool)
    if loop_is == "running":
        await asyncio.to_thread(db.kill_sessions)
    else:
        db.kill_sessions()
    await fifty_requests(driver, pool)
    await full_capacity(driver, pool)


async def test_idle_sockets_that_go_silent_are_replaced_together(driver, db, link):
    pool = await filled(await db.open(link.url))
    link.black_hole_existing()
    await past_the_trust_window(pool)
    # Trying them one after another would take ten times validation_timeout.
    async with pool.acquire(timeout=8) as conn:
        assert await driver.value(conn, "select 1") == 1
    await full_capacity(driver, pool)


async def test_total_silence_ends_in_a_timeout_and_then_in_recovery(driver, db, link):
    pool = await filled(await db.open(link.url))
    link.black_hole()
    await past_the_trust_window(pool)
    began = time.monotonic()
    with pytest.raises(PoolTimeout):
        await pool.acquire(timeout=1.3)
    assert 1.25 < time.monotonic() - began < pool.config.connect_timeout
    link.restore()
    await full_capacity(driver, pool)


async def test_an_outage_under_load_is_ridden_out_without_a_storm(driver, db, link):
    pool = await filled(await db.open(link.url))
    link.refuse()
    link.drop_all()
    began, attempts = time.monotonic(), link.attempts
    requests = []
    for _ in range(75):
        await asyncio.sleep(0.02)
        requests.append(asyncio.create_task(pool.fetchval("select 1")))
    assert 2 <= link.attempts - attempts <= 10 * (time.monotonic() - began)
    link.restore()
    async with asyncio.timeout(PATIENCE):
        assert await asyncio.gather(*requests) == [1] * 75


async def test_a_storm_of_cancellations_loses_nothing(driver, db):
    pool = await filled(await db.open())
    chance, numbers = random.Random(1), iter(range(1500))
    acknowledged, cancellations = set(), 0

    async def request(number):
        pause = driver.pause_query.format(chance.choice([0, 0.001, 0.004]))
        if number % 5 < 2:
            async with pool.transaction() as conn:
                await driver.rows(conn, INSERT, number, "x")
                await driver.rows(conn, pause)
            acknowledged.add(number)
        else:
            async with pool.acquire() as conn:
                await driver.rows(conn, pause)
                assert await driver.value(conn, "select 0 + ?", number) == number

    async def client():
        nonlocal cancellations
        for number in numbers:
            cancel = chance.choice(CANCELLERS)
            was_cancelled = await cancel(request(number), chance.uniform(0, 0.04))
            cancellations += was_cancelled

    async with asyncio.TaskGroup() as group:
        for _ in range(20):
            group.create_task(client())

    assert cancellations > 50
    await full_capacity(driver, pool)
    await eventually(lambda: not db.open_transactions() and len(db.sessions()) == 10)
    assert acknowledged <= set(await db.committed(pool))
    if driver.family == "postgres":  # asyncmy closes a connection whose query is cancelled
        assert pool.stats().connects <= 10 + cancellations / 20


@each_dirt(SERVERS)
async def test_what_a_cancelled_borrower_left_is_gone_for_the_next(driver, db, pool, dirt):
    async with pool.acquire() as conn:
        clean = await driver.run(conn, dirt.probe)
    with pytest.raises(asyncio.CancelledError):
        async with pool.acquire() as conn:
            for statement in dirt.statements:
                await driver.run(conn, statement)
            await driver.begin(conn)
            await driver.rows(conn, "select 1")
            raise asyncio.CancelledError
    async with pool.acquire() as conn:
        assert not pool.connector.in_transaction(conn)
        assert await driver.run(conn, dirt.probe) == clean


async def test_a_lock_is_freed_though_nobody_borrows_again(driver, db, pool):
    if driver.family == "postgres":
        take, is_free = "select pg_advisory_lock(7)", "select pg_try_advisory_lock(7)"
    else:
        take, is_free = "select get_lock('seven', 5)", "select is_free_lock('seven')"
    async with pool.acquire() as conn:
        await driver.run(conn, take)
        assert not db.outside(is_free)[0][0]
    await eventually(lambda: db.outside(is_free)[0][0])
    await eventually(lambda: not db.open_transactions())


async def test_200_tasks_on_5_connections_are_served_in_turn(driver, db):
    pool = await filled(await db.open(max_size=5))
    tickets, served = itertools.count(), []

    async def client():
        for _ in range(3):
            ticket = next(tickets)
            async with pool.acquire() as conn:
                served.append(ticket)
                await driver.value(conn, "select 1")

    await asyncio.gather(*(client() for _ in range(200)))
    assert len(served) == 600
    assert max(abs(ticket - turn) for turn, ticket in enumerate(served)) < 5


async def test_a_spike_isserved_by_the_warm_connections(db, link):
    pool = await filled(await db.open(link.url, min_idle=2, max_size=50))
    link.delay_connects(60)

    async def request():
        async with pool.acquire(timeout=PATIENCE):
            await asyncio.sleep(0.002)

    began = time.monotonic()
    await asyncio.gather(*(request() for _ in range(50)))
    # On a slow machine the spike lasts, and rightly starts more connects.
    assert pool.stats().connecting <= 3 + 6 * (time.monotonic() - began)


async def test_sustained_demand_opens_connections_side_by_side(driver, db, link):
    pool = await filled(await db.open(link.url, min_idle=2, max_size=20))
    link.delay_connects(0.15)
    demand = asyncio.create_task(full_capacity(driver, pool))
    most_at_once = 0
    while not demand.done():
        most_at_once = max(most_at_once, pool.stats().connecting)
        await asyncio.sleep(0.005)
    await demand
    assert most_at_once > 2


async def test_close_fails_the_waiters_and_ends_despite_a_lease(driver, db, caplog):
    pool = await filled(await db.open(max_size=2, close_timeout=0.5))
    leaked, returned = await pool.acquire(), await pool.acquire()
    await driver.begin(leaked)
    await driver.rows(leaked, INSERT, 1, "never committed")
    waiters = [asyncio.create_task(pool.fetchval("select 1")) for _ in range(20)]
    await eventually(lambda: pool.stats().waiting == 20)

    began = time.monotonic()
    closing = asyncio.create_task(pool.close())
    outcomes = await asyncio.gather(*waiters, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {PoolClosed}
    assert pool.stats().in_use == 2
    await pool.release(returned)
    await closing
    assert 0.45 < time.monotonic() - began < PATIENCE
    assert "test_scenarios.py" in caplog.text
    await eventually(lambda: not db.sessions())
    assert await db.committed(pool) == []


@pytest.mark.parametrize("error_is", ["raised", "caught"])
async def test_the_first_write_refused_by_a_demoted_primary_retires_the_generation(
    driver, db, spare_db, relay, error_is
):
    old, new, user = spare_db, db, "postgres"
    if driver.family == "mariadb":
        user = "writer"  # root may write on a read-only server
        for primary in (old, new):
            primary.outside("create user if not exists writer identified by 'writer'")
            primary.outside("grant select, insert on *.* to writer")
    address = relay(old.server.url_for(old.name, user, user))
    pool = await filled(await old.open(address.url))
    busy = await pool.acquire()
    await driver.run(busy, INSERT, 1, "before")

    if driver.family == "postgres":
        old.server.configure(default_transaction_read_only="on")
    else:
        old.server.sql("set global read_only = on")
    address.target_port = new.server.port

    # A ping may have given the pool warning, and then not even this write fails.
    with contextlib.suppress(driver.error, UncommittedWork):
        async with pool.transaction() as conn:
            with contextlib.suppress(driver.error if error_is == "caught" else ()):
                await driver.rows(conn, INSERT, 2, "refused")
    for number in range(10, 40):
        await pool.execute(db.insert, number, "after")
    await pool.release(busy)
    await eventually(lambda: not old.sessions())
    assert set(await new.committed(pool)) >= set(range(10, 40))
