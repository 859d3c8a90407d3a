"""Cutting a model across GPUs: each operator over a tensor-parallel group, the layers into pipeline stages.

A shard is itself an operator, only narrower, so its sizes are counted as any model's are.
"""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from waferscale.common.errors import InputError
from waferscale.models.ops import MLP, Attention, Mixer, Op
from waferscale.models.spec import ModelSpec

Shards = tuple[tuple[Op, int], ...]
"""Each distinct shard on the fullest GPU of a group, and how often it occurs."""


@dataclass(frozen=True)
class Stage:
    shards: Shards
    weight_bytes: int


@dataclass(frozen=True)
class Split:
    tensor: int
    pipeline: int
    hidden: int
    allreduces: int
    shards: Shards
    """What a token meets on its way through all the stages."""
    stages: tuple[Stage, ...]
    """Without repeats."""
    longest_share: float
    """Of the layers, in the stage that has most."""


@lru_cache(maxsize=256)
def splits(spec: ModelSpec, devices: int, node_devices: int, tensor: int | None = None) -> tuple[Split, ...]:
    """The ways to use exactly `devices`, widest group first. A group leaves its node only if asked or forced to."""
    widths = [devices // stages for stages in range(1, spec.layers + 1) if devices % stages == 0]
    if tensor is None:
        widths = [width for width in widths if width <= node_devices] or widths[-1:]
    elif tensor in widths:
        widths = [tensor]
    else:
        raise InputError(
            f"Tensor parallelism of {tensor} does not cut {devices} GPUs into equal pipeline stages, at most one for "
            f"each of the {spec.layers} layers. Choose from: {', '.join(map(str, reversed(widths)))}."
        )
    return tuple(_split(spec, width, devices // width) for width in widths)


def _split(spec: ModelSpec, tensor: int, pipeline: int) -> Split:
    held: list[Counter[Op]] = [Counter() for _ in range(pipeline)]
    stage = 0
    for op in spec.ops:
        if op.layer is not None:
            stage = op.layer * pipeline // spec.layers
        held[stage][op] += 1
    whole = Counter(spec.ops)
    parts = {op: op.tensor_parallel(tensor) for op in whole}
    # On one stage a tied head reads the embedding's table; on the last of several it needs its own.
    owned = {op: 0 if op.owner != op.name and pipeline == 1 else part.weight_bytes for op, part in parts.items()}
    stages = dict.fromkeys(
        Stage(tuple((parts[op], n) for op, n in ops.items()), sum(n * owned[op] for op, n in ops.items()))
        for ops in held
    )
    shards = tuple((parts[op], n) for op, n in whole.items())
    # Within a layer, shared and routed experts add their partial sums before one allreduce.
    sums = {(op.layer, isinstance(op, MLP)) for op in spec.ops if isinstance(op, Attention | Mixer | MLP)}
    longest_share = -(-spec.layers // pipeline) / spec.layers
    return Split(tensor, pipeline, spec.hidden, len(sums), shards, tuple(stages), longest_share)
