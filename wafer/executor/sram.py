"""The cores' SRAM in host memory.

A stage's columns form panels of eight, the last one padded. A panel's memory is all in one piece: with N cores in it,
the buffer a bytes past the code reserve takes the host bytes from a x N on, as [row][element][lane]. So the host holds
only what is in use, two buffers overlap on the host exactly when they overlap on a core, and panels never overlap.

Where padding would take much memory, a stage's last panel is *packed*: its weights and cache have only real lanes.
What a core keeps in DRAM lies right after the weights and cache of its SRAM, in the same form.
"""

import copy
import errno
import math
import mmap
import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.wafer.ir.memory import BITS, Buffer, cdiv
from waferscale.wafer.ir.program import Program, Region
from waferscale.wafer.kernels import CACHE_LINE_BYTES, LANES

Bytes: TypeAlias = NDArray[np.uint8]
Shape: TypeAlias = tuple[int, int]
"""A number of panels, and the bytes of one."""
_SLIGHT_PADDING = 1.1
_THREADS_AREA_BYTES = 2**26
_MARGIN_BYTES = 12 * CACHE_LINE_BYTES
"""An allocation has this much more, to align it, and for whole vectors to overhang at either end."""


def panels(region: Region) -> int:
    return int(cdiv(region.columns, LANES))


