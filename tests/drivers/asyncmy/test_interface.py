"""asyncmy's own interface, through a handle: results, cancellation and lost work."""

import asyncio
import contextlib
from importlib.metadata import version

import pytest
from asyncmy import errors
from asyncmy.constants import FIELD_TYPE
from asyncmy.converters import conversions
from asyncmy.cursors import DictCursor, SSCursor

from asyncpool import ConnectionReleased, UncommittedWork
from tests.drivers.conformance.drivers import Asyncmy
from tests.rig import eventually

rows = Asyncmy("asyncmy").rows
both_resets = pytest.mark.parametrize("reset", ["session", "transaction"])
NUMBERS = "(select row_number() over () as n from information_schema.collations limit 200)"
MANY = f"select a.n from {NUMBERS} a, {NUMBERS} b, (select 1 union select 2 union select 3) c"
ENDLESS = ", ".join(f"{NUMBERS} {name}" for name in "abcde")
SLOW_INSERT = f"insert into items select 1, count(*) from {ENDLESS} where rand() > a.n + e.n"
RUNNING = "select id from information_schema.processlist where info like 'insert%'"


async def test_cursors_of_each_kind_work_and_lead_back_to_the_handle(pool):
    async with pool.acquire() as conn:
        cursor = await conn.cursor(DictCursor)
        await cursor.execute("select 1 as a; select 2 as b")
        assert [row async for row in cursor] == [{"a": 1}]
        assert await cursor.nextset()
        assert await cursor.fetchall() == [{"b": 2}]
        assert cursor.connection is conn
        async with conn.cursor(SSCursor) as stream:
            await stream.execute("select 1 union select 2 union select 3")
            assert [row async for row in stream] == [(1,), (2,), (3,)]
        statement = await conn.prepare("select ? + 1")
        assert (await statement.execute([1])).rows == ((2,),)
    for reach in (cursor.fetchall, lambda: statement.execute([1]), conn.ping):
        with pytest.raises(ConnectionReleased):
            await reach()


async def test_the_connections_own_block_ends_the_lease_and_reports_lost_work(pool):
    with pytest.raises(UncommittedWork):
        async with await pool.acquire() as conn:
            await rows(conn, "insert into items (id) values (1)")
    assert await pool.fetch("select * from items") == []
    assert pool.stats().connects == 1


async def test_an_overlapping_operation_is_refused_and_the_first_gets_its_rows(pool):
    async with pool.acquire() as conn:
        work = [rows(conn, "select 1 + sleep(0.02)"), rows(conn, "select 2"), conn.commit()]
        first, *others = await asyncio.gather(*work, return_exceptions=True)
        assert first == [(1,)]
        assert [type(error) for error in others] == [errors.InterfaceError] * 2
        assert await rows(conn, "select 3") == [(3,)]


async def test_a_stream_that_another_statement_cut_short_says_so(pool):
    async with pool.acquire() as conn, conn.cursor(SSCursor) as stream:
        await stream.execute(MANY)
        await stream.fetchone()
        with pytest.warns(UserWarning, match="incomplete"):
            assert await rows(conn, "select 'other'") == [("other",)]
        with pytest.raises(errors.InterfaceError, match="skipped"):
            await stream.fetchall()


@both_resets
@pytest.mark.parametrize(("kind", "query"), [(SSCursor, MANY), (None, "select 1; select nope")])
async def test_unread_results_go_to_nobody(open_pool, reset, kind, query):
    pool = await open_pool(reset=reset)
    async with pool.acquire() as conn:
        await conn.cursor(kind).execute(query)
    assert await pool.fetchval("select 'next'") == "next"
    assert pool.stats().connects == 1


async def test_rows_behind_one_that_cannot_be_decoded_go_to_nobody(open_pool):
    pool = await open_pool(
        connect_args={"conv": conversions | {FIELD_TYPE.DOUBLE: lambda _: 1 / 0}}
    )
    async with pool.acquire() as conn:
        with pytest.raises(ZeroDivisionError):
            await rows(conn, f"select n * 1e0 from ({MANY}) many")
        assert await rows(conn, "select 'next'") == [("next",)]


