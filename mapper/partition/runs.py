"""Every run of clusters that could be a stage. Layers repeat, so a model of any depth has few kinds of run."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from waferscale.mapper.cost_model import PassCosts, shared_table_bytes
from waferscale.mapper.homes import Home
from waferscale.mapper.partition.coarsen import coarsen, merge
from waferscale.mapper.problem import MappingProblem, Shard
from waferscale.mapper.shapes import Grid
from waferscale.wafer.analysis.pipeline import handover_cycles
from waferscale.wafer.ir.memory import Ints, most

LONGEST = 64
"""A stage has at most this many clusters, the whole model aside. Joining two would save a transfer in 300 steps."""
_UNEVEN = 1.25
"""A shard is taken to hold its share of its operator's bytes, or less by this factor."""
_EXACT_BYTES = 2**22
"""Sums of sizes up to this are exact in 32-bit floats, which halves the time of the search."""


@dataclass(frozen=True)
class Run:
    """The first run of its kind."""

    start: int
    stop: int
    shorter: int | None
    """This kind lacks only the last cluster. If it fits no shape, nor does this one."""
    shards: tuple[int, ...]
    """These are places in `Runs.shards`."""
    activations: frozenset[Home]
    region: tuple[int, int] | None
    """It must have this rectangle."""


class Cuts(NamedTuple):
    """From cluster i, a piece of the model can end at `ends[i][k]`, and is then a run of kind `kinds[i][k]`."""

    ends: list[Ints]
    kinds: list[Ints]

    def only(self, allowed: NDArray[np.bool_]) -> "Cuts":
        """Keep the runs whose kinds are `allowed`."""
        kept = [allowed[kinds] for kinds in self.kinds]
        return Cuts(*([each[mask] for each, mask in zip(lists, kept, strict=True)] for lists in self))


