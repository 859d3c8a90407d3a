"""The mapper's entry points."""

from waferscale.common.limits import MAX_WAFERS
from waferscale.mapper.diagnose import NoFit, out_of_room, out_of_sram
from waferscale.mapper.partition.baselines import first_fit
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.equal_strips import wafers_needed
from waferscale.mapper.partition.objectives import optimise
from waferscale.mapper.partition.place import place
from waferscale.mapper.partition.strip_packing import tightest
from waferscale.mapper.partition.strips import NEVER, Layout
from waferscale.mapper.problem import Mapping, MappingProblem


def map_problem(problem: MappingProblem) -> Mapping:
    """The best mapping found, or `NoFit`."""
    offered = problem.wafers or MAX_WAFERS
    if problem.least_wafers > offered:
        raise NoFit(out_of_sram(problem, offered))
    candidates = CandidateStages(problem, "cores" if problem.objective == "cores" else "cycles")
    wafers, layout = _pack(candidates, problem.wafers or problem.least_wafers)
    if wafers > offered:
        raise NoFit(out_of_room(candidates, layout or tightest(candidates), offered))
    if layout and problem.strategy == "first-fit":
        return Mapping(problem, place(candidates, layout))
    return Mapping(problem, optimise(candidates, problem.wafers or wafers, layout))


def fewest_wafers(problem: MappingProblem) -> int | None:
    """Count the fewest wafers that `map_problem` could use, without mapping. None if no number is enough."""
    wafers = (
        _pack(CandidateStages(problem, None), problem.least_wafers)[0] if problem.least_wafers <= MAX_WAFERS else NEVER
    )
    return wafers if wafers <= MAX_WAFERS else None


def fits(problem: MappingProblem) -> bool:
    """Whether `map_problem` would succeed."""
    offered = problem.wafers or MAX_WAFERS
    return (
        problem.least_wafers <= offered
        and _pack(CandidateStages(problem, None), problem.wafers or problem.least_wafers)[0] <= offered
    )


def _pack(candidates: CandidateStages, enough: int) -> tuple[int, Layout | None]:
    """The fewest wafers, or any count up to `enough`; and the layout that needs them, unless equal strips will do."""
    naive = candidates.problem.strategy == "first-fit"
    equal = NEVER if naive else int(wafers_needed(candidates).min())
    if equal <= enough:
        return equal, None
    layout = first_fit(candidates) if naive else tightest(candidates)
    wafers = candidates.wafers(layout)
    return (equal, None) if equal <= wafers and equal < NEVER else (wafers, layout)
