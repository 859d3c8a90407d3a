"""The inner loops of every matmul: a core's tile times some tokens, in blocks whose sums stay in registers.

Tiles are small and of any shape, so each size of block has a loop of its own. The functions here emit them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from numba.core import cgutils

from waferscale.wafer.kernels.simd import I64, Vec, builder, fma, primitive
from waferscale.wafer.kernels.views import ABSENT, View, at, load, prefetch, prefetch_below, store

_OUTPUTS, _TOKENS = 4, 3  # with three inputs and a weight, the 16 registers of AVX2
_LEAST_AHEAD = 128
"""Elements between the weights in use and those that are being fetched."""


class Matrix(NamedTuple):
    """Element (o, i) is at o x `output_step` + i x `input_step`. An output has `groups` scales of `group` inputs."""

    outputs: int
    inputs: int
    output_step: int
    input_step: int
    groups: int
    group: int


@dataclass(frozen=True)
class _Matmul:
    source: View
    source_step: int
    weights: View
    scales: View
    matrix: Matrix
    gate: Vec
    target: View
    target_step: int
    accumulate: bool
    ahead: Any
    """A variable: the address to fetch next. It gains `pace` bytes for each input of a block."""
    pace: int


def _plus(start: Any, count: Any, size: Any = 1) -> Any:
    start, count, size = (I64(n) if isinstance(n, int) else n for n in (start, count, size))
    return builder.get().add(start, builder.get().mul(count, size))


def _choose(a: Any, how: str, b: Any) -> Any:
    return builder.get().select(builder.get().icmp_signed(how, a, b), a, b)


@contextmanager
def _loop(start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    with cgutils.for_range_slice(builder.get(), start, stop, I64(step)) as (index, _):
        yield index


def _blocks(total: Any, most: int) -> Iterator[tuple[Any, int]]:
    """The caller's loop body is emitted for whole blocks, and then for each size that the last one can have."""
    emit = builder.get()
    rest = emit.urem(total, I64(most))
    whole = emit.sub(total, rest)
    with _loop(I64(0), whole, most) as first:
        yield first, most
    for size in range(1, most):
        with emit.if_then(emit.icmp_signed("==", rest, I64(size))):
            yield whole, size


def _inputs(p: _Matmul, outputs: list[Any]) -> Iterator[tuple[Any, list[Vec]]]:
    """A loop over the inputs, with each output's scale."""
    if p.scales.dtype == ABSENT:
        with _loop(I64(0), p.matrix.inputs) as i:
            yield i, [Vec.of(1.0)] * len(outputs)
        return
    with _loop(I64(0), p.matrix.groups) as group:
        scales = [load(p.scales, _plus(group, output, p.matrix.groups)) for output in outputs]
        start = _plus(0, group, p.matrix.group)
        with _loop(start, _choose(_plus(start, p.matrix.group), "<", p.matrix.inputs)) as i:
            yield i, scales


def _block(p: _Matmul, tokens: list[Any], outputs: list[Any]) -> None:
    """Each sum takes the inputs in order, so the size of the block changes no result."""
    emit = builder.get()
    sources = [at(p.source, _plus(0, token, p.source_step)) for token in tokens]
    rows = [at(p.weights, _plus(0, output, p.matrix.output_step)) for output in outputs]
    sums = [[cgutils.alloca_once_value(emit, Vec.of(0.0).value) for _ in tokens] for _ in outputs]
    for i, scales in _inputs(p, outputs):
        prefetch(emit.load(p.ahead))
        emit.store(_plus(emit.load(p.ahead), p.pace), p.ahead)
        values = [load(source, i) for source in sources]
        for row, scale, own in zip(rows, scales, sums, strict=True):
            weight = load(row, _plus(0, i, p.matrix.input_step)) * scale
            for value, total in zip(values, own, strict=True):
                emit.store(fma(weight, value, Vec(emit.load(total))).value, total)
    starts = [at(at(p.target, _plus(0, token, p.target_step)), outputs[0]) for token in tokens]
    places = list(product(starts, map(I64, range(len(outputs)))))
    for start, n in product(starts, range(0, len(outputs), 2)):
        prefetch_below(start, I64(n), I64(1))
    results = [Vec(emit.load(own[t])) for t, own in product(range(len(tokens)), sums)]
    with emit.if_else(p.accumulate) as (adding, replacing):
        with adding:
            for (start, n), result in zip(places, results, strict=True):
                store(start, n, fma(p.gate, result, load(start, n)))
        with replacing:
            for (start, n), result in zip(places, results, strict=True):
                store(start, n, p.gate * result)


@primitive
def multiply(
    source: View,
    source_step: int,
    weights: View,
    scales: View,
    matrix: Matrix,
    gate: Vec | float,
    target: View,
    target_step: int,
    rows: int,
    accumulate: bool,
) -> None:
    """target[t] = `gate` x (weights @ source[t])."""
    emit = builder.get()
    # One sweep of the tile fetches the rows that come next. Several sweeps share out the fetching of the next tile.
    sweeps = emit.udiv(_plus(_TOKENS - 1, _choose(rows, ">", I64(1))), I64(_TOKENS))
    rows_ahead = emit.select(emit.icmp_signed(">", sweeps, I64(1)), matrix.outputs, I64(_OUTPUTS))
    ahead = at(weights, _choose(_plus(0, rows_ahead, matrix.inputs), ">", I64(_LEAST_AHEAD)))
    pace = emit.udiv(_plus(_OUTPUTS * weights.bits - 1, sweeps), sweeps)
    p = _Matmul(
        *(source, source_step, weights, scales, matrix, Vec.of(gate), target, target_step, accumulate),
        ahead=cgutils.alloca_once_value(emit, ahead.address),
        pace=pace,
    )
    for token, tokens in _blocks(rows, _TOKENS):
        for output, outputs in _blocks(matrix.outputs, _OUTPUTS):
            _block(p, [_plus(token, n) for n in range(tokens)], [_plus(output, n) for n in range(outputs)])
