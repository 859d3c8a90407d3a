"""What every terminal view shares, and a view as plain text for files, pipes and `str`."""

import math
import shlex
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from waferscale.common.format import format_bytes, plain_text

BLANK = Text()
_WIDTH = 120


def console(width: int | None = None) -> Console:
    """Return a console that never reads users' text as markup."""
    return Console(width=width, highlight=False, markup=False, emoji=False)


def line(text: str, style: str = "") -> Text:
    """Make text that may hold a user's words safe to print."""
    return Text(plain_text(text), style=style)


def notes(texts: Iterable[str]) -> list[Text]:
    return [line(f"Note: {text}", "dim") for text in texts]


def size(size_bytes: int) -> str:
    return format_bytes(size_bytes, binary=False)


def table(
    headers: Iterable[str], body: Iterable[Iterable[str | Text]] = (), *, ruled: bool = False, caption: str = ""
) -> Table:
    """Build a table. A header that starts with `>` is that of a right-aligned column."""
    made = Table(box=box.SIMPLE_HEAD if ruled else None, show_edge=False, pad_edge=False, collapse_padding=ruled)
    made.caption, made.caption_justify, made.caption_style = caption, "right", "dim"
    for header in headers:
        right = header.startswith(">")
        made.add_column(
            header.lstrip(">"), justify="right" if right else "left", no_wrap=right and not ruled, overflow="fold"
        )
    for row in body:
        made.add_row(*(line(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def number(value: float | None, before: str = "", after: str = "") -> str:
    """Format a number with at least three significant digits, and no exponent."""
    if value is None:
        return "unknown"
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return f"{before}{value:,.{decimals}f}{after}"


def remedy_list(remedies: Iterable[tuple[Sequence[str], str]]) -> RenderableType:
    """List remedies, each given as its arguments and its description."""
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for args, description in remedies:
        grid.add_row(Text(shlex.join(args), style="cyan"), Text(description))
    if not grid.rows:
        return Text("No change that was tried makes it fit.")
    return Group(Text("Each of these, added to the command, has been found to fit:", style="bold"), grid)


def rows(entries: Iterable[tuple[str, str | Iterable[str]]]) -> Table:
    """Lay out titles, each beside its line or lines."""
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for title, lines in entries:
        grid.add_row(line(title), line(lines if isinstance(lines, str) else "\n".join(lines)))
    return grid


def as_text(view: RenderableType) -> str:
    wide = console(_WIDTH)
    lines = wide.render_lines(view, pad=False)
    return "\n".join("".join(segment.text for segment in each).rstrip() for each in lines)


def evidence(projection: Sequence[str]) -> str:
    """Say whether measurements cover a timing."""
    if not projection:
        return "within the range that has been measured"
    return f"a projection, as no measurement covers: {'; '.join(projection)}"
