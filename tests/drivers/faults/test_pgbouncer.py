"""A real PgBouncer in transaction mode."""

import asyncio
import contextlib

import pytest

from asyncpool import ConfigError
from tests.drivers.conformance.database import INSERT
from tests.drivers.conformance.drivers import ASYNCPG, POSTGRES, on
from tests.rig import eventually

from .checks import filled, full_capacity


@pytest.fixture
def url(db, pgbouncer):
    return pgbouncer.route(db.url)


@on(POSTGRES)
@pytest.mark.parametrize(("query", "options"), [("", {"pgbouncer": True}), ("?pgbouncer=true", {})])
async def test_one_switch_makes_a_mixed_load_work(driver, db, url, query, options):
    pool = await db.open(url + query, **options)

    async def client(first):
        for number in range(first, first + 30, 3):
            assert await pool.fetchval(driver.sql("select 0 + ?"), number) == number
            await pool.executemany(db.insert, [(number, "x"), (number + 1, "x")])
            async with pool.transaction(settings={"app.tenant": str(number)}) as conn:
                await driver.rows(conn, INSERT, number + 2, "x")
                tenant = await driver.value(conn, "select current_setting('app.tenant')")
                assert tenant == str(number)
            assert not await pool.fetchval("select current_setting('app.tenant', true)")

    await asyncio.gather(*(client(30 * index) for index in range(12)))
    assert await db.committed(pool) == list(range(360))
    assert pool.stats().bad_connections == 0
    assert not await pool.fetch("select name from pg_prepared_statements")


@on(POSTGRES)
async def test_idle_connections_pin_no_server_session(driver, db, url):
    pool = await filled(await db.open(url, pgbouncer=True, validate_after=0, acquire_timeout=20))
    for _ in range(10):
        with contextlib.suppress(ZeroDivisionError):
            async with pool.transaction() as conn:
                await driver.rows(conn, INSERT, 1, "lost")
                raise ZeroDivisionError
    await eventually(lambda: not db.open_transactions())
    assert await db.committed(pool) == []


@on(POSTGRES)
async def test_a_cancel_passes_through(driver, db, url):
    pool = await db.open(url, pgbouncer=True, max_size=1)
    borrower = asyncio.create_task(pool.fetchval(driver.slow_query))
    await eventually(lambda: "active" in db.server.backends(db.url).values())
    borrower.cancel()
    await asyncio.wait([borrower])
    await eventually(lambda: not db.open_transactions())
    assert await pool.fetchval("select 1") == 1


@on(POSTGRES)
async def test_a_restart_of_pgbouncer_fails_no_request(driver, db, url, pgbouncer):
    pool = await filled(await db.open(url, pgbouncer=True, max_size=1))
    await asyncio.to_thread(pgbouncer.restart)
    await full_capacity(driver, pool)


@on(POSTGRES)
async def test_a_setting_that_pgbouncer_carries_holds_in_every_server_session(db, url):
    pool = await db.open(url, pgbouncer=True, settings={"timezone": "Asia/Tokyo"})
    query = "select current_setting('timezone') from pg_sleep(0.01)"
    assert set(await asyncio.gather(*(pool.fetchval(query) for _ in range(20)))) == {"Asia/Tokyo"}


@on(POSTGRES)
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"reset": "session"}, "reset"),
        ({"settings": {"statement_timeout": 5}}, "statement_timeout"),
    ],
)
async def test_options_that_cannot_hold_there_are_refused(db, options, named):
    with pytest.raises(ConfigError, match=named):
        db.create_pool(pgbouncer=True, **options)


@on(POSTGRES)
async def test_a_statement_cache_is_refused(driver, db):
    name = "statement_cache_size" if driver in ASYNCPG else "prepare_threshold"
    with pytest.raises(ConfigError, match=name):
        db.create_pool(pgbouncer=True, connect_args={name: 5})
