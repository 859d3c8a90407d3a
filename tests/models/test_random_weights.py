import tracemalloc

import numpy as np
import pytest
from hf_checkpoints import TOKEN_IDS, recorded_cases, write_checkpoint

from waferscale.models.checkpoint.layout import parameters
from waferscale.models.load import load_model
from waferscale.models.random_weights import RandomWeights
from waferscale.models.reference import logits

CASES = recorded_cases()


def spec_of(folder, name, **changes):
    return load_model(str(write_checkpoint(folder, CASES[name]["config"] | changes, {}))).spec


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_is_varied_and_exact_in_both_16_bit_types(name, tmp_path):
    spec = spec_of(tmp_path, name)
    weights = RandomWeights(spec, 1)
    for parameter in parameters(spec):
        values = weights.read(parameter.name)
        wide = values.astype(np.float32)
        assert (values.dtype.name, values.shape) == ("bfloat16", parameter.shape)
        assert np.array_equal(wide.astype(np.float16), wide)
        assert wide.std() > 0 or wide.size == 1


def test_a_tensor_depends_on_seed_and_name_but_not_on_order(tmp_path):
    spec = spec_of(tmp_path, "llama")
    weights = RandomWeights(spec, 7)
    gate, up = weights.read("layers.0.mlp.gate"), weights.read("layers.0.mlp.up")
    assert np.array_equal(up, RandomWeights(spec, 7).read("layers.0.mlp.up"))
    assert not np.array_equal(up, RandomWeights(spec, 8).read("layers.0.mlp.up"))
    assert not np.array_equal(up, gate)


@pytest.mark.parametrize("name", ["llama", "qwen2", "mixtral"])
@pytest.mark.parametrize(("hidden", "layers"), [(20, 48), (1024, 1)])
def test_logits_are_of_order_one_at_any_width_and_depth(name, hidden, layers, tmp_path):
    spec = spec_of(tmp_path, name, hidden_size=hidden, num_hidden_layers=layers)
    assert 0.5 < logits(spec, RandomWeights(spec, 0), TOKEN_IDS).std() < 2


def test_a_large_tensor_needs_little_more_memory_than_itself(tmp_path):
    weights = RandomWeights(spec_of(tmp_path, "llama", vocab_size=400_001), 0)
    tracemalloc.start()
    table = weights.read("embed.table")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.2 * table.nbytes
    assert table[-5000:].astype(np.float32).std() == pytest.approx(1, abs=0.02)
