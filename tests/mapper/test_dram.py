"""A second tier of memory, as its users meet it. `tests/wafer/test_design.py` has the cases worked by hand."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from command_line import ask, call, refused
from mesh_checks import assert_computes_the_reference
from onnx_models import Net, assert_runs, encoder
from small_problems import random_problem

import waferscale as ws
from waferscale.common.errors import InputError
from waferscale.mapper.driver import fits, map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.lowering.verify import InvalidProgram, verify
from waferscale.mapper.stage_model import model_of
from waferscale.wafer.analysis.energy import energy
from waferscale.wafer.analysis.timing import time_pass
from waferscale.wafer.analysis.traffic import Passes
from waferscale.wafer.ir.steps import Compute
from waferscale.wafer.ir.steps.dram import Stream

FAMILIES = ("gpt2", "mistral", "gpt_oss", "gemma4_text", "deepseek_v32", "qwen3_next")
"""Between them they have tied tables, windows, experts with biases, shared and latent caches, and recurrent state."""
SMALL = {"hw": "teach", "sram": 2048, "code_reserve": 0, "context": 64}
DRAM = {"dram": "100MB", "dram_bandwidth": "10GB/s"}
WAFER = {"dram": "1TB", "dram_bandwidth": "100TB/s"}


def streaming_mapping(rng, family):
    """Map the first random problem that fits, but not in SRAM."""
    while True:
        problem = random_problem(rng, family)
        dram = {"dram_bytes": problem.needed_bytes * rng.choice([1, 3, 50]), "dram_bytes_per_s": 1e10}
        hardware = replace(problem.hardware, **dram, dram_placement=rng.choice(["stacked", "edge"]))
        tiered = replace(problem, hardware=hardware)
        if not fits(problem) and fits(tiered) and (mapping := map_problem(tiered)).streams:
            return mapping


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mapping_that_streams_computes_the_reference(family):
    mapping = streaming_mapping(rng := random.Random(f"dram {family}"), family)
    assert_computes_the_reference(mapping, rng)


@pytest.mark.parametrize("seed", range(6))
def test_the_stage_model_has_the_programs_time_and_energy(seed):
    rng = random.Random(seed)
    mapping = streaming_mapping(rng, rng.choice(["llama", "mixtral", "deepseek_v3"]))
    slow = {"reticle_width": 3, "reticle_height": 4, "reticle_cycles": 7, "reticle_bytes_per_cycle": 1}
    problem = replace(mapping.problem, hardware=replace(mapping.problem.hardware, **slow, detours=(0.5, 0.1)))
    model, program = model_of(mapping := replace(mapping, problem=problem)), decode_program(mapping, 1, problem.context)
    cycles = time_pass(program).cycles
    assert model.use(1, problem.context).stages.latency == pytest.approx(cycles)
    assert model.estimate(np.array([1]), problem.context).latency[0] == pytest.approx(cycles, rel=0.02)
    assert model.joules(1, problem.context) == pytest.approx(energy([Passes(program)], 1e-30).joules)


@pytest.mark.parametrize("placement", ["stacked", "edge"])
def test_a_network_streams(placement, tmp_path):
    options = {"mesh": "3x2", "sram": 1536, "code_reserve": 0, "hw_set": DRAM | {"dram_placement": placement}}
    result = assert_runs(net := Net(), tmp_path, *encoder(net), **options)
    assert result.traffic.dram_bytes > 0


def test_quantised_weights_stream_with_their_scales():
    options = {"prompt": "A wafer", "tokens": 3, "dtype": "mxfp4", "mesh": "2x1", "region": "2x1", "context": 16}
    resident, streamed = ws.run(**options, sram="1MiB"), ws.run(**options, sram="12KiB", hw_set=DRAM)
    assert streamed.traffic.dram_bytes > 0 and streamed.token_ids == resident.token_ids
    np.testing.assert_allclose(streamed.top_logits, resident.top_logits, atol=1e-3)


def test_no_kernel_may_read_dram():
    program = ws.map_model("toy", **SMALL, hw_set=DRAM)._passes[0].program
    steps = [
        Compute(origin=each.origin, stage=each.stage, operation=each.operation) if isinstance(each, Stream) else each
        for each in program.steps
    ]
    with pytest.raises(InvalidProgram, match="in DRAM without streaming it"):
        verify(replace(program, steps=tuple(steps)))


def test_sram_keeps_the_dense_weights_and_a_token_reads_only_its_experts():
    result = ws.map_model("qwen3-30b-a3b", hw_set=WAFER)
    streamed = {shard.op.kind for shard in result._mapping.stages[0].shards if shard.dram}
    assert streamed == {"experts"} and result.sram.max_core_bytes <= 49152
    assert result.traffic.dram_bytes == pytest.approx(result.dram.weight_bytes * 8 / 128, rel=0.01)
    assert result.timing.tokens_per_s < 100e12 / result.traffic.dram_bytes


def test_a_batch_shares_each_read_of_the_weights():
    one, many = (ws.map_model("llama-3.2-1b", hw="wormhole", context=128, batch=users) for users in (1, 16))
    assert many.traffic.dram_bytes < 1.1 * one.traffic.dram_bytes
    assert many.timing.total_tokens_per_s > 13 * one.timing.tokens_per_s


def test_dram_changes_nothing_for_a_model_that_fits():
    plain, spare = ws.map_model("toy", hw="teach"), ws.map_model("toy", hw="teach", hw_set=DRAM)
    assert (spare.stages, spare.timing, spare.traffic.dram_bytes) == (plain.stages, plain.timing, 0)


def test_a_saved_mapping_keeps_what_lies_in_dram(tmp_path):
    first = ws.map_model("toy", **SMALL, hw_set=DRAM, schedule="service")
    assert any("does not follow the vendor's schedule" in note for note in first.notes)
    first.save_mapping(path := tmp_path / "mapping.json")
    again = ws.map_model(mapping=path)
    assert (again.stages, again.timing, again.energy, again.warnings) == (first.stages, first.timing, first.energy, ())
    with pytest.raises(ws.DoesNotFit, match="B of DRAM and has 0 B"):
        ws.map_model(mapping=path, hw_set={"dram": "none"})
    document = json.loads(path.read_text())
    document["stages"][0]["operators"][0] = {"name": "embed", "dram": "weights"}
    with pytest.raises(InputError, match="dram must be a list"):
        ws.map_model(mapping=document)


def test_a_failure_offers_dram_last_and_it_fits():
    command = "map", "toy", "--hw", "teach", "--sram", 2048, "--code-reserve", 0, "--hw-set", "hop_cycles=2"
    first, *_, last = ask(*command, status=3)["failure"]["remedies"]
    assert first["args"][0] == "--wafers" and "DRAM" in last["description"]
    assert ask(*command, *last["args"])["traffic"]["dram_bytes"] > 0


def test_too_little_dram_fails_with_numbers_and_a_page(tmp_path):
    command = "map", "llama-3.1-70b", "--hw", "wormhole"
    failure = ask(*command, "--html", tmp_path / "page.html", status=3)["failure"]
    assert failure["reason"] == "total_dram" and failure["needed_bytes"] > failure["available_bytes"] > 12 * 2**30
    assert failure["remedies"][0]["args"][0] == "--wafers" and "The DRAM" in (tmp_path / "page.html").read_text()


def test_half_a_dram_is_refused_or_warned_of():
    assert "needs a dram_bandwidth" in refused("map", "toy", "--hw-set", "dram=1GB")
    assert "has no dram" in call("map", "toy", "--hw", "teach", "--hw-set", "dram_bandwidth=1TB/s").err


def test_a_plan_has_the_mappings_speed_and_energy():
    options = {"hw_set": DRAM, "batch": 4, "prompt_len": 1, "output_len": 40, "mesh": "8x8", "sram": 2048}
    plan = ws.plan("toy", **options, code_reserve=0, schedule="best", activation_dtype="fp32")
    mapped = ws.map_model("toy", **options, code_reserve=0)
    assert mapped.traffic.dram_bytes and plan.ms_per_token == pytest.approx(mapped.timing.request.ms_per_token)
    assert plan.joules_per_token == pytest.approx(mapped.energy.joules / 4, rel=0.01)
    assert plan.memory.capacity_bytes == 64 * 2048 + 10**8


def test_a_search_is_guided_by_a_close_forecast():
    plan = ws.plan("llama-3.1-70b", hw_set=WAFER, batch=32)
    design = plan._replicas.design
    forecast = design.deployment.platform.forecast(design.estimate.workload, 1)
    assert forecast.speed.total_tokens_per_s == pytest.approx(plan.total_tokens_per_s, rel=0.05)
    assert plan.best_schedule is None


def test_idle_sessions_wait_in_dram_instead_of_on_a_host():
    options = {"mesh": "16x16", "prompt_len": 200, "prefix_len": 180, "output_len": 8, "devices": 1, "replicas": 1}
    options |= {"request_rate": 200, "idle_time": 5, "num_requests": 300}
    hosted, near = (ws.plan("toy", **options, hw_set=more).workload for more in ({}, WAFER))
    assert hosted.host_cached_tokens > 0 == hosted.dram_cached_tokens
    assert near.dram_cached_tokens > 0 == near.host_bytes == near.recomputed_tokens
