"""Runs one scenario: every contender open at once, taking turns round by round."""

import asyncio
import contextlib
import dataclasses
import gc
import statistics

from .figures import figure_named
from .scenario import UNCHECKED, Scenario

_WARM_UP_SHARE = 0.5
_STEP_TIMEOUT = 45


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One figure of two contenders."""

    subject: str
    peer: str
    figure: str
    ours: float
    theirs: float

    @property
    def ratio(self):
        """How many times as good `subject` is. None if a figure is too small to divide by."""
        if min(self.ours, self.theirs) <= 0:
            return None
        higher_is_better = figure_named(self.figure).higher_is_better
        return self.ours / self.theirs if higher_is_better else self.theirs / self.ours


@dataclasses.dataclass
class Result:
    """Each contender's figures by round, or why it could not be measured."""

    scenario: Scenario
    rounds: dict[str, list[dict]] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)

    def medians(self):
        """Return each contender's figures: medians, except that errors are added up."""
        return {name: _summarise(rounds) for name, rounds in self.rounds.items() if rounds}

    def comparisons(self):
        """Return each of asyncpool's figures beside that of every peer that was measured."""
        medians = self.medians()
        return [
            Comparison(ours, peer, figure, medians[ours][figure], medians[peer][figure])
            for figure in self.scenario.figures
            for ours in self.scenario.ours
            for peer in self.scenario.peers
            if figure in medians.get(ours, ()) and figure in medians.get(peer, ())
        ]

    def remarks(self):
        """Return a line for each contender that failed or had errors."""
        lines = [f"{name} failed: {reason}" for name, reason in self.failures.items()]
        for name, rounds in self.rounds.items():
            if errors := [turn["first_error"] for turn in rounds if turn.get("first_error")]:
                lines.append(f"{name}, first error: {errors[0]}")
        return lines


def _summarise(rounds):
    summary = {}
    for key in dict.fromkeys(key for turn in rounds for key in turn):
        if key not in ("operations", "first_error"):
            combine = sum if key == "errors" else statistics.median
            summary[key] = combine([turn[key] for turn in rounds if key in turn])
    return summary


async def _take_turn(load, subject, database, seconds):
    gc.collect()  # nobody pays for another's garbage
    cpu_before = database.cpu_seconds and database.cpu_seconds()
    figures = await load(subject, seconds)
    if database.cpu_seconds and figures.get("operations"):
        figures["server_cpu"] = (database.cpu_seconds() - cpu_before) / figures["operations"]
    return figures


async def _check_answer(subject, expected):
    answer = await (subject[0] if isinstance(subject, list) else subject)()
    if answer != expected:
        raise AssertionError(f"answered {answer!r:.100}, not {expected!r}")


async def run_scenario(scenario, names, rounds, seconds, show_progress):
    """Measure the contenders called `names`. One that fails drops out, and the rest go on."""
    result = Result(scenario)
    entrants = {}

    @contextlib.asynccontextmanager
    async def blaming(name):
        try:
            async with asyncio.timeout(_STEP_TIMEOUT + 3 * seconds):
                yield
        except Exception as error:
            result.failures.setdefault(name, repr(error))
            result.rounds.pop(name, None)

    async def leave(name, stack):
        async with blaming(name):
            await stack.aclose()

    async with contextlib.AsyncExitStack() as everyone:
        for name in names:
            show_progress(f"warming up {name}")
            stack = contextlib.AsyncExitStack()
            everyone.push_async_callback(leave, name, stack)
            async with blaming(name):
                database = scenario.database()
                subject = await stack.enter_async_context(scenario.contenders[name](database.url))
                if scenario.answer is not UNCHECKED:
                    await _check_answer(subject, scenario.answer)
                if not scenario.once:
                    await _take_turn(scenario.load, subject, database, seconds * _WARM_UP_SHARE)
                entrants[name] = (subject, database)
                result.rounds[name] = []

        for number in range(1 if scenario.once else rounds):
            order = list(result.rounds)
            for name in reversed(order) if number % 2 else order:
                show_progress(f"round {number + 1}: {name}")
                async with blaming(name):
                    figures = await _take_turn(scenario.load, *entrants[name], seconds)
                    result.rounds[name].append(figures)
    return result
