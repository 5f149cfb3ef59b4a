"""Reads that share a connection, on a real server."""

import asyncio
import contextvars
import json
import random

import asyncpg
import pytest
from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import asyncpool
from asyncpool.sql import profiles
from tests.rig.waiting import eventually

ECHO = "select $1::int"
# Quick, small and harmless while its second argument is null.
ACT = "select $1::int, act($2), current_setting('app.tenant', true), current_user::text"
FUNCTION = """
create function act(code text) returns text language plpgsql as $$
declare result text;
begin
    if code like 'select%' then execute code into result;
    elsif code is not null then execute code; end if;
    return result;
end $$
"""
RUNNING = "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and datname = $1"


@pytest.fixture(autouse=True)
def any_speed(monkeypatch):
    """A busy machine must not decide what is shared."""
    for limit in ("_QUICK", "_SLOW", "_LATE_AFTER", "_LATE_AGAIN_AFTER"):
        monkeypatch.setattr(profiles, limit, 30)
    for limit in ("_SHORT_BATCH", "_LONGEST_BATCH"):
        monkeypatch.setattr(f"asyncpool.sql.shared_lease.{limit}", 30)


@pytest.fixture
def late_soon(monkeypatch):
    def shorten():
        for limit in ("_LATE_AFTER", "_LATE_AGAIN_AFTER"):
            monkeypatch.setattr(profiles, limit, 0.02)

    return shorten


@pytest.fixture
async def pool(postgres_url, other):
    await other.execute(FUNCTION)
    async with asyncpool.create_pool(postgres_url, max_size=3, validation_timeout=10) as pool:
        await eventually(lambda: pool.stats().idle == 3)
        yield pool


async def warm(pool, sql, *args, settings=None):
    """Run a read until it is prepared everywhere, and a burst of it shares."""
    reader = pool.reader(settings)
    for _ in range(50):
        before = pool.stats().batched_reads
        await asyncio.gather(*(reader.fetch(sql, *args) for _ in range(20)))
        if pool.stats().batched_reads - before >= 19 - pool.config.max_size:
            return
    pytest.fail("the read never shared")


def burst(pool, *codes, method="fetchrow"):
    """Start reads that run `codes` in one batch, between harmless ones."""
    fetch = getattr(pool.reader(), method)
    codes = [None] * 5 + list(codes) + [None] * 5
    return [asyncio.create_task(fetch(ACT, n, code)) for n, code in enumerate(codes)]


async def test_each_method_gives_what_the_bare_driver_does(postgres_url, other):
    class Row(asyncpg.Record):
        pass

    async def init(conn):
        options = {"encoder": json.dumps, "decoder": json.loads, "schema": "pg_catalog"}
        await conn.set_type_codec("jsonb", **options)

    await other.execute("create type mood as enum ('ok'); create type pair as (a int, b mood)")
    await init(other)
    sql = """select g, $2::jsonb as doc, (g, 'ok')::pair, row(g, 'é'), array[$1::int], null
        from generate_series(1, $1) g"""
    options = {"max_size": 1, "init": init, "connect_args": {"record_class": Row}}
    async with asyncpool.create_pool(postgres_url, **options) as pool:
        await warm(pool, sql, 1, {})
        before = pool.stats().batched_reads
        calls = [(m, n, {"n": n}) for m in ("fetch", "fetchrow", "fetchval") for n in range(4)]
        got = await asyncio.gather(*(getattr(pool.reader(), m)(sql, *args) for m, *args in calls))
        assert got == [await getattr(other, m)(sql, *args) for m, *args in calls]
        assert type(got[1][0]) is type(got[5]) is Row
        assert pool.stats().batched_reads - before >= len(calls) - 2


async def test_an_argument_is_encoded_in_its_callers_context(postgres_url):
    tenant = contextvars.ContextVar("tenant", default=0)

    async def init(conn):
        options = {"encoder": lambda _: str(tenant.get()), "decoder": int, "schema": "pg_catalog"}
        await conn.set_type_codec("json", **options)

    async def request(n):
        tenant.set(n)
        return await pool.reader().fetchval("select $1::json", "unused")

    async with asyncpool.create_pool(postgres_url, max_size=1, init=init) as pool:
        assert await asyncio.gather(*map(request, range(20))) == list(range(20))
        assert pool.stats().batched_reads > 10


