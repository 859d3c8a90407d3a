"""The inner loops of every matmul: a core's tile times some tokens, in blocks whose sums stay in registers.

Tiles are small and of any shape, so each size of block has a loop of its own. The functions here emit them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numba.core import cgutils

from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.arithmetic.prefetcher import Prefetcher
from waferscale.wafer.kernels.arithmetic.scaling import Matrix, Scale, Weights, has_one_run, runs_of_inputs
from waferscale.wafer.kernels.dsl.intrinsics import primitive
from waferscale.wafer.kernels.dsl.loops import blocks, choose, known, loop, plus
from waferscale.wafer.kernels.dsl.simd import first_of, fma, pair_of, second_of
from waferscale.wafer.kernels.dsl.vectors import I1, I64, Vec, builder, has_feature, in_pairs, shuffle
from waferscale.wafer.kernels.dsl.views import ABSENT, View, at, load, load_pair, store, word

SOURCE, TARGET, GATE = range(3)
"""A gathered token is a table of the elements at which these three begin."""
_EVEN = [*range(LANES), *range(2 * LANES, 3 * LANES)]
_REGISTERS = 30
"""AVX-512 has so many for weights and sums."""
_ODD = [place + LANES for place in _EVEN]


@dataclass(frozen=True)
class _Matmul:
    source: View
    source_step: int
    weights: View
    matrix: Matrix
    gate: Vec
    target: View
    target_step: int
    accumulate: bool
    scaling: tuple[Weights, Any, Any] | None = None
    """The tile that `weights` are part of, with their expert and their first output."""
    gathered: tuple[Any, View] | None = None
    """The address of a list of gathered tokens, and their gates, which may be absent."""

    def source_of(self, token: Any) -> View:
        return at(self.source, self._picked(token, SOURCE) if self.gathered else plus(0, token, self.source_step))

    def target_of(self, token: Any) -> View:
        return at(self.target, self._picked(token, TARGET) if self.gathered else plus(0, token, self.target_step))

    def gate_of(self, token: Any) -> Vec:
        if self.gathered and self.gathered[1].dtype != ABSENT:
            return load(self.gathered[1], self._picked(token, GATE))
        return self.gate

    def _picked(self, token: Any, which: int) -> Any:
        assert self.gathered
        return word(word(self.gathered[0], token), I64(which))


def _token_blocks() -> tuple[int, ...]:
    """A block has sums for four outputs of each token. Those of four tokens need the registers of AVX-512."""
    return (4, 2, 1) if has_feature("avx512f") else (1,)


def _input_groups(p: _Matmul, outputs: list[Any]) -> Iterator[tuple[Any, Any, list[Scale]]]:
    if p.scaling:
        weights, expert, first = p.scaling
        return runs_of_inputs(weights, expert, [plus(first, output) for output in outputs])
    return iter([(I64(0), p.matrix.inputs, [Scale(Vec.of(1.0), Vec.of(0.0))] * len(outputs))])


class Sums:
    """A block's sums, by output and token, which stay in registers."""

    def __init__(self, outputs: int, tokens: int) -> None:
        zero = Vec.of(0.0).value
        self._sums = [[cgutils.alloca_once_value(builder.get(), zero) for _ in range(tokens)] for _ in range(outputs)]

    def add(self, weights: Sequence[Vec], values: Sequence[Vec]) -> None:
        emit = builder.get()
        for weight, own in zip(weights, self._sums, strict=True):
            for value, total in zip(values, own, strict=True):
                emit.store(fma(weight, value, Vec(emit.load(total))).value, total)

    def of_token(self, token: int) -> list[Vec]:
        return [Vec(builder.get().load(own[token])) for own in self._sums]


def _write(p: _Matmul, tokens: list[Any], first: Any, results: list[list[Vec]]) -> None:
    """Store each token's results from output `first` on. All but the last of them are pairs."""
    targets, wide = [at(p.target_of(token), first) for token in tokens], results[0][0].value.type.count > LANES
    gates = [pair_of(gate, gate) if wide else gate for gate in map(p.gate_of, tokens)]
    with builder.get().if_else(p.accumulate) as branches, in_pairs(wide):
        for branch, adding in zip(branches, (True, False), strict=True):
            with branch:
                for target, gate, own in zip(targets, gates, results, strict=True):
                    for n, result in enumerate(own):
                        store(
                            target, I64(2 * n), fma(gate, result, load(target, I64(2 * n))) if adding else gate * result
                        )


