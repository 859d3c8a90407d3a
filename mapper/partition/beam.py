"""The beam search over the cuts and the stages' lengths, and the Lagrangian bound that guides it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.mapper.partition.runs import Cuts
from waferscale.mapper.partition.strips import NEVER, EqualStrips, Slot, advance
from waferscale.wafer.ir.memory import Ints, cdiv

Floats: TypeAlias = NDArray[np.floating]

_MULTIPLIERS = np.array([0, *2.0 ** np.arange(-7, 9)])
"""Lagrange multipliers on length, in units of the least cost over all the strips' length."""
_BOUND_ERROR = 1.01
"""The bound guesses at what the ends of strips waste, and may be too high by this factor."""


@dataclass(frozen=True)
class StageOptions:
    """[kind, strips, option]: a few lengths for each candidate stage, from its shortest to its cheapest."""

    length: Ints
    cost: Floats


@dataclass(frozen=True)
class Guide:
    """For each cut: the latest position that can still finish, and what bounds the cost of finishing."""

    latest: Ints
    usable_end: Ints
    multipliers: Floats
    relaxed: Floats
    crossing: float
    """The flights between wafers come to this much for each core of length."""

    def remaining_cost(self, cut: int, position: Ints) -> Floats:
        bounds = self.relaxed[cut, :, None] - (self.usable_end[cut] - position) * self.multipliers[:, None]
        return np.asarray(bounds.max(axis=0))


@dataclass(frozen=True)
class BeamPlan:
    """A beam search that could be run, and a lower bound on the cost that it would find."""

    strips: EqualStrips
    options: StageOptions
    guide: Guide
    slowest: float
    bound: float


def thin(costs: Floats, sizes: Ints, count: int) -> StageOptions:
    """Keep `count` lengths of each stage in each choice of strips, out of the costs [kind, strips, l]."""
    count, possible = min(count, len(sizes)), costs.min(axis=2) < np.inf
    rows = costs[possible]
    first, best = (rows < np.inf).argmax(axis=1)[:, None], rows.argmin(axis=1)[:, None]
    # Closer together at the short end, where a little length buys the most.
    steps = np.arange(count)
    spread = np.maximum(steps, ((best - first) * (steps / max(count - 1, 1)) ** 1.5).astype(np.int64))
    places = np.minimum(first + spread, best) + len(sizes) * np.arange(len(rows))[:, None]
    # Each option falls back to the cheapest length that is no longer.
    improves = rows < np.inf
    improves[:, 1:] = rows[:, 1:] < np.minimum.accumulate(rows, axis=1)[:, :-1]
    records = improves.ravel().nonzero()[0]
    places = records[records.searchsorted(places, side="right") - 1]
    options = StageOptions(np.full((*possible.shape, count), NEVER), np.full((*possible.shape, count), np.inf))
    options.length[possible], options.cost[possible] = sizes[places % len(sizes)], rows.take(places)
    return options


def shortest_paths(cuts: Cuts, costs: Floats) -> Floats:
    """From costs [kind, ...], give [cut, ...]: the least total of the pieces after each cut."""
    rest = np.zeros((len(cuts.ends) + 1, *costs.shape[1:]))
    for start in reversed(range(len(cuts.ends))):
        paths = rest.take(cuts.ends[start], 0)
        paths += costs.take(cuts.kinds[start], 0)
        np.minimum.reduce(paths, initial=np.inf, out=rest[start])
    return rest


def length_needed(cuts: Cuts, lengths: Ints, strip_length: Ints) -> Ints:
    """[cut, strips]: the length that the clusters after each cut take, packed as tightly as `lengths` allow."""
    needed = np.zeros((len(cuts.ends) + 1, len(strip_length)), np.int64)
    for start in reversed(range(len(cuts.ends))):
        after = advance(needed.take(cuts.ends[start], 0), lengths.take(cuts.kinds[start], 0), strip_length)
        np.minimum.reduce(after, initial=NEVER, out=needed[start])
    return needed


def rank(
    cuts: Cuts, options: StageOptions, strips: Sequence[EqualStrips], wafers: int, flight: float, slowest: float
) -> list[BeamPlan]:
    """List the choices of strips that fit, the most promising first. Each wafer that is used costs a `flight`."""
    room, least = wafers * np.array([each.wafer_length for each in strips]), options.length[..., 0]
    crossing = flight * wafers / room
    # The ends of strips that even the tightest packing leaves empty are taken to be no use to any other.
    both = np.append([each.length for each in strips], np.full_like(room, 4 * NEVER))
    needed, unbroken = np.hsplit(length_needed(cuts, np.hstack([least, least]), both), 2)
    latest, end = room - needed, room - needed + unbroken
    multipliers, relaxed = _relax(cuts, options, room, crossing)
    relaxed += (crossing * (needed - unbroken))[..., None]
    bound = np.where(latest[0] >= 0, (relaxed[0] - multipliers * end[0][:, None]).max(axis=1), np.inf)
    return [
        BeamPlan(
            strips[at],
            StageOptions(options.length[:, at], options.cost[:, at]),
            Guide(latest[:, at], end[:, at], multipliers[at], relaxed[:, at], crossing[at]),
            slowest,
            float(bound[at]),
        )
        for at in np.argsort(bound, kind="stable")
        if bound[at] < np.inf
    ]


