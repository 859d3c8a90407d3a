"""The partitioner for real wafers, which chooses among the three searches that lay stages out in strips."""

import math

from waferscale.mapper.partition import equal_strips, strip_packing, unequal_strips
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.scoring import Proposal

_SHORT_OF_ENDLESS, _SHORT_OF_FORECAST = 1.05, 1.1
"""Unequal strips are searched if equal ones are this much slower than endless wafers, or than a request's forecast."""
_NEAR_BOUND, _BEATEN = 1.01, 1.2
"""Equal strips are given up for a mapping within the first of their bound, or the second ahead of their estimate."""
_LOAD_SLACK = 1.1
"""In unequal strips, a stage's load is first held to this multiple of the forecast's."""


def propose(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    """Equal strips are the quickest to search, and lose little unless the wafers are nearly full."""
    problem, found = candidates.problem, list[Proposal]()
    if problem.objective in ("latency", "request") and not (problem.region or problem.layers_per_stage or problem.cuts):
        found = (_for_requests if candidates.forecast else _for_latency)(candidates, wafers)
    if equal_strips.holds(candidates, wafers):
        if not any(_beats_equal_strips(each, candidates, wafers) for each in found):
            found += equal_strips.propose(candidates, wafers)
    elif all(map(_queues, found)):
        found += strip_packing.pack(candidates, wafers)
    return found


def _for_latency(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    enough = _SHORT_OF_ENDLESS * candidates.least_cost
    if equal_strips.lower_bound(candidates, wafers) <= enough and equal_strips.estimate(candidates, wafers) <= enough:
        return []
    return unequal_strips.propose(candidates, wafers)


def _for_requests(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    forecast = candidates.forecast
    assert forecast
    enough = _SHORT_OF_FORECAST * forecast.token_cycles * forecast.aim.output
    if equal_strips.estimate(candidates, wafers) <= enough < math.inf:
        return []
    limits = dict.fromkeys((_LOAD_SLACK * forecast.load, math.inf))
    return next(filter(None, (unequal_strips.propose(candidates, wafers, slowest) for slowest in limits)), [])


def _beats_equal_strips(proposal: Proposal, candidates: CandidateStages, wafers: int) -> bool:
    if not candidates.forecast and proposal.goal < _NEAR_BOUND * equal_strips.lower_bound(candidates, wafers):
        return True
    return _BEATEN * proposal.goal < equal_strips.estimate(candidates, wafers)


def _queues(proposal: Proposal) -> bool:
    """Say whether users wait at the slowest stage, which strip packing does more to shorten."""
    problem = proposal.mapping.problem
    return proposal.bottleneck * (problem.passes if problem.objective == "latency" else 1) > proposal.latency
