"""The Pareto frontier of speed for each user against the cost of a token, for one deployment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from waferscale.common.errors import Interrupted
from waferscale.common.progress import Progress
from waferscale.planner.deployment import WAFER, Deployment, Point, Speculation, point, surveyed
from waferscale.planner.pareto import explore, pareto
from waferscale.planner.platform import ServingEstimate, Shortage
from waferscale.planner.pricing import Assumption
from waferscale.planner.search import Replicas, cheapest_tokens, serve_doubling_users
from waferscale.planner.survey import Survey, outlook, sizes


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
    searched: str
    """This says which deployments the points were chosen from."""
    failure: str | None
    """This says why there are no points, unless the search was interrupted."""
    premium: Premium | None
    """There is a premium only on GPUs that hold the given batch."""
    speculation: Speculation | None
    assumptions: tuple[Assumption, ...]


@dataclass(frozen=True)
class BreakEven:
    """The price of a wafer at which its cheapest token costs what a kind of GPU's cheapest does."""

    wafer: str
    gpu: str
    price_usd: float | None
    """None says that the wafer's electricity alone costs more."""


def pareto_curve(deployment: Deployment, speedup: float, progress: Progress) -> Curve:
    """Search one kind of hardware. `Interrupted` carries the curve so far."""
    survey, failure, premium, interrupted = surveyed(deployment, progress), None, None, False
    shown = None
    try:
        if deployment.kind == WAFER:
            shown = explore(survey)
        else:
            serve_doubling_users(survey, counts := sizes(survey.platform, survey.workload, survey.devices))
        if not survey.estimates:  # This either says why nothing fits, or finds what does though no forecast saw it.
            shown = [deployment.platform.serve(replace(deployment.workload, users=1), deployment.devices)]
        elif deployment.kind != WAFER:
            shown = _frontier(survey.estimates)
            premium = _premium(deployment, survey, counts, shown[0], speedup)
    except Shortage as shortage:
        failure = str(shortage)
    except KeyboardInterrupt:
        interrupted = True
    curve = Curve(
        model=deployment.spec.name,
        hardware=deployment.hardware,
        kind=deployment.kind,
        dtype=deployment.spec.dtype,
        kv_dtype=deployment.kv_dtype,
        points=tuple(point(deployment, Replicas(each, 1)) for each in _frontier(shown or survey.estimates)),
        searched=survey.summary(deployment.device_noun),
        failure=failure,
        premium=premium,
        speculation=deployment.speculation,
        assumptions=deployment.assumptions,
    )
    if interrupted:
        raise Interrupted(curve)
    return curve


def break_even(wafers: Deployment, on_wafers: Curve, on_gpus: Curve) -> BreakEven | None:
    """Return None unless both have points, and the GPU's cost is known."""
    if not (on_wafers.points and on_gpus.points and (usd := on_gpus.points[-1].usd_per_million_tokens)):
        return None
    best = on_wafers.points[-1]
    millions_an_hour = best.total_tokens_per_s * wafers.pricing.utilisation * 3600 / 1e6 / best.total_devices
    price = wafers.pricing.price_at(usd * millions_an_hour)
    return BreakEven(on_wafers.hardware, on_gpus.hardware, price if price > 0 else None)


def _frontier(estimates: Sequence[ServingEstimate]) -> list[ServingEstimate]:
    found = {outlook(each): each for each in estimates}
    return [found[each] for each in pareto(found)]


def _premium(
    deployment: Deployment, survey: Survey, counts: Sequence[int], fastest: ServingEstimate, speedup: float
) -> Premium | None:
    platform, workload = deployment.platform, deployment.workload
    holding = {count for count in (*counts, deployment.devices or platform.fewest(workload)) if count}
    bases = [base for count in sorted(holding) if (base := survey.serve(workload.users, count))]
    if not bases:
        return None
    base = max(bases, key=lambda estimate: estimate.tokens_per_device_s)
    reaching = cheapest_tokens(survey, counts, speedup * base.speed.tokens_per_s)
    fast = reaching or fastest
    return Premium(
        asked_speedup=speedup,
        reached=reaching is not None,
        base=point(deployment, Replicas(base, 1)),
        fast=point(deployment, Replicas(fast, 1)),
        speedup=fast.speed.tokens_per_s / base.speed.tokens_per_s,
        cost_ratio=base.tokens_per_device_s / fast.tokens_per_device_s,
    )
