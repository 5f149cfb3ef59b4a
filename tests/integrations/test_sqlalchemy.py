"""SQLAlchemy on a pool: what holds for both of its drivers."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import inspect
import sys
import threading
from pathlib import Path

import anyio
import fastapi
import httpx
import pytest
import sqlalchemy
from alembic import command
from alembic.config import Config
from sqlalchemy import JSON, event, func, insert, select, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import asyncpool
from asyncpool.integrations.fastapi import lifespan
from asyncpool.integrations.sqlalchemy import create_async_engine
from tests.rig import eventually

ENDLESS = text("with recursive n(i) as (select 1 union all select i from n) select count(*) from n")

MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "one", None

def upgrade():
    with op.batch_alter_table("items") as items:
        items.add_column(sa.Column("price", sa.Integer, server_default="5"))
        items.alter_column("name", nullable=True)
"""


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    doc = mapped_column(JSON)


COUNT = select(func.count()).select_from(Item)


@pytest.fixture(params=["asyncpg", "sqlite"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
async def pool(url):
    async with asyncpool.create_pool(url, max_size=1, acquire_timeout=20) as pool:
        yield pool
        await eventually(lambda: pool.stats().in_use == 0)


@pytest.fixture
async def engine(pool):
    engine = create_async_engine(pool)
    async with engine.begin() as conn:
        await conn.run_sync(Base.metadata.create_all)
    return engine


async def scalar(engine, statement):
    async with engine.connect() as conn:
        return await conn.scalar(statement)


async def test_core_and_orm_on_one_connection(pool, engine):
    sessions = async_sessionmaker(engine)
    async with sessions.begin() as session:
        session.add_all([Item(name="apple", doc={"a": [1]}), Item(name="pear")])
    async with engine.begin() as conn:
        await conn.execute(insert(Item), [{"name": f"n{n}", "doc": [n]} for n in range(120)])
        with pytest.raises(sqlalchemy.exc.IntegrityError):
            async with conn.begin_nested():
                await conn.execute(insert(Item).values(name="apple"))
    async with sessions() as session:
        apple = await session.scalar(select(Item).where(Item.name.regexp_match("^ap+le$")))
        assert apple.doc == {"a": [1]}
        assert await session.scalar(select(func.floor(7.5))) == 7
        docs = await session.stream_scalars(select(Item.doc).where(Item.id > 2).order_by(Item.id))
        assert [doc async for doc in docs] == [[n] for n in range(120)]
        await session.delete(apple)
        await session.flush()
    assert await scalar(engine, COUNT) == await pool.fetchval("select count(*) from items") == 122
    async with engine.connect() as conn:
        assert await conn.run_sync(lambda c: sqlalchemy.inspect(c).get_table_names()) == ["items"]
    assert pool.stats().connects == 1


async def test_isolation_levels_last_one_checkout(pool, engine):
    engines = [
        create_async_engine(pool, isolation_level="AUTOCOMMIT"),
        engine.execution_options(isolation_level="AUTOCOMMIT"),
        create_async_engine(pool, isolation_level="SERIALIZABLE"),
        engine,
    ]
    for number, each in enumerate(engines):
        async with each.connect() as conn:
            await conn.execute(insert(Item).values(name=str(number)))
    assert [row[0] for row in await pool.fetch("select name from items order by 1")] == ["0", "1"]
    assert pool.stats().connects == 1


async def test_connect_events_run_at_each_checkout_and_leave_nothing(pool, engine):
    @event.listens_for(engine.sync_engine, "connect")
    def prepare(connection, record):
        cursor = connection.cursor()
        cursor.execute("create temp table mine as select 7 as n")
        cursor.close()
        connection.commit()

    for _ in range(2):
        assert await scalar(engine, text("select n from mine")) == 7
        with pytest.raises(Exception, match="mine"):
            await pool.fetchval("select n from mine")


async def test_listeners_run_in_the_context_of_each_caller(engine):
    caller, seen = contextvars.ContextVar("caller"), []

    @event.listens_for(engine.sync_engine, "before_execute")
    def note(*_):
        seen.append(caller.get(None))
        caller.set("listener")

    async def query(name):
        if name:
            caller.set(name)
        await scalar(engine, COUNT)
        assert caller.get() == "listener"

    for name in ("first", None, "third"):
        await asyncio.create_task(query(name))
    assert seen == ["first", None, "third"]


def test_an_engine_serves_again_in_another_thread(tmp_path):
    pool = asyncpool.create_pool(tmp_path / "test.db")
    engine = create_async_engine(pool)

    async def query():
        async with pool:
            return await scalar(engine, text("select 1"))

    assert asyncio.run(query()) == 1
    with concurrent.futures.ThreadPoolExecutor() as threads:
        assert threads.submit(asyncio.run, query()).result() == 1
    assert asyncio.run(query()) == 1


def next_line():
    return f"test_sqlalchemy.py:{sys._getframe(1).f_lineno + 1}"


async def test_holders_and_timeouts_name_the_users_line(pool, engine):
    async with AsyncSession(engine) as session:
        place = next_line()
        await session.get(Item, 1)
        assert pool.holders()[0].borrowed_at == place
    async with pool.acquire():
        with pytest.raises(asyncpool.PoolDeadlock):
            await scalar(engine, COUNT)
    place = next_line()
    async with engine.begin():
        pool.reconfigure(acquire_timeout=0.01)
        with pytest.raises(sqlalchemy.exc.TimeoutError, match=place) as caught:
            await scalar(engine, COUNT)
        assert isinstance(caught.value, asyncpool.PoolTimeout)


@pytest.mark.parametrize("soft", [False, True])
async def test_invalidation_evicts(pool, engine, soft):
    async with engine.connect() as conn:
        await conn.execute(insert(Item).values(name="lost"))
        if soft:
            (await conn.get_raw_connection()).invalidate(soft=True)
        else:
            await conn.invalidate()
            await conn.rollback()
            assert await conn.scalar(COUNT) == 0
    assert await scalar(engine, COUNT) == 0
    assert (pool.stats().closes["evicted"], pool.stats().connects) == (1, 2)


async def test_terminate_works_outside_a_greenlet(pool, engine, caplog):
    async with engine.connect() as conn:
        await conn.execute(insert(Item).values(name="lost"))
        (await conn.get_raw_connection()).dbapi_connection.terminate()
        assert await scalar(engine, COUNT) == 0
        with pytest.raises(Exception, match="released"):
            await conn.commit()
    assert pool.stats().closes["evicted"] == 1
    assert not caplog.text


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
@pytest.mark.parametrize("name", ["connect", "checkout"])
async def test_a_listener_that_fails_gives_the_slot_back(pool, engine, name, error):
    def fail(*_):
        raise error

    event.listen(engine.sync_engine, name, fail)
    with pytest.raises(error) as caught:
        await scalar(engine, COUNT)
    assert (pool.stats().in_use, caught.type) == (0, error)


async def test_a_declared_disconnect_replaces_every_connection(pool, engine):
    pool.reconfigure(max_size=2)
    event.listen(engine.sync_engine, "handle_error", lambda e: setattr(e, "is_disconnect", True))
    async with pool.acquire():
        with pytest.raises(sqlalchemy.exc.DBAPIError):
            await scalar(engine, text("select * from nowhere"))
    await eventually(lambda: sum(pool.stats().closes.values()) == 2)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://app:hunter2@db:6543/shop", "postgresql+asyncpool://app@db:6543/shop"),
        ("postgres://a:1,b:2/shop?password=hunter2", "postgresql+asyncpool://a:1/shop"),
        ("sqlite:////data/shop.db", "sqlite+asyncpool:////data/shop.db"),
    ],
)
def test_the_engines_url_has_the_address_and_no_password(url, expected):
    engine = create_async_engine(asyncpool.create_pool(url))
    assert engine.url.render_as_string(hide_password=False) == expected


