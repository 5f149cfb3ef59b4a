"""A bar chart of the headline ratios."""

import matplotlib
from matplotlib.figure import Figure

from .figures import show_ratio

_AHEAD, _BEHIND, _INK, _GRID = "#2f6db5", "#c8651b", "#1f2328", "#e1e4e8"
_TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]


def draw(headlines, path):
    """Draw (work, peer, ratio) rows. The scale is logarithmic, so bars start at 1x and not at 0."""
    labels = [f"{work.replace('`', '')}\nagainst {peer}" for work, peer, _ in headlines]
    ratios = [ratio for *_, ratio in headlines]
    figure = Figure(figsize=(9, 1 + 0.42 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colors = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
    widths = [ratio - 1 for ratio in ratios]
    bars = axes.barh(range(len(ratios)), widths, left=1, height=0.55, color=colors)
    axes.bar_label(bars, list(map(show_ratio, ratios)), padding=4, color=_INK, weight="bold")
    axes.axvline(1, color=_INK, linewidth=1)

    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.set_yticks(range(len(ratios)), labels, fontsize=9, color=_INK)
    axes.set(xlim=(min(1, *ratios) / 2.2, max(1, *ratios) * 2.2), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=_GRID)
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("asyncpool's throughput as a multiple of each peer's (log scale)", color=_INK)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "asyncpool"}):
        figure.savefig(path, metadata={"Date": None})
