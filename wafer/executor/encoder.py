"""A Program as the interpreter's instructions, with the tables that they read and the tallies that they write."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from math import gcd

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor import patterns
from waferscale.wafer.executor.assembler import ALONE, Assembler, Call, Units, view_of
from waferscale.wafer.executor.calls import call_of, choice_of, matmul_call
from waferscale.wafer.executor.counters import Account, BetweenStages, OnLines
from waferscale.wafer.executor.handwritten import Handwritten
from waferscale.wafer.executor.patterns import MessageTable
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.ir.memory import Buffer, Ints, cdiv
from waferscale.wafer.ir.operations import KVUpdate, Normalise, Routing, Scores
from waferscale.wafer.ir.operations.latent import CacheWrite
from waferscale.wafer.ir.operations.recurrent import Convolve
from waferscale.wafer.ir.program import Program, Step
from waferscale.wafer.ir.steps import (
    Compute,
    CustomCompute,
    DistributedGemm,
    HostRead,
    HostWrite,
    KVScatter,
    Multicast,
    Permute,
    Reduce,
    Transfer,
)
from waferscale.wafer.ir.steps.transfer import messages as messages_of
from waferscale.wafer.kernels import LANES, elementwise, messages, multicasts, selection
from waferscale.wafer.kernels.attention import Tokens
from waferscale.wafer.kernels.lines import COMBINES, Lines
from waferscale.wafer.kernels.matmul import Blocks
from waferscale.wafer.kernels.multicasts import Side

_LEAST_UNIT_ELEMENTS, _UNITS = 96, 8


def _rows_together(elements: int, rows: int) -> int:
    """The rows in a unit of messages along x: enough for a long loop, and a whole number of transposed blocks."""
    least = 2 * LANES // gcd(elements, 2 * LANES) if elements < _LEAST_UNIT_ELEMENTS else 1
    return int(max(cdiv(_LEAST_UNIT_ELEMENTS, least * elements), rows // (least * _UNITS))) * least


def _only(step: Step) -> range | None:
    return step.roots_of.roots if step.roots_of else None


class Encoded:
    def __init__(self, program: Program, code: Assembler) -> None:
        self.program, self.code = program, code
        code.reused = True
        self.logits: list[tuple[HostRead, NDArray[np.float32]]] = []
        """Each reading of logits comes with the [panel, 1, element, lane] to which it copies the first row's."""
        self.host_steps: list[tuple[int, HostWrite | HostRead | Callable[[], None]]] = []
        """Each host step comes with the word of the code before which it happens."""
        self.tallies: list[tuple[Account, Ints]] = []
        self.counts: dict[tuple[str, Buffer], Ints] = {}
        """For each routing's key and route: its hits, and whether the cores disagreed."""
        self.facts = np.zeros((4, program.tokens), np.int64)
        """The tables of `Tokens`, to be filled for each pass."""
        self.sequences: int | None = None
        """How many the caches hold."""
        self.needs_one_sequence = False
        self.overwrites_cache = False
        """Whether a sliding window wraps round, so that a token takes the place of one that earlier tokens see."""
        self._tokens = Tokens(program.tokens, *(row.ctypes.data for row in self.facts))
        self._regions = code.sram.regions
        self._placed: dict[tuple[int, MessageTable, range], tuple[int, int]] = {}
        self._handwritten = Handwritten(self.code, self.tallies)
        for loop, (first, *others) in groupby(program.steps, lambda step: step.loop):
            start = self.code.barrier() if loop else 0
            for step in (first, *others):
                self._encode(step)
            if loop:
                self.code.repeat(start, first.times)

    def _encode(self, step: Step) -> None:
        self.code.hits, self.code.per_hit = 0, False
        if step.routing:
            self.code.hits, self.code.per_hit = self._hits(step.routing), step.per_hit
        if step.roots_of and step.roots_of.axis == "y" and step.roots_of.runs > 1:
            raise ValueError(f"the roots in {step.origin.name} lie on more than one row")
        if isinstance(step, Compute | DistributedGemm):
            operation = step.operation
            if not operation.in_bounds():
                raise ValueError(f"the operands of {type(operation).__name__} in {step.origin.name} do not agree")
            if isinstance(operation, KVUpdate | Scores):
                held = operation.cache.shape[0] * operation.owners.groups
                self.sequences = min(held, self.sequences or held)
            elif isinstance(operation, CacheWrite | Convolve):
                self.sequences = min(operation.batch, self.sequences or operation.batch)
            if isinstance(operation, KVUpdate):
                self.overwrites_cache |= operation.cache.shape[1] * self._regions[step.stage].rows < self.program.span
            if isinstance(operation, Normalise) and operation.target is not operation.moments.source:
                self.code.forget(operation.target)
        match step:
            case Compute():
                call = call_of(step.operation, self._regions[step.stage], self._tokens, self.code.turn)
                self._compute(step.stage, call, step)
            case CustomCompute():
                self.host_steps.append((self.code.barrier(), self._handwritten.call(step)))
            case Permute():
                self._handwritten.permute(step)
            case Reduce(preserves=True):
                with self._handwritten.preserving(step):
                    self._reduce(step)
            case Reduce():
                self._reduce(step)
            case Multicast():
                pattern, buffer = patterns.from_root(step.group), step.buffer
                self._multicast(pattern, buffer, buffer, buffer.tokens, step.width, _only(step))
            case DistributedGemm():
                self._distributed_gemm(step)
            case KVScatter():
                self._kv_scatter(step)
            case Transfer():
                self._transfer(step)
            case HostRead(what="logits"):
                self._read_logits(step)
            case HostWrite() | HostRead():
                self.code.carried.update(step.reads(), step.writes())
                self.host_steps.append((self.code.barrier(), step))
            case _:
                raise TypeError(f"the executor does not know the step {type(step).__name__}")

    def _hits(self, routing: Routing) -> int:
        key = routing.key, routing.route
        if key not in self.counts:
            self.counts[key] = np.zeros(2, np.int64)
            region = self._regions[routing.route.stage]
            shape = choice_of(routing), region.rows, region.columns
            self.code.emit(selection.count_hits, ALONE, 0, routing.route, *shape, self.counts[key].ctypes.data)
        return self.counts[key].ctypes.data

    def _compute(self, stage: int, call: Call, step: Compute | None = None) -> None:
        """Run a kernel on every core, unless a step is given that is for the roots alone."""
        kernel, cost, arguments = call
        self.code.on_cores(stage, kernel, cost, *arguments, roots_of=step.roots_of if step else None)

    def _read_logits(self, step: HostRead) -> None:
        """Each panel hands its logits over as it gets them, so that it can go on while they are in the cache."""
        units, size = self.code.panels_of(step.stage), step.source.elements
        self.logits.append((step, lanes := np.zeros((units.total, 1, size, LANES), np.float32)))
        self.code.emit(elementwise.convert, units, units.total * size, step.source, view_of(lanes, "fp32"), size)

    def _clear(self, buffer: Buffer) -> None:
        self._compute(buffer.stage, (elementwise.clear, buffer.elements, (buffer, buffer.elements)))

    def _place(self, pattern: MessageTable, source: Buffer, target: Buffer, only: range | None) -> tuple[Units, Lines]:
        """A pattern on all lines of a stage or `only` some, and its units. Steps alike in both share a tally."""
        stage, along_y = source.stage, pattern.axis == "y"
        region = self._regions[stage]
        cores, available = (region.rows, region.columns) if along_y else (region.columns, region.rows)
        only = only or range(available)
        variants, size, _ = pattern.table.shape
        by_line, by_round = pattern.varies == "by line", pattern.varies == "by round"
        key = stage, pattern, only
        if key not in self._placed:
            if only.stop > available or pattern.cores > cores:
                raise ValueError(f"a message in stage {self.program.stages[stage].name} would leave its rectangle")
            tally = np.zeros((variants if by_round else 1, only.stop), np.int64)
            self.tallies.append((OnLines(region, pattern), tally))
            self._placed[key] = self.code.keep(pattern.table), tally.ctypes.data
        table, tally_address = self._placed[key]
        if along_y or pattern.multicast:
            share, units = LANES, self.code.panels_of(stage)
        else:
            # A row of one buffer can share host memory with another row of an earlier one, so a task keeps to its own.
            share = _rows_together(source.elements, only.stop)
            units = Units(cdiv(only.stop, share), (source, target, only))
        return units, Lines(
            *(table, variants, size, by_line, by_round, along_y, only.start, only.stop, only.step, share),
            *(self.code.turn, tally_address, 8 * self.program.hardware.wavelet_bytes),
        )

    def _send(
        self,
        pattern: MessageTable,
        source: Buffer,
        target: Buffer,
        rows: int,
        only: range | None = None,
        combine: str = "copy",
        ring: int = 0,
    ) -> None:
        units, lines = self._place(pattern, source, target, only)
        if not lines.messages:
            return
        work = len(range(lines.start, lines.stop, lines.step)) * lines.messages * (rows * source.width + 4)
        ends, how = (rows, lines, source, source.width, target, target.width), COMBINES.index(combine)
        if combine != "copy" and lines.along_y:
            self.code.emit(messages.reduce_along_y, units, work // LANES, rows, lines, source, source.width, how)
        elif lines.along_y and not lines.by_line:
            self.code.emit(messages.send_along_y, units, work // LANES, *ends, ring)
        elif combine != "copy":
            reach = cdiv(pattern.cores, LANES), lines.messages // pattern.runs
            self.code.emit(messages.reduce_along_x, units, work // 2, rows, lines, source, source.width, *reach, how)
        elif pattern.varies == "never":
            bundles = self.code.keep(pattern.bundles), len(pattern.bundles)
            self.code.emit(messages.shift_along_x, units, work // 2, *ends, ring, *bundles)
        else:
            self.code.emit(messages.send, units, work, *ends, ring)

    def _multicast(
        self, pattern: MessageTable, source: Buffer, target: Buffer, rows: int, width: int, only: range | None
    ) -> None:
        units, lines = self._place(pattern, source, target, only)
        common, sender, receivers = (rows, width, lines), (source, source.width), (target, target.width)
        each = rows * width + 4
        if lines.along_y:
            work = min(units.total, len(only) if only else units.total) * pattern.cores * each
            self.code.emit(multicasts.multicast_along_y, units, work, *common, *sender, *receivers)
            return
        links, count = self.code.links(lines.messages * lines.stop * rows * width), lines.stop - lines.start
        self.code.emit(multicasts.launch_along_x, units, lines.messages * count * each, *common, *sender, links)
        self.code.barrier()
        region = self._regions[target.stage]
        if (count, pattern.cores, rows * width) == (region.rows, region.columns, target.elements):
            self.code.forget(target)
        self.code.emit(multicasts.receive_along_x, units, units.total * count * each, *common, links, *receivers)

    def _reduce(self, step: Reduce) -> None:
        pattern, buffer = patterns.reduction(step.group, step.algorithm), step.buffer
        if step.combine != "topk":
            self._send(pattern, buffer, buffer, buffer.tokens, _only(step), step.combine)
            return
        units, lines = self._place(pattern, buffer, buffer, _only(step))
        if lines.messages:
            work, reach = 2 * lines.stop * lines.messages * buffer.elements, (pattern.cores, step.group.cores - 1)
            self.code.emit(messages.merge, units, work, buffer.tokens, buffer.width, lines, buffer, *reach)

    def _distributed_gemm(self, step: DistributedGemm) -> None:
        source, target = step.operation.source, step.operation.target
        moving, summing, algorithm = step.moving_source, step.moving_target, step.algorithm
        ins, outs = source.token_sharding, target.token_sharding
        if not (ins and outs and ins.axis != outs.axis and (ins.blocks, ins.block) == (outs.blocks, outs.block)):
            raise ValueError(f"{source.name} and {target.name} must shard the same blocks along different axes")
        for home, travelling, sharding in ((source, moving, ins), (target, summing, outs)):
            if home.tokens < sharding.slots or travelling.tokens < sharding.slots + sharding.block:
                raise ValueError(f"{home.name} or {travelling.name} is too small for its blocks")
            if algorithm != "summa" and sharding.blocks < sharding.cores:
                raise ValueError(f"{home.name} needs a block for every core of a ring")
        operation = replace(step.operation, source=moving, target=summing)
        if not operation.in_bounds():
            raise ValueError(f"{moving.name} or {summing.name} is not as wide as the matmul needs")
        self.needs_one_sequence = True
        in_runs, out_runs = (step.runs, 1) if ins.axis == "x" else (1, step.runs)
        in_lines, out_lines, block = range(outs.cores * out_runs), range(ins.cores * in_runs), ins.block

        def compute(blocks: Blocks) -> None:
            self._compute(step.stage, matmul_call(operation, self._tokens, block, blocks))

        if algorithm == "summa":
            self._clear(target)
            start = self.code.barrier()
            self._multicast(patterns.from_home(ins, in_runs), source, moving, block, moving.width, in_lines)
            compute(Blocks(self.code.turn, 1, 1, accumulate=False))
            self._send(patterns.towards_home(outs, out_runs), summing, summing, block, out_lines, "sum")
            self._send(patterns.kept_at_home(outs, out_runs), summing, target, block, out_lines)
            self.code.repeat(start, ins.blocks)
            return
        in_slots, out_slots = patterns.ring_slots(ins), patterns.ring_slots(outs)
        self._send(patterns.alignment(algorithm, ins, outs, in_runs, False), source, moving, block, in_lines)
        self._clear(summing)
        start = self.code.barrier()
        compute(Blocks(self.code.turn, in_slots, out_slots, accumulate=True))
        self._send(patterns.shift(algorithm, ins, in_runs), moving, moving, block, in_lines, ring=in_slots)
        self._send(patterns.shift(algorithm, outs, out_runs), summing, summing, block, out_lines, ring=out_slots)
        self.code.repeat(start, ins.blocks)
        self._clear(target)
        self._send(patterns.alignment(algorithm, outs, ins, out_runs, True), summing, target, block, out_lines)

    def _kv_scatter(self, step: KVScatter) -> None:
        source, target, tokens, rows = step.source, step.target, self.program.tokens, self._regions[step.stage].rows
        sharding = source.token_sharding
        if not (sharding and sharding.axis == "y" and tokens <= sharding.blocks * sharding.block):
            raise ValueError(f"{source.name} must shard the tokens of the pass along y")
        if target.tokens < cdiv(tokens, rows) or target.width > source.width - step.offset:
            raise ValueError(f"{target.name} is too small for what is scattered")
        self.needs_one_sequence = True
        units, lines = self._place(patterns.scattering(sharding, tokens, rows), source, target, None)
        work = units.total * tokens * target.width
        self.code.emit(
            multicasts.kv_scatter,
            units,
            work,
            self._tokens,
            lines,
            source,
            source.width,
            step.offset,
            target,
            target.width,
        )

    def _transfer(self, step: Transfer) -> None:
        source, target = step.source, step.target
        here, there = self._regions[source.stage], self._regions[target.stage]
        if target.stage != source.stage + 1:
            raise ValueError(f"{source.name} must go to the next stage")
        sent = messages_of(step, here, there, self.program.tokens)
        sides = []
        for end, buffer in ((sent.source, source), (sent.target, target)):
            if (end.slot + sent.tokens).max() > buffer.tokens or (end.offset + sent.elements).max() > buffer.width:
                raise ValueError(f"{buffer.name} is too small for what is transferred")
            table = np.stack([end.row, end.column, end.slot, end.offset], axis=1)
            sides.append(Side(self.code.keep(table), buffer.width))
        tally = np.zeros(len(sent.tokens), np.int64)
        self.tallies.append((BetweenStages(here, there, sent), tally))
        self._clear(target)
        sizes = self.code.keep(np.stack([sent.tokens, sent.elements], axis=1))
        work, ends = panels(there) * there.rows * target.elements, (source, sides[0], target, sides[1])
        counting = tally.ctypes.data, 8 * self.program.hardware.wavelet_bytes
        self.code.emit(
            multicasts.transfer, ALONE, work, len(tally), sizes, *ends, sent.fan_out * there.columns, *counting
        )
