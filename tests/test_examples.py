"""The examples and the testing recipe, run as a user would run them."""

import contextlib
import re
import sqlite3
import subprocess
import sys

import aiohttp

from tests.integrations.web.process import ROOT, environment, server_process
from tests.rig import free_port

EXAMPLES = ROOT / "examples"


def run(*arguments, cwd, **variables):
    command = [sys.executable, "-W", "error", *arguments]
    env = environment() | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def run_pytest(cwd, **variables):
    options = ("--disable-plugin-autoload", "-p", "asyncio", "-p", "no:cacheprovider")
    options += ("-o", "asyncio_default_fixture_loop_scope=function")
    return run(
        "-m",
        "pytest",
        "-q",
        "--config-file=/dev/null",
        "--rootdir=.",
        *options,
        ".",
        cwd=cwd,
        **variables,
    )


def test_custom_connector():
    assert run("custom_connector.py", cwd=EXAMPLES) == "FIVE TASKS SHARE TWO SOCKETS\n"


def test_the_orders_service_passes_its_own_tests():
    assert "2 passed" in run_pytest(EXAMPLES / "fastapi_orders")


def test_the_jobs_service_passes_its_own_tests(postgres_url):
    assert "3 passed" in run_pytest(EXAMPLES / "fastapi_jobs", DATABASE_URL=postgres_url)


async def test_the_orders_service_on_uvicorn():
    port = free_port()
    arguments = ["-m", "uvicorn", "orders:app", "--port", str(port)]
    async with server_process(arguments, port, cwd=EXAMPLES / "fastapi_orders") as process:
        order = {"item": "tea", "units": 1}
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}/orders", json=order) as answer:
            assert (answer.status, await answer.json()) == (201, {"id": 1}), process.output()


async def test_the_notes_service():
    port = free_port()
    async with server_process(["aiohttp_notes.py"], port, cwd=EXAMPLES, PORT=str(port)):
        note = {"text": "hello"}
        async with aiohttp.request("POST", f"http://127.0.0.1:{port}/notes", data=note) as answer:
            assert await answer.json() == ["hello"]


def test_the_pytest_recipe(tmp_path):
    [recipe] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    (tmp_path / "test_recipe.py").write_text(recipe)
    assert "2 passed" in run_pytest(tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        assert database.execute("select * from orders").fetchall() == []
