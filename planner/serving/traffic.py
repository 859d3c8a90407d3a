"""The requests that a simulation serves: Poisson arrivals, a trace, or a closed loop of users."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from waferscale.planner.platform import Workload

Seconds = NDArray[np.float64]
Tokens = NDArray[np.int64]

_ARRAYS = ("arrival_s", "prompt_len", "output_len", "prefix_len")
BLOCK_TOKENS = 512
"""A trace names each block of this many prompt tokens by a hash, as Mooncake's does."""


@dataclass(frozen=True, eq=False)
class Traffic:
    """Requests in their order of arrival, with an entry for each in every array."""

    arrival_s: Seconds
    prompt_len: Tokens
    output_len: Tokens
    prefix_len: Tokens
    """This many tokens of the prompt are known to be cached."""
    blocks: Sequence[Sequence[int]] | None = None
    """With the hashes of each prompt's blocks, the prefix cache decides what is cached."""
    users: int | None = None
    """In a closed loop only this many requests arrive by the clock. Each of the others is sent when one is answered."""

    def __len__(self) -> int:
        return len(self.arrival_s)

    @property
    def rate(self) -> float:
        """This is the mean number of arrivals a second. It is infinite if they all come at once."""
        span_s = float(self.arrival_s[-1] - self.arrival_s[0])
        return (len(self) - 1) / span_s if span_s else math.inf

    @cached_property
    def longest(self) -> int:
        """The longest request has this many tokens, prompt and output together."""
        return int((np.maximum(self.prompt_len, 1) + np.maximum(self.output_len, 1)).max())

    @cached_property
    def typical(self) -> Workload:
        """This is one user who sends the mean request, with room for the longest."""
        prompt, output = (max(1, int(tokens.mean())) for tokens in (self.prompt_len, self.output_len))
        return Workload(1, prompt, output, self.longest, min(int(self.prefix_len.mean()), prompt - 1))

    def faster(self, factor: float) -> "Traffic":
        return replace(self, arrival_s=self.arrival_s / factor)

    def first(self, count: int) -> "Traffic":
        return replace(
            self, **{name: getattr(self, name)[:count] for name in _ARRAYS}, blocks=self.blocks and self.blocks[:count]
        )

    def with_prefixes(self, cached: Callable[[int], int]) -> "Traffic":
        """Give each prompt a cached prefix, by its length. Its last token is always computed."""
        prefixes = [max(0, min(cached(tokens), tokens - 1)) for tokens in self.prompt_len.tolist()]
        return replace(self, prefix_len=np.array(prefixes))


def poisson(rate: float, count: int, workload: Workload, seed: int) -> Traffic:
    """Draw Poisson arrivals, scaled so that their mean rate is exact. One seed gives one pattern at every rate."""
    gaps = np.random.default_rng(seed).exponential(size=count - 1)
    times = np.concatenate(([0.0], np.cumsum(gaps)))
    return _alike(times * ((count - 1) / rate / times[-1]), workload)


def closed_loop(workload: Workload, count: int) -> Traffic:
    """Start all the users at once, as a load generator does."""
    return replace(_alike(np.zeros(count), workload), users=workload.users)


def _alike(arrival_s: Seconds, workload: Workload) -> Traffic:
    lengths = workload.prompt_len, workload.output_len, workload.prefix_len
    prompt, output, prefix = (np.full(len(arrival_s), tokens) for tokens in lengths)
    return Traffic(arrival_s, prompt, output, prefix)
