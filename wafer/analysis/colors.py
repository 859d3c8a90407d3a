"""How many colors, the hardware's static routes, the busiest router of a Program needs."""

from dataclasses import dataclass

from waferscale.wafer.ir.collectives import reduce_colors
from waferscale.wafer.ir.program import DistributedGemm, KVScatter, Multicast, Program, Reduce, Step, Transfer

_RING_COLORS = 3
"""A router sends, receives, and passes on one leap of its ring."""
_TRANSFER_COLORS = 2
"""One route that arrives or passes, and one that leaves."""


@dataclass(frozen=True)
class Colors:
    at_once: int
    """For the most demanding step, when routes are reprogrammed between steps."""
    static: int
    """To keep all of a stage's routes set up for good."""
    limit: int


def count_colors(program: Program) -> Colors:
    stages: list[dict[object, int]] = [{} for _ in program.stages]
    for step in program.steps:
        route, colors = _route(step)
        for stage in {step.stage, *(buffer.stage for buffer in step.writes())}:  # A transfer needs them at both ends.
            stages[stage][route] = max(colors, stages[stage].get(route, 0))
    at_once = max(max(routes.values(), default=0) for routes in stages)
    return Colors(at_once, max(sum(routes.values()) for routes in stages), program.hardware.colors)


def _route(step: Step) -> tuple[object, int]:
    if isinstance(step, Reduce):
        return (step.algorithm, step.group), reduce_colors(step.algorithm, step.group.cores)
    if isinstance(step, Multicast):
        return step.group, int(step.group.cores > 1)
    if isinstance(step, DistributedGemm):
        spreads = step.operation.source.token_sharding, step.operation.target.token_sharding
        return (step.algorithm, step.runs), _RING_COLORS * sum(spread.cores > 1 for spread in spreads if spread)
    if isinstance(step, KVScatter):
        return KVScatter, 2 * bool(step.source.token_sharding and step.source.token_sharding.cores > 1)  # One each way.
    return (Transfer, _TRANSFER_COLORS) if isinstance(step, Transfer) else (None, 0)
