"""The option table drives every command, and map and plan share their remedies."""

import json

import pytest

import waferscale as ws
from waferscale.api.options import TABLE, Options


def test_a_command_has_one_row_for_each_name_and_every_default_parses():
    keys = [(command, row.name) for row in TABLE for command in row.commands]
    assert len(keys) == len(set(keys))
    for command, name in keys:
        options = Options(command, {})
        assert options.value(name) == options.rows[name].default


@pytest.mark.parametrize("function", [ws.inspect, ws.map_model, ws.run, ws.plan, ws.compare])
def test_a_misspelt_keyword_is_refused_with_the_right_one(function):
    with pytest.raises(ws.InputError, match="Did you mean 'context'"):
        function("toy", contxt=64)


@pytest.mark.parametrize("function", [ws.map_model, ws.plan])
def test_map_and_plan_both_offer_to_free_the_microbatch(function):
    with pytest.raises(ws.DoesNotFit) as caught:
        function("toy", hw="teach", microbatch=4000)
    assert ("--microbatch", "auto") in [remedy.args for remedy in caught.value.result.failure.remedies]


def test_a_saved_mapping_may_be_a_dict(tmp_path):
    first = ws.map_model("toy", hw="teach", layers_per_stage=1)
    first.save_mapping(tmp_path / "saved.json")
    document = json.loads((tmp_path / "saved.json").read_text())
    assert ws.map_model(mapping=document).stages == first.stages
    for bad in ({}, 3, {**document, "stages": []}):
        with pytest.raises(ws.InputError, match="mapping"):
            ws.map_model(mapping=bad)
