"""Eight cores' values in one SIMD vector, as a type that Numba code can compute with.

The classes here emit LLVM instructions. A `primitive` is ordinary Python on them that runs while a kernel compiles, and
so is always inlined. Nothing is reassociated, and LLVM splits the vectors up on a CPU with narrower registers.

A `Pair` is two elements of the same eight cores, which fills a 512-bit register without padding any stage further.
A primitive that takes a `Vec` also takes a `Pair`, and then works on both elements.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeVar, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, lower_cast, models, register_model

from waferscale.wafer.kernels import LANES

F = TypeVar("F", bound=Callable[..., Any])

I1, I8, I32, I64, F32, F64 = *(ir.IntType(bits) for bits in (1, 8, 32, 64)), ir.FloatType(), ir.DoubleType()

builder: ContextVar[Any] = ContextVar("builder")
"""Where instructions go while a primitive runs."""
codegen: ContextVar[Any] = ContextVar("codegen")
paired: ContextVar[bool] = ContextVar("paired", default=False)


@contextmanager
def in_pairs(wanted: bool = True) -> Iterator[None]:
    """Within this context, the vectors that are emitted hold two elements of each core."""
    before = paired.set(wanted)
    try:
        yield
    finally:
        paired.reset(before)


def vector(element: Any) -> Any:
    return ir.VectorType(element, 2 * LANES if paired.get() else LANES)


def shuffle(a: Any, b: Any, picks: Iterable[int]) -> Any:
    """Pick from the values of two LLVM vectors, which are numbered in a row."""
    chosen = list(picks)
    return builder.get().shuffle_vector(a, b, ir.VectorType(I32, len(chosen))(chosen))


def broadcast(scalar: Any) -> Any:
    first = builder.get().insert_element(vector(scalar.type)(ir.Undefined), scalar, I32(0))
    return shuffle(first, first, [0] * first.type.count)


def has_feature(name: str) -> bool:
    """Say whether the CPU that is compiled for has the feature that LLVM knows by this name."""
    return f"+{name}" in codegen.get().magic_tuple()[2].split(",")


def call(name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.get().call(cgutils.get_or_insert_function(builder.get().module, kind, name), arguments)


class Traced:
    """An LLVM value, and the type that it has in Numba code."""

    numba_type: ClassVar[Any]

    def __init__(self, value: Any, numba_type: Any = None) -> None:
        self.value = value

    @classmethod
    def type_for(cls, given: Any) -> Any:
        """What an argument of the `given` type is converted to."""
        return cls.numba_type


class _Lanes(Traced):
    element: ClassVar[Any]

    @classmethod
    def of(cls, value: _Lanes | float) -> Self:
        return cls(value.value if isinstance(value, _Lanes) else vector(cls.element)(value))

    def _emit(self, instruction: str, other: Self | float) -> Self:
        return type(self)(getattr(builder.get(), instruction)(self.value, self.of(other).value))


class Mask(_Lanes):
    element = I1

    def __and__(self, other: Mask | bool) -> Mask:
        return self._emit("and_", other)

    def __or__(self, other: Mask | bool) -> Mask:
        return self._emit("or_", other)


class Vec(_Lanes):
    """One fp32 value on each of eight cores. A number stands for the same value on all of them."""

    element = F32

    def __add__(self, other: Vec | float) -> Vec:
        return self._emit("fadd", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self._emit("fsub", other)

    def __mul__(self, other: Vec | float) -> Vec:
        return self._emit("fmul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self._emit("fdiv", other)

    def __neg__(self) -> Vec:
        return Vec(builder.get().fneg(self.value))

    def __abs__(self) -> Vec:
        return self.apply("fabs")

    def __lt__(self, other: Vec | float) -> Mask:
        return self.compare("<", other)

    def __le__(self, other: Vec | float) -> Mask:
        return self.compare("<=", other)

    def __gt__(self, other: Vec | float) -> Mask:
        return self.compare(">", other)

    def __ge__(self, other: Vec | float) -> Mask:
        return self.compare(">=", other)

    def compare(self, how: str, other: Vec | float) -> Mask:
        """False where either side is NaN."""
        return Mask(builder.get().fcmp_ordered(how, self.value, Vec.of(other).value))

    def apply(self, function: str, *others: Vec | float) -> Vec:
        """One of LLVM's own functions."""
        kind = vector(F32)
        return Vec(call(f"llvm.{function}.v{kind.count}f32", kind, self.value, *(Vec.of(x).value for x in others)))

    def bits(self) -> Bits:
        return Bits(builder.get().bitcast(self.value, vector(I32)))


