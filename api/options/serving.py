"""The options of the serving simulation. Giving any of them asks for one in place of the analytic plan."""

from functools import partial

from waferscale.api.options.option import Option, count, number, or_auto
from waferscale.common.errors import InputError
from waferscale.common.limits import MAX_CONTEXT, MAX_DEVICES, MAX_REQUESTS
from waferscale.common.units import Typed, parse_bytes, parse_seconds


def _duration(value: Typed, flag: str) -> float:
    if not (seconds := parse_seconds(value, flag)):
        raise InputError(f"{flag} must be more than 0, such as 500ms.")
    return seconds


def _percentile(value: Typed, flag: str) -> float:
    return float(number(least=1, most=100)(str(value).strip().lower().removeprefix("p").removesuffix("%"), flag))


_serving = partial(Option, commands=("plan", "sweep"))
_RATIO, _DEVICES = number(least=1e-6, most=1e6), or_auto(count(most=MAX_DEVICES))

ROWS = (
    _serving("request_rate", "R", "Simulate Poisson arrivals of R requests a second, or scale a trace to R.", _RATIO),
    _serving("requests", "FILE", "Replay a trace: Azure's, BurstGPT's, Mooncake's, or your own CSV or JSON Lines."),
    _serving("trace_speed", "X", "Replay the trace X times as fast.", _RATIO),
    _serving("simulate", None, "Simulate the --batch users, for percentiles of their latency."),
    _serving("num_requests", "N", "Requests to simulate, without a trace.", count(least=10, most=MAX_REQUESTS)),
    _serving("max_ttft", "TIME", "Find the cheapest deployment whose TTFT is at most this.", _duration),
    _serving("percentile", "P", "The percentage of simulated requests that must meet each target.", _percentile, 99),
    _serving("prefill_hw", "NAME|FILE", "Disaggregate: run prefill on this hardware, and transfer the KV cache."),
    _serving("prefill_devices", "N", "Devices in one prefill replica. Default: the fewest that fit.", _DEVICES),
    _serving("prefill_replicas", "N", "Prefill replicas. Default: 1, or what the targets need.", _DEVICES),
    _serving(
        "host_cache", "SIZE", "Host memory in each replica for the KV cache of prefixes.", partial(parse_bytes, least=1)
    ),
    _serving(
        "max_batched_tokens",
        "N",
        "Prompt tokens in a simulated step on GPUs.",
        count(least=16, most=MAX_CONTEXT),
        8192,
        only_for="gpu",
    ),
)
