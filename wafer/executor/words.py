"""The arguments of a kernel, as the words of an instruction."""

from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from waferscale.wafer.ir.memory import Tile
from waferscale.wafer.kernels.arithmetic.scaling import Matrix
from waferscale.wafer.kernels.dsl.views import DTYPES


class ViewWords(NamedTuple):
    """Where a buffer is on the host: its address, and the bytes to the next row's, panel's and thread's."""

    address: int
    row_bytes: int
    panel_bytes: int
    thread_bytes: int
    storage: int


class Moving(int):
    """A word that moves: from one pass of a bundle to the next, with its block's top row, or from round to round."""

    steps: tuple[int, int, int]

    def __new__(cls, start: int, in_bundle: int = 0, by_row: int = 0, by_round: int = 0) -> Self:
        word = super().__new__(cls, start)
        word.steps = in_bundle, by_row, by_round
        return word


class PassAddress(Moving):
    """An address in an array of which each pass needs its own copy."""

    array: NDArray[Any]

    def __new__(cls, array: NDArray[Any], offset: int = 0, by_round: int = 0) -> Self:
        address = super().__new__(cls, array.ctypes.data + offset, by_round=by_round)
        address.array = array
        return address


BLOCK_TOP, ROUNDS_AHEAD = Moving(0, by_row=1), Moving(0, by_round=1)


def view_of(array: NDArray[Any], dtype: str) -> ViewWords:
    """View an array whose first axes are panels and rows."""
    return ViewWords(array.ctypes.data, array.strides[1], array.strides[0], 0, DTYPES.index(dtype))


def matrix_of(tile: Tile) -> Matrix:
    groups, group = (tile.scales.width, tile.group) if tile.scales else (1, tile.inputs)
    if not tile.grid and not (groups - 1) * group < tile.inputs <= groups * group:
        raise ValueError(f"the scales of {tile.values.name} do not match its inputs")
    return Matrix(tile.outputs, tile.inputs, tile.inputs, 1, groups, group)
