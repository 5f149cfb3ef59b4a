"""What `init` sets up on PostgreSQL survives resets, and what a borrower adds does not."""

import asyncio
import json

import asyncpg
import pytest
import wrapt
from asyncpg.protocol import Protocol

import asyncpool
from asyncpool.drivers.asyncpg import private
from tests.rig import eventually


@pytest.mark.parametrize(
    ("sql", "arguments"),
    [
        ("set app.tenant = 'é''\\%'", ()),
        ("""set "App"."Tenant" = 'é''\\%'""", ()),
        ("select set_config($1, $2, false)", ("app.tenant", "é'\\%")),
        ("select become($1)", ("é'\\%",)),
    ],
)
async def test_a_custom_setting_survives_however_init_made_it(make_pool, sql, arguments):
    async with make_pool() as pool:
        await pool.execute(
            "create function become(who text) returns text language sql"
            " as $$ select set_config('app.tenant', who, false) $$"
        )
    async with make_pool(init=lambda conn: conn.execute(sql, *arguments)) as pool:
        await pool.execute("set app.tenant = 'other'")
        assert await pool.fetchval("show app.tenant") == "é'\\%"


@pytest.mark.parametrize("command", ["set role", "set session authorization"])
async def test_an_identity_survives_with_settings_that_it_may_not_make(make_pool, command):
    async def init(conn):
        await conn.execute(f"set log_temp_files = 77; {command} pg_monitor")

    async with make_pool(init=init) as pool:
        await pool.execute("reset session authorization; reset role; reset all")
        row = await pool.fetchrow("select current_user, current_setting('log_temp_files')")
        assert tuple(row) == ("pg_monitor", "77kB")


async def test_a_role_given_at_login_survives(make_pool):
    async with make_pool(connect_args={"server_settings": {"role": "pg_monitor"}}) as pool:
        await pool.execute("set role none")
        assert await pool.fetchval("select current_user") == "pg_monitor"


async def test_the_listener_of_init_stays_and_a_borrowers_goes(make_pool):
    heard = asyncio.Queue()

    def listener(who):
        return lambda conn, pid, channel, payload: heard.put_nowait((who, payload))

    async with make_pool(init=lambda conn: conn.add_listener('Né"ws', listener("init"))) as pool:
        async with pool.acquire() as conn:
            await conn.add_listener('Né"ws', listener("borrower"))
            await conn.execute("unlisten *")
        for payload in "12":
            await pool.execute("select pg_notify($1, $2)", 'Né"ws', payload)
        assert [await heard.get(), await heard.get()] == [("init", "1"), ("init", "2")]


async def test_a_borrowers_listener_is_given_the_handle(make_pool):
    given = asyncio.Queue()
    async with make_pool() as pool, pool.acquire() as conn:
        await conn.add_listener("news", lambda *details: given.put_nowait(details[0]))
        await conn.execute("notify news")
        assert await given.get() is conn


async def test_codecs_return_to_those_of_init(make_pool):
    def use(conn, kind, decoder):
        return conn.set_type_codec(kind, schema="pg_catalog", encoder=json.dumps, decoder=decoder)

    query = "select '[1]'::json, '[2]'::jsonb"
    async with make_pool(init=lambda conn: use(conn, "json", json.loads)) as pool:
        async with pool.acquire() as conn:
            await use(conn, "json", len)
            await use(conn, "jsonb", len)
            assert tuple(await conn.fetchrow(query)) == (3, 3)
        assert tuple(await pool.fetchrow(query)) == ([1], "[2]")
        assert pool.stats().connects == 1


@pytest.mark.parametrize(
    ("make", "count"),
    [
        ("create temp table t{} ()", "pg_class where relnamespace = pg_my_temp_schema()"),
        ("select pg_advisory_lock({})", "pg_locks where classid = 0 and pid = pg_backend_pid()"),
        ("declare c{} cursor with hold for select", "pg_cursors where is_holdable"),
        ("prepare p{} as select", "pg_prepared_statements where from_sql"),
    ],
)
async def test_objects_of_init_stay_and_a_borrowers_go(make_pool, make, count):
    async with make_pool(init=lambda conn: conn.execute(make.format(1))) as pool:
        for _ in range(2):
            assert await pool.fetchval(f"select count(*) from {count}") == 1
        assert pool.stats().connects == 1
        await pool.execute(make.format(2))
        assert await pool.fetchval(f"select count(*) from {count}") == 1


