import random
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from waferscale.common.errors import InputError
from waferscale.models.load import load_model
from waferscale.models.ops import Attention, Experts
from waferscale.models.sizes import state_elements, weight_bytes
from waferscale.planner.explain import Formula
from waferscale.planner.gpu import batch_seconds, load_gpu, override_gpu, plan_gpu, step_seconds
from waferscale.planner.gpu.measured import MEASUREMENTS, predict_ms

H100 = load_gpu("h100")
MODELS = ["llama-3.1-70b", "qwen2.5-7b", "gpt-oss-120b", "deepseek-v3", "qwen3-next-80b-a3b", "gpt2"]


@cache
def spec(name, dtype=None):
    return load_model(name, dtype=dtype).spec


def plan(name, dtype=None, gpu=H100, prompt_len=1000, output_len=24, **options):
    return plan_gpu(spec(name, dtype), gpu, prompt_len=prompt_len, output_len=output_len, **options)


def formula(answer, name):
    return next(each for each in answer.formulas if each.name == name)


def first(name, kind):
    return next(op for op in spec(name).ops if isinstance(op, kind))


def test_llama_8b_on_two_gpus_worked_by_hand():
    gpu = override_gpu(
        H100,
        memory_bandwidth="1 TB/s",
        tflops_16=100,
        link_bandwidth="100 GB/s",
        memory_efficiency=0.8,
        compute_efficiency=0.5,
        link_efficiency=0.5,
        step_overhead="1 ms",
        operator_overhead="10 us",
        sequence_overhead="20 us",
        allreduce_latency="5 us",
    )
    answer = plan("llama-3.1-8b", gpu=gpu, devices=2, users=4, prompt_len=1000, output_len=200)
    layers, head, norms = 32 * (2 * 4096 * 5120 + 3 * 4096 * 14336), 128256 * 4096, 65 * 4096
    assert answer.memory.weight_bytes == layers + 2 * head + 2 * norms
    assert answer.memory.cache_bytes == 4 * 1200 * 65536

    score_flops = 32 * 16 * 128 * 4
    step = (layers + head + 2 * norms + 4 * 1100 * 65536) / 0.8e12
    step += 4 * (layers + head + 1100 * score_flops) / 50e12
    step += 64 * (5e-6 + 4 * 8192 / 50e9) + 1e-3 + 64 * 10e-6 + 4 * 20e-6
    prompt = (1000 * layers + head + 1000 * 1001 / 2 * score_flops) / 50e12
    prompt += 1000 * 65536 / 0.8e12 + 64 * 1000 * 8192 / 50e9 + 20e-6
    assert answer.speed.first_token_s == pytest.approx(step + prompt)
    assert answer.speed.burst_first_token_s == pytest.approx(step + (1 + 2 + 3 + 4) / 4 * prompt)
    assert answer.speed.ms_per_token == pytest.approx(1000 * (step + 3 * prompt / 200))
    assert answer.speed.total_tokens_per_s == pytest.approx(4 * 200 / (200 * step + 4 * prompt))


@pytest.mark.parametrize(
    ("ways", "heads", "kv_heads"), [(1, 28, 4), (2, 14, 2), (3, 14, 2), (4, 7, 1), (8, 4, 1), (64, 1, 1)]
)
def test_heads_that_do_not_divide(ways, heads, kv_heads):
    part = first("qwen2.5-7b", Attention).tensor_parallel(ways)
    assert (part.heads, part.kv_heads) == (heads, kv_heads)


def test_a_latent_cache_is_cut_by_stages_and_not_by_tensor_parallelism():
    assert plan("deepseek-v3", devices=8, tensor=8).memory.cache_bytes == 1024 * 70_272
    assert plan("deepseek-v3", devices=16, tensor=8).memory.cache_bytes <= 1024 * 31 * 1152
    crowded = plan("deepseek-v3", "fp8", load_gpu("b200"), devices=8, users=2000)
    assert crowded.fits and crowded.split.pipeline > 1


def test_windows_and_recurrent_state():
    windowed = plan("gpt-oss-120b", devices=1, prompt_len=99_976)
    assert windowed.memory.cache_bytes == 18 * 2048 * (100_000 + 128)
    state = 2 * state_elements(spec("qwen3-next-80b-a3b"))
    assert state and plan("qwen3-next-80b-a3b", devices=1).memory.cache_bytes == 12 * 2048 * 1024 + state


def test_a_tied_table_is_stored_again_on_the_last_stage():
    whole, table = weight_bytes(spec("llama-3.2-1b")), 128256 * 2048 * 2
    assert plan("llama-3.2-1b").memory.weight_bytes == whole
    assert sum(stage.weight_bytes for stage in plan("llama-3.2-1b", devices=2, tensor=1).split.stages) == whole + table


@pytest.mark.parametrize("tokens", [1, 8, 100])
def test_experts_touched_agrees_with_drawing_them(tokens):
    op, rng = first("qwen3-30b-a3b", Experts), random.Random(0)
    drawn = [len({e for _ in range(tokens) for e in rng.sample(range(op.experts), op.chosen)}) for _ in range(200)]
    assert op.experts * op.weights_read(tokens) == pytest.approx(sum(drawn) / 200, rel=0.02)