class Pair(Vec):
    """Two fp32 values on each of eight cores. A `Vec` stands for the same value twice."""


class Bits(_Lanes):
    """One 32-bit integer on each of eight cores; only primitives use it."""

    element = I32

    def __add__(self, other: Bits | int) -> Bits:
        return self._emit("add", other)

    def __sub__(self, other: Bits | int) -> Bits:
        return self._emit("sub", other)

    def __and__(self, other: Bits | int) -> Bits:
        return self._emit("and_", other)

    def __or__(self, other: Bits | int) -> Bits:
        return self._emit("or_", other)

    def __lshift__(self, other: Bits | int) -> Bits:
        return self._emit("shl", other)

    def __rshift__(self, other: Bits | int) -> Bits:
        return self._emit("lshr", other)

    def __lt__(self, other: Bits | int) -> Mask:
        return Mask(builder.get().icmp_signed("<", self.value, Bits.of(other).value))

    def where(self, mask: Mask, otherwise: Bits | int) -> Bits:
        return Bits(builder.get().select(mask.value, self.value, Bits.of(otherwise).value))

    def signed(self, bits: int) -> Bits:
        """The low `bits` bits as a two's complement number."""
        return (self << 32 - bits)._emit("ashr", 32 - bits)

    def number(self) -> Vec:
        return Vec(builder.get().sitofp(self.value, vector(F32)))

    def as_float(self) -> Vec:
        return Vec(builder.get().bitcast(self.value, vector(F32)))


def _numba_type(name: str, element: Any, count: int) -> Any:
    kind: Any = type(f"{name}Type", (types.Type,), {})
    register_model(kind)(lambda manager, of: models.PrimitiveModel(manager, of, ir.VectorType(element, count)))
    return kind(name)


Vec.numba_type, Mask.numba_type = _numba_type("Vec", F32, LANES), _numba_type("Mask", I1, LANES)
Pair.numba_type = _numba_type("Pair", F32, 2 * LANES)
_PAIRED = {Vec.numba_type: Pair.numba_type, Mask.numba_type: _numba_type("PairMask", I1, 2 * LANES)}
SCALARS = {int: types.int64, float: types.float32, bool: types.boolean, type(None): types.none}


def _spread_number(context: Any, into: Any, given: Any, wanted: Any, value: Any) -> Any:
    builder.set(into)
    with in_pairs(wanted == Pair.numba_type):
        return broadcast(context.cast(into, value, given, types.float32))


def _twice(context: Any, into: Any, given: Any, wanted: Any, value: Any) -> Any:
    builder.set(into)
    return shuffle(value, value, range(2 * LANES))


for _single, _double in _PAIRED.items():
    lower_cast(type(_single), type(_double))(_twice)
for _kind in (Vec, Pair):
    lower_cast(types.Number, type(_kind.numba_type))(_spread_number)


def _signature(given: Sequence[Any], result: Any, *wanted: Any) -> Any:
    """If a pair is given where a single vector is wanted, all the vectors become pairs."""
    if any(_PAIRED.get(each) == kind for each, kind in zip(wanted, given, strict=True)):
        return signature(*(_PAIRED.get(each, each) for each in (result, *wanted)))
    return signature(result, *wanted)


def register(key: Any, emit: Callable[..., Any], typer: Callable[..., Any], *pattern: Any) -> None:
    """Make `key` callable in Numba code. `typer` gives the signature, and `emit` takes and returns LLVM values."""

    def lower(context: Any, into: Any, found: Any, values: Any) -> Any:
        into.function.attributes.add("optsize")  # Loops here are short: unrolled, they take longer to run and compile.
        builder.set(into)
        codegen.set(context.codegen())
        with in_pairs(any(kind in _PAIRED.values() for kind in found.args)):
            result = emit(found, *values)
        return context.get_dummy_value() if result is None else result

    members = {"key": key, "prefer_literal": True, "generic": lambda self, arguments, keywords: typer(*arguments)}
    infer_global(key, types.Function(type("Primitive", (AbstractTemplate,), members)))
    lower_builtin(key, *pattern or [types.VarArg(types.Any)])(lower)


def _parameter_type(hint: Any, given: Any) -> Any:
    if hint is int and isinstance(given, types.IntegerLiteral):
        return given
    return SCALARS.get(hint) or (given if issubclass(hint, tuple) else hint.type_for(given))


