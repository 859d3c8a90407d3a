"""The causal convolution and the state update of Gated DeltaNet and Mamba-2.

Both keep state for each channel of each sequence. Numbered sequence by sequence, these go round a column's rows.
"""

import math

from waferscale.wafer.kernels.attention import Tokens
from waferscale.wafer.kernels.compiler import Core, Kernel, Known, helper
from waferscale.wafer.kernels.maths import exp, log, sqrt, times_sigmoid
from waferscale.wafer.kernels.runs import Slices, floor, run_of
from waferscale.wafer.kernels.simd import at_least, equal, fma, select, splat
from waferscale.wafer.kernels.vectors import Vec
from waferscale.wafer.kernels.views import Local, View, at, load, store, word

_UNIT_EPS = 1e-6
"""It is added to a query's or a key's sum of squares before that is scaled to one."""


@helper
def _owned(core: Core, stage_rows: int, sequence: int, channels: int) -> tuple[int, int]:
    """The first of a sequence's channels whose state this row holds, and its slot. Every `stage_rows`-th follows."""
    channel = (core.row - sequence * channels) % stage_rows
    return channel, (sequence * channels + channel) // stage_rows


@helper
def _of_head(values: View, head: Vec, heads: int) -> Vec:
    found = splat(0.0)
    for each in range(heads):
        found = select(equal(head, each), load(values, each), found)
    return found


@helper
def _dot(a: View, b: View, length: int) -> Vec:
    even = odd = splat(0.0)
    for i in range(0, length - 1, 2):
        even, odd = fma(load(a, i), load(b, i), even), fma(load(a, i + 1), load(b, i + 1), odd)
    return fma(load(a, length - 1), load(b, length - 1), even + odd) if length % 2 else even + odd


@Kernel
def convolve(
    core: Core,
    tokens: Tokens,
    stage_rows: int,
    buffer: Local,
    width: int,
    weights: Local,
    bias: Local,
    channels: int,
    taps: int,
    state: Local,
) -> None:
    for t in range(tokens.total):
        x, position = at(buffer, t * width), word(tokens.positions, t)
        owned, slot = _owned(core, stage_rows, word(tokens.sequences, t), channels)
        for channel in range(width if core.row else channels):
            value = splat(0.0)
            if channel == owned < channels:
                latest, value = at(state, slot * taps), load(bias, channel)
                store(latest, position % taps, load(x, channel))
                for age in range(min(taps, position + 1)):
                    weight = load(weights, (channel + 1) * taps - 1 - age)
                    value = fma(weight, load(latest, (position - age) % taps), value)
                value, owned, slot = times_sigmoid(value, value), owned + stage_rows, slot + 1
            store(x, channel, value)


@Kernel
def scan(
    core: Core,
    tokens: Tokens,
    stage_rows: int,
    source: Local,
    width: int,
    span: Slices,
    shared: Local,
    size: int,
    heads: int,
    key_dim: int,
    constants: Local,
    state: Local,
    target: Local,
    delta_rule: Known,
) -> None:
    channels, all_heads = span.groups * span.length, span.groups * heads
    first = run_of(core, span.cores)[1] * span.length
    for t in range(tokens.total):
        x, y, common = at(source, t * width), at(target, 2 * t * channels), at(shared, t * size)
        for i in range(channels):
            store(y, i, 0.0)
            store(y, channels + i, splat(0.0) if core.row else load(x, width - channels + i))
        owned, slot = _owned(core, stage_rows, word(tokens.sequences, t), channels)
        for channel in range(owned, channels, stage_rows):
            group, feature = divmod(channel, span.length)
            head = floor((first + feature + 0.5) / (span.features // heads))
            query, key = at(common, group * key_dim), at(common, (span.groups + group) * key_dim)
            scalars, own = at(common, 2 * span.groups * key_dim + group * heads), at(constants, group * heads)
            step = _of_head(scalars, head, heads) + _of_head(own, head, heads)
            step = at_least(step, 0.0) + log(exp(-abs(step)) + 1.0)
            decay = exp(-exp(_of_head(at(own, all_heads), head, heads)) * step)
            memory, value = at(state, slot * key_dim), load(x, span.offset + channel)
            for i in range(0 if word(tokens.positions, t) else key_dim):
                store(memory, i, 0.0)
            if delta_rule:
                unit = splat(1.0) / sqrt(_dot(key, key, key_dim) + _UNIT_EPS)
                error = value - _dot(memory, key, key_dim) * decay * unit
                written = times_sigmoid(error * unit, _of_head(at(scalars, all_heads), head, heads))
            else:
                written = value * step
            read = splat(0.0)
            for i in range(key_dim):
                element = fma(load(key, i), written, load(memory, i) * decay)
                store(memory, i, element)
                read = fma(element, load(query, i), read)
            if delta_rule:
                store(y, channel, read / (sqrt(_dot(query, query, key_dim) + _UNIT_EPS) * math.sqrt(key_dim)))
            else:
                store(y, channel, fma(_of_head(at(own, 2 * all_heads), head, heads), value, read))
            slot += 1
