"""StepFun's Step 3.5 and 3.7."""

from dataclasses import replace

from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.families.mixers import matrices
from waferscale.models.ops import Attention
from waferscale.models.ops.spelling import Stored

_EXPERTS = {role: Stored(f"{role}_proj", stacked=True) for role in ("gate", "up", "down")}


@family("step3p5", "step3p7")
def step3(m: Stack) -> None:
    m.cannot_execute("each head's output has a gate of its own, which is not timed")
    # The published configs spell these keys in a way of their own, and list the multi-token-prediction layers too.
    own = {"num_key_value_heads": "num_attention_groups", "num_experts": "moe_num_experts"}
    own |= {"num_experts_per_tok": "moe_top_k", "share_expert_dim": "share_expert_dims"}
    m.assume(**{key: m.config.get(spelt) for key, spelt in own.items()})
    m.config = replace(m.config, values={**m.config.values, "layer_types": m.config.texts("layer_types")[: m.depth]})
    c, windows, sparse = m.config, m.windows([FULL] * m.depth), _sparse_layers(m)
    heads, head_dim = c.size("num_attention_heads"), m.head_dim(required=True)
    sliding_heads = c.section("attention_other_setting").size("num_attention_heads", heads)
    if (sliding_heads := c.size("num_sliding_attention_heads", sliding_heads)) % m.kv_heads():
        raise c.wrong("num_key_value_heads", f"a divisor of the sliding layers' {sliding_heads} heads")
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=head_dim, window=windows[layer], qk_norm="head", **m.biases())
        attention, own_heads = m.ops.pop(), sliding_heads if windows[layer] else heads
        assert isinstance(attention, Attention)
        m.ops.append(replace(attention, heads=own_heads, extras=matrices(m.hidden, head_gates=own_heads)))
        m.norm("mlp_norm")
        if layer in sparse:
            m.router(at=("moe.gate", "mlp.gate"))
            m.experts(at=("moe", "mlp.experts"), names=_EXPERTS)
            m.mlp(c.size("share_expert_dim"), "shared_expert", at=("share_expert", "mlp.shared_experts"))
        else:
            m.mlp()
    m.head()


def _sparse_layers(m: Stack) -> set[int]:
    c = m.config
    if c.has("mlp_layer_types"):
        return {layer for layer, kind in enumerate(c.texts("mlp_layer_types")) if kind == "sparse"}
    if isinstance(listed := c.get("moe_layers_enum"), str):
        return {layer for layer in range(m.depth) if str(layer) in listed.replace(" ", "").split(",")}
    return set(c.integers("moe_layers_enum") if listed else range(c.size("first_k_dense_replace", 3, least=0), m.depth))
