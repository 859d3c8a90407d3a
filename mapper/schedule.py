"""How a phase uses a mapping: how many tokens go through at once, and how the passes overlap in the pipeline.

A mapping promises room for the buffers of its problem's microbatch, which is usually one token. Batches and prompts
go in the largest chunks that pay, within the SRAM that is left.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from waferscale.common.bisection import largest_near
from waferscale.mapper.lowering.allocate import reusing
from waferscale.mapper.lowering.builder import Builder, Pass
from waferscale.mapper.lowering.lower import decode_program, prefill_program
from waferscale.mapper.lowering.rules import RULES, build
from waferscale.mapper.problem import Mapping, PlacedStage, Shard
from waferscale.wafer.analysis.timing import PassTime, time_pass
from waferscale.wafer.analysis.traffic import Passes
from waferscale.wafer.ir.cost import Cost
from waferscale.wafer.ir.memory import cdiv
from waferscale.wafer.ir.program import Program

_MOST_SPANS, _SPAN_TOKENS, _CHEAP_SHARDS = 4, 512, 500
_NEAR = 1.02
"""A smaller chunk wins if it is this close to the fastest."""


@dataclass(frozen=True)
class Phase:
    """Passes that follow each other through the pipeline, `chunk` tokens at a time."""

    passes: tuple[Passes, ...]
    chunk: int
    product: str = "broadcast"

    @cached_property
    def times(self) -> tuple[PassTime, ...]:
        return tuple(time_pass(run.program, run.trace) for run in self.passes)

    @property
    def stage_cycles(self) -> NDArray[np.float64]:
        """How long each stage is busy."""
        return np.asarray(np.dot([run.count for run in self.passes], [time.stages for time in self.times]))

    @property
    def tpot_cycles(self) -> float:
        """Decode's TPOT: a token passes through all the stages, and a stage serves all the users."""
        return max(self.times[0].cycles, float(self.stage_cycles.max()))

    @property
    def fill_cycles(self) -> float:
        """Prefill: until the last chunk leaves the last stage. A chunk enters a stage once both are free."""
        if not self.passes:
            return 0.0
        done = np.zeros(len(self.times[0].stages))
        for run, time in zip(self.passes, self.times, strict=True):
            # The longest path joins these chunks at some stage, and waits for them all at one stage from there on.
            busy = np.array(time.stages)
            passed = np.cumsum(busy)
            joined = np.maximum.accumulate(done - (passed - busy))
            done = passed + np.maximum.accumulate(joined + (run.count - 1) * busy)
        return float(done[-1]) + self.times[-1].by_cause["off_wafer"]


def decode_phase(mapping: Mapping, span: int, sequences: int, microbatch: int | None = None) -> Phase:
    """One token for each sequence. `microbatch` of them shard a pass; by default, as many as serve each user best."""
    microbatch = min(microbatch or best_microbatch(mapping, span, sequences), sequences)
    return Phase(_chunks(sequences, microbatch, partial(decode_program, mapping, span=span)), microbatch)


def largest_microbatch(mapping: Mapping, span: int, sequences: int) -> int:
    return min(_room(_Sizer(mapping, len(mapping.problem.spec.ops)), span), sequences)


def best_microbatch(mapping: Mapping, span: int, sequences: int) -> int:
    """The size with the shortest TPOT. All that fit are compared, so that another user never makes it shorter."""
    if sequences == 1:
        return 1
    sizer = _Sizer(mapping, len(mapping.problem.spec.ops))
    room = _room(sizer, span)
    sizes = np.arange(1, min(room, sequences) + 1)
    # A stage's cycles are close to linear in the tokens, so only a few sizes are priced.
    priced = sorted({min(2**power, room) for power in range(int(sizes[-1]).bit_length() + 1)})
    cycles = np.array([sizer.stage_cycles(Pass(tokens, span)) for tokens in priced])
    whole, rest = np.divmod(sequences, sizes)
    latency, busiest = np.full(len(sizes), sizer.flight_cycles), np.zeros(len(sizes))
    for stage in cycles.T:
        full, last = (np.interp(tokens, [0, *priced], [0, *stage]) for tokens in (sizes, rest))
        latency, busiest = latency + full, np.maximum(busiest, whole * full + last)
    return int(sizes[np.maximum(latency, busiest).argmin()])


