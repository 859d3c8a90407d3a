"""A kernel's window on a buffer, and the loads and stores that go through it. Nothing here checks bounds.

Element e of eight neighbouring cores is one vector in host memory, so it starts e x (bits of the type) bytes in. A
packed view has fewer lanes: a load gives meaningless values in the others, and a store leaves them out.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, Self

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from waferscale.wafer.ir.memory import BITS
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.dsl.formats import narrow, raw_type, widen
from waferscale.wafer.kernels.dsl.intrinsics import primitive
from waferscale.wafer.kernels.dsl.loops import choose, plus
from waferscale.wafer.kernels.dsl.simd import first_of, pair_of, second_of, select
from waferscale.wafer.kernels.dsl.vectors import (
    I1,
    I8,
    I32,
    I64,
    Mask,
    Pair,
    Traced,
    Vec,
    broadcast,
    builder,
    call,
    in_pairs,
    paired,
    shuffle,
    vector,
)

ABSENT = "absent"
DTYPES = (ABSENT, *BITS)
"""In a kernel's arguments, a storage type is its place here, plus their number for each lane that is packed away."""

_FIELDS = ir.ArrayType(I64, 3)
_ViewType: Any = type("ViewType", (types.Type,), {})
register_model(_ViewType)(lambda manager, of: models.PrimitiveModel(manager, of, _FIELDS))


@cache
def view_type(code: int) -> Any:
    missing, place = divmod(code, len(DTYPES))
    kind = _ViewType(f"View_{DTYPES[place]}_{LANES - missing}")
    kind.storage, kind.lanes = DTYPES[place], LANES - missing
    return kind


class View(Traced):
    """An address, and the bytes to the next row and to the next panel. A kernel is compiled for its storage type."""

    def __init__(self, value: Any, numba_type: Any) -> None:
        self.value, self.kind = value, numba_type
        self.dtype: str = numba_type.storage
        self.lanes: int = numba_type.lanes
        self.bits = BITS.get(self.dtype, 0)
        self.element_bytes = self.bits * self.lanes // 8
        self.address, self.row_bytes, self.panel_bytes = (builder.get().extract_value(value, n) for n in range(3))

    @classmethod
    def type_for(cls, given: Any) -> Any:
        return given or view_type(DTYPES.index(ABSENT))

    @property
    def holds_pairs(self) -> bool:
        """Whether two elements are read and written as one vector."""
        return self.bits >= 8 and self.lanes == LANES

    def moved(self, count: Any, size: Any) -> Self:
        emit = builder.get()
        return type(self)(emit.insert_value(self.value, emit.add(self.address, emit.mul(count, size)), 0), self.kind)


class Local(View):
    """A buffer of the cores that run the kernel, and of no others."""


class Slab(View):
    """A buffer on all cores of its stage, for communication."""


def _pointer(address: Any, to: Any) -> Any:
    return builder.get().inttoptr(address, to.as_pointer())


def _read(address: Any, kind: Any) -> Any:
    return builder.get().load(_pointer(address, kind), align=1)


def _write(address: Any, value: Any) -> None:
    builder.get().store(value, _pointer(address, value.type), align=1)


@primitive
def bits_of(view: View) -> int:
    bits: int = I64(view.bits)
    return bits


@primitive
def present(view: View) -> bool:
    found: bool = I1(view.dtype != ABSENT)
    return found


@primitive
def at(view: View, element: int) -> View:
    """The rest of a buffer, from an element on."""
    return view.moved(element, I64(view.element_bytes))


@primitive
def group_of(slab: View, panel: int, row: int) -> View:
    """A slab's part on one group of eight cores."""
    return slab.moved(panel, slab.panel_bytes).moved(row, slab.row_bytes)


