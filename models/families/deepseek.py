"""DeepSeek, and the families that took over its multi-head latent attention (MLA)."""

from collections.abc import Callable

from waferscale.models.families import mixers
from waferscale.models.families.blocks import Stack, family


@family("deepseek_v2", "deepseek_v3", "kimi_k2")
def deepseek(m: Stack) -> None:
    deepseek_layers(m, lambda _: mixers.latent_attention(m), mlp_bias=m.config.flag("mlp_bias"))


@family("deepseek_v32")
def deepseek_v32(m: Stack) -> None:
    deepseek_layers(m, lambda _: _indexed_attention(m))


@family("glm_moe_dsa")
def glm_moe_dsa(m: Stack) -> None:
    """As DeepSeek-V3.2, but a layer may reuse the tokens that an earlier layer's indexer chose."""
    c = m.config
    period, offset = c.size("index_topk_freq", 1, least=0) or 1, c.size("index_skip_topk_offset", 2, least=0)
    usual = ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in range(m.depth)]
    if c.has("index_topk_pattern"):
        usual = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in c.text("index_topk_pattern")]
    kinds = m.layer_types(usual, ("full", "shared"), "indexer_types")
    deepseek_layers(m, lambda layer: _indexed_attention(m, own_indexer=kinds[layer] == "full"))


@family("glm4_moe_lite")
def glm4_moe_lite(m: Stack) -> None:
    deepseek_layers(m, lambda _: mixers.latent_attention(m), dense_layers=1)


def _indexed_attention(m: Stack, *, own_indexer: bool = True) -> None:
    if own_indexer:
        mixers.indexer(m)
    mixers.latent_attention(m, attended=m.config.size("index_topk"))


def deepseek_layers(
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