def _room(sizer: "_Sizer", span: int) -> int:
    return max(_largest(lambda tokens: sizer.fits(Pass(tokens, span)), sizer.mapping.problem.batch), 1)


def prefill_phase(mapping: Mapping, tokens: int) -> Phase:
    """Put `tokens` tokens of one sequence in the cache. A prompt's last token is left to a decode step."""
    if not tokens:
        return Phase((), 0)
    product, chunk = _prefill_plan(mapping, tokens)
    count, spans = cdiv(tokens, chunk), _spans(mapping, tokens)
    edges = sorted({min(cdiv(count * part, spans) * chunk, tokens) for part in range(spans + 1)})
    passes: list[Passes] = []
    for start, span in pairwise(edges):
        passes += _chunks(span - start, chunk, partial(prefill_program, mapping, span=span, algorithm=product))
    return Phase(tuple(passes), chunk, product)


def _spans(mapping: Mapping, tokens: int) -> int:
    """The Programs for a prompt, each attending only as far as its own last token.

    There is one for each cache slot that the prompt fills on a core, as long as they are quick to lower.
    """
    slots = cdiv(tokens, max(stage.region.rows for stage in mapping.stages))
    cheap = _CHEAP_SHARDS // sum(len(stage.shards) for stage in mapping.stages)
    return int(min(max(min(slots, cheap), cdiv(tokens, _SPAN_TOKENS)), _MOST_SPANS))


def _prefill_plan(mapping: Mapping, tokens: int) -> tuple[str, int]:
    """An algorithm that is asked for gets the largest chunk that fits; otherwise the cycle model picks both."""
    problem, sizer = mapping.problem, _Sizer(mapping, mapping.problem.prefill_ops)
    longest = min(
        RULES[type(shard.op)].longest_chunk(shard.op, problem.context, stage.region.rows, tokens)
        for stage in mapping.stages
        for shard in stage.shards
    )

    def largest(product: str) -> int:
        allowed = product == "broadcast" or problem.can_shard_tokens
        return _largest(lambda chunk: sizer.fits(Pass(chunk, tokens, product)), min(longest, tokens)) if allowed else 0

    def quickest(product: str, most: int) -> tuple[float, str, int]:
        def fill(chunk: int) -> float:
            stages = sizer.stage_cycles(Pass(chunk, cdiv(tokens + chunk, 2), product))
            return sum(stages) + max(stages) * (math.ceil(tokens / chunk) - 1)

        cycles, chunk = _quickest(most, tokens, fill)
        return cycles, product, chunk

    if problem.product and (chunk := largest(problem.product)):
        return problem.product, chunk
    plans = [quickest("broadcast", max(largest("broadcast"), 1))]
    if chunk := largest("meshgemm"):
        plans.append(quickest("meshgemm", chunk))
    return min(plans)[1:]


def _chunks(tokens: int, chunk: int, lower: Callable[[int], Program]) -> tuple[Passes, ...]:
    whole, rest = divmod(tokens, chunk)
    return tuple(Passes(lower(size), count) for size, count in ((chunk, whole), (rest, 1)) if size and count)


def _largest(fits: Callable[[int], bool], most: int) -> int:
    """Starting from one, as a tight mapping has room for very few. 0 if not even one fits."""
    return largest_near(fits, 1, 0, most, precision=0.03)


