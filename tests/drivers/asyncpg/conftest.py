import asyncpg
import pytest

import asyncpool


@pytest.fixture(params=[True, False], ids=["pipelined", "awaited"])
def make_pool(request, postgres_url):
    """Makes a pool of one connection, so that each borrower follows the last."""

    def make(**options):
        options = {"max_size": 1, "validation_timeout": 10, **options}
        return asyncpool.create_pool(postgres_url, pipelining=request.param, **options)

    return make


@pytest.fixture
async def other(postgres_url):
    """Another client of the database."""
    conn = await asyncpg.connect(postgres_url)
    yield conn
    await conn.close()
