"""The two ends of a model on a rectangle: the vocabulary goes across the columns."""

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.moe import choose
from waferscale.mapper.lowering.results import result
from waferscale.models.ops import Embed, LMHead
from waferscale.wafer.ir.operations import (
    Lookup,
)
from waferscale.wafer.ir.steps import HostRead, HostWrite, Multicast


def lower_embed(b: Builder, op: Embed) -> None:
    """A masked reduce: every column offers its row or zeros, so the traffic does not depend on the token."""
    part = b.shard.inner
    table = b.matrix([("table", b.over_columns(part))], b.hidden)
    if len(part) == op.rows:
        b.tables[op.name] = table
    ids = b.vector("ids", 1, b.along("y"), "int32")
    b.emit(HostWrite, target=ids, what=f"{op.by}s", offset=op.offset)
    b.emit(Multicast, buffer=ids, group=b.along("x"))
    with result(b, op) as output:
        b.matmul(Lookup(ids, table, output, part.start), b.along("x"), 1)


def lower_head(b: Builder, op: LMHead) -> None:
    part = b.shard.inner
    table = b.tables.get(op.tied_to or "") if len(part) == op.vocab else None
    best = choose(b, op, table or b.matrix([("table", b.over_columns(part))], b.hidden), None, part, 1)
    if b.shard.last:
        b.emit(HostRead, source=best, what="token")
