"""Success means committed: `pool.transaction()` and the `fetch` family."""

import asyncio
import contextlib

import pytest

from asyncpool import UncommittedWork

from .database import INSERT
from .drivers import POSTGRES, SERVERS, on


async def test_a_transaction_commits(driver, db, pool):
    async with pool.transaction() as conn:
        await driver.rows(conn, INSERT, 1, "a")
        await driver.rows(conn, INSERT, 2, "b")
        assert db.outside is None or await db.committed(pool) == []
    assert await db.committed(pool) == [1, 2]


async def test_an_empty_transaction_is_harmless(db, pool):
    async with pool.transaction():
        pass
    await pool.execute(db.insert, 1, "a")
    assert await db.committed(pool) == [1]


async def test_an_error_rolls_the_transaction_back(driver, db, pool):
    with pytest.raises(driver.integrity_error):
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 1, "a")
            await driver.rows(conn, INSERT, 1, "again")
    await pool.execute(db.insert, 2, "b")
    assert await db.committed(pool) == [2]
    assert pool.stats().connects == 1


async def test_a_swallowed_error_never_loses_work_in_silence(driver, db, pool):
    # Only PostgreSQL gives up on the whole transaction when a statement fails.
    aborts = driver.family == "postgres"
    with pytest.raises(UncommittedWork) if aborts else contextlib.nullcontext():
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 1, "a")
            with pytest.raises(driver.integrity_error):
                await driver.rows(conn, INSERT, 1, "again")
    assert await db.committed(pool) == ([] if aborts else [1])


async def test_releasing_inside_a_transaction_is_not_a_success(driver, db, pool):
    with pytest.raises(UncommittedWork):
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 1, "a")
            await conn.close()
    assert await db.committed(pool) == []


@on(POSTGRES)
async def test_a_failure_at_commit_is_raised(driver, db, pool):
    db.outside("alter table items add unique (name) deferrable initially deferred")
    await pool.execute(db.insert, 1, "same")
    with pytest.raises(driver.integrity_error):
        async with pool.transaction() as conn:
            await driver.rows(conn, INSERT, 2, "same")
    with pytest.raises(driver.integrity_error):
        await pool.execute(db.insert, 3, "same")
    assert await db.committed(pool) == [1]


async def test_a_readonly_transaction_refuses_writes_and_changes_nothing_else(driver, db, pool):
    with pytest.raises(driver.error, match=r"(?i)read.?only"):
        async with pool.transaction(readonly=True) as conn:
            assert await driver.value(conn, "select count(*) from items") == 0
            await driver.rows(conn, INSERT, 1, "refused")
    await pool.execute(db.insert, 2, "b")
    assert await db.committed(pool) == [2]
    assert pool.stats().connects == 1


@on(SERVERS)
@pytest.mark.parametrize(("isolation", "seen"), [("read_committed", 1), ("repeatable_read", 0)])
async def test_isolation_decides_whether_other_commits_show(driver, db, pool, isolation, seen):
    async with pool.transaction(isolation=isolation) as conn:
        assert await driver.value(conn, "select count(*) from items") == 0
        db.outside("insert into items values (1, 'a')")
        assert await driver.value(conn, "select count(*) from items") == seen


@on(SERVERS)
async def test_isolation_lasts_for_one_transaction(driver, db, pool):
    async def sees_other_commits(**mode):
        async with pool.transaction(**mode) as conn:
            before = await driver.value(conn, "select count(*) from items")
            db.outside(f"insert into items values ({before}, 'a')")
            return await driver.value(conn, "select count(*) from items") > before

    usual = await sees_other_commits()
    other = "repeatable_read" if usual else "read_committed"
    assert await sees_other_commits(isolation=other) != usual
    assert await sees_other_commits() == usual


async def test_a_serializable_transaction_commits(driver, db, pool):
    async with pool.transaction(isolation="serializable") as conn:
        await driver.rows(conn, INSERT, 1, "a")
    assert await db.committed(pool) == [1]


