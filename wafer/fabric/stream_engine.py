"""The kernel for streams. It is driven by events, so idle routers and stalled colors cost nothing.

A stream is a tree of *legs*: up the sender's ramp, over each link, and down each receiver's ramp. A leg stands for
one color on one *channel* (a link or a ramp) with the queue at its far end. Wavelets of a stream stay in order, so
a leg only counts them. A stream that forwards another hangs its first leg under that one's last.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.jit_cache import cached_njit

CHANNELS = 6
DOWN, UP = 4, 5
"""Channel `CHANNELS * core + kind` is one of the core's four outgoing links, or its ramp in one direction."""
NONE = -1

LEG = np.dtype(
    [
        (name, np.int32)
        for name in (
            "channel",
            "parent",
            "child",  # the first of a list that goes on through `sibling`
            "sibling",
            "opens",  # the leg down to a core that waits for this one to finish
            "left",  # wavelets that have yet to enter
            "waiting",  # those of them that are at the near end
            "room",  # credits for the queue at the far end
        )
    ]
)
CHANNEL = np.dtype([("heap", np.int32), ("ready", np.int32), ("listed", np.int32)])
EVENT = np.dtype([("leg", np.int32), ("next", np.int32)])
"""A wavelet reaching the end of `leg`, or a credit coming back to `~leg`."""
CLOCK = np.dtype([(name, np.int64) for name in ("now", "active", "events", "free", "fresh", "moves", "last_arrival")])


class StreamState(NamedTuple):
    legs: NDArray[np.void]
    channels: NDArray[np.void]
    heaps: NDArray[np.int32]
    """For each channel, a min-heap of the legs that have both a wavelet and room for it."""
    active: NDArray[np.int32]
    """The channels that have such a leg."""
    events: NDArray[np.void]
    wheel: NDArray[np.int32]
    """The first event due at each cycle, modulo its length."""
    latency: NDArray[np.int64]
    """Cycles to cross each kind of channel."""
    clock: NDArray[np.void]


