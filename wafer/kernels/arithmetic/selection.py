"""Choosing the largest values, for the router and for the next token. `operations.TopK` describes a record."""

import math
from typing import NamedTuple

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.dsl.compiler import Core, Kernel, helper
from waferscale.wafer.kernels.dsl.maths import exp, log
from waferscale.wafer.kernels.dsl.simd import (
    any_lane,
    at_least,
    equal,
    first_of,
    lane_numbers,
    pair_of,
    second_of,
    select,
    splat,
)
from waferscale.wafer.kernels.dsl.vectors import Mask, Vec
from waferscale.wafer.kernels.dsl.views import (
    Local,
    Slab,
    View,
    at,
    get,
    group_of,
    load,
    load_pair,
    prefetch_below,
    set_word,
    store,
)

_ROWS_AHEAD = 16


class Choice(NamedTuple):
    """The shape of a route, and the experts that a stage holds."""

    tokens: int
    width: int
    chosen: int
    first: int
    stop: int


@helper
def held_expert(route: View, choice: Choice, token: int, rank: int) -> int:
    """Which of the held experts a token chose, or -1. Eight cores branch as one; `count_hits` checks that they can."""
    expert = get(route, token * choice.width + choice.chosen + rank, 0)
    return int(expert) - choice.first if choice.first <= expert < choice.stop else -1


@Kernel
def count_hits(route: Slab, choice: Choice, rows: int, columns: int, counts: int) -> None:
    """Set counts[0] to the hits; but if the cores hold different routes, to none, and counts[1] to one."""
    hits, agreed = 0, True
    for token in range(choice.tokens):
        for rank in range(choice.chosen):
            hits += held_expert(route, choice, token, rank) >= 0
    for column in range(0, columns, LANES):
        differing = splat(0.0)
        for row in range(rows):
            own = group_of(route, column // LANES, row)
            prefetch_below(own, choice.chosen, _ROWS_AHEAD)
            for token in range(choice.tokens):
                for place in range(token * choice.width + choice.chosen, token * choice.width + 2 * choice.chosen):
                    differing = select(equal(load(own, place), get(route, place, 0)), differing, 1.0)
        agreed &= not any_lane((lane_numbers() < columns - column) & (differing > 0.0))
    set_word(counts, 0, hits if agreed else 0)
    set_word(counts, 1, 0 if agreed else 1)


@helper
def offer(record: View, k: int, cores: Mask, value: Vec, index: Vec) -> None:
    """On some cores, sort a value and its id into a record."""
    if not any_lane(cores & (index >= 0.0)):
        return
    for place in range(k):
        held, held_index = load(record, place), load(record, k + place)
        earlier = (index < held_index) | (held_index < 0.0)
        wins = cores & (index >= 0.0) & ((value > held) | (equal(value, held) & earlier))
        if any_lane(wins):
            store(record, place, select(wins, value, held))
            store(record, k + place, select(wins, index, held_index))
            value, index = select(wins, held, value), select(wins, held_index, index)


@helper
def _log_add_exp(a: Vec, b: Vec) -> Vec:
    peak = at_least(a, b)
    return select(equal(peak, -math.inf), peak, peak + log(exp(-abs(a - b)) + 1.0))


@helper
def merge_record(record: View, arriving: View, k: int, size: int) -> None:
    for place in range(k):
        offer(record, k, lane_numbers() >= 0.0, load(arriving, place), load(arriving, k + place))
    if size > 2 * k:
        store(record, 2 * k, _log_add_exp(load(record, 2 * k), load(arriving, 2 * k)))


@helper
def _ranked(value: Vec) -> Vec:
    """A NaN ranks last, so that even a model that overflows chooses real ids."""
    return select(equal(value, value), value, -math.inf)


@helper
def _best(source: View, width: int, first_id: Vec, stop: int) -> tuple[Vec, Vec]:
    """The first of the largest values below the id `stop`, and its id, or -1."""
    both: Vec = pair_of(-math.inf, -math.inf)
    ids: Vec = pair_of(first_id, first_id + 1.0)
    both_ids = ids
    for i in range(0, width - 1, 2):
        # The id follows the maximum and is not in its chain of instructions, which each wait for the last.
        value = select(ids < stop, load_pair(source, i), -math.inf)
        larger = select(value > both, value, both)
        both, both_ids, ids = larger, select(larger > both, ids, both_ids), ids + 2.0
    best, best_id, odd, odd_id = first_of(both), first_of(both_ids), second_of(both), second_of(both_ids)
    wins = (odd > best) | (equal(odd, best) & (odd_id < best_id))
    best, best_id = select(wins, odd, best), select(wins, odd_id, best_id)
    last, last_id = load(source, width - 1), first_id + (width - 1)
    wins = (last > best) & (last_id < stop)
    return select(wins, last, best), select(first_id < stop, select(wins, last_id, best_id), -1.0)


@Kernel
def top_k(
    core: Core, rows: int, source: Local, width: int, target: Local, size: int, start: int, stop: int, keep: int
) -> None:
    k = size // 2
    first_id = (lane_numbers() + core.column) * width + start
    for t in range(rows):
        x, record = at(source, t * width), at(target, t * size)
        if not keep:
            for place in range(size):
                store(record, place, -1.0 if k <= place < 2 * k else -math.inf)
        if k == 1:
            value, index = _best(x, width, first_id, stop)
            offer(record, k, index >= 0.0, value, index)
        else:
            for i in range(width):
                offer(record, k, first_id + i < stop, _ranked(load(x, i)), first_id + i)
        if size > 2 * k:
            peak, total = load(record, 0), splat(0.0)
            for i in range(width):
                total += select(first_id + i < stop, exp(load(x, i) - peak), 0.0)
            own = select(equal(peak, -math.inf), peak, peak + log(total))
            store(record, 2 * k, _log_add_exp(own, load(record, 2 * k)) if keep else own)


@Kernel
def gate(rows: int, route: Local, size: int) -> None:
    k = size // 2
    for t in range(rows):
        record = at(route, t * size)
        peak, total = load(record, 0), splat(0.0)
        if size > 2 * k:
            peak, total = load(record, 2 * k), splat(1.0)
        else:
            for place in range(k):
                total += exp(load(record, place) - peak)
        for place in range(k):
            store(record, place, exp(load(record, place) - peak) / total)
