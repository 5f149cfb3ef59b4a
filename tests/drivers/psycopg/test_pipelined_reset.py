"""The reset and BEGIN that travel ahead of the next statement, on a real server."""

import asyncio
import contextlib
import os

import psycopg
import pytest
from psycopg.pq import TransactionStatus

from asyncpool import UncommittedWork
from asyncpool.drivers.sockets import has_input
from tests.rig import eventually
from tests.rig.waiting import block_until

from .test_interface import INSERT, ids, value

SCHEMA = """
drop table if exists seen, children;
create table seen (tenant text default current_setting('app.tenant', true), n int);
create table children (id int unique deferrable initially deferred);
create or replace function dirty(also text) returns void language plpgsql as $$ begin
    perform set_config('app.tenant', 'last borrower', false), pg_advisory_lock(7);
    execute also;
end $$;
"""
TENANT = "select current_setting('app.tenant', true)"
WRITE = "insert into seen (n) values (%s)"
LOCKS = "select from pg_locks where locktype = 'advisory' and objid = 7"
SABOTAGE = "deallocate all"
DROP_ONE = """do $$ begin
    execute 'deallocate ' || (select min(name) from pg_prepared_statements where name ~ '^_pg3');
end $$"""


@pytest.fixture
def open_pool(open_pool, postgres, url):
    postgres.sql(SCHEMA, database=url)

    def open_with_tenant(url=url, autocommit=True, **options):
        options = {"settings": {"app.tenant": "base"}, "validate_after": None, **options}
        return open_pool(url, connect_args={"autocommit": autocommit}, **options)

    return open_with_tenant


@pytest.fixture
def no_timer(monkeypatch):
    monkeypatch.setattr("asyncpool.drivers.postgres.flush._FLUSH_AFTER", 60)
    monkeypatch.setattr("asyncpool.core.cleanup.Cleaner._flush", lambda self: None)


async def dirty(pool, also="select"):
    """Leave state behind, where only the reset can find it. Returns the prefix."""
    async with pool.acquire() as conn:
        await conn.execute("select dirty(%s)", [also], prepare=True)
        await conn.commit()
        prefix = conn.prefix
    assert prefix.is_reset_due
    return prefix


async def written_tenant(conn, rows):
    found = await (await conn.execute("delete from seen returning tenant")).fetchall()
    assert len(found) == rows
    [(tenant,)] = set(found)
    return tenant


async def unprepared(conn):
    await conn.execute(WRITE, [1], prepare=False)
    return await written_tenant(conn, 1)


async def prepared(conn):
    await conn.execute(WRITE, [1], prepare=True)
    return await written_tenant(conn, 1)


async def script(conn):
    await conn.execute("insert into seen (n) values (1); insert into seen (n) values (2)")
    return await written_tenant(conn, 2)


async def large(conn):
    await conn.execute("insert into seen (n) values (length(%s))", ["x" * 1_000_000])
    return await written_tenant(conn, 1)


async def many(conn):
    await conn.cursor().executemany(WRITE, [[1], [2]])
    return await written_tenant(conn, 2)


async def pipeline(conn):
    async with conn.pipeline():
        await conn.execute(WRITE, [1])
    return await written_tenant(conn, 1)


async def copy(conn):
    async with conn.cursor().copy("copy seen (n) from stdin") as rows:
        await rows.write_row([1])
    return await written_tenant(conn, 1)


async def stream(conn):
    [(tenant,)] = [row async for row in conn.cursor().stream(TENANT)]
    return tenant


async def block(conn):
    async with conn.transaction():
        return await value(conn, TENANT)


async def server_cursor(conn):
    async with conn.cursor("named", withhold=True) as cursor:
        return (await (await cursor.execute(TENANT)).fetchone())[0]


async def unseen_cursor(conn):
    return (await (await psycopg.AsyncRawCursor(conn).execute(TENANT)).fetchone())[0]


