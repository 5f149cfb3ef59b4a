"""psycopg's own interface, through a handle."""

import asyncio
import contextlib
import gc

import anyio
import psycopg
import pytest
from psycopg import sql
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from psycopg.types import TypeInfo
from psycopg.types.string import TextLoader

from asyncpool import ConnectionReleased, UncommittedWork
from tests.drivers.conformance.cancelling import by_anyio, by_cancelling_twice, by_timeout
from tests.rig import eventually

INSERT = "insert into items values (%s)"
both_resets = pytest.mark.parametrize("reset", ["session", "transaction"])


async def value(conn, query, *args):
    return (await (await conn.execute(query, args or None)).fetchone())[0]


async def ids(pool):
    return [row[0] for row in await pool.fetch("select id from items order by id")]


async def test_the_connections_own_block_commits_or_rolls_back_and_keeps_the_lease(pool):
    async with pool.acquire() as conn:
        assert not conn.autocommit
        async with conn:
            await conn.execute(INSERT, [1])
        with pytest.raises(ZeroDivisionError):
            async with conn:
                await conn.execute(INSERT, [2])
                raise ZeroDivisionError
        assert await value(conn, "select count(*) from items") == 1
    assert await ids(pool) == [1]


async def test_transaction_blocks_nest_and_rollback_picks_its_block(pool):
    async with pool.transaction() as conn:
        await conn.execute(INSERT, [1])
        async with conn.transaction() as outer:
            assert outer.connection is conn
            await conn.execute(INSERT, [2])
            async with conn.transaction():
                raise psycopg.Rollback(outer)
        await conn.execute(INSERT, [3])
    assert await ids(pool) == [1, 3]


@pytest.mark.parametrize("way", ["commit", "connection block", "transaction block"])
async def test_committing_an_aborted_transaction_raises(pool, way):
    async with pool.acquire() as conn:
        blocks = {"connection block": lambda: conn, "transaction block": conn.transaction}
        with pytest.raises(UncommittedWork):
            async with blocks.get(way, contextlib.nullcontext)():
                await conn.execute(INSERT, [1])
                with pytest.raises(psycopg.IntegrityError):
                    await conn.execute(INSERT, [1])
                if way == "commit":
                    await conn.commit()
        assert await value(conn, "select count(*) from items") == 0


async def test_a_block_whose_connection_was_lost_is_no_success(pool):
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn, conn.transaction():
            await conn.execute(INSERT, [1])
            with pytest.raises(psycopg.OperationalError, match="administrator command"):
                await conn.execute("select pg_terminate_backend(pg_backend_pid())")
    assert await ids(pool) == []


@both_resets
async def test_a_caught_error_is_lost_work_only_if_something_came_before_it(open_pool, reset):
    pool = await open_pool(reset=reset)
    await pool.execute(INSERT, 1)
    async with pool.acquire() as conn:
        with pytest.raises(psycopg.IntegrityError):
            await conn.execute(INSERT, [1])
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn:
            await conn.execute(INSERT, [2])
            for _ in range(2):
                with pytest.raises(psycopg.Error):
                    await conn.execute(INSERT, [1])
    assert pool.stats().connects == 1


async def test_pipeline_copy_stream_and_server_cursor_work(pool):
    async with pool.transaction() as conn:
        async with conn.pipeline() as pipeline:
            cursors = [await conn.execute(INSERT + " returning id", [n]) for n in range(2)]
            await pipeline.sync()
        assert [await cursor.fetchone() for cursor in cursors] == [(0,), (1,)]
        async with conn.cursor() as cursor:
            async with cursor.copy("copy items from stdin") as copy:
                assert copy.connection is conn
                await copy.write_row([2])
            async with cursor.copy("copy items to stdout") as copy:
                assert [row async for row in copy.rows()] == [("0",), ("1",), ("2",)]
            assert [row async for row in cursor.stream("select sum(id) from items")] == [(3,)]
        async with conn.cursor("named") as cursor:
            await cursor.execute("select id from items order by id")
            assert [row async for row in cursor] == [(0,), (1,), (2,)]
    assert await ids(pool) == [0, 1, 2]


async def test_a_statement_larger_than_the_socket_buffer_goes_through(pool):
    assert await pool.fetchval("select length(%s)", "x" * 20_000_000) == 20_000_000


