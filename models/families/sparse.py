"""Mixtures of experts that are mapped but not executed."""

from collections.abc import Callable

from waferscale.models.config import MAX_POSITIONS
from waferscale.models.families import mixers
from waferscale.models.families.blocks import FULL, Stack

_CHUNKED = "chunked_attention"


def deepseek(m: Stack) -> None:
    _deepseek_layers(m, lambda _: mixers.latent_attention(m), mlp_bias=m.config.flag("mlp_bias"))


def deepseek_v32(m: Stack) -> None:
    _deepseek_layers(m, lambda _: _indexed_attention(m))


def glm_moe_dsa(m: Stack) -> None:
    """As DeepSeek-V3.2, but a layer may reuse the tokens that an earlier layer's indexer chose."""
    c = m.config
    period, offset = c.size("index_topk_freq", 1, least=0) or 1, c.size("index_skip_topk_offset", 2, least=0)
    usual = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in range(m.depth)]
    if c.has("index_topk_pattern"):
        usual = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in c.text("index_topk_pattern")]
    kinds = m.layer_types(usual, ("full", "shared"), "indexer_types")
    _deepseek_layers(m, lambda layer: _indexed_attention(m, own_indexer=kinds[layer] == "full"))


def glm4_moe_lite(m: Stack) -> None:
    _deepseek_layers(m, lambda _: mixers.latent_attention(m), dense_layers=1)


def glm4_moe(m: Stack) -> None:
    qk_norm = "head" if m.config.flag("use_qk_norm") else None
    _deepseek_layers(m, lambda _: m.attention(qk_norm=qk_norm, qkv_bias=m.config.flag("attention_bias")))


def minimax_m2(m: Stack) -> None:
    m.use_rms_norm()
    m.embed()
    for _ in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=m.head_dim(required=True), qk_norm="full")
        m.norm("mlp_norm")
        m.router()
        m.experts(m.config.size("intermediate_size"))
    m.head()


def llama4(m: Stack) -> None:
    c = m.config
    chunk = c.size_or_none("attention_chunk_size", 8192, most=MAX_POSITIONS)
    # Despite its name, no_rope_layers has a 1 for each layer with RoPE. The others are the global ones.
    usual = [_CHUNKED if rope else FULL for rope in c.integers("no_rope_layers")[: m.depth]]
    kinds = m.layer_types(usual or m.every(c.size("no_rope_layer_interval", 4), _CHUNKED), (FULL, _CHUNKED))
    step = c.size("interleave_moe_layer_step", 1)
    sparse = set(c.integers("moe_layers") if c.has("moe_layers") else range(step - 1, m.depth, step))
    m.use_rms_norm(1e-5)
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        m.attention(head_dim=m.head_dim(required=True), window=None if kinds[layer] == FULL else chunk, **m.biases())
        m.norm("mlp_norm")
        if layer in sparse:
            m.router()
            m.experts(c.size("intermediate_size"))
            m.mlp(name="shared_expert")
        else:
            m.mlp(c.size("intermediate_size_mlp"))
    m.head()


def _indexed_attention(m: Stack, *, own_indexer: bool = True) -> None:
    if own_indexer:
        mixers.indexer(m)
    mixers.latent_attention(m, attended=m.config.size("index_topk"))


def _deepseek_layers(
    m: Stack, attention: Callable[[int], None], *, dense_layers: int | None = None, mlp_bias: bool = False
) -> None:
    """A few dense layers, then routed experts beside shared ones."""
    c = m.config
    if dense_layers is None:
        dense_layers = 0 if c.has("mlp_layer_types") else c.size("first_k_dense_replace", least=0)
    usual = ["dense" if layer < dense_layers else "sparse" for layer in range(m.depth)]
    kinds = m.layer_types(usual, ("dense", "sparse"), "mlp_layer_types")
    m.use_rms_norm()
    m.embed()
    for layer in m.layers():
        m.norm("attention_norm")
        attention(layer)
        m.norm("mlp_norm")
        if kinds[layer] == "dense":
            m.mlp(bias=mlp_bias)
            continue
        m.router()
        m.experts()
        if shared := c.size_or_zero("n_shared_experts"):
            m.mlp(shared * c.size("moe_intermediate_size"), "shared_expert", bias=mlp_bias)
    m.head()
