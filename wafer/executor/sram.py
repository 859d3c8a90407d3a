"""The cores' SRAM in host memory.

A stage's columns form panels of eight, the last one padded. A panel's memory is all in one piece: with N cores in it,
the buffer a bytes past the code reserve takes the host bytes from a x N on, as [row][element][lane]. So the host holds
only what is in use, two buffers overlap on the host exactly when they overlap on a core, and panels never overlap.
"""

import errno
import shutil
import tempfile
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.wafer.ir.memory import BITS, Buffer, cdiv
from waferscale.wafer.ir.program import Program, Region, Stage
from waferscale.wafer.kernels import LANES

Bytes: TypeAlias = NDArray[np.uint8]
_CACHE_LINE_BYTES = 64


def panels(region: Region) -> int:
    return int(cdiv(region.columns, LANES))


def _in_use(program: Program, lasting: bool = False) -> list[int]:
    """For each stage, a core's bytes from the code reserve to the end of its last buffer, or last `lasting` one."""
    reserve = program.hardware.code_reserve_bytes
    return [
        max([reserve, *(at + b.bytes for b, at in stage.addresses.items() if b.use != "buffers" or not lasting)])
        - reserve
        for stage in program.stages
    ]


def _shapes(stages: Sequence[Stage], per_core: Sequence[int]) -> list[tuple[int, int]]:
    """Each stage's panels, and the bytes of one."""
    return [
        (panels(stage.region), cdiv(size * stage.region.rows * LANES, _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES)
        for stage, size in zip(stages, per_core, strict=True)
    ]


def host_bytes(programs: Sequence[Program]) -> int:
    """The SRAM that a `Machine` allocates to run these Programs of one mapping."""
    per_core = [max(sizes) for sizes in zip(*map(_in_use, programs), strict=True)]
    return sum(map(prod, _shapes(programs[0].stages, per_core)))


class HostSram:
    """Each stage has a lasting part, up to the end of its weights and cache, and a part above that grows on demand."""

    def __init__(self, program: Program, spill: Path | None) -> None:
        self._spill = spill
        self._boundaries = _in_use(program, lasting=True)
        self._lasting = self._allocate(_shapes(program.stages, self._boundaries))
        self._room = [0] * len(program.stages)
        self._transient = self._allocate(_shapes(program.stages, self._room))
        self._homes = _homes(program)
        self.regions = [stage.region for stage in program.stages]
        self.program = program
        self.admit(program)

    def admit(self, program: Program) -> bool:
        """Make room for a Program, and say whether that moved the transient buffers, whose contents are then lost."""
        same_stages = [stage.region for stage in program.stages] == self.regions
        if not (same_stages and _homes(program).items() <= self._homes.items()):
            raise ValueError("this Program is of another mapping: its stages, weights or cache lie elsewhere")
        used = _in_use(program)
        if max(used) > program.hardware.usable_bytes:
            raise ValueError(f"this Program needs {max(used):,} B of a core's {program.hardware.usable_bytes:,} B")
        room = [max(end - start, had) for end, start, had in zip(used, self._boundaries, self._room, strict=True)]
        moved = room != self._room
        if moved:
            self._room = [0] * len(room)
            self._transient = self._allocate(_shapes(program.stages, self._room))  # let go first, so they never add up
            self._transient, self._room = self._allocate(_shapes(program.stages, room)), room
        self.program = program
        return moved

    def of(self, buffer: Buffer) -> Bytes:
        """[panels, rows, bytes]: weights, cache, or any buffer of the Program at hand."""
        if buffer.bits != BITS.get(buffer.dtype):
            raise InputError(f"{buffer.name} is stored as {buffer.dtype}, which cannot be executed; choose a --dtype")
        stage, size = buffer.stage, buffer.bytes
        if buffer.use == "buffers":
            address = self.program.stages[stage].addresses[buffer]
        else:
            address, _ = self._homes[stage, buffer.name]
        address -= self.program.hardware.code_reserve_bytes
        part, boundary = self._lasting[stage], self._boundaries[stage]
        if address >= boundary:
            part, address = self._transient[stage], address - boundary
        elif address < 0 or address + size > boundary:
            raise ValueError(f"{buffer.name} overlaps the code, the weights or the cache")
        rows = self.regions[stage].rows
        return part[:, address * rows * LANES : (address + size) * rows * LANES].reshape(len(part), rows, size * LANES)

    def wipe(self, stage: int, row: int, column: int) -> None:
        panel, lane = divmod(column, LANES)
        for buffer in self.program.stages[stage].addresses:
            elements = self.of(buffer)[panel, row].reshape(-1, buffer.bits)
            if buffer.bits == 4:
                elements[:, lane // 2] &= 0x0F if lane % 2 else 0xF0
            else:
                elements.reshape(-1, LANES, buffer.bits // 8)[:, lane] = 0

    def _allocate(self, shapes: list[tuple[int, int]]) -> list[Bytes]:
        sizes = [prod(shape) for shape in shapes]
        total = sum(sizes) + 6 * _CACHE_LINE_BYTES  # to align, and for whole vectors to overhang at either end
        try:
            whole = _spilled(self._spill, total) if self._spill else np.zeros(total, np.uint8)
        except MemoryError:
            raise InputError(f"the host has no {total:,} B of memory for the SRAM; use --spill DIR") from None
        parts = np.split(whole[_CACHE_LINE_BYTES + -whole.ctypes.data % _CACHE_LINE_BYTES :], np.cumsum(sizes))
        return [part.reshape(shape) for part, shape in zip(parts[:-1], shapes, strict=True)]


def _homes(program: Program) -> dict[tuple[int, str], tuple[int, int]]:
    return {
        (buffer.stage, buffer.name): (address, buffer.bytes)
        for stage in program.stages
        for buffer, address in stage.addresses.items()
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
