"""Seeded configs with awkward sizes, for the families with MLA, an indexer, Gated DeltaNet or Mamba-2."""

LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa")
STATEFUL = (*LATENT, "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h")


def stateful_config(rng, family):
    def flip():
        return rng.random() < 0.5

    layers, heads, groups = rng.randint(1, 3), rng.randint(1, 5), rng.randint(1, 4)
    expert_groups = rng.randint(1, 2)
    config = {
        "model_type": family,
        "vocab_size": rng.randint(20, 60),
        "hidden_size": heads * rng.randint(3, 9),
        "intermediate_size": rng.randint(3, 30),
        "moe_intermediate_size": rng.randint(3, 12),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "num_experts_per_tok": 2,
        "norm_topk_prob": flip(),
        "attention_bias": flip(),
        "max_position_embeddings": 64,
        "rope_theta": 500.0,
    }
    routing = {"n_routed_experts": 3 * expert_groups, "n_group": expert_groups, "topk_group": 1}
    routing |= {"routed_scaling_factor": 1.5, "n_shared_experts": 1}
    if family in LATENT:
        return config | routing | _latent(rng, family, layers)
    config["head_dim"] = 4 * rng.randint(1, 3)
    if family == "nemotron_h":
        pattern = "M" + "".join(rng.choices("M*-E", k=layers))
        mamba = {"n_groups": groups, "mamba_num_heads": groups * rng.randint(1, 3), "mamba_head_dim": rng.randint(1, 7)}
        mamba |= {"ssm_state_size": rng.randint(1, 9), "conv_kernel": rng.randint(2, 4)}
        mamba |= {"use_bias": flip(), "use_conv_bias": flip(), "mlp_bias": flip(), "attention_bias": False}
        moe = {"moe_shared_expert_intermediate_size": 5, "moe_latent_size": rng.choice([None, rng.randint(2, 9)])}
        return config | routing | mamba | moe | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return config | {
        "layer_types": ["linear_attention", *rng.choices(["linear_attention", "full_attention"], k=layers - 1)],
        "linear_num_key_heads": groups,
        "linear_num_value_heads": groups * rng.randint(1, 3),
        "linear_key_head_dim": rng.randint(2, 9),
        "linear_value_head_dim": rng.randint(2, 7),
        "linear_conv_kernel_dim": rng.randint(2, 4),
        "partial_rotary_factor": 0.5,
        "num_experts": 3,
        "shared_expert_intermediate_size": 5,
    }


def _latent(rng, family, layers):
    sparse, rope_dim = family in ("deepseek_v32", "glm_moe_dsa"), 2 * rng.randint(1, 4)
    config = {
        "q_lora_rank": rng.randint(3, 20) if sparse or rng.random() < 0.5 else None,
        "kv_lora_rank": rng.randint(3, 20),
        "qk_nope_head_dim": rng.randint(1, 9),
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": rng.randint(1, 9),
        "first_k_dense_replace": 1,
    }
    if rng.random() < 0.5:
        config["rope_scaling"] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
        config["rope_scaling"] |= {"mscale": rng.choice([0.7, 1.0]), "mscale_all_dim": 0.7}
    if family == "deepseek_v2":
        config |= {"topk_method": rng.choice(["greedy", "group_limited_greedy"]), "norm_topk_prob": False}
    elif not sparse:
        config["rope_interleave"] = rng.random() < 0.5
    else:
        config |= {"index_n_heads": rng.randint(1, 9), "index_head_dim": rope_dim + rng.randint(0, 7)}
        config["index_topk"] = rng.randint(1, 9)
    if family == "glm_moe_dsa":
        config["indexer_types"] = ["full", *rng.choices(["full", "shared"], k=layers - 1)]
    return config
