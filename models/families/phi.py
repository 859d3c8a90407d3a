"""Microsoft's Phi."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.ops.spelling import fused


@family("phi3")
def phi3(m: Stack) -> None:
    kv_heads, rope, window = m.kv_heads(optional=True), m.rope(partial=1.0), m.optional_window()
    m.use_rms_norm(1e-5)
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(kv_heads=kv_heads, rope=rope, window=window, names=fused("qkv_proj", "q", "k", "v"))
        m.norm("mlp_norm")
        m.mlp(names=fused("gate_up_proj", "gate", "up"))
    m.head()
