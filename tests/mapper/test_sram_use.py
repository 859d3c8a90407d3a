"""SRAM goes to weights and KV cache, and what does not is itemised."""

from small_problems import mesh

import waferscale as ws
from waferscale.mapper.driver import map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.problem import MappingProblem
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
