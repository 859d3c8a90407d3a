"""Passes of one Program: what the host tells the cores and reads back, and the order in which it runs them.

A pass needs nothing of the one before but what that has cached in the same layer. So the host takes a panel through one
task of several passes in turn, and reads the panel's weights from its memory once for all. A pass has its own copy of
the buffers that it carries from task to task, as if they were saved and restored whenever the cores turn to another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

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


class PassRunner:
    """A Program, encoded for one pass and, when they are first needed, for several that are interleaved."""

    def __init__(self, program: Program, sram: HostSram) -> None:
        self._alone = Encoded(program, Assembler(sram))
        self._others: list[Encoded] = []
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
        return max(min(_MOST_RENAMED_BYTES // max(code.sram.renaming_bytes(code.carried), 1), _MOST_TOGETHER), 1)

    def _encoded(self, count: int) -> list[Encoded]:
        program, code = self._alone.program, self._alone.code
        while count > 1 and len(self._others) < count:
            self._others.append(Encoded(program, Assembler(code.sram.renaming(code.carried), beside=code)))
        return self._others[:count] if count > 1 else [self._alone]

    def _run(self, inputs: Sequence[PassInput], logits: bool) -> list[Outcome]:
        count, passes, alone = len(inputs), self._encoded(len(inputs)), self._alone.code
        if count not in self._code:
            self._code[count] = alone.interleaved([encoded.code for encoded in passes])
        for encoded, given in zip(passes, inputs, strict=True):
            _describe_pass(encoded, *given)
            for _, tally in encoded.tallies:
                tally.fill(0)
        chosen: list[list[int]] = [[] for _ in passes]
        done = 0
        for number, (stop, _) in enumerate(self._alone.host_steps):
            alone.run(self._code[count], done, count * stop)
            done = count * stop
            for encoded, (ids, _, positions), tokens in zip(passes, inputs, chosen, strict=True):
                step = encoded.host_steps[number][1]
                if callable(step):
                    step()
                elif isinstance(step, HostWrite):
                    _write_ids(encoded, step, ids if step.what == "tokens" else positions)
                else:
                    tokens[:] = _read_tokens(encoded, step)
        alone.run(self._code[count], done)
        return [_outcome(encoded, tokens, logits) for encoded, tokens in zip(passes, chosen, strict=True)]


def _describe_pass(encoded: Encoded, ids: Sequence[int], sequences: Sequence[int], positions: Sequence[int]) -> None:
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
    encoded.facts[:3] = sequences, positions, [latest[sequence] for sequence in sequences]
    encoded.facts[3] = len(latest) == 1


def _on_roots(sram: HostSram, buffer: Buffer, dtype: str) -> NDArray[Any]:
    """[rows, elements]: a 32-bit buffer itself, on the root core of each row."""
    if buffer.dtype != dtype:
        raise ValueError(f"the host needs {buffer.name} to be {dtype}")
    panel, lane = divmod(root(sram.regions[buffer.stage].columns), LANES)
    values: NDArray[Any] = sram.of(buffer)[panel].view(np.int32 if dtype == "int32" else np.float32)
    return values[:, lane::LANES]


def _write_ids(encoded: Encoded, step: HostWrite, ids: Sequence[int]) -> None:
    roots, sharding = _on_roots(encoded.code.sram, step.target, "int32"), step.target.token_sharding
    token = np.arange(roots.shape[1])
    if sharding:
        token = token + sharding.first_block(np.arange(len(roots))[:, None]) * sharding.block
    roots[:] = np.append(np.asarray(ids) + step.offset, -1)[np.minimum(token, len(ids))]


def _read_tokens(encoded: Encoded, step: HostRead) -> list[int]:
    records = _on_roots(encoded.code.sram, step.source, "fp32")[0].reshape(step.source.shape)
    return [int(record[step.source.width // 2]) for record in records[: encoded.program.tokens]]


def _logits(encoded: Encoded) -> Floats:
    parts = []
    for step, lanes in sorted(encoded.logits, key=lambda reading: reading[0].start):
        by_token = lanes.reshape(len(lanes), *step.source.shape, LANES).transpose(1, 0, 3, 2)[: encoded.program.tokens]
        parts.append(by_token.reshape(len(by_token), -1)[:, : step.stop - step.start])
    return np.hstack(parts)


def _outcome(encoded: Encoded, tokens: list[int], logits: bool) -> Outcome:
    for (_, route), (_, disagreed) in encoded.counts.items():
        if disagreed:
            raise ValueError(f"the cores of a stage hold different routes in {route.name}")
    return Outcome(
        tokens,
        _logits(encoded) if logits and encoded.logits else None,
        {key: int(hits) for (key, _), (hits, _) in encoded.counts.items()},
        encoded.program.hardware,
        [(account, tally.copy()) for account, tally in encoded.tallies],
    )
