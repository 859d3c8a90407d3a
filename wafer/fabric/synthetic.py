"""Open-loop experiments: every core offers random traffic at a fixed rate, whatever the mesh accepts."""

import math
import time
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from waferscale.common.errors import InputError
from waferscale.wafer.fabric import synthetic_engine as engine
from waferscale.wafer.fabric.patterns import targets
from waferscale.wafer.fabric.progress import Progress
from waferscale.wafer.fabric.topology import RAMP, ROUTINGS, LinkLoad, LinkLoads, strides
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import ramps_cycles

MAX_QUEUE_BYTES = 2 << 30
MAX_CYCLES = 1 << 30
# The kernel returns this often, for Ctrl-C, progress and the search for a deadlock.
ROUTER_CYCLES_A_CALL = 1 << 21
# A mesh is saturated when it falls behind its sources by this share, on the whole or at one core.
SHORTFALL = 0.05
# A source of a mesh that keeps up can still be this late, by chance.
CHANCE_LAG_CYCLES = 100

Status = Literal["stable", "saturated", "deadlocked"]


@dataclass(frozen=True)
class LoadPoint:
    """What the mesh did at one offered rate. Rates are wavelets a core and cycle."""

    rate: float
    status: Status
    accepted: float
    latency_cycles: float | None
    """Mean from creation to delivery; None if nothing arrived. Past saturation it grows with the run's length."""
    cycles: int
    """Measured, after the warm-up. A deadlock cuts them short."""
    warmup_cycles: int
    links: LinkLoads
    """During the measured cycles."""
    deadlock: tuple[LinkLoad, ...]
    """A ring of links that wait for one another."""
    wavelet_hops: int
    """This covers the whole run, warm-up included."""
    host_seconds: float = field(compare=False)

    @property
    def max_link_utilisation(self) -> float:
        return self.links.most / max(self.cycles, 1)


def offer(
    hw: Hardware,
    pattern: str,
    rate: float,
    cycles: int,
    *,
    routing: str = "xy",
    seed: int = 0,
    progress: Progress | None = None,
) -> LoadPoint:
    """Warm the mesh up, then measure `cycles` cycles."""
    rng = np.random.default_rng(seed)
    state = _empty_mesh(hw, rate, rng)
    net = engine.Network(
        hw.width,
        hw.height,
        strides(hw.width),
        np.stack(ROUTINGS[routing]),
        hw.hop_cycles,
        hw.ramp_cycles,
        credit_cycles(hw),
        *targets(pattern, hw.width, hw.height),
        float(rate),
    )
    warmup = max(cycles // 4, 2 * ((hw.width + hw.height) * hw.hop_cycles + ramps_cycles(hw)))
    end = warmup + cycles
    if end > MAX_CYCLES:
        raise InputError(
            f"with its warm-up this run takes {end:,} cycles, and the limit is {MAX_CYCLES:,}: "
            "lower --cycles or --hop-cycles"
        )
    engine.advance(net, state, rng, 0, 0)  # compile before the clock starts
    ring = engine.deadlocked_links(net, state)

    began = time.perf_counter()
    now = latency = 0
    before = state.sent.copy()
    while now < end and not len(ring):
        stop = min(now + max(16, ROUTER_CYCLES_A_CALL // hw.cores), warmup if now < warmup else end)
        latency += engine.advance(net, state, rng, now, stop)
        now = stop
        if now <= warmup:
            before, latency = state.sent.copy(), 0
        ring = engine.deadlocked_links(net, state)
        if progress:
            progress(now / end)
    host_seconds = time.perf_counter() - began

    sent, measured = state.sent - before, max(now - warmup, 0)
    delivered, offered = int(sent[:, RAMP].sum()), rate * hw.cores * measured
    falls_short = offered - delivered > SHORTFALL * offered + 4 * math.sqrt(offered)
    source_lags = now - int(state.created.min()) > max(SHORTFALL * now, CHANCE_LAG_CYCLES)
    links = LinkLoads(sent[:, :RAMP].reshape(hw.height, hw.width, RAMP))
    return LoadPoint(
        rate=rate,
        status="deadlocked" if len(ring) else "saturated" if falls_short or source_lags else "stable",
        accepted=delivered / (hw.cores * max(measured, 1)),
        latency_cycles=latency / delivered if delivered else None,
        cycles=measured,
        warmup_cycles=now - measured,
        links=links,
        deadlock=tuple(map(links.link, ring.tolist())),
        wavelet_hops=int(state.sent[:, :RAMP].sum()),
        host_seconds=host_seconds,
    )


def credit_cycles(hw: Hardware) -> int:
    """News of a free slot crosses the link but skips the router's pipeline: half a hop, rounded up."""
    return (hw.hop_cycles + 1) // 2


def _empty_mesh(hw: Hardware, rate: float, rng: np.random.Generator) -> engine.RouterState:
    queues = hw.cores * engine.PORTS
    needed = queues * hw.queue_wavelets * engine.SLOT.itemsize
    if needed > MAX_QUEUE_BYTES:
        raise InputError(
            f"queues of {hw.queue_wavelets} wavelets on a {hw.width}x{hw.height} mesh need {needed / 2**30:.1f} GiB "
            f"of memory, and the limit is {MAX_QUEUE_BYTES >> 30} GiB: use a smaller --mesh or --queue"
        )
    return engine.RouterState(
        slots=np.zeros((queues, hw.queue_wavelets), engine.SLOT),
        head=np.zeros(queues, np.int32),
        held=np.zeros(queues, np.int32),
        core_ready=np.zeros((hw.cores, hw.queue_wavelets), np.int32),
        last_served=np.zeros((hw.cores, engine.PORTS), np.int8),
        created=rng.geometric(rate, hw.cores) - 1,
        sent=np.zeros((hw.cores, engine.PORTS), np.int64),
    )
