"""Equal strips: choose the cuts and each stage's length, at the least cost that fits strips of equal width.

1. Going backwards, find the least length of strip that each remainder of the model needs. That decides whether it fits.
2. A Lagrangian relaxation of the total length bounds the cost of each remainder, and ranks the choices of strips.
3. Going forwards, a beam search keeps at each cut the most promising (position, cost) pairs that can still finish.
4. A knapsack refines the lengths within each strip.
"""

import itertools
from collections.abc import Iterable
from functools import cached_property, lru_cache
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from waferscale.mapper.partition.beam import BeamPlan, StageOptions, beam_search, length_needed, rank, thin
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.refine import refine
from waferscale.mapper.partition.scoring import Proposal, from_layout
from waferscale.mapper.partition.strips import NEVER, Slot
from waferscale.wafer.ir.memory import Ints, cdiv

_FEWEST_STAGES = 1e9
"""This cost for each stage outweighs all else."""
_SLACKS = (1.0, 1.25)
"""With many users, a stage is held to these multiples of an even part of the best latency."""
_NEAR_FORECAST, _ABOVE_LEAST = (0.9, 1.0, 1.05, 1.1, 1.17, 1.25), (1, 1.1, 1.3, 1.6, 2.2, 3, 5)
"""For a request's time, a stage's load is held to these multiples of the forecast's, or without one of the least."""
_MANY_CLUSTERS = 64
"""With more, real transfers seldom change which layout is best, and routing them takes most of the time."""
_GOOD_ENOUGH, _WORTH_PLACING = 1.01, 1.025
"""A search for requests that could gain less than the first is skipped. Real transfers may reorder layouts
within the second."""


class _Found(NamedTuple):
    """A beam search's stages, with the value that it expects of them."""

    value: float
    slots: list[Slot]
    plan: BeamPlan


