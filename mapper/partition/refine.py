"""Share each strip's length out among its stages, exactly: a knapsack over every length that the search thinned out."""

from dataclasses import replace

import numpy as np

from waferscale.mapper.partition.beam import Floats
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.strips import Layout, Slot, sides
from waferscale.wafer.ir.memory import Ints


def refine(candidates: CandidateStages, layout: Layout, slowest: float = np.inf) -> Layout:
    """The cheapest layout with these cuts and strips, and no stage's load over `slowest`."""
    known: dict[object, list[int]] = {}
    costs: dict[tuple[int, int], Floats] = {}
    strips = []
    for strip in layout:
        key = strip.width, tuple(slot.kind for slot in strip.slots)
        if key not in known:
            for kind in key[1]:
                if (strip.width, kind) not in costs:
                    costs[strip.width, kind] = candidates.costs_in(strip, kind, slowest)
            room = sides(candidates.problem.hardware, strip.vertical)[1]
            known[key] = _knapsack(np.array([costs[strip.width, kind] for kind in key[1]]), candidates.sizes, room)
        lengths = zip(strip.slots, known[key], strict=True)
        slots = (Slot(slot.start, slot.stop, slot.kind, length, slowest) for slot, length in lengths)
        strips.append(replace(strip, slots=tuple(slots)))
    return strips


def _knapsack(costs: Floats, sizes: Ints, room: int) -> list[int]:
    """One size for each row of `costs`, within `room` in all, at the least total."""
    best, choices = np.zeros(room + 1), []
    for row in costs:
        useful = row < np.minimum.accumulate(np.concatenate([[np.inf], row[:-1]]))
        left = np.arange(room + 1) - sizes[useful, None]
        totals = np.where(left >= 0, best[np.maximum(left, 0)] + row[useful, None], np.inf)
        best = totals.min(axis=0)
        choices.append(sizes[useful][totals.argmin(axis=0)])
    chosen = []
    for choice in reversed(choices):
        chosen.append(int(choice[room]))
        room -= chosen[-1]
    return chosen[::-1]
