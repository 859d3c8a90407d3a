"""Addresses in a core's SRAM: code, then weights and cache, then activations, then scratch that operators reuse."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain

from waferscale.wafer.ir.memory import Buffer, Size, most
from waferscale.wafer.ir.program import Step

Access = tuple[Step, tuple[Buffer, ...], tuple[Buffer, ...]]
"""A step, with the buffers that it reads and those that it writes."""


def in_a_row(buffers: Iterable[Buffer], start: int) -> tuple[dict[Buffer, int], int]:
    """Each buffer's address, and the next free one."""
    addresses = {}
    for buffer in buffers:
        addresses[buffer] = start
        start += buffer.bytes
    return addresses, start


def accesses(steps: Iterable[Step]) -> list[Access]:
    return [(step, step.reads(), step.writes()) for step in steps]


def lifetimes(steps: Sequence[Access]) -> dict[Buffer, range]:
    """From the first step that touches each buffer to the last. A step in a loop counts for the whole loop."""
    starts: dict[Buffer, int] = {}
    stops: dict[Buffer, int] = {}
    for index, (step, reads, writes) in enumerate(steps):
        first, stop = index, index + 1
        while step.loop and first and steps[first - 1][0].loop == step.loop:
            first -= 1
        while step.loop and stop < len(steps) and steps[stop][0].loop == step.loop:
            stop += 1
        for buffer in reads + writes:
            starts.setdefault(buffer, first)
            stops[buffer] = stop
    return {buffer: range(start, stops[buffer]) for buffer, start in starts.items()}


def reusing(buffers: Sequence[Buffer], steps: Sequence[Step]) -> dict[Buffer, int]:
    """Give offsets from 0, by interval colouring: buffers that are never live together share a tier of addresses.

    The tiers depend on lifetimes alone. So a pass with fewer tokens or a shorter span never needs more room, as it
    could if the sizes chose the order. Buffers that last one step go on top.
    """
    spans = lifetimes(accesses(steps))

    def meet(a: Buffer, b: Buffer) -> bool:
        return spans[a].start < spans[b].stop and spans[b].start < spans[a].stop

    tiers: list[list[Buffer]] = []
    for buffer in buffers:
        if len(spans[buffer]) > 1:
            tier = next((tier for tier in tiers if not any(meet(buffer, other) for other in tier)), None)
            if tier is None:
                tiers.append(tier := [])
            tier.append(buffer)
    offsets: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for buffer in (*chain(*tiers), *(buffer for buffer in buffers if len(spans[buffer]) == 1)):
        offsets[buffer] = reduce(most, (end for other, end in ends.items() if meet(buffer, other)), 0)
        ends[buffer] = offsets[buffer] + buffer.bytes
    return offsets


def peak_bytes(buffers: Sequence[Buffer], steps: Sequence[Step]) -> Size:
    """Count the room that `reusing` takes."""
    return reduce(most, (offset + buffer.bytes for buffer, offset in reusing(buffers, steps).items()), 0)