async def test_dispose_replaces_the_connections_and_leaves_the_pool_open(pool, engine):
    assert await scalar(engine, COUNT) == 0
    await engine.dispose()
    assert await scalar(engine, select(sqlalchemy.literal("a").regexp_match("a")))
    assert pool.stats().connects == 2
    await pool.close()
    await engine.dispose()
    with pytest.raises(asyncpool.PoolClosed):
        await scalar(engine, COUNT)
    await pool.open()
    assert await scalar(engine, COUNT) == 0


async def test_cancelling_at_any_step_gives_the_slot_back(pool, engine, caplog):
    async def work():
        async with AsyncSession(engine) as session, session.begin():
            session.add(Item(name="never"))
            await session.flush()
            await session.execute(ENDLESS)

    for steps in (1, 2, 3, 4, 6, 9, 14, 50, 300):
        task = asyncio.create_task(work())
        for _ in range(steps):
            await asyncio.sleep(0)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        assert await scalar(engine, COUNT) == 0
    with anyio.move_on_after(0.05) as scope:
        await work()
    assert scope.cancelled_caught
    assert await scalar(engine, COUNT) == 0
    assert pool.stats().dropped_handles == 0
    assert "uncommitted" not in caplog.text


async def test_a_checkout_that_is_collected_in_any_thread_gives_the_slot_back(pool, engine):
    conn = await engine.connect()
    await conn.execute(insert(Item).values(name="lost"))
    box = [conn]
    del conn
    with pytest.warns(sqlalchemy.exc.SAWarning, match="garbage collector"):
        collector = threading.Thread(target=lambda: (box.clear(), gc.collect()))
        collector.start()
        collector.join()
    assert await scalar(engine, COUNT) == 0


