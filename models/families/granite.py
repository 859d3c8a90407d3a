"""IBM's Granite: a Llama with constant multipliers."""

from waferscale.models.families.blocks import Stack, family


@family("granite")
def granite(m: Stack) -> None:
    c, kv_heads, rope = m.config, m.kv_heads(optional=True), m.rope()
    scale, residual = c.number("attention_multiplier", 1.0), c.number("residual_multiplier", 1.0)
    m.use_rms_norm()
    m.embed(multiplier=c.number("embedding_multiplier", 1.0))
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(kv_heads=kv_heads, rope=rope, scale=scale, multiplier=residual, **m.biases())
        m.norm("mlp_norm")
        m.mlp(bias=c.flag("mlp_bias"), multiplier=residual)
    m.head(multiplier=1 / c.number("logits_scaling", 1.0))
