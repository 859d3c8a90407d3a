"""One pass through the mesh, step by step, with modelled times."""

from dataclasses import dataclass
from itertools import accumulate

from waferscale.api.describe import describe_step
from waferscale.report.scene.floor import Programmed
from waferscale.wafer.analysis.timing import time_pass
from waferscale.wafer.ir.collectives import root
from waferscale.wafer.ir.program import Program, Step
from waferscale.wafer.ir.steps import Collective, KVScatter


@dataclass(frozen=True)
class CoreGroups:
    """Each line of a stage, along the mesh's X or Y, has `runs` runs of `cores` cores that meet at core `root`."""

    along_x: bool
    cores: int
    runs: int
    root: int


@dataclass(frozen=True)
class Roots:
    """The lines of a stage, along the mesh's X or Y, whose cores alone take part in a step."""

    along_x: bool
    lines: range


@dataclass(frozen=True)
class Event:
    stage: int
    layer: int | None
    operator: str
    kind: str
    description: str
    start_cycles: float
    cycles: float
    skipped: bool
    """It is true when no token was routed to this step's experts."""
    groups: CoreGroups | None
    roots: Roots | None


@dataclass(frozen=True)
class Timeline:
    clock_hz: float
    tokens: int
    passes: int
    """The result has this many passes, and the events are those of the first."""
    events: tuple[Event, ...]


def timeline(result: Programmed) -> Timeline:
    first = result._passes[0]
    program, time = first.program, time_pass(first.program, first.trace)
    at = program.context()
    events = tuple(
        Event(
            step.stage,
            step.origin.layer,
            step.origin.name,
            step.kind,
            describe_step(step, at),
            start,
            cycles,
            not step.extent(1, first.trace)[0],
            _groups(step, program),
            _roots(step, program),
        )
        for step, start, cycles in zip(program.steps, accumulate(time.steps, initial=0.0), time.steps, strict=False)
    )
    return Timeline(program.hardware.clock_hz, program.tokens, sum(run.count for run in result._passes), events)


def _groups(step: Step, program: Program) -> CoreGroups | None:
    region = program.stages[step.stage].region
    if isinstance(step, Collective):
        lines = step.group
        return CoreGroups(region.along_mesh_x(lines.axis), lines.cores, lines.runs, root(lines.cores))
    return CoreGroups(region.transposed, region.rows, 1, root(region.rows)) if isinstance(step, KVScatter) else None


def _roots(step: Step, program: Program) -> Roots | None:
    region, lines = program.stages[step.stage].region, step.roots_of
    return Roots(not region.along_mesh_x(lines.axis), lines.roots) if lines else None
