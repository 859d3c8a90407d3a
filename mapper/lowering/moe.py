"""A mixture of experts on a rectangle: the router, and the experts that it chooses among."""

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.mlp import activate, up_and_gate
from waferscale.mapper.lowering.results import result
from waferscale.models.ops import Experts, LMHead, Router
from waferscale.wafer.ir.memory import Buffer, Tile
from waferscale.wafer.ir.operations import (
    ExpertDown,
    ExpertUp,
    Gate,
    Linear,
    Routing,
    TopK,
)
from waferscale.wafer.ir.steps import HostRead


def choose(b: Builder, op: Router | LMHead, weights: Tile, bias: Tile | None, part: range, k: int) -> Buffer:
    """Logits, and the record of the k largest in the operator's activation. Merging records is a fixed reduce."""
    logits, record = b.vector("logits", weights.outputs, b.along("y")), b.activation(op.writes)
    b.compute(Linear(b.activation(op.reads), weights, bias, logits, "y"))
    b.allreduce(logits, b.along("y"))
    if isinstance(op, LMHead):
        b.emit(HostRead, source=logits, what="logits", start=part.start, stop=part.stop)
    b.compute(TopK(logits, record, k, part.start, part.stop, keep=not b.shard.first))
    b.allreduce(record, b.along("x"), "topk")
    return record


def lower_router(b: Builder, op: Router) -> None:
    experts = b.over_columns(range(op.experts))
    weights = b.matrix([("weight", experts)], b.hidden)
    bias = b.bias([("bias", experts)]) if op.bias else None
    b.compute(Gate(choose(b, op, weights, bias, range(op.experts), op.chosen)))


def lower_experts(b: Builder, op: Experts) -> None:
    """Every expert is tiled over the whole region, so the cores are equally busy whichever ones a token picks."""
    held = b.shard.outer
    routing = Routing(b.shard.name, b.activation("route"), held, op.experts, op.chosen)
    inner, weights, bias = up_and_gate(b, op, held)
    wide = b.rows_of("inner", b.work.tokens * min(op.chosen, len(held)), weights.outputs)
    b.compute(ExpertUp(b.activation(op.reads), weights, bias, wide, "y", routing), routing=routing, per_hit=True)
    b.reduce(wide, b.along("y"), routing=routing, per_hit=True)
    activate(b, op, wide, routing=routing, per_hit=True)
    down = b.matrix([("down", b.hidden)], inner, held)
    down_bias = b.bias([("down_bias", b.hidden)], held) if op.bias and b.shard.inner.start == 0 else None
    with result(b, op, routing=routing) as output:
        b.compute(ExpertDown(wide, down, down_bias, output, "x", routing), routing=routing, per_hit=True)
        b.reduce(output, b.along("x"), routing=routing)
