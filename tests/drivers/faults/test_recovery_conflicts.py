"""A read that a standby cancels, in order to go on replaying, is repeated."""

import asyncio
import itertools

import pytest

import asyncpool
from tests.drivers.conformance.drivers import POSTGRES
from tests.rig import eventually

SCHEMA = """
    create table items (n int); create table done (n int);
    create function stall(x int) returns int language plpgsql as $$ begin
        perform from items; perform pg_sleep(60) where x not in (table done); return x;
    end $$;
    -- A conflict inside a subtransaction ends the session.
    create function stall_inside(x int) returns int language plpgsql as $$ begin
        return stall(x); exception when division_by_zero then return 0;
    end $$
"""
RAISE = "do $$ begin raise serialization_failure; end $$"


async def test_a_conflict_with_recovery_is_repeated(own_postgres):
    own_postgres.sql(SCHEMA)
    with own_postgres.standby() as standby:
        standby.configure(max_standby_streaming_delay=0)
        cases = itertools.product((POSTGRES[0], POSTGRES[-1]), ("stall", "stall_inside"))
        for n, (driver, function) in enumerate(cases):
            async with asyncpool.create_pool(driver.url(standby.url), max_size=1) as pool:
                read = asyncio.create_task(pool.reader().fetchval(f"select {function}({n})"))
                sleeping = "select 1 from pg_stat_activity where wait_event = 'PgSleep'"
                await eventually(lambda: standby.sql(sleeping))  # noqa: B023
                own_postgres.sql(f"insert into done values ({n})")
                own_postgres.sql("truncate items")
                assert await read == n
                assert pool.stats().connects == 1 + (function == "stall_inside")
                before = pool.stats().requests
                with pytest.raises(driver.error):  # the statement's own error is not repeated
                    await pool.reader().fetch(RAISE)
                assert pool.stats().requests == before + 1
