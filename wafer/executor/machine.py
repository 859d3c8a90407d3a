"""The emulated mesh, as the host sees it: load weights, send ids, read ids."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from waferscale.wafer.executor import loader
from waferscale.wafer.executor.assembler import BUNDLE, Assembler, Units
from waferscale.wafer.executor.passes import Floats, InFlight, Outcome, PassInput, PassRunner, bundle_of
from waferscale.wafer.executor.sram import HostSram, panels
from waferscale.wafer.executor.words import view_of
from waferscale.wafer.ir.memory import Buffer
from waferscale.wafer.ir.program import Program
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.elementwise import convert

_PROGRAMS_KEPT = 4
Reader = Callable[[str], Any]


class Machine:
    """The cores of a mapping, with their SRAM. It runs any Program of that mapping, and the cache lasts between them.

    With `spill`, a temporary file in that folder backs the SRAM. If the weights and the cache would have more than
    `padding_bytes` of padding, narrow stages are packed, which is only for Programs that never send either.
    """

    def __init__(self, program: Program, *, spill: Path | None = None, padding_bytes: float = math.inf) -> None:
        self._open: HostSram | None = HostSram(program, spill, padding_bytes)
        self._encoded: dict[tuple[int, int], PassRunner] = {}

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
        """What `loading` yields in all."""
        return loader.load_bytes(self._sram.program)

    def loading(self, read: Reader, read_quantised: Reader | None = None) -> Iterator[int]:
        """Fill the weights, reading each tensor once, and yield the bytes of each piece as it is done.

        A tile with a `grid` takes the named tuple of `read_quantised`: `codes`, `scales`, `zeros` and `factor`.
        """
        return loader.load(self._sram, read, read_quantised)

    def load(self, read: Reader) -> None:
        deque(self.loading(read), 0)

    def wipe(self, wafer: int, x: int, y: int) -> bool:
        """Zero one core's SRAM, and say whether a stage uses that core."""
        for stage, region in enumerate(self._sram.regions):
            if region.holds(wafer, x, y):
                self._sram.wipe(stage, *region.local(x, y))
                return True
        return False

    def peek(self, buffer: Buffer) -> Floats:
        """[rows, columns, *shape]: weights, cache, or a buffer of the latest Program. Scales are not applied."""
        region = self._sram.regions[buffer.stage]
        lanes = np.empty((panels(region), region.rows, buffer.elements, LANES), np.float32)
        self._convert(buffer, view_of(lanes, "fp32"), lanes)
        return lanes.transpose(1, 0, 3, 2).reshape(region.rows, -1, *buffer.shape)[:, : region.columns]

    def poke(self, buffer: Buffer, values: ArrayLike) -> None:
        """Round values, which broadcast to [rows, columns, *shape], into a buffer."""
        region = self._sram.regions[buffer.stage]
        padded = np.zeros((region.rows, panels(region) * LANES, *buffer.shape), np.float32)
        padded[:, : region.columns] = values
        lanes = np.ascontiguousarray(padded.reshape(region.rows, -1, LANES, buffer.elements).transpose(1, 0, 3, 2))
        self._convert(view_of(lanes, "fp32"), buffer, lanes)

    def reserve(self, programs: Sequence[Program]) -> None:
        """Make room for all these Programs now, so that none has to be encoded again when a larger one comes."""
        for program in programs:
            if self._sram.admit(program):
                self._encoded.clear()

    def prepare(self, program: Program, passes: int = 0) -> PassRunner:
        """Make room for a Program and compile its kernels: for `run`, or for so many `passes` of `run_together`.

        Its buffers can then be poked.
        """
        key = id(program), bundle_of(program, passes)
        if key in self._encoded:
            self._sram.program = program
            self._encoded[key] = self._encoded.pop(key)
            return self._encoded[key]
        kept, self._encoded = self._encoded, {}  # their addresses are void once the SRAM moves, or fails to
        if not self._sram.admit(program):
            # Those that ran many passes hold much memory, and a prompt does not come back to them.
            small = [(key, each) for key, each in kept.items() if each.passes <= BUNDLE]
            self._encoded = dict(small[1 - _PROGRAMS_KEPT :])
        del kept
        self._encoded[key] = PassRunner(program, self._sram, passes)
        return self._encoded[key]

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
        return self.prepare(program).run([(ids, sequences, positions)], [()], logits)[0]

    def infer(
        self, program: Program, inputs: Mapping[str, NDArray[Any]], arriving: InFlight = ()
    ) -> tuple[dict[str, Floats], Outcome]:
        """One pass of a network. Its inputs and outputs are matrices of positions by features, by name."""
        return self.prepare(program).infer(inputs, arriving)

    def run_together(
        self,
        program: Program,
        inputs: Sequence[PassInput],
        *,
        arriving: Sequence[InFlight] | None = None,
        logits: bool = False,
    ) -> list[Outcome]:
        """Run passes. They give what they would one after another, but sooner, and leave no buffers to `peek` at.

        For a later part of a Program, `arriving` is what left the part before in each pass.
        """
        return self.prepare(program, len(inputs)).run(inputs, arriving or [()] * len(inputs), logits)

    def _convert(self, source: Buffer | tuple[int, ...], target: Buffer | tuple[int, ...], lanes: Floats) -> None:
        code = Assembler(self._sram)
        units = Units(len(lanes), rows=range(lanes.shape[1]))
        code.emit(convert, units, lanes.size // LANES, source, target, lanes.shape[2])
        code.run()