async def side_by_side(conn):
    first, second = await asyncio.gather(value(conn, TENANT), server_cursor(conn))
    assert first == second
    return first


async def failing(conn):
    with pytest.raises(psycopg.errors.DivisionByZero):
        await conn.execute("select 1 / %s", [0])
    await conn.rollback()
    return await value(conn, TENANT)


async def refused_by_libpq(conn):
    with pytest.raises(psycopg.OperationalError, match="65535"):
        await conn.execute("select array[" + ",".join(["%s"] * 65536) + "]", [None] * 65536)
    return await value(conn, TENANT)


FIRST_OPERATIONS = [
    *(unprepared, prepared, script, large, many, pipeline, copy, stream, block),
    *(server_cursor, unseen_cursor, side_by_side, failing),
]


@pytest.mark.parametrize("also", ["select", SABOTAGE], ids=["working", "failing"])
@pytest.mark.parametrize("sent", ["ahead", "alone", "before psycopg's begin", "before ours"])
async def test_every_first_operation_sees_a_clean_session(
    open_pool, no_timer, monkeypatch, sent, also
):
    monkeypatch.setattr("asyncpool.drivers.psycopg.pipeline._MOST_FAILURES", 100)
    pool = await open_pool(autocommit=sent != "before psycopg's begin")
    for operation in FIRST_OPERATIONS:
        for _ in range(2):  # so that the reset is prepared, and can be dropped
            async with pool.transaction() as conn:
                await prepared(conn)
        prefix = await dirty(pool, also)
        if sent == "alone":
            prefix.flush()
        async with pool.transaction() if sent == "before ours" else pool.acquire() as conn:
            assert await operation(conn) == "base", operation
            assert await (await conn.execute(LOCKS)).fetchall() == []
            await conn.commit()
    assert pool.stats().connects == 1


async def test_a_statement_that_libpq_refuses_leaves_the_connection_usable(open_pool, no_timer):
    pool = await open_pool()
    await dirty(pool)
    async with pool.acquire() as conn:
        assert await refused_by_libpq(conn) == "base"


async def test_replies_may_come_in_pieces(open_pool, no_timer, relay, url):
    link = relay(url)
    pool = await open_pool(link.url)
    link.split_replies(7)
    for also in ("select", "select", SABOTAGE):
        await dirty(pool, also)
        assert await pool.fetchval(TENANT) == "base"


async def lease(pool):
    async with pool.acquire() as conn:
        await value(conn, "select %s::int", 1)


async def transaction(pool):
    async with pool.transaction() as conn:
        await value(conn, "select %s::int", 1)


async def own_transaction(pool):
    async with pool.acquire() as conn, conn.transaction():
        await value(conn, "select %s::int", 1)


async def with_settings(pool):
    async with pool.transaction(settings={"app.tenant": "7"}, isolation="serializable") as conn:
        assert await value(conn, TENANT) == "7"


async def read(pool):
    assert await pool.reader(settings={"app.tenant": "7"}).fetchval(TENANT) == "7"


@pytest.mark.parametrize(
    ("work", "options", "round_trips"),
    [
        (lease, {}, 1),
        (lease, {"autocommit": False}, 2),
        (lease, {"pipelining": False}, 2),
        (transaction, {"autocommit": False}, 2),
        (own_transaction, {}, 3),
        (with_settings, {}, 3),
        (read, {}, 1),
    ],
)
async def test_round_trips(open_pool, no_timer, tmp_path, work, options, round_trips):
    async def keep(conn):
        connections.append(conn.pgconn)

    connections, trace = [], tmp_path / "trace"
    pool = await open_pool(init=keep, **options)
    for _ in range(10):
        await work(pool)
    async with pool.acquire():
        connections[0].trace(os.open(trace, os.O_WRONLY | os.O_CREAT))
    for _ in range(5):
        await work(pool)
    async with pool.acquire():
        connections[0].untrace()
    assert trace.read_text().count("ReadyForQuery") == 5 * round_trips


