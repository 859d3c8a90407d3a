"""Questions over many set-ups of one platform. One kind of device has one price, so cost is counted in devices."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from waferscale.common.bisection import largest
from waferscale.planner.service import Platform, Service, Workload


@dataclass(frozen=True)
class Replicas:
    """Copies of a model that share the users out. `service` is the fullest copy."""

    service: Service
    replicas: int

    @property
    def devices(self) -> int:
        return self.replicas * self.service.paid_devices


def share(workload: Workload, replicas: int) -> Workload:
    return replace(workload, users=-(-workload.users // replicas))


def sizes(platform: Platform, workload: Workload, devices: int | None) -> Sequence[int]:
    """The counts of devices to try for one copy; none if even one user cannot be held."""
    alone = replace(workload, users=1)
    if devices:
        return [devices] if platform.fits(alone, devices) else []
    fewest = platform.fewest(alone)
    return platform.sizes(fewest) if fewest else []


def cheapest(
    platform: Platform, workload: Workload, tokens_per_s: float, devices: int | None, progress: Callable[[float], None]
) -> Replicas | None:
    """The fewest devices that give every user this speed, or else the fastest set-up. None if nothing fits.

    A copy is taken never to get slower with fewer users.
    """
    counts = list(sizes(platform, workload, devices))
    if not counts:
        return None
    serve = _server(platform, workload)

    def enough(count: int, replicas: int) -> Replicas | None:
        service = serve(count, share(workload, replicas).users)
        return Replicas(service, replicas) if service and service.speed.tokens_per_s >= tokens_per_s else None

    # One copy for everyone often wins, and then leaves little else to try.
    whole = devices or platform.fewest(workload)
    best = enough(whole, 1) if whole else None
    for done, count in enumerate(counts):
        progress(done / len(counts))
        high = min(workload.users, (best.devices - 1) // count) if best else workload.users
        if not high or not (found := enough(count, high)):
            continue
        low = 0
        while found.replicas - low > 1:
            middle = max(low + 1, math.isqrt(max(low, 1) * found.replicas))
            low, found = (low, fewer) if (fewer := enough(count, middle)) else (middle, found)
        best = found if best is None or found.devices < best.devices else best
    if best:
        return best
    alone = [service for count in counts if (service := serve(count, 1))]
    return Replicas(max(alone, key=lambda service: service.speed.tokens_per_s), workload.users) if alone else None


def cheapest_tokens(
    platform: Platform, workload: Workload, counts: Iterable[int], tokens_per_s: float
) -> Service | None:
    """With any number of users: the lowest cost of a token at this speed or more. None if it cannot be reached."""
    serve, found = _server(platform, workload), []
    for count in counts:

        def fast(users: int, count: int = count) -> bool:
            service = serve(count, users)
            return service is not None and service.speed.tokens_per_s >= tokens_per_s

        if fast(1):
            most = platform.capacity(replace(workload, users=1), count, workload.context).most_users
            found.append(serve(count, largest(fast, 1, most + 1)))
    return max(filter(None, found), key=lambda service: service.tokens_per_device_s, default=None)


def doubling_users(platform: Platform, workload: Workload, counts: Iterable[int]) -> list[Service]:
    """On each count of devices: 1, 2, 4, ... users, and the most that fit."""
    services = []
    for count in counts:
        most = platform.capacity(replace(workload, users=1), count, workload.context).most_users
        for users in sorted({min(2**power, most) for power in range(most.bit_length() + 1)}):
            services.append(platform.serve(replace(workload, users=users), count))
    return services


def frontier(services: Iterable[Service]) -> list[Service]:
    """Those that no other beats in both speed for each user and cost of a token, fastest first."""
    kept: list[Service] = []
    for service in sorted(services, key=lambda each: (each.speed.token_s, -each.tokens_per_device_s)):
        if not kept or service.tokens_per_device_s > kept[-1].tokens_per_device_s:
            kept.append(service)
    return kept


def _server(platform: Platform, workload: Workload) -> Callable[[int, int], Service | None]:
    @cache
    def serve(devices: int, users: int) -> Service | None:
        load = replace(workload, users=users)
        return platform.serve(load, devices) if platform.fits(load, devices) else None

    return serve
