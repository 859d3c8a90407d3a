"""Why a plan does not fit, and changes to its command that have been found to."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from waferscale.api.deployments import GPU, ONLY_FOR, WAFER, Deployment, read_deployment
from waferscale.api.options import AUTO, arguments
from waferscale.api.records import DoesNotFit, Viewable
from waferscale.common.bisection import largest
from waferscale.common.errors import InputError
from waferscale.common.format import format_bytes
from waferscale.common.limits import MAX_SRAM_BYTES
from waferscale.models.quantization.formats import FORMATS
from waferscale.planner.search import share
from waferscale.planner.service import Shortage

Change = tuple[str, dict[str, Any]]

_NARROWER = {WAFER: ("fp16", "int8", "int4"), GPU: ("fp16", "fp8", "int4")}
_CONSTRAINTS = ("region", "layers_per_stage", "mapper", *ONLY_FOR[GPU])
_USEFUL_CONTEXT = 16
_PRECISION = 0.01


@dataclass(frozen=True)
class Remedy:
    description: str
    args: tuple[str, ...]
    """Appended to the command, these make it fit."""


@dataclass(frozen=True)
class Shortfall:
    reason: str
    """`gpu_memory`, or one of the mapper's: `total_sram`, `core_budget`, `no_rectangle`."""
    message: str
    needed_bytes: int
    available_bytes: int
    remedies: tuple[Remedy, ...]


@dataclass(frozen=True, kw_only=True)
class PlanFailure(Viewable):
    _VIEW = "plan"

    fits: bool
    model: str
    hardware: str
    kind: str
    devices: int | None
    """That were offered. None is any number."""
    users: int
    context: int
    failure: Shortfall
    warnings: tuple[str, ...]
    command: tuple[str, ...]


def does_not_fit(
    deployment: Deployment, replicas: int, shortage: Shortage, min_speed: float | None = None
) -> DoesNotFit:
    remedies = [
        Remedy(description, tuple(arguments(change)))
        for description, change in _changes(deployment, replicas, min_speed is None)
        if _fits(deployment, replicas, change)
    ]
    if not remedies:
        remedies = [Remedy(text, tuple(arguments(change))) for text, change in _larger_cores(deployment, replicas)]
    failure = Shortfall(
        shortage.reason, str(shortage), shortage.needed_bytes, shortage.available_bytes, tuple(remedies)
    )
    copies = replicas if replicas > 1 and min_speed is None else None
    result = PlanFailure(
        fits=False,
        model=deployment.spec.name,
        hardware=deployment.hardware,
        kind=deployment.kind,
        devices=deployment.devices,
        users=deployment.workload.users,
        context=deployment.workload.context,
        failure=failure,
        warnings=deployment.warnings,
        command=deployment.command("plan", replicas=copies, min_speed=min_speed),
    )
    return DoesNotFit(result)


def _fits(deployment: Deployment, replicas: int, change: dict[str, Any]) -> bool:
    options = {**deployment.options, **change}
    replicas = options.pop("replicas", replicas)
    with suppress(InputError):
        changed = read_deployment(deployment.argument, options)
        workload, platform = share(changed.workload, replicas), changed.platform
        return platform.fits(workload, changed.devices) if changed.devices else platform.fewest(workload) is not None
    return False


def _changes(deployment: Deployment, replicas: int, copies_are_given: bool) -> Iterator[Change]:
    workload, unit = share(deployment.workload, replicas), "wafers" if deployment.kind == WAFER else "GPUs"
    if devices := deployment.platform.fewest(workload):
        yield f"use {devices:,} {unit}", {"devices": devices}
    bits = max(op.matrix_format.bits for op in deployment.spec.ops)
    narrower = (name for name in _NARROWER[deployment.kind] if FORMATS[name].bits < bits)
    if dtype := next((name for name in narrower if _fits(deployment, replicas, {"dtype": name})), None):
        yield f"store the weights as {dtype}", {"dtype": dtype}
    if deployment.kv_dtype != "fp8":
        yield "store the cache as fp8", {"kv_dtype": "fp8"}

    def holds(**less: int) -> bool:
        smaller = replace(workload, **less)
        return (
            deployment.platform.fits(smaller, deployment.devices)
            if deployment.devices
            else bool(deployment.platform.fewest(smaller))
        )

    if workload.context > _USEFUL_CONTEXT and holds(context=_USEFUL_CONTEXT):
        context = largest(lambda tokens: holds(context=tokens), _USEFUL_CONTEXT, workload.context, _PRECISION)
        change = {"context": context}
        if deployment.options.keys() & {"prompt_len", "output_len"}:
            output = min(workload.output_len, max(context // 2, context - workload.prompt_len))
            change |= {"prompt_len": min(workload.prompt_len, context - output), "output_len": output}
        yield f"shorten the context to {context:,} tokens, the longest that fits", change
    if copies_are_given and workload.users > 1 and holds(users=1):
        users = largest(lambda count: holds(users=count), 1, workload.users, _PRECISION)
        yield f"serve {replicas * users:,} users, the most that fit", {"batch": replicas * users}
        copies = -(-deployment.workload.users // users)
        yield f"share the users among {copies:,} copies of the model", {"replicas": copies}
    if freed := {key: AUTO for key in _CONSTRAINTS if key in deployment.options}:
        if _fits(deployment, replicas, freed):
            yield "leave the layout to the planner", freed
        elif not devices:
            yield f"leave the layout and the number of {unit} to the planner", {**freed, "devices": AUTO}


def _larger_cores(deployment: Deployment, replicas: int) -> Iterator[Change]:
    """When no number of wafers is enough."""
    if deployment.setup:
        least = deployment.setup.problem.hardware.sram_bytes.bit_length()
        sizes = (1 << power for power in range(least, MAX_SRAM_BYTES.bit_length()))
        if size := next((size for size in sizes if _fits(deployment, replicas, {"sram": size})), None):
            yield f"imagine cores of {format_bytes(size)}", {"sram": size}
