"""Liquid AI's LFM2, in which most layers are a short gated convolution."""

from typing import Any

from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.families.mixers import matrices, vectors
from waferscale.models.ops import Mixer, Tensor

_CONV = "conv"
_ATTENTION = {"out": "out_proj", "q_gain": "q_layernorm", "k_gain": "k_layernorm"}
_MLP = {"gate": "w1", "down": "w2", "up": "w3"}


@family("lfm2")
def lfm2(m: Stack) -> None:
    c = m.config
    inner = c.size("block_ff_dim" if c.has("block_ff_dim") else "intermediate_size")
    if c.flag("block_auto_adjust_ff_dim", True):
        step = c.size("block_multiple_of", 256)
        inner = -(-max(int(c.number("block_ffn_dim_multiplier", 1.0) * (2 * inner // 3)), 1) // step) * step
    _layers(m, inner, dense_layers=m.depth)


@family("lfm2_moe")
def lfm2_moe(m: Stack) -> None:
    _layers(m, m.config.size("intermediate_size"), dense_layers=m.config.size("num_dense_layers", least=0))


def _layers(m: Stack, inner: int, dense_layers: int) -> None:
    m.assume(tie_word_embeddings=m.config.flag("tie_embedding", True))
    attending = m.config.integers("full_attn_idxs") if m.config.has("full_attn_idxs") else range(m.depth)
    kinds = m.layer_types([FULL if layer in attending else _CONV for layer in range(m.depth)], (FULL, _CONV))
    attention: dict[str, Any] = {"rope": m.rope(1e6), "qk_norm_eps": m.use_rms_norm(1e-5, "norm_eps")}
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm", at="operator_norm")
        if kinds[layer] == FULL:
            m.attention(qk_norm="head", names=_ATTENTION, **attention)
        else:
            _short_convolution(m)
        m.norm("mlp_norm", at="ffn_norm")
        if layer < dense_layers:
            m.mlp(inner, activation="silu", at="feed_forward", names=_MLP)
        else:
            m.router(at="feed_forward.gate")
            m.experts(at="feed_forward.experts", names={role: f"{{expert}}.{name}" for role, name in _MLP.items()})
    if dense_layers < m.depth:
        m.cannot_execute("its short convolution has no kernel")
    m.head(norm="embedding_norm")


def _short_convolution(m: Stack) -> None:
    taps = m.hidden * m.config.size("conv_L_cache", 3)
    m.add(
        Mixer,
        "attention",
        at="conv",
        kind="short convolution",
        inward=matrices(m.hidden, in_proj=3 * m.hidden),
        outward=Tensor("out_proj", (m.hidden, m.hidden)),
        extras=vectors(conv=taps, biases=5 * m.hidden if m.config.flag("conv_bias") else 0),
        conv_elements=taps,
    )
