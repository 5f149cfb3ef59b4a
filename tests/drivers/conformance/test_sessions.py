"""What each borrower starts with: the baseline, the hooks, and nothing of the last borrower's."""

import logging
import traceback
from urllib.parse import urlsplit

import pytest

from asyncpool import ConnectionReleased
from tests.rig import eventually, free_port, with_port

from .drivers import ALL, SERVERS, SHARED, each_dirt, on


@each_dirt(ALL)
async def test_the_next_borrower_sees_nothing_of_the_last(driver, pool, dirt):
    async with pool.acquire() as conn:
        clean = await driver.run(conn, dirt.probe)
        for statement in dirt.statements:
            await driver.run(conn, statement)
        assert await driver.run(conn, dirt.probe) != clean
    async with pool.acquire() as conn:
        assert await driver.run(conn, dirt.probe) == clean
    assert driver.family == "sqlite" or pool.stats().connects == 1


@on(SHARED)
async def test_the_next_borrower_does_not_read_an_old_snapshot(driver, db, pool):
    db.outside("insert into items values (1, 'a'), (2, 'b'), (3, 'c')")
    async with pool.acquire() as conn:
        await driver.cursor_read(conn, "select id from items")
    await eventually(lambda: pool.stats().idle)
    db.outside("insert into items values (4, 'd')")
    async with pool.acquire() as conn:
        assert await driver.value(conn, "select count(*) from items") == 4


@pytest.mark.parametrize("source", ["settings", "init", "init over settings"])
async def test_the_baseline_survives_every_reset(driver, db, source):
    baseline, overruled, borrowers = driver.setting_values
    options = {}

    async def init(conn):
        await driver.run(conn, driver.set_setting.format(baseline))

    if "init" in source:
        options["init"] = init
    if "settings" in source:
        options["settings"] = {driver.setting: overruled if options else baseline}
    pool = await db.open(max_size=1, **options)
    for _ in range(3):
        async with pool.acquire() as conn:
            assert await driver.value(conn, driver.setting_query) == baseline
            await driver.run(conn, driver.set_setting.format(borrowers))
            assert await driver.value(conn, driver.setting_query) == borrowers


async def test_init_runs_once_for_each_connection_and_setup_for_each_lease(driver, db):
    calls, handles = [], []

    async def init(conn):
        calls.append(("init", (await driver.run(conn, "select 1"))[0][0]))

    async def setup(conn):
        handles.append(conn)
        calls.append(("setup", (await driver.run(conn, "select 2"))[0][0]))

    pool = await db.create_pool(max_size=1, init=init, setup=setup)
    for _ in range(2):
        assert await pool.fetchval("select 3") == 3
    assert calls == [("init", 1), ("setup", 2), ("setup", 2)]
    with pytest.raises(ConnectionReleased):
        await driver.value(handles[0], "select 1")


async def test_what_setup_sets_holds_in_a_transaction(driver, db):
    value = driver.setting_values[0]

    async def setup(conn):
        await driver.run(conn, driver.set_setting.format(value))

    pool = await db.open(max_size=1, setup=setup)
    async with pool.transaction(readonly=True) as conn:
        assert await driver.value(conn, driver.setting_query) == value


async def test_a_failing_init_is_raised_by_open(driver, db):
    async def init(conn):
        await driver.run(conn, "select * from nowhere")

    with pytest.raises(driver.error, match="nowhere"):
        await db.create_pool(init=init)


async def test_a_failing_setup_reaches_the_borrower_and_frees_the_slot(db):
    failures = [ZeroDivisionError()]

    async def setup(conn):
        if failures:
            raise failures.pop()

    pool = await db.create_pool(max_size=1, setup=setup)
    with pytest.raises(ZeroDivisionError):
        await pool.fetchval("select 1")
    assert await pool.fetchval("select 2") == 2


