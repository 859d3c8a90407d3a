"""Each wafer is divided into strips, which the stages fill one after another, as if they were laid end to end.

That turns packing rectangles into adding up lengths, and keeps each stage beside the next.
"""

import math
from dataclasses import dataclass
from itertools import groupby

from waferscale.mapper.problem import MappingProblem
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.memory import Size

NEVER = 2**40
"""The length of what does not fit."""
_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24)


@dataclass(frozen=True)
class Slot:
    """Clusters `start` to `stop` as a stage: a candidate stage of kind `kind`, `length` cores along its strip."""

    start: int
    stop: int
    kind: int
    length: int
    slowest: float = math.inf
    """Its shape must keep its load within this."""


@dataclass(frozen=True)
class Strip:
    wafer: int
    vertical: bool
    """It runs along the mesh's Y."""
    width: int
    slots: tuple[Slot, ...]


Layout = list[Strip]


@dataclass(frozen=True)
class EqualStrips:
    vertical: bool
    count: int
    width: int
    length: int

    @property
    def wafer_length(self) -> int:
        return self.count * self.length

    def fill(self, slots: list[Slot]) -> Layout:
        numbers, position = {}, 0
        for slot in slots:
            position = advance(position, slot.length, self.length)
            numbers[slot] = (position - 1) // self.length
        strips = groupby(slots, key=numbers.__getitem__)
        return [Strip(number // self.count, self.vertical, self.width, tuple(strip)) for number, strip in strips]


def sides(hardware: Hardware, vertical: bool) -> tuple[int, int]:
    """The mesh's size across the strips and along them."""
    return (hardware.width, hardware.height) if vertical else (hardware.height, hardware.width)


def equal_strips(problem: MappingProblem) -> list[EqualStrips]:
    """The ways to divide a wafer evenly, the widest first."""
    choices = {}
    for vertical in (True, False):
        across, along = sides(problem.hardware, vertical)
        region = [across // problem.region[not vertical]] if problem.region else []
        for count in (*_COUNTS, *region):
            if 0 < count <= across:
                width = across // count
                choices[vertical, width] = EqualStrips(vertical, across // width, width, along)
    return sorted(choices.values(), key=lambda strips: strips.count)


def advance(position: Size, length: Size, strip_length: Size) -> Size:
    """Give the position along the strips after a stage, which starts the next strip if it does not fit this one."""
    left = -position % strip_length
    return position + length + left * (length > left)
