"""A quick estimate of the best request time, which chooses the batching to map for and screens deployments.

It drops the geometry: stages have any of a coarse grid of shapes, and only their total area is limited. A Lagrangian
relaxation of that limit leaves a shortest path over the cuts, which is solved for many multipliers and many limits on
a stage's load at once. One solution therefore answers for every count of wafers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from waferscale.mapper.batching import Batching, mean_span
from waferscale.mapper.cost_model import PassCosts, promised_passes
from waferscale.mapper.partition.runs import Runs
from waferscale.mapper.shapes import Grid, Shapes
from waferscale.wafer.ir.cost import link_latency_cycles
from waferscale.wafer.ir.memory import Size, cdiv

_MICROBATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
_CHUNKS = {
    "broadcast": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "meshgemm": (8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096),
}
_FIRST_CHUNK = {"broadcast": 8, "meshgemm": 192}
_MULTIPLIERS = np.array([0, *3.0 ** np.arange(-4, 2)])
"""Lagrange multipliers on area, in units of the least cost over the least area."""
_LEVELS = 1.12 ** np.arange(44)
"""Limits on a stage's load, in units of the least. The last stands for no limit."""
_BETWEEN = 4
"""The results are interpolated to this many points between two levels."""
_PROBED, _NUDGE = np.array([2, 5]), 0.02
"""At these multipliers, prefill is found by a finite difference: it is made to weigh this part of the cost more."""
_NEAREST_PROBE = abs(np.arange(len(_MULTIPLIERS))[:, None] - _PROBED).argmin(axis=1)


@dataclass(frozen=True)
class Aim:
    """How a batching turns a stage's cycles for a decode pass and for a chunk into a share of a request's time.

    Per output token, a stage adds its cost, decode + chunk / output, to the latency. It is busy for its load,
    passes x decode + prompts x chunk.
    """

    batching: Batching
    passes: float
    chunks: int
    users: int
    output: int

    @property
    def prompts(self) -> float:
        return self.users * self.chunks / self.output

    def token_cycles(self, cost: Size, load: Size, ratio: Size) -> Size:
        """Give the request's time per output token from the total cost and the largest load.

        `ratio` is that of a chunk's cycles to a decode pass's, which tells the part of each that is prefill.
        """
        chunk, all_stages = self._chunk_cycles(cost, load, ratio)
        unqueued = cost + max(self.chunks - 1, 0) * chunk / self.output
        return np.maximum(unqueued, load + np.maximum(all_stages - chunk, 0) / self.output)

    def prompt_cycles(self, cost: float, load: float, ratio: float) -> float:
        chunk, all_stages = self._chunk_cycles(cost, load, ratio)
        return float(all_stages + max(self.chunks - 1, 0) * chunk)

    def _chunk_cycles(self, cost: Size, load: Size, ratio: Size) -> tuple[Size, Size]:
        """Give a chunk's cycles in the slowest stage, and through them all."""
        return load * ratio / (self.passes + self.prompts * ratio), cost * ratio / (1 + ratio / self.output)


@dataclass(frozen=True)
class Forecast:
    """The relaxation's best for one batching on some area."""

    aim: Aim
    token_cycles: float
    load: float
    ratio: float
    prompt_cycles: float = np.inf


class _Ladder(NamedTuple):
    """Each array is [size, rows, columns, kind], for the sizes of a decode pass or of a chunk."""

    fits: Grid
    cycles: Grid
    periods: Grid


class _Solution(NamedTuple):
    """The last axis of each array is the limit on a stage's load."""

    aim: Aim
    loads: Grid
    area: Grid
    multipliers: Grid
    values: Grid
    """For each multiplier, this is the least of cost + multiplier x area."""
    ratios: Grid
    """For each probed multiplier, this is the ratio of a chunk's cycles to a decode pass's."""


