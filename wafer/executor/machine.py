"""The emulated mesh, as the host sees it: load weights, send ids, read ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from waferscale.wafer.executor import loader
from waferscale.wafer.executor.assembler import Assembler, Units, view_of
from waferscale.wafer.executor.counters import Account, Moved
from waferscale.wafer.executor.encoder import Encoded
from waferscale.wafer.executor.sram import HostSram, panels
from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.collectives import root
from waferscale.wafer.ir.memory import Buffer, Ints
from waferscale.wafer.ir.program import Program, Trace
from waferscale.wafer.ir.steps import HostRead, HostWrite
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.elementwise import convert

Floats: TypeAlias = NDArray[np.float32]
_PROGRAMS_KEPT = 4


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


class Machine:
    """The cores of a mapping, with their SRAM. It runs any Program of that mapping, and the cache lasts between them.

    With `spill`, a temporary file in that folder backs the SRAM.
    """

    def __init__(self, program: Program, *, spill: Path | None = None) -> None:
        self._open: HostSram | None = HostSram(program, spill)
        self._encoded: dict[int, Encoded] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open = None
        self._encoded.clear()

    @property
    def _sram(self) -> HostSram:
        if self._open is None:
            raise ValueError("the machine is closed")
        return self._open

    @property
    def load_bytes(self) -> int:
        """What `load` reports in all."""
        return loader.load_bytes(self._sram.program)

    def load(self, read: Callable[[str], loader.Tensor], progress: Callable[[int], None] | None = None) -> None:
        """Fill the weights, reading each tensor once. `progress` gets the bytes filled since its last call."""
        loader.load(self._sram, read, progress)

    def wipe(self, wafer: int, x: int, y: int) -> bool:
        """Zero one core's SRAM, and say whether a stage uses that core."""
        for stage, region in enumerate(self._sram.regions):
            if region.holds(wafer, x, y):
                self._sram.wipe(stage, *region.local(x, y))
                return True
        return False

    def peek(self, buffer: Buffer) -> Floats:
        """[rows, columns, *shape]: weights, cache, or a buffer of the latest Program. Scales are not applied."""
        return self._peek(buffer, self._sram.regions[buffer.stage].rows)

    def poke(self, buffer: Buffer, values: ArrayLike) -> None:
        """Round values, which broadcast to [rows, columns, *shape], into a buffer."""
        region = self._sram.regions[buffer.stage]
        padded = np.zeros((region.rows, panels(region) * LANES, *buffer.shape), np.float32)
        padded[:, : region.columns] = values
        lanes = np.ascontiguousarray(padded.reshape(region.rows, -1, LANES, buffer.elements).transpose(1, 0, 3, 2))
        self._convert(view_of(lanes, "fp32"), buffer, lanes)

    def prepare(self, program: Program) -> None:
        """Make room for a Program and compile its kernels, as `run` would. Its buffers can then be poked."""
        if id(program) in self._encoded:
            self._sram.program = program
            self._encoded[id(program)] = self._encoded.pop(id(program))
            return
        kept, self._encoded = self._encoded, {}  # their addresses are void once the SRAM moves, or fails to
        if not self._sram.admit(program):
            self._encoded = dict(list(kept.items())[1 - _PROGRAMS_KEPT :])
        self._encoded[id(program)] = Encoded(program, self._sram)

    def run(
        self,
        program: Program,
        ids: Sequence[int],
        sequences: Sequence[int],
        positions: Sequence[int],
        *,
        logits: bool = False,
    ) -> Outcome:
        """One pass. For each of its tokens: the id, the sequence whose cache it joins, and its position there."""
        self.prepare(program)
        encoded = self._encoded[id(program)]
        _describe_pass(encoded, ids, sequences, positions)
        for _, tally in encoded.tallies:
            tally.fill(0)
        chosen: list[int] = []
        parts: list[tuple[int, Floats]] = []
        done = 0
        for stop, step in encoded.host_steps:
            if isinstance(step, HostRead) and step.what == "logits" and not logits:
                continue
            encoded.code.run(done, stop)
            done = stop
            if callable(step):
                step()
            elif isinstance(step, HostWrite):
                self._write_ids(step, np.asarray(ids if step.what == "tokens" else positions) + step.offset)
            elif step.what == "token":
                chosen = self._read_tokens(step)
            else:
                by_column = self._peek(step.source, 1)[0, :, : program.tokens]
                parts.append((step.start, np.hstack(list(by_column))[:, : step.stop - step.start]))
        encoded.code.run(done)
        for (_, route), (_, disagreed) in encoded.counts.items():
            if disagreed:
                raise ValueError(f"the cores of a stage hold different routes in {route.name}")
        return Outcome(
            chosen,
            np.hstack([part for _, part in sorted(parts, key=lambda part: part[0])]) if parts else None,
            {key: int(hits) for (key, _), (hits, _) in encoded.counts.items()},
            program.hardware,
            [(account, tally.copy()) for account, tally in encoded.tallies],
        )

    def _peek(self, buffer: Buffer, rows: int) -> Floats:
        region = self._sram.regions[buffer.stage]
        lanes = np.empty((panels(region), rows, buffer.elements, LANES), np.float32)
        self._convert(buffer, view_of(lanes, "fp32"), lanes)
        return lanes.transpose(1, 0, 3, 2).reshape(rows, -1, *buffer.shape)[:, : region.columns]

    def _convert(self, source: Buffer | tuple[int, ...], target: Buffer | tuple[int, ...], lanes: Floats) -> None:
        code = Assembler(self._sram)
        units = Units(len(lanes), rows=range(lanes.shape[1]))
        code.emit(convert, units, lanes.size // LANES, source, target, lanes.shape[2])
        code.run()

    def _on_roots(self, buffer: Buffer, dtype: str) -> NDArray[Any]:
        """[rows, elements]: a 32-bit buffer itself, on the root core of each row."""
        if buffer.dtype != dtype:
            raise ValueError(f"the host needs {buffer.name} to be {dtype}")
        region = self._sram.regions[buffer.stage]
        panel, lane = divmod(root(region.columns), LANES)
        values: NDArray[Any] = self._sram.of(buffer)[panel].view(np.int32 if dtype == "int32" else np.float32)
        return values[:, lane::LANES]

    def _write_ids(self, step: HostWrite, ids: Ints) -> None:
        roots, sharding = self._on_roots(step.target, "int32"), step.target.token_sharding
        token = np.arange(roots.shape[1])
        if sharding:
            token = token + sharding.first_block(np.arange(len(roots))[:, None]) * sharding.block
        roots[:] = np.append(ids, -1)[np.minimum(token, len(ids))]

    def _read_tokens(self, step: HostRead) -> list[int]:
        records = self._on_roots(step.source, "fp32")[0].reshape(step.source.shape)
        return [int(record[step.source.width // 2]) for record in records[: self._sram.program.tokens]]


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
