"""Every stage that the mapper could make, with its least cost at each length in each width of strip."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from waferscale.mapper.cost_model import PassCosts
from waferscale.mapper.partition.beam import Floats, shortest_paths
from waferscale.mapper.partition.relaxation import Forecast
from waferscale.mapper.partition.runs import Runs
from waferscale.mapper.partition.strips import NEVER, Layout, Slot, Strip, equal_strips, sides
from waferscale.mapper.shapes import Grid
from waferscale.wafer.ir.cost import link_latency_cycles
from waferscale.wafer.ir.memory import Ints, union

_AT_ONCE = 32
"""This many kinds of stage are priced together, which keeps their grids in the processor's cache."""
ROUNDING = 1 + 1e-5
"""Sums of the same 32-bit floats in another order differ by less than this factor."""


@dataclass(frozen=True)
class Term:
    """A pass's cycles in a stage count this often towards the stage's cost, and its period towards the load."""

    costs: PassCosts
    cost: float = 1.0
    load: float = 1.0


class CandidateStages:
    """The runs that fit some shape are the candidate stages, which `cuts` lists.

    A stage has a cost, which adds up along the pipeline, and a load, of which the largest counts. Both are sums of
    `terms`, or without any they are its cores. It keeps room for all the `passes`, and its load is at most `slowest`.
    `shortest[kind, vertical, w]` is its least length in a strip `sizes[w]` wide. The `request` objective has a
    `forecast`, which says what the two measures mean for it.
    """

    def __init__(
        self,
        runs: Runs,
        passes: Sequence[PassCosts],
        terms: Sequence[Term] = (),
        slowest: float = np.inf,
        forecast: Forecast | None = None,
    ) -> None:
        self.runs, self.passes, self.terms, self.slowest, self.forecast = runs, passes, terms, slowest, forecast
        self.problem, self.clusters, self.shapes = runs.problem, runs.clusters, passes[0].shapes
        self.queues = bool(terms) and (self.problem.objective != "latency" or self.problem.passes > 1)
        """Unless passes queue for a stage, its load does not matter, and is taken to be its cost."""
        self.strips = equal_strips(self.problem)
        self.sizes: Ints = union(self.shapes.rows, self.shapes.columns)
        self.shortest = np.full((len(runs.all), 2, len(self.sizes)), NEVER)
        self._fits: list[tuple[list[int], Grid]] = []
        self._grids: dict[int, tuple[Grid, Grid]] = {}
        self._shapes: dict[object, tuple[int, bool]] = {}
        possible = runs.is_stage.copy()
        waiting = sorted(np.flatnonzero(possible).tolist(), key=lambda kind: runs.all[kind].stop - runs.all[kind].start)
        while waiting:
            kinds, waiting = waiting[:_AT_ONCE], waiting[_AT_ONCE:]
            possible[kinds] = self._add(kinds)
            for kind in waiting:
                possible[kind] = (shorter := runs.all[kind].shorter) is None or possible[shorter]
            waiting = [kind for kind in waiting if possible[kind]]
        self.cuts = runs.stages.only(possible)

    @cached_property
    def profiles(self) -> tuple[Floats, Floats]:
        """The least costs and the least loads [kind, strips, l], when `sizes[l]` long in a choice of equal strips."""
        strips = [(each.vertical, each.width) for each in self.strips]
        costs = np.full((len(self.shortest), len(strips), len(self.sizes)), np.inf, np.float32)
        loads = costs.copy() if self.queues else costs
        for kinds, fits in self._fits:
            cost, load = self._measured(kinds, fits)
            costs[kinds] = self._profile(kinds, (cost, cost), strips, sum(term.cost for term in self.terms))
            if loads is not costs:
                loads[kinds] = self._profile(kinds, (load, load), strips, sum(term.load for term in self.terms))
        return costs, loads

    def flight(self, wafers: int) -> float:
        """Give what each wafer in use adds to the cost."""
        return link_latency_cycles(self.problem.hardware) if self.terms and wafers > 1 else 0.0

    @cached_property
    def least_cost(self) -> float:
        """The cost of the best stages when each may have any shape, as on endless wafers."""
        return float(shortest_paths(self.cuts, self.profiles[0].min(axis=(1, 2))[:, None])[0, 0])

    def in_any_strip(self, slowest: float) -> Iterator[tuple[list[int], Floats]]:
        """Yield some kinds at a time, with their least costs [kind, w, l] at `sizes[l]` long and `sizes[w]` wide."""
        rows, columns = self.sizes.searchsorted(self.shapes.rows), self.sizes.searchsorted(self.shapes.columns)
        for kinds, fits in self._fits:
            cost, load = self._measured(kinds, fits)
            along, across = (self._within(kinds, cost, load, rows_across, slowest) for rows_across in (False, True))
            hops = self.shapes.rows[:, None, None] * self._hops(kinds, False) * sum(term.cost for term in self.terms)
            table = np.full((len(self.sizes), len(self.sizes), len(kinds)), np.inf, np.float32)
            table[columns[None, :], rows[:, None]] = along + hops.astype(np.float32)
            table[rows[:, None], columns] = np.minimum(table[rows[:, None], columns], across)
            for narrower, wider in pairwise(table):
                np.minimum(narrower, wider, out=wider)
            yield kinds, np.ascontiguousarray(table.transpose(2, 0, 1))

    def wafers(self, layout: Layout) -> int:
        """Count the wafers that a layout takes: `NEVER` if it stops short of the last cluster."""
        return layout[-1].wafer + 1 if layout and layout[-1].slots[-1].stop == len(self.clusters) else NEVER

    def costs_in(self, strip: Strip, kind: int, slowest: float) -> Floats:
        """Give a stage's least cost at each of `sizes` long, among the shapes whose load is at most `slowest`."""
        ways = [self._allowed(kind, rows_across, slowest)[..., None] for rows_across in (False, True)]
        weight = sum(term.cost for term in self.terms)
        return np.asarray(self._profile([kind], ways, [(strip.vertical, strip.width)], weight)[0, 0])

    def shape(self, slot: Slot, strip_width: int) -> tuple[int, bool]:
        """Choose the best width for a stage, and whether it is its rows that lie across the strip."""
        if (key := (slot.kind, slot.length, slot.slowest, strip_width)) not in self._shapes:
            rows, columns, choices = self.shapes.rows, self.shapes.columns, []
            for rows_across, along, across in ((True, columns, rows), (False, rows, columns)):
                grid = self._allowed(slot.kind, rows_across, slot.slowest)
                hops = self._hops([slot.kind], rows_across)[0] * slot.length
                for line in (grid.T if rows_across else grid)[along == slot.length]:
                    costs = line[across <= strip_width] + hops * sum(term.cost for term in self.terms)
                    choices.append((costs.min(), not rows_across, int(across[costs.argmin()])))
            _, columns_across, width = min(choices)
            self._shapes[key] = width, not columns_across
        return self._shapes[key]

    def grids(self, kind: int) -> tuple[Grid, Grid]:
        """Give a stage's cost and load on each shape. They are infinite where it does not fit."""
        if kind not in self._grids:
            fits = next(fits[..., kinds.index(kind), None] for kinds, fits in self._fits if kind in kinds)
            cost, load = self._measured([kind], fits)
            self._grids[kind] = cost[..., 0], load[..., 0]
        return self._grids[kind]

    def _hops(self, kinds: list[int], rows_across: bool) -> Floats:
        """Give the cycles for each core of length: when the residual is cut along the strip, it travels that far."""
        hop = 0 if rows_across else self.problem.hardware.hop_cycles
        return np.asarray(self.runs.passes_on[kinds] * hop, np.float32)

    def _allowed(self, kind: int, rows_across: bool, slowest: float) -> Grid:
        cost, load = self.grids(kind)
        return self._within([kind], cost[..., None], load[..., None], rows_across, slowest)[..., 0]

    def _within(self, kinds: list[int], cost: Grid, load: Grid, rows_across: bool, slowest: float) -> Grid:
        """Make the costs [rows, columns, kind] infinite where the load is over `slowest`."""
        if slowest == np.inf:
            return cost
        hops = self._hops(kinds, rows_across) * self.shapes.rows[:, None, None]
        return np.where(load + hops * sum(term.load for term in self.terms) <= slowest * ROUNDING, cost, np.inf)

    def _add(self, kinds: list[int]) -> NDArray[np.bool_]:
        """Find where these kinds of stage fit, and say which of them do anywhere."""
        fits = self.runs.spare_bytes(self.passes, kinds) >= 0
        if self.slowest < np.inf:
            fits &= self._load(kinds, [self.runs.cycles(term.costs, kinds) for term in self.terms]) <= self.slowest
        rows, columns = self.shapes.rows, self.shapes.columns
        least = np.full((len(self.sizes), len(kinds)), NEVER)
        for axis, along, across in ((0, rows, columns), (1, columns, rows)):
            countdown = np.arange(len(along), 0, -1, dtype=np.uint16).reshape(-1, *[1] * (2 - axis))
            first = np.append(along, NEVER)[len(along) - (fits * countdown).max(axis=axis)]
            places = self.sizes.searchsorted(across)
            least[places] = np.minimum(least[places], first)
        lengths, fixed = np.minimum.accumulate(least).T, self._fixed(kinds)
        for vertical in (False, True):
            width, length = sides(self.problem.hardware, vertical)
            if region := self.problem.region:
                exact = (least.min(axis=0)[:, None] < NEVER) & (self.sizes >= region[not vertical])
                lengths[fixed] = np.where(exact, region[vertical], NEVER)[fixed]
            self.shortest[kinds, int(vertical)] = np.where((lengths <= length) & (self.sizes <= width), lengths, NEVER)
        possible = self.shortest[kinds].min(axis=(1, 2)) < NEVER
        if possible.any():
            self._fits.append((np.compress(possible, kinds).tolist(), fits if possible.all() else fits[..., possible]))
        return np.asarray(possible)

    def _fixed(self, kinds: list[int]) -> NDArray[np.bool_]:
        return np.array([self.runs.all[kind].region is not None for kind in kinds])

    def _measured(self, kinds: list[int], fits: Grid) -> tuple[Grid, Grid]:
        """Give [rows, columns, kind] of the costs and of the loads."""
        with np.errstate(divide="ignore"):
            penalty = np.reciprocal(fits, dtype=np.float32)  # It is infinite where they do not fit, without a branch.
        if not self.terms:
            return (penalty * self.shapes.cores[..., None].astype(np.float32),) * 2
        cycles = [self.runs.cycles(term.costs, kinds) for term in self.terms]
        if not self.queues:
            return (np.multiply(cycles[0], penalty, out=penalty),) * 2
        cost = sum(term.cost * each for term, each in zip(self.terms, cycles, strict=True))
        return cost * penalty, self._load(kinds, cycles) * penalty

    def _load(self, kinds: list[int], cycles: Sequence[Grid]) -> Grid:
        idle = (self.runs.idle_cycles(term.costs, kinds) if self.queues else 0 for term in self.terms)
        return np.asarray(sum(term.load * (a + b) for term, a, b in zip(self.terms, cycles, idle, strict=True)))

    def _profile(
        self, kinds: list[int], ways: Sequence[Grid], strips: Sequence[tuple[bool, int]], weight: float
    ) -> Floats:
        """Reduce the grids for columns and for rows across to [kind, strips, l]. Strips are (vertical, width)."""
        table = np.full((len(strips), len(self.sizes), len(kinds)), np.inf, np.float32)
        rows, columns = self.shapes.rows, self.shapes.columns
        for rows_across, cells, across, along in (
            (False, ways[0].swapaxes(0, 1), columns, rows),
            (True, ways[1], rows, columns),
        ):
            places, best, done = self.sizes.searchsorted(along), np.full(cells.shape[1:], np.inf, np.float32), 0
            hops = np.outer(along, weight * self._hops(kinds, rows_across)).astype(np.float32)
            # A strip may use every side across that a narrower one may, and a few more.
            for at in sorted(range(len(strips)), key=lambda at: strips[at][1]):
                if (stop := int(across.searchsorted(strips[at][1], side="right"))) > done:
                    best, done = np.minimum(best, cells[done:stop].min(axis=0)), stop
                table[at, places] = np.minimum(table[at, places], best + hops)
        verticals = [vertical for vertical, _ in strips]
        table[self.sizes > np.array([[sides(self.problem.hardware, each)[1]] for each in verticals])] = np.inf
        if region := self.problem.region:
            table[(self.sizes != np.array([[region[each]] for each in verticals]))[..., None] & self._fixed(kinds)] = (
                np.inf
            )
        return table.transpose(2, 0, 1)