async def test_psycopgs_helpers_accept_a_handle(pool):
    async with pool.acquire() as conn:
        query = sql.SQL("select {} as {}").format("it's", sql.Identifier("a b"))
        assert query.as_string(conn) == "select 'it''s' as \"a b\""
        assert (await TypeInfo.fetch(conn, "int4")).oid == 23
        cursor = psycopg.AsyncClientCursor(conn)
        assert await (await cursor.execute("select %s", ["é"])).fetchone() == ("é",)
    with pytest.raises(ConnectionReleased):
        await cursor.execute("select 1")


async def test_nothing_taken_from_a_handle_is_a_way_in_afterwards(pool):
    async with pool.acquire() as conn:
        cursor = await conn.execute("select 1")
        pgconn, info, owner = conn.pgconn, conn.info, cursor.connection
        assert info.transaction_status == TransactionStatus.INTRANS
        assert pgconn.exec_(b"select 5").get_value(0, 0) == b"5"
        run = pgconn.exec_
        async with conn.transaction() as transaction:
            pass
    assert conn.closed
    for reach in (
        lambda: run(b"select 1"),
        lambda: pgconn.exec_(b"select 1"),
        lambda: info.pgconn.exec_(b"select 1"),
        lambda: owner.cursor(),
        lambda: cursor.connection,
        lambda: transaction.pgconn,
    ):
        with pytest.raises(ConnectionReleased):
            reach()


@both_resets
async def test_client_side_state_returns_to_what_init_left(open_pool, reset):
    baseline_notices, borrowers_notices = [], []

    async def init(conn):
        conn.add_notice_handler(lambda notice: baseline_notices.append(notice.message_primary))
        conn.adapters.register_loader("bool", TextLoader)
        conn.prepare_threshold = 2

    pool = await open_pool(reset=reset, init=init)
    for _ in range(2):
        async with pool.acquire() as conn:
            assert (conn.autocommit, conn.isolation_level, conn.read_only) == (False, None, None)
            assert conn.prepare_threshold == 2
            assert not hasattr(conn, "note")
            await conn.execute("do $$ begin raise notice 'hello'; end $$")
            assert await (await conn.execute("select 1, true")).fetchone() == (1, "t")
            await conn.execute("delete from items")
            await conn.commit()

            await conn.set_isolation_level(psycopg.IsolationLevel.SERIALIZABLE)
            await conn.set_read_only(True)
            await conn.set_autocommit(True)
            conn.row_factory, conn.prepare_threshold, conn.note = dict_row, None, "mine"
            conn.adapters.register_loader("int4", TextLoader)
            conn.add_notice_handler(borrowers_notices.append)
            assert await (await conn.execute("select 1 as n")).fetchone() == {"n": "1"}
    assert (baseline_notices, borrowers_notices) == (["hello"] * 2, [])


async def test_what_init_sets_needs_no_commit(open_pool):
    async def init(conn):
        await conn.execute("select set_config(%s, %s, false)", ["app.tenant", "7"])

    pool = await open_pool(init=init)
    await pool.execute("set app.tenant = '8'")
    assert await pool.fetchval("show app.tenant") == "7"


async def test_notifications_reach_the_listener_and_not_the_next_borrower(postgres, url, pool):
    async with pool.acquire() as conn:
        await conn.set_autocommit(True)
        await conn.execute("listen news")
        postgres.sql("notify news, 'first'", database=url)
        assert [n.payload async for n in conn.notifies(stop_after=1)] == ["first"]
        await conn.execute("notify news, 'unread'")
    async with pool.acquire() as conn:
        assert [n async for n in conn.notifies(timeout=0)] == []


async def leave_stream(conn):
    rows = conn.cursor().stream("select generate_series(1, 100000000), repeat('x', 2000)")
    await anext(rows)
    return rows


async def leave_notifies(conn):
    await conn.execute("listen news")
    await conn.commit()
    with psycopg.connect(conn.info.dsn) as other:
        other.execute("notify news")
    notifies = conn.notifies()
    await anext(notifies)
    return notifies


async def enter(block):
    await block.__aenter__()
    return block


async def leave_sent_query(conn):
    conn.pgconn.send_query(b"select pg_sleep(60)")
    conn.pgconn.flush()


@both_resets
@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(
    "leave",
    [
        leave_stream,
        leave_notifies,
        leave_sent_query,
        lambda conn: enter(conn.transaction()),
        lambda conn: enter(conn.pipeline()),
        lambda conn: enter(conn.cursor().copy("copy items from stdin")),
    ],
)
async def test_what_is_left_unfinished_never_touches_the_next_lease(
    open_pool, reset, leave, is_kept
):
    pool = await open_pool(reset=reset, validation_timeout=10)
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            left = [await leave(conn)][:is_kept]
            raise ZeroDivisionError
    async with pool.transaction() as conn:
        await conn.execute(INSERT, [1])
        left.clear()
        gc.collect()
        await conn.execute("select pg_sleep(0.01)")
    assert await ids(pool) == [1]
    assert pool.stats().connects == 1


