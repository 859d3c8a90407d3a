"""The host's side of a run: it sends token ids to the mesh, and reads token ids back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from waferscale.mapper.lowering.lower import decode_program
from waferscale.mapper.problem import Mapping
from waferscale.mapper.schedule import Phase, best_microbatch
from waferscale.wafer.analysis.traffic import Passes
from waferscale.wafer.ir.memory import cdiv
from waferscale.wafer.ir.program import Program

if TYPE_CHECKING:
    from waferscale.wafer.executor import Machine, Outcome


@dataclass(frozen=True)
class Decoded:
    """One decode step of some sequences, as it was executed."""

    position: int
    """This is the position of the furthest sequence."""
    phase: Phase
    outcomes: tuple[Outcome, ...]

    @property
    def tokens(self) -> list[int]:
        return [int(token) for outcome in self.outcomes for token in outcome.tokens]

    @property
    def logits(self) -> NDArray[np.float32]:
        return np.concatenate([outcome.logits for outcome in self.outcomes if outcome.logits is not None])


class Decoder:
    """The decoder lowers a Program only when the last one's attention no longer reaches far enough."""

    def __init__(self, mapping: Mapping, sequences: int, span: int) -> None:
        self._mapping = mapping
        self.microbatch = best_microbatch(mapping, span, sequences)
        self._rows = {s.region.rows for s in mapping.stages if any(x.op.kv_elements(1) for x in s.shards)}
        self._programs: dict[int, Program] = {}

    def program(self, tokens: int, position: int) -> Program:
        span = min([self._mapping.problem.context, *(cdiv(position + 1, rows) * rows for rows in self._rows)])
        if tokens not in self._programs or self._programs[tokens].span != span:
            self._programs[tokens] = decode_program(self._mapping, tokens, span)
        return self._programs[tokens]

    def step(
        self, machine: Machine, ids: Sequence[int], sequences: Sequence[int], positions: Sequence[int], logits: bool
    ) -> Decoded:
        passes, outcomes, position = [], [], max(positions)
        for start in range(0, len(ids), self.microbatch):
            part = slice(start, start + self.microbatch)
            program = self.program(len(ids[part]), position)
            outcomes.append(machine.run(program, ids[part], sequences[part], positions[part], logits=logits))
            passes.append(Passes(program, trace=outcomes[-1].trace))
        return Decoded(position, Phase(tuple(passes), min(self.microbatch, len(ids))), tuple(outcomes))


def prefill(machine: Machine, phase: Phase, sequence: int, ids: Sequence[int]) -> Iterator[tuple[Program, Outcome]]:
    """Run a `prefill_phase` of these ids, a pass for each item taken."""
    start = 0
    for run in phase.passes:
        for _ in range(run.count):
            stop = start + run.program.tokens
            yield (
                run.program,
                machine.run(run.program, ids[start:stop], [sequence] * (stop - start), range(start, stop)),
            )
            start = stop
