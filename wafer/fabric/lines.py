"""Collectives as streams. `lines` is an array [lines, cores] of core numbers, each a run along a row or a column."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.fabric.progress import Progress, part_of
from waferscale.wafer.fabric.stream_engine import NONE
from waferscale.wafer.fabric.streams import Streams, simulate
from waferscale.wafer.fabric.topology import LinkLoads
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import multicast_cycles, reduce_colors, reduce_cycles, root, sends
from waferscale.wafer.ir.routes import DIRECTIONS

COLLECTIVES = ("reduce", "multicast", "allreduce")
# Rows share no link, so they are simulated a band at a time. A band that stays in the host's cache runs far faster.
BAND_CORES = 4096


@dataclass(frozen=True)
class CollectiveRun:
    algorithm: str | None
    """It is None for a multicast alone."""
    wavelets: int
    analytic_cycles: float
    simulated_cycles: int
    colors: int
    """At the busiest router, in the phase that needs most."""
    links: LinkLoads
    host_seconds: float = field(compare=False)


def run_collective(
    hw: Hardware,
    algorithm: str | None,
    wavelets: int,
    *,
    multicast: bool,
    root_core: tuple[int, int] | None = None,
    progress: Progress | None = None,
) -> CollectiveRun:
    """Reduce the whole mesh to one core, multicast from there, or both. Each phase waits for the one before.

    A reduction runs along every row and then along the root's column. A multicast goes back the same way.
    """
    phases: list[Callable[[NDArray[np.int64], int], Streams]] = []
    x, y = root_core or (root(hw.width), root(hw.height))
    sides, analytic, colors = ((hw.width, x), (hw.height, y)), 0.0, 0
    if multicast:
        phases.append(lambda lines, at: multicast_streams(lines, wavelets, at))
        analytic += sum(multicast_cycles(cores, wavelets, hw, at) for cores, at in sides)
        colors = int(hw.cores > 1)
    if algorithm:
        phases.append(lambda lines, at: reduce_streams(algorithm, lines, wavelets, at))
        analytic += sum(reduce_cycles(algorithm, cores, wavelets, hw, at) for cores, at in sides)
        colors = max(reduce_colors(algorithm, cores, at) for cores, at in sides)

    cores = np.arange(hw.cores, dtype=np.int64).reshape(hw.height, hw.width)
    band_rows = max(1, BAND_CORES // hw.width)
    bands = range(0, hw.height, band_rows)
    loads = np.zeros((hw.height, hw.width, len(DIRECTIONS)), np.int64)
    cycles, host_seconds = 0, 0.0
    for phase, streams_of in enumerate(phases):
        column = simulate(streams_of(np.arange(hw.height)[None], y), replace(hw, width=1))
        loads[:, x] += column.links.wavelets[:, 0]
        host_seconds += column.host_seconds
        rows_cycles = 0
        for index, top in enumerate(bands):
            band = cores[: min(band_rows, hw.height - top)]
            part = part_of(progress, phase * len(bands) + index, len(phases) * len(bands))
            rows = simulate(streams_of(band, x), replace(hw, height=len(band)), part)
            loads[top : top + len(band)] += rows.links.wavelets
            host_seconds += rows.host_seconds
            rows_cycles = max(rows_cycles, rows.cycles)
        cycles += rows_cycles + column.cycles
    return CollectiveRun(algorithm, wavelets, analytic, cycles, colors, LinkLoads(loads), host_seconds)


def reduce_streams(algorithm: str, lines: NDArray[np.int64], wavelets: int, root_at: int | None = None) -> Streams:
    """Each line sums to its root. A core takes its inputs in turn, and forwards the sum as the last one arrives."""
    count, cores = lines.shape
    pairs = sends(algorithm, cores, root_at)
    latest_input = np.full(cores, NONE)
    forwards, after = np.empty((2, len(pairs)), np.int64)
    for send, (source, destination) in enumerate(pairs.tolist()):
        forwards[send], after[send] = latest_input[source], latest_input[destination]
        latest_input[destination] = send
    first_of_line = np.arange(count)[:, None] * len(pairs)
    return Streams(
        source=lines[:, pairs[:, 0]],
        destination=lines[:, pairs[:, 1]],
        wavelets=wavelets,
        forwards=np.where(forwards == NONE, NONE, first_of_line + forwards),
        after=np.where(after == NONE, NONE, first_of_line + after),
    )


def multicast_streams(lines: NDArray[np.int64], wavelets: int, root_at: int | None = None) -> Streams:
    """Each line's root sends one stream, which the routers copy to every other core of the line."""
    cores = lines.shape[1]
    if cores == 1:
        return Streams([], [], wavelets)
    return Streams(lines[:, root(cores, root_at)], lines[:, -1], wavelets, multicast=True, other_end=lines[:, 0])
