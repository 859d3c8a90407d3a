"""Streams a checkpoint into the cores' SRAM, one tensor at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from waferscale.common.errors import InputError
from waferscale.wafer.executor.assembler import Assembler
from waferscale.wafer.executor.sram import HostSram
from waferscale.wafer.executor.words import ViewWords, matrix_of
from waferscale.wafer.ir.memory import Even, Ints, Load, Replicated, Sharding, Tile
from waferscale.wafer.ir.program import Program, Region
from waferscale.wafer.ir.scales import Groups
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.matmul import Filled
from waferscale.wafer.kernels.dsl.formats import LARGEST
from waferscale.wafer.kernels.dsl.views import DTYPES
from waferscale.wafer.kernels.host.loading import Picks, fill

Tensor: TypeAlias = NDArray[Any]
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8", "float8_e4m3fn": "fp8"}
_FP16_OVERFLOWS_FROM = 65520.0


@dataclass(frozen=True)
class _Piece:
    """What one tensor gives to a tile: the outputs from `first` on, counted through all experts."""

    name: str
    load: Load
    rows: Sharding
    first: int
    size_bytes: int
    field: str | None = None
    """This is the array of a quantised tensor that it takes."""


def _arrays(load: Load) -> Iterator[tuple[str | None, Load]]:
    """A tile that keeps a tensor's own quantisation is filled from several arrays, each as a plain tile would be."""
    tile = load.tile
    if not tile.grid:
        yield None, load
        return
    yield "codes", replace(load, tile=Tile(tile.values))
    names, outputs = [name for name, _ in load.parts], tile.grid.outputs
    blocks = tuple((name, Groups(*each)) for name, each in zip(names, outputs, strict=True))
    for field, buffer in (("scales", tile.scales), ("zeros", tile.zeros)):
        if buffer:
            yield field, replace(load, tile=Tile(buffer), parts=blocks, inputs=Groups(tile.grid.inputs, tile.group))
    if tile.factors:
        parts = tuple((name, Replicated("x", 1)) for name in names)
        yield "factor", replace(load, tile=Tile(tile.factors), parts=parts, inputs=None)


def _pieces(program: Program) -> Iterator[_Piece]:
    for field, load in (each for whole in program.loads if not whole.across for each in _arrays(whole)):
        tile, experts = load.tile, load.experts or [None]
        if sum(sharding.size for _, sharding in load.parts) > tile.outputs or len(experts) > tile.values.shape[0]:
            raise ValueError(f"{tile.values.name} is too small for its parts")
        if tile.inputs != (load.inputs.size if load.inputs else 1):
            raise ValueError(f"{tile.values.name} is not as wide as its sharding")
        row_bits = program.stages[tile.values.stage].region.cores * tile.inputs * tile.values.bits
        for place, expert in enumerate(experts):
            first = place * tile.outputs
            for name, sharding in load.parts:
                yield _Piece(
                    name if expert is None else name.format(expert),
                    load,
                    sharding,
                    first,
                    sharding.size * row_bits // 8,
                    field,
                )
                first += sharding.size


@lru_cache(maxsize=256)
def _reach(sharding: Sharding, rows: int, columns: int) -> int:
    """Count a line's cores up to the last that holds any index."""
    holding = (sharding.indices(rows if sharding.axis == "y" else columns) >= 0).any(axis=1)
    return int(np.flatnonzero(holding).max(initial=-1)) + 1


def filled(load: Load | None, region: Region) -> Filled:
    """Find the cores whose tile is not all padding. A tile that nothing loads may hold anything."""
    if load is None or load.inputs is None:
        return Filled(region.rows, region.columns)
    shardings: list[Any] = [load.inputs, *(sharding for _, sharding in load.parts)]
    inputs, *outputs = (_reach(sharding, region.rows, region.columns) for sharding in shardings)
    return Filled(inputs, max(outputs)) if load.inputs.axis == "y" else Filled(max(outputs), inputs)


def load_bytes(program: Program) -> int:
    return sum(piece.size_bytes for piece in _pieces(program))


