"""Models that do not exist yet, with the usual proportions.

`dense-40b` is a Llama of 40 billion parameters. `moe-120b-a5b` is a MoE of 120 billion, of which a token uses 5.
"""

import re
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt

_SIZE = r"(\d+(?:\.\d+)?)\s*([mbt])"
_DENSE = re.compile(rf"dense[\s_-]*{_SIZE}", re.IGNORECASE)
_MOE = re.compile(rf"moe[\s_-]*{_SIZE}(?:[\s_-]*a{_SIZE})?", re.IGNORECASE)
_UNITS = {"m": 1e6, "b": 1e9, "t": 1e12}
_SMALLEST, _LARGEST = 1e7, 1e14

# Llama 3.1 has 128, 102 and 130 features for each layer at 8B, 70B and 405B, and MLPs of 3.5, 3.5 and 3.25 x hidden.
_HIDDEN_PER_LAYER = 120
_MLP_RATIO = 3.5
# MoEs are deeper: Qwen3 has 43 features for each layer, GLM-4.7 56, gpt-oss-120b 80, Maverick 107 and DeepSeek-V3 118.
_MOE_HIDDEN_PER_LAYER = 80
_CHOSEN_EXPERTS = 8
_SPARSITY = 2, 100
"""A MoE's parameters are between these multiples of its active ones."""


def synthetic_config(name: str) -> dict[str, Any] | None:
    """The config that a name such as `dense-40b` or `moe-120b-a5b` stands for, or None for another kind of name."""
    if not (match := _DENSE.fullmatch(name) or _MOE.fullmatch(name)):
        return None
    total = float(match[1]) * _UNITS[match[2].lower()]
    if match.re is _DENSE:
        if not _SMALLEST <= total <= _LARGEST:
            raise InputError(f"{excerpt(name)}: choose a size from dense-10m to dense-100t.")
        return _dense(total, _HIDDEN_PER_LAYER, *((128, 8) if total >= 3e9 else (64, 2)))
    if not match[3]:
        raise InputError(f"{excerpt(name)}: add the parameters that a token uses, as in moe-120b-a5b.")
    active = float(match[3]) * _UNITS[match[4].lower()]
    if active < _SMALLEST or total > _LARGEST or not _SPARSITY[0] <= total / active <= _SPARSITY[1]:
        raise InputError(
            f"{excerpt(name)}: choose at least 10m active parameters, and {_SPARSITY[0]} to {_SPARSITY[1]} times as "
            "many in all, up to 100t."
        )
    return _moe(total, active)


def synthetic_name(millions: int, sparsity: int = 1) -> str:
    """Name the model of this many million parameters, of which a token uses one in `sparsity`."""

    def size(count: float) -> str:
        return f"{count:.4g}m" if count < 1000 else f"{count / 1000:g}b"

    if sparsity == 1:
        return f"dense-{size(millions)}"
    return f"moe-{size(millions)}-a{size(float(f'{millions / sparsity:.3g}'))}"


def _dense(target: float, hidden_per_layer: int, head_dim: int, kv_heads: int) -> dict[str, Any]:
    vocab, tables = (128_256, 2) if target >= 3e9 else (32_000, 1)

    def fixed(hidden: int) -> int:
        """A layer's parameters outside its MLP."""
        return 2 * hidden * (hidden + kv_heads * head_dim + 1)

    def depth(hidden: int) -> float:
        return (target - tables * vocab * hidden) / (fixed(hidden) + 3 * _MLP_RATIO * hidden**2)

    step = kv_heads * head_dim
    hidden = min(range(step, 2**17, step), key=lambda width: abs(depth(width) - width / hidden_per_layer))
    layers = max(1, round(depth(hidden)))
    # The MLP's width takes up what rounding the other sizes left over.
    inner = ((target - tables * vocab * hidden) / layers - fixed(hidden)) / (3 * hidden)
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": hidden // head_dim,
        "num_key_value_heads": kv_heads,
        "intermediate_size": round(inner / head_dim) * head_dim,
        "vocab_size": vocab,
        "tie_word_embeddings": tables == 1,
        "max_position_embeddings": 131_072,
        "rope_theta": 5e5,
        "dtype": "bfloat16",
    }


def _moe(total: float, active: float) -> dict[str, Any]:
    """Cut the MLP of a dense model of the active size into the chosen experts, and add others up to the total."""
    config = _dense(active, _MOE_HIDDEN_PER_LAYER, *((128, 4) if active >= 3e8 else (64, 2)))
    hidden, inner = config["hidden_size"], config["intermediate_size"] // _CHOSEN_EXPERTS
    unused = round((total - active) / (config["num_hidden_layers"] * hidden * (3 * inner + 1)))
    return config | {
        "model_type": "qwen3_moe",
        "head_dim": hidden // config["num_attention_heads"],
        "num_experts": _CHOSEN_EXPERTS + unused,
        "num_experts_per_tok": _CHOSEN_EXPERTS,
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
    }


def proportions(config: dict[str, Any]) -> str:
    kind, mlp = "model with Llama's proportions", "MLP width {intermediate_size}"
    if config.keys() >= {"num_experts", "num_experts_per_tok", "moe_intermediate_size"}:
        kind, mlp = "MoE", "{num_experts_per_tok} of {num_experts} experts of width {moe_intermediate_size}"
    return (
        f"A synthetic {kind}: "
        "{num_hidden_layers} layers, hidden size {hidden_size}, {num_attention_heads} heads, {num_key_value_heads} KV "
        f"heads, {mlp}, "
        "vocabulary {vocab_size}. Change any of them with --set."
    ).format_map(config)
