"""Fit the cycle model's four constants to WaferLLM's cycles per layer, report the errors, and rewrite the preset.

    python scripts/fit_wafer.py [--write]

Every prediction is an ordinary `map` on a hardware file with the trial constants. Runs that `planner/published.py`
holds out are only reported.
"""

import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from waferscale.api.validation import layer_point
from waferscale.common.files import read_text, write_atomic
from waferscale.planner.published import LAYER_RUNS, LayerRun
from waferscale.wafer.hardware import file as hardware_file

Vector = NDArray[np.float64]

PRESET = Path(hardware_file.__file__).parent / "presets" / "wse2.toml"
CONSTANTS = ("vector_cycles", "loop_cycles", "reduce_cycles", "shift_cycles")
MOST_ROUNDS = 5


def rewrite(text: str, values: Vector) -> str:
    """A hardware file with other values for the constants."""
    for key, value in zip(CONSTANTS, values, strict=True):
        text = re.sub(rf"(?m)^{key} = .*$", f"{key} = {value:g}", text)
    return text


def errors(runs: Sequence[LayerRun], values: Vector) -> Vector:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / PRESET.name
        write_atomic(path, rewrite(read_text(PRESET), values))
        return np.array([layer_point(run, path).error for run in runs])


def fit(error: Callable[[Vector], Vector]) -> tuple[Vector, Vector]:
    """The constants with the least squared relative error, to three digits, and the errors' slopes there.

    Gauss-Newton from all ones. Cycles are linear in the constants except where computing hides a message, so it takes
    few rounds.
    """
    values = np.ones(len(CONSTANTS))
    for _ in range(MOST_ROUNDS):
        base = error(values)
        slopes = np.transpose([error(values + step) - base for step in np.eye(len(values))])
        solved = np.maximum(values - np.linalg.lstsq(slopes, base)[0], 0)
        before, values = values, np.array([float(f"{value:.3g}") for value in solved])
        if np.array_equal(before, values):
            break
    return values, slopes


def left_out(base: Vector, slopes: Vector) -> Vector:
    """Each run's error when the constants are fitted to the others alone."""
    others = ~np.eye(len(base), dtype=bool)
    return base - np.array(
        [row @ np.linalg.lstsq(slopes[k], base[k])[0] for row, k in zip(slopes, others, strict=True)]
    )


def report(title: str, found: Vector) -> None:
    click.echo(f"{title}: {len(found)} runs, mean error {abs(found).mean():.1%}, worst {abs(found).max():.1%}")


@click.command(help=__doc__)
@click.option("--write", is_flag=True, help="Rewrite wafer/presets/wse2.toml.")
def main(write: bool) -> None:
    fitted, held_out = ([run for run in LAYER_RUNS if run.fitted == kind] for kind in (True, False))
    values, slopes = fit(lambda trial: errors(fitted, trial))
    found = errors(fitted, values)
    variance = found @ found / (len(found) - len(values))
    spreads = np.sqrt(variance * np.diag(np.linalg.inv(slopes.T @ slopes)))
    for key, value, spread in zip(CONSTANTS, values, spreads, strict=True):
        click.echo(f"{key} = {value:g}, standard error {spread:.2g}")
    report("Fitted", found)
    report("Each left out in turn", left_out(found, slopes))
    report("Held out", errors(held_out, values))
    if write:
        write_atomic(PRESET, rewrite(read_text(PRESET), values))


if __name__ == "__main__":
    main()