@pytest.mark.parametrize("kind", [None, SSCursor])
async def test_a_cancelled_statement_is_killed(open_pool, outside, kind):
    pool = await open_pool(connect_args={"autocommit": True})

    async def insert():
        async with pool.acquire() as conn:
            await conn.cursor(kind).execute(SLOW_INSERT)

    task = asyncio.create_task(insert())
    await eventually(lambda: outside(RUNNING))
    task.cancel()
    await eventually(lambda: not outside(RUNNING))
    assert await pool.fetch("select * from items") == []
    assert pool.stats().connects == (1 if kind is None else 2)


async def test_a_statement_that_outlasts_read_timeout_is_killed(open_pool, outside):
    pool = await open_pool(connect_args={"autocommit": True, "read_timeout": 1})
    with pytest.raises(errors.OperationalError, match="read timeout"):
        await pool.execute(SLOW_INSERT)
    await eventually(lambda: not outside(RUNNING))
    assert await pool.fetch("select * from items") == []


async def test_a_transaction_goes_on_after_one_statement_timed_out(pool, outside):
    async with pool.transaction() as conn:
        await rows(conn, "insert into items (id) values (7)")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await rows(conn, SLOW_INSERT)
        assert await rows(conn, "select id from items") == [(7,)]
    assert outside("select id from items") == [(7,)]


@both_resets
@pytest.mark.parametrize(
    ("statement", "is_lost"),
    [
        ("select * from items", False),
        ("select uuid() from items", False),
        ("select * from items for update", False),
        ("update items set n = 1 where id = 99", False),
        ("insert into items (id) values (1)", False),  # fails
        ("insert into notes values (1)", False),  # cannot be rolled back
        ("update items set n = 1", True),
        ("set sql_select_limit = 1; insert into items (id) values (2)", True),
        ("select sneak()", True),
        ("do sneak()", True),
        ("select sneak() from (select 1 union select 2) two limit 1", True),
    ],
)
async def test_an_open_transaction_is_reported_only_if_it_wrote(
    open_pool, outside, reset, statement, is_lost
):
    outside("insert into items (id) values (1); create table notes (n int) engine = MyISAM")
    outside("create function sneak() returns int begin delete from items; return 1; end")
    pool = await open_pool(reset=reset)
    with pytest.raises(UncommittedWork) if is_lost else contextlib.nullcontext():
        async with pool.acquire() as conn:
            with contextlib.suppress(errors.IntegrityError):
                await rows(conn, statement)
    assert await pool.fetch("select * from items") == [(1, 0)]


@both_resets
@pytest.mark.parametrize("ending", ["", "limit 1", "where rand() < 2"])
async def test_reading_after_a_commit_is_not_lost_work(
    open_pool, mariadb, mariadb_url, outside, reset, ending
):
    outside("create user if not exists reader; grant select, insert on items to reader")
    pool = await open_pool(mariadb.url_for(mariadb_url, user="reader"), reset=reset)
    async with pool.acquire() as conn:
        await rows(conn, "insert into items (id) values (1)")
        await conn.commit()
        assert await rows(conn, f"select id from items {ending}") == [(1,)]
    async with pool.acquire() as conn:
        assert await rows(conn, f"select id from items {ending}") == [(1,)]


async def test_reading_under_lock_tables_is_not_lost_work(pool):
    async with pool.acquire() as conn:
        await rows(conn, "lock tables items read")
        assert await rows(conn, "select id from items") == []
    assert await pool.execute("insert into items (id) values (1)") == 1
    assert pool.stats().connects == 1


async def lose_a_deadlock(pool, victim):
    """The server gives up the transaction that has written less."""
    await pool.executemany("insert into items (id) values (%s)", range(10))
    await rows(victim, "update items set n = 1 where id = 0")
    async with pool.transaction() as winner:
        await rows(winner, "update items set n = 2 where id > 0")
        blocked = asyncio.create_task(rows(winner, "update items set n = 2 where id = 0"))
        with pytest.raises(errors.OperationalError, match="Deadlock"):
            await rows(victim, "update items set n = 1 where id = 1")
        await blocked