@pytest.mark.parametrize(
    "code",
    [
        "select set_config('app.tenant', 'theirs', false)",
        "set role pg_monitor",
        "set client_encoding = 'latin1'",
        "set statement_timeout = 1",
        "select pg_advisory_lock(1)",
        "deallocate all",
        "prepare mine as select 1",
        "listen news",
        "declare mine cursor with hold for select 1",
        "do $x$ begin raise notice 'Z'; end $x$",
        "select repeat('x', 3000000)",
    ],
)
async def test_what_a_read_does_reaches_no_neighbour(pool, other, code):
    await warm(pool, ACT, 0, None)
    leftovers = """select (select count(*) from pg_locks
            where locktype = 'advisory' and pid = pg_backend_pid())
        + (select count(*) from pg_listening_channels())
        + (select count(*) from pg_cursors where name = 'mine')"""
    rows = await asyncio.gather(*burst(pool, code, leftovers, code, "select 'é'"))
    assert [row[0] for row in rows] == list(range(14))
    assert (rows[6][1], rows[8][1]) == ("0", "é")
    others = [row for row in rows if row[0] not in (5, 7)]
    assert {(row[2] or None, row[3]) for row in others} == {(None, "postgres")}
    assert await other.fetchval("select pg_try_advisory_lock(1)")
    prepared = "select count(*) from pg_prepared_statements where from_sql"
    assert await asyncio.gather(*(pool.fetchval(prepared) for _ in range(3))) == [0] * 3


@pytest.mark.parametrize(
    "code", ["select 1 / 0", "create table made (n int)", "commit", "set transaction read write"]
)
async def test_an_error_goes_to_its_own_read_alone(pool, other, code):
    await warm(pool, ACT, 0, None)
    with pytest.raises(asyncpg.PostgresError) as expected:
        async with other.transaction(readonly=True):
            await other.fetchrow(ACT, 0, code)
    outcomes = await asyncio.gather(*burst(pool, code, method="fetchval"), return_exceptions=True)
    error = outcomes.pop(5)
    assert (type(error), str(error)) == (expected.type, str(expected.value))
    assert outcomes == [*range(5), *range(6, 11)]


@pytest.mark.parametrize(
    "sql", ["commit", "/* /* */ select */ commit", "deallocate all", "set app.tenant = 'x'", ""]
)
async def test_a_statement_that_gives_no_rows_is_never_in_a_batch(pool, sql):
    for _ in range(4):
        assert await asyncio.gather(*(pool.reader().fetch(sql) for _ in range(10))) == [[]] * 10
    assert pool.stats().batched_reads == 0


async def test_a_bad_argument_fails_its_own_read_alone(pool):
    await warm(pool, ECHO, 0)
    reads = [pool.reader().fetchval(ECHO, *args) for args in [[1]] * 5 + [["x"], [], [2]]]
    *_, wrong_type, too_few, last = await asyncio.gather(*reads, return_exceptions=True)
    assert (type(wrong_type), type(too_few)) == (asyncpg.DataError, asyncpg.InterfaceError)
    assert last == 2


async def test_row_level_security_holds_for_each_read_in_a_batch(pool, other):
    await other.execute(
        """create table notes as select g::text as tenant from generate_series(0, 9) g;
        alter table notes enable row level security;
        create policy own on notes using (tenant = current_setting('app.tenant'));
        grant select on notes to pg_monitor"""
    )
    sql = "select tenant from notes order by 1"
    await warm(pool, sql)
    await warm(pool, sql, settings={"role": "pg_monitor", "app.tenant": 0})
    before, tenants = pool.stats().batched_reads, [*range(10), None] * 5
    readers = [
        pool.reader(None if tenant is None else {"role": "pg_monitor", "app.tenant": tenant})
        for tenant in tenants
    ]
    answers = await asyncio.gather(*(reader.fetch(sql) for reader in readers))
    expected = [list(range(10)) if tenant is None else [tenant] for tenant in tenants]
    assert [[int(row[0]) for row in rows] for rows in answers] == expected
    assert pool.stats().batched_reads - before > 40


async def test_a_migration_is_followed(pool, other):
    await other.execute("create table items as select 1 as id")
    sql = "select * from items where id = $1"
    await warm(pool, sql, 1)
    await other.execute("alter table items add name text default 'tea', alter id type numeric")
    rows = await asyncio.gather(*(pool.reader().fetchrow(sql, 1) for _ in range(30)))
    assert rows == [await other.fetchrow(sql, 1)] * 30


