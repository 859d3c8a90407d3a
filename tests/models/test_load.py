import json
import subprocess
import sys

import pytest

from waferscale.common.errors import InputError
from waferscale.models import sizes
from waferscale.models.catalog import CATALOG, builtin_names
from waferscale.models.checkpoint import hub
from waferscale.models.load import load_model
from waferscale.models.ops import Attention, Experts

GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 16, "vocab_size": 9}


def save(folder, name="config.json", encoding="utf-8"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(GPT2), encoding=encoding)
    return folder / name


@pytest.mark.parametrize("name", builtin_names())
def test_built_in_names_in_any_case(name):
    model = load_model(name.upper())
    assert model.spec.name == name
    assert (model.folder is not None, model.repo is None) == (name == "toy",) * 2


def test_a_file_or_its_folder(tmp_path):
    folder = tmp_path / "my modèle"
    for given in (save(folder), folder, str(folder), save(folder, "Config (1).JSON", "utf-16")):
        model = load_model(given)
        assert (model.config, model.folder, model.repo) == (GPT2, folder, None)
    assert load_model(folder).spec.name == "my modèle"


def test_a_checkpoint_beats_a_built_in_name_but_another_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    assert load_model("gpt2").repo == "openai-community/gpt2"
    save(tmp_path / "gpt2")
    assert load_model("gpt2").config == GPT2


@pytest.mark.parametrize("given", ["someone/model", "https://huggingface.co/someone/model/"])
def test_a_hub_id(given, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetch_config", {"someone/model": save(tmp_path)}.get)
    model = load_model(given)
    assert (model.config, model.folder, model.repo) == (GPT2, None, "someone/model")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("lama-3.1-70b", "Did you mean 'llama-3.1-70b'"),
        ("", "not a built-in name"),
        ("missing/config.json", "config.json"),
        ("./missing", "no such file"),
        (".", "holds no config.json"),
        ("model.gguf", "GGUF"),
        ("model.safetensors", "folder"),
        ("dense-0b", "choose a size"),
    ],
)
def test_what_is_not_a_model(given, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=words):
        load_model(given)


@pytest.mark.parametrize(
    ("name", "size"),
    [("dense-10m", 1e7), ("dense-350m", 35e7), ("Dense-1.5B", 15e8), ("dense-40b", 4e10), ("dense-100t", 1e14)],
)
def test_a_synthetic_model_has_its_size_and_states_its_proportions(name, size):
    model = load_model(name)
    assert sizes.params(model.spec) == pytest.approx(size, rel=0.02)
    assert 2.5 < model.config["intermediate_size"] / model.spec.hidden < 4.5
    assert f"{model.spec.layers} layers, hidden size {model.spec.hidden}" in model.spec.notes[0]


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("moe-120b-a5b", 120e9, 5e9), ("MoE_1T_A32B", 1e12, 32e9), ("moe-6b-a3b", 6e9, 3e9), ("moe-2b-a100m", 2e9, 1e8)],
)
def test_a_synthetic_moe_has_both_its_sizes(name, total, active):
    spec = load_model(name).spec
    assert (sizes.params(spec), sizes.active_params(spec)) == pytest.approx((total, active), rel=0.03)
    assert "A synthetic MoE" in spec.notes[0]


@pytest.mark.parametrize(("name", "advice"), [("moe-120b", "as in moe-120b-a5b"), ("moe-5b-a120b", "2 to 100 times")])
def test_a_synthetic_moe_needs_a_likely_active_size(name, advice):
    with pytest.raises(InputError, match=advice):
        load_model(name)


def test_overrides_are_typed_and_the_last_wins():
    changes = ["vocab_size=1", " Vocab_Size = 8k", "n_inner=1,024", "tie_word_embeddings=False", "num_hidden_layers=3"]
    config = load_model(GPT2, overrides=changes).config
    assert config == GPT2 | {"vocab_size": 8192, "n_inner": 1024, "tie_word_embeddings": False, "n_layer": 3}


def test_overrides_reach_nested_objects_and_leave_the_original():
    text = CATALOG["llama-2-7b"].config | {"rope_parameters": {"rope_theta": 100.0}, "head_dim": 4}
    config = {"model_type": "llava", "text_config": text}
    before = json.dumps(config)
    changes = ["text_config.num_hidden_layers=1", "rope_theta=16", "rope_scaling.type=linear", "rope_scaling.factor=2"]
    spec = load_model(config, overrides=changes).spec
    assert [op.rope.frequencies for op in spec.ops if isinstance(op, Attention)] == [(1 / 2, 1 / 8)]
    assert json.dumps(config) == before


@pytest.mark.parametrize("layers", [3, 31])
def test_per_layer_lists_follow_the_layer_count(layers):
    config = CATALOG["llama-4-scout"].config | {"num_hidden_layers": 8, "moe_layers": [1, 3, 5, 7]}
    config["layer_types"] = ["chunked_attention", "chunked_attention", "full_attention"] * 2 + ["chunked_attention"] * 2
    ops = load_model(config, overrides={"num_hidden_layers": layers}).spec.ops
    assert [op.layer for op in ops if isinstance(op, Attention) and not op.window] == list(range(2, layers, 3))
    assert [op.layer for op in ops if isinstance(op, Experts)] == list(range(1, layers, 2))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("hiden_size=8", "Did you mean 'hidden_size'"),
        ("num_key_value_heads=1", "does not read"),
        ("n_layer", "KEY=VALUE"),
        ("n_layer=many", "n_layer"),
        ("n_layer=1e9", "n_layer"),
    ],
)
def test_bad_overrides(setting, words):
    with pytest.raises(InputError, match=words):
        load_model(GPT2, overrides=[setting])


def test_setting_a_rule_replaces_the_list_made_from_it():
    config = CATALOG["qwen3-next-80b-a3b"].config | {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}
    ops = load_model(config, overrides=["full_attention_interval=2"]).spec.ops
    assert [op.layer for op in ops if isinstance(op, Attention)] == [1, 3]


def test_an_override_without_effect_is_reported():
    assert "no effect" in load_model(GPT2 | {"attn_pdrop": 0.1}, overrides=["attn_pdrop=0"]).spec.notes[0]


def test_sizing_imports_no_heavy_library():
    code = (
        "import sys; from waferscale.models import load, sizes; sizes.params(load.load_model('gpt-oss-20b').spec);"
        "print(*{'numpy', 'networkx', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
