"""Xiaomi's MiMo."""

from waferscale.models.families.blocks import FULL, SLIDING, Stack, family
from waferscale.models.families.qwen import qwen2

family("mimo")(qwen2)


@family("mimo_v2_flash")
def mimo_v2_flash(m: Stack) -> None:
    """Its values are narrower than its keys. Heads of their mean size have the same weights, KV cache and FLOPs."""
    c = m.config
    m.cannot_execute("its keys and values differ in size, and are mapped as heads of their mean size")
    if c.flag("attention_bias"):
        raise c.wrong("attention_bias", "false")
    sliding = [SLIDING if each else FULL for each in c.integers("hybrid_layer_pattern")]
    windows = m.windows(sliding or [FULL, *m.every(6, SLIDING)[1:]])
    routed = c.integers("moe_layer_freq") if isinstance(c.get("moe_layer_freq"), list) else range(m.depth)
    kinds = m.layer_types(["sparse" if each else "dense" for each in routed], ("dense", "sparse"), "mlp_layer_types")
    head_dim, odd = divmod(m.head_dim(required=True) + m.head_dim("v_head_dim", required=True), 2)
    if odd:
        raise c.wrong("v_head_dim", "even if head_dim is even, and otherwise odd")
    m.assume(swa_num_key_value_heads=2 * m.kv_heads())
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        if window := windows[layer]:
            sinks, kv_heads = c.flag("add_swa_attention_sink_bias", True), m.kv_heads("swa_num_key_value_heads")
        else:
            sinks, kv_heads = c.flag("add_full_attention_sink_bias"), m.kv_heads()
        m.attention(head_dim=head_dim, kv_heads=kv_heads, window=window, sinks=sinks)
        m.norm("mlp_norm")
        if kinds[layer] == "sparse":
            m.router()
            m.experts()
        else:
            m.mlp()
    m.head()
