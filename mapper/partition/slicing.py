"""Slicing floorplans, for small graphs on small meshes, where strips would waste too large a part of the cores.

A run of clusters takes a rectangle as one stage, or the rectangle is cut in two and each side takes part of the run.
Dynamic programming over runs and rectangles finds the best such plan exactly. A token comes back to the embedding, so
on a single wafer a run may go on past the last cluster, at the first.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from waferscale.mapper.partition.beam import Floats
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.scoring import Proposal, from_stages
from waferscale.mapper.problem import PlacedStage, title
from waferscale.wafer.ir.program import Region

_MOST_CLUSTERS, _LONGEST_SIDE = 20, 16
_SLACKS = (1, 1.15, 1.4)
"""For a request's time, a stage is held to these multiples of the least load."""


def propose(candidates: CandidateStages, wafers: int) -> list[Proposal]:
    """Find the least total and, where users queue, the least total among the plans with the least bottleneck."""
    problem, slicers = candidates.problem, []
    large = (
        len(candidates.clusters) > _MOST_CLUSTERS
        or max(problem.hardware.width, problem.hardware.height) > _LONGEST_SIDE
    )
    if large or problem.region or problem.strategy == "random":
        return []
    if problem.objective != "throughput":
        slicers.append(_Slicer(candidates, np.add))
    if problem.objective in ("throughput", "request") or (problem.objective == "latency" and problem.batch > 1):
        least = _Slicer(candidates, np.maximum).plan(wafers)[0]
        slacks = _SLACKS if problem.objective == "request" else (1,)
        slicers += [_Slicer(candidates, np.add, slowest=slack * least) for slack in slacks]
    return [from_stages(candidates, stages) for slicer in slicers if (stages := slicer.stages(wafers))]


class _Slicer:
    """`combine` either adds up the stages' costs, or takes the maximum of their loads."""

    def __init__(self, candidates: CandidateStages, combine: np.ufunc, slowest: float = np.inf) -> None:
        self._candidates, self._combine, self._slowest = candidates, combine, slowest
        self._width, self._height = candidates.problem.hardware.width, candidates.problem.hardware.height
        self._tables = cache(self._best)
        self._spread = cache(self._over_wafers)

    def plan(self, wafers: int) -> tuple[float, list[tuple[int, int]]]:
        """The least cost, and the run of clusters on each wafer."""
        count = len(self._candidates.clusters)
        if wafers == 1:
            start = min(range(count), key=lambda start: self._table(start, start + count)[-1, -1])
            return self._table(start, start + count)[-1, -1], [(start, start + count)]
        return self._spread(0, min(wafers, count))

    def stages(self, wafers: int) -> tuple[PlacedStage, ...]:
        """Place the best plan's stages; there are none if no plan fits."""
        cost, runs = self.plan(wafers)
        rooms = (Region(wafer, 0, 0, self._width, self._height) for wafer in range(len(runs)))
        stages = [
            stage for run, room in zip(runs, rooms, strict=True) if cost < np.inf for stage in self._trace(*run, room)
        ]
        return tuple(stage for _, stage in sorted(stages, key=lambda pair: pair[0]))

    def _over_wafers(self, start: int, wafers: int) -> tuple[float, list[tuple[int, int]]]:
        count = len(self._candidates.clusters)
        if start == count or not wafers:
            return 0.0 if start == count else np.inf, []
        plans = [
            (self._combine(self._table(start, stop)[-1, -1], cost), [(start, stop), *runs])
            for stop in range(count, start, -1)
            for cost, runs in [self._spread(stop, wafers - 1)]
        ]
        return min(plans, key=lambda plan: plan[0])

    def _table(self, start: int, stop: int) -> Floats:
        """[width, height]: the least cost of a run within that rectangle."""
        return self._tables(*self._wrapped(start, stop))

    def _wrapped(self, start: int, stop: int) -> tuple[int, int]:
        first = start % len(self._candidates.clusters)
        return first, first + stop - start

    def _alone(self, start: int, stop: int) -> Floats:
        """[transposed, width, height]: as one stage of exactly that size."""
        costs = np.full((2, self._width + 1, self._height + 1), np.inf)
        candidates = self._candidates
        for kind in candidates.cuts.kinds[start][candidates.cuts.ends[start] == stop]:
            cost, load = candidates.grids(int(kind))
            grid = load if self._combine is np.maximum else np.where(load <= self._slowest, cost, np.inf)
            costs[:, 1:, 1:] = grid[: self._height, : self._width].T, grid[: self._width, : self._height]
        return costs

    def _best(self, start: int, stop: int) -> Floats:
        best = np.minimum.accumulate(np.minimum.accumulate(self._alone(start, stop).min(axis=0)), axis=1)
        for middle in range(start + 1, stop):
            first, second = self._table(start, middle), self._table(middle, stop)
            if first[-1, -1] < np.inf and second[-1, -1] < np.inf:
                side_by_side, stacked = self._joined(first, second), self._joined(first.T, second.T)
                best = np.minimum(best, np.minimum(side_by_side.min(axis=0), stacked.min(axis=0).T))
        return np.asarray(best)

    def _joined(self, first: Floats, second: Floats) -> Floats:
        """[the first one's width, both widths, height]. A width of 0 holds nothing, and costs infinity."""
        widths = np.arange(len(first))
        return np.asarray(self._combine(first[:, None], second[np.maximum(widths - widths[:, None], 0)]))

    def _trace(self, start: int, stop: int, room: Region) -> Iterator[tuple[int, PlacedStage]]:
        """Each stage, with its first cluster."""
        start, stop = self._wrapped(start, stop)
        wafer, x, y, width, height = room.wafer, room.x, room.y, room.width, room.height
        cost, alone = self._table(start, stop)[width, height], self._alone(start, stop)[:, : width + 1, : height + 1]
        if alone.min() == cost:
            transposed, width, height = map(int, np.unravel_index(alone.argmin(), alone.shape))
            shards = self._candidates.runs.merged(start, stop)
            region = Region(wafer, x, y, width, height, bool(transposed))
            yield start, PlacedStage(title(self._candidates.problem.spec, shards), region, shards)
            return
        for middle in range(start + 1, stop):
            first, second = self._table(start, middle), self._table(middle, stop)
            if len(cuts := np.flatnonzero(self._joined(first, second)[:, width, height] == cost)):
                cut = int(cuts[0])
                rooms = Region(wafer, x, y, cut, height), Region(wafer, x + cut, y, width - cut, height)
            elif len(cuts := np.flatnonzero(self._joined(first.T, second.T)[:, height, width] == cost)):
                cut = int(cuts[0])
                rooms = Region(wafer, x, y, width, cut), Region(wafer, x, y + cut, width, height - cut)
            else:
                continue
            yield from self._trace(start, middle, rooms[0])
            yield from self._trace(middle, stop, rooms[1])
            return
