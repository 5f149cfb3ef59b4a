import pytest

from tests.drivers.conformance import drivers
from tests.drivers.conformance.conftest import db, pool, server, shared_url
from tests.drivers.conformance.database import ServerDatabase
from tests.rig import MariaDB, Postgres

__all__ = ["db", "pool", "server", "shared_url"]


@pytest.fixture(params=drivers.SERVERS, ids=lambda driver: driver.name)
def driver(request):
    return request.param


@pytest.fixture(scope="package")
def spare_postgres():
    with Postgres() as spare:
        yield spare


@pytest.fixture(scope="package")
def spare_mariadb():
    with MariaDB() as spare:
        yield spare


@pytest.fixture
async def spare_db(request, db):
    """A namesake of `db`, on a server that a test may stop, or turn read-only."""
    spare = request.getfixturevalue(f"spare_{db.driver.family}")
    spare.sql(f"create database {db.name}")
    database = ServerDatabase(db.driver, spare.url_for(db.name), spare)
    yield database
    await database.close_pools()
    spare.start()
    if db.driver.family == "postgres":
        spare.configure(default_transaction_read_only="off")
    else:
        spare.sql("set global read_only = off")
    database.kill_sessions()
    spare.sql(f"drop database {db.name}")


@pytest.fixture
def link(db, relay):
    """A relay in front of `db`."""
    return relay(db.url)
