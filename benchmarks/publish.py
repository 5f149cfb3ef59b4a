"""Writes a run's figures into the docs.

What stands between `<!-- figures: NAMES -->` and `<!-- end -->` is replaced. The names are modules
of scenarios, or one of the summaries in `rewrite_docs`.
"""

import re
import statistics
import textwrap
from pathlib import Path

from . import chart, faults
from .fault_trials import HANG
from .figures import figure_named, show_ratio
from .pools import NO_POOL
from .report import table
from .scenario import ASYNCPOOL

_ROOT = Path(__file__).parent.parent
_PAGES = [_ROOT / "README.md", _ROOT / "docs/performance.md"]
_CHART = _ROOT / "docs/speed.svg"
_BLOCK = re.compile(r"(<!-- figures: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _paragraph(text):
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _label(scenario, subject, figure):
    """Name a row: the work, the option that is not the default, and the figure unless a rate."""
    label = scenario.title
    if variant := subject.partition(", ")[2]:
        label += f", `{variant}`" if "=" in variant else f", {variant}"
    return label if figure == "rate" else f"{label}: {figure_named(figure).heading}"


def _cell(result, name, figure, ratio=None):
    if name not in result.scenario.contenders:
        return ""
    figures = result.medians().get(name, {})
    if figure not in figures:
        return "not measured"
    text = figure_named(figure).show(figures[figure])
    text += f" (**{show_ratio(ratio)}**)" if ratio else ""
    return text + (f", {figures['errors']:,} errors" if figures.get("errors") else "")


def _table(results):
    peers = list(dict.fromkeys(peer for result in results for peer in result.scenario.peers))
    rows = [["Work", ASYNCPOOL, *peers]]
    for result in results:
        ratios = {(c.subject, c.peer, c.figure): c.ratio for c in result.comparisons()}
        for figure in result.scenario.figures:
            for ours in result.scenario.ours:
                theirs = (_cell(result, p, figure, ratios.get((ours, p, figure))) for p in peers)
                label = _label(result.scenario, ours, figure)
                rows.append([label, _cell(result, ours, figure), *theirs])
    return table(rows, markdown=True)


def _tables(results):
    """Return the results as tables. A new one begins where the peers are all different."""
    groups, peers = [], set()
    for result in results:
        own = set(result.scenario.peers)
        if not groups or (own and peers and own.isdisjoint(peers)):
            groups.append([])
            peers = set()
        groups[-1].append(result)
        peers |= own
    return "\n\n".join(map(_table, groups))


def _headlines(results):
    """Return (work, peer, ratio) for the scenarios that have a headline, highest first."""
    rows = [
        (result.scenario.title, each.peer, each.ratio)
        for result in results
        for each in result.comparisons()
        if (each.subject, each.peer) == (ASYNCPOOL, result.scenario.headline) and each.ratio
    ]
    return sorted(rows, key=lambda row: -row[2])


def _headline_table(headlines):
    rows = [[work, peer, show_ratio(ratio)] for work, peer, ratio in headlines]
    return table([["Work", "Against", "Throughput"], *rows], markdown=True, text_columns=2)


def _peers_ahead(results):
    ahead = {}
    for result in results:
        for each in result.comparisons():
            is_a_peer = each.peer != NO_POOL and not each.peer.startswith("our ")
            if is_a_peer and each.ratio and round(each.ratio, 2) < 1:
                label = _label(result.scenario, each.subject, each.figure)
                ahead.setdefault(label, []).append(f"{each.peer} ({show_ratio(each.ratio)})")
    rows = [[label, ", ".join(peers)] for label, peers in ahead.items()]
    return table([["Work", "Ahead of asyncpool"], *rows], markdown=True, text_columns=2)


def _conditions(record, results):
    deviations = sorted(
        abs(turn["rate"] / median - 1)
        for result in results
        for rounds in result.rounds.values()
        if "rate" in rounds[0] and (median := statistics.median(turn["rate"] for turn in rounds))
        for turn in rounds
    )
    spread = deviations[len(deviations) * 9 // 10]
    return _paragraph(
        f"{record.conditions} Nine rounds in ten were within {spread:.0%} of their median."
    )


def _faults(trials):
    rule = (
        f"**Bold** marks a request that failed, saw leaked state, or hung for {HANG} s with "
        "neither an answer nor an error. An error is the right answer while the database cannot "
        "be reached at all, or the pool is closed."
    )
    return f"{faults.format_trials(trials, markdown=True)}\n\n{_paragraph(rule)}"


def _faults_with_failures(trials):
    """Return the trials that some pool failed, with each peer in its most careful form."""
    pools = next(iter(trials.values()))
    careful = [pool for pool in pools if not any(p.startswith(f"{pool} with") for p in pools)]
    shown = {name: {pool: cells[pool] for pool in careful} for name, cells in trials.items()}
    return _faults({name: row for name, row in shown.items() if any(f for f, _ in row.values())})


def rewrite_docs(record, results):
    """Replace every block of figures, and the chart."""
    headlines = _headlines(results)
    summaries = {
        "conditions": _conditions(record, results),
        "headlines": _headline_table(headlines),
        "peers-ahead": _peers_ahead(results),
        "faults": _faults(record.faults),
        "faults-with-failures": _faults_with_failures(record.faults),
    }
    by_module = {}
    for result in results:
        by_module.setdefault(result.scenario.name.partition(".")[0], []).append(result)

    def fill(block):
        opening, names, closing = block.groups()
        text = summaries.get(names) or _tables([r for n in names.split() for r in by_module[n]])
        return f"{opening}\n{text}\n\n{closing}"

    for page in _PAGES:
        page.write_text(_BLOCK.sub(fill, page.read_text(encoding="utf-8")), encoding="utf-8")
    chart.draw(headlines, _CHART)
