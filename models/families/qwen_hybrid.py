"""Alibaba's Qwen families in which most layers are Gated DeltaNet."""

from collections.abc import Container

from waferscale.models.families import mixers
from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.families.qwen import qwen_sparse_layers
from waferscale.models.ops.spelling import fused

_LINEAR = "linear_attention"


@family("qwen3_next")
def qwen3_next(m: Stack) -> None:
    _qwen_layers(m, sparse=qwen_sparse_layers(m))


@family("qwen3_5")
def qwen3_5(m: Stack) -> None:
    _qwen_layers(m, sparse=())


@family("qwen3_5_moe")
def qwen3_5_moe(m: Stack) -> None:
    _qwen_layers(m, sparse=range(m.depth))


def _qwen_layers(m: Stack, sparse: Container[int]) -> None:
    c = m.config
    kinds = m.layer_types(m.every(c.size("full_attention_interval", 4), _LINEAR), (FULL, _LINEAR))
    head_dim = m.head_dim(required=True)
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        if kinds[layer] == FULL:
            m.attention(
                head_dim=head_dim,
                qk_norm="head",
                gated=True,
                rope=m.rope(partial=0.25),
                names=fused("q_proj", "q", "gate", groups=c.size("num_attention_heads")),
                **m.biases(),
            )
        else:
            mixers.gated_delta_net(m)
        m.norm("mlp_norm")
        if layer in sparse:
            m.router()
            m.experts()
            m.mlp(
                c.size("shared_expert_intermediate_size"),
                "shared_expert",
                at="mlp.shared_expert",
                extras=mixers.vectors(switch=m.hidden),
            )
        else:
            m.mlp()
    m.head()
