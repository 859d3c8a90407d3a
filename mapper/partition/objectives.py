"""What each objective asks of the searches, and the choice among what they find.

A search can only guess what a transfer costs, as that depends on both stages and on where they lie. So each proposes a
few mappings, and those are judged as placed, with their real transfers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.lower import transfers
from waferscale.mapper.partition.baselines import first_fit, scatter
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.equal_strips import EqualStripSearch
from waferscale.mapper.partition.place import place
from waferscale.mapper.partition.refine import refine
from waferscale.mapper.partition.slicing import Slicer, can_slice
from waferscale.mapper.partition.strip_packing import tightest, widen
from waferscale.mapper.partition.strips import Layout
from waferscale.mapper.problem import MappingProblem, PlacedStage
from waferscale.wafer.analysis.timing import handover_cost

_FEWEST_STAGES = 1e9
"""A cost for each stage that outweighs all else, for a fixed region."""
_SLACKS = (1.0, 1.25)
"""With many users: the multiples of an even shard of the best latency to which a stage is held."""


@dataclass(frozen=True)
class _Judged:
    stages: tuple[PlacedStage, ...]
    strips: tuple[CandidateStages, Layout] | None
    latency: float
    bottleneck: float


def optimise(candidates: CandidateStages, wafers: int, tight: Layout | None) -> tuple[PlacedStage, ...]:
    """The best stages on at most `wafers` wafers. `tight` is a layout that fits them, when no equal strips do."""
    problem = candidates.problem
    found = list(_squeezed(candidates, wafers, tight)) if tight else _in_strips(candidates, wafers)
    if candidates.wafers(naive := first_fit(candidates)) <= wafers:
        found.append(_laid_out(candidates, naive))
    if can_slice(candidates) and problem.strategy != "random":
        found += (_judge(candidates, stages, None) for stages in _sliced(candidates, wafers) if stages)

    def score(each: _Judged) -> tuple[float, ...]:
        cores, period = (
            sum(stage.region.cores for stage in each.stages),
            max(each.latency, _passes(problem) * each.bottleneck),
        )
        goal = {"latency": period, "cores": cores, "throughput": each.bottleneck}[problem.objective]
        return len(each.stages) if problem.region else 0, goal, each.latency, cores

    best = min(found, key=score)
    return place(*best.strips, scatter(problem.seed)) if problem.strategy == "random" and best.strips else best.stages


def _passes(problem: MappingProblem) -> int:
    """That every stage serves before a user's next token."""
    return math.ceil(problem.batch / problem.microbatch)


def _in_strips(candidates: CandidateStages, wafers: int) -> list[_Judged]:
    problem, partitioner = candidates.problem, EqualStripSearch(candidates, wafers)
    stage_costs = [_FEWEST_STAGES] if problem.region else [0.0]
    if problem.objective == "latency" and not problem.region:
        # Once as if every transfer went to a neighbour of the same size, and once as if it crossed half the mesh.
        stage_costs.append((problem.hardware.width + problem.hardware.height) / 2 * problem.hardware.hop_cycles)

    def propose(slowest: float, stage_costs: list[float]) -> list[_Judged]:
        layouts = (tuple(layout) for cost in stage_costs for layout in partitioner.layouts(slowest, cost))
        return [_laid_out(candidates, list(layout)) for layout in dict.fromkeys(layouts)]

    throughput = problem.objective == "throughput" and not problem.region
    found = propose(partitioner.least_bottleneck() if throughput else np.inf, stage_costs)
    quickest = min(found, key=lambda each: each.latency)
    if (
        problem.objective == "latency"
        and not problem.region
        and _passes(problem) * quickest.bottleneck > quickest.latency
    ):
        # Users would queue at the slowest stage, so more and shorter stages serve each of them sooner.
        least = partitioner.least_bottleneck()
        for slowest in sorted({max(least, slack * quickest.latency / _passes(problem)) for slack in _SLACKS}):
            found += propose(slowest, stage_costs[:1])
    return found


def _squeezed(candidates: CandidateStages, wafers: int, layout: Layout) -> Iterator[_Judged]:
    """The tightest packing knows no time, so pack again without its slowest stages for as long as the model fits."""
    problem, slowest = candidates.problem, np.inf
    while candidates.wafers(layout) <= wafers:
        yield (judged := _laid_out(candidates, refine(candidates, widen(candidates, layout))))
        if candidates.measure != "cycles" or problem.region:
            return
        slowest = min(judged.bottleneck, slowest) / 2
        candidates = CandidateStages(problem, "cycles", slowest, candidates.table)
        layout = tightest(candidates)


def _sliced(candidates: CandidateStages, wafers: int) -> Iterator[tuple[PlacedStage, ...]]:
    problem = candidates.problem
    if problem.objective != "throughput":
        yield Slicer(candidates, np.add).stages(wafers)
    if problem.objective == "throughput" or (problem.objective == "latency" and problem.batch > 1):
        yield Slicer(candidates, np.add, slowest=Slicer(candidates, np.maximum).plan(wafers)[0]).stages(wafers)


def _laid_out(candidates: CandidateStages, layout: Layout) -> _Judged:
    return _judge(candidates, place(candidates, layout), (candidates, layout))


def _judge(
    candidates: CandidateStages, stages: tuple[PlacedStage, ...], strips: tuple[CandidateStages, Layout] | None
) -> _Judged:
    problem = candidates.problem
    if candidates.measure != "cycles":  # Among equally small mappings, fewer stages are quicker.
        return _Judged(stages, strips, latency=len(stages), bottleneck=0)
    busy = [sum(candidates.table.cycles(shard, stage.region) for shard in stage.shards) for stage in stages]
    work = candidates.table.passes[0]
    builders = [Builder(problem, 0, stage.region.rows, stage.region.columns, work) for stage in stages]
    in_flight = 0.0
    for index, (here, there) in enumerate(pairwise(stages)):
        for step in transfers(builders[index], builders[index + 1], here, there):
            cost = handover_cost(step, here.region, there.region, work.tokens, problem.hardware)
            busy[index] += cost.busy_cycles
            in_flight += cost.off_wafer
    return _Judged(stages, strips, sum(busy) + in_flight, max(busy))
