"""How far a wafer's timing can be trusted: whether a measurement covers it, or it is a projection, and why."""

import math
from dataclasses import replace
from functools import cache

from waferscale.mapper.problem import Mapping
from waferscale.models.catalog import CATALOG
from waferscale.models.load import load_model
from waferscale.models.spec import ModelSpec
from waferscale.planner.published import LAYER_RUNS, SERVICE_SPEEDS
from waferscale.wafer.hardware.file import load_hardware
from waferscale.wafer.hardware.spec import Hardware

_MEASURED_KINDS = {"embed", "norm", "attention", "mlp", "head"}
_SMALLEST_SIDE, _LARGEST_SIDE = min(run.side for run in LAYER_RUNS), max(run.side for run in LAYER_RUNS)
_REACH = 2
"""The vendor's speeds are compared with those of layers up to this many times smaller or larger than its own."""


def projection(mapping: Mapping, users: int, prefill: str | None = None) -> tuple[str, ...]:
    """List what sets a timing apart from the measurements that the cycle model is fitted to. None: they cover it.

    `prefill` is the prompt's GEMM algorithm, if a prompt is timed.
    """
    problem = mapping.problem
    layers = [{shard.op.layer for shard in stage.shards} - {None} for stage in mapping.stages]
    sides = [
        side
        for stage, held in zip(mapping.stages, layers, strict=True)
        if held
        for side in (stage.region.rows, stage.region.columns)
    ]
    kinds = dict.fromkeys(op.kind for op in problem.spec.ops if op.kind not in _MEASURED_KINDS)
    reasons = {
        "hardware other than a WSE-2": not _same_cores(problem.hardware, "wse2"),
        "a batch": users > 1,
        "broadcast prefill, several times faster than MeshRT's measured prefill": prefill == "broadcast",
        f"{prefill} prefill": prefill in ("cannon", "summa"),
        "several layers to a stage": any(len(held) > 1 for held in layers),
        "a layer over several stages": sum(map(len, layers)) > problem.spec.layers,
        f"regions outside {_SMALLEST_SIDE} to {_LARGEST_SIDE} cores a side": min(sides) < _SMALLEST_SIDE
        or max(sides) > _LARGEST_SIDE,
        "weights that are not 16 bits": any(op.matrix_format.bits != 16 for op in problem.spec.ops),
        "fp32 activations": problem.activation_dtype == "fp32",
        f"other operators ({', '.join(kinds)})": bool(kinds),
    }
    return tuple(reason for reason, holds in reasons.items() if holds)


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


def _same_cores(hardware: Hardware, preset: str) -> bool:
    """Compare with a preset in all that decides a step's time. The mesh's size, its price and its name do not."""
    other = load_hardware(preset)
    ignored = ("name", "description", "width", "height", "spare_rows", "code_reserve_bytes", "power_w", "price_usd")
    return replace(hardware, **{key: getattr(other, key) for key in ignored}) == other
