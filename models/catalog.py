"""Built-in models: the dimensions of well-known ones, so that mapping needs no network and no licence."""

import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

TOY = "toy"
"""The one built-in model that comes with weights."""


@dataclass(frozen=True)
class Builtin:
    repo: str
    config: dict[str, Any]


_COLUMNS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)


def _row(repo: str, shared: dict[str, Any], *sizes: int, **more: Any) -> Builtin:
    """`sizes` follow `_COLUMNS`, with 0 for one that the config does not state."""
    columns = {key: size for key, size in zip(_COLUMNS, sizes, strict=True) if size}
    return Builtin(repo, {"dtype": "bfloat16", **shared, **columns, **more})


def _llama3_rope(factor: float) -> dict[str, Any]:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": factor, **bands}}


def _yarn(factor: int, beta_fast: int) -> dict[str, Any]:
    scaling = {"type": "yarn", "factor": factor, "beta_fast": beta_fast, "mscale": 1.0, "mscale_all_dim": 1.0}
    return {"rope_scaling": {**scaling, "original_max_position_embeddings": 4096}}


def _moe(experts: int, chosen: int, inner: int = 0) -> dict[str, Any]:
    return {"num_experts": experts, "num_experts_per_tok": chosen} | ({"moe_intermediate_size": inner} if inner else {})


