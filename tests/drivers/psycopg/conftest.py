import contextlib

import pytest

import asyncpool
from asyncpool.drivers.psycopg import PsycopgConnector


@pytest.fixture(scope="module")
def database(postgres):
    with postgres.database() as url:
        yield url


@pytest.fixture
def url(postgres, database):
    postgres.sql(
        "drop table if exists items; create table items (id int primary key)", database=database
    )
    return database


@pytest.fixture
async def open_pool(url):
    """Opens pools of one, so that each borrower gets what the one before it left."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_pool(url=url, **options):
            pool = asyncpool.create_pool(PsycopgConnector(url), **{"max_size": 1} | options)
            return await stack.enter_async_context(pool)

        yield open_pool


@pytest.fixture
async def pool(open_pool):
    return await open_pool()
