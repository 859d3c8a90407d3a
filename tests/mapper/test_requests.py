"""The `request` objective: its figures against Programs, and the choices that must never slow it."""

import random
from dataclasses import replace

import numpy as np
import pytest
from by_hand import banded
from small_problems import first_problem, mesh, random_config

from waferscale.mapper.batching import request_time
from waferscale.mapper.capacity import largest_batch
from waferscale.mapper.cost_model import PassCosts
from waferscale.mapper.driver import Mapper, map_problem
from waferscale.mapper.problem import Lengths, MappingProblem, Shard
from waferscale.mapper.schedule import decode_phase, prefill_phase
from waferscale.mapper.shapes import Shapes
from waferscale.models.load import load_model
from waferscale.models.sizes import weight_bytes
from waferscale.wafer.analysis.pipeline import fill_cycles, stage_loads
from waferscale.wafer.hardware.file import load_hardware


def serving_problem(seed):
    rng = random.Random(seed)
    spec = load_model(random_config(rng), dtype="fp32").spec
    width, height, lengths = rng.randint(4, 9), rng.randint(17, 24), Lengths(rng.randint(2, 20), rng.randint(2, 20))
    hardware = mesh(width, height, weight_bytes(spec) * rng.choice([1, 2, 4]) // (width * height) + 400)
    users = rng.choice([1, 2, 4, 8, 16])
    return MappingProblem(spec, hardware, lengths.prompt + lengths.output, users, objective="request", lengths=lengths)


def request_cycles(mapper, wafers):
    return request_time(mapper.map(wafers)).cycles if mapper.fits(wafers) else np.inf


@pytest.mark.parametrize("seed", range(2))
def test_fewer_users_or_a_free_microbatch_never_slow_a_request_on_a_small_mesh(seed):
    """On such a mesh the mapper itself tries fewer wafers and the other objectives, so those prove nothing here."""
    mapper = Mapper(problem := serving_problem(seed))
    best = request_cycles(mapper, wafers := mapper.fewest() + 1)
    for change in ({"microbatch": 4}, {"batch": 2 * problem.batch}):
        assert best <= 1.03 * request_cycles(Mapper(replace(problem, **change)), wafers), change


@pytest.mark.parametrize("seed", range(8))
def test_a_request_is_timed_as_its_verified_programs_are(seed):
    rng = random.Random(seed)
    problem = first_problem(rng, fitting=True)
    prompt = rng.randint(2, problem.context - 1)
    lengths = Lengths(prompt, problem.context - prompt, rng.randint(0, prompt - 2))
    objective = rng.choice(["request", problem.objective])
    time = request_time(mapping := map_problem(replace(problem, lengths=lengths, objective=objective)))
    batching = time.batching
    decode = decode_phase(mapping, lengths.mean_context, problem.batch, batching.microbatch)
    prefill = prefill_phase(mapping, lengths.prefilled, lengths.prefix, (batching.product, batching.chunk))
    first_token = fill_cycles([*prefill.runs, (decode.times[0].stages, 1)])
    assert (time.step, time.fill + time.latency) == pytest.approx((decode.tpot_cycles, first_token))
    assert time.decode == pytest.approx(stage_loads(decode.runs))
    assert time.prompt == pytest.approx(stage_loads(prefill.runs))
    stages = decode.passes[0].program.stages
    assert time.decode_pass.weight_bytes.tolist() == [stage.bytes_of("weights") for stage in stages]


def test_cycles_do_not_depend_on_the_batch_so_neighbouring_problems_may_share_them():
    for name in ("gpt-oss-20b", "deepseek-v3", "qwen3-next-80b-a3b"):
        spec = load_model(name, overrides=["num_hidden_layers=4"]).spec
        problems = [MappingProblem(spec, mesh(700, 700), 512, batch) for batch in (2, 300)]
        costs = [PassCosts(each, Shapes(each, coarse=True), 2, 512) for each in problems]
        for op in set(spec.ops):
            few, many = (
                [step.cost(b.context).cycles for step in b.steps] for b in (c.built(Shard.whole(0, op)) for c in costs)
            )
            assert np.all(sum(few) == sum(many)), op.name


def test_a_mapping_for_long_prompts_serves_them_much_sooner_than_one_for_a_token():
    spec = load_model("llama-3.2-1b").spec
    problem = MappingProblem(spec, mesh(300, 300), 8192, objective="request", lengths=Lengths(8000, 100))
    whole, token = (request_time(map_problem(replace(problem, objective=each))) for each in ("request", "latency"))
    assert whole.cycles < token.cycles / 1.5 and whole.batching.chunk > 1


def test_one_or_two_more_wafers_are_offered_only_when_they_are_much_faster():
    problem = MappingProblem(load_model("llama-3.2-1b").spec, mesh(300, 300), 2048)
    mapper = Mapper(replace(problem, batch=largest_batch(problem), objective="request", lengths=Lengths(1024, 1024)))
    fewest = mapper.fewest()
    times = [request_time(mapper.map(fewest + more)).cycles for more in range(4)]
    assert times[0] > 1.5 * times[1] and times[1] < 1.5 * times[3]
    assert mapper.much_faster(fewest)[0] == fewest + 1 and mapper.much_faster(fewest + 1) is None


@pytest.mark.parametrize(
    ("name", "users", "lengths", "wafers", "roomy"),
    [
        ("qwen3-32b", 64, Lengths(2000, 300), 3, False),
        ("qwen3-30b-a3b", 256, Lengths(300, 1500), 3, False),
        ("llama-3.1-8b", 16, Lengths(4000, 200), 2, True),
    ],
)
def test_on_real_wafers_no_forced_choice_or_layout_by_hand_is_quicker(name, users, lengths, wafers, roomy):
    """Here the mapper trusts its forecasts, and maps none of these rivals."""
    problem = MappingProblem(load_model(name).spec, load_hardware("wse3"), lengths.prompt + lengths.output, users)
    mapper = Mapper(problem := replace(problem, objective="request", lengths=lengths))
    free = request_cycles(mapper, wafers)
    for change in ({"objective": "latency"}, {"objective": "throughput"}, {"microbatch": 2}):
        assert free <= 1.03 * request_cycles(Mapper(replace(problem, **change)), wafers) < np.inf, change
    if roomy:
        assert free <= 1.03 * request_cycles(Mapper(problem), wafers - 1) < np.inf
        assert free <= 1.03 * min(request_time(each).cycles for each in banded(problem, wafers, bands=(2, 8)))
