"""RoPE, the cache, and attention over the part of it that one core holds."""

import math
from typing import NamedTuple

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.compiler import Core, Kernel, Known, Small, ZeroOrOne, helper
from waferscale.wafer.kernels.maths import cos, exp, log, sin
from waferscale.wafer.kernels.matmul import Blocks, block_in_turn
from waferscale.wafer.kernels.simd import at_least, equal, first_of, lane_numbers, lane_of, second_of, select, splat
from waferscale.wafer.kernels.tiles import Matrix, multiply, multiply_transposed
from waferscale.wafer.kernels.vectors import Mask, Vec
from waferscale.wafer.kernels.views import (
    Local,
    View,
    absent,
    at,
    load,
    load_pair,
    prefetch_below,
    present,
    store,
    store_where,
    word,
)

_SLOTS_AHEAD = 16
_FEATURES_IN_A_LINE = 4


class Tokens(NamedTuple):
    """The tokens of the pass, with the addresses of what every core knows about each."""

    total: int
    sequences: int
    positions: int
    latest: int
    """The largest position of the token's sequence in this pass."""
    alone: int
    """One word: whether all tokens are of one sequence."""


class TokenBlocks(NamedTuple):
    """A `TokenSharding`. With no cores, slot t holds token t everywhere."""

    along_y: int
    cores: int
    blocks: int
    block: int


class Cache(NamedTuple):
    slots: int
    heads: ZeroOrOne
    features: Small


class Owners(NamedTuple):
    """A `SequenceSharding`."""

    columns: int
    groups: ZeroOrOne


@helper
def owns(core: Core, owners: Owners, sequence: int) -> Mask:
    """Say which of the eight cores cache this sequence."""
    within = lane_numbers() + (core.column - sequence % owners.groups * owners.columns)
    return (within >= 0.0) & (within < owners.columns)


@helper
def _position(tokens: Tokens, sharing: TokenBlocks, core: int, slot: int) -> int:
    """A padded slot borrows the last token's position."""
    first = core % sharing.cores * sharing.blocks // sharing.cores * sharing.block if sharing.cores else 0
    return word(tokens.positions, min(first + slot, tokens.total - 1))


@helper
def _positions(tokens: Tokens, sharing: TokenBlocks, core: Core, slot: int) -> Vec:
    positions = splat(_position(tokens, sharing, core.row, slot))
    if sharing.cores and not sharing.along_y:
        for lane in range(LANES):
            own = _position(tokens, sharing, core.column + lane, slot)
            positions = select(equal(lane_numbers(), lane), own, positions)
    return positions


@Kernel
def rotate(
    core: Core,
    rows: int,
    tokens: Tokens,
    sharing: TokenBlocks,
    buffer: Local,
    width: int,
    frequencies: Local,
    pairs: int,
    heads: int,
    scale: float,
) -> None:
    for t in range(rows):
        position = _positions(tokens, sharing, core, t)
        for pair in range(pairs):
            angle = position * load(frequencies, pair)
            still = equal(load(frequencies, pair), 0.0)
            cosine, sine = select(still, 1.0, cos(angle) * scale), sin(angle) * scale
            for head in range(heads):
                x = at(buffer, t * width + 2 * head * pairs + pair)
                first, second = load(x, 0), load(x, pairs)
                store(x, 0, first * cosine - second * sine)
                store(x, pairs, second * cosine + first * sine)


