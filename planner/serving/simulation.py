"""The event loop: requests arrive, a router gives each to a replica, and KV cache moves from prefill to decode."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from waferscale.planner.serving.replica import Replica, ServedRequest, Server
from waferscale.planner.serving.traffic import Seconds, Tokens, Traffic

_AFFINITY_SLACK = 4
"""A replica that holds a request's prefix gets it unless it has this many more than twice the least load."""


@dataclass(frozen=True)
class Pool:
    """Replicas that are alike, behind one router."""

    server: Server
    replicas: int


@dataclass(frozen=True, eq=False)
class SimulationOutcome:
    """What happened to each request, and the totals over all replicas."""

    traffic: Traffic
    arrival_s: Seconds
    first_token_s: Seconds
    done_s: Seconds
    cached_len: Tokens
    prefill_busy_s: float
    """Prompts held the replicas' busiest stages for this long."""
    decode_busy_s: float
    transfer_bytes: int
    transfer_s: float
    """The KV transfers from prefill to decode took this long in all, with their waits for a link."""
    host_loaded_bytes: int


def simulate(traffic: Traffic, pool: Pool, prefill: Pool | None = None) -> SimulationOutcome:
    """Serve every request to its end. With a `prefill` pool, prompts run there and `pool` only decodes."""
    return _Simulation(traffic, pool, prefill).run()


class _Router:
    """Sends a request to the replica with the fewest in hand, or to the last that saw most of its prompt."""

    def __init__(self, replicas: list[Replica]) -> None:
        self.replicas, self.loads = replicas, [0] * len(replicas)
        self._seen_by: dict[int, int] = {}

    def choose(self, request: ServedRequest) -> Replica:
        loads, blocks = self.loads, request.blocks
        number = loads.index(least := min(loads))
        if blocks and len(loads) > 1:
            holder = self._seen_by.get(blocks[len(blocks) // 2])
            if holder is not None and loads[holder] <= 2 * least + _AFFINITY_SLACK:
                number = holder
            self._seen_by.update(dict.fromkeys(blocks, number))
        loads[number] += 1
        return self.replicas[number]


class _Simulation:
    def __init__(self, traffic: Traffic, pool: Pool, prefill: Pool | None) -> None:
        self._traffic, self._sent = traffic, 0
        self._heap: list[tuple[float, int, Callable[[float, Any], None], Any]] = []
        self._order = itertools.count()
        self._decode = self._router(pool, decodes=True)
        self._entry = self._router(prefill, decodes=False) if prefill else self._decode
        self._arrival_s, self._first_token_s, self._done_s = (np.zeros(len(traffic)) for _ in range(3))
        self._cached_len = np.zeros(len(traffic), dtype=np.int64)
        self._transfer_bytes, self._transfer_s = 0, 0.0

    def _router(self, pool: Pool, decodes: bool) -> _Router:
        """More replicas than there are requests would stay idle."""
        output_len, count = self._traffic.typical.output_len, min(pool.replicas, len(self._traffic))
        return _Router([Replica(pool.server, self, number, decodes, output_len) for number in range(count)])

    def run(self) -> SimulationOutcome:
        for arrival_s in self._traffic.arrival_s[: self._traffic.users].tolist():
            self._advance(arrival_s)
            self._send(arrival_s)
        self._advance(np.inf)
        return SimulationOutcome(
            self._traffic,
            self._arrival_s,
            self._first_token_s,
            self._done_s,
            self._cached_len,
            prefill_busy_s=sum(replica.prefill_busy_s for replica in self._entry.replicas),
            decode_busy_s=sum(replica.decode_busy_s for replica in self._decode.replicas),
            transfer_bytes=self._transfer_bytes,
            transfer_s=self._transfer_s,
            host_loaded_bytes=sum(replica.host_loaded_bytes for replica in self._entry.replicas),
        )

    def _advance(self, until_s: float) -> None:
        heap = self._heap
        while heap and heap[0][0] < until_s:
            time_s, _, action, argument = heapq.heappop(heap)
            action(time_s, argument)

    def _send(self, now: float) -> None:
        """A request that a trace records with no input or no output still takes one step."""
        traffic, index = self._traffic, self._sent
        self._sent += 1
        self._arrival_s[index] = now
        prompt_len, output_len = traffic.prompt_len.item(index) or 1, traffic.output_len.item(index) or 1
        blocks = traffic.blocks[index] if traffic.blocks else ()
        request = ServedRequest(index, prompt_len, output_len, traffic.prefix_len.item(index), blocks)
        self._entry.choose(request).receive(now, request)

    def at(self, time_s: float, action: Callable[[float, Any], None], argument: Any) -> None:
        heapq.heappush(self._heap, (time_s, next(self._order), action, argument))

    def prefilled(self, now: float, request: ServedRequest, replica: Replica) -> None:
        """Send the whole prompt's KV cache. Each end's link carries one transfer at a time, at the slower's rate."""
        self._entry.loads[replica.number] -= 1
        size_bytes, blocks, request.blocks = request.held_bytes, request.blocks, ()
        target = self._decode.choose(request)
        rate = min(replica.server.io_bytes_per_s, target.server.io_bytes_per_s)
        replica.io_free_s = target.io_free_s = max(now, replica.io_free_s, target.io_free_s) + size_bytes / rate
        arrival_s = target.io_free_s + max(replica.server.io_latency_s, target.server.io_latency_s)
        self._transfer_bytes += size_bytes
        self._transfer_s += arrival_s - now

        def deliver(now: float, request: ServedRequest) -> None:
            replica.release(now, size_bytes, blocks)
            target.receive(now, request)

        self.at(arrival_s, deliver, request)

    def answered(self, now: float, request: ServedRequest, replica: Replica) -> None:
        self._decode.loads[replica.number] -= 1
        index = request.index
        self._first_token_s[index], self._done_s[index] = request.first_token_s, now
        self._cached_len[index] = request.prefix_len
        if self._traffic.users and self._sent < len(self._traffic):
            self._send(now)
