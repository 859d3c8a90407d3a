"""Seeded models and meshes with awkward sizes."""

from dataclasses import replace

from family_variants import VARIANTS
from stateful_configs import STATEFUL, stateful_config

from waferscale.mapper.driver import fits
from waferscale.mapper.problem import GEMM_ALGORITHMS, OBJECTIVES, MappingProblem
from waferscale.models.load import load_model
from waferscale.models.sizes import weight_bytes
from waferscale.wafer.hardware.file import load_hardware
from waferscale.wafer.ir.collectives import ALGORITHMS

FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gpt_oss")


def mesh(width, height, sram_bytes=49152, **changes):
    return replace(
        load_hardware("wse3"), width=width, height=height, sram_bytes=sram_bytes, **{"code_reserve_bytes": 0, **changes}
    )


def random_config(rng, family=None):
    family = family or rng.choice(FAMILIES)
    if family in STATEFUL:
        return stateful_config(rng, family)
    shared = {"model_type": family, "vocab_size": rng.randint(20, 90), "tie_word_embeddings": rng.random() < 0.5}
    layers, inner = rng.randint(1, 3), rng.randint(3, 60)
    if family == "gpt2":
        heads = rng.randint(1, 5)
        sizes = {"n_embd": heads * rng.randint(2, 9), "n_head": heads, "n_inner": inner}
        return {**shared, **sizes, "n_layer": layers, "n_positions": 40}
    kv_heads, experts = rng.randint(1, 4), rng.randint(2, 6)
    heads = kv_heads * rng.randint(1, 3)
    config = {
        **shared,
        "hidden_size": heads * rng.randint(2, 7),
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 2 * rng.randint(1, 7),
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    }
    if family in ("mistral", "gpt_oss"):
        config["sliding_window"] = rng.randint(2, 12)
    if family in ("mixtral", "qwen3_moe", "gpt_oss"):
        config |= {"num_local_experts": experts, "num_experts_per_tok": rng.randint(1, min(experts, 3))}
    if family == "qwen3_moe":
        config |= {"moe_intermediate_size": inner, "norm_topk_prob": rng.random() < 0.5}
    if family in VARIANTS:
        config = {
            key: value
            for key, value in (config | VARIANTS[family](rng, config)).items()
            if value is not None or "softcap" in key
        }
    return config


def random_problem(rng, family=None):
    """Wafers that hold from a small part of one layer up to several whole models."""
    spec = load_model(random_config(rng, family), dtype="fp32").spec
    width, height = rng.randint(1, 19), rng.randint(1, 19)
    sram_bytes = int(weight_bytes(spec) * rng.choice([0.1, 0.3, 1, 3, 10]) / (width * height)) + rng.choice([150, 600])
    reserve = rng.choice([0, 64])
    return MappingProblem(
        spec,
        mesh(width, height, sram_bytes + reserve, code_reserve_bytes=reserve),
        context=rng.randint(3, 40),
        batch=rng.randint(1, 3),
        wafers=rng.choice([1, None, None, None]),
        kv_dtype="fp32",
        objective=rng.choice(OBJECTIVES[:3]),
        region=rng.choice([None] * 5 + [(rng.randint(1, width), rng.randint(1, height))]),
        layers_per_stage=rng.choice([None] * 4 + [1, 2]),
        strategy=rng.choice(["optimiser"] * 4 + ["first-fit", "random"]),
        reduce=rng.choice([None, *ALGORITHMS]),
        product=rng.choice([None, *GEMM_ALGORITHMS]),
        microbatch=rng.choice([1, 1, 1, 3]),
    )


def first_problem(rng, fitting, family=None):
    """The first random problem that fits, or the first that does not."""
    while fits(problem := random_problem(rng, family)) != fitting:
        pass
    return problem
