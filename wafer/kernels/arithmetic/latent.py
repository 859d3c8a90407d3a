"""Attention of many heads to one shared cache, as in MLA: absorbed projections, and a softmax taken block by block."""

import math
from typing import NamedTuple

from waferscale.wafer.kernels.arithmetic.attention import Tokens
from waferscale.wafer.kernels.arithmetic.elementwise import fill_zeros
from waferscale.wafer.kernels.arithmetic.runs import run_of
from waferscale.wafer.kernels.arithmetic.scaling import Matrix, Weights, weight_at
from waferscale.wafer.kernels.arithmetic.tiles import multiply, multiply_tile, multiply_transposed
from waferscale.wafer.kernels.dsl.compiler import Core, Kernel, Small, helper
from waferscale.wafer.kernels.dsl.maths import exp
from waferscale.wafer.kernels.dsl.simd import at_least, equal, fma, select, splat
from waferscale.wafer.kernels.dsl.views import Local, View, at, load, present, store, word


class Stripes(NamedTuple):
    """A `SharedCache`. It holds the sequences from `first` up to `stop`, or with `first` -1 the pass's tokens."""

    slots: int
    features: Small
    cores: int
    runs: int
    first: int
    stop: int


class RowPart(NamedTuple):
    """A row's `size` elements of `heads` vectors of `features` each, which are cut over the rows end to end."""

    size: int
    heads: int
    features: int


@helper
def entries_of(cache: Stripes, tokens: Tokens, t: int) -> int:
    """Where the entries that token t attends to begin, or -1 if another stage holds its sequence."""
    if cache.first < 0:
        return t * cache.slots * cache.features
    sequence = word(tokens.sequences, t)
    return (sequence - cache.first) * cache.slots * cache.features if cache.first <= sequence < cache.stop else -1


@helper
def _rescale(values: View, factors: View, heads: int, features: int) -> None:
    for head in range(heads):
        factor = load(factors, head)
        for i in range(head * features, (head + 1) * features):
            store(values, i, load(values, i) * factor)


