"""What MLA, sparse attention and the recurrent layers keep and cost. `test_execution.py` checks their values."""

import random

import numpy as np
import pytest
from small_problems import mesh
from stateful_configs import stateful_config

import waferscale
from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.builder import Builder, Pass
from waferscale.mapper.lowering.rules import build
from waferscale.mapper.problem import MappingProblem, Shard
from waferscale.models.load import load_model


def lowered(model, name, context, batch=1, **options):
    """One operator of the first layer, on 512x256 cores."""
    spec = load_model(model).spec
    problem = MappingProblem(spec, mesh(512, 512), context, batch, **options)
    b = Builder(problem, 0, 512, 256, Pass(1, context))
    build(b, next(Shard.whole(index, op) for index, op in enumerate(spec.ops) if op.name == f"layers.0.{name}"))
    return b


def cycles(b):
    return sum(step.cost(b.context).cycles for step in b.steps)


def caches(b):
    return {buffer.name.rpartition(".")[2]: buffer for buffer in b.resident if buffer.use == "cache"}


def test_scratch_does_not_grow_with_the_context_and_the_cache_is_not_padded():
    short, long = (lowered("deepseek-v3", "attention", context) for context in (4096, 131072))
    assert sum(each.bytes for each in short.scratch) == sum(each.bytes for each in long.scratch)
    assert sum(each.bytes for each in caches(long).values()) * 512 * 256 == 131072 * 576 * 2


def test_sparse_attention_costs_little_more_at_a_longer_context():
    short, long = (cycles(lowered("deepseek-v3.2", "attention", context)) for context in (16384, 131072))
    assert short < long < 1.2 * short
    assert long < cycles(lowered("deepseek-v3", "attention", 131072)) / 4


def test_caches_and_state_have_their_own_types():
    sparse = caches(lowered("deepseek-v3.2", "attention", 1024, kv_dtype="fp8"))
    assert (sparse["cache"].bits, sparse["rope_cache"].bits) == (8, 16)
    declared = caches(lowered("qwen3.5-27b", "attention", 1024, batch=64, activation_dtype="fp16"))
    assert (declared["state"].bits, declared["conv_state"].bits) == (32, 16)
    assert declared["state"].elements * 512 * 256 == 64 * 48 * 128 * 128


def test_a_latent_cache_larger_than_a_wafer_is_split_by_sequence():
    spec = load_model(stateful_config(random.Random(0), "deepseek_v3") | {"num_hidden_layers": 1}).spec
    problem = MappingProblem(spec, mesh(4, 4, 2048), 64, batch=100, wafers=None)
    pieces = [shard for stage in map_problem(problem).stages for shard in stage.shards if shard.op.shards_batch]
    assert problem.cache_bytes > problem.wafer_bytes
    assert len(pieces) > 1 and all(len(piece.outer) == piece.op.heads for piece in pieces)


@pytest.mark.parametrize("family", ["deepseek_v32", "nemotron_h"])
def test_narrow_types_stay_near_the_reference(family):
    """Rounding may change a few choices of tokens or experts, so most steps are held to the reference, not all."""
    config = stateful_config(random.Random(1), family) | {"index_topk": 3, "index_n_heads": 16}
    options = {"dtype": "int8", "kv_dtype": "fp8", "activation_dtype": "fp16", "mesh": (5, 4), "context": 32}
    result = waferscale.run(config, random_weights=True, prompt_ids=[3, 1, 4, 1, 5], tokens=20, verify=True, **options)
    assert np.isfinite(result.verification.max_logit_error)
    assert result.verification.rms_logit_error < 0.15
