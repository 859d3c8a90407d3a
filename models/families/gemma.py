"""Gemma: a norm on both sides of each block, and sliding windows in most layers."""

from typing import Any

from waferscale.models.config import MAX_HEAD_DIM
from waferscale.models.families.blocks import BEFORE_NORM, SLIDING, Stack, family
from waferscale.models.families.mixers import matrices, vectors
from waferscale.models.ops import Mixer, Nonlinearity, Tensor


@family("gemma2")
def gemma2(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    _layers(m, period=2)


@family("gemma3")
def gemma3(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    # The published multimodal configs state only the sizes that differ from these.
    m.assume(
        vocab_size=262_208, num_attention_heads=8, num_key_value_heads=4, head_dim=256, max_position_embeddings=131_072
    )
    _layers(m, period=m.config.size("sliding_window_pattern", 6), qk_norm="head")


@family("gemma4")
def gemma4(m: Stack) -> None:
    m.cannot_execute("its family is only sized")
    c = m.config
    windows = [*m.windows(m.every(6, SLIDING))[:-1], None]  # The last layer is always global.
    first_shared = m.depth - c.size("num_kv_shared_layers", 0, least=0, most=m.depth)
    local, wide = {"head_dim": m.head_dim(required=True)}, _global_attention(m)
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        shape, shares_cache = local if windows[layer] else wide, layer >= first_shared
        m.norm("attention_norm")
        if shares_cache:
            _borrowed_attention(m, shape["head_dim"])
        else:
            m.attention(window=windows[layer], qk_norm="head", **_attention_fields(m, shape))
        m.post_norm("attention_post_norm")
        m.norm("mlp_norm")
        inner = c.size("intermediate_size") * (2 if c.flag("use_double_wide_mlp") and shares_cache else 1)
        m.mlp(inner, activation=_activation(m), **BEFORE_NORM)
        m.post_norm("mlp_post_norm", reads=_experts_beside_mlp(m) if c.flag("enable_moe_block") else "y")
        if width := c.size_or_zero("hidden_size_per_layer_input"):
            _per_layer_embedding(m, width, layer)
    m.head(tied=True)


def _layers(m: Stack, period: int, **attention: Any) -> None:
    windows = m.windows(m.every(period, SLIDING))
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=m.head_dim(required=True), window=windows[layer], **attention, **m.biases(), **BEFORE_NORM)
        m.post_norm("attention_post_norm")
        m.norm("mlp_norm")
        m.mlp(activation=_activation(m), **BEFORE_NORM)
        m.post_norm("mlp_post_norm")
    m.head(tied=True)


def _activation(m: Stack) -> Nonlinearity:
    return m.activation("hidden_activation", "gelu_pytorch_tanh")


def _global_attention(m: Stack) -> dict[str, Any]:
    """Gemma 4's global layers have wider heads, and may make V from K's projection."""
    c = m.config
    k_is_v, layers = c.flag("attention_k_eq_v"), c.section("per_layer_config")
    if c.has("per_layer_config"):
        # transformers saves the global layers' sizes here instead, once for each such layer.
        saved = layers.section(str(next(iter(layers.values), "")))
        head_dim = saved.size("head_dim", m.head_dim(), most=MAX_HEAD_DIM)
        m.assume(global_head_dim=head_dim, num_global_key_value_heads=saved.size_or_none("num_key_value_heads"))
    own_heads = m.config.has("num_global_key_value_heads") and k_is_v
    return {
        "head_dim": m.head_dim("global_head_dim", required=True),
        "kv_heads": m.kv_heads("num_global_key_value_heads") if own_heads else m.kv_heads(),
        "value_projection": not k_is_v,
    }


def _attention_fields(m: Stack, shape: dict[str, Any]) -> dict[str, Any]:
    fields = {**shape, **m.biases(), **BEFORE_NORM}
    if fields["qkv_bias"] and not shape.get("value_projection", True):
        queries_and_keys = (m.config.size("num_attention_heads") + shape["kv_heads"]) * shape["head_dim"]
        fields |= {"qkv_bias": False, "extras": vectors(qk_bias=queries_and_keys)}
    return fields


def _borrowed_attention(m: Stack, head_dim: int) -> None:
    """A layer that reads an earlier layer's cache, and has no K, V or cache of its own."""
    queries = m.config.size("num_attention_heads") * head_dim
    m.add(
        Mixer,
        "attention",
        kind="attention on another layer's cache (reading it is not timed)",
        inward=matrices(m.hidden, q_proj=queries),
        outward=Tensor("o_proj", (m.hidden, queries)),
        extras=vectors(q_gain=head_dim, biases=m.config.flag("attention_bias") * (queries + m.hidden)),
        **BEFORE_NORM,
    )


def _experts_beside_mlp(m: Stack) -> str:
    """Sum the normalised outputs of the MLP and of routed experts, and return the activation that holds the sum."""
    m.norm("mlp_branch_norm", reads="y", writes="z")
    gains = vectors(gain=m.hidden, expert_gain=m.config.size("num_experts"))
    m.router("top_k_experts", reads="x", extras=gains, at="router.proj")
    m.norm("experts_norm", writes="g")
    m.experts(activation=_activation(m), reads="g", writes="w", adds=False, at="experts")
    m.norm("experts_branch_norm", reads="w", writes="z", adds=True)
    return "z"


def _per_layer_embedding(m: Stack, width: int, layer: int) -> None:
    """Each layer holds its own slice of the second table and of the projection that joins it."""
    table = Tensor("table", (m.config.size("vocab_size_per_layer_input"), width))
    m.add(
        Mixer,
        "layer_embedding",
        kind="per-layer embeddings",
        at="",
        reads="x",
        inward=matrices(m.hidden, per_layer_input_gate=width, per_layer_model_projection=width),
        outward=Tensor("per_layer_projection", (m.hidden, width)),
        extras=(table, *vectors(gain=width if layer == 0 else 0)),  # All layers share one gain.
        **BEFORE_NORM,
    )
    m.post_norm("layer_embedding_post_norm")
