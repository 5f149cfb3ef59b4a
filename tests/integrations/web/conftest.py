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
