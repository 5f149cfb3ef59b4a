"""One route with one query, in a server process of its own, under load from wrk.

"client CPU" is the web server's, which is the database's client.
"""

import asyncio
import contextlib
import math
import re

import aiohttp
import psutil

from tests.integrations.web.process import server_process
from tests.rig import free_port
from tests.rig.server import find_program

from . import databases
from .loads import loop_name
from .pools import ASYNCPG
from .scenario import ASYNCPOOL, Scenario

CLIENTS = 64
_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1}


class Site:
    """A running server. Calling it makes one request."""

    def __init__(self, port, pid):
        self.url = f"http://127.0.0.1:{port}/items/42"
        self._process = psutil.Process(pid)

    async def __call__(self):
        async with aiohttp.request("GET", self.url) as answer:
            return await answer.json()

    def cpu_seconds(self):
        return sum(self._process.cpu_times()[:2])


def serving(app):
    @contextlib.asynccontextmanager
    async def contender(url):
        port = free_port()
        arguments = ["-m", "benchmarks.web_apps", app, url, str(port), loop_name()]
        async with server_process(arguments, port) as process:
            yield Site(port, process.pid)

    return contender


async def wrk(site, seconds):
    """wrk counts in whole seconds, so a round is at least one."""
    options = ["-t1", f"-c{CLIENTS}", f"-d{math.ceil(seconds)}s", "--latency", site.url]
    cpu_before = site.cpu_seconds()
    run = await asyncio.create_subprocess_exec(
        find_program("wrk", "wrk"), *options, stdout=asyncio.subprocess.PIPE
    )
    report = (await run.communicate())[0].decode()
    count = int(re.search(r"(\d+) requests in", report)[1])
    trouble = re.findall(r"(?:Socket errors|Non-2xx or 3xx responses): (.*)", report)
    latencies = re.findall(r"^ +(50|99)% +([\d.]+)(us|ms|s)", report, re.MULTILINE)
    return {
        "rate": float(re.search(r"Requests/sec: +([\d.]+)", report)[1]),
        **{f"p{rank}": float(value) * _UNITS[unit] for rank, value, unit in latencies},
        "client_cpu": (site.cpu_seconds() - cpu_before) / count,
        "operations": count,
        "errors": sum(map(int, re.findall(r"\d+", " ".join(trouble)))),
    }


def route(name, title, ours, theirs, database=databases.postgres):
    return Scenario(
        name,
        f"{title}, {CLIENTS} clients",
        {ASYNCPOOL: serving(ours), ASYNCPG: serving(theirs)},
        wrk,
        database,
        answer={"name": "item 42"},
        headline=ASYNCPG,
    )


SCENARIOS = [
    route("aiohttp", "aiohttp route with a lease", "aiohttp-lease", "aiohttp-asyncpg"),
    route(
        "aiohttp-reader",
        "aiohttp route with a reader over 2 ms",
        "aiohttp-reader",
        "aiohttp-asyncpg",
        databases.distant_postgres,
    ),
    route("fastapi", "FastAPI route with a lease", "fastapi-lease", "fastapi-asyncpg"),
]
