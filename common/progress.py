"""How a long call reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""A callback that takes the name of the current task and the part of it that is done."""


def quietly(task: str, done: float) -> None:
    """Ignore progress, for a caller who wants none."""
