"""Connections that die, servers that stay away, and credentials that change."""

import asyncio
import contextlib
import ctypes
import socket
import struct
import sys
import time

import psutil
import psycopg
import pytest

from tests.drivers.conformance.database import INSERT, ServerDatabase
from tests.drivers.conformance.drivers import POSTGRES, on
from tests.rig import Postgres, eventually

from .checks import PATIENCE, cancelled, filled, full_capacity


async def test_a_connection_is_checked_after_the_process_was_frozen(db, link, monkeypatch):
    pool = await db.open(link.url, max_size=1, validate_after=600)
    await pool.fetchval("select 1")
    await filled(pool)
    link.black_hole_existing()
    wall_clock = time.time
    monkeypatch.setattr(time, "time", lambda: wall_clock() + 1000)
    async with asyncio.timeout(PATIENCE):
        assert await pool.fetchval("select 2") == 2


async def test_a_blocked_loop_does_not_condemn_a_healthy_connection(db):
    pool = await db.open(max_size=1, validate_after=0, validation_timeout=0.3)
    borrower = asyncio.create_task(pool.fetchval("select 1"))
    while not pool.stats().checking:
        await asyncio.sleep(0)
    time.sleep(0.4)
    assert await borrower == 1
    assert pool.stats().connects == 1


async def test_connections_that_die_in_several_ways_at_once_free_one_slot_each(driver, db, link):
    pool = await filled(await db.open(link.url, max_size=5))
    idle_in_hand, evicted = await pool.acquire(), await pool.acquire()
    await driver.rows(evicted, "select 1")
    running = [asyncio.create_task(pool.fetchval(driver.slow_query)) for _ in range(2)]
    await eventually(lambda: pool.stats().in_use == 4)
    await asyncio.sleep(0.05)

    db.kill_sessions()
    link.drop_all()
    running[0].cancel()
    pool.evict(evicted)
    with pytest.raises(Exception, match=r"(?i)connection|server"):
        async with asyncio.timeout(PATIENCE / 2):
            await driver.rows(idle_in_hand, "select 1")
    for conn in (idle_in_hand, evicted, evicted):
        await pool.release(conn)
    await cancelled(running[0])
    await asyncio.wait(running, timeout=PATIENCE)
    assert running[1].exception()

    await full_capacity(driver, pool)
    stats = (await filled(pool)).stats()
    assert stats.size == stats.connects - sum(stats.closes.values()) == 5
    await eventually(lambda: len(db.sessions()) == 5)


async def test_a_transaction_whose_connection_died_is_no_success_and_is_not_retried(
    driver, db, pool
):
    with pytest.raises(Exception, match=r"(?i)connect|rolled back|gone away"):
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 1, "lost")
            db.kill_sessions()
            with contextlib.suppress(Exception):
                await driver.rows(conn, INSERT, 2, "lost")
    await pool.execute(db.insert, 3, "kept")
    assert await db.committed(pool) == [3]


async def test_a_statement_whose_answer_is_lost_is_not_run_again(driver, db, link):
    pool = await db.open(link.url, max_size=1, validate_after=None)
    await pool.execute(db.insert, 0, "counter")
    await pool.execute("update items set id = id + 1")
    await filled(pool)
    link.delay(0.2)
    update = asyncio.create_task(pool.execute("update items set id = id + 1"))
    while await db.committed(pool) == [1]:
        await asyncio.sleep(0)
    link.drop_all()
    link.restore()
    await asyncio.gather(update, return_exceptions=True)
    assert await pool.fetchval("select id from items") == 2


async def test_a_connection_that_dies_before_its_reset_is_not_lent(db, link):
    pool = await db.open(link.url, max_size=1)
    async with pool.acquire() as conn:
        await db.driver.run(conn, "select 1")
        db.kill_sessions()
        await eventually(lambda: not link.connections)
        await asyncio.sleep(0.001)  # the loop gets one look at the closed socket
    assert await pool.fetchval("select 2") == 2


@on(POSTGRES)
async def test_a_backend_is_not_lent_between_its_last_words_and_its_hanging_up(db):
    pool = await db.open(max_size=1, validate_after=600)
    await pool.execute("create temp table scratch ()")
    await eventually(lambda: not db.outside("select 1 from pg_class where relname = 'scratch'"))
    # A backend that has had temp tables reads this catalog on its way out.
    with psycopg.connect(db.url, application_name="rig") as blocker:
        blocker.execute("lock table pg_depend")
        blocker.execute("select pg_terminate_backend(%s)", list(db.sessions()))
        await eventually(lambda: db.outside("select 1 from pg_locks where not granted"))
        await asyncio.sleep(0.01)
        async with asyncio.timeout(PATIENCE / 2):
            assert await pool.fetchval("select 1") == 1


async def test_the_pool_keeps_trying_for_as_long_as_the_database_is_away(db, link):
    pool = await db.open(link.url, max_size=2, validate_after=0)
    link.stop_listening()
    link.drop_all()
    for _ in range(3):
        failures = pool.stats().connect_failures
        while pool.stats().connect_failures == failures:
            with pytest.raises(TimeoutError):
                await pool.acquire(timeout=0.05)
    assert (await pool.health(timeout=0.1)).status == "unreachable"
    link.restore()
    assert await pool.fetchval("select 1") == 1
    assert await pool.health(timeout=PATIENCE)


