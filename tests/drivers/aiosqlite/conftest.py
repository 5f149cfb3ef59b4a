import contextlib
import sqlite3

import pytest

import asyncpool
from asyncpool.drivers.aiosqlite.worker import Worker


@pytest.fixture
def path(tmp_path):
    """A file with a counter at 0, and a table of 100 items."""
    path = tmp_path / "app.db"
    with contextlib.closing(sqlite3.connect(path)) as raw:
        raw.executescript(
            "pragma synchronous = off; create table counter (n); insert into counter values (0);"
            "create table items (id integer primary key, name text)"
        )
        raw.executemany("insert into items values (?, ?)", [(n, f"item {n}") for n in range(100)])
        raw.commit()
    return path


@pytest.fixture
async def open_pool(path):
    """Opens pools, on `path` unless told otherwise, and closes them when the test ends."""
    async with contextlib.AsyncExitStack() as pools:
        yield lambda url=path, **options: pools.enter_async_context(
            asyncpool.create_pool(url, **{"max_size": 3, **options})
        )


@pytest.fixture
async def pool(open_pool):
    return await open_pool()


@pytest.fixture
async def single(open_pool):
    """A pool in which every borrower gets the same connection."""
    return await open_pool(max_size=1)


@pytest.fixture
def outsider(path):
    """A connection that the pool knows nothing of. It never waits for a lock."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=0)) as raw:
        yield raw


@pytest.fixture
def hops(monkeypatch):
    """The jobs sent to connections' threads."""
    jobs, call = [], Worker.call
    monkeypatch.setattr(Worker, "call", lambda self, job: jobs.append(job) or call(self, job))
    return jobs


@pytest.fixture
def endless():
    """The start of a statement that reads `numbers`, of which there is no end."""
    return "with recursive numbers(i) as (select 1 union all select i + 1 from numbers) "
