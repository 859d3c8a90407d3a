"""The protocol that every partitioner meets, and the one scorer that chooses among their proposals.

A search can only estimate a transfer, whose cost depends on both stages and on where they lie. So each partitioner
proposes a few mappings, and they are scored as placed, with their real transfers.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from waferscale.mapper.lowering.builder import Builder
from waferscale.mapper.lowering.lower import transfers
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.place import place
from waferscale.mapper.partition.strips import Layout
from waferscale.mapper.problem import MappingProblem, PlacedStage
from waferscale.wafer.ir.program import Context


@dataclass(frozen=True)
class Proposal:
    """Placed stages, with the cycles of a token's way through them all, and of the slowest."""

    stages: tuple[PlacedStage, ...]
    latency: float
    bottleneck: float
    strips: tuple[CandidateStages, Layout] | None = None
    """The layout that it was placed from, if any, which the random baseline places again."""

    def score(self, problem: MappingProblem) -> tuple[float, ...]:
        """The lowest score wins. With a fixed region, the fewest stages come first."""
        cores = sum(stage.region.cores for stage in self.stages)
        tpot = max(self.latency, problem.passes * self.bottleneck)
        goal = {"latency": tpot, "cores": cores, "throughput": self.bottleneck}[problem.objective]
        return len(self.stages) if problem.region else 0, goal, self.latency, cores


class Partitioner(Protocol):
    def __call__(self, candidates: CandidateStages, wafers: int) -> Iterable[Proposal]:
        """Propose any number of mappings on at most `wafers` wafers: none, for a problem that does not suit it."""


def from_layout(candidates: CandidateStages, layout: Layout) -> Proposal:
    return from_stages(candidates, place(candidates, layout), (candidates, layout))


def from_stages(
    candidates: CandidateStages, stages: tuple[PlacedStage, ...], strips: tuple[CandidateStages, Layout] | None = None
) -> Proposal:
    if candidates.measure != "cycles":  # Among equally small mappings, fewer stages are quicker.
        return Proposal(stages, len(stages), 0, strips)
    problem, work, regions = candidates.problem, candidates.table.passes[0], [stage.region for stage in stages]
    busy = [sum(candidates.table.cycles(shard, stage.region) for shard in stage.shards) for stage in stages]
    builders = [Builder(problem, index, region.rows, region.columns, work) for index, region in enumerate(regions)]
    at, in_flight = Context(problem.hardware, work.tokens, regions), 0.0
    for index, (here, there) in enumerate(pairwise(stages)):
        for cost in (step.cost(at) for step in transfers(builders[index], builders[index + 1], here, there, at)):
            busy[index] += cost.busy_cycles
            in_flight += cost.off_wafer
    return Proposal(stages, sum(busy) + in_flight, max(busy), strips)
