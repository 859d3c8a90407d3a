"""Questions over many deployments of one platform. One kind of device has one price, so cost is counted in devices."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from waferscale.common.bisection import largest
from waferscale.planner.platform import Platform, ServingEstimate, Workload


@dataclass(frozen=True)
class Replicas:
    """Replicas of a model, among which the users are divided. `estimate` is the fullest replica."""

    estimate: ServingEstimate
    count: int

    @property
    def devices(self) -> int:
        return self.count * self.estimate.paid_devices


def per_replica(workload: Workload, replicas: int) -> Workload:
    return replace(workload, users=-(-workload.users // replicas))


def sizes(platform: Platform, workload: Workload, devices: int | None) -> Sequence[int]:
    """List the counts of devices to try for one replica, or none if even one user cannot be held."""
    alone = replace(workload, users=1)
    if devices:
        return [devices] if platform.fits(alone, devices) else []
    fewest = platform.fewest(alone)
    return platform.sizes(fewest) if fewest else []


def cheapest(
    platform: Platform, workload: Workload, tokens_per_s: float, devices: int | None, progress: Callable[[float], None]
) -> Replicas | None:
    """Find the fewest devices that give every user this speed, or else the fastest. Returns None if nothing fits.

    A copy is taken never to get slower with fewer users.
    """
    counts = list(sizes(platform, workload, devices))
    if not counts:
        return None
    serve = _server(platform, workload)

    def enough(count: int, replicas: int) -> Replicas | None:
        estimate = serve(count, per_replica(workload, replicas).users)
        return Replicas(estimate, replicas) if estimate and estimate.speed.tokens_per_s >= tokens_per_s else None

    # One copy for everyone often wins, and then leaves little else to try.
    whole = devices or platform.fewest(workload)
    best = enough(whole, 1) if whole else None
    for done, count in enumerate(counts):
        progress(done / len(counts))
        high = min(workload.users, (best.devices - 1) // count) if best else workload.users
        if not high or not (found := enough(count, high)):
            continue
        low = 0
        while found.count - low > 1:
            middle = max(low + 1, math.isqrt(max(low, 1) * found.count))
            low, found = (low, fewer) if (fewer := enough(count, middle)) else (middle, found)
        best = found if best is None or found.devices < best.devices else best
    if best:
        return best
    alone = [estimate for count in counts if (estimate := serve(count, 1))]
    return Replicas(max(alone, key=lambda estimate: estimate.speed.tokens_per_s), workload.users) if alone else None


def cheapest_tokens(
    platform: Platform, workload: Workload, counts: Iterable[int], tokens_per_s: float
) -> ServingEstimate | None:
    """Find the cheapest tokens at this speed or more, with any number of users. Returns None if it is out of reach."""
    serve, found = _server(platform, workload), []
    for count in counts:

        def fast(users: int, count: int = count) -> bool:
            estimate = serve(count, users)
            return estimate is not None and estimate.speed.tokens_per_s >= tokens_per_s

        if fast(1):
            most = platform.capacity(replace(workload, users=1), count, workload.context).most_users
            found.append(serve(count, largest(fast, 1, most + 1)))
    return max(filter(None, found), key=lambda estimate: estimate.tokens_per_device_s, default=None)


def doubling_users(platform: Platform, workload: Workload, counts: Iterable[int]) -> list[ServingEstimate]:
    """Serve 1, 2, 4, ... users, and the most that fit, on each count of devices."""
    estimates = []
    for count in counts:
        most = platform.capacity(replace(workload, users=1), count, workload.context).most_users
        for users in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
            estimates.append(platform.serve(replace(workload, users=users), count))
    return estimates


def frontier(estimates: Iterable[ServingEstimate]) -> list[ServingEstimate]:
    """Return the Pareto frontier of speed for each user and cost of a token, fastest first."""
    kept: list[ServingEstimate] = []
    for estimate in sorted(estimates, key=lambda each: (each.speed.token_s, -each.tokens_per_device_s)):
        if not kept or estimate.tokens_per_device_s > kept[-1].tokens_per_device_s:
            kept.append(estimate)
    return kept


def _server(platform: Platform, workload: Workload) -> Callable[[int, int], ServingEstimate | None]:
    @cache
    def serve(devices: int, users: int) -> ServingEstimate | None:
        load = replace(workload, users=users)
        return platform.serve(load, devices) if platform.fits(load, devices) else None

    return serve
