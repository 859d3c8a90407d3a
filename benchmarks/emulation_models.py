"""Configs of 158 to 308 million parameters, one for each kind of operator that no small published model has."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

_COMMON = {"vocab_size": 32_000, "max_position_embeddings": 1024, "tie_word_embeddings": False, "rms_norm_eps": 1e-6}
_CONFIGS = {
    "MLA": _COMMON
    | {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 8,
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "first_k_dense_replace": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 384,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "Gated DeltaNet": _COMMON
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 2,
        "hidden_size": 1024,
        "intermediate_size": 2816,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    "MoE": _COMMON
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 6,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 384,
    },
}


def model_folders() -> Iterator[tuple[str, str]]:
    """Yield each model's name and a temporary folder with its config, which lasts until the next."""
    for name, config in _CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            yield name, folder
