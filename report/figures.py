"""What the planner's terminal views share: its figures as text, its tables and its assumptions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions
from rich.table import Table
from rich.text import Text

from waferscale.common.format import counted, format_seconds, plain_text
from waferscale.planner.deployment import Point
from waferscale.planner.pricing import Assumption
from waferscale.report.text import number

_ROOM_FOR_LIMITS = 96
_SPELLINGS = {
    "--usd-per-hour": "${:,.2f} an hour",
    "--price": "${:,.0f} to buy",
    "--years": "over {:g} years",
    "--usd-per-kwh": "${:.2f} a kWh",
    "--power": "{:,.0f} W",
    "--utilisation": "{:.0%} in use",
}


def dollars(value: float | None) -> str:
    return f"${value:,.2f}" if value is not None and 0.1 <= value < 100 else number(value, "$")


def devices(count: int, hardware: str, kind: str) -> str:
    return counted(count, f"{hardware} {'GPU' if kind == 'gpu' else kind}")


def set_up(point: Point) -> str:
    """`2 x 4`: two copies of four devices. A draft's devices follow a plus."""
    draft = point.total_devices // point.replicas - point.devices
    one = f"{point.devices:,}" + f"+{draft:,}" * (draft > 0)
    return one if point.replicas == 1 else f"{point.replicas:,} x {one}"


def table(*headers: str, text_columns: Sequence[int] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        made.add_column(header, justify="left" if index in text_columns else "right", overflow="fold")
    return made


def add_row(to: Table, *cells: str, style: str | None = None) -> None:
    to.add_row(*(Text(plain_text(cell)) for cell in cells), style=style)


@dataclass(frozen=True)
class PointTable:
    """A narrow terminal does without the limits."""

    points: Sequence[Point]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        yield _point_table(self.points, options.max_width >= _ROOM_FOR_LIMITS)


def _point_table(points: Sequence[Point], limits: bool) -> Table:
    headers = ("Devices", "Users", "Tokens/s\neach", "Tokens/s\nin all", "First\ntoken", "J a\ntoken", "$ an\nhour")
    made = table("", *headers, "$ a M\ntokens", *["Limit"] * limits, text_columns=(0, 9))
    for each in points:
        add_row(
            made,
            each.hardware,
            set_up(each),
            f"{each.users:,}",
            number(each.tokens_per_s),
            number(each.total_tokens_per_s),
            format_seconds(each.first_token_s),
            *map(number, (each.joules_per_token, each.usd_per_hour, each.usd_per_million_tokens)),
            *[each.limit] * limits,
        )
    return made


def assumed(assumption: Assumption) -> str:
    if assumption.value is None:
        return f"{assumption.option.removeprefix('--')} unknown"
    return _SPELLINGS[assumption.option].format(assumption.value)


def assumption_table(assumptions: Iterable[Assumption]) -> Table:
    made = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for style in ("", "cyan", "dim"):
        made.add_column(style=style, no_wrap=style != "dim")
    for each in assumptions:
        add_row(made, assumed(each), each.option, each.source)
    return made
