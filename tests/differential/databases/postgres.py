"""PostgreSQL."""

import contextlib
from decimal import Decimal

import asyncpg
import psutil

from tests.rig import eventually

from ..generate import Batch, Copy, Read, Statement, Topic, Vocabulary, Write


def function(signature, body):
    return f"create or replace function {signature} language plpgsql as $$ begin {body}; end $$"


def tenant(name, columns):
    return (
        f"create schema {name}; create type {name}.mood as enum ('ok', '{name}'); "
        f"create table {name}.t ({columns}); create table {name}.moods (mood {name}.mood)"
    )


DIE = "pg_terminate_backend(pg_backend_pid()), pg_sleep(60)"
INSERT = Write("insert into t (n) values (?)", 1, 2, 3)
SELECT_ALL = Read("select * from t order by t::text limit 20")
SELECT_SOME = Read("select * from t where n = ? order by t::text limit 20", 1, 2, 3)
DELETE = Write("delete from t where n = ?", 1, 2, 3)

COLUMNS = Topic(
    statements=(
        Write("update t set n = n + 1 where n = ? returning *", 1, 2),
        SELECT_SOME,
        Copy("t", 1, 2),
    ),
    changes=("alter table t add column own int",),
    migrations=(
        "alter table t add column extra int default 7",
        "alter table t add column other text",
        "alter table t drop column note",
        "alter table t rename column note to remark",
        "drop table t; create table t (note text, n numeric)",
    ),
)
BATCHES = Topic(
    statements=(Batch("insert into t (n) values (?) returning *", 1, 2, 3),),
    migrations=tuple(f"alter table t add column extra_{n} int" for n in range(4)),
)
COLUMN_TYPES = Topic(
    statements=(
        Write("insert into t (n) values (?)", 1, Decimal("19.99"), 2**53 + 1, "5"),
        Write("update t set note = 'seen' where n = ?", 1, Decimal("1.5"), "2"),
        Read("select n from t order by n limit 20"),
        Copy("t", 1, Decimal("19.99")),
    ),
    migrations=(
        "alter table t alter column n type numeric using n::numeric",
        "alter table t alter column n type float8 using n::float8",
        "alter table t alter column n type text",
        "alter table t alter column n type bigint using n & n",  # only from int: see allowed.py
    ),
)
USER_TYPES = Topic(
    schema=(
        "create type mood as enum ('ok', 'sad'); create table moods (mood mood)",
        "create type pair as (a int, b int)",
    ),
    statements=(
        Write("insert into moods values (?)", "ok", "sad", "glad"),
        Read("select array_agg(mood order by mood) from moods"),
        Read("select count(*) from moods where mood = ?", "ok", "glad"),
        Read("select jsonb_populate_record(null::pair, '{\"a\": 1}')"),
    ),
    migrations=(
        "alter type mood add value 'glad'",
        "alter type mood rename value 'sad' to 'glad'",
        "alter type mood rename to old; create type mood as enum ('glad', 'sad', 'ok'); "
        "alter table moods alter mood type mood using mood::text::mood; drop type old",
        "alter type pair add attribute c int",
    ),
)
FUNCTIONS = Topic(
    schema=(
        function("rate() returns int immutable", "return 2"),
        function("price(x int) returns int", "return x * rate()"),
        function("add(x int) returns void", "insert into t (n) values (x)"),
    ),
    statements=(Read("select price(?)", 1, 2), Statement("select add(?)", 1, 2), SELECT_ALL),
    migrations=(
        function("rate() returns int immutable", "return 3"),
        "drop function price; " + function("price(x int) returns text", "return x || ' euros'"),
        "drop function price; " + function("price(x numeric) returns numeric", "return x / 4"),
        function("add(x int) returns void", "insert into t (n) values (-x)"),
    ),
)
TEMP_TABLES = Topic(
    schema=(
        function("total() returns bigint", "return (select sum(n) from t)"),
        function("stage() returns void", "create temp table t as select 1 as n, 'f'::text as note"),
    ),
    statements=(DELETE, INSERT, SELECT_SOME, Read("select total()")),
    changes=(
        "create temp table scratch (n int)",
        "create temp table t as select 2 as n, 'temp'::text as note",
        "create temp table t on commit drop as select 3 as n",
        "select 1 as n, 'into'::text as note into temp t",
        "select stage()",
        "discard temp",
    ),
)
TIME_ZONES = Topic(
    schema=(
        "create table log (at timestamptz); insert into log values ('2024-01-01 20:00+00')",
        function("travel() returns void", "set timezone = 'Asia/Seoul'"),
        function("late() returns bigint", "return count(*) from log where at >= '2024-01-02'"),
    ),
    statements=(
        Read("select count(*) from log where at >= '2024-01-02'"),
        Read("select late()"),
        Write("insert into log values ('2024-01-02 03:00'::timestamptz + ? * interval '1h')", 1),
        Read("select min(at), min(at)::text from log"),
    ),
    changes=(
        "set timezone = 'Asia/Tokyo'",
        "/* trace */ set local time zone 'America/Lima'",
        "select travel()",
        "reset all",
    ),
    settings=({"timezone": "Asia/Tokyo"}, {"TimeZone": "America/Lima"}),
    migrations=("analyze log",),
    init=("set timezone = 'Asia/Dubai'", {"timezone": "Asia/Tokyo"}),
)
TEXT_FORMATS = Topic(
    statements=(
        Read("select '01/02/2024'::date::text, '-1 2:00'::interval::text"),
        Write("insert into t (note) values (?)", "é"),
        Read("select chr(233), length('a\\\\b')"),
        Read("select count(*) from (values (1), (null)) as v (n) where n = null"),
    ),
    changes=(
        "set datestyle = 'iso, dmy'",
        "set client_encoding = 'LATIN1'",
        "set standard_conforming_strings = off",
        "set transform_null_equals = on",
    ),
    settings=(
        {"datestyle": "iso, dmy"},
        {"intervalstyle": "sql_standard"},
        {"client_encoding": "LATIN1"},
    ),
    init=("set datestyle = 'iso, dmy'", {"intervalstyle": "sql_standard"}),
)
SEARCH_PATHS = Topic(
    schema=(tenant("a", "n int, note text"), tenant("b", "n numeric")),
    statements=(
        Write("insert into moods values (?)", "ok", "ok", "a"),
        Write("insert into t (n) values (?)", 1, Decimal("19.99")),
        SELECT_SOME,
        Copy("t", 1, 2),
    ),
    changes=(
        "set search_path = a",
        "set local search_path = b",
        "select set_config('search_path', 'b', false)",
        "do $$ begin set search_path = a; end $$",
    ),
    settings=({"search_path": "a, public"}, {"search_path": "b, public"}),
    migrations=("drop table a.t",),
    init=("set search_path = a", {"search_path": "b, public"}),
)
ROLES = Topic(
    schema=(
        "grant select, insert on t to pg_monitor; alter table t enable row level security; "
        "create policy own on t using (n::text = current_setting('app.tenant', true))",
    ),
    statements=(
        SELECT_ALL,
        INSERT,
        DELETE,
        Read("select current_user::text, session_user::text"),
        Statement("select current_setting('app.tenant', true)"),
    ),
    changes=(
        "set role pg_monitor",
        "set session authorization pg_monitor",
        "select set_config('app.tenant', '2', false)",
        "set default_transaction_read_only = on",
    ),
    settings=({"role": "pg_monitor", "app.tenant": "1"}, {"app.tenant": "3"}),
    migrations=("revoke insert on t from pg_monitor", "alter policy own on t using (true)"),
    init=("set role pg_monitor", "set app.tenant = '3'", {"role": "pg_monitor"}),
)
LEFTOVERS = Topic(
    schema=(
        "create sequence numbers",
        function("sneak() returns void", "set work_mem = '9MB'; perform pg_advisory_lock(2)"),
    ),
    statements=(
        Read(
            "select current_setting('work_mem'), array(select pg_listening_channels()), "
            "array(select name from pg_cursors where is_holdable), array(select objid::int from "
            "pg_locks where locktype = 'advisory' and pid = pg_backend_pid() order by 1)"
        ),
        Read("select lastval()"),
        INSERT,
    ),
    changes=(
        "select sneak()",
        "select pg_advisory_lock(1)",
        "listen news",
        "declare held cursor with hold for select 1",
        "select nextval('numbers')",
    ),
    settings=({"work_mem": "7MB"},),
    init=("set work_mem = '5MB'", "listen alerts", {"work_mem": "6MB"}),
)
PREPARED_STATEMENTS = Topic(
    schema=(
        function("forget() returns void", "execute 'deallocate all'"),
        function("remember() returns void", "null"),
    ),
    statements=(
        Read("select name from pg_prepared_statements where from_sql"),
        INSERT,
        SELECT_SOME,
    ),
    changes=(
        "prepare mine as select 1",
        "select remember()",
        "select forget()",
        "deallocate all",
        "discard all",
    ),
    migrations=(function("remember() returns void", "execute 'pre' || 'pare mine as select 2'"),),
)

