"""Scripts, dumps and migrations, compared with what sqlite3 makes of them."""

import contextlib
import sqlite3

import pytest

from asyncpool import PoolError, UncommittedWork

SCHEMA = """
    create table users (id integer primary key, name);
    create table orders (user references users on delete cascade);
    insert into users values (1, 'a'), (2, 'b');
    insert into orders values (1), (2);
"""
REBUILD = """
    create table new (id integer primary key, name not null);
    insert into new select * from users;
    DROP TABLE users;
    alter table new rename to users;
"""
OFF = ["PRAGMA foreign_keys=OFF;", "/* 1; */ pragma main.Foreign_Keys('0');"]


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as raw:
        return list(raw.iterdump()), raw.execute("pragma user_version").fetchall()


@pytest.fixture
def after(tmp_path):
    """What sqlite3 leaves in a new file after `SCHEMA` and a script."""

    def run(script):
        with contextlib.closing(sqlite3.connect(tmp_path / "bare.db")) as raw:
            raw.executescript(f"pragma synchronous = off; {SCHEMA} pragma foreign_keys = on;")
            raw.executescript(script)
        return dump(tmp_path / "bare.db")

    return run


@pytest.fixture
def shop(tmp_path):
    return tmp_path / "shop.db"


@pytest.fixture
async def pool(open_pool, shop):
    pool = await open_pool(shop, max_size=1, settings={"synchronous": "off"})
    await pool.execute(SCHEMA)
    return pool


@pytest.mark.parametrize(
    "script",
    [
        *(off + REBUILD for off in OFF),
        f"{OFF[0]} {REBUILD} pragma foreign_key_check; PRAGMA foreign_keys=ON; -- done",
        f"pragma legacy_alter_table = 1; {OFF[0]} BEGIN; {REBUILD} COMMIT; pragma foreign_keys=1",
        f"delete from orders where user = 1; {OFF[0]} begin immediate; {REBUILD} end; vacuum",
        "pragma journal_mode = wal; pragma synchronous = normal; pragma user_version = 3; select 1",
        "begin; delete from users; rollback; insert into users values (3, 'c')",
        "pragma defer_foreign_keys = on; begin; delete from users where id = 1; commit",
        """;; create table "a;" ([b;], `c;`); -- it's;
           create trigger t after insert on "a;" begin
               insert into users (name) select case when 1 then 'end;' end; /* ; end; */
               delete from orders where user = 4 / 2 - 0;
           end; insert into "a;" values ('it''s;', '--'); /* open;""",
    ],
)
async def test_a_script_does_what_it_does_in_sqlite3(pool, shop, after, script):
    await pool.execute(script)
    assert dump(shop) == after(script)
    assert await pool.fetchval("pragma foreign_keys") == 1


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (f"{OFF[0]} {REBUILD} select nonsense", sqlite3.OperationalError, "nonsense"),
        ("pragma user_version = 3; select nonsense", sqlite3.OperationalError, "nonsense"),
        ("begin; delete from users; select nonsense; end", sqlite3.OperationalError, "nonsense"),
        ("begin; delete from orders; delete from users;", UncommittedWork, "no COMMIT"),
        (f"delete from orders where user = 1; {OFF[0]} {REBUILD}", PoolError, "first in a script"),
        (f"begin; {OFF[1]} {REBUILD} commit", PoolError, "before BEGIN"),
        (f"{OFF[0]} select 1; pragma foreign_keys = on; delete from users", PoolError, "ignores"),
        *((off, PoolError, "settings=") for off in OFF),
        ("pragma cache_size = 9; pragma legacy_alter_table = on", PoolError, "settings="),
    ],
)
async def test_a_script_that_cannot_work_changes_nothing(pool, shop, after, script, error, message):
    for run in (pool.execute, pool.fetch):
        with pytest.raises(error, match=message):
            await run(script)
    assert dump(shop) == after("")


async def test_a_pragma_that_changes_nothing_is_accepted(pool):
    await pool.execute("pragma foreign_keys = on")
    async with pool.transaction() as conn:
        await conn.executescript("pragma foreign_keys = on; delete from users where id = 1")
    assert await pool.fetch("select * from orders") == [(2,)]


@pytest.mark.parametrize("off", OFF)
async def test_a_transaction_refuses_to_ignore_foreign_keys_off(pool, shop, after, off):
    async with pool.transaction() as conn:
        with pytest.raises(PoolError, match="settings="):
            await conn.executescript("delete from orders;" + off + REBUILD)
        with pytest.raises(PoolError, match="settings="):
            await conn.execute(off)
    async with pool.acquire() as conn:
        await conn.execute("update users set name = name")
        with pytest.raises(PoolError, match="before BEGIN"):
            await conn.execute(off)
        await conn.rollback()
    async with pool.transaction(settings={"foreign_keys": False}) as conn:
        await conn.executescript(off + REBUILD + "pragma foreign_keys = on")
    assert dump(shop) == after(off + REBUILD)


async def test_a_rebuild_on_a_borrowed_connection(pool, shop, after):
    async with pool.acquire() as conn:
        await conn.execute(OFF[0])
        await conn.executescript(f"begin; {OFF[0]} {REBUILD} commit")
    assert dump(shop) == after(OFF[0] + REBUILD)


@pytest.mark.parametrize("how", ["alone", "script", "own transaction", "acquire", "transaction"])
async def test_ddl_sees_another_clients_migration(pool, shop, how):
    await pool.fetch("select * from users")
    with contextlib.closing(sqlite3.connect(shop)) as raw:
        raw.execute("alter table users rename column name to nick")
    sql = "alter table users rename column nick to title"
    if how in ("acquire", "transaction"):
        async with getattr(pool, how)() as conn:
            await conn.executescript(sql)
    else:
        forms = {
            "alone": sql,
            "script": f"select 1; {sql}",
            "own transaction": f"begin; {sql}; end",
        }
        await pool.execute(forms[how])
    assert await pool.fetch("select title from users") == [("a",), ("b",)]


async def test_a_dump_loads(open_pool, path, shop):
    await (await open_pool(shop)).execute("\n".join(dump(path)[0]))
    assert dump(shop) == dump(path)


@pytest.mark.parametrize(
    "more",
    [
        "",  # orders comes before users
        "drop table orders; create table v (id integer primary key, boss references v);"
        "insert into v values (1, 2), (2, null)",
    ],
)
async def test_a_dump_may_fill_a_child_before_its_parent(open_pool, tmp_path, after, more):
    lines, pool = after(more)[0], await open_pool(tmp_path / "new.db", max_size=1)
    orphan = [line for line in lines if not line.endswith(("(2,'b');", "(2,NULL);"))]
    with pytest.raises(sqlite3.IntegrityError, match="foreign_keys = off"):
        await pool.execute("\n".join(orphan))
    await pool.execute("\n".join(lines))
    assert dump(tmp_path / "new.db")[0] == lines
    assert await pool.fetchval("pragma foreign_keys") == 1


async def test_a_script_is_read_once(pool, monkeypatch):
    lengths, is_complete = [], sqlite3.complete_statement
    monkeypatch.setattr(
        sqlite3, "complete_statement", lambda sql: lengths.append(len(sql)) or is_complete(sql)
    )
    text, body = "a;" * 2000, "select 'a long enough statement';" * 200
    script = f"""
        insert into users values (3, '{text}'); /* {text} */
        create trigger t after insert on users begin {body} end;
        select name from users where id = 3; -- {text}
    """
    assert await pool.fetchval(script) == text
    assert sum(lengths) < 2 * len(script)