async def test_the_drivers_connection_dies_with_the_checkout(engine):
    async with engine.connect() as conn:
        driver = (await conn.get_raw_connection()).driver_connection
        await driver.execute("delete from items")
    with pytest.raises(asyncpool.ConnectionReleased):
        await driver.execute("delete from items")


async def test_work_that_the_pool_took_back_does_not_commit(pool, engine):
    pool.reconfigure(max_checkout_time=0.05)
    with pytest.raises(Exception, match="is gone"):
        async with engine.begin() as conn:
            await conn.execute(insert(Item).values(name="lost"))
            await pool.fetchval("select 1")
    assert await scalar(engine, COUNT) == 0


async def test_many_writers_that_read_first(pool, engine):
    pool.reconfigure(max_size=8)
    sessions = async_sessionmaker(engine)

    async def write(number):
        async with sessions.begin() as session:
            await session.scalars(select(Item))
            session.add(Item(name=f"orm {number}"))
            await session.flush()
            await asyncio.sleep(0.001)
        await pool.execute(f"insert into items (name) values ('raw {number}')")

    await asyncio.gather(*map(write, range(60)))
    assert await scalar(engine, COUNT) == 120


def documented(heading):
    """The first example under a heading of the manual."""
    manual = Path(__file__).parents[2].joinpath("docs/switching.md").read_text()
    return manual.split(f"### {heading}\n")[1].split("```python\n")[1].split("```")[0]


async def test_the_documented_alembic_environment(url, pool, engine, tmp_path, monkeypatch):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(documented("Alembic"))
    (tmp_path / "versions/one.py").write_text(MIGRATION)
    config = Config()
    config.set_main_option("script_location", str(tmp_path))
    monkeypatch.setenv("DATABASE_URL", url)
    await pool.execute("""
        insert into items (id, name) values (1, 'apple');
        create table parts (item int references items on delete cascade);
        insert into parts values (1);
    """)

    await asyncio.to_thread(command.upgrade, config, "head")
    assert await scalar(engine, text("select price from items join parts on item = id")) == 5
    assert await pool.fetchval("select version_num from alembic_version") == "one"


async def test_ddl_on_the_engine_renews_its_statements(pool, engine):
    await pool.execute("insert into items (name) values ('apple')")
    query = text("select * from items")
    async with engine.begin() as conn:
        assert len((await conn.execute(query)).one()) == 3
        await conn.execute(sqlalchemy.DDL("alter table items add price int"))
    async with engine.begin() as conn:
        assert len((await conn.execute(query)).one()) == 4


