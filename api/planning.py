"""`plan`: how many wafers or GPUs a workload needs, how fast it runs and what it costs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from waferscale.api.deployments import (
    Deployment,
    PlanOptions,
    Speculation,
    hardware_list,
    model_word,
    read_deployment,
    read_options,
    share_out,
)
from waferscale.api.options import ModelArgument, arguments
from waferscale.api.plan_failure import does_not_fit
from waferscale.api.pricing import Assumption
from waferscale.api.records import Progress, Viewable, quietly
from waferscale.common.errors import InputError
from waferscale.common.limits import MAX_CONTEXT
from waferscale.common.units import parse_count, parse_number
from waferscale.planner.cost import Bill, bill
from waferscale.planner.explain import Formula, formula
from waferscale.planner.search import Replicas, cheapest, share
from waferscale.planner.service import Memory, Shortage

"""Takes a task and the part of it that is done."""
_FOR_SALE = "wse3,a100,h100,h200,b200"


@dataclass(frozen=True, kw_only=True)
class Point:
    """One set-up and what it gives. Every figure is modelled. None is a price or a power that is not known."""

    model: str
    hardware: str
    kind: str
    """`wafer` or `gpu`."""
    users: int
    devices: int
    """That hold one copy of the model."""
    replicas: int
    total_devices: int
    """Of all the copies, with those of a draft model."""
    layout: str
    objective: str | None
    """That the mapper was given, on a wafer."""
    first_token_s: float
    """With no other prompt queued ahead."""
    burst_first_token_s: float
    """The mean if every user's prompt arrives at once."""
    ms_per_token: float
    tokens_per_s: float
    """Of one user, other users' prompts included."""
    total_tokens_per_s: float
    limit: str
    power_w: float | None
    joules_per_token: float | None
    usd_per_hour: float | None
    usd_per_million_tokens: float | None
    """Output tokens, which also pay for the prompts."""


@dataclass(frozen=True)
class Target:
    """The search for the cheapest set-up that gives each user `tokens_per_s`."""

    tokens_per_s: float
    met: bool
    """If not, the plan is the fastest that was found."""
    candidates: tuple[Point, ...]
    """The best of each kind of hardware, the chosen one first."""


@dataclass(frozen=True, kw_only=True)
class Plan(Point, Viewable):
    _VIEW = "plan"

    fits: bool
    dtype: str
    kv_dtype: str
    prompt_len: int
    output_len: int
    context: int
    memory: Memory
    longest_context: int
    """For these users on these devices, up to `max_context`. On wafers, this and `most_users` are within 2%."""
    max_context: int | None
    """The model's own."""
    most_users: int
    """At this context on these devices."""
    speculation: Speculation | None
    target: Target | None
    assumptions: tuple[Assumption, ...]
    formulas: tuple[Formula, ...] = field(repr=False)
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    command: tuple[str, ...]
    """The words that give this set-up again, without a search."""
    map_command: tuple[str, ...] | None
    """The words that map one copy, on a wafer."""


def plan(
    model: ModelArgument,
    *,
    replicas: str | int | None = None,
    min_speed: str | float | None = None,
    on_progress: Progress = quietly,
    **options: Unpack[PlanOptions],
) -> Plan:
    """Serve a model to `batch` users, on `devices` or on the fewest that fit. Raises `DoesNotFit`.

    With `min_speed`, in tokens/s for each user: the cheapest set-up that gives it, over counts of devices, copies of
    the model and every kind of hardware in `hw`, which may then be a list such as `"wse3,h100"`.
    """
    given = read_options(options)
    hardware = hardware_list(given.get("hw", "wse3" if min_speed is None else _FOR_SALE))
    if min_speed is None and len(hardware) > 1:
        raise InputError("--hw takes several only with --min-speed. To see them side by side, use `compare`.")
    if min_speed is not None and replicas is not None:
        raise InputError("--min-speed chooses the number of copies itself: leave out --replicas.")
    deployments = [read_deployment(model, each) for each in share_out(given, hardware)]
    if min_speed is not None:
        return _cheapest(deployments, parse_number(min_speed, "--min-speed", least=1e-6), on_progress)
    (deployment,) = deployments
    copies = parse_count(1 if replicas is None else replicas, "--replicas")
    if copies > deployment.workload.users:
        raise InputError(f"--replicas {copies:,} is more than the {deployment.workload.users:,} users of --batch.")
    try:
        service = deployment.platform.serve(share(deployment.workload, copies), deployment.devices)
    except Shortage as shortage:
        raise does_not_fit(deployment, copies, shortage) from None
    return _plan(deployment, Replicas(service, copies), None)


