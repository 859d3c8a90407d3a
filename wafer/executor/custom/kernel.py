"""A user's kernel, ready to run on every core, and the errors that say what is wrong with it."""

import inspect
import linecache
import re
import traceback
from collections.abc import Hashable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import lru_cache
from io import StringIO
from types import FunctionType
from typing import Any

import numpy as np
from numba import typeof, types

from waferscale.common.errors import InputError
from waferscale.common.format import counted, excerpt
from waferscale.wafer.executor.custom.capture import Capture
from waferscale.wafer.executor.custom.compiler import CorePosition, checking_bounds, copy_core, jit, over_cores
from waferscale.wafer.executor.sram import HostSram
from waferscale.wafer.ir.steps.custom import CustomCompute, Operand

_NUMBA_PREAMBLE = ("Failed in nopython mode", "During:", "File ")


@dataclass(frozen=True)
class CustomKernel:
    """A function as it was when it was captured, compiled for some types of argument."""

    name: str
    constants: frozenset[bytes] = field(repr=False)
    """The contents of the NumPy arrays that it names, which take room in every core's SRAM."""
    _function: FunctionType = field(repr=False)
    _loop: Any = field(repr=False)

    def run(self, step: CustomCompute, sram: HostSram) -> None:
        region = sram.regions[step.stage]
        copies = {operand.buffer: np.empty(operand.shape, np.float32) for operand in step.operands}
        table = np.empty((len(copies), 5), np.int64)
        for row, (buffer, copy) in zip(table, copies.items(), strict=True):
            home = sram.of(buffer)
            row[:] = home.ctypes.data, *home.strides[:2], copy.size, copy.ctypes.data
        arguments = tuple(copies[each.buffer] if isinstance(each, Operand) else each for each in step.arguments)
        at = np.zeros(2, np.int64)
        try:
            self._loop(table, region.columns, region.rows, at, arguments)
        except Exception as error:
            core = CorePosition(*at.tolist())
            copy_core(table, *core, False)
            raise InputError(self._explain(error, step, core, arguments)) from None

    def _explain(self, error: Exception, step: CustomCompute, core: CorePosition, arguments: tuple[Any, ...]) -> str:
        """Run the core that failed again in Python, whose exception also has the index and the line."""
        where = ""
        try:
            with np.errstate(all="ignore"), redirect_stdout(StringIO()):
                self._function(core, *arguments)
        except Exception as again:
            if type(again) is type(error):
                frames = traceback.walk_tb(again.__traceback__)
                frame, number = [each for each in frames if "__spec__" not in each[0].f_globals][-1]
                error, where = again, _place(frame.f_code.co_filename, number)
        what = "overran an array" if isinstance(error, IndexError) else f"raised {type(error).__name__}"
        cause = f": {str(error).strip().rstrip('.')}" if str(error) else ""
        return f"The kernel {self.name} {what} on core {core.x},{core.y}, in {step.origin.name}{cause}.{where}"


@dataclass(frozen=True)
class _Request:
    """A kernel to compile, which compares by what decides its machine code."""

    key: Hashable
    argument_types: tuple[Any, ...]
    capture: Capture = field(compare=False)


def compile_kernel(function: Any, arguments: Sequence[Operand | float]) -> CustomKernel:
    """Compile a function with the values that its globals and closure have now. An equal one is compiled only once."""
    plain = getattr(function, "py_func", function)
    if not isinstance(plain, FunctionType):
        raise InputError(f"A kernel is a plain function, such as def double(core, a), not {excerpt(function)}.")
    try:
        inspect.signature(plain).bind(None, *arguments)
    except TypeError:
        raise InputError(
            f"The kernel {plain.__name__}{inspect.signature(plain)} must take the core and then the "
            f"{counted(len(arguments), 'argument')} that it is given."
        ) from None
    try:
        capture = Capture(plain)
    except InputError as error:
        raise InputError(f"The kernel {plain.__name__} does not compile: {error}") from None
    kinds = tuple(
        types.Array(types.float32, len(each.shape), "C") if isinstance(each, Operand) else typeof(each)
        for each in arguments
    )
    return _compiled(_Request(capture.key, kinds, capture))


@lru_cache(maxsize=256)
def _compiled(request: _Request) -> CustomKernel:
    function, name = request.capture.function, request.capture.function.__name__
    try:
        kernel = Capture(function, jit).function
        loop, table, at = over_cores(kernel), types.int64[:, ::1], types.int64[::1]
        with checking_bounds():
            returned = kernel.get_call_template((typeof(CorePosition(0, 0)), *request.argument_types), {})[0].cases[-1]
        loop.compile((table, types.int64, types.int64, at, types.Tuple(request.argument_types)))
    except Exception as error:  # Numba lets exceptions of any type through.
        raise InputError(f"The kernel {name} does not compile: {_compiler_cause(error)}") from None
    if returned.return_type != types.none:
        raise InputError(
            f"The kernel {name} returns a value, which would be lost. Write it into one of its arrays, as in a[:] = ..."
        )
    return CustomKernel(name, frozenset(request.capture.constants), function, loop)


def _compiler_cause(error: Exception) -> str:
    """Pick the cause and its line from Numba's long account."""
    account = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = [line.strip() for line in account.splitlines() if line.strip() and not line.startswith(_NUMBA_PREAMBLE)]
    cause = lines[0] if lines else type(error).__name__
    if cause.startswith("No implementation") and (call := re.search(r">>> (.*)", account)):
        cause = f"Numba has no {call[1]}"
        if call[1].startswith(("getitem", "setitem")):
            cause += ". Check that each index is an integer, and that the array is not a global one that is written"
    places = re.findall(r'File "(.*?)", line (\d+)', account)
    own = [_place(file, int(number)) for file, number in places if "/numba/" not in file.replace("\\", "/")]
    return f"{cause.rstrip('.:')}.{own[0] if own else ''}"


def _place(file: str, number: int) -> str:
    return f"\n  {file}, line {number}: {linecache.getline(file, number).strip()}".rstrip(": ")
