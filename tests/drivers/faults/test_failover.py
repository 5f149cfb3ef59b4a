"""Several hosts in one URL, a real standby, and what must not count as a failover."""

import asyncio
import contextlib
import itertools

import pytest

from tests.drivers.conformance.database import INSERT, ServerDatabase
from tests.drivers.conformance.drivers import POSTGRES, on
from tests.rig import eventually

from .checks import PATIENCE, filled, full_capacity

pytestmark = on(POSTGRES)


def url_of(ports, database="postgres", wanted="read-write"):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"postgresql://postgres@{hosts}/{database}?target_session_attrs={wanted}"


@pytest.mark.parametrize("old_primary", ["crashes", "turns read-only"])
async def test_a_standby_promoted_under_load_takes_over_with_every_acknowledged_commit(
    driver, own_postgres, old_primary
):
    primary = own_postgres
    db = ServerDatabase(driver, primary.url, primary)
    numbers, acknowledged, stop = itertools.count(), set(), asyncio.Event()

    async def writer(pool):
        while not stop.is_set():
            number = next(numbers)
            try:
                if number % 2:
                    await pool.execute(db.insert, number, "x")
                else:
                    async with pool.transaction() as conn:
                        await driver.rows(conn, INSERT, number, "x")
                acknowledged.add(number)
            except Exception:
                await asyncio.sleep(0.01)

    async def more_writes():
        enough = len(acknowledged) + 100
        await eventually(lambda: len(acknowledged) > enough, PATIENCE)

    # Synchronous, as otherwise the server itself may lose what it has acknowledged.
    with primary.standby(synchronous=True) as standby:
        async with db.create_pool(url_of([primary.port, standby.port]), max_size=4) as pool:
            writers = asyncio.gather(*(writer(pool) for _ in range(6)))
            try:
                await more_writes()
                if old_primary == "crashes":
                    await asyncio.to_thread(primary.crash)
                else:
                    await asyncio.to_thread(primary.configure, default_transaction_read_only="on")
                    await eventually(lambda: pool.stats().in_use == 0 and pool.stats().waiting)
                await asyncio.to_thread(standby.promote)
                await more_writes()
            finally:
                stop.set()
                await writers
            assert await full_capacity(driver, pool) <= standby.backends().keys()
        assert acknowledged <= {number for (number,) in standby.sql("select id from items")}


async def test_a_silent_first_host_does_not_use_up_the_budget(driver, db, link):
    link.black_hole()
    url = url_of([link.port, db.server.port], db.name)
    # Less than connect_timeout, which is left at its default.
    pool = await db.open(url, max_size=3, open_timeout=None, acquire_timeout=8)
    assert await pool.fetchval("select 1") == 1
    await full_capacity(driver, pool)


async def test_a_first_host_that_goes_silent_is_left_for_the_second(driver, db, link):
    pool = await filled(await db.open(url_of([link.port, db.server.port], db.name), max_size=2))
    assert link.connections == 2
    pool.reconfigure(validate_after=0, validation_timeout=0.3)
    link.black_hole()
    assert await pool.fetchval("select 1") == 1


@pytest.mark.parametrize(
    "statement", ["set transaction read only", "set default_transaction_read_only = on; commit"]
)
async def test_being_read_only_on_purpose_retires_nothing(driver, db, statement):
    pool = await db.open(max_size=3)
    sessions = await full_capacity(driver, pool)
    with pytest.raises(driver.error, match="read-only"):
        async with pool.transaction() as conn:
            await conn.execute(statement)
            await driver.rows(conn, INSERT, 1, "refused")
    assert await full_capacity(driver, pool) == sessions


async def test_a_pool_on_a_read_only_server_is_not_churned_by_refused_writes(driver, spare_db):
    spare_db.server.configure(default_transaction_read_only="on")
    pool = await spare_db.open(max_size=3)
    sessions = await full_capacity(driver, pool)
    for _ in range(5):
        with pytest.raises(driver.error, match="read-only"):
            await pool.execute(spare_db.insert, 1, "refused")
    assert await full_capacity(driver, pool) == sessions


async def test_one_borrowers_read_only_default_replaces_no_other_connection(driver, db):
    pool = await db.open(max_size=3, reset="transaction")
    sessions = await full_capacity(driver, pool)
    async with pool.acquire() as conn:
        await driver.run(conn, "set default_transaction_read_only = on")
        with pytest.raises(driver.error, match="read-only"):
            await driver.run(conn, INSERT, 1, "refused")
    assert await full_capacity(driver, pool) == sessions


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_connections_that_reached_the_old_primary_again_move_on_too(
    driver, db, spare_db, relay, reset
):
    address = relay(spare_db.url)
    pool = await filled(await spare_db.open(address.url, max_size=2, reset=reset))
    before = spare_db.sessions()
    spare_db.server.configure(default_transaction_read_only="on")

    async def write():
        with contextlib.suppress(driver.error):
            await pool.execute(db.insert, 1, "x")
            return True

    assert not await write()
    await eventually(lambda: len(spare_db.sessions() - before) == 2)
    await filled(pool)
    pool.reconfigure(acquire_timeout=20)  # which must not forget that the pool could write
    address.target_port = db.server.port  # as DNS does, a little late
    await eventually(write, interval=0.05)
    assert await db.committed(pool) == [1]
