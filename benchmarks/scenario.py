"""What a benchmark module declares, and how the declarations are found."""

import contextlib
import dataclasses
import importlib
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .databases import no_database
from .figures import figure_named

ASYNCPOOL = "asyncpool"
UNCHECKED = object()


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How a target or ceiling came out. `met` is None for a comparison that has no target."""

    label: str
    value: float
    bound: float | None
    shown: str
    wanted: str
    met: bool | None


@dataclasses.dataclass(frozen=True)
class Target:
    """`subject` should be `factor` times as good as `peers`: a name, or the best of several.

    With `factor=None` the ratio is only reported. A subject that had errors misses.
    """

    factor: float | None
    peers: str | Sequence[str]
    figure: str = "rate"
    subject: str = ASYNCPOOL

    def judge(self, medians):
        """Return the verdict, or None if one of the contenders was not measured."""
        peers = [self.peers] if isinstance(self.peers, str) else self.peers
        if any(self.figure not in medians.get(name, ()) for name in [self.subject, *peers]):
            return None
        figure = figure_named(self.figure)
        choose = max if figure.higher_is_better else min
        best = choose(peers, key=lambda name: medians[name][self.figure])
        ours, theirs = medians[self.subject][self.figure], medians[best][self.figure]
        above, below = (ours, theirs) if figure.higher_is_better else (theirs, ours)
        ratio = above / below if below else float("inf")
        label = f"{self.subject} against {best}"
        if self.figure != "rate":
            label += f" ({figure.heading})"
        if self.factor is None:
            return Verdict(label, ratio, None, f"{ratio:.2f}x", "", None)
        met = ratio >= self.factor and not medians[self.subject].get("errors")
        return Verdict(label, ratio, self.factor, f"{ratio:.2f}x", f"{self.factor:g}x", met)


@dataclasses.dataclass(frozen=True)
class Ceiling:
    """A figure of `subject` should be at most `limit`."""

    figure: str
    limit: float
    subject: str = ASYNCPOOL

    def judge(self, medians):
        """Return the verdict, or None if the subject was not measured."""
        value = medians.get(self.subject, {}).get(self.figure)
        if value is None:
            return None
        figure = figure_named(self.figure)
        label, wanted = f"{self.subject} ({figure.heading})", f"at most {figure.show(self.limit)}"
        return Verdict(label, value, self.limit, figure.show(value), wanted, value <= self.limit)


@dataclasses.dataclass(frozen=True)
class Scenario:
    """One piece of work, done by several contenders under the same load."""

    name: str
    title: str
    contenders: Mapping[str, Callable]
    load: Callable
    database: Callable = no_database
    targets: Sequence[Target | Ceiling] = ()
    answer: object = UNCHECKED  # what every contender's request must return
    headline: bool = False  # the chart shows its first target
    once: bool = False  # one round and no warm-up, for a long, fixed amount of work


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
