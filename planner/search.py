"""Questions over many deployments of one platform. One kind of device has one price, so cost is counted in devices."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from waferscale.common.bisection import largest
from waferscale.planner.platform import ServingEstimate, Workload
from waferscale.planner.survey import Survey

_FORECAST_ERROR = 1.02
"""A deployment is mapped if its forecast misses the speed by less than this."""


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


def cheapest_found(survey: Survey, tokens_per_s: float) -> Replicas | None:
    """Among the deployments served so far, give the fewest devices with this speed for every user, or the fastest."""
    fleets = [Replicas(each, -(-survey.workload.users // each.workload.users)) for each in survey.estimates]
    if enough := [each for each in fleets if each.estimate.speed.tokens_per_s >= tokens_per_s]:
        return min(enough, key=lambda each: (each.devices, -each.estimate.speed.tokens_per_s))
    return max(fleets, key=lambda each: each.estimate.speed.tokens_per_s, default=None)


def search_cheapest(survey: Survey, tokens_per_s: float) -> None:
    """Branch and bound over the replicas and their devices, until `cheapest_found` cannot be improved.

    A replica is taken never to get slower with fewer users, so the devices that some users need bound those of more.
    """
    total = survey.workload.users
    loads = sorted({-(-total // count) for count in range(1, total + 1)})
    needs: dict[int, float] = {}
    counts: dict[int, Iterator[int]] = {}

    def advance(users: int) -> None:
        """Move on to the next count of devices that may be enough for a replica of these users."""
        if users not in counts:
            hopeful = (each for each in survey.outlooks(users) if _FORECAST_ERROR * each.tokens_per_s >= tokens_per_s)
            counts[users] = chain(survey.tight(users), (each.devices for each in hopeful))
        needs[users] = next(counts[users], float("inf"))

    def best_devices() -> float:
        found = cheapest_found(survey, tokens_per_s)
        return found.devices if found and found.estimate.speed.tokens_per_s >= tokens_per_s else float("inf")

    def improve(open_loads: list[int]) -> None:
        while True:
            bounds, least, best = {}, 1.0, best_devices()
            for users in sorted({*open_loads, *needs}):
                least = max(least, needs.get(users, 1))
                if users in open_loads and (bound := least * -(-total // users)) < best:
                    bounds[users] = bound, least
            if not bounds:
                return
            users = min(bounds, key=bounds.__getitem__)
            if users not in needs:
                unknown = [each for each in bounds if each not in needs]
                advance(unknown[len(unknown) // 2])
            elif needs[users] < bounds[users][1]:
                advance(users)
            elif (found := survey.serve(users, int(needs[users]))) and found.speed.tokens_per_s >= tokens_per_s:
                open_loads.remove(users)
            else:
                advance(users)

    # Doubling the users first gives bounds everywhere, and an answer to show if the search is interrupted.
    doubled: list[int] = []
    for users in loads:
        if not doubled or users >= 2 * doubled[-1] or users == total:
            doubled.append(users)
            advance(users)
            if needs[users] == float("inf"):
                break
    improve(doubled)
    improve(loads)
    if best_devices() == float("inf") and (alone := list(survey.outlooks(1))):
        survey.serve(1, max(alone, key=lambda each: each.tokens_per_s).devices)


def cheapest_tokens(survey: Survey, counts: Iterable[int], tokens_per_s: float) -> ServingEstimate | None:
    """Find the cheapest tokens at this speed or more, with any number of users. Returns None if it is out of reach."""

    def fast(count: int, users: int) -> bool:
        estimate = survey.serve(users, count)
        return estimate is not None and estimate.speed.tokens_per_s >= tokens_per_s

    found = (
        survey.serve(largest(partial(fast, count), 1, _most_users(survey, count) + 1), count)
        for count in counts
        if fast(count, 1)
    )
    return max(filter(None, found), key=lambda estimate: estimate.tokens_per_device_s, default=None)


def serve_doubling_users(survey: Survey, counts: Sequence[int]) -> None:
    """Serve 1, 2, 4, ... users, and the most that fit, on each count of devices."""
    for count in counts:
        most = _most_users(survey, count)
        for power in range(most.bit_length() + 1):
            survey.serve(min(2**power, most), count)


def _most_users(survey: Survey, devices: int) -> int:
    return survey.platform.capacity(replace(survey.workload, users=1), devices, survey.workload.context).most_users
