"""Ai2's OLMo: each block's output is normalised, and its input is not."""

from waferscale.models.families.blocks import BEFORE_NORM, Stack, family


@family("olmo2")
def olmo2(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    m.use_rms_norm()
    m.embed()
    for _ in m.layers():
        m.attention(kv_heads=m.kv_heads(optional=True), qk_norm="full", reads="x", **m.biases(), **BEFORE_NORM)
        m.post_norm("attention_post_norm")
        m.mlp(reads="x", **BEFORE_NORM)
        m.post_norm("mlp_post_norm")
    m.head()