@pytest.mark.parametrize("statement", ["vacuum seen", "do $$ begin commit; end $$"])
async def test_a_statement_behind_the_reset_is_in_no_transaction_block(
    open_pool, no_timer, statement
):
    pool = await open_pool()
    async with pool.acquire() as conn:
        await conn.execute(statement, prepare=True)
    for _ in range(2):
        await dirty(pool)
        await pool.execute(statement)


async def test_calls_that_send_nothing_do_not_wait_for_the_reset(open_pool, no_timer):
    pool = await open_pool()
    prefix = await dirty(pool)
    async with pool.acquire() as conn:
        await conn.set_autocommit(False)
        await conn.set_read_only(True)
        await conn.set_isolation_level(psycopg.IsolationLevel.SERIALIZABLE)
        await conn.commit()
        await conn.rollback()
        assert prefix.is_reset_due
        assert (
            await value(conn, "select current_setting('transaction_isolation')") == "serializable"
        )


async def test_an_error_at_the_commit_of_a_statement_is_raised(open_pool, no_timer):
    pool = await open_pool()
    await dirty(pool)
    with pytest.raises(psycopg.errors.UniqueViolation):
        await pool.execute("insert into children values (%s), (%s)", 1, 1)
    assert await pool.fetchval("select count(*) from children") == 0
    assert pool.stats().connects == 1


@pytest.mark.parametrize("is_lent_again", [False, True])
async def test_locks_are_freed_though_no_statement_follows(postgres, open_pool, is_lent_again):
    pool = await open_pool()
    await dirty(pool)
    async with pool.acquire() if is_lent_again else contextlib.nullcontext():
        await eventually(lambda: not postgres.sql(LOCKS))


@pytest.mark.parametrize(
    ("also", "left"),
    [
        ("prepare mine as select", "select from pg_prepared_statements where from_sql"),
        (DROP_ONE, "select where false"),
        ("create temp table items ()", "select from pg_tables where schemaname ~ 'temp'"),
        ("declare c cursor with hold for select", "select from pg_cursors where is_holdable"),
        ("set bytea_output = escape", "select where current_setting('bytea_output') <> 'hex'"),
        ("set role pg_monitor", "select where current_user = 'pg_monitor'"),
    ],
)
async def test_what_a_function_did_is_undone(open_pool, no_timer, also, left):
    pool = await open_pool()
    for _ in range(8):
        await pool.fetch(left)
    await pool.execute("select dirty(%s)", also)
    assert await pool.fetch(left) == []
    assert pool.stats().connects == 1


async def test_a_session_whose_resets_keep_failing_awaits_them(open_pool, no_timer):
    pool = await open_pool()
    for _ in range(6):
        await pool.execute("select dirty('prepare mine as select')")
    assert pool.stats().quick_resets == 3


async def test_the_last_borrowers_timeout_does_not_reach_the_next_statement(open_pool, no_timer):
    pool = await open_pool()
    await dirty(pool, "set statement_timeout = 20")
    await pool.execute("select pg_sleep(0.05)")


async def test_a_session_that_cannot_be_reset_runs_nothing_and_is_replaced(
    postgres, url, open_pool, no_timer
):
    async def init(conn):
        await conn.execute(f"set default_text_search_config = {names.pop()}")

    postgres.sql("create text search configuration doomed (copy = simple)", database=url)
    names = ["simple", "doomed"]
    pool = await open_pool(init=init)
    await dirty(pool)
    postgres.sql("drop text search configuration doomed", database=url)
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        await pool.execute(INSERT, 1)
    assert await ids(pool) == []
    assert pool.stats().connects == 2


