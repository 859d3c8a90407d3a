"""Passes of one Program: what the host tells the cores and reads back, and the order in which it runs them.

A pass needs nothing of the one before but what that has cached in the same layer. So the host takes a panel through one
task of several passes in turn, and reads the panel's weights from its memory once for all. A pass has its own copy of
the buffers that it carries from task to task, as if they were saved and restored whenever the cores turn to another.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.assembler import Assembler
from waferscale.wafer.executor.counters import Account, Moved
from waferscale.wafer.executor.encoder import Encoded
from waferscale.wafer.executor.sram import HostSram
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import root
from waferscale.wafer.ir.memory import Buffer, Ints
from waferscale.wafer.ir.program import Program, Trace
from waferscale.wafer.ir.steps import HostRead, HostWrite
from waferscale.wafer.kernels import LANES

Floats: TypeAlias = NDArray[np.float32]
_MOST_TOGETHER = 8
_MOST_RENAMED_BYTES = 16_000_000
"""Copies of buffers that take more would leave the host's cache, and cost more than they save."""


PassInput: TypeAlias = tuple[Sequence[int], Sequence[int], Sequence[int]]
"""For each token of a pass: its id, the sequence whose cache it joins, and its position there."""


@dataclass(frozen=True)
class Outcome:
    """What one pass gave, for each of its tokens."""

    tokens: list[int]
    """The chosen ids; none if the Program has no head."""
    logits: Floats | None
    trace: Trace
    _hardware: Hardware = field(repr=False)
    _tallies: list[tuple[Account, Ints]] = field(repr=False)

    def moved(self) -> Moved:
        """Route the messages of the pass over the links."""
        return Moved(self._hardware, self._tallies)


@dataclass(frozen=True)
class _Pass:
    """The code of one pass, and all the memory that it does not share with the others."""

    words: Ints
    sram: HostSram
    facts: Ints
    tallies: list[Ints]
    counts: list[Ints]
    logits: list[Floats]
    in_flight: list[Floats]

    @classmethod
    def of(cls, encoded: Encoded) -> Self:
        code, counts = encoded.code, list(encoded.counts.values())
        tallies, logits = [tally for _, tally in encoded.tallies], [lanes for _, lanes in encoded.logits]
        return cls(np.array(code.words, np.int64), code.sram, encoded.facts, tallies, counts, logits, code.in_flight)

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [*self.sram.own, self.facts, *self.tallies, *self.counts, *self.logits, *self.in_flight]

    def relocated(self, sram: HostSram, addresses: NDArray[np.bool_]) -> Self:
        """Copy this pass to memory of its own, which is much quicker than encoding. `addresses` marks such words."""
        twin = deepcopy(self, {id(self.sram): sram})
        moves = zip(self.arrays, twin.arrays, strict=True)
        start, size, target = np.array(
            sorted((old.ctypes.data, old.nbytes, new.ctypes.data) for old, new in moves if old.size)
        ).T
        words = self.words[addresses]
        array = np.searchsorted(start, words, side="right") - 1
        offset = words - start[array]
        twin.words[addresses] = np.where((offset >= 0) & (offset < size[array]), target[array] + offset, words)
        return twin


