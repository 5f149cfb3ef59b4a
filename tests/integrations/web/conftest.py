import pytest

import asyncpool
from tests.integrations.web.shop import SCHEMA


@pytest.fixture(params=["postgres", "sqlite"])
async def url(request, tmp_path):
    """A database with the shop's tables."""
    is_sqlite = request.param == "sqlite"
    url = f"sqlite:///{tmp_path}/shop.db" if is_sqlite else request.getfixturevalue("postgres_url")
    async with asyncpool.create_pool(url, max_size=1) as pool:
        for statement in SCHEMA:
            await pool.execute(statement)
    return url


@pytest.fixture
def pool(url):
    """Not open yet: that is the app's job."""
    return asyncpool.create_pool(url, max_size=2, acquire_timeout=20)


@pytest.fixture(params=["asyncpg", "psycopg", "mysql", "sqlite"])
async def tenants(request, tmp_path):
    """A pool on each driver, not open yet, with a setting for the tenant and how to read it."""
    if request.param == "sqlite":
        url, name, query = f"sqlite:///{tmp_path}/t.db", "cache_size", "pragma cache_size"
    elif request.param == "mysql":
        url, name, query = request.getfixturevalue("mariadb_url"), "@tenant", "select @tenant"
    else:
        url = request.getfixturevalue("postgres_url").replace(":", f"+{request.param}:", 1)
        name, query = "app.tenant", "show app.tenant"
    pool = asyncpool.create_pool(url, max_size=1)
    async with pool:
        await pool.execute("create table api_keys (tenant int, uses int)")
        await pool.execute("insert into api_keys values (7, 0)")
    return pool, name, query