def _add_halves(sums: list[Vec]) -> list[Vec]:
    """Add each output's even inputs to its odd ones, and pair the outputs up."""
    if len(sums) == 1:
        return [first_of(sums[0]) + second_of(sums[0])]
    both = [(a.value, b.value) for a, b in zip(sums[::2], sums[1::2], strict=True)]
    return [Vec(shuffle(a, b, _EVEN)) + Vec(shuffle(a, b, _ODD)) for a, b in both]


def _two_inputs(views: Sequence[View], i: Any, odd: bool) -> list[Vec]:
    """Load input i and the next from each view, or for the last of an odd number, input i and a zero."""
    return [pair_of(load(view, i), 0.0) if odd else load_pair(view, i) for view in views]


def _input_pairs(start: Any, stop: Any) -> Iterator[tuple[Any, bool]]:
    emit, last = builder.get(), plus(stop, -1)
    with loop(start, last, 2) as i:
        yield i, False
    with emit.if_then(emit.trunc(emit.sub(stop, start), I1)):
        yield last, True


def _unrolled_inputs(p: _Matmul) -> int | None:
    return known(p.matrix.inputs) if not p.scaling or has_one_run(p.scaling[0]) else None


def _sweep(p: _Matmul, tokens: list[Any], fetcher: Prefetcher) -> None:
    """Multiply the whole tile by a block of tokens.

    Each sum takes its even inputs in order, and its odd ones, so the shape of a block changes no result. If the inputs
    are few and known, they stay in registers, and there is no loop over them.
    """
    sources = list(map(p.source_of, tokens))
    inputs = _unrolled_inputs(p)
    unrolled = [(I64(i), i + 1 == inputs) for i in range(0, inputs or 0, 2)]
    held = [_two_inputs(sources, *each) for each in unrolled]
    for outputs in blocks(p.matrix.outputs, (2, 1) if unrolled else (4, 2, 1)):
        rows = [at(p.weights, plus(0, output, p.matrix.output_step)) for output in outputs]
        with in_pairs():
            sums = Sums(len(outputs), len(tokens))
        for start, stop, scales in _input_groups(p, outputs):
            twice = [Scale(*(pair_of(each, each) for each in scale)) for scale in scales]
            fetcher.use(len(rows) * (inputs or 0))
            for number, (i, odd) in enumerate(unrolled or _input_pairs(start, stop)):
                fetcher.use(0 if unrolled else len(rows) * (1 if odd else 2))
                weights, values = _two_inputs(rows, i, odd), held[number] if unrolled else _two_inputs(sources, i, odd)
                with in_pairs():
                    sums.add([(code - by.zero) * by.times for code, by in zip(weights, twice, strict=True)], values)
        _write(p, tokens, outputs[0], [_add_halves(sums.of_token(token)) for token in range(len(tokens))])


