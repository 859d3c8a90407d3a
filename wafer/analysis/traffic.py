"""Traffic analysis: the bytes that a Program sends and the load on every link, without weights or values."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.ir.program import Program, Region, Trace
from waferscale.wafer.ir.routes import DIRECTIONS, Legs, Pattern

HOTTEST_LINKS = 8


@dataclass(frozen=True)
class Passes:
    """A Program run `count` times. Without a trace, routing is taken to be balanced."""

    program: Program
    count: int = 1
    trace: Trace | None = None


@dataclass(frozen=True)
class Volume:
    bytes: int
    byte_hops: int


@dataclass(frozen=True)
class Link:
    wafer: int
    x: int
    y: int
    direction: str
    bytes: int


@dataclass(frozen=True)
class TrafficTotals:
    bytes: int
    byte_hops: int
    max_link_bytes: int
    wafer_link_bytes: int
    by_operator: dict[str, Volume]
    by_kind: dict[str, Volume]
    hottest: tuple[Link, ...]
    """The busiest link of each of the busiest wafers and directions."""


@dataclass
class LinkDemand:
    """Everything that loads one wafer's links, in wavelets. Equal patterns are added up before they are drawn."""

    patterns: dict[tuple[Region, Pattern], float] = field(default_factory=lambda: defaultdict(float))
    legs: list[tuple[Legs, int]] = field(default_factory=list)


def analyse(passes: Sequence[Passes]) -> TrafficTotals:
    hardware = passes[0].program.hardware
    wafers, volumes, crossing = _gather(passes)
    links = []
    for wafer, demand in wafers.items():
        for direction, loads in zip(DIRECTIONS, _draw(demand), strict=True):
            y, x = np.unravel_index(loads.argmax(), loads.shape)
            links.append(Link(wafer, int(x), int(y), direction, round(loads[y, x] * hardware.wavelet_bytes)))
    hottest = sorted((link for link in links if link.bytes), key=lambda link: -link.bytes)[:HOTTEST_LINKS]

    def totals(by: int | None) -> dict[str, Volume]:
        sums: dict[str, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))
        for key, volume in volumes.items():
            sums["" if by is None else key[by]] += volume * hardware.wavelet_bytes
        return {name: Volume(round(sent), round(hops)) for name, (sent, hops) in sums.items() if sent}

    whole = totals(None).get("", Volume(0, 0))
    return TrafficTotals(
        whole.bytes,
        whole.byte_hops,
        hottest[0].bytes if hottest else 0,
        crossing * hardware.wavelet_bytes,
        totals(0),
        totals(1),
        tuple(hottest),
    )


def link_bytes(passes: Sequence[Passes], wafer: int) -> NDArray[np.int64]:
    """[direction, y, x]: the bytes on the link that leaves each core of a wafer."""
    hardware = passes[0].program.hardware
    loads = _draw(_gather(passes)[0][wafer]) * hardware.wavelet_bytes
    _, height, width = loads.shape
    return np.pad(np.rint(loads).astype(np.int64), ((0, 0), (0, hardware.height - height), (0, hardware.width - width)))


def _gather(passes: Sequence[Passes]) -> tuple[dict[int, LinkDemand], dict[tuple[str, str], NDArray[np.float64]], int]:
    wafers: dict[int, LinkDemand] = defaultdict(LinkDemand)
    sent: dict[tuple[str, str], float] = defaultdict(float)
    hops: dict[tuple[str, str], float] = defaultdict(float)
    crossing = 0
    for run in passes:
        at = run.program.context(run.trace)
        for step in run.program.steps:
            region, key, sends = at.regions[step.stage], (step.origin.operator, step.kind), step.sends(at)
            for pattern, size in sends.patterns:
                wafers[region.wafer].patterns[region, pattern] += size * run.count
                sent[key] += pattern.messages * size * run.count
                hops[key] += pattern.hops * size * run.count
            for trip in sends.routes:
                sent[key] += trip.wavelets * run.count
                crossing += trip.wavelets * trip.wafers_crossed * run.count
                for legs in trip.legs:
                    wafers[legs.wafer].legs.append((legs, run.count))
                    hops[key] += legs.wavelet_hops * run.count
    return wafers, {key: np.array([sent[key], hops[key]]) for key in sent}, crossing


def _draw(demand: LinkDemand) -> NDArray[np.float64]:
    """Wavelets on each link, as [direction, y, x], from the origin as far as anything is loaded."""
    regions = {region for region, _ in demand.patterns}
    width = max((region.x + region.width for region in regions), default=1)
    height = max((region.y + region.height for region in regions), default=1)
    for legs, _ in demand.legs:
        along_x = legs.direction < 2
        width = max(width, np.where(along_x, legs.stop, legs.line + 1).max(initial=0))
        height = max(height, np.where(along_x, legs.line + 1, legs.stop).max(initial=0))
    # Runs go in as differences along their direction, with a spare row and column for those that reach the edge.
    loads = np.zeros((4, height + 1, width + 1))
    for legs, count in demand.legs:
        along_x = legs.direction < 2
        for at, sign in ((legs.start, count), (legs.stop, -count)):
            where = legs.direction, np.where(along_x, legs.line, at), np.where(along_x, at, legs.line)
            np.add.at(loads, where, sign * legs.wavelets.astype(np.float64))
    np.cumsum(loads[:2], axis=2, out=loads[:2])
    np.cumsum(loads[2:], axis=1, out=loads[2:])
    profiles: dict[tuple[Region, bool, range | None], NDArray[np.float64]] = {}
    for (region, pattern), size in demand.patterns.items():
        key = region, region.along_mesh_x(pattern.axis), pattern.only
        profiles[key] = profiles.get(key, 0) + pattern.crossings * size
    for (region, along_mesh_x, only), profile in profiles.items():
        lines = slice(only.start, only.stop, only.step) if only else slice(None)
        box = loads[:, region.y : region.y + region.height, region.x : region.x + region.width]
        if along_mesh_x:
            box[:2, lines] += profile
        else:
            box[2:, :, lines] += profile.transpose(0, 2, 1)
    return loads[:, :height, :width]
