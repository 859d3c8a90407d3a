"""The step times that the simulation asks of a platform, and the tables that make them quick to look up."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, Protocol


class PrefillCost(NamedTuple):
    """The cost of one prompt's new tokens."""

    busy_s: float
    """They hold the busiest stage for this long. On GPUs with one stage, it is what they add to their steps."""
    drain_s: float
    """The last chunk then takes this much longer to leave the pipeline."""
    steps: float
    """Chunked prefill spreads them over this many steps. Below 1, they leave room in their step for other prompts."""


class StepTimes(Protocol):
    """The times of one replica, from the cycle model or the GPU model."""

    def decode(self, users: int, context: float) -> tuple[float, float]:
        """Time a step of any number of users, or none, and the part of it for which the busiest stage is idle."""

    def prefill(self, tokens: int, prefix_len: int, users: int, ahead: int) -> PrefillCost:
        """Time `tokens` after a cached prefix, while `users` decode and `ahead` other prompts wait for a step."""


class Table:
    """Bilinear interpolation of a slow function that gives two numbers. It is called only at the knots in use."""

    def __init__(self, function: Callable[[int, int], tuple[float, float]], xs: Sequence[int], ys: Sequence[int]):
        self._function, self._xs, self._ys = cache(function), xs, ys

    def __call__(self, x: float, y: float) -> tuple[float, float]:
        x0, x1, u = around(self._xs, x)
        y0, y1, v = around(self._ys, y)
        at = self._function
        (a, e), (b, f), (c, g), (d, h) = at(x0, y0), at(x1, y0), at(x0, y1), at(x1, y1)
        return (
            (1 - v) * (a + u * (b - a)) + v * (c + u * (d - c)),
            (1 - v) * (e + u * (f - e)) + v * (g + u * (h - g)),
        )


def around(knots: Sequence[int], value: float) -> tuple[int, int, float]:
    """Return the knots on either side of a value, and how far it lies from the first to the second."""
    at = min(bisect_left(knots, value), len(knots) - 1)
    high = knots[at]
    if not at or high == value:
        return high, high, 0.0
    low = knots[at - 1]
    return low, high, (value - low) / (high - low)


def geometric(least: int, most: int, ratio: float, *also: int) -> list[int]:
    """List knots up to `most`, each about `ratio` times the last, and any others that should be exact."""
    knots, value = {most, *(knot for knot in also if knot <= most)}, float(least)
    while value < most:
        knots.add(round(value))
        value *= ratio
    return sorted(knots)
