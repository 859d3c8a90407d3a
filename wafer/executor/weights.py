"""A tile as the matmul kernels take it, with the tables by which a core finds its way among a checkpoint's scales."""

from functools import lru_cache

import numpy as np

from waferscale.wafer.executor.assembler import Argument, Assembler
from waferscale.wafer.executor.words import matrix_of
from waferscale.wafer.ir.memory import Ints, ScaleGrid, Sharding, Tile
from waferscale.wafer.ir.scales import Groups
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.scaling import ENTRY_WORDS, Grid
from waferscale.wafer.kernels.dsl.intrinsics import Constant


def weights_of(code: Assembler, tile: Tile) -> list[Argument]:
    """List the fields of `Weights`."""
    grid, region = Grid(Constant(0), 0, 0, 0, 0, 0, 0), code.sram.regions[tile.values.stage]
    if tile.grid:
        inputs, runs, outputs = _tables(tile.grid, tile.group, tile.inputs, region.rows, region.columns)
        sizes = tile.scales.shape[1] if tile.scales else 0, len(tile.grid.outputs)
        grid = Grid(Constant(1), code.keep(inputs), runs, code.keep(outputs), tile.grid.inputs.axis == "y", *sizes)
    return [tile.values, tile.scales, tile.zeros, tile.factors, matrix_of(tile), grid]


@lru_cache(maxsize=64)
def _tables(grid: ScaleGrid, group: int, width: int, rows: int, columns: int) -> tuple[Ints, int, Ints]:
    """Give the table of the inputs, the most runs of them on any core, and the table of the outputs."""

    def places(sharding: Sharding, length: int, first: int) -> Ints:
        cores = rows if sharding.axis == "y" else columns
        own = np.where(sharding.indices(cores) < 0, -1, first + Groups(sharding, length).places(cores))
        if sharding.axis == "y":
            return np.repeat(own[..., None], LANES, axis=2)
        return np.pad(own, ((0, -cores % LANES), (0, 0)), constant_values=-1).reshape(-1, LANES, own.shape[1]).mT

    window = places(grid.inputs, group, 0)[:, grid.first : grid.first + width]
    window = np.pad(window, ((0, 0), (0, width + 1 - window.shape[1]), (0, 0)), constant_values=-1)
    changes = np.pad((window[:, 1:width] != window[:, : width - 1]).any(axis=2), ((0, 0), (0, 2)), constant_values=True)
    ends = np.minimum.accumulate(np.where(changes, np.arange(1, width + 2), width)[:, ::-1], axis=1)[:, ::-1]
    parts, first = [], 0
    for number, (sharding, block) in enumerate(grid.outputs):
        parts.append(_entries(number, places(sharding, block, first)))
        first += Groups(sharding, block).size
    return _entries(np.minimum(ends, width), window), int(changes.sum(axis=1).max()) - 1, np.hstack(parts)


def _entries(label: Ints | int, places: Ints) -> Ints:
    """Lay out the `_Entry` of each [line, index], whose `places` are by lane and -1 for padding."""
    entries, last = np.zeros((*places.shape[:2], ENTRY_WORDS), np.int64), places.max(axis=2)
    first = np.where(places < 0, last[..., None], places).min(axis=2).clip(0)
    entries[..., 0], entries[..., 1], entries[..., 2] = label, first, last + 1 - first
    entries[..., -LANES // 2 :] = np.ascontiguousarray(places - first[..., None], np.float32).view(np.int64)
    return entries
