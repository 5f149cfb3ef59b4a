"""Defaults, settings, read-only files and databases in memory."""

import asyncio
import contextlib
import os
import re
import sqlite3
import threading
from pathlib import Path

import aiosqlite
import pytest

import asyncpool
from asyncpool import ConfigError
from tests.rig.waiting import eventually


async def pragmas(pool, *names):
    return [await pool.fetchval(f"pragma {name}") for name in names]


async def test_the_defaults_are_safe(pool):
    names = ("journal_mode", "foreign_keys", "synchronous", "busy_timeout", "query_only")
    assert await pragmas(pool, *names) == ["wal", 1, 2, 5000, 0]


async def test_settings_override_the_defaults(open_pool, tmp_path):
    settings = {
        "journal_mode": "TRUNCATE",
        "Foreign_Keys": False,
        "synchronous": " normal",
        "busy_timeout": "1234",
        "cache_size": -4000,
        "page_size": 8192,
    }
    pool = await open_pool(tmp_path / "new.db", settings=settings)
    await pool.execute("create table t (x)")
    assert await pragmas(pool, *settings) == ["truncate", 0, 1, 1234, -4000, 8192]


@pytest.mark.parametrize(
    ("query", "options", "message"),
    [
        ("", {"settings": {"foreign_key": 1}}, "did you mean foreign_keys"),
        ("", {"settings": {"cache_size = 1; drop table items; --": 1}}, "no PRAGMA"),
        ("", {"settings": {"cache_size": "1; drop table items"}}, "whole number"),
        ("", {"settings": {"synchronous": "ful"}}, "normal, full"),
        ("", {"settings": {"foreign_keys": None}}, "foreign_keys takes"),
        ("", {"connect_args": {"timout": 1}}, "timout"),
        ("", {"pgbouncer": True}, "pgbouncer"),
        ("?sslmode=require", {}, "sslmode"),
        ("?timeout=soon", {}, "must be a number"),
    ],
)
def test_bad_options_are_refused(query, options, message):
    with pytest.raises(ConfigError, match=message):
        asyncpool.create_pool(f"sqlite:///app.db{query}", **options)


@pytest.mark.parametrize(
    ("query", "settings", "message"),
    [
        ("?vfs=unix-dotfile", {}, "journal_mode=wal .* keeps delete"),
        ("?nolock=1", {"journal_mode": "WAL"}, "journal_mode=wal .* keeps delete"),
        ("?vfs=memdb", {"journal_mode": "wal"}, "journal_mode=wal .* keeps memory"),
        ("", {"page_size": 8192}, "page_size=8192 .* keeps 4096"),
        ("", {"auto_vacuum": "full"}, "auto_vacuum=full .* keeps none"),
        ("?vfs=memdb", {"auto_vacuum": "full", "page_size": 8192}, None),
        ("?mode=ro", {}, None),
    ],
)
async def test_a_declined_setting_is_reported(open_pool, path, caplog, query, settings, message):
    pool = await open_pool(f"file:{path}{query}", settings=settings)
    await eventually(lambda: pool.stats().idle == 3)
    logged = [record.message for record in caplog.records if record.name == "asyncpool"]
    assert [bool(re.search(message, line)) for line in logged] == ([True] if message else [])


async def test_a_free_text_setting_stays_text(open_pool):
    with pytest.raises(sqlite3.OperationalError, match="unsupported encoding: x'; drop"):
        await open_pool("sqlite://", settings={"encoding": "x'; drop table t; --"})


async def test_arguments_reach_sqlite3(open_pool, path):
    class Custom(sqlite3.Connection):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.create_function("answer", 0, lambda: 42)

    url = f"sqlite:///{path}?timeout=2.5&check_same_thread=false"
    pool = await open_pool(url, connect_args={"factory": Custom, "isolation_level": None})
    assert await pragmas(pool, "busy_timeout") == [2500]
    async with pool.acquire() as conn:
        await conn.execute("update counter set n = answer()")
    assert await pool.fetchval("select n from counter") == 42


