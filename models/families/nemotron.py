"""NVIDIA's Nemotron-H, in which most layers are Mamba-2."""

from typing import Any

from waferscale.common.limits import MAX_LAYERS
from waferscale.models.families import mixers
from waferscale.models.families.blocks import FULL, Stack, family
from waferscale.models.ops import Mixer, Tensor

_LINEAR = "linear_attention"
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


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
    m.use_rms_norm(1e-5, "layer_norm_epsilon")
    m.embed(at="embeddings")
    for layer in m.layers():
        m.norm("mlp_norm" if kinds[layer] in ("mlp", "moe") else "attention_norm")
        if kinds[layer] in ("mamba", _LINEAR):
            mixers.mamba2(m)
        elif kinds[layer] in ("attention", FULL):
            key = "attention_head_dim" if c.has("attention_head_dim") and not c.has("head_dim") else "head_dim"
            m.attention(head_dim=m.head_dim(key, required=True), rope=None, at="mixer")
        elif kinds[layer] == "mlp":
            m.mlp(bias=c.flag("mlp_bias"), at="mixer", **mlp)
        else:
            m.router(at="mixer.gate")
            _latent_experts(m, c.size_or_none("moe_latent_size"), mlp)
            m.mlp(
                c.size("moe_shared_expert_intermediate_size"),
                "shared_expert",
                bias=c.flag("mlp_bias"),
                at="mixer.shared_experts",
                **mlp,
            )
    m.head()


def _latent_experts(m: Stack, latent: int | None, mlp: dict[str, Any]) -> None:
    """Experts that work on a `latent`-wide projection of the hidden vector, if there is one.

    Registers are hidden-wide, so each is mapped as a thinner expert with the same weights and work.
    """
    if latent is None:
        m.experts(at="mixer.experts", **mlp)
        return
    inner, rest = divmod(m.config.size("moe_intermediate_size") * latent, m.hidden)
    if not inner:
        raise m.config.wrong("moe_latent_size", "at least hidden_size / moe_intermediate_size")
    m.experts(inner, extras=mixers.matrices(2 * rest, rest=m.config.size("num_experts")), at="mixer.experts", **mlp)
    m.add(
        Mixer,
        "latent_projection",
        kind="latent experts",
        at="mixer",
        inward=mixers.matrices(m.hidden, fc1_latent_proj=latent),
        outward=Tensor("fc2_latent_proj", (m.hidden, latent)),
        extras=mixers.vectors(biases=m.config.flag("mlp_bias") * (latent + m.hidden)),
    )