def _relax(cuts: Cuts, options: StageOptions, room: Ints, crossing: Floats) -> tuple[Floats, Floats]:
    """Give the multipliers [strips, m], and [cut, strips, m]: each remainder's least cost + multiplier x length."""
    free = shortest_paths(cuts, options.cost.min(axis=2))[0]
    multipliers = np.outer(np.where(np.isfinite(free), free, 0) / room, _MULTIPLIERS)
    cost, length = (np.moveaxis(each, 2, 0).astype(np.float64, order="C") for each in (options.cost, options.length))
    each = np.stack([(cost + length * price).min(axis=0) for price in multipliers.T + crossing], axis=2)
    return multipliers, shortest_paths(cuts, each)


def beam_search(cuts: Cuts, plan: BeamPlan, to_beat: float = np.inf) -> tuple[float, list[Slot]]:
    """Run the beam search, and give the cost and the stages. It may give up, with no stages, short of `to_beat`."""
    count, room, options, guide = len(cuts.ends), plan.strips, plan.options, plan.guide
    width = int(np.clip(1500 // count, 6, 256))
    starts = np.repeat(np.arange(count), [len(ends) for ends in cuts.ends])
    stops, kinds = np.concatenate(cuts.ends), np.concatenate(cuts.kinds)
    farthest = [*(int(ends[-1]) if len(ends) else 0 for ends in cuts.ends), count]
    order = np.argsort(stops, kind="stable")
    arriving = np.split(order, np.searchsorted(stops[order], np.arange(1, count + 1)))

    position, cost = np.zeros((count + 1, width), np.int64), np.full((count + 1, width), np.inf)
    came_from = np.zeros((count + 1, width), np.int64)
    cost[0, 0], reach = 0, farthest[0]
    for stop in range(1, count + 1):
        if stop > reach:
            return np.inf, []
        edges = arriving[stop]
        if guide.latest[stop] < 0 or not len(edges):
            continue
        before, kind = starts[edges], kinds[edges]
        at = advance(position[before, :, None], options.length[kind, None], room.length).ravel()
        total = (cost[before, :, None] + options.cost[kind, None]).ravel()
        live = ((at <= guide.latest[stop]) & (total < np.inf)).nonzero()[0]
        if not len(live):
            continue
        live = live[_frontier(at[live], total[live])]
        if len(live) > width:
            promise = total[live] + guide.crossing * at[live] + guide.remaining_cost(stop, at[live])
            if promise.min() > _BOUND_ERROR * to_beat:
                continue
            live = live[_diverse(promise, width)]
        reach = max(reach, farthest[stop])
        position[stop, : len(live)], cost[stop, : len(live)], came_from[stop, : len(live)] = at[live], total[live], live

    final = cost[count] + guide.crossing * room.wafer_length * cdiv(position[count], room.wafer_length)
    if final.min() == np.inf:
        return np.inf, []
    slots, stop, label = [], count, int(final.argmin())
    while stop:
        choices = len(arriving[stop]), width, options.length.shape[1]
        edge, label, option = map(int, np.unravel_index(came_from[stop, label], choices))
        start, taken = int(starts[arriving[stop][edge]]), int(kinds[arriving[stop][edge]])
        slots.append(Slot(start, stop, taken, int(options.length[taken, option])))
        stop = start
    return float(final.min()), slots[::-1]


def _frontier(position: Ints, cost: Floats) -> Ints:
    """By rising position, the pairs that are cheaper than every earlier one. Of equal pairs, the first is kept."""
    places = position - (position.min() - 1)
    cheapest = np.full(places.max() + 1, np.inf)
    np.minimum.at(cheapest, places, cost)
    cheapest = np.minimum.accumulate(cheapest)
    best = ((cost == cheapest[places]) & (cost < cheapest[places - 1])).nonzero()[0]
    first = np.full(len(cheapest), len(cost))
    np.minimum.at(first, places[best], best)
    return first[first < len(cost)]


def _diverse(promise: Floats, width: int) -> Ints:
    """The most promising pair from each of `width` stretches of the frontier around the very best."""
    near = promise.argsort()[: 4 * width]
    near.sort()
    stretch, firsts = _stretches(len(near), width)
    return near[np.lexsort((promise[near], stretch))[firsts]]


@cache
def _stretches(count: int, width: int) -> tuple[Ints, Ints]:
    """Divide `count` places evenly, and give each one's stretch and each stretch's first."""
    edges = np.arange(width + 1) * count // width
    return np.searchsorted(edges, np.arange(count), side="right"), edges[:-1]
