"""The bytes and cycles of a shard of an operator on every candidate shape, from its lowering rule."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.mapper.lowering.builder import Builder, Pass
from waferscale.mapper.lowering.rules import RULES, build
from waferscale.mapper.partition.coarsen import Cluster
from waferscale.mapper.partition.strips import equal_strips, sides
from waferscale.mapper.problem import MappingProblem, Shard
from waferscale.wafer.ir.cost import link_latency_cycles, message_cost
from waferscale.wafer.ir.memory import Buffer, Ints, fewest_cores, most
from waferscale.wafer.ir.program import Region
from waferscale.wafer.ir.steps import DistributedGemm

Grid: TypeAlias = NDArray[Any]
"""[rows, columns] of the candidate shapes."""

_EVERY_SIDE = 32
_SIDE_RATIO = 1.05
"""Past `_EVERY_SIDE`, candidate sides are this far apart."""


class ShardCost:
    """What one core needs for a shard, on each shape. It is timed on the first builder's pass, and has room for all."""

    def __init__(self, builders: Sequence[Builder], shape: tuple[int, int]) -> None:
        self.builder, self._zeros = builders[0], np.zeros(shape, np.int64)
        self.resident_bytes = self._total(self.builder.resident)
        self.scratch_bytes: Grid = np.max([self._scratch(b) for b in builders], axis=0)

    @cached_property
    def cycles(self) -> Grid:
        """The cycles for which the cores are busy."""
        b = self.builder
        return sum((step.cost(b.context).busy_cycles for step in b.steps), self._zeros + 0.0)

    def _scratch(self, b: Builder) -> Grid:
        """All of an operator's scratch at once, except that distributed GEMMs take turns with their moving buffers."""
        moving = [self._total(step.writes()[1:]) for step in b.steps if isinstance(step, DistributedGemm)]
        return np.asarray(self._total(b.scratch) - sum(moving) + np.max([self._zeros, *moving], axis=0))

    def _total(self, buffers: Iterable[Buffer]) -> Grid:
        return sum((buffer.bytes for buffer in buffers), self._zeros)


class CostTable:
    def __init__(self, problem: MappingProblem, span: int | None = None) -> None:
        self.problem, span = problem, span or problem.context
        self.passes = [
            Pass(tokens, span) for tokens in sorted({min(problem.microbatch, problem.batch), problem.microbatch})
        ]
        if problem.product not in (None, "broadcast") and problem.can_shard_tokens:
            self.passes.append(
                Pass(1, span, str(problem.product))
            )  # One token pads out to a block of one on every core.
        self.rows, self.columns = _candidate_sides(problem)
        self.shape = len(self.rows), len(self.columns)
        self.cores: Grid = np.outer(self.rows, self.columns)
        self._known: dict[object, ShardCost] = {}
        self._room: dict[frozenset[str], Grid] = {}

    def of(self, shard: Shard) -> ShardCost:
        kind = shard.kind
        if kind not in self._known:
            builders = [b for b in self._builders() if not (b.shards_tokens and shard.op.output().record)]
            for b in builders:
                build(b, shard)
            self._known[kind] = ShardCost(builders, self.shape)
        return self._known[kind]

    def room_bytes(self, clusters: Iterable[Cluster]) -> Grid:
        """What a core has left once the activations of these clusters have their places."""
        names = frozenset().union(*(cluster.activations for cluster in clusters))
        if names not in self._room:
            taken = reduce(most, (sum(b.activation(name).bytes for name in names) for b in self._builders()))
            self._room[names] = np.broadcast_to(self.problem.hardware.usable_bytes - taken, self.shape)
        return self._room[names]

    @cached_property
    def shared_table_bytes(self) -> Grid | int:
        """What a stage saves by holding both a tied head and its embedding."""
        ops = self.problem.spec.ops
        if ops[-1].owner == ops[-1].name:
            return 0
        table = self.of(Shard.whole(len(ops) - 1, ops[-1])).builder.loads[-1].tile
        return np.asarray(sum(buffer.bytes for buffer in table.buffers))

    @cached_property
    def transfer_cycles(self) -> Grid:
        """The cost of passing the residual to a neighbour of the same shape, before the real one is known."""
        b, hardware = self._builders()[0], self.problem.hardware
        length = b.activation("x").bytes / hardware.wavelet_bytes
        hops = self.columns + self.columns // 2 * ("x" in self.problem.kept_on_roots)
        return np.asarray(message_cost(hops, length, length, hardware.reduce_cycles, hardware).cycles)

    def cycles(self, shard: Shard, region: Region) -> float:
        """Look up a shard's cycles on one of the candidate shapes."""
        return float(
            self.of(shard).cycles[self.rows.searchsorted(region.rows), self.columns.searchsorted(region.columns)]
        )

    def exactly(self, width: int, height: int) -> Grid:
        """The shapes that are this rectangle, either way round."""
        rows, columns = self.rows[:, None], self.columns
        return np.asarray(((rows == height) & (columns == width)) | ((rows == width) & (columns == height)))

    @cached_property
    def on_mesh(self) -> Grid:
        rows, columns, (width, height) = self.rows[:, None], self.columns, sides(self.problem.hardware, vertical=True)
        return np.asarray(((rows <= height) & (columns <= width)) | ((rows <= width) & (columns <= height)))

    def _builders(self) -> list[Builder]:
        return [Builder(self.problem, 0, self.rows[:, None], self.columns[None, :], work) for work in self.passes]


def least_cycles(problem: MappingProblem, span: int) -> float:
    """A lower bound on a token: each operator on its own best shape, with endless SRAM and free transfers."""
    table = CostTable(replace(problem, microbatch=1, product=None), span)
    best: dict[ShardCost, float] = {}
    total = link_latency_cycles(problem.hardware)  # Round through the host.
    for index, op in enumerate(problem.spec.ops):
        cost = table.of(Shard.whole(index, op))
        if cost not in best:
            best[cost] = float(cost.cycles[table.on_mesh].min())
        total += best[cost]
    return total


def _candidate_sides(problem: MappingProblem) -> tuple[Ints, Ints]:
    """Candidate row and column counts: a geometric series, the strips' widths, and the sides that pad least."""
    longest = max(problem.hardware.width, problem.hardware.height)
    steps = int(np.log(max(longest / _EVERY_SIDE, 1)) / np.log(_SIDE_RATIO)) + 1
    series = np.concatenate(
        [np.arange(1, _EVERY_SIDE + 1), np.geomspace(_EVERY_SIDE, max(longest, _EVERY_SIDE), steps + 1)]
    )
    common = [*(strips.width for strips in equal_strips(problem)), *(problem.region or ())]
    spaced = np.union1d(np.rint(series).astype(np.int64), common)

    coarse = np.union1d(spaced[spaced <= _EVERY_SIDE], [*spaced[::2], *common])
    rows = np.union1d(fewest_cores(problem.spec.hidden, spaced), coarse)
    columns = reduce(np.union1d, (RULES[type(op)].columns(op, spaced) for op in set(problem.spec.ops)), spaced)
    return rows[rows <= longest], columns[columns <= longest]
