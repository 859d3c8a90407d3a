"""The Pareto frontier of speed for each user against the cost of a token, for one deployment."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from waferscale.common.progress import Progress
from waferscale.planner.deployment import WAFER, Deployment, Point, Speculation, point
from waferscale.planner.platform import ServingEstimate, Shortage
from waferscale.planner.pricing import Assumption
from waferscale.planner.search import Replicas, cheapest_tokens, doubling_users, frontier, sizes

_WAFER_USERS = (1, 4, 16, 64, 256)
"""Few, as each takes a mapping."""


@dataclass(frozen=True)
class Premium:
    """What more speed costs on one kind of GPU, by serving fewer users at once or using more GPUs."""

    asked_speedup: float
    reached: bool
    base: Point
    """The cheapest deployment at the given batch."""
    fast: Point
    """The cheapest deployment that reaches the speed, or else the fastest."""
    speedup: float
    cost_ratio: float
    """This is the ratio of the costs of a token."""


@dataclass(frozen=True, kw_only=True)
class Curve:
    """The Pareto frontier of one model on one kind of hardware."""

    model: str
    hardware: str
    kind: str
    dtype: str
    kv_dtype: str
    points: tuple[Point, ...]
    """No other point on this hardware beats one of these in both speed and cost. The fastest comes first."""
    failure: str | None
    """This says why there are no points."""
    premium: Premium | None
    """There is a premium only on GPUs that hold the given batch."""
    speculation: Speculation | None
    assumptions: tuple[Assumption, ...]


def pareto_curve(deployment: Deployment, speedup: float, progress: Progress) -> Curve:
    estimates, failure, premium = [], None, None
    try:
        estimates = [deployment.platform.serve(replace(deployment.workload, users=1), deployment.devices)]
        if deployment.kind == WAFER:
            estimates += _on_wafers(deployment, lambda done: progress(f"Mapping onto {deployment.hardware}", done))
        else:
            counts = sizes(deployment.platform, deployment.workload, deployment.devices)
            estimates += doubling_users(deployment.platform, deployment.workload, counts)
            premium = _premium(deployment, counts, frontier(estimates)[0], speedup)
    except Shortage as shortage:
        failure = None if estimates else str(shortage)
    return Curve(
        model=deployment.spec.name,
        hardware=deployment.hardware,
        kind=deployment.kind,
        dtype=deployment.spec.dtype,
        kv_dtype=deployment.kv_dtype,
        points=tuple(point(deployment, Replicas(estimate, 1)) for estimate in frontier(estimates)),
        failure=failure,
        premium=premium,
        speculation=deployment.speculation,
        assumptions=deployment.assumptions,
    )


def _on_wafers(deployment: Deployment, progress: Callable[[float], None]) -> list[ServingEstimate]:
    """Serve each batch on the fewest wafers that hold it, or on those given until they are full."""
    estimates = []
    with suppress(Shortage):
        for done, users in enumerate(_WAFER_USERS[1:], start=1):
            progress(done / len(_WAFER_USERS))
            estimates.append(deployment.platform.serve(replace(deployment.workload, users=users), deployment.devices))
    return estimates


def _premium(deployment: Deployment, counts: Sequence[int], fastest: ServingEstimate, speedup: float) -> Premium | None:
    platform, workload = deployment.platform, deployment.workload
    holding = {count for count in (*counts, deployment.devices or platform.fewest(workload)) if count}
    bases = [platform.serve(workload, count) for count in sorted(holding) if platform.fits(workload, count)]
    if not bases:
        return None
    base = max(bases, key=lambda estimate: estimate.tokens_per_device_s)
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
