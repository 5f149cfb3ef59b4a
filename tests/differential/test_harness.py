"""The differential test can fail, and what it then prints is of use."""

import functools

import pytest

from .compare import compare
from .databases.postgres import Postgres
from .drivers import DRIVERS
from .drivers.asyncpg import Asyncpg
from .generate import generate
from .program import Acquire, Call, Inspect, Program, Transaction, parse, source
from .shrink import shrink


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.name)
def test_a_printed_program_reads_back_as_its_seed_made_it(driver):
    for seed in range(10):
        assert parse(source(generate(driver, seed))) == generate(driver, seed)
        assert parse(source(generate(driver, seed, True))) == generate(driver, seed, True)


async def test_a_leak_is_found_and_shrunk_to_its_cause(postgres_url):
    leak, probe = Call("execute", "set work_mem = '9MB'"), Call("fetchval", "show work_mem")
    noise = Call("fetch", "select 1", times=3)
    program = Program(
        events=(Transaction((noise, leak), catches=True), Inspect(), Acquire((noise, probe)))
    )
    async with Postgres.open(postgres_url) as database:
        check = functools.partial(compare, Asyncpg("leaky", reset="transaction"), database)
        program, difference = await shrink(program, await check(program), check)
    assert program == Program(events=(Transaction((leak,)), Acquire((probe,))))
    assert (difference.got.value, difference.right.value) == ("'9MB'", "'4MB'")
