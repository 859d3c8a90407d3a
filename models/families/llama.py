"""Meta's Llama, whose skeleton most other families share."""

from dataclasses import replace
from typing import Any

from waferscale.models.config import MAX_POSITIONS
from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.ops.spelling import SEPARATE_EXPERTS, either, stacked_experts

_CHUNKED = "chunked_attention"
# Quantisers take the stacked experts apart.
_LLAMA4_EXPERTS = either(stacked_experts(transposed=True), SEPARATE_EXPERTS)


@family("llama")
def llama(m: Stack) -> None:
    # The first Llama configs predate grouped queries and have no num_key_value_heads.
    kv_heads = m.kv_heads(optional=True)
    llama_layers(
        m, [None] * m.depth, mlp_bias=m.config.flag("mlp_bias"), kv_heads=kv_heads, rope=m.rope(), **m.biases()
    )


@family("llama4")
def llama4(m: Stack) -> None:
    """Layers with RoPE attend within chunks. The others attend to everything, and sharpen with position."""
    c, head_dim, turns = m.config, m.head_dim(required=True), m.rope_layers()
    chunk = c.size_or_none("attention_chunk_size", 8192, most=MAX_POSITIONS)
    kinds = m.layer_types([_CHUNKED if each else FULL for each in turns], (FULL, _CHUNKED))
    rope = m.rope(500_000.0, interleaved=True)
    # Llama 4 normalises after RoPE, which undoes RoPE's scale and is otherwise the same as normalising before it.
    local: dict[str, Any] = {"rope": replace(rope, scale=1.0), "qk_norm": "weightless"}
    if not c.flag("use_qk_norm", True):
        local = {"rope": rope}
    tuned = c.get("attn_temperature_tuning", True)  # The first configs have a 4 here.
    temperature = c.size("floor_scale", 8192, most=MAX_POSITIONS), c.number("attn_scale", 0.1, least=0), 1
    unturned: dict[str, Any] = {"rope": None, "temperature": temperature if tuned else None}
    step = c.size("interleave_moe_layer_step", 1)
    sparse = set(c.integers("moe_layers") if c.has("moe_layers") else range(step - 1, m.depth, step))
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        window, positions = None if kinds[layer] == FULL else chunk, local if turns[layer] else unturned
        m.norm("attention_norm")
        m.attention(head_dim=head_dim, window=window, chunked=window is not None, **positions, **m.biases())
        m.norm("mlp_norm")
        if layer in sparse:
            m.router(scoring="sigmoid", renormalise=False, at="feed_forward.router")
            m.experts(c.size("intermediate_size"), weighs_input=True, at="feed_forward.experts", names=_LLAMA4_EXPERTS)
            m.mlp(name="shared_expert", at="feed_forward.shared_expert")
        else:
            m.mlp(c.size("intermediate_size_mlp"), at="feed_forward")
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
