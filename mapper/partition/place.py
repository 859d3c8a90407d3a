"""From strips to rectangles on wafers."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, groupby

from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.strips import Layout, sides
from waferscale.mapper.problem import PlacedStage, title
from waferscale.wafer.ir.program import Region


@dataclass(frozen=True)
class Box:
    """A stage in its strip's terms."""

    length: int
    width: int
    rows_across: bool


Arrangement = Callable[[list[list[Box]], int, int], list[tuple[int, int]]]
"""From a wafer's strips and its size across and along them, to where each stage starts across and along."""


def snake(strips: list[list[Box]], width: int, length: int) -> list[tuple[int, int]]:
    """Up one strip and down the next, so that each stage meets its successor."""
    corners, across, end = [], 0, 0
    for index, strip in enumerate(strips):
        stops = list(accumulate(box.length for box in strip))
        if index % 2:
            top = max(end, stops[-1])
            along, end = [top - stop for stop in stops], top - stops[-1]
        else:
            bottom = min(end, length - stops[-1])
            along, end = (
                [bottom + stop - box.length for box, stop in zip(strip, stops, strict=True)],
                bottom + stops[-1],
            )
        corners += [(across, start) for start in along]
        across += max(box.width for box in strip)
    return corners


def place(candidates: CandidateStages, layout: Layout, arrange: Arrangement = snake) -> tuple[PlacedStage, ...]:
    """Every other wafer is mirrored, so that a token enters a wafer on the side by which it left the last."""
    hardware, stages = candidates.problem.hardware, []
    for wafer, group in groupby(layout, key=lambda strip: strip.wafer):
        strips = list(group)
        boxes = [[Box(slot.length, *candidates.shape(slot, strip.width)) for slot in strip.slots] for strip in strips]
        corners = iter(arrange(boxes, *sides(hardware, strips[0].vertical)))
        for strip, row in zip(strips, boxes, strict=True):
            for slot, box in zip(strip.slots, row, strict=True):
                order = 1 if strip.vertical else -1
                (x, y), (width, height) = next(corners)[::order], (box.width, box.length)[::order]
                x = hardware.width - x - width if wafer % 2 else x
                region = Region(wafer, x, y, width, height, transposed=box.rows_across == strip.vertical)
                shards = candidates.runs.merged(slot.start, slot.stop)
                stages.append(PlacedStage(title(candidates.problem.spec, shards), region, shards))
    return tuple(stages)
