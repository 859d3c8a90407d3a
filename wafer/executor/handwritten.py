"""Encodes the steps that only hand-written programs have: users' kernels, permutes, and reductions that preserve."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from waferscale.wafer.executor.assembler import Assembler, PassAddress, Units, view_of
from waferscale.wafer.executor.counters import Account, Permuted
from waferscale.wafer.executor.sram import Bytes
from waferscale.wafer.ir.memory import Buffer, Ints
from waferscale.wafer.ir.steps import CustomCompute, Permute, Reduce
from waferscale.wafer.kernels.elementwise import convert
from waferscale.wafer.kernels.permutes import permute


class Handwritten:
    def __init__(self, code: Assembler, tallies: list[tuple[Account, Ints]]) -> None:
        self._code, self._tallies = code, tallies
        self._placed: dict[Permuted, tuple[int, int, int]] = {}
        self._copies: dict[tuple[int, ...], Bytes] = {}

    def call(self, step: CustomCompute) -> Callable[[], None]:
        """Return what runs a user's kernel. It runs outside the interpreter, which no exception can pass through."""
        from waferscale.wafer.executor.custom.kernel import CustomKernel

        assert isinstance(step.kernel, CustomKernel)
        return partial(step.kernel.run, step, self._code.sram)

    def permute(self, step: Permute) -> None:
        """Permutes along the same routes share their tables and their tally."""
        code, rows, columns = self._code, len(step.rows.sources), len(step.columns.sources)
        if not (rows and columns):
            return
        account = Permuted(code.sram.regions[step.stage], step.columns, step.rows)
        if account not in self._placed:
            self._tallies.append((account, tally := np.zeros(rows, np.int64)))
            self._placed[account] = code.keep(step.rows.pairs), code.keep(step.columns.pairs), PassAddress(tally)
        *tables, tally_address = self._placed[account]
        source = self._copy_of(step.source) if step.source is step.target else step.source
        elements, wavelet_bits = step.source.elements, 8 * code.sram.program.hardware.wavelet_bytes
        arguments = source, step.target, elements, *tables, columns, tally_address, wavelet_bits
        code.emit(permute, Units(rows), rows * columns * (elements + 4), *arguments)

    @contextmanager
    def preserving(self, step: Reduce) -> Iterator[None]:
        """Undo the partial sums that a reduction down the columns leaves on its way. Along rows it leaves none."""
        if step.group.axis == "x":
            yield
            return
        code, buffer, roots = self._code, step.buffer, step.group.roots
        copy, panels = self._copy_of(buffer), code.panels_of(step.stage)
        yield
        for above, below in zip((-1, *roots), (*roots, code.sram.regions[step.stage].rows), strict=True):
            rows = range(above + 1, below)
            work = panels.total * len(rows) * buffer.elements
            code.emit(convert, panels._replace(rows=rows), work, copy, buffer, buffer.elements)

    def _copy_of(self, buffer: Buffer) -> tuple[int, ...]:
        """Copy a buffer to host memory that stands for values in flight, and return the view of it."""
        shape = self._code.sram.of(buffer).shape
        if shape not in self._copies:
            self._copies[shape] = np.zeros(shape, np.uint8)
        view = view_of(self._copies[shape], buffer.dtype)
        self._code.on_cores(buffer.stage, convert, buffer.elements, buffer, view, buffer.elements)
        return view
