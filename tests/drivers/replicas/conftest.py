import contextlib

import pytest

from tests.drivers.replicas.cluster import Cluster


@pytest.fixture(scope="package")
def cluster():
    """Shared: a test leaves its servers running and replaying."""
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


@pytest.fixture
def own_cluster():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)


@pytest.fixture(params=["asyncpg", "psycopg"])
def driver(request):
    return request.param