@pytest.mark.parametrize("ending", ["transaction", "commit", "none"])
async def test_a_swallowed_deadlock_is_no_success(open_pool, outside, ending):
    pool = await open_pool(max_size=2)
    with pytest.raises(UncommittedWork):
        async with pool.transaction() if ending == "transaction" else pool.acquire() as conn:
            await lose_a_deadlock(pool, conn)
            if ending != "none":
                await rows(conn, "update items set n = 1 where id = 5")
            if ending == "commit":
                await conn.commit()
    assert outside("select distinct n from items") == [(2,)]


@pytest.mark.parametrize("in_sql", [False, True])
async def test_a_retry_after_a_rollback_commits(open_pool, outside, in_sql):
    pool = await open_pool(max_size=2)
    async with pool.transaction() as conn:
        await lose_a_deadlock(pool, conn)
        await (rows(conn, "rollback") if in_sql else conn.rollback())
        await rows(conn, "update items set n = 3")
    assert outside("select distinct n from items") == [(3,)]


async def test_a_lock_timeout_undoes_one_statement_only(open_pool, outside):
    outside("insert into items (id) values (1)")
    pool = await open_pool(max_size=2, settings={"innodb_lock_wait_timeout": 0})
    async with pool.transaction() as holder, pool.transaction() as conn:
        await rows(holder, "update items set n = 1 where id = 1")
        await rows(conn, "insert into items (id) values (2)")
        with pytest.raises(errors.OperationalError, match="Lock wait"):
            await rows(conn, "update items set n = 2 where id = 1")
    assert outside("select * from items") == [(1, 1), (2, 0)]


async def test_ping_never_swaps_the_session_for_a_new_one(pool, outside):
    async with pool.acquire() as conn:
        outside(f"kill {conn.thread_id()}")
        with pytest.raises(errors.Error):
            await conn.ping()
    assert await pool.fetchval("select 1") == 1


async def test_a_shortcut_raises_if_a_later_statement_in_it_fails(pool, outside):
    with pytest.raises(errors.Error, match="nowhere"):
        await pool.execute("insert into items (id) values (%(id)s); delete from nowhere", {"id": 1})
    assert await pool.fetch("select * from items") == []


@pytest.mark.parametrize("kind", [None, SSCursor])
async def test_a_write_behind_rows_is_reported(pool, outside, kind):
    outside("insert into items (id) values (1)")
    outside("create function sneak() returns int begin delete from items; return 1; end")
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as conn, conn.cursor(kind) as cursor:
            await cursor.execute("select sneak()")
            await cursor.fetchall()


async def test_bad_arguments_for_a_stream_cost_neither_connection_nor_transaction(pool, outside):
    async with pool.transaction() as conn, conn.cursor(SSCursor) as stream:
        await rows(conn, "insert into items (id) values (1)")
        with pytest.raises(TypeError):
            await stream.execute("select %s, %s", [1])
    assert outside("select id from items") == [(1,)]


async def test_what_follows_a_swallowed_deadlock_does_not_commit_by_itself(open_pool, outside):
    pool = await open_pool(max_size=2, connect_args={"autocommit": True})
    with pytest.raises(UncommittedWork):
        async with pool.transaction() as conn:
            await lose_a_deadlock(pool, conn)
            await rows(conn, "update items set n = 1 where id = 5")
    assert outside("select distinct n from items") == [(2,)]


@both_resets
async def test_a_swallowed_error_of_a_procedure_that_rolled_back_is_no_success(
    open_pool, outside, reset
):
    outside(
        "create procedure add_item(k int) begin"
        " declare exit handler for sqlexception begin rollback; resignal; end;"
        " insert into items (id) values (k); end"
    )
    pool = await open_pool(reset=reset)
    with pytest.raises(UncommittedWork):
        async with pool.transaction() as conn:
            for number in (1, 1, 2):
                with contextlib.suppress(errors.IntegrityError):
                    await rows(conn, "call add_item(?)", number)
    assert outside("select id from items") == []


@pytest.mark.parametrize(
    "failure", ["create table items (n int)", "insert into items (id) values (1)"]
)
async def test_a_swallowed_error_that_lost_nothing_is_a_success(pool, outside, failure):
    async with pool.transaction() as conn:
        await rows(conn, "insert into items (id) values (1)")
        with pytest.raises(errors.Error):
            await rows(conn, failure)
        await rows(conn, "insert into items (id) values (2)")
    assert outside("select id from items") == [(1,), (2,)]


