import json
from pathlib import Path

import networkx as nx
import pytest

from waferscale.models.graph import operator_graph
from waferscale.models.load import load_model

ONE_LAYER = {
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 10,
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
    "sliding_window": 5,
    "vocab_size": 20,
}


def test_a_layer_worked_by_hand():
    graph = operator_graph(load_model(ONE_LAYER).spec, context=7, batch=1, kv_bytes=2, activation_bytes=4)
    name = {node: node.removeprefix("layers.0.") for node in graph}
    assert {(name[a], name[b]): (edge["activation"], edge["bytes"]) for a, b, edge in graph.edges(data=True)} == {
        ("embed", "attention_norm"): ("x", 32),
        ("embed", "attention"): ("x", 32),
        ("attention_norm", "attention"): ("h", 32),
        ("attention", "mlp_norm"): ("x", 32),
        ("attention", "experts"): ("x", 32),
        ("mlp_norm", "router"): ("h", 32),
        ("mlp_norm", "experts"): ("h", 32),
        ("router", "experts"): ("route", 24),
        ("experts", "final_norm"): ("x", 32),
        ("final_norm", "head"): ("h", 32),
    }
    costs = {name[node]: (data["sram_bytes"], data["macs"]) for node, data in graph.nodes(data=True)}
    projections = 8 * (8 + 4 + 4 + 8)
    assert costs["embed"] == (2 * 160, 0)
    assert costs["attention"] == (2 * projections + 2 * 5 * 8, projections + 2 * 5 * 8)
    assert costs["experts"] == (2 * 4 * 240, 3 * 240)


@pytest.mark.parametrize("recorded", json.loads(Path(__file__).with_name("transformers_sizes.json").read_text()))
def test_no_topological_order_overwrites_an_activation_that_is_still_needed(recorded):
    spec = load_model(recorded["config"]).spec
    graph, users = operator_graph(spec, 8, 1, 2, 4), {}
    assert len(graph) == len(spec.ops)
    for op in spec.ops:
        assert users.get(op.writes, set()) <= nx.ancestors(graph, op.name), op.name
        for name in op.inputs():
            users[name].add(op.name)
        users[op.writes] = {op.name}
