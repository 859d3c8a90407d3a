"""When replicas meet their targets: with headroom, in the steady state, and not by the luck of one run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from waferscale.planner.replicas import Replicas
from waferscale.planner.serving.traffic import Traffic
from waferscale.planner.serving.trials import Trial
from waferscale.planner.targets import LatencyTargets

_BATCHES, _STANDARD_ERRORS = 10, 2.3
"""A run is cut into this many parts to estimate its own error, and Student's t then gives 95% confidence."""
_FEWEST_MISSES = 20
"""A percentile is not known until a run is long enough to allow this many requests past it."""
_LONGEST_RUN = 100_000
_RATE_PRECISION = 1.03
_CLEARLY_WITHIN = 0.95
"""Times that are this far within their targets with the headroom are not checked again without it."""
_OVERLOADED = 1000
"""An overloaded queue's wait has no bound. It is ranked as this multiple of its load."""


class Verdict(NamedTuple):
    """The TTFT and the TPOT over their targets, with the headroom. Both are at most 1 only if the targets are met."""

    wait: float
    pace: float
    trial: Trial
    tried: Trial
    """This is the same with the headroom, or the start of that if it was enough to tell."""
    load: float = 1
    """This is the rate over the capacity if the replicas are overloaded."""

    @property
    def miss(self) -> float:
        return max(self.wait, self.pace)


@dataclass(frozen=True, eq=False)
class Demand:
    traffic: Traffic
    targets: LatencyTargets
    redraw: Callable[[int], Traffic] | None = None
    """This draws so many requests of the same kind. A trace has no more, and its percentiles are exact."""
    sample: Traffic | None = None
    """Replicas are tried out on these, if the requests are needlessly many for that."""

    @cached_property
    def padded(self) -> Traffic:
        """This is the traffic with its headroom. A closed loop or a single burst has no rate to raise."""
        traffic = self.sample or self.traffic
        return traffic.faster(1 + self.targets.headroom) if math.isfinite(traffic.rate) else traffic

    def judge(self, main: Replicas, prefill: Replicas | None) -> Verdict:
        """Try the replicas with the headroom and then, if they pass, at the real rate until the answer is known."""
        trial, tried = (Trial(each, self.targets, main, prefill) for each in (self.traffic, self.padded))
        # With transfers or prefixes, it takes the whole run to know the capacity.
        if prefill or self.traffic.prefix_len.any() or tried.sustained:
            start = tried.until_missed()
            if start is not tried:
                return Verdict(*start.ratios, trial, start)
        if not tried.sustained:
            load = min(tried.traffic.rate / tried.max_rate, _OVERLOADED)
            return Verdict(_OVERLOADED * load, 0, trial, tried, load)
        if (miss := max(tried.ratios)) > 1 or (miss < _CLEARLY_WITHIN and self._known(tried)):
            return Verdict(*tried.ratios, trial, tried)
        trial = self.settled(tried if self.padded is self.traffic else trial)
        doubts = self._doubts(trial)
        wait, pace = (max(ratio, 1.001 * doubt) for ratio, doubt in zip(trial.ratios, doubts, strict=True))
        return Verdict(wait, pace, trial, tried)

    def settled(self, trial: Trial) -> Trial:
        """Double the run until it is steady, and shows on which side of each target its percentile lies."""
        while self.redraw and 2 * len(trial.traffic) <= _LONGEST_RUN and trial.sustained and not self._known(trial):
            trial = replace(trial, traffic=self.redraw(2 * len(trial.traffic)))
        return trial

    def highest_rate(self, trial: Trial, met: bool) -> float | None:
        """Bisect for the highest rate at which the targets hold, given that they do at this one."""
        if not (trial.met and math.isfinite(rate := trial.traffic.rate)):
            return None
        tried = replace(trial, traffic=self.padded)
        low, high = rate * (1 + self.targets.headroom * met), trial.max_rate
        while high > low * _RATE_PRECISION:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if max(tried.at_rate(middle).until_missed().ratios) <= 1 else (low, middle)
        return low

    def _known(self, trial: Trial) -> bool:
        return not (trial.too_short or any(self._doubts(trial)))

    def _doubts(self, trial: Trial) -> tuple[bool, bool]:
        """Say of each target whether the share of requests that miss it may lie on either side of what is allowed.

        Neighbouring requests are alike, so the error comes from the differences between long parts of the run.
        """
        targets, allowed = self.targets, 1 - self.targets.percentile / 100

        def doubt(misses: np.ndarray) -> bool:
            if len(misses) < _BATCHES:
                return False
            shares = np.array([part.mean() for part in np.array_split(misses, _BATCHES)])
            error = shares.std(ddof=1) / math.sqrt(_BATCHES)
            too_short = allowed * len(misses) < _FEWEST_MISSES and 2 * len(misses) <= _LONGEST_RUN
            return bool(too_short or abs(shares.mean() - allowed) < _STANDARD_ERRORS * error)

        if not self.redraw:
            return False, False
        wait, pace = trial.misses
        return bool(targets.max_ttft_s and doubt(wait)), bool(targets.max_tpot_s and doubt(pace))
