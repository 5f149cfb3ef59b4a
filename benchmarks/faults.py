"""Eleven faults, timed on asyncpool and its peers: `python -m benchmarks.faults [--markdown]`.

Every pool has its defaults, apart from its size. Each trial has a process and a PostgreSQL of its
own, so a pool that hangs costs only that trial. A trial returns whether it passed, and the figure
that it measured. The exit status is 1 if asyncpool fails one.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import logging
import multiprocessing
import os
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import asyncpg

from tests.drivers.conformance.cancelling import CANCELLERS
from tests.drivers.conformance.drivers import Dirt
from tests.drivers.conformance.drivers import Postgres as PostgresKnowledge
from tests.rig import Postgres, Relay

from . import pools
from .fault_pools import ACQUIRE_TIMEOUT, VARIANTS, WITH_DEFAULTS
from .report import table

CLOSE_TIMEOUT = 10
LONGEST_TRIAL = 45
now = time.perf_counter


@dataclasses.dataclass(frozen=True)
class Trial:
    """One fault. If it `only_waits`, all the pools go through it at the same time."""

    run: Callable
    title: str
    must_hold: str
    only_waits: bool


TRIALS = {}
_left_running = []


def trial(title, must_hold, only_waits=False):
    """Declare `async def trial(pool, server)`."""

    def declare(run):
        TRIALS[run.__name__] = Trial(run, title, must_hold, only_waits)
        return run

    return declare


def start(work):
    """Run `work` in a task that nobody has to wait for."""
    _left_running.append(asyncio.ensure_future(work))
    return _left_running[-1]


async def within(seconds, work):
    """Return the task of `work` once it is done, or else after `seconds`, without cancelling it."""
    task = start(work)
    await asyncio.wait([task], timeout=seconds)
    return task


def succeeded(task):
    return task.done() and not task.cancelled() and task.exception() is None


async def errors_in_fifty(pool, sql="select 1"):
    return sum([not succeeded(await within(5, pool.request(sql))) for _ in range(50)])


async def observe(server):
    """Open a connection that is not counted among the pool's."""
    return await asyncpg.connect(server.url, server_settings={"application_name": "rig"})


@trial("Restart under an idle pool", "no error in the next 50 requests")
async def restart(pool, server):
    await pool.open(server.url)
    await asyncio.to_thread(server.restart)
    errors = await errors_in_fifty(pool)
    return errors == 0, f"{errors} failed"


@trial("Idle backends terminated", "no error in the next 50 requests")
async def terminated(pool, server):
    await pool.open(server.url)
    await asyncio.to_thread(server.terminate_backends)
    errors = await errors_in_fifty(pool)
    return errors == 0, f"{errors} failed"


@trial("Idle sockets go silent", "a request succeeds within 2 s", only_waits=True)
async def silent_sockets(pool, server):
    relay = Relay(server.url)
    await pool.open(relay.url)
    await asyncio.sleep(1)
    relay.black_hole_existing()
    began = now()
    request = await within(10, pool.request())
    if not succeeded(request):
        return False, "an error" if request.done() else "hangs"
    return now() - began <= 2, f"{now() - began:.2f} s"


@trial(
    "All traffic goes silent",
    f"a timeout error within the acquire timeout ({ACQUIRE_TIMEOUT} s) + 10%",
    only_waits=True,
)
async def silent_network(pool, server):
    relay = Relay(server.url)
    await pool.open(relay.url)
    await asyncio.sleep(1)
    relay.black_hole()
    began = now()
    request = await within(ACQUIRE_TIMEOUT * 1.2, pool.request())
    if not request.done():
        return False, "hangs"
    took, error = now() - began, type(request.exception()).__name__
    return "Timeout" in error and took <= ACQUIRE_TIMEOUT * 1.1, f"{error}, {took:.1f} s"


@trial(
    "8 s outage at 50 requests/s",
    "a success within 0.5 s of the server's return; at most 10 connect attempts/s until then",
)
async def outage(pool, server):
    os.environ["PGSSLMODE"] = "disable"  # or a driver may dial twice for one attempt
    relay = Relay(server.url)
    await pool.open(relay.url)
    successes = []

    async def request():
        await pool.request()
        successes.append(now())

    async def arrive_until(end):
        while now() < end and not successes:
            start(request())
            await asyncio.sleep(0.02 - (now() - began) % 0.02)

    relay.refuse()
    relay.drop_all()
    began, attempts = now(), relay.attempts
    await arrive_until(began + 8)
    dials = (relay.attempts - attempts) / 8
    relay.restore()
    returned = now()
    await arrive_until(returned + 12)
    if not successes:
        return False, f"over 12 s late, {dials:.1f} dials/s"
    late = successes[0] - returned
    return late <= 0.5 and dials <= 10, f"{late:.2f} s late, {dials:.1f} dials/s"


@trial(
    "1,500 random cancellations",
    "full capacity afterwards, none idle in transaction, never over 10 backends for 0.5 s, and no "
    "connection redialled",
)
async def cancellations(pool, server):
    server.configure(log_connections="on")
    await pool.open(server.url)
    observer, chance = await observe(server), random.Random(1)
    count = "select count(*) from pg_stat_activity where application_name <> 'rig'"
    count += " and backend_type = 'client backend'"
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
            await asyncio.wait([start(cancel(request(borrow), delay))], timeout=2)

    dialled = dials()
    storm = start(asyncio.gather(*(client() for _ in range(15))))
    within_bounds_at, longest_excess = now(), 0
    while not storm.done():
        if await observer.fetchval(count) <= pools.SIZE:
            within_bounds_at = now()
        longest_excess = max(longest_excess, now() - within_bounds_at)
        await asyncio.sleep(0.02)
    await asyncio.sleep(1)
    stuck = await observer.fetchval(f"{count} and state like 'idle in transaction%'")

    held = []

    async def hold():
        conn = await pool.borrow()
        await pool.run(conn, "select 1")
        held.append(conn)

    await asyncio.wait([start(hold()) for _ in range(pools.SIZE)], timeout=3)
    redials = dials() - dialled
    figures = [f"{len(held)}/{pools.SIZE} slots", f"{redials} redials"]
    figures += [f"{stuck} in transaction"] if stuck else []
    figures += [f"too many for {longest_excess:.1f} s"] if longest_excess > 0.5 else []
    passed = len(held) == pools.SIZE and not stuck and not redials and longest_excess <= 0.5
    return passed, ", ".join(figures)