@Kernel
def cache_write(
    core: Core,
    tokens: Tokens,
    stage_rows: int,
    source: Local,
    width: int,
    offset: int,
    cache: Local,
    shape: Stripes,
    block: int,
) -> None:
    for t in range(tokens.total):
        slot, row = divmod(word(tokens.positions, t) // block, stage_rows)
        start = entries_of(shape, tokens, t)
        if row == core.row and start >= 0:
            holds = equal(run_of(core, shape.cores)[0], slot % shape.runs)
            new, home = at(source, t * width + offset), at(cache, start + slot // shape.runs * shape.features)
            for i in range(shape.features):
                store(home, i, select(holds, load(new, i), load(home, i)))


@Kernel
def offer_pairs(
    core: Core,
    rows: int,
    source: Local,
    width: int,
    part: RowPart,
    target: Local,
    size: int,
    pairs: int,
    cores: int,
    runs: int,
) -> None:
    run, place = run_of(core, cores)
    first, half = core.row * part.size, part.features // 2
    for t in range(rows):
        y = at(target, t * size)
        fill_zeros(y, size)
        for i in range(min(part.size, part.heads * part.features - first)):
            halves, pair = divmod(first + i, half)
            holds = equal(place, pair // pairs) & (run < runs)
            home = at(y, halves * pairs + pair % pairs)
            store(home, 0, select(holds, load(source, t * width + i), load(home, 0)))


@Kernel
def absorb(
    core: Core,
    rows: int,
    source: Local,
    width: int,
    part: RowPart,
    weights: Weights,
    target: Local,
    size: int,
) -> None:
    first, matrix = core.row * part.size, weights.matrix
    for output in range(min(part.size, part.heads * part.features - first)):
        start = size - (part.heads - (first + output) // part.features) * matrix.inputs
        for t in range(rows):
            x, y = load(source, (t + 1) * width - part.size + output), at(target, t * size + start)
            for i in range(matrix.inputs):
                store(y, i, fma(weight_at(weights, output, i), x, load(y, i)))


@Kernel
def expand(core: Core, rows: int, source: Local, part: RowPart, weights: Weights, target: Local) -> None:
    first, start, inputs = core.row * part.size, 0, weights.matrix.inputs
    while start < part.size:  # The row's outputs of one head are a matmul. Its padding counts as the last head's.
        head = min((first + start) // part.features, part.heads - 1)
        stop = part.size if head == part.heads - 1 else min((head + 1) * part.features - first, part.size)
        x, y = at(source, head * inputs), at(target, start)
        multiply_tile(x, part.heads * inputs, weights, start, stop - start, y, part.size, rows, False)
        start = stop


@Kernel
def block_scores(
    core: Core,
    tokens: Tokens,
    turn: int,
    source: Local,
    width: int,
    offset: int,
    cache: Local,
    shape: Stripes,
    target: Local,
    heads: int,
    block: int,
    accumulate: int,
) -> None:
    first, run = word(turn, 0) * block, run_of(core, shape.cores)[0]
    count = min(block, shape.slots * shape.runs - first)
    together = count if shape.runs == 1 else 1
    matrix = Matrix(together, shape.features, shape.features, 1, 1, shape.features)
    for t in range(tokens.total):
        x, y, start = at(source, t * width + offset), at(target, t * heads * block), entries_of(shape, tokens, t)
        if start < 0:
            fill_zeros(y, heads * block)
            continue
        for slot in range(0, count, together):
            local, holder = divmod(first + slot, shape.runs)
            own = splat(1.0) if shape.runs == 1 else select(equal(run, holder), 1.0, 0.0)
            keys, scores = at(cache, start + local * shape.features), at(y, slot)
            multiply(x, shape.features, keys, matrix, own, scores, block, heads, accumulate != 0)


@Kernel
def block_softmax(
    core: Core,
    tokens: Tokens,
    turn: int,
    stage_rows: int,
    scores: Local,
    peak: Local,
    total: Local,
    factor: Local,
    heads: int,
    block: int,
    scale: float,
    limit: int,
    ranks: Local,
    slots: int,
) -> None:
    first = word(turn, 0) * block
    for t in range(tokens.total):
        last = min(word(tokens.positions, t), limit - 1)
        seen = min(max((last - core.row) // stage_rows + 1 - first, 0), block)
        for line in range(t * heads, (t + 1) * heads):
            x = at(scores, line * block)
            largest = before = load(peak, line) if first else splat(-math.inf)
            for slot in range(seen):
                value = load(x, slot) * scale
                if present(ranks):
                    value = select(load(ranks, t * slots + first + slot) > 0.0, value, -math.inf)
                store(x, slot, value)
                largest = at_least(value, largest)
            store(peak, line, largest)
            largest = select(equal(largest, -math.inf), 0.0, largest)
            shrink = exp(before - largest)
            added = load(total, line) * shrink if first else splat(0.0)
            for slot in range(block):
                value = exp(load(x, slot) - largest) if slot < seen else splat(0.0)
                store(x, slot, value)
                added += value
            store(total, line, added)
            store(factor, line, shrink)


@Kernel
def block_values(
    tokens: Tokens,
    turn: int,
    source: Local,
    factor: Local,
    cache: Local,
    shape: Stripes,
    target: Local,
    heads: int,
    block: int,
) -> None:
    first, features = word(turn, 0) * block, shape.features
    count = min(block, shape.slots - first)
    matrix = Matrix(features, count, 1, features, 1, count)
    for t in range(tokens.total):
        x, y, start = at(source, t * heads * block), at(target, t * heads * features), entries_of(shape, tokens, t)
        if start < 0:
            fill_zeros(y, heads * features)
            continue
        if first:
            _rescale(y, at(factor, t * heads), heads, features)
        values = at(cache, start + first * features)
        multiply_transposed(x, block, values, matrix, 1.0, y, features, heads, first != 0)


@Kernel
def rescale(lines: int, values: Local, factor: Local, features: int) -> None:
    _rescale(values, factor, lines, features)
