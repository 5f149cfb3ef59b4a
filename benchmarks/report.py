"""Results as text."""

import importlib.metadata
import os
import platform
import re
import sqlite3
from pathlib import Path

from .figures import FIGURES, figure_named, show_ratio
from .pools import SIZE, SQLITE_SIZE

_PACKAGES = [
    "asyncpg",
    "psycopg-pool",
    "psqlpy",
    "SQLAlchemy",
    "asyncmy",
    "aiosqlite",
    "aiosqlitepool",
    "asyncio-connection-pool",
]


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return model[1] if model else platform.machine()


def describe_run(options, servers=()):
    """Return the conditions of this run, in a few sentences."""
    versions = [*servers, f"SQLite {sqlite3.sqlite_version}"]
    versions += [f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES]
    return (
        f"Each figure is the median of {options.rounds} rounds of {options.seconds:g} s, in which "
        f"the contenders take turns. Pools hold {SIZE} connections, or {SQLITE_SIZE} on SQLite. "
        f"The client and the servers share {os.cpu_count()} cores ({_processor()}), with "
        f"{platform.system()}, Python {platform.python_version()} on {options.loop}'s loop, "
        f"{', '.join(versions)}."
    )


def table(rows, markdown, text_columns=1):
    """Return rows of strings as a table. Columns after the first `text_columns` hold numbers."""
    if markdown:
        rule = ["---" + ":" * (index >= text_columns) for index in range(len(rows[0]))]
        return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row):
        cells = [
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        return "  " + "   ".join(cells).rstrip()

    return "\n".join(map(line, rows))


def format_result(result):
    """Return all of one scenario's figures, with its ratios and any errors."""
    scenario, medians = result.scenario, result.medians()
    present = dict.fromkeys(key for figures in medians.values() for key in figures)
    keys = [key for key in FIGURES | present if key in present]
    rows = [["", *(figure_named(key).heading for key in keys)]]
    for name, figures in medians.items():
        rows.append(
            [name, *(figure_named(k).show(figures[k]) if k in figures else "" for k in keys)]
        )

    notes = [
        f"{each.subject} against {each.peer} ({figure_named(each.figure).heading}): "
        + show_ratio(each.ratio)
        for each in result.comparisons()
        if each.ratio
    ]
    lines = [f"{scenario.title}  [{scenario.name}]", table(rows, markdown=False)]
    return "\n".join([*lines, *(f"  > {note}" for note in notes + result.remarks()), ""])
