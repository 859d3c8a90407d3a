"""The partitioner for real wafers, which chooses among the three searches that lay stages out in strips."""

import math

from waferscale.mapper.partition import equal_strips, strip_packing, unequal_strips
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.scoring import Proposal

_SHORT_OF_ENDLESS, _SHORT_OF_FORECAST = 1.05, 1.06
"""Unequal strips are searched if equal ones are this much slower than endless wafers, or than a request's forecast."""
_NEAR_BOUND, _BEATEN = 1.01, 1.2
"""Equal strips are given up for a mapping within the first of their bound, or the second ahead of their estimate."""
_LOAD_SLACK = 1.1
"""In unequal strips, a stage's load is first held to this multiple of the forecast's."""
_LIMITS, _LIMIT_PRECISION = 6, 1.06
"""The bisection for the best limit on a stage's load ends after this many, or within this ratio."""
_TINY_MESH = 6
"""Up to this side there are so few equal strips that strip packing may find a faster layout."""
_MOST_RELIEF = 2
"""One step lowers that limit by at most this factor."""


def propose(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    """Equal strips are the quickest to search, and lose little unless the wafers are nearly full.

    With `layers_per_stage`, a stage cannot be cut to fill a strip, so unequal strips are always searched too.
    """
    problem, forecast, found = candidates.problem, candidates.forecast, list[Proposal]()
    free = problem.objective in ("latency", "request") and not (problem.region or problem.cuts)
    if free and (problem.layers_per_stage or not _equal_strips_suffice(candidates, wafers)):
        found = _in_unequal_strips(candidates, wafers, _LOAD_SLACK * forecast.load if forecast else math.inf)
    holds = equal_strips.holds(candidates, wafers)
    if holds and not any(_beats_equal_strips(each, candidates, wafers) for each in found):
        found += equal_strips.propose(candidates, wafers)
    if not found or max(problem.hardware.width, problem.hardware.height) <= _TINY_MESH:
        found += strip_packing.pack(candidates, wafers)
    return found


def _equal_strips_suffice(candidates: CandidateStages, wafers: int) -> bool:
    if forecast := candidates.forecast:
        enough = _SHORT_OF_FORECAST * forecast.token_cycles * forecast.aim.output
        return equal_strips.estimate(candidates, wafers) <= enough < math.inf
    enough = _SHORT_OF_ENDLESS * candidates.least_cost
    return (
        equal_strips.lower_bound(candidates, wafers) <= enough and equal_strips.estimate(candidates, wafers) <= enough
    )


def _in_unequal_strips(candidates: CandidateStages, wafers: int, slowest: float) -> list[Proposal]:
    """Starting from `slowest`, bisect for the limit on a stage's load at which users no longer queue."""
    found, low, high = list[Proposal](), 0.0, math.inf
    for _ in range(_LIMITS):
        if not (proposal := unequal_strips.search(candidates, wafers, slowest)):
            low = slowest
        else:
            found.append(proposal)
            if (relief := _queueing(proposal, candidates)) <= _LIMIT_PRECISION:
                break
            high = min(slowest, proposal.bottleneck)
            low = max(low, high / min(relief, _MOST_RELIEF) ** 2)
        if high <= _LIMIT_PRECISION * low:
            break
        slowest = math.sqrt(low * high)
    return found


def _beats_equal_strips(proposal: Proposal, candidates: CandidateStages, wafers: int) -> bool:
    if not candidates.forecast and proposal.goal < _NEAR_BOUND * equal_strips.lower_bound(candidates, wafers):
        return True
    return _BEATEN * proposal.goal < equal_strips.estimate(candidates, wafers)


def _queueing(proposal: Proposal, candidates: CandidateStages) -> float:
    """Give the factor by which waiting at the slowest stage lengthens a token, or a request."""
    if forecast := candidates.forecast:
        return proposal.goal / (proposal.latency * forecast.aim.output)
    return proposal.goal / proposal.latency
