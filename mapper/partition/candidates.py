"""Every stage that the mapper could make, with its least cost at each length in each width of strip.

A candidate stage is a run of clusters. Layers repeat, so a model of any depth has only a few hundred kinds of them.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.mapper.cost_model import CostTable, Grid
from waferscale.mapper.partition.coarsen import coarsen, merge
from waferscale.mapper.partition.strips import NEVER, Layout, Slot, Strip, equal_strips, sides
from waferscale.mapper.problem import MappingProblem, Shard
from waferscale.wafer.ir.memory import Ints

Floats: TypeAlias = NDArray[np.float64]
Measure = Literal["cycles", "cores"] | None
"""What a stage costs; None only asks what fits."""

LONGEST = 64
"""Clusters in a stage, the whole model aside. Joining two such stages would save one transfer in some 300 steps."""


class CandidateStages:
    """From cluster i, a stage can end at `ends[i][k]`, and is then of kind `kinds[i][k]`.

    `shortest[kind, vertical, w]` is its least length in a strip `sizes[w]` wide, and `costs[kind, strips, l]` its least
    cost when `sizes[l]` long in that choice of equal strips: infinite if it cannot fit.
    """

    def __init__(
        self, problem: MappingProblem, measure: Measure, slowest: float = np.inf, table: CostTable | None = None
    ) -> None:
        """With `slowest`, a shape on which a candidate stage takes more cycles does not fit."""
        problem = problem.partitioned
        self.problem, self.measure, self._slowest = problem, measure, slowest
        self.clusters, self.table, self.strips = coarsen(problem), table or CostTable(problem), equal_strips(problem)
        names: dict[object, int] = {}
        self.cluster_kinds = [names.setdefault(cluster.kind, len(names)) for cluster in self.clusters]
        self.sizes: Ints = np.union1d(self.table.rows, self.table.columns)
        self._equal = _Profiler(self, [(strips.vertical, strips.width) for strips in self.strips])
        self._costs: list[NDArray[np.float32]] = []
        self._shortest: list[Ints] = []
        self._grids: dict[int, Grid] = {}
        self.ends: list[Ints] = []
        self.kinds: list[Ints] = []
        self._enumerate()
        self.costs = np.array(self._costs, np.float32).reshape(-1, len(self.strips), len(self.sizes))
        self.shortest = np.array(self._shortest, np.int64).reshape(-1, 2, len(self.sizes))

    def shards(self, start: int, stop: int) -> tuple[Shard, ...]:
        return merge(self.clusters[start:stop])

    def wafers(self, layout: Layout) -> int:
        """Count the wafers that a layout takes: `NEVER` if it stops short of the last cluster."""
        return layout[-1].wafer + 1 if layout and layout[-1].slots[-1].stop == len(self.clusters) else NEVER

    def fixed(self, start: int, stop: int) -> tuple[int, int] | None:
        """The region that a candidate stage must have, if any."""
        return (
            self.problem.region
            if self.problem.region and any(cluster.layers for cluster in self.clusters[start:stop])
            else None
        )

    def grid(self, start: int, stop: int) -> Grid | None:
        """A candidate stage's cost on each shape, or None if it cannot be a stage."""
        kinds = self.kinds[start][self.ends[start] == stop]
        return self._grid_of(Slot(start, stop, int(kinds[0]), 0)) if len(kinds) else None

    def costs_in(self, strip: Strip) -> Floats:
        """[slot, l]: the least cost of each of a strip's stages when `sizes[l]` long."""
        profiler = _Profiler(self, [(strip.vertical, strip.width)])
        return np.array([profiler.costs(self._grid_of(slot), slot.start, slot.stop)[0] for slot in strip.slots])

    def shape(self, slot: Slot, strip_width: int) -> tuple[int, bool]:
        """The best width for a stage, and whether it is its rows that lie across the strip."""
        grid, rows, columns = self._grid_of(slot), self.table.rows, self.table.columns
        choices = []
        for rows_across, along, across, cells in ((True, columns, rows, grid.T), (False, rows, columns, grid)):
            for line in cells[along == slot.length]:
                costs = line[across <= strip_width] + self.along_cycles(slot.stop, rows_across) * slot.length
                choices.append((costs.min(), not rows_across, int(across[costs.argmin()])))
        _, columns_across, width = min(choices)
        return width, not columns_across

    def along_cycles(self, stop: int, rows_across: bool) -> int:
        """For each core of a stage's length: when the residual is cut along the strip, every slice travels that far."""
        return (
            0
            if rows_across or stop == len(self.clusters) or self.measure != "cycles"
            else self.problem.hardware.hop_cycles
        )

    def _enumerate(self) -> None:
        known: dict[tuple[int, int], int | None] = {}
        for start in range(len(self.clusters)):
            sums, found, before = _Sums(self.table), {}, -1
            for stop in self._stops(start):
                key = before, self.cluster_kinds[stop - 1]
                if key not in known:
                    known[key] = self._add(sums, start, stop)
                if (kind := known[key]) is None:
                    break
                found[stop] = before = kind
            one_wafer = self.problem.needed_bytes - self.problem.op_bytes[-1] <= self.problem.wafer_bytes
            if start == 0 and one_wafer and not self.problem.cuts:
                # All the layers as one stage, however many; with the head too, a tied table is stored once.
                bodies = [at + 1 for at, cluster in enumerate(self.clusters) if cluster.layers]
                for stop in sorted({bodies[-1], len(self.clusters)} - set(found)):
                    allowed = not self.problem.layers_per_stage or len(bodies) == 1
                    if allowed and (kind := self._add(_Sums(self.table), 0, stop)) is not None:
                        found[stop] = kind
            self.ends.append(np.array(list(found), np.int64))
            self.kinds.append(np.array(list(found.values()), np.int64))

    def _stops(self, start: int) -> Iterator[int]:
        groups = 0
        for stop in range(start + 1, (start + 1 if self.problem.cuts else len(self.clusters)) + 1):
            groups += bool(self.clusters[stop - 1].layers)
            if (self.problem.layers_per_stage and groups > 1) or (not self.problem.region and stop - start > LONGEST):
                return
            yield stop

    def _add(self, sums: "_Sums", start: int, stop: int) -> int | None:
        """A new kind of candidate stage, or None if no rectangle on the mesh can hold it."""
        grid = self._grid(sums, start, stop)
        shortest = self._least_lengths(grid < np.inf, self.fixed(start, stop))
        if shortest.min() == NEVER:
            return None
        self._shortest.append(shortest)
        if self.measure:
            self._costs.append(self._equal.costs(grid, start, stop).astype(np.float32))
        return len(self._shortest) - 1

    def _grid_of(self, slot: Slot) -> Grid:
        if slot.kind not in self._grids:
            self._grids[slot.kind] = self._grid(_Sums(self.table), slot.start, slot.stop)
        return self._grids[slot.kind]

    def _grid(self, sums: "_Sums", start: int, stop: int) -> Grid:
        """The cost on each shape; infinite where a core would be over its budget."""
        table = self.table
        needed, cycles = sums.total(self.shards(start, stop), self.measure == "cycles")
        if (start, stop) == (0, len(self.clusters)):
            needed = needed - table.shared_table_bytes
        fits = needed <= table.room_bytes(self.clusters[start:stop])
        if region := self.fixed(start, stop):
            fits &= table.exactly(*region)
        if self.measure != "cycles":
            return np.where(fits, table.cores, np.inf)
        cycles = cycles + table.transfer_cycles if stop < len(self.clusters) else cycles
        return np.where(fits & (cycles <= self._slowest), cycles, np.inf)

    def _least_lengths(self, fits: Grid, region: tuple[int, int] | None) -> Ints:
        rows, columns = self.table.rows, self.table.columns
        least = np.full(len(self.sizes), NEVER)
        for along, across, cells in ((rows, columns, fits.T), (columns, rows, fits)):
            places = np.searchsorted(self.sizes, across)
            least[places] = np.minimum(least[places], np.where(cells.any(axis=1), along[cells.argmax(axis=1)], NEVER))
        table = np.empty((2, len(least)), np.int64)
        for vertical in (False, True):
            width, length = sides(self.problem.hardware, vertical)
            lengths = np.minimum.accumulate(least)
            if region:
                lengths = np.where(fits.any() & (self.sizes >= region[not vertical]), region[vertical], NEVER)
            table[int(vertical)] = np.where((lengths <= length) & (self.sizes <= width), lengths, NEVER)
        return table