@lru_cache(maxsize=256)
def panels_holding(columns: range) -> frozenset[int]:
    return frozenset(column // LANES for column in columns)


def _in_use(program: Program, only: Collection[Buffer] | None = None) -> list[int]:
    """For each stage, a core's bytes from the code reserve to the end of its last buffer, or the last of `only`."""
    reserve = program.hardware.code_reserve_bytes
    return [
        max([reserve, *(at + b.bytes for b, at in stage.addresses.items() if only is None or b in only)]) - reserve
        for stage in program.stages
    ]


def _shape(count: int, core_bytes: int, cores: int) -> Shape:
    return count, cdiv(core_bytes * cores, CACHE_LINE_BYTES) * CACHE_LINE_BYTES


class _Layout:
    """Each stage has a lasting part, up to the end of its weights and cache, and a transient part above that."""

    def __init__(self, program: Program, padding_bytes: float) -> None:
        self.regions = [stage.region for stage in program.stages]
        lasting = [[b for b in (*stage.addresses, *stage.dram) if b.use != "buffers"] for stage in program.stages]
        self.boundaries = _in_use(program, {b for buffers in lasting for b in buffers})
        self.sizes = [end + stage.dram_bytes() for end, stage in zip(self.boundaries, program.stages, strict=True)]
        self.packed: dict[int, int] = {}
        """These stages have so few lanes in the lasting part of their last panel."""
        sized = zip(self.regions, self.sizes, strict=True)
        if sum(-region.columns % LANES * region.rows * size for region, size in sized) > padding_bytes:
            for stage, region in enumerate(self.regions):
                lanes = region.columns % LANES
                lanes += lanes % 2 if any(b.bits == 4 for b in lasting[stage]) else 0  # An element is whole bytes.
                if lanes < LANES and panels(region) * LANES > _SLIGHT_PADDING * region.columns:
                    self.packed[stage] = lanes

    def lasting(self) -> list[Shape]:
        """List each stage's whole panels, and then each packed panel."""
        whole = [
            _shape(panels(region) - (stage in self.packed), self.sizes[stage], region.rows * LANES)
            for stage, region in enumerate(self.regions)
        ]
        return whole + [_shape(1, self.sizes[n], self.regions[n].rows * lanes) for n, lanes in self.packed.items()]

    def transient(self, ends: Iterable[int]) -> list[Shape]:
        return [
            _shape(panels(region), max(end - start, 0), region.rows * LANES)
            for region, start, end in zip(self.regions, self.boundaries, ends, strict=True)
        ]


def _in_turns(shapes: Sequence[Shape]) -> list[Shape]:
    """A pass is in at most two stages at a time, so the even stages' buffers take turns in one area, as do the odd."""
    return [(1, max(map(math.prod, shapes[parity::2]), default=0)) for parity in (0, 1)]


def _by_stage(areas: Sequence[Bytes], shapes: Sequence[Shape]) -> list[Bytes]:
    return [areas[stage % 2][0, : math.prod(shape)].reshape(shape) for stage, shape in enumerate(shapes)]


def host_bytes(programs: Sequence[Program], padding_bytes: float = math.inf) -> int:
    """The SRAM that a `Machine` allocates to run these Programs of one mapping."""
    layout = _Layout(programs[0], padding_bytes)
    ends = (max(sizes) for sizes in zip(*map(_in_use, programs), strict=True))
    return sum(map(math.prod, layout.lasting() + _in_turns(layout.transient(ends))))


class HostSram:
    """The weights and the cache stay where they are, and the room for other buffers grows on demand."""

    def __init__(self, program: Program, spill: Path | None, padding_bytes: float = math.inf) -> None:
        self._spill = spill
        self._layout = _Layout(program, padding_bytes)
        self.regions, self.packed = self._layout.regions, self._layout.packed
        self._lasting = self._allocate(self._layout.lasting())
        self._packed = dict(zip(self.packed, self._lasting[len(self.regions) :], strict=True))
        self._ends = [0] * len(self.regions)
        self._transient = self._allocate_transient(self._ends)
        self._homes = _homes(program)
        self.program = program
        self.admit(program)

    @cached_property
    def threads_area(self) -> Bytes:
        """This is room for the short-lived buffers of the panels at hand. Only the part in use takes memory."""
        area: Bytes = _aligned(np.zeros(_THREADS_AREA_BYTES + _MARGIN_BYTES, np.uint8))[:_THREADS_AREA_BYTES]
        return area

    def thread_bytes(self, parts: int) -> int:
        """Give the size of one of so many equal parts of that room."""
        return len(self.threads_area) // (parts * CACHE_LINE_BYTES) * CACHE_LINE_BYTES

    def admit(self, program: Program) -> bool:
        """Make room for a Program, and say whether that moved the transient buffers, whose contents are then lost."""
        same_stages = [stage.region for stage in program.stages] == self.regions
        if not (same_stages and _homes(program).items() <= self._homes.items()):
            raise ValueError("this Program is of another mapping: its stages, weights or cache lie elsewhere")
        used = _in_use(program)
        if max(used) > program.hardware.usable_bytes:
            raise ValueError(f"this Program needs {max(used):,} B of a core's {program.hardware.usable_bytes:,} B")
        ends = list(map(max, used, self._ends))
        moved = ends != self._ends
        if moved:
            self._ends = [0] * len(ends)
            self._transient = self._allocate_transient(self._ends)  # let go first, so they never add up
            self._transient, self._ends = self._allocate_transient(ends), ends
        self.program = program
        return moved

    def transient_bytes(self, buffers: Collection[Buffer]) -> int:
        """Give the size of an area for some transient buffers of the Program at hand."""
        return sum(map(math.prod, _in_turns(self._layout.transient(_in_use(self.program, buffers)))))

    def copies(self, buffers: Collection[Buffer], count: int) -> list[Self]:
        """Give the same SRAM several times, each with its own area for these buffers. The areas lie end to end.

        They are a mapping of small pages, of which only those that are touched take memory.
        """
        shapes = self._layout.transient(_in_use(self.program, buffers))
        areas, copies = self._allocate(_in_turns(shapes) * count, sparse=True), [copy.copy(self) for _ in range(count)]
        for number, each in enumerate(copies):
            each._transient = _by_stage(areas[2 * number : 2 * number + 2], shapes)
        return copies

    def in_panel(self, buffer: Buffer) -> range:
        """Find a transient buffer among the bytes of a panel's transient part."""
        start = self._address(buffer) - self._layout.boundaries[buffer.stage]
        cores = self.regions[buffer.stage].rows * LANES
        return range(start * cores, (start + buffer.bytes) * cores)

    def of(self, buffer: Buffer) -> Bytes:
        """[panels, rows, bytes]: weights, cache, or any buffer of the Program at hand. A packed panel is left out."""
        stage, address, boundary = buffer.stage, self._address(buffer), self._layout.boundaries[buffer.stage]
        if address < boundary or buffer.in_dram:
            return self._part(self._lasting[stage], buffer, address, LANES)
        return self._part(self._transient[stage], buffer, address - boundary, LANES)

    def packed_of(self, buffer: Buffer) -> Bytes | None:
        """[1, rows, bytes]: a buffer's part in its stage's packed panel, if it has one."""
        if buffer.use == "buffers" or buffer.stage not in self.packed:
            return None
        return self._part(self._packed[buffer.stage], buffer, self._address(buffer), self.packed[buffer.stage])

    def wipe(self, stage: int, row: int, column: int) -> None:
        panel, lane = divmod(column, LANES)
        for buffer in self.program.stages[stage].addresses:
            whole, packed = self.of(buffer), self.packed_of(buffer)
            if packed is not None and panel == len(whole):
                elements = packed[0, row].reshape(-1, self.packed[stage] * buffer.bits // 8)
            else:
                elements = whole[panel, row].reshape(-1, buffer.bits)
            if buffer.bits == 4:
                elements[:, lane // 2] &= 0x0F if lane % 2 else 0xF0
            else:
                elements[:, lane * buffer.bits // 8 : (lane + 1) * buffer.bits // 8] = 0

    def _address(self, buffer: Buffer) -> int:
        if buffer.bits != BITS.get(buffer.dtype):
            raise InputError(f"{buffer.name} is stored as {buffer.dtype}, which cannot be executed; choose a --dtype")
        if buffer.in_dram:
            return self._layout.boundaries[buffer.stage] + self._homes[buffer.stage, buffer.name][0]
        if buffer.use == "buffers":
            address = self.program.stages[buffer.stage].addresses[buffer]
        else:
            address, _ = self._homes[buffer.stage, buffer.name]
        address -= self.program.hardware.code_reserve_bytes
        if address < 0 or address < self._layout.boundaries[buffer.stage] < address + buffer.bytes:
            raise ValueError(f"{buffer.name} overlaps the code, the weights or the cache")
        return address

    def _part(self, area: Bytes, buffer: Buffer, address: int, lanes: int) -> Bytes:
        rows, size = self.regions[buffer.stage].rows, buffer.bytes
        return area[:, address * rows * lanes : (address + size) * rows * lanes].reshape(len(area), rows, size * lanes)

    def _allocate_transient(self, ends: Sequence[int]) -> list[Bytes]:
        shapes = self._layout.transient(ends)
        return _by_stage(self._allocate(_in_turns(shapes)), shapes)

    def _allocate(self, shapes: list[Shape], sparse: bool = False) -> list[Bytes]:
        sizes = [math.prod(shape) for shape in shapes]
        total = sum(sizes) + _MARGIN_BYTES
        try:
            if sparse:
                whole = np.frombuffer(mmap.mmap(-1, total), np.uint8)
            else:
                whole = _spilled(self._spill, total) if self._spill else np.zeros(total, np.uint8)
        except (MemoryError, OSError):
            raise InputError(f"the host has no {total:,} B of memory for the SRAM; use --spill DIR") from None
        parts = np.split(_aligned(whole), np.cumsum(sizes))
        return [part.reshape(shape) for part, shape in zip(parts[:-1], shapes, strict=True)]


def _aligned(whole: Bytes) -> Bytes:
    return whole[CACHE_LINE_BYTES + -whole.ctypes.data % CACHE_LINE_BYTES :]


def _homes(program: Program) -> dict[tuple[int, str], tuple[int, int]]:
    return {
        (buffer.stage, buffer.name): (address, buffer.bytes)
        for stage in program.stages
        for buffer, address in (*stage.addresses.items(), *stage.dram.items())
        if buffer.use != "buffers"
    }


def _spilled(folder: Path, size: int) -> Bytes:
    """The file has no name, so it goes when its mapping does, however the process ends."""
    try:
        if shutil.disk_usage(folder).free < size:  # a full disk under a mapped file would kill the process
            raise OSError(errno.ENOSPC, "not enough free space")
        with tempfile.TemporaryFile(dir=folder) as file:
            return np.asarray(np.memmap(file, np.uint8, "w+", shape=size))
    except OSError as error:
        raise InputError(
            f"cannot spill {size:,} B to {folder}: {error.strerror}; give --spill another folder"
        ) from None
