"""Messages from one core to one other along a line: shifts and reductions. Each kernel tallies what it delivers."""

from waferscale.wafer.kernels import BUNDLE_PARTS, LANES
from waferscale.wafer.kernels.compiler import Kernel, Known, Unit, helper
from waferscale.wafer.kernels.lines import (
    COPY,
    LANE_BITS,
    Lines,
    combined,
    count,
    deliver,
    lanes_of,
    message_of,
    pieces_of,
    runs_of,
    share_of,
    table_of,
)
from waferscale.wafer.kernels.selection import log_add_exp, offer
from waferscale.wafer.kernels.simd import lane_numbers, lanes_in, select
from waferscale.wafer.kernels.vectors import Mask
from waferscale.wafer.kernels.views import (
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
    prefetch_below,
    put,
    store,
    store_where,
    temporary,
    transpose,
    word,
)

_PAIRS_IN_FLIGHT = 2
"""A row reduces so many pairs of vectors from each core at a time, which stay in the first cache."""


@helper
def _core(slab: View, lines: Lines, line: int, place: int) -> tuple[View, int]:
    """The group and the lane of a line's core."""
    row, column = (place, line) if lines.along_y else (line, place)
    return group_of(slab, column >> LANE_BITS, row), column & LANES - 1


@helper
def _turned(slot: int, turn: int, ring: int) -> int:
    return slot + turn - ring if 0 < ring <= slot + turn else slot + turn


@helper
def _ends(
    message: tuple[int, int, int, int], source: View, sent: int, target: View, received: int, turn: int, ring: int
) -> tuple[View, View]:
    """A message's two slots, of `sent` and `received` elements. In a `ring` of blocks, slots advance with the round."""
    return at(source, _turned(message[1], turn, ring) * sent), at(target, _turned(message[3], turn, ring) * received)


@Kernel
def send(
    unit: Unit,
    rows: int,
    lines: Lines,
    source: Slab,
    source_width: int,
    target: Slab,
    target_width: int,
    ring: int,
) -> None:
    """Copies from core to core, in order and one at a time, as each line may follow a table of its own."""
    first, stop = share_of(lines, unit)
    pieces, elements = pieces_of(rows, source_width, target_width, min(source_width, target_width))
    turn = word(lines.turn, 0) % ring if ring else 0
    for line in range(first, stop):
        table = table_of(lines, line)
        for number in range(lines.messages):
            message = message_of(table, number)
            x, y = _ends(message, source, rows * source_width, target, rows * target_width, turn, ring)
            (x, lane), (y, to_lane) = _core(x, lines, line, message[0]), _core(y, lines, line, message[2])
            for piece in range(pieces):
                for i in range(elements):
                    put(y, piece * target_width + i, to_lane, get(x, piece * source_width + i, lane))
    count(lines, first, stop, pieces * elements * bits_of(source))


@Kernel
def send_along_y(
    unit: Unit,
    rows: int,
    lines: Lines,
    source: Slab,
    source_width: int,
    target: Slab,
    target_width: int,
    ring: int,
) -> None:
    """Copies down columns that all follow one table, and so move eight at a time."""
    first, stop = share_of(lines, unit)
    pieces, elements = pieces_of(rows, source_width, target_width, min(source_width, target_width))
    turn, table = word(lines.turn, 0) % ring if ring else 0, table_of(lines, first)
    active = lanes_of(lines, first, stop)
    for piece in range(pieces if first < stop else 0):
        sources, targets = at(source, piece * source_width), at(target, piece * target_width)
        for number in range(lines.messages):
            message = message_of(table, number)
            x, y = _ends(message, sources, rows * source_width, targets, rows * target_width, turn, ring)
            x, y = group_of(x, unit, message[0]), group_of(y, unit, message[2])
            deliver(x, y, elements, active, COPY)
    count(lines, first, stop, pieces * elements * bits_of(source))


@Kernel
def reduce_along_y(unit: Unit, rows: int, lines: Lines, buffer: Slab, width: int, combine: Known) -> None:
    """Reduce eight columns at a time. Each receiver stores its partial sum."""
    first, stop = share_of(lines, unit)
    table, active = table_of(lines, first), lanes_of(lines, first, stop)
    for number in range(lines.messages if first < stop else 0):
        sender, _, receiver, _ = message_of(table, number)
        deliver(group_of(buffer, unit, sender), group_of(buffer, unit, receiver), rows * width, active, combine)
    count(lines, first, stop, rows * width * bits_of(buffer))


@helper
def _part(bundle: int, number: int, source: View, size: int, turn: int, ring: int) -> tuple[View, Mask]:
    """The senders of one part of a bundle, lined up with their receivers, and those receivers' lanes."""
    panel, slot, lanes, receivers = message_of(bundle + 16, number)
    return beside(group_of(at(source, _turned(slot, turn, ring) * size), panel, 0), lanes), lanes_in(receivers)


