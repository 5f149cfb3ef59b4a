"""`pool.listen` and `pool.lock` on real servers."""

import asyncio

import pytest

from asyncpool import ConfigError, LockLost, Notification, PoolClosed
from asyncpool.testing import rollback
from tests.drivers.conformance.drivers import ASYNCPG, POSTGRES, SERVERS, on

LISTENERS = [POSTGRES[0], POSTGRES[-1]]
LOCKERS = [*LISTENERS, SERVERS[-1]]
ODD = "Jobs\"; drop table items; --'é\\%s"


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("asyncpool.sql.dedicated._HEARTBEAT", 0.05)


def notify(db, channel, payload):
    db.server.sql("select pg_notify(%s, %s)", [channel, payload], database=db.url)


def go_silent(pool, link):
    link.black_hole_existing()
    pool.reconfigure(validation_timeout=0.05)


async def is_free(pool, name):
    try:
        async with pool.lock(name, timeout=0):
            return True
    except TimeoutError:
        return False


@on(POSTGRES)
@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_listening(driver, db, reset):
    pool = await db.open(max_size=1, reset=reset, setup=lambda conn: conn.execute("select 1"))
    async with pool.listen(ODD, "jobs") as both, pool.listen("jobs") as one:
        notify(db, ODD, "é\n")
        assert await anext(both) == Notification(ODD, "é\n")
        db.outside("select pg_notify('jobs', n::text) from generate_series(1, 500) n")
        for notifications in (both, one):
            assert [int((await anext(notifications)).payload) for _ in range(500)] == [
                *range(1, 501)
            ]
    assert await pool.fetch("select pg_listening_channels()") == []
    assert pool.stats().connects == 1


@on(LISTENERS)
async def test_a_listener_survives_a_kill_and_silence_until_the_pool_closes(db, link):
    pool = await db.open(link.url, max_size=2)
    async with pool.listen("jobs") as notifications:
        for fault in (db.kill_sessions, lambda: go_silent(pool, link)):
            fault()
            assert await anext(notifications) == Notification("jobs", None)
            pool.reconfigure(validation_timeout=10)
            notify(db, "jobs", "x")
            while (await anext(notifications)).payload is None:
                pass  # the short deadline may have cost another connection
        await pool.close()
        with pytest.raises(PoolClosed):
            await anext(notifications)


@on(LOCKERS)
async def test_a_listener_and_a_leader_survive_a_restart(driver, spare_db):
    pool = await spare_db.open(max_size=3)
    terms = asyncio.Queue()

    async def lead():
        for _ in range(2):
            with pytest.raises(LockLost):
                async with pool.lock("leader"):
                    terms.put_nowait(None)
                    await asyncio.sleep(100)

    leader = asyncio.create_task(lead())
    await terms.get()
    if driver.family == "postgres":
        async with pool.listen("jobs") as notifications:
            await asyncio.to_thread(spare_db.server.restart)
            assert (await anext(notifications)).payload is None
            notify(spare_db, "jobs", "x")
            assert (await anext(notifications)).payload == "x"
    else:
        await asyncio.to_thread(spare_db.server.restart)
    await terms.get()
    await pool.close()
    await leader


@on(LOCKERS)
async def test_a_lock_does_not_stay_on_a_demoted_server(driver, db, spare_db, relay):
    link = relay(spare_db.url)
    pool = await spare_db.open(link.url, max_size=2)
    with pytest.raises(LockLost, match="read-only"):
        async with pool.lock("leader"):
            if driver.family == "postgres":
                spare_db.server.configure(default_transaction_read_only="on")
            else:
                spare_db.server.sql("set global read_only = on")
            await asyncio.sleep(100)
    assert not await is_free(pool, "leader")
    link.target_port = db.server.port
    async with pool.lock("leader"):
        assert not await is_free(await db.open(max_size=1), "leader")


@on(LISTENERS)
async def test_a_listener_follows_a_failover(db, spare_db, relay):
    link = relay(spare_db.url)
    pool = await spare_db.open(link.url, max_size=1)
    async with pool.listen("jobs") as notifications:
        link.target_port = db.server.port
        spare_db.server.configure(default_transaction_read_only="on")
        assert (await anext(notifications)).payload is None
        notify(db, "jobs", "x")
        assert (await anext(notifications)).payload == "x"


@pytest.mark.parametrize("reset", ["session", "transaction"])
async def test_a_lock_excludes_other_pools(db, reset):
    ours, theirs = [await db.open(max_size=1, reset=reset) for _ in range(2)]
    name, inside = ODD * 10, []
    async with ours.lock(name):
        assert not await is_free(theirs, name)
        assert await is_free(theirs, name.upper())
    assert await is_free(theirs, name)

    async def take(pool):
        async with pool.lock(name):
            inside.append(pool)
            await asyncio.sleep(0.002)
            assert inside == [pool]
            inside.pop()

    await asyncio.gather(*map(take, [ours, theirs] * 5))
    assert [pool.stats().connects for pool in (ours, theirs)] == [1, 1]


@on(LOCKERS)
async def test_each_database_has_its_own_locks(db, pool):
    elsewhere = await db.open(db.server.url, max_size=1)
    async with pool.lock("migrations"):
        assert await is_free(elsewhere, "migrations")


@on(LOCKERS)
@pytest.mark.parametrize("fault", ["kill", "silence"])
async def test_a_lost_lock_cancels_its_block_and_passes_on(db, link, fault):
    ours, theirs = await db.open(link.url, max_size=1), await db.open(max_size=1)
    with pytest.raises(LockLost):
        async with ours.lock("leader"):
            db.kill_sessions() if fault == "kill" else go_silent(ours, link)
            await asyncio.sleep(100)
    ours.reconfigure(validation_timeout=10)
    async with theirs.lock("leader", timeout=30):
        assert not await is_free(ours, "leader")


@on(LISTENERS)
@pytest.mark.parametrize("options", [{}, {"pgbouncer": True}], ids=["found", "declared"])
async def test_a_transaction_pooler_is_refused(db, pgbouncer, options):
    pool = await db.open(pgbouncer.route(db.url), max_size=1, open_timeout=None, **options)
    for block in (pool.listen("jobs"), pool.lock("leader")):
        with pytest.raises(ConfigError, match="pooler in transaction mode"):
            await block.__aenter__()


@on(ASYNCPG[:1])
async def test_both_use_real_sessions_under_testing_rollback(db):
    pool, other = await db.open(max_size=3), await db.open(max_size=1)
    async with rollback(pool), pool.lock("a"), pool.listen("jobs") as notifications:
        assert not await is_free(other, "a")
        notify(db, "jobs", "x")
        assert (await anext(notifications)).payload == "x"
