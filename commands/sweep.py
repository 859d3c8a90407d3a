"""`waferscale sweep`."""

from typing import Any

import click

from waferscale.commands import options
from waferscale.commands.output import Status, print_json, warn
from waferscale.common.errors import InputError
from waferscale.common.files import check_image
from waferscale.common.format import plain_text

_EXAMPLES = """\b
Examples:
  waferscale sweep llama-3.1-8b --vary context=2k,8k,32k --vary batch=1,16
  waferscale sweep --vary model=qwen3-32b,llama-3.1-70b --vary hw=wse3,h100 --out grid.csv
  waferscale sweep llama-3.1-8b --vary hw=wse3,h200 --vary request-rate=1,4,16 --plot rates.png
  waferscale sweep gpt2 --wafers 1 --vary mesh=64x64,128x128 --vary sram=48KiB,96KiB
  waferscale sweep qwen3-32b --vary batch=1,8,64 --scheduler tcp://127.0.0.1:8786 --out grid.jsonl
"""


@click.command("sweep", epilog=_EXAMPLES, short_help="Plan every point of a grid, into CSV or JSON Lines.")
@options.model_argument(required=False)
@options.table("sweep")
@click.option("--plot", metavar="FILE", help="Draw the rows as a .png or .svg for a slide.")
@click.option(
    "--plot-column", multiple=True, metavar="NAME", help="A column to draw; repeatable. Default: speed and cost."
)
@options.as_json
def command(model: str | None, plot: str | None, plot_column: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Plan MODEL at every point of a grid. A point that does not fit is a row with its reason.

    Rows reach --out as they finish. Run the same command again to resume, or with more values to extend the grid.
    """
    from waferscale.api.sweeping import plot_columns, sweep

    if plot is not None:
        check_image(plot, "plot")
    if plot_columns(plot_column) and plot is None:
        raise InputError("--plot-column only matters with --plot FILE.")
    with Status() as status:
        result = sweep(model, on_progress=status, **given)
    warn(result.warnings)
    if plot is not None:
        result.save_plot(plot, plot_column)
    if as_json:
        print_json(result.to_json())
    elif given["out"] is None:
        click.echo(result.to_csv(), nl=False)
    else:
        fit, kept = sum(row["fits"] for row in result.rows), f", {result.resumed:,} resumed" if result.resumed else ""
        click.echo(plain_text(f"{given['out']}: {fit:,} of {len(result.rows):,} points fit{kept}."))
