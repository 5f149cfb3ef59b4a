"""SQLite."""

import asyncio
import contextlib
import itertools
import sqlite3

from ..generate import Read, Statement, Topic, Vocabulary, Write

INSERT = Write("insert into t (n) values (?)", 1, 2, 3)
INSERT_RETURNING = Statement("insert into t (n) values (?) returning *", 1, 2, 3)
SELECT_ALL = Read("select * from t order by 1, 2 limit 40")
DELETE = Write("delete from t where n = ?", 1, 2, 3)
ENDLESS = "with recursive c (i) as (select stall() union all select i from c limit 2e8) "

COLUMNS = Topic(
    statements=(INSERT_RETURNING, SELECT_ALL, Write("insert into t (n) values (?)", 19.99, "5")),
    changes=("alter table t add column own text default 'x'",),
    migrations=(
        "alter table t add column extra int default 7",
        "alter table t rename column note to remark",
        "drop table t; create table t (note text, n text)",
        "create trigger twice after insert on t begin update t set n = n * 2; end",
    ),
)
VIEWS = Topic(
    schema=("create view totals as select count(*) from t",),
    statements=(
        Read("select n from t, (select 1 from t, t limit 9) order by 1 limit 40"),
        Read("select * from totals"),
        INSERT,
        Read("pragma user_version"),
    ),
    migrations=(
        "drop view totals; create view totals as select sum(n), max(n) from t",
        "pragma user_version = 2",
        "vacuum",
        "begin; insert into t values (8, 'a;b'); /* ; */ delete from t where n = 1; commit;",
    ),
)
TEMP_TABLES = Topic(
    statements=(DELETE, INSERT_RETURNING, SELECT_ALL),
    changes=(
        "create temp table scratch (n int)",
        "create temp table t as select 2 as n, 'temp' as other",
        "/* trace */ create table temp.t (n int, other)",
        "create temp view t as select 1 as n, 2",
        "create temp trigger keep before delete on main.t begin select raise(ignore); end",
    ),
)
ATTACHED = Topic(
    statements=(
        Read("select name from pragma_database_list where name <> 'temp'"),
        Read("select count(*) from other.sqlite_master"),
        INSERT,
    ),
    changes=("attach ':memory:' as other", "create table other.notes (n int)"),
)
FOREIGN_KEYS = Topic(
    schema=(
        "create table parents (id integer primary key); insert into parents values (1), (2), (3)",
        "create table children (parent references parents on delete cascade)",
        "insert into children values (1), (2), (3)",
    ),
    statements=(
        Write("delete from parents where id = ?", 1, 2),
        Write("insert into children values (?)", 1, 3, 4),
        Read("pragma foreign_keys"),
    ),
    changes=("pragma foreign_keys = off",),
    settings=({"foreign_keys": "off"}, {"defer_foreign_keys": "on"}),
    migrations=(
        "pragma foreign_keys = off; create table new (id integer primary key); "
        "insert into new select id from parents; drop table parents; "
        "alter table new rename to parents",
    ),
    init=("pragma foreign_keys = off", {"foreign_keys": "off"}),
)
PRAGMAS = Topic(
    statements=(
        Read("select count(*) from t where note like 'A'"),
        Read("select group_concat(n) from t"),
        Read("select * from pragma_cache_size, pragma_recursive_triggers"),
        INSERT,
    ),
    changes=(
        "pragma case_sensitive_like = on",
        "pragma query_only = on",
        "pragma cache_size = 11",
        "PRAGMA main.cache_size(12)",
        "pragma reverse_unordered_selects = on",
        "pragma recursive_triggers = on",
    ),
    settings=({"cache_size": 22}, {"recursive_triggers": "on"}),
    init=("pragma cache_size = 33", "pragma case_sensitive_like = on", {"cache_size": 44}),
)
COUNTERS = Topic(
    statements=(Read("select last_insert_rowid(), changes(), total_changes()"), INSERT, DELETE),
)

VOCABULARY = Vocabulary(
    schema=(
        "create table t (n int, note text); insert into t values (1, 'a'), (2, 'b'), (3, 'c')",
        "create table once (n int unique)",
    ),
    topics=(COLUMNS, VIEWS, TEMP_TABLES, ATTACHED, FOREIGN_KEYS, PRAGMAS, COUNTERS),
    insert=Write("insert into main.t (n) values (?)", 4, 5),
    failing=(
        Statement("select no_such_column"),
        Read("select json(column1) from (values ('1'), ('2'), ('3'), ('{'))"),  # at its last row
        Write("insert into once values (?)", 1, 2),
        Write("insert or rollback into once values (?)", 1, 2),
    ),
    large=Read("select zeroblob(90 * ?)", 3000),
    endless=(
        Statement(ENDLESS + "select count(*) from c"),
        Write("insert into main.t (n) " + ENDLESS + "select count(*) + ? from c", 1),
    ),
)


class SQLite:
    vocabulary = VOCABULARY
    fixture = "tmp_path"

    def __init__(self, folder):
        self._files = (folder / f"{number}.db" for number in itertools.count())
        self._path = None
        self._has_stalled = False

    @classmethod
    def open(cls, folder):
        return contextlib.nullcontext(cls(folder))

    @property
    def url(self):
        return f"sqlite:///{self._path}"

    def _connect(self):
        return contextlib.closing(sqlite3.connect(self._path, timeout=60))

    async def rebuild(self, schema):
        if self._path is not None:
            self._path.unlink()
        self._path = next(self._files)
        await self.migrate("; ".join(("pragma journal_mode = wal", *schema)))

    async def migrate(self, sql):
        def run():
            with self._connect() as conn:
                conn.executescript(f"pragma synchronous = off; {sql}")

        await asyncio.to_thread(run)  # the pool may need the loop to give up a lock

    async def contents(self):
        with self._connect() as conn:
            return sorted(conn.iterdump())

    def committed_rows(self):
        with self._connect() as conn:
            return conn.execute("select count(*) from t").fetchone()[0]

    @staticmethod
    def set(name, value, local=False):
        return f"pragma {name} = {value}"

    def stall(self):
        """The SQL function with which an endless statement says that it has begun."""
        self._has_stalled = True

    async def is_stalled(self):
        has_stalled, self._has_stalled = self._has_stalled, False
        return has_stalled
