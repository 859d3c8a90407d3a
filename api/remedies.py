"""Changes that make an oversized model fit. Each is offered only after it has been mapped and verified."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from waferscale.api.options import AUTO, Setup, arguments
from waferscale.api.results import Remedy
from waferscale.common.errors import InputError
from waferscale.common.format import format_bytes
from waferscale.common.limits import MAX_SRAM_BYTES, MAX_WAFERS
from waferscale.mapper.capacity import largest_batch, longest_context
from waferscale.mapper.diagnose import Failure, NoFit
from waferscale.mapper.driver import fewest_wafers, fits
from waferscale.mapper.lowering.lower import decode_program
from waferscale.models.quantization.formats import FORMATS
from waferscale.wafer.hardware.file import load_hardware

Change = tuple[str, dict[str, Any]]

_NARROWER = ("fp16", "int8", "int4")
_USEFUL_CONTEXT = 16
_MESH_MARGINS = (1.15, 1.5, 3)
"""Over the cores that bytes alone would need."""


def remedies(setup: Setup, failure: Failure, least_context: int = 1, least_batch: int = 1) -> tuple[Remedy, ...]:
    """`least_context` and `least_batch` are what the prompts need."""
    found = _verified(setup, _single_changes(setup, failure, least_context, least_batch))
    return tuple(found or _verified(setup, _last_resorts(setup)))


def _verified(setup: Setup, changes: Iterator[Change]) -> list[Remedy]:
    found = []
    for description, options in changes:
        with suppress(NoFit, InputError):
            mapping = setup.changed(**options).mapping()
            decode_program(mapping, 1, mapping.problem.context)
            found.append(Remedy(description, tuple(arguments(options)), mapping.wafers))
    return found


def _single_changes(setup: Setup, failure: Failure, least_context: int, least_batch: int) -> Iterator[Change]:
    problem = setup.problem
    if problem.wafers and not setup.saved and (wafers := fewest_wafers(problem)):
        yield f"use {wafers:,} wafers", {"wafers": wafers}
    yield from _larger_mesh(setup)
    bits = max(op.matrix_format.bits for op in problem.spec.ops)
    for dtype in (name for name in _NARROWER if FORMATS[name].bits < bits):
        if fits(setup.changed(dtype=dtype).problem):
            yield f"store the weights as {dtype}", {"dtype": dtype}
            break
    if problem.kv_dtype != "fp8" and fits(replace(problem, kv_dtype="fp8")):
        yield "store the cache as fp8", {"kv_dtype": "fp8"}
    if (context := longest_context(problem, problem.context - 1)) >= max(
        least_context, min(_USEFUL_CONTEXT, problem.context // 2)
    ):
        yield f"shorten the context to {context:,} tokens, the longest that fits", {"context": context}
    if (batch := largest_batch(problem, problem.batch - 1)) >= least_batch:
        yield f"hold a batch of {batch:,}, the largest that fits", {"batch": batch}
    if freed := _constraints(setup):
        yield "leave the stages to the mapper", freed
    if failure.reason == "core_budget":
        yield from _larger_cores(setup, failure.needed_bytes, {})


def _last_resorts(setup: Setup) -> Iterator[Change]:
    """When no one change is enough."""
    freed = _constraints(setup)
    if freed and (wafers := fewest_wafers(setup.changed(**freed).problem)):
        yield f"leave the stages to the mapper, on {wafers:,} wafers", {**freed, "wafers": wafers}
    problem = setup.problem
    even_share = (
        problem.needed_bytes // (problem.hardware.cores * (problem.wafers or MAX_WAFERS))
        + problem.hardware.code_reserve_bytes
    )
    yield from _larger_cores(setup, max(even_share, problem.hardware.sram_bytes + 1), freed)


def _constraints(setup: Setup) -> dict[str, Any]:
    problem = setup.problem
    if setup.saved:
        return {}
    given = {
        "region": problem.region,
        "layers_per_stage": problem.layers_per_stage,
        "mapper": problem.strategy == "first-fit",
    }
    given |= {"microbatch": problem.microbatch > 1, "prefill": problem.product not in (None, "broadcast")}
    return {key: AUTO for key, value in given.items() if value}


def _larger_mesh(setup: Setup) -> Iterator[Change]:
    """Only one that is no larger than a real wafer."""
    problem, real = setup.problem, load_hardware("wse3")
    growth = max(problem.needed_bytes / problem.wafer_bytes / (problem.wafers or 1), 1)
    for margin in _MESH_MARGINS:
        width, height = (
            math.ceil(side * (growth * margin) ** 0.5) for side in (problem.hardware.width, problem.hardware.height)
        )
        if setup.saved or width * height > real.cores or max(width, height) > real.height:
            return
        if fits(setup.changed(mesh=(width, height)).problem):
            yield f"use a mesh of {width * height:,} cores", {"mesh": (width, height)}
            return


def _larger_cores(setup: Setup, least_bytes: int, also: dict[str, Any]) -> Iterator[Change]:
    size = 1 << (least_bytes - 1).bit_length()
    for sram_bytes in (size << doublings for doublings in range(8)):
        if sram_bytes <= MAX_SRAM_BYTES and fits(setup.changed(**also, sram=sram_bytes).problem):
            yield f"imagine cores of {format_bytes(sram_bytes)}", {**also, "sram": sram_bytes}
            return
