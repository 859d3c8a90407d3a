"""How many colors, the hardware's static routes, the busiest router of a Program needs."""

from dataclasses import dataclass

from waferscale.wafer.ir.program import Program


@dataclass(frozen=True)
class Colors:
    at_once: int
    """The most demanding step needs this many, when routes are reprogrammed between steps."""
    static: int
    """This many would keep all of a stage's routes set up for good."""
    limit: int


def count_colors(program: Program) -> Colors:
    stages: list[dict[object, int]] = [{} for _ in program.stages]
    for step in program.steps:
        route, colors = step.colors()
        if not colors:
            continue
        for stage in {step.stage, *(buffer.stage for buffer in step.writes())}:  # A transfer needs them at both ends.
            stages[stage][route] = max(colors, stages[stage].get(route, 0))
    at_once = max(max(routes.values(), default=0) for routes in stages)
    return Colors(at_once, max(sum(routes.values()) for routes in stages), program.hardware.colors)