async def test_reads_behind_one_that_waits_for_a_lock_are_answered(pool, other, late_soon):
    await warm(pool, ACT, 0, None)
    late_soon()
    await other.execute("select pg_advisory_lock(1)")
    reads = burst(pool, "select pg_advisory_lock(1)", method="fetchval")
    blocked = reads.pop(5)
    assert await asyncio.wait_for(asyncio.gather(*reads), 20) == [*range(5), *range(6, 11)]
    assert not blocked.done()
    await other.execute("select pg_advisory_unlock(1)")
    assert await blocked == 5


@pytest.mark.parametrize("turns", [1, 2, 3, None])
async def test_an_abandoned_read_stops_and_takes_no_other_along(pool, other, late_soon, turns):
    await warm(pool, ACT, 0, None)
    late_soon()
    database = await other.fetchval("select current_database()")
    reads = burst(pool, "select pg_sleep(100)", method="fetchval")
    abandoned = reads.pop(5)
    if turns is None:
        await eventually(lambda: other.fetchval(RUNNING, database))
    for _ in range(turns or 0):
        await asyncio.sleep(0)
    abandoned.cancel()
    assert await asyncio.gather(*reads) == [*range(5), *range(6, 11)]
    await eventually(lambda: pool.stats().idle == 3)
    assert await other.fetchval(RUNNING, database) == 0
    assert pool.stats().connects == 3