@pytest.mark.parametrize("reset", ["session", "transaction"])
@pytest.mark.parametrize("fails", [False, True])
async def test_settings_last_for_one_transaction(driver, db, reset, fails):
    usual, special, _ = driver.setting_values
    pool = await db.open(max_size=1, reset=reset, settings={driver.setting: usual})
    with contextlib.suppress(ZeroDivisionError):
        async with pool.transaction(settings={driver.setting: special}) as conn:
            assert await driver.value(conn, driver.setting_query) == special
            if fails:
                raise ZeroDivisionError
    assert await pool.fetchval(driver.setting_query) == usual


async def test_the_text_of_a_setting_is_never_run(driver, db, pool):
    await pool.execute(db.insert, 1, "a")
    for text in ("1; delete from items; --", "1'; delete from items; --"):
        for settings in ({driver.setting: text}, {f"{driver.setting} = {text}": 1}):
            with contextlib.suppress(driver.error, ValueError):
                async with pool.transaction(settings=settings) as conn:
                    await driver.value(conn, "select 1")
    assert await db.committed(pool) == [1]


async def test_concurrent_transactions_all_commit(driver, db):
    pool = await db.open(max_size=4)
    await pool.execute(db.insert, 0, "0")

    async def count():
        async with pool.transaction() as conn:
            await driver.rows(conn, "select id from items")
            await driver.rows(conn, "update items set name = cast(name as decimal) + 1")

    await asyncio.gather(*(count() for _ in range(20)))
    assert await pool.fetchval("select name from items") == "20"


async def test_the_fetch_family_gives_rows_a_row_or_a_value(driver, db, pool):
    await pool.executemany(db.insert, [(1, "a"), (2, "b'; --é")])
    query = driver.sql("select id, name from items where id >= ? order by id")
    assert [tuple(row) for row in await pool.fetch(query, 1)] == [(1, "a"), (2, "b'; --é")]
    assert tuple(await pool.fetchrow(query, 1)) == (1, "a")
    assert await pool.fetchval(query, 2) == 2
    assert await pool.fetch(query, 3) == []
    assert await pool.fetchrow(query, 3) is None
    assert await pool.fetchval(query, 3) is None


async def test_a_percent_sign_needs_no_escaping_without_arguments(pool):
    assert await pool.fetchval("select '100%'") == "100%"


@pytest.mark.parametrize("method", ["execute", "fetch", "fetchrow", "fetchval"])
async def test_each_shortcut_commits_its_own_work(db, server, pool, method):
    await getattr(pool, method)(db.insert, 1, "a")
    returning = "" if getattr(server, "is_oracle", False) else "returning id"
    await getattr(pool, method)(f"insert into items values (2, 'b'), (3, 'c') {returning}")
    assert await db.committed(pool) == [1, 2, 3]


async def test_executemany_takes_any_iterable(db, pool):
    await pool.executemany(db.insert, ((n, "x") for n in range(3)))
    await pool.executemany(db.insert, [])
    assert await db.committed(pool) == [0, 1, 2]


async def test_executemany_commits_all_or_nothing(driver, db, pool):
    await pool.executemany(db.insert, [(1, "a"), (2, "b")])
    with pytest.raises(driver.integrity_error):
        await pool.executemany(db.insert, [(3, "c"), (1, "again")])
    with pytest.raises(driver.integrity_error):
        move = driver.sql("update items set id = ? where id = ?")
        await pool.executemany(move, [(5, 1), (5, 2)])
    await pool.execute(db.insert, 9, "z")
    assert await db.committed(pool) == [1, 2, 9]


async def test_executemany_commits_nothing_if_its_rows_raise(db, pool):
    def rows():
        yield from ((n, "x" * 50) for n in range(5000))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        await pool.executemany(db.insert, rows())
    await pool.execute(db.insert, 9999, "z")
    assert await db.committed(pool) == [9999]
