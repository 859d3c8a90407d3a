"""Messages that the routers copy to many cores. Each kernel tallies what it delivers."""

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.attention import Tokens
from waferscale.wafer.kernels.arithmetic.elementwise import fill_zeros
from waferscale.wafer.kernels.dsl.compiler import Kernel, Unit, helper
from waferscale.wafer.kernels.dsl.intrinsics import primitive
from waferscale.wafer.kernels.dsl.loops import blocks, loop
from waferscale.wafer.kernels.dsl.simd import every_lane, lane_numbers, pair_of
from waferscale.wafer.kernels.dsl.vectors import I64, Vec, in_pairs, shuffle
from waferscale.wafer.kernels.dsl.views import (
    Slab,
    View,
    at,
    beside,
    bits_of,
    get,
    group_of,
    load,
    load_pair,
    prefetch_at,
    put,
    store,
    store_where,
    word,
)
from waferscale.wafer.kernels.messaging.lines import (
    LANE_BITS,
    Lines,
    count,
    deliver,
    lanes_of,
    message_of,
    pieces_of,
    runs_of,
    share_of,
    table_of,
)

_AHEAD_ON_LINKS = 16
"""Elements between those that arrive and those that are being fetched, which another thread may have sent."""


@primitive
def _spread(source: View, group: View) -> None:
    """Copy each of sixteen values that lie side by side to all eight cores."""
    values = load_pair(source, I64(0)).value
    prefetch_at(source, I64(_AHEAD_ON_LINKS))
    with in_pairs():
        for i in range(0, 2 * LANES, 2):
            store(group, I64(i), Vec(shuffle(values, values, [i] * LANES + [i + 1] * LANES)))


@helper
def copy_to_group(links: View, start: int, group: View, first: int, stop: int, elements: int) -> None:
    """Copy values in flight, from `start` on, to those lanes of a group that lie from `first` up to `stop`."""
    if first <= 0 and stop >= LANES:
        whole = elements & -2 * LANES
        for i in range(0, whole, 2 * LANES):
            _spread(beside(links, start + i), at(group, i))
        for i in range(whole, elements - 1, 2):
            store(group, i, pair_of(get(links, 0, start + i), get(links, 0, start + i + 1)))
        if elements & 1:
            store(group, elements - 1, get(links, 0, start + elements - 1))
    else:
        inside = (lane_numbers() >= first) & (lane_numbers() < stop)
        for i in range(elements):
            store_where(group, i, inside, get(links, 0, start + i))


@primitive
def _copy_down(source: View, top: View, rows: int, elements: int) -> None:
    """Copy to the same columns of some rows. A block of elements stays in registers all the way down."""
    for block in blocks(elements, (16, 8, 4, 2, 1)):
        values = [(load_pair if len(block) > 1 else load)(source, i) for i in block[::2]]
        with loop(I64(0), rows) as row, in_pairs(len(block) > 1):
            for i, value in zip(block[::2], values, strict=True):
                store(group_of(top, I64(0), row), i, value)


@Kernel
def multicast_along_y(
    unit: Unit,
    rows: int,
    width: int,
    lines: Lines,
    top: int,
    height: int,
    source: Slab,
    source_width: int,
    target: Slab,
    target_width: int,
) -> None:
    """Deliver to the `height` rows from `top` on."""
    first, stop = share_of(lines, unit)
    pieces, elements = pieces_of(rows, source_width, target_width, width)
    active = lanes_of(lines, first, stop)
    for number in range(lines.messages if first < stop else 0):
        sender, sent, begin, end = message_of(table_of(lines, first), number)
        begin, end = max(begin, top), min(end, top + height)
        for piece in range(pieces if begin < end else 0):
            x = at(group_of(source, unit, sender), (sent * rows + piece) * source_width)
            y = at(group_of(target, unit, begin), piece * target_width)
            if every_lane(active):
                _copy_down(x, y, end - begin, elements)
            else:
                for row in range(end - begin):
                    deliver(x, group_of(y, 0, row), elements, active)
    if top == 0:
        count(lines, first, stop, rows * width * bits_of(target))


@Kernel
def launch_along_x(
    unit: Unit, rows: int, width: int, lines: Lines, source: Slab, source_width: int, links: Slab
) -> None:
    """A panel's senders put their messages on the links, as [message, line, row of the buffer, element]."""
    pieces, elements = pieces_of(rows, source_width, source_width, width)
    for number in range(lines.messages):
        sender, sent, _, _ = message_of(table_of(lines, 0), number)
        if sender >> LANE_BITS == unit:
            for line in range(lines.start, lines.stop):
                for piece in range(pieces):
                    x = at(group_of(source, unit, line), (sent * rows + piece) * source_width)
                    place = ((number * lines.stop + line) * pieces + piece) * elements
                    for i in range(elements):
                        put(links, 0, place + i, get(x, i, sender & LANES - 1))


@Kernel
def receive_along_x(
    unit: Unit,
    rows: int,
    width: int,
    lines: Lines,
    top: int,
    height: int,
    links: Slab,
    target: Slab,
    target_width: int,
    idle: int,
    columns: int,
) -> None:
    """Each panel takes its own copies, just before it needs them, for the `height` rows from `top` on.

    The columns from `idle` on get zeros. The padding beyond the stage's `columns` gets what the last of them does.
    """
    pieces, elements = pieces_of(rows, target_width, target_width, width)
    first, stop = max(lines.start, top), min(lines.stop, top + height)
    runs, length = runs_of(target, target, stop - first, elements)
    column = unit * LANES
    for line in range(first, stop if idle < column + LANES else first):
        y = group_of(target, unit, line)
        if idle <= column:
            fill_zeros(y, rows * target_width)
        for i in range(rows * target_width if column < idle else 0):
            store_where(y, i, lane_numbers() >= idle - column, 0.0)
    for number in range(lines.messages):
        _, _, begin, end = message_of(table_of(lines, 0), number)
        end += LANES if end == columns else 0
        if end <= column or column + LANES <= begin:
            continue
        for line in range(first, first + runs):
            for piece in range(pieces):
                y = at(group_of(target, unit, line), piece * target_width)
                place = ((number * lines.stop + line) * pieces + piece) * elements
                copy_to_group(links, place, y, begin - column, end - column, length)
    if unit == 0:
        count(lines, first, stop, rows * width * bits_of(target))


@Kernel
def kv_scatter(
    unit: Unit, tokens: Tokens, lines: Lines, source: Slab, width: int, offset: int, target: Slab, target_width: int
) -> None:
    """Each token passes down the whole column, and one row keeps it."""
    first, stop = share_of(lines, unit)
    for t in range(lines.messages):
        sender, slot, _, rows = message_of(lines.table, t)
        x, y = at(source, slot * width + offset), at(target, t // rows * target_width)
        x, y = group_of(x, unit, sender), group_of(y, unit, word(tokens.positions, t) % rows)
        for i in range(target_width):
            store(y, i, load(x, i))
    count(lines, first, stop, target_width * bits_of(source))
