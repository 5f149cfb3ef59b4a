"""The names that programs are written against, and what type checkers make of them."""

import importlib
import inspect
import subprocess
import sys

import pytest

from tests.integrations.web.process import ROOT

EXPORTS = {
    "asyncpool": """CloseReason Config ConfigError ConnectionReleased Connector Fault Health Holder
        Lease Listener LockLost Notification Options Pool PoolClosed PoolDeadlock PoolError
        PoolGroup PoolStats PoolTimeout Reader ReplicaStats SqlConnector TooManyWaiters
        Transaction UncommittedWork create_pool from_env""",
    "asyncpool.compat": "Pool PoolClosed create_pool",
    "asyncpool.compat.psycopg": "AsyncConnectionPool PoolClosed PoolTimeout TooManyRequests",
    "asyncpool.testing": "rollback",
    "asyncpool.drivers.aiosqlite": "AiosqliteConnector",
    "asyncpool.drivers.asyncmy": "AsyncmyConnector",
    "asyncpool.drivers.asyncpg": "AsyncpgConnector",
    "asyncpool.drivers.psycopg": "PsycopgConnector",
    "asyncpool.integrations.aiohttp": "GROUP POOL connection setup transaction",
    "asyncpool.integrations.fastapi": "PooledStream connection health_router lifespan transaction",
    "asyncpool.integrations.opentelemetry": "Instrumentation instrument",
    "asyncpool.integrations.prometheus": "Instrumentation instrument",
    "asyncpool.integrations.sqlalchemy": "CheckoutTimeout create_async_engine",
}

TYPED = """
import asyncpool
from asyncpool.drivers.{module} import {connector}

async def main() -> None:
    pool = await asyncpool.create_pool({connector}("url"), max_size=5)
    async with pool.acquire() as borrowed, pool.transaction() as in_transaction:
        reveal_type(borrowed)
        reveal_type(in_transaction)
    reveal_type(await pool.acquire())
"""


@pytest.mark.parametrize("module", EXPORTS)
def test_the_exports(module):
    assert sorted(importlib.import_module(module).__all__) == EXPORTS[module].split()


@pytest.mark.parametrize("module", EXPORTS)
def test_every_public_name_has_a_docstring(module):
    named = {
        name: getattr(importlib.import_module(module), name) for name in EXPORTS[module].split()
    }
    for name, kind in list(named.items()):
        if inspect.isclass(kind):
            named |= {f"{name}.{key}": getattr(kind, key) for key in vars(kind) if key[0] != "_"}
    kinds = (inspect.isclass, inspect.isfunction, inspect.ismethod, lambda v: type(v) is property)
    documentable = {name: v for name, v in named.items() if any(test(v) for test in kinds)}
    assert [name for name, value in documentable.items() if not inspect.getdoc(value)] == []


def test_no_driver_is_imported_until_it_is_used():
    program = """if True:
        import sys, asyncpool
        drivers = {"asyncpg", "aiosqlite", "psycopg", "asyncmy", "anyio"}
        print(*drivers & set(sys.modules))
        asyncpool.create_pool("sqlite://")
        print(*drivers & set(sys.modules))
    """
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert output == "\naiosqlite\n"


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--config-file="], ["pyright", "--pythonpath", sys.executable]],
    ids=["mypy", "pyright"],
)
def test_type_checkers_infer_the_drivers_connection(checker, tmp_path, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it looks for a newer version
    drivers = {module.rpartition(".")[2]: EXPORTS[module] for module in EXPORTS if "driv" in module}
    for module, connector in drivers.items():
        (tmp_path / f"on_{module}.py").write_text(TYPED.format(module=module, connector=connector))
    command = [sys.executable, "-m", *checker, *tmp_path.iterdir()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    for module in drivers:
        lines = [line for line in done.stdout.splitlines() if f"on_{module}.py:" in line]
        types = [line.rpartition(" is ")[2] for line in lines]
        assert len(types) == 3
        assert all("Connection" in found for found in types), lines