async def test_no_reset_fails_after_what_psycopg_does_to_its_own_statements(open_pool, no_timer):
    async def small_cache(conn):
        conn.prepare_threshold, conn.prepared_max = 0, 3

    pool = await open_pool(init=small_cache, autocommit=False)
    for n in range(24):
        async with pool.acquire() as conn:
            if n % 4 == 3:
                await conn.cursor().executemany(f"select {n} + %s", [[1], [2]])
            with contextlib.suppress(psycopg.errors.DivisionByZero):
                await conn.execute(f"select {n} / %s", [n % 5])
            await (conn.commit() if n % 5 and n % 7 else conn.rollback())
            prefix = conn.prefix
    assert pool.stats().quick_resets > 8
    assert prefix._failures == 0


@pytest.mark.parametrize("sent", ["ahead", "alone"])
async def test_the_last_borrowers_notifications_are_dropped(
    postgres, url, open_pool, no_timer, sent
):
    pool, heard = await open_pool(init=lambda conn: conn.execute("listen of_init")), []
    prefix = await dirty(pool, "listen private")
    async with pool.acquire() as conn:
        conn.add_notify_handler(handler := lambda note: heard.append(note.channel))
        postgres.sql("notify private; notify of_init", database=url)
        block_until(lambda: has_input(conn.session.waiter.fileno), "the notifications")
        if sent == "alone":
            prefix.flush()
        await conn.execute("select 1")
        conn.remove_notify_handler(handler)
    assert heard == ["of_init"]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("name", ["application_name", "client_encoding", "TimeZone"])
async def test_a_reported_setting_is_back_before_the_first_statement(open_pool, name, is_last):
    pool = await open_pool()
    async with pool.acquire() as conn:
        before = conn.info.parameter_status(name)
        other = {"client_encoding": "LATIN1"}.get(name, "Asia/Tokyo")
        await conn.execute("select dirty(%s)", [f"set {name} = '{other}'"])
        if not is_last:
            await conn.execute("select 1")
    async with pool.acquire() as conn:
        assert conn.info.parameter_status(name) == before


@pytest.mark.parametrize("sent", ["ahead", "alone"])
async def test_a_borrower_that_calls_libpq_is_not_ahead_of_the_reset(open_pool, no_timer, sent):
    pool = await open_pool()
    prefix = await dirty(pool)
    if sent == "alone":
        prefix.flush()
    with pytest.raises(ZeroDivisionError):
        async with pool.transaction() as conn:
            assert conn.pgconn.exec_(TENANT.encode()).get_value(0, 0) == b"base"
            conn.pgconn.exec_(b"insert into items values (1)")
            raise ZeroDivisionError
    assert await ids(pool) == []
    assert pool.stats().quick_resets == 1


async def test_a_reset_that_is_due_still_goes_first_once_libpq_has_been_called(open_pool, no_timer):
    pool = await open_pool(max_size=2, autocommit=False)
    async with pool.acquire() as other:
        await dirty(pool)
        other.fileno()
        with pytest.raises(UncommittedWork):
            async with pool.acquire() as conn:
                await conn.execute(INSERT, [1])
                assert await value(conn, TENANT) == "base"
    assert await ids(pool) == []


async def test_a_call_of_libpq_does_not_hang_on_a_silent_network(open_pool, no_timer, relay, url):
    link = relay(url)
    pool = await open_pool(link.url)
    await dirty(pool)
    async with pool.acquire() as conn:
        conn.session.waiter.cancel_timeout = 0.05
        link.black_hole_existing()
        with pytest.raises(psycopg.OperationalError):
            conn.pgconn.exec_(b"select 1")


async def test_the_status_is_as_if_nothing_was_deferred(open_pool, no_timer):
    pool = await open_pool()
    (await dirty(pool)).flush()
    async with pool.acquire() as conn:
        assert conn.info.transaction_status == TransactionStatus.IDLE
    with pytest.raises(ZeroDivisionError):
        async with pool.transaction() as conn:
            assert conn.info.transaction_status == TransactionStatus.INTRANS
            async with conn.transaction():  # a savepoint, so this commits nothing
                await conn.execute(INSERT, [1])
            raise ZeroDivisionError
    with pytest.raises(ZeroDivisionError):
        async with pool.transaction():
            raise ZeroDivisionError
    await pool.execute(INSERT, 2)
    assert await ids(pool) == [2]


