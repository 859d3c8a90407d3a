"""The mesh and its routing, as tables. Core (x, y) has the number y * width + x, and y grows southwards."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.ir.routes import DIRECTIONS

EAST, WEST, SOUTH, NORTH, RAMP = range(5)
"""A router's ports: the four `DIRECTIONS`, and its core."""

X_FIRST = np.array([[WEST, WEST, WEST], [NORTH, RAMP, SOUTH], [EAST, EAST, EAST]], dtype=np.int8)
"""The port to leave by, indexed by [sign(dx) + 1, sign(dy) + 1] of the way still to go."""
Y_FIRST = np.array([[NORTH, WEST, SOUTH], [NORTH, RAMP, SOUTH], [NORTH, EAST, SOUTH]], dtype=np.int8)

ROUTINGS = {"xy": (X_FIRST,), "yx": (Y_FIRST,), "mixed": (X_FIRST, Y_FIRST)}
"""Each wavelet draws one table. `mixed` allows every turn on one color, so it can deadlock; the others cannot."""


@dataclass(frozen=True)
class LinkLoad:
    """The link that leaves core (x, y), and the wavelets that crossed it."""

    x: int
    y: int
    direction: str
    wavelets: int


@dataclass(frozen=True, eq=False)
class LinkLoads:
    wavelets: NDArray[np.int64]
    """[height, width, 4]: what left each core in each of `DIRECTIONS`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LinkLoads) and np.array_equal(self.wavelets, other.wavelets)

    @property
    def total(self) -> int:
        return int(self.wavelets.sum())

    @property
    def most(self) -> int:
        return int(self.wavelets.max())

    def busiest(self, count: int) -> list[LinkLoad]:
        """List up to `count` links in use, the busiest first."""
        flat = self.wavelets.ravel()
        order = np.argsort(-flat, kind="stable")[:count]
        return [self.link(number) for number in order.tolist() if flat[number]]

    def link(self, number: int) -> LinkLoad:
        """The link numbered 4 * core + direction."""
        y, x, direction = map(int, np.unravel_index(number, self.wavelets.shape))
        return LinkLoad(x, y, DIRECTIONS[direction], int(self.wavelets[y, x, direction]))


def strides(width: int) -> NDArray[np.int64]:
    """What a hop in each of `DIRECTIONS` adds to a core's number."""
    return np.array([1, -1, width, -width], dtype=np.int64)


def hops(source: NDArray[np.int64], destination: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    distance: NDArray[np.int64] = abs(source % width - destination % width)
    return distance + abs(source // width - destination // width)
