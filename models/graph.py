"""The operator graph that the mapper partitions."""

from __future__ import annotations

import networkx as nx

from waferscale.models.ops import Attention, Embed, Mixer, Norm, Op, Router
from waferscale.models.sizes import active_share, op_kv_elements, op_state_elements, op_weight_bytes
from waferscale.models.spec import ModelSpec

ROUTE_BYTES = 8
"""For each chosen expert: a 32-bit index and a 32-bit weight."""


def operator_graph(spec: ModelSpec, context: int, kv_bytes: int, activation_bytes: int) -> nx.DiGraph[int]:
    """A DAG whose node i is `spec.ops[i]`. `kv_bytes` and `activation_bytes` are the sizes of one element.

    A node has `op`, `sram_bytes` (weights, and one sequence's cache and state) and `macs` (for one token with the
    cache full). An edge runs from the last writer of a register to an operator that needs it, and has `activations`
    and `bytes` (for one token).
    """
    graph: nx.DiGraph[int] = nx.DiGraph()
    writers: dict[str, int] = {}
    for index, op in enumerate(spec.ops):
        held_bytes = op_kv_elements(op, context) * kv_bytes + op_state_elements(op) * activation_bytes
        graph.add_node(index, op=op, sram_bytes=op_weight_bytes(op) + held_bytes, macs=_macs(op, context))
        for name in op.inputs():
            writer = spec.ops[writers[name]]
            size = ROUTE_BYTES * writer.chosen if isinstance(writer, Router) else writer.hidden * activation_bytes
            graph.add_edge(writers[name], index, activations=(name,), bytes=size)
        writers[op.writes] = index
    return graph


def _macs(op: Op, context: int) -> int:
    if isinstance(op, Embed):
        return 0
    if isinstance(op, Norm):
        return 2 * op.hidden  # The sum of squares, then the gain.
    macs = active_share(op, sum(tensor.size for tensor in op.matrices()))
    if isinstance(op, Attention):
        macs += 2 * op.heads * op.head_dim * min(context, op.window or context)
    elif isinstance(op, Mixer):
        macs += op.heads * (op.cache_features + op.value_features) * min(context, op.attended or context)
        macs += 2 * op.state_elements + op.conv_elements  # The state is updated, then read out.
    return macs
