"""Collects kernel calls as the interpreter's instructions."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.sram import HostSram, panels, panels_holding
from waferscale.wafer.executor.words import PassAddress, ViewWords, view_of
from waferscale.wafer.ir.memory import Buffer, Ints, cdiv
from waferscale.wafer.ir.program import Group, Region
from waferscale.wafer.kernels import CACHE_LINE_BYTES, LANES
from waferscale.wafer.kernels.dsl.compiler import Kernel
from waferscale.wafer.kernels.dsl.views import ABSENT, DTYPES, Local
from waferscale.wafer.kernels.host.interpreter import (
    A_PANEL,
    A_UNIT,
    BACK,
    BLOCKS,
    BUSY,
    HEADER,
    IN_TURN,
    ITS_ROWS,
    ROUNDS,
    TASK,
    TOGETHER,
    UNITS,
    WORK,
    interpret,
)

Argument: TypeAlias = Buffer | tuple[int, ...] | int | float | None
Call: TypeAlias = tuple[Kernel, int, tuple[Argument, ...]]
"""A kernel, roughly the vector operations that it takes on a core, and its arguments."""


class Units(NamedTuple):
    """How an instruction's work divides. Neighbours in the code with the same `kind` of units form one task.

    The kind of a stage's panels is the stage's number.
    """

    total: int
    kind: object = None
    rows: range = range(1)
    """The rows of a panel that the kernel runs on."""
    only: frozenset[int] | None = None
    """The units that take part, if not all do."""


class Blocks(NamedTuple):
    """Blocks of so many rows: of one panel, in the order of their `tops`, or else of all the `panels`."""

    height: int
    tops: tuple[int, ...]
    panels: int
    bundle: int


@dataclass(eq=False)
class LiveRange:
    """The uses of a transient buffer, from one instruction that overwrites it all up to the next."""

    buffer: Buffer
    first_task: int
    carried: bool = False
    """Its values outlast one panel's turn in one task."""
    cores: int = 0
    """So many cores of its stage use it, to the nearest group."""
    views: list[int] = field(default_factory=list)
    """The words at which its views begin."""


class Instruction(NamedTuple):
    start: int
    task: int
    kernel: Kernel
    hot: bool


ALONE = Units(1)
BUNDLE = 8
"""So many passes of one token share a matmul."""
_NO_MOVES = np.zeros(1, np.int64)
_HOT_GROUPS = 200
"""A call on fewer groups than this is not worth compiling a kernel for its sizes."""


def cores_at_work(region: Region, roots_of: Group | None) -> int:
    """Count the cores of the groups that run a step."""
    rows = 1 if roots_of and roots_of.axis == "y" else region.rows
    across = len(panels_holding(roots_of.roots)) if roots_of and roots_of.axis == "x" else panels(region)
    return rows * LANES * across


