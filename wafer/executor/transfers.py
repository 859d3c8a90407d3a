"""Encodes the transfers between stages, of which a part of a Program may hold only one end."""

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.assembler import Assembler, cores_at_work
from waferscale.wafer.executor.counters import Account, BetweenStages
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.executor.words import PassAddress, ViewWords
from waferscale.wafer.ir.memory import Buffer, Ints
from waferscale.wafer.ir.steps import Transfer
from waferscale.wafer.ir.steps.transfer import End, Messages
from waferscale.wafer.ir.steps.transfer import messages as messages_of
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.dsl.views import DTYPES
from waferscale.wafer.kernels.messaging import transfers
from waferscale.wafer.kernels.messaging.transfers import Side


class Transfers:
    def __init__(self, code: Assembler, tallies: list[tuple[Account, Ints]]) -> None:
        self._code, self._tallies = code, tallies
        self._program, self._regions = code.sram.program, code.sram.regions
        self.arriving: list[NDArray[np.float32]] = []
        """The values in flight from the part of the Program before this one, and to the part after it."""
        self.leaving: list[NDArray[np.float32]] = []

    def encode(self, step: Transfer) -> None:
        """Encode the ends that this Program holds. Values that cross to another part get an array of their own."""
        source, target, code = step.source, step.target, self._code
        here, there = self._regions[source.stage], self._regions[target.stage]
        if target.stage != source.stage + 1:
            raise ValueError(f"{source.name} must go to the next stage")
        sent = messages_of(step, here, there, self._program.tokens)
        size = int(sent.tokens @ sent.elements)
        sends, receives = (bool(self._program.stages[each.stage].addresses) for each in (source, target))
        if sends and receives:
            links = code.links(size)
        else:
            (self.leaving if sends else self.arriving).append(in_flight := np.zeros(size, np.float32))
            links = ViewWords(PassAddress(in_flight), 0, 0, 0, DTYPES.index("fp32"))
        if sends:
            self._tallies.append((BetweenStages(here, there, sent), tally := np.zeros(len(sent.tokens), np.int64)))
            counting = PassAddress(tally), 8 * self._program.hardware.wavelet_bytes
            side = self._side(sent, sent.source, source, everywhere=False)
            code.emit(transfers.launch, code.panels_of(source.stage), size, source, side, links, *counting)
        if receives:
            code.barrier()
            code.forget(target)
            code.cores = cores_at_work(there, None)
            sizes = there.rows, target.elements, sent.fan_out * there.columns
            side, work = (
                self._side(sent, sent.target, target, sent.fan_out),
                panels(there) * there.rows * target.elements,
            )
            code.emit(transfers.receive, code.panels_of(target.stage), work, links, target, side, *sizes)

    def _side(self, sent: Messages, end: End, buffer: Buffer, everywhere: bool) -> Side:
        """List the messages by the panel of their end, or else give all of them to every panel."""
        if (end.slot + sent.tokens).max() > buffer.tokens or (end.offset + sent.elements).max() > buffer.width:
            raise ValueError(f"{buffer.name} is too small for what is transferred")
        sizes, each = sent.tokens * sent.elements, np.arange(panels(self._regions[buffer.stage]))
        table = np.stack([*end, sent.tokens, sent.elements, np.cumsum(sizes) - sizes, np.arange(len(sizes))], axis=1)
        panel, each = (0 * end.column, 0 * each) if everywhere else (end.column // LANES, each)
        order = np.argsort(panel, kind="stable")
        own = panel[order].searchsorted(np.stack([each, each + 1], axis=1))
        return Side(self._code.keep(table[order]), self._code.keep(own), buffer.width)
