"""The language models inside Qwen's vision models. On text alone, their multimodal RoPE is the ordinary one."""

from dataclasses import replace

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.qwen import qwen2, qwen3, qwen3_moe_layers
from waferscale.models.ops.spelling import SEPARATE_EXPERTS, either, stacked_experts


@family("qwen2_vl", "qwen2_5_vl")
def qwen2_vl(m: Stack) -> None:
    _as_text(m, rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80)
    if m.config.section("text_config").flag("tie_word_embeddings"):  # Here transformers lets either config tie it.
        m.config = replace(m.config, values={**m.config.values, "tie_word_embeddings": True})
    qwen2(m)


@family("qwen3_vl")
def qwen3_vl(m: Stack) -> None:
    _as_text(m, rope_theta=5e5)
    qwen3(m)


@family("qwen3_vl_moe")
def qwen3_vl_moe(m: Stack) -> None:
    _as_text(m, rope_theta=5e5)
    experts = either(stacked_experts(transposed=True), stacked_experts(), SEPARATE_EXPERTS)
    qwen3_moe_layers(m, renormalise=True, names=experts)


def _as_text(m: Stack, **defaults: float) -> None:
    m.assume(**defaults)
    values = dict(m.config.values)
    for key in ("rope_scaling", "rope_parameters"):
        settings = m.config.section(key).values
        if "mrope" in (settings.get("type"), settings.get("rope_type")):
            values[key] = {**settings, "rope_type": "default"}
    m.config = replace(m.config, values=values)
