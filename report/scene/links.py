"""What crosses every link: the terms that `analysis.traffic.link_bytes` adds up, each kept under its own name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from waferscale.wafer.analysis.traffic import Passes
from waferscale.wafer.ir.memory import Ints
from waferscale.wafer.ir.program import Step
from waferscale.wafer.ir.routes import Legs, Pattern, Route


@dataclass(frozen=True)
class Flow:
    """Within a stage, `crossings[way, line, core]` messages of `bytes` each leave a core along the mesh's X or Y."""

    name: str
    along_x: bool
    crossings: Ints
    bytes: float
    only: range | None
    """The stage's lines that carry it, if not all."""


@dataclass(frozen=True)
class TransferRoute:
    """A transfer between stages. Each wavelet of its legs stands for `bytes`."""

    name: str
    stages: tuple[int, int]
    legs: tuple[Legs, ...]
    bytes: int


@dataclass(frozen=True)
class Links:
    flows: tuple[tuple[Flow, ...], ...]
    """Of each stage."""
    transfers: tuple[TransferRoute, ...]
    """The first pass's come first, in the order of its steps."""


def link_terms(passes: Sequence[Passes]) -> Links:
    stages, wavelet_bytes = passes[0].program.stages, passes[0].program.hardware.wavelet_bytes
    sizes: list[dict[tuple[str, Pattern], float]] = [defaultdict(float) for _ in stages]
    transfers: list[TransferRoute] = []
    for run in passes:
        at = run.program.context(run.trace)
        for step in run.program.steps:
            sends = step.sends(at)
            for pattern, size in sends.patterns:
                sizes[step.stage][f"{step.origin.operator}: {step.kind}", pattern] += size * run.count * wavelet_bytes
            transfers += (_transfer_route(step, route, run.count * wavelet_bytes) for route in sends.routes)
    flows = tuple(
        tuple(
            Flow(name, stage.region.along_mesh_x(pattern.axis), pattern.crossings, size, pattern.only)
            for (name, pattern), size in each.items()
            if size and pattern.hops
        )
        for stage, each in zip(stages, sizes, strict=True)
    )
    return Links(flows, tuple(transfers))


def _transfer_route(step: Step, route: Route, size_bytes: int) -> TransferRoute:
    ends = step.stage, step.writes()[0].stage
    name = f"transfer of {step.reads()[0].name} from stage {ends[0]} to {ends[1]}"
    return TransferRoute(name, ends, tuple(map(_merged, route.legs)), size_bytes)


def _merged(legs: Legs) -> Legs:
    """The same load as runs that do not overlap, in order. A prompt's many messages share few runs."""
    key = (legs.direction << 40) + (legs.line << 20)
    places, where = np.unique(np.concatenate([key + legs.start, key + legs.stop]), return_inverse=True)
    changes = np.bincount(where, np.concatenate([legs.wavelets, -legs.wavelets]), len(places)).astype(np.int64)
    places, loads = places[changes != 0], np.cumsum(changes[changes != 0])
    loaded, low = np.flatnonzero(loads), (1 << 20) - 1
    first = places[loaded]
    return Legs(legs.wafer, first >> 40, first >> 20 & low, first & low, places[loaded + 1] & low, loads[loaded])
