"""Microsoft's Phi."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.mistral import NUMBERED_EXPERTS
from waferscale.models.ops.spelling import fused


@family("phi")
def phi(m: Stack) -> None:
    """Attention and the MLP run in parallel."""
    if m.config.flag("qk_layernorm"):
        raise m.config.wrong("qk_layernorm", "false")
    kv_heads, rope = m.kv_heads(optional=True), m.rope(partial=0.5)
    activation = m.activation(default="gelu_new")
    m.use_layer_norm("layer_norm_eps")
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(kv_heads=kv_heads, rope=rope, qkv_bias=True, out_bias=True, names={"out": "dense"})
        m.mlp(activation=activation, gated=False, bias=True, names={"up": "fc1", "down": "fc2"})
    m.head(norm="final_layernorm", bias=True)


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


@family("phimoe")
def phimoe(m: Stack) -> None:
    m.cannot_execute("its SparseMixer router has no kernel, and is timed as a softmax router")
    rope, window = m.rope(1e6), m.optional_window()
    m.use_layer_norm("rms_norm_eps")
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, window=window, **m.biases())
        m.norm("mlp_norm")
        m.router(at=("block_sparse_moe.gate", "mlp.router"))
        m.experts(m.config.size("intermediate_size"), **NUMBERED_EXPERTS)
    m.head(bias=m.config.flag("lm_head_bias"))
