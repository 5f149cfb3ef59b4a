"""The reset that rides ahead of the next borrower, on a real server."""

import asyncio
import contextlib
import io

import asyncpg
import pytest

import asyncpool
from tests.rig import PgBouncer, Postgres, eventually
from tests.rig.waiting import block_until

SCHEMA = """
create table seen (tenant text default current_setting('app.tenant', true), n int);
create function dirty(sabotage bool) returns void language plpgsql as $$ begin
    perform set_config('app.tenant', 'last borrower', false), pg_advisory_lock(7);
    create temp table scratch ();
    if sabotage then execute 'deallocate all'; end if;
end $$;
"""
TENANT = "select current_setting('app.tenant', true)"
BY_PID = "select 1 from pg_stat_activity where pid = %s"
INSERT = "insert into seen (n) values ($1)"


@pytest.fixture(scope="module")
def tls_postgres():
    with Postgres() as server:
        yield server, server.enable_tls()


@pytest.fixture(params=["tcp", "tls", "unix", "split"])
def url(request, postgres, relay):
    if request.param == "tls":
        server, authority = request.getfixturevalue("tls_postgres")
        with server.database() as url:
            yield f"{url}?sslmode=verify-full&sslrootcert={authority}"
        return
    with postgres.database() as url:
        if request.param == "unix":
            url = postgres.socket_url(url.rpartition("/")[2])
        elif request.param == "split":
            link = relay(url)
            link.split_replies(11)
            url = link.url
        yield url


def pool_of_one(url, **options):
    options = {"settings": {"app.tenant": "base"}, "validate_after": None, **options}
    return asyncpool.create_pool(url, max_size=1, validation_timeout=10, **options)


async def written_tenant(conn, rows):
    found = await conn.fetch("delete from seen returning tenant")
    assert len(found) == rows
    [tenant] = {row[0] for row in found}
    return tenant


async def simple(conn):
    await conn.execute("insert into seen (n) values (1)")
    return await written_tenant(conn, 1)


async def cached(conn):
    await conn.execute(INSERT, 1)
    return await written_tenant(conn, 1)


async def prepared(conn):
    return await (await conn.prepare(TENANT)).fetchval()


async def many(conn):
    await conn.executemany(INSERT, ((n,) for n in range(8 if conn.is_slow else 8000)))
    return await written_tenant(conn, 8 if conn.is_slow else 8000)


async def copy_in(conn):
    await conn.copy_to_table("seen", source=io.BytesIO(b"1\n2\n"), columns=["n"])
    return await written_tenant(conn, 2)


async def copy_out(conn):
    output = io.BytesIO()
    await conn.copy_from_query(TENANT, output=output)
    return output.getvalue().decode().strip()


async def cursor(conn):
    async with conn.transaction():
        [tenant] = [row[0] async for row in conn.cursor(TENANT)]
    return tenant


async def vacuum(conn):
    await conn.execute("vacuum seen")
    return await conn.fetchval(TENANT)


async def failing(conn):
    with pytest.raises(asyncpg.DivisionByZeroError):
        await conn.fetchval("select 1 / $1::int", 0)
    return await conn.fetchval(TENANT)


async def unparsable(conn):
    with pytest.raises(asyncpg.PostgresSyntaxError):
        await conn.fetchval("selec")
    return await conn.fetchval(TENANT)


FIRST_OPERATIONS = [simple, cached, prepared, many, copy_in, copy_out, cursor, failing, unparsable]


@pytest.mark.parametrize("sabotage", [False, True], ids=["working", "failing"])
@pytest.mark.parametrize("sent", ["ahead", "alone", "before begin"])
async def test_every_first_operation_sees_a_clean_session(url, request, sent, sabotage):
    class Connection(asyncpg.Connection):
        __slots__ = ()
        is_slow = "split" in request.node.name

    operations = FIRST_OPERATIONS + [vacuum] * (sent != "before begin")
    if sent == "before begin":
        operations = [op for op in operations if op not in (failing, unparsable)]
    async with pool_of_one(url, connect_args={"connection_class": Connection}) as pool:
        await pool.execute(SCHEMA)
        for operation in operations:
            async with pool.acquire() as conn:
                await operation(conn)  # so that its statements are cached
                await conn.execute(f"select dirty({sabotage})")
                pipeline = conn.session.pipeline
            if sent == "alone":
                pipeline.flush()
            async with pool.transaction() if sent == "before begin" else pool.acquire() as conn:
                assert await operation(conn) == "base", operation.__name__
                assert await conn.fetchval("select to_regclass('scratch')") is None
                assert not await conn.fetchval(
                    "select count(*) from pg_locks"
                    " where locktype = 'advisory' and pid = pg_backend_pid()"
                )
        stats = pool.stats()
        assert stats.connects == 1
        assert stats.quick_resets >= len(operations)


