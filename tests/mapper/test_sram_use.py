"""SRAM goes to weights and KV cache, and what does not is itemised."""

import random

import pytest
from family_variants import VARIANTS
from small_problems import FAMILIES, mesh, random_config
from stateful_configs import STATEFUL

import waferscale as ws
from waferscale.mapper.cost_model import PassCosts
from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.allocate import peak_bytes
from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.lowering.rules import build
from waferscale.mapper.problem import GEMM_ALGORITHMS, MappingProblem, Shard
from waferscale.mapper.shapes import Shapes
from waferscale.models.load import load_model

ONE_HEAD = {"model_type": "llama", "hidden_size": 6, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
ONE_HEAD |= {"num_attention_heads": 1, "head_dim": 4, "attention_bias": True, "mlp_bias": True}


def test_the_overhead_worked_by_hand():
    sram = ws.map_model(ONE_HEAD, mesh="4x4", region="4x4", dtype="fp32", context=6, mapper=lambda g: [g]).sram
    # Three gains of 6 take 2 places on each of 16 cores, and every core has room for a RoPE frequency.
    assert sram.overhead.copy_bytes == 4 * (3 * (32 - 6) + 16)
    assert sram.overhead.kv_padding_bytes == 4 * 2 * (16 * 2 * 2 - 6 * 4)  # Each core has 2 slots of 2 features.
    lost = sram.overhead.copy_bytes + sram.overhead.padding_bytes + sram.overhead.scale_bytes
    assert sram.weight_bytes - lost == 4 * ws.inspect(ONE_HEAD).params


def test_expert_biases_are_stored_once():
    config = {
        **ONE_HEAD,
        "model_type": "gpt_oss",
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
    }
    problem = MappingProblem(load_model({**config, "num_key_value_heads": 1}).spec, mesh(4, 4), 4, region=(4, 4))
    (stage,) = decode_program(map_problem(problem), 1, 4).stages
    (bias,) = (buffer for buffer in stage.addresses if buffer.name.endswith("experts.up_bias+gate_bias"))
    assert 16 * bias.elements == 8 * 2 * 8


def test_spare_columns_hold_the_kv_cache_of_other_sequences():
    prompts = [[1, 2, 3], [4], [5, 6], [7, 7, 7, 1], [2]]
    options = {"dtype": "fp32", "context": 12, "tokens": 5, "random_weights": True, "mesh": "7x3", "verify": True}
    result = ws.run(ONE_HEAD, prompt_ids=prompts, region="7x3", mapper=lambda graph: [graph], **options)
    (stage,) = result.stages
    # One head of two RoPE pairs can use two columns, so three groups of them take two sequences each.
    assert stage.cache_bytes < 5 * 4 * 2 * 2 * 4
    assert result.verification.max_logit_error < 1e-5


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS, *STATEFUL])
def test_the_search_budgets_the_scratch_that_is_allocated(family):
    rng = random.Random(family)
    problem = MappingProblem(load_model(random_config(rng, family)).spec, mesh(7, 7), 20, batch=3)
    shapes = Shapes(problem)
    for product in (None, *(GEMM_ALGORITHMS if problem.can_shard_tokens else ["broadcast"])):
        costs = PassCosts(problem, shapes, 3, 20, product)
        for op in problem.spec.distinct_ops[: -1 if product else None]:
            shard = Shard.whole(problem.spec.ops.index(op), op)
            for rows, columns in ((1, 1), (1, 4), (5, 1), (2, 2), (rng.randint(2, 7), rng.randint(2, 7))):
                build(b := Builder(problem, 0, rows, columns, costs.work), shard)
                assert costs.scratch_bytes(shard)[rows - 1, columns - 1] == peak_bytes(b.scratch, b.steps), op.name