@cached_njit
def lay_routes(
    legs: NDArray[np.void],
    first: NDArray[np.int64],
    corners: NDArray[np.int64],
    multicast: NDArray[np.bool_],
    width: int,
    strides: NDArray[np.int64],
    table: NDArray[np.int8],
) -> None:
    """Fill in `channel` and `parent`. A stream's `corners` are its source, its fork and the ends of two branches."""
    for stream in range(len(first)):
        source, fork = corners[stream, 0], corners[stream, 1]
        leg = stem = first[stream]
        legs[leg]["channel"], legs[leg]["parent"] = CHANNELS * source + UP, NONE
        for part in range(1, 4):
            core, end, parent = source if part == 1 else fork, corners[stream, part], stem
            while end != NONE:
                copied = multicast[stream] and (core != fork or (part == 3 and fork != source))
                if part > 1 and (copied or core == end):
                    leg += 1
                    legs[leg]["channel"], legs[leg]["parent"] = CHANNELS * core + DOWN, parent
                if core == end:
                    break
                out = table[np.sign(end % width - core % width) + 1, np.sign(end // width - core // width) + 1]
                leg += 1
                legs[leg]["channel"], legs[leg]["parent"] = CHANNELS * core + out, parent
                core, parent = core + strides[out], leg
            if part == 1:
                stem = parent


@cached_njit
def start(state: StreamState) -> None:
    """Link each leg to its parent, and queue those that can move at once."""
    legs, channels, heaps, active = state.legs, state.channels, state.heaps, state.active
    clock = state.clock[0]
    for number in range(len(legs)):
        leg = legs[number]
        if leg["parent"] != NONE:
            leg["sibling"] = legs[leg["parent"]]["child"]
            legs[leg["parent"]]["child"] = number
        if leg["waiting"] and leg["room"]:
            _enqueue(channels, heaps, active, clock, leg["channel"], number)


@cached_njit
def advance(state: StreamState, effort: int) -> bool:
    """Simulate until about `effort` moves or cycles have passed. False once nothing can move again."""
    legs, channels, heaps, active, events, wheel, latency, clocks = state
    clock = clocks[0]
    while clock["active"] or clock["events"]:
        if effort <= 0:
            return True
        due = clock["now"] & (len(wheel) - 1)
        while wheel[due] != NONE:
            event = wheel[due]
            number, wheel[due] = events[event]["leg"], events[event]["next"]
            events[event]["next"], clock["free"] = clock["free"], event
            clock["events"] -= 1
            if number >= 0:
                _arrive(legs, channels, heaps, active, clock, number)
            else:
                leg = legs[~number]
                leg["room"] += 1
                if leg["room"] == 1 and leg["waiting"]:
                    _enqueue(channels, heaps, active, clock, leg["channel"], ~number)

        # A ramp that takes no time goes first, so that its wavelet competes for a link in this same cycle.
        for instant in (True, False):
            for index in range(0 if instant and latency[UP] else clock["active"]):
                kind = active[index] % CHANNELS
                if (latency[kind] == 0) != instant:
                    continue
                channel = channels[active[index]]
                number = heaps[channel["heap"]]
                leg = legs[number]
                leg["left"] -= 1
                leg["waiting"] -= 1
                leg["room"] -= kind != DOWN  # a core that is listening takes all that comes
                if not (leg["waiting"] and leg["room"]):
                    _dequeue(heaps, channel)
                if instant:
                    _arrive(legs, channels, heaps, active, clock, number)
                else:
                    _schedule(events, wheel, clock, latency[kind], number)
                if kind != UP and _last_copy(legs, leg):
                    _schedule(events, wheel, clock, 1, ~leg["parent"])
                if not leg["left"] and leg["opens"] != NONE:
                    _schedule(events, wheel, clock, 1, ~leg["opens"])
        moved = clock["active"]
        clock["moves"] += moved
        effort -= max(moved, 1)

        clock["active"] = 0
        for index in range(moved):
            channel = channels[active[index]]
            channel["listed"] = channel["ready"] > 0
            if channel["listed"]:
                active[clock["active"]] = active[index]
                clock["active"] += 1
        clock["now"] += 1
    return False


@cached_njit
def _arrive(
    legs: NDArray[np.void],
    channels: NDArray[np.void],
    heaps: NDArray[np.int32],
    active: NDArray[np.int32],
    clock: np.void,
    number: int,
) -> None:
    clock["last_arrival"] = clock["now"]
    child = legs[number]["child"]
    while child != NONE:
        leg = legs[child]
        leg["waiting"] += 1
        if leg["waiting"] == 1 and leg["room"]:
            _enqueue(channels, heaps, active, clock, leg["channel"], child)
        child = leg["sibling"]


@cached_njit
def _last_copy(legs: NDArray[np.void], leg: np.void) -> bool:
    """Whether every other branch of a multicast has taken the wavelet that `leg` just took, which frees its slot."""
    other = legs[leg["parent"]]["child"]
    while other != NONE and legs[other]["left"] <= leg["left"]:
        other = legs[other]["sibling"]
    return bool(other == NONE)


@cached_njit
def _schedule(events: NDArray[np.void], wheel: NDArray[np.int32], clock: np.void, delay: int, number: int) -> None:
    event = clock["free"]
    if event == NONE:
        event = clock["fresh"]
        clock["fresh"] += 1
    else:
        clock["free"] = events[event]["next"]
    due = (clock["now"] + delay) & (len(wheel) - 1)
    events[event]["leg"], events[event]["next"] = number, wheel[due]
    wheel[due] = event
    clock["events"] += 1


@cached_njit
def _enqueue(
    channels: NDArray[np.void],
    heaps: NDArray[np.int32],
    active: NDArray[np.int32],
    clock: np.void,
    channel_number: int,
    number: int,
) -> None:
    channel = channels[channel_number]
    base, hole = channel["heap"], channel["ready"]
    while hole and heaps[base + (hole - 1) // 2] > number:
        heaps[base + hole] = heaps[base + (hole - 1) // 2]
        hole = (hole - 1) // 2
    heaps[base + hole] = number
    channel["ready"] += 1
    if not channel["listed"]:
        channel["listed"] = True
        active[clock["active"]] = channel_number
        clock["active"] += 1


@cached_njit
def _dequeue(heaps: NDArray[np.int32], channel: np.void) -> None:
    channel["ready"] -= 1
    base, size = channel["heap"], channel["ready"]
    number, hole, child = heaps[base + size], 0, 1
    while child < size:
        if child + 1 < size and heaps[base + child + 1] < heaps[base + child]:
            child += 1
        if heaps[base + child] > number:
            break
        heaps[base + hole] = heaps[base + child]
        hole, child = child, 2 * child + 1
    heaps[base + hole] = number
