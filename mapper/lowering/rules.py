"""The lowering rules: how each operator runs on a rectangle of cores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from waferscale.mapper.lowering.attention import attend, head_columns, longest_chunk
from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.mixer import mix
from waferscale.mapper.problem import Shard
from waferscale.models.ops import MLP, Attention, Embed, Experts, LMHead, Mixer, Norm, Op, Router
from waferscale.wafer.ir.memory import Buffer, Ints, Sharding, Tile, fewest_cores
from waferscale.wafer.ir.operations import (
    Activate,
    Add,
    ExpertDown,
    ExpertUp,
    Gate,
    Linear,
    Lookup,
    Moments,
    Normalise,
    Routing,
    TopK,
)
from waferscale.wafer.ir.program import Origin
from waferscale.wafer.ir.steps import HostRead, HostWrite, Multicast


def build(b: Builder, shard: Shard) -> None:
    """Leave the shard's steps in `b.steps` and its scratch in `b.scratch`."""
    op = shard.op
    b.begin(shard, Origin(shard.name, op.kind, op.layer, op.approximate))
    if shard.first:
        for tensor in op.extras:
            b.store(tensor)
    RULES[type(op)].lower(b, op)


@contextmanager
def _result(b: Builder, op: Op, **when: Any) -> Iterator[Buffer]:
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


def _embed(b: Builder, op: Embed) -> None:
    """A masked reduce: every column offers its row or zeros, so the traffic does not depend on the token."""
    part = b.shard.inner
    table = b.matrix([("table", b.over_columns(part))], b.hidden)
    if len(part) == op.rows:
        b.tables[op.name] = table
    ids = b.vector("ids", 1, b.along("y"), "int32")
    b.emit(HostWrite, target=ids, what=f"{op.by}s", offset=op.offset)
    b.emit(Multicast, buffer=ids, group=b.along("x"))
    with _result(b, op) as output:
        b.matmul(Lookup(ids, table, output, part.start), b.along("x"), 1)


def _norm(b: Builder, op: Norm) -> None:
    sums = b.vector("moments", 1 + op.centred, b.along("x"), "fp32")
    moments = Moments(b.activation(op.reads), sums, 1, b.hidden.size, op.centred)
    gain = b.values([("gain", b.hidden)])
    bias = b.values([("bias", b.hidden)]) if op.bias else None
    with _result(b, op) as output, b.on_roots(b.along("x")):
        b.compute(moments)
        b.allreduce(sums, b.along("y"))
        b.compute(Normalise(moments, gain, bias, output, op.hidden, op.eps, split=1))


def _attention(b: Builder, op: Attention) -> None:
    mixed, features = attend(b, op)
    _project_out(b, op, mixed, b.matrix([("out", b.hidden)], features), "out_bias" if op.out_bias else None)


def _mixer(b: Builder, op: Mixer) -> None:
    mixed, features = mix(b, op)
    if op.outward:
        _project_out(b, op, mixed, b.matrix([(op.outward.role, b.hidden)], features), None)


def _project_out(b: Builder, op: Op, source: Buffer, weights: Tile, bias_role: str | None) -> None:
    bias = b.bias([(bias_role, b.hidden)]) if bias_role and b.shard.first else None
    with _result(b, op) as output:
        b.matmul(Linear(source, weights, bias, output, "x"), b.along("x"), weights.inputs)


def _up_and_gate(b: Builder, op: MLP, experts: range | None) -> tuple[Sharding, Tile, Tile | None]:
    inner = b.over_columns(b.shard.inner)
    roles = ("up", "gate")[: 1 + op.gated]
    weights = b.matrix([(role, inner) for role in roles], b.hidden, experts)
    return inner, weights, b.bias([(f"{role}_bias", inner) for role in roles], experts) if op.bias else None


def _activate(b: Builder, op: MLP, wide: Buffer, **when: Any) -> None:
    activate = Activate(wide, op.activation, op.gated, op.alpha, op.limit)
    with b.on_roots(b.along("y")):
        b.compute(activate, **when)
    b.copy_out(wide, b.along("y"), activate.length, **when)


