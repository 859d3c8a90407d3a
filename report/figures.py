"""What the planner's terminal views share: its figures as text, its tables and its assumptions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions
from rich.table import Column, Table

from waferscale.common.format import counted, format_seconds
from waferscale.planner.deployment import Point
from waferscale.planner.pricing import Assumption
from waferscale.report.text import line, number, table

_ROOM_FOR_LIMITS = 96
_SPELLINGS = {
    "--usd-per-hour": "${:,.2f} an hour",
    "--price": "${:,.0f} to buy",
    "--years": "over {:g} years",
    "--usd-per-kwh": "${:.2f} a kWh",
    "--power": "{:,.0f} W",
    "--utilisation": "{:.0%} in use",
}
_COLUMNS: dict[str, Callable[[Point], str]] = {
    "": lambda point: point.hardware,
    ">Devices": lambda point: _devices_cell(point),
    ">Users": lambda point: f"{point.users:,}",
    ">Tokens/s\neach": lambda point: number(point.tokens_per_s),
    ">Tokens/s\nin all": lambda point: number(point.total_tokens_per_s),
    ">TTFT": lambda point: format_seconds(point.first_token_s),
    ">J a\ntoken": lambda point: number(point.joules_per_token),
    ">$ an\nhour": lambda point: number(point.usd_per_hour),
    ">$ a M\ntokens": lambda point: number(point.usd_per_million_tokens),
    "Limit": lambda point: point.limit,
}


def dollars(value: float | None) -> str:
    return f"${value:,.2f}" if value is not None and 0.1 <= value < 100 else number(value, "$")


def request_prices(point: Point) -> str:
    """Give the cost of a request, and the same as an API would price it."""
    return (
        f"{dollars(point.usd_per_request)} a request, or {dollars(point.usd_per_million_input_tokens)} a million "
        f"input tokens plus {dollars(point.usd_per_million_output_tokens)} a million output tokens"
    )


def devices(count: int, hardware: str, kind: str) -> str:
    return counted(count, f"{hardware} {'GPU' if kind == 'gpu' else kind}")


def _devices_cell(point: Point) -> str:
    """Write two replicas of four devices as `2 x 4`. A draft model's devices follow a plus."""
    draft = point.total_devices // point.replicas - point.devices
    one = f"{point.devices:,}+{draft:,}" if draft > 0 else f"{point.devices:,}"
    return one if point.replicas == 1 else f"{point.replicas:,} x {one}"


@dataclass(frozen=True)
class PointTable:
    """A table of deployments, which leaves out their limits on a narrow terminal."""

    points: Sequence[Point]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        shown = {
            header: cell
            for header, cell in _COLUMNS.items()
            if header != "Limit" or options.max_width >= _ROOM_FOR_LIMITS
        }
        yield table(shown, ([cell(point) for cell in shown.values()] for point in self.points), ruled=True)


def assumed(assumption: Assumption) -> str:
    if assumption.value is None:
        return f"{assumption.option.removeprefix('--')} unknown"
    return _SPELLINGS[assumption.option].format(assumption.value)


def assumption_table(assumptions: Iterable[Assumption]) -> Table:
    columns = Column(no_wrap=True), Column(style="cyan", no_wrap=True), Column(style="dim")
    made = Table.grid(*columns, padding=(0, 0, 0, 2), pad_edge=True)
    for each in assumptions:
        made.add_row(line(assumed(each)), line(each.option), line(each.source))
    return made
