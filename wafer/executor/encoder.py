"""A Program as the interpreter's instructions, with the tables that they read and the tallies that they write."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor import patterns
from waferscale.wafer.executor.assembler import ALONE, Assembler, cores_at_work
from waferscale.wafer.executor.blocks import encode_fused
from waferscale.wafer.executor.calls import Binder, choice_of
from waferscale.wafer.executor.communication import Communication
from waferscale.wafer.executor.counters import Account
from waferscale.wafer.executor.fusion import Fused, Fusion, repeats
from waferscale.wafer.executor.gemm import encode_gemm
from waferscale.wafer.executor.loader import filled
from waferscale.wafer.executor.streaming import Streaming
from waferscale.wafer.executor.tables import Tables
from waferscale.wafer.executor.tensors import Tensors
from waferscale.wafer.executor.transfers import Transfers
from waferscale.wafer.executor.words import PassAddress, view_of
from waferscale.wafer.ir.memory import Buffer, Ints, Tile
from waferscale.wafer.ir.operations import KVUpdate, Normalise, Routing, Scores
from waferscale.wafer.ir.operations.folds import Pool
from waferscale.wafer.ir.operations.latent import CacheWrite
from waferscale.wafer.ir.operations.recurrent import Convolve
from waferscale.wafer.ir.program import Program, Step
from waferscale.wafer.ir.steps import (
    Compute,
    DistributedGemm,
    HostRead,
    HostWrite,
    KVScatter,
    Multicast,
    Reduce,
    Transfer,
)
from waferscale.wafer.ir.steps.dram import DramStep
from waferscale.wafer.ir.steps.exchange import AllToAll, Exchange
from waferscale.wafer.ir.steps.host import HostTensor
from waferscale.wafer.ir.steps.summa import Summa
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic import elementwise, selection
from waferscale.wafer.kernels.arithmetic.attention import Tokens
from waferscale.wafer.kernels.arithmetic.matmul import Filled


def _only(step: Step) -> range | None:
    return step.roots_of.roots if step.roots_of else None


class Encoded:
    def __init__(self, program: Program, code: Assembler, fusing: bool) -> None:
        self.program, self.code, self._fusing = program, code, fusing
        code.reused = True
        self.logits: list[tuple[HostRead, NDArray[np.float32]]] = []
        """Each reading of logits comes with the [panel, 1, element, lane] to which it copies the first row's."""
        self.host_steps: list[tuple[int, HostWrite | HostRead]] = []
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
        self._tokens = Tokens(
            program.tokens, *(PassAddress(self.facts, row * self.facts.strides[0]) for row in range(4))
        )
        self._binder = Binder(code, self._tokens, self._filled)
        self._regions = code.sram.regions
        self._loads = {load.tile.values: load for load in program.loads}
        self._messages = Communication(code, Tables(code, self.tallies), fusing)
        self.transfers = Transfers(code, self.tallies)
        self.tensors = Tensors(code, self.tallies)
        self._streaming = Streaming(code, self._tokens, self.tallies, self.counts)
        fusion = Fusion(program) if fusing else None
        loops = [step.loop if repeats(step) else None for step in program.steps]
        for loop, (first, *others) in groupby(range(len(loops)), loops.__getitem__):
            start, numbers = self.code.barrier() if loop else 0, range(first, first + 1 + len(others))
            for each in fusion.of(numbers) if fusion else program.steps[first : numbers.stop]:
                if not isinstance(each, Fused):
                    self._encode(each)
                elif not encode_fused(each, code, self._messages, self._begin, self._encode):
                    for step in (*each.steps, *filter(None, [each.reduce])):
                        self._encode(step)
            if loop:
                self.code.repeat(start, program.steps[first].times)

    def _begin(self, step: Step) -> None:
        """Say what the next instructions depend on, and where they run."""
        self.code.hits, self.code.per_hit = 0, False
        if step.routing:
            self.code.cores = cores_at_work(self._regions[step.stage], None)
            self.code.hits, self.code.per_hit = self._hits(step.routing), step.per_hit
        self.code.cores = cores_at_work(self._regions[step.stage], step.roots_of)

    def _encode(self, step: Step) -> None:
        self._begin(step)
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
            case Compute(operation=Pool() as pool):
                self.tensors.pool(pool)
            case Compute():
                kernel, cost, arguments = self._binder.call(step.operation, self._regions[step.stage].rows)
                self.code.on_cores(step.stage, kernel, cost, *arguments, roots_of=step.roots_of)
            case DramStep():
                self._streaming.encode(step, self._encode)
            case Reduce():
                self._reduce(step)
            case Multicast():
                pattern, buffer = patterns.from_root(step.group), step.buffer
                self._messages.multicast(pattern, buffer, buffer, buffer.tokens, step.width, _only(step))
            case DistributedGemm():
                self.needs_one_sequence = True
                encode_gemm(step, self.code, self._messages, self._binder, self._fusing)
            case KVScatter():
                self.needs_one_sequence = True
                self._messages.kv_scatter(step, self._tokens)
            case Exchange():
                self.tensors.exchange(step)
            case AllToAll():
                self.tensors.all_to_all(step)
            case Summa():
                self.tensors.summa(step)
            case HostTensor():
                self.tensors.host(step)
            case Transfer():
                self.transfers.encode(step)
            case HostRead(what="logits"):
                self._read_logits(step)
            case HostWrite() | HostRead():
                for buffer in (*step.reads(), *step.writes()):
                    self.code.live_range(buffer).carried = True
                self.host_steps.append((self.code.barrier(), step))
            case _:
                raise TypeError(f"the executor does not know the step {type(step).__name__}")

    def _hits(self, routing: Routing) -> int:
        key = routing.key, routing.route
        if key not in self.counts:
            self.counts[key] = np.zeros(2, np.int64)
            region = self._regions[routing.route.stage]
            shape = choice_of(routing), region.rows, region.columns
            self.code.emit(selection.count_hits, ALONE, 0, routing.route, *shape, PassAddress(self.counts[key]))
        return PassAddress(self.counts[key])

    def _filled(self, tile: Tile) -> Filled:
        return filled(self._loads.get(tile.values), self._regions[tile.values.stage])

    def _reduce(self, step: Reduce) -> None:
        pattern = patterns.reduction(step.group, step.algorithm)
        self._messages.reductions.reduce(pattern, step.buffer, step.buffer.tokens, _only(step), step.combine)

    def _read_logits(self, step: HostRead) -> None:
        """Each panel hands its logits over as it gets them, so that it can go on while they are in the cache."""
        units, size = self.code.panels_of(step.stage), step.source.elements
        self.logits.append((step, lanes := np.zeros((units.total, 1, size, LANES), np.float32)))
        target = view_of(lanes, "fp32")._replace(address=PassAddress(lanes))
        self.code.emit(elementwise.convert, units, units.total * size, step.source, target, size)
