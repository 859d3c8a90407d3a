"""Strips of unequal width, at the least cost. On nearly full wafers they waste far less than equal strips do.

1. At each of a few prices of area, every candidate stage takes its best length in every width of strip.
2. Dynamic programming over the cuts divides each run of clusters into such stages. A strip of some width then holds
   the run at the least cost among the prices at which the stages are not too long for it.
3. Strips fill wafers as stages fill strips, so the same beam search chooses their cuts and their widths.
4. A knapsack refines the lengths within each strip.
"""

import numpy as np

from waferscale.mapper.partition.beam import Floats, beam_search, rank, thin
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.refine import refine
from waferscale.mapper.partition.scoring import Proposal, from_layout
from waferscale.mapper.partition.strips import EqualStrips, Slot, Strip, sides
from waferscale.wafer.ir.memory import Ints

_PRICES = np.array([0.1, 0.5, 2, 4, 8, 16, 32, 1e4])
"""These are the prices of a core, in units of the least cost over the least cores. The last packs tightest."""
_WIDTHS = 24
"""The beam search tries this many widths of each strip."""


def search(candidates: CandidateStages, wafers: int, slowest: float = np.inf) -> Proposal | None:
    """Give the cheapest layout that is found with no stage's load over `slowest`, if any fits."""
    if candidates.least_cost == np.inf:
        return None
    runs, table = candidates.runs, _StripTable(candidates, slowest)
    # To the beam search a wafer is one strip, along which the widths of the real strips add up.
    rooms = [EqualStrips(vertical, 1, *sides(runs.problem.hardware, vertical)[::-1]) for vertical in (False, True)]
    options = thin(np.stack([table.costs(room) for room in rooms], axis=1), candidates.sizes, _WIDTHS)
    cuts = runs.strips.only(options.cost.min(axis=(1, 2)) < np.inf)
    best, layout = np.inf, list[Strip]()
    for plan in rank(cuts, options, rooms, wafers, candidates.flight(wafers), slowest):
        if plan.bound < best and (found := beam_search(cuts, plan, best))[0] < best:
            best, room = found[0], plan.strips
            layout = [
                Strip(wafer.wafer, room.vertical, strip.length, table.stages(strip, room))
                for wafer in room.fill(found[1])
                for strip in wafer.slots
            ]
    return from_layout(candidates, refine(candidates, layout, slowest)) if layout else None


class _StripTable:
    """The best stages for each kind of run, as arrays [kind, price, w] for a strip that is `sizes[w]` wide."""

    def __init__(self, candidates: CandidateStages, slowest: float) -> None:
        runs, sizes, problem = candidates.runs, candidates.sizes, candidates.problem
        unit = candidates.least_cost * problem.hardware.usable_bytes / problem.needed_bytes
        rents = np.outer(_PRICES * unit, sizes).astype(np.float32)  # The price of one core of a strip's length.
        self._sizes, self._kinds = (
            sizes,
            [dict(zip(ends.tolist(), kinds.tolist(), strict=True)) for ends, kinds in zip(*runs.strips, strict=True)],
        )

        # The run as one stage. Its value is its cost with the rent for its length.
        alone = np.full((len(runs.all), *rents.shape), np.inf, np.float32)
        self._alone_length = np.zeros(alone.shape, np.float32)
        for kinds, costs in candidates.in_any_strip(slowest):
            values = np.empty_like(costs)
            for price, rent in enumerate(rents):
                best = np.add(costs, rent[:, None] * sizes.astype(np.float32), out=values).argmin(axis=2)
                alone[kinds, price] = np.take_along_axis(costs, best[..., None], axis=2)[..., 0]
                self._alone_length[kinds, price] = sizes[best]
        alone_value = alone + rents * self._alone_length

        # The run as a shorter one and a last stage, which starts `_split` clusters in.
        self._cost, self._length, value = alone.copy(), self._alone_length.copy(), alone_value.copy()
        self._split = np.zeros(alone.shape, np.int32)
        places = np.arange(rents.size).reshape(rents.shape)
        for kind, run in sorted(enumerate(runs.all), key=lambda pair: pair[1].stop - pair[1].start):
            ways = [
                (cut - run.start, first, self._kinds[cut][run.stop])
                for cut, first in self._kinds[run.start].items()
                if cut < run.stop and run.stop in self._kinds[cut]
            ]
            if not ways:
                continue
            split, first, last = np.array(ways).T
            values = value.take(first, axis=0)
            values += alone_value.take(last, axis=0)
            better = (least := values.min(axis=0)) < value[kind]
            way = _first_equal(values, least)
            first, last = (each[way[better]] * rents.size + places[better] for each in (first, last))
            value[kind][better] = least[better]
            self._cost[kind][better] = self._cost.take(first) + alone.take(last)
            self._length[kind][better] = self._length.take(first) + self._alone_length.take(last)
            self._split[kind][better] = split[way[better]]

    def costs(self, room: EqualStrips) -> Floats:
        """Give [kind, w]: the least cost of a strip on this wafer, whose `width` is the strips' length."""
        fits = (self._length <= room.width) & (self._sizes <= room.length)
        return np.asarray(np.where(fits, self._cost, np.inf).min(axis=1))

    def stages(self, strip: Slot, room: EqualStrips) -> tuple[Slot, ...]:
        """Trace the stages of a strip, whose `length` is its width."""
        width = self._sizes.searchsorted(strip.length)
        fits = self._length[strip.kind, :, width] <= room.width
        price = np.where(fits, self._cost[strip.kind, :, width], np.inf).argmin()
        slots, stop = [], strip.stop
        while stop > strip.start:
            start = strip.start + int(self._split[self._kinds[strip.start][stop], price, width])
            kind = self._kinds[start][stop]
            slots.append(Slot(start, stop, kind, int(self._alone_length[kind, price, width])))
            stop = start
        return tuple(slots[::-1])


def _first_equal(values: Floats, least: Floats) -> Ints:
    """Give `values.argmin(axis=0)`, which is several times slower as it first transposes them."""
    countdown = np.arange(len(values), 0, -1, dtype=np.uint16)[:, None, None]
    return np.asarray(len(values) - ((values == least) * countdown).max(axis=0), np.int64)
