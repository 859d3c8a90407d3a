"""Replay messages on static XY routes, wavelet by wavelet.

Every stream has a color of its own, so a stalled one blocks no other. A link or ramp carries one wavelet a cycle,
and serves the earliest-listed stream that can move.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from waferscale.common.errors import InputError
from waferscale.wafer.fabric import stream_engine as engine
from waferscale.wafer.fabric.progress import Progress
from waferscale.wafer.fabric.stream_engine import CHANNELS, DOWN, NONE, UP
from waferscale.wafer.fabric.topology import X_FIRST, LinkLoads, hops, strides
from waferscale.wafer.hardware.spec import Hardware

# Either takes about 2 GB.
MAX_LEGS = 25_000_000
MAX_CORES = 2048 * 4096
MAX_WAVELETS = 2**31 - 1
# The kernel returns this often, for Ctrl-C and progress.
MOVES_A_CALL = 1 << 22


@dataclass(frozen=True)
class Streams:
    """Messages that are all ready at cycle 0. Each field is an array with an entry a stream, or one value for all.

    Cores are numbered y * width + x, and streams by their position. -1 means none.
    """

    source: ArrayLike
    destination: ArrayLike
    wavelets: ArrayLike
    via: ArrayLike = NONE
    """A core that the route goes to first."""
    multicast: ArrayLike = False
    """Every core on the route gets a copy: from `via` on, or else all but the source."""
    other_end: ArrayLike = NONE
    """The end of a second branch from `via`, or else from the source, for a multicast both ways along a line."""
    forwards: ArrayLike = NONE
    """A stream that ends at the source. Each wavelet leaves once its counterpart in that stream has arrived."""
    after: ArrayLike = NONE
    """A stream that the destination must finish receiving, or sending, before it takes this one."""


@dataclass(frozen=True)
class Delivery:
    cycles: int
    """Until the last wavelet arrived."""
    links: LinkLoads
    stuck: tuple[int, ...]
    """The streams that can never finish. Any at all means a deadlock."""
    host_seconds: float = field(compare=False)


class _Columns(NamedTuple):
    source: NDArray[np.int64]
    destination: NDArray[np.int64]
    wavelets: NDArray[np.int64]
    via: NDArray[np.int64]
    multicast: NDArray[np.int64]
    other_end: NDArray[np.int64]
    forwards: NDArray[np.int64]
    after: NDArray[np.int64]


def simulate(streams: Streams, hw: Hardware, progress: Progress | None = None) -> Delivery:
    """Run until nothing can move."""
    values = (np.asarray(getattr(streams, name), np.int64).ravel() for name in _Columns._fields)
    columns = _Columns(*(np.array(column) for column in np.broadcast_arrays(*values)))
    _check(columns, hw)
    latency = np.full(CHANNELS, hw.hop_cycles, np.int64)
    latency[UP], latency[DOWN] = hw.ramp_cycles, hw.ramp_cycles + 1
    legs, bounds = _legs(columns, latency, hw)
    wavelets = legs["left"].copy()
    moves = int(wavelets.sum(dtype=np.int64))
    state = _state(legs, latency, moves, hw)
    engine.start(state)
    engine.advance(state, 0)  # compile before the clock starts

    began = time.perf_counter()
    while engine.advance(state, MOVES_A_CALL):
        if progress:
            progress(int(state.clock["moves"][0]) / moves)
    host_seconds = time.perf_counter() - began
    if progress:
        progress(1.0)

    carried = np.bincount(legs["channel"], wavelets - legs["left"], CHANNELS * hw.cores)
    stuck = np.unique(np.searchsorted(bounds, np.flatnonzero(legs["left"]), side="right") - 1)
    return Delivery(
        cycles=int(state.clock["last_arrival"][0]),
        links=LinkLoads(carried.reshape(hw.height, hw.width, CHANNELS)[..., :DOWN].astype(np.int64)),
        stuck=tuple(stuck.tolist()),
        host_seconds=host_seconds,
    )


def _check(streams: _Columns, hw: Hardware) -> None:
    """The kernel checks no bounds, so nothing that it indexes by may be out of range."""
    if hw.cores > MAX_CORES:
        raise InputError(f"the simulator holds {MAX_CORES:,} cores, not {hw.width}x{hw.height}: use a smaller mesh")
    count = len(streams.source)
    for name, low, high in (
        ("source", 0, hw.cores - 1),
        ("destination", 0, hw.cores - 1),
        ("via", NONE, hw.cores - 1),
        ("other_end", NONE, hw.cores - 1),
        ("wavelets", 1, MAX_WAVELETS),
        ("forwards", NONE, count - 1),
        ("after", NONE, count - 1),
    ):
        column = getattr(streams, name)
        _refuse((column < low) | (column > high), f"`{name}` must be from {low} to {high}")
    forwards, after = streams.forwards, streams.after
    _refuse(
        (forwards != NONE)
        & ((streams.destination[forwards] != streams.source) | (streams.wavelets[forwards] != streams.wavelets)),
        "it can only forward a stream of the same length that ends at its source",
    )
    _refuse(
        (after != NONE)
        & (streams.destination[after] != streams.destination)
        & (streams.source[after] != streams.destination),
        "it can only come after a stream that starts or ends at its destination",
    )


def _refuse(wrong: NDArray[np.bool_], rule: str) -> None:
    if wrong.any():
        raise InputError(f"stream {int(wrong.argmax())}: {rule}")


def _legs(streams: _Columns, latency: NDArray[np.int64], hw: Hardware) -> tuple[NDArray[np.void], NDArray[np.int64]]:
    """All legs, and where each stream's begin. Its last one goes down to its destination."""
    fork = np.where(streams.via == NONE, streams.source, streams.via)
    other_end = np.where(streams.other_end == fork, NONE, streams.other_end)
    multicast = streams.multicast != 0
    stem, main, other = (hops(core, fork, hw.width) for core in (streams.source, streams.destination, other_end))
    sizes = 1 + stem + main + np.maximum(multicast * (main + (stem > 0)), 1)
    sizes += (other_end != NONE) * (other + np.maximum(multicast * other, 1))
    bounds = np.concatenate([[0], np.cumsum(sizes)])
    if bounds[-1] > MAX_LEGS:
        raise InputError(
            f"these routes need {bounds[-1]:,} queues, and the simulator holds {MAX_LEGS:,}: "
            "use a smaller mesh, or a reduction with shorter routes"
        )
    first, last = bounds[:-1], bounds[1:] - 1

    legs = np.zeros(bounds[-1], engine.LEG)
    corners = np.stack([streams.source, fork, other_end, streams.destination], axis=1)
    engine.lay_routes(legs, first, corners, multicast, hw.width, strides(hw.width), X_FIRST)
    legs["child"] = legs["sibling"] = legs["opens"] = NONE
    legs["left"] = np.repeat(streams.wavelets, sizes)
    # A stream runs at a wavelet a cycle, so its queue covers at least the wavelets in flight and a credit's return.
    legs["room"] = np.maximum(hw.queue_wavelets, latency + 1)[legs["channel"] % CHANNELS]

    forwarding = streams.forwards != NONE
    legs["waiting"][first] = np.where(forwarding, 0, streams.wavelets)
    legs["parent"][first[forwarding]] = last[streams.forwards[forwarding]]

    later = np.flatnonzero(streams.after != NONE)
    earlier = streams.after[later]
    received = streams.destination[earlier] == streams.destination[later]
    awaited = np.where(received, last[earlier], first[earlier])
    legs["room"][last[later]] = 0
    legs["opens"][awaited] = last[later]
    shared = np.zeros(len(first), np.bool_)
    shared[later] = legs["opens"][awaited] != last[later]
    _refuse(shared, "another stream comes after the same one at its destination; put them in a sequence")
    return legs, bounds


def _state(legs: NDArray[np.void], latency: NDArray[np.int64], moves: int, hw: Hardware) -> engine.StreamState:
    users = np.bincount(legs["channel"], minlength=CHANNELS * hw.cores)
    channels = np.zeros(len(users), engine.CHANNEL)
    channels["heap"] = np.cumsum(users) - users
    used, longest = int(np.count_nonzero(users)), int(latency.max())
    clock = np.zeros(1, engine.CLOCK)
    clock["free"] = NONE
    return engine.StreamState(
        legs=legs,
        channels=channels,
        heaps=np.empty(len(legs), np.int32),
        active=np.empty(used, np.int32),
        # A move causes an arrival and at most two credits, and a channel makes one move a cycle.
        events=np.empty(min(used * (longest + 2), 3 * moves), engine.EVENT),
        wheel=np.full(1 << longest.bit_length(), NONE, np.int32),
        latency=latency,
        clock=clock,
    )
