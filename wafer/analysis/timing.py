"""The cycle model: what each step of a Program costs, and why.

The steps of a pass run one after another, so a pass takes their sum, and a stage is busy for the sum of its own.
Steps within a stage are priced with plain arithmetic that also takes arrays, which is how the mapper compares shapes.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from waferscale.wafer.analysis.routes import block_wavelets, route_of
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import ALGORITHMS, multicast_cycles, ramps_cycles, reduce_cycles
from waferscale.wafer.ir.memory import Buffer, Size, least, most
from waferscale.wafer.ir.operations import Operation, Work
from waferscale.wafer.ir.program import (
    Collective,
    Compute,
    DistributedGemm,
    HostRead,
    KVScatter,
    Program,
    Reduce,
    Region,
    Step,
    Trace,
    Transfer,
    wavelets,
)

FASTEST = "fastest"
"""Stands for a reduction's algorithm while the mapper prices many shapes, each of which will get its own."""


class Cost(NamedTuple):
    """Cycles, by cause."""

    compute: Size = 0.0
    """Arithmetic, at the rate that kernels sustain."""
    sram: Size = 0.0
    """Waiting for operands, beyond the arithmetic."""
    hops: Size = 0.0
    """The first wavelet's way, ramps included."""
    serialisation: Size = 0.0
    """The rest of a message, a wavelet a cycle."""
    contention: Size = 0.0
    """Waiting for other messages on a shared link or ramp."""
    kernel_overhead: Size = 0.0
    step_overhead: Size = 0.0
    off_wafer: Size = 0.0

    @property
    def cycles(self) -> Size:
        return sum(self)

    @property
    def busy_cycles(self) -> Size:
        """The flight to another wafer, or to the host, delays this token but holds up no core."""
        return self.cycles - self.off_wafer

    def plus(self, other: "Cost", times: Size = 1) -> "Cost":
        return Cost(*(mine + theirs * times for mine, theirs in zip(self, other, strict=True)))


@dataclass(frozen=True)
class PassTime:
    """One pass through a Program."""

    steps: tuple[float, ...]
    stages: tuple[float, ...]
    """How long each stage is busy, the transfer that leaves it included."""
    layers: float
    """Inside the layers: no embedding, head or transfer between layers."""
    by_cause: dict[str, float]
    by_operator: dict[str, float]

    @property
    def cycles(self) -> float:
        return sum(self.steps)


def time_pass(program: Program, trace: Trace | None = None) -> PassTime:
    costs = [program_step_cost(step, program, trace) for step in program.steps]
    cycles = tuple(float(cost.cycles) for cost in costs)
    stages, layers = [0.0] * len(program.stages), 0.0
    by_operator: dict[str, float] = defaultdict(float)
    for step, cost, taken in zip(program.steps, costs, cycles, strict=True):
        stages[step.stage] += float(cost.busy_cycles)
        by_operator[step.origin.operator] += taken
        layers += taken * (step.origin.layer is not None)
    by_cause = dict(zip(Cost._fields, map(float, np.sum(costs, axis=0)), strict=True))
    return PassTime(cycles, tuple(stages), layers, by_cause, dict(by_operator))


def program_step_cost(step: Step, program: Program, trace: Trace | None = None) -> Cost:
    if isinstance(step, Transfer):
        here, there = (program.stages[buffer.stage].region for buffer in (step.source, step.target))
        return transfer_cost(step, here, there, program.tokens, program.hardware)
    return step_cost(step, program.tokens, program.hardware, trace)


