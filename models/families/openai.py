"""OpenAI's GPT-2 and gpt-oss."""

from typing import Any

from waferscale.models.families.blocks import SLIDING, Stack, family
from waferscale.models.ops.spelling import Names, Stored, fused, stacked_experts

_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
# GPT-2's Conv1D modules keep their matrices transposed.
_GPT2_ATTENTION: Names = {**fused("c_attn", "q", "k", "v", transposed=True), "out": Stored("c_proj", transposed=True)}
_GPT2_MLP: Names = {"up": Stored("c_fc", transposed=True), "down": Stored("c_proj", transposed=True)}


@family("gpt2")
def gpt2(m: Stack) -> None:
    c = m.config
    if c.flag("add_cross_attention"):
        raise c.wrong("add_cross_attention", "false (only decoder-only models are supported)")
    heads, head_dim = c.size("num_attention_heads"), m.split_hidden()
    scale = head_dim**-0.5 if c.flag("scale_attn_weights", True) else 1.0
    attention: dict[str, Any] = {"kv_heads": heads, "head_dim": head_dim, "qkv_bias": True, "out_bias": True}
    mlp: dict[str, Any] = {"activation": m.activation("activation_function", "gelu_new"), "gated": False, "bias": True}
    m.use_layer_norm()
    m.embed(at="wte")
    m.positions(at="wpe")
    for layer in m.layers("h"):
        divisor = layer + 1 if c.flag("scale_attn_by_inverse_layer_idx") else 1
        m.norm("attention_norm", at="ln_1")
        m.attention(scale=scale / divisor, rope=None, at="attn", names=_GPT2_ATTENTION, **attention)
        m.norm("mlp_norm", at="ln_2")
        m.mlp(c.size_or_none("n_inner") or 4 * m.hidden, names=_GPT2_MLP, **mlp)
    m.head(tied=True, norm="ln_f")


@family("gpt_oss")
def gpt_oss(m: Stack) -> None:
    if not (m.config.get("rope_scaling") or m.config.has("rope_parameters")):
        m.assume(rope_parameters=_GPT_OSS_ROPE)
    c = m.config
    head_dim, rope, windows = m.head_dim(required=True), m.rope(150_000.0), m.windows(m.every(2, SLIDING))
    experts: dict[str, Any] = {"alpha": c.number("swiglu_alpha", 1.702), "limit": c.number("swiglu_limit", 7.0)}
    experts["names"] = stacked_experts(groups=None, transposed=True)
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=head_dim, rope=rope, window=windows[layer], sinks=True, **m.biases(True))
        m.norm("mlp_norm")
        m.router(bias=True, at="mlp.router")
        m.experts(m.config.size("intermediate_size"), activation="clamped_swiglu", bias=True, **experts)
    m.head()
