"""The pool against the bare driver. The package's docstring says how to run it for longer."""

import asyncio
import functools
import os
from pathlib import Path

import pytest

from .compare import compare
from .drivers import DRIVERS
from .generate import generate
from .program import parse, source
from .shrink import shrink

COUNT = int(os.environ.get("DIFFERENTIAL_COUNT", 24))
FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
REPLAY = os.environ.get("DIFFERENTIAL_REPLAY")
WITH_READERS = [driver for driver in DRIVERS if not driver.name.startswith("engine")]

pytestmark = pytest.mark.timeout(120 + 5 * COUNT)


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.name)
def driver(request):
    return request.param


@pytest.fixture
def location(driver, request):
    return request.getfixturevalue(driver.database.fixture)


@pytest.fixture
async def database(driver, location):
    asyncio.get_running_loop().set_debug(False)  # it would halve the number of programs
    async with driver.database.open(location) as database:
        yield database


async def test_the_pool_behaves_like_new_connections(driver, database):
    if REPLAY:
        difference = await compare(driver, database, parse(Path(REPLAY).read_text()))
        assert difference is None, f"\n{difference}"
        return
    await check_seeds(driver, database, range(FIRST_SEED, FIRST_SEED + COUNT))


@pytest.mark.skipif(bool(REPLAY), reason="the other test replays the program")
@pytest.mark.parametrize("driver", WITH_READERS, ids=lambda driver: driver.name)
async def test_readers_behave_like_read_only_transactions(driver, database):
    # A step that is prime to each count of topics meets them all in a long run.
    seeds = range(FIRST_SEED + 1, FIRST_SEED + COUNT, 5)
    await check_seeds(driver, database, seeds, with_readers=True)


async def check_seeds(driver, database, seeds, with_readers=False):
    check = functools.partial(compare, driver, database)
    for seed in seeds:
        program = generate(driver, seed, with_readers)
        if difference := await check(program):
            program, difference = await shrink(program, difference, check)
            pytest.fail(f"seed {seed}:\n{source(program)}\n{difference}", pytrace=False)
