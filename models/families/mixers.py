"""Blocks that become the generic stateful operator. Tensors have the names that checkpoints give them."""

from waferscale.models.families.blocks import Stack
from waferscale.models.ops import Mixer, Tensor
from waferscale.models.ops.base import scaled_fp8_bytes


def latent_attention(m: Stack, attended: int | None = None) -> None:
    """MLA in its absorbed form: all heads score one cached latent and its RoPE part, and sum the latent."""
    c = m.config
    heads, q_rank, latent = c.size("num_attention_heads"), c.size_or_zero("q_lora_rank"), c.size("kv_lora_rank")
    plain, turned, value = c.size("qk_nope_head_dim"), c.size("qk_rope_head_dim"), c.size("v_head_dim")
    queries = heads * (plain + turned)
    biases = c.flag("attention_bias") * (q_rank + latent + turned + m.hidden)
    m.add(
        Mixer,
        "attention",
        kind="latent attention",
        inward=matrices(m.hidden, q_a_proj=q_rank, q_proj=0 if q_rank else queries, kv_a_proj_with_mqa=latent + turned),
        between=matrices(q_rank, q_b_proj=queries) + matrices(latent, kv_b_proj=heads * (plain + value)),
        outward=Tensor("o_proj", (m.hidden, heads * value)),
        extras=vectors(q_gain=q_rank, kv_gain=latent, biases=biases),
        cache_features=latent + turned,
        fp8_token_bytes=scaled_fp8_bytes(latent) + 2 * turned if attended else 0,
        heads=heads,
        value_features=latent,
        most_attended=attended,
    )


def indexer(m: Stack) -> None:
    """Scores a small key for every cached token, to choose those that sparse attention reads."""
    heads, head_dim = m.config.size("index_n_heads"), m.config.size("index_head_dim")
    m.add(
        Mixer,
        "indexer",
        kind="sparse-attention indexer",
        at="self_attn.indexer",
        inward=matrices(m.hidden, wk=head_dim, weights_proj=heads),
        between=matrices(m.config.size("q_lora_rank"), wq_b=heads * head_dim),
        extras=vectors(k_gain=head_dim, k_bias=head_dim),
        cache_features=head_dim,
        fp8_token_bytes=scaled_fp8_bytes(head_dim),
        heads=heads,
    )


def gated_delta_net(m: Stack) -> None:
    c = m.config
    heads, value_dim = c.size("linear_num_value_heads"), c.size("linear_value_head_dim")
    key_dim, values = c.size("linear_key_head_dim"), heads * value_dim
    channels = 2 * c.size("linear_num_key_heads") * key_dim + values
    taps = channels * c.size("linear_conv_kernel_dim")
    m.add(
        Mixer,
        "attention",
        kind="linear attention",
        at="linear_attn",
        inward=matrices(m.hidden, in_proj_qkv=channels, in_proj_z=values, in_proj_b=heads, in_proj_a=heads),
        outward=Tensor("out_proj", (m.hidden, values)),
        extras=vectors(conv=taps, dt_bias=heads, a_log=heads, gain=value_dim),
        recurrent_elements=values * key_dim,
        conv_elements=taps,
    )


def mamba2(m: Stack) -> None:
    c = m.config
    heads, state = c.size("mamba_num_heads"), c.size("ssm_state_size")
    inner = heads * c.size("mamba_head_dim")
    channels = inner + 2 * c.size("n_groups") * state
    taps, projected = channels * c.size("conv_kernel"), inner + channels + heads
    biases = c.flag("use_conv_bias", True) * channels + c.flag("use_bias") * (projected + m.hidden)
    m.add(
        Mixer,
        "attention",
        kind="Mamba-2",
        at="mixer",
        inward=matrices(m.hidden, in_proj=projected),
        outward=Tensor("out_proj", (m.hidden, inner)),
        extras=vectors(conv=taps, dt_bias=heads, a_log=heads, skip=heads, gain=inner, biases=biases),
        recurrent_elements=inner * state,
        conv_elements=taps,
    )


def matrices(inputs: int, **outputs: int) -> tuple[Tensor, ...]:
    """Matrices that read one vector, by role. Empty ones are left out."""
    return tuple(Tensor(role, (size, inputs)) for role, size in outputs.items() if size and inputs)


def vectors(**sizes: int) -> tuple[Tensor, ...]:
    return tuple(Tensor(role, (size,)) for role, size in sizes.items() if size)
