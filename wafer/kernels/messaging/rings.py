"""A distributed GEMM's rings, followed a block of tokens at a time in place of a round at a time.

On its way round, a block is sent once by every core, so it takes each message of a shift once. These kernels follow the
table of the alignment, which says where on each line the block of the loop's turn starts and ends.
"""

from typing import NamedTuple

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.dsl.compiler import Kernel, Unit, helper
from waferscale.wafer.kernels.dsl.simd import equal, lane_numbers, pair_of, select, splat
from waferscale.wafer.kernels.dsl.vectors import Vec
from waferscale.wafer.kernels.dsl.views import (
    Slab,
    View,
    at,
    get,
    group_of,
    load_pair,
    put,
    store,
    temporary,
    transpose,
    word,
)
from waferscale.wafer.kernels.messaging.lines import LANE_BITS, Lines, core_of, count, message_of, share_of, table_of
from waferscale.wafer.kernels.messaging.reductions import ROW_ELEMENTS, store_on_root

_CHUNKS = 3
"""`_add_round` keeps so many sums going."""


class Ring(NamedTuple):
    """`order` is the address of a run's cores in the order of the ring, twice, and then of each one's place in it."""

    order: int
    cores: int
    blocks: int
    ahead: int
    """The block at hand is so many after that of the loop's turn."""


@helper
def _place_of(ring: Ring, core: int) -> int:
    return word(ring.order, 2 * ring.cores + core)


@Kernel
def launch_blocks(
    unit: Unit, elements: int, lines: Lines, blocks: int, rounds: int, source: Slab, links: Slab, apart: int
) -> None:
    """Put each line's blocks of some rounds on the links, so many values `apart`, where a multicast would have them."""
    (first, stop), turn = share_of(lines, unit), word(lines.turn, 0)
    for line in range(first, stop):
        for ahead in range(min(rounds, blocks - turn)):
            for run, number in enumerate(range(turn + ahead, lines.messages, blocks)):
                _, _, core, slot = message_of(table_of(lines, line), number)
                x, lane = core_of(at(source, slot * elements), lines, line, core)
                start = (line & -LANES) * elements + (line & LANES - 1)
                start, step = (start, LANES) if lines.along_y else ((run * lines.stop + line) * elements, 1)
                for i in range(elements):
                    put(links, 0, ahead * apart + start + i * step, get(x, i, lane))


@Kernel
def sum_round_columns(unit: Unit, elements: int, lines: Lines, ring: Ring, partial: Slab, target: Slab) -> None:
    """Each column's sum starts at another row. So the rows pass twice, and a column adds each at one of the two."""
    first, stop = share_of(lines, unit)
    turn, starts, earliest, latest = word(lines.turn, 0) + ring.ahead, splat(0.0), ring.cores, 0
    for line in range(first, stop):
        place = _place_of(ring, message_of(table_of(lines, line), turn)[0])
        starts = select(equal(lane_numbers(), line & LANES - 1), place, starts)
        earliest, latest = min(earliest, place), max(latest, place)
    totals = temporary(partial, elements + 8)
    for i in range(0, elements if first < stop else 0, 8):
        zero: Vec = pair_of(0.0, 0.0)
        a = b = c = d = zero
        passed = zero + earliest - starts
        for place in range(earliest, latest + ring.cores):
            x = at(group_of(partial, unit, word(ring.order, place)), i)
            adds, passed = (passed >= 0.0) & (passed < ring.cores), passed + 1.0
            a, b = select(adds, a + load_pair(x, 0), a), select(adds, b + load_pair(x, 2), b)
            c, d = select(adds, c + load_pair(x, 4), c), select(adds, d + load_pair(x, 6), d)
        store(totals, i, a)
        store(totals, i + 2, b)
        store(totals, i + 4, c)
        store(totals, i + 6, d)
    for line in range(first, stop):
        core, slot, _, _ = message_of(table_of(lines, line), turn)
        y, lane = core_of(at(target, slot * elements), lines, line, core)
        for i in range(elements):
            put(y, i, lane, get(totals, i, lane))
    count(lines, first, stop, 32 * elements)


@helper
def _add_round(flight: View, apart: int, chunks: int, ring: Ring, place: int) -> None:
    """Add a run's pairs up from a place on, into the first. Chunks go together, as each add waits for the last."""
    second, third = at(flight, min(chunks - 1, 1) * apart), at(flight, (chunks - 1) * apart)
    zero: Vec = pair_of(0.0, 0.0)
    a = b = c = zero
    for step in range(place, place + ring.cores):
        core = 2 * word(ring.order, step)
        a, b, c = a + load_pair(flight, core), b + load_pair(second, core), c + load_pair(third, core)
    store(flight, 0, a)
    store(second, 0, b)
    store(third, 0, c)


@Kernel
def sum_round_rows(unit: Unit, elements: int, lines: Lines, ring: Ring, partial: Slab, target: Slab) -> None:
    first, stop = share_of(lines, unit)
    panels = (lines.messages // ring.blocks * ring.cores + LANES - 1) >> LANE_BITS
    chunk = panels * ROW_ELEMENTS
    flight = temporary(partial, _CHUNKS * chunk)
    for line in range(first, stop):
        for start in range(0, elements, _CHUNKS * ROW_ELEMENTS):
            chunks = min(_CHUNKS, -((start - elements) // ROW_ELEMENTS))
            for panel in range(panels):
                for n in range(chunks):
                    x = at(group_of(partial, panel, line), start + n * ROW_ELEMENTS)
                    transpose(x, at(flight, n * chunk + panel * ROW_ELEMENTS))
            for run, number in enumerate(range(word(lines.turn, 0) + ring.ahead, lines.messages, ring.blocks)):
                core, slot, _, _ = message_of(table_of(lines, line), number)
                own = at(flight, 2 * run * ring.cores)
                _add_round(own, chunk, chunks, ring, _place_of(ring, core - run * ring.cores))
                for n in range(chunks):
                    done = start + n * ROW_ELEMENTS
                    y = at(group_of(target, 0, line), slot * elements + done)
                    store_on_root(at(own, n * chunk), y, core, elements - done)
    count(lines, first, stop, 32 * elements)