class Runs:
    """The runs in `stages` may be a stage, and those in `strips` may fill a strip. A kind is a place in `all`."""

    def __init__(self, problem: MappingProblem) -> None:
        self.problem = problem = problem.partitioned
        self.clusters = coarsen(problem)
        names: dict[object, int] = {}
        self.cluster_kinds = [names.setdefault(cluster.kind, len(names)) for cluster in self.clusters]
        self.all: list[Run] = []
        self.shards: list[Shard] = []
        """This holds one shard of each kind."""
        self.stages, self.strips = Cuts([], []), Cuts([], [])
        self._shard_kinds: dict[object, int] = {}
        self._enumerate()
        self.is_stage = np.isin(np.arange(len(self.all)), np.concatenate(self.stages.kinds))
        self._counts = np.array([np.bincount(run.shards, minlength=len(self.shards)) for run in self.all], np.float32)
        self.passes_on = np.array([run.stop < len(self.clusters) for run in self.all])
        """These kinds end in a transfer."""
        self._receives = np.array([run.start > 0 for run in self.all], np.float32)

    @cached_property
    def _leaving_bytes(self) -> Ints:
        after = (self.clusters[run.stop - 1].shards[-1].index + 1 for run in self.all)
        return np.array([sum(self.problem.live[index].values()) for index in after])

    def merged(self, start: int, stop: int) -> tuple[Shard, ...]:
        return merge(self.clusters[start:stop])

    def cycles(self, costs: PassCosts, kinds: Sequence[int]) -> Grid:
        """Give [..., rows, columns, kind]: the cycles of one pass, with an estimate of the transfer that leaves."""
        used = np.flatnonzero(self._counts[kinds].any(axis=0))
        terms = [*(costs.cycles(self.shards[each]) for each in used), costs.transfer_cycles]
        weights = [self._counts[kinds][:, used].T, self.passes_on[kinds]]
        if self.problem.spec.network:
            terms.append(costs.cycles_a_byte)
            weights.append(self._leaving_bytes[kinds])
        return _weighted_sums(terms, np.vstack(weights), np.float32)

    def idle_cycles(self, costs: PassCosts, kinds: Sequence[int]) -> Grid:
        """Give [..., rows, columns, kind]: an estimate of the hand-over, which a stage's period has beside `cycles`."""
        handover = handover_cycles(costs.transfer_cycles, self.problem.hardware).astype(np.float32)
        return np.asarray(handover[..., None] * self._receives[kinds])

    def spare_bytes(self, passes: Sequence[PassCosts], kinds: Sequence[int]) -> Grid:
        """Give [..., rows, columns, kind]: what a core has left in the fullest of these passes, which may be < 0."""
        usable, shapes = self.problem.hardware.usable_bytes, passes[0].shapes
        used = np.flatnonzero(self._counts[kinds].any(axis=0))
        terms = [-np.minimum(passes[0].resident_bytes(self.shards[each]), 2 * usable + 1) for each in used]
        weights = list(self._counts[kinds][:, used].T)
        runs = [self.all[kind] for kind in kinds]
        groups = [(frozenset(run.shards), run.activations, run.region) for run in runs]
        for group in dict.fromkeys(groups):
            shards, activations, region = group
            needs = (costs.buffer_bytes([self.shards[at] for at in shards], activations) for costs in passes)
            room = usable - reduce(most, needs)
            terms.append(np.where(shapes.exactly(*region) if region else shapes.on_mesh, room, -2 * usable))
            weights.append(np.array([each == group for each in groups]))
        if any(whole := [(run.start, run.stop) == (0, len(self.clusters)) for run in runs]):
            terms.append(np.minimum(shared_table_bytes(passes[0]), usable))
            weights.append(np.array(whole))
        return _weighted_sums(terms, np.array(weights), np.float32 if usable <= _EXACT_BYTES else np.float64)

    def _enumerate(self) -> None:
        problem, count = self.problem, len(self.clusters)
        held = list(accumulate((sum(map(self._bytes, each.shards)) for each in self.clusters), initial=0.0))
        begins = [bool(each.layers) and each.layers != before.layers for before, each in pairwise(self.clusters)]
        bodies_before = list(accumulate([bool(self.clusters[0].layers), *begins], initial=0))
        known: dict[tuple[int | None, int], int] = {}
        sequences: dict[tuple[int, ...], list[int]] = {}
        for start in range(count):
            last_stage, last = self._last_stops(start, held, bodies_before)
            if (sequence := tuple(self.cluster_kinds[start:last])) not in sequences:
                shards: list[Shard] = []
                kind, merged, sequences[sequence] = None, start, []
                for stop, cluster in enumerate(sequence, start + 1):
                    if (key := (kind, cluster)) not in known:
                        known[key], merged = self._add(start, stop, kind, shards, merged), stop
                    sequences[sequence].append(kind := known[key])
            found, whole = dict(enumerate(sequences[sequence], start + 1)), set[int]()
            if start == 0 and not problem.cuts and problem.needed_bytes - problem.op_bytes[-1] <= problem.wafer_bytes:
                # All the layers as one stage, however many; with the head too, a tied table is stored once.
                bodies = [at + 1 for at, cluster in enumerate(self.clusters) if cluster.layers]
                if not problem.layers_per_stage or len(bodies) == 1:
                    for stop in sorted((whole := {bodies[-1], count}) - set(found)):
                        found[stop] = self._add(0, stop, None, [], 0)
            stages = {stop: kind for stop, kind in found.items() if stop <= last_stage or stop in whole}
            for cuts, runs in ((self.stages, stages), (self.strips, found)):
                cuts.ends.append(np.array(list(runs), np.int64))
                cuts.kinds.append(np.array(list(runs.values()), np.int64))

    def _bytes(self, shard: Shard) -> float:
        outer, inner = shard.op.shard_axes()
        return self.problem.op_bytes[shard.index] * len(shard.outer) * len(shard.inner) / (outer * inner)

    def _last_stops(self, start: int, held: Sequence[float], bodies_before: Sequence[int]) -> tuple[int, int]:
        """Find where the longest stage from `start` ends, and the longest strip, which may hold several fixed stages.

        `bodies_before` counts the clusters that begin a layer.
        """
        problem = self.problem

        def bodies(stop: int) -> int:
            return bodies_before[stop] - bodies_before[start + 1] + bool(self.clusters[start].layers)

        def too_large(stop: int) -> bool:
            cores = problem.region[0] * problem.region[1] if problem.region and bodies(stop) else problem.hardware.cores
            return held[stop] - held[start] > _UNEVEN * cores * problem.hardware.usable_bytes

        last = start + 1 if problem.cuts else len(self.clusters) if problem.region else start + LONGEST
        stops = range(start + 2, min(last, len(self.clusters)) + 1)
        stops = stops[: bisect_left(stops, True, key=too_large)]
        in_stage = bisect_left(stops, 2, key=bodies) if problem.layers_per_stage else len(stops)
        return start + 1 + in_stage, start + 1 + (in_stage if problem.region else len(stops))

    def _add(self, start: int, stop: int, shorter: int | None, shards: list[Shard], merged: int) -> int:
        """Record a new kind of run. `shards` are those up to cluster `merged`, and are extended in place."""
        clusters = self.clusters[merged:stop]
        shards[-1:] = merge([replace(clusters[0], shards=tuple(shards[-1:])), *clusters])
        if shorter is None:
            closed, activations, fixed = tuple[int, ...](), frozenset[Home](), False
        else:
            before, clusters = self.all[shorter], clusters[-1:]
            closed, activations, fixed = before.shards[:-1], before.activations, bool(before.region)
        places = (*closed, *map(self._place, shards[len(closed) :]))
        activations = activations.union(*(cluster.activations for cluster in clusters))
        region = self.problem.region if fixed or any(cluster.layers for cluster in clusters) else None
        self.all.append(Run(start, stop, shorter, places, activations, region))
        return len(self.all) - 1

    def _place(self, shard: Shard) -> int:
        place = self._shard_kinds.setdefault(shard.kind, len(self.shards))
        if place == len(self.shards):
            self.shards.append(shard)
        return place


def _weighted_sums(terms: Sequence[Grid], weights: Grid, dtype: type) -> Grid:
    """Add up grids with a column of `weights` for each kind of run.

    It takes a matmul for each row of the grids. One large matmul would start BLAS's threads, which cost more than it.
    """
    shape = np.broadcast_shapes(*map(np.shape, terms))
    stacked: Grid = np.empty((len(terms), *shape), dtype)
    for place, term in zip(stacked, terms, strict=True):
        place[...] = term
    return np.asarray(np.moveaxis(stacked, 0, -1) @ weights.astype(dtype))