def _mlp(b: Builder, op: MLP) -> None:
    inner, weights, bias = _up_and_gate(b, op, None)
    wide = b.vector("inner", weights.outputs, b.along("y"))
    b.matmul(Linear(b.activation(op.reads), weights, bias, wide, "y"), b.along("y"), weights.inputs)
    _activate(b, op, wide)
    _project_out(b, op, wide, b.matrix([("down", b.hidden)], inner), "down_bias" if op.bias else None)


def _choose(b: Builder, op: Router | LMHead, weights: Tile, bias: Tile | None, part: range, k: int) -> Buffer:
    """Logits, and the record of the k largest in the operator's activation. Merging records is a fixed reduce."""
    logits, record = b.vector("logits", weights.outputs, b.along("y")), b.activation(op.writes)
    b.compute(Linear(b.activation(op.reads), weights, bias, logits, "y"))
    b.allreduce(logits, b.along("y"))
    if isinstance(op, LMHead):
        b.emit(HostRead, source=logits, what="logits", start=part.start, stop=part.stop)
    b.compute(TopK(logits, record, k, part.start, part.stop, keep=not b.shard.first))
    b.allreduce(record, b.along("x"), "topk")
    return record


def _router(b: Builder, op: Router) -> None:
    experts = b.over_columns(range(op.experts))
    weights = b.matrix([("weight", experts)], b.hidden)
    bias = b.bias([("bias", experts)]) if op.bias else None
    b.compute(Gate(_choose(b, op, weights, bias, range(op.experts), op.chosen)))


def _experts(b: Builder, op: Experts) -> None:
    """Every expert is tiled over the whole region, so the cores are equally busy whichever ones a token picks."""
    held = b.shard.outer
    routing = Routing(b.shard.name, b.activation("route"), held, op.experts, op.chosen)
    inner, weights, bias = _up_and_gate(b, op, held)
    wide = b.rows_of("inner", b.work.tokens * min(op.chosen, len(held)), weights.outputs)
    b.compute(ExpertUp(b.activation(op.reads), weights, bias, wide, "y", routing), routing=routing, per_hit=True)
    b.reduce(wide, b.along("y"), routing=routing, per_hit=True)
    _activate(b, op, wide, routing=routing, per_hit=True)
    down = b.matrix([("down", b.hidden)], inner, held)
    down_bias = b.bias([("down_bias", b.hidden)], held) if op.bias and b.shard.inner.start == 0 else None
    with _result(b, op, routing=routing) as output:
        b.compute(ExpertDown(wide, down, down_bias, output, "x", routing), routing=routing, per_hit=True)
        b.reduce(output, b.along("x"), routing=routing)


def _head(b: Builder, op: LMHead) -> None:
    part = b.shard.inner
    table = b.tables.get(op.tied_to or "") if len(part) == op.vocab else None
    best = _choose(b, op, table or b.matrix([("table", b.over_columns(part))], b.hidden), None, part, 1)
    if b.shard.last:
        b.emit(HostRead, source=best, what="token")


def _inner_columns(op: MLP, counts: Ints) -> Ints:
    return fewest_cores(op.inner, counts[counts * 20 > op.inner])


class Rule(NamedTuple):
    """All that the mapper knows of one type of operator, beyond what the operator itself declares."""

    lower: Callable[[Builder, Any], None]
    columns: Callable[[Any, Ints], Ints] = lambda op, counts: counts
    """Near these counts of columns, it gives those on which the operator pads least. The search tries them too."""
    longest_chunk: Callable[[Any, int, int, int], int] = lambda op, context, rows, prompt: prompt
    """It limits the tokens of a prompt that one pass may take."""


RULES: dict[type[Op], Rule] = {
    Embed: Rule(_embed),
    Norm: Rule(_norm),
    Attention: Rule(_attention, head_columns, longest_chunk),
    Mixer: Rule(_mixer),
    MLP: Rule(_mlp, _inner_columns),
    Router: Rule(_router),
    Experts: Rule(_experts, _inner_columns),
    LMHead: Rule(_head),
}
