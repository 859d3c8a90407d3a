"""Lays out the Pareto frontiers of speed against cost, on logarithmic axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from waferscale.planner.deployment import Point
from waferscale.planner.frontier import Curve

_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 930, 20, 540
_PADDING = 1.35
"""An axis reaches past its data by this ratio."""
_LABEL_WIDTH, _LABEL_HEIGHT = 34, 20


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float
    start_px: int
    end_px: int

    def at(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start_px + share * (self.end_px - self.start_px), 1)

    @property
    def ticks(self) -> list[float]:
        """Ticks are round values, and are sparser when the axis spans more powers of ten."""
        low, high = math.log10(self.low), math.log10(self.high)
        digits = range(1, 10) if high - low < 1 else (1, 2, 5) if high - low < 4 else (1,)
        values = (digit * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for digit in digits)
        return [value for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Marker:
    point: Point
    x: float
    y: float
    labelled: bool
    """It is false where the label would cover an earlier one."""


@dataclass(frozen=True)
class Chart:
    speed: LogAxis
    cost: LogAxis
    lines: tuple[tuple[Marker, ...], ...]
    """Each curve has a line, which is empty if it has no price or no points."""


def chart(curves: Sequence[Curve]) -> Chart | None:
    priced = [[(point, usd) for point in curve.points if (usd := point.usd_per_million_tokens)] for curve in curves]
    if not any(priced):
        return None
    speed = _axis([point.tokens_per_s for line in priced for point, _ in line], _LEFT, _RIGHT)
    cost = _axis([usd for line in priced for _, usd in line], _BOTTOM, _TOP)
    labels: list[tuple[float, float]] = []

    def marker(point: Point, usd: float) -> Marker:
        x, y = speed.at(point.tokens_per_s), cost.at(usd)
        clear = all(abs(x - left) > _LABEL_WIDTH or abs(y - top) > _LABEL_HEIGHT for left, top in labels)
        if clear:
            labels.append((x, y))
        return Marker(point, x, y, clear)

    return Chart(speed, cost, tuple(tuple(marker(*each) for each in line) for line in priced))


def _axis(values: Sequence[float], start_px: int, end_px: int) -> LogAxis:
    return LogAxis(min(values) / _PADDING, max(values) * _PADDING, start_px, end_px)
