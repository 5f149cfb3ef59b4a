"""The file under an open pool: deleted, replaced, written from outside, and its WAL."""

import asyncio
import contextlib
import os
import shutil
import sqlite3

import pytest

from tests.rig.waiting import eventually

COUNT, BUMP = "select n from counter", "update counter set n = n + 1"


def read(path, sql=COUNT):
    with contextlib.closing(sqlite3.connect(path)) as raw:
        assert raw.execute("pragma integrity_check").fetchall() == [("ok",)]
        return raw.execute(sql).fetchall()


@pytest.fixture
def open_pool(open_pool):
    """Here a pool is full before the test goes on, so that no connect meets a moving file."""

    async def open_and_fill(*args, **options):
        pool = await open_pool(*args, **options)
        await eventually(lambda: pool.stats().idle == 3)
        return pool

    return open_and_fill


@pytest.fixture
def backup(path, tmp_path):
    return shutil.copy(path, tmp_path / "backup.db")


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
async def test_a_backup_that_is_moved_in_is_used(open_pool, path, backup, journal_mode):
    pool = await open_pool(settings={"journal_mode": journal_mode}, validate_after=0)
    await pool.execute("update counter set n = 50; delete from items")
    os.replace(backup, path)
    await pool.execute(BUMP)
    assert read(path) == [(1,)]
    await pool.close()
    assert read(path, "select n, count(*) from counter, items") == [(1, 100)]


async def test_a_backup_that_is_moved_in_survives_the_close(pool, path, backup):
    await pool.execute(BUMP)
    os.replace(backup, path)
    await pool.close()
    assert read(path) == [(0,)]


async def test_two_pools_both_move_to_the_backup(open_pool, path, backup):
    first, second = await open_pool(validate_after=0), await open_pool(validate_after=0)
    await first.execute("update counter set n = 50")
    os.replace(backup, path)
    for pool in (first, second, first):
        await pool.execute(BUMP)
    assert read(path) == [(3,)]


async def test_an_idle_pool_clears_the_way_for_other_readers(pool, path, backup):
    await pool.execute(BUMP)
    os.replace(backup, path)
    await eventually(lambda: any(pool.stats().closes.values()))
    assert read(path) == [(0,)]


async def test_a_busy_pool_notices_too(open_pool, path, backup):
    pool = await open_pool(validate_after=None)
    await pool.execute(BUMP)
    os.replace(backup, path)
    async with asyncio.timeout(30):
        while await pool.fetchval(COUNT):
            pass


@pytest.mark.parametrize("borrow", ["transaction", "acquire"])
async def test_a_commit_to_a_deleted_file_is_not_acknowledged(pool, path, borrow):
    with pytest.raises(sqlite3.OperationalError, match="deleted or replaced"):
        async with getattr(pool, borrow)() as conn:
            await conn.execute(BUMP)
            path.unlink()
            if borrow == "acquire":
                await conn.commit()
    await pool.execute("create table t as select 7")
    assert read(path, "select * from t") == [(7,)]


async def test_a_renamed_file_keeps_its_commits(pool, path, tmp_path):
    await pool.execute(BUMP)
    path.rename(tmp_path / "old.db")
    await pool.close()
    assert read(tmp_path / "old.db") == [(1,)]


async def test_a_link_may_be_pointed_at_another_file(open_pool, path, backup, tmp_path, outsider):
    link = tmp_path / "current.db"
    link.symlink_to(path)
    pool = await open_pool(link, validate_after=0)
    await pool.execute("update counter set n = 50")
    assert outsider.execute(COUNT).fetchall() == [(50,)]
    link.unlink()
    link.symlink_to(backup)
    await pool.execute(BUMP)
    outsider.execute(BUMP)
    assert (read(path), read(backup)) == ([(51,)], [(1,)])


# With checkpoints every 50 pages, the WAL's limit is 400 KB. Each write adds about 50 KB.
SMALL_WAL = {"wal_autocheckpoint": 50, "synchronous": "off"}
GROW = "update counter set n = randomblob(50000)"


def wal_size(path):
    return os.path.getsize(f"{path}-wal")


async def test_the_wal_stays_small_while_reads_overlap(open_pool, path):
    pool, sizes = await open_pool(settings=SMALL_WAL), []

    async def keep_reading():
        """At every moment, one of two snapshots is open."""
        async with pool.acquire() as first, pool.acquire() as second:
            older = await first.execute("select * from items")
            while True:
                newer = await second.execute("select * from items")
                await older.close()
                first, second, older = second, first, newer
                await asyncio.sleep(0.002)

    reader = asyncio.create_task(keep_reading())
    for _ in range(200):
        await pool.execute(GROW)
        sizes.append(wal_size(path))
        await asyncio.sleep(0.001)
    reader.cancel()
    await asyncio.wait([reader])
    assert max(sizes) < 4_000_000


async def test_the_wal_shrinks_after_a_long_read(open_pool, path):
    pool = await open_pool(settings=SMALL_WAL)
    async with pool.transaction(readonly=True) as conn:
        await conn.execute_fetchall(COUNT)
        for _ in range(14):
            await pool.execute(GROW)
        assert wal_size(path) > 600_000
        assert await conn.execute_fetchall(COUNT) == [(0,)]
    await asyncio.sleep(0.02)  # the pool looks at the size every 10 ms
    await pool.execute(GROW)
    assert wal_size(path) == 0


async def test_the_wal_is_left_alone_when_automatic_checkpoints_are_off(open_pool, path):
    pool = await open_pool(settings={**SMALL_WAL, "wal_autocheckpoint": 0})
    await pool.execute("update counter set n = zeroblob(9000000)")
    assert wal_size(path) > 9_000_000


async def test_a_reader_does_not_repeat_a_read_of_a_corrupt_file(open_pool, path):
    with path.open("r+b") as file:
        file.seek(2 * 4096)
        file.write(b"\xff" * 4096)
    pool = await open_pool(acquire_timeout=1)
    with pytest.raises(sqlite3.DatabaseError, match="malformed"):
        await pool.reader().fetch("select * from items")
    assert pool.stats().requests == 1