@Kernel
def shift_along_x(
    unit: Unit,
    rows: int,
    lines: Lines,
    source: Slab,
    source_width: int,
    target: Slab,
    target_width: int,
    ring: int,
    bundles: int,
    total: int,
) -> None:
    """Copies along rows that all follow one table, given as the `total` rows of `Pattern.bundles`."""
    first, stop = share_of(lines, unit)
    pieces, elements = pieces_of(rows, source_width, target_width, min(source_width, target_width))
    turn = word(lines.turn, 0) % ring if ring else 0
    for piece in range(pieces):
        sources, targets = at(source, piece * source_width), at(target, piece * target_width)
        for number in range(total):
            bundle, size = bundles + (16 + 32 * BUNDLE_PARTS) * number, rows * source_width
            (a, from_a), (b, from_b) = (
                _part(bundle, 0, sources, size, turn, ring),
                _part(bundle, 1, sources, size, turn, ring),
            )
            (c, from_c), (d, from_d) = (
                _part(bundle, 2, sources, size, turn, ring),
                _part(bundle, 3, sources, size, turn, ring),
            )
            y = group_of(at(targets, _turned(word(bundle, 1), turn, ring) * rows * target_width), word(bundle, 0), 0)
            for row in range(first, stop):
                for i in range(elements):
                    value = select(from_a, load(group_of(a, 0, row), i), load(group_of(b, 0, row), i))
                    value = select(from_c, load(group_of(c, 0, row), i), value)
                    value = select(from_d, load(group_of(d, 0, row), i), value)
                    store_where(group_of(y, 0, row), i, from_a | from_b | from_c | from_d, value)
                    prefetch_below(group_of(y, 0, row), i, 1)
                    prefetch_below(group_of(a, 0, row), i, 1)
    count(lines, first, stop, pieces * elements * bits_of(source))


@Kernel
def reduce_along_x(
    unit: Unit, rows: int, lines: Lines, buffer: Slab, width: int, panels: int, each_run: int, combine: Known
) -> None:
    """Partial sums stay in flight, where a vector holds elements of one message. Only the roots store theirs.

    A run of cores has `each_run` messages, the last of them to its root.
    """
    first, stop = share_of(lines, unit)
    runs, length = runs_of(buffer, buffer, stop - first, rows * width)
    table, vectors = table_of(lines, first), 2 * _PAIRS_IN_FLIGHT
    flight = temporary(buffer, panels * LANES * vectors)
    for line in range(first, first + runs):
        for start in range(0, length, vectors * LANES):
            row, elements = at(group_of(buffer, 0, line), start), min(vectors * LANES, length - start)
            for panel in range(panels):
                for i in range(0, elements, 2 * LANES):
                    own = at(group_of(row, panel, 0), i)
                    transpose(own, at(flight, panel * LANES * vectors + (i >> LANE_BITS)), vectors)
            for number in range(lines.messages):
                sender, _, receiver, _ = message_of(table, number)
                # Each core's message fetches an eighth of its panel's next elements, so the memory is never idle.
                upcoming = at(group_of(row, sender >> LANE_BITS, 0), vectors * (LANES + (sender & LANES - 1)))
                prefetch_at(upcoming, 0)
                prefetch_at(upcoming, 2)
                x, y = at(flight, sender * vectors), at(flight, receiver * vectors)
                store(y, 0, combined(load_pair(y, 0), load_pair(x, 0), combine))
                if elements > 2 * LANES:
                    store(y, 2, combined(load_pair(y, 2), load_pair(x, 2), combine))
            for last in range(each_run - 1, lines.messages, each_run):
                root = message_of(table, last)[2]
                x, y = at(flight, root * vectors), group_of(row, root >> LANE_BITS, 0)
                for i in range(elements):
                    put(y, i, root & LANES - 1, get(x, (i >> 4 << 1) + (i & 1), i >> 1 & LANES - 1))
    count(lines, first, stop, rows * width * bits_of(buffer))


@Kernel
def merge(unit: Unit, rows: int, size: int, lines: Lines, records: Slab, cores: int, each_run: int) -> None:
    """Reduce `TopK` records. They stay in flight, where each lane is one token of one line, until they reach a root."""
    first, stop = share_of(lines, unit)
    total, k = len(range(first, stop, lines.step)) * rows, size // 2
    flight = temporary(records, cores * size)
    for start in range(0, total, LANES):
        used = min(LANES, total - start)
        for lane in range(used):
            line, token = first + (start + lane) // rows * lines.step, at(records, (start + lane) % rows * size)
            for core in range(cores):
                x, own = _core(token, lines, line, core)
                for i in range(size):
                    put(flight, core * size + i, lane, get(x, i, own))
        for number in range(lines.messages):
            sender, _, receiver, _ = message_of(lines.table, number)
            x, y = at(flight, sender * size), at(flight, receiver * size)
            for place in range(k):
                offer(y, k, lane_numbers() < used, load(x, place), load(x, place + k))
            if size > 2 * k:
                store(y, 2 * k, log_add_exp(load(y, 2 * k), load(x, 2 * k)))
        for lane in range(used):
            line, token = first + (start + lane) // rows * lines.step, at(records, (start + lane) % rows * size)
            for last in range(each_run - 1, lines.messages, each_run):
                root = message_of(lines.table, last)[2]
                y, own = _core(token, lines, line, root)
                for i in range(size):
                    put(y, i, own, get(flight, root * size + i, lane))
    count(lines, first, stop, rows * size * bits_of(records))
