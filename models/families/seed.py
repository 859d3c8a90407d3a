"""ByteDance's Seed-OSS."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.llama import llama_layers


@family("seed_oss")
def seed_oss(m: Stack) -> None:
    c, head_dim = m.config, m.head_dim(required=True)
    biases = {"qkv_bias": c.flag("attention_bias", True), "out_bias": c.flag("attention_out_bias")}
    llama_layers(m, [None] * m.depth, mlp_bias=c.flag("mlp_bias"), head_dim=head_dim, rope=m.rope(), **biases)
