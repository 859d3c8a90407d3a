"""The steps that use DRAM: copies to and from the windows, and between them the kernels that any Program runs."""

from collections.abc import Callable
from math import prod

import numpy as np

from waferscale.wafer.executor.assembler import Assembler
from waferscale.wafer.executor.calls import choice_of
from waferscale.wafer.executor.counters import Account, ThroughDram
from waferscale.wafer.executor.words import PassAddress
from waferscale.wafer.ir.memory import Buffer, Ints, Tile, cdiv
from waferscale.wafer.ir.operations import Linear, Values
from waferscale.wafer.ir.program import Step
from waferscale.wafer.ir.steps.dram import DramStep, Fetch, FetchRows, Store, Stream, in_blocks
from waferscale.wafer.kernels.arithmetic.attention import Tokens
from waferscale.wafer.kernels.messaging.dram import (
    Extent,
    Held,
    Strided,
    copy_experts,
    copy_rows,
    copy_slices,
    count_stored,
)


class Streaming:
    def __init__(
        self,
        code: Assembler,
        tokens: Tokens,
        tallies: list[tuple[Account, Ints]],
        counts: dict[tuple[str, Buffer], Ints],
    ) -> None:
        self._code, self._tokens, self._tallies, self._counts = code, tokens, tallies, counts

    def encode(self, step: DramStep, encode: Callable[[Step], None]) -> None:
        """`encode` takes the kernels that the step runs."""
        code, tally = self._code, np.zeros(1, np.int64)
        self._tallies.append((ThroughDram(code.sram.regions[step.stage], step.to_dram), tally))
        match step:
            case Stream():
                for number in range(step.blocks):
                    self._block(step, number, tally)
                    for each in step.steps_of(number):
                        encode(each)
            case Fetch(window=window):
                entry = prod(window.shape[2:])
                whole, ends = Strided(0, window.shape[1] * entry, entry), (step.homes()[0], window)
                source, target = ends[::-1] if step.to_dram else ends
                extent = Extent(window.shape[0], step.slots, entry, window.shape[1], entry)
                self._copy(step, source, whole, target, whole, extent, tally)
            case FetchRows(ids=ids):
                for home, window in zip(step.table.buffers, step.window.buffers, strict=True):
                    rows = ids.tokens, ids, step.start, home, step.table.outputs, home.width, window, step.places
                    code.on_cores(step.stage, copy_rows, window.elements, *rows, PassAddress(tally))
            case Store():
                encode(step.append)
                code.on_cores(step.stage, count_stored, 0, step.elements * step.homes()[0].bits, PassAddress(tally))

    def _block(self, step: Stream, number: int, tally: Ints) -> None:
        o, first, window = step.operation, number * step.block, step.windows[number % len(step.windows)]
        length = min(step.block, step.depth - first)
        if isinstance(o, Linear):
            assert isinstance(window, Tile)
            for home, target in zip(step.homes(), in_blocks(window), strict=True):
                group, (slices, outputs, width) = 1 if home is o.weights.values else o.weights.group, home.shape
                reading = Strided(first // group, outputs * width, width)
                writing = Strided(0, outputs * target.width, target.width)
                extent = Extent(slices, outputs, cdiv(length, group), outputs, target.width)
                self._copy(step, home, reading, target, writing, extent, tally)
            return
        assert isinstance(window, Buffer)
        half = prod(o.cache.shape[3:])
        start, entry = half * isinstance(o, Values), 2 * half
        reading = Strided(first * entry + start, o.cache.shape[1] * entry, entry)
        extent = Extent(window.shape[0], length, half, step.block, half)
        self._copy(step, o.cache, reading, window, Strided(start, step.block * entry, entry), extent, tally)

    def _copy(
        self,
        step: DramStep,
        source: Buffer,
        reading: Strided,
        target: Buffer,
        writing: Strided,
        extent: Extent,
        tally: Ints,
    ) -> None:
        routing, sequences = step.routing, step.sequences
        held = Held(sequences.held.start, sequences.held.stop, sequences.groups) if sequences else Held(0, 0, 0)
        count = self._counts.setdefault((step.key, step.homes()[0]), np.zeros(2, np.int64))
        copying, counting = (source, reading, target, writing, extent), (PassAddress(tally), PassAddress(count))
        if routing:
            self._code.on_cores(
                step.stage, copy_experts, target.elements, *copying, routing.route, choice_of(routing), *counting
            )
        else:
            self._code.on_cores(step.stage, copy_slices, target.elements, *copying, self._tokens, held, *counting)
