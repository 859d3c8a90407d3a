"""IBM's Granite: a Llama with constant multipliers, with experts and Mamba-2 layers in some models."""

from collections.abc import Sequence

from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.families.mamba import mamba2
from waferscale.models.ops import Rope
from waferscale.models.ops.spelling import Stored, either, fused, stacked_experts

_ATTENDING, _RECURRENT = ("attention", FULL), ("mamba", "linear_attention")
_SHARED = {**fused("input_linear", "gate", "up"), "down": "output_linear"}
_EXPERTS = either(
    fused("/{layer}.block_sparse_moe.input_linear.weight", "gate", "up", stacked=True),
    {"down": Stored("/{layer}.block_sparse_moe.output_linear.weight", stacked=True)},
    stacked_experts(),
)


@family("granite")
def granite(m: Stack) -> None:
    c, kv_heads, rope = m.config, m.kv_heads(optional=True), m.rope()
    scale, residual = c.number("attention_multiplier", 1.0), c.number("residual_multiplier", 1.0)
    m.use_rms_norm()
    m.embed(multiplier=c.number("embedding_multiplier", 1.0))
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(kv_heads=kv_heads, rope=rope, scale=scale, multiplier=residual, **m.biases())
        m.norm("mlp_norm")
        m.mlp(bias=c.flag("mlp_bias"), multiplier=residual)
    m.head(multiplier=1 / c.number("logits_scaling", 1.0))


@family("granitemoe")
def granitemoe(m: Stack) -> None:
    _moe_layers(m, [FULL] * m.depth, m.rope(), shared=0)


@family("granitemoehybrid")
def granitemoehybrid(m: Stack) -> None:
    kinds = m.layer_types(["mamba"] * m.depth, (*_ATTENDING, *_RECURRENT))
    rope = m.rope() if m.config.get("position_embedding_type") == "rope" else None
    _moe_layers(m, kinds, rope, shared=m.config.size("shared_intermediate_size"))


def _moe_layers(m: Stack, kinds: Sequence[str], rope: Rope | None, shared: int) -> None:
    c, kv_heads, eps = m.config, m.kv_heads(optional=True), m.use_rms_norm()
    scale, residual = c.number("attention_multiplier", 1.0), c.number("residual_multiplier", 1.0)
    m.embed(multiplier=c.number("embedding_multiplier", 1.0))
    for layer in m.layers():
        m.norm("attention_norm")
        if kinds[layer] in _ATTENDING:
            m.attention(kv_heads=kv_heads, rope=rope, scale=scale, multiplier=residual, **m.biases())
        else:
            _mamba2(m, eps, residual)
        m.norm("mlp_norm")
        if not shared or c.size("num_local_experts", least=0):
            m.router(at=("block_sparse_moe.router.layer", "block_sparse_moe.router"))
            m.experts(c.size("intermediate_size"), at="block_sparse_moe.experts", names=_EXPERTS, multiplier=residual)
        if shared:
            m.mlp(shared, "shared_expert", at="shared_mlp", names=_SHARED, multiplier=residual)
    m.head(multiplier=1 / c.number("logits_scaling", 1.0))


def _mamba2(m: Stack, eps: float, multiplier: float) -> None:
    c = m.config
    value_dim, rest = divmod(c.size("mamba_expand", 2) * m.hidden, c.size("mamba_n_heads"))
    if rest:
        raise c.wrong("mamba_n_heads", "a divisor of mamba_expand x hidden_size")
    mamba2(
        m,
        heads_key="mamba_n_heads",
        groups_key="mamba_n_groups",
        activation_key="hidden_act",
        at="mamba",
        key_dim=c.size("mamba_d_state"),
        value_dim=value_dim,
        taps=c.size("mamba_d_conv"),
        eps=eps,
        bias=c.flag("mamba_proj_bias"),
        conv_bias=c.flag("mamba_conv_bias", True),
        multiplier=multiplier,
    )
