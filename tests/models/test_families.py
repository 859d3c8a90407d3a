"""Config readers, against answers that scripts/check_families.py took from transformers."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waferscale.common.errors import InputError
from waferscale.models import sizes
from waferscale.models.catalog import CATALOG
from waferscale.models.families import FAMILIES
from waferscale.models.graph import operator_graph
from waferscale.models.load import load_model
from waferscale.models.ops import MLP, Attention, Experts, Indexer, LatentAttention, Norm, Router

ANSWERS = json.loads(Path(__file__).with_name("transformers_sizes.json").read_text())
SMALL = {answer["config"]["model_type"].removesuffix("_text"): answer["config"] for answer in ANSWERS}


def ops(kind, model, **overrides):
    return [op for op in load_model(model, overrides=overrides).spec.ops if type(op) is kind]


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer["config"]["model_type"])
def test_sizes_and_rope_equal_transformers(answer):
    spec = load_model(answer["config"]).spec
    assert sizes.params(spec) == answer["params"]
    assert sizes.active_params(spec) == answer["active_params"]
    assert sizes.kv_elements(spec, 100) == answer["kv_elements"]
    assert len({op.name for op in spec.ops}) == len(spec.ops)
    if "rope" in answer:
        ropes = [op.rope for op in spec.ops if isinstance(op, Attention)]
        assert all(rope is ropes[0] for rope in ropes)
        assert [ropes[0].scale, *ropes[0].frequencies] == pytest.approx(answer["rope"], rel=1e-5)


def test_every_family_has_answers_and_is_documented():
    assert set(FAMILIES) - set(SMALL) == {"kimi_k2", "mimo", "step3p5"}
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert [name for name in (*FAMILIES, *CATALOG) if f"`{name}`" not in page] == []


@pytest.mark.parametrize("family", SMALL)
def test_every_output_reaches_the_head(family):
    graph = operator_graph(load_model(SMALL[family]).spec, 8, 1, 2, 4)
    assert [node for node, degree in graph.out_degree if degree == 0] == ["head"]


def test_gpt2_scale_flags():
    assert {op.scale for op in ops(Attention, "gpt2")} == {1 / 8}
    assert {op.scale for op in ops(Attention, "gpt2", scale_attn_weights=False)} == {1}
    assert ops(Attention, "gpt2", scale_attn_by_inverse_layer_idx=True)[3].scale == 1 / 32
    assert {op.activation for op in ops(MLP, "gpt2")} == {"gelu_tanh"}


def test_numerics_follow_the_config():
    assert {op.eps for op in ops(Norm, "qwen3-0.6b", rms_norm_eps=1e-3)} == {1e-3}
    assert {op.qk_norm_eps for op in ops(Attention, "qwen3-0.6b", rms_norm_eps=1e-3)} == {1e-3}
    assert not any(op.renormalise for op in ops(Router, "qwen3-30b-a3b", norm_topk_prob=False))
    assert {(op.alpha, op.limit) for op in ops(Experts, "gpt-oss-20b", swiglu_limit=1.5)} == {(1.702, 1.5)}


def test_qwen2_ignores_a_window_that_it_does_not_use():
    config = CATALOG["qwen2.5-0.5b"].config | {"sliding_window": 16, "max_window_layers": 22}
    assert {op.window for op in ops(Attention, config)} == {None}
    assert [op.window for op in ops(Attention, config, use_sliding_window=True)][-3:] == [None, 16, 16]


def test_an_indexer_limits_what_latent_attention_reads():
    changes = {"index_topk": 5, "kv_lora_rank": 32, "qk_rope_head_dim": 8}
    indexer, attention = (ops(kind, SMALL["deepseek_v32"], **changes)[0] for kind in (Indexer, LatentAttention))
    assert (indexer.attended(9), attention.attended(9), attention.kv_elements(9)) == (9, 5, 9 * 40)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"head_dim": 63}, "part of each head"),
        ({"hidden_act": "mish"}, "mish"),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_what_cannot_be_executed_faithfully_is_only_mapped(change, word):
    spec = load_model("llama-2-7b", overrides=change).spec
    assert not spec.executable
    assert [word in note for note in spec.notes] == [True]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", None),
        ("hidden_size", "4096"),
        ("hidden_size", 4096.5),
        ("hidden_size", True),
        ("vocab_size", 10**12),
        ("num_hidden_layers", 10**9),
        ("num_hidden_layers", -1),
        ("num_key_value_heads", 0),
        ("num_key_value_heads", 5),
        ("num_key_value_heads", None),
        ("num_attention_heads", 24),
        ("num_experts_per_tok", 9),
        ("rms_norm_eps", float("nan")),
        ("rope_theta", 0),
        ("rope_scaling", "yarn"),
        ("tie_word_embeddings", "no"),
        ("model_type", "bert"),
        ("model_type", None),
    ],
)
def test_a_bad_value_is_refused_by_name(key, value):
    with pytest.raises(InputError, match=key):
        load_model(CATALOG["mixtral-8x7b"].config | {key: value})


def test_a_config_saved_by_another_tool_reads_the_same():
    config = CATALOG["llama-2-7b"].config | {"hidden_size": 4096.0, "eos_token_id": [2.0], "hidden_act": " SiLU"}
    spec = load_model(config).spec
    assert (spec.ops, spec.eos_ids, spec.executable) == (load_model("llama-2-7b").spec.ops, (2,), True)


def test_a_per_layer_list_must_cover_the_layers():
    with pytest.raises(InputError, match="layer_types"):
        load_model(CATALOG["gpt-oss-20b"].config | {"layer_types": ["full_attention"]})


KEYS = sorted(
    {key for answer in ANSWERS for key in answer["config"]}
    | {"text_config", "layer_types", "mlp_layer_types", "per_layer_config", "moe_layers", "no_rope_layers", "dtype"}
    | {"rope_parameters", "rope_scaling.factor", "rope_scaling.rope_type", "rope_scaling.beta_fast", "eos_token_id"}
    | {"quantization_config", "quantization_config.quant_method", "index_topk_pattern", "hidden_act"}
)
WORDS = st.sampled_from(["", "8k", "1e999", "yarn", "llama3", "fp8", "gptq", "full_attention", "M*", "[", *FAMILIES])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.sampled_from([2**24, 10**400]) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(ANSWERS), st.data(), st.booleans())
def test_any_config_gives_a_model_or_our_error(answer, data, as_overrides):
    config = answer["config"]
    changes = data.draw(st.dictionaries(st.sampled_from(list(config)) | st.sampled_from(KEYS), VALUES, max_size=2))
    try:
        spec = (load_model(config, overrides=changes) if as_overrides else load_model(config | changes)).spec
    except InputError as error:
        assert str(error)
    else:
        assert 0 < sizes.active_params(spec) <= sizes.params(spec)
        assert len(operator_graph(spec, 8, 1, 2, 4)) == len(spec.ops)
