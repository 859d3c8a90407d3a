"""Models that do not exist yet: `dense-40b` is a Llama of 40 billion parameters with the usual proportions."""

import re
from typing import Any

from waferscale.common.errors import InputError
from waferscale.common.format import excerpt

_NAME = re.compile(r"dense[\s_-]*(\d+(?:\.\d+)?)\s*([mbt])", re.IGNORECASE)
_UNITS = {"m": 1e6, "b": 1e9, "t": 1e12}
_SMALLEST, _LARGEST = 1e7, 1e14

# Llama 3.1 has 128, 102 and 130 features for each layer at 8B, 70B and 405B, and MLPs of 3.5, 3.5 and 3.25 x hidden.
_HIDDEN_PER_LAYER = 120
_MLP_RATIO = 3.5


def synthetic_config(name: str) -> dict[str, Any] | None:
    """The config that a name such as `dense-40b` stands for, or None if it is another kind of name."""
    if not (match := _NAME.fullmatch(name)):
        return None
    target = float(match[1]) * _UNITS[match[2].lower()]
    if not _SMALLEST <= target <= _LARGEST:
        raise InputError(f"{excerpt(name)}: choose a size from dense-10m to dense-100t.")
    head_dim, kv_heads, vocab, tables = (128, 8, 128_256, 2) if target >= 3e9 else (64, 2, 32_000, 1)

    def fixed(hidden: int) -> int:
        """A layer's parameters outside its MLP."""
        return 2 * hidden * (hidden + kv_heads * head_dim + 1)

    def depth(hidden: int) -> float:
        return (target - tables * vocab * hidden) / (fixed(hidden) + 3 * _MLP_RATIO * hidden**2)

    step = kv_heads * head_dim
    hidden = min(range(step, 2**17, step), key=lambda width: abs(depth(width) - width / _HIDDEN_PER_LAYER))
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


def proportions(config: dict[str, Any]) -> str:
    return (
        "A synthetic model with Llama's proportions: {num_hidden_layers} layers, hidden size {hidden_size}, "
        "{num_attention_heads} heads, {num_key_value_heads} KV heads, MLP width {intermediate_size}, "
        "vocabulary {vocab_size}. Change any of them with --set."
    ).format_map(config)
