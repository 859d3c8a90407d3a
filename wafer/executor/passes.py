"""Passes of one Program: what the host tells the cores and reads back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.assembler import BUNDLE, Assembler
from waferscale.wafer.executor.counters import Account, Moved
from waferscale.wafer.executor.encoder import Encoded
from waferscale.wafer.executor.interleaving import Interleaver, PassCode, in_place
from waferscale.wafer.executor.sram import HostSram
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import root
from waferscale.wafer.ir.memory import Buffer, Ints, cdiv
from waferscale.wafer.ir.program import Program, Trace
from waferscale.wafer.ir.steps import HostRead, HostWrite
from waferscale.wafer.kernels import LANES

Floats: TypeAlias = NDArray[np.float32]

PassInput: TypeAlias = tuple[Sequence[int], Sequence[int], Sequence[int]]
"""For each token of a pass: its id, the sequence whose cache it joins, and its position there."""
InFlight: TypeAlias = Sequence[Floats]
"""The values of each transfer of one pass between two parts of a Program."""


@dataclass(frozen=True)
class Tallies:
    """The wavelets that the kernels of one pass counted."""

    hardware: Hardware
    accounts: list[tuple[Account, Ints]]

    def __add__(self, other: "Tallies") -> "Tallies":
        return Tallies(self.hardware, self.accounts + other.accounts)


@dataclass(frozen=True)
class Outcome:
    """What one pass gave, for each of its tokens."""

    tokens: list[int]
    """The chosen ids; none if the Program has no head."""
    logits: Floats | None
    trace: Trace
    leaving: InFlight = field(repr=False)
    tallies: Tallies | None = field(repr=False)
    """None says that they were left with the process that ran the pass."""

    def moved(self) -> Moved:
        """Route the messages of the pass over the links."""
        assert self.tallies is not None
        return Moved(self.tallies.hardware, self.tallies.accounts)


def bundle_of(program: Program, passes: int) -> int:
    """Give the passes that go through each instruction together, which is all that their code depends on."""
    return BUNDLE if program.tokens == 1 and passes > 1 else min(passes, 1)


class PassRunner:
    """A Program that is encoded for so many `passes` at once. With 0, `HostSram.of` finds every buffer after a pass."""

    def __init__(self, program: Program, sram: HostSram, passes: int) -> None:
        fusing = passes * program.tokens > 1  # A lone token waits for its weights, and gains nothing from it.
        self._encoded = Encoded(program, Assembler(sram, bundle_of(program, passes) or 1), fusing)
        self._interleaver = Interleaver(self._encoded) if passes else None
        self.most_together = self._interleaver.most_together() if self._interleaver else 1
        count = min(passes, self.most_together)
        self._code = self._interleaver.code(count) if self._interleaver else in_place(self._encoded)

    def infer(self, inputs: Mapping[str, NDArray[Any]], arriving: InFlight) -> tuple[dict[str, Floats], Outcome]:
        for name, matrix in inputs.items():
            self._encoded.tensors.write(name, matrix)
        (outcome,) = self.run([([0], [0], [0])], [arriving], logits=False)
        return self._encoded.tensors.read(), outcome

    def run(self, inputs: Sequence[PassInput], arriving: Sequence[InFlight], logits: bool) -> list[Outcome]:
        most = self.most_together if len(inputs) > 1 and self._can_interleave(inputs) else 1
        size, outcomes = cdiv(len(inputs), cdiv(len(inputs), most)), []
        if self._interleaver and size > len(self._code.srams):
            self._code = self._interleaver.code(size)
        for start in range(0, len(inputs), size):
            outcomes += self._run(self._code, inputs[start : start + size], arriving[start : start + size], logits)
        return outcomes

    @property
    def passes(self) -> int:
        """Count the passes that it holds buffers for."""
        return len(self._code.srams)

    def _can_interleave(self, inputs: Sequence[PassInput]) -> bool:
        """A pass may find later tokens of its sequence in the cache, which it masks, but must find all earlier ones."""
        latest: dict[int, int] = {}
        for _, sequences, positions in inputs:
            tokens = list(zip(sequences, positions, strict=False))
            if any(s in latest and (self._encoded.overwrites_cache or position <= latest[s]) for s, position in tokens):
                return False
            latest |= sorted(tokens)
        return True

    def _run(
        self, code: PassCode, inputs: Sequence[PassInput], arriving: Sequence[InFlight], logits: bool
    ) -> list[Outcome]:
        encoded = self._encoded
        for facts, given in zip(code.copies_of(encoded.facts), inputs, strict=False):
            _describe_pass(encoded, facts, *given)
        for number, values in enumerate(arriving):
            for links, given_values in zip(encoded.transfers.arriving, values, strict=True):
                code.copies_of(links)[number] = given_values
        for _, tally in encoded.tallies:
            code.copies_of(tally).fill(0)
        chosen: list[list[int]] = [[] for _ in inputs]
        done = 0
        for stop, step in encoded.host_steps:
            encoded.code.run(code.words, done, stop, len(inputs))
            done = stop
            for sram, (ids, _, positions), tokens in zip(code.srams, inputs, chosen, strict=False):
                if isinstance(step, HostWrite):
                    _write_ids(sram, step, ids if step.what == "tokens" else positions)
                else:
                    tokens[:] = _read_tokens(sram, step)[: len(ids)]
        encoded.code.run(code.words, done, passes=len(inputs))
        counted = [code.copies_of(tally)[: len(inputs)].copy() for _, tally in encoded.tallies]
        return [_outcome(encoded, code, number, tokens, counted, logits) for number, tokens in enumerate(chosen)]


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


def _logits(encoded: Encoded, code: PassCode, number: int) -> Floats:
    parts = {}
    for step, array in encoded.logits:
        lanes = code.copies_of(array)[number]
        by_token = lanes.reshape(len(lanes), *step.source.shape, LANES).transpose(1, 0, 3, 2)[: encoded.program.tokens]
        parts[step.start] = by_token.reshape(len(by_token), -1)[:, : step.stop - step.start]
    return np.hstack([parts[start] for start in sorted(parts)])


def _outcome(
    encoded: Encoded, code: PassCode, number: int, tokens: list[int], counted: list[Ints], logits: bool
) -> Outcome:
    trace = {}
    for (key, route), counts in encoded.counts.items():
        hits, disagreed = code.copies_of(counts)[number]
        if disagreed:
            raise ValueError(f"the cores of a stage hold different routes in {route.name}")
        trace[key] = int(hits)
    accounts = [(account, tally[number]) for (account, _), tally in zip(encoded.tallies, counted, strict=True)]
    return Outcome(
        tokens,
        _logits(encoded, code, number) if logits and encoded.logits else None,
        trace,
        [code.copies_of(links)[number].copy() for links in encoded.transfers.leaving],
        Tallies(encoded.program.hardware, accounts),
    )