def point(deployment: Deployment, fleet: Replicas, users: int | None = None) -> Point:
    """`users` are those of all the copies. By default each copy is as full as the fullest."""
    service, speed = fleet.service, fleet.service.speed
    users = users or fleet.replicas * speed.users
    total, costs = _costs(deployment, fleet, users)
    return Point(
        model=deployment.spec.name,
        hardware=deployment.hardware,
        kind=deployment.kind,
        users=users,
        devices=service.devices,
        replicas=fleet.replicas,
        total_devices=fleet.devices,
        layout=service.layout,
        objective=service.objective,
        first_token_s=speed.first_token_s,
        burst_first_token_s=speed.burst_first_token_s,
        ms_per_token=speed.ms_per_token,
        tokens_per_s=speed.tokens_per_s,
        total_tokens_per_s=total.value,
        limit=service.limit,
        power_w=costs.power_w,
        joules_per_token=costs.joules_per_token,
        usd_per_hour=costs.usd_per_hour,
        usd_per_million_tokens=costs.usd_per_million_tokens,
    )


def _costs(deployment: Deployment, fleet: Replicas, users: int) -> tuple[Formula, Bill]:
    """Every user is counted at the speed of the fullest copy."""
    speed = fleet.service.speed
    known = {"total": speed.total_tokens_per_s, "users": speed.users, "batch": users}
    value = speed.total_tokens_per_s * (users / speed.users)
    total = formula("all_users", "total * batch / users", known, value, "tokens/s")
    return total, bill(deployment.pricing, fleet.devices, value)


def _cheapest(deployments: Sequence[Deployment], tokens_per_s: float, progress: Progress) -> Plan:
    found = []
    for deployment in deployments:

        def tell(done: float, name: str = deployment.hardware) -> None:
            progress(f"Searching {name}", done)

        if fleet := cheapest(deployment.platform, deployment.workload, tokens_per_s, deployment.devices, tell):
            found.append((deployment, fleet, point(deployment, fleet, deployment.workload.users)))
    if not found:
        deployment, copies = deployments[0], deployments[0].workload.users
        try:
            deployment.platform.serve(share(deployment.workload, copies), deployment.devices)
        except Shortage as shortage:
            raise does_not_fit(deployment, copies, shortage, min_speed=tokens_per_s) from None

    def rank(each: Point) -> tuple[bool, bool, float]:
        if each.tokens_per_s < tokens_per_s:
            return True, False, -each.tokens_per_s
        return False, each.usd_per_hour is None, each.total_devices if each.usd_per_hour is None else each.usd_per_hour

    found.sort(key=lambda entry: rank(entry[2]))
    deployment, fleet, best = found[0]
    result = _plan(
        deployment, fleet, Target(tokens_per_s, best.tokens_per_s >= tokens_per_s, tuple(e[2] for e in found))
    )
    absent = [each.hardware for each in deployments if all(each is not entry[0] for entry in found)]
    return replace(result, notes=(*result.notes, *(f"The model does not fit {name}." for name in absent)))


def _plan(deployment: Deployment, fleet: Replicas, target: Target | None) -> Plan:
    service, workload, spec = fleet.service, fleet.service.workload, deployment.spec
    capacity = deployment.platform.capacity(
        workload, service.devices, max(spec.max_context or MAX_CONTEXT, workload.context)
    )
    total, costs = _costs(deployment, fleet, deployment.workload.users)
    copy: dict[str, Any] = {"wafers": service.devices, "context": workload.context, "batch": workload.users}
    map_command = None
    if deployment.setup:
        mapped = {**deployment.setup.options, **copy, "objective": service.objective}
        map_command = ("waferscale", "map", model_word(deployment.argument), *arguments(mapped))
    return Plan(
        **vars(point(deployment, fleet, deployment.workload.users)),
        fits=True,
        dtype=spec.dtype,
        kv_dtype=deployment.kv_dtype,
        prompt_len=workload.prompt_len,
        output_len=workload.output_len,
        context=workload.context,
        memory=service.memory,
        longest_context=capacity.longest_context,
        max_context=spec.max_context,
        most_users=fleet.replicas * capacity.most_users,
        speculation=deployment.speculation,
        target=target,
        assumptions=deployment.assumptions,
        formulas=(*service.formulas, *service.speed.formulas, total, *costs.formulas),
        notes=(*spec.notes, *service.notes),
        warnings=deployment.warnings,
        command=deployment.command(
            "plan", devices=service.devices, replicas=fleet.replicas if fleet.replicas > 1 else None
        ),
        map_command=map_command,
    )