def test_only_a_sparse_model_reads_more_weights_for_more_users():
    def growth(name):
        one, many = (formula(plan(name, devices=2, users=users), "weight_read").value for users in (1, 64))
        return many / one

    assert growth("qwen3-32b") == 1 and growth("qwen3-30b-a3b") > 8


@pytest.mark.parametrize(
    ("gpu", "dtype", "tflops"), [("h100", "fp8", 1978), ("a100", "fp8", 312), ("h100", "int4", 989)]
)
def test_narrow_weights_compute_faster_only_where_the_gpu_can(gpu, dtype, tflops):
    compute = formula(plan("llama-3.1-8b", dtype, load_gpu(gpu)), "compute")
    assert compute.inputs["matrix_peak"] == pytest.approx(tflops * 1e12)


def test_past_a_node_come_pipeline_stages():
    answer = plan("llama-3.1-405b")
    assert (answer.devices, answer.split.tensor, answer.split.pipeline) == (16, 8, 2)
    assert formula(answer, "handover").inputs["link"] == 50e9
    assert formula(plan("llama-3.1-405b", tensor=16), "allreduce").value > formula(answer, "allreduce").value


def test_stages_add_throughput_but_not_speed():
    one, two = (plan("llama-3.1-8b", devices=n, tensor=1, users=16 * n, output_len=500).speed for n in (1, 2))
    assert two.tokens_per_s < one.tokens_per_s
    assert two.total_tokens_per_s == pytest.approx(2 * one.total_tokens_per_s, rel=0.02)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"devices": 1}, "memory capacity (weights)"),
        ({"devices": 2, "users": 1000}, "memory capacity (cache)"),
        ({"users": 2**20, "prompt_len": 2**20}, "memory capacity (cache)"),
        ({"devices": 2}, "memory bandwidth (weights)"),
        ({"devices": 8, "users": 64}, "other users' prompts"),
        ({"devices": 8, "users": 32, "output_len": 40_000}, "memory bandwidth (cache)"),
    ],
)
def test_the_limit_is_named(options, limit):
    answer = plan("llama-3.1-70b", **options)
    assert answer.limit == limit
    assert answer.fits == (answer.speed is not None) == ("capacity" not in limit)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(MODELS), st.integers(1, 300), st.integers(1, 50_000), st.integers(0, 300), st.integers(0, 9999))
def test_more_load_never_needs_fewer_devices(name, users, prompt_len, more_users, more_tokens):
    light = plan(name, users=users, prompt_len=prompt_len)
    assert light.fits
    assert plan(name, users=users + more_users, prompt_len=prompt_len + more_tokens).devices >= light.devices
    if light.devices > 1:
        fewer = light.devices - (1 if light.devices <= 8 else 8)
        assert not plan(name, users=users, prompt_len=prompt_len, devices=fewer).fits


@pytest.mark.parametrize("name", MODELS)
def test_the_most_users_and_the_longest_context_are_exact(name):
    answer = plan(name, users=7)
    for extra, fits in ((0, True), (1, False)):
        assert plan(name, devices=answer.devices, users=answer.most_users + extra).fits == fits
        assert plan(name, devices=answer.devices, users=7, prompt_len=answer.longest_context - 24 + extra).fits == fits


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("devices", [16, 24])
def test_every_printed_formula_gives_its_value(name, devices):
    answer = plan(name, devices=devices, users=9)
    for each in (*answer.formulas, *(answer.speed.formulas if answer.speed else ())):
        assert eval(each.filled, {"__builtins__": {}}) == pytest.approx(each.value, rel=1e-4), each.name


def test_a_formula_prints_names_then_numbers():
    shown = Formula("read", "2e3 * size / size_rate", {"size": 5, "size_rate": 2e6}, 0.005, "s")
    assert str(shown) == "read = 2e3 * size / size_rate\n     = 2e3 * 5 / 2e+06 = 5 ms"


def test_verifying_a_draft_costs_less_than_decoding_it():
    dense, sparse = plan("qwen3-32b"), plan("qwen3-30b-a3b")
    assert step_seconds(dense) == pytest.approx(dense.speed.step_s)
    assert 1 < step_seconds(dense, 5) / step_seconds(dense) < 1.05 < step_seconds(sparse, 5) / step_seconds(sparse) < 5


def test_a_static_batch_of_one_takes_as_long_as_one_request():
    answer = plan("llama-3.1-8b")
    assert batch_seconds(answer) == pytest.approx(24 / answer.speed.total_tokens_per_s, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"users": 0}, "--batch"),
        ({"devices": 0}, "--devices"),
        ({"output_len": 0}, "--output-len"),
        ({"kv_dtype": "int4"}, "--kv-dtype"),
        ({"devices": 8, "tensor": 3}, "1, 2, 4, 8"),
    ],
)
def test_bad_workloads_are_refused(options, word):
    with pytest.raises(InputError, match=word):
        plan("gpt2", **options)


@pytest.mark.parametrize("run", MEASUREMENTS, ids=lambda run: f"{run.model}-{run.measured_ms}")
def test_published_measurements(run):
    assert predict_ms(run) == pytest.approx(run.measured_ms, rel=0.16)


def test_planning_imports_no_heavy_library():
    code = "import sys, waferscale.planner.gpu.measured; assert not {'numpy', 'networkx', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
