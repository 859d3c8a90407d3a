"""All that a lesson needs besides the public API: prose, a prediction, pictures, a change and an exercise."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt, plain_text
from waferscale.common.names import choose
from waferscale.common.units import parse_count
from waferscale.lessons.answers import read_choice, read_number
from waferscale.report import text as views

if TYPE_CHECKING:
    from waferscale import MapResult

T = TypeVar("T")

_WIDTH = 100
_BAR_WIDTH = 40
_FILLS = {"█": "blue", "▒": "yellow", "░": "cyan", "·": "dim"}
_SHADES = "·░▒▓█"
_CLOSE = 0.1


@dataclass(frozen=True)
class Change:
    """The one thing to change: the argument of a lesson's `teach`. With no `among`, it is any text."""

    name: str
    among: range | Sequence[str] | None
    example: int | str
    question: str

    def read(self, text: str) -> int | str:
        text = text.removeprefix(f"{self.name}=")
        if not text.strip():
            raise InputError(f"{self.name} is empty: give one such as {excerpt(self.example)}.")
        if not isinstance(self.among, range):
            return choose(text, self.among, self.name) if self.among else text
        value = parse_count(text, self.name, least=self.among[0], most=self.among[-1])
        if value not in self.among:
            raise InputError(f"{self.name}: {excerpt(text)} is not a multiple of {self.among.step}.")
        return value


@dataclass(frozen=True)
class Exercise:
    question: str
    answer: float
    unit: str
    hint: str
    working: str
    tolerance: float = 0.0
    """The tolerance is a fraction of the answer."""

    def is_right(self, text: str) -> bool:
        return abs(read_number(text, self.unit) - self.answer) <= max(self.tolerance, 1e-9) * self.answer

    @property
    def solution(self) -> str:
        return f"{self.working} The answer is {_amount(self.answer, self.unit)}."


@dataclass(frozen=True)
class Prediction:
    guess: float | str | None
    unit: str

    def reveal(self, actual: float | str) -> None:
        line = f"The run says: {_amount(actual, self.unit)}."
        if self.guess is not None:
            line += f" You said {_amount(self.guess, self.unit)}"
            if isinstance(actual, str) or isinstance(self.guess, str):
                line += ": right." if self.guess == actual else "."
            else:
                close = abs(self.guess - actual) <= _CLOSE * abs(actual)
                line += ": close." if close else ": too high." if self.guess > actual else ": too low."
        say(line, "bold")


def predict(question: str, unit: str = "", choices: Sequence[str] = ()) -> Prediction:
    """Ask for a guess, on a terminal. Otherwise only pose the question."""
    say(f"Predict: {question}", "bold cyan")
    return Prediction(ask("Your guess", lambda t: read_choice(t, choices) if choices else read_number(t, unit)), unit)


def _interactive() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def ask(prompt: str, read: Callable[[str], T]) -> T | None:
    """Ask until `read` understands. Return None if the student skips, or nobody is there to ask."""
    while _interactive():
        try:
            text = input(f"{prompt} (Enter to skip): ").strip()
        except EOFError:
            text = ""
            print()
        print()
        try:
            return read(text) if text else None
        except InputError as error:
            say(str(error), "yellow")
    return None


def say(prose: str, style: str = "") -> None:
    """Print a paragraph, wrapped anew."""
    _print(Text(" ".join(plain_text(prose).split()), style=style))


def show(*lines: object) -> None:
    """Print formulas, commands or results, line for line."""
    _figure(Text(plain_text("\n".join(map(str, lines)))))


def table(headers: Sequence[str], rows: Sequence[Sequence[float | str]]) -> None:
    aligned = (header if isinstance(cell, str) else f">{header}" for header, cell in zip(headers, rows[0], strict=True))
    _figure(views.table(aligned, (map(_amount, row) for row in rows)))


def bars(caption: str, rows: Mapping[str, float | Sequence[float]], parts: Sequence[str] = ()) -> None:
    """Draw a bar for each row, to one scale. With `parts`, a row has a value for each, and they are stacked."""
    ends = {label: np.cumsum(values) for label, values in rows.items()}
    longest = max(float(each[-1]) for each in ends.values()) or 1
    columns = Column(justify="right", overflow="fold"), Column(overflow="fold"), Column(justify="right", no_wrap=True)
    drawn = Table.grid(*columns, padding=(0, 1))
    labels, totals = max(map(len, rows)), max(len(_amount(float(each[-1]))) for each in ends.values())
    room = min(max(_console().width - labels - totals - 4, _BAR_WIDTH // 4), _BAR_WIDTH)
    for label, each in ends.items():
        widths = np.diff(np.rint(each / longest * room).astype(int), prepend=0).tolist()
        bar = Text.assemble(*((fill * width, _FILLS[fill]) for fill, width in zip(_FILLS, widths, strict=False)))
        drawn.add_row(Text(label), bar, _amount(float(each[-1])))
    legend = [
        piece for fill, part in zip(_FILLS, parts, strict=False) for piece in ("  ", (fill, _FILLS[fill]), f" {part}")
    ]
    _figure(Text.assemble((caption, "bold"), *legend), drawn)


def heat(caption: str, values: ArrayLike) -> None:
    """Draw a cell for each core of [y, x], shaded from the least value to the most."""
    numbers = np.asarray(values, float)
    levels = np.rint((numbers - numbers.min()) / (np.ptp(numbers) or 1) * (len(_SHADES) - 1)).astype(int)
    cells = "\n".join("".join(_SHADES[level] * 2 for level in row) for row in levels)
    legend = f"  {_SHADES[0]} {_amount(numbers.min())} to {_SHADES[-1]} {_amount(numbers.max())}"
    _figure(Text.assemble((caption, "bold"), legend), Text(cells, style="cyan"))


def floorplans(results: Mapping[str, "MapResult"]) -> None:
    """Draw mappings side by side. The stages are lettered in the order that a token visits them."""
    from waferscale.report.picture import picture

    drawn = Table.grid(padding=(0, 4))
    drawn.add_row(*(Text(caption, style="bold") for caption in results))
    drawn.add_row(*(picture(each.stages, each.settings.mesh, each.wafers) for each in results.values()))
    _figure(drawn)


def _amount(value: float | str, unit: str = "") -> str:
    if isinstance(value, str):
        return value
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return number + unit if unit in ("", "%") else f"{number} {unit}"


def _figure(*parts: RenderableType) -> None:
    _print(*(Padding(part, (0, 0, 0, 2), expand=False) for part in parts))


def _console() -> Console:
    console = views.console()
    console.width = min(console.width, _WIDTH) if sys.stdout.isatty() else _WIDTH
    return console


def _print(*parts: RenderableType) -> None:
    console = _console()
    for part in (*parts, ""):
        console.print(part)
