"""How far a problem can be pushed on its wafers. Every answer is one that was found to fit."""

from collections.abc import Callable
from dataclasses import replace

from waferscale.common.bisection import largest, largest_near
from waferscale.common.limits import MAX_BATCH, MAX_WAFERS
from waferscale.mapper.driver import fits
from waferscale.mapper.problem import MappingProblem

_PRECISION = 0.02
_USUAL_FILL = 0.94
"""Weights and KV cache usually fill this part of the SRAM. It only says where a search starts."""


def longest_context(problem: MappingProblem, most: int, known: int = 0) -> int:
    """Find the longest context from `known` up to `most` that fits, or 0."""
    return _largest(lambda context: replace(problem, context=context), known, most)


def largest_batch(problem: MappingProblem, most: int = MAX_BATCH, known: int = 0) -> int:
    """Find the largest batch from `known` up to `most` that fits, or 0."""
    return _largest(lambda batch: replace(problem, batch=batch), known, most)


def _largest(vary: Callable[[int], MappingProblem], known: int, most: int) -> int:
    problem = vary(1)
    room = _USUAL_FILL * (problem.wafers or MAX_WAFERS) * problem.wafer_bytes - (
        problem.needed_bytes - problem.cache_bytes
    )
    guess = largest(lambda value: vary(value).cache_bytes <= room, known, most + 1, _PRECISION)
    return largest_near(lambda value: fits(vary(value)), guess, known, most, _PRECISION)
