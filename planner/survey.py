"""The deployments of one replica that a search has looked at: each forecast once, and each served once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

from waferscale.common.format import counted
from waferscale.common.limits import MAX_WAFERS
from waferscale.planner.platform import Platform, ServingEstimate, Workload
from waferscale.planner.speed import Speed

INTERRUPTED = "The search was interrupted, and this is the best that it had found."
_STRIDE, _WIDEST = 10, 8
"""Counts of wafers are a tenth apart, up to this multiple of the least that hold the bytes."""
_GAIN = 1.005
"""More wafers are tried until two counts in a row fail to be this much faster."""


@runtime_checkable
class Forecasting(Protocol):
    """A platform on which serving takes a mapping, and which can estimate its outcome far sooner."""

    @property
    def can_forecast(self) -> bool: ...

    def least(self, workload: Workload) -> int:
        """Count the devices that the bytes alone need."""

    def forecast(self, workload: Workload, devices: int) -> Speed | None:
        """Estimate the speed, mostly a little too high. None says that the devices seem too few."""


class Outlook(NamedTuple):
    """What some users on some devices get, by a forecast or as served."""

    users: int
    devices: int
    tokens_per_s: float
    tokens_per_device_s: float


class Survey:
    def __init__(self, platform: Platform, workload: Workload, devices: int | None, tell: Callable[[], None]) -> None:
        """`devices` fixes the size of a replica. `tell` is called before each slow step."""
        self.platform, self.workload, self.devices, self._tell = platform, workload, devices, tell
        self.forecaster = platform if isinstance(platform, Forecasting) and platform.can_forecast else None
        self._served: dict[tuple[int, int], ServingEstimate | None] = {}
        self._forecast: set[tuple[int, int]] = set()

    @property
    def estimates(self) -> list[ServingEstimate]:
        return [estimate for estimate in self._served.values() if estimate]

    def serve(self, users: int, devices: int) -> ServingEstimate | None:
        if (users, devices) not in self._served:
            self._tell()
            load = replace(self.workload, users=users)
            fits = self.platform.fits(load, devices)
            self._served[users, devices] = self.platform.serve(load, devices) if fits else None
        return self._served[users, devices]

    def outlooks(self, users: int) -> Iterator[Outlook]:
        """Yield the counts of devices that hold these users, rising, for as long as more are faster."""
        load, best, stalls = replace(self.workload, users=users), 0.0, 0
        for count in self._counts(load):
            if self.forecaster and (speed := self.forecaster.forecast(load, count)):
                self._tell()
                self._forecast.add((users, count))
                yield Outlook(users, count, speed.tokens_per_s, speed.total_tokens_per_s / count)
                gain = max(speed.tokens_per_s, load.output_len / speed.request_s)
                best, stalls = max(best, gain), 0 if gain > _GAIN * best else stalls + 1
                if stalls == 2:
                    return
            elif (self.devices or not self.forecaster) and (estimate := self.serve(users, count)):
                yield outlook(estimate)

    def tight(self, users: int) -> Iterator[int]:
        """Yield the counts that may hold these users, but so narrowly that there is no forecast."""
        load = replace(self.workload, users=users)
        for count in self._counts(load) if self.forecaster else ():
            if self.forecaster and self.forecaster.forecast(load, count):
                return
            yield count

    def summary(self, device: str) -> str:
        """Say what was searched."""
        served = {key for key, estimate in self._served.items() if estimate}
        if not (seen := served | self._forecast):
            return "nothing"
        users, counts = ({key[axis] for key in seen} for axis in (0, 1))
        text = f"{counted(len(seen), 'deployment')}, of {_span(users, 'user')} on {_span(counts, device)} a replica"
        return f"{text}, and mapped the {len(served):,} with the best forecasts" if self._forecast else text

    def _counts(self, load: Workload) -> Iterable[int]:
        if self.devices:
            return [self.devices]
        if self.forecaster:
            return _rising(self.forecaster.least(load))
        fewest = self.platform.fewest(load)
        usual = sizes(self.platform, load, None) if fewest else ()
        return sorted({count for count in (fewest, *usual) if count and fewest and count >= fewest})


def outlook(estimate: ServingEstimate) -> Outlook:
    return Outlook(estimate.workload.users, estimate.devices, estimate.speed.tokens_per_s, estimate.tokens_per_device_s)


def sizes(platform: Platform, workload: Workload, devices: int | None) -> list[int]:
    """List the usual counts of devices for one replica, or none if even one user cannot be held."""
    alone = replace(workload, users=1)
    if devices:
        return [devices] if platform.fits(alone, devices) else []
    fewest = platform.fewest(alone)
    return list(platform.sizes(fewest)) if fewest else []


def _rising(least: int) -> Iterator[int]:
    count = least
    while count <= min(_WIDEST * least, MAX_WAFERS):
        yield count
        count += max(1, count // _STRIDE)


def _span(values: set[int], noun: str) -> str:
    most = counted(max(values), noun)
    return most if len(values) == 1 else f"{min(values):,} to {most}"
