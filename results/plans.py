"""The result of `plan`."""

from dataclasses import dataclass, field
from typing import Any

from waferscale.options.deployments import map_options
from waferscale.options.table import arguments, file_name
from waferscale.planner.explain import Formula
from waferscale.planner.platform import Capacity, ReplicaMemory, routing_notes
from waferscale.planner.points import Point, Target, point, total_and_bill
from waferscale.planner.pricing import Assumption
from waferscale.planner.replicas import Replicas
from waferscale.results.records import Viewable


@dataclass(frozen=True)
class Advice:
    description: str
    command: tuple[str, ...]


@dataclass(frozen=True)
class BestSchedule:
    """The mapper's best for the same users on a replica's wafers, which no published program runs."""

    first_token_s: float
    tokens_per_s: float
    gain: float
    """Its throughput is this multiple of the service's."""
    args: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Plan(Point, Viewable):
    _VIEW = "plan"

    fits: bool
    dtype: str
    kv_dtype: str
    prompt_len: int
    prefix_len: int
    """This many tokens of each prompt are in the KV cache already."""
    output_len: int
    context: int
    memory: ReplicaMemory
    longest_context: int
    """These users fit these devices at this context, up to `max_context`. On wafers it is found within 2%."""
    max_context: int | None
    """This is the model's own maximum."""
    most_users: int
    """This many users fit at this context, and are given this same layout. On wafers it is found within 2%."""
    users_in_memory: int
    """This layout has the memory for this many users. It passes `most_users` if another layout is faster by then."""
    target: Target | None
    best_schedule: BestSchedule | None = None
    """A plan on the service's schedule has this beside it, as what better software might reach."""
    advice: tuple[Advice, ...] = ()
    assumptions: tuple[Assumption, ...]
    formulas: tuple[Formula, ...] = field(repr=False)
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    map_command: tuple[str, ...] | None
    """These words map one replica, on a wafer."""
    _replicas: Replicas = field(repr=False, compare=False)


def describe(replicas: Replicas, users: int, target: Target | None, capacity: Capacity) -> Plan:
    """`users` are those of all the replicas. A target's first candidate is these very replicas."""
    deployment, estimate = replicas.design.deployment, replicas.design.estimate
    workload, spec, (total, costs) = estimate.workload, deployment.spec, total_and_bill(replicas, users)
    copy: dict[str, Any] = {"wafers": estimate.devices, "context": workload.context, "batch": workload.users}
    copy |= {
        "prompt_len": workload.prompt_len,
        "output_len": workload.output_len,
        "prefix_len": workload.prefix_len or None,
    }
    map_command = None
    # `map` knows nothing of a draft head, so it would not give this mapping.
    if deployment.problem and not deployment.options.get("draft_head"):
        mapped = {**map_options(deployment.options), **copy, "objective": estimate.objective}
        problem = deployment.problem
        mapped |= {"schedule": "service"} if problem.service else {"activation_dtype": problem.activation_dtype}
        map_command = ("waferscale", "map", file_name(deployment.argument), *arguments(mapped))
    return Plan(
        **vars(target.candidates[0] if target else point(replicas, users)),
        fits=True,
        dtype=spec.dtype,
        kv_dtype=deployment.kv_dtype,
        prompt_len=workload.prompt_len,
        prefix_len=workload.prefix_len,
        output_len=workload.output_len,
        context=workload.context,
        memory=estimate.memory,
        longest_context=capacity.longest_context,
        max_context=spec.max_context,
        most_users=replicas.count * capacity.most_users,
        users_in_memory=replicas.count * (capacity.users_in_memory or capacity.most_users),
        target=target,
        assumptions=deployment.assumptions,
        formulas=(*estimate.formulas, *estimate.speed.formulas, total, *costs.formulas),
        notes=(*spec.notes, *(routing_notes(spec) if deployment.problem else ()), *estimate.notes, *capacity.notes),
        warnings=deployment.warnings,
        map_command=map_command,
        _replicas=replicas,
    )