class Relaxation:
    def __init__(self, runs: Runs) -> None:
        problem, lengths = runs.problem, runs.problem.lengths
        assert lengths
        self.problem = problem
        self._runs, self._lengths, self._shapes = runs, lengths, Shapes(problem, coarse=True)
        self._kinds = [
            kind
            for kind, run in enumerate(runs.all)
            if runs.is_stage[kind] and (_tried(run.stop - run.start) or run.shorter is None)
        ]
        numbers = np.full(len(runs.all), -1)
        numbers[self._kinds] = range(len(self._kinds))
        self._edges = [
            (ends[numbers[kinds] >= 0], numbers[kinds][numbers[kinds] >= 0])
            for ends, kinds in zip(*runs.stages, strict=True)
        ]
        self._sizes = _MICROBATCHES[:1] if problem.service else _MICROBATCHES
        self._microbatches = self._sizes[: np.searchsorted(self._sizes, problem.batch) + 1]
        forced = problem.product if problem.can_shard_tokens else "broadcast"
        tokens = max(lengths.prefilled, 1)
        self._chunks = {
            product: tuple(
                sorted({cdiv(tokens, cdiv(tokens, size)) for size in _CHUNKS.get(product, _CHUNKS["meshgemm"])})
            )
            for product in ([forced] if forced else _CHUNKS)
        }
        if problem.service and "broadcast" in self._chunks:
            self._chunks["broadcast"] = (1,)
        self._promised = promised_passes(problem, self._shapes)
        self._routed = any(op.weights_read(1) < 1 for op in problem.spec.ops)
        self._ladders: dict[str | None, _Ladder] = {}
        self._solved: dict[tuple[int, str, int], _Solution | None] = {}

    def forecasts(self, cores: float) -> list[Forecast]:
        """Search the batchings by coordinate descent, and list those that were tried and fit, the best first."""
        tried: dict[tuple[int, str, int], Forecast | None] = {}

        def cycles(at: tuple[int, str, int]) -> float:
            if at not in tried:
                tried[at] = self._forecast(*at, cores)
            return found.token_cycles if (found := tried[at]) else np.inf

        def neighbours(size: int, product: str, chunk: int) -> Iterator[tuple[int, str, int]]:
            # Experts that are split over stages make small microbatches a local optimum, so those take a leap too.
            sizes = (size - 1, size + 1, *([size + 4] if self._routed else []))
            yield from ((each, product, chunk) for each in sizes if 0 <= each < len(self._microbatches))
            chunks = (each for each in (chunk - 1, chunk + 1) if 0 <= each < len(self._chunks[product]))
            yield from ((size, product, each) for each in chunks)

        crowd = self.problem.batch / len(self._runs.clusters)
        size = min(int(np.searchsorted(self._microbatches, crowd)), len(self._microbatches) - 1)
        for product, chunks in reversed(self._chunks.items()):
            first = int(np.searchsorted(chunks, _FIRST_CHUNK.get(product, _FIRST_CHUNK["meshgemm"])))
            at = size, product, min(first, len(chunks) - 1)
            while cycles(at) == np.inf and (at[0] or at[2]):
                at = at[0] // 2, product, at[2] // 2
            while cycles(better := min(neighbours(*at), key=cycles, default=at)) < cycles(at):
                at = better
            size = at[0] if cycles(at) < np.inf else size
        return sorted(filter(None, tried.values()), key=lambda each: each.token_cycles)

    def aim(self, batching: Batching) -> Aim:
        users, lengths = self.problem.batch, self._lengths
        return Aim(
            batching, users / batching.microbatch, cdiv(lengths.prefilled, batching.chunk), users, lengths.output
        )

    def _forecast(self, size: int, product: str, chunk: int, cores: float) -> Forecast | None:
        if (key := (size, product, chunk)) not in self._solved:
            self._solved[key] = self._solve(*key)
        if not (solved := self._solved[key]) or solved.area[-1] > cores:
            return None
        aim, loads, first = solved.aim, solved.loads, int((solved.area > cores).sum())
        bounds = solved.values - solved.multipliers[:, None] * cores
        costs, ratios = bounds.max(axis=0), solved.ratios[_NEAREST_PROBE[bounds.argmax(axis=0)], np.arange(len(loads))]
        cycles = aim.token_cycles(costs, loads, ratios)
        at = first + int(cycles[first:].argmin())
        load, ratio = float(loads[at]), float(ratios[at])
        prompt = aim.prompt_cycles(costs[at], load, ratio)
        return Forecast(aim, float(cycles[at]), np.inf if at == len(loads) - 1 else load, ratio, prompt)

    def _ladder(self, product: str | None) -> _Ladder:
        if product not in self._ladders:
            self._ladders[product] = self._price(product)
        return self._ladders[product]

    def _price(self, product: str | None) -> _Ladder:
        problem, lengths, runs = self.problem, self._lengths, self._runs
        sizes = self._chunks[product] if product else self._sizes
        spans = (max(lengths.prompt - 1, 1), mean_span(lengths)) if product else (problem.context, lengths.mean_context)
        largest, typical = (PassCosts(problem, self._shapes, sizes, span, product) for span in spans)
        fits, cycles = runs.spare_bytes([*self._promised, largest], self._kinds) >= 0, runs.cycles(typical, self._kinds)
        return _Ladder(fits, cycles, cycles + runs.idle_cycles(typical, self._kinds))

    def _solve(self, size: int, product: str, chunk: int) -> _Solution | None:
        problem, steps, chunks = self.problem, self._ladder(None), self._ladder(product)
        aim = self.aim(Batching(min(_MICROBATCHES[size], problem.batch), self._chunks[product][chunk], product))
        fitting = np.flatnonzero(steps.fits[size] & chunks.fits[chunk])
        if not len(fitting):
            return None
        shape, kind = np.divmod(fitting, len(self._kinds))
        prefill = chunks.cycles[chunk].take(fitting) * (aim.chunks > 0)
        cost = steps.cycles[size].take(fitting) + prefill / aim.output
        load = aim.passes * steps.periods[size].take(fitting) + aim.prompts * chunks.periods[chunk].take(fitting)
        cores = self._shapes.cores.take(shape).astype(np.float32)
        cost += cores * (link_latency_cycles(problem.hardware) / problem.hardware.cores)  # A flight for each wafer.

        cheapest, lightest = np.full((2, len(self._kinds)), np.inf, np.float32)
        np.minimum.at(cheapest, kind, cost)
        np.minimum.at(lightest, kind, load)
        singles = [kinds[0] for _, kinds in self._edges]
        least_cost, least_load = float(cheapest[singles].sum()), float(lightest[singles].max()) * 1.0001
        if least_cost == np.inf:
            return None
        least_area = problem.needed_bytes / problem.hardware.usable_bytes
        level = np.clip(np.ceil(np.log(load / least_load) / np.log(_LEVELS[1])), 0, len(_LEVELS) - 1).astype(np.int64)

        multipliers = (_MULTIPLIERS * least_cost / least_area).astype(np.float32)
        nudge = _NUDGE * float(cost.sum() / max(prefill.sum(), 1))
        measures = [cores, *(cost + each * cores for each in multipliers)]
        measures += [measures[1 + each] + np.float32(nudge) * prefill for each in _PROBED]
        best = np.full((len(measures), len(self._kinds) * len(_LEVELS)), np.inf, np.float32)
        places = kind * len(_LEVELS) + level
        for row, measure in zip(best, measures, strict=True):
            np.minimum.at(row, places, measure)
        stages = np.minimum.accumulate(best.reshape(-1, len(self._kinds), len(_LEVELS)), axis=2).swapaxes(0, 1).copy()
        rest = np.zeros((len(self._edges) + 1, *stages.shape[1:]), np.float32)
        for start, (ends, kinds) in reversed(list(enumerate(self._edges))):
            paths = stages.take(kinds, axis=0)
            paths += rest.take(ends, axis=0)
            np.minimum.reduce(paths, out=rest[start])

        if not (solved := rest[0, 0] < np.inf).any():
            return None
        table = _interpolated(np.vstack([_LEVELS * least_load, rest[0]])[:, solved])
        loads, area, values, nudged = table[0], table[1], table[2 : -len(_PROBED)], table[-len(_PROBED) :]
        chunked = np.maximum(nudged - values[_PROBED], 0) / nudge
        costs = np.maximum(values[_PROBED] - multipliers[_PROBED, None] * area, values[0])
        return _Solution(aim, loads, area, multipliers, values, chunked / np.maximum(costs - chunked / aim.output, 1))


def _tried(clusters: int) -> bool:
    """Long stages that differ by a cluster are much alike, so few of them are tried."""
    return clusters <= 6 or clusters in (8, 10, 12, 16, 24, 32, 48, 64)


def _interpolated(table: Grid) -> Grid:
    between = table[:, :-1, None] + np.diff(table)[..., None] * (np.arange(_BETWEEN) / _BETWEEN)
    return np.hstack([between.reshape(len(table), -1), table[:, -1:]])
