"""Meta's OPT."""

from typing import Any

from waferscale.models.families.blocks import BEFORE_NORM, Stack, family
from waferscale.models.ops import Projection


@family("opt")
def opt(m: Stack) -> None:
    """OPT-350M alone normalises after each block, and has a narrower table with a projection on either side."""
    c = m.config
    if not c.flag("layer_norm_elementwise_affine", True):
        raise c.wrong("layer_norm_elementwise_affine", "true (norms without gains are not supported)")
    norm_first, width = c.flag("do_layer_norm_before", True), c.size("word_embed_proj_dim", m.hidden)
    final_norm = norm_first and not c.flag("_remove_final_layer_norm")
    attention: dict[str, Any] = {"kv_heads": c.size("num_attention_heads"), "head_dim": m.split_hidden(), "rope": None}
    attention |= {"names": {"out": "out_proj"}, **m.biases(True, "enable_bias")}
    mlp: dict[str, Any] = {"inner": c.size("ffn_dim"), "activation": m.activation("activation_function", "relu")}
    mlp |= {"gated": False, "bias": c.flag("enable_bias", True), "at": "", "names": {"up": "fc1", "down": "fc2"}}
    m.use_layer_norm()
    m.embed(hidden=width, writes="x" if width == m.hidden else "e")
    if width != m.hidden:
        m.add(Projection, "project_in", hidden=width, outputs=m.hidden, reads="e", adds=False)
    m.positions(offset=2, at="embed_positions")
    for _ in m.layers():
        if norm_first:
            m.norm("attention_norm", at="self_attn_layer_norm")
            m.attention(**attention)
            m.norm("mlp_norm", at="final_layer_norm")
            m.mlp(**mlp)
        else:
            m.attention(reads="x", **attention, **BEFORE_NORM)
            m.post_norm("attention_post_norm", skip="x", skip_first=True, at="self_attn_layer_norm")
            m.mlp(reads="x", **mlp, **BEFORE_NORM)
            m.post_norm("mlp_post_norm", skip="x", skip_first=True, at="final_layer_norm")
    if final_norm:
        m.norm("final_norm", at="final_layer_norm")
    if width != m.hidden:
        m.add(Projection, "project_out", outputs=width, reads=m.ops[-1].writes, writes="e", adds=False)
    m.head(tied=True, norm=None, reads=m.ops[-1].writes)
