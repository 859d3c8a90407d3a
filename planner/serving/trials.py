"""A trial is one simulation of some traffic on some replicas, with the verdict on whether they keep up with it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from waferscale.planner.serving.designs import Design
from waferscale.planner.serving.simulation import Outcome, Pool, simulate
from waferscale.planner.serving.statistics import tpot_s, ttft_s
from waferscale.planner.serving.traffic import Traffic

_SATURATING_REQUESTS = 1000


@dataclass(frozen=True)
class Targets:
    """This `percentile` of requests must meet each target that is not None."""

    max_ttft_s: float | None = None
    tokens_per_s: float | None = None
    percentile: float = 99.0

    @property
    def max_tpot_s(self) -> float | None:
        return self.tokens_per_s and 1 / self.tokens_per_s

    def __bool__(self) -> bool:
        return bool(self.max_ttft_s or self.tokens_per_s)


@dataclass(frozen=True)
class Group:
    """Replicas of one design."""

    design: Design
    replicas: int

    @property
    def devices(self) -> int:
        return self.replicas * self.design.estimate.paid_devices

    @property
    def usd_per_hour(self) -> float | None:
        each = self.design.deployment.pricing.usd_per_hour
        return each and each * self.devices

    @property
    def pool(self) -> Pool:
        return Pool(self.design.server, self.replicas)


@dataclass(frozen=True, eq=False)
class Trial:
    traffic: Traffic
    targets: Targets
    main: Group
    prefill: Group | None = None
    """If there is a group for prompts, the main one only decodes."""

    @property
    def groups(self) -> tuple[Group, ...]:
        return (self.main, self.prefill) if self.prefill else (self.main,)

    @property
    def devices(self) -> int:
        return sum(group.devices for group in self.groups)

    @property
    def usd_per_hour(self) -> float | None:
        known = [usd for group in self.groups if (usd := group.usd_per_hour) is not None]
        return sum(known) if len(known) == len(self.groups) else None

    @cached_property
    def outcome(self) -> Outcome:
        return simulate(self.traffic, self.main.pool, self.prefill.pool if self.prefill else None)

    @cached_property
    def max_rate(self) -> float:
        """This is the rate at which the replicas finish such requests when there are always more waiting.

        By the stability condition of a queue, any lower rate is sustained, and at a higher one it grows without bound.
        """
        traffic = self.traffic
        cached_len = self.outcome.cached_len if traffic.blocks else traffic.prefix_len
        # Replicas do not slow each other, so a few in the same proportion stand for all.
        scale = min(group.replicas for group in self.groups)
        main, *prefill = (Pool(group.design.server, math.ceil(group.replicas / scale)) for group in self.groups)
        exact = min(group.replicas / pool.replicas for group, pool in zip(self.groups, (main, *prefill), strict=True))
        server, typical = main.server, traffic.typical
        held = server.kv_capacity_bytes // server.kv_bytes(typical.prompt_len + typical.output_len)
        # Requests of one length move in waves, so whole waves are timed, with one before them and one after.
        wave = main.replicas * int(max(1, min(held, server.most_users, _SATURATING_REQUESTS * 10)))
        timed = wave * math.ceil(_SATURATING_REQUESTS / wave)
        chosen = np.random.default_rng(0).permutation(np.arange(timed + 2 * wave) * len(traffic) // (timed + 2 * wave))
        flood = Traffic(
            np.zeros(len(chosen)), traffic.prompt_len[chosen], traffic.output_len[chosen], cached_len[chosen]
        )
        main = replace(main, server=replace(server, most_users=min(server.most_users, _SATURATING_REQUESTS * 10)))
        started = np.sort(simulate(flood, main, *prefill).first_token_s)
        return exact * timed / float(started[wave + timed] - started[wave])

    @property
    def sustained(self) -> bool:
        """A closed loop waits for its answers, and a lone request has no queue."""
        return bool(self.traffic.users) or len(self.traffic) == 1 or self.traffic.rate < self.max_rate

    @property
    def served_rate(self) -> float:
        if self.traffic.users or len(self.traffic) == 1:
            return len(self.traffic) / float(self.outcome.done_s.max())
        return min(self.traffic.rate, self.max_rate)

    @cached_property
    def tail_ttft_s(self) -> float:
        return float(np.percentile(ttft_s(self.outcome), self.targets.percentile))

    @cached_property
    def tail_tpot_s(self) -> float:
        return float(np.percentile(tpot_s(self.outcome), self.targets.percentile))

    @property
    def shortfall(self) -> float:
        """This is the larger ratio of a latency to its target."""
        targets = self.targets
        return max(self.tail_ttft_s / (targets.max_ttft_s or math.inf), self.tail_tpot_s * (targets.tokens_per_s or 0))

    @property
    def met(self) -> bool:
        return self.sustained and self.shortfall <= 1

    def on_first(self, requests: int) -> "Trial":
        return replace(self, traffic=self.traffic.first(requests))

    def at_rate(self, rate: float) -> "Trial":
        return replace(self, traffic=self.traffic.faster(rate / self.traffic.rate))
