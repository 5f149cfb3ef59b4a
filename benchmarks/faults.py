"""Put asyncpool and its peers through faults: `python -m benchmarks.faults`.

Each pool has its defaults, apart from its size and the option in its name. Each trial has a process
and a PostgreSQL of its own, so a pool that hangs costs only that trial.
"""

import argparse
import asyncio
import contextlib
import logging
import multiprocessing
import os
import sys
import time
import warnings

from tests.rig import Postgres

from .fault_pools import POOLS, PUBLISHED
from .fault_trials import HANG, TRIALS, now
from .report import table

_LONGEST_TRIAL = 2 * HANG
_TIME_TO_START = 0.6


def _run_in_child(name, pool, answer):
    # The faults make every pool complain, as it should.
    logging.disable()
    warnings.simplefilter("ignore")
    with Postgres() as server:
        try:
            # The loop is left as it is, since tidying up after a stuck pool would hang too.
            result = asyncio.new_event_loop().run_until_complete(TRIALS[name].run(pool, server))
        except Exception as error:
            result = True, f"raised {type(error).__name__}"
        answer.send(result)
        # The rig's watchdog ends the server, which would now wait for the pool's unfinished logins.
        os._exit(0)


@contextlib.contextmanager
def _running(name, pool):
    """Start a trial, and give a function that waits for its result."""
    answers, answer = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=_run_in_child, args=(name, POOLS[pool], answer))
    child.start()
    answer.close()
    deadline = now() + _LONGEST_TRIAL

    def wait():
        try:
            return answers.recv() if answers.poll(max(deadline - now(), 0)) else (True, "hangs")
        except EOFError:
            return False, "not measured"

    try:
        yield wait
    finally:
        child.kill()
        child.join()
        answers.close()


def run_trials(names=TRIALS, pools=PUBLISHED):
    """Return `{trial: {pool: (failed, what happened)}}`."""
    with Postgres():  # runs initdb once for all the trials
        pass
    pairs = [(name, pool) for name in names for pool in pools]
    side_by_side = [(name, pool) for name, pool in pairs if TRIALS[name].only_wait]
    results = {}
    for batch in [side_by_side, *([pair] for pair in pairs if pair not in side_by_side)]:
        with contextlib.ExitStack() as children:
            waits = {}
            for name, pool in batch:
                print(f"{name}: {pool}", file=sys.stderr, flush=True)
                waits[name, pool] = children.enter_context(_running(name, pool))
                time.sleep(_TIME_TO_START)  # servers that all start at once would delay a trial
            results |= {pair: wait() for pair, wait in waits.items()}
    return {name: {pool: results[name, pool] for pool in pools} for name in names}


def format_trials(results, markdown):
    """Return a table of what happened, with the failures marked."""
    mark = "**{}**" if markdown else "FAIL: {}"
    rows = [["Fault", *next(iter(results.values()))]]
    for name, by_pool in results.items():
        cells = (mark.format(what) if failed else what for failed, what in by_pool.values())
        rows.append([TRIALS[name].title, *cells])
    return table(rows, markdown, text_columns=len(rows[0]))


def main():
    """Run the trials and print the table."""
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=list(PUBLISHED))
    options = parser.parse_args()
    print(format_trials(run_trials(options.trials, options.pools), markdown=False))


if __name__ == "__main__":
    main()
