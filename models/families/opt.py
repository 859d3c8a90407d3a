"""Meta's OPT."""

from typing import Any

from waferscale.models.families import mixers
from waferscale.models.families.blocks import Stack, family
from waferscale.models.families.neox import layer_norm_layer


@family("opt")
def opt(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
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
            layer_norm_layer(m, attention, mlp, parallel=False)
        else:
            m.attention(reads="x", **attention)
            m.norm("attention_post_norm", writes="x")
            m.mlp(reads="x", **mlp)
            m.norm("mlp_post_norm", writes="x")
    m.head(tied=True, norm="final_layer_norm" if norm_first and not c.flag("_remove_final_layer_norm") else None)
