"""The search for the `request` objective: it chooses the batching, its buffers, the cuts and the shapes together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from waferscale.mapper.batching import Batching, best_batching, mean_span
from waferscale.mapper.cost_model import PassCosts
from waferscale.mapper.partition.candidates import CandidateStages, Term
from waferscale.mapper.partition.relaxation import Forecast, Relaxation
from waferscale.mapper.partition.scoring import Proposal

FILLS = (0.97, 0.92, 0.85, 0.75)
"""Strips leave gaps. The relaxation is given the first part of the cores, and then less while mappings fall short."""
_CLOSE = 1.08
"""A mapping that is within this factor of the forecast ends the search."""
_LOAD_MARGIN = 1.5
"""Stages with more than this multiple of the forecast's load are not considered."""


def best_proposal(
    relaxation: Relaxation,
    plain: CandidateStages,
    wafers: int,
    propose: Callable[[CandidateStages], Iterable[Proposal]],
) -> Proposal:
    """Map for each promising batching, and keep the mapping that serves fastest with its own best batching."""
    found, hope = [], forecast_cycles(relaxation, wafers)
    for forecast in _forecasts(relaxation, wafers):
        if proposal := min(propose(_candidates(plain, forecast)), key=lambda each: each.score, default=None):
            found.append(replace(proposal, goal=best_batching(proposal.mapping).cycles))
            if found[-1].goal <= _CLOSE * hope < np.inf:
                break
    return min(found, key=lambda each: each.score)


def forecast_cycles(relaxation: Relaxation, wafers: int) -> float:
    """Estimate a request's time on these wafers. It is infinite if they seem too few."""
    found = relaxation.forecasts(FILLS[0] * wafers * relaxation.problem.hardware.cores)
    return found[0].token_cycles * found[0].aim.output if found else np.inf


def _forecasts(relaxation: Relaxation, wafers: int) -> Iterator[Forecast]:
    """Yield ever more modest batchings. The last needs no more room than a mapping promises anyway, so it fits."""
    problem, tried = relaxation.problem, set[Batching]()
    # With a fixed region the fewest stages come first, and buffers could only add to them.
    for fill in () if problem.region else FILLS:
        for forecast in relaxation.forecasts(fill * wafers * problem.hardware.cores)[:1]:
            if forecast.aim.batching not in tried:
                tried.add(forecast.aim.batching)
                yield forecast
    yield Forecast(relaxation.aim(Batching(min(problem.microbatch, problem.batch), 1)), np.inf, np.inf, 1.0)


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
