"""Operators' references against cases worked by hand, and what the families make of their configs."""

import random

import networkx as nx
import numpy as np
import pytest
from family_variants import VARIANTS
from hf_checkpoints import TOKEN_IDS, recorded_cases, seeded_tensors, write_checkpoint
from small_problems import random_config

import waferscale as ws
from waferscale.common.errors import InputError
from waferscale.models.graph import operator_graph, reordered
from waferscale.models.load import load_model
from waferscale.models.ops import Rope, Router
from waferscale.models.ops.forward import Forward
from waferscale.models.quantization.formats import FORMATS
from waferscale.models.random_weights import RandomWeights
from waferscale.models.reference import logits

CASES = recorded_cases()


def route(scores, correction=None, **fields):
    """Route one token whose sigmoid scores are these."""
    formats = dict.fromkeys(("matrix_format", "vector_format"), FORMATS["fp32"])
    router = Router(name="r", hidden=1, experts=len(scores), chosen=2, scoring="sigmoid", **formats, **fields)
    tensors = {"weight": np.log(np.divide(scores, np.subtract(1, scores)))[:, None], "correction": np.array(correction)}
    return router.reference(Forward({"h": np.ones((1, 1))}, tensors.get))[0]


def test_a_correction_changes_the_choice_but_not_the_weights():
    assert route([0.6, 0.3, 0.2]) == pytest.approx([2 / 3, 1 / 3, 0])
    assert route([0.6, 0.3, 0.2], [0, 0, 0.15], corrected=True) == pytest.approx([0.75, 0, 0.25])


def test_a_group_is_kept_for_its_best_or_its_two_best():
    scores, groups = [0.9, 0.1, 0.6, 0.5], {"groups": 2, "renormalise": False}
    assert route(scores, **groups) == pytest.approx([0.9, 0.1, 0, 0])
    assert route(scores, **groups, group_best=2) == pytest.approx([0, 0, 0.6, 0.5])


def test_rope_pairs_are_put_half_a_head_apart():
    assert Rope((1.0, 0.5)).order(4) is None
    assert Rope((1.0, 0.5)).order(8) == (0, 1, 4, 5, 2, 3, 6, 7)
    assert Rope((1.0, 0.5), interleaved=True).order(5) == (0, 2, 4, 1, 3)


@pytest.mark.parametrize(
    ("case", "name", "role", "module"),
    [
        ("gpt2", "layers.1.attention", "k", "h.1.attn.c_attn"),
        ("phi3", "layers.0.mlp", "up", "layers.0.mlp.gate_up_proj"),
        ("mixtral", "layers.1.experts", "down", "layers.1.block_sparse_moe.experts.0.w2"),
        ("gemma4_moe", "layers.1.experts", "gate", "layers.1.experts.gate_up_proj"),
        ("gemma4_shared", "layers.2.layer_embedding", "up", "per_layer_model_projection"),
    ],
)
def test_a_tensor_has_the_module_that_its_family_gives_it(case, name, role, module):
    (op,) = (op for op in load_model(CASES[case]["config"]).spec.ops if op.name == name)
    assert op.module_names(role)[0] == module


@pytest.mark.parametrize("family", VARIANTS)
def test_every_topological_order_gives_the_same_logits(family):
    rng = random.Random(family)
    for _ in range(3):
        spec = load_model(random_config(rng, family)).spec
        weights, graph = RandomWeights(spec), operator_graph(spec, 8, 1, 2, 4)
        place = {name: index for index, name in enumerate(graph)}
        latest_first = nx.lexicographical_topological_sort(graph, lambda name: -place[name])  # noqa: B023
        ids = [token % spec.vocab for token in TOKEN_IDS]
        np.testing.assert_allclose(
            logits(reordered(spec, latest_first), weights, ids), logits(spec, weights, ids), atol=1e-5
        )


@pytest.mark.parametrize(
    ("case", "change", "key"),
    [
        ("glm4_moe", {"topk_group": 4}, "topk_group"),
        ("gemma4_shared", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("llama4", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_settings_that_contradict_each_other_are_refused_by_name(case, change, key):
    with pytest.raises(InputError, match=key):
        load_model(CASES[case]["config"] | change)


@pytest.mark.parametrize(
    ("case", "change", "reason"),
    [
        ("glm4_moe", {"n_group": 4}, "n_group"),
        ("glm4_moe", {"topk_group": 1}, "n_group"),
        ("phi3", {"head_dim": 16}, "short_factor"),
        ("minimax_m2", {"head_dim": 2}, "part of each head"),
    ],
)
def test_a_resized_model_whose_numerics_no_longer_fit_is_still_mapped(case, change, reason):
    spec = load_model(CASES[case]["config"] | change).spec
    assert not spec.executable
    assert [reason in note for note in spec.notes] == [True]


def test_longrope_follows_the_length_of_the_run_and_not_the_context(tmp_path):
    case = CASES["phi3"]  # Its original length is 8.
    folder = write_checkpoint(tmp_path, case["config"], seeded_tensors(case["shapes"]))

    def run(prompt, tokens):
        result = ws.run(str(folder), prompt_ids=TOKEN_IDS[:prompt], tokens=tokens, hw="teach", kv_dtype="fp32")
        return result.top_logits[0][1], any("LongRoPE" in warning for warning in result.warnings)

    early, late = (pytest.approx(max(row), abs=1e-4) for row in case["logits"])
    assert run(11, 2) == (late, False)
    assert run(3, 7) == (early, True)
    short, warned = run(3, 6)
    assert short != early
    assert not warned
