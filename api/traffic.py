"""Read the options that say which requests a simulation serves."""

import os
from dataclasses import dataclass

from waferscale.api.lengths import cached_tokens
from waferscale.api.options import Options
from waferscale.common.errors import InputError
from waferscale.common.flags import flag
from waferscale.common.format import counted, format_seconds
from waferscale.planner.platform import Workload
from waferscale.planner.serving.traces import read_trace
from waferscale.planner.serving.traffic import Traffic, closed_loop, poisson

_FEWEST_REQUESTS, _MOST_REQUESTS = 5000, 50_000
_RUN_S_PER_TOKEN = 0.5
"""Poisson arrivals last this long for each token of an answer, which is 25 answers' time at 50 tokens/s."""
_REQUESTS_PER_USER = 10
_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@dataclass(frozen=True)
class TrafficSource:
    traffic: Traffic
    description: str


def read_replay(options: Options) -> TrafficSource | None:
    """Read the trace, if there is one, at the speed and with the prefixes that are asked for."""
    if "requests" not in options:
        if "trace_speed" in options:
            raise InputError("--trace-speed only matters with --requests FILE.")
        return None
    for key in sorted(options.keys() & {"prompt_len", "output_len", "num_requests"}):
        raise InputError(f"{flag(key)} has no bearing on a trace, which gives its own requests: leave it out.")
    if options.keys() >= {"request_rate", "trace_speed"}:
        raise InputError("--request-rate and --trace-speed both set the trace's speed: give one of them.")
    traffic, unit = read_trace(options["requests"])
    if (context := options.value("context")) and context < traffic.longest:
        raise InputError(
            f"--context {context:,} cannot hold the trace's longest request, of {traffic.longest:,} tokens."
        )
    span_s, speed = float(traffic.arrival_s[-1]), options.value("trace_speed") or 1
    if "request_rate" in options:
        if not span_s:
            raise InputError("--request-rate cannot scale a trace whose requests all have the same time.")
        speed = options.value("request_rate") / traffic.rate
    if "prefix_len" in options:
        if traffic.blocks or traffic.prefix_len.any():
            raise InputError("The trace says itself what is cached: leave out --prefix-len.")
        traffic = traffic.with_prefixes(cached_tokens(options["prefix_len"]))
    description = (
        f"{counted(len(traffic), 'request')} of {os.fspath(options['requests'])}, whose times, read as "
        f"{_UNITS.get(unit, unit)}, span {format_seconds(span_s)}"
    )
    return TrafficSource(
        traffic.faster(speed), description if speed == 1 else f"{description}, at {speed:.3g} times the speed"
    )


def generate(options: Options, workload: Workload) -> TrafficSource:
    """Make requests of the workload's lengths, which arrive at random or come from its users in a closed loop."""
    rate, count = options.value("request_rate"), options.value("num_requests")
    if rate:
        usual = min(max(round(rate * workload.output_len * _RUN_S_PER_TOKEN), _FEWEST_REQUESTS), _MOST_REQUESTS)
        traffic = poisson(rate, count or usual, workload, options.value("seed"))
        return TrafficSource(traffic, f"{len(traffic):,} Poisson arrivals, seed {options.value('seed')}")
    if count and count < workload.users:
        raise InputError(f"--num-requests {count:,} is fewer than the {workload.users:,} users of --batch.")
    each = max(1, min(_REQUESTS_PER_USER, _MOST_REQUESTS // workload.users))
    traffic = closed_loop(workload, count or each * workload.users)
    return TrafficSource(traffic, f"{len(traffic):,} requests from {counted(workload.users, 'user')} in a closed loop")
