"""An MLP on a rectangle: its inner vector goes across the columns."""

from typing import Any

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.results import project_in, project_out, result
from waferscale.models.ops import MLP, Projection
from waferscale.wafer.ir.memory import Buffer, Ints, Replicated, Sharding, Tile, fewest_cores
from waferscale.wafer.ir.operations import Activate, Linear, Multiply, Reshard


def lower_mlp(b: Builder, op: MLP) -> None:
    inner, weights, bias = up_and_gate(b, op, None)
    wide = b.vector("inner", weights.outputs, b.along("y"))
    b.matmul(Linear(b.activation(op.reads), weights, bias, wide, "y"), b.along("y"), weights.inputs)
    switch = project_in(b, op.reads, "switch", Replicated("x", 1)) if op.switched else None
    activate(b, op, wide, switch)
    project_out(b, op, wide, b.matrix([("down", b.over_rows(op.hidden))], inner), "down_bias" if op.bias else None)


def lower_projection(b: Builder, op: Projection) -> None:
    """A matmul leaves its result sharded over the columns, so a second reduction takes it back to the rows."""
    projected = project_in(b, op.reads, "weight", b.over_columns(b.shard.inner), "bias" if op.bias else None)
    b.copy_out(projected, b.along("y"))
    with result(b, op) as output:
        b.matmul(Reshard(projected, output, "x", b.shard.inner.start), b.along("x"), projected.width)


def up_and_gate(b: Builder, op: MLP, experts: range | None) -> tuple[Sharding, Tile, Tile | None]:
    inner = b.over_columns(b.shard.inner)
    roles = ("up", "gate")[: 1 + op.gated]
    weights = b.matrix([(role, inner) for role in roles], b.over_rows(op.hidden), experts)
    return inner, weights, b.bias([(f"{role}_bias", inner) for role in roles], experts) if op.bias else None


def activate(b: Builder, op: MLP, wide: Buffer, switch: Buffer | None = None, **when: Any) -> None:
    operation = Activate(wide, op.activation, op.gated, op.alpha, op.limit)
    with b.on_roots(b.along("y")):
        b.compute(operation, **when)
        if switch:
            b.compute(Multiply(wide, operation.length, switch, sigmoid=True))
    b.copy_out(wide, b.along("y"), operation.length, **when)


def inner_columns(op: MLP, counts: Ints) -> Ints:
    return fewest_cores(op.inner, counts[counts * 20 > op.inner])
