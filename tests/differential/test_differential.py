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
    check = functools.partial(compare, driver, database)
    if REPLAY:
        difference = await check(parse(Path(REPLAY).read_text()))
        assert difference is None, f"\n{difference}"
        return
    for seed in range(FIRST_SEED, FIRST_SEED + COUNT):
        program = generate(driver, seed)
        if difference := await check(program):
            program, difference = await shrink(program, difference, check)
            pytest.fail(f"seed {seed}:\n{source(program)}\n{difference}", pytrace=False)
