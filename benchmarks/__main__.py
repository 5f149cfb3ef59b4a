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

    from . import databases, faults, publish, report
    from .record import Record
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
    add("--rounds", type=_positive(int), default=7, help="default: %(default)s")
    add("--seconds", type=_positive(float), default=0.3, help="of a round; default: %(default)s")
    add("--loop", choices=["asyncio", "uvloop"], default="asyncio")
    add("--only", metavar="A,B", help="contenders, such as 'asyncpool,asyncpg*'")
    add("--publish", action="store_true", help="run everything, and rewrite the docs' figures")
    add(
        "--resume",
        action="store_true",
        help="with --publish: keep the last run's results, and measure only what it did not reach "
        "and the scenarios named (`faults` for the trials)",
    )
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


def _plan(patterns, only, parser):
    """Return the chosen scenarios, each with the names of its chosen contenders."""
    topics = [pattern.partition(".")[0] for pattern in patterns]
    scenarios = discover(lambda module: any(fnmatch.fnmatch(module, topic) for topic in topics))
    names = _select([scenario.name for scenario in scenarios], patterns, "scenario", parser)
    scenarios = [scenario for scenario in scenarios if scenario.name in names]
    everyone = {name for scenario in scenarios for name in scenario.contenders}
    chosen = _select(everyone, (only or "*").split(","), "contender", parser)
    plan = [(s, [name for name in s.contenders if name in chosen]) for s in scenarios]
    return [(scenario, contenders) for scenario, contenders in plan if contenders]


def _show_progress(heading, step):
    if sys.stderr.isatty():
        print(f"\r\x1b[K{heading} {step}".rstrip(" "), end="", file=sys.stderr, flush=True)


def _run(plan, options, before=lambda scenario: None):
    """Measure and print each scenario, and yield its result."""
    gc.freeze()  # collections need not walk all the libraries that are loaded here
    loop_factory = uvloop.new_event_loop if options.loop == "uvloop" else None
    for number, (scenario, contenders) in enumerate(plan, 1):
        heading = f"[{number}/{len(plan)}] {scenario.name}"
        if not sys.stderr.isatty():
            print(heading, file=sys.stderr)
        progress = functools.partial(_show_progress, heading)
        before(scenario)
        with asyncio.Runner(loop_factory=loop_factory) as runner:
            run = run_scenario(scenario, contenders, options.rounds, options.seconds, progress)
            result = runner.run(run)
        _show_progress("", "")
        print(report.format_result(result), flush=True)
        yield result


def _publish(options, parser):
    """Measure what the record lacks, rewrite the docs from it, and return every result."""
    everything = _plan(["*"], None, parser)
    names = [name for name in options.names if name != "faults"]
    again = _select([scenario.name for scenario, _ in everything], names, "scenario", parser)
    if not options.resume:
        record = Record({key: getattr(options, key) for key in ("rounds", "seconds", "loop")})
    elif (record := Record.load()) is None:
        parser.error("there is no run to resume")
    vars(options).update(record.options)

    # The trials fork, so they come before any thread or server has started.
    if not record.faults or "faults" in options.names:
        record.faults = faults.run_trials()
        record.save()
        print(faults.format_trials(record.faults, markdown=False), end="\n\n", flush=True)
    record.conditions = record.conditions or report.describe_run(options, databases.versions())
    plan = [(s, who) for s, who in everything if s.name in again or s.name not in record.scenarios]
    for result in _run(plan, options, before=record.begin):
        record.add(result)
    results = [record.result(scenario) for scenario, _ in everything]
    publish.rewrite_docs(record, results)
    return results


def main():
    """Run the chosen scenarios. The status is 1 if a contender could not be measured."""
    parser = _make_parser()
    options = parser.parse_args()
    if options.resume and not options.publish:
        parser.error("--resume goes with --publish")
    if options.publish and (options.only or options.list or (options.names and not options.resume)):
        parser.error("--publish runs every scenario and contender")
    plan = [] if options.publish else _plan(options.names or ["*"], options.only, parser)
    if options.list:
        for scenario, contenders in plan:
            print(f"{scenario.name}: {scenario.title} ({'; '.join(contenders)})")
        return 0

    try:
        with databases.running:
            if options.publish:
                results = _publish(options, parser)
            else:
                print(report.describe_run(options), end="\n\n", flush=True)
                results = list(_run(plan, options))
    except MissingServer as missing:
        return str(missing)
    failed = [result.scenario.name for result in results if result.failures]
    return f"Contenders failed in {', '.join(failed)}." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
