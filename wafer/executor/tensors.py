"""Encodes the steps on a network's values: the host's reads and writes, changes of layout, windows and SUMMA.

The messages that it tallies come from the tables that the kernels follow, and not from the analysis.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.assembler import Assembler, Units
from waferscale.wafer.executor.counters import Account, Spanning, Unicasts
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.executor.words import PassAddress, matrix_of, view_of
from waferscale.wafer.ir.memory import Axis, Buffer, Ints, Tile, cdiv, share
from waferscale.wafer.ir.operations.folds import FOLDS, Pool
from waferscale.wafer.ir.program import Step, wavelets
from waferscale.wafer.ir.resharding import Selection
from waferscale.wafer.ir.steps.exchange import AllToAll, Exchange
from waferscale.wafer.ir.steps.host import HostInput, HostTensor
from waferscale.wafer.ir.steps.summa import Summa
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic import elementwise, folds
from waferscale.wafer.kernels.arithmetic.scaling import Matrix
from waferscale.wafer.kernels.messaging import exchanges, summa


class Tensors:
    def __init__(self, code: Assembler, tallies: list[tuple[Account, Ints]]) -> None:
        self._code, self._tallies, self._regions = code, tallies, code.sram.regions
        self._hardware = code.sram.program.hardware
        self._staged: dict[tuple[bool, str], tuple[HostTensor, NDArray[np.float32]]] = {}
        """The host's side of each input and output, as [panel, row, position, feature, lane]."""
        self._known: dict[object, Any] = {}
        """Equal layers share their tables and their tallies."""

    def write(self, name: str, matrix: NDArray[Any]) -> None:
        if (True, name) not in self._staged:  # No output depends on it.
            return
        step, lanes = self._staged[True, name]
        by_core = _by_core(step, lanes)
        padded = np.zeros((np.prod(by_core.shape[:3]), np.prod(by_core.shape[3:])), np.float32)
        padded[: step.shape[0], : step.shape[1]] = matrix
        by_core[...] = padded.reshape(by_core.shape)

    def read(self) -> dict[str, NDArray[np.float32]]:
        return {
            name: _by_core(step, lanes)
            .reshape(len(lanes) * LANES * step.buffer.tokens, -1)[: step.shape[0], : step.shape[1]]
            .copy()
            for (is_input, name), (step, lanes) in self._staged.items()
            if not is_input
        }

    def host(self, step: HostTensor) -> None:
        region, buffer, is_input = self._regions[step.stage], step.buffer, isinstance(step, HostInput)
        lanes = np.zeros((panels(region), region.rows, *buffer.shape, LANES), np.float32)
        self._staged[is_input, step.name] = step, lanes
        ends = (view_of(lanes, "fp32"), buffer)[:: 1 if is_input else -1]
        self._code.on_cores(step.stage, elementwise.convert, buffer.elements, *ends, buffer.elements)

    def exchange(self, step: Exchange) -> None:
        code, source, target, selection = self._code, step.source, step.target, step.selection
        if (key := (step.stage, step.axis, selection, source.shape, source.bits, step.lines)) not in self._known:
            held = selection.tables(step.cores)[0]
            receiver = np.arange(step.cores)[:, None] + 0 * held
            sender, place = np.divmod(held, share(selection.count, step.cores, selection.from_replicas))
            sender = receiver if selection.from_replicas else sender
            if step.axis == "y":
                table = np.stack([np.where(held < 0, -1, sender), place], axis=-1)
            else:
                table = _by_lane(np.where(held < 0, -1, self._bytes_to(source, 0, sender, place * source.width)))
            sent = (held >= 0) & (not selection.from_replicas)
            needs = held[sent], sender[sent], receiver[sent]
            tally = self._tally(self._spanning(step, step.axis, *needs, step.each * source.bits, step.lines))
            self._known[key] = code.keep(table), tally
        (table, tally), (slots, width) = self._known[key], target.shape[-2:]
        units, work = code.panels_of(step.stage), code.panels_of(step.stage).total * step.rows * target.elements
        if step.axis == "y":
            ends = source, source.width, target, width, slots, step.rows
            code.emit(exchanges.exchange_along_y, units, work, *ends, table, step.accumulate, tally)
        else:
            sizes = width, slots, step.lines, table, step.accumulate, tally
            code.emit(exchanges.exchange_along_x, Units(units.total), LANES * work, source, target, *sizes)

    def all_to_all(self, step: AllToAll) -> None:
        code, source, target, count = self._code, step.source, step.target, panels(self._regions[step.stage])
        if (key := (step.stage, step.shuffle, source.bits)) not in self._known:
            (row, column, element), (to_row, to_column, to_element) = step.shuffle.moves(step.rows, step.columns)
            table = np.full((count, step.rows, target.elements, LANES), -1)
            table[to_column // LANES, to_row, to_element, to_column % LANES] = self._bytes_to(
                source, row, column, element
            )
            sides = (step.rows, step.columns) * 2
            pairs, counts = np.unique(np.ravel_multi_index((row, column, to_row, to_column), sides), return_counts=True)
            sizes = wavelets(counts, source.bits, self._hardware)
            account = Unicasts(self._regions[step.stage], np.array(np.unravel_index(pairs, sides)), sizes)
            self._known[key] = code.keep(table), self._tally(account)
        table, tally = self._known[key]
        arguments = source, target, target.elements, step.rows, table, step.accumulate, tally
        code.emit(exchanges.all_to_all, Units(count), count * step.rows * target.elements * LANES, *arguments)

    def pool(self, o: Pool) -> None:
        table, cost = self._windows(o.windows, o.source), LANES * o.windows.taps * o.target.elements
        operands = o.source, o.source.width, table, o.windows.taps, o.target, FOLDS.index(o.combine)
        self._code.on_cores(o.target.stage, folds.pool, cost, o.target.tokens, *operands)

    def summa(self, step: Summa) -> None:
        code, sizes, source, (slots, width) = self._code, step.sizes, step.source, step.target.shape
        terms, outputs = cdiv(sizes.depth, step.columns), sizes.groups * sizes.outputs
        gemm = summa.Gemm(*sizes[1:], slots, terms, cdiv(sizes.depth, LANES * terms) * LANES * terms)
        used_panels = cdiv(sizes.positions, LANES * slots)
        blocks = cdiv(used_panels * slots, summa.BLOCK)
        inputs = code.links(blocks * summa.BLOCK * LANES * sizes.groups * gemm.padded)
        weights = code.links(outputs * gemm.padded)
        table = self._windows(step.windows, source) if step.windows else 0
        work = blocks * summa.BLOCK * gemm.padded
        launched = gemm, source, source.width, table, bool(step.windows), inputs
        code.emit(summa.launch_inputs, Units(used_panels), work * sizes.groups, *launched)
        if isinstance(tile := step.weights, Tile):
            stored = tile.values, tile.scales, matrix_of(tile)
        else:
            stored = tile, None, Matrix(width, terms, 1, width, 1, terms)
        code.on_cores(step.stage, summa.launch_weights, terms * width, gemm, *stored, weights)
        units = Units(blocks * cdiv(outputs, summa.OUTPUTS_A_UNIT))
        results = step.target, width, used_panels * slots, self._summa_tally(step)
        code.emit(summa.multiply_arriving, units, work * outputs, gemm, inputs, weights, *results)

    def _summa_tally(self, step: Summa) -> int:
        """An input goes to the rows of its group's first and last outputs, and a weight to every column in use."""
        sizes, (slots, width) = step.sizes, step.target.shape
        if (key := (step.stage, sizes, step.source.bits, step.weight_bits)) not in self._known:
            rows = np.arange(sizes.groups * sizes.outputs).reshape(sizes.groups, -1) // width
            feature, term = np.arange(sizes.groups * sizes.inputs).repeat(2), np.arange(sizes.depth).repeat(2)
            down = feature, feature // step.source.width, rows[:, [0, -1]].repeat(sizes.inputs, axis=0).ravel()
            columns = cdiv(sizes.positions, slots)
            across = term, term // cdiv(sizes.depth, step.columns), np.tile([0, columns - 1], sizes.depth)
            self._known[key] = self._tally(
                self._spanning(step, "y", *down, slots * sizes.taps * step.source.bits, columns),
                self._spanning(step, "x", *across, width * step.weight_bits, int(rows[-1, -1]) + 1),
            )
        tally: int = self._known[key]
        return tally

    def _spanning(
        self, step: Step, axis: Axis, index: Ints, sender: Ints, receiver: Ints, bits: int, lines: int
    ) -> Spanning:
        """Group into messages the elements that each `receiver` needs, which it names by their `index`."""
        distinct, first_need, which = np.unique(index, return_index=True, return_inverse=True)
        first, last = np.full(len(distinct), np.iinfo(np.int64).max), np.zeros(len(distinct), np.int64)
        np.minimum.at(first, which, receiver)
        np.maximum.at(last, which, receiver)
        ends, counts = np.unique(np.stack([sender[first_need], first, last]), axis=1, return_counts=True)
        return Spanning(self._regions[step.stage], axis, lines, ends, wavelets(counts, bits, self._hardware))

    def _tally(self, *accounts: Account) -> int:
        """Give the address at which a kernel counts how often these accounts' messages went."""
        tally = np.zeros(1, np.int64)
        self._tallies += [(account, tally) for account in accounts]
        return PassAddress(tally)

    def _windows(self, windows: Selection, halo: Buffer) -> int:
        """Give the table of picks by which each core finds its windows in its own halo."""
        if (key := (halo.stage, windows, halo.width, halo.bits)) not in self._known:
            places = windows.tables(self._regions[halo.stage].columns)[1]
            lane = np.arange(len(places))[:, None, None] % LANES
            picks = np.where(places < 0, -1, self._bytes_to(halo, 0, lane, places * halo.width))
            self._known[key] = self._code.keep(_by_lane(picks))
        table: int = self._known[key]
        return table

    def _bytes_to(self, buffer: Buffer, row: Ints | int, column: Ints, element: Ints) -> Ints:
        """Find an element on the host, from where the buffer begins."""
        view, (panel, lane) = self._code.view(buffer), np.divmod(column, LANES)
        return np.asarray(panel * view.panel_bytes + row * view.row_bytes + (element * LANES + lane) * buffer.bits // 8)


def _by_core(step: HostTensor, lanes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Give [panel, lane, position, row, feature], for the rows that hold more than padding."""
    return lanes[:, : cdiv(step.shape[1], step.buffer.width)].transpose(0, 4, 2, 1, 3)


def _by_lane(table: Ints) -> Ints:
    """Turn [column, ...] into [panel, ..., lane]."""
    padded = np.full((cdiv(len(table), LANES) * LANES, *table.shape[1:]), -1)
    padded[: len(table)] = table
    return np.moveaxis(padded.reshape(-1, LANES, *table.shape[1:]), 1, -1)
