"""MiniMax's families."""

from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.mistral import NUMBERED_EXPERTS


@family("minimax_m2")
def minimax_m2(m: Stack) -> None:
    head_dim = m.head_dim(required=True)
    rope = m.rope(5e6, partial=m.config.size("rotary_dim", head_dim) / head_dim)
    m.use_rms_norm()
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=head_dim, rope=rope, qk_norm="full")
        m.norm("mlp_norm")
        m.router(scoring="sigmoid", corrected=True, at=("block_sparse_moe", "mlp"), names={"weight": "gate"})
        m.experts(m.config.size("intermediate_size"), **NUMBERED_EXPERTS)
    m.head()
