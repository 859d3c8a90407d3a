"""Encodes reductions. One that a pass runs often on a large stage gets a kernel that is compiled for its tree."""

from collections import Counter
from functools import lru_cache

from waferscale.wafer.executor import patterns
from waferscale.wafer.executor.assembler import Assembler, Units
from waferscale.wafer.executor.partial_sums import sums_by_block
from waferscale.wafer.executor.patterns import MessageTable
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.executor.tables import Tables, work_of
from waferscale.wafer.executor.words import BLOCK_TOP, ViewWords
from waferscale.wafer.ir.memory import Buffer, cdiv
from waferscale.wafer.ir.steps import Reduce
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.dsl.views import DTYPES
from waferscale.wafer.kernels.messaging import reductions
from waferscale.wafer.kernels.messaging.lines import Lines
from waferscale.wafer.kernels.messaging.trees import COMBINES, tree_number

_TREE_USES, _TREE_CORES = 8, 256
"""A reduction gets a kernel of its own if a pass runs it this often. A longer line would take seconds to compile."""


@lru_cache(maxsize=256)
def _tree(pattern: MessageTable) -> int:
    return tree_number(pattern.table[0, :, ::2].tolist())


class Reductions:
    def __init__(self, code: Assembler, tables: Tables) -> None:
        self._code, self._tables = code, tables
        reducing = (step for step in code.sram.program.steps if isinstance(step, Reduce))
        self._uses = Counter(patterns.reduction(step.group, step.algorithm) for step in reducing)

    def reduce(self, pattern: MessageTable, buffer: Buffer, rows: int, only: range | None, combine: str) -> None:
        units, lines = self._tables.place(pattern, buffer, buffer, only)
        if not lines.messages:
            return
        if not lines.along_y:
            self._along_x(pattern, units, lines, rows, buffer, buffer, combine)
        elif self._is_hot(pattern, buffer) and pattern.runs == 1:
            self._tree_along_y(pattern, units, lines, rows, buffer, buffer, combine)
        else:
            work, how = work_of(lines, rows * buffer.width) // LANES, (buffer.width, COMBINES.index(combine))
            self._code.emit(reductions.reduce_along_y, units, work, rows, lines, buffer, *how)

    def reduce_block(self, step: Reduce, source: Buffer | ViewWords) -> None:
        """Reduce the block at hand, from `source` to the buffer's roots. Its partial sums wait on links number 0."""
        code, buffer, pattern = self._code, step.buffer, patterns.reduction(step.group, step.algorithm)
        (units, lines), blocks = self._tables.place(pattern, buffer, buffer, None), code.blocks
        assert blocks
        if not lines.along_y:
            lines = lines._replace(share=blocks.height)
            self._along_x(pattern, units, lines, buffer.tokens, source, buffer, step.combine)
            return
        if len(blocks.tops) == 1 and self._is_hot(pattern, buffer):
            self._tree_along_y(pattern, units, lines, buffer.tokens, source, buffer, step.combine)
            return
        sums, places = sums_by_block(pattern, blocks.height, blocks.tops)
        size = cdiv(buffer.elements, reductions.SUM_ELEMENTS) * reductions.SUM_ELEMENTS * LANES
        size_bytes, storage = size * buffer.bits // 8, DTYPES.index(buffer.dtype)
        links = code.links(units.total * places * size, 0)
        flight = ViewWords(links.address, size_bytes, places * size_bytes, 0, storage)
        block, ends = (BLOCK_TOP, blocks.height, code.keep(sums)), (source, buffer.width, flight, buffer)
        work = work_of(lines, buffer.elements) // LANES
        code.emit(reductions.reduce_block_along_y, units, work, buffer.tokens, lines, *block, *ends)

    def _is_hot(self, pattern: MessageTable, buffer: Buffer) -> bool:
        region = self._code.sram.regions[buffer.stage]
        pays = self._uses[pattern] >= _TREE_USES and pattern.cores <= _TREE_CORES
        return pays and self._code.is_hot(panels(region) * region.rows)

    def _tree_along_y(
        self,
        pattern: MessageTable,
        units: Units,
        lines: Lines,
        rows: int,
        source: Buffer | ViewWords,
        target: Buffer,
        combine: str,
    ) -> None:
        work, how = work_of(lines, rows * target.width) // LANES, (COMBINES.index(combine), _tree(pattern))
        self._code.emit(reductions.reduce_tree_along_y, units, work, rows, lines, source, target, target.width, *how)

    def _along_x(
        self,
        pattern: MessageTable,
        units: Units,
        lines: Lines,
        rows: int,
        source: Buffer | ViewWords,
        target: Buffer,
        combine: str,
    ) -> None:
        work, across = work_of(lines, rows * target.width) // 2, cdiv(pattern.cores, LANES)
        common = rows, lines, source, target, target.width, lines.messages // pattern.runs
        if combine == "topk":
            self._code.emit(reductions.merge, units, 4 * work, *common, across)
        elif self._is_hot(pattern, target):
            how = COMBINES.index(combine), _tree(pattern)
            self._code.emit(reductions.reduce_tree_along_x, units, work, *common, *how)
        else:
            self._code.emit(reductions.reduce_along_x, units, work, *common, COMBINES.index(combine), across)