async def test_a_lease_costs_one_write_and_a_transaction_two(postgres_url, monkeypatch):
    monkeypatch.setattr("asyncpool.drivers.postgres.flush._FLUSH_AFTER", 60)
    async with pool_of_one(postgres_url) as pool:
        async with pool.acquire() as conn:
            await conn.fetchval(TENANT)
            pipeline = conn.session.pipeline
        writes, transport = [], pipeline._transport

        class Counting:
            is_closing, abort = transport.is_closing, transport.abort

            def write(self, data):
                writes.append(bytes(data))
                transport.write(data)

        pipeline._transport = Counting()
        assert await pool.fetchval(TENANT) == "base"
        assert len(writes) == 1
        async with pool.transaction(readonly=True, settings={"app.tenant": "it's; é"}) as conn:
            assert conn.is_in_transaction()
            assert await conn.fetchval(TENANT) == "it's; é"
        assert len(writes) == 3
        assert pool.stats().awaited_resets == 0


async def test_the_short_reset_is_only_for_a_lease_with_nothing_but_a_read(postgres_url):
    dirt = []

    async def setup(conn):
        while dirt:
            await conn.fetchval("select set_config('app.tenant', $1, false)", dirt.pop())

    locks = "select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
    async with pool_of_one(postgres_url, setup=setup) as pool:
        for tenant in (None, "hook", None, None, "hook", "hook"):  # cached from the second time
            dirt += filter(None, [tenant])
            seen = await pool.reader().fetchval(f"{TENANT} from pg_advisory_lock(7)")
            assert seen == (tenant or "base")
            assert tuple(await pool.fetchrow(f"{TENANT}, ({locks})")) == ("base", 0)


@pytest.mark.parametrize("held_unused", [False, True])
async def test_locks_are_freed_and_the_session_idles_with_no_next_query(
    postgres, postgres_url, held_unused
):
    async with pool_of_one(postgres_url) as pool:
        pid = await pool.fetchval("select pg_backend_pid() from pg_advisory_lock(7)")
        conn = await pool.acquire() if held_unused else None
        locks = "select 1 from pg_locks where locktype = 'advisory' and pid = %s"
        await eventually(lambda: not postgres.sql(locks, [pid]))
        state = "select state, xact_start from pg_stat_activity where pid = %s"
        await eventually(lambda: postgres.sql(state, [pid]) == [("idle", None)])
        assert pool.stats().awaited_resets == 0
        if conn is not None:
            await conn.close()


@pytest.mark.parametrize(
    "sql",
    [
        "begin",
        "prepare mine as select 1",
        "deallocate all",
        "discard all",
        "SET IDLE_SESSION_TIMEOUT = '1h'",
        "set client_encoding = latin1",
        "do $$ begin execute 'prepare mine as select 1'; end $$",
        "prepare mine as select 1; select generate_series(1, 10000)",
    ],
)
async def test_anything_doubtful_takes_the_awaited_reset(postgres, postgres_url, sql):
    if (
        "IDLE" in sql
        and not postgres.sql("select current_setting('idle_session_timeout', true)")[0][0]
    ):
        pytest.skip("PostgreSQL has idle_session_timeout from version 14")
    async with pool_of_one(postgres_url) as pool:
        for done in (1, 2):
            async with pool.acquire() as conn:
                await conn.execute(sql)
            assert await pool.fetchval("select upper($1)", "aé€") in ("Aé€", "AÉ€")
            assert (pool.stats().awaited_resets, pool.stats().connects) == (done, 1)


