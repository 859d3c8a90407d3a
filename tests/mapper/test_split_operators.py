"""Every operator that can be split is cut across stages, which the mapper does only when it must."""

import random
from dataclasses import replace

import pytest
from mesh_checks import assert_computes_the_reference
from small_problems import mesh, random_config

from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.problem import GEMM_ALGORITHMS, Mapping, MappingProblem, PlacedStage, Shard
from waferscale.models.families import FAMILIES
from waferscale.models.load import load_model
from waferscale.models.ops import Projection
from waferscale.wafer.ir.program import Region

SHARED_KV = {
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 7,
    "enable_moe_block": True,
}
ROUTERS = {
    "softmax in groups": {"groups": 4, "kept_groups": 2, "renormalise": False, "multiplier": 1.5},
    "corrected softmax": {"corrected": True, "bias": True, "expert_gains": True},
    "sigmoid in groups": {"scoring": "sigmoid", "corrected": True, "groups": 3, "kept_groups": 2, "group_best": 2},
}


def halves(whole):
    return [part for part in (whole[: len(whole) // 2], whole[len(whole) // 2 :]) if part]


def mapped(config, rng, stages):
    """Give each list of shards a random rectangle, on a wafer of its own."""
    spec = load_model(config, dtype="fp32").spec
    problem = MappingProblem(spec, mesh(20, 20, 1 << 20), 20, batch=2, wafers=None, kv_dtype="fp32")
    placed = (
        PlacedStage(f"s{number}", Region(number, 0, 0, rng.randint(1, 20), rng.randint(1, 5)), tuple(shards))
        for number, shards in enumerate(stages([Shard.whole(*each) for each in enumerate(spec.ops)]))
    )
    return Mapping(replace(problem, product=rng.choice(GEMM_ALGORITHMS)), tuple(placed))


def cut_through_each(wholes):
    stages = [[]]
    for whole in wholes:
        axis = "outer" if len(whole.outer) > 1 else "inner"
        first, *rest = (replace(whole, **{axis: part}) for part in halves(getattr(whole, axis)))
        stages[-1].append(first)
        stages += [[shard] for shard in rest]
    return stages


@pytest.mark.parametrize("family", ["olmo3", "minimax_m2", "opt", "falcon", "granite", "llama4_text", "gemma4_text"])
def test_a_family_computes_the_reference_with_every_operator_split(family):
    rng = random.Random(family)
    changes = {"gemma4_text": SHARED_KV, "opt": {"word_embed_proj_dim": 9}, "falcon": {"alibi": True}}
    config = random_config(rng, family) | changes.get(family, {})
    assert_computes_the_reference(mapped(config, rng, cut_through_each), rng)


def test_layers_in_one_stage_share_a_kv_cache_and_a_later_stage_keeps_a_copy():
    rng = random.Random(0)
    config = random_config(rng, "gemma4_text") | SHARED_KV

    def caches(mapping):
        stages = decode_program(mapping, 1, 20).stages
        return [buffer.name for stage in stages for buffer in stage.addresses if buffer.use == "cache"]

    together = mapped(config, rng, lambda wholes: [wholes])
    assert caches(together) == ["layers.0.attention.cache", "layers.1.attention.cache"]
    assert len(caches(mapped(config, rng, lambda wholes: [[each] for each in wholes]))) == 4
    assert_computes_the_reference(together, rng)


@pytest.mark.parametrize("router", ROUTERS)
def test_options_that_no_one_family_has_work_together(router, monkeypatch):
    def mixed(m):
        rope = m.rope(partial=0.5, interleaved=True)
        m.use_rms_norm(gain_offset=1.0)
        m.embed()
        for _ in m.layers():
            m.norm("attention_norm")
            m.attention(rope=rope, gated=True, qkv_bias=True, qk_norm="full", soft_cap=2.0, temperature=(3, 0.5, 0))
            m.norm("mlp_norm")
            m.router(**ROUTERS[router])
            m.add(Projection, "inward", outputs=5, bias=True, writes="a", adds=False)
            m.experts(hidden=5, gated=False, reads="a", writes="b", adds=False, multiplier=0.5)
            m.add(Projection, "outward", hidden=5, outputs=m.hidden, bias=True, reads="b")
            m.mlp(name="shared_expert", switched=True)
        m.head(bias=True, soft_cap=3.0, multiplier=2.0)

    monkeypatch.setitem(FAMILIES, "mixed", mixed)
    rng = random.Random(router)
    config = random_config(rng, "qwen3_moe") | {"model_type": "mixed", "head_dim": 8, "tie_word_embeddings": False}
    config |= {"num_local_experts": 12, "num_experts_per_tok": 3}
    assert_computes_the_reference(mapped(config, rng, cut_through_each), rng)
