"""A model cut to a layout: what the fullest GPU of each stage holds and runs.

A shard is itself an operator, only narrower, so its sizes are counted as any model's are.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from waferscale.models.ops import Op, WeightFormat
from waferscale.models.spec import ModelSpec
from waferscale.planner.gpu.layout import Layout


@dataclass(frozen=True, eq=False)
class GpuShard:
    """One GPU's part of an operator, with the sizes that every pass needs."""

    op: Op
    weight_bytes: int
    macs: float
    """These are the multiply-adds with the weights for one token, on average if it is routed."""
    stored: WeightFormat
    stateful: bool
    routing: tuple[int, int] | None
    """This is how many experts the GPU holds, and how many of the whole layer's a token chooses."""


Shards = tuple[tuple[GpuShard, int], ...]
"""Each distinct shard comes with the number of times that it occurs."""


@dataclass(frozen=True)
class PipelineStage:
    stateful: Shards
    weight_bytes: int


@dataclass(frozen=True)
class Split:
    layout: Layout
    hidden: int
    shards: Shards
    """A token meets these on its way through all the stages."""
    stages: tuple[PipelineStage, ...]
    """Stages that are alike are listed once."""
    longest_share: float
    """The longest stage has this share of the layers."""
    kernels: int
    """This counts the kernels of a pass, with one for each allreduce and each all-to-all."""
    operators: int
    """This counts the operators of the layers, less the norms."""
    allreduces: int


class Splitter:
    """Cuts one model to any layout, and remembers the pieces."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._counts = spec, Counter(spec.ops)
        self.ops = tuple(self._counts)
        index = {op: place for place, op in enumerate(self.ops)}
        self._order = [index[op] for op in spec.ops]
        self._kernels = sum(n * op.launches() for op, n in self._counts.items())
        self._operators = sum(n for op, n in self._counts.items() if op.layer is not None and op.matrices())
        self._routed = sum(n for op, n in self._counts.items() if op.routing())
        self._sums = self._partial_sums()
        self._shard, self._stages, self.split = cache(self._cut_op), cache(self._cut_layers), cache(self._split)

    def _split(self, layout: Layout) -> Split:
        parts = [
            self._shard(
                place, *((layout.expert_tensor, layout.expert_parallel) if op.routing() else (layout.tensor, 1))
            )
            for place, op in enumerate(self.ops)
        ]
        # On one stage a tied head reads the embedding's table; on the last of several it needs its own.
        owned = [part.weight_bytes if part.op.owner == part.op.name or layout.pipeline > 1 else 0 for part in parts]
        stages = tuple(
            PipelineStage(
                tuple((parts[place], n) for place, n in held if parts[place].stateful),
                sum(n * owned[place] for place, n in held),
            )
            for held in self._stages(layout.pipeline)
        )
        # Under data-parallel attention, the all-to-all adds up the experts' results.
        layers, exchanges = self._spec.layers, self._routed if layout.attention_dp > 1 else 0
        allreduces = sum(not (exchanges and routed) for routed in self._sums) if layout.tensor > 1 else 0
        return Split(
            layout=layout,
            hidden=self._spec.hidden,
            shards=tuple(zip(parts, self._counts.values(), strict=True)),
            stages=stages,
            longest_share=-(-layers // layout.pipeline) / layers,
            kernels=self._kernels + allreduces + 2 * exchanges,
            operators=self._operators,
            allreduces=allreduces,
        )

    def _cut_op(self, place: int, tensor: int, expert_parallel: int) -> GpuShard:
        op = self.ops[place].tensor_parallel(tensor)
        experts, chosen = op.routing() or (1, 1)
        held = -(-experts // expert_parallel)
        return GpuShard(
            op=op,
            weight_bytes=op.weight_bytes * held // experts,
            macs=op.matmul_macs() * held / experts,
            stored=op.matrix_format,
            stateful=bool(op.kv_elements(1) or op.state_elements() or op.attention_macs()),
            routing=(held, chosen) if op.routing() else None,
        )

    def _cut_layers(self, pipeline: int) -> list[tuple[tuple[int, int], ...]]:
        """Count the operators of each distinct stage, by their places in `ops`."""
        held: list[Counter[int]] = [Counter() for _ in range(pipeline)]
        stage = 0
        for op, place in zip(self._spec.ops, self._order, strict=True):
            if op.layer is not None:
                stage = op.layer * pipeline // self._spec.layers
            held[stage][place] += 1
        return list(dict.fromkeys(tuple(counts.items()) for counts in held))

    def _partial_sums(self) -> list[bool]:
        """List the layers' allreduces under tensor parallelism, as whether routed experts add to each.

        A shard that writes a full-width result writes a partial sum. Those of one activation, such as the shared and
        the routed experts', pile up until it is next read.
        """
        halves = [op.tensor_parallel(2) for op in self.ops]
        partial = [half != op and half.output() == op.output() for half, op in zip(halves, self.ops, strict=True)]
        sums: list[bool] = []
        pending: dict[str, bool] = {}
        for op, place in zip(self._spec.ops, self._order, strict=True):
            if op.reads in pending:
                sums.append(pending.pop(op.reads))
            if partial[place] and op.layer is not None:
                pending[op.writes] = pending.get(op.writes, False) or bool(op.routing())
        return [*sums, *pending.values()]
