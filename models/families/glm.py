"""Z.ai's GLM families with ordinary attention."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.deepseek import deepseek_layers


@family("glm4_moe")
def glm4_moe(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    qk_norm = "head" if m.config.flag("use_qk_norm") else None
    deepseek_layers(m, lambda _: m.attention(qk_norm=qk_norm, qkv_bias=m.config.flag("attention_bias")))
