"""Binary search for the last whole number at which a monotone predicate holds."""

import math
from collections.abc import Callable


def largest(holds: Callable[[int], bool], low: int, high: int, precision: float = 0.0) -> int:
    """Bisect between `low`, which holds, and `high`, which does not. `precision` is relative."""
    while high - low > max(1, low * precision):
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def largest_near(holds: Callable[[int], bool], guess: float, low: int, most: int, precision: float) -> int:
    """Gallop away from a guess until the answer, at most `most`, is enclosed, and then bisect."""
    high, stride, value = most + 1, 1 + 2 * precision, min(max(int(guess), low + 1), most)
    while low < value < high:
        if holds(value):
            low, value = value, min(math.ceil(value * stride), most)
        else:
            high, value = value, max(int(value / stride), low + 1)
        stride *= stride
    return largest(holds, low, high, precision)
