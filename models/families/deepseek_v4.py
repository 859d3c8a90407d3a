"""DeepSeek-V4, whose attention reads a short window of tokens and a compressed cache of all of them."""

from waferscale.models.config import MAX_POSITIONS
from waferscale.models.families.blocks import SLIDING, Stack, family
from waferscale.models.families.mixers import matrices, vectors
from waferscale.models.ops import Mixer, Tensor
from waferscale.models.ops.base import scaled_fp8_bytes

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATIOS = {SLIDING: 0, _SPARSE: 4, _HEAVY: 128}
_ATTENTION = {
    "wq_a": ("wq_a", "q_a_proj"),
    "wq_b": ("wq_b", "q_b_proj"),
    "wkv": ("wkv", "kv_proj"),
    "wo_a": ("wo_a", "o_a_proj"),
    "wo_b": ("wo_b", "o_b_proj"),
    "compress": ("compressor.wkv", "compressor.kv_proj"),
    "compress_gate": ("compressor.wgate", "compressor.gate_proj"),
}
_INDEXER = {
    "wq_b": ("indexer.wq_b", "compressor.indexer.q_b_proj"),
    "weights": ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
    "compress": ("indexer.compressor.wkv", "compressor.indexer.kv_proj"),
    "compress_gate": ("indexer.compressor.wgate", "compressor.indexer.gate_proj"),
}
_MLP = {"gate": ("w1", "gate_proj"), "down": ("w2", "down_proj"), "up": ("w3", "up_proj")}
_EXPERTS = {role: tuple(f"{{expert}}.{name}" for name in names) for role, names in _MLP.items()}


@family("deepseek_v4")
def deepseek_v4(m: Stack) -> None:
    c, ratios = m.config, _compression_ratios(m)
    streams, inner = c.size("hc_mult", most=64), c.size("moe_intermediate_size")
    m.cannot_execute(f"its residual is {streams} streams mixed by hyper-connections, and is timed as one")
    mixing = _hyper_connection(m, streams, outputs=(2 + streams) * streams, scales=3)
    m.use_rms_norm()
    m.embed(at=("embed", "embed_tokens"))
    for layer in m.layers():
        m.norm("attention_norm", extras=mixing)
        if ratios[layer] == _RATIOS[_SPARSE]:
            _indexer(m, ratios[layer])
        _attention(m, ratios[layer])
        m.norm("mlp_norm", extras=mixing)
        m.router(at=("ffn.gate", "mlp.gate"))
        m.experts(at=("ffn.experts", "mlp.experts"), names=_EXPERTS)
        m.mlp(inner, "shared_expert", at=("ffn.shared_experts", "mlp.shared_experts"), names=_MLP)
    m.norm("final_norm", extras=_hyper_connection(m, streams, outputs=streams, scales=1))
    m.head(norm=None, reads="h", at=("head", "lm_head"))


def _compression_ratios(m: Stack) -> tuple[int, ...]:
    """Give the tokens that make one compressed entry in each layer, or 0 where a layer has only its window."""
    if m.config.has("layer_types"):
        return tuple(_RATIOS[kind] for kind in m.layer_types([], _RATIOS))
    ratios = m.config.integers("compress_ratios")[: m.depth]  # The list goes on into the multi-token-prediction layers.
    if len(ratios) < m.depth or not set(ratios) <= set(_RATIOS.values()):
        raise m.config.wrong("compress_ratios", f"a list of {m.depth} (num_hidden_layers) of 0, 4 and 128")
    return ratios


def _hyper_connection(m: Stack, streams: int, outputs: int, scales: int) -> tuple[Tensor, ...]:
    return *matrices(streams * m.hidden, mix=outputs), *vectors(mix_bias=outputs, mix_scale=scales)


def _compressor_width(ratio: int, head_dim: int) -> int:
    """A sparse layer's entries overlap, so each token is projected for two of them."""
    return {0: 0, _RATIOS[_SPARSE]: 2 * head_dim}.get(ratio, head_dim)


def _attention(m: Stack, ratio: int) -> None:
    c = m.config
    heads, head_dim, q_rank = c.size("num_attention_heads"), m.head_dim(required=True), c.size("q_lora_rank")
    groups, width = c.size("o_groups", most=heads), _compressor_width(ratio, head_dim)
    out_rank, turned = groups * c.size("o_lora_rank"), min(c.size("qk_rope_head_dim", 64), head_dim)
    m.add(
        Mixer,
        "attention",
        at=("attn", "self_attn"),
        names=_ATTENTION,
        kind="compressed attention",
        inward=matrices(m.hidden, wq_a=q_rank, wkv=head_dim, compress=width, compress_gate=width),
        between=matrices(q_rank, wq_b=heads * head_dim) + matrices(heads * head_dim // groups, wo_a=out_rank),
        outward=Tensor("wo_b", (m.hidden, out_rank)),
        extras=vectors(q_gain=q_rank, kv_gain=head_dim, sinks=heads, positions=ratio * width)
        + vectors(compress_gain=head_dim if ratio else 0),
        cache_features=head_dim,
        fp8_token_bytes=head_dim + turned + 8,  # As in vLLM, the RoPE part stays at 16 bits and the scales take 8 B.
        window=c.size("sliding_window", most=MAX_POSITIONS),
        compression=ratio,
        heads=heads,
        value_features=head_dim,
        most_attended=c.size("index_topk") if ratio == _RATIOS[_SPARSE] else None,
        conv_elements=2 * ratio * width,  # These are the tokens that wait to be compressed, with their gates.
    )


def _indexer(m: Stack, ratio: int) -> None:
    heads, head_dim = m.config.size("index_n_heads"), m.config.size("index_head_dim")
    width = _compressor_width(ratio, head_dim)
    m.add(
        Mixer,
        "indexer",
        at=("attn", "self_attn"),
        names=_INDEXER,
        kind="compressed indexer",
        inward=matrices(m.hidden, weights=heads, compress=width, compress_gate=width),
        between=matrices(m.config.size("q_lora_rank"), wq_b=heads * head_dim),
        extras=vectors(positions=ratio * width, compress_gain=head_dim),
        cache_features=head_dim,
        fp8_token_bytes=scaled_fp8_bytes(head_dim),
        compression=ratio,
        heads=heads,
        conv_elements=2 * ratio * width,
    )