def step_cost(step: Step, tokens: int, hardware: Hardware, trace: Trace | None = None) -> Cost:
    """Any step but a transfer, whose cost depends on where two stages lie."""
    if isinstance(step, Compute):
        written = step.operation.writes()
        times, rows = step.extent(_slots(step.operation, written), trace)
        cost = _kernel_cost(step.operation, rows, hardware)
    elif isinstance(step, Collective):
        times, rows = step.extent(step.buffer.tokens, trace)
        cost = _collective_cost(step, wavelets(rows * step.width, step.buffer.bits, hardware), hardware)
    elif isinstance(step, DistributedGemm):
        return _gemm_cost(step, hardware)
    elif isinstance(step, KVScatter):
        assert step.source.token_sharding
        cores, size = step.source.token_sharding.cores, wavelets(step.target.width, step.target.bits, hardware)
        way = cores * hardware.hop_cycles + ramps_cycles(hardware)
        cost = Cost(hops=way, serialisation=size - 1, contention=(tokens - 1) * size)
        times, cost = cores > 1, cost._replace(step_overhead=hardware.shift_cycles)
    elif isinstance(step, HostRead) and step.what == "token":
        return Cost(off_wafer=link_latency_cycles(hardware))  # The token goes round through the host.
    else:
        return Cost()
    return cost if isinstance(times, int) and times == 1 else Cost().plus(cost, times)


def handover_cost(step: Step, here: Region, there: Region, tokens: int, hardware: Hardware) -> Cost:
    """A step on the way from one stage to the next: a transfer, or the multicast before one."""
    if isinstance(step, Transfer):
        return transfer_cost(step, here, there, tokens, hardware)
    return step_cost(step, tokens, hardware)


def link_latency_cycles(hardware: Hardware) -> float:
    return hardware.link_latency_s * hardware.clock_hz


def transfer_cost(step: Transfer, here: Region, there: Region, tokens: int, hardware: Hardware) -> Cost:
    if here.wafer == there.wafer:  # Only their offset matters, and a pipeline repeats a few offsets many times.
        x, y = min(here.x, there.x), min(here.y, there.y)
        here, there = (replace(region, x=region.x - x, y=region.y - y) for region in (here, there))
    here, there = replace(here, wafer=0), replace(there, wafer=there.wafer - here.wafer)
    cost = _route_cost(_Keyed(step.shape, step), here, there, tokens, hardware)
    return Cost(serialisation=cost.serialisation + 1, contention=cost.contention) if step.follows else cost


@lru_cache(maxsize=4096)
def fastest_reduce(cores: int, size: float, hardware: Hardware) -> str:
    """The algorithm that takes the fewest cycles for `size` wavelets."""
    return min(ALGORITHMS, key=lambda algorithm: _allowed_reduce_cycles(algorithm, cores, size, hardware))


_known_reduce_cycles = lru_cache(maxsize=4096)(reduce_cycles)
"""Every layer repeats the same few reductions."""