async def cancel_when_running(outside, operation, statement):
    task = asyncio.create_task(operation)
    query = "select id from information_schema.processlist where info like %s"
    await eventually(lambda: outside(query, [statement]))
    task.cancel()
    await asyncio.wait([task])


async def test_part_of_a_cancelled_batch_is_not_committed(open_pool, outside):
    outside("insert into items (id) values (1), (2)")
    pool = await open_pool(max_size=2)
    async with pool.transaction() as holder:
        await rows(holder, "select * from items where id = 2 for update")
        with pytest.raises(UncommittedWork):
            async with pool.transaction() as conn:
                batch = conn.cursor().executemany("update items set n = 1 where id = %s", [1, 2])
                await cancel_when_running(outside, batch, "update%2")
    assert outside("select distinct n from items") == [(0,)]


async def test_a_commit_after_a_cancelled_one_does_not_hide_a_rollback(open_pool, outside, mariadb):
    pool = await open_pool(max_size=2)
    async with pool.acquire() as backup, pool.acquire() as conn:
        await rows(conn, "insert into items (id) values (1)")
        await rows(backup, "flush tables with read lock")
        await cancel_when_running(outside, conn.commit(), "commit")
        outside(f"kill query {conn.thread_id()}")
        with pytest.raises(errors.Error):
            await rows(conn, "select 1")
        await rows(backup, "unlock tables")
        with pytest.raises(errors.Error):
            await conn.commit()
        with pytest.raises(UncommittedWork):
            await conn.__aexit__(None, None, None)
    assert outside("select id from items") == []


async def test_a_commit_after_a_failed_one_does_not_hide_a_rollback(open_pool, outside):
    pool = await open_pool(max_size=2)
    with pytest.raises(UncommittedWork):
        async with pool.acquire() as backup, pool.transaction() as conn:
            await rows(conn, "insert into items (id) values (1)")
            await rows(backup, "flush tables with read lock")
            commit = asyncio.create_task(conn.commit())
            await eventually(lambda: outside(RUNNING.replace("insert", "commit")))
            outside(f"kill query {conn.thread_id()}")
            with pytest.raises(errors.Error):
                await commit
            await rows(backup, "unlock tables")
    assert outside("select id from items") == []


async def test_a_cancelled_commit_that_goes_through_is_a_success(open_pool, outside):
    pool = await open_pool(max_size=2)
    async with pool.acquire() as backup, pool.transaction() as conn:
        await rows(conn, "insert into items (id) values (1)")
        await rows(backup, "flush tables with read lock")
        await cancel_when_running(outside, conn.commit(), "commit")
        await rows(backup, "unlock tables")
    assert outside("select id from items") == [(1,)]


@pytest.mark.parametrize("block", ["transaction", "acquire"])
async def test_a_swallowed_loss_of_the_connection_is_no_success(pool, outside, block):
    with pytest.raises((UncommittedWork, errors.OperationalError)):
        async with getattr(pool, block)() as conn:
            await rows(conn, "insert into items (id) values (1)")
            with contextlib.suppress(errors.Error):
                await rows(conn, "kill connection_id()")
    assert await pool.fetch("select * from items") == []


@pytest.mark.skipif(version("asyncmy") == "0.2.17", reason="its own LOAD DATA LOCAL is broken")
async def test_a_load_from_a_file_that_is_cancelled_is_not_committed(open_pool, outside, tmp_path):
    (tmp_path / "items").write_text("".join(f"{n}\t0\n" for n in range(200_000)))
    pool = await open_pool(max_size=2, connect_args={"local_infile": True})
    async with pool.transaction() as holder:
        await rows(holder, "insert into items (id) values (5)")  # the load waits there
        with pytest.raises(errors.OperationalError):
            async with pool.transaction() as conn:
                load = rows(conn, f"load data local infile '{tmp_path}/items' into table items")
                await cancel_when_running(outside, load, "load data%")
    assert outside("select id from items") == [(5,)]
