import pytest
from command_line import ask, call, refused

import waferscale
from waferscale.models.checkpoint import hub

TOY = ("run", "toy", "--hw", "teach", "--tokens", 8)


def test_run_alone_writes_the_toys_paragraph():
    done = call("run")
    assert done.status == 0
    assert done.out.startswith("A wafer is a thin disc of silicon")
    assert "only the activations travel.\n" in done.out
    assert "executed" in done.out


@pytest.mark.parametrize(
    "args",
    [
        ("--mesh", "3x4", "--wafers", "auto"),
        ("--mesh", "1x1", "--sram", "2MiB"),
        ("--mesh", "23x17", "--prefill", "meshgemm"),
        ("--schedule", "waferllm", "--kv-dtype", "fp8"),
        ("--dead-cores", "1,1;1,2", "--mapper", "first-fit"),
    ],
)
def test_the_text_does_not_depend_on_the_mapping_and_map_counts_the_same_traffic(args):
    result = ask(*TOY, *args)
    assert result["text"] == ask(*TOY)["text"]
    modelled = ask("map", "toy", "--hw", "teach", *args, "--position", result["traffic"]["position"])
    assert result["traffic"] == {**modelled["traffic"], "basis": "executed"}
    assert result["timing"]["cycles_per_token"] == modelled["timing"]["cycles_per_token"]


def test_verify_shows_what_a_narrow_type_costs():
    errors = [
        ask(*TOY, "--dtype", dtype, "--verify")["verification"]["max_logit_error"] for dtype in ("fp32", "int8", "int4")
    ]
    assert errors[0] < 1e-3 < errors[1] < errors[2] < 5


def test_the_cores_hold_the_weights():
    assert ask(*TOY, "--wipe-core", "3,3")["top_logits"] != ask(*TOY)["top_logits"]


def test_a_batch_equals_its_single_runs():
    prompts = ("A wafer is", "The mapper", "Each core has a")
    together = ask(*TOY, *(word for prompt in prompts for word in ("--prompt", prompt)))["sequences"]
    assert together == [ask(*TOY, "--prompt", prompt)["sequences"][0] for prompt in prompts]


def test_sampling_follows_its_seed():
    first, again, other = (ask(*TOY, "--temperature", 5, "--top-p", 0.95, "--seed", seed) for seed in (1, 1, 2))
    assert first["token_ids"] == again["token_ids"] != other["token_ids"]


def test_it_stops_at_the_end_of_the_text_or_of_the_context():
    (ended,) = ask(*TOY, "--tokens", 110)["sequences"]
    assert (ended["stopped_by"], ended["text"][-7:]) == ("end of text", "travel.")
    assert len(ask(*TOY, "--tokens", 110, "--ignore-eos")["token_ids"]) == 110
    full = ask(*TOY, "--context", 5)
    assert (len(full["token_ids"]), full["sequences"][0]["stopped_by"]) == (3, "context")
    assert "--context" in full["warnings"][0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    path = tmp_path / "mon modèle (1).txt"
    path.write_bytes("A wafer is\r\n".encode(encoding))
    assert ask(*TOY, "--prompt-file", path)["sequences"] == ask(*TOY)["sequences"]


def test_text_cannot_steer_the_terminal():
    out = call(*TOY, "--prompt", "\x1b[2J\x07[red]", "--prompt", "\x1b]0;x").out
    assert "\x1b" not in out
    assert out.startswith("\\x1b[2J\\x07[red]")


def test_random_weights_execute_a_config_with_routing_and_mxfp4():
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 64,
        "vocab_size": 99,
        "num_local_experts": 6,
    }
    args = [word for key, size in sizes.items() for word in ("--set", f"{key}={size}")]
    result = ask(
        "run", "gpt-oss-20b", *args, "--random-weights", "--mesh", "9x9", "--context", 16, "--tokens", 3, "--verify"
    )
    assert result["settings"]["dtype"].startswith("mxfp4")
    assert 0 < result["verification"]["rms_logit_error"] < 0.5


def test_a_model_that_does_not_fit_fails_before_any_download(monkeypatch):
    monkeypatch.setattr(hub, "fetch_checkpoint", lambda repo: pytest.fail("weights were fetched"))
    monkeypatch.setattr(hub, "fetch_tokenizer", lambda repo: pytest.fail("a tokenizer was fetched"))
    assert ask("run", "llama-3.1-70b", "--prompt", "Hello", status=3)["failure"]["reason"] == "total_sram"


@pytest.mark.parametrize(
    ("word", "args"),
    [
        ("empty", (*TOY, "--prompt", "")),
        ("past the context", (*TOY, "--prompt-ids", "1,2,3", "--context", 2)),
        ("vocabulary", (*TOY, "--prompt-ids", "99999")),
        ("fewer sequences", (*TOY, "--prompt", "a", "--prompt", "b", "--batch", 1)),
        ("chat template", (*TOY, "--chat")),
        ("--top-p", (*TOY, "--top-p", 0)),
        ("mapped but not executed", ("run", "llama-3.1-8b", "--set", "hidden_act=mish")),
        ("--random-weights", ("run", "dense-100m")),
        ("table of 1,024 positions", ("run", "gpt2", "--context", 2000)),
    ],
)
def test_bad_input_is_named(word, args):
    assert word in refused(*args)


def test_an_unrelated_option_leaves_the_built_in_models_layout_alone():
    def layout(**options):
        return [(stage.name, stage.width, stage.height) for stage in waferscale.run(tokens=1, **options).stages]

    assert layout() == layout(clock="1GHz") == layout(hw="teach", batch=1) != layout(objective="latency")
    assert len(layout(mesh="3x1", sram="1MiB")) < 4  # A layer to a stage does not fit there.
