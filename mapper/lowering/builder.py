"""Emits one stage's buffers and steps. The lowering rules say what to emit.

Two layouts alternate, so a pair of matmuls needs no transpose. A hidden-wide vector is cut over the rows ("y") and an
operator's inner vector over the columns ("x"); a matrix is tiled by both, and takes one layout to the other. Along the
axis that it is not cut over, a vector is copied to every core, or in a distributed GEMM its tokens are sharded. A
matmul's sums arrive on the roots of that axis, which do whatever comes before the next matmul
and only then send out copies.

`rows` and `columns` are ints when lowering and arrays when pricing, so both run the same code and cannot disagree.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from waferscale.mapper.problem import MappingProblem, Shard
from waferscale.models.ops import Tensor
from waferscale.wafer.ir.memory import (
    BITS,
    Axis,
    Buffer,
    Even,
    Load,
    Sharding,
    Size,
    Tile,
    TokenSharding,
    Use,
    cdiv,
    least,
    most,
)
from waferscale.wafer.ir.operations import Matmul, Operation, Routing
from waferscale.wafer.ir.program import Context, Group, Origin, Step, wavelets
from waferscale.wafer.ir.steps import Compute, DistributedGemm, Multicast, Reduce
from waferscale.wafer.ir.steps.collective import FASTEST, Combine, fastest_reduce

_SCALE_TYPES = {32: "fp32", 16: "bf16", 8: "e8m0"}
_LARGE_TENSOR = 2**18
"""Elements. Anything smaller is only cut over the columns."""


@dataclass(frozen=True)
class Pass:
    """What a Program does: `tokens` at once, at positions below `span`, multiplied by one of `GEMM_ALGORITHMS`."""

    tokens: Size
    span: int
    product: str = "broadcast"


def _alone(group: Group) -> bool:
    return isinstance(group.cores, int) and group.cores == 1


class Builder:
    def __init__(self, problem: MappingProblem, stage: int, rows: Size, columns: Size, work: Pass) -> None:
        self.problem, self.stage, self.rows, self.columns, self.work = problem, stage, rows, columns, work
        self.context = Context(problem.hardware, work.tokens)
        self.resident: list[Buffer] = []
        self.activations: dict[str, Buffer] = {}
        self.tables: dict[str, Tile] = {}
        """Whole embedding tables, for a tied head to shard."""
        self.caches: dict[tuple[str, range], Buffer] = {}
        """The KV caches by the operator that fills them and its KV heads, for later layers to share."""
        self.loads: list[Load] = []
        self.steps: list[Step] = []
        self.scratch: list[Buffer] = []
        self.origin = Origin("", "")
        self._roots_of: Group | None = None
        self._loop: dict[str, Any] = {}
        self._lines = {"x": Group("x", columns), "y": Group("y", rows)}
        self.hidden = self.over_rows(problem.spec.hidden)

    def begin(self, shard: Shard, origin: Origin) -> None:
        self.shard, self.origin = shard, origin
        self.steps, self.scratch = [], []

    @property
    def shards_tokens(self) -> bool:
        return self.work.product != "broadcast"

    def along(self, axis: Axis) -> Group:
        return self._lines[axis]

    def over_rows(self, width: int) -> Even:
        return Even("y", 0, width, cdiv(width, self.rows))

    def over_columns(self, part: range) -> Even:
        return Even("x", part.start, part.stop, cdiv(len(part), self.columns))

    def vector(self, name: str, width: Size, copied: Group, dtype: str | None = None) -> Buffer:
        """Scratch for the current operator: `width` elements a token, copied or sharded along `copied`."""
        self.scratch.append(self._vector(f"{self.origin.name}.{name}", width, copied, dtype))
        return self.scratch[-1]

    def rows_of(self, name: str, slots: Size, width: Size, dtype: str | None = None) -> Buffer:
        """Scratch whose rows are not the pass's tokens."""
        return self.scratch_of(name, (slots, width), dtype)

    def scratch_of(self, name: str, shape: tuple[Size, ...], dtype: str | None = None) -> Buffer:
        self.scratch.append(self._buffer(f"{self.origin.name}.{name}", "buffers", dtype, shape))
        return self.scratch[-1]

    def activation(self, name: str) -> Buffer:
        if name not in self.activations:
            value = self.problem.spec.activations[name]
            if value.record:
                buffer = self._buffer(name, "buffers", "fp32", (self.work.tokens, value.width))
            else:
                dtype = "fp32" if value.exact else None
                buffer = self._vector(name, self.over_rows(value.width).size, self.along("x"), dtype)
            self.activations[name] = buffer
        return self.activations[name]

    def keep(self, name: str, use: Use, dtype: str | None, shape: tuple[Size, ...], bits: int = 0) -> Buffer:
        """A buffer that outlives the pass."""
        self.resident.append(self._buffer(f"{self.origin.name}.{name}", use, dtype, shape, bits))
        return self.resident[-1]

    def matrix(self, parts: Sequence[tuple[str, Sharding]], inputs: Sharding, experts: range | None = None) -> Tile:
        """One tile for the operator's matrices named in `parts`, which share their input."""
        return self._tile(parts, inputs, experts)

    def values(self, parts: Sequence[tuple[str, Sharding]]) -> Tile:
        """One tile for the operator's vectors named in `parts`."""
        return self._tile(parts, None, None)

    def bias(self, parts: Sequence[tuple[str, Sharding]], experts: range | None = None) -> Tile:
        """A matmul's biases, stored once: each core along the reduction adds a few of them to its partial sums."""
        op, axis = self.shard.op, self.along("y" if parts[0][1].axis == "x" else "x")
        total, stored = len(experts or [0]) * sum(sharding.size for _, sharding in parts), op.format_of(parts[0][0])
        across = Even(axis.axis, 0, total, cdiv(total, axis.cores))
        tile = Tile(self.keep("+".join(role for role, _ in parts), "weights", stored.name, (1, 1, across.size)))
        self.loads.append(Load(tile, self._named(parts, experts), None, experts, across=across))
        return tile

    def store(self, tensor: Tensor) -> None:
        """Give a home to parameters that no step reads."""
        width = tensor.shape[-1] if tensor.size >= _LARGE_TENSOR else 1
        parts = [(tensor.role, self.over_columns(range(tensor.size // width)))]
        self._tile(parts, self.over_rows(width), None)

    def constant(self, name: str, values: tuple[float, ...], sharding: Sharding) -> Tile:
        tile = Tile(self.keep(name, "weights", "fp32", (1, sharding.size, 1)))
        self.loads.append(Load(tile, ((f"{self.shard.op.name}.{name}", sharding),), constant=values))
        return tile

    def emit(self, step: type[Step], **fields: Any) -> None:
        self.steps.append(step(origin=self.origin, stage=self.stage, roots_of=self._roots_of, **self._loop, **fields))

    def compute(self, operation: Operation, **when: Any) -> None:
        self.emit(Compute, operation=operation, **when)

    @contextmanager
    def on_roots(self, group: Group) -> Iterator[None]:
        """The steps emitted within are for the roots of `group` alone. With sharded tokens, every core has its own."""
        self._roots_of = None if self.shards_tokens or _alone(group) else group
        yield
        self._roots_of = None

    @contextmanager
    def loop(self, name: str, turns: Size) -> Iterator[None]:
        """The steps emitted within run so many times, and their kernels know the turn."""
        self._loop = {"loop": f"{self.origin.name}.{name}", "times": turns}
        yield
        self._loop = {}

    def reduce(self, buffer: Buffer, group: Group, combine: Combine = "sum", **when: Any) -> None:
        if not _alone(group):
            per_hit = when["routing"] if when.get("per_hit") else None
            algorithm = self.problem.reduce or self._algorithm(buffer, group, per_hit)
            self.emit(Reduce, buffer=buffer, group=group, combine=combine, algorithm=algorithm, **when)

    def allreduce(self, buffer: Buffer, group: Group, combine: Combine = "sum", **when: Any) -> None:
        if not _alone(group):
            self.reduce(buffer, group, combine, **when)
            self.emit(Multicast, buffer=buffer, group=group, **when)

    def copy_out(self, buffer: Buffer, group: Group, front: Size | None = None, **when: Any) -> None:
        """From the roots of `group` to the cores that multiply it. Sharded tokens are there already."""
        if not (self.shards_tokens or _alone(group)):
            self.emit(Multicast, buffer=buffer, group=group, front=front, **when)

    def matmul(self, operation: Matmul, group: Group, read: Size, runs: Size = 1) -> None:
        """Run a kernel that reads `read` elements a token and makes partial sums, and add those up to the roots."""
        source, target = operation.source, operation.target
        if not (source.token_sharding and target.token_sharding):
            self.compute(operation)
            self.reduce(target, group)
            return
        block = source.token_sharding.block
        self.emit(
            DistributedGemm,
            operation=operation,
            algorithm=self.work.product,
            moving_source=self.rows_of("moving_source", source.tokens + block, read, source.dtype),
            moving_target=self.rows_of("moving_target", target.tokens + block, target.width, target.dtype),
            runs=runs,
        )

    def _algorithm(self, buffer: Buffer, group: Group, per_hit: Routing | None) -> str:
        if isinstance(self.rows, np.ndarray):
            return FASTEST
        rows = per_hit.balanced()[1] if per_hit else buffer.tokens
        hardware = self.problem.hardware
        return fastest_reduce(group.cores, wavelets(rows * buffer.width, buffer.bits, hardware), hardware)

    def _vector(self, name: str, width: Size, copied: Group, dtype: str | None) -> Buffer:
        if not self.shards_tokens:
            return self._buffer(name, "buffers", dtype, (self.work.tokens, width))
        blocks = most(self.rows, self.columns)
        sharding = TokenSharding(copied.axis, copied.cores, blocks, cdiv(self.work.tokens, blocks))
        dtype = dtype or self.problem.activation_dtype
        return Buffer(name, self.stage, "buffers", dtype, BITS[dtype], (sharding.slots, width), sharding)

    def _buffer(self, name: str, use: Use, dtype: str | None, shape: tuple[Size, ...], bits: int = 0) -> Buffer:
        dtype = dtype or self.problem.activation_dtype
        return Buffer(name, self.stage, use, dtype, bits or BITS[dtype], shape)

    def _tile(self, parts: Sequence[tuple[str, Sharding]], inputs: Sharding | None, experts: range | None) -> Tile:
        """Matrices that are fused into one tile are all stored in the widest of their types."""
        op, name = self.shard.op, "+".join(role for role, _ in parts)
        stored = max((op.format_of(role) for role, _ in parts), key=lambda each: each.bits)
        copies, outputs = len(experts) if experts else 1, sum(sharding.size for _, sharding in parts)
        width = inputs.size if inputs else 1
        tile = Tile(self.keep(name, "weights", stored.name, (copies, outputs, width), stored.bits))
        if stored.scale_bits:
            group = least(stored.group or width, width)
            bits = stored.scale_bits + stored.zero_bits
            scale_type = "fp8" if stored.name == "nvfp4" else _SCALE_TYPES[stored.scale_bits]
            dtype = f"{bits}-bit scale and zero" if stored.zero_bits else scale_type
            shape = copies, cdiv(outputs, stored.block), cdiv(width, group)
            tile = Tile(tile.values, self.keep(f"{name}.scales", "weights", dtype, shape, bits), group)
        self.loads.append(Load(tile, self._named(parts, experts), inputs, experts))
        return tile

    def _named(self, parts: Sequence[tuple[str, Sharding]], experts: range | None) -> tuple[tuple[str, Sharding], ...]:
        separator = ".{}." if experts else "."
        return tuple((self.shard.op.owner_of(role) + separator + role, sharding) for role, sharding in parts)