async def test_a_cancelled_statement_is_not_sent_again(open_pool, no_timer):
    pool = await open_pool()
    await dirty(pool, "prepare mine as select")
    async with pool.acquire() as conn:
        running = asyncio.create_task(conn.execute(INSERT, [1]))
        await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        assert await value(conn, TENANT) == "base"
    assert await ids(pool) == []


async def test_a_session_that_ended_during_a_lease_is_not_lent_again(postgres, url, open_pool):
    pool = await open_pool()
    async with pool.acquire() as conn:
        await conn.execute("select")
        waiting = asyncio.create_task(pool.fetchval(TENANT))
        await asyncio.sleep(0.002)
        postgres.terminate_backends(url)
        block_until(lambda: not postgres.backends(url), "the session to end")
    assert await waiting == "base"


async def test_the_servers_reason_for_ending_a_session_is_raised(
    postgres, url, open_pool, no_timer
):
    pool = await open_pool()
    await dirty(pool)
    with pytest.raises(psycopg.errors.AdminShutdown):
        async with pool.acquire() as conn:
            postgres.terminate_backends(url)
            block_until(lambda: not postgres.backends(url), "the session to end")
            await conn.execute(INSERT, [1])
    assert await ids(pool) == []


async def test_tpc_recover_leaves_the_transaction_as_it_was(open_pool, no_timer):
    pool = await open_pool()
    with pytest.raises(ZeroDivisionError):
        async with pool.transaction() as conn:
            await conn.tpc_recover()
            await conn.execute(INSERT, [1])
            raise ZeroDivisionError
    assert await ids(pool) == []


@pytest.mark.parametrize(
    "sql", ["select count(*) = 0 from pg_cursors", "select now() = STATEMENT_TIMESTAMP()"]
)
async def test_a_statement_that_can_tell_the_protocols_apart_gets_psycopgs(
    open_pool, no_timer, sql
):
    pool = await open_pool()
    await dirty(pool)
    assert await pool.fetchval(sql) is True


@pytest.mark.skipif(psycopg.__version__ == "3.2.1", reason="it keeps no unread notifications")
async def test_notifies_gives_those_that_arrive_with_the_reset(postgres, url, open_pool, no_timer):
    pool = await open_pool(init=lambda conn: conn.execute("listen of_init"))
    await dirty(pool, "listen private")
    async with pool.acquire() as conn:
        postgres.sql("notify private; notify of_init", database=url)
        heard = [note.channel async for note in conn.notifies(timeout=2, stop_after=1)]
    assert heard == ["of_init"]


async def test_the_reset_is_prepared_whatever_the_default_isolation(open_pool, no_timer):
    pool = await open_pool(settings={"default_transaction_isolation": "serializable"})
    prefix = await dirty(pool)
    assert await pool.fetchval("select current_setting('transaction_isolation')") == "serializable"
    assert prefix._failures == 0


async def test_psycopg_does_not_drop_a_statement_that_the_reset_has_dropped(open_pool, monkeypatch):
    monkeypatch.setattr("psycopg._connection_base._HAS_SEND_CLOSE", False)  # as before libpq 17
    pool = await open_pool()
    with pytest.raises(psycopg.errors.DivisionByZero):
        async with pool.acquire() as conn:
            await conn.execute("select 1 / %s", [0], prepare=True)
    await pool.execute(INSERT, 1)
    assert await ids(pool) == [1]


async def test_a_ping_that_finds_the_socket_closed_marks_the_connection(open_pool, url, relay):
    link = relay(url)
    pool = await open_pool(link.url)
    async with pool.acquire() as conn:
        lease = pool.lease_of(conn)
        link.drop_all()
        block_until(lambda: pool.connector.is_closed(lease.conn), "the hang-up")
        lease.report_error(psycopg.OperationalError("the server closed the connection"))
        assert lease.is_broken
