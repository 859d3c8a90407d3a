"""Mappings that release 0.1.0 made with stand-ins still open, on the same rectangles."""

import json
from pathlib import Path

import pytest

import waferscale
from waferscale import DoesNotFit, InputError

WRITTEN = json.loads(Path(__file__).with_name("stand_ins_format_1.json").read_text())
"""Written by the first release, and never to be changed."""


def rectangles(stages):
    return [[stage[key] for key in ("wafer", "x", "y", "width", "height")] for stage in stages]


@pytest.mark.parametrize(
    ("name", "stand_ins", "more_sram"),
    [
        ("deepseek_v32-roomy", False, False),
        ("deepseek_v32-split", True, False),
        ("qwen3_next-roomy", False, False),
        ("qwen3_next-tight", True, False),
        ("nemotron_h_latent-roomy", False, False),
        ("nemotron_h_latent-split", True, True),
        ("gemma4_shared-tight", False, True),
        ("opt_350m-roomy", False, False),
    ],
)
def test_it_opens_says_how_and_saves_again(tmp_path, name, stand_ins, more_sram):
    result = waferscale.map_model(mapping=WRITTEN[name])
    got = result.to_json()
    assert rectangles(got["stages"]) == rectangles(WRITTEN[name]["stages"])
    assert got["timing"]["approximate"] == any("made for stand-ins" in note for note in got["notes"]) == stand_ins
    assert any("earlier release" in warning for warning in got["warnings"]) == more_sram
    assert got["sram"]["max_core_bytes"] <= got["sram"]["budget_bytes"]
    result.save_mapping(tmp_path / "new.json")
    again = waferscale.map_model(mapping=tmp_path / "new.json").to_json()
    assert all(again[key] == got[key] for key in ("stages", "timing", "sram"))


def test_real_operators_run_and_stand_ins_say_why_not():
    options = {"random_weights": True, "prompt_ids": [3, 1, 4, 1, 5, 9], "tokens": 3, "kv_dtype": "fp32"}
    result = waferscale.run(mapping=WRITTEN["deepseek_v32-roomy"], verify=True, **options)
    assert result.verification.max_logit_error < 1e-4
    with pytest.raises(InputError, match="Map the model again"):
        waferscale.run(mapping=WRITTEN["deepseek_v32-split"], **options)


def test_options_and_edits_are_still_checked():
    with pytest.raises(DoesNotFit):
        waferscale.map_model(mapping=WRITTEN["qwen3_next-tight"], batch=50)
    for stages in (None, [{"operators": [{}]}], WRITTEN["opt_350m-roomy"]["stages"]):
        with pytest.raises(InputError, match="stage"):
            waferscale.map_model(mapping=WRITTEN["nemotron_h_latent-roomy"] | {"stages": stages})