async def test_a_path_may_hold_any_character(open_pool, tmp_path):
    path = tmp_path / "café 100%25 ?#.db"
    await (await open_pool(path)).execute("create table t (x)")
    assert path.exists()


async def test_errors_name_the_path(open_pool, tmp_path):
    missing, junk = tmp_path / "nowhere" / "app.db", tmp_path / "junk.db"
    junk.write_text("no database " * 100)
    with pytest.raises(sqlite3.OperationalError, match=f"{re.escape(str(missing))}.*no folder"):
        await open_pool(missing)
    with pytest.raises(sqlite3.DatabaseError, match=f"not a database: {re.escape(str(junk))}"):
        await open_pool(junk)


@pytest.mark.parametrize("query", ["mode=ro", "immutable=1"])
@pytest.mark.parametrize("journal", ["delete", "wal"])
async def test_a_read_only_url_works(open_pool, path, query, journal):
    with contextlib.closing(sqlite3.connect(path)) as raw:
        raw.execute(f"pragma journal_mode = {journal}")
    pool = await open_pool(f"file:{path}?{query}")
    assert await pool.fetchval("select count(*) from items") == 100
    for write in (pool.execute, pool.fetch):
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            await write("delete from items returning id")


async def test_pools_can_create_one_file_together(tmp_path):
    async def init(conn):
        await conn.execute("create table if not exists t (x)")

    for attempt in range(3):
        pools = [asyncpool.create_pool(tmp_path / f"{attempt}.db", init=init) for _ in range(6)]
        try:
            await asyncio.gather(*(pool.open() for pool in pools))
            assert [await pool.fetchval("pragma journal_mode") for pool in pools] == ["wal"] * 6
            assert sum(pool.stats().connect_failures for pool in pools) == 0
        finally:
            await asyncio.gather(*(pool.close() for pool in pools))


async def test_init_must_commit(open_pool):
    async def init(conn):
        assert isinstance(conn, aiosqlite.Connection)
        await conn.execute("update counter set n = 1")

    with pytest.raises(asyncpool.PoolError, match="left a transaction open"):
        await open_pool(init=init)


async def test_no_thread_outlives_close(path, endless):
    before = set(threading.enumerate())
    pool = await asyncpool.create_pool(path, close_timeout=0.01)
    stuck = asyncio.create_task(pool.fetchval(endless + "select count(*) from numbers"))
    await eventually(lambda: pool.stats().size == 10 and pool.stats().in_use)
    await pool.close()
    with pytest.raises((sqlite3.OperationalError, ValueError)):
        await stuck
    await eventually(lambda: set(threading.enumerate()) <= before)

    async with pool:
        await eventually(lambda: pool.stats().size == 10)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    "url",
    ["sqlite://", "file:a?mode=memory", "file:b?mode=memory&cache=shared", "file:/c?vfs=memdb"],
)
async def test_memory_outlives_its_connections_but_not_its_pool(open_pool, url):
    pool = await open_pool(url, min_idle=0, idle_timeout=0.01)
    await pool.execute("create table t (n); insert into t values (0)")

    async def increment():
        async with pool.transaction() as conn:
            [(n,)] = await conn.execute_fetchall("select n from t")
            await conn.execute("update t set n = ?", (n + 1,))
        assert await pool.fetchval("select n from t") > n

    await asyncio.gather(*(increment() for _ in range(30)))
    await eventually(lambda: pool.stats().size == pool.stats().closing == 0)
    assert await pool.fetchval("select n from t") == 30
    await pool.close()
    await pool.open()
    assert await pool.fetch("select * from sqlite_master") == []


async def test_memory_is_private_and_its_readers_neither_wait_nor_see_dirt(open_pool):
    pool, other = await open_pool("sqlite:///:memory:"), await open_pool("sqlite:///:memory:")
    await pool.execute("create table t (x)")
    async with pool.transaction() as conn:
        await conn.execute("insert into t values (1)")
        assert await pool.fetch("select * from t") == []
    assert await other.fetch("select * from sqlite_master") == []

    folder = Path((await pool.fetchrow("pragma database_list"))[2]).parent
    assert os.stat(folder).st_mode & 0o077 == 0
    await pool.close()
    assert not folder.exists()
