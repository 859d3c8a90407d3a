"""Encodes the messages that copy values within a stage: multicasts, and sends from one core to another."""

from waferscale.wafer.executor import patterns
from waferscale.wafer.executor.assembler import Assembler
from waferscale.wafer.executor.patterns import MessageTable, Way
from waferscale.wafer.executor.reductions import Reductions
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.executor.tables import Tables, work_of
from waferscale.wafer.executor.words import BLOCK_TOP, ROUNDS_AHEAD, ViewWords
from waferscale.wafer.ir.memory import Buffer, cdiv
from waferscale.wafer.ir.program import Group
from waferscale.wafer.ir.steps import KVScatter, Multicast
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic import elementwise
from waferscale.wafer.kernels.arithmetic.attention import Tokens
from waferscale.wafer.kernels.messaging import messages, multicasts, rings

_ROUNDS_TOGETHER, _VALUES_IN_FLIGHT = 32, 2**21
"""The rounds of a distributed GEMM that share a read of the weights, and the most that their blocks may hold."""


class Communication:
    def __init__(self, code: Assembler, tables: Tables, fusing: bool) -> None:
        """With `fusing`, a core that sits out of a multicast along every row gets zeros: its buffer was not kept."""
        self._code, self._place, self._regions, self._fusing = code, tables.place, code.sram.regions, fusing
        self.reductions = Reductions(code, tables)

    def clear(self, buffer: Buffer) -> None:
        self._code.on_cores(buffer.stage, elementwise.clear, buffer.elements, buffer, buffer.elements)

    def send(
        self, pattern: MessageTable, source: Buffer, target: Buffer, rows: int, only: range, ring: int = 0
    ) -> None:
        units, lines = self._place(pattern, source, target, only)
        if not lines.messages:
            return
        work, ends = work_of(lines, rows * source.width), (rows, lines, source, source.width, target, target.width)
        if lines.along_y and not lines.by_line:
            self._code.emit(messages.send_along_y, units, work // LANES, *ends, ring)
        elif pattern.varies == "never":
            bundles = self._code.keep(pattern.bundles), len(pattern.bundles)
            self._code.emit(messages.shift_along_x, units, work // 2, *ends, ring, *bundles)
        else:
            self._code.emit(messages.send, units, work, *ends, ring)

    def multicast(
        self, pattern: MessageTable, source: Buffer, target: Buffer, rows: int, width: int, only: range | None
    ) -> None:
        sent: Buffer | ViewWords = source
        if pattern.axis == "x":
            sent = self._launch_along_x(pattern, source, rows, width, only, None)
            self._code.barrier()
            region, lines = self._regions[target.stage], len(only or range(self._regions[target.stage].rows))
            if (lines, pattern.cores, rows * width) == (region.rows, region.columns, target.elements):
                self._code.forget(target)
        self._receive(pattern, sent, source.width, target, rows, width, only)

    def launch(self, step: Multicast, number: int) -> ViewWords:
        """Put the roots' values on the links of this `number`, where they wait for each block to `receive` them."""
        code, buffer, pattern = self._code, step.buffer, patterns.from_root(step.group)
        if step.group.axis == "x":
            return self._launch_along_x(pattern, buffer, buffer.tokens, step.width, None, number)
        size = buffer.elements * LANES
        links = code.links(code.panels_of(step.stage).total * size, number)._replace(panel_bytes=4 * size)
        code.on_cores(
            step.stage, elementwise.convert, buffer.elements, buffer, links, buffer.elements, roots_of=step.group
        )
        return links

    def receive(self, step: Multicast, links: ViewWords) -> None:
        buffer = step.buffer
        self._receive(patterns.from_root(step.group), links, buffer.width, buffer, buffer.tokens, step.width, None)

    def launch_blocks(self, way: Way, source: Buffer) -> tuple[ViewWords, int]:
        """Put the blocks of the loop's next rounds on the links, from where each line's alignment left them.

        Gives the links and the count of those rounds.
        """
        (units, lines), blocks = self._place(way.alignment, source, source, way.lines), way.sharding.blocks
        size = way.sharding.block * source.width
        values = (
            max(cdiv(lines.stop, LANES) * lines.messages // blocks, panels(self._regions[source.stage])) * LANES * size
        )
        rounds = max(min(_VALUES_IN_FLIGHT // values, _ROUNDS_TOGETHER), 1)
        links = self._code.links(values, 0, rounds)
        self._code.emit(rings.launch_blocks, units, rounds * values, size, lines, blocks, rounds, source, links, values)
        return links._replace(panel_bytes=4 * LANES * size * lines.along_y), rounds

    def receive_block(self, way: Way, links: ViewWords, target: Buffer) -> None:
        """The block passes every core of its ring, each of which sends it on."""
        sharding, (_, shifts) = way.sharding, self._place(way.shift, target, target, way.lines)
        pattern = patterns.from_root(Group(sharding.axis, sharding.cores, shifts.messages // sharding.cores))
        self._receive(pattern, links, target.width, target, target.tokens, target.width, way.lines, shifts.tally)

    def sum_round(self, way: Way, algorithm: str, partial: Buffer, target: Buffer) -> None:
        """Add a block's partial sums up round their ring, and leave the total where its alignment will find it."""
        code, sharding = self._code, way.sharding
        (units, lines), (_, shifts) = (
            self._place(each, target, target, way.lines) for each in (way.alignment, way.shift)
        )
        assert code.blocks
        lines = lines._replace(tally=shifts.tally, share=LANES if lines.along_y else code.blocks.height)
        ring = rings.Ring(
            code.keep(patterns.ring_order(algorithm, sharding)), sharding.cores, sharding.blocks, ROUNDS_AHEAD
        )
        kernel = rings.sum_round_columns if lines.along_y else rings.sum_round_rows
        code.emit(kernel, units, work_of(shifts, partial.elements) // 4, partial.elements, lines, ring, partial, target)

    def _launch_along_x(
        self, pattern: MessageTable, source: Buffer, rows: int, width: int, only: range | None, number: int | None
    ) -> ViewWords:
        units, lines = self._place(pattern, source, source, only)
        links = self._code.links(lines.messages * lines.stop * rows * width, number)
        units, work = units._replace(only=pattern.sending_panels), work_of(lines, rows * width)
        self._code.emit(multicasts.launch_along_x, units, work, rows, width, lines, source, source.width, links)
        return links

    def _receive(
        self,
        pattern: MessageTable,
        sent: Buffer | ViewWords,
        sent_width: int,
        target: Buffer,
        rows: int,
        width: int,
        only: range | None,
        tally: int | None = None,
    ) -> None:
        (units, lines), blocks = self._place(pattern, target, target, only), self._code.blocks
        lines = lines._replace(tally=tally or lines.tally)
        block = (BLOCK_TOP, blocks.height) if blocks else (0, self._regions[target.stage].rows)
        common, each = (rows, width, lines, *block, sent), rows * width + 4
        if lines.along_y:
            work = min(units.total, len(only) if only else units.total) * pattern.cores * each
            self._code.emit(multicasts.multicast_along_y, units, work, *common, sent_width, target, target.width)
        else:
            work, columns = units.total * (lines.stop - lines.start) * each, self._regions[target.stage].columns
            is_idle = self._fusing and not only and pattern.varies == "never" and pattern.cores < columns
            idle = pattern.cores if is_idle else units.total * LANES
            self._code.emit(multicasts.receive_along_x, units, work, *common, target, target.width, idle, columns)

    def kv_scatter(self, step: KVScatter, facts: Tokens) -> None:
        source, target, tokens, rows = step.source, step.target, facts.total, self._regions[step.stage].rows
        sharding = source.token_sharding
        if not (sharding and sharding.axis == "y" and tokens <= sharding.blocks * sharding.block):
            raise ValueError(f"{source.name} must shard the tokens of the pass along y")
        if target.tokens < cdiv(tokens, rows) or target.width > source.width - step.offset:
            raise ValueError(f"{target.name} is too small for what is scattered")
        units, lines = self._place(patterns.scattering(sharding, tokens, rows), source, target, None)
        ends = source, source.width, step.offset, target, target.width
        self._code.emit(multicasts.kv_scatter, units, units.total * tokens * target.width, facts, lines, *ends)