def load(sram: HostSram, read: Callable[[str], Tensor], read_quantised: Callable[[str], Any] | None) -> Iterator[int]:
    users: dict[tuple[str, tuple[float, ...] | None, bool], list[_Piece]] = defaultdict(list)
    for piece in _pieces(sram.program):
        users[piece.name, piece.load.constant, bool(piece.field)].append(piece)
    for (name, constant, quantised), pieces in users.items():
        if quantised:
            assert read_quantised
            arrays = read_quantised(name)._asdict()
        else:
            arrays = {None: read(name) if constant is None else np.array(constant, np.float32)}
        for piece in pieces:
            arrays[piece.field] = _matrix(name, np.asarray(arrays[piece.field]), bool(piece.field))
            _fill(sram, piece, arrays[piece.field])
            yield piece.size_bytes
        del arrays  # before the next is read
    for each in sram.program.loads:
        if each.across:
            _load_bias(sram, each, read)


def _matrix(name: str, tensor: Tensor, quantised: bool) -> Tensor:
    if tensor.dtype.name not in _DTYPES or not tensor.dtype.isnative:
        tensor = tensor.astype(np.float32)
    if tensor.ndim not in (0 if quantised else 1, 1, 2) or not tensor.size:
        raise InputError(f"tensor {name} has the shape {tensor.shape}, but the config needs a vector or a matrix")
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, 1)


def _load_bias(sram: HostSram, load: Load, read: Callable[[str], Tensor]) -> None:
    """Gather the biases of each line of cores into a row, and load those rows as a matrix."""
    region, axis, rows = sram.regions[load.tile.values.stage], load.parts[0][1].axis, []
    lines = region.columns if axis == "x" else region.rows
    for expert, (name, sharding) in product(load.experts or [0], load.parts):
        vector, indices = np.asarray(read(name.format(expert)), np.float32), sharding.indices(lines)
        if vector.ndim != 1 or len(vector) <= indices.max():
            raise InputError(f"tensor {name.format(expert)} has the shape {vector.shape}, which is not the config's")
        rows.append(np.where(indices < 0, np.float32(0), vector[indices]))
    piece = _Piece(name.replace(".{}", ""), replace(load, inputs=load.across), Even(axis, 0, lines, 1), 0, 0)
    _fill(sram, piece, np.hstack(rows))


def _indices(sharding: Sharding, cores: int) -> tuple[Ints, int]:
    """Give a sharding as the table of `Picks`, and the size that the tensor's dimension must have."""
    indices = sharding.indices(cores)
    if sharding.axis == "y":
        table = np.repeat(indices[:, :, None], LANES, axis=2)
    else:
        padded = np.pad(indices, ((0, -cores % LANES), (0, 0)), constant_values=-1)
        table = padded.reshape(-1, LANES, sharding.size).transpose(0, 2, 1)
    return np.ascontiguousarray(table), int(indices.max()) + 1


def _fill(sram: HostSram, piece: _Piece, tensor: Tensor) -> None:
    tile, code = piece.load.tile, Assembler(sram)
    region, dtype = sram.regions[tile.values.stage], tile.values.dtype
    picks = []
    for sharding, size, stride in zip((piece.rows, piece.load.inputs), tensor.shape, tensor.strides, strict=True):
        along_y = sharding is None or sharding.axis == "y"
        table, needed = np.zeros((region.rows, 1, LANES), np.int64), 1
        if sharding is not None:
            table, needed = _indices(sharding, region.rows if along_y else region.columns)
        if size < needed:
            raise InputError(f"tensor {piece.name} has the shape {tensor.shape}, which is smaller than the config says")
        picks.append(Picks(code.keep(table), along_y, stride))
    refused = np.zeros(1, np.int64)
    source = ViewWords(tensor.ctypes.data, 0, 0, 0, DTYPES.index(_DTYPES[tensor.dtype.name]))
    target = tile.values, tile.scales, matrix_of(tile)._replace(outputs=piece.rows.size), piece.first
    bounds = LARGEST.get(dtype, 1.0), _FP16_OVERFLOWS_FROM if dtype == "fp16" else math.inf, refused.ctypes.data
    code.on_cores(tile.values.stage, fill, 8 * piece.rows.size * tile.inputs, source, *picks, *target, *bounds)
    code.run()
    if not piece.load.finite:
        return
    if refused[0] and all(np.isfinite(row).all() for row in tensor):
        raise InputError(f"tensor {piece.name} has values too large for fp16; use --dtype bf16")
    if refused[0]:
        raise InputError(f"tensor {piece.name} holds NaN or infinite values; the checkpoint is damaged")
