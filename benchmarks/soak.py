"""Random faults under load: `python -m benchmarks.soak --seconds 60 --seed 1 [--driver psycopg]`.

One pool with default options lives through rounds of load, cancellations and faults. After each
round the faults end, and the pool must have its full capacity, agree with the ledger of writes,
and hold no more tasks, file descriptors or memory than before. The exit status is 1 if it does not.
The seed fixes the faults and their order, but not how the tasks interleave.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import faulthandler
import gc
import itertools
import logging
import random
import sys
import traceback

import asyncpg
import psutil
import uvloop

from asyncpool import PoolTimeout, UncommittedWork
from tests.drivers.conformance.cancelling import CANCELLERS
from tests.drivers.conformance.database import ServerDatabase
from tests.drivers.conformance.drivers import SERVERS
from tests.drivers.faults.checks import PATIENCE, filled, full_capacity, past_the_trust_window
from tests.rig import MariaDB, Postgres, Relay, eventually

CLIENTS = 30
FAULTS_IN_A_ROUND = 4
WRITE = "insert into ledger values (?)"


class Broken(Exception):
    """The pool did not keep a promise."""


class ChangedMyMind(Exception):
    """Ends a transaction that must be rolled back."""


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


class Load:
    """One round's requests, and the ledger of what they were told."""

    def __init__(self, driver, pool, chance, numbers):
        self.driver, self.pool, self.chance, self.numbers = driver, pool, chance, numbers
        self.first = next(numbers)
        self.acknowledged, self.abandoned, self.pairs = set(), set(), set()
        self.errors = 0
        self.running = True

    async def client(self):
        driver = self.driver
        requests = [self.write, self.write_pair, self.abandon, self.read, self.dirty]
        of_faults = (driver.error, asyncpg.InterfaceError, OSError, PoolTimeout, UncommittedWork)
        while self.running:
            request = self.chance.choice(requests)(next(self.numbers))
            try:
                if self.chance.random() < 0.2:
                    await self.chance.choice(CANCELLERS)(request, self.chance.uniform(0, 0.03))
                else:
                    await request
            except of_faults:
                self.errors += 1
                await asyncio.sleep(0.005)
            except asyncpg.InternalClientError as error:
                # What asyncpg says if the server's goodbye came between a borrower's statements.
                require("another operation (2)" in str(error), repr(error))
                self.errors += 1

    async def write(self, number):
        await self.pool.execute(self.driver.sql(WRITE), number)
        self.acknowledged.add(number)

    async def write_pair(self, number):
        self.pairs.add(number)
        async with self.pool.transaction() as conn:
            await self.driver.rows(conn, WRITE, number)
            await self.driver.rows(conn, WRITE, -number)
        self.acknowledged.add(number)

    async def abandon(self, number):
        self.abandoned.add(number)
        with contextlib.suppress(ChangedMyMind):
            async with self.pool.transaction() as conn:
                await self.driver.rows(conn, WRITE, number)
                raise ChangedMyMind

    async def read(self, number):
        answer = await self.pool.fetchval(self.driver.sql("select 0 + ?"), number)
        require(answer == number, f"asked for {number} and got {answer}")

    async def dirty(self, _):
        driver, mark = self.driver, self.driver.setting_values[0]
        async with self.pool.acquire() as conn:
            require(await driver.value(conn, driver.setting_query) != mark, "a setting leaked")
            await driver.run(conn, driver.set_setting.format(mark))
            await driver.run(conn, driver.pause_query.format(0.002))

    def check_ledger(self, db):
        rows = db.outside(f"select n from ledger where abs(n) > {self.first}")
        found = collections.Counter(number for (number,) in rows)
        wrongs = {
            "acknowledged but missing": self.acknowledged - found.keys(),
            "rolled back but present": self.abandoned & found.keys(),
            "written twice": {number for number, count in found.items() if count > 1},
            "half committed": {n for n in self.pairs if (n in found) != (-n in found)},
        }
        for what, numbers in wrongs.items():
            require(not numbers, f"{len(numbers)} writes were {what}: {sorted(numbers)[:5]}")


def faults(db, relay, pool):
    """Return the faults by name. Each lasts until `relay.restore()`, or is over at once."""

    def blocking(*steps):
        async def cause():
            for step in steps:
                await asyncio.to_thread(step)

        return cause

    return {
        "restart": blocking(db.server.restart),
        "crash": blocking(db.server.crash, db.server.start),
        "kill": blocking(db.kill_sessions),
        "reset": blocking(relay.drop_all),
        "outage": blocking(relay.refuse, relay.drop_all),
        "silence": blocking(relay.black_hole),
        "nat": blocking(relay.black_hole_existing),
        "slow": blocking(lambda: relay.delay(0.02), lambda: relay.delay_connects(0.2)),
        "split": blocking(lambda: relay.split_replies(7)),
        "expire": pool.expire_connections,
    }


