"""What a benchmark module declares, and how the declarations are found."""

import contextlib
import dataclasses
import importlib
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .databases import no_database

ASYNCPOOL = "asyncpool"
UNCHECKED = object()


@dataclasses.dataclass(frozen=True)
class Scenario:
    """One piece of work, done by several contenders under the same load.

    A contender whose name starts with "asyncpool" is compared with each of the others.
    """

    name: str
    title: str
    contenders: Mapping[str, Callable]
    load: Callable
    database: Callable = no_database
    figures: Sequence[str] = ("rate",)  # those that are compared and published
    answer: object = UNCHECKED  # what every contender's request must return
    headline: str | None = None  # the peer that the README and the chart compare with
    once: bool = False  # one round and no warm-up, for a long, fixed amount of work

    @property
    def ours(self):
        return [name for name in self.contenders if name.startswith(ASYNCPOOL)]

    @property
    def peers(self):
        return [name for name in self.contenders if not name.startswith(ASYNCPOOL)]


def with_tasks(title, tasks):
    """Return a title that ends in the number of tasks."""
    return f"{title}, {tasks:,} task{'s' * (tasks > 1)}"


def using(open_pool, request, /, **options):
    """Make a contender that does `await request(pool)` on `open_pool(url, **options)`."""

    @contextlib.asynccontextmanager
    async def contender(url):
        async with open_pool(url, **options) as pool:
            # A bound method is the cheapest way to fix an argument.
            if isinstance(pool, list):
                yield [types.MethodType(request, connection) for connection in pool]
            else:
                yield types.MethodType(request, pool)

    return contender


def discover(wants_module):
    """Return the scenarios of the modules that `wants_module(name)` accepts, by full name."""
    scenarios = []
    for path in sorted(Path(__file__).parent.glob("*.py")):
        # Only declaring modules are imported: others here are programs of their own.
        if wants_module(path.stem) and re.search(r"^SCENARIOS\b", path.read_text(), re.MULTILINE):
            for scenario in importlib.import_module(f"{__package__}.{path.stem}").SCENARIOS:
                scenarios.append(dataclasses.replace(scenario, name=f"{path.stem}.{scenario.name}"))
    return scenarios
