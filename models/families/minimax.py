"""MiniMax's families."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.mistral import NUMBERED_EXPERTS


@family("minimax_m2")
def minimax_m2(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    m.use_rms_norm()
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=m.head_dim(required=True), qk_norm="full")
        m.norm("mlp_norm")
        m.router(at=("block_sparse_moe.gate", "mlp.gate"))
        m.experts(m.config.size("intermediate_size"), **NUMBERED_EXPERTS)
    m.head()
