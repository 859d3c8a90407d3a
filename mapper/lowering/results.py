"""The last steps of most operators: a result reaches its activation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from waferscale.mapper.lowering.builder import Builder
from waferscale.models.ops import Op
from waferscale.wafer.ir.memory import Buffer, Tile
from waferscale.wafer.ir.operations import (
    Add,
    Linear,
)


@contextmanager
def result(b: Builder, op: Op, **when: Any) -> Iterator[Buffer]:
    """Where the roots put a hidden-wide output: the activation itself, or scratch that is then added to it."""
    activation, rows = b.activation(op.writes), b.along("x")
    if b.shard.first and not op.adds:
        yield activation
    else:
        output = b.vector("output", activation.width, rows)
        yield output
        with b.on_roots(rows):
            b.compute(Add(output, activation), **when)
    if op.writes not in b.problem.kept_on_roots:
        b.copy_out(activation, rows, **when)


def project_out(b: Builder, op: Op, source: Buffer, weights: Tile, bias_role: str | None) -> None:
    bias = b.bias([(bias_role, b.hidden)]) if bias_role and b.shard.first else None
    with result(b, op) as output:
        b.matmul(Linear(source, weights, bias, output, "x"), b.along("x"), weights.inputs)
