"""Sizes of well-known models, and the mistakes that users have reported in similar tools."""

import pytest

from waferscale.common.errors import InputError
from waferscale.common.format import format_bytes
from waferscale.models import sizes
from waferscale.models.catalog import CATALOG
from waferscale.models.graph import operator_graph
from waferscale.models.load import load_model


def spec(model, **options):
    return load_model(model, **options).spec


@pytest.mark.parametrize(
    ("name", "params", "active"),
    [
        ("gpt2", 124_439_808, 124_439_808),
        ("llama-3.1-405b", 405_853_388_800, 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704, 12_879_925_248),
        ("gpt-oss-120b", 116_829_156_672, 5_711_982_912),
        ("deepseek-v3", 671_026_404_352, 37_552_282_624),
    ],
)
def test_parameters_as_transformers_counts_them(name, params, active):
    assert (sizes.params(spec(name)), sizes.active_params(spec(name))) == (params, active)


@pytest.mark.parametrize(
    ("name", "kv_bytes"),
    [
        pytest.param("qwen3-32b", 262_144, id="head_dim is not hidden / heads"),
        pytest.param("llama-3.1-8b", 131_072, id="8 KV heads, not 32"),
        pytest.param("deepseek-v3", 70_272, id="a latent cache has no factor of two"),
    ],
)
def test_cache_bytes_of_one_token(name, kv_bytes):
    assert 2 * sizes.kv_elements(spec(name), 1) == kv_bytes


def test_half_of_gpt_oss_layers_hold_128_tokens():
    assert sizes.kv_elements(spec("gpt-oss-120b"), 131_072) == 2 * 8 * 64 * (18 * 131_072 + 18 * 128)


def test_a_tied_table_is_stored_once_and_still_multiplied():
    tied, untied = spec("llama-3.2-1b"), spec("llama-3.2-1b", overrides=["tie_word_embeddings=false"])
    table = 128_256 * 2048
    assert sizes.weight_bytes(untied) - sizes.weight_bytes(tied) == 2 * table
    assert operator_graph(tied, 1, 1, 2, 4).nodes["head"]["macs"] == table


def test_sizes_under_text_config_are_read_and_never_guessed():
    text = dict(CATALOG["llama-4-scout"].config)
    wrapped = {"model_type": "llama4", "text_config": text, "vision_config": {"hidden_size": 1408}}
    assert spec(wrapped).ops == spec("llama-4-scout").ops
    del text["hidden_size"]
    with pytest.raises(InputError, match="no hidden_size"):
        spec(wrapped)


def test_gemma_3_has_the_defaults_that_its_configs_rely_on():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    assert sizes.params(spec({"model_type": "gemma3", "text_config": text})) == 3_880_263_168


def test_four_bit_scales_cost_bytes_but_are_not_parameters():
    awq = spec(CATALOG["llama-2-7b"].config | {"quantization_config": {"quant_method": "awq", "bits": 4}})
    assert sizes.params(awq) == sizes.params(spec("llama-2-7b")) == 6_738_415_616
    packed = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008)
    words, groups, unpacked = packed // 8, packed // 128, 2 * 32000 * 4096 + 65 * 4096
    assert sizes.weight_bytes(awq) == 4 * words + 2 * groups + groups // 2 + 2 * unpacked


def test_gb_and_gib_are_labelled_apart():
    size = sizes.weight_bytes(spec("llama-3.1-70b"))
    assert (format_bytes(size, binary=False), format_bytes(size)) == ("141 GB", "131 GiB")


def test_unused_experts_cost_memory_but_are_not_read():
    mixtral = spec("mixtral-8x7b")
    assert sizes.params(mixtral) - sizes.active_params(mixtral) == 32 * 6 * 3 * 4096 * 14336


def test_recurrent_state_is_counted_apart_from_the_cache():
    hybrid = spec("qwen3-next-80b-a3b")
    assert sizes.state_elements(hybrid) == 36 * (32 * 128 * 128 + 4 * (2 * 16 + 32) * 128)
    assert sizes.kv_elements(hybrid, 10) == 12 * 2 * 2 * 256 * 10
