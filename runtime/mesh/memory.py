"""The data of a mesh program: what is allocated on every core, and what the host writes before the program starts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from waferscale.common.errors import InputError
from waferscale.common.files import PathLike
from waferscale.common.format import excerpt
from waferscale.common.names import choose
from waferscale.common.units import parse_count
from waferscale.mapper.lowering.allocate import in_a_row
from waferscale.runtime.mesh.data import (
    DIMENSION,
    OTHER,
    Core,
    Data,
    Floats,
    Holders,
    Mask,
    MeshArray,
    MeshMatrix,
    Vector,
    on_mesh,
)
from waferscale.wafer.hardware.file import load_hardware, override
from waferscale.wafer.ir.collectives import root
from waferscale.wafer.ir.memory import BITS, Axis, Buffer, Even, Ints, Load, Sharding, Tile, cdiv
from waferscale.wafer.ir.program import Program, Region, Stage, Step

MAX_CORES = 970_000
"""A mesh may have as many cores as a WSE-3 with its spares, or as its own hardware."""
MAX_DIMENSIONS = 16
DTYPES = ("fp32", "fp16", "bf16")


@dataclass(frozen=True)
class _Whole:
    """The `Sharding` that gives every core all of a vector."""

    size: int
    axis: Axis = "x"

    def covered(self, cores: int) -> int:
        return self.size

    def indices(self, cores: int) -> Ints:
        return np.tile(np.arange(self.size), (cores, 1))


class MeshMemory:
    def __init__(self, width: int, height: int = 1, *, sram: str | int | None = None, hw: PathLike = "teach") -> None:
        self.width, self.height = parse_count(width, "The mesh's width"), parse_count(height, "The mesh's height")
        hardware = load_hardware(hw)
        if self.width * self.height > (most := max(MAX_CORES, hardware.cores)):
            raise InputError(f"A Mesh has at most a wafer's {most:,} cores, and {self.width}x{self.height} is more.")
        self._hardware = override(hardware, mesh=f"{self.width}x{self.height}", sram=sram)
        self._buffers: list[Buffer] = []
        self._loads: dict[Buffer, Load] = {}
        self._placed: dict[Buffer, Floats] = {}
        self._holders: dict[Data, Holders] = {}
        self._constants: set[bytes] = set()
        self._steps: list[Step] = []
        self._everywhere = np.ones((self.height, self.width), bool)

    @property
    def middle(self) -> Core:
        """Along each axis, where a reduction ends and a multicast starts, unless another root is given."""
        return root(self.width), root(self.height)

    @property
    def free_bytes(self) -> int:
        """The SRAM that is left on each core."""
        return self._hardware.usable_bytes - sum(buffer.bytes for buffer in self._buffers)

    def array(self, name: str, shape: int | Sequence[int]) -> MeshArray:
        """Give every core an fp32 array of zeros."""
        sizes = tuple(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else (shape,)
        if not 0 < len(sizes) <= MAX_DIMENSIONS:
            raise InputError(f"The shape of {name} must have 1 to {MAX_DIMENSIONS} sizes. For one value, use (1,).")
        array = self._array(name, tuple(parse_count(str(size), f"The shape of {name}") for size in sizes), None)
        self._loads[array._buffer] = Load(Tile(array._buffer), ((name, _Whole(array._buffer.elements)),))
        return array

    def scatter(self, name: str, values: ArrayLike) -> MeshArray:
        """Give every core a block of a 2-D array: its rows go over y, and its columns over x. Zeros pad the last."""
        numbers = _numbers(name, values, 2)
        rows, columns = self._shard(numbers.shape[0], "y"), self._shard(numbers.shape[1], "x")
        array = self._array(name, (rows.size, columns.size), numbers.shape)
        self._place_blocks(array._buffer, numbers, rows, columns)
        return array

    def matrix(self, name: str, values: ArrayLike, *, along: str = "x", dtype: str = "fp32") -> MeshMatrix:
        """Give every core a tile for `matvec`: the columns are sharded along `along`, and the rows the other way."""
        numbers, axis, dtype = _numbers(name, values, 2), read_axis(along), choose(dtype, DTYPES, "dtype")
        if dtype == "fp16" and np.abs(numbers).max() > np.finfo(np.float16).max:
            raise InputError(f"{name} has values too large for fp16: use dtype='bf16'.")
        rows, columns = self._shard(numbers.shape[0], OTHER[axis]), self._shard(numbers.shape[1], axis)
        buffer = self._allocate(Buffer(name, 0, "weights", dtype, BITS[dtype], (1, rows.size, columns.size)))
        self._place_blocks(buffer, numbers, rows, columns)
        return MeshMatrix(name, (numbers.shape[0], numbers.shape[1]), axis, buffer)

    def vector(self, name: str, values: ArrayLike, *, along: str = "x") -> Vector:
        """Shard a vector over the middle row of cores, or with along="y" over the middle column."""
        numbers, axis = _numbers(name, values, 1), read_axis(along)
        vector, sharding = self._vector(name, len(numbers), axis), self._shard(len(numbers), axis)
        shards = np.pad(numbers, (0, 1))[self._indices(sharding)]
        self._write(vector, sharding, shards[..., None, :], self._line(OTHER[axis], root(self._cores(OTHER[axis]))))
        return vector

    def allocate(self, name: str, length: int) -> Vector:
        """Make room on every core for a whole vector of its own, not yet written."""
        return self._vector(name, parse_count(length, f"The length of {name}"), None)

    def put(self, vector: Data, values: ArrayLike, core: Core | None = None) -> None:
        """Before the program starts, write an array or an allocated vector on one core, or on all."""
        self._known(vector)
        numbers, buffer = _numbers(vector.name, values, len(vector.shape)), vector._buffer
        if vector.along or numbers.shape != vector.shape:
            raise InputError(
                "put takes an array, or a vector from mesh.allocate, and all of one core's values. "
                f"It got {' x '.join(f'{size:,}' for size in numbers.shape)} values, and {vector.layout}."
            )
        if any(buffer in (*step.reads(), *step.writes()) for step in self._steps):
            raise InputError(f"The host writes before the program starts: put {vector.name} before a step uses it.")
        cores = self._everywhere if core is None else self._only(core)
        self._write(vector, _Whole(buffer.elements), numbers.reshape(buffer.shape), cores)

    def _program(self) -> Program:
        """No two buffers share an address, so that each can be read when the program ends."""
        weights_first = sorted(self._buffers, key=lambda buffer: buffer.use != "weights")
        addresses, _ = in_a_row(weights_first, self._hardware.code_reserve_bytes)
        stage = Stage("program", Region(0, 0, 0, self.width, self.height), addresses)
        return Program(self._hardware, (stage,), tuple(self._loads.values()), tuple(self._steps), tokens=1, span=1)

    def _allocate(self, buffer: Buffer) -> Buffer:
        if not (isinstance(buffer.name, str) and buffer.name.isidentifier()):
            raise InputError(f"The first argument is a name such as 'x' or 'hidden_1', not {excerpt(buffer.name)}.")
        if any(other.name == buffer.name for other in self._buffers):
            raise InputError(
                f"This mesh already has data named {buffer.name}. Choose another name, or start a new Mesh."
            )
        self._reserve(buffer, buffer.name, "Cut it over more cores, or give them more SRAM.")
        return buffer

    def _keep_constants(self, kernel: str, constants: frozenset[bytes]) -> None:
        """Charge every core for the NumPy arrays that a kernel names, so that none gets round the budget."""
        if size := sum(map(len, constants - self._constants)):
            buffer = Buffer(f"constants of {kernel}", 0, "buffers", "int8", 8, (1, size))
            advice = "Every core gets a copy of it: use mesh.scatter to share it out."
            self._reserve(buffer, f"The NumPy data that the kernel {kernel} names", advice)
            self._constants |= constants

    def _reserve(self, buffer: Buffer, what: str, advice: str) -> None:
        sram, code, free = self._hardware.sram_bytes, self._hardware.code_reserve_bytes, self.free_bytes
        if buffer.bytes > free:
            raise InputError(
                f"{what} does not fit: it needs {buffer.bytes:,} B on each core, and {free:,} B are free "
                f"({sram:,} B of SRAM, less {code:,} B of code and {sram - code - free:,} B of data). {advice}"
            )
        self._buffers.append(buffer)

    def _array(self, name: str, shape: tuple[int, ...], whole: tuple[int, ...] | None) -> MeshArray:
        buffer = self._allocate(Buffer(name, 0, "buffers", "fp32", 32, (prod(shape[:-1]), shape[-1])))
        array = MeshArray(name, shape, whole, buffer)
        self._holders[array] = Holders(self._everywhere)
        return array

    def _vector(self, name: str, length: int, along: Axis | None) -> Vector:
        size = self._shard(length, along).size if along else length
        vector = Vector(name, length, along, self._allocate(Buffer(name, 0, "buffers", "fp32", 32, (1, size))))
        self._holders[vector] = Holders(~self._everywhere)
        return vector

    def _place_blocks(self, buffer: Buffer, numbers: Floats, rows: Even, columns: Even) -> None:
        self._loads[buffer] = Load(Tile(buffer), ((buffer.name, rows),), columns)
        # Padding has the index -1, which picks the zeros that are added here.
        blocks = np.pad(numbers, (0, 1))[self._indices(rows)[..., :, None], self._indices(columns)[..., None, :]]
        self._placed[buffer] = blocks.reshape(self.height, self.width, *buffer.shape)

    def _write(self, data: Data, sharding: Sharding, values: Floats, cores: Mask) -> None:
        buffer = data._buffer
        self._loads.setdefault(buffer, Load(Tile(buffer), ((data.name, sharding),)))
        if buffer not in self._placed:
            self._placed[buffer] = np.zeros((self.height, self.width, *buffer.shape), np.float32)
        placed = self._placed[buffer]
        placed[cores] = np.broadcast_to(values, placed.shape)[cores]
        self._holders[data] = Holders(self._holders[data].cores | cores)

    def _known(self, data: Data) -> Holders:
        if not isinstance(data, Data) or data not in self._holders:
            raise InputError(
                "A step takes what this mesh's vector, array, scatter, allocate or matvec returned, "
                f"not {excerpt(data)}."
            )
        return self._holders[data]

    def _cores(self, axis: Axis) -> int:
        return self.width if axis == "x" else self.height

    def _shard(self, length: int, axis: Axis) -> Even:
        return Even(axis, 0, length, cdiv(length, self._cores(axis)))

    def _indices(self, sharding: Sharding) -> Ints:
        """Give each core's indices as [y or 1, x or 1, place]."""
        return np.expand_dims(sharding.indices(self._cores(sharding.axis)), DIMENSION[OTHER[sharding.axis]])

    def _line(self, axis: Axis, place: int) -> Mask:
        """Mark the cores whose coordinate along an axis is `place`."""
        marked = np.arange(self._cores(axis)) == place
        return np.broadcast_to(np.expand_dims(marked, DIMENSION[OTHER[axis]]), self._everywhere.shape)

    def _only(self, core: Core) -> Mask:
        x, y = on_mesh(core, self._hardware)
        return self._line("x", x) & self._line("y", y)


def read_axis(along: str) -> Axis:
    return cast(Axis, choose(along, ("x", "y"), "along"))


def _numbers(name: str, values: ArrayLike, dimensions: int) -> Floats:
    kinds = {1: "a vector (a list of numbers)", 2: "a matrix (rows of numbers, all of one length)"}
    wanted = kinds.get(dimensions, f"an array of numbers with {dimensions} dimensions")
    try:
        with np.errstate(over="ignore"):
            numbers = np.asarray(values).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{excerpt(name)} must be {wanted}.") from None
    if numbers.ndim != dimensions or not numbers.size:
        raise InputError(f"{excerpt(name)} must be {wanted}, but its shape is {numbers.shape}.")
    if not np.isfinite(numbers).all():
        raise InputError(f"{excerpt(name)} has a value that is NaN, infinite or too large for fp32.")
    return numbers
