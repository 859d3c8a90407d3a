"""Kernels that pass over a buffer once: sums, norms and activations."""

import math
from typing import NamedTuple

from waferscale.wafer.kernels.compiler import Kernel, Known, helper
from waferscale.wafer.kernels.maths import normal_cdf, sqrt, tanh, times_sigmoid
from waferscale.wafer.kernels.simd import at_least, at_most, fma, pair_of, splat
from waferscale.wafer.kernels.vectors import Vec
from waferscale.wafer.kernels.views import Local, View, at, load, prefetch_at, present, store

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu")
_SILU, _GELU, _GELU_TANH, _RELU, _RELU2, _CLAMPED_SWIGLU = range(len(ACTIVATIONS))
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh u) / 2 is sigmoid(2u)
_AHEAD = 64
"""Elements to fetch ahead, in the kernels that are the first to touch a panel's buffer for a long while."""


@helper
def fill_zeros(target: View, elements: int) -> None:
    for i in range(0, elements - 1, 2):
        store(target, i, pair_of(0.0, 0.0))
    if elements & 1:
        store(target, elements - 1, 0.0)


@Kernel
def clear(target: Local, elements: int) -> None:
    fill_zeros(target, elements)


@Kernel
def convert(source: Local, target: Local, elements: int) -> None:
    for i in range(elements):
        store(target, i, load(source, i))


@Kernel
def add(rows: int, source: Local, target: Local, width: int) -> None:
    for i in range(rows * width):
        prefetch_at(source, i + _AHEAD)
        prefetch_at(target, i + _AHEAD)
        store(target, i, load(target, i) + load(source, i))


@Kernel
def scale(rows: int, buffer: Local, width: int, factor: float, capped: Known, cap: float) -> None:
    for i in range(rows * width):
        value = load(buffer, i) * factor
        store(buffer, i, tanh(value / cap) * cap if capped else value)


@Kernel
def multiply_by(
    rows: int, buffer: Local, width: int, length: int, factors: Local, start: int, row: int, step: int, sigmoid: Known
) -> None:
    for t in range(rows):
        for i in range(length):
            value, factor = load(buffer, t * width + i), load(factors, start + t * row + i * step)
            store(buffer, t * width + i, times_sigmoid(value, factor) if sigmoid else value * factor)


@Kernel
def moments(rows: int, source: Local, width: int, target: Local, segments: int, length: int, centred: Known) -> None:
    for t in range(rows):
        for segment in range(segments):
            x = at(source, t * width + segment * length)
            squares = total = splat(0.0)
            for i in range(length):
                value = load(x, i)
                squares = fma(value, value, squares)
                total += value
            place = (t * segments + segment) * (1 + centred)
            store(target, place, squares)
            if centred:
                store(target, place + 1, total)


@Kernel
def normalise(
    rows: int,
    source: Local,
    width: int,
    sums: Local,
    segments: int,
    length: int,
    centred: Known,
    gain: Local,
    bias: Local,
    target: Local,
    count: int,
    eps: float,
    split: int,
    gain_offset: float,
    weighted: int,
) -> None:
    each = splat(1.0) / count
    for t in range(rows):
        x, y = at(source, t * width), at(target, t * width)
        for segment in range(segments):
            place = (t * segments + segment) * (1 + centred)
            mean = load(sums, place + 1) * each if centred else splat(0.0)
            factor = splat(1.0) / sqrt(at_least(load(sums, place) * each - mean * mean, 0.0) + eps)
            first_gain = length if segment >= split else 0
            for i in range(length):
                prefetch_at(y, segment * length + i + _AHEAD)
                value = (load(x, segment * length + i) - mean) * factor
                if segment < weighted:
                    value = value * (load(gain, first_gain + i) + gain_offset)
                store(y, segment * length + i, value + load(bias, first_gain + i) if present(bias) else value)
        for i in range(segments * length, width):
            store(y, i, load(x, i))


class QueriesAndKeys(NamedTuple):
    queries: int
    keys: int


@Kernel
def normalise_across_heads(
    rows: int,
    buffer: Local,
    width: int,
    squares: Local,
    gain: Local,
    lengths: QueriesAndKeys,
    counts: QueriesAndKeys,
    terms: QueriesAndKeys,
    eps: float,
    gain_offset: float,
) -> None:
    for t in range(rows):
        for part in range(2):
            total = splat(0.0)
            for term in range(terms[part]):
                total += load(squares, t * (terms.queries + terms.keys) + part * terms.queries + term)
            factor = splat(1.0) / sqrt(total / counts[part] + eps)
            for i in range(part * lengths.queries, part * lengths.queries + lengths[part]):
                store(buffer, t * width + i, load(buffer, t * width + i) * factor * (load(gain, i) + gain_offset))


@helper
def _activation(function: int, x: Vec) -> Vec:
    if function == _SILU:
        return times_sigmoid(x, x)
    if function == _GELU:
        return x * normal_cdf(x)
    if function == _GELU_TANH:
        return times_sigmoid(x, x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE))
    positive = at_least(x, 0.0)
    return positive if function == _RELU else positive * positive


@Kernel
def activate(rows: int, buffer: Local, length: int, gated: Known, function: Known, alpha: float, limit: float) -> None:
    for t in range(rows):
        up = at(buffer, t * length * (1 + gated))
        gate = at(up, length * gated)
        for i in range(length):
            if function == _CLAMPED_SWIGLU:
                g = at_most(load(gate, i), limit)
                value = times_sigmoid(g, g * alpha) * (at_most(at_least(load(up, i), -limit), limit) + 1.0)
            else:
                value = _activation(function, load(gate, i))
                if gated:
                    value = value * load(up, i)
            store(up, i, value)
