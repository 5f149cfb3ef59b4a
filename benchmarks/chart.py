"""A bar chart of the headline ratios."""

import matplotlib
from matplotlib.figure import Figure

_BAR, _INK, _QUIET = "#2f6db5", "#1f2328", "#656d76"


def draw(results, path):
    """Draw each headline scenario's first target. The file's suffix chooses the format."""
    rows = []
    for result in results:
        scenario = result.scenario
        if scenario.headline and (verdict := scenario.targets[0].judge(result.medians())):
            rows.append(
                (f"{scenario.title}\nagainst {verdict.label.partition(' against ')[2]}", verdict)
            )
    if not rows:
        raise SystemExit("no chart: no headline scenario was measured with its peers")

    labels, verdicts = zip(*rows, strict=True)
    positions = range(len(rows))
    figure = Figure(figsize=(9, 1.3 + 0.48 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(positions, [verdict.value for verdict in verdicts], height=0.55, color=_BAR)
    bounds = [verdict.bound for verdict in verdicts]
    axes.plot(bounds, positions, "|", markersize=24, markeredgewidth=2, color=_INK, label="target")
    axes.axvline(1, color=_QUIET, linewidth=1, linestyle=":", label="level with the peer")
    # The ratios get a column of their own: beside a bar, one could be read as its target's.
    widest = max(max(verdict.value, verdict.bound or 0) for verdict in verdicts)
    for position, verdict in enumerate(verdicts):
        axes.text(widest * 1.04, position, verdict.shown, va="center", color=_INK, weight="bold")

    axes.set_yticks(positions, labels, fontsize=9, color=_INK)
    axes.set(xlim=(0, widest * 1.15), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle("asyncpool's throughput, as a multiple of each peer's", color=_INK)
    figure.legend(loc="outside lower right", ncols=2, frameon=False, markerscale=0.5)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "asyncpool"}):
        figure.savefig(path, metadata={"Date": None})
