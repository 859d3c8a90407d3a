"""A Program in words: one core's memory map, and the list of steps."""

from dataclasses import replace

import numpy as np

from waferscale.api.results import Allocation, CoreMap, StepSummary
from waferscale.wafer.analysis.timing import PassTime
from waferscale.wafer.ir.memory import Buffer, Ints, Load, Sharding
from waferscale.wafer.ir.program import (
    Collective,
    Compute,
    DistributedGemm,
    Group,
    HostRead,
    HostWrite,
    KVScatter,
    Program,
    Reduce,
    Region,
    Step,
    Transfer,
)

_MOST_RUNS = 3
PINNED = {"KVUpdate": "Append", "ApplyRope": "Rotate"}


def core_map(program: Program, wafer: int, x: int, y: int) -> CoreMap:
    hardware = program.hardware
    allocations = [Allocation("code", "code", 0, hardware.code_reserve_bytes, "", "kept for kernels and routes")]
    stage = next((stage for stage in program.stages if stage.region.holds(wafer, x, y)), None)
    if stage is None:
        return CoreMap(wafer, x, y, None, (), hardware.sram_bytes)
    row, column = stage.region.local(x, y)
    loads = {load.tile.values: load for load in program.loads}
    for buffer, address in sorted(stage.addresses.items(), key=lambda item: item[1]):
        holds = (
            _slice(loads[buffer], stage.region, row, column) if buffer in loads else contents(buffer, stage.region, row)
        )
        allocations.append(Allocation(buffer.name, buffer.use, address, buffer.bytes, buffer.dtype, holds))
    return CoreMap(wafer, x, y, stage.name, tuple(allocations), hardware.sram_bytes - stage.end)


def list_steps(program: Program, time: PassTime) -> tuple[StepSummary, ...]:
    return tuple(
        StepSummary(step.stage, step.origin.name, step.kind, describe_step(step, program), cycles)
        for step, cycles in zip(program.steps, time.steps, strict=True)
    )


def describe_step(step: Step, program: Program) -> str:
    region = program.stages[step.stage].region
    if isinstance(step, Compute | DistributedGemm):
        kernel = f"{PINNED.get(n := type(step.operation).__name__, n)} {getattr(step.operation, 'part', '')}".strip()
        text = f"{kernel} into {_named(step.operation.writes())}"
        if isinstance(step, DistributedGemm):
            text = f"{step.algorithm}, {max(region.rows, region.columns)} rounds: {text}"
    elif isinstance(step, Collective):
        how = f"{step.algorithm} {step.combine} of " if isinstance(step, Reduce) else ""
        sent = _named(replace(step.buffer, shape=(*step.buffer.shape[:-1], step.width)))
        text = f"{how}{sent} along {_mesh_axis(step.group, region)}, over {step.group.cores} cores"
    elif isinstance(step, Transfer):
        there = program.stages[step.target.stage].region
        away = f" on wafer {there.wafer}" if there.wafer != region.wafer else ""
        text = f"{step.source.name} to stage {step.target.stage}{away}"
    elif isinstance(step, KVScatter):
        text = "new keys and values to the cores that cache them"
    else:
        assert isinstance(step, HostWrite | HostRead)
        text = f"the host {'sends' if isinstance(step, HostWrite) else 'reads'} the {step.what}"
        text += ", if it asks" * (step.what == "logits")
    if step.roots_of:
        text += f", on the roots of {_mesh_axis(step.roots_of, region)}"
    return text + ", if routed here" * bool(step.routing) + (f", {step.times} times" if step.times != 1 else "")


def _mesh_axis(group: Group, region: Region) -> str:
    return "X" if region.along_mesh_x(group.axis) else "Y"


def _named(buffer: Buffer) -> str:
    return f"{buffer.name.rsplit('.', 1)[-1]}[{'x'.join(map(str, buffer.shape))}]"


def _slice(load: Load, region: Region, row: int, column: int) -> str:
    def held(sharding: Sharding) -> str:
        cores, core = (region.columns, column) if sharding.axis == "x" else (region.rows, row)
        return index_runs(sharding.indices(cores)[core])

    inputs = [held(load.inputs)] if load.inputs else []
    parts = [
        f"{name.rsplit('.', 1)[-1]}[{', '.join(ranges)}]"
        for name, sharding in load.parts
        if all(ranges := [held(sharding), *inputs])
    ]
    experts = f"experts {load.experts.start}:{load.experts.stop} of " if load.experts else ""
    return experts + ", ".join(parts) if parts else "padding"


def index_runs(indices: Ints) -> str:
    """`0:4 8:12`, or nothing for padding alone."""
    real = np.sort(indices[indices >= 0])
    runs = [f"{run[0]}:{run[-1] + 1}" for run in np.split(real, np.flatnonzero(np.diff(real) != 1) + 1) if len(run)]
    return " ".join(runs if len(runs) <= _MOST_RUNS else [*runs[:2], "...", runs[-1]])


def contents(buffer: Buffer, region: Region, row: int) -> str:
    if buffer.use == "weights":
        return "quantisation scales"
    if buffer.use == "cache" and len(buffer.shape) > 2:
        return f"{buffer.shape[1]} tokens a sequence: positions {row}, {row + region.rows}, ..."
    return " x ".join(map(str, buffer.shape)) + " elements"
