"""GPT-NeoX and Falcon, whose attention and MLP may run in parallel."""

from typing import Any

from waferscale.models.families.blocks import Stack, family
from waferscale.models.ops.spelling import fused

_NORMS = "input_layernorm", "post_attention_layernorm"


@family("gpt_neox")
def gpt_neox(m: Stack) -> None:
    c, head_dim = m.config, m.split_hidden()
    rope = m.rope(
        c.number("rotary_emb_base", 10_000.0, least=1.001), dim=head_dim, partial=c.number("rotary_pct", 0.25)
    )
    attention = {"kv_heads": c.size("num_attention_heads"), "rope": rope, "at": "attention", **m.biases(True)}
    mlp = {"activation": m.activation(default="gelu"), "bias": True}
    m.use_layer_norm("layer_norm_eps")
    m.embed(at="embed_in")
    for _ in m.layers():
        _layer(m, attention, mlp, _NORMS, parallel=c.flag("use_parallel_residual", True))
    m.head(norm="final_layer_norm", at=("embed_out", "lm_head"))


@family("falcon")
def falcon(m: Stack) -> None:
    c, heads = m.config, m.config.size("num_attention_heads")
    grouped, parallel = c.flag("new_decoder_architecture"), c.flag("parallel_attn", True)
    kv_heads = m.kv_heads("num_kv_heads") if grouped else 1 if c.flag("multi_query", True) else heads
    attention = {"kv_heads": kv_heads, "at": "self_attention", **m.biases(key="bias")}
    attention |= {"rope": None, "alibi": _slopes(heads)} if c.flag("alibi") else {"rope": m.rope(dim=m.split_hidden())}
    inner = c.size_or_none("ffn_hidden_size") or 4 * m.hidden
    mlp = {"inner": inner, "activation": m.activation("activation", "gelu"), "bias": c.flag("bias")}
    two_norms = c.size("num_ln_in_parallel_attn", 1 + grouped, most=2) == 2
    norms = _NORMS if not parallel else ("ln_attn", "ln_mlp") if two_norms else _NORMS[:1]
    m.use_layer_norm()
    m.embed(at="word_embeddings")
    for _ in m.layers("h"):
        _layer(m, attention, mlp, norms, parallel=parallel)
    m.head(tied=True, norm="ln_f")


def _layer(m: Stack, attention: dict[str, Any], mlp: dict[str, Any], norms: tuple[str, ...], *, parallel: bool) -> None:
    """In a `parallel` layer the MLP reads the layer's input, through a norm of its own if there are two `norms`."""
    own_input = parallel and len(norms) == 2
    qkv = fused("query_key_value", "q", "k", "v", groups=attention["kv_heads"])
    m.norm("attention_norm", at=norms[0])
    if own_input:
        m.norm("mlp_norm", writes="y", at=norms[1])
    m.attention(head_dim=m.split_hidden(), names={**qkv, "out": "dense"}, **attention)
    if not parallel:
        m.norm("mlp_norm", at=norms[1])
    m.mlp(reads="y" if own_input else "h", gated=False, names={"up": "dense_h_to_4h", "down": "dense_4h_to_h"}, **mlp)


def _slopes(heads: int) -> tuple[float, ...]:
    """ALiBi's slopes fall geometrically over a power of two of the heads. Those of the rest lie in between."""
    most = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * most + 1, 2), *range(1, 2 * (heads - most), 2)]
    return tuple(2 ** (-4 * step / most) for step in steps)
