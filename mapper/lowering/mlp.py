"""An MLP on a rectangle: its inner vector goes across the columns."""

from typing import Any

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.results import project_out
from waferscale.models.ops import MLP
from waferscale.wafer.ir.memory import Buffer, Ints, Sharding, Tile, fewest_cores
from waferscale.wafer.ir.operations import (
    Activate,
    Linear,
)


def lower_mlp(b: Builder, op: MLP) -> None:
    inner, weights, bias = up_and_gate(b, op, None)
    wide = b.vector("inner", weights.outputs, b.along("y"))
    b.matmul(Linear(b.activation(op.reads), weights, bias, wide, "y"), b.along("y"), weights.inputs)
    activate(b, op, wide)
    project_out(b, op, wide, b.matrix([("down", b.hidden)], inner), "down_bias" if op.bias else None)


def up_and_gate(b: Builder, op: MLP, experts: range | None) -> tuple[Sharding, Tile, Tile | None]:
    inner = b.over_columns(b.shard.inner)
    roles = ("up", "gate")[: 1 + op.gated]
    weights = b.matrix([(role, inner) for role in roles], b.hidden, experts)
    return inner, weights, b.bias([(f"{role}_bias", inner) for role in roles], experts) if op.bias else None


def activate(b: Builder, op: MLP, wide: Buffer, **when: Any) -> None:
    operation = Activate(wide, op.activation, op.gated, op.alpha, op.limit)
    with b.on_roots(b.along("y")):
        b.compute(operation, **when)
    b.copy_out(wide, b.along("y"), operation.length, **when)


def inner_columns(op: MLP, counts: Ints) -> Ints:
    return fewest_cores(op.inner, counts[counts * 20 > op.inner])
