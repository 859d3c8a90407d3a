"""Why a model does not fit: what ran out, where, and by how much."""

from itertools import accumulate

import numpy as np

from waferscale.common.errors import NoFit
from waferscale.common.format import format_bytes
from waferscale.mapper.partition.candidates import CandidateStages
from waferscale.mapper.partition.place import place
from waferscale.mapper.partition.strip_packing import tightest
from waferscale.mapper.partition.strips import Layout, sides
from waferscale.mapper.problem import MappingProblem, PlacedStage, title
from waferscale.wafer.ir.program import Region

PICTURED_WAFERS = 256
"""Past this much overflow, laying out the part that fits is slow and shows nothing."""


def out_of_sram(problem: MappingProblem, wafers: int, candidates: CandidateStages | None) -> NoFit:
    """With `candidates`, the failure shows the stages that do fit."""
    hardware, available, weights = (
        problem.hardware,
        wafers * problem.wafer_bytes,
        problem.needed_bytes - problem.cache_bytes,
    )
    full = next(index for index, held in enumerate(accumulate(problem.op_bytes)) if held > available)
    placed: tuple[PlacedStage, ...] = ()
    if candidates:
        placed = place(candidates, [strip for strip in tightest(candidates) if strip.wafer < wafers])
    if placed:  # Padding and buffers fill the mesh sooner than the bytes alone would.
        last = placed[-1].shards[-1]
        full = min(full, last.index + last.last)
    subject = problem.spec.ops[full].name
    parts = f"({_size(weights)}) and cache ({_size(problem.cache_bytes)}) " if problem.cache_bytes else ""
    message = (
        f"All the SRAM is not enough. Weights {parts}need "
        f"{_size(problem.needed_bytes)}, and {wafers * hardware.cores:,} cores have {_size(available)} once "
        f"each has kept {hardware.code_reserve_bytes:,} B for code. It runs out at {subject}."
    )
    return NoFit("total_sram", subject, problem.needed_bytes, available, message, placed)


def out_of_dram(
    problem: MappingProblem,
    wafers: int,
    subject: str | None = None,
    core_bytes: int | None = None,
    placed: tuple[PlacedStage, ...] = (),
) -> NoFit:
    """The bytes alone are too many; or else a stage finds no rectangle, or needs `core_bytes` of each core's DRAM."""
    hardware, needed = problem.hardware, problem.needed_bytes
    sram, dram = wafers * problem.wafer_bytes, wafers * (hardware.dram_bytes or 0)
    if subject and core_bytes:
        message = (
            f"The DRAM is not enough. With its SRAM full, and with padding and copies, each core of {subject} needs "
            f"{core_bytes:,} B of DRAM, and its share is {hardware.core_dram_bytes:,} B."
        )
        return NoFit("total_dram", subject, core_bytes * hardware.cores, hardware.dram_bytes or 0, message)
    if subject:
        sides = ", and with DRAM at its sides each must be as wide as it" if hardware.dram_placement == "edge" else ""
        message = f"There is no room for a rectangle. From {subject} on, the mesh holds no more stages{sides}."
        return NoFit("no_rectangle", subject, needed, sram + dram, message, placed)
    held = zip(problem.spec.ops, accumulate(problem.op_bytes), strict=True)
    subject = next(op.name for op, size in held if size > sram + dram)
    message = (
        f"The SRAM and the DRAM are not enough. Weights ({_size(needed - problem.cache_bytes)}) and cache "
        f"({_size(problem.cache_bytes)}) need {_size(needed)}, and there are {_size(sram)} of SRAM and {_size(dram)} "
        f"of DRAM. They run out at {subject}."
    )
    return NoFit("total_dram", subject, needed, sram + dram, message)


