"""The kernel for synthetic traffic: input-queued routers on one color, with credits and round-robin outputs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.jit_cache import cached_njit

PORTS = 5
RAMP = 4
"""Queue `PORTS * core + port` holds what came in travelling in direction `port`, or up the ramp."""

SLOT = np.dtype(
    [("ready", np.int32), ("created", np.int32), ("x", np.int32), ("y", np.int32), ("table", np.int8)], align=True
)
"""`ready` is the cycle at which a slot's wavelet has arrived or, once it has left, at which the sender knows so."""


class Network(NamedTuple):
    width: int
    height: int
    strides: NDArray[np.int64]
    tables: NDArray[np.int8]
    hop_cycles: int
    ramp_cycles: int
    credit_cycles: int
    partner: NDArray[np.int64]
    partner_share: float
    rate: float


class RouterState(NamedTuple):
    slots: NDArray[np.void]
    """[queues, depth]: a ring for each queue. A wavelet holds its slot from the moment that it is sent."""
    head: NDArray[np.int32]
    held: NDArray[np.int32]
    core_ready: NDArray[np.int32]
    """[cores, depth]: when the router knows that each slot of the core's own queue is free again."""
    last_served: NDArray[np.int8]
    """[cores, PORTS]: the input that each output took last."""
    created: NDArray[np.int64]
    """When each core's next wavelet is created. It lags under overload, which stands for an unbounded backlog."""
    sent: NDArray[np.int64]
    """[cores, PORTS]: wavelets that left by each output."""


@cached_njit
def advance(net: Network, state: RouterState, rng: np.random.Generator, start: int, stop: int) -> int:
    """Simulate the cycles from `start` up to `stop`. Returns the summed latency of the wavelets delivered."""
    slots, head, held, core_ready, last_served, created, sent = state
    strides, tables, partner = net.strides, net.tables, net.partner
    depth = slots.shape[1]
    requests = np.zeros(PORTS, np.int64)
    latency = 0
    for now in range(start, stop):
        core = -1
        for y in range(net.height):
            for x in range(net.width):
                core += 1
                first = PORTS * core

                queue = first + RAMP
                if created[core] <= now and held[queue] < depth:
                    slot = slots[queue, _wrap(head[queue] + held[queue], depth)]
                    if slot["ready"] <= now:
                        to_partner = rng.random() < net.partner_share
                        to = partner[core] if to_partner else int(rng.random() * len(partner))
                        slot["y"], slot["x"] = divmod(to, net.width)
                        slot["table"] = int(rng.random() * len(tables))
                        slot["created"] = created[core]
                        slot["ready"] = now + net.ramp_cycles
                        held[queue] += 1
                        created[core] += rng.geometric(net.rate)

                for port in range(PORTS):
                    if held[first + port]:
                        slot = slots[first + port, head[first + port]]
                        if slot["ready"] <= now:
                            out = tables[slot["table"], _side(slot["x"] - x), _side(slot["y"] - y)]
                            requests[out] |= 1 << port

                for out in range(PORTS):
                    asking = requests[out]
                    if not asking:
                        continue
                    requests[out] = 0
                    onward = tail = 0
                    if out == RAMP:
                        tail = sent[core, RAMP] % depth
                        if core_ready[core, tail] > now:
                            continue
                    else:
                        onward = PORTS * (core + strides[out]) + out
                        tail = _wrap(head[onward] + held[onward], depth)
                        if held[onward] == depth or slots[onward, tail]["ready"] > now:
                            continue
                    port = _wrap(last_served[core, out] + 1, PORTS)
                    while not asking >> port & 1:
                        port = _wrap(port + 1, PORTS)
                    last_served[core, out] = port
                    queue = first + port
                    slot = slots[queue, head[queue]]
                    if out == RAMP:
                        arrival = now + net.ramp_cycles + 1
                        latency += arrival - slot["created"]
                        core_ready[core, tail] = arrival + net.credit_cycles
                    else:
                        slots[onward, tail] = slot
                        slots[onward, tail]["ready"] = now + net.hop_cycles
                        held[onward] += 1
                    slot["ready"] = now + net.credit_cycles
                    head[queue] = _wrap(head[queue] + 1, depth)
                    held[queue] -= 1
                    sent[core, out] += 1
    return latency


@cached_njit
def deadlocked_links(net: Network, state: RouterState) -> NDArray[np.int64]:
    """A ring of links (4 * core + direction) whose queues are full and each wait for the next, or nothing.

    This is a proof, not a timeout, and it holds while traffic elsewhere still moves.
    """
    queues, depth = state.slots.shape
    waits_for = np.full(queues, -1)
    for queue in range(queues):
        if state.held[queue] == depth:
            core, slot = queue // PORTS, state.slots[queue, state.head[queue]]
            y, x = divmod(core, net.width)
            out = net.tables[slot["table"], _side(slot["x"] - x), _side(slot["y"] - y)]
            if out != RAMP:
                waits_for[queue] = PORTS * (core + net.strides[out]) + out
    seen_from = np.full(queues, -1)
    for origin in range(queues):
        queue = origin
        while queue >= 0 and seen_from[queue] < 0:
            seen_from[queue] = origin
            queue = waits_for[queue]
        if queue >= 0 and seen_from[queue] == origin:
            ring = [queue]
            while waits_for[ring[-1]] != queue:
                ring.append(waits_for[ring[-1]])
            return np.array([4 * (q // PORTS) + waits_for[q] % PORTS for q in ring])
    return np.empty(0, np.int64)


@cached_njit
def _wrap(index: int, size: int) -> int:
    return index - size if index >= size else index


@cached_njit
def _side(offset: int) -> int:
    return 1 + (offset > 0) - (offset < 0)
