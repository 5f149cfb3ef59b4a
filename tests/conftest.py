"""Fixtures for the whole suite. tests/rig/__init__.py gives an overview."""

import asyncio
import contextlib
import gc
import os
import traceback

import pytest
import uvloop
from pytest_asyncio import is_async_test

from tests.rig import MariaDB, MissingServer, PgBouncer, Postgres, Relay
from tests.rig.postgres import find_postgres_with_pgvector

_loop_errors = []


def _watched(new_loop):
    def new_watched_loop():
        loop = new_loop()
        loop.set_exception_handler(lambda _, context: _loop_errors.append(context))
        return loop

    return new_watched_loop


_LOOP_FACTORIES = {
    "asyncio": _watched(asyncio.SelectorEventLoop),
    "uvloop": _watched(uvloop.new_event_loop),
}


def pytest_addoption(parser):
    parser.addoption(
        "--loop",
        choices=list(_LOOP_FACTORIES),
        default="asyncio",
        help="the event loop for async tests; uvloop leaves out tests that need no loop or library",
    )


def pytest_asyncio_loop_factories(config, item):
    name = config.getoption("loop")
    return {name: _LOOP_FACTORIES[name]}


def pytest_collection_modifyitems(config, items):
    if config.getoption("loop") == "asyncio":
        return
    # The rest use a virtual clock and no library, or check the docs and the types.
    run_once = {config.rootpath / "tests" / folder for folder in ("", "base", "core")}
    affected, others = [], []
    for item in items:
        uses_loop = is_async_test(item) or "loop_factory" in getattr(item, "fixturenames", ())
        (affected if uses_loop or item.path.parent not in run_once else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = affected


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """Skip a test whose server is not installed, except in CI."""
    try:
        return (yield)
    except MissingServer as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session", autouse=True)
def quiet_child_processes():
    """In debug mode they would report slow callbacks, where tests expect nothing on stderr."""
    for name in ("PYTHONASYNCIODEBUG", "PYTHONDEVMODE"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def loop_factory(pytestconfig):
    """Makes a loop of the kind that --loop chose, watched by `loop_errors`."""
    return _LOOP_FACTORIES[pytestconfig.getoption("loop")]


@pytest.fixture(autouse=True)
def loop_errors():
    """The contexts given to the loop's exception handler. Any left at the end fail the test."""
    yield _loop_errors
    gc.collect(1)  # a task reports an unretrieved exception only when it is collected
    reports = []
    for context in _loop_errors:
        reports.append(f"{context}\n")
        if context.get("exception") is not None:
            reports += traceback.format_exception(context["exception"])
    _loop_errors.clear()
    if reports:
        pytest.fail("the loop's exception handler was called:\n" + "".join(reports), pytrace=False)


@pytest.fixture(scope="session")
def postgres():
    """The shared PostgreSQL server."""
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database on the shared server."""
    with postgres.database() as url:
        yield url


@pytest.fixture
def own_postgres():
    """A server that this test may stop or reconfigure."""
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgvector_postgres():
    """A shared server that has the pgvector extension."""
    with Postgres(programs=find_postgres_with_pgvector()) as server:
        yield server


@pytest.fixture
def pgvector_url(pgvector_postgres):
    """An empty database in which `create extension vector` works."""
    with pgvector_postgres.database() as url:
        yield url


@pytest.fixture
def pgbouncer(postgres):
    """A PgBouncer of this test's own, in transaction mode, before the shared server."""
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture
def pgbouncer_url(postgres_url, pgbouncer):
    """The database of `postgres_url`, by way of PgBouncer."""
    return pgbouncer.route(postgres_url)


@pytest.fixture(scope="session")
def mariadb():
    """The shared MariaDB server."""
    with MariaDB() as server:
        yield server


@pytest.fixture
def mariadb_url(mariadb):
    """An empty database on the shared server."""
    with mariadb.database() as url:
        yield url


@pytest.fixture
def own_mariadb():
    """A server that this test may stop or reconfigure."""
    with MariaDB() as server:
        yield server


@pytest.fixture
def relay():
    """Call it with a URL to get a `Relay` to that server, closed when the test ends."""
    with contextlib.ExitStack() as relays:
        yield lambda url: relays.enter_context(Relay(url))
