"""Matmuls with a core's tile of weights."""

from typing import NamedTuple

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.elementwise import fill_zeros
from waferscale.wafer.kernels.arithmetic.scaling import Weights, weight_at
from waferscale.wafer.kernels.arithmetic.tiles import multiply_tile
from waferscale.wafer.kernels.dsl.compiler import Core, Kernel, ZeroOrOne, helper
from waferscale.wafer.kernels.dsl.simd import any_lane, equal, lane_numbers, lane_of, select, splat
from waferscale.wafer.kernels.dsl.vectors import Vec
from waferscale.wafer.kernels.dsl.views import Local, View, at, load, present, store, word


class Blocks(NamedTuple):
    """In a distributed GEMM each operand is a ring of blocks, and the round at address `turn` picks one of each."""

    turn: int
    sources: ZeroOrOne
    targets: ZeroOrOne
    accumulate: ZeroOrOne


class Filled(NamedTuple):
    """Beyond so many rows and columns of a stage, a tile is all padding."""

    rows: int
    columns: int


@helper
def block_in_turn(view: View, turn: int, blocks: int, elements: int) -> View:
    return view if blocks == 1 else at(view, word(turn, 0) % blocks * elements)


class Bias(NamedTuple):
    """The biases of all the experts, one after another, are sharded along the reduction's axis, `size` to a core."""

    size: int
    along_y: int


@helper
def add_bias(core: Core, biases: View, bias: Bias, first: int, outputs: int, gate: Vec, y: View) -> None:
    """Add to a row of partial sums this core's part of the `outputs` biases from number `first` on."""
    for lane in range(0 if not present(biases) else 1 if bias.along_y else LANES):
        start = (core.row if bias.along_y else core.column + lane) * bias.size
        for j in range(max(start, first), min(start + bias.size, first + outputs)):
            value = load(biases, j - start) * gate
            if not bias.along_y:
                value = select(equal(lane_numbers(), lane), value, 0.0)
            store(y, j - first, load(y, j - first) + value)


@Kernel
def linear(
    core: Core,
    rows: ZeroOrOne,
    source: Local,
    width: int,
    weights: Weights,
    biases: Local,
    bias: Bias,
    target: Local,
    target_width: int,
    filled: Filled,
    blocks: Blocks,
) -> None:
    x = block_in_turn(source, blocks.turn, blocks.sources, rows * width)
    y = block_in_turn(target, blocks.turn, blocks.targets, rows * target_width)
    matrix = weights.matrix
    if core.row < filled.rows and core.column < filled.columns:
        multiply_tile(x, width, weights, 0, matrix.outputs, y, target_width, rows, blocks.accumulate != 0)
    elif not blocks.accumulate:
        for t in range(rows):
            fill_zeros(at(y, t * target_width), matrix.outputs)
    for t in range(rows if present(biases) else 0):
        add_bias(core, biases, bias, 0, matrix.outputs, splat(1.0), at(y, t * target_width))


@Kernel
def lookup(
    core: Core,
    rows: int,
    source: Local,
    table: Weights,
    start: int,
    target: Local,
    blocks: Blocks,
) -> None:
    matrix = table.matrix
    ids = block_in_turn(source, blocks.turn, blocks.sources, rows)
    found = block_in_turn(target, blocks.turn, blocks.targets, rows * matrix.inputs)
    first_id = (lane_numbers() + core.column) * matrix.outputs + start
    for t in range(rows):
        y = at(found, t * matrix.inputs)
        if not blocks.accumulate:
            fill_zeros(y, matrix.inputs)
        own = load(ids, t) - first_id
        owned = (own >= 0.0) & (own < matrix.outputs)
        if not any_lane(owned):
            continue
        for lane in range(LANES):
            owner = owned & equal(lane_numbers(), lane)
            if any_lane(owner):
                row = int(lane_of(own, lane))
                for i in range(matrix.inputs):
                    store(y, i, load(y, i) + select(owner, weight_at(table, row, i), 0.0))


@Kernel
def reshard(
    core: Core, rows: int, source: Local, width: int, start: int, target: Local, size: int, along_y: int, blocks: Blocks
) -> None:
    x = block_in_turn(source, blocks.turn, blocks.sources, rows * width)
    y = block_in_turn(target, blocks.turn, blocks.targets, rows * size)
    if not blocks.accumulate:
        fill_zeros(y, rows * size)
    for lane in range(LANES):
        held, wanted = (core.row, core.column + lane) if along_y else (core.column + lane, core.row)
        shift = start + held * width - wanted * size
        for i in range(max(shift, 0), min(shift + width, size)):
            for t in range(rows):
                value = select(equal(lane_numbers(), lane), load(x, t * width + i - shift), 0.0)
                store(y, t * size + i, load(y, t * size + i) + value)
