"""The lines of cores that a communication kernel serves: their tables of messages, and their tallies."""

from typing import NamedTuple

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.dsl.compiler import helper
from waferscale.wafer.kernels.dsl.simd import every_lane, lanes_in
from waferscale.wafer.kernels.dsl.vectors import Mask
from waferscale.wafer.kernels.dsl.views import (
    View,
    fills_row,
    group_of,
    load,
    load_pair,
    set_word,
    store,
    store_where,
    word,
)

LANE_BITS = LANES.bit_length() - 1


class Lines(NamedTuple):
    """A `Pattern` on every `step`-th line from `start` up to `stop`. A unit is `share` rows, or a panel's columns."""

    table: int
    variants: int
    messages: int
    by_line: int
    by_round: int
    along_y: int
    start: int
    stop: int
    step: int
    everywhere: int
    """All the stage's lines take part, so the padding of its last panel may too."""
    share: int
    turn: int
    tally: int
    wavelet_bits: int


@helper
def share_of(lines: Lines, unit: int) -> tuple[int, int]:
    """The unit's first line that takes part, and the end of its lines. They are equal if it has none."""
    first = max(unit * lines.share, lines.start)
    if lines.step > 1:
        first += (lines.start - first) % lines.step
    return first, max(min((unit + 1) * lines.share, lines.stop), first)


@helper
def lanes_of(lines: Lines, first: int, stop: int) -> Mask:
    """The columns of a panel that take part."""
    bits = 2**LANES - 1 if lines.everywhere else 0
    for line in range(first, first if lines.everywhere else stop, lines.step):
        bits |= 1 << (line & LANES - 1)
    return lanes_in(bits)


@helper
def core_of(slab: View, lines: Lines, line: int, place: int) -> tuple[View, int]:
    """The group and the lane of a line's core."""
    row, column = (place, line) if lines.along_y else (line, place)
    return group_of(slab, column >> LANE_BITS, row), column & LANES - 1


@helper
def table_of(lines: Lines, line: int) -> int:
    variant = line % lines.variants if lines.by_line else word(lines.turn, 0) if lines.by_round else 0
    return lines.table + 32 * variant * lines.messages


@helper
def message_of(table: int, number: int) -> tuple[int, int, int, int]:
    return (
        word(table, 4 * number),
        word(table, 4 * number + 1),
        word(table, 4 * number + 2),
        word(table, 4 * number + 3),
    )


@helper
def count(lines: Lines, first: int, stop: int, bits: int) -> None:
    """These lines have delivered every message of their table, each of so many bits."""
    start = word(lines.turn, 0) * lines.stop if lines.by_round else 0
    wavelets = -(-bits // lines.wavelet_bits)
    for line in range(start + first, start + stop, lines.step):
        set_word(lines.tally, line, word(lines.tally, line) + wavelets)


@helper
def pieces_of(rows: int, source_width: int, target_width: int, width: int) -> tuple[int, int]:
    """The count and size of a message's pieces: the first `width` elements of each row."""
    return (1, rows * width) if source_width == width == target_width else (rows, width)


@helper
def runs_of(source: View, target: View, rows: int, elements: int) -> tuple[int, int]:
    """The same elements of several rows, as a count of runs and their length: one run if they lie end to end."""
    return (1, rows * elements) if fills_row(source, elements) and fills_row(target, elements) else (rows, elements)


@helper
def deliver(source: View, target: View, elements: int, receivers: Mask) -> None:
    """Deliver one message down each of some columns of a panel."""
    last = elements - 1
    if every_lane(receivers):
        for i in range(0, last, 2):
            store(target, i, load_pair(source, i))
    else:
        for i in range(0, last, 2):
            store_where(target, i, receivers, load_pair(source, i))
    if elements & 1:
        store_where(target, last, receivers, load(source, last))
