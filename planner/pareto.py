"""The search for the Pareto frontier on wafers: forecast many deployments, and map those that could lie on it."""

from collections.abc import Iterable, Iterator, Sequence

from waferscale.common.limits import MAX_BATCH
from waferscale.planner.platform import ServingEstimate
from waferscale.planner.survey import Outlook, Survey, outlook

_POINTS, _LEAST_SPACING = 6, 1.1
"""The frontier's range of speeds is divided into this many parts for a point each, but no closer than this ratio."""
_MOST_MAPPINGS = 24
_CHEAPER = 1.02
"""The users are doubled until twice in a row a token fails to be this much cheaper."""
_MARGIN = 1.04
"""A deployment that might beat a point by this much in both speed and cost, or lie this far past an end, is mapped."""
_NEARLY_FASTEST, _HOPELESS = 1.01, 1.08
_BETWEEN_DOUBLINGS = (0.75, 1.5)


def pareto(outlooks: Iterable[Outlook]) -> list[Outlook]:
    """Keep those that no other beats in both speed for each user and cost of a token, fastest first."""
    kept: list[Outlook] = []
    for each in sorted(outlooks, key=lambda each: (-each.tokens_per_s, -each.tokens_per_device_s)):
        if not kept or each.tokens_per_device_s > kept[-1].tokens_per_device_s:
            kept.append(each)
    return kept


def explore(survey: Survey) -> list[ServingEstimate]:
    """Map both ends of the frontier and evenly spaced points between them, and then whatever might beat those."""
    forecasts = {(each.users, each.devices): each for each in _outlooks(survey)}
    unmapped, errors = dict(forecasts), list[float]()

    def serve(chosen: Outlook) -> None:
        hoped = unmapped.pop((chosen.users, chosen.devices))
        if estimate := survey.serve(chosen.users, chosen.devices):
            errors.append(estimate.tokens_per_device_s / hoped.tokens_per_device_s)

    for chosen in _spaced(pareto(forecasts.values())):
        serve(chosen)
    while errors:
        found = pareto(map(outlook, survey.estimates))
        # The forecasts are taken to be as good as the luckiest has proved.
        gains = {each: max(errors) * _gain(each, found) for each in unmapped.values()}
        if not gains or gains[best := max(gains, key=gains.__getitem__)] < _MARGIN or len(errors) >= _MOST_MAPPINGS:
            break
        serve(best)
    return survey.estimates


def _gain(rival: Outlook, points: Sequence[Outlook]) -> float:
    """Give the most by which a deployment beats a point in both speed and cost, or passes an end of the frontier."""
    faster, cheaper = (
        rival.tokens_per_s / points[0].tokens_per_s,
        rival.tokens_per_device_s / points[-1].tokens_per_device_s,
    )
    return max(faster, cheaper, *(_lead(rival, each) for each in points))


def _outlooks(survey: Survey) -> list[Outlook]:
    """Double the users for as long as tokens get cheaper, and then look on either side of the cheapest."""
    found, users, stalls = list[Outlook](), 1, 0
    while stalls < 2 and users <= MAX_BATCH and (more := list(_while_hopeful(survey.outlooks(users), found))):
        best = max((each.tokens_per_device_s for each in found), default=0)
        stalls = 0 if max(each.tokens_per_device_s for each in more) > _CHEAPER * best else stalls + 1
        found, users = found + more, 2 * users
    if found:
        cheapest = max(found, key=lambda each: each.tokens_per_device_s).users
        between = {min(round(cheapest * part), MAX_BATCH) for part in _BETWEEN_DOUBLINGS}
        found += [
            each
            for users in sorted(between - {each.users for each in found})
            for each in _while_hopeful(survey.outlooks(users), found)
        ]
    return found


def _while_hopeful(outlooks: Iterable[Outlook], others: Sequence[Outlook]) -> Iterator[Outlook]:
    """Stop adding wafers once they make tokens dearer, and another deployment is clearly both faster and cheaper."""
    best = 0.0
    for each in outlooks:
        yield each
        if each.tokens_per_device_s < best and any(_lead(other, each) > _HOPELESS for other in others):
            return
        best = max(best, each.tokens_per_device_s)


def _lead(one: Outlook, other: Outlook) -> float:
    """Give the ratio by which one deployment beats another in both speed and cost."""
    return min(one.tokens_per_s / other.tokens_per_s, one.tokens_per_device_s / other.tokens_per_device_s)


def _spaced(frontier: Sequence[Outlook]) -> list[Outlook]:
    """Choose the two ends, and then the cheapest in each part of the range of speeds."""
    if not frontier:
        return []
    top, cheapest = frontier[0].tokens_per_s, frontier[-1]
    spacing = max((top / cheapest.tokens_per_s) ** (1 / _POINTS), _LEAST_SPACING)
    floors = (top / _NEARLY_FASTEST, *(top / spacing**part for part in range(1, _POINTS)))
    fastest, *others = ([each for each in frontier if each.tokens_per_s >= floor][-1] for floor in floors)
    return list(dict.fromkeys([fastest, cheapest, *others]))
