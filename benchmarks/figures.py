"""The figures a round can report, and how each is shown."""

import dataclasses
from collections.abc import Callable


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _duration(seconds):
    if seconds >= 1:
        return f"{_number(seconds)} s"
    if seconds >= 1e-3:
        return f"{_number(seconds * 1e3)} ms"
    return f"{_number(round(seconds * 1e6, 2))} µs"


def show_ratio(ratio):
    """Return a ratio with no more digits than the noise allows."""
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 3 else 2}f}x"


def _size(count):
    return f"{count:,.0f} B"


@dataclasses.dataclass(frozen=True)
class Figure:
    """A column of a scenario's table."""

    heading: str
    show: Callable[[float], str] = _number
    higher_is_better: bool = False


FIGURES = {
    "rate": Figure("rate", lambda rate: f"{_number(rate)}/s", higher_is_better=True),
    "p50": Figure("p50", _duration),
    "p99": Figure("p99", _duration),
    "client_cpu": Figure("client CPU", _duration),
    "server_cpu": Figure("server CPU", _duration),
    "cost_small": Figure("cost when small", _duration),
    "cost_large": Figure("cost when large", _duration),
    "growth": Figure("growth", "{:.2f}x".format),
    "bytes_each": Figure("memory", _size),
    "resident_growth": Figure("resident growth", _size),
    "errors": Figure("errors"),
}


def figure_named(name):
    """Return a known figure, or a plain number for which lower is better."""
    return FIGURES.get(name) or Figure(name.replace("_", " "))
