"""Mistral's families."""

from typing import Any

from waferscale.models.families.blocks import FULL, SLIDING, Stack, family
from waferscale.models.families.llama import llama_layers
from waferscale.models.ops.spelling import either, stacked_experts

NUMBERED_EXPERTS: dict[str, Any] = {
    "at": ("block_sparse_moe.experts", "mlp.experts"),
    "names": either({"gate": "{expert}.w1", "down": "{expert}.w2", "up": "{expert}.w3"}, stacked_experts()),
}
"""The spelling of Mixtral's experts, which other makers took over."""


@family("mistral", "ministral")
def mistral(m: Stack) -> None:
    window = m.optional_window(4096)
    llama_layers(m, m.windows([SLIDING if window else FULL] * m.depth, window), rope=m.rope())


@family("ministral3")
def ministral3(m: Stack) -> None:
    """Its queries grow with the logarithm of the position, as in Llama 4."""
    m.assume(rms_norm_eps=1e-5)
    settings, temperature = m.config.section("rope_parameters"), None
    if not settings.values:
        raise m.config.wrong("rope_parameters", "an object with the settings of RoPE")
    if weight := settings.number("llama_4_scaling_beta", 0, least=0):
        temperature = settings.size("original_max_position_embeddings"), weight, 0
    windows, head_dim = [m.optional_window()] * m.depth, m.head_dim(required=True)
    llama_layers(m, windows, head_dim=head_dim, rope=m.rope(), temperature=temperature)


@family("mixtral")
def mixtral(m: Stack) -> None:
    rope, window = m.rope(1e6), m.optional_window()
    m.use_rms_norm(1e-5)
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, window=window)
        m.norm("mlp_norm")
        m.router(at=("block_sparse_moe.gate", "mlp.gate"))
        m.experts(m.config.size("intermediate_size"), **NUMBERED_EXPERTS)
    m.head()
