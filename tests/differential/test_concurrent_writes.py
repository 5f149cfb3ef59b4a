"""Concurrent SQLite writes through a pool, against the same writes one by one on bare sqlite3.

Set WRITE_SEEDS to try more programs than the one for each configuration.
"""

import asyncio
import contextlib
import os
import random
import sqlite3

import pytest

import asyncpool
from asyncpool.drivers.aiosqlite import group_commit

SEEDS = range(int(os.environ.get("WRITE_SEEDS", 1)))
SCHEMA = """
    create table plain (id integer primary key, n not null check (n < 90), data, unique (n));
    create table serial (id integer primary key autoincrement, n unique on conflict rollback);
    create table partial (n unique on conflict fail);
    create table typed (n integer) strict;
    create table parent (id integer primary key);
    create table child (parent references parent on delete restrict);
    create table late_parent (id integer primary key);
    create table late_child (parent references late_parent deferrable initially deferred);
    create table late_tree (id integer primary key, up references late_tree
        deferrable initially deferred);
    create table checked (n check (noted(n) < 90));
    create table log (n);
    create virtual table words using fts5(w);
    create view raising as select 0 as n;
    create trigger raising instead of insert on raising begin
        insert into log values (new.n);
        select raise(abort, 'abort') where new.n % 4 = 0;
        select raise(rollback, 'rollback') where new.n % 4 = 1;
        select raise(ignore) where new.n % 4 = 2;
    end;
    create view indirect as select 0 as n;
    create trigger indirect instead of insert on indirect begin
        insert into late_child select new.n % 4 where new.n % 2;
        insert into log values (new.n);
    end;
    create view failing as select 0 as n;
    create trigger failing instead of insert on failing begin
        insert into log values (new.n);
        select raise(fail, 'fail') where new.n % 2;
    end;
"""
COMMON = [
    "insert into plain (n) values (:a) returning id",
    "insert into plain (n) values (:a), (:b) returning id, n",
    "insert into plain (n, data) values (:a, zeroblob(:b * 300))",
    "/* upsert */ insert into plain (n) values (:a) on conflict do update set data = :b",
    "insert or ignore into plain (n) values (:a), (null), (:b)",
    "replace into plain (n) values (:a)",
    "update plain set n = n + :a % 5 where id % 3 = :b % 3 returning n",
    "delete from plain where n % 7 = :a % 7 returning id",
    "with new(n) as (values (:a), (:b)) insert into plain (n) select n from new returning id",
    "insert into parent values (:a % 10)",
    "insert into child values (:a % 10), (:b % 10)",
    "delete from parent where id = :a % 10",
    "insert into log select count(*) from plain returning n",
]
ROLLBACK = "insert or rollback into plain (n) values (:a), (:b)"
LATE_PARENT = [
    "insert or ignore into late_parent values (0), (1), (2)",
    "delete from late_parent",
    "delete from late_child",
]
# Each of these is mixed into a stretch of the common ones.
ODD = [
    ["insert into serial (n) values (:a % 20), (:b) returning id", ROLLBACK],
    ["insert or fail into plain (n) values (:a), (:b)"],
    ["with new(n) as (values (:a), (:b % 5)) insert into partial select n from new"],
    ["insert into typed values (:a), (iif(:b % 2, 'text', :b))"],
    ["insert into plain (id, n) values (null, :a), ('text', :b)"],
    ["insert into log values (:a), (json(iif(:b % 2, '{', '1')))"],
    ["insert into late_child values (:a % 4)", *LATE_PARENT],
    ["insert into late_child values (:a % 6)", "insert into late_parent values (:a % 6)"],
    ["delete from late_parent where id = :a % 6", "delete from late_child where parent = :a % 6"],
    ["insert into late_tree values (:a % 6, :b % 6)", "delete from late_tree where id = :a % 6"],
    ["insert into indirect values (:a), (:b)", *LATE_PARENT],
    ["insert into raising values (:a), (:b)"],
    ["insert into failing values (:a), (:b)"],
    ["insert into checked values (:a)", ROLLBACK],
    ["insert or rollback into plain (n) values (noted(:a))"],
    ["insert into log values (:adapted)", ROLLBACK],
    ["insert into words values (:a)", "insert into log values (:missing)", "insert nonsense"],
    ["with one as (select 1) select count(*) from plain", "pragma user_version = 7", "vacuum"],
    [
        "insert into extra values (:a % 4), (:b % 4)",
        "create table extra (n unique)",
        "create table extra (n unique on conflict fail)",
        "create table extra (n references late_parent deferrable initially deferred)",
        "drop table extra",
    ],
]
METHODS = ["execute", "fetch", "fetchrow", "fetchval", "executemany"] * 5 + ["transaction"]


