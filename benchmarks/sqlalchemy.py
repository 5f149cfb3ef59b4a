"""A SQLAlchemy engine on asyncpool, beside the same engine on SQLAlchemy's own pool."""

import contextlib

from pgvector.asyncpg import register_vector
from sqlalchemy import bindparam, event, select
from sqlalchemy.ext import asyncio as stock
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asyncpool.integrations.sqlalchemy import create_async_engine

from . import databases, pools
from .loads import closed_loop
from .pools import PRE_PING, SIZE, SQLALCHEMY
from .scenario import ASYNCPOOL, Scenario, using, with_tasks

_DRIVERS = {"postgresql": "asyncpg", "sqlite": "aiosqlite"}


class _Base(DeclarativeBase):
    pass


class _Item(_Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


_NAME = select(_Item.__table__.c.name).where(_Item.__table__.c.id == bindparam("id"))


def _register_pgvector(engine):
    @event.listens_for(engine.sync_engine, "connect")
    def connect(dbapi_connection, record):
        dbapi_connection.run_async(register_vector)


@contextlib.asynccontextmanager
async def _on_asyncpool(url, prepare):
    async with pools.open_asyncpool(url) as pool:
        engine = create_async_engine(pool)
        prepare(engine)
        await pools.fill(engine.connect, SIZE)
        yield engine


@contextlib.asynccontextmanager
async def _on_its_own_pool(url, prepare, **options):
    scheme, rest = url.split(":", 1)
    url = f"{scheme}+{_DRIVERS[scheme]}:{rest}"
    engine = stock.create_async_engine(url, pool_size=SIZE, max_overflow=0, **options)
    prepare(engine)
    try:
        await pools.fill(engine.connect, SIZE)
        yield engine
    finally:
        await engine.dispose()


async def _core(engine):
    async with engine.connect() as conn:
        return await conn.scalar(_NAME, {"id": 42})


async def _orm(engine):
    async with stock.AsyncSession(engine) as session:
        return (await session.get(_Item, 42)).name


def _scenario(name, title, request, database, tasks, *, prepare=lambda engine: None, **rest):
    contenders = {
        ASYNCPOOL: using(_on_asyncpool, request, prepare=prepare),
        SQLALCHEMY: using(_on_its_own_pool, request, prepare=prepare),
    }
    if request is _orm:
        contenders[PRE_PING] = using(_on_its_own_pool, request, prepare=prepare, pool_pre_ping=True)
    title = with_tasks(f"SQLAlchemy {title}", tasks)
    return Scenario(name, title, contenders, closed_loop(tasks), database, answer="item 42", **rest)


SCENARIOS = [
    _scenario("core-1", "Core query", _core, databases.postgres, 1),
    _scenario("core-100", "Core query", _core, databases.postgres, 100, headline=SQLALCHEMY),
    _scenario(
        "core-2ms",
        "Core query over 2 ms",
        _core,
        databases.distant_postgres,
        1,
        headline=SQLALCHEMY,
    ),
    _scenario(
        "connect-event",
        'Core query with a `"connect"` event for pgvector',
        _core,
        databases.postgres_with_pgvector,
        100,
        prepare=_register_pgvector,
    ),
    _scenario("orm-100", "ORM get", _orm, databases.postgres, 100),
    _scenario("sqlite", "ORM get on SQLite", _orm, databases.sqlite, 20),
]