async def test_a_server_that_never_greets_is_given_up_at_connect_timeout(db, link):
    link.black_hole()
    async with asyncio.timeout(PATIENCE) as patience:
        with pytest.raises((TimeoutError, psycopg.errors.ConnectionTimeout)):
            await db.open(link.url, connect_timeout=0.2)
    assert not patience.expired()
    link.restore()
    await eventually(lambda: not link.connections)


@pytest.mark.parametrize("hook", ["init", "setup", "reset"])
async def test_a_hook_stuck_in_a_query_costs_one_connection_and_is_reported(
    driver, db, caplog, hook
):
    stuck = []

    async def sometimes_stuck(conn):
        if stuck:
            await driver.rows(conn, stuck.pop())

    pool = await db.open(max_size=1, **{hook: sometimes_stuck})
    stuck.append(driver.slow_query)
    pool.reconfigure(connect_timeout=0.5, validation_timeout=0.2)
    if hook == "setup":
        with pytest.raises(TimeoutError, match="setup"):
            await pool.acquire(timeout=0.2)
    else:
        await (pool.expire_connections() if hook == "init" else pool.fetchval("select 1"))
        await eventually(lambda: caplog.text)
    pool.reconfigure(connect_timeout=10, validation_timeout=1)
    await full_capacity(driver, pool)
    assert not stuck
    await eventually(lambda: len(db.sessions()) == 1)


@contextlib.contextmanager
def socket_to(port):
    """Give a duplicate of this process's one socket that is connected to `port`."""
    connections = psutil.Process().net_connections("tcp4")
    [found] = [each for each in connections if each.raddr and each.raddr.port == port]
    with socket.fromfd(found.fd, socket.AF_INET, socket.SOCK_STREAM) as duplicate:
        yield duplicate


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket options")
async def test_tcp_keepalive_is_on_by_default(db, link):
    await db.open(link.url, max_size=1)
    with socket_to(link.port) as sock:
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        idle, interval, count, unacknowledged = (
            sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"))
            for name in ("KEEPIDLE", "KEEPINTVL", "KEEPCNT", "USER_TIMEOUT")
        )
    assert idle + interval * count <= 300
    assert 0 < unacknowledged <= 300_000


@on(POSTGRES)
@pytest.mark.skipif(sys.platform != "linux", reason="drops packets with a Linux socket filter")
async def test_tcp_keepalive_frees_a_borrower_whose_peer_has_vanished(driver, db, link):
    url = f"{link.url}?keepalives_idle=1&keepalives_interval=1&keepalives_count=1"
    pool = await db.open(url, max_size=1)
    borrower = asyncio.create_task(pool.fetchval(driver.slow_query))
    await eventually(db.open_transactions)
    so_attach_filter, return_constant = 26, 0x06
    keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", return_constant, 0, 0, 0))
    with socket_to(link.port) as sock:
        program = struct.pack("HP", 1, ctypes.addressof(keep_nothing))
        sock.setsockopt(socket.SOL_SOCKET, so_attach_filter, program)
    await asyncio.wait([borrower], timeout=PATIENCE)
    assert borrower.exception()
    assert await pool.fetchval("select 1") == 1


@pytest.fixture(scope="module")
def tls_postgres():
    with Postgres() as secured:
        secured.authority = secured.enable_tls()
        yield secured


@pytest.fixture
async def secured(driver, tls_postgres):
    """A database whose `url` needs SCRAM, with the password "first", and verified TLS."""
    tls_postgres.create_role("app", "first")
    database = ServerDatabase(driver, tls_postgres.url, tls_postgres)
    query = f"?sslmode=verify-full&sslrootcert={tls_postgres.authority}"
    database.url = tls_postgres.url_for(user="app") + query
    yield database
    await database.close_pools()


@on(POSTGRES)
async def test_rotating_credentials_over_tls(driver, secured):
    vault = {"password": "first"}

    async def credentials():
        return dict(vault)

    pool = await secured.open(max_size=3, connect_args=credentials)
    before = await full_capacity(driver, pool)
    secured.server.create_role("app", "sécond 'one'")
    vault["password"] = "sécond 'one'"
    await pool.expire_connections()
    assert before.isdisjoint(await full_capacity(driver, pool))
    assert await pool.fetchval("select ssl from pg_stat_ssl where pid = pg_backend_pid()")
    assert pool.stats().connect_failures == 0


@on(POSTGRES)
async def test_a_cancel_reaches_the_server_over_tls(driver, secured):
    pool = await secured.open(max_size=1, connect_args={"password": "first"})
    with pytest.raises(TimeoutError):
        async with pool.acquire() as conn, asyncio.timeout(0.05):
            await driver.rows(conn, driver.slow_query)
    await eventually(lambda: not secured.open_transactions())
    assert await pool.fetchval("select 1") == 1


@on(POSTGRES)
async def test_a_password_that_has_been_rotated_away_shows_in_health_and_timeouts(secured):
    vault = {"password": "first"}
    pool = await secured.open(max_size=2, min_idle=0, connect_args=lambda: vault)
    secured.server.create_role("app", "second")
    conn = await pool.acquire()
    waiter = asyncio.create_task(pool.fetchval("select 1"))
    await eventually(lambda: pool.stats().connect_failures)
    with pytest.raises(TimeoutError, match="password authentication failed"):
        await pool.acquire(timeout=0.01)
    await pool.release(conn)
    assert await waiter == 1
    assert "password authentication failed" in str((await pool.health()).connect_error)

    vault["password"] = "second"
    await full_capacity(secured.driver, pool)
    assert (await pool.health()).connect_error is None