async def test_a_statement_name_is_free_for_the_next_borrower(make_pool):
    async with make_pool() as pool:
        kept = None
        for n in range(3):
            async with pool.acquire() as conn:
                statement = await conn.prepare(f"select {n}", name="mine")
                kept = statement
                await conn.fetchval(f"select {n} + 1")  # when asyncpg closes dropped statements
                assert await statement.fetchval() == n
        with pytest.raises(asyncpg.InterfaceError):
            await kept.fetchval()


async def test_an_init_that_leaves_a_transaction_open_is_refused(make_pool):
    with pytest.raises(asyncpool.PoolError, match="left a transaction open"):
        await make_pool(init=lambda conn: conn.execute("begin"))


async def test_terminate_on_a_handle_frees_the_slot(make_pool):
    async with make_pool() as pool:
        conn = await pool.acquire()
        pid = conn.get_server_pid()
        conn.terminate()
        await eventually(lambda: pool.stats().idle == 1)
        assert await pool.fetchval("select pg_backend_pid()") != pid


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_tracer_inside_asyncpg_sees_cached_statements(make_pool, monkeypatch, when):
    seen, execute = [], asyncpg.Connection._execute

    def traced(self, query, *args, **options):
        seen.append(query)
        return execute(self, query, *args, **options)

    if when == "before":
        monkeypatch.setattr(asyncpg.Connection, "_execute", traced)
    async with make_pool() as pool:
        monkeypatch.setattr(asyncpg.Connection, "_execute", traced)
        for _ in range(3):
            await pool.fetchval("select 1")
    assert seen == ["select 1"] * 3


@pytest.mark.parametrize("by_hand", [False, True])
async def test_asyncpgs_own_transaction_does_not_roll_back_in_silence(make_pool, by_hand):
    async with make_pool() as pool, pool.acquire() as conn:
        transaction = conn.transaction()
        await (transaction.start() if by_hand else transaction.__aenter__())
        await conn.execute("create table lost ()")
        with pytest.raises(asyncpg.DivisionByZeroError):
            await conn.execute("select 1 / 0")
        with pytest.raises(asyncpool.UncommittedWork):
            await (transaction.commit() if by_hand else transaction.__aexit__(None, None, None))
        async with conn.transaction():
            assert await conn.fetchval("select to_regclass('lost')") is None


@pytest.mark.parametrize("init", [None, lambda conn: conn.execute("set app.tenant = 'mine'")])
async def test_the_pool_opens_for_a_role_that_may_not_read_functions(make_pool, other, init):
    await other.execute("revoke select on pg_proc from public")
    async with make_pool(settings={"role": "pg_monitor"}, init=init) as pool:
        await pool.execute("set app.tenant = 'other'")
        assert await pool.fetchval("show app.tenant") == ("mine" if init else "")


async def test_with_the_cache_off_no_statement_has_a_name(make_pool):
    async with make_pool(connect_args={"statement_cache_size": 0}) as pool:
        for _ in range(3):
            async with pool.transaction(settings={"app.tenant": "a"}) as conn:
                assert await conn.fetchval("select count(*) from pg_prepared_statements") == 0
        assert pool.stats().quick_resets == 3 * pool.config.pipelining


@pytest.mark.parametrize("kind", ["notification", "log"])
async def test_releasing_a_listening_connection_warns(make_pool, kind):
    async with make_pool(init=lambda conn: conn.add_listener("init", print)) as pool:
        await pool.execute("select 1")
        with pytest.warns(asyncpg.InterfaceWarning, match="active listener"):
            async with pool.acquire() as conn:
                if kind == "log":
                    conn.add_log_listener(print)
                else:
                    await conn.add_listener("news", print)


async def test_a_connection_that_a_tracer_has_wrapped_is_pooled(make_pool, monkeypatch):
    """As ddtrace does it: a proxy around the connection, and wrappers on the protocol's class."""
    seen, connect = [], asyncpg.connect

    async def traced_connect(*args, **options):
        return wrapt.ObjectProxy(await connect(*args, **options))

    async def traced_execute(self, state, *args, **options):
        seen.append(state.query)
        return await super(Protocol, self).bind_execute(state, *args, **options)

    monkeypatch.setattr(asyncpg, "connect", traced_connect)
    monkeypatch.setattr(Protocol, "bind_execute", traced_execute, raising=False)
    async with make_pool() as pool:
        assert [await pool.fetchval("select 1") for _ in range(3)] == [1, 1, 1]
    assert seen == ["select 1"] * 3


def test_a_missing_private_name_is_reported(monkeypatch):
    monkeypatch.delattr(asyncpg.Connection, "_do_execute")
    with pytest.raises(ImportError, match=r"asyncpg .* has no _do_execute"):
        private.check_names()
