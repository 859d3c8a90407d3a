"""The matmuls of a MoE layer. The tokens that chose an expert are gathered, so that they share one read of its tile."""

from typing import NamedTuple

from numba.cpython.unsafe.numbers import trailing_zeros

from waferscale.wafer.kernels.arithmetic.elementwise import fill_zeros
from waferscale.wafer.kernels.arithmetic.matmul import Bias, add_bias
from waferscale.wafer.kernels.arithmetic.scaling import Weights
from waferscale.wafer.kernels.arithmetic.selection import Choice, held_expert
from waferscale.wafer.kernels.arithmetic.tiles import GATE, SOURCE, TARGET, multiply_gathered
from waferscale.wafer.kernels.dsl.compiler import Core, Kernel, Known, ZeroOrOne, helper
from waferscale.wafer.kernels.dsl.simd import splat
from waferscale.wafer.kernels.dsl.views import (
    Local,
    View,
    at,
    load,
    prefetch_below,
    present,
    set_word,
    temporary_words,
    word,
)

_TOGETHER = 64
"""The hits of so many tokens are listed at a time."""
_EARLIER, _HIT_WORDS = 3, 4
"""After the words that `multiply_gathered` reads, a hit has the address of its expert's hit before, or zero."""


class Passes(NamedTuple):
    """In a bundle, each token is a pass with buffers of its own, so many elements apart. Otherwise these are zero."""

    route: int
    source: int
    target: int


class _Lists(NamedTuple):
    """The addresses of a bit for each expert that has hits, and of each one's latest hit."""

    used: int
    latest: int


@helper
def _add_hit(lists: _Lists, expert: int, hit: int) -> None:
    bits = word(lists.used, expert >> 6)
    set_word(hit, _EARLIER, word(lists.latest, expert) if bits >> (expert & 63) & 1 else 0)
    set_word(lists.used, expert >> 6, bits | 1 << (expert & 63))
    set_word(lists.latest, expert, hit)


@helper
def _take_hits(lists: _Lists, part: int, picks: int) -> tuple[int, int]:
    """List the hits of the lowest expert that has any, of this part of 64. Returns it, and their count."""
    bits = word(lists.used, part)
    set_word(lists.used, part, bits & bits - 1)
    expert, count = 64 * part + trailing_zeros(bits), 0
    hit = word(lists.latest, expert)
    while hit:
        set_word(picks, count, hit)
        hit, count = word(hit, _EARLIER), count + 1
    return expert, count


@helper
def _prefetch_next_row(buffer: View, elements: int) -> None:
    """A pass's own buffers come from the host's memory, and a bundle has more of them than the CPU can follow."""
    for i in range(0, elements, 2):
        prefetch_below(buffer, i, 1)


@Kernel
def experts(
    core: Core,
    total: ZeroOrOne,
    passes: Passes,
    route: Local,
    choice: Choice,
    gates: Local,
    source: Local,
    width: int,
    weights: Weights,
    biases: Local,
    bias: Bias,
    target: Local,
    down: Known,
) -> None:
    """Up, from a row for each of the `total` tokens to one for each hit, or `down` again.

    A token adds its experts' results in the order of their numbers, whichever other tokens there are. `gates` is the
    route, or absent if the results are not weighted.
    """
    outputs, parts, most = weights.matrix.outputs, (choice.stop - choice.first + 63) >> 6, min(total, _TOGETHER)
    lists, row = _Lists(temporary_words(parts), temporary_words(choice.stop - choice.first)), 0
    hits, picks = temporary_words(most * choice.chosen * _HIT_WORDS), temporary_words(most * choice.chosen)
    for part in range(parts):
        set_word(lists.used, part, 0)
    for start in range(0, total, _TOGETHER):
        hit = hits
        for n in range(start, min(start + _TOGETHER, total)):
            (own, t, row), before = (n, 0, 0) if passes.route else (0, n, row), hit
            if passes.route:
                _prefetch_next_row(at(route, own * passes.route), choice.width)
                _prefetch_next_row(at(source, own * passes.source), 0 if down else width)
            for rank in range(choice.chosen):
                expert = held_expert(at(route, own * passes.route), choice, t, rank)
                if expert >= 0:
                    set_word(hit, SOURCE, own * passes.source + (row if down else t) * width)
                    set_word(hit, TARGET, own * passes.target + (t if down else row) * outputs)
                    set_word(hit, GATE, own * passes.route + t * choice.width + rank)
                    _add_hit(lists, expert, hit)
                    hit, row = hit + 8 * _HIT_WORDS, row + 1
            if down and (hit > before or not passes.route):  # A pass with no hits does not run.
                fill_zeros(at(target, own * passes.target + t * outputs), outputs)
        for part in range(parts):
            while word(lists.used, part):
                expert, count = _take_hits(lists, part, picks)
                multiply_gathered(source, weights, expert, gates, target, picks, count, total, down != 0)
                for number in range(count if present(biases) else 0):
                    pick = word(picks, number)
                    gate = load(gates, word(pick, GATE)) if down and present(gates) else splat(1.0)
                    add_bias(core, biases, bias, expert * outputs, outputs, gate, at(target, word(pick, TARGET)))
