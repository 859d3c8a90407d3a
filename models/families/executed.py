"""The families that `run` executes. Their numerics, defaults included, are those of transformers."""

from typing import Any

from waferscale.models.families.blocks import FULL, SLIDING, Stack

_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt2(m: Stack) -> None:
    c = m.config
    if c.flag("add_cross_attention"):
        raise c.wrong("add_cross_attention", "false (only decoder-only models are supported)")
    heads, head_dim = c.size("num_attention_heads"), m.split_hidden()
    scale = head_dim**-0.5 if c.flag("scale_attn_weights", True) else 1.0
    activation = m.activation("activation_function", "gelu_new")
    m.use_layer_norm()
    m.embed()
    m.positions()
    for layer in m.layers():
        divisor = layer + 1 if c.flag("scale_attn_by_inverse_layer_idx") else 1
        m.norm("attention_norm")
        m.attention(kv_heads=heads, head_dim=head_dim, scale=scale / divisor, rope=None, qkv_bias=True, out_bias=True)
        m.norm("mlp_norm")
        m.mlp(c.size_or_none("n_inner") or 4 * m.hidden, activation=activation, gated=False, bias=True)
    m.head(tied=True)


def llama(m: Stack) -> None:
    # The first Llama configs predate grouped queries and have no num_key_value_heads.
    kv_heads = m.kv_heads(optional=True)
    llama_layers(
        m, [None] * m.depth, mlp_bias=m.config.flag("mlp_bias"), kv_heads=kv_heads, rope=m.rope(), **m.biases()
    )


def mistral(m: Stack) -> None:
    window = m.optional_window(4096)
    llama_layers(m, m.windows([SLIDING if window else FULL] * m.depth, window), rope=m.rope())


def qwen2(m: Stack) -> None:
    llama_layers(m, _qwen_windows(m), rope=m.rope(), qkv_bias=True)


def qwen3(m: Stack) -> None:
    head_dim, eps = m.head_dim(required=True), m.use_rms_norm()
    llama_layers(m, _qwen_windows(m), head_dim=head_dim, rope=m.rope(), qk_norm="head", qk_norm_eps=eps, **m.biases())


def mixtral(m: Stack) -> None:
    rope, window = m.rope(1e6), m.optional_window()
    m.use_rms_norm(1e-5)
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, window=window)
        m.norm("mlp_norm")
        m.router()
        m.experts(m.config.size("intermediate_size"))
    m.head()


def qwen3_moe(m: Stack) -> None:
    rope, window, eps, sparse = m.rope(), _qwen_window(m), m.use_rms_norm(), qwen_sparse_layers(m)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, window=window, qk_norm="head", qk_norm_eps=eps, **m.biases())
        m.norm("mlp_norm")
        if layer in sparse:
            m.router(renormalise=m.config.flag("norm_topk_prob"))
            m.experts()
        else:
            m.mlp()
    m.head()


def gpt_oss(m: Stack) -> None:
    if not (m.config.get("rope_scaling") or m.config.has("rope_parameters")):
        m.assume(rope_parameters=_GPT_OSS_ROPE)
    c = m.config
    head_dim, rope, windows = m.head_dim(required=True), m.rope(150_000.0), m.windows(m.every(2, SLIDING))
    alpha, limit = c.number("swiglu_alpha", 1.702), c.number("swiglu_limit", 7.0)
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=head_dim, rope=rope, window=windows[layer], sinks=True, **m.biases(True))
        m.norm("mlp_norm")
        m.router(bias=True)
        m.experts(m.config.size("intermediate_size"), activation="clamped_swiglu", bias=True, alpha=alpha, limit=limit)
    m.head()


def llama_layers(m: Stack, windows: list[int | None], *, mlp_bias: bool = False, **attention: Any) -> None:
    """Llama's skeleton: attention and a gated MLP, each after an RMSNorm."""
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(window=windows[layer], **attention)
        m.norm("mlp_norm")
        m.mlp(bias=mlp_bias)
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
