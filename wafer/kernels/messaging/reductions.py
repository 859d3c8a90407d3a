"""Reductions along a line. Each kernel tallies what it delivers.

Sums and maxima have two kernels for each axis, which give the roots the same bits. One follows any table of messages.
The other is compiled for one `tree`, which pays on a large stage. A third sums the columns a block of rows at a time.
"""

from typing import Any

from numba.core import cgutils

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.selection import merge_record
from waferscale.wafer.kernels.dsl.compiler import Kernel, Unit, helper
from waferscale.wafer.kernels.dsl.formats import narrow, widen
from waferscale.wafer.kernels.dsl.intrinsics import Constant, primitive
from waferscale.wafer.kernels.dsl.loops import loop, plus
from waferscale.wafer.kernels.dsl.simd import first_of, lanes_in
from waferscale.wafer.kernels.dsl.vectors import I64, Vec, builder, in_pairs
from waferscale.wafer.kernels.dsl.views import (
    Slab,
    View,
    at,
    bits_of,
    get,
    group_of,
    load,
    load_pair,
    put,
    store,
    store_where,
    temporary,
    transpose,
    transpose_rows,
    word,
)
from waferscale.wafer.kernels.messaging.lines import (
    LANE_BITS,
    Lines,
    count,
    deliver,
    lanes_of,
    message_of,
    runs_of,
    share_of,
    table_of,
)
from waferscale.wafer.kernels.messaging.trees import combined, reduce_columns, reduce_row

SUM_ELEMENTS = 8
"""A block's sums take so many elements at a time."""
ROW_ELEMENTS = 2 * LANES
"""A row reduces so many elements at a time, which make one pair of vectors for each core."""


@Kernel
def reduce_along_y(unit: Unit, rows: int, lines: Lines, buffer: Slab, width: int, combine: Constant) -> None:
    """Reduce eight columns at a time. Each receiver stores its partial sum."""
    first, stop = share_of(lines, unit)
    table, active, last = table_of(lines, first), lanes_of(lines, first, stop), rows * width - 1
    for number in range(lines.messages if first < stop else 0):
        sender, _, receiver, _ = message_of(table, number)
        x, y = group_of(buffer, unit, sender), group_of(buffer, unit, receiver)
        for i in range(0, last, 2):
            store_where(y, i, active, combined(load_pair(y, i), load_pair(x, i), combine))
        if not last & 1:
            store_where(y, last, active, combined(load(y, last), load(x, last), combine))
    count(lines, first, stop, rows * width * bits_of(buffer))


@Kernel
def reduce_tree_along_y(
    unit: Unit, rows: int, lines: Lines, buffer: Slab, target: Slab, width: int, combine: Constant, tree: Constant
) -> None:
    """Partial sums stay in flight, and only the root, which receives the last message, stores its own."""
    first, stop = share_of(lines, unit)
    top, active, elements = group_of(buffer, unit, 0), lanes_of(lines, first, stop), rows * width
    root = group_of(target, unit, message_of(lines.table, lines.messages - 1)[2])
    for i in range(0, elements if first < stop else 0, 2):
        total = reduce_columns(at(top, i), tree, combine)
        if i + 1 < elements:
            store_where(root, i, active, total)
        else:
            store_where(root, i, active, first_of(total))
    count(lines, first, stop, elements * bits_of(buffer))


