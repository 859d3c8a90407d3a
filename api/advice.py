"""What a plan says beyond its answer: what better software might reach, and what would help with a missed target."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from waferscale.common.errors import InputError, NoFit
from waferscale.common.format import format_seconds
from waferscale.common.progress import Progress
from waferscale.options.choices import FOR_SALE
from waferscale.options.deployments import kind_of, read_deployment
from waferscale.options.table import arguments, options_of, pricing
from waferscale.planner.deployment import Deployment
from waferscale.planner.replicas import Design
from waferscale.planner.search.loads import answer, nearest
from waferscale.planner.search.shapes import Survey
from waferscale.planner.speed import Speed
from waferscale.planner.targets import LatencyTargets
from waferscale.results.plans import Advice, BestSchedule

_USUAL_ACCEPTANCE = 0.7
_WORTH_SAYING, _MOST_CHANGES = 0.95, 3
_PRICES = tuple(row.name for row in pricing.ROWS if row.multiple)
_OF_ONE_DEVICE = ("devices", "hw_set", *_PRICES)


def best_schedule(design: Design) -> BestSchedule | None:
    """Returns None unless the design has the service's schedule, which one that streams has not."""
    deployment, estimate = design.deployment, design.estimate
    if not (deployment.problem and deployment.problem.service) or (estimate.mapping and estimate.mapping.streams):
        return None
    change = {"schedule": "best"}
    try:
        speed = (
            _changed(deployment, {**deployment.options, **change})
            .platform.serve(estimate.workload, estimate.devices)
            .speed
        )
    except NoFit:
        return None
    gain = speed.total_tokens_per_s / estimate.speed.total_tokens_per_s
    return BestSchedule(speed.first_token_s, speed.tokens_per_s, gain, tuple(arguments(change)))


def would_help(
    deployment: Deployment,
    targets: LatencyTargets,
    question: Mapping[str, Any],
    tried: Sequence[str],
    progress: Progress,
) -> tuple[Advice, ...]:
    """Try changes on a lone request, and give those that come nearest to the targets, each as the `question` anew."""

    def lone(each: Deployment) -> Speed | None:
        design = answer(Survey(each, progress).shapes, nearest(targets))
        return design.estimate.speed if design else None

    found, asked = [], {**question, "hw": deployment.options["hw"]}
    now = lone(_changed(deployment, asked))
    for text, options in _changes(deployment, asked, tried) if now else ():
        with suppress(InputError):
            speed = lone(_changed(deployment, options))
            if now and speed and (shortfall := targets.shortfall(speed)) < _WORTH_SAYING * targets.shortfall(now):
                figures = f"{speed.tokens_per_s:,.0f} tokens/s and a TTFT of {format_seconds(speed.first_token_s)}"
                found.append((shortfall, Advice(f"{text}, a lone request gets {figures}", deployment.spell(options))))
    return tuple(advice for _, advice in sorted(found, key=lambda each: each[0])[:_MOST_CHANGES])


def _changes(
    deployment: Deployment, asked: dict[str, Any], tried: Sequence[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    if not deployment.speculation:
        draft = {"draft_head": True, "acceptance": _USUAL_ACCEPTANCE}
        yield f"With a draft head whose tokens are kept with a chance of {_USUAL_ACCEPTANCE:.0%}", asked | draft
    wide = any(op.matrix_format.bits > 8 for op in deployment.spec.ops if op.layer is not None)
    if narrower := ({"dtype": "fp8"} if wide else {}) | ({"kv_dtype": "fp8"} if deployment.kv_dtype != "fp8" else {}):
        yield "In fp8" if wide else "With the KV cache in fp8", asked | narrower
    for hw in (each for each in FOR_SALE if each not in tried):
        yield f"On {hw}", _applying_to(hw, asked, without=_OF_ONE_DEVICE) | {"hw": hw}


def _applying_to(hw: str, options: Mapping[str, Any], without: Sequence[str]) -> dict[str, Any]:
    rows, kinds = options_of("plan"), (None, kind_of(hw))
    return {key: value for key, value in options.items() if key not in without and rows[key].only_for in kinds}


def _changed(deployment: Deployment, options: Mapping[str, Any]) -> Deployment:
    """Read other options for the same requests."""
    plain = _applying_to(options["hw"], options, without=("prefix_len", "seed", *_PRICES))
    return replace(read_deployment(deployment.argument, plain), workload=deployment.workload)
