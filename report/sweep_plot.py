"""A sweep as line charts for a slide: one varied option along the bottom, and a line for each choice of the others."""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, product
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from waferscale.api.sweeping import SweepResult
from waferscale.common.files import write_atomic
from waferscale.common.format import plain_text
from waferscale.report import palette

_TITLES = {
    "tokens_per_s": "Speed for each user (tokens/s)",
    "total_tokens_per_s": "Throughput (tokens/s)",
    "usd_per_million_tokens": "Cost (USD a million output tokens)",
    "usd_per_hour": "Cost (USD an hour)",
    "first_token_s": "TTFT (s)",
    "ms_per_token": "TPOT (ms)",
    "ttft_p99_ms": "p99 TTFT (ms)",
    "tpot_p99_ms": "p99 TPOT (ms)",
}
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 15,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_LOGARITHMIC_SPAN = 20


def write_plot(result: SweepResult, path: str | os.PathLike[str], columns: Sequence[str]) -> None:
    """The axis with the most values runs along the bottom, evenly spaced and labelled as it was typed."""
    axes = result._axes
    along = max(reversed(axes), key=lambda key: len(axes[key]))
    lines = defaultdict(list)
    for values, row in zip(product(*axes.values()), result.rows, strict=True):
        others = (f"{key} {value}" for key, value in zip(axes, values, strict=True) if key != along)
        lines[plain_text(", ".join(others))].append(row)
    served = [
        row["fits"] and row.get("sustained") is not False and row.get("meets_targets") is not False
        for row in result.rows
    ]
    shown = {row["point"] for row, good in zip(result.rows, served, strict=True) if good}

    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(12.8, 7.2), dpi=150, layout="constrained")
        for chart, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
            looks = cycle(product(("o-", "s--", "^:", "D-."), palette.SERIES))
            for (label, rows), (style, colour) in zip(lines.items(), looks, strict=False):
                figures = [row[column] if row["point"] in shown else None for row in rows]
                chart.plot(
                    [float("nan") if each is None else each for each in figures], style, color=colour, label=label
                )
            known = [row[column] for row in result.rows if row["point"] in shown and row[column] is not None]
            if known and 0 < _LOGARITHMIC_SPAN * min(known) < max(known):
                chart.set_yscale("log")
                chart.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
                chart.yaxis.set_minor_formatter(NullFormatter())
            else:
                chart.set_ylim(bottom=0)
            chart.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
            ticks = range(0, len(axes[along]), -(-len(axes[along]) // 8))
            chart.set_xticks(ticks, [plain_text(axes[along][tick]) for tick in ticks])
            chart.set(xlabel=along, title=_TITLES.get(column, column), xlim=(-0.3, len(axes[along]) - 0.7))
            chart.grid(axis="y", color=palette.IDLE)
        if len(lines) > 1:
            figure.legend(
                figure.axes[0].lines, list(lines), loc="outside lower center", ncols=min(len(lines), 3), frameon=False
            )
        figure.suptitle(_heading(result, served.count(False)))
        picture = io.BytesIO()
        figure.savefig(picture, format=Path(path).suffix[1:].lower())
    write_atomic(path, picture.getvalue())


def _heading(result: SweepResult, left_out: int) -> str:
    """Name what all the points share, so that the picture keeps its conditions."""
    words = {
        "model": "{}",
        "hardware": "on {}",
        "dtype": "{} weights",
        "prompt_len": "prompt {:,}",
        "output_len": "output {:,}",
    }
    rows = [row for row in result.rows if row["fits"]] or result.rows
    shared = [
        text.format(rows[0][key])
        for key, text in words.items()
        if rows[0][key] and len({row[key] for row in rows}) == 1
    ]
    heading = plain_text(", ".join([*shared, "modelled"]))
    return (
        f"{heading}\n{left_out:,} of {len(result.rows):,} points do not fit, keep up or meet the targets"
        if left_out
        else heading
    )
