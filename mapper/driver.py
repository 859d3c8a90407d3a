"""The mapper's entry points."""

from collections.abc import Sequence

from waferscale.common.limits import MAX_WAFERS
from waferscale.mapper.diagnose import NoFit, out_of_room, out_of_sram
from waferscale.mapper.partition import baselines, equal_strips, slicing, strip_packing
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.place import place
from waferscale.mapper.partition.scoring import Partitioner
from waferscale.mapper.partition.strips import NEVER, Layout
from waferscale.mapper.problem import Mapping, MappingProblem

PARTITIONERS: tuple[Partitioner, ...] = equal_strips.propose, strip_packing.propose, baselines.propose, slicing.propose


def map_problem(problem: MappingProblem, partitioners: Sequence[Partitioner] = PARTITIONERS) -> Mapping:
    """Give the best of the partitioners' proposals, or raise `NoFit`."""
    problem, offered = problem.partitioned, problem.wafers or MAX_WAFERS
    if problem.least_wafers > offered:
        raise NoFit(out_of_sram(problem, offered))
    candidates = CandidateStages(problem, "cores" if problem.objective == "cores" else "cycles")
    wafers, layout = _pack(candidates, problem.wafers or problem.least_wafers)
    if wafers > offered:
        raise NoFit(out_of_room(candidates, layout or strip_packing.tightest(candidates), offered))
    if layout and problem.strategy == "first-fit":
        return Mapping(problem, place(candidates, layout))
    proposals = (each for propose in partitioners for each in propose(candidates, problem.wafers or wafers))
    best = min(proposals, key=lambda each: each.score(problem))
    scattered = problem.strategy == "random" and best.strips
    return Mapping(problem, place(*scattered, baselines.scatter(problem.seed)) if scattered else best.stages)


def fewest_wafers(problem: MappingProblem) -> int | None:
    """Count the fewest wafers that `map_problem` could use, without mapping. None if no number is enough."""
    wafers = (
        _pack(CandidateStages(problem, None), problem.least_wafers)[0] if problem.least_wafers <= MAX_WAFERS else NEVER
    )
    return wafers if wafers <= MAX_WAFERS else None


def fits(problem: MappingProblem) -> bool:
    """Say whether `map_problem` would succeed."""
    offered = problem.wafers or MAX_WAFERS
    return (
        problem.least_wafers <= offered
        and _pack(CandidateStages(problem, None), problem.wafers or problem.least_wafers)[0] <= offered
    )


def _pack(candidates: CandidateStages, enough: int) -> tuple[int, Layout | None]:
    """Give the fewest wafers, or any count up to `enough`, and their layout unless equal strips will do."""
    naive = candidates.problem.strategy == "first-fit"
    equal = NEVER if naive else int(equal_strips.wafers_needed(candidates).min())
    if equal <= enough:
        return equal, None
    layout = baselines.first_fit(candidates) if naive else strip_packing.tightest(candidates)
    wafers = candidates.wafers(layout)
    return (equal, None) if equal <= wafers and equal < NEVER else (wafers, layout)
