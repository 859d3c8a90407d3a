"""Ai2's OLMo: each block's output is normalised, and its input is not."""

from waferscale.models.families.blocks import BEFORE_NORM, FULL, SLIDING, Stack, family
from waferscale.models.ops import Rope


@family("olmo2")
def olmo2(m: Stack) -> None:
    _layers(m, [(None, m.rope())] * m.depth)


@family("olmo3")
def olmo3(m: Stack) -> None:
    local, whole = (m.rope(500_000.0, layer_type=kind) for kind in (SLIDING, FULL))
    _layers(m, [(window, local if window else whole) for window in m.windows(m.every(4, SLIDING), 4096)])


@family("olmoe")
def olmoe(m: Stack) -> None:
    """Unlike the dense models, it normalises each block's input."""
    if m.config.has("clip_qkv"):
        m.cannot_execute("it clips its queries, keys and values")
    kv_heads, rope = m.kv_heads(optional=True), m.rope()
    m.use_rms_norm(1e-5)
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(kv_heads=kv_heads, rope=rope, qk_norm="full", **m.biases())
        m.norm("mlp_norm")
        m.router(renormalise=m.config.flag("norm_topk_prob"))
        m.experts(m.config.size("intermediate_size"))
    m.head()


def _layers(m: Stack, positions: list[tuple[int | None, Rope]]) -> None:
    """Each layer has its window and its RoPE in `positions`."""
    kv_heads = m.kv_heads(optional=True)
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        window, rope = positions[layer]
        m.attention(kv_heads=kv_heads, rope=rope, window=window, qk_norm="full", reads="x", **m.biases(), **BEFORE_NORM)
        m.post_norm("attention_post_norm")
        m.mlp(reads="x", **BEFORE_NORM)
        m.post_norm("mlp_post_norm")
    m.head()