class PassRunner:
    """A Program, encoded for one pass and, when they are first needed, for several that are interleaved."""

    def __init__(self, program: Program, sram: HostSram) -> None:
        self._alone = Encoded(program, Assembler(sram))
        self._single = _Pass.of(self._alone)
        self._code: dict[int, Ints] = {}

    def run(self, inputs: Sequence[PassInput], logits: bool) -> list[Outcome]:
        most = self._most_together if len(inputs) > 1 and self._can_interleave(inputs) else 1
        groups = (inputs[start : start + most] for start in range(0, len(inputs), most))
        return [outcome for group in groups for outcome in self._run(group, logits)]

    def _can_interleave(self, inputs: Sequence[PassInput]) -> bool:
        """A pass may find later tokens of its sequence in the cache, which it masks, but must find all earlier ones."""
        latest: dict[int, int] = {}
        for _, sequences, positions in inputs:
            tokens = list(zip(sequences, positions, strict=False))
            if any(s in latest and (self._alone.overwrites_cache or position <= latest[s]) for s, position in tokens):
                return False
            latest |= sorted(tokens)
        return True

    @cached_property
    def _most_together(self) -> int:
        code = self._alone.code
        if any(callable(step) for _, step in self._alone.host_steps):  # A user's kernel knows only the first buffers.
            return 1
        return max(min(_MOST_RENAMED_BYTES // max(code.sram.renaming_bytes(code.carried), 1), _MOST_TOGETHER), 1)

    @cached_property
    def _renamed(self) -> tuple[Encoded, list[_Pass]]:
        """Encode the Program with its carried buffers elsewhere. Only addresses differ between the two encodings."""
        sram, carried = self._alone.code.sram, self._alone.code.carried
        encoded = Encoded(self._alone.program, Assembler(sram.renaming(carried)))
        first = _Pass.of(encoded)
        addresses = first.words != self._single.words
        return encoded, [
            first,
            *(first.relocated(sram.renaming(carried), addresses) for _ in range(1, self._most_together)),
        ]

    def _run(self, inputs: Sequence[PassInput], logits: bool) -> list[Outcome]:
        count = len(inputs)
        encoded, available = self._renamed if count > 1 else (self._alone, [self._single])
        passes = available[:count]
        if count not in self._code:
            self._code[count] = encoded.code.interleaved([each.words for each in passes])
        for each, given in zip(passes, inputs, strict=True):
            _describe_pass(encoded, each.facts, *given)
            for tally in each.tallies:
                tally.fill(0)
        chosen: list[list[int]] = [[] for _ in passes]
        done = 0
        for stop, step in encoded.host_steps:
            encoded.code.run(self._code[count], done, count * stop)
            done = count * stop
            for each, (ids, _, positions), tokens in zip(passes, inputs, chosen, strict=True):
                if callable(step):
                    step()
                elif isinstance(step, HostWrite):
                    _write_ids(each.sram, step, ids if step.what == "tokens" else positions)
                else:
                    tokens[:] = _read_tokens(each.sram, step)[: len(ids)]
        encoded.code.run(self._code[count], done)
        return [_outcome(encoded, each, tokens, logits) for each, tokens in zip(passes, chosen, strict=True)]


def _describe_pass(
    encoded: Encoded, facts: Ints, ids: Sequence[int], sequences: Sequence[int], positions: Sequence[int]
) -> None:
    """Tell the cores about the tokens. The kernels check no bounds, so this does."""
    program = encoded.program
    if not len(ids) == len(sequences) == len(positions) == program.tokens:
        raise ValueError(f"the Program takes {program.tokens} ids, and as many sequences and positions")
    if min(positions) < 0 or max(positions) >= program.span:
        raise ValueError(f"the Program takes positions from 0 to {program.span - 1}")
    if min(sequences) < 0 or (encoded.sequences and max(sequences) >= encoded.sequences):
        raise ValueError(f"the cache holds {encoded.sequences} sequences, numbered from 0")
    latest = dict(sorted(zip(sequences, positions, strict=True)))
    if encoded.needs_one_sequence and (len(latest) > 1 or (np.diff(positions) != 1).any()):
        raise ValueError("a Program with sharded tokens takes consecutive positions of one sequence")
    facts[:3] = sequences, positions, [latest[sequence] for sequence in sequences]
    facts[3] = len(latest) == 1


def _on_roots(sram: HostSram, buffer: Buffer, dtype: str) -> NDArray[Any]:
    """[rows, elements]: a 32-bit buffer itself, on the root core of each row."""
    if buffer.dtype != dtype:
        raise ValueError(f"the host needs {buffer.name} to be {dtype}")
    panel, lane = divmod(root(sram.regions[buffer.stage].columns), LANES)
    values: NDArray[Any] = sram.of(buffer)[panel].view(np.int32 if dtype == "int32" else np.float32)
    return values[:, lane::LANES]


def _write_ids(sram: HostSram, step: HostWrite, ids: Sequence[int]) -> None:
    roots, sharding = _on_roots(sram, step.target, "int32"), step.target.token_sharding
    token = np.arange(roots.shape[1])
    if sharding:
        token = token + sharding.first_block(np.arange(len(roots))[:, None]) * sharding.block
    roots[:] = np.append(np.asarray(ids) + step.offset, -1)[np.minimum(token, len(ids))]


def _read_tokens(sram: HostSram, step: HostRead) -> list[int]:
    records = _on_roots(sram, step.source, "fp32")[0].reshape(step.source.shape)
    return [int(record[step.source.width // 2]) for record in records]


def _logits(encoded: Encoded, done: _Pass) -> Floats:
    parts = {}
    for (step, _), lanes in zip(encoded.logits, done.logits, strict=True):
        by_token = lanes.reshape(len(lanes), *step.source.shape, LANES).transpose(1, 0, 3, 2)[: encoded.program.tokens]
        parts[step.start] = by_token.reshape(len(by_token), -1)[:, : step.stop - step.start]
    return np.hstack([parts[start] for start in sorted(parts)])


def _outcome(encoded: Encoded, done: _Pass, tokens: list[int], logits: bool) -> Outcome:
    trace = {}
    for (key, route), (hits, disagreed) in zip(encoded.counts, done.counts, strict=True):
        if disagreed:
            raise ValueError(f"the cores of a stage hold different routes in {route.name}")
        trace[key] = int(hits)
    return Outcome(
        tokens,
        _logits(encoded, done) if logits and encoded.logits else None,
        trace,
        encoded.program.hardware,
        [(account, tally.copy()) for (account, _), tally in zip(encoded.tallies, done.tallies, strict=True)],
    )
