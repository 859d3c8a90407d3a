"""One replica's scheduler: admission by KV memory, continuous batching and chunked prefill.

Every step gives each decoding request its next token, and carries chunks of the waiting prompts in their order of
arrival. Steps that are alike are taken as one *run*, so the number of events follows the requests and not the tokens.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from waferscale.planner.serving.prefix_cache import PrefixCache
from waferscale.planner.serving.steps import PrefillCost, StepTimes
from waferscale.planner.serving.traffic import BLOCK_TOKENS

_LONGEST_RUN = 512
"""A run is timed at its mean context, which an arrival that cuts it short would put out by up to half this."""
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Server:
    """What all the replicas of one kind share."""

    times: StepTimes
    kv_bytes: Callable[[int], int]
    """A sequence of this many tokens takes this much memory."""
    kv_capacity_bytes: int
    most_users: float = math.inf
    """The scheduler admits no more requests at once, even if they fit."""
    has_token_budget: bool = True
    """An engine on GPUs limits the prompt tokens in a step. On a wafer, chunks flow through between the tokens."""
    tokens_per_step: float = 1.0
    io_bytes_per_s: float = math.inf
    """KV cache moves to and from other replicas and the host at this rate."""
    io_latency_s: float = 0.0
    host_bytes: int = 0
    """The host keeps this much of prefixes."""


@dataclass(slots=True, eq=False)
class ServedRequest:
    index: int
    prompt_len: int
    output_len: int
    prefix_len: int
    blocks: Sequence[int]
    prefilled: bool = False
    held_bytes: int = 0
    prefill: PrefillCost = PrefillCost(0.0, 0.0, 0.0)  # noqa: RUF009
    first_token_s: float = math.nan


class Events(Protocol):
    """What a replica asks of the simulation around it."""

    def at(self, time_s: float, action: Callable[[float, Any], None], argument: Any) -> None: ...

    def prefilled(self, now: float, request: ServedRequest, replica: "Replica") -> None: ...

    def answered(self, now: float, request: ServedRequest, replica: "Replica") -> None: ...


class Replica:
    """A replica that `decodes` serves requests to their end. One that does not hands them on after their prefill."""

    def __init__(self, server: Server, events: Events, number: int, decodes: bool, mean_output_len: float) -> None:
        self.server, self.number, self._events, self._decodes = server, number, events, decodes
        self._mean_steps = mean_output_len / server.tokens_per_step
        self._block_bytes = max(1, server.kv_bytes(BLOCK_TOKENS))
        self.cache = PrefixCache(server.host_bytes // self._block_bytes)
        self._free_bytes, self._admitted = server.kv_capacity_bytes, 0
        self.io_free_s = self.prefill_busy_s = self.decode_busy_s = 0.0
        self.host_loaded_bytes = 0

        self._waiting: deque[ServedRequest] = deque()
        self._prompts: deque[ServedRequest] = deque()
        self._backlog_s = self._head_done = 0.0
        """The prompts' time on the busiest stage, and how many of its steps the first of them has had."""
        self._starting: list[ServedRequest] = []
        """These get their first token from the next step."""
        self._decoding: list[tuple[int, int, ServedRequest]] = []
        """A heap, by the number of the step that ends each."""
        self._steps, self._context_sum = 0, 0.0

        self._run = 0
        """The number of the run under way. The end of any other, which was cut short, is ignored."""
        self._run_steps = 0
        self._run_start_s = self._step_s = self._step_decode_s = self._step_share = 0.0

    def receive(self, now: float, request: ServedRequest) -> None:
        self._waiting.append(request)
        self._admit(now)

    def release(self, now: float, held_bytes: int, blocks: Sequence[int]) -> None:
        self._free_bytes += held_bytes
        self._admitted -= 1
        if blocks:
            self.cache.unpin(blocks)
            self.cache.evict(self._free_bytes // self._block_bytes)
        self._admit(now)

    def _admit(self, now: float) -> None:
        """A request reserves memory for its whole length, so none is ever preempted."""
        server = self.server
        while self._waiting and self._admitted < server.most_users:
            request = self._waiting[0]
            needed = server.kv_bytes(request.prompt_len + (request.output_len if self._decodes else 0))
            if needed > self._free_bytes:
                return
            self._waiting.popleft()
            self._free_bytes -= needed
            self._admitted += 1
            request.held_bytes = needed
            if request.prefilled:
                self._start(now, request)
            elif size_bytes := self._find_prefix(request):
                self.host_loaded_bytes += size_bytes
                self.io_free_s = max(now, self.io_free_s) + size_bytes / server.io_bytes_per_s
                self._events.at(self.io_free_s + server.io_latency_s, self._queue_prompt, request)
            else:
                self._queue_prompt(now, request)

    def _find_prefix(self, request: ServedRequest) -> int:
        """Look the prompt up in the prefix cache, and return the bytes that must come from the host."""
        if not request.blocks:
            return self.server.kv_bytes(request.prefix_len) if request.prefix_len and self.server.host_bytes else 0
        found, on_host = self.cache.match(request.blocks)
        request.prefix_len = min(found * BLOCK_TOKENS, request.prompt_len - 1)
        self.cache.pin(request.blocks)
        self.cache.evict(self._free_bytes // self._block_bytes)
        return on_host * self._block_bytes

    def _queue_prompt(self, now: float, request: ServedRequest) -> None:
        tokens = request.prompt_len - request.prefix_len
        request.prefill = self.server.times.prefill(tokens, request.prefix_len, len(self._decoding), len(self._prompts))
        self._backlog_s += request.prefill.busy_s
        self._prompts.append(request)
        self._wake(now)

    def _start(self, now: float, request: ServedRequest) -> None:
        self._starting.append(request)
        self._wake(now)

    def _wake(self, now: float) -> None:
        """End the run with the step that is under way. An idle replica starts once all of this instant has arrived."""
        if self._run_steps > 1:
            steps = max(1, math.ceil((now - self._run_start_s) / self._step_s))
            if steps < self._run_steps:
                self._schedule(steps)
        elif not self._run_steps:
            self._run_start_s = now
            self._step_s = self._step_decode_s = self._step_share = 0.0
            self._schedule(1)

    def _schedule(self, steps: int) -> None:
        self._run += 1
        self._run_steps = steps
        self._events.at(self._run_start_s + steps * self._step_s, self._end_run, self._run)

    def _end_run(self, now: float, run: int) -> None:
        if run != self._run:
            return
        steps, decoding, tokens_per_step = self._run_steps, self._decoding, self.server.tokens_per_step
        self._run_steps = 1
        self._steps += steps
        self._context_sum += steps * len(decoding) * tokens_per_step
        self.decode_busy_s += steps * self._step_decode_s
        self._head_done += steps * self._step_share
        while decoding and decoding[0][0] <= self._steps:
            request = heapq.heappop(decoding)[2]
            self._context_sum -= request.prompt_len + self._steps_for(request) * tokens_per_step
            self.release(now, request.held_bytes, request.blocks)
            self._events.answered(now, request, self)
        if decoding or self._prompts or self._starting:
            self._begin_run(now)
        else:
            self._run_steps = 0

    def _steps_for(self, request: ServedRequest) -> int:
        return math.ceil(request.output_len / self.server.tokens_per_step)

    def _begin_run(self, now: float) -> None:
        if self._prompts:
            self._begin_prefill(now)
            return
        started = self._join()
        steps = min(self._decoding[0][0] - self._steps, _LONGEST_RUN)
        step_s, idle_s = self._decode_times(steps)
        self._commit(now, steps, step_s, step_s - idle_s, 0.0, started)

    def _begin_prefill(self, now: float) -> None:
        """Chunks take the busiest stage's idle time first. Only what is left over makes the step longer."""
        started, head = self._join(), self._prompts[0].prefill
        step_s, idle_s = self._decode_times(1)
        full_s = head.busy_s / head.steps
        share = self._prefill_share(step_s, idle_s, full_s)
        steps = math.ceil((head.steps - self._head_done) / share - _ROUNDING) - 1
        if steps > 0:
            if self._decoding:
                steps = min(steps, self._decoding[0][0] - self._steps)
            self._commit(now, steps, step_s + max(0.0, share * full_s - idle_s), step_s - idle_s, share, started)
            return
        work_s = 0.0
        while self._prompts and share > _ROUNDING:
            request = self._prompts[0]
            busy_s, drain_s, whole = request.prefill
            taken = min(share, whole - self._head_done)
            share -= taken
            work_s += busy_s * taken / whole
            self._head_done += taken
            if self._head_done > whole - _ROUNDING:
                self._prompts.popleft()
                self._head_done = 0.0
                self._backlog_s -= busy_s
                self.prefill_busy_s += busy_s
                request.prefilled = True
                if drain_s or not self._decodes:
                    given_way_s = (step_s - idle_s) * (work_s / idle_s if work_s < idle_s else 1)
                    self._events.at(now + work_s + given_way_s + drain_s, self._drained, request)
                else:
                    self._starting.append(request)
        if self._starting:  # With no pipeline to drain, the step that ends a prompt gives its first token.
            started += self._join()
            step_s, idle_s = self._decode_times(1)
        self._commit(now, 1, step_s + max(0.0, work_s - idle_s), step_s - idle_s, 0.0, started)

    def _prefill_share(self, step_s: float, idle_s: float, full_s: float) -> float:
        """Choose how much prefill a step carries, where 1 is the token budget, or a chunk in every stage.

        With no budget, prompts keep to the pipeline's idle time, unless the users would gain less from that than the
        prompt would lose. They take more if they must, to keep pace with the rate at which these users send them.
        """
        users = len(self._decoding)
        if self.server.has_token_budget or not full_s:
            return 1.0
        least_s = idle_s if users * idle_s > step_s - idle_s else full_s
        prompts_a_step = (users + len(self._prompts)) / self._mean_steps
        return max(least_s, prompts_a_step * self._backlog_s / len(self._prompts)) / full_s

    def _drained(self, now: float, request: ServedRequest) -> None:
        if self._decodes:
            self._start(now, request)
        else:
            self._events.prefilled(now, request, self)

    def _join(self) -> list[ServedRequest]:
        started, self._starting = self._starting, []
        for request in started:
            heapq.heappush(self._decoding, (self._steps + self._steps_for(request), request.index, request))
            self._context_sum += request.prompt_len
        return started

    def _decode_times(self, steps: int) -> tuple[float, float]:
        users, growth = len(self._decoding), (steps - 1) / 2 * self.server.tokens_per_step
        return self.server.times.decode(users, self._context_sum / (users or 1) + growth)

    def _commit(
        self, now: float, steps: int, step_s: float, decode_s: float, share: float, started: list[ServedRequest]
    ) -> None:
        self._run_start_s, self._step_s, self._step_decode_s, self._step_share = now, step_s, decode_s, share
        for request in started:
            request.first_token_s = now + step_s
        self._schedule(steps)
