"""Compiles a user's kernel with Numba, with bounds checks, and into a loop over the cores.

The loop copies one core's arrays out of the SRAM, calls the kernel on the copies, and copies them back. The kernel
therefore gets ordinary contiguous arrays, and holds no address of any other core's memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir as llvm
from numba import config, njit, types
from numba.extending import intrinsic

from waferscale.wafer.executor.custom.rewrites import Compiler
from waferscale.wafer.ir.memory import Ints
from waferscale.wafer.kernels import LANES

_VALUE_BYTES = 4


class CorePosition(NamedTuple):
    """The place of the core on which a kernel runs."""

    x: int
    y: int


def jit(function: Callable[..., Any]) -> Any:
    return njit(pipeline_class=Compiler, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


@contextmanager
def checking_bounds() -> Iterator[None]:
    """Check every index in what is compiled meanwhile, NumPy's functions included, whatever the environment says."""
    before, config.BOUNDSCHECK = config.BOUNDSCHECK, 1
    try:
        yield
    finally:
        config.BOUNDSCHECK = before


def over_cores(kernel: Any) -> Any:
    """Make the loop that runs a kernel on each core. `at` is left with the (x, y) of a core on which it raises.

    A row of `table` is an array's address in the SRAM, its bytes from panel to panel and from row to row, its
    elements, and the address of its copy among the `arguments`.
    """

    def loop(table: Ints, width: int, height: int, at: Ints, arguments: tuple[Any, ...]) -> None:
        borrowed = _borrowed(arguments)
        for left in range(0, width, LANES):
            for y in range(height):
                for x in range(left, min(left + LANES, width)):
                    at[0], at[1] = x, y
                    copy_core(table, x, y, False)
                    kernel(CorePosition(x, y), *borrowed)
                    copy_core(table, x, y, True)

    return njit(no_cfunc_wrapper=True)(loop)


@intrinsic  # type: ignore[untyped-decorator]
def _borrowed(typing: Any, arguments: Any) -> Any:
    """Give the same arrays without their owners, so that slicing them takes no atomic count of references."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (borrowed,) = values
        for place, kind in enumerate(arguments):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, builder.extract_value(borrowed, place))
                array.meminfo = array.meminfo.type(None)
                borrowed = builder.insert_value(borrowed, array._getvalue(), place)
        return borrowed

    return arguments(arguments), emit


@intrinsic  # type: ignore[untyped-decorator]
def _move(typing: Any, source: Any, target: Any) -> Any:
    """Copy one value between two addresses."""

    def emit(context: Any, builder: Any, signature: Any, addresses: Any) -> None:
        here, there = (builder.inttoptr(address, llvm.IntType(8 * _VALUE_BYTES).as_pointer()) for address in addresses)
        builder.store(builder.load(here), there)

    return types.void(types.int64, types.int64), emit


@njit("void(int64[:, ::1], int64, int64, boolean)", forceinline=True, _nrt=False)  # type: ignore[untyped-decorator]
def copy_core(table: Ints, x: int, y: int, back: bool) -> None:
    """Copy a core's arrays from the SRAM, or `back` to it."""
    for n in range(len(table)):
        home, copy = table[n, 0] + x // LANES * table[n, 1] + y * table[n, 2] + x % LANES * _VALUE_BYTES, table[n, 4]
        for i in range(table[n, 3]):
            if back:
                _move(copy + i * _VALUE_BYTES, home + i * _VALUE_BYTES * LANES)
            else:
                _move(home + i * _VALUE_BYTES * LANES, copy + i * _VALUE_BYTES)
