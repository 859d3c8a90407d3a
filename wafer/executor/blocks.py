"""Encodes fused steps as one task, which takes a stage's rows a block at a time.

A sum along the columns has a panel as its unit, and its partial sums wait in flight from one block to the next. A sum
along the rows has a block of all the panels as its unit.
"""

from collections.abc import Callable, Mapping

from waferscale.wafer.executor.assembler import BUNDLE, Assembler, Blocks, cores_at_work
from waferscale.wafer.executor.communication import Communication
from waferscale.wafer.executor.fusion import Fused
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.executor.tables import rows_together
from waferscale.wafer.executor.words import Moving, ViewWords
from waferscale.wafer.ir.memory import Buffer, cdiv
from waferscale.wafer.ir.operations import ExpertDown, ExpertUp, Linear
from waferscale.wafer.ir.program import Region, Step
from waferscale.wafer.ir.steps import Compute, Multicast
from waferscale.wafer.kernels import CACHE_LINE_BYTES, LANES
from waferscale.wafer.kernels.dsl.views import DTYPES
from waferscale.wafer.kernels.host.interpreter import MOST_THREADS

_BLOCK_BYTES = 200_000
"""A block's private buffers take about so much, which the second level of cache holds beside the block's weights."""
_WHOLE_BYTES = 700_000
"""A panel that takes no more is one block. So much may also wait for a sum along the rows."""
_WEIGHTS_BYTES = 500_000
"""A block's weights stay in that cache while all the passes use them."""
_LEAST_UNITS = 8
_BUNDLES = {Linear: BUNDLE, ExpertUp: 4 * BUNDLE, ExpertDown: 4 * BUNDLE}
"""So many passes of one token share a matmul. Only some of them choose any one expert."""


def encode_fused(
    fused: Fused,
    code: Assembler,
    messages: Communication,
    begin: Callable[[Step], None],
    encode: Callable[[Step], None],
) -> bool:
    """Give False, and encode nothing, if a thread has no room for a block. `begin` prepares for a step."""
    reduce, stage = fused.reduce, fused.steps[0].stage
    region = code.sram.regions[stage]
    blocks = _blocks(fused, region, max(map(_bundle, fused.steps)) if code.bundle > 1 else 1)
    addresses = {buffer: code.sram.program.stages[stage].addresses[buffer] for buffer in fused.private}
    if (views := views_of(code, blocks, addresses, reduce.buffer if reduce else None)) is None:
        return False
    launched: dict[int, ViewWords] = {}
    for number, step in enumerate(fused.steps):
        begin(step)
        if step.roots_of:
            encode(step)
        elif isinstance(step, Multicast):
            code.cores = cores_at_work(region, step.group)
            launched[number] = messages.launch(step, len(launched) + 1)
    begin(reduce or step)
    with code.in_blocks(stage, blocks, views):
        for number, step in enumerate(fused.steps):
            if number in launched and isinstance(step, Multicast):
                begin(step)
                messages.receive(step, launched[number])
            elif not step.roots_of:
                encode(step)
        if reduce:
            begin(reduce)
            if source := views.pop(reduce.buffer, None):
                code.cores = cores_at_work(region, reduce.group)
                if not reduce.routing:  # With no hits, the roots keep what they held.
                    code.forget(reduce.buffer)
            messages.reductions.reduce_block(reduce, source or reduce.buffer)
    return True


def _bundle(step: Step) -> int:
    return _BUNDLES.get(type(step.operation), 1) if isinstance(step, Compute) else 1


def _blocks(fused: Fused, region: Region, bundle: int) -> Blocks:
    """Along the columns, the blocks come in from both ends to the root's, as the partial sums do."""
    reduce = fused.reduce
    across = panels(region) if reduce and reduce.group.axis == "x" else 0
    row_bytes = LANES * bundle * max(sum(buffer.bytes for buffer in fused.private), 1)
    weights = {buffer for step in fused.steps for buffer in step.reads() if buffer.use == "weights"}
    most = min(_WEIGHTS_BYTES // max(LANES * (across or 1) * sum(each.bytes for each in weights), 1), region.rows)
    if reduce and across:
        height = max(min(most, _BLOCK_BYTES // row_bytes, rows_of_partial_sums(region, reduce.buffer, bundle)), 1)
        filling = rows_together(reduce.buffer.elements, 1)
        return Blocks(height // filling * filling or height, (), across, bundle)
    height = max(most if most * row_bytes <= _WHOLE_BYTES else _BLOCK_BYTES // row_bytes, 1)
    tops, middle = range(0, region.rows, height), reduce.group.root // height if reduce else region.rows
    return Blocks(height, (*tops[:middle], *reversed(tops[middle:])), 0, bundle)


def views_of(
    code: Assembler, blocks: Blocks, addresses: Mapping[Buffer, int], summed: Buffer | None
) -> dict[Buffer, ViewWords] | None:
    """Lay a block's private buffers out in a thread's area, each at its allocated address, if there is room.

    The panels of a block take turns there too, but each keeps the partial sums that are to go along the rows.
    """
    cores, waiting = LANES * blocks.height, summed if blocks.panels and summed in addresses else None
    spans = [(address, address + buffer.bytes) for buffer, address in addresses.items() if buffer is not waiting]
    first, stop = min((start for start, _ in spans), default=0), max((stop for _, stop in spans), default=0)
    sizes = stop - first, waiting.bytes if waiting else 0
    in_turns, panel_bytes = (cdiv(size * cores, CACHE_LINE_BYTES) * CACHE_LINE_BYTES for size in sizes)
    pass_bytes, thread_bytes = in_turns + panel_bytes * blocks.panels, code.sram.thread_bytes(MOST_THREADS)
    pass_bytes += CACHE_LINE_BYTES * (pass_bytes % 512 == 0)  # Or a bundle's would crowd into few sets of the cache.
    if pass_bytes * blocks.bundle > thread_bytes:
        return None
    views, area = {}, code.sram.threads_area.ctypes.data
    for buffer, address in addresses.items():
        start, apart = (in_turns, panel_bytes) if buffer is waiting else ((address - first) * cores, 0)
        row_bytes, storage = LANES * buffer.bytes, DTYPES.index(buffer.dtype)
        views[buffer] = ViewWords(Moving(area + start, pass_bytes, -row_bytes), row_bytes, apart, thread_bytes, storage)
    return views


def rows_of_partial_sums(region: Region, summed: Buffer, bundle: int = 1) -> int:
    """Give the most rows for a block of all the panels."""
    waiting = _WHOLE_BYTES // (LANES * bundle * panels(region) * summed.bytes)
    return max(min(waiting, cdiv(region.rows, _LEAST_UNITS)), 1)
