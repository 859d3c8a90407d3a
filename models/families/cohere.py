"""Cohere's Command: attention and the MLP in parallel, after one LayerNorm that has no bias."""

from waferscale.models.families.blocks import SLIDING, Stack, family
from waferscale.models.ops import Rope


@family("cohere")
def cohere(m: Stack) -> None:
    if qk_norm := m.config.flag("use_qk_norm"):
        m.cannot_execute("its queries and keys get a LayerNorm for each head, which is timed as an RMSNorm")
    _layers(m, [(None, m.rope(500_000.0, interleaved=True))] * m.depth, qk_norm)


@family("cohere2")
def cohere2(m: Stack) -> None:
    """Its global layers have no position encoding (NoPE)."""
    rope = m.rope(interleaved=True)
    windows = m.windows(m.every(m.config.size("sliding_window_pattern", 4), SLIDING), 4096)
    _layers(m, [(window, rope if window else None) for window in windows], qk_norm=False)


def _layers(m: Stack, positions: list[tuple[int | None, Rope | None]], qk_norm: bool) -> None:
    """Each layer has its window and its RoPE in `positions`."""
    kv_heads = m.kv_heads(optional=True)
    m.use_layer_norm("layer_norm_eps")
    m.embed()
    for layer in m.layers():
        window, rope = positions[layer]
        m.norm("attention_norm", bias=False)
        m.attention(kv_heads=kv_heads, rope=rope, window=window, qk_norm="full" if qk_norm else None, **m.biases())
        m.mlp()
    m.norm("final_norm", at="norm", bias=False)
    m.head(tied=True, norm=None, reads="h", multiplier=m.config.number("logit_scale", 0.0625))