async def test_the_documented_fastapi_dependency_commits_first(url, engine, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    recipe = documented("A FastAPI session dependency")
    if "scope" not in inspect.signature(fastapi.Depends).parameters:  # as the manual says
        recipe = recipe.replace(', scope="function"', "")
    exec(recipe, example := {"__name__": "example"})
    app, session_type = example["app"], example["Session"]

    @app.post("/later/{name}")
    async def add_at_commit(name: str, session: session_type):
        session.add(Item(name=name))

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    client = httpx.AsyncClient(transport=transport, base_url="http://app")
    async with app.router.lifespan_context(app), client:
        replies = [await client.post(path) for path in ("/items/a", "/later/b", "/later/a")]
        example["pool"].reconfigure(max_size=1)
        async with example["pool"].acquire():
            example["pool"].reconfigure(acquire_timeout=0.01)
            replies += [await client.post(path) for path in ("/items/c", "/later/d")]
    assert [reply.status_code for reply in replies] == [200, 200, 500, 503, 503]
    assert await scalar(engine, COUNT) == 2


@pytest.mark.parametrize("level", ["SERIALIZABLE", "AUTOCOMMIT"])
async def test_a_request_that_has_committed_is_not_told_to_retry(pool, engine, level):
    app = fastapi.FastAPI(lifespan=lifespan(pool))

    @app.post("/")
    async def write_and_then_wait():
        async with engine.execution_options(isolation_level=level).begin() as conn:
            await conn.execute(insert(Item).values(name="once"))
        async with pool.acquire():
            await scalar(engine, COUNT)

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    client = httpx.AsyncClient(transport=transport, base_url="http://app")
    async with app.router.lifespan_context(app), client:
        assert (await client.post("/")).status_code == 500
        assert await scalar(engine, COUNT) == 1


async def test_sqlite_functions_are_not_lent_to_other_borrowers():
    matches = "select 'abc' regexp 'b'"
    async with asyncpool.create_pool("sqlite:///:memory:", max_size=1) as pool:
        engine = create_async_engine(pool)
        for _ in range(2):
            assert await scalar(engine, text(matches)) == 1
            with pytest.raises(engine.dialect.dbapi.OperationalError):
                await pool.fetchval(matches)
            async with pool.acquire() as conn:
                await conn.create_function("regexp", 2, lambda *_: "theirs")
                assert await conn.execute_fetchall(matches) == [("theirs",)]
        assert pool.stats().connects == 1


async def test_a_sqlite_checkout_goes_on_after_its_work_was_lost():
    async with asyncpool.create_pool("sqlite://", max_size=1) as pool:
        await pool.execute("create table t (n unique)")
        engine = create_async_engine(pool).execution_options(isolation_level="SERIALIZABLE")
        async with engine.connect() as conn:
            await conn.execute(text("insert into t values (1)"))
            with pytest.raises(sqlalchemy.exc.IntegrityError):
                await conn.execute(text("insert or rollback into t values (1)"))
            with pytest.raises(asyncpool.UncommittedWork):
                await conn.commit()
            await conn.rollback()
            await conn.execute(text("insert into t values (2)"))
            await conn.commit()
        assert await pool.fetch("select n from t") == [(2,)]


async def test_a_check_in_that_fails_gives_the_slot_back(pool, engine, monkeypatch):
    conn = await engine.execution_options(isolation_level="SERIALIZABLE").connect()
    monkeypatch.setattr(engine.dialect, "set_isolation_level", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await conn.close()
    assert pool.stats().in_use == 0


@pytest.mark.parametrize("name", ["checkin", "close"])
async def test_a_listener_that_fails_at_check_in_gives_the_slot_back(pool, engine, name):
    conn = await engine.connect()
    event.listen(engine.sync_engine, name, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await conn.close()
    assert pool.stats().in_use == 0


async def test_a_listener_that_fails_on_a_second_try_gives_the_slot_back(pool, engine):
    @event.listens_for(engine.sync_engine, "checkout")
    def refuse(*_):
        event.listen(engine.sync_engine, "connect", lambda *_: 1 / 0)
        raise sqlalchemy.exc.DisconnectionError

    with pytest.raises(ZeroDivisionError):
        await engine.connect()
    assert pool.stats().in_use == 0


async def test_a_do_connect_listener_that_sets_arguments_is_refused(pool, engine):
    event.listen(engine.sync_engine, "do_connect", lambda *call: call[3].update(password="secret"))
    with pytest.raises(asyncpool.ConfigError, match="connect_args") as caught:
        await engine.connect()
    assert "secret" not in str(caught.value)


async def test_a_sqlite_writer_waits_as_long_as_a_borrower_would(tmp_path):
    options = {"max_size": 2, "acquire_timeout": 20, "settings": {"busy_timeout": 10}}
    async with asyncpool.create_pool(tmp_path / "test.db", **options) as pool:
        engine = create_async_engine(pool)
        await pool.execute("create table t (n)")

        async def write():
            async with engine.begin() as conn:
                await conn.execute(text("insert into t values (1)"))

        async with pool.transaction():
            writer = asyncio.create_task(write())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(writer), 0.2)
        await writer
        pool.reconfigure(acquire_timeout=0.2)
        async with pool.transaction():
            with pytest.raises(sqlalchemy.exc.OperationalError, match="locked"):
                await asyncio.create_task(write())
        assert await pool.fetchval("select count(*) from t") == 1


def test_mistakes_are_named():
    class Other(asyncpool.Connector):
        connect = close = None

    with pytest.raises(asyncpool.ConfigError, match=r"pool_size.*max_size"):
        create_async_engine(asyncpool.create_pool("sqlite://"), pool_size=5)
    with pytest.raises(asyncpool.ConfigError, match="asyncpg or aiosqlite"):
        create_async_engine(asyncpool.create_pool(Other()))
    with pytest.raises(asyncpool.ConfigError, match="not a str") as caught:
        create_async_engine("postgresql://app:hunter2@db")
    assert "hunter2" not in str(caught.value)