@pytest.mark.parametrize(
    ("fault", "logged"), [("silence", "reset took longer"), ("kill", "administrator command")]
)
async def test_a_connection_is_not_lent_if_its_awaited_reset_fails(
    postgres, postgres_url, relay, caplog, fault, logged
):
    link = relay(postgres_url)
    url = link.url if fault == "silence" else postgres_url
    async with pool_of_one(url, pipelining=False) as pool:
        async with pool.acquire() as conn:
            pid = await conn.fetchval("select pg_backend_pid()")
            if fault == "silence":
                pool.reconfigure(validation_timeout=0.1)
                link.black_hole_existing()
            else:  # the loop is blocked, and has not heard of this by the release
                postgres.sql("select pg_terminate_backend(%s)", [pid])
                block_until(lambda: not postgres.sql(BY_PID, [pid]), "the session to end")
        assert await pool.fetchval("select pg_backend_pid()") != pid
        assert (pool.stats().awaited_resets, pool.stats().connects) == (0, 2)
    assert "could not be reset" in caplog.text
    assert logged in caplog.text


@pytest.mark.parametrize("why", ["pooler", "init", "pipelining"])
async def test_the_pool_says_why_its_resets_are_awaited(postgres, postgres_url, caplog, why):
    options = {"pipelining": why != "pipelining"}
    if why == "init":
        options["init"] = lambda conn: conn.execute("create temp table mine ()")
    with contextlib.ExitStack() as servers:
        if why == "pooler":
            pooler = servers.enter_context(PgBouncer(postgres, pool_mode="session"))
            postgres_url = pooler.route(postgres_url)
        async with pool_of_one(postgres_url, **options) as pool:
            for _ in range(2):
                async with pool.acquire() as conn:
                    await conn.execute("select 1")
                    assert why in pool.connector.describe(conn.session.conn)["reset"]
            await eventually(lambda: pool.stats().awaited_resets == 2)
            assert pool.stats().quick_resets == 0
    assert caplog.text.count("each reset takes a round trip") == (why != "pipelining")


@pytest.mark.parametrize("first", [simple, cached, prepared, copy_in, None])
async def test_a_refused_transaction_setting_is_raised_and_nothing_commits(postgres_url, first):
    async with pool_of_one(postgres_url) as pool:
        await pool.execute(SCHEMA)
        await pool.execute(INSERT, 0)
        with pytest.raises((asyncpool.UncommittedWork, asyncpg.UndefinedObjectError)):
            async with pool.transaction(settings={"no_such_setting": 1}) as conn:
                if first is not None:
                    with pytest.raises(asyncpg.UndefinedObjectError):
                        await first(conn)
                    with pytest.raises(asyncpg.InFailedSQLTransactionError):
                        await conn.execute(INSERT, 1)
        assert await pool.fetchval("select count(*) from seen") == 1
        assert pool.stats().connects == 1


async def test_a_failed_first_batch_leaves_the_transaction_open(postgres_url):
    def rows():
        yield from ((n,) for n in range(20_000))
        raise LookupError

    async with pool_of_one(postgres_url) as pool:
        await pool.execute(SCHEMA)
        await pool.execute(INSERT, 0)
        with pytest.raises(KeyError):
            async with pool.transaction() as conn:
                with pytest.raises(LookupError):
                    await conn.executemany(INSERT, rows())
                await conn.execute(INSERT, 1)
                raise KeyError
        assert await pool.fetchval("select count(*) from seen") == 1


async def test_a_cancelled_statement_that_was_held_back_never_runs(postgres_url, relay):
    link = relay(postgres_url)
    async with pool_of_one(link.url) as pool:
        await pool.execute(SCHEMA)
        async with pool.acquire() as conn:
            await conn.execute(INSERT, 0)
            pipeline = conn.session.pipeline
        link.delay(0.2)
        pipeline.flush()
        task = asyncio.create_task(pool.execute(INSERT, 1))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        link.delay(0)
        assert await pool.fetchval("select array_agg(n) from seen") == [0]


async def test_reported_settings_are_the_baseline_before_the_first_query(postgres_url):
    async with pool_of_one(postgres_url, settings={"application_name": "base"}) as pool:
        await pool.execute("set application_name = 'last borrower'")
        async with pool.acquire() as conn:
            assert conn.get_settings().application_name == "base"


