"""Z.ai's GLM families with ordinary attention."""

from waferscale.models.families.blocks import Stack, family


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
