"""A partitioner of one's own: cut the operator graph into stages of about equal SRAM, and compare with the mapper."""

import networkx as nx

import waferscale as ws


def equal_sram(graph, stages=4):
    """Walk the graph in topological order, and start a new stage each time that another part of the bytes is placed."""
    total, placed = sum(size for _, size in graph.nodes(data="sram_bytes")), 0
    parts = {}
    for node in nx.topological_sort(graph):
        parts.setdefault(placed * stages // total, []).append(node)
        placed += graph.nodes[node]["sram_bytes"]
    return list(parts.values())


mine = ws.run("toy", tokens=8, hw="teach", mapper=equal_sram)
theirs = ws.run("toy", tokens=8, hw="teach")
assert len(mine.stages) == 4 and mine.token_ids == theirs.token_ids
print(f"Modelled cycles a token: {mine.timing.cycles_per_token:,.0f}, against {theirs.timing.cycles_per_token:,.0f}")
