"""The measurements that are most like a wafer's timing, their errors, and what sets the timing apart from them."""

import math
from dataclasses import replace
from functools import cache

from waferscale.mapper.batching import request_time
from waferscale.mapper.problem import Mapping
from waferscale.models.catalog import CATALOG
from waferscale.models.load import load_model
from waferscale.models.spec import ModelSpec
from waferscale.planner.published import LAYER_RUNS, PROMPT_RUNS, SERVICE_SPEEDS, TENSTORRENT_RUNS, WAFERLLM_CONTEXT
from waferscale.planner.ranges import Evidence, Spread
from waferscale.wafer.hardware.file import ENERGY_AND_COST, load_hardware
from waferscale.wafer.hardware.spec import Hardware

# `validate` prints the runs behind these spreads, and tests/api/test_validation.py holds them to it.
LAYERS = Evidence("WaferLLM's layers on a WSE-2", Spread(0.98, 1.02), Spread(0.98, 1.04), WAFERLLM_CONTEXT)
SERVICE = Evidence(
    "the vendor's service and MeshRT on WSE-3",
    prompt=Spread(0.68, 1.53),
    decode=Spread(0.89, 1.36),
    longest=max(run.prompt_len for run in PROMPT_RUNS),
)
TENSTORRENT = Evidence("Llama on Tenstorrent's chips", Spread(1.4, 2.4), Spread(1.4, 2.4), 65_537)
_DENSE_KINDS = {"embed", "norm", "attention", "mlp", "head"}
_SERVED_KINDS = {*_DENSE_KINDS, "router", "experts"}
_SIDES = range(min(run.side for run in LAYER_RUNS), max(run.side for run in LAYER_RUNS) + 1)
_LEAST_LAYER_MACS = 10**8
"""A token takes at least this many multiply-adds in a layer of each model that the service was measured with."""
_REACH = 2
"""The vendor's speeds are compared with those of layers up to this many times smaller or larger than its own."""


def evidence(mapping: Mapping, users: int, span: int, prefill: str | None = None, queued: bool = False) -> Evidence:
    """`prefill` is the prompt's GEMM algorithm, if a prompt is timed. If users are `queued` for the slowest stage, its
    period sets their speed as it does a prompt's, and they have a prompt's error.
    """
    problem, spec = mapping.problem, mapping.problem.spec
    layers = [{shard.op.layer for shard in stage.shards} - {None} for stage in mapping.stages]
    regions = [stage.region for stage, held in zip(mapping.stages, layers, strict=True) if held]
    shared, split = any(len(held) > 1 for held in layers), sum(map(len, layers)) > spec.layers
    kinds = dict.fromkeys(op.kind for op in spec.ops)
    wse3 = _same_cores(problem.hardware, "wse3")  # Then no other preset need be read.
    if (
        not wse3
        and _same_cores(problem.hardware, "wse2")
        and not mapping.streams
        and not (users > 1 or shared or split or span > LAYERS.longest)
        and prefill in (None, "meshgemm")
        and all(region.rows in _SIDES and region.columns in _SIDES for region in regions)
        and all(op.matrix_format.bits == 16 for op in spec.ops)
        and problem.activation_dtype != "fp32"
        and kinds.keys() <= _DENSE_KINDS
    ):
        return LAYERS
    if not wse3 and any(_same_cores(problem.hardware, name) for name in {run.hardware for run in TENSTORRENT_RUNS}):
        return TENSTORRENT.beyond({"a prompt": prefill is not None, "other models": not kinds.keys() <= _DENSE_KINDS})
    others = [kind for kind in kinds if kind not in _SERVED_KINDS]
    traits = {
        "hardware other than a WSE-3": not wse3,
        "the mapper's own schedule": not problem.service,
        "streaming from DRAM": mapping.streams,
        "several users at once": users > 1,
        f"{prefill} prefill": prefill not in (None, "broadcast"),
        "several layers to a stage": shared,
        "a layer over several stages": split,
        "smaller layers": _layer_macs(spec) < _LEAST_LAYER_MACS,
        "fp32 activations": problem.activation_dtype == "fp32",
        f"other operators ({', '.join(others)})": bool(others),
    }
    found = SERVICE.beyond(traits).for_requests(span, cached=bool(problem.lengths and problem.lengths.prefix))
    return replace(found, decode=found.prompt) if queued else found


def request_evidence(mapping: Mapping) -> Evidence:
    """Give the evidence for a mapping whose problem has the lengths of its requests."""
    time, lengths = request_time(mapping), mapping.problem.lengths
    assert lengths
    prefill = time.batching.product if time.batching.chunk else None
    return evidence(mapping, time.users, lengths.mean_context, prefill, queued=time.step > time.latency)


def beyond_reported(mapping: Mapping, tokens_per_s: float) -> str | None:
    """Give a note if a dense model decodes faster than the vendor's launch speeds imply for layers of its size.

    The time of a layer is interpolated between the two reported models, on logarithmic axes.
    """
    spec, ((small, quick), (large, slow)) = mapping.problem.spec, _reported_layers()
    size = _layer_macs(spec)
    comparable = _same_cores(mapping.problem.hardware, SERVICE_SPEEDS[0].hardware) and mapping.problem.can_shard_tokens
    if not (comparable and small / _REACH <= size <= large * _REACH):
        return None
    implied = 1 / (spec.layers * quick * (slow / quick) ** math.log(size / small, large / small))
    if tokens_per_s <= implied:
        return None
    return (
        f"This mapping beats what real systems have reported: {tokens_per_s:,.0f} tokens/s is modelled, "
        f"{tokens_per_s / implied:.2f} times the {implied:,.0f} that the vendor's launch speeds for 16-bit Llama "
        "8B and 70B imply for layers of this size and number. See `waferscale validate`."
    )


@cache
def _reported_layers() -> list[tuple[float, float]]:
    """Give each reported model's multiply-adds and seconds a layer."""
    layers = []
    for each in SERVICE_SPEEDS:
        one = load_model(each.model, overrides=["num_hidden_layers=1"]).spec  # All their layers are alike.
        layers.append((_layer_macs(one), 1 / (each.tokens_per_s * CATALOG[each.model].config["num_hidden_layers"])))
    return layers


def _layer_macs(spec: ModelSpec) -> float:
    return sum(op.matmul_macs() for op in spec.ops if op.layer is not None) / spec.layers


_preset = cache(load_hardware)


def _same_cores(hardware: Hardware, preset: str) -> bool:
    """Compare with a preset in all that decides a step's time. The mesh's size, its price and its name do not."""
    other = _preset(preset)
    ignored = ["name", "description", "width", "height", "spare_rows", "code_reserve_bytes", "schedule"]
    ignored += (*ENERGY_AND_COST, *(key for key in vars(other) if key.startswith("dram")))
    ignored += () if hardware.has_boundaries else ("reticle_width", "reticle_height")
    return replace(hardware, **{key: getattr(other, key) for key in ignored}) == other
