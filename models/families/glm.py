"""Z.ai's GLM families with ordinary attention."""

from waferscale.models.families.blocks import BEFORE_NORM, Stack, family
from waferscale.models.ops.spelling import fused


@family("glm")
def glm(m: Stack) -> None:
    _dense_layers(m, post_norms=False)


@family("glm4")
def glm4(m: Stack) -> None:
    _dense_layers(m, post_norms=True)


@family("glm4_moe")
def glm4_moe(m: Stack) -> None:
    c, rope = m.config, m.rope(partial=0.5)
    dense_layers, qk_norm = c.size("first_k_dense_replace", least=0), "head" if c.flag("use_qk_norm") else None
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(rope=rope, qk_norm=qk_norm, qkv_bias=c.flag("attention_bias"))
        m.norm("mlp_norm")
        if layer < dense_layers:
            m.mlp()
            continue
        m.router(**m.grouped_routing())
        m.experts()
        if shared := c.size_or_zero("n_shared_experts"):
            m.mlp(shared * c.size("moe_intermediate_size"), "shared_expert")
    m.head()


def _dense_layers(m: Stack, post_norms: bool) -> None:
    head_dim, rope = m.head_dim(required=True), m.rope(partial=0.5, interleaved=True)
    output = BEFORE_NORM if post_norms else {}
    m.use_rms_norm(1.5625e-7)
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=head_dim, rope=rope, qkv_bias=m.config.flag("attention_bias", True), **output)
        if post_norms:
            m.post_norm("attention_post_norm", at="post_self_attn_layernorm")
        m.norm("mlp_norm")
        m.mlp(names=fused("gate_up_proj", "gate", "up"), **output)
        if post_norms:
            m.post_norm("mlp_post_norm", at="post_mlp_layernorm")
    m.head()
