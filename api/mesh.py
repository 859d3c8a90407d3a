"""`Mesh`: a mesh program written by hand, with the mapper's allocator and verifier and the real executor.

The verifier knows whether a buffer was written. This builder also follows on which cores, and whether they hold partial
sums, so that a forgotten multicast or reduce is refused at the line that needs it.
"""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from waferscale.api import summaries
from waferscale.api.describe import list_steps
from waferscale.api.mesh_results import (
    DIMENSION,
    Core,
    Floats,
    Holders,
    Mask,
    MeshMatrix,
    MeshResult,
    Vector,
    first,
    on_mesh,
    who_holds,
)
from waferscale.api.results import StageSummary
from waferscale.common.errors import InputError
from waferscale.common.files import PathLike
from waferscale.common.format import excerpt
from waferscale.common.names import choose
from waferscale.common.units import parse_count
from waferscale.mapper.lowering.allocate import in_a_row
from waferscale.mapper.lowering.verify import OverBudget, verify
from waferscale.wafer.analysis.timing import time_pass
from waferscale.wafer.analysis.traffic import Passes
from waferscale.wafer.hardware.file import load_hardware, override
from waferscale.wafer.ir.collectives import ALGORITHMS, root
from waferscale.wafer.ir.memory import BITS, Axis, Buffer, Even, Ints, Load, Sharding, Tile, cdiv
from waferscale.wafer.ir.operations import Activate, Add, Linear, Operation
from waferscale.wafer.ir.program import Group, Origin, Program, Region, Stage, Step, wavelets
from waferscale.wafer.ir.steps import Compute, Multicast, Reduce
from waferscale.wafer.ir.steps.collective import fastest_reduce

MAX_CORES = 2**18
DTYPES = ("fp32", "fp16", "bf16")
FUNCTIONS = ("relu", "gelu", "silu")
_OTHER: dict[Axis, Axis] = {"x": "y", "y": "x"}


@dataclass(frozen=True)
class _Whole:
    """The `Sharding` that gives every core all of a vector."""

    size: int
    axis: Axis = "x"

    def covered(self, cores: int) -> int:
        return self.size

    def indices(self, cores: int) -> Ints:
        return np.tile(np.arange(self.size), (cores, 1))


