import functools

import pytest

from . import drivers
from .database import Database, ServerDatabase


@pytest.fixture(params=drivers.ALL, ids=lambda driver: driver.name)
def driver(request):
    return request.param


@pytest.fixture(scope="package")
def shared_url(request):
    """Gives one database for each server, as making one for each test would be most of the time."""

    @functools.cache
    def url_on(server):
        database = server.database()
        request.addfinalizer(lambda: database.__exit__(None, None, None))
        return database.__enter__()

    return url_on


@pytest.fixture
def server(request, driver):
    return None if driver.family == "sqlite" else request.getfixturevalue(driver.family)


@pytest.fixture
async def db(driver, server, shared_url, tmp_path):
    if driver is drivers.SQLITE_MEMORY:
        database = Database(driver, "sqlite:///:memory:", None)
    elif server is None:
        path = tmp_path / "test.db"
        outside = functools.partial(drivers.read_sqlite, path)
        database = Database(driver, f"sqlite:///{path}", outside)
    else:
        database = ServerDatabase(driver, shared_url(server), server)
    yield database
    await database.close_pools()


@pytest.fixture
async def pool(db):
    """A pool of one, so that each borrower gets what the one before it left."""
    return await db.open(max_size=1)
