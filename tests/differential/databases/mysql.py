"""MySQL and MariaDB."""

import contextlib
from decimal import Decimal
from urllib.parse import urlsplit

import asyncmy

from tests.rig import eventually

from ..generate import Read, Statement, Topic, Vocabulary, Write


def function(signature, body):
    return f"create function {signature} returns int deterministic begin {body}; end"


INSERT = Write("insert into t (n) values (?)", 1, 2, 3)
SELECT_ALL = Read("select * from t order by 1, 2 limit 20")
DELETE = Write("delete from t where n = ?", 1, 2, 3)

COLUMNS = Topic(
    statements=(Write("insert into t (n) values (?)", 1, Decimal("19.99"), 2**40), SELECT_ALL),
    migrations=(
        "alter table t add column extra int default 7",
        "alter table t add column mood enum('ok', 'sad') not null",
        "alter table t drop column note, add column remark text",
        "alter table t modify n decimal(20, 2)",
    ),
)
FUNCTIONS = Topic(
    schema=(
        function("price(x int)", "return x * 2"),
        function("append(x int)", "insert into t (n) values (x); return x"),
        "create procedure report() begin select count(*) from t; select 2; end",
    ),
    statements=(
        Read("select price(?)", 1, 2),
        Statement("select append(?)", 1, 2),
        Read("call report()"),
    ),
    migrations=("drop function price; " + function("price(x int)", "return x * 3"),),
)
TEMP_TABLES = Topic(
    statements=(DELETE, INSERT, SELECT_ALL),
    changes=(
        "create temporary table scratch (n int)",
        "create temporary table t (n int, other int)",
    ),
)
TIME_ZONES = Topic(
    schema=("create table log (at timestamp null)", "insert into log values ('2024-01-01 20:00')"),
    statements=(
        Read("select count(*), min(at) from log where at >= '2024-01-02'"),
        Write("insert into log values (?)", "2024-01-02 03:00"),
    ),
    changes=("set time_zone = '+09:00'",),
    settings=({"time_zone": "+09:00"}, {"time_zone": "-05:00"}),
    init=("set time_zone = '+04:00'", {"time_zone": "+03:00"}),
)
TEXT_FORMATS = Topic(
    schema=("create table words (word text)",),
    statements=(
        Write("insert into words values (?)", "é", "a\\b", "it's"),
        Read("select 'a' || 'b', char_length('é') as n, 1 / 3"),
        Read("select hex(word) from words order by 1 limit 20"),
    ),
    changes=("set names latin1", "set sql_mode = 'NO_BACKSLASH_ESCAPES'", "set sql_mode = 'ANSI'"),
    settings=({"sql_mode": "NO_BACKSLASH_ESCAPES"}, {"div_precision_increment": 2}),
    init=(
        "set sql_mode = 'NO_BACKSLASH_ESCAPES'",
        "set sql_mode = 'PIPES_AS_CONCAT'",
        {"sql_mode": "ANSI"},
    ),
)
TRANSACTION_MODES = Topic(
    statements=(INSERT, SELECT_ALL, Read("select @@autocommit, database()")),
    init=("set autocommit = 1", "set sql_select_limit = 2"),
    changes=(
        "set session transaction read only",
        "set autocommit = 1",
        "use mysql",
        "set sql_select_limit = 1",
        "set sql_safe_updates = 1",
        "set transaction read only",
        "set completion_type = 'chain'",
        "set session transaction isolation level serializable",
    ),
)
LEFTOVERS = Topic(
    schema=(
        "create table numbers (id int auto_increment primary key)",
        function("sneak()", "set @tenant = 2; return get_lock('differential', 60)"),
    ),
    statements=(
        Read("select @tenant, last_insert_id(), is_used_lock('differential') <=> connection_id()"),
        Read("execute mine"),
        INSERT,
    ),
    changes=(
        "set @tenant = 1",
        "select sneak()",
        "prepare mine from 'select 1'",
        "insert into numbers values ()",
    ),
    settings=({"@tenant": 3},),
    init=("set @tenant = 4", {"@tenant": 5}),
)

VOCABULARY = Vocabulary(
    schema=(
        "create table t (n int, note varchar(9))",
        "insert into t values (1, 'a'), (2, 'b'), (3, 'c')",
        "create table once (n int primary key)",
    ),
    topics=(
        COLUMNS,
        FUNCTIONS,
        TEMP_TABLES,
        TIME_ZONES,
        TEXT_FORMATS,
        TRANSACTION_MODES,
        LEFTOVERS,
    ),
    insert=Write("insert into t (n) values (?)", 4, 5),
    failing=(
        Statement("select no_such_column"),
        Write("insert into once values (?)", 1, 2),
        Statement("insert into t (n) values (6); select no_such_column"),
    ),
    endless=(
        Statement("select sleep(60)"),
        Write("insert into t (n) select sleep(?) from (select 1 union select 2) as two", 0, 60, 60),
    ),
    large=Read("select repeat('x', 900 * ?)", 3000),
    fatal=(Statement("kill connection_id()"),),
)


async def connect(url, **options):
    address = urlsplit(url)
    return await asyncmy.connect(
        host=address.hostname,
        port=address.port,
        user=address.username,
        database=address.path.lstrip("/"),
        **options,
    )


class MySQL:
    vocabulary = VOCABULARY
    fixture = "mariadb_url"

    def __init__(self, url, conn):
        self.url, self._conn = url, conn
        self._name = urlsplit(url).path.lstrip("/")

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, url):
        conn = await connect(url, autocommit=True)
        try:
            yield cls(url, conn)
        finally:
            await conn.ensure_closed()

    async def _rows(self, sql):
        async with self._conn.cursor() as cursor:
            await cursor.execute(sql)
            return list(await cursor.fetchall())

    async def _sessions(self, condition="true"):
        rows = await self._rows(
            "select id from information_schema.processlist where id <> connection_id() "
            f"and user = substring_index(user(), '@', 1) and {condition}"
        )
        return {session for (session,) in rows}

    async def rebuild(self, schema):
        await self.kill()
        empty = [f"{verb} {self._name}" for verb in ("drop database", "create database", "use")]
        await self.migrate("; ".join((*empty, *schema)))

    async def migrate(self, sql):
        await self._rows(sql)

    async def contents(self):
        tables = await self._rows("show tables")
        return {
            name: sorted(await self._rows(f"select * from {name}"), key=repr) for (name,) in tables
        }

    async def has_uncommitted_rows(self):
        await self._rows("set session transaction isolation level read uncommitted")
        uncommitted = await self.contents()
        await self._rows("set session transaction isolation level read committed")
        return uncommitted != await self.contents()

    @staticmethod
    def set(name, value):
        return f"set {name} = {value!r}"

    async def is_stalled(self):
        return await self._sessions("state = 'User sleep' and info like '%sleep(60)%'")

    async def interrupt(self):
        for session in await self.is_stalled():
            await self._rows(f"kill query {session}")

    async def kill(self):
        async def are_gone():
            return sessions.isdisjoint(await self._sessions())

        sessions = await self._sessions()
        for session in sessions:
            with contextlib.suppress(asyncmy.errors.OperationalError):  # it has just left
                await self._rows(f"kill {session}")
        await eventually(are_gone, interval=0.002)
