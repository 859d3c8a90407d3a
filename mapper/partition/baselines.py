"""Two naive mappers, to show what partitioning and placement buy."""

import random

from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.place import Arrangement, Box
from waferscale.mapper.partition.scoring import Proposal, from_layout
from waferscale.mapper.partition.strips import NEVER, Layout, Slot


def propose(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    """First fit is among the proposals, so that the mapper is never worse than it."""
    layout = first_fit(candidates)
    return [from_layout(candidates, layout)] if candidates.wafers(layout) <= wafers else []


def first_fit(candidates: CandidateStages) -> Layout:
    """Each layer in turn takes the thinnest strip across the wafer that holds it, on the next wafer when this is full.

    A layer larger than a wafer takes as much of one as it can. The layout stops early at a cluster that fits nowhere.
    """
    strips, clusters = candidates.strips[0], candidates.clusters
    lengths = candidates.shortest[:, int(strips.vertical), candidates.sizes.searchsorted(strips.width)].tolist()
    slots: list[Slot] = []
    while (start := slots[-1].stop if slots else 0) < len(clusters):
        stages = zip(candidates.cuts.ends[start].tolist(), candidates.cuts.kinds[start].tolist(), strict=True)
        alike = [
            Slot(start, stop, kind, lengths[kind])
            for stop, kind in stages
            if lengths[kind] < NEVER
            and all(cluster.layers == clusters[start].layers for cluster in clusters[start:stop])
        ]
        if not alike:
            break
        slots.append(alike[-1])
    return strips.fill(slots)


def scatter(seed: int) -> Arrangement:
    """Each wafer's strips, and each strip's stages, in a random order and with the free room in random places."""
    rng = random.Random(seed)

    def starts(sizes: list[int], room: int) -> list[int]:
        gaps = sorted(rng.randint(0, room - sum(sizes)) for _ in sizes)
        found, filled = [0] * len(sizes), 0
        for at, gap in zip(rng.sample(range(len(sizes)), len(sizes)), gaps, strict=True):
            found[at] = filled + gap
            filled += sizes[at]
        return found

    def arrange(strips: list[list[Box]], width: int, length: int) -> list[tuple[int, int]]:
        offsets = starts([max(box.width for box in strip) for strip in strips], width)
        return [
            (across, along)
            for strip, across in zip(strips, offsets, strict=True)
            for along in starts([box.length for box in strip], length)
        ]

    return arrange
