"""A SQLAlchemy engine on asyncpool, beside the same engine on SQLAlchemy's own pool."""

import contextlib

from sqlalchemy import bindparam, select
from sqlalchemy.ext import asyncio as stock
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asyncpool.integrations.sqlalchemy import create_async_engine

from . import databases, pools
from .loads import closed_loop
from .pools import SIZE, SQLALCHEMY
from .scenario import ASYNCPOOL, Scenario, Target, using

PRE_PING = "SQLAlchemy with pre_ping"
_DRIVERS = {"postgresql": "asyncpg", "sqlite": "aiosqlite"}


class _Base(DeclarativeBase):
    pass


class _Item(_Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


_NAME = select(_Item.__table__.c.name).where(_Item.__table__.c.id == bindparam("id"))


@contextlib.asynccontextmanager
async def _on_asyncpool(url):
    async with pools.open_asyncpool(url) as pool:
        engine = create_async_engine(pool)
        await pools.fill(engine.connect, SIZE)
        yield engine


@contextlib.asynccontextmanager
async def _on_its_own_pool(url, **options):
    scheme, rest = url.split(":", 1)
    url = f"{scheme}+{_DRIVERS[scheme]}:{rest}"
    engine = stock.create_async_engine(url, pool_size=SIZE, max_overflow=0, **options)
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


def _scenario(name, title, request, database, tasks):
    return Scenario(
        name,
        title,
        database=database,
        contenders={
            ASYNCPOOL: using(_on_asyncpool, request),
            SQLALCHEMY: using(_on_its_own_pool, request),
            PRE_PING: using(_on_its_own_pool, request, pool_pre_ping=True),
        },
        load=closed_loop(tasks),
        answer="item 42",
        targets=[Target(1, PRE_PING), Target(None, SQLALCHEMY)],
    )


SCENARIOS = [
    _scenario("core-1", "Core point query, 1 task", _core, databases.postgres, 1),
    _scenario("core-100", "Core point query, 100 tasks", _core, databases.postgres, 100),
    _scenario("orm-100", "ORM get, 100 tasks", _orm, databases.postgres, 100),
    _scenario("distant", "ORM get over 2 ms, 1 task", _orm, databases.distant_postgres, 1),
    _scenario("sqlite", "ORM get on SQLite, 20 tasks", _orm, databases.sqlite, 20),
]
