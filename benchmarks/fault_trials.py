"""The faults. A trial returns whether a request failed, hung or saw leaked state, and the facts.

That one rule holds for every pool, with one exception: an error is the right answer while the
database cannot be reached at all, or the pool is closed.
"""

import asyncio
import dataclasses
import os
import random
import statistics
import time
from collections.abc import Callable

import asyncpg

from tests.drivers.conformance.cancelling import CANCELLERS
from tests.drivers.conformance.drivers import Dirt
from tests.drivers.conformance.drivers import Postgres as PostgresKnowledge
from tests.rig import Postgres, Relay

from . import pools
from .fault_pools import ACQUIRE_TIMEOUT

#: A request hangs if it has had neither an answer nor an error by then.
HANG = ACQUIRE_TIMEOUT + 10
now = time.perf_counter


@dataclasses.dataclass(frozen=True)
class Trial:
    """One fault. Trials that `only_wait` use little CPU, and so run side by side."""

    run: Callable
    title: str
    only_wait: bool


TRIALS = {}
_left_running = []


def trial(title, only_wait=False):
    """Declare `async def trial(pool, server)`."""

    def declare(run):
        TRIALS[run.__name__] = Trial(run, title, only_wait)
        return run

    return declare


def start(work):
    """Run `work` in a task that nobody has to wait for."""
    _left_running.append(asyncio.ensure_future(work))
    return _left_running[-1]


def raised(task):
    return task.done() and not task.cancelled() and task.exception() is not None


async def outcome(requests, errors_are_right=False):
    """Wait for the tasks of some requests, without cancelling them, and judge how they ended."""
    began = now()
    await asyncio.wait(requests, timeout=HANG)
    hung, errors = sum(not task.done() for task in requests), sum(map(raised, requests))
    failures = f"{errors} error{'s' * (errors > 1)}"
    if hung:
        hangs = "hangs" if len(requests) == 1 else f"{hung} hang"
        return True, f"{hangs}, {failures}" if errors else hangs
    ending = failures if errors else "served"
    return bool(errors) and not errors_are_right, f"{ending} in {now() - began:.1f} s"


async def fifty_requests(pool, sql="select 1"):
    errors, began = 0, now()
    for _ in range(50):
        await asyncio.wait([request := start(pool.request(sql))], timeout=HANG)
        if not request.done():
            return True, "hangs"
        errors += raised(request)
    return errors > 0, f"{errors} failed in {now() - began:.1f} s" if errors else "all served"


async def silence_idle(pool, server, silence):
    """Silence a pool that has been idle for a second, and return the next request."""
    relay = Relay(server.url)
    await pool.open(relay.url)
    await asyncio.sleep(1)
    silence(relay)
    return [start(pool.request())]


async def silence_busy(pool, server, silence):
    """Silence a pool whose connections are all in use, and return the requests under way."""
    relay = Relay(server.url)
    await pool.open(relay.url)
    silent = False

    async def client():
        while not silent:
            await pool.request("select pg_sleep(0.05)")

    clients = [start(client()) for _ in range(2 * pools.SIZE)]
    await asyncio.sleep(0.5)
    silence(relay)
    silent = True
    return clients


@trial("Restart under an idle pool, then 50 requests", only_wait=True)
async def restart(pool, server):
    await pool.open(server.url)
    await asyncio.to_thread(server.restart)
    return await fifty_requests(pool)


@trial("Idle backends terminated, then 50 requests", only_wait=True)
async def terminated(pool, server):
    await pool.open(server.url)
    await asyncio.to_thread(server.terminate_backends)
    return await fifty_requests(pool)


@trial("Open sockets go silent under an idle pool", only_wait=True)
async def idle_silent_sockets(pool, server):
    return await outcome(await silence_idle(pool, server, Relay.black_hole_existing))


@trial("All traffic goes silent under an idle pool", only_wait=True)
async def idle_silent_network(pool, server):
    return await outcome(await silence_idle(pool, server, Relay.black_hole), errors_are_right=True)


@trial(f"Open sockets go silent under {2 * pools.SIZE} requests", only_wait=True)
async def busy_silent_sockets(pool, server):
    return await outcome(await silence_busy(pool, server, Relay.black_hole_existing))


@trial(f"All traffic goes silent under {2 * pools.SIZE} requests", only_wait=True)
async def busy_silent_network(pool, server):
    return await outcome(await silence_busy(pool, server, Relay.black_hole), errors_are_right=True)


@trial("8 s outage at 50 requests/s", only_wait=True)
async def outage(pool, server):
    os.environ["PGSSLMODE"] = "disable"  # or a driver may dial twice for one attempt
    relay = Relay(server.url)
    await pool.open(relay.url)
    successes = []

    async def request():
        await pool.request()
        successes.append(now())

    async def arrive_until(end):
        requests = []
        while now() < end and not successes:
            requests.append(start(request()))
            await asyncio.sleep(0.02 - (now() - began) % 0.02)
        return requests

    relay.refuse()
    relay.drop_all()
    began, attempts = now(), relay.attempts
    during = await arrive_until(began + 8)
    dials = (relay.attempts - attempts) / 8
    relay.restore()
    returned = now()
    after = await arrive_until(returned + HANG)
    for requests, errors_are_right in ((after, False), (during, True)):
        failed, what = await outcome(requests, errors_are_right)
        if failed:
            return True, what
    return False, f"back in {successes[0] - returned:.2f} s, {dials:.0f} dials/s"