async def test_a_timeout_stops_the_statement_and_the_lease_goes_on(open_pool):
    pool = await open_pool(connect_args={"autocommit": True}, validation_timeout=10)
    async with pool.acquire() as conn:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await conn.execute("insert into items select 1 from pg_sleep(60)")
        assert await value(conn, "select count(*) from items") == 0


@pytest.mark.parametrize("cancel", [by_timeout, by_cancelling_twice, by_anyio])
@pytest.mark.parametrize("is_explicit", [False, True])
async def test_a_cancelled_pipeline_is_stopped_and_keeps_its_connection(
    open_pool, cancel, is_explicit
):
    pool = await open_pool(validation_timeout=10)

    async def work():
        async with pool.transaction() as conn:
            async with conn.pipeline() if is_explicit else contextlib.nullcontext():
                slow = "insert into items select %s from pg_sleep(60)"
                await conn.cursor().executemany(slow, [[1], [2]])

    assert await cancel(work(), 0.05)
    assert (await ids(pool), pool.stats().connects) == ([], 1)


async def test_anyio_cancelling_a_transaction_block_keeps_the_connection(open_pool):
    pool = await open_pool(validation_timeout=10)
    with anyio.move_on_after(0.05):
        async with pool.acquire() as conn, conn.transaction():
            await conn.execute(INSERT, [1])
            await conn.execute("select pg_sleep(60)")
    async with pool.acquire() as conn, conn.transaction():
        await conn.execute(INSERT, [2])
    assert (await ids(pool), pool.stats().connects) == ([2], 1)


async def test_a_cancelled_transaction_block_ends_on_a_silent_network(open_pool, url, relay):
    link = relay(url)
    pool = await open_pool(link.url, validation_timeout=0.1)
    async with asyncio.timeout(20) as outer:
        with pytest.raises(TimeoutError):
            async with pool.acquire() as conn, asyncio.timeout(None) as inner, conn.transaction():
                link.black_hole()
                inner.reschedule(0)
                await asyncio.Event().wait()
    assert not outer.expired()
    link.restore()


async def test_a_farewell_that_was_read_with_a_reply_is_not_missed(postgres, url, open_pool):
    pool = await open_pool(
        reset="transaction", validate_after=600, connect_args={"autocommit": True}
    )
    with psycopg.connect(url, application_name="rig") as blocker:
        async with pool.acquire() as conn:
            # A backend that has had temp tables reads pg_depend between its farewell and its exit.
            await conn.execute("create temp table scratch ()")
            blocker.execute("lock table pg_depend")
            blocker.execute("select pg_terminate_backend(%s)", [conn.info.backend_pid])
            await eventually(lambda: postgres.sql("select 1 from pg_locks where not granted"))
            conn.pgconn.consume_input()
        async with asyncio.timeout(20):
            assert await pool.fetchval("select 1") == 1


async def test_a_borrower_may_watch_the_socket_itself(postgres, url, pool):
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    async with pool.acquire() as conn:
        fileno = conn.fileno()
        await conn.execute("listen news")
        await conn.commit()
        loop.add_reader(fileno, readable.set)
        postgres.sql("notify news", database=url)
        await readable.wait()
        loop.remove_reader(fileno)
        assert await value(conn, "select 1") == 1


@pytest.mark.parametrize(
    "mischief",
    [
        "do $$ begin execute 'deallocate all'; end $$",
        "deallocate _pg3_0",
        "prepare mine as select 1",
        "set statement_timeout = 1",
    ],
)
async def test_prepared_statements_outlast_resets_and_mischief(pool, mischief):
    query = "select count(*) from pg_prepared_statements where statement like %s or from_sql"
    for _ in range(10):
        await pool.fetchval(query, "select count%")
    assert await pool.fetchval(query, "select count%") == 1
    for _ in range(2):
        with contextlib.suppress(psycopg.errors.InvalidSqlStatementName):
            await pool.execute(mischief)
        for _ in range(8):
            assert await pool.fetchval(query, "select count%") <= 1
    assert pool.stats().connects == 1


