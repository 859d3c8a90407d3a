"""GPT-NeoX and Falcon, whose attention and MLP may run in parallel."""

from typing import Any

from waferscale.models.families.blocks import Stack, family


@family("gpt_neox")
def gpt_neox(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    c = m.config
    attention = {"kv_heads": c.size("num_attention_heads"), "head_dim": m.split_hidden(), **m.biases(True)}
    mlp = {"activation": m.activation(default="gelu"), "gated": False, "bias": True}
    m.use_layer_norm("layer_norm_eps")
    m.embed()
    for _ in m.layers():
        layer_norm_layer(m, attention, mlp, parallel=c.flag("use_parallel_residual", True))
    m.head()


@family("falcon")
def falcon(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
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
        layer_norm_layer(m, attention, mlp, parallel=c.flag("parallel_attn", True), one_norm=one_norm)
    m.head(tied=True)


def layer_norm_layer(
    m: Stack, attention: dict[str, Any], mlp: dict[str, Any], *, parallel: bool, one_norm: bool = False
) -> None:
    """In a `parallel` layer the MLP reads the layer's input, without the attention's output."""
    m.norm("attention_norm")
    if parallel and not one_norm:
        m.norm("mlp_norm", writes="y")
    m.attention(**attention)
    if not parallel:
        m.norm("mlp_norm")
    m.mlp(reads="y" if parallel and not one_norm else "h", **mlp)
