"""Attention on a rectangle: a head's features go across a run of columns, and its cached tokens down the rows."""

from collections.abc import Sequence
from dataclasses import replace

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.results import project_out
from waferscale.models.ops import Attention
from waferscale.wafer.ir.memory import (
    Buffer,
    Heads,
    Ints,
    SequenceSharding,
    Sharding,
    Size,
    cdiv,
    fewest_cores,
    least,
    most,
)
from waferscale.wafer.ir.operations import ApplyRope, KVUpdate, Linear, Moments, Normalise, Scores, Softmax, Values
from waferscale.wafer.ir.program import Group
from waferscale.wafer.ir.steps import KVScatter


def cache_slots(op: Attention, context: int, rows: Size) -> Size:
    """Tokens that each row caches. A window gets one slot to spare, which lets prefill write ahead of it."""
    slots = cdiv(context, rows)
    return least(slots, cdiv(op.window, rows) + 1) if op.window else slots


def longest_chunk(op: Attention, context: int, rows: int, prompt: int) -> int:
    """The most tokens that one pass may append without overwriting any that its first token still sees."""
    room = int(cache_slots(op, context, rows)) * rows
    return prompt if prompt <= room or not op.window else room - op.window + 1


def head_columns(op: Attention, counts: Ints) -> Ints:
    """Give every KV head the same number of columns."""
    return op.kv_heads * fewest_cores(cdiv(op.head_dim, 2 if op.rope else 1), most(counts // op.kv_heads, 1))


def lower_attention(b: Builder, op: Attention) -> None:
    mixed, features = _attend(b, op)
    project_out(b, op, mixed, b.matrix([("out", b.hidden)], features), "out_bias" if op.out_bias else None)


def _attend(b: Builder, op: Attention) -> tuple[Buffer, Sharding]:
    """Everything before the output projection. Returns the mixed values and how their features are cut."""
    queries, run = _shard_heads(b, op)
    keys = replace(queries, members=1, chosen=range(1))
    fresh = _project(b, op, queries, keys, run)

    capacity = cache_slots(op, b.problem.context, b.rows)
    features = keys.halves * keys.size_of_half
    owners = SequenceSharding(run.cores * run.runs // keys.copies, keys.copies)
    cache = b.keep(
        "cache", "cache", b.problem.kv_dtype, (cdiv(b.problem.batch, keys.copies), capacity, 2, keys.per_core, features)
    )
    offset = fresh.width - 2 * keys.size
    if b.shards_tokens:
        scattered = b.rows_of("scattered", cdiv(b.work.tokens, b.rows), 2 * keys.size)
        b.emit(KVScatter, source=fresh, offset=offset, target=scattered)
        b.compute(KVUpdate(scattered, 0, cache, scattered=True, owners=owners))
    else:
        b.compute(KVUpdate(fresh, offset, cache, scattered=False, owners=owners))

    members, slots = len(queries.chosen), least(capacity, cdiv(b.work.span, b.rows))
    heads = keys.per_core * members
    scores = b.vector("scores", heads * slots, run)
    b.matmul(Scores(fresh, cache, scores, members, slots, owners), run, queries.size, run.runs)
    peak, total = (b.vector(name, heads, run, "fp32") for name in ("peak", "total"))
    sinks = b.values([("sinks", replace(queries, features=1, halves=0))]) if op.sinks else None
    softmax = Softmax("max", scores, peak, total, slots, capacity, op.scale, op.window, sinks)
    with b.on_roots(run):
        b.compute(softmax)
        b.allreduce(peak, b.along("y"), "max")
        b.compute(replace(softmax, part="exp"))
        b.allreduce(total, b.along("y"))
        b.compute(replace(softmax, part="divide"))
    b.copy_out(scores, run)
    mixed = b.vector("mixed", queries.size, b.along("y"))
    b.matmul(Values(scores, cache, mixed, members, slots, owners), b.along("y"), scores.width, run.runs)
    b.copy_out(mixed, b.along("y"))
    return mixed, queries


def _shard_heads(b: Builder, op: Attention) -> tuple[Heads, Group]:
    """Give each KV head as many columns as help, or each column as few heads as it can have.

    Columns beyond those would hold only padding. They repeat the heads instead, each time for other sequences of the
    batch, which divides the KV cache among them. The output projection's sum takes in zeros from all but the owner.
    """
    heads, halves = b.shard.outer, 2 if op.rope else 1
    half = cdiv(op.head_dim, halves)
    per_core = cdiv(len(heads), b.columns)
    runs = cdiv(len(heads), per_core)
    size = cdiv(half, most(b.columns // runs, 1))
    columns = cdiv(half, size)
    copies = least(b.columns // (runs * columns), b.problem.batch)
    sharding = Heads(
        heads, op.heads // op.kv_heads, b.shard.inner, op.head_dim, halves, per_core, columns, size, copies=copies
    )
    return sharding, Group("x", columns, runs * copies)


def _project(b: Builder, op: Attention, queries: Heads, keys: Heads, run: Group) -> Buffer:
    """Q, K and V as one matmul, normalised and rotated."""
    # Where V is made from K's projection, that tile is stored twice.
    parts = [("q", queries), *[("gate", queries)] * op.gated, ("k", keys), ("v" if op.value_projection else "k", keys)]
    weights = b.matrix(parts, b.hidden)
    bias = b.bias([(f"{role}_bias", sharding) for role, sharding in parts]) if op.qkv_bias else None
    fresh = b.vector("qkv", weights.outputs, b.along("y"))
    b.matmul(Linear(b.activation(op.reads), weights, bias, fresh, "y"), b.along("y"), weights.inputs)
    with b.on_roots(b.along("y")):
        _normalise_and_rotate(b, op, fresh, queries, keys, run)
    b.copy_out(fresh, b.along("y"))
    return fresh


def _normalise_and_rotate(b: Builder, op: Attention, fresh: Buffer, queries: Heads, keys: Heads, run: Group) -> None:
    one_head = replace(keys, per_core=1, shared=True)
    query_heads = keys.per_core * len(queries.chosen)
    heads = query_heads + keys.per_core
    if op.qk_norm:
        each = op.qk_norm == "head"
        shardings: Sequence[Heads] = (one_head, one_head) if each else (queries, keys)
        gain = b.values(list(zip(("q_gain", "k_gain"), shardings, strict=True)))
        moments = Moments(fresh, b.vector("moments", heads, b.along("y"), "fp32"), heads, one_head.size, centred=False)
        b.compute(moments)
        b.allreduce(moments.target, run if each else b.along("x"))
        b.compute(
            Normalise(
                moments,
                gain,
                None,
                fresh,
                op.head_dim if each else op.head_dim * keys.copies,
                op.qk_norm_eps,
                split=query_heads,
            )
        )
    if op.rope:
        pairs = replace(one_head, features=cdiv(op.head_dim, 2), halves=1)
        b.compute(ApplyRope(fresh, b.constant("rope", op.rope.frequencies, pairs), heads, op.rope.scale))
