"""The search for the `request` objective: it chooses the batching, its buffers, the cuts and the shapes together."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from waferscale.mapper.batching import Batching, best_batching, mean_span
from waferscale.mapper.cost_model import PassCosts
from waferscale.mapper.partition.candidates import CandidateStages, Term
from waferscale.mapper.partition.relaxation import Forecast, Relaxation
from waferscale.mapper.partition.scoring import Proposal

_FILLS = (0.97, 0.92, 0.85, 0.75)
"""Strips leave gaps. The relaxation is given the first part of the cores, and then less while mappings fall short."""
_CLOSE, _USUAL_EXCESS = 1.07, 1.03
"""A mapping within the first of the best forecast ends the search. Few come closer to their own than the second."""
_FAR, _OVERFULL = 1.3, 1.03
"""The relaxation has misjudged a mapping that is slower by the first than a forecast with the second times the cores.
That happens on nearly full wafers, which its coarse shapes cannot fill. The plainest batchings are then tried too."""
_GAIN = 1.02
_LOAD_MARGIN = 1.5
"""Stages with more than this multiple of the forecast's load are not considered."""


def best_proposal(
    relaxation: Relaxation,
    plain: CandidateStages,
    wafers: int,
    propose: Callable[[CandidateStages], Iterable[Proposal]],
) -> Proposal:
    """Map for each promising batching, and keep the mapping that serves fastest with its own best batching."""
    problem, lengths, found = plain.problem, plain.problem.lengths, list[Proposal]()
    assert lengths

    def attempt(forecast: Forecast) -> float:
        """Map for one batching, and give the cycles for each output token."""
        if not (proposal := min(propose(_candidates(plain, forecast)), key=lambda each: each.score, default=None)):
            return np.inf
        found.append(replace(proposal, goal=best_batching(proposal.mapping).cycles))
        return found[-1].goal / lengths.output

    # With a fixed region the fewest stages come first, and buffers could only add to them.
    cores, best = 0 if problem.region else wafers * problem.hardware.cores, np.inf
    untried = {each.aim.batching: each.token_cycles for each in relaxation.forecasts(_FILLS[0] * cores)}
    hope = min(untried.values(), default=0.0)
    for fill in _FILLS if untried else ():
        for forecast in relaxation.forecasts(fill * cores):
            if _USUAL_EXCESS * untried.get(forecast.aim.batching, hope) < best:
                untried[forecast.aim.batching] = np.inf
                best = min(best, attempt(forecast))
                break
        if best <= _CLOSE * hope:
            break
    if best > _FAR * min((each.token_cycles for each in relaxation.forecasts(_OVERFULL * cores)), default=0.0):
        # The first needs no more room than every mapping promises, so it fits. Larger ones follow while they gain.
        batching, before = Batching(min(problem.microbatch, problem.batch), 1), np.inf
        while _GAIN * (cycles := attempt(Forecast(relaxation.aim(batching), np.inf, np.inf, 1.0))) < before and cores:
            size, before = 2 * max(batching.microbatch, batching.chunk), cycles
            batching = Batching(min(size, problem.batch), min(size, max(lengths.prefilled, 1)))
    return min(found, key=lambda each: each.score)


def forecast_cycles(relaxation: Relaxation, wafers: int) -> tuple[float, float] | None:
    """Give the cycles of a request and of its prompt with the best batching, if any seems to fit."""
    for best in relaxation.forecasts(_FILLS[0] * wafers * relaxation.problem.hardware.cores):
        return best.token_cycles * best.aim.output, best.prompt_cycles
    return None


def _candidates(plain: CandidateStages, forecast: Forecast) -> CandidateStages:
    problem, lengths, shapes, aim = plain.problem, plain.problem.lengths, plain.shapes, forecast.aim
    assert lengths
    size, chunk, product = aim.batching.microbatch, aim.batching.chunk, aim.batching.product
    passes = [*plain.passes, PassCosts(problem, shapes, size, problem.context)]
    terms = [Term(PassCosts(problem, shapes, size, lengths.mean_context), 1, aim.passes)]
    if aim.chunks:
        passes.append(PassCosts(problem, shapes, chunk, lengths.prompt - 1, product))
        terms.append(Term(PassCosts(problem, shapes, chunk, mean_span(lengths), product), 1 / aim.output, aim.prompts))
    return CandidateStages(plain.runs, passes, terms, _LOAD_MARGIN * forecast.load, forecast)