def _traced(hint: Any, value: Any, kind: Any) -> Any:
    """A number that is known while the kernel compiles becomes an LLVM constant."""
    if hint in SCALARS:
        return I64(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else value
    if issubclass(hint, tuple):
        return hint(*map(_traced, [int] * len(kind), cgutils.unpack_tuple(builder.get(), value), kind))
    return hint(value, kind)


def primitive(function: F) -> F:
    """Make a function on traced values callable in Numba code. Its `int`s and `float`s are LLVM scalars too."""
    *parameters, result = (getattr(hint, "__args__", [hint])[0] for hint in get_type_hints(function).values())

    def typer(*given: Any) -> Any:
        wanted = [_parameter_type(hint, kind) for hint, kind in zip(parameters, given, strict=True)]
        return _signature(given, _parameter_type(result, types.unliteral(given[0]) if given else None), *wanted)

    def emit(found: Any, *values: Any) -> Any:
        value = function(*map(_traced, parameters, values, found.args))
        return value.value if isinstance(value, Traced) else value

    register(function, emit, typer)
    return function


def _operator(name: str, lanes: type[_Lanes], result: type[_Lanes], operands: int = 2) -> None:
    function: Any = abs if name == "abs" else getattr(operator, name)
    own = lanes.numba_type, _PAIRED[lanes.numba_type]

    def typer(*given: Any) -> Any:
        return _signature(given, result.numba_type, *[own[0]] * operands) if set(own) & set(given) else None

    for kind in own:
        register(function, lambda _, *values: function(*map(lanes, values)).value, typer, *[type(kind)] * operands)


for _name in ("add", "sub", "mul", "truediv", "iadd"):
    _operator(_name, Vec, Vec)
for _name in ("lt", "le", "gt", "ge"):
    _operator(_name, Vec, Mask)
for _name in ("and_", "or_"):
    _operator(_name, Mask, Mask)
for _name in ("neg", "abs"):
    _operator(_name, Vec, Vec, operands=1)


@primitive
def splat(value: Vec | float) -> Vec:
    return Vec.of(value)


@primitive
def pair_of(first: Vec | float, second: Vec | float) -> Pair:
    return Pair(shuffle(Vec.of(first).value, Vec.of(second).value, range(2 * LANES)))


@primitive
def first_of(pair: Pair | Vec) -> Vec:
    return Vec(shuffle(pair.value, pair.value, range(LANES)))


@primitive
def second_of(pair: Pair | Vec) -> Vec:
    return Vec(shuffle(pair.value, pair.value, range(LANES, 2 * LANES)))


@primitive
def lane_numbers() -> Vec:
    return Vec(vector(F32)([float(lane) for lane in range(LANES)]))


@primitive
def lanes_in(bits: int) -> Mask:
    """The lanes whose bits are set."""
    chosen = Bits(broadcast(builder.get().trunc(bits, I32))) & Bits(vector(I32)([1 << lane for lane in range(LANES)]))
    return Bits.of(0) < chosen


@primitive
def lane_of(values: Vec, lane: int) -> float:
    value: float = builder.get().extract_element(values.value, lane)
    return value


@primitive
def equal(a: Vec, b: Vec | float) -> Mask:
    return a.compare("==", b)


@primitive
def select(mask: Mask, chosen: Vec | float, otherwise: Vec | float) -> Vec:
    return Vec(builder.get().select(mask.value, Vec.of(chosen).value, Vec.of(otherwise).value))


@primitive
def any_lane(mask: Mask) -> bool:
    found: bool = call(f"llvm.vector.reduce.or.v{mask.value.type.count}i1", I1, mask.value)
    return found


@primitive
def every_lane(mask: Mask) -> bool:
    found: bool = call(f"llvm.vector.reduce.and.v{mask.value.type.count}i1", I1, mask.value)
    return found


@primitive
def fma(a: Vec, b: Vec | float, c: Vec | float) -> Vec:
    """a x b + c, in one rounding where the CPU can."""
    return a.apply("fmuladd", b, c)


@primitive
def at_least(x: Vec, low: Vec | float) -> Vec:
    """A NaN in `x` stays."""
    return select(x < low, low, x)


@primitive
def at_most(x: Vec, high: Vec | float) -> Vec:
    """A NaN in `x` stays."""
    return select(x > high, high, x)