def propose(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    """Search for what the objective asks, with a few guesses at what a transfer costs."""
    if not holds(candidates, wafers):
        return []
    problem, search = candidates.problem, _search(candidates, wafers)

    def proposals(found: Iterable[_Found]) -> list[Proposal]:
        layouts = (tuple(refine(candidates, plan.strips.fill(slots), plan.slowest)) for _, slots, plan in found)
        return [from_layout(candidates, list(layout)) for layout in dict.fromkeys(layouts)]

    def cheapest(slowest: float, *stage_costs: float) -> list[Proposal]:
        return proposals(each for cost in stage_costs for each in search.cheapest(slowest, cost))

    if problem.region:
        return cheapest(np.inf, _FEWEST_STAGES)
    if candidates.forecast:
        return proposals(search.for_requests)
    if problem.objective != "latency":
        slowest = search.least_bottleneck if problem.objective == "throughput" else np.inf
        return proposals(
            _Found(*beam_search(candidates.cuts, plan), plan) for plan in search.plans(slowest)[: search.beams]
        )
    # Once as if every transfer went to a neighbour of the same size, and once as if it crossed half the mesh.
    far = (problem.hardware.width + problem.hardware.height) / 2 * problem.hardware.hop_cycles
    found = cheapest(np.inf, *((0, far) if search.thorough else (0,)))
    quickest = min(found, key=lambda each: each.latency)
    if problem.passes * quickest.bottleneck > quickest.latency:
        # Users would queue at the slowest stage, so more and shorter stages serve each of them sooner.
        least = search.least_bottleneck
        for slowest in sorted({max(least, slack * quickest.latency / problem.passes) for slack in _SLACKS}):
            found += cheapest(slowest, 0)
    return found


def lower_bound(candidates: CandidateStages, wafers: int) -> float:
    """Give the Lagrangian bound on a token's cycles. It is infinite if equal strips do not hold the model."""
    return _search(candidates, wafers).unlimited[0].bound if holds(candidates, wafers) else np.inf


def estimate(candidates: CandidateStages, wafers: int) -> float:
    """Give the cycles of a request, or else of a token, that the search expects before it places its best layout."""
    if not holds(candidates, wafers):
        return np.inf
    search, forecast = _search(candidates, wafers), candidates.forecast
    return search.for_requests[0].value * forecast.aim.output if forecast else search.cheapest(np.inf, 0)[0].value


def least_bottleneck(candidates: CandidateStages, wafers: int) -> float:
    """Give the least load of the slowest stage in equal strips, or 0 if they do not hold the model."""
    return _search(candidates, wafers).least_bottleneck if holds(candidates, wafers) else 0.0


def holds(candidates: CandidateStages, wafers: int) -> bool:
    return bool(wafers_needed(candidates).min() <= wafers)


@lru_cache(maxsize=1)
def wafers_needed(candidates: CandidateStages) -> Ints:
    """Count the wafers for each choice of strips: `NEVER` if no number of wafers is enough."""
    widths = candidates.sizes.searchsorted([strips.width for strips in candidates.strips])
    shortest = candidates.shortest[:, [int(strips.vertical) for strips in candidates.strips], widths]
    room = length_needed(candidates.cuts, shortest, np.array([strips.length for strips in candidates.strips]))[0]
    return np.where(room < NEVER, cdiv(room, np.array([strips.wafer_length for strips in candidates.strips])), NEVER)


class _EqualStripSearch:
    """Layouts on at most `wafers` wafers, which `wafers_needed` must have found to be enough."""

    def __init__(self, candidates: CandidateStages, wafers: int) -> None:
        self._candidates, self._wafers = candidates, wafers
        usable = np.flatnonzero(wafers_needed(candidates) <= wafers)
        self._strips = [candidates.strips[index] for index in usable]
        self._strip_length = np.array([strips.length for strips in self._strips])
        self._room = wafers * np.array([strips.wafer_length for strips in self._strips])
        costs, loads = candidates.profiles
        self._costs, self._loads = costs[:, usable], loads[:, usable]
        self.beams = max(3, 100 // len(candidates.clusters))
        """This many beam searches are worth their time."""
        self.thorough = len(candidates.clusters) <= _MANY_CLUSTERS
        self._cheapest: dict[tuple[float, float], list[_Found]] = {}

    @cached_property
    def least_bottleneck(self) -> float:
        """Bisect for the least load of the slowest stage at which the model still fits."""
        levels, sizes = np.sort(self._loads[self._loads < np.inf]), np.append(self._candidates.sizes, NEVER)
        levels = levels[np.append(True, levels[1:] > levels[:-1])]
        least, strip_length, room = np.minimum.accumulate(self._loads, axis=2), self._strip_length, self._room
        low, high = -1, len(levels) - 1
        while high - low > 1 and (low < 0 or levels[high] > 1.002 * levels[low]):
            middle = (low + high) // 2
            lengths = sizes[(least > levels[middle]).sum(axis=2)]
            if (fits := length_needed(self._candidates.cuts, lengths, strip_length)[0] <= room).any():
                # The strips that fail now would fail at every lower load.
                high, least, strip_length, room = middle, least[:, fits], strip_length[fits], room[fits]
            else:
                low = middle
        return float(levels[high])

    def cheapest(self, slowest: float, stage_cost: float) -> list[_Found]:
        """Search the most promising strips. A large model skips what cannot gain, and places only its best layout."""
        if (slowest, stage_cost) not in self._cheapest:
            found: list[_Found] = []
            thorough = self.thorough or stage_cost == _FEWEST_STAGES
            plans = self.unlimited if (slowest, stage_cost) == (np.inf, 0) else self.plans(slowest, stage_cost)
            for plan in plans[: self.beams]:
                if plan.bound < (best := min((each.value for each in found if not thorough), default=np.inf)):
                    found.append(_Found(*beam_search(self._candidates.cuts, plan, best), plan))
            self._cheapest[slowest, stage_cost] = sorted(found, key=attrgetter("value"))[: None if thorough else 1]
        return self._cheapest[slowest, stage_cost]

    @cached_property
    def for_requests(self) -> list[_Found]:
        """Trade the total cost against the largest load, by branch and bound over the strips and limits on the load."""
        least, forecast = self.least_bottleneck, self._candidates.forecast
        assert forecast
        if forecast.load < np.inf:
            limits = {max(least, factor * forecast.load) for factor in _NEAR_FORECAST}
        else:
            limits = {least * factor for factor in _ABOVE_LEAST} | {float(self._loads[self._loads < np.inf].max())}

        def cycles(cost: float, slowest: float) -> float:
            return float(forecast.aim.token_cycles(cost, slowest, forecast.ratio))

        # A limit is a bound by itself, and is only expanded into its plans when its turn comes.
        order = itertools.count()
        queue: list[tuple[float, int, float | BeamPlan]] = [(each, next(order), each) for each in sorted(limits)]
        found: list[_Found] = []
        while queue and len(found) < 2 * self.beams:
            bound, _, item = heappop(queue)
            if found and bound * _GOOD_ENOUGH >= min(each.value for each in found):
                break
            if isinstance(item, BeamPlan):
                cost, slots = beam_search(self._candidates.cuts, item)
                found.append(_Found(cycles(cost, item.slowest), slots, item))
            else:
                for plan in self.plans(item):
                    heappush(queue, (cycles(plan.bound, item), next(order), plan))
        found.sort(key=attrgetter("value"))
        return [each for each in found[: self.beams] if each.value <= _WORTH_PLACING * found[0].value]

    @cached_property
    def unlimited(self) -> list[BeamPlan]:
        return self.plans()

    def plans(self, slowest: float = np.inf, stage_cost: float = 0.0) -> list[BeamPlan]:
        """Rank the choices of strips, with no stage's load over `slowest`, at `stage_cost` a stage."""
        candidates = self._candidates
        costs = self._costs if slowest == np.inf else np.where(self._loads <= slowest, self._costs, np.inf)
        options = thin(costs, candidates.sizes, 64 if len(candidates.clusters) <= 16 else 14)
        options = StageOptions(options.length, options.cost + stage_cost)
        return rank(candidates.cuts, options, self._strips, self._wafers, candidates.flight(self._wafers), slowest)


_search = lru_cache(maxsize=1)(_EqualStripSearch)