@dataclasses.dataclass(frozen=True)
class Usage:
    """What the process holds while the pool is full and idle."""

    tasks: int
    descriptors: int
    blocks: int  # of Python's allocator, about one for each object
    megabytes: int

    @classmethod
    def now(cls):
        gc.collect()
        process = psutil.Process()
        resident = process.memory_info().rss >> 20
        return cls(len(asyncio.all_tasks()), process.num_fds(), sys.getallocatedblocks(), resident)

    def check_against(self, earlier):
        # Caches fill up and connections differ, by far less than a leak in each request would add.
        for name, slack in {"tasks": 0, "descriptors": 0, "blocks": 5000, "megabytes": 20}.items():
            before, after = getattr(earlier, name), getattr(self, name)
            require(after <= before + slack, f"{name} grew from {before} to {after}")


async def run_round(db, relay, pool, load, chance):
    causes, story = faults(db, relay, pool), []
    async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
        for _ in range(CLIENTS):
            group.create_task(load.client())
        for name in chance.choices(list(causes), k=FAULTS_IN_A_ROUND):
            story.append(name)
            await asyncio.sleep(chance.uniform(0.1, 0.6))
            await causes[name]()
            # Some last longer than the pool waits for a ping or a reset.
            await asyncio.sleep(chance.choice([0.05, 0.1, 0.3, 0.5, 2.5]))
            relay.restore()
        load.running = False
        limit.reschedule(asyncio.get_running_loop().time() + PATIENCE)

    await past_the_trust_window(pool)
    await full_capacity(db.driver, pool)
    await filled(pool)
    size = pool.config.max_size
    await eventually(lambda: relay.connections == len(db.sessions()) == size, PATIENCE)
    await eventually(lambda: not db.open_transactions(), PATIENCE)
    require(load.acknowledged, "no write succeeded")
    load.check_ledger(db)
    return f"{', '.join(story):32} {len(load.acknowledged):6} writes {load.errors:5} errors"


async def soak(db, relay, seconds, seed):
    loop, loop_errors = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: loop_errors.append(context))
    chance, numbers = random.Random(seed), itertools.count(1)
    db.outside("create table ledger (n bigint)")  # no key, so that a repeated write shows
    end, usages = loop.time() + seconds, []
    async with db.create_pool(relay.url) as pool:
        while loop.time() < end or len(usages) < 3:
            load = Load(db.driver, pool, random.Random(chance.random()), numbers)
            summary = await run_round(db, relay, pool, load, chance)
            del load
            usages.append(Usage.now())
            print(summary, usages[-1], flush=True)
            require(not loop_errors, f"the loop's exception handler was called: {loop_errors}")
            if len(usages) > 2:  # the first two rounds warm up
                usages[-1].check_against(usages[1])
    await eventually(lambda: not db.sessions(), PATIENCE)
    require(len(asyncio.all_tasks()) == 1, "a task outlived the pool")


def main():
    """Run the soak, and return the exit status."""
    drivers = {driver.name: driver for driver in SERVERS}
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=60, help="after which no round starts; at least 3 run")
    add("--seed", type=int, default=random.randrange(10**6))
    add("--driver", choices=drivers, default="asyncpg")
    add("--loop", choices=["asyncio", "uvloop"], default="asyncio")
    add("--verbose", action="store_true", help="show the drivers' and the pool's warnings")
    options = parser.parse_args()
    driver = drivers[options.driver]
    if not options.verbose:
        logging.disable(logging.WARNING)
    faulthandler.dump_traceback_later(options.seconds + 6 * PATIENCE, exit=True)

    print(f"{driver.name} on {options.loop}, seed {options.seed}", flush=True)
    server = Postgres() if driver.family == "postgres" else MariaDB()
    run = uvloop.run if options.loop == "uvloop" else asyncio.run
    with server, Relay(server.url) as relay:
        try:
            run(
                soak(
                    ServerDatabase(driver, server.url, server), relay, options.seconds, options.seed
                )
            )
        except Exception:
            traceback.print_exc()
            print(f"FAILED with seed {options.seed}")
            return 1
    print("passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
