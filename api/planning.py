"""`plan`: how many wafers or GPUs a workload needs, how fast it runs and what it costs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from waferscale.api.deployments import command_words, hardware_list, map_options, options_by_hardware, read_deployment
from waferscale.api.options import Options, arguments, file_name
from waferscale.api.plan_failure import does_not_fit
from waferscale.api.records import Viewable
from waferscale.api.setup import ModelArgument
from waferscale.common.errors import InputError
from waferscale.common.limits import MAX_CONTEXT
from waferscale.common.progress import Progress, quietly
from waferscale.common.units import parse_count, parse_number
from waferscale.planner.deployment import (
    Deployment,
    Point,
    Speculation,
    Target,
    point,
    rank_by_cost,
    routing_notes,
    total_and_bill,
)
from waferscale.planner.explain import Formula
from waferscale.planner.platform import ReplicaMemory, Shortage
from waferscale.planner.pricing import Assumption
from waferscale.planner.search import Replicas, per_replica

_FOR_SALE = "wse3,a100,h100,h200,b200"


@dataclass(frozen=True, kw_only=True)
class Plan(Point, Viewable):
    _VIEW = "plan"

    fits: bool
    dtype: str
    kv_dtype: str
    prompt_len: int
    output_len: int
    context: int
    memory: ReplicaMemory
    longest_context: int
    """These users fit these devices at this context, up to `max_context`. On wafers it is found within 2%."""
    max_context: int | None
    """This is the model's own maximum."""
    most_users: int
    """This many users fit these devices at this context. On wafers it is found within 2%."""
    speculation: Speculation | None
    target: Target | None
    assumptions: tuple[Assumption, ...]
    formulas: tuple[Formula, ...] = field(repr=False)
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    command: tuple[str, ...]
    """These words give this deployment again, without a search."""
    map_command: tuple[str, ...] | None
    """These words map one replica, on a wafer."""


def plan(
    model: ModelArgument,
    *,
    replicas: str | int | None = None,
    min_speed: str | float | None = None,
    on_progress: Progress = quietly,
    **options: Any,
) -> Plan:
    """Serve a model to `batch` users, on `devices` or on the fewest that fit. Raises `DoesNotFit`.

    With `min_speed`, in tokens/s for each user: find the cheapest deployment that gives it, over counts of devices,
    replicas and every kind of hardware in `hw`, which may then be a list such as `"wse3,h100"`.
    """
    given = Options("plan", options)
    hardware = hardware_list(given.value("hw") if min_speed is None else given.get("hw", _FOR_SALE))
    if min_speed is None and len(hardware) > 1:
        raise InputError("--hw takes several only with --min-speed. To see them side by side, use `compare`.")
    if min_speed is not None and replicas is not None:
        raise InputError("--min-speed chooses the number of replicas itself: leave out --replicas.")
    deployments = [read_deployment(model, each) for each in options_by_hardware(given, hardware)]
    if min_speed is not None:
        return _cheapest(deployments, parse_number(min_speed, "--min-speed", least=1e-6), on_progress)
    (deployment,) = deployments
    copies = parse_count(1 if replicas is None else replicas, "--replicas")
    if copies > deployment.workload.users:
        raise InputError(f"--replicas {copies:,} is more than the {deployment.workload.users:,} users of --batch.")
    return _plan(deployment, _serve(deployment, copies), None)


def _cheapest(deployments: Sequence[Deployment], tokens_per_s: float, progress: Progress) -> Plan:
    found = rank_by_cost(deployments, tokens_per_s, progress)
    if not found:
        _serve(deployments[0], deployments[0].workload.users, tokens_per_s)
    deployment, replicas, best = found[0]
    target = Target(tokens_per_s, best.tokens_per_s >= tokens_per_s, tuple(entry[2] for entry in found))
    result = _plan(deployment, replicas, target)
    absent = [each.hardware for each in deployments if all(each is not entry[0] for entry in found)]
    return replace(result, notes=(*result.notes, *(f"The model does not fit {name}." for name in absent)))


def _serve(deployment: Deployment, copies: int, min_speed: float | None = None) -> Replicas:
    try:
        return Replicas(deployment.platform.serve(per_replica(deployment.workload, copies), deployment.devices), copies)
    except Shortage as shortage:
        raise does_not_fit(deployment, copies, shortage, min_speed) from None


def _plan(deployment: Deployment, replicas: Replicas, target: Target | None) -> Plan:
    estimate, workload, spec = replicas.estimate, replicas.estimate.workload, deployment.spec
    room = estimate.room or partial(deployment.platform.capacity, workload, estimate.devices)
    capacity = room(max(spec.max_context or MAX_CONTEXT, workload.context))
    total, costs = total_and_bill(deployment, replicas, deployment.workload.users)
    copy: dict[str, Any] = {"wafers": estimate.devices, "context": workload.context, "batch": workload.users}
    copy |= {
        "prompt_len": workload.prompt_len,
        "output_len": workload.output_len,
        "prefix_len": workload.prefix_len or None,
    }
    map_command = None
    if deployment.problem:
        mapped = {**map_options(deployment.options), **copy, "objective": estimate.objective}
        map_command = ("waferscale", "map", file_name(deployment.argument), *arguments(mapped))
    return Plan(
        **vars(point(deployment, replicas, deployment.workload.users)),
        fits=True,
        dtype=spec.dtype,
        kv_dtype=deployment.kv_dtype,
        prompt_len=workload.prompt_len,
        output_len=workload.output_len,
        context=workload.context,
        memory=estimate.memory,
        longest_context=capacity.longest_context,
        max_context=spec.max_context,
        most_users=replicas.count * capacity.most_users,
        speculation=deployment.speculation,
        target=target,
        assumptions=deployment.assumptions,
        formulas=(*estimate.formulas, *estimate.speed.formulas, total, *costs.formulas),
        notes=(*spec.notes, *routing_notes(spec), *estimate.notes, *capacity.notes),
        warnings=deployment.warnings,
        command=command_words(
            deployment, devices=estimate.devices, replicas=replicas.count if replicas.count > 1 else None
        ),
        map_command=map_command,
    )
