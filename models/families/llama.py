"""Meta's Llama, whose skeleton most other families share."""

from typing import Any

from waferscale.models.config import MAX_POSITIONS
from waferscale.models.families.blocks import FULL, Stack, family

_CHUNKED = "chunked_attention"


@family("llama")
def llama(m: Stack) -> None:
    # The first Llama configs predate grouped queries and have no num_key_value_heads.
    kv_heads = m.kv_heads(optional=True)
    llama_layers(
        m, [None] * m.depth, mlp_bias=m.config.flag("mlp_bias"), kv_heads=kv_heads, rope=m.rope(), **m.biases()
    )


@family("llama4")
def llama4(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    c = m.config
    chunk = c.size_or_none("attention_chunk_size", 8192, most=MAX_POSITIONS)
    # Despite its name, no_rope_layers has a 1 for each layer with RoPE. The others are the global ones.
    usual = [_CHUNKED if rope else FULL for rope in c.integers("no_rope_layers")[: m.depth]]
    kinds = m.layer_types(usual or m.every(c.size("no_rope_layer_interval", 4), _CHUNKED), (FULL, _CHUNKED))
    step = c.size("interleave_moe_layer_step", 1)
    sparse = set(c.integers("moe_layers") if c.has("moe_layers") else range(step - 1, m.depth, step))
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=m.head_dim(required=True), window=None if kinds[layer] == FULL else chunk, **m.biases())
        m.norm("mlp_norm")
        if layer in sparse:
            m.router(at="feed_forward.router")
            m.experts(c.size("intermediate_size"), at="feed_forward.experts")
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