@pytest.mark.parametrize("is_shared", [True, False])
async def test_a_cancel_that_has_no_effect_is_repeated(pool, other, late_soon, is_shared):
    await warm(pool, ACT, 0, None)
    database = await other.fetchval("select current_database()")
    # To the pool, this is as if the request had come between two statements.
    code = """do $x$ begin perform pg_sleep(100);
        exception when query_canceled then perform pg_sleep(100); end $x$"""
    if is_shared:
        late_soon()
    reads = (
        burst(pool, code) if is_shared else [asyncio.create_task(pool.reader().fetch(ACT, 0, code))]
    )
    abandoned = reads.pop(len(reads) // 2)
    await eventually(lambda: other.fetchval(RUNNING, database))
    abandoned.cancel()
    await asyncio.gather(*reads)
    await eventually(lambda: pool.stats().idle == 3)
    assert await other.fetchval(RUNNING, database) == 0
    assert pool.stats().connects == 3


async def test_a_borrower_after_a_batch_is_not_taken_for_a_read(postgres_url, monkeypatch):
    async with asyncpool.create_pool(postgres_url, max_size=1) as pool:
        await warm(pool, ECHO, 0)
        # The batch is cancelled just as its whole reply comes, so there is nothing to roll back.
        monkeypatch.setattr("asyncpool.sql.shared_lease._MOST_BYTES_RECEIVED", 0)
        reads = (pool.reader().fetchval(ECHO, n) for n in range(9))
        assert await asyncio.gather(*reads) == list(range(9))
        await pool.fetch(ECHO, 0)
        async with pool.acquire() as conn:
            # Or its cancel requests would be repeated, and a demoted server would go unnoticed.
            assert not conn.session.read_ending


async def test_a_read_whose_decoder_fails_is_not_run_again_unguarded(postgres_url):
    seen = []

    def decode(text):
        seen.append(text)
        if len(seen) > 2:
            raise asyncpg.DataError("not a document")

    async def init(conn):
        await conn.set_type_codec("json", encoder=str, decoder=decode, schema="pg_catalog")

    sql = "select to_json(current_user)"
    async with asyncpool.create_pool(postgres_url, max_size=1, init=init) as pool:
        reader = pool.reader({"role": "pg_monitor"})
        for _ in range(2):
            await reader.fetch(sql)
        with pytest.raises(asyncpg.DataError):
            await reader.fetch(sql)
    assert set(seen) == {'"pg_monitor"'}


async def test_a_batch_whose_connection_dies_is_sent_again(pool, other):
    await warm(pool, ACT, 0, None)
    await other.execute("select pg_advisory_lock(1)")
    reads = burst(pool, "select pg_advisory_xact_lock(1)", method="fetchval")
    waiting = "select pid from pg_locks join pg_database d on d.oid = database "
    waiting += "where not granted and datname = current_database()"
    pid = await eventually(lambda: other.fetchval(waiting))
    await other.execute("select pg_terminate_backend($1)", pid)
    await eventually(lambda: pool.stats().bad_connections)
    await other.execute("select pg_advisory_unlock(1)")
    assert await asyncio.gather(*reads) == list(range(11))


async def test_a_timeout_is_met_once_by_a_read_that_is_being_measured(pool, other):
    reader = pool.reader({"lock_timeout": "30ms"})
    await other.execute("select pg_advisory_lock(1)")
    await reader.fetch(ACT, 0, None)
    before = pool.stats().requests
    with pytest.raises(asyncpg.LockNotAvailableError) as raised:
        await reader.fetch(ACT, 0, "select pg_advisory_lock(1)")
    assert raised.value.query == ACT
    assert pool.stats().requests == before + 1


async def test_a_statement_that_always_fails_runs_once_for_each_call(postgres_url, other):
    notices = []

    async def init(conn):
        conn.add_log_listener(lambda _, notice: notices.append(notice.message))

    await other.execute(FUNCTION)
    async with asyncpool.create_pool(postgres_url, max_size=1, init=init) as pool:
        for _ in range(10):
            with pytest.raises(asyncpg.RaiseError):
                await pool.reader().fetch(
                    ACT, 0, "do $x$ begin raise notice 'ran'; raise 'no'; end $x$"
                )
        await asyncio.sleep(0)
    assert notices.count("ran") == 10


async def test_query_loggers_see_each_read_once(postgres_url):
    logged = []

    async def init(conn):
        conn.add_query_logger(lambda query: logged.append((query.query, query.args)))

    async with asyncpool.create_pool(postgres_url, max_size=1, init=init) as pool:
        await warm(pool, "select 1 / $1::int", 1)
        await asyncio.sleep(0)
        logged.clear()
        reads = (pool.reader().fetch("select 1 / $1::int", n) for n in range(-10, 10))
        await asyncio.gather(*reads, return_exceptions=True)
        await asyncio.sleep(0)
    assert sorted(logged) == [("select 1 / $1::int", (n,)) for n in range(-10, 10)]


async def test_each_shared_read_has_a_span_under_its_callers(pool):
    spans, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))

    async def request(n):
        with provider.get_tracer("app").start_as_current_span("request") as span:
            assert await pool.reader().fetchval(ECHO, n) == n
            return span.get_span_context().span_id

    await warm(pool, ECHO, 0)
    before = pool.stats().batched_reads
    AsyncPGInstrumentor().instrument(tracer_provider=provider)
    try:
        requests = await asyncio.gather(*map(request, range(30)))
    finally:
        AsyncPGInstrumentor().uninstrument()
    queries = [span for span in spans.get_finished_spans() if ECHO in span.attributes.values()]
    assert sorted(span.parent.span_id for span in queries) == sorted(requests)
    assert pool.stats().batched_reads - before > 20


async def test_a_connection_class_with_its_own_fetch_is_not_bypassed(postgres_url):
    class Doubling(asyncpg.Connection):
        async def fetchval(self, query, *args):
            return 2 * await super().fetchval(query, *args)

    arguments = {"connection_class": Doubling}
    async with asyncpool.create_pool(postgres_url, max_size=1, connect_args=arguments) as pool:
        for _ in range(3):
            reads = (pool.reader().fetchval(ECHO, n) for n in range(10))
            assert await asyncio.gather(*reads) == list(range(0, 20, 2))


@pytest.mark.parametrize("piece", [1, 7])
async def test_replies_are_told_apart_however_they_arrive(postgres_url, relay, piece):
    rng, link = random.Random(piece), relay(postgres_url)
    # The values look like the messages that end a reply.
    parts = [b"Z\0\0\0\5I", b"C\0\0\0\15SELECT 1\0", b"s\0\0\0\4", b"E\0\0\0\5\0", b"D"]
    values = [b"".join(rng.choices(parts, k=rng.randrange(3))) for _ in range(12)]
    async with asyncpool.create_pool(link.url, max_size=1, validation_timeout=10) as pool:
        await warm(pool, "select $1::bytea", b"")
        link.split_replies(piece)
        reads = (pool.reader().fetchval("select $1::bytea", value) for value in values)
        assert await asyncio.gather(*reads) == values
        assert pool.stats().connects == 1