async def test_a_batch_that_times_out_while_held_back_is_not_torn(postgres, postgres_url, relay):
    link = relay(postgres_url)
    async with pool_of_one(link.url) as pool:
        await pool.execute("create table wide (filler text)")
        rows = [("x" * 2000,)] * 200
        async with pool.acquire() as conn:
            await conn.executemany("insert into wide values ($1)", [])
            await conn.execute("select 1")
            pipeline = conn.session.pipeline
        link.black_hole_existing()
        pipeline.flush()
        async with pool.acquire() as conn:
            asyncio.get_running_loop().call_later(0.05, link.restore)
            with contextlib.suppress(TimeoutError):
                await conn.executemany("insert into wide values ($1)", rows, timeout=0.05)
        assert await pool.fetchval("select count(*) from wide") in (0, len(rows))


async def test_a_wipe_in_the_very_first_lease_does_not_fail_the_next(postgres_url):
    async with pool_of_one(postgres_url) as pool:
        await pool.execute(SCHEMA)
        await pool.expire_connections()
        async with pool.acquire() as conn:
            await conn.fetchval(TENANT)
            await conn.execute("select dirty(true)")
        assert await pool.fetchval(TENANT) == "base"


@pytest.mark.parametrize("made", ["before", "through"])
async def test_a_prepare_inside_a_function_does_not_fail_the_next(postgres_url, made):
    async with pool_of_one(postgres_url) as pool:
        await pool.execute(
            "create function prep() returns int language plpgsql"
            " as $$ begin execute 'PREPARE mine(int) AS select $1'; return 1; end $$"
        )
        if made == "before":
            await pool.close()
            await pool.open()
        assert [await pool.fetchval("select prep()") for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("pipelining", [True, False])
async def test_the_reset_ignores_the_last_borrowers_isolation(postgres_url, pipelining):
    other = await asyncpg.connect(postgres_url)
    await other.execute("begin isolation level serializable; select 1")
    async with pool_of_one(postgres_url, pipelining=pipelining) as pool:
        await pool.execute(
            "set session characteristics as transaction"
            " isolation level serializable, read only, deferrable"
        )
        assert await pool.fetchval("show transaction_isolation") == "read committed"
        assert pool.stats().connects == 1
    await other.close()


async def test_leases_that_send_nothing_do_not_put_off_the_reset(postgres, postgres_url):
    async with pool_of_one(postgres_url) as pool:
        pid = await pool.fetchval("select pg_backend_pid() from pg_advisory_lock(7)")

        async def is_free():
            for _ in range(30):
                async with pool.acquire() as conn:
                    conn.is_in_transaction()
                await asyncio.sleep(0.001)
            return not postgres.sql("select 1 from pg_locks where pid = %s", [pid])

        await eventually(is_free)


@pytest.mark.parametrize("how", ["session", "transaction"])
async def test_a_cached_statement_keeps_no_borrowers_time_zone(postgres_url, how):
    query = "select extract(epoch from '1970-01-01 00:00'::timestamptz)"
    async with pool_of_one(postgres_url, settings={"timezone": "UTC"}) as pool:
        local = {"TimeZone": "Asia/Tokyo"} if how == "transaction" else None
        async with pool.transaction(settings=local) as conn:
            if local is None:
                await conn.execute("set timezone = 'Asia/Tokyo'")
            assert await conn.fetchval(query) == -9 * 3600
        assert await pool.fetchval(query) == 0


@pytest.mark.parametrize("value", [b"HELLO", b"IE\0\0\0"])
async def test_a_row_that_looks_like_the_end_of_a_reply_is_only_a_row(postgres_url, relay, value):
    link = relay(postgres_url)
    async with pool_of_one(link.url) as pool, pool.acquire() as conn:
        sql = "select '12:00Z', $1::bytea from generate_series(1, 12)"
        await conn.fetch(sql, b"")
        link.split_replies(7)  # which shares no factor with a row's length
        assert [tuple(row) for row in await conn.fetch(sql, value)] == [("12:00Z", value)] * 12


async def test_a_lone_reset_that_reports_a_setting_leaves_the_connection_idle(postgres_url):
    async with pool_of_one(postgres_url) as pool:
        async with pool.acquire() as conn:
            await conn.execute("set application_name = 'last borrower'")
            pipeline = conn.session.pipeline
        await eventually(lambda: not pipeline.has_prefix)
        assert pipeline.is_idle  # or the next borrower would wait for a ping, or for its BEGIN