def out_of_buffers(problem: MappingProblem, subject: str, region: Region, buffer_bytes: int) -> NoFit:
    hardware = problem.hardware
    needed = buffer_bytes + hardware.code_reserve_bytes
    message = (
        f"One core's budget is not enough. Even with all its weights and cache in DRAM, on {region.width}x"
        f"{region.height} cores, {subject} needs {needed:,} B on each for its buffers and "
        f"{hardware.code_reserve_bytes:,} B of code, and a core has {hardware.sram_bytes:,} B."
    )
    return NoFit("core_budget", subject, needed, hardware.sram_bytes, message)


def out_of_room(candidates: CandidateStages, layout: Layout, wafers: int) -> NoFit:
    """The bytes would fit, but not as rectangles whose every core keeps its budget. `layout` is the tightest found."""
    kept, rest = (
        [strip for strip in layout if strip.wafer < wafers],
        [strip for strip in layout if strip.wafer >= wafers],
    )
    placed, hardware = place(candidates, kept), candidates.problem.hardware
    if (stuck := layout[-1].slots[-1].stop if layout else 0) < len(candidates.clusters):
        return _over_budget(candidates, stuck, placed)
    across, along = sides(hardware, layout[0].vertical)
    last_wafer = [strip for strip in kept if strip.wafer == wafers - 1]
    gaps = [(across - sum(strip.width for strip in last_wafer), along)]
    gaps += [(strip.width, along - sum(slot.length for slot in strip.slots)) for strip in last_wafer]
    width, height = max(gaps, key=lambda gap: gap[0] * gap[1])[:: 1 if layout[0].vertical else -1]
    first = rest[0].slots[0]
    subject = title(candidates.problem.spec, candidates.runs.merged(first.start, first.stop))
    needed, available = (
        cores * hardware.sram_bytes for cores in (sum(strip.width for strip in rest) * along, width * height)
    )
    room = f"the largest free rectangle is {width}x{height} ({_size(available)})" if available else "no core is free"
    message = (
        f"There is no room for a rectangle. From {subject} on, the stages need strips of mesh with "
        f"{needed // hardware.sram_bytes:,} more cores ({_size(needed)}), and {room}. Padding, buffers and the gaps "
        f"between rectangles take what the {_size(candidates.problem.needed_bytes)} of weights and cache leave."
    )
    return NoFit("no_rectangle", subject, needed, available, message, placed)


def _over_budget(candidates: CandidateStages, cluster: int, placed: tuple[PlacedStage, ...]) -> NoFit:
    """A cluster that no rectangle can hold, shown on the one that comes closest."""
    problem, shapes, passes = candidates.problem, candidates.shapes, candidates.passes
    shards, run = (
        candidates.runs.merged(cluster, cluster + 1),
        candidates.runs.all[candidates.runs.stages.kinds[cluster][0]],
    )
    buffers = [each.buffer_bytes(shards, run.activations) for each in passes]
    needed = problem.hardware.code_reserve_bytes + sum(map(passes[0].resident_bytes, shards)) + np.max(buffers, axis=0)
    width, height = run.region or (problem.hardware.width, problem.hardware.height)
    allowed = shapes.exactly(*run.region) if run.region else shapes.on_mesh
    at = np.unravel_index(np.where(allowed, needed, needed.max() + 1).argmin(), shapes.shape)
    sizes = {
        buffer.name: int(np.broadcast_to(buffer.bytes, shapes.shape)[at])
        for b in map(passes[0].built, shards)
        for buffer in (*b.resident, *b.scratch)
    }
    largest = max(sizes, key=sizes.__getitem__)
    message = (
        f"One core's budget is not enough. Even on {width}x{height} cores, {title(problem.spec, shards)} needs "
        f"{int(needed[at]):,} B on each, with {problem.hardware.code_reserve_bytes:,} B of code, and a core has "
        f"{problem.hardware.sram_bytes:,} B. The largest buffer is {largest}, of {sizes[largest]:,} B."
    )
    return NoFit("core_budget", largest, int(needed[at]), problem.hardware.sram_bytes, message, placed)


def _size(size_bytes: int) -> str:
    return format_bytes(size_bytes, binary=False)