@primitive
def _add_terms(block: View, flight: View, terms: int, count: int, total: View, elements: int) -> None:
    """Add some partial sums up in order, rounding each time as their receiver would. It may overrun by some pairs."""
    emit = builder.get()

    def term(number: Any, start: Any) -> list[Vec]:
        which = word(terms, number)
        row, place = group_of(block, I64(0), which), group_of(flight, I64(0), emit.not_(which))
        chosen = View(emit.select(emit.icmp_signed(">=", which, I64(0)), row.value, place.value), block.kind)
        return [load(chosen, plus(start, 2 * n)) for n in range(SUM_ELEMENTS // 2)]

    with in_pairs(), loop(I64(0), elements, SUM_ELEMENTS) as start:
        sums = [cgutils.alloca_once_value(emit, each.value) for each in term(I64(0), start)]
        with loop(I64(1), count) as number:
            for own, arriving in zip(sums, term(number, start), strict=True):
                emit.store(widen(narrow(Vec(emit.load(own)) + arriving, block.dtype), block.dtype).value, own)
        for n, own in enumerate(sums):
            store(total, plus(start, 2 * n), Vec(emit.load(own)))


@Kernel
def reduce_block_along_y(
    unit: Unit,
    rows: int,
    lines: Lines,
    top: int,
    height: int,
    sums: int,
    source: Slab,
    width: int,
    flight: Slab,
    target: Slab,
) -> None:
    """Deliver the messages that the block from row `top` makes possible, as `sums_by_block` lists them."""
    block, places, here = group_of(source, unit, 0), group_of(flight, unit, 0), sums + 8 * word(sums, top)
    total, place = word(here, 0), 0
    here += 8
    for _ in range(total):
        place, terms = word(here, 0), word(here, 1)
        _add_terms(block, places, here + 16, terms, group_of(places, 0, place), rows * width)
        here += 8 * (2 + terms)
    root = message_of(lines.table, lines.messages - 1)[2]
    if top <= root < top + height:
        first, stop = share_of(lines, unit)
        deliver(group_of(places, 0, place), group_of(target, unit, root), rows * width, lanes_in(255))
        count(lines, first, stop, rows * width * bits_of(source))


@primitive
def _store_block(total: View, target: View, lane: int) -> None:
    for i in range(ROW_ELEMENTS):
        put(target, I64(i), lane, get(total, I64(i & 1), I64(i >> 1)))


@helper
def store_on_root(total: View, row: View, root: int, elements: int) -> None:
    """Take up to a block of elements out of the pair in which they arrive."""
    y, lane = group_of(row, root >> LANE_BITS, 0), root & LANES - 1
    if elements >= ROW_ELEMENTS:
        _store_block(total, y, lane)
        return
    for i in range(elements):
        put(y, i, lane, get(total, i & 1, i >> 1))


@Kernel
def reduce_along_x(
    unit: Unit,
    rows: int,
    lines: Lines,
    buffer: Slab,
    target: Slab,
    width: int,
    each_run: int,
    combine: Constant,
    panels: int,
) -> None:
    """Partial sums stay in flight, where a vector holds elements of one message. Only the roots store theirs.

    A run of cores has `each_run` messages, the last of them to its root.
    """
    first, stop = share_of(lines, unit)
    runs, length = runs_of(buffer, target, stop - first, rows * width)
    table, flight = table_of(lines, first), temporary(buffer, panels * ROW_ELEMENTS)
    for line in range(first, first + runs):
        for start in range(0, length, ROW_ELEMENTS):
            row = at(group_of(buffer, 0, line), start)
            for panel in range(panels):
                transpose(group_of(row, panel, 0), at(flight, panel * ROW_ELEMENTS))
            for number in range(lines.messages):
                sender, _, receiver, _ = message_of(table, number)
                arriving, own = load_pair(flight, 2 * sender), load_pair(flight, 2 * receiver)
                store(flight, 2 * receiver, combined(own, arriving, combine))
            for last in range(each_run - 1, lines.messages, each_run):
                root = message_of(table, last)[2]
                store_on_root(at(flight, 2 * root), at(group_of(target, 0, line), start), root, length - start)
    count(lines, first, stop, rows * width * bits_of(buffer))


@Kernel
def reduce_tree_along_x(
    unit: Unit,
    rows: int,
    lines: Lines,
    buffer: Slab,
    target: Slab,
    width: int,
    each_run: int,
    combine: Constant,
    tree: Constant,
) -> None:
    first, stop = share_of(lines, unit)
    runs, length = runs_of(buffer, target, stop - first, rows * width)
    totals = temporary(buffer, 2 * lines.messages)
    for line in range(first, first + runs):
        for start in range(0, length, ROW_ELEMENTS):
            row = at(group_of(target, 0, line), start)
            reduce_row(at(group_of(buffer, 0, line), start), tree, combine, totals)
            for run, last in enumerate(range(each_run - 1, lines.messages, each_run)):
                store_on_root(at(totals, 2 * run), row, message_of(lines.table, last)[2], length - start)
    count(lines, first, stop, rows * width * bits_of(buffer))


@Kernel
def merge(
    unit: Unit, rows: int, lines: Lines, source: Slab, target: Slab, size: int, each_run: int, panels: int
) -> None:
    """Reduce `TopK` records along x. They stay in flight, where each lane is one row's, until they reach a root."""
    first, stop = share_of(lines, unit)
    k, room = size // 2, size + (size & 1)
    flight = temporary(source, panels * LANES * room)
    for top in range(first, stop, LANES):
        used = min(LANES, stop - top)
        for t in range(rows):
            for panel in range(panels):
                for i in range(0, size, 2):
                    x = at(group_of(source, panel, top), t * size + i)
                    transpose_rows(x, used, at(flight, panel * LANES * room + i), room)
            for number in range(lines.messages):
                sender, _, receiver, _ = message_of(lines.table, number)
                merge_record(at(flight, receiver * room), at(flight, sender * room), k, size)
            for last in range(each_run - 1, lines.messages, each_run):
                root = message_of(lines.table, last)[2]
                for lane in range(used):
                    y = at(group_of(target, root >> LANE_BITS, top + lane), t * size)
                    for i in range(size):
                        put(y, i, root & LANES - 1, get(flight, root * room + i, lane))
    count(lines, first, stop, rows * size * bits_of(source))
