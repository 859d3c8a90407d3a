"""The floor plan says which wafers to draw, and where the stages lie on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from waferscale.api import summaries
from waferscale.api.results import FitFailure, Rectangle
from waferscale.mapper.schedule import Phase
from waferscale.wafer.analysis.traffic import Passes, link_bytes
from waferscale.wafer.hardware.spec import Hardware

_MOST_MISSING_WAFERS = 24
_LOST_BELOW = 0.2
"""Stages that cover less than this fraction of a wafer are drawn enlarged."""


class Programmed(Protocol):
    """Any result that has a Program meets this protocol: a mapped model, or a hand-written mesh program."""

    @property
    def _passes(self) -> Sequence[Passes]: ...

    @property
    def _hardware(self) -> Hardware: ...


@dataclass(frozen=True)
class Floor:
    width: int
    height: int
    wafers: int
    sram_bytes: int
    code_reserve_bytes: int
    stages: tuple[Rectangle, ...]
    """Each is a `StageSummary`, unless the model does not fit."""
    labels: tuple[str, ...]
    """These are the stages' names, shortened."""
    view: tuple[int, int]
    """This many cores of a wafer are shown first: all of them, unless the stages would be lost on it."""
    overflow_wafers: float
    """What found no room would fill this many more wafers."""
    missing: tuple[float, ...]
    """The overflow would fill these fractions of the first few extra wafers."""


def floor_plan(result: Programmed | FitFailure) -> Floor:
    hardware = result._hardware
    stages: tuple[Rectangle, ...]
    if isinstance(result, FitFailure):
        stages, overflow = result.failure.placed, _overflow_wafers(result)
    else:
        stages, overflow = summaries.stages([Phase(tuple(result._passes), 0)]), 0.0
    return Floor(
        hardware.width,
        hardware.height,
        1 + max((stage.wafer for stage in stages), default=0),
        hardware.sram_bytes,
        hardware.code_reserve_bytes,
        stages,
        tuple(_label(stage.name) for stage in stages),
        (hardware.width, hardware.height) if overflow else _view(stages, hardware),
        overflow,
        tuple(min(overflow - index, 1.0) for index in range(_MOST_MISSING_WAFERS) if index < overflow),
    )


def pooled_link_bytes(result: Programmed, wafer: int, view: tuple[int, int], side: int) -> NDArray[np.int64]:
    """Max-pool the link loads, [direction, y, x], over squares of `side` cores, so that no hot spot averages away."""
    loads = link_bytes(result._passes, wafer)[:, : view[1], : view[0]]
    for axis in (1, 2):
        loads = np.maximum.reduceat(loads, np.arange(0, loads.shape[axis], side), axis=axis)
    return loads


def _view(stages: Sequence[Rectangle], hardware: Hardware) -> tuple[int, int]:
    width = max((stage.x + stage.width for stage in stages), default=hardware.width)
    height = max((stage.y + stage.height for stage in stages), default=hardware.height)
    lost = width * height < _LOST_BELOW * hardware.cores and not any(stage.wafer for stage in stages)
    return (width, height) if lost else (hardware.width, hardware.height)


def _label(name: str) -> str:
    """`layers.6.mlp to layers.11.attention` is `layers 6-11`."""
    ends = name.split(" to ")
    layers = [match[1] for end in ends if (match := re.match(r"layers\.(\d+)", end))]
    if len(ends) == 1:
        return re.sub(r"^layers\.(\d+)\.?", r"layer \1 ", name).strip()
    if len(layers) == 2:
        return f"part of layer {layers[0]}" if layers[0] == layers[1] else f"layers {layers[0]}-{layers[1]}"
    return " to ".join(re.sub(r"^layers\.(\d+).*", r"layer \1", end) for end in ends)


def _overflow_wafers(result: FitFailure) -> float:
    failure, hardware = result.failure, result._hardware
    if failure.reason == "total_sram":
        return (failure.needed_bytes - failure.available_bytes) / max(hardware.cores * hardware.usable_bytes, 1)
    if failure.reason == "no_rectangle":
        return failure.needed_bytes / (hardware.cores * hardware.sram_bytes)
    return 0.0  # One core's budget ran out, which no further wafer cures.