_TIED: dict[str, Any] = {"tie_word_embeddings": True}
_GPT2 = {"model_type": "gpt2", "dtype": "float32", "eos_token_id": 50256}
_LLAMA = {"model_type": "llama", "rms_norm_eps": 1e-5, "eos_token_id": 2}
_SMOL = {**_LLAMA, **_TIED, "rope_theta": 1e5}
_LLAMA2 = {**_LLAMA, "dtype": "float16"}
_LLAMA3 = {**_LLAMA, **_llama3_rope(8.0), "eos_token_id": 128001}
_LLAMA32 = {**_LLAMA3, **_llama3_rope(32.0), **_TIED}
_MISTRAL = {**_LLAMA, "model_type": "mistral", "sliding_window": 4096}
_MIXTRAL = {**_LLAMA, "model_type": "mixtral", "rope_theta": 1e6}
_QWEN2 = {"model_type": "qwen2", "rope_theta": 1e6, "eos_token_id": 151645}
_QWEN3 = {**_QWEN2, "model_type": "qwen3"}
_QWEN3_MOE = {**_QWEN2, "model_type": "qwen3_moe", "norm_topk_prob": True}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "sliding_window": 128,
    "eos_token_id": 200002,
    "quantization_config": {"quant_method": "mxfp4"},
}
_FP8: dict[str, Any] = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_SIGMOID_ROUTED = {
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
_DEEPSEEK = {**_SIGMOID_ROUTED, **_MLA, **_FP8, **_yarn(40, 32), "n_group": 8, "topk_group": 4, "eos_token_id": 1}
_DEEPSEEK_V3 = {**_DEEPSEEK, "model_type": "deepseek_v3"}
_DEEPSEEK_V32 = {**_DEEPSEEK, **_INDEXER, "model_type": "deepseek_v32"}
_KIMI = {**_SIGMOID_ROUTED, **_MLA, **_FP8, **_yarn(32, 1), "model_type": "kimi_k2", "eos_token_id": 163585}
_KIMI |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.827, "rope_theta": 5e4}
_GLM = {**_SIGMOID_ROUTED, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_GLM4 = {**_GLM, "model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
_GLM5 = {**_GLM, **_MLA, **_INDEXER, "model_type": "glm_moe_dsa", "rope_interleave": True, "index_n_heads": 32}
_GLM5 |= {"indexer_rope_interleave": True, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
_MINIMAX = {**_FP8, "model_type": "minimax_m2", "rope_theta": 5e6, "rotary_dim": 64}
_GEMMA3 = {"model_type": "gemma3_text", "sliding_window": 1024, "query_pre_attn_scalar": 168, "eos_token_id": [1, 106]}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "sliding_window": 1024,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "eos_token_id": [1, 106],
}
_LLAMA4 = {"model_type": "llama4_text", "intermediate_size_mlp": 16384, "attention_chunk_size": 8192}
_QWEN_HYBRID = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
    "rope_theta": 1e7,
}
_QWEN3_NEXT = {**_QWEN3_MOE, **_QWEN_HYBRID, "model_type": "qwen3_next", "shared_expert_intermediate_size": 512}
_QWEN35 = {**_QWEN_HYBRID, "model_type": "qwen3_5_text", "mamba_ssm_dtype": "float32", "eos_token_id": 248044}
_QWEN35_MOE = {**_QWEN35, "model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 1024}

# fmt: off
CATALOG: dict[str, Builtin] = {
    #                  layers, hidden, heads, KV heads, head size, MLP width, vocabulary, context
    "distilgpt2": _row("distilbert/distilgpt2", _GPT2,
                       6, 768, 12, 0, 0, 0, 50257, 1024),
    "gpt2": _row("openai-community/gpt2", _GPT2,
                       12, 768, 12, 0, 0, 0, 50257, 1024),
    "smollm2-135m-instruct": _row("HuggingFaceTB/SmolLM2-135M-Instruct", _SMOL,
                       30, 576, 9, 3, 0, 1536, 49152, 8192),
    "llama-2-7b": _row("meta-llama/Llama-2-7b-hf", _LLAMA2,
                       32, 4096, 32, 32, 0, 11008, 32000, 4096),
    "llama-2-13b": _row("meta-llama/Llama-2-13b-hf", _LLAMA2,
                       40, 5120, 40, 40, 0, 13824, 32000, 4096),
    "llama-3.1-8b": _row("meta-llama/Llama-3.1-8B", _LLAMA3,
                       32, 4096, 32, 8, 0, 14336, 128256, 131072),
    "llama-3.1-70b": _row("meta-llama/Llama-3.1-70B", _LLAMA3,
                       80, 8192, 64, 8, 0, 28672, 128256, 131072),
    "llama-3.1-405b": _row("meta-llama/Llama-3.1-405B", _LLAMA3,
                       126, 16384, 128, 8, 0, 53248, 128256, 131072),
    "llama-3.3-70b": _row("meta-llama/Llama-3.3-70B-Instruct", _LLAMA3,
                       80, 8192, 64, 8, 0, 28672, 128256, 131072),
    "llama-3.2-1b": _row("meta-llama/Llama-3.2-1B", _LLAMA32,
                       16, 2048, 32, 8, 64, 8192, 128256, 131072),
    "mistral-7b-v0.1": _row("mistralai/Mistral-7B-v0.1", _MISTRAL,
                       32, 4096, 32, 8, 0, 14336, 32000, 32768),
    "mixtral-8x7b": _row("mistralai/Mixtral-8x7B-v0.1", _MIXTRAL,
                       32, 4096, 32, 8, 0, 14336, 32000, 32768, **_moe(8, 2)),
    "qwen2.5-0.5b": _row("Qwen/Qwen2.5-0.5B", _QWEN2,
                       24, 896, 14, 2, 0, 4864, 151936, 32768, **_TIED, eos_token_id=151643),
    "qwen2.5-7b": _row("Qwen/Qwen2.5-7B-Instruct", _QWEN2,
                       28, 3584, 28, 4, 0, 18944, 152064, 32768),
    "qwen3-0.6b": _row("Qwen/Qwen3-0.6B", _QWEN3,
                       28, 1024, 16, 8, 128, 3072, 151936, 40960, **_TIED),
    "qwen3-8b": _row("Qwen/Qwen3-8B", _QWEN3,
                       36, 4096, 32, 8, 128, 12288, 151936, 40960),
    "qwen3-32b": _row("Qwen/Qwen3-32B", _QWEN3,
                       64, 5120, 64, 8, 128, 25600, 151936, 40960),
    "qwen3-30b-a3b": _row("Qwen/Qwen3-30B-A3B", _QWEN3_MOE,
                       48, 2048, 32, 4, 128, 6144, 151936, 40960, **_moe(128, 8, 768)),
    "qwen3-235b-a22b": _row("Qwen/Qwen3-235B-A22B", _QWEN3_MOE,
                       94, 4096, 64, 4, 128, 12288, 151936, 40960, **_moe(128, 8, 1536)),
    "qwen3-coder-480b-a35b": _row("Qwen/Qwen3-Coder-480B-A35B-Instruct", _QWEN3_MOE,
                       62, 6144, 96, 8, 128, 8192, 151936, 262144, **_moe(160, 8, 2560), rope_theta=1e7),
    "qwen3-next-80b-a3b": _row("Qwen/Qwen3-Next-80B-A3B-Instruct", _QWEN3_NEXT,
                       48, 2048, 16, 2, 256, 5120, 151936, 262144, **_moe(512, 10, 512), linear_num_value_heads=32),
    "qwen3.5-27b": _row("Qwen/Qwen3.5-27B", _QWEN35,
                       64, 5120, 24, 4, 256, 17408, 248320, 262144, linear_num_value_heads=48),
    "qwen3.5-35b-a3b": _row("Qwen/Qwen3.5-35B-A3B", {**_QWEN35_MOE, "shared_expert_intermediate_size": 512},
                       40, 2048, 16, 2, 256, 0, 248320, 262144, **_moe(256, 8, 512), linear_num_value_heads=32),
    "qwen3.5-397b-a17b": _row("Qwen/Qwen3.5-397B-A17B", _QWEN35_MOE,
                       60, 4096, 32, 2, 256, 0, 248320, 262144, **_moe(512, 10, 1024), linear_num_value_heads=64),
    "gpt-oss-20b": _row("openai/gpt-oss-20b", _GPT_OSS,
                       24, 2880, 64, 8, 64, 2880, 201088, 131072, **_moe(32, 4)),
    "gpt-oss-120b": _row("openai/gpt-oss-120b", _GPT_OSS,
                       36, 2880, 64, 8, 64, 2880, 201088, 131072, **_moe(128, 4)),
    "gemma-3-27b": _row("google/gemma-3-27b-it", _GEMMA3,
                       62, 5376, 32, 16, 128, 21504, 262208, 131072),
    "gemma-4-26b-a4b": _row("google/gemma-4-26B-A4B", _GEMMA4,
                       30, 2816, 16, 8, 256, 2112, 262144, 262144, num_global_key_value_heads=2,
                       enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704),
    "gemma-4-31b": _row("google/gemma-4-31B-it", _GEMMA4,
                       60, 5376, 32, 16, 256, 21504, 262144, 262144, num_global_key_value_heads=4),
    "llama-4-scout": _row("meta-llama/Llama-4-Scout-17B-16E-Instruct", _LLAMA4,
                       48, 5120, 40, 8, 128, 8192, 202048, 10485760, **_moe(16, 1), **_llama3_rope(8.0)),
    "llama-4-maverick": _row("meta-llama/Llama-4-Maverick-17B-128E-Instruct", _LLAMA4,
                       48, 5120, 40, 8, 128, 8192, 202048, 1048576, **_moe(128, 1), interleave_moe_layer_step=2,
                       use_qk_norm=False),
    "glm-4.7": _row("zai-org/GLM-4.7", _GLM4,
                       92, 5120, 96, 8, 128, 12288, 151552, 202752, **_moe(160, 8, 1536)),
    "glm-5": _row("zai-org/GLM-5", _GLM5,
                       78, 6144, 64, 0, 0, 12288, 154880, 202752, **_moe(256, 8, 2048)),
    "minimax-m2.5": _row("MiniMaxAI/MiniMax-M2.5", _MINIMAX,
                       62, 3072, 48, 8, 128, 1536, 200064, 196608, **_moe(256, 8)),
    "deepseek-v3": _row("deepseek-ai/DeepSeek-V3", _DEEPSEEK_V3,
                       61, 7168, 128, 0, 0, 18432, 129280, 163840, **_moe(256, 8, 2048)),
    "deepseek-r1": _row("deepseek-ai/DeepSeek-R1", _DEEPSEEK_V3,
                       61, 7168, 128, 0, 0, 18432, 129280, 163840, **_moe(256, 8, 2048)),
    "deepseek-v3.2": _row("deepseek-ai/DeepSeek-V3.2", _DEEPSEEK_V32,
                       61, 7168, 128, 0, 0, 18432, 129280, 163840, **_moe(256, 8, 2048)),
    "kimi-k2": _row("moonshotai/Kimi-K2-Instruct", _KIMI,
                       61, 7168, 64, 0, 0, 18432, 163840, 131072, **_moe(384, 8, 2048)),
}
# fmt: on


def builtin_names() -> tuple[str, ...]:
    return (TOY, *CATALOG)


def suggest_builtin(name: str) -> str:
    """End a message about an unknown name. It suggests only models that have every number and word of that name."""
    numbers, words = _terms(name[:100])

    def could_be(builtin: str) -> bool:
        own_numbers, own_words = _terms(builtin)
        return numbers <= own_numbers and all(get_close_matches(word, own_words, 1, 0.75) for word in words)

    near = [builtin for builtin in builtin_names() if could_be(builtin)] if words else []
    hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    return f"{hint}`waferscale list` shows the built-in names."


def _terms(name: str) -> tuple[set[str], set[str]]:
    """Split a name into its numbers and its words, less the words that say how a model was tuned."""
    numbers, words = (set(re.findall(pattern, name.lower())) for pattern in (r"\d+(?:\.\d+)?", "[a-z]+"))
    return numbers, words - {"instruct", "it", "chat", "base", "hf"}
