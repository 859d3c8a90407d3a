"""Messages from any core to any other, for a `Permute`. The kernel tallies what it delivers."""

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.compiler import Kernel, Unit
from waferscale.wafer.kernels.lines import LANE_BITS
from waferscale.wafer.kernels.views import Slab, bits_of, get, group_of, put, set_word, word


@Kernel
def permute(
    unit: Unit,
    source: Slab,
    target: Slab,
    elements: int,
    rows: int,
    columns: int,
    messages: int,
    tally: int,
    wavelet_bits: int,
) -> None:
    """Deliver the messages of one row. `rows` and `columns` are tables of pairs, and a unit is a pair of rows."""
    row, to_row = word(rows, 2 * unit), word(rows, 2 * unit + 1)
    for number in range(messages):
        column, to_column = word(columns, 2 * number), word(columns, 2 * number + 1)
        x, y = group_of(source, column >> LANE_BITS, row), group_of(target, to_column >> LANE_BITS, to_row)
        for i in range(elements):
            put(y, i, to_column & LANES - 1, get(x, i, column & LANES - 1))
    set_word(tally, unit, word(tally, unit) + -(-elements * bits_of(source) // wavelet_bits))