async def test_a_reset_hook_runs_after_the_rollback_in_place_of_the_session_reset(driver, db):
    value, seen = driver.setting_values[0], []

    async def reset(conn):
        seen.append(await driver.run(conn, "select id from items"))

    pool = await db.open(max_size=1, reset=reset)
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            seen.clear()
            await driver.run(conn, driver.set_setting.format(value))
            await driver.begin(conn)
            await driver.rows(conn, "insert into items values (1, 'a')")
            raise ZeroDivisionError
    async with pool.acquire() as conn:
        assert seen == [[]]
        assert await driver.value(conn, driver.setting_query) == value


async def test_a_failing_reset_hook_costs_that_connection_and_is_logged(driver, db, caplog):
    async def reset(conn):
        await driver.run(conn, "select * from nowhere")

    pool = await db.create_pool(max_size=1, reset=reset)
    assert await pool.fetchval("select 1") == 1
    async with pool.acquire():
        assert pool.stats().connects == 2
    assert "nowhere" in caplog.text


async def test_the_transaction_reset_keeps_the_session(driver, db):
    value = driver.setting_values[0]
    pool = await db.open(max_size=1, reset="transaction")
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            await driver.run(conn, driver.set_setting.format(value))
            await driver.begin(conn)
            await driver.rows(conn, "insert into items values (1, 'a')")
            raise ZeroDivisionError
    assert await pool.fetchval(driver.setting_query) == value
    assert await pool.fetchval("select count(*) from items") == 0


@pytest.mark.parametrize("form", ["mapping", "function", "async function"])
async def test_connect_args_reach_the_driver_and_outlast_resets(driver, db, form):
    async def later():
        return driver.connect_args

    forms = {"mapping": driver.connect_args, "function": lambda: driver.connect_args}
    pool = await db.open(max_size=1, connect_args=forms.get(form, later))
    for _ in range(2):
        async with pool.acquire() as conn:
            assert await driver.is_connected_with_args(conn)


async def test_the_ping_query_decides_whether_a_connection_is_good(db):
    pool = await db.open(max_size=1)
    pool.reconfigure(ping_query="select count(*) from items", validate_after=0)
    async with pool.acquire() as conn:
        assert not pool.connector.in_transaction(conn)
        assert pool.stats().bad_connections == 0
        await db.driver.run(conn, "drop table items")
    assert not await pool.health(timeout=0.3)
    await eventually(lambda: pool.stats().bad_connections)


async def test_a_mistaken_ping_query_is_raised_by_open(driver, db):
    with pytest.raises(driver.error, match="nowhere"):
        await db.create_pool(ping_query="select * from nowhere")


@on(SERVERS)
@pytest.mark.parametrize("fault", ["unknown user", "closed port"])
@pytest.mark.parametrize("given_in", ["url", "connect_args"])
async def test_no_error_log_or_repr_shows_the_password(db, server, caplog, fault, given_in):
    caplog.set_level(logging.DEBUG, logger="asyncpool")
    secret = "/".join(["hunter", "tiger"])
    in_url = given_in == "url"
    url = server.url_for(urlsplit(db.url).path, "stranger", secret if in_url else None)
    if fault == "closed port":
        url = with_port(url, free_port())
    options = {} if in_url else {"connect_args": {"password": secret}}
    # MySQL 8.4 picks a login plugin at random for an unknown user, which may be one that is off.
    with pytest.raises(Exception, match=r"(?i)stranger|connect|plugin") as at_open:
        await db.create_pool(url, **options)
    pool = await db.create_pool(url, open_timeout=None, **options)
    await eventually(lambda: pool.stats().connect_failures)
    with pytest.raises(TimeoutError) as at_acquire:
        await pool.acquire(timeout=0.01)
    health = await pool.health(timeout=0.01)

    shown = [pool, pool.config, pool.connector, pool.stats(), health, at_open.value]
    texts = [caplog.text, *map(repr, shown), *map(str, shown)]
    for caught in (at_open, at_acquire):
        texts += traceback.format_exception(caught.value)
    assert "cannot connect" in caplog.text
    assert [text for text in texts if "hunter" in text or "tiger" in text] == []
