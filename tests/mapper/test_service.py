"""The vendor's schedule, and what further tokens, hand-overs and scarce colors cost on any schedule."""

import numpy as np
import pytest

import waferscale as ws
from waferscale.wafer.analysis.pipeline import StageCycles, fill_cycles, prefill_cycles
from waferscale.wafer.hardware.file import load_hardware, override

SMALL = {"mesh": "300x300", "prompt_len": 500, "output_len": 50}


def layers_by_stage(result):
    return [{shard.op.layer for shard in stage.shards} - {None} for stage in result._mapping.stages]


def test_a_pipeline_worked_by_hand():
    hardware = override(load_hardware("wse3"), handover_cycles=5)
    token = StageCycles.of(np.array([10.0, 30.0, 20.0]), np.array([2.0, 3.0, 0.0]), 7, hardware)
    assert token.period.tolist() == [10, 30 + 2 + 5, 20 + 3 + 5]
    assert fill_cycles([(token, 1)]) == token.latency == 67
    assert fill_cycles([(token, 3), (token, 1)]) == token.fill(4) == 67 + 3 * 37
    assert prefill_cycles([(token, 3)], token) == 3 * 37


def test_plans_take_the_service_on_the_vendors_wafers_and_maps_the_best():
    plan = ws.plan("llama-3.2-1b", batch=8, **SMALL)
    mapped = ws.map_model("llama-3.2-1b", batch=8, schedule="service", wafers=plan.devices, **SMALL)
    request = mapped.timing.request
    assert (plan.first_token_s, plan.ms_per_token) == (request.first_token_s, request.ms_per_token)
    assert (request.microbatch, request.chunk_tokens, mapped.settings.activation_dtype) == (1, 1, "bf16")
    assert [held for held in layers_by_stage(mapped) if held] == [{layer} for layer in range(16)]
    assert "service" in plan.map_command
    assert ws.map_model("llama-3.2-1b", batch=8, **SMALL).timing.request.chunk_tokens > 1
    assert "service" not in ws.plan("toy", hw="teach").map_command


def test_the_service_splits_only_the_layers_that_no_wafer_holds():
    # The first layer is dense and small, and the others' experts take 11 GB each.
    options = {"set": ["num_hidden_layers=3", "first_k_dense_replace=1"], "mesh": "400x400", "wafers": "auto"}
    held = layers_by_stage(ws.map_model("deepseek-v3", schedule="service", **options))
    assert all(len(each) <= 1 for each in held)
    assert held.count({0}) == 1 and held.count({1}) > 1
    with pytest.raises(ws.DoesNotFit):
        ws.map_model("deepseek-v3", layers_per_stage=1, **options)


def test_a_model_that_fits_only_with_its_layers_cut_is_told_so():
    with pytest.raises(ws.DoesNotFit) as error:
        ws.plan("llama-4-maverick", devices=23)
    assert ("--schedule", "best") in [remedy.args for remedy in error.value.result.failure.remedies]


def test_each_prompt_token_pays_for_its_hand_over_and_one_users_decode_does_not():
    dear, cheap = (ws.plan("llama-3.2-1b", hw_set={"handover_cycles": each}, **SMALL) for each in (5000, 0))
    assert dear.first_token_s - cheap.first_token_s == pytest.approx(499 * 5000 / 850e6, rel=0.05)
    assert dear.tokens_per_s == pytest.approx(cheap.tokens_per_s, rel=0.03)


def test_each_further_token_of_a_pass_pays_in_every_reduction_and_transfer():
    def steps(cycles):
        options = {"hw": "teach", "batch": 3, "context": 16, "region": "8x8", "hw_set": {"token_cycles": cycles}}
        result = ws.map_model("toy", microbatch=3, program=True, **options)
        assert result.timing.serving[0].microbatch == 3
        return result.program

    for free, paid in zip(steps(0), steps(10), strict=True):
        assert paid.cycles - free.cycles == pytest.approx(20 * (paid.kind in ("reduce", "transfer")))


def test_scarce_colors_cost_time_and_a_single_one_is_refused():
    speeds = [ws.map_model("gpt2", hw_set={"colors": colors}).timing.tokens_per_s for colors in (24, 4, 2)]
    assert speeds[0] > speeds[1] > 1.1 * speeds[2]
    with pytest.raises(ws.InputError, match="needs at least 2"):
        ws.map_model("gpt2", hw_set={"colors": 1})


def test_a_setting_that_would_change_nothing_is_not_taken_in_silence():
    with pytest.raises(ws.InputError, match="--prefill meshgemm moves tokens in fixed blocks"):
        ws.plan("gpt-oss-20b", prefill="meshgemm")
    assert "--microbatch changes nothing" in ws.plan("gpt2", batch=8, microbatch=4).warnings[0]


def test_a_file_from_before_the_hand_over_was_charged_gets_it_in_proportion(tmp_path):
    wse2, path = load_hardware("wse2"), tmp_path / "old.toml"
    figures = 'mesh = "8x8"\nclock = "1 GHz"\nsram = "48 KiB"\ncode_reserve = 0\nsram_read_bytes_per_cycle = 8\n'
    links = 'fmac_16 = 4\nfmac_mixed = 2\nfmac_32 = 1\nlink_bandwidth = "1 GB/s"\nlink_latency = "1 us"\n'
    path.write_text(f"format = 1\n{figures}{links}reduce_cycles = {wse2.reduce_cycles / 2}\n")
    old = load_hardware(path)
    assert (old.token_cycles, old.handover_cycles) == (wse2.token_cycles / 2, wse2.handover_cycles / 2)


def test_fewer_users_are_no_slower_on_nearly_full_wafers():
    """Equal strips hold two users only in long, thin regions, which were a sixth slower than those for four."""
    two, four = (ws.plan("llama-3.1-70b", devices=4, batch=users).tokens_per_s for users in (2, 4))
    assert two > 0.99 * four


def test_the_mappers_best_serves_as_many_tokens_as_the_service():
    service, best = (ws.plan("llama-3.1-70b", batch=32, schedule=name) for name in ("service", "best"))
    assert best.devices == service.devices and best.total_tokens_per_s >= service.total_tokens_per_s
    assert "bf16" in best.map_command