class Mesh:
    """A rectangle of cores, and a program for it. Each step is taken by every core, on its own SRAM.

    Place data with `matrix`, `vector`, or `allocate` and `put`; add steps with `matvec`, `add`, `activate`, `multicast`
    and `reduce`; then `run`. A mistake raises `InputError` and leaves the program as it was.
    """

    def __init__(self, width: int, height: int = 1, *, sram: str | int | None = None, hw: PathLike = "teach") -> None:
        self.width, self.height = parse_count(width, "The mesh's width"), parse_count(height, "The mesh's height")
        if self.width * self.height > MAX_CORES:
            raise InputError(f"A Mesh has at most {MAX_CORES:,} cores, and {self.width}x{self.height} is more.")
        self._hardware = override(load_hardware(hw), mesh=f"{self.width}x{self.height}", sram=sram)
        self._buffers: list[Buffer] = []
        self._loads: dict[Buffer, Load] = {}
        self._placed: dict[Buffer, Floats] = {}
        self._holders: dict[Vector, Holders] = {}
        self._steps: list[Step] = []

    @property
    def middle(self) -> Core:
        """Along each axis, where a reduction ends and a multicast starts."""
        return root(self.width), root(self.height)

    @property
    def free_bytes(self) -> int:
        """The SRAM that is left on each core."""
        return self._hardware.usable_bytes - sum(buffer.bytes for buffer in self._buffers)

    def matrix(self, name: str, values: ArrayLike, *, along: str = "x", dtype: str = "fp32") -> MeshMatrix:
        """Give every core a tile: the columns are cut along `along`, and the rows along the other axis."""
        numbers, axis, dtype = _numbers(name, values, 2), _axis(along), choose(dtype, DTYPES, "dtype")
        if dtype == "fp16" and np.abs(numbers).max() > np.finfo(np.float16).max:
            raise InputError(f"{name} has values too large for fp16: use dtype='bf16'.")
        rows, columns = self._cut(numbers.shape[0], _OTHER[axis]), self._cut(numbers.shape[1], axis)
        buffer = self._allocate(Buffer(name, 0, "weights", dtype, BITS[dtype], (1, rows.size, columns.size)))
        self._loads[buffer] = Load(Tile(buffer), ((name, rows),), columns)
        # Padding has the index -1, which picks the zeros that are added here.
        tiles = np.pad(numbers, (0, 1))[self._indices(rows)[..., :, None], self._indices(columns)[..., None, :]]
        self._placed[buffer] = tiles[:, :, None]
        return MeshMatrix(name, (numbers.shape[0], numbers.shape[1]), axis, buffer)

    def vector(self, name: str, values: ArrayLike, *, along: str = "x") -> Vector:
        """Cut a vector over the middle row of cores, or with along="y" over the middle column."""
        numbers, axis = _numbers(name, values, 1), _axis(along)
        vector, cut = self._vector(name, len(numbers), axis), self._cut(len(numbers), axis)
        self._write(vector, cut, np.pad(numbers, (0, 1))[self._indices(cut)], self._roots(_OTHER[axis]))
        return vector

    def allocate(self, name: str, length: int) -> Vector:
        """Room on every core for a whole vector of its own, not yet written."""
        return self._vector(name, parse_count(length, f"The length of {name}"), None)

    def put(self, vector: Vector, values: ArrayLike, core: Core | None = None) -> None:
        """Before the program starts, write an allocated vector on one core, or on all."""
        self._known(vector)
        numbers, cores = _numbers(vector.name, values, 1), np.full((self.height, self.width), core is None)
        if vector.along or len(numbers) != vector.length:
            raise InputError(
                f"put takes a vector from mesh.allocate, and all of its values. It got {len(numbers):,} values, and "
                f"{_layout(vector)}."
            )
        if any(vector._buffer in step.reads() for step in self._steps):
            raise InputError(f"The host writes before the program starts: put {vector.name} before a step uses it.")
        if core is not None:
            cores[on_mesh(core, self._hardware)[::-1]] = True
        self._write(vector, _Whole(vector.length), numbers, cores)

    def matvec(self, name: str, matrix: MeshMatrix, vector: Vector) -> Vector:
        """Each core multiplies its tile by its piece of the vector, which gives a partial sum of the product."""
        if not isinstance(matrix, MeshMatrix) or matrix._buffer not in self._loads:
            raise InputError("matvec takes a name, a matrix from this mesh's `matrix`, and then a vector.")
        holders, axis = self._known(vector), matrix.along
        if (vector.length, vector.along) != (matrix.shape[1], axis):
            raise InputError(
                f"{matrix.name} has {matrix.shape[1]:,} columns cut along {axis}, but {_layout(vector)}. "
                "Give both the same length and the same `along`."
            )
        holders.check_summed(vector, "multiply by it")
        if not holders.cores.all():
            raise InputError(
                f"Core {first(~holders.cores)} would read {vector.name} before anything writes it there. "
                f"Send it first: mesh.multicast({vector.name}, along={_OTHER[axis]!r})."
            )
        product = self._vector(name, matrix.shape[0], _OTHER[axis])
        operation = Linear(vector._buffer, Tile(matrix._buffer), None, product._buffer, axis)
        self._compute(f"{name} = {matrix.name} @ {vector.name}", "matvec", operation)
        self._holders[product] = Holders(holders.cores, axis if self._cores(axis) > 1 else None)
        return product

    def add(self, target: Vector, source: Vector) -> None:
        """target += source, on the cores that hold both."""
        ours, theirs = self._written(target), self._written(source)
        if (target.length, target.along) != (source.length, source.along):
            raise InputError(f"A core can only add pieces that match: {_layout(target)}, but {_layout(source)}.")
        if ours.partial != theirs.partial:
            ours.check_summed(target, f"add {source.name}")
            theirs.check_summed(source, f"add it to {target.name}")
        if not (both := ours.cores & theirs.cores).any():
            raise InputError(f"No core holds both {target.name} and {source.name}: multicast one of them first.")
        self._compute(f"{target.name} += {source.name}", "add", Add(source._buffer, target._buffer))
        self._holders[target] = replace(ours, cores=both)

    def activate(self, vector: Vector, function: str = "relu") -> None:
        """Apply relu, gelu or silu in place."""
        function = choose(function, FUNCTIONS, "The activation")
        self._written(vector).check_summed(vector, f"apply {function}")
        operation = Activate(vector._buffer, function, gated=False)
        self._compute(f"{vector.name} = {function}({vector.name})", "activate", operation)

    def multicast(self, vector: Vector, *, along: str) -> None:
        """In each row of cores (along="x") or column (along="y"), the middle core sends its piece to all the others."""
        axis, holders = self._communicating(vector, along, "multicast")
        holders.check_summed(vector, "multicast it")
        lines = self._lines(holders.cores, axis)
        if (missing := lines & self._roots(axis) & ~holders.cores).any():
            raise InputError(
                f"A multicast along {axis} starts at core {first(missing)}, which does not hold {vector.name}. "
                f"{who_holds(holders.cores)}"
            )
        origin, line = Origin(f"multicast {vector.name} along {axis}", "multicast"), Group(axis, self._cores(axis))
        self._steps.append(Multicast(origin=origin, stage=0, buffer=vector._buffer, group=line))
        self._holders[vector] = Holders(lines)

    def reduce(self, vector: Vector, *, along: str, algorithm: str | None = None) -> None:
        """Sum each row or column of cores into its middle one: by chain, tree, two-phase or star, or the fastest."""
        axis, holders = self._communicating(vector, along, "reduce")
        buffer, line, lines = vector._buffer, Group(axis, self._cores(axis)), self._lines(holders.cores, axis)
        if (missing := lines & ~holders.cores).any():
            raise InputError(
                f"A reduce along {axis} adds up {vector.name} from every core of a line, but core {first(missing)} "
                f"does not hold it. {who_holds(holders.cores)}"
            )
        if algorithm is None:
            algorithm = fastest_reduce(line.cores, wavelets(buffer.width, buffer.bits, self._hardware), self._hardware)
        algorithm = choose(algorithm, ALGORITHMS, "algorithm")
        origin = Origin(f"reduce {vector.name} along {axis}", "reduce")
        self._steps.append(Reduce(origin=origin, stage=0, buffer=buffer, group=line, algorithm=algorithm))
        self._holders[vector] = Holders(lines & self._roots(axis))

    def run(self) -> MeshResult:
        """Verify the program, and execute it from its start on cores that hold the data."""
        from waferscale.wafer.executor import Machine

        if not self._steps:
            raise InputError("The program has no steps yet: add a matvec, add, activate, multicast or reduce.")
        program, hardware = self._program(self._buffers), self._hardware
        verify(program)
        with Machine(program) as machine:
            machine.prepare(program)
            for buffer, values in self._placed.items():
                machine.poke(buffer, values)
            outcome = machine.run(program, ids=[0], sequences=[0], positions=[0])
            vectors = {each: (held, machine.peek(each._buffer)[:, :, 0]) for each, held in self._holders.items()}
        passes, time, stage = (Passes(program),), time_pass(program), program.stages[0]
        summary = StageSummary(
            **vars(summaries.rectangle(stage.name, stage.region)),
            weight_bytes=stage.bytes_of("weights"),
            cache_bytes=0,
            buffer_bytes=stage.bytes_of("buffers"),
            used_bytes=stage.end,
            busy_cycles=time.cycles,
        )
        return MeshResult(
            hardware=hardware.name,
            mesh=(self.width, self.height),
            sram_bytes=hardware.sram_bytes,
            code_reserve_bytes=hardware.code_reserve_bytes,
            stages=(summary,),
            traffic=summaries.executed(passes, 0, [outcome]),
            cycles=time.cycles,
            by_cause=time.by_cause,
            limit=summaries.limit(time.by_cause),
            program=list_steps(program, time),
            _hardware=hardware,
            _passes=passes,
            _vectors=vectors,
        )

    def _program(self, buffers: list[Buffer]) -> Program:
        """No two buffers share an address, so that each can be read when the program ends."""
        weights_first = sorted(buffers, key=lambda buffer: buffer.use != "weights")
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
        try:
            verify(self._program([*self._buffers, buffer]))
        except OverBudget:
            sram, code = self._hardware.sram_bytes, self._hardware.code_reserve_bytes
            raise InputError(
                f"{buffer.name} does not fit: it needs {buffer.bytes:,} B on each core, and {self.free_bytes:,} B are "
                f"free ({sram:,} B of SRAM, less {code:,} B of code and {sram - code - self.free_bytes:,} B of data). "
                "Cut it over more cores, or give them more SRAM."
            ) from None
        self._buffers.append(buffer)
        return buffer

    def _vector(self, name: str, length: int, along: Axis | None) -> Vector:
        size = self._cut(length, along).size if along else length
        vector = Vector(name, length, along, self._allocate(Buffer(name, 0, "buffers", "fp32", 32, (1, size))))
        self._holders[vector] = Holders(np.zeros((self.height, self.width), bool))
        return vector

    def _write(self, vector: Vector, cut: Sharding, values: Floats, cores: Mask) -> None:
        buffer = vector._buffer
        self._loads[buffer] = Load(Tile(buffer), ((vector.name, cut),))
        self._placed[buffer] = np.where(cores[..., None, None], values[..., None, :], self._placed.get(buffer, 0))
        self._holders[vector] = Holders(self._holders[vector].cores | cores)

    def _compute(self, name: str, operator: str, operation: Operation) -> None:
        self._steps.append(Compute(origin=Origin(name, operator), stage=0, operation=operation))

    def _known(self, vector: Vector) -> Holders:
        if not isinstance(vector, Vector) or vector not in self._holders:
            raise InputError(
                f"A step takes what this mesh's vector, allocate or matvec returned, not {excerpt(vector)}."
            )
        return self._holders[vector]

    def _written(self, vector: Vector) -> Holders:
        holders = self._known(vector)
        if not holders.cores.any():
            raise InputError(f"{vector.name} is read before anything writes it. Give it values with mesh.put.")
        return holders

    def _communicating(self, vector: Vector, along: str, verb: str) -> tuple[Axis, Holders]:
        axis, holders = _axis(along), self._written(vector)
        if axis == vector.along:
            raise InputError(
                f"Along {axis} the cores hold different pieces of {vector.name}, which a {verb} would mix up. "
                f"Use along={_OTHER[axis]!r}."
            )
        return axis, holders

    def _cores(self, axis: Axis) -> int:
        return self.width if axis == "x" else self.height

    def _cut(self, length: int, axis: Axis) -> Even:
        return Even(axis, 0, length, cdiv(length, self._cores(axis)))

    def _indices(self, cut: Sharding) -> Ints:
        """[y or 1, x or 1, place]."""
        return np.expand_dims(cut.indices(self._cores(cut.axis)), DIMENSION[_OTHER[cut.axis]])

    def _roots(self, axis: Axis) -> Mask:
        """The middle core of every line along an axis."""
        roots: Mask = np.indices((self.height, self.width))[DIMENSION[axis]] == root(self._cores(axis))
        return roots

    def _lines(self, cores: Mask, axis: Axis) -> Mask:
        """The whole of each line along an axis that has one of these cores."""
        return np.broadcast_to(cores.any(axis=DIMENSION[axis], keepdims=True), cores.shape)


def _axis(along: str) -> Axis:
    return cast(Axis, choose(along, ("x", "y"), "along"))


def _layout(vector: Vector) -> str:
    where = f"cut along {vector.along}" if vector.along else "whole on a core"
    return f"{vector.name} has {vector.length:,} values, {where}"


def _numbers(name: str, values: ArrayLike, dimensions: int) -> Floats:
    wanted = "a matrix (rows of numbers, all of one length)" if dimensions == 2 else "a vector (a list of numbers)"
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
