"""`compare`: speed for each user against the cost of a token, on wafers and on GPUs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Unpack

from waferscale.api.deployments import (
    GPU,
    WAFER,
    Deployment,
    PlanOptions,
    Speculation,
    hardware_list,
    kind_of,
    model_word,
    read_deployment,
    read_options,
    share_out,
)
from waferscale.api.options import ModelArgument, arguments
from waferscale.api.planning import Point, point
from waferscale.api.pricing import Assumption
from waferscale.api.records import Progress, Viewable, quietly
from waferscale.common.units import parse_number
from waferscale.planner.search import Replicas, cheapest_tokens, doubling_users, frontier, sizes
from waferscale.planner.service import Service, Shortage

_DEFAULT_HARDWARE = {WAFER: "wse3", GPU: "h100"}
_DEFAULT_BATCH, _DEFAULT_SPEEDUP = 128, 2.5
_WAFER_USERS = (1, 4, 16, 64, 256)
"""Few, as each takes a mapping."""
_STAND_INS = (
    "The sizes of closed models are not public, and vendors have not confirmed how they serve fast tokens. "
    "Open models stand in for them here."
)
_TWO_MODELS = "The two models differ in quality, which these figures do not measure."


@dataclass(frozen=True)
class Premium:
    """What more speed costs on one kind of GPU, by serving fewer users at once or using more GPUs."""

    asked_speedup: float
    reached: bool
    base: Point
    """The cheapest set-up at the given batch."""
    fast: Point
    """The cheapest set-up that reaches the speed, or else the fastest."""
    speedup: float
    cost_ratio: float
    """Of a token."""


@dataclass(frozen=True, kw_only=True)
class Curve:
    """One model on one kind of hardware."""

    model: str
    hardware: str
    kind: str
    dtype: str
    kv_dtype: str
    points: tuple[Point, ...]
    """The set-ups that no other on this hardware beats in both speed and cost, fastest first."""
    failure: str | None
    """Why there are no points."""
    premium: Premium | None
    """On GPUs that hold the given batch."""
    speculation: Speculation | None
    assumptions: tuple[Assumption, ...]


@dataclass(frozen=True, kw_only=True)
class Comparison(Viewable):
    _VIEW = "compare"

    prompt_len: int
    output_len: int
    context: int
    curves: tuple[Curve, ...]
    """Wafers first."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    command: tuple[str, ...]


def compare(
    model: ModelArgument,
    wafer_model: ModelArgument | None = None,
    *,
    speedup: str | float | None = None,
    on_progress: Progress = quietly,
    **options: Unpack[PlanOptions],
) -> Comparison:
    """The frontier of `model` on GPUs, and of `wafer_model`, or else the same one, on wafers.

    `hw` is a list such as `"wse3,h100,b200"`; one with no wafer gets wse3, and one with no GPU h100. `wafers` and
    `devices` fix the number of wafers and of GPUs. Each premium is for `speedup` times the speed at `batch` users.
    """
    given: dict[str, Any] = dict(options)
    counts = {WAFER: given.pop("wafers", None), GPU: given.pop("devices", None)}
    given = read_options(given)
    ratio = parse_number(_DEFAULT_SPEEDUP if speedup is None else speedup, "--speedup", least=1, most=1000)
    models = {WAFER: model if wafer_model is None else wafer_model, GPU: model}
    deployments = []
    for each in share_out({"batch": _DEFAULT_BATCH, **given}, _hardware(given.get("hw", ()))):
        kind = kind_of(each["hw"])
        deployments.append(
            read_deployment(models[kind], each | ({} if counts[kind] is None else {"devices": counts[kind]}))
        )
    # Two models may have different default lengths, and must be given the same work.
    workload = min((deployment.workload for deployment in deployments), key=lambda each: each.context)
    curves = tuple(_curve(replace(deployment, workload=workload), ratio, on_progress) for deployment in deployments)
    notes = [*(note for deployment in deployments for note in deployment.spec.notes), _STAND_INS]
    words = [model_word(each) for each in (model, wafer_model) if each is not None]
    draft = {"draft": model_word(given["draft"])} if "draft" in given else {}
    typed = arguments({**given, **draft, "wafers": counts[WAFER], "devices": counts[GPU], "speedup": speedup})
    return Comparison(
        prompt_len=workload.prompt_len,
        output_len=workload.output_len,
        context=workload.context,
        curves=curves,
        notes=tuple(dict.fromkeys(notes + [_TWO_MODELS] * (len({curve.model for curve in curves}) > 1))),
        warnings=tuple(dict.fromkeys(warning for deployment in deployments for warning in deployment.warnings)),
        command=("waferscale", "compare", *words, *typed),
    )


def _hardware(hw: Any) -> list[str]:
    named = hardware_list(hw)
    return [
        each
        for kind, default in _DEFAULT_HARDWARE.items()
        for each in [name for name in named if kind_of(name) == kind] or [default]
    ]


def _curve(deployment: Deployment, speedup: float, progress: Progress) -> Curve:
    services, failure, premium = [], None, None
    try:
        services = [deployment.platform.serve(replace(deployment.workload, users=1), deployment.devices)]
        if deployment.kind == WAFER:
            services += _on_wafers(deployment, lambda done: progress(f"Mapping onto {deployment.hardware}", done))
        else:
            counts = sizes(deployment.platform, deployment.workload, deployment.devices)
            services += doubling_users(deployment.platform, deployment.workload, counts)
            premium = _premium(deployment, counts, frontier(services)[0], speedup)
    except Shortage as shortage:
        failure = None if services else str(shortage)
    return Curve(
        model=deployment.spec.name,
        hardware=deployment.hardware,
        kind=deployment.kind,
        dtype=deployment.spec.dtype,
        kv_dtype=deployment.kv_dtype,
        points=tuple(point(deployment, Replicas(service, 1)) for service in frontier(services)),
        failure=failure,
        premium=premium,
        speculation=deployment.speculation,
        assumptions=deployment.assumptions,
    )


def _on_wafers(deployment: Deployment, progress: Callable[[float], None]) -> list[Service]:
    """Each batch on the fewest wafers that hold it, or on those given until they are full."""
    services = []
    with suppress(Shortage):
        for done, users in enumerate(_WAFER_USERS[1:], start=1):
            progress(done / len(_WAFER_USERS))
            services.append(deployment.platform.serve(replace(deployment.workload, users=users), deployment.devices))
    return services


def _premium(deployment: Deployment, counts: Sequence[int], fastest: Service, speedup: float) -> Premium | None:
    platform, workload = deployment.platform, deployment.workload
    holding = {count for count in (*counts, deployment.devices or platform.fewest(workload)) if count}
    bases = [platform.serve(workload, count) for count in sorted(holding) if platform.fits(workload, count)]
    if not bases:
        return None
    base = max(bases, key=lambda service: service.tokens_per_device_s)
    reaching = cheapest_tokens(platform, workload, counts, speedup * base.speed.tokens_per_s)
    fast = reaching or fastest
    return Premium(
        asked_speedup=speedup,
        reached=reaching is not None,
        base=point(deployment, Replicas(base, 1)),
        fast=point(deployment, Replicas(fast, 1)),
        speedup=fast.speed.tokens_per_s / base.speed.tokens_per_s,
        cost_ratio=base.tokens_per_device_s / fast.tokens_per_device_s,
    )
