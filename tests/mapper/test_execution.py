"""Random models on random meshes: the cores compute what NumPy does, and move what the analysis and the oracle say."""

import random
from dataclasses import replace
from itertools import product

import pytest
from family_variants import VARIANTS
from hf_checkpoints import recorded_cases
from mesh_checks import assert_computes_the_reference
from small_problems import FAMILIES, first_problem, mesh
from stateful_configs import STATEFUL, stateful_config

from waferscale.common.errors import NoFit
from waferscale.mapper.driver import map_problem
from waferscale.mapper.problem import Mapping, MappingProblem, PlacedStage, Shard
from waferscale.models.load import load_model
from waferscale.models.ops import Indexer, LatentAttention, Recurrent
from waferscale.models.quantization.formats import choose_format
from waferscale.wafer.ir.program import Region


@pytest.mark.parametrize("seed", range(40))
def test_a_problem_that_does_not_fit_fails_with_numbers(seed):
    with pytest.raises(NoFit) as caught:
        map_problem(first_problem(random.Random(seed), fitting=False))
    assert caught.value.needed_bytes > caught.value.available_bytes >= 0


@pytest.mark.parametrize(("family", "seed"), [*product([*FAMILIES, *VARIANTS], range(4)), *product(STATEFUL, range(3))])
def test_a_mapping_computes_the_reference(family, seed):
    rng = random.Random(f"{family} {seed}")
    problem = first_problem(rng, True, family)
    assert_computes_the_reference(map_problem(problem), rng, seed)


@pytest.mark.parametrize(
    "case", ["qwen4", "qwen4_moe", "kimi_linear", "jamba", "falcon_h1", "falcon_h1_no_norm", "hy_v3"]
)
def test_a_hybrid_computes_the_reference_across_small_wafers(case):
    rng, spec = random.Random(case), load_model(recorded_cases()[case]["config"], dtype="fp32").spec
    hardware = mesh(rng.randint(3, 11), rng.randint(3, 7), 1536)
    problem = MappingProblem(spec, hardware, 20, batch=2, wafers=None, kv_dtype="fp32")
    assert_computes_the_reference(map_problem(problem), rng, 0)


def test_roots_wait_for_a_multicast_from_other_roots():
    """The selected tokens' ranks come from the middle of the row, and each head's roots read them."""
    spec = load_model(recorded_cases()["qwen4"]["config"], dtype="fp32").spec
    problem = MappingProblem(spec, mesh(6, 8), 20, kv_dtype="fp32", region=(6, 8))
    assert_computes_the_reference(map_problem(problem), random.Random(0), 0)


def in_pieces(spec, pieces):
    """Give every operator a wafer of its own, or several for those that `pieces` splits."""
    shards = [piece for each in enumerate(spec.ops) for piece in pieces(Shard.whole(*each))]
    return tuple(PlacedStage(s.name, Region(wafer, 0, 0, 3 + wafer % 8, 5), (s,)) for wafer, s in enumerate(shards))


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "glm_moe_dsa", "qwen3_next", "nemotron_h"])
def test_stateful_operators_split_by_heads_groups_and_sequences(family):
    def pieces(whole):
        if not isinstance(whole.op, LatentAttention | Indexer | Recurrent):
            return [whole]
        parts = (range(22), range(22, 64)) if whole.op.shards_batch else [whole.inner]
        outers = filter(None, (whole.outer[:1], whole.outer[1:]))
        return [replace(whole, outer=outer, inner=inner) for outer in outers for inner in parts]

    rng = random.Random(family)
    sizes = {"num_attention_heads": 3, "num_key_value_heads": 3, "index_topk": 4, "n_groups": 3, "mamba_num_heads": 6}
    sizes |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    spec = load_model(stateful_config(rng, family) | sizes, dtype="fp32").spec
    if family == "qwen3_next":  # Rates in a wider type than the other projections get a matmul of their own.
        narrow = (("v", choose_format("bf16")),)
        spec = replace(spec, ops=tuple(replace(op, formats=narrow) for op in spec.ops))
    problem = MappingProblem(spec, mesh(10, 5, 8192), 60, batch=3, wafers=None, kv_dtype="fp32")
    assert_computes_the_reference(Mapping(problem, in_pieces(spec, pieces)), rng, 0)
