"""Other loops, forks and shutdown, with real sockets."""

import asyncio
import gc
import json
import signal
import subprocess
import sys
import time

import pytest

from asyncpool import ConnectionReleased, PoolError
from tests.drivers.conformance.database import INSERT
from tests.rig import eventually

from .checks import PATIENCE, filled, full_capacity

PRELUDE = """
import asyncio, gc, json, logging, os, signal, sys
import asyncpool

# The parent's loop does stand still while it waits for a child.
logging.getLogger("asyncpool").addFilter(lambda record: "loop was blocked" not in record.msg)

url, options, session_query = json.loads(sys.argv[1])
pool = asyncpool.create_pool(url, max_size=1, close_timeout=0.2, **options)
"""

FORK = """
async def child():
    print(await pool.fetchval(session_query), flush=True)
    await pool.close()

loop = asyncio.new_event_loop()
loop.run_until_complete(pool.open())
print(loop.run_until_complete(pool.fetchval(session_query)), flush=True)
for work in (child, None):
    if os.fork() == 0:
        if work is None:
            del pool
        else:
            asyncio.run(work())
        gc.collect()
        sys.exit()  # not os._exit, so that finalizers run
    assert os.wait()[1] == 0
print(loop.run_until_complete(asyncio.wait_for(pool.fetchval(session_query), 10)))
loop.run_until_complete(pool.close())
loop.close()
"""

LEAK_AT_SIGTERM = """
async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with pool:
        leaked = await pool.acquire(label="the leaky one")
        print("serving", flush=True)
        await stop.wait()

asyncio.run(main())
"""


def start(db, program):
    arguments = [db.driver.url(db.url), db.driver.options, db.driver.session_query]
    command = [sys.executable, "-c", PRELUDE + program, json.dumps(arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        output, errors = process.communicate(timeout=3 * PATIENCE)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output, errors


async def test_a_forked_child_starts_afresh_and_leaves_the_parents_sockets_alone(db):
    output, errors = finish(start(db, FORK))
    before, in_child, after = output.split()
    assert before == after != in_child
    assert errors == ""


async def test_a_leaked_lease_at_sigterm_is_named_and_does_not_keep_the_process(db):
    process = start(db, LEAK_AT_SIGTERM)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    _, errors = finish(process)
    assert "the leaky one" in errors
    await eventually(lambda: not db.sessions())


async def test_use_from_another_loop_is_named_and_harms_nothing(pool):
    with pytest.raises(PoolError, match="loop"):
        await asyncio.to_thread(asyncio.run, pool.fetchval("select 1"))
    assert await pool.fetchval("select 1") == 1


async def test_a_closed_pool_can_be_opened_on_another_loop(driver, db, loop_factory):
    pool = db.create_pool(max_size=2)

    async def use():
        async with pool:
            return await full_capacity(driver, pool)

    def use_on_a_new_loop():
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            return runner.run(use())

    assert (await asyncio.to_thread(use_on_a_new_loop)).isdisjoint(await use())


async def test_close_lets_a_borrower_finish_its_transaction(driver, db, pool):
    async with pool.transaction() as conn:
        closing = asyncio.create_task(pool.close())
        await eventually(lambda: not pool.is_open)
        await driver.rows(conn, INSERT, 1, "in time")
    await closing
    assert await db.committed(pool) == [1]


async def test_close_stops_a_query_that_outlasts_it(driver, db):
    pool = await db.open(max_size=1, close_timeout=0.1)
    borrower = asyncio.create_task(pool.fetchval(driver.slow_query))
    await eventually(lambda: pool.stats().in_use)
    await asyncio.sleep(0.05)
    await pool.close()
    await asyncio.wait([borrower], timeout=PATIENCE)
    assert borrower.exception()
    await eventually(lambda: not db.sessions())
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_close_ends_on_a_silent_network(driver, db, link):
    pool = await db.open(link.url, max_size=3, close_timeout=0.2)
    await full_capacity(driver, pool)
    conn = await pool.acquire()
    await driver.rows(conn, "select 1")
    link.black_hole()
    began = time.monotonic()
    await pool.close()
    assert time.monotonic() - began < PATIENCE / 2
    assert asyncio.all_tasks() == {asyncio.current_task()}
    link.restore()
    await eventually(lambda: not db.sessions())


async def test_terminate_drops_every_connection_lent_or_not(driver, db):
    pool = await filled(await db.open(max_size=3))
    conn = await pool.acquire()
    await driver.begin(conn)
    await driver.rows(conn, INSERT, 1, "lost")
    pool.terminate()
    with pytest.raises(ConnectionReleased):
        await driver.rows(conn, "commit")
    await eventually(lambda: not db.sessions())
    assert await db.committed(pool) == []


async def test_connections_reach_their_lifetime_under_load_and_no_request_notices(driver, db):
    pool = await db.open(max_size=3, max_lifetime=0.2)
    sessions = set()

    async def client():
        while len(sessions) < 9:
            sessions.add(await pool.fetchval(driver.session_query))

    async with asyncio.timeout(PATIENCE):
        await asyncio.gather(*(client() for _ in range(6)))
    assert pool.stats().closes["max_lifetime"] >= 6


async def test_closing_at_any_step_of_a_connect_is_quiet(db, loop_errors):
    for turns in range(12):
        pool = await db.create_pool(max_size=1, open_timeout=None)
        for _ in range(turns):
            await asyncio.sleep(0)
        await pool.close()
    await eventually(lambda: not db.sessions())
    gc.collect()
    assert loop_errors == []
