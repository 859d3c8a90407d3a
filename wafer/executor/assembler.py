"""Collects kernel calls as the interpreter's instructions."""

import struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.sram import HostSram, panels
from waferscale.wafer.ir.memory import Buffer, Ints, Tile
from waferscale.wafer.ir.program import Group
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.compiler import Kernel
from waferscale.wafer.kernels.interpreter import BACK, HEADER, ROUNDS, TASK, WORK, interpret
from waferscale.wafer.kernels.tiles import Matrix
from waferscale.wafer.kernels.views import ABSENT, DTYPES

Argument: TypeAlias = Buffer | tuple[int, ...] | int | float | None
Call: TypeAlias = tuple[Kernel, int, tuple[Argument, ...]]
"""A kernel, roughly the vector operations that it takes on a core, and its arguments."""


class Units(NamedTuple):
    """How an instruction's work divides. Neighbours in the code with the same `kind` of units form one task."""

    total: int
    kind: object = None
    rows: range = range(1)
    """The rows of a panel that the kernel runs on."""
    only: int = 0
    """If not zero, the address of a table that says which units take part."""


ALONE = Units(1)


def view_of(array: NDArray[Any], dtype: str) -> tuple[int, ...]:
    """The words for an array whose first axes are panels and rows."""
    return array.ctypes.data, array.strides[1], array.strides[0], DTYPES.index(dtype)


def matrix_of(tile: Tile) -> Matrix:
    groups, group = (tile.scales.width, tile.group) if tile.scales else (1, tile.inputs)
    if not (groups - 1) * group < tile.inputs <= groups * group:
        raise ValueError(f"the scales of {tile.values.name} do not match its inputs")
    return Matrix(tile.outputs, tile.inputs, tile.inputs, 1, groups, group)


class Assembler:
    """The instructions hold bare addresses, so they last only while the SRAM stays where it is."""

    def __init__(self, sram: HostSram) -> None:
        self.sram = sram
        self.words: list[int] = []
        self.hits = 0
        """While it is the address of a count of hits, new instructions depend on that count."""
        self.per_hit = False
        self._turn = np.zeros(1, np.int64)
        self.turn = self._turn.ctypes.data
        """The address of the round of the loop that is running."""
        self._views: dict[Buffer | None, tuple[int, ...]] = {None: (0, 0, 0, DTYPES.index(ABSENT))}
        self._tables: list[NDArray[Any]] = []
        self._roots: dict[tuple[int, Group], int] = {}
        self._links = [np.zeros((1, 1, 0), np.float32)] * 2
        self._code = np.zeros(0, np.int64)
        self._task = 0
        self._kind: object = None

    def keep(self, table: Ints) -> int:
        """The address of a table, which lives as long as the instructions."""
        self._tables.append(np.ascontiguousarray(table, np.int64))
        return self._tables[-1].ctypes.data

    def panels_of(self, stage: int) -> Units:
        return Units(panels(self.sram.regions[stage]), ("strips", stage))

    def on_cores(
        self, stage: int, kernel: Kernel, cost: int, *arguments: Argument, roots_of: Group | None = None
    ) -> None:
        """`cost` is roughly the vector operations on a group. A root's whole group runs, but only its lane counts."""
        units = self.panels_of(stage)._replace(rows=range(self.sram.regions[stage].rows))
        working = units.total
        if roots_of and roots_of.axis == "y":
            units = units._replace(rows=range(roots_of.roots.start, roots_of.roots.stop))
        elif roots_of:
            if (stage, roots_of) not in self._roots:
                counts = np.bincount(np.array(roots_of.roots) // LANES, minlength=units.total)
                self._roots[stage, roots_of] = self.keep(counts)
            units, working = units._replace(only=self._roots[stage, roots_of]), min(working, roots_of.runs)
        self.emit(kernel, units, working * len(units.rows) * (cost + 8), *arguments)

    def links(self, values: int) -> tuple[int, ...]:
        """A view of room for so many values in flight. Two take turns, as one may still be arriving."""
        self._links.reverse()
        if self._links[0].size < values:
            self._links[0] = np.zeros((1, 1, values), np.float32)
            self._tables.append(self._links[0])
        return view_of(self._links[0], "fp32")

    def emit(self, kernel: Kernel, units: Units, work: int, *arguments: Argument) -> None:
        words: list[int] = []
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
            elif argument is None or isinstance(argument, Buffer):
                words += self._views.get(argument) or self._view(argument)
            elif isinstance(argument, tuple):
                words += argument
            elif isinstance(argument, float):
                words += struct.unpack("I", struct.pack("f", argument))
            else:
                words.append(int(argument))
        rows = HEADER + kernel.offsets["rows"] if self.per_hit and "rows" in kernel.offsets else 0
        if units.kind is None or units.kind != self._kind:
            self._task, self._kind = len(self.words), units.kind
        where = units.rows.start, units.rows.stop, units.only
        header = HEADER + len(words), kernel.address(words), *where, self.hits, rows, 0, units.total, 0, 0, 0
        self.words += (*header, *words)
        self.words[self._task + TASK] = len(self.words) - self._task
        self.words[self._task + WORK] += work

    def barrier(self) -> int:
        """End the task at hand. Returns the word at which the next begins."""
        self._kind = None
        return len(self.words)

    def repeat(self, start: int, rounds: int) -> None:
        """Make a loop of the instructions from the barrier at word `start` on."""
        self.words[self._task + ROUNDS], self.words[self._task + BACK] = rounds, self._task - start
        self.barrier()

    def run(self, start: int = 0, stop: int | None = None) -> None:
        if len(self._code) != len(self.words):
            self._code = np.array(self.words, np.int64)
        interpret(self._code, start, len(self._code) if stop is None else stop, self._turn)

    def _view(self, buffer: Buffer | None) -> tuple[int, ...]:
        assert buffer is not None
        self._views[buffer] = view_of(self.sram.of(buffer), buffer.dtype)
        return self._views[buffer]
