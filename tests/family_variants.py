"""Seeded settings that switch each family's own features on and off. transformers accepts them all."""

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def flags(rng, *keys):
    return {key: rng.random() < 0.5 for key in keys}


def windows(rng, config):
    kinds = rng.choices((SLIDING, FULL), k=config["num_hidden_layers"])
    return {"layer_types": kinds, "sliding_window": rng.randint(2, 12)}


def experts(rng, key="num_local_experts", chosen_key="num_experts_per_tok"):
    count = rng.randint(2, 6)
    return {key: count, chosen_key: rng.randint(1, min(count, 3))}


def whole_heads(rng, config):
    """The heads share out the hidden vector."""
    head_dim = 4 * rng.randint(1, 3)
    return {"hidden_size": head_dim * config["num_attention_heads"], "head_dim": None}


def some_rope(rng, config):
    return {"no_rope_layers": [rng.randint(0, 1) for _ in range(config["num_hidden_layers"])]}


def phi3(rng, config):
    heads, share = whole_heads(rng, config), rng.choice((0.5, 1.0))
    pairs = int(heads["hidden_size"] // config["num_attention_heads"] * share) // 2
    factors = {key: [rng.uniform(1, 4) for _ in range(pairs)] for key in ("short_factor", "long_factor")}
    return heads | {
        "partial_rotary_factor": share,
        "original_max_position_embeddings": rng.choice((8, 48)),
        "rope_scaling": rng.choice((None, {"type": "longrope", **factors}, {"type": "su", **factors})),
        "sliding_window": rng.choice((None, 5)),
    }


def gpt_neox(rng, config):
    rope = {"rotary_pct": rng.choice((0.25, 0.5, 1.0)), "rotary_emb_base": 300, "rope_theta": None}
    return whole_heads(rng, config) | rope | flags(rng, "use_parallel_residual", "attention_bias")


def falcon(rng, config):
    grouped = {"new_decoder_architecture": True, "num_kv_heads": config["num_key_value_heads"]}
    block = rng.choice(
        (grouped | {"num_ln_in_parallel_attn": rng.randint(1, 2)}, flags(rng, "multi_query", "parallel_attn"))
    )
    return whole_heads(rng, config) | block | flags(rng, "bias", "alibi") | {"ffn_hidden_size": rng.randint(3, 60)}


def opt(rng, config):
    sizes = {"ffn_dim": rng.randint(3, 60), "word_embed_proj_dim": rng.choice((None, rng.randint(3, 40)))}
    return whole_heads(rng, config) | sizes | flags(rng, "do_layer_norm_before", "enable_bias")


def olmo2(rng, config):
    return flags(rng, "attention_bias")


def olmo3(rng, config):
    return windows(rng, config) | {"rope_theta": 5e5, "rope_scaling": rng.choice((None, YARN))}


def smollm3(rng, config):
    return some_rope(rng, config) | {"sliding_window": 4} | flags(rng, "use_sliding_window", "mlp_bias")


def granite(rng, config):
    keys = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
    return {key: rng.uniform(0.3, 2) for key in keys} | flags(rng, "attention_bias", "mlp_bias")


def gemma2(rng, config):
    caps = {key: rng.choice((None, 1.5, 30.0)) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    return windows(rng, config) | caps | {"query_pre_attn_scalar": rng.randint(2, 20)}


def gemma3_text(rng, config):
    rope = {"rope_local_base_freq": 30.0, "rope_scaling": rng.choice((None, {"rope_type": "linear", "factor": 8.0}))}
    return windows(rng, config) | rope | {"query_pre_attn_scalar": rng.randint(2, 20)}


def gemma4_text(rng, config):
    kinds = rng.choice(([FULL], [SLIDING, FULL]))
    shared = [*rng.choices(kinds, k=rng.randint(0, 1)), FULL] if rng.random() < 0.6 else []
    return {
        "layer_types": kinds + shared,
        "num_hidden_layers": len(kinds + shared),
        "num_kv_shared_layers": len(shared),
        "sliding_window": rng.randint(2, 12),
        "global_head_dim": 2 * rng.randint(1, 9),
        "num_global_key_value_heads": rng.choice((None, 1)),
        "hidden_size_per_layer_input": rng.choice((0, rng.randint(2, 30))),
        "vocab_size_per_layer_input": config["vocab_size"],
        "moe_intermediate_size": rng.randint(3, 30),
        "final_logit_softcapping": rng.choice((None, 2.0)),
        **experts(rng, "num_experts", "top_k_experts"),
        **flags(rng, "attention_k_eq_v", "attention_bias", "enable_moe_block", "use_double_wide_mlp"),
    }


def llama4_text(rng, config):
    return {
        "attention_chunk_size": rng.randint(2, 12),
        "floor_scale": rng.randint(2, 6),
        "attn_scale": 0.5,
        "interleave_moe_layer_step": rng.randint(1, 2),
        "intermediate_size_mlp": rng.randint(3, 60),
        "rope_scaling": rng.choice((None, YARN)),
        **some_rope(rng, config),
        **experts(rng),
        **flags(rng, "use_qk_norm", "attn_temperature_tuning"),
    }


def glm4_moe(rng, config):
    groups = rng.randint(1, 4)
    return {
        "n_routed_experts": groups * rng.randint(2, 4),
        "n_group": groups,
        "topk_group": rng.randint(1, groups),
        "num_experts_per_tok": rng.randint(1, 2),
        "n_shared_experts": rng.randint(1, 2),
        "moe_intermediate_size": rng.randint(3, 20),
        "first_k_dense_replace": rng.randint(0, 1),
        "routed_scaling_factor": rng.choice((1.0, 2.5)),
        "rope_scaling": rng.choice((None, YARN)) if config["head_dim"] % 4 == 0 else None,
        **flags(rng, "use_qk_norm", "attention_bias", "norm_topk_prob"),
    }


def minimax_m2(rng, config):
    return experts(rng) | {"head_dim": 8, "rotary_dim": rng.choice((2, 4, 8))}


def phi(rng, config):
    return {"head_dim": 8, "partial_rotary_factor": rng.choice((0.25, 0.5)), "tie_word_embeddings": False}


def cohere2(rng, config):
    return whole_heads(rng, config) | windows(rng, config) | {"logit_scale": 0.5}


def ministral3(rng, config):
    return {"rope_parameters": YARN | {"original_max_position_embeddings": 3, "llama_4_scaling_beta": 0.5}}


def qwen2_moe(rng, config):
    sizes = {key: rng.randint(3, 20) for key in ("moe_intermediate_size", "shared_expert_intermediate_size")}
    return experts(rng, "num_experts") | sizes | flags(rng, "norm_topk_prob")


def ernie4_5_moe(rng, config):
    sizes = {"moe_intermediate_size": rng.randint(3, 20), "moe_num_shared_experts": rng.randint(0, 2)}
    return experts(rng, "moe_num_experts", "moe_k") | sizes | {"moe_layer_start_index": 0}


VARIANTS = {
    each.__name__: each
    for each in (
        *(phi3, gpt_neox, falcon, opt, olmo2, olmo3, smollm3, granite),
        *(gemma2, gemma3_text, gemma4_text, llama4_text, glm4_moe, minimax_m2),
        *(phi, cohere2, ministral3, qwen2_moe, ernie4_5_moe),
    )
}
"""By `model_type`: a function from the random numbers and a Llama's config to the keys that it changes."""