def _hold_weights(p: _Matmul, inputs: int, rows: Any, fetcher: Prefetcher) -> None:
    """Multiply a tile of few inputs by many tokens, with the same bits as `_sweep`.

    Some outputs' weights stay in registers while all the tokens pass. A pair holds two outputs, so it needs no shuffle.
    """
    most = min(_REGISTERS // (inputs + 2), 4)
    for outputs in blocks(p.matrix.outputs, (*range(2 * most, 0, -2), 1)):
        wide, lines = len(outputs) > 1, [at(p.weights, plus(0, output, p.matrix.output_step)) for output in outputs]
        for _, _, scales in _input_groups(p, outputs):
            fetcher.use(len(outputs) * inputs)
            held = []
            for i in range(inputs):
                own = [load_pair(line, I64(i & -2)) if i | 1 < inputs else load(line, I64(i)) for line in lines]
                own = [second_of(each) if i & 1 else first_of(each) for each in own]
                held.append(_paired([(code - by.zero) * by.times for code, by in zip(own, scales, strict=True)]))
            with loop(I64(0), rows) as token:
                source = p.source_of(token)
                values = [pair_of(x, x) if wide else x for x in (load(source, I64(i)) for i in range(inputs))]
                with in_pairs(wide):
                    sums = [[Vec.of(0.0)] * len(held[0]) for _ in range(2)]
                    for i, (weights, value) in enumerate(zip(held, values, strict=True)):
                        sums[i % 2] = [fma(w, value, total) for w, total in zip(weights, sums[i % 2], strict=True)]
                    results = [even + odd for even, odd in zip(*sums, strict=True)]
                _write(p, [token], outputs[0], [results])


def _paired(values: list[Vec]) -> list[Vec]:
    return values if len(values) == 1 else [pair_of(a, b) for a, b in zip(values[::2], values[1::2], strict=True)]


def _multiply(p: _Matmul, rows: Any) -> None:
    emit, matrix, inputs = builder.get(), p.matrix, _unrolled_inputs(p)
    dense = emit.icmp_signed("==", matrix.output_step, matrix.inputs)
    sequential = known(rows) == 1 and inputs is not None
    if inputs and known(rows) != 1 and has_feature("avx512f"):
        _hold_weights(p, inputs, rows, Prefetcher(p.weights, matrix.outputs, matrix.inputs, dense, I64(1), False))
        return
    together = _token_blocks()[0]
    sweeps = emit.udiv(plus(together - 1, choose(rows, ">", I64(1))), I64(together))
    fetcher = Prefetcher(p.weights, matrix.outputs, matrix.inputs, dense, sweeps, sequential)
    for tokens in blocks(rows, _token_blocks()):
        _sweep(p, tokens, fetcher)


@primitive
def multiply(
    source: View,
    source_step: int,
    weights: View,
    matrix: Matrix,
    gate: Vec | float,
    target: View,
    target_step: int,
    rows: int,
    accumulate: bool,
) -> None:
    """target[t] = `gate` x (weights @ source[t]), for a matrix with no scales whose `input_step` is one."""
    _multiply(_Matmul(source, source_step, weights, matrix, Vec.of(gate), target, target_step, accumulate), rows)


@primitive
def multiply_tile(
    source: View,
    source_step: int,
    weights: Weights,
    first: int,
    outputs: int,
    target: View,
    target_step: int,
    rows: int,
    accumulate: bool,
) -> None:
    """As `multiply` with no gate, for so many `outputs` of a tile from the `first` on."""
    values = at(weights.values, plus(0, first, weights.matrix.inputs))
    matrix, scaling = weights.matrix._replace(outputs=outputs), (weights, I64(0), first)
    _multiply(_Matmul(source, source_step, values, matrix, Vec.of(1.0), target, target_step, accumulate, scaling), rows)


@primitive
def multiply_gathered(
    source: View, weights: Weights, expert: int, gates: View, target: View, picks: int, count: int, most: int, add: bool
) -> None:
    """Multiply one expert's tile by the `count` tokens that `picks` lists, which are of a pass of `most` tokens."""
    values = at(weights.values, plus(0, plus(0, expert, weights.matrix.outputs), weights.matrix.inputs))
    p = _Matmul(source, 0, values, weights.matrix, Vec.of(1.0), target, 0, add, (weights, expert, I64(0)))
    if known(most) != 1:
        _multiply(replace(p, gathered=(picks, gates)), count)
        return
    with loop(I64(0), count) as number:
        _multiply(replace(p, gathered=(plus(picks, number, 8), gates)), I64(1))


@primitive
def multiply_transposed(
    source: View,
    source_step: int,
    weights: View,
    matrix: Matrix,
    gate: Vec | float,
    target: View,
    target_step: int,
    rows: int,
    accumulate: bool,
) -> None:
    """As `multiply`, for a matrix whose `output_step` is one. Each sum takes its inputs in order."""
    p = _Matmul(source, source_step, weights, matrix, Vec.of(gate), target, target_step, accumulate)
    for tokens in blocks(rows, _token_blocks()):
        for outputs in blocks(matrix.outputs, (8, 4, 2, 1)):
            sources, wide = [at(source, plus(0, token, source_step)) for token in tokens], len(outputs) > 1
            with in_pairs(wide):
                sums = Sums(len(outputs[::2]), len(tokens))
            with loop(I64(0), matrix.inputs) as i:
                values = [pair_of(x, x) if wide else x for x in (load(x, i) for x in sources)]
                with in_pairs(wide):
                    sums.add([load(weights, plus(output, i, matrix.input_step)) for output in outputs[::2]], values)
            _write(p, tokens, outputs[0], [sums.of_token(token) for token in range(len(tokens))])