class Adapted:
    def __init__(self, calls):
        self.calls = calls

    def __conform__(self, protocol):
        self.calls.append("adapter")
        return len(self.calls)


def generate(seed, calls):
    chance = random.Random(seed)

    def row(sql):
        adapted = {"adapted": Adapted(calls)} if ":adapted" in sql else {}
        return {"a": chance.randrange(100), "b": chance.randrange(100), **adapted}

    for odd in chance.sample(ODD, len(ODD)):
        for _ in range(30):
            sql, method = chance.choice(chance.choice([odd, COMMON])), chance.choice(METHODS)
            # A fetch joins the queue at once only if its first word shows that it writes.
            if ":a" not in sql or sql.startswith("with"):
                method = "execute"
            elif method == "executemany" and "returning" in sql:
                method = "fetch"
            yield method, sql, [row(sql), row(sql)] if method == "executemany" else row(sql)


def noting(calls):
    return lambda n: calls.append(n) or n


def error_of(error):
    return type(error), str(error), getattr(error, "sqlite_errorname", None)


def run_bare(raw, method, sql, args):
    try:
        if method in ("executemany", "transaction"):
            raw.execute("begin immediate")
        cursor = raw.executemany(sql, args) if method == "executemany" else raw.execute(sql, args)
        rows = cursor.fetchall()
        raw.commit()
    except sqlite3.Error as error:
        raw.rollback()
        return error_of(error)
    first = rows[0] if rows else None
    results = {"execute": cursor.rowcount, "executemany": None, "fetchrow": first}
    return {**results, "fetchval": first and first[0]}.get(method, rows)


async def run_pooled(pool, method, sql, args):
    try:
        if method != "transaction":
            return await getattr(pool, method)(sql, args)
        async with pool.transaction() as conn:
            return await conn.execute_fetchall(sql, args)
    except sqlite3.Error as error:
        return error_of(error)


def contents(raw):
    tables = raw.execute("select name from sqlite_master where type = 'table'").fetchall()
    return {name: raw.execute(f"select * from {name}").fetchall() for (name,) in tables}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("isolation_level", "journal_mode", "pages"),
    [("", "wal", 10_000), (None, "wal", 10_000), ("", "wal", 32), (None, "delete", 32)],
)
async def test_each_write_is_as_if_it_ran_alone(
    tmp_path, monkeypatch, seed, isolation_level, journal_mode, pages
):
    monkeypatch.setattr(group_commit, "_REMEMBER_FOR", 0)  # so that every write is looked at
    seed = f"{seed} {isolation_level} {pages}"
    settings = {"journal_mode": journal_mode, "max_page_count": pages, "synchronous": "off"}
    bare_calls, pooled_calls, trace = [], [], []

    def connect(name):
        raw = sqlite3.connect(tmp_path / name, isolation_level=isolation_level)
        raw.create_function("noted", 1, noting(bare_calls))
        for pragma, value in {**settings, "foreign_keys": "on"}.items():
            raw.execute(f"pragma {pragma} = {value}")
        raw.executescript(f"begin; {SCHEMA} commit")
        return contextlib.closing(raw)

    async def init(conn):
        await conn.create_function("noted", 1, noting(pooled_calls))
        await conn.set_trace_callback(trace.append)

    options = {"init": init, "connect_args": {"isolation_level": isolation_level}}
    with connect("bare.db") as bare, connect("pooled.db") as outsider:
        writes = list(generate(seed, bare_calls))
        expected = [run_bare(bare, *write) for write in writes]
        async with asyncpool.create_pool(
            tmp_path / "pooled.db", max_size=1, settings=settings, acquire_timeout=None, **options
        ) as pool:
            pooled = (run_pooled(pool, *write) for write in generate(seed, pooled_calls))
            outcomes = await asyncio.gather(*pooled)
        for write, outcome, wanted in zip(writes, outcomes, expected, strict=True):
            assert outcome == wanted, write
        assert contents(outsider) == contents(bare)
    assert pooled_calls == bare_calls
    assert "BEGIN" in trace  # a group's; sqlite3's own has a space after it
