import contextlib
import functools

import pytest

import asyncpool
from asyncpool.drivers.asyncmy import AsyncmyConnector
from tests.rig import MariaDB


@pytest.fixture(scope="session")
def oracle():
    """Oracle's MySQL, which has TLS and a binary log by default."""
    with MariaDB(oracle=True, gtid_mode="on", enforce_gtid_consistency="on") as server:
        server.sql("create user app identified by 'secret'")
        yield server


@pytest.fixture
def ordinary_url(oracle):
    """A database on Oracle's MySQL, for an account that has rights to nothing else."""
    with oracle.database() as url:
        oracle.sql("grant all on * to app", database=url)
        yield oracle.url_for(url, "app", "secret")


@pytest.fixture
def outside(mariadb, mariadb_url):
    """Runs a statement on a session of no pool's, in a database with a table `items`."""
    run = functools.partial(mariadb.sql, database=mariadb_url)
    run("create table items (id int primary key, n int default 0)")
    return run


@pytest.fixture
async def open_pool(mariadb_url, outside):
    """Opens pools of one, so that each borrower gets what the one before it left."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_pool(url=mariadb_url, **options):
            defaults = {"max_size": 1, "validation_timeout": 10}
            pool = asyncpool.create_pool(AsyncmyConnector(url), **defaults | options)
            return await stack.enter_async_context(pool)

        yield open_pool


@pytest.fixture
async def pool(open_pool):
    return await open_pool()
