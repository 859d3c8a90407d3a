"""A trial is one simulation of some traffic on some replicas, with the verdict on whether they keep up with it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from waferscale.planner.serving.designs import Design
from waferscale.planner.serving.replica import Server
from waferscale.planner.serving.simulation import Pool, SimulationOutcome, simulate
from waferscale.planner.serving.statistics import tpot_s, ttft_s
from waferscale.planner.serving.traffic import Traffic

_TIMED_REQUESTS, _MOST_IN_HAND = 1000, 10_000


@dataclass(frozen=True)
class LatencyTargets:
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
class ReplicaSet:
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
    targets: LatencyTargets
    main: ReplicaSet
    prefill: ReplicaSet | None = None
    """If there is a group for prompts, the main one only decodes."""

    @property
    def groups(self) -> tuple[ReplicaSet, ...]:
        return (self.main, self.prefill) if self.prefill else (self.main,)

    @property
    def devices(self) -> int:
        return sum(group.devices for group in self.groups)

    @property
    def usd_per_hour(self) -> float | None:
        known = [usd for group in self.groups if (usd := group.usd_per_hour) is not None]
        return sum(known) if len(known) == len(self.groups) else None

    @cached_property
    def outcome(self) -> SimulationOutcome:
        return simulate(self.traffic, self.main.pool, self.prefill.pool if self.prefill else None)

    @cached_property
    def max_rate(self) -> float:
        """This is the rate at which the replicas finish such requests when there are always more waiting.

        By the stability condition of a queue, any lower rate is sustained, and at a higher one it grows without bound.
        """
        traffic, main, entry = self.traffic, self.main, self.groups[-1]
        if traffic.blocks:
            traffic = replace(traffic, blocks=None, prefix_len=self.outcome.cached_len)
        if self.prefill:
            prompts = replace(traffic, output_len=np.ones_like(traffic.output_len))
            decoding = replace(traffic, prefix_len=np.maximum(traffic.prompt_len - 1, 0))
            rates = [entry.replicas * saturation_rate(entry.design.server, prompts)]
            rates += [main.replicas * saturation_rate(main.design.server, decoding)]
        else:
            rates = [main.replicas * saturation_rate(main.design.server, traffic)]
        if self.prefill or entry.design.server.host_bytes:
            # A transfer holds a link at each end, and the loads from the host share the sender's.
            outcome, io_rate = self.outcome, entry.design.server.io_bytes_per_s
            sending_s = outcome.transfer_bytes / min(io_rate, main.design.server.io_bytes_per_s)
            busy_s = max((sending_s + outcome.host_loaded_bytes / io_rate) / entry.replicas, sending_s / main.replicas)
            rates += [len(traffic) / busy_s] if busy_s else []
        return min(rates)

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


def saturation_rate(server: Server, traffic: Traffic) -> float:
    """Flood one replica with an even sample of the requests, their prefixes in place, and time their starts."""
    typical = traffic.typical
    held = server.kv_capacity_bytes // server.kv_bytes(typical.prompt_len + typical.output_len)
    server = replace(server, most_users=min(server.most_users, _MOST_IN_HAND), host_bytes=0)
    # Requests of one length move in waves, so whole waves are timed, with one before them and one after.
    wave = int(max(1, min(held, server.most_users)))
    timed = wave * math.ceil(_TIMED_REQUESTS / wave)
    count = timed + 2 * wave
    chosen = np.random.default_rng(0).permutation(np.arange(count) * len(traffic) // count)
    prompt_len, output_len, prefix_len = (
        each[chosen] for each in (traffic.prompt_len, traffic.output_len, traffic.prefix_len)
    )
    flood = Traffic(np.zeros(count), prompt_len, output_len, prefix_len)
    started = np.sort(simulate(flood, Pool(server, 1)).first_token_s)
    return timed / float(started[wave + timed] - started[wave])