def _allowed_reduce_cycles(algorithm: str, cores: Size, size: Size, hardware: Hardware) -> Size:
    cycles = reduce_cycles(algorithm, cores, size, hardware)
    # A star takes a color for each core, and the other steps need some too.
    return np.where(cores > hardware.colors // 2, np.inf, cycles) if algorithm == "star" else cycles


def _slots(operation: Operation, written: Buffer) -> Size:
    return operation.reads()[0].tokens if written.use == "cache" else written.tokens


def _kernel_cost(operation: Operation, rows: Size, hardware: Hardware, *, block: bool = False) -> Cost:
    """Every vector instruction costs the same in every kernel: its issue, and then the turns of its loop.

    With `block`, a product's vectors run along the tokens, one for each weight, as in WaferLLM's MeshGEMM.
    """
    compute = sram = issued = 0.0
    wide = operation.writes().bits == 32
    for work in operation.work(rows):
        elements = work.instructions * work.length
        busy = elements / _rate(work, wide, hardware) * (1 + hardware.loop_cycles)
        compute = compute + busy
        if work.streams:
            sram = sram + most(elements * work.streams.bits / 8 / hardware.sram_read_bytes_per_cycle - busy, 0)
        issued = issued + (elements / rows if block and work.streams else work.instructions)
    return Cost(compute=compute, sram=sram, kernel_overhead=issued * hardware.vector_cycles)


def _rate(work: Work, wide: bool, hardware: Hardware) -> float:
    """Elements a cycle. Weights narrower than 16 bits are widened first: they save memory, not time."""
    if work.streams and work.streams.bits == 32:
        return hardware.fmac_32
    return hardware.fmac_mixed if wide else hardware.fmac_16


def _collective_cost(step: Collective, size: Size, hardware: Hardware) -> Cost:
    cores = step.group.cores
    rest = most(size - 1, 0) * (cores > 1)
    if not isinstance(step, Reduce):
        return Cost(hops=multicast_cycles(cores, 1, hardware), serialisation=rest)
    overhead = hardware.reduce_cycles * (cores > 1)
    if step.algorithm == FASTEST:
        cycles = np.inf
        for algorithm in ALGORITHMS:
            cycles = least(cycles, _allowed_reduce_cycles(algorithm, cores, size, hardware))
        return Cost(hops=cycles, step_overhead=overhead)
    price = reduce_cycles if isinstance(cores + size, np.ndarray) else _known_reduce_cycles
    first, whole = (price(step.algorithm, cores, length, hardware) for length in (1, size))
    return Cost(hops=first, serialisation=rest, contention=whole - first - rest, step_overhead=overhead)


def _gemm_cost(step: DistributedGemm, hardware: Hardware) -> Cost:
    """Rounds in which the messages travel while the cores compute, so that only their excess counts."""
    source, target = step.operation.source.token_sharding, step.operation.target.token_sharding
    assert source and target
    kernel = _kernel_cost(step.operation, source.block, hardware, block=True)
    ends, slowest = Cost(), Cost()
    for spread, moving in ((source, step.moving_source), (target, step.moving_target)):
        if spread.cores == 1:
            continue
        size, ramps = block_wavelets(moving, spread, hardware), ramps_cycles(hardware)
        across = (spread.cores - 1) * hardware.hop_cycles + ramps
        if step.algorithm == "summa":
            way = across + (spread.cores - 2) * ramps * (spread is target)
        else:
            way = across if step.algorithm == "cannon" else min(across, 2 * hardware.hop_cycles + ramps)
            # Aligning turns some ring by half, and then half of its blocks cross the middle link each way.
            queued = max(spread.blocks // 2 - 1, 0) * size
            ends = ends.plus(Cost(hops=across, serialisation=size - 1, contention=queued))
        slowest = max(slowest, Cost(hops=way, serialisation=size - 1), key=sum)
    exposed = max(1 - kernel.cycles / slowest.cycles, 0) if slowest.cycles else 0
    one_round = kernel.plus(slowest, exposed)._replace(step_overhead=hardware.shift_cycles * (source.blocks > 1))
    return ends.plus(one_round, source.blocks)


@dataclass(frozen=True)
class _Keyed:
    """A transfer that compares by what decides its cost."""

    key: tuple[object, ...]
    step: Transfer = field(compare=False)


@lru_cache(maxsize=4096)
def _route_cost(keyed: _Keyed, here: Region, there: Region, tokens: int, hardware: Hardware) -> Cost:
    trip = route_of(keyed.step, here, there, tokens, hardware)
    busiest = max(trip.ramp_wavelets, *(legs.busiest() for legs in trip.legs))
    if trip.wafers_crossed:
        sent_bytes = trip.wavelets * hardware.wavelet_bytes
        busiest = max(busiest, round(sent_bytes / hardware.link_bytes_per_s * hardware.clock_hz))
    return Cost(
        hops=trip.longest_hops * hardware.hop_cycles + ramps_cycles(hardware),
        serialisation=trip.ramp_wavelets - 1,
        contention=busiest - trip.ramp_wavelets,
        step_overhead=hardware.reduce_cycles,
        off_wafer=trip.wafers_crossed * link_latency_cycles(hardware),
    )