@primitive
def beside(slab: View, lanes: int) -> View:
    """Lane n of this view is lane n + `lanes` of the slab, if there is one, and else meaningless. Whole bytes only."""
    return slab.moved(lanes, I64(slab.bits // 8))


@primitive
def fills_row(slab: View, elements: int) -> bool:
    """Whether the next row's elements follow right after so many."""
    found: bool = builder.get().icmp_signed(
        "==", at(slab, elements).address, slab.moved(I64(1), slab.row_bytes).address
    )
    return found


@primitive
def load(view: View, element: int) -> Vec:
    if view.dtype == ABSENT:
        return Vec.of(0.0)
    if paired.get() and not view.holds_pairs:
        with in_pairs(False):
            return pair_of(load(view, element), load(at(view, element), I64(1)))
    return widen(_read(at(view, element).address, raw_type(view.dtype)), view.dtype)


@primitive
def load_pair(view: View, element: int) -> Pair:
    """An element and the next."""
    with in_pairs():
        return Pair(load(view, element).value)


@primitive
def store(view: View, element: int, value: Vec | float) -> None:
    """A pair goes to an element and the next."""
    if paired.get() and not view.holds_pairs:
        pair = Vec.of(value)
        with in_pairs(False):
            store(view, element, first_of(pair))
            store(at(view, element), I64(1), second_of(pair))
    elif view.dtype != ABSENT:
        raw = narrow(Vec.of(value), view.dtype)
        if view.lanes < LANES and view.bits == 4:
            raw = builder.get().trunc(raw, ir.IntType(4 * view.lanes))
        elif view.lanes < LANES:
            raw = shuffle(raw, raw, range(view.lanes))
        _write(at(view, element).address, raw)


@primitive
def store_where(view: View, element: int, mask: Mask, value: Vec | float) -> None:
    """Rewrites the other lanes. The fence stops LLVM from choosing a masked store, which is very slow on AMD's CPUs."""
    store(view, element, select(mask, value, load(view, element)).apply("arithmetic.fence"))


@primitive
def temporary(like: View, elements: int) -> View:
    """Room on the thread's stack, until the kernel returns."""
    room = builder.get().alloca(raw_type(like.dtype), elements)
    room.align = 64
    return View(builder.get().insert_value(like.value, builder.get().ptrtoint(room, I64), 0), like.kind)


@primitive
def temporary_words(count: int) -> int:
    """The address of room for so many int64 on the thread's stack."""
    address: int = builder.get().ptrtoint(builder.get().alloca(I64, count), I64)
    return address


def _turned(sources: Iterable[View]) -> list[Any]:
    """The first two elements of eight views become one raw pair of vectors for each core, with a lane for each view."""
    with in_pairs():
        pairs = [_read(source.address, raw_type(source.dtype)) for source in sources]
    for bit in (1 << n for n in range(LANES.bit_length() - 1)):
        low = [2 * LANES + place - bit if place & bit else place for place in range(2 * LANES)]
        high = [2 * LANES + place if place & bit else place + bit for place in range(2 * LANES)]
        pairs = [shuffle(pairs[n & ~bit], pairs[n | bit], high if n & bit else low) for n in range(LANES)]
    return pairs


def transposed(source: View) -> list[Any]:
    """Sixteen elements of each of eight cores become a raw pair for each core: its even elements, and its odd ones."""
    return _turned(at(source, I64(2 * n)) for n in range(LANES))


@primitive
def transpose(source: View, target: View) -> None:
    """Store the `transposed` pairs one after another."""
    for lane, value in enumerate(transposed(source)):
        _write(at(target, I64(2 * lane)).address, value)


@primitive
def transpose_rows(source: View, rows: int, target: View, size: int) -> None:
    """Two elements of up to eight `rows` go to `target`, which has `size` elements for each column and a lane a row."""
    groups = (group_of(source, I64(0), choose(I64(n), "<", plus(rows, -1))) for n in range(LANES))
    for lane, value in enumerate(_turned(groups)):
        _write(at(target, plus(0, lane, size)).address, value)


def prefetch(address: Any, cache_level: int = 1) -> None:
    """Only a hint to the CPU, so it may point past the buffer."""
    call("llvm.prefetch.p0", ir.VoidType(), _pointer(address, I8), I32(0), I32(4 - cache_level), I32(1))


@primitive
def prefetch_at(view: View, element: int) -> None:
    prefetch(at(view, element).address)


@primitive
def prefetch_below(view: View, element: int, rows: int) -> None:
    """Hint that the cores so many rows further down are about to read this element of theirs."""
    prefetch(at(view, element).moved(rows, view.row_bytes).address)


@primitive
def get(view: View, element: int, lane: int) -> float:
    """One core's element, of a type of whole bytes."""
    raw = _read(beside(at(view, element), lane).address, raw_type(view.dtype).element)
    value: float = builder.get().extract_element(widen(broadcast(raw), view.dtype).value, I32(0))
    return value


@primitive
def put(view: View, element: int, lane: int, value: float) -> None:
    raw = narrow(Vec(broadcast(value)), view.dtype)
    _write(beside(at(view, element), lane).address, builder.get().extract_element(raw, I32(0)))


def _word_address(table: int, index: int) -> Any:
    return builder.get().add(table, builder.get().mul(index, I64(8)))


@primitive
def word(table: int, index: int) -> int:
    """An entry of the host's int64 array at an address."""
    value: int = _read(_word_address(table, index), I64)
    return value


@primitive
def set_word(table: int, index: int, value: int) -> None:
    _write(_word_address(table, index), value)


@primitive
def gather(tensor: View, rows: int, row_bytes: int, columns: int, column_bytes: int) -> Vec:
    """From a host matrix, the values at two tables of eight indices; zero where either index is negative."""
    emit, zero, raw = builder.get(), vector(I64)([0] * LANES), raw_type(tensor.dtype)(ir.Undefined)
    row, column = _read(rows, vector(I64)), _read(columns, vector(I64))
    real = emit.icmp_signed(">=", emit.or_(row, column), zero)
    offsets = emit.add(emit.mul(row, broadcast(row_bytes)), emit.mul(column, broadcast(column_bytes)))
    offsets = emit.select(real, offsets, zero)
    for lane in map(I32, range(LANES)):
        address = emit.add(tensor.address, emit.extract_element(offsets, lane))
        raw = emit.insert_element(raw, _read(address, raw.type.element), lane)
    return select(Mask(real), widen(raw, tensor.dtype), 0.0)
