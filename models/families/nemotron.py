"""NVIDIA's Nemotron-H, in which most layers are Mamba-2."""

from typing import Any

from waferscale.common.limits import MAX_LAYERS
from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.families.mamba import mamba2
from waferscale.models.ops import Projection
from waferscale.models.ops.spelling import SEPARATE_EXPERTS, Stored, either

_LINEAR = "linear_attention"
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_EXPERTS = either(SEPARATE_EXPERTS, {role: Stored(f"{role}_proj", stacked=True) for role in ("up", "down")})


@family("nemotron_h")
def nemotron_h(m: Stack) -> None:
    """Each layer is one block, named by a letter of a pattern or in a list."""
    c = m.config
    if listed := c.texts("layer_types"):
        m.assume(num_hidden_layers=min(len(listed), MAX_LAYERS))
        kinds = m.layer_types([], (*_NEMOTRON_LETTERS.values(), _LINEAR, FULL))
    else:
        pattern = c.text("hybrid_override_pattern")
        if len(pattern) != m.depth or not set(pattern) <= set(_NEMOTRON_LETTERS):
            raise c.wrong("hybrid_override_pattern", f"{m.depth} (num_hidden_layers) of the letters M, *, - and E")
        kinds = tuple(_NEMOTRON_LETTERS[letter] for letter in pattern)
    mlp: dict[str, Any] = {"activation": m.activation("mlp_hidden_act", "relu2"), "gated": False}
    eps = m.use_rms_norm(1e-5, "layer_norm_epsilon")
    m.embed(at="embeddings")
    for layer in m.layers():
        m.norm("mlp_norm" if kinds[layer] in ("mlp", "moe") else "attention_norm", at="norm")
        if kinds[layer] in ("mamba", _LINEAR):
            _mamba2(m, eps)
        elif kinds[layer] in ("attention", FULL):
            key = "attention_head_dim" if c.has("attention_head_dim") and not c.has("head_dim") else "head_dim"
            m.attention(head_dim=m.head_dim(key, required=True), rope=None, at="mixer")
        elif kinds[layer] == "mlp":
            m.mlp(bias=c.flag("mlp_bias"), at="mixer", **mlp)
        else:
            m.router(at="mixer.gate", **m.grouped_routing())
            _latent_experts(m, c.size_or_none("moe_latent_size"), mlp)
            m.mlp(
                c.size("moe_shared_expert_intermediate_size"),
                "shared_expert",
                bias=c.flag("mlp_bias"),
                at="mixer.shared_experts",
                **mlp,
            )
    m.head(norm="norm_f")


def _mamba2(m: Stack, eps: float) -> None:
    c = m.config
    mamba2(
        m,
        heads_key="mamba_num_heads",
        groups_key="n_groups",
        activation_key="mamba_hidden_act",
        at="mixer",
        key_dim=c.size("ssm_state_size"),
        value_dim=c.size("mamba_head_dim"),
        taps=c.size("conv_kernel"),
        eps=eps,
        bias=c.flag("use_bias"),
        conv_bias=c.flag("use_conv_bias", True),
    )


def _latent_experts(m: Stack, latent: int | None, mlp: dict[str, Any]) -> None:
    """Add the routed experts, which work on a `latent`-wide projection of the hidden vector if there is one."""
    if latent is None:
        m.experts(at="mixer.experts", names=_EXPERTS, **mlp)
        return
    bias = m.config.flag("mlp_bias")
    m.add(Projection, "latent_input", at="mixer.fc1_latent_proj", outputs=latent, bias=bias, writes="u", adds=False)
    m.experts(at="mixer.experts", names=_EXPERTS, hidden=latent, reads="u", writes="w", adds=False, **mlp)
    m.add(
        Projection,
        "latent_projection",
        at="mixer.fc2_latent_proj",
        hidden=latent,
        outputs=m.hidden,
        bias=bias,
        reads="w",
    )
