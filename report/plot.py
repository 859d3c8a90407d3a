"""A scatter plot in characters, on logarithmic axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rich.text import Text

_WIDTH, _HEIGHT = 64, 16
_MARGIN = 1.15


@dataclass(frozen=True)
class Series:
    points: Sequence[tuple[float, float]]
    """The points are positive, and are joined in this order."""
    marker: str
    style: str


def log_plot(series: Sequence[Series], x_title: str, y_title: str) -> Text:
    xs, ys = zip(*(point for each in series for point in each.points), strict=True)
    (column, x_ticks), (row, y_ticks) = _axis(xs, _WIDTH), _axis(ys, _HEIGHT)
    placed = [(each, [(column(x), row(y)) for x, y in each.points]) for each in series]
    cells: dict[tuple[int, int], tuple[str, str]] = {}
    for each, places in placed:
        for (x0, y0), (x1, y1) in pairwise(places):
            steps = max(abs(x1 - x0), abs(y1 - y0))
            line = ((x0 + (x1 - x0) * step / steps, y0 + (y1 - y0) * step / steps) for step in range(steps))
            cells |= {(round(x), round(y)): ("·", each.style) for x, y in line}
    for each, places in placed:
        cells |= dict.fromkeys(places, (each.marker, f"bold {each.style}"))

    gutter = max(map(len, y_ticks.values()), default=0)
    plot = Text(y_title + "\n", no_wrap=True, overflow="crop")
    for y in reversed(range(_HEIGHT)):
        plot.append(f"{y_ticks.get(y, ''):>{gutter}} {'┤' if y in y_ticks else '│'}", "dim")
        for x in range(max((x + 1 for x, level in cells if level == y), default=0)):
            plot.append(*cells.get((x, y), (" ", "")))
        plot.append("\n")
    rule, labels = ["─"] * _WIDTH, ""
    for x, label in x_ticks.items():
        start = gutter + 2 + x - len(label) // 2
        if start > len(labels):
            rule[x], labels = "┬", labels.ljust(start) + label
    plot.append(f"{'':>{gutter}} └{''.join(rule)}\n{labels}\n", "dim")
    return plot.append(x_title.rjust(gutter + 2 + _WIDTH))


def _axis(values: Sequence[float], cells: int) -> tuple[Callable[[float], int], dict[int, str]]:
    """Return the map from a value to its cell, and the ticks at round values."""
    low, high = math.log10(min(values) / _MARGIN), math.log10(max(values) * _MARGIN)

    def cell(value: float) -> int:
        return round((math.log10(value) - low) / (high - low) * (cells - 1))

    leads = range(1, 10) if high - low < 0.7 else (1, 2, 5) if high - low < cells / 6 else (1,)
    round_values = (lead * 10.0**power for power in range(math.floor(low), math.ceil(high)) for lead in leads)
    return cell, {cell(value): f"{value:,.12g}" for value in round_values if low <= math.log10(value) <= high}