VOCABULARY = Vocabulary(
    schema=(
        "create table t (n int, note text); insert into t values (1, 'a'), (2, 'b'), (3, 'c')",
        function("stall(x int) returns int", "perform pg_sleep(60) where x > 0; return x"),
        function("die() returns trigger security definer", f"perform {DIE}"),
        "create table once (n int unique deferrable initially deferred check (n > 0)); "
        "create constraint trigger die after insert on once initially deferred "
        "for each row when (new.n = 9) execute function die()",
    ),
    topics=(
        BATCHES,
        TEMP_TABLES,
        TIME_ZONES,
        COLUMNS,
        COLUMN_TYPES,
        SEARCH_PATHS,
        ROLES,
        USER_TYPES,
        TEXT_FORMATS,
        FUNCTIONS,
        LEFTOVERS,
        PREPARED_STATEMENTS,
    ),
    insert=Write("insert into public.t (n) select ?::int", 4, 5),
    failing=(
        Read("select 1 / (3 - n) from generate_series(1, 5) as n"),
        Statement("select no_such_column"),
        Statement("select pg_cancel_backend(pg_backend_pid()), pg_sleep(60)"),  # as a timeout does
        Write("insert into public.once values (?)", 0, 1, 2),  # a duplicate fails at the commit
        Copy("once", 0, 1),
    ),
    endless=(
        Statement("select public.stall(1)"),
        Write("insert into public.t (n) values (public.stall(?))", 0, 1, 1),
    ),
    large=Read(  # with the second argument, it fails after many rows
        "select 1 / (3500 - n), repeat('x', 900) from generate_series(1, ?::int) as n", 3000, 4000
    ),
    control=("commit", "commit and chain", "rollback", "begin", "savepoint s"),
    fatal=(
        Statement(f"select {DIE}"),
        Write("insert into public.once values (?)", 9),  # dies during the commit
    ),
    # psycopg prepares a statement at its sixth run, and PostgreSQL keeps a plan five runs later.
    repeats=(1, 1, 1, 1, 2, 7, 7, 12),
)