@Kernel
def append(
    core: Core,
    tokens: Tokens,
    stage_rows: int,
    source: Local,
    width: int,
    offset: int,
    entry: int,
    cache: Local,
    slots: int,
    owners: Owners,
    scattered: int,
) -> None:
    for t in range(tokens.total):
        position = word(tokens.positions, t)
        if position % stage_rows == core.row:
            new = at(source, (t // stage_rows if scattered else t) * width + offset)
            sequence = word(tokens.sequences, t)
            home = at(cache, (sequence // owners.groups * slots + position // stage_rows % slots) * entry)
            for i in range(entry):
                store_where(home, i, owns(core, owners, sequence), load(new, i))


@helper
def _prefetch_slots(core: Core, cache: View, slots: int, entry: int, features: int) -> None:
    """The CPU cannot guess these: each row's few slots lie far from the next's. The first row has none before it."""
    ahead = _SLOTS_AHEAD // slots + 1
    for rows in range(ahead if core.row else 1, ahead + 1):
        for slot in range(slots):
            for feature in range(0, features, _FEATURES_IN_A_LINE):
                prefetch_below(cache, slot * entry + feature, rows)


@Kernel
def attend(
    core: Core,
    rows: ZeroOrOne,
    tokens: Tokens,
    source: Local,
    source_width: int,
    cache: Local,
    shape: Cache,
    owners: Owners,
    target: Local,
    target_width: int,
    members: Small,
    slots: int,
    of_values: Known,
    blocks: Blocks,
) -> None:
    """Scores, or with `of_values` their product with the values: either way a head's cache is a strided matrix."""
    x = block_in_turn(source, blocks.turn, blocks.sources, rows * source_width)
    y = block_in_turn(target, blocks.turn, blocks.targets, rows * target_width)
    entry = 2 * shape.heads * shape.features
    if of_values:
        matrix = Matrix(shape.features, slots, 1, entry, 1, slots)
    else:
        matrix = Matrix(slots, shape.features, entry, 1, 1, shape.features)
    # Share each read of the cache among the tokens of one sequence, or else among the members of a head.
    by_token = word(tokens.alone, 0) != 0 and rows > members
    source_step, target_step = (source_width, target_width) if by_token else (matrix.inputs, matrix.outputs)
    together = rows if by_token else members
    for head in range(shape.heads):
        for other in range(members if by_token else rows):
            t, member = (0, head * members + other) if by_token else (other, head * members)
            sequence = word(tokens.sequences, min(t, tokens.total - 1))
            first = sequence // owners.groups * shape.slots * entry
            own = at(cache, first + (of_values * shape.heads + head) * shape.features)
            if not (by_token and other):
                _prefetch_slots(core, own, slots, entry, shape.features)
            given, found = (
                at(x, t * source_width + member * matrix.inputs),
                at(y, t * target_width + member * matrix.outputs),
            )
            gate, add = select(owns(core, owners, sequence), 1.0, 0.0), blocks.accumulate != 0
            if of_values:
                multiply_transposed(given, source_step, own, matrix, gate, found, target_step, together, add)
            else:
                multiply(given, source_step, own, absent(), matrix, gate, found, target_step, together, add)


@helper
def _held(slot: int, newest: int, newest_slot: int, capacity: int) -> int:
    """A row's positions are numbered 0, 1, 2, ...; slots past the newest one's still hold the lap before."""
    return newest - newest_slot + slot - (capacity if slot > newest_slot else 0)


@Kernel
def bias_scores(
    core: Core,
    rows: int,
    scores: Local,
    heads: int,
    slots: int,
    tokens: Tokens,
    sharing: TokenBlocks,
    stage_rows: int,
    capacity: int,
    period: int,
    weight: float,
    shift: int,
    slopes: Local,
    chunk: int,
) -> None:
    for t in range(rows):
        position = _positions(tokens, sharing, core, t)
        periods = first = splat(0.0)
        for lane in range(LANES):  # Whole numbers divide exactly.
            own, here = int(lane_of(position, lane)), equal(lane_numbers(), lane)
            periods = select(here, (own + shift) // period, periods)
            first = select(here, own // chunk * chunk if chunk else 0, first)
        factor = log(periods + 1.0) * weight + 1.0
        newest = (word(tokens.latest, min(t, tokens.total - 1)) - core.row) // stage_rows
        newest_slot = newest % capacity
        for head in range(heads):
            x = at(scores, (t * heads + head) * slots)
            for slot in range(slots):
                held = splat(_held(slot, newest, newest_slot, capacity) * stage_rows + core.row)
                biased = load(x, slot) * factor - load(slopes, head) * (position - held)
                store(x, slot, select(held >= first, biased, -math.inf))


@Kernel
def softmax_max(
    core: Core,
    rows: int,
    scores: Local,
    peak: Local,
    heads: int,
    slots: int,
    sinks: Local,
    tokens: Tokens,
    sharing: TokenBlocks,
    stage_rows: int,
    capacity: int,
    scale: float,
    window: int,
) -> None:
    latest = newest = newest_slot = -1
    for t in range(rows):
        position = _positions(tokens, sharing, core, t)
        too_old = position - window if window else splat(-1.0)
        if latest != word(tokens.latest, min(t, tokens.total - 1)):
            latest = word(tokens.latest, min(t, tokens.total - 1))
            newest = (latest - core.row) // stage_rows
            newest_slot = newest % capacity
        for head in range(heads):
            x = at(scores, (t * heads + head) * slots)
            largest = load(sinks, head) if present(sinks) else splat(-math.inf)
            for slot in range(slots):
                held = splat(_held(slot, newest, newest_slot, capacity) * stage_rows + core.row)
                seen = (held >= 0.0) & (held <= position) & (held > too_old)
                store(x, slot, select(seen, load(x, slot) * scale, -math.inf))
                largest = at_least(load(x, slot), largest)
            store(peak, t * heads + head, largest)


@Kernel
def softmax_exp(
    core: Core, rows: int, scores: Local, peak: Local, heads: int, slots: int, sinks: Local, total: Local
) -> None:
    for t in range(rows):
        for head in range(heads):
            x = at(scores, (t * heads + head) * slots)
            largest = load(peak, t * heads + head)
            largest = select(equal(largest, -math.inf), 0.0, largest)
            added = exp(load(sinks, head) - largest) if present(sinks) and core.row == 0 else splat(0.0)
            for slot in range(0, slots - 1, 2):
                both = exp(load_pair(x, slot) - largest)
                store(x, slot, both)
                added += first_of(both) + second_of(both)
            if slots & 1:
                value = exp(load(x, slots - 1) - largest)
                store(x, slots - 1, value)
                added += value
            store(total, t * heads + head, added)


@Kernel
def softmax_divide(rows: int, scores: Local, total: Local, heads: int, slots: int) -> None:
    for line in range(rows * heads):
        added = load(total, line)
        factor = select(equal(added, 0.0), 0.0, splat(1.0) / added)
        for i in range(line * slots, (line + 1) * slots):
            store(scores, i, load(scores, i) * factor)
