"""Results as tables and as JSON."""

import dataclasses
import importlib.metadata
import os
import platform
import sqlite3

from .figures import FIGURES, figure_named

_PACKAGES = [
    "asyncpg",
    "psycopg-pool",
    "SQLAlchemy",
    "aiosqlite",
    "aiosqlitepool",
    "asyncio-connection-pool",
]
_OUTCOMES = {True: "met", False: "MISSED", None: ""}


def describe_run(options):
    """Return the conditions of this run, in a sentence or two."""
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return (
        f"Python {platform.python_version()} with {options.loop} on {platform.system()} "
        f"{platform.machine()}, {os.cpu_count()} cores; medians of {options.rounds} interleaved "
        f"rounds of {options.seconds:g} s. SQLite {sqlite3.sqlite_version}, {versions}."
    )


def _table(rows, markdown, text_columns=1):
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]

    def cells(row):
        return [
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]

    if not markdown:
        return "\n".join("  " + "   ".join(cells(row)).rstrip() for row in rows)
    rule = ["-" * (width - 1) + "-:"[i >= text_columns] for i, width in enumerate(widths)]
    lines = [cells(rows[0]), rule, *map(cells, rows[1:])]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_result(result, markdown):
    """Return one scenario's table, with its verdicts and any errors."""
    scenario, medians = result.scenario, result.medians()
    present = dict.fromkeys(key for figures in medians.values() for key in figures)
    keys = [key for key in FIGURES | present if key in present]
    rows = [["", *(figure_named(key).heading for key in keys)]]
    for name, figures in medians.items():
        rows.append(
            [name, *(figure_named(k).show(figures[k]) if k in figures else "" for k in keys)]
        )

    notes = []
    for verdict in result.verdicts():
        outcome = f" (target {verdict.wanted}: {_OUTCOMES[verdict.met]})" if verdict.wanted else ""
        notes.append(f"{verdict.label}: {verdict.shown}{outcome}")
    notes += result.remarks()

    if markdown:
        heading = f"### {scenario.title}\n\n`python -m benchmarks {scenario.name}`"
        parts = [heading, _table(rows, markdown), "\n".join(f"- {note}" for note in notes)]
        return "\n\n".join(filter(None, parts)) + "\n"
    heading = f"{scenario.title}  [{scenario.name}]"
    return "\n".join([heading, _table(rows, markdown), *(f"  > {note}" for note in notes), ""])


def format_summary(results, markdown):
    """Return one table of all the targets."""
    rows = [["Work", "Comparison", "Result", "Target", ""]]
    for result in results:
        for verdict in result.verdicts():
            if verdict.met is not None:
                outcome = [verdict.shown, verdict.wanted, _OUTCOMES[verdict.met]]
                rows.append([result.scenario.title, verdict.label, *outcome])
    met = sum(row[-1] == _OUTCOMES[True] for row in rows)
    total = f"{met} of {len(rows) - 1} targets met."
    if failed := [result.scenario.name for result in results if result.failures]:
        total += f" Contenders failed in {', '.join(failed)}."
    heading = "### Targets\n" if markdown else "Targets"
    return f"{heading}\n{_table(rows, markdown, text_columns=2)}\n\n{total}"


def as_json(results, options):
    """Return everything that was measured, in seconds and bytes."""
    return {
        "conditions": describe_run(options),
        "scenarios": {
            result.scenario.name: {
                "title": result.scenario.title,
                "medians": result.medians(),
                "verdicts": [dataclasses.asdict(verdict) for verdict in result.verdicts()],
                "failures": result.failures,
                "rounds": result.rounds,
            }
            for result in results
        },
    }