async def test_a_schema_change_fails_one_statement_in_the_whole_pool(postgres, url, open_pool):
    pool = await open_pool(max_size=3, connect_args={"prepare_threshold": 0})

    async def on_each_connection():
        failures = 0
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(3):
                conn = await stack.enter_async_context(pool.acquire())
                try:
                    await conn.execute("select * from items")
                except psycopg.errors.FeatureNotSupported:
                    failures += 1
        await eventually(lambda: pool.stats().idle == 3)
        return failures

    assert await on_each_connection() == 0
    postgres.sql("alter table items add name text", database=url)
    assert [await on_each_connection() for _ in range(2)] == [1, 0]


async def test_shortcuts_take_named_arguments_and_the_row_factory(open_pool):
    pool = await open_pool(connect_args={"row_factory": dict_row})
    assert await pool.execute("insert into items values (%(id)s)", {"id": 4}) == 1
    assert await pool.fetch("select id from items") == [{"id": 4}]
    assert await pool.fetchval("select id from items") == 4


async def test_shortcuts_keep_to_a_read_only_baseline(open_pool):
    pool = await open_pool(init=lambda conn: conn.set_read_only(True))
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        await pool.execute(INSERT, 1)


async def test_the_reset_does_not_wait_under_the_borrowers_isolation_level(open_pool):
    pool, other = await open_pool(), await open_pool()
    async with other.transaction(isolation="serializable") as writer:
        await writer.execute(INSERT, [1])
        await pool.execute(
            "set session characteristics as transaction "
            "isolation level serializable, read only, deferrable"
        )
        assert await pool.fetchval("show transaction_isolation") == "read committed"
    assert pool.stats().connects == 1


@both_resets
async def test_a_literal_read_in_one_borrowers_time_zone_is_not_kept(open_pool, reset):
    pool = await open_pool(reset=reset, settings={"timezone": "UTC"})
    query = "select extract(epoch from '1970-01-02'::timestamptz)::int"
    async with pool.transaction(settings={"timezone": "Asia/Tokyo"}) as conn:
        assert {await value(conn, query) for _ in range(8)} == {15 * 3600}
    assert {await pool.fetchval(query) for _ in range(8)} == {24 * 3600}


@pytest.mark.parametrize("command", ["prepare mine as select 1", "deallocate all"])
async def test_what_a_function_does_to_prepared_statements_is_undone(pool, command):
    listed = "select count(*) from pg_prepared_statements where from_sql"
    for _ in range(10):
        await pool.fetchval(listed)
    await pool.execute(f"do $$ begin execute '{command}'; end $$")
    assert await pool.fetchval(listed) == 0
    assert pool.stats().connects == 1


@pytest.mark.parametrize("before", [None, "select 1", "insert into items values (1)"])
async def test_leaving_a_stream_early_is_lost_work_only_after_a_write(pool, before):
    wrote = before is not None and before.startswith("insert")
    with pytest.raises(UncommittedWork) if wrote else contextlib.nullcontext():
        async with pool.acquire() as conn:
            if before:
                await conn.execute(before)
            async for row in conn.cursor().stream("select generate_series(1, 100000000)"):
                if row == (3,):
                    break
    assert await ids(pool) == []


async def test_leaving_a_copy_out_early_keeps_the_connection(open_pool):
    pool = await open_pool(validation_timeout=10)
    query = "copy (select generate_series(1, 100000000)) to stdout"
    async with pool.acquire() as conn, conn.cursor().copy(query) as copy:
        assert await copy.read_row() == ("1",)
    assert await pool.fetchval("select 'next'") == "next"
    assert pool.stats().connects == 1


async def test_a_copy_waits_for_a_server_that_does_not_read(open_pool, url, relay):
    link, chunks = relay(url), iter(range(1, 2000))
    pool = await open_pool(link.url)
    with pytest.raises(TimeoutError):
        async with pool.acquire() as conn, asyncio.timeout(None) as limit:
            conn.session.waiter.cancel_timeout = 0.05
            async with conn.cursor().copy("copy items from stdin") as copy:
                link.black_hole_existing()
                limit.reschedule(asyncio.get_running_loop().time() + 0.3)
                for _ in chunks:
                    await copy.write(b"1\n" * 2**14)
    assert next(chunks, None), "64 MB went into libpq's buffer"


async def test_a_copy_takes_rows_until_the_lease_ends(pool):
    async with pool.transaction() as conn, conn.cursor().copy("copy items from stdin") as copy:
        for n in range(20_000):
            await copy.write_row([n])
    assert await ids(pool) == list(range(20_000))
    with pytest.raises(ConnectionReleased):
        await copy.write_row([0])