class Assembler:
    """The instructions hold bare addresses, so they last only while the SRAM stays where it is."""

    def __init__(self, sram: HostSram, bundle: int = 1) -> None:
        self.sram, self.bundle = sram, bundle
        """So many passes take their turns instruction by instruction."""
        self.blocks: Blocks | None = None
        self.cores = 0
        """So many cores run the step at hand."""
        self._in_block: dict[Buffer, ViewWords] = {}
        self.words: list[int] = []
        self.hits = 0
        """While it is the address of a count of hits, new instructions depend on that count."""
        self.per_hit = False
        self.reused = False
        """Code that runs many times may have kernels compiled for its sizes."""
        self._turn = np.zeros(1, np.int64)
        self.turn = self._turn.ctypes.data
        """The address of the round of the loop that is running."""
        self._views: dict[Buffer | None, ViewWords] = {None: ViewWords(0, 0, 0, 0, DTYPES.index(ABSENT))}
        self._panels = [Units(panels(region), stage) for stage, region in enumerate(sram.regions)]
        self._tables: list[NDArray[Any]] = []
        self._taking_part: dict[tuple[int, frozenset[int]], int] = {}
        self.instructions: list[Instruction] = []
        self.live_ranges: list[LiveRange] = []
        self._live: dict[Buffer, LiveRange] = {}
        self._links: dict[int, NDArray[np.float32]] = {}
        self._links_turn = 0
        self._task = self._work = self._longest = self._busy = 0
        self._keeps_order = False
        self._kind: object = None

    def keep(self, table: Ints) -> int:
        """The address of a table, which lives as long as the instructions."""
        self._tables.append(np.ascontiguousarray(table, np.int64))
        return self._tables[-1].ctypes.data

    def view(self, buffer: Buffer | None) -> ViewWords:
        if buffer and buffer not in self._views:
            self._views[buffer] = view_of(self.sram.of(buffer), buffer.dtype)
        return self._views[buffer]

    def panels_of(self, stage: int) -> Units:
        return self._panels[stage]

    def is_hot(self, groups: int) -> bool:
        return self.reused and groups >= _HOT_GROUPS

    def on_cores(
        self, stage: int, kernel: Kernel, cost: int, *arguments: Argument, roots_of: Group | None = None
    ) -> None:
        """`cost` is roughly the vector operations on a group. A root's whole group runs, but only its lane counts."""
        total, rows, only = self._panels[stage].total, range(self.sram.regions[stage].rows), None
        if roots_of and roots_of.axis == "y":
            rows = range(roots_of.roots.start, roots_of.roots.stop)
        elif roots_of:
            only = panels_holding(roots_of.roots)
        work = (len(only) if only else total) * len(rows) * (cost + 8)
        self.emit(kernel, Units(total, stage, rows, only), work, *arguments)

    def links(self, values: int, number: int | None = None, rounds: int = 1) -> ViewWords:
        """A view of room for so many values in flight, in each of some `rounds` that run together.

        With no `number` two take turns, as one may be arriving.
        """
        if number is None:
            number = self._links_turn = -2 if self._links_turn == -1 else -1
        room = rounds * values + CACHE_LINE_BYTES // 4
        if number not in self._links or self._links[number].size < room:
            self._links[number] = np.zeros(cdiv(room, CACHE_LINE_BYTES) * CACHE_LINE_BYTES, np.float32)
        links = self._links[number]
        address = PassAddress(links, -links.ctypes.data % CACHE_LINE_BYTES, 4 * values if rounds > 1 else 0)
        return ViewWords(address, 0, 0, 0, DTYPES.index("fp32"))

    @contextmanager
    def in_blocks(self, stage: int, blocks: Blocks, views: dict[Buffer, ViewWords]) -> Iterator[None]:
        """Make one task of the instructions within, in which these views stand for their buffers."""
        start, rows = self.barrier(), self.sram.regions[stage].rows
        self._begin_task(stage)
        self.blocks, self._in_block = blocks, views
        yield
        table = blocks.height, blocks.panels, len(blocks.tops) or 1, *blocks.tops
        self.words[start + BLOCKS] = self.keep(np.array(table))
        self.words[start + UNITS] = cdiv(rows, blocks.height) if blocks.panels else self._panels[stage].total
        self.words[start + IN_TURN] = blocks.bundle
        self.words[start + BUSY] = 0 if self._keeps_order else self.words[start + UNITS]
        self.blocks, self._in_block = None, {}
        self.barrier()

    def emit(self, kernel: Kernel, units: Units, work: int, *arguments: Argument) -> None:
        if self.blocks:
            arguments = tuple(self._in_block.get(a, a) if isinstance(a, Buffer) else a for a in arguments)
        elif units.kind is None or units.kind != self._kind:
            self._begin_task(units.kind)
        buffers = [each for each in arguments if isinstance(each, Buffer)]
        for buffer in buffers:
            if buffer.use == "buffers":
                live = self.live_range(buffer)
                live.carried |= live.first_task != self._task or units.kind != buffer.stage or bool(self.blocks)
                live.cores = max(live.cores, self.cores)
        if any(buffer.use != "buffers" and buffer.stage in self.sram.packed for buffer in buffers):
            # The packed panel needs other machine code, so it gets an instruction of its own.
            taking_part, last = units.only or frozenset(range(units.total)), {units.total - 1}
            self._append(kernel, units._replace(only=taking_part - last), arguments)
            self._append(kernel, units._replace(only=taking_part & last), list(map(self._packed, arguments)))
        else:
            self._append(kernel, units, arguments)
        self.words[self._task + TASK] = len(self.words) - self._task
        self.words[self._task + WORK] += work
        self._work, self._longest = self._work + work, max(self._longest, len(self.words) - self._task)
        self._busy = max(self._busy, len(units.only or range(units.total)))
        self._keeps_order |= any(buffer.use == "cache" for buffer in buffers)
        self.words[self._task + BUSY] = 0 if self._keeps_order else self._busy

    def _begin_task(self, kind: object) -> None:
        self._task, self._kind, self._busy, self._keeps_order = len(self.words), kind, 0, False

    def _append(self, kernel: Kernel, units: Units, arguments: Sequence[Argument]) -> None:
        if units.only is not None and not units.only:
            return
        words: list[int] = []
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
            elif argument is None or isinstance(argument, Buffer):
                if argument and argument.use == "buffers":
                    self._live[argument].views.append(len(self.words) + HEADER + len(words))
                words += self.view(argument)
            elif isinstance(argument, tuple):
                words += argument
            elif isinstance(argument, float):
                words += struct.unpack("I", struct.pack("f", argument))
            else:
                words.append(int(argument))
        rows = HEADER + kernel.offsets["rows"] if self.per_hit and "rows" in kernel.offsets else 0
        hot = self.is_hot(units.total * len(units.rows)) and not rows
        self.instructions.append(Instruction(len(self.words), self._task, kernel, hot))
        where = units.rows.start, units.rows.stop, self._table_of(units.total, units.only) if units.only else 0
        scope = (
            A_UNIT
            if not (self.blocks and isinstance(units.kind, int))
            else ITS_ROWS
            if Local in kernel.hints.values()
            else A_PANEL
        )
        own = HEADER + len(words), kernel.address(words, hot), *where, self.hits, rows, scope, _NO_MOVES.ctypes.data, 0
        header = *own, 0, units.total, 0, 0, 0, 0, 1, 0, 1
        self.words += (*header, *words)

    def live_range(self, buffer: Buffer) -> LiveRange:
        if buffer not in self._live:
            self._live[buffer] = LiveRange(buffer, self._task)
            self.live_ranges.append(self._live[buffer])
        return self._live[buffer]

    def forget(self, buffer: Buffer) -> None:
        """Note that nothing reads what a buffer holds now, as the next instruction overwrites it."""
        self._live.pop(buffer, None)

    def barrier(self) -> int:
        """End the task at hand. Returns the word at which the next begins."""
        self._kind = None
        return len(self.words)

    def repeat(self, start: int, rounds: int, together: int = 1) -> None:
        """Make a loop of the instructions from the barrier at word `start` on.

        Its last task runs some rounds `together`, for all of which its other tasks run once.
        """
        self.words[self._task + TOGETHER] = together
        self.words[self._task + ROUNDS], self.words[self._task + BACK] = rounds, self._task - start
        for live in self._live.values():
            live.carried |= live.first_task >= start
        self.barrier()

    def run(self, code: Ints | None = None, start: int = 0, stop: int | None = None, passes: int = 1) -> None:
        """Run these instructions, or part of some code that was made from them."""
        code = np.array(self.words, np.int64) if code is None else code
        interpret(code, start, len(code) if stop is None else stop, self._turn, self._work, self._longest, passes)

    def _table_of(self, total: int, only: frozenset[int]) -> int:
        if (total, only) not in self._taking_part:
            self._taking_part[total, only] = self.keep(np.array([unit in only for unit in range(total)]))
        return self._taking_part[total, only]

    def _packed(self, argument: Argument) -> Argument:
        if not isinstance(argument, Buffer) or (part := self.sram.packed_of(argument)) is None:
            return argument
        view, missing = view_of(part, argument.dtype), LANES - self.sram.packed[argument.stage]
        return view._replace(panel_bytes=0, storage=view.storage + missing * len(DTYPES))
