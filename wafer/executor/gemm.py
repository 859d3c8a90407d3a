"""Encodes a distributed GEMM: a loop of rounds, in each of which the cores multiply a block and pass blocks on."""

from dataclasses import replace

from waferscale.wafer.executor import assembler, patterns
from waferscale.wafer.executor.assembler import Assembler
from waferscale.wafer.executor.blocks import rows_of_partial_sums, views_of
from waferscale.wafer.executor.calls import Binder
from waferscale.wafer.executor.communication import Communication
from waferscale.wafer.executor.patterns import Way
from waferscale.wafer.executor.sram import panels
from waferscale.wafer.ir.steps import DistributedGemm
from waferscale.wafer.kernels.arithmetic.matmul import Blocks


def encode_gemm(step: DistributedGemm, code: Assembler, messages: Communication, binder: Binder, fusing: bool) -> None:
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
    in_runs, out_runs = (step.runs, 1) if ins.axis == "x" else (1, step.runs)
    in_lines, out_lines, block = range(outs.cores * out_runs), range(ins.cores * in_runs), ins.block

    def compute(blocks: Blocks) -> None:
        kernel, cost, arguments = binder.call(operation, code.sram.regions[step.stage].rows, rows=block, blocks=blocks)
        code.on_cores(step.stage, kernel, cost, *arguments)

    if algorithm == "summa":
        messages.clear(target)
        start = code.barrier()
        messages.multicast(patterns.from_home(ins, in_runs), source, moving, block, moving.width, in_lines)
        compute(Blocks(code.turn, 1, 1, accumulate=False))
        messages.reductions.reduce(patterns.towards_home(outs, out_runs), summing, block, out_lines, "sum")
        messages.send(patterns.kept_at_home(outs, out_runs), summing, target, block, out_lines)
        code.repeat(start, ins.blocks)
        return
    in_slots, out_slots = patterns.ring_slots(ins), patterns.ring_slots(outs)
    arriving = Way(
        ins, in_lines, patterns.alignment(algorithm, ins, outs, in_runs, False), patterns.shift(algorithm, ins, in_runs)
    )
    leaving = Way(
        outs,
        out_lines,
        patterns.alignment(algorithm, outs, ins, out_runs, True),
        patterns.shift(algorithm, outs, out_runs),
    )
    messages.send(arriving.alignment, source, moving, block, in_lines)
    if not (fusing and _follow_blocks(step, code, messages, binder, arriving, leaving)):
        messages.clear(summing)
        start = code.barrier()
        compute(Blocks(code.turn, in_slots, out_slots, accumulate=True))
        messages.send(arriving.shift, moving, moving, block, in_lines, ring=in_slots)
        messages.send(leaving.shift, summing, summing, block, out_lines, ring=out_slots)
        code.repeat(start, ins.blocks)
    messages.clear(target)
    messages.send(leaving.alignment, summing, target, block, out_lines)


def _follow_blocks(
    step: DistributedGemm, code: Assembler, messages: Communication, binder: Binder, arriving: Way, leaving: Way
) -> bool:
    """Take one block of tokens all the way round both rings before the next, so that it stays in the host's cache.

    Each core does the same work and each sum has the same order as round by round. In a narrower type, a core would
    round its own product once more, so this gives False and encodes nothing, as it does if a thread has no room.
    """
    region, homes = code.sram.regions[step.stage], (step.moving_source, step.moving_target)
    source, target = (replace(each, shape=(arriving.sharding.block, each.width)) for each in homes)
    blocks = assembler.Blocks(region.rows, (0,), 0, 1)
    if leaving.sharding.axis == "x":
        blocks = assembler.Blocks(rows_of_partial_sums(region, target), (), panels(region), 1)
    addresses = code.sram.program.stages[step.stage].addresses
    views = views_of(code, blocks, {source: addresses[homes[0]], target: addresses[homes[1]]}, target)
    if views is None or target.dtype != "fp32":
        return False
    start = code.barrier()
    links, together = messages.launch_blocks(arriving, homes[0])
    with code.in_blocks(step.stage, blocks, views):
        messages.receive_block(arriving, links, source)
        operation = replace(step.operation, source=source, target=target)
        kernel, cost, arguments = binder.call(operation, region.rows, rows=source.tokens)
        code.on_cores(step.stage, kernel, cost, *arguments)
        messages.sum_round(leaving, step.algorithm, target, homes[1])
    code.repeat(start, arriving.sharding.blocks, together)
    return True
