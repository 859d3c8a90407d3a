"""Puts tables of messages on a stage's lines, with the tallies that the kernels write as they deliver them."""

from math import gcd

import numpy as np

from waferscale.wafer.executor.assembler import Assembler, Units
from waferscale.wafer.executor.counters import Account, OnLines
from waferscale.wafer.executor.patterns import MessageTable
from waferscale.wafer.executor.sram import panels_holding
from waferscale.wafer.executor.words import PassAddress
from waferscale.wafer.ir.memory import Buffer, Ints, cdiv
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.messaging.lines import Lines

_LEAST_UNIT_ELEMENTS, _UNITS = 96, 8


def rows_together(elements: int, rows: int) -> int:
    """The rows in a unit of messages along x: enough for a long loop, and a whole number of transposed blocks."""
    least = 2 * LANES // gcd(elements, 2 * LANES) if elements < _LEAST_UNIT_ELEMENTS else 1
    return int(max(cdiv(_LEAST_UNIT_ELEMENTS, least * elements), rows // (least * _UNITS))) * least


def work_of(lines: Lines, elements: int) -> int:
    return len(range(lines.start, lines.stop, lines.step)) * lines.messages * (elements + 4)


class Tables:
    def __init__(self, code: Assembler, tallies: list[tuple[Account, Ints]]) -> None:
        self._code, self._tallies, self._program = code, tallies, code.sram.program
        self._placed: dict[tuple[int, MessageTable, range | None], Lines] = {}

    def place(self, pattern: MessageTable, source: Buffer, target: Buffer, only: range | None) -> tuple[Units, Lines]:
        """A pattern on all lines of a stage or `only` some, and its units. Steps alike in both share a tally."""
        key = source.stage, pattern, only
        if key not in self._placed:
            self._placed[key] = self._lines(*key)
        lines, panels = self._placed[key], self._code.panels_of(source.stage)
        if lines.along_y and only and not lines.everywhere:
            return panels._replace(only=panels_holding(only)), lines
        if lines.along_y or pattern.multicast:
            return panels, lines
        # A row of one buffer can share host memory with another row of an earlier one, so a task keeps to its own.
        share = rows_together(source.elements, lines.stop)
        return Units(cdiv(lines.stop, share), (source, target, lines.start, lines.stop)), lines._replace(share=share)

    def _lines(self, stage: int, pattern: MessageTable, only: range | None) -> Lines:
        region, along_y = self._code.sram.regions[stage], pattern.axis == "y"
        cores, available = (region.rows, region.columns) if along_y else (region.columns, region.rows)
        only = only or range(available)
        if only.stop > available or pattern.cores > cores:
            raise ValueError(f"a message in stage {self._program.stages[stage].name} would leave its rectangle")
        variants, size, _ = pattern.table.shape
        by_line, by_round = pattern.varies == "by line", pattern.varies == "by round"
        tally = np.zeros((variants if by_round else 1, only.stop), np.int64)
        self._tallies.append((OnLines(region, pattern), tally))
        return Lines(
            *(self._code.keep(pattern.table), variants, size, by_line, by_round, along_y),
            *(only.start, only.stop, only.step, only == range(available), LANES),
            *(self._code.turn, PassAddress(tally), 8 * self._program.hardware.wavelet_bytes),
        )