def _quickest(most: int, total: int, cycles: Callable[[int], float]) -> tuple[float, int]:
    """Choose among even chunks of `total`, halving from `most` until that no longer pays."""
    tried = []
    while most:
        chunk = cdiv(total, cdiv(total, most))
        tried.append((cycles(chunk), chunk))
        most = chunk // 2 if tried[-1][0] <= _NEAR * min(tried)[0] else 0
    return [entry for entry in tried if entry[0] <= _NEAR * min(tried)[0]][-1]


@dataclass(frozen=True)
class _Baseline:
    """What one token's Program says of each stage."""

    free_bytes: list[int]
    """What its cores have left for buffers."""
    leaving: list[tuple[float, float]]
    """The cycles of the transfer that leaves it: those of any pass, and those for each token."""
    flight_cycles: float
    """The whole pass spends this long off the wafers."""


@lru_cache(maxsize=2)
def _baseline(mapping: Mapping) -> _Baseline:
    program = decode_program(mapping, 1, 1)
    at = program.context()
    costs = [Cost()] * len(program.stages)
    for step in program.steps:
        if step.origin.operator == "transfer" or step.kind == "host":
            costs[step.stage] = costs[step.stage].plus(step.cost(at))
    usable = program.hardware.usable_bytes
    return _Baseline(
        [usable - stage.bytes_of("weights") - stage.bytes_of("cache") for stage in program.stages],
        # A message's first wavelet is among its hops, and later tokens pay for theirs.
        [(cost.hops + cost.step_overhead - 1, cost.serialisation + cost.contention + 1) for cost in costs],
        sum(cost.off_wafer for cost in costs),
    )


class _Sizer:
    """The bytes and cycles of a pass, from one copy of each distinct shard on each distinct shape."""

    def __init__(self, mapping: Mapping, ops: int) -> None:
        self.mapping, self._ops = mapping, ops
        self._built: dict[object, tuple[int, int, float]] = {}
        self._activations = [
            mapping.problem.activations(shard for shard in stage.shards if shard.index < ops)
            for stage in mapping.stages
        ]
        names: dict[object, int] = {}
        self._kinds = [[names.setdefault(shard.kind, len(names)) for shard in stage.shards] for stage in mapping.stages]
        baseline = _baseline(mapping)
        self._free, self._leaving, self.flight_cycles = baseline.free_bytes, baseline.leaving, baseline.flight_cycles

    def fits(self, work: Pass) -> bool:
        return all(
            max((activations + scratch for activations, scratch, _ in self._shards(index, work)), default=0) <= free
            for index, free in enumerate(self._free)
        )

    def stage_cycles(self, work: Pass) -> list[float]:
        """Transfers are scaled from one token's. Sharded tokens leave side by side, a block from each column."""
        stages = []
        for index, (fixed, each) in enumerate(self._leaving):
            abreast = 1 if work.product == "broadcast" else self.mapping.stages[index].region.columns
            inside = sum(cycles for *_, cycles in self._shards(index, work))
            stages.append(inside + fixed + each * cdiv(work.tokens, abreast))
        return stages

    def _shards(self, index: int, work: Pass) -> list[tuple[int, int, float]]:
        stage, found = self.mapping.stages[index], []
        for shard, kind in zip(stage.shards, self._kinds[index], strict=True):
            if shard.index < self._ops:
                key = kind, stage.region.rows, stage.region.columns, work, self._activations[index]
                if key not in self._built:
                    self._built[key] = self._build(stage, shard, work, self._activations[index])
                found.append(self._built[key])
        return found

    def _build(
        self, stage: PlacedStage, shard: Shard, work: Pass, activations: frozenset[str]
    ) -> tuple[int, int, float]:
        problem = self.mapping.problem
        b = Builder(problem, 0, stage.region.rows, stage.region.columns, work)
        build(b, shard)
        scratch = max((offset + buffer.bytes for buffer, offset in reusing(b.scratch, b.steps).items()), default=0)
        cycles = sum(step.cost(b.context).busy_cycles for step in b.steps)
        return sum(b.activation(name).bytes for name in activations), scratch, cycles