@trial("Nine kinds of session state", "the next borrower sees none; a lock is free within 200 ms")
async def leaks(pool, server):
    await pool.open(server.url, size=1)
    observer = await observe(server)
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
    lock = "lock kept" if locked_for >= 1 else f"lock {locked_for * 1000:.0f} ms"
    return not leaked and locked_for <= 0.2, f"{leaked} leaked, {lock}"


@trial("200 tasks on 5 connections", "the longest wait is under 1.5x the mean")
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
    return ratio < 1.5, f"{ratio:.2f}x"


@trial(
    "Spike of 50 on 2 warm connections",
    "with requests of 2 ms and connects of 150 ms, the worst latency is under 120 ms and at most 5 "
    "are opened; lasting demand then gets 20 connections within 1.5 s",
)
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
    grown = now() - began
    passed = worst < 0.12 and opened <= 5 and grown <= 1.5
    return passed, f"{worst * 1000:.0f} ms, {opened} opened, 20 in {grown:.1f} s"


@trial(
    "close() with 20 waiters and a leak",
    f"waiters fail at once (0.1 s), close ends by {CLOSE_TIMEOUT} s + 10%, no backend remains",
    only_waits=True,
)
async def close(pool, server):
    await pool.open(server.url, size=1)
    leaked = await pool.borrow()
    await pool.run(leaked, "select 1")
    waiters = [start(pool.request()) for _ in range(20)]
    await asyncio.sleep(0.2)
    began, closing = now(), start(pool.close())
    await asyncio.wait(waiters, timeout=0.1)
    failed = sum(waiter.done() and not succeeded(waiter) for waiter in waiters)
    await asyncio.wait([closing], timeout=CLOSE_TIMEOUT * 1.5)
    took = now() - began
    ending = f"{took:.1f} s" if closing.done() else "hangs"
    await asyncio.sleep(0.5)
    left = len(server.backends())
    passed = failed == 20 and took <= CLOSE_TIMEOUT * 1.1 and not left
    return passed, f"{failed}/20 told, {ending}, {left} left"


@trial(
    "The primary turns read-only",
    "with new connections led to a new primary, at most 1 of the next 50 writes fails",
)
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
        errors = await errors_in_fifty(pool, write)
    return errors <= 1, f"{errors} failed"


def _run_in_child(name, pool, answer):
    # The faults make every pool complain, as it should.
    logging.disable()
    warnings.simplefilter("ignore")
    with Postgres() as server:
        try:
            # The loop is left as it is, since tidying up after a stuck pool would hang too.
            result = asyncio.new_event_loop().run_until_complete(TRIALS[name].run(pool, server))
        except Exception as error:
            result = False, f"raised {type(error).__name__}"
        answer.send(result)
        # The rig's watchdog ends the server, which would now wait for the pool's unfinished logins.
        os._exit(0)


@contextlib.contextmanager
def _running(name, pool):
    """Start a trial, and give a function that waits for its result."""
    answers, answer = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_run_in_child, args=(name, pool, answer))
    child.start()
    answer.close()
    deadline = now() + LONGEST_TRIAL
    try:
        yield lambda: answers.recv() if answers.poll(max(deadline - now(), 0)) else (False, "hangs")
    finally:
        child.kill()
        child.join()
        answers.close()


def _run_trial(name, contenders):
    results = []
    for batch in [contenders] if TRIALS[name].only_waits else [[each] for each in contenders]:
        with contextlib.ExitStack() as children:
            waits = [children.enter_context(_running(name, pool)) for pool in batch]
            results += [wait() for wait in waits]
    return results


def main():
    """Run the trials and print the table."""
    known = WITH_DEFAULTS | VARIANTS
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    add = parser.add_argument
    add("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    add("--pools", nargs="+", choices=known, default=list(WITH_DEFAULTS))
    add("--markdown", action="store_true", help="print the table as Markdown")
    options = parser.parse_args()

    with Postgres():  # runs initdb once for all the trials
        pass
    results = {}
    for name in options.trials:
        print(f"{TRIALS[name].title}...", file=sys.stderr, flush=True)
        results[name] = _run_trial(name, [known[pool] for pool in options.pools])

    rows = [["Fault", *options.pools]]
    for name, cells in results.items():
        verdicts = (f"{'pass' if passed else 'FAIL'}: {figure}" for passed, figure in cells)
        rows.append([TRIALS[name].title, *verdicts])
    scores = [sum(passed for passed, _ in column) for column in zip(*results.values(), strict=True)]
    rows.append(["Passed", *(f"{score} of {len(results)}" for score in scores)])
    print(table(rows, options.markdown, text_columns=len(rows[0])), "\n\nTo pass:\n")
    for name in results:
        print(f"- {TRIALS[name].title}: {TRIALS[name].must_hold}.")
    by_pool = zip(options.pools, scores, strict=True)
    return int(any(name.startswith("asyncpool") and n < len(results) for name, n in by_pool))


if __name__ == "__main__":
    sys.exit(main())
