"""Hugging Face's SmolLM3: a Llama in which some layers have no position encoding (NoPE)."""

from waferscale.models.families.blocks import FULL, SLIDING, Stack, family


@family("smollm3")
def smollm3(m: Stack) -> None:
    c, rope, turns = m.config, m.rope(2e6), m.rope_layers()
    slides = c.flag("use_sliding_window") and m.optional_window() is not None
    windows = m.windows([SLIDING if slides and not each else FULL for each in turns])
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope if turns[layer] else None, window=windows[layer], **m.biases())
        m.norm("mlp_norm")
        m.mlp(bias=c.flag("mlp_bias"))
    m.head(tied=True)