@trial("1,500 random cancellations")
async def cancellations(pool, server):
    server.configure(log_connections="on")
    await pool.open(server.url)
    chance, requests = random.Random(1), []
    plans = (
        (
            chance.choice(CANCELLERS),
            pool.transaction if chance.random() < 0.4 else pool.lease,
            chance.uniform(0, 0.02),
        )
        for _ in range(1500)
    )

    def dials():
        return server.log().count("connection authorized")

    async def request(borrow):
        async with borrow() as conn:
            await pool.run(conn, "select pg_sleep(0.01)")

    async def client():
        for cancel, borrow, delay in plans:
            requests.append(start(cancel(request(borrow), delay)))
            await asyncio.wait(requests[-1:], timeout=2)

    async def hold():
        await pool.run(await pool.borrow(), "select 1")

    dialled = dials()
    await asyncio.gather(*(client() for _ in range(15)))
    await asyncio.sleep(1)
    # A slot that was lost shows as a request that cannot be served.
    failed, what = await outcome(requests + [start(hold()) for _ in range(pools.SIZE)])
    return failed, what if failed else f"no slot lost, {dials() - dialled} redials"


@trial("Nine kinds of session state left behind")
async def leaks(pool, server):
    await pool.open(server.url, size=1)
    observer = await asyncpg.connect(server.url)
    transaction = Dirt(("begin", "select txid_current()"), "select txid_current_if_assigned()")
    leaked = 0
    for name, dirt in {"transaction": transaction, **PostgresKnowledge.dirt}.items():
        await pool.request("reset role")  # so that one leak does not spoil the next trial
        clean = await pool.request(dirt.probe)
        conn = await pool.borrow()
        for statement in dirt.statements:
            await pool.run(conn, statement)
        if name != "transaction":
            await pool.commit(conn)
        released = now()
        await pool.give_back(conn)
        if name == "advisory_lock":
            is_free = "select count(*) = 0 from pg_locks where locktype = 'advisory'"
            while not await observer.fetchval(is_free) and now() - released < 1:
                await asyncio.sleep(0.002)
            locked_for = now() - released
        leaked += await pool.request(dirt.probe) != clean
    lock = "" if locked_for >= 1 else f", lock freed in {locked_for * 1000:.0f} ms"
    return leaked > 0, f"{leaked} leaked{lock}"


@trial("200 tasks on 5 connections: the longest wait against the mean")
async def fairness(pool, server):
    await pool.open(server.url, size=5)
    waits, end = [], now() + 3

    async def client():
        while (asked := now()) < end:
            async with pool.lease() as conn:
                waits.append(now() - asked)
                await pool.run(conn, "select pg_sleep(0.005)")

    await asyncio.gather(*(client() for _ in range(200)))
    ratio = max(waits) / statistics.mean(waits[200:])  # the first 200 found a shorter line
    return False, f"{ratio:.1f}x"


@trial("Spike of 50 requests on 2 connections, with 150 ms connects; time to grow to 20")
async def spike(pool, server):
    relay = Relay(server.url)
    await pool.open(relay.url, size=50, warm=2)
    await asyncio.sleep(0.1)
    relay.delay_connects(0.15)
    began, attempts = now(), relay.attempts
    await asyncio.gather(*(pool.request("select pg_sleep(0.002)") for _ in range(50)))
    worst = now() - began
    await asyncio.sleep(1)
    opened = relay.attempts - attempts

    began = now()
    await pools.fill(pool.lease, 20)
    return False, f"{worst * 1000:.0f} ms, {opened} opened; {now() - began:.1f} s"


@trial("`close()` with 20 waiters and a leaked connection", only_wait=True)
async def close(pool, server):
    await pool.open(server.url, size=1)
    leaked = await pool.borrow()
    await pool.run(leaked, "select 1")
    waiters = [start(pool.request()) for _ in range(20)]
    await asyncio.sleep(0.2)
    began, waiting = now(), start(outcome(waiters, errors_are_right=True))
    await asyncio.wait([closing := start(pool.close())], timeout=HANG)
    ending = f"closed in {now() - began:.0f} s" if closing.done() else "never closes"
    failed, what = await waiting
    return failed, f"{what}, {ending}"


@trial("The primary turns read-only and its address moves, then 50 writes")
async def read_only(pool, server):
    write = "insert into notes values (1)"
    with Postgres() as successor:
        for primary in (server, successor):
            primary.sql("create table notes (n int)")
        address = Relay(server.url)
        await pool.open(address.url)
        await asyncio.gather(*(pool.request(write) for _ in range(50)))
        address.target_port = successor.port
        await asyncio.to_thread(server.configure, default_transaction_read_only="on")
        return await fifty_requests(pool, write)
