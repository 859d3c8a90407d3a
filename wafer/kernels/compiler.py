"""Turns an annotated function into machine code that the interpreter can call, on first use, cached on disk.

A kernel's arguments are a row of int64 words, which its annotations decode. The interpreter calls it by its address for
one *unit* of work at a time, and units never write the same memory. For a kernel on `Local` buffers a unit is a panel,
and the kernel runs on each of its groups in turn.
"""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, NewType, cast, get_type_hints

from numba import njit, types
from numba.core import cgutils, event
from numba.core.ccallback import CFunc
from numba.core.typing.templates import signature

from waferscale.wafer.jit_cache import with_disk_cache
from waferscale.wafer.kernels import LANES
from waferscale.wafer.kernels.simd import F32, I32, I64, SCALARS, F, builder, register
from waferscale.wafer.kernels.views import DTYPES, Local, Slab, view_type, word

Unit = NewType("Unit", int)
"""The number of the unit at hand. It takes no word."""
Known = NewType("Known", int)
"""A choice that stays out of the loops: the kernel is compiled once for each value that it meets."""

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}


class Core(NamedTuple):
    """Where the first of the eight cores is. It takes no word."""

    row: int
    column: int


def helper(function: F) -> F:
    """A function that kernels call."""
    return cast(F, njit(forceinline=True, **_OPTIONS)(function))


@cache
def _sources(path: Path) -> frozenset[Path]:
    """Find a file of kernels and those that it imports, directly or not."""
    imports = re.findall(r"^from waferscale\.wafer\.kernels(?:\.(\w+)| import (.*))", path.read_text("utf-8"), re.M)
    here = Path(__file__).parent
    files = (here / f"{name}.py" for module, names in imports for name in [module, *names.split(", ")])
    return frozenset({path, here / "__init__.py"}).union(*(_sources(file) for file in files if file.is_file()))


@cache
def _digest(module: str) -> str:
    sources = sorted(_sources(Path(str(sys.modules[module].__file__))))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources) + repr(DTYPES).encode()).hexdigest()[:10]


def versioned(function: Any, name: str, module: str, names: dict[str, Any] | None = None) -> Any:
    """Copy a function, with some other globals, under the name that its cache on disk will have.

    Numba notices a change only in the function's own file, so the name holds a digest of all that `module` imports.
    """
    copy = FunctionType(function.__code__, function.__globals__ | (names or {}))
    copy.__qualname__ = f"{name}_{_digest(module)}"
    return copy


class _Announcer(event.Listener):  # type: ignore[misc]
    def __init__(self, announce: Callable[[], None]) -> None:
        self._announce = cache(announce)

    def on_start(self, _: object) -> None:
        self._announce()

    def on_end(self, _: object) -> None:
        """Whatever happens next says so itself."""


@contextmanager
def when_compiling(announce: Callable[[], None]) -> Iterator[None]:
    """Within this context, call `announce` the first time that a kernel is not in the cache on disk."""
    with event.install_listener("numba:compile", _Announcer(announce)):
        yield


def _body(*arguments: Any) -> None:
    """Each kernel's entry sees its own function under this name."""


def _decode(words: int, unit: int, row: int) -> tuple[Any, ...]:
    """Each kernel's entry sees its own decoder under this name."""
    raise NotImplementedError


def _entry(words: int, unit: int, top: int, bottom: int) -> None:
    for row in range(top, bottom):
        _body(*_decode(words, unit, row))


def _words_of(hint: Any) -> int:
    if hint in (Local, Slab):
        return 4
    return 0 if hint in (Unit, Core) else 1 if hint in (Known, int, float) else len(hint._fields)


class Kernel:
    def __init__(self, function: Callable[..., None]) -> None:
        self.name, self._module = function.__name__, function.__module__
        self._body = helper(function)
        hints = {name: hint for name, hint in get_type_hints(function).items() if name != "return"}
        self._hints = list(hints.values())
        self.offsets: dict[str, int] = {}
        """Where each parameter's words begin."""
        self.words = 0
        for name, hint in hints.items():
            self.offsets[name] = self.words
            self.words += _words_of(hint)
        self._deciding = [
            self.offsets[name] + _words_of(hint) - 1 for name, hint in hints.items() if hint in (Local, Slab, Known)
        ]
        self._compiled: dict[tuple[int, ...], Any] = {}

    def address(self, words: list[int]) -> int:
        """The machine code for these arguments."""
        if len(words) != self.words:
            raise TypeError(f"{self.name} takes {self.words} words, not {len(words)}")
        variant = tuple([int(words[offset]) for offset in self._deciding])
        if variant not in self._compiled:
            name, names = (
                "_".join(map(str, [self.name, *variant])),
                {"_body": self._body, "_decode": self._decoder(words)},
            )
            entry = versioned(_entry, name, self._module, names)
            compiled = CFunc(entry, ((types.int64,) * 4, types.void), locals={}, options={"error_model": "numpy"})
            with_disk_cache(compiled, entry).compile()
            self._compiled[variant] = compiled
        return int(self._compiled[variant].address)

    def _decoder(self, example: list[int]) -> Callable[[], None]:
        places = [
            (hint, range(offset, offset + _words_of(hint)))
            for hint, offset in zip(self._hints, self.offsets.values(), strict=True)
        ]
        kinds = [_numba_type(hint, [example[n] for n in own]) for hint, own in places]

        def emit(found: Any, words: Any, unit: Any, row: Any) -> Any:
            values = [
                I64(int(example[own[0]]))
                if hint is Known
                else _argument(hint, [_fixed(words, n) for n in own], unit, row)
                for hint, own in places
            ]
            return (cgutils.pack_array if len(set(kinds)) == 1 else cgutils.pack_struct)(builder.get(), values)

        def decode() -> None:
            """Only a name for Numba to attach `emit` to."""

        register(decode, emit, lambda *_: signature(types.Tuple(kinds), *[types.int64] * 3))
        return decode


def _fixed(words: Any, index: int) -> Any:
    """No kernel writes its own arguments. Told so, LLVM works out whatever follows from them once for all rows."""
    value: Any = word(words, I64(index))
    value.set_metadata("invariant.load", builder.get().module.add_metadata([]))
    return value


def _numba_type(hint: Any, words: list[int]) -> Any:
    if hint in (Local, Slab):
        return view_type(DTYPES[words[-1]])
    if hint in (Unit, Known, int, float):
        return SCALARS.get(hint, types.int64)
    return types.NamedUniTuple(types.int64, len(hint._fields), hint)


def _argument(hint: Any, words: list[Any], unit: Any, row: Any) -> Any:
    emit = builder.get()
    if hint is Unit:
        return unit
    if hint is int:
        return words[0]
    if hint is float:
        return emit.bitcast(emit.trunc(words[0], I32), F32)
    if hint is Core:
        words = [row, emit.mul(unit, I64(LANES))]
    elif hint in (Local, Slab):
        address, row_bytes, panel_bytes, _ = words
        if hint is Local:
            address = emit.add(emit.add(address, emit.mul(unit, panel_bytes)), emit.mul(row, row_bytes))
        words = [address, row_bytes, panel_bytes]
    return cgutils.pack_array(emit, words)
