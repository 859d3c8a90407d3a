"""The mapper as an optimiser: against the true optimum, against the baselines, and at full scale."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from exhaustive import enumerable_problem, gaps
from small_problems import mesh, random_problem

from waferscale.common.errors import NoFit
from waferscale.mapper.capacity import largest_batch, longest_context
from waferscale.mapper.cost_model import least_cycles
from waferscale.mapper.driver import fewest_wafers, fits, map_problem
from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.problem import MappingProblem
from waferscale.mapper.schedule import largest_microbatch, prefill_phase
from waferscale.models.load import load_model
from waferscale.wafer.analysis.timing import time_pass
from waferscale.wafer.hardware.file import load_hardware

OBJECTIVES = ("latency", "cores", "throughput")


def problem_for(name, **options):
    return MappingProblem(load_model(name, dtype="fp16").spec, load_hardware("wse3"), **{"context": 1024, **options})


def timed(mapping):
    return time_pass(decode_program(mapping, 1, mapping.problem.context))


def measures(mapping):
    time = timed(mapping)
    return {"latency": time.cycles, "cores": mapping.cores, "throughput": time.stages.period.max()}


@pytest.mark.parametrize("seed", range(12))
def test_each_partitioner_alone_keeps_its_published_gap_to_the_optimum(seed):
    problem = enumerable_problem(seed)
    excess = gaps(problem)
    assert excess["equal strips"] <= (0.2 if problem.objective == "throughput" else 0.02)
    assert excess["strip packing"] <= {"latency": 0.4, "cores": 0.15, "throughput": 1}[problem.objective]
    assert excess["all"] <= min(excess.values())


@pytest.mark.parametrize("name", ["gpt2", "llama-3.2-1b", "gpt-oss-20b"])
def test_each_objective_wins_its_own_measure_and_beats_the_baselines(name):
    problem = problem_for(name, wafers=2)
    results = {goal: measures(map_problem(replace(problem, objective=goal))) for goal in OBJECTIVES}
    naive = measures(map_problem(replace(problem, strategy="first-fit")))
    for goal in OBJECTIVES:
        assert all(results[goal][goal] < results[other][goal] for other in OBJECTIVES if other != goal)
        assert results[goal][goal] <= naive[goal]
        assert results[goal][goal] <= measures(map_problem(replace(problem, objective=goal, strategy="random")))[goal]
    assert results["latency"]["latency"] >= least_cycles(problem, problem.context)


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("llama-3.1-70b", {"context": 2048}, 4),
        ("llama-3.1-70b", {"context": 2048, "layers_per_stage": 1}, 4),
        ("llama-3.1-405b", {}, 23),
    ],
)
def test_large_models_pack_tightly(name, options, most):
    problem = problem_for(name, wafers=None, **options)
    mapping = map_problem(problem)
    assert problem.least_wafers <= mapping.wafers <= most
    assert max(stage.end for stage in decode_program(mapping, 1, problem.context).stages) <= 48 * 1024


@pytest.mark.parametrize("seed", range(40))
def test_the_fewest_wafers_map_and_one_fewer_do_not(seed):
    problem = random_problem(random.Random(1000 + seed))
    wafers = fewest_wafers(problem)
    if wafers is None:
        with pytest.raises(NoFit):
            map_problem(replace(problem, wafers=None))
        return
    assert (
        map_problem(replace(problem, wafers=wafers)).wafers
        == map_problem(replace(problem, wafers=None)).wafers
        == wafers
    )
    if wafers > 1:
        assert not fits(replace(problem, wafers=wafers - 1))
        with pytest.raises(NoFit):
            map_problem(replace(problem, wafers=wafers - 1))


@pytest.mark.parametrize(("batch", "sizes"), [(1, (64, 192)), (16, (48, 64))])
def test_more_sram_is_never_slower(batch, sizes):
    problem, cycles = problem_for("llama-3.1-8b", context=2048, batch=batch), []
    for size in sizes:
        time = timed(map_problem(replace(problem, hardware=replace(problem.hardware, sram_bytes=1024 * size))))
        cycles.append(max(time.cycles, batch * time.stages.period.max()))
    assert cycles[1] <= cycles[0]


def test_a_region_is_kept_with_the_fewest_stages():
    mapping = map_problem(problem_for("gpt2", region=(50, 40)))
    layered = [stage for stage in mapping.stages if any(shard.op.layer is not None for shard in stage.shards)]
    assert {(stage.region.width, stage.region.height) for stage in layered} == {(50, 40)}
    # 170 MB of layers and 38 MB of cache need three such regions of 90 MB, and the two tables cannot both join them.
    assert len(layered) >= 3
    assert len(mapping.stages) <= 5


def test_layers_per_stage_keeps_layers_whole():
    mapping = map_problem(problem_for("gpt2", layers_per_stage=5))
    held = [sorted({shard.op.layer for shard in stage.shards} - {None}) for stage in mapping.stages]
    assert [layers for layers in held if layers] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11]]


def test_neighbouring_stages_touch():
    stages = map_problem(problem_for("gpt2", region=(251, 280), layers_per_stage=1)).stages
    for a, b in pairwise(stage.region for stage in stages):
        assert max(a.x - b.x - b.width, b.x - a.x - a.width, a.y - b.y - b.height, b.y - a.y - a.height) == 0


def test_a_tied_table_is_stored_once_when_that_saves_cores():
    mapping = map_problem(problem_for("gpt2", objective="cores"))
    tables = [load for load in decode_program(mapping, 1, 1).loads if load.parts[0][0] == "embed.table"]
    assert len(mapping.stages) == len(tables) == 1


def test_many_users_get_shorter_stages():
    alone, crowd = (timed(map_problem(problem_for("llama-3.2-1b", batch=batch))) for batch in (1, 32))
    assert max(crowd.cycles, 32 * crowd.stages.period.max()) < 32 * alone.stages.period.max() / 2


def test_room_is_kept_for_a_microbatch_and_for_a_forced_product():
    problem = problem_for("llama-3.2-1b", objective="cores", batch=8, layers_per_stage=4)
    assert largest_microbatch(map_problem(problem), 1024, 8) < 8
    assert largest_microbatch(map_problem(replace(problem, microbatch=8)), 1024, 8) == 8
    assert prefill_phase(map_problem(replace(problem, product="meshgemm")), 1023).product == "meshgemm"


def test_28_heads_on_8_columns_are_padded():
    config = {"model_type": "gpt2", "n_embd": 56, "n_head": 28, "n_layer": 1, "n_positions": 8, "vocab_size": 9}
    problem = MappingProblem(load_model(config).spec, mesh(8, 8), 8, region=(8, 8))
    (cache,) = (b for b in decode_program(map_problem(problem), 1, 8).stages[0].addresses if b.use == "cache")
    assert cache.shape == (1, 1, 2, 4, 2)  # One sequence, a token a row, K and V, four heads a column, two features.


def test_the_limits_of_context_and_batch_fit_and_a_little_more_does_not():
    problem = MappingProblem(load_model("toy").spec, mesh(8, 8), 256)
    context, batch = longest_context(problem, 10**6), largest_batch(problem)
    assert fits(replace(problem, context=context))
    assert not fits(replace(problem, context=context + context // 40))
    assert fits(replace(problem, batch=batch))
    assert not fits(replace(problem, batch=batch + 1))
