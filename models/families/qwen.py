"""Alibaba's Qwen families with softmax attention in every layer."""

from typing import Any

from waferscale.models.families.blocks import FULL, SLIDING, Stack, family
from waferscale.models.families.llama import llama_layers


@family("qwen2")
def qwen2(m: Stack) -> None:
    llama_layers(m, _qwen_windows(m), rope=m.rope(), qkv_bias=True)


@family("qwen2_moe")
def qwen2_moe(m: Stack) -> None:
    c, rope, window, sparse = m.config, m.rope(), _qwen_window(m), qwen_sparse_layers(m)
    sliding = range(0, c.size("max_window_layers", 28, least=0) if window else 0, 2)
    windows = m.windows([SLIDING if layer in sliding else FULL for layer in range(m.depth)], window)
    shared: dict[str, Any] = {"at": "mlp.shared_expert", "names": {"switch": "/{layer}.mlp.shared_expert_gate"}}
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, window=windows[layer], qkv_bias=c.flag("qkv_bias", True))
        m.norm("mlp_norm")
        if layer in sparse:
            m.router(renormalise=c.flag("norm_topk_prob"))
            m.experts()
            m.mlp(c.size("shared_expert_intermediate_size"), "shared_expert", switched=True, **shared)
        else:
            m.mlp()
    m.head()


@family("qwen3")
def qwen3(m: Stack) -> None:
    head_dim = m.head_dim(required=True)
    llama_layers(m, _qwen_windows(m), head_dim=head_dim, rope=m.rope(), qk_norm="head", **m.biases())


@family("qwen3_moe")
def qwen3_moe(m: Stack) -> None:
    qwen3_moe_layers(m, renormalise=m.config.flag("norm_topk_prob"))


def qwen3_moe_layers(m: Stack, renormalise: bool, **experts: Any) -> None:
    rope, window, sparse = m.rope(), _qwen_window(m), qwen_sparse_layers(m)
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, window=window, qk_norm="head", **m.biases())
        m.norm("mlp_norm")
        if layer in sparse:
            m.router(renormalise=renormalise)
            m.experts(**experts)
        else:
            m.mlp()
    m.head()


def qwen_sparse_layers(m: Stack) -> set[int]:
    if not m.config.size("num_experts", least=0):
        return set()
    step = m.config.size("decoder_sparse_step", 1)
    return set(range(step - 1, m.depth, step)) - set(m.config.integers("mlp_only_layers"))


def _qwen_window(m: Stack) -> int | None:
    """Qwen's configs name a window even when they do not use it."""
    return m.optional_window(4096) if m.config.flag("use_sliding_window") else None


def _qwen_windows(m: Stack) -> list[int | None]:
    window, first = _qwen_window(m), m.config.size("max_window_layers", 28, least=0)
    if window is None:
        return [None] * m.depth
    return m.windows([SLIDING if layer >= first else FULL for layer in range(m.depth)], window)
