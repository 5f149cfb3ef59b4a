"""The rig does what the fault tests take for granted. Only bare drivers are used here."""

import asyncio
import time

import asyncpg
import pytest

from tests.rig import DelayLine, eventually


async def ask(url, query="select 1"):
    connection = await asyncpg.connect(url, statement_cache_size=0)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


async def test_postgres_checks_passwords_offers_tls_and_restarts(own_postgres):
    own_postgres.create_role("app", "p@ss word")
    authority = own_postgres.enable_tls()
    own_postgres.restart()
    url = own_postgres.url_for(user="app", password="p@ss word")
    encrypted = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
    assert await ask(f"{url}?sslmode=verify-full&sslrootcert={authority}", encrypted)
    assert await ask(own_postgres.socket_url(), "select inet_client_addr() is null")
    with pytest.raises(asyncpg.InvalidPasswordError):
        await ask(own_postgres.url_for(user="app", password="wrong") + "?sslmode=disable")


def test_a_promoted_standby_has_the_commits_and_takes_writes(own_postgres):
    with own_postgres.standby(synchronous=True) as standby:
        own_postgres.sql("create table kept as select 1 as n")
        own_postgres.crash()
        standby.promote()
        assert standby.sql("update kept set n = n + 1 returning n") == [(2,)]


async def test_terminate_backends_ends_the_sessions(postgres, postgres_url):
    connection = await asyncpg.connect(postgres_url)
    assert postgres.backends(postgres_url) == {connection.get_server_pid(): "idle"}
    assert postgres.terminate_backends(postgres_url) == 1
    await eventually(connection.is_closed)


async def test_pgbouncer_leads_to_the_tests_database(postgres_url, pgbouncer_url):
    name = "select current_database()"
    assert await ask(pgbouncer_url, name) == await ask(postgres_url, name)


def test_pgvector_can_be_installed(pgvector_postgres, pgvector_url):
    pgvector_postgres.sql("create extension vector", database=pgvector_url)
    assert pgvector_postgres.sql("select vector_dims('[1,2]'::vector)", database=pgvector_url) == [
        (2,)
    ]


def test_mariadb_keeps_its_data_over_a_restart(own_mariadb):
    with own_mariadb.database() as url:
        own_mariadb.sql("create table kept as select 1 as n", database=url)
        own_mariadb.restart()
        assert own_mariadb.sql("select n from kept", database=url) == [(1,)]


async def test_a_black_hole_holds_traffic_until_restored(postgres, relay):
    link = relay(postgres.url)
    old = await asyncpg.connect(link.url)
    link.black_hole_existing()
    stuck = asyncio.create_task(old.fetchval("select 2"))
    assert await ask(link.url) == 1
    link.black_hole()
    new = asyncio.create_task(ask(link.url))
    done, _ = await asyncio.wait([stuck, new], timeout=0.1)
    assert not done
    link.restore()
    assert await asyncio.gather(stuck, new) == [2, 1]
    link.drop_all()
    await eventually(old.is_closed)
    assert (link.attempts, link.connections) == (3, 0)


async def test_a_relay_refuses_and_recovers(postgres, relay):
    link = relay(postgres.url)
    link.refuse()
    with pytest.raises(OSError):
        await ask(link.url)
    link.stop_listening()
    with pytest.raises(ConnectionRefusedError):
        await ask(link.url)
    link.restore()
    link.split_replies()
    assert await ask(link.url) == 1
    assert link.attempts == 2


async def test_delays_are_at_least_what_was_asked(postgres, relay):
    slow, slow_to_connect = relay(postgres.url), relay(postgres.url)
    slow.delay(0.02)
    slow_to_connect.delay_connects(0.06)
    with DelayLine(postgres.url, 0.02) as line:
        for url in (slow.url, slow_to_connect.url, line.url):
            started = time.monotonic()
            await ask(url)  # three round trips or more
            assert time.monotonic() - started >= 0.06


async def test_loop_errors_are_recorded(loop_errors):
    asyncio.get_running_loop().call_soon(lambda: 1 / 0)
    await eventually(lambda: loop_errors)
    assert isinstance(loop_errors.pop()["exception"], ZeroDivisionError)
