"""Dense families that are mapped but not executed."""

from typing import Any

from waferscale.models.families import mixers
from waferscale.models.families.blocks import BEFORE_NORM, Stack
from waferscale.models.families.executed import llama_layers


def phi3(m: Stack) -> None:
    llama_layers(m, [m.optional_window()] * m.depth, kv_heads=m.kv_heads(optional=True))


def olmo2(m: Stack) -> None:
    m.use_rms_norm()
    m.embed()
    for _ in m.layers():
        m.attention(kv_heads=m.kv_heads(optional=True), qk_norm="full", reads="x", **m.biases(), **BEFORE_NORM)
        m.post_norm("attention_post_norm")
        m.mlp(reads="x", **BEFORE_NORM)
        m.post_norm("mlp_post_norm")
    m.head()


def gpt_neox(m: Stack) -> None:
    c = m.config
    attention = {"kv_heads": c.size("num_attention_heads"), "head_dim": m.split_hidden(), **m.biases(True)}
    mlp = {"activation": m.activation(default="gelu"), "gated": False, "bias": True}
    m.use_layer_norm("layer_norm_eps")
    m.embed()
    for _ in m.layers():
        _layer(m, attention, mlp, parallel=c.flag("use_parallel_residual", True))
    m.head()


def falcon(m: Stack) -> None:
    c = m.config
    if grouped := c.flag("new_decoder_architecture"):
        kv_heads = m.kv_heads("num_kv_heads")
    else:
        kv_heads = 1 if c.flag("multi_query", True) else c.size("num_attention_heads")
    attention = {"kv_heads": kv_heads, "head_dim": m.split_hidden(), **m.biases(key="bias")}
    inner = c.size_or_none("ffn_hidden_size") or 4 * m.hidden
    mlp = {"inner": inner, "activation": m.activation("activation", "gelu"), "gated": False, "bias": c.flag("bias")}
    one_norm = c.size("num_ln_in_parallel_attn", 1 + grouped, most=2) == 1
    m.use_layer_norm()
    m.embed()
    for _ in m.layers():
        _layer(m, attention, mlp, parallel=c.flag("parallel_attn", True), one_norm=one_norm)
    m.head(tied=True)


def opt(m: Stack) -> None:
    c = m.config
    if not c.flag("layer_norm_elementwise_affine", True):
        raise c.wrong("layer_norm_elementwise_affine", "true (norms without gains are not supported)")
    attention = {"kv_heads": c.size("num_attention_heads"), "head_dim": m.split_hidden(), "rope": None}
    attention |= m.biases(True, "enable_bias")
    activation, bias = m.activation("activation_function", "relu"), c.flag("enable_bias", True)
    mlp: dict[str, Any] = {"inner": c.size("ffn_dim"), "activation": activation, "gated": False, "bias": bias}
    norm_first = c.flag("do_layer_norm_before", True)
    # OPT-350M alone has a narrower table, with a projection on either side of the layers.
    width = c.size("word_embed_proj_dim", m.hidden)
    projections = mixers.matrices(width, project_in=m.hidden) + mixers.matrices(m.hidden, project_out=width)
    m.use_layer_norm()
    m.embed(hidden=width, extras=projections if width != m.hidden else ())
    m.positions(offset=2)
    for _ in m.layers():
        if norm_first:
            _layer(m, attention, mlp, parallel=False)
        else:
            m.attention(reads="x", **attention)
            m.norm("attention_post_norm", writes="x")
            m.mlp(reads="x", **mlp)
            m.norm("mlp_post_norm", writes="x")
    m.head(tied=True, norm=norm_first and not c.flag("_remove_final_layer_norm"))


def _layer(m: Stack, attention: dict[str, Any], mlp: dict[str, Any], *, parallel: bool, one_norm: bool = False) -> None:
    """In a `parallel` layer the MLP reads the layer's input, without the attention's output."""
    m.norm("attention_norm")
    if parallel and not one_norm:
        m.norm("mlp_norm", writes="y")
    m.attention(**attention)
    if not parallel:
        m.norm("mlp_norm")
    m.mlp(reads="y" if parallel and not one_norm else "h", **mlp)
