"""The command line."""

import argparse
import asyncio
import fnmatch
import functools
import gc
import sys

try:
    import uvloop

    from tests.rig import MissingServer

    from . import databases, pools, report  # noqa: F401 (pools: for the check below)
    from .runner import run_scenario
    from .scenario import discover
except ModuleNotFoundError as missing:
    sys.exit(f'{missing}. In the project\'s folder, run: pip install -e ".[bench]"')


def _positive(kind):
    def positive(text):
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive


def _make_parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Measure asyncpool beside other pools."
    )
    add = parser.add_argument
    add("names", nargs="*", help="topics or scenarios, such as sqlite or 'postgres.point-*'")
    add("--list", action="store_true", help="name the scenarios and their contenders")
    add("--rounds", type=_positive(int), default=5, help="default: %(default)s")
    add("--seconds", type=_positive(float), default=0.4, help="of a round; default: %(default)s")
    add("--loop", choices=["asyncio", "uvloop"], default="asyncio")
    add("--only", metavar="A,B", help="contenders, such as 'asyncpool,asyncpg*'")
    return parser


def _select(names, patterns, kind, parser):
    chosen = set()
    for pattern in patterns:
        pattern = pattern.strip().lower()
        matches = {
            name
            for name in names
            if fnmatch.fnmatch(name.lower(), pattern) or pattern == name.lower().rpartition(".")[0]
        }
        if not matches:
            parser.error(f"no {kind} is called {pattern!r}; --list names them")
        chosen |= matches
    return chosen


def _plan(options, parser):
    """Return the chosen scenarios, each with the names of its chosen contenders."""
    patterns = options.names or ["*"]
    topics = [pattern.partition(".")[0] for pattern in patterns]
    scenarios = discover(lambda module: any(fnmatch.fnmatch(module, topic) for topic in topics))
    names = _select([scenario.name for scenario in scenarios], patterns, "scenario", parser)
    scenarios = [scenario for scenario in scenarios if scenario.name in names]
    everyone = {name for scenario in scenarios for name in scenario.contenders}
    only = _select(everyone, (options.only or "*").split(","), "contender", parser)
    plan = [(s, [name for name in s.contenders if name in only]) for s in scenarios]
    return [(scenario, contenders) for scenario, contenders in plan if contenders]


def _show_progress(heading, step):
    if sys.stderr.isatty():
        print(f"\r\x1b[K{heading} {step}".rstrip(" "), end="", file=sys.stderr, flush=True)


def _run(plan, options):
    loop_factory = uvloop.new_event_loop if options.loop == "uvloop" else None
    results = []
    for number, (scenario, contenders) in enumerate(plan, 1):
        heading = f"[{number}/{len(plan)}] {scenario.name}"
        if not sys.stderr.isatty():
            print(heading, file=sys.stderr)
        progress = functools.partial(_show_progress, heading)
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            run = run_scenario(scenario, contenders, options.rounds, options.seconds, progress)
            results.append(runner.run(run))
        _show_progress("", "")
        print(report.format_result(results[-1]), flush=True)
    return results


def main():
    """Run the chosen scenarios. The status is 1 if a contender failed, whatever the targets say."""
    parser = _make_parser()
    options = parser.parse_args()
    plan = _plan(options, parser)
    if options.list:
        for scenario, contenders in plan:
            print(f"{scenario.name}: {scenario.title} ({', '.join(contenders)})")
        return 0

    gc.freeze()  # collections need not walk all the libraries that are loaded here
    print(report.describe_run(options), end="\n\n", flush=True)
    try:
        with databases.running:
            results = _run(plan, options)
    except MissingServer as missing:
        return str(missing)
    return int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