class _Profiler:
    """Turns a cost for each shape into the least cost for each length, in some strips given as (vertical, width)."""

    def __init__(self, candidates: CandidateStages, strips: Sequence[tuple[bool, int]]) -> None:
        self._candidates = candidates
        problem, sizes, table = candidates.problem, candidates.sizes, candidates.table
        self._too_long = sizes > np.array([[sides(problem.hardware, vertical)[1]] for vertical, _ in strips])
        region = problem.region or (0, 0)
        self._off_region = self._too_long | (sizes != np.array([[region[vertical]] for vertical, _ in strips]))
        self._ways = []
        for across, along in ((table.columns, table.rows), (table.rows, table.columns)):
            # The sides across fall into bands, one for each width of strip; a strip may use its band and those below.
            stops = np.searchsorted(across, [width for _, width in strips], side="right")
            edges = np.union1d([0], stops[stops < len(across)])
            self._ways.append((edges, np.searchsorted(edges, stops) - 1, along, np.searchsorted(sizes, along)))

    def costs(self, grid: Grid, start: int, stop: int) -> Floats:
        table = np.full(self._too_long.shape, np.inf)
        for rows_across, cells in ((False, grid.T), (True, grid)):
            edges, band, along, places = self._ways[rows_across]
            best = np.minimum.accumulate(np.minimum.reduceat(cells, edges, axis=0), axis=0)[band]
            best += self._candidates.along_cycles(stop, rows_across) * along
            table[:, places] = np.minimum(table[:, places], best)
        table[self._off_region if self._candidates.fixed(start, stop) else self._too_long] = np.inf
        return table


class _Sums:
    """Running totals over a stage that grows at its end, where only its last shard can still change."""

    def __init__(self, table: CostTable) -> None:
        self._table, self._shards, zero = table, list[Shard](), np.zeros((1, 1), np.int64)
        self._totals = [(zero, zero, zero)]
        """Resident bytes, scratch bytes and cycles, after the last shard and, if there is one, before it."""

    def total(self, shards: Sequence[Shard], timed: bool) -> tuple[Grid, Grid]:
        if self._shards and self._shards[-1] is not shards[len(self._shards) - 1]:
            del self._shards[-1], self._totals[-1]
        for shard in shards[len(self._shards) :]:
            cost, (resident, scratch, cycles) = self._table.of(shard), self._totals[-1]
            cycles = cycles + cost.cycles if timed else cycles
            latest = resident + cost.resident_bytes, np.maximum(scratch, cost.scratch_bytes), cycles
            self._totals = [self._totals[-1], latest]
            self._shards.append(shard)
        resident, scratch, cycles = self._totals[-1]
        return resident + scratch, cycles
