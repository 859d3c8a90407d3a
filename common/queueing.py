"""How prompts and decode steps share a pipeline's busiest stage in a closed loop, by the utilisation law.

Each user sends a new request as soon as the last is answered, so in the course of one request every other user
brings one prompt. Prefill chunks first take the time for which the stage is idle between tokens, and only the rest
delays those tokens. The mapper minimises the same formulas that the planner reports. Times are in any one unit.
"""

from typing import NamedTuple


class Delays(NamedTuple):
    token: float
    """Other users' prompts add this much to each token."""
    prompt: float
    """A prompt that runs in the gaps waits this long for other users' tokens."""


def delays(users: int, output_len: int, step: float, idle: float, blocking: float) -> Delays:
    """The busiest stage is `idle` for part of each token's `step`, and a prompt needs it for `blocking`."""
    offered = (users - 1) * blocking / output_len
    backfilled = min(offered, idle)
    if not backfilled:
        return Delays(offered, 0.0)
    # As in a priority queue, work of low priority takes 1 / (1 - the utilisation of the rest) times as long.
    decoding = (step - idle) * (users - 1) / users
    late = offered - backfilled
    return Delays(late, blocking * backfilled / offered * decoding / (step + late - decoding))