_OTHERS = (
    "from pg_stat_activity where datname = current_database() "
    "and backend_type = 'client backend' and pid <> pg_backend_pid()"
)


class Postgres:
    vocabulary = VOCABULARY
    fixture = "postgres_url"

    def __init__(self, url, conn):
        self.url, self._conn = url, conn

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, url):
        conn = await asyncpg.connect(url, statement_cache_size=0)
        try:
            yield cls(url, conn)
        finally:
            await conn.close()

    async def rebuild(self, schema):
        await self.kill()
        empty = (
            "drop schema if exists public, a, b cascade",
            "create schema public",
            "grant usage on schema public to public",
        )
        await self.migrate("; ".join((*empty, *schema)))

    async def migrate(self, sql):
        await self._conn.execute(sql)

    async def contents(self):
        tables = await self._conn.fetch(
            "select oid::regclass::text from pg_class where relkind = 'r' "
            "and relpersistence = 'p' and relnamespace::regnamespace::text in ('public', 'a', 'b') "
            "order by 1"
        )
        count = "select r::text, count(*) from {} as r group by 1 order by 1"
        return {name: dict(await self._conn.fetch(count.format(name))) for (name,) in tables}

    @staticmethod
    def set(name, value, local=False):
        return f"select set_config('{name}', '{value}', {local})"

    async def is_stalled(self):
        return await self._conn.fetchval(f"select true {_OTHERS} and wait_event = 'PgSleep'")

    async def interrupt(self):
        await self._conn.execute(
            f"select pg_cancel_backend(pid) {_OTHERS} and wait_event = 'PgSleep'"
        )

    async def kill(self):
        killed = await self._conn.fetch(f"select pid, pg_terminate_backend(pid) {_OTHERS}")
        await eventually(lambda: not any(psutil.pid_exists(pid) for pid, _ in killed))
