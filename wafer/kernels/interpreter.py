"""Runs a list of kernel calls without returning to Python, on all threads where that pays.

An instruction is a header and then its kernel's arguments. A *task* is a run of instructions that have the same units,
none of which reads what another unit writes: a thread takes a unit through the whole task while it is in its cache.
This is the only parallel code, and as units are independent, results are the same for any number of threads.
"""

import time
from functools import cache
from typing import Any

from llvmlite import ir
from numba import get_num_threads, njit, prange

from waferscale.wafer.ir.memory import Ints
from waferscale.wafer.jit_cache import with_disk_cache
from waferscale.wafer.kernels.compiler import helper, versioned
from waferscale.wafer.kernels.simd import I64, builder, primitive
from waferscale.wafer.kernels.throttle import ThreadThrottle
from waferscale.wafer.kernels.views import word

HEADER = 12
LENGTH, FUNCTION, TOP, BOTTOM, ONLY, HITS, ROWS, TASK, UNITS, WORK, ROUNDS, BACK = range(HEADER)
"""
- TOP, BOTTOM: the kernel runs on the rows of a panel from the one up to the other.
- ONLY: if not zero, the address of a word for each unit. A unit whose word is zero skips the instruction.
- HITS: if not zero, the address of a count of hits. With none, the instruction is skipped.
- ROWS: if not zero, the word of the instruction that is set to that count.

The rest is read only from the first instruction of a task.
- TASK: its length in words.
- WORK: roughly the vector operations of all units together.
- ROUNDS, BACK: it ends a loop, which goes back this many words until it has run this many rounds.
"""

_WORK_FOR_THREADS = 4_000  # below this, waking a thread takes longer than the work
_WORK_BETWEEN_SIGNALS = 50_000_000
_THROTTLE = ThreadThrottle()


@primitive
def _call(function: int, words: int, unit: int, top: int, bottom: int) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * 4)
    builder.get().call(builder.get().inttoptr(function, kind.as_pointer()), [words, unit, top, bottom])


@helper
def _hits(instruction: int) -> int:
    return word(word(instruction, HITS), 0) if word(instruction, HITS) else 1


@helper
def _run(task: int, first: int, stop: int) -> None:
    for unit in range(first, stop):
        here = task
        while here < task + 8 * word(task, TASK):
            if _hits(here) and (not word(here, ONLY) or word(word(here, ONLY), unit)):
                _call(word(here, FUNCTION), here + 8 * HEADER, unit, word(here, TOP), word(here, BOTTOM))
            here += 8 * word(here, LENGTH)


def _interpret(code: Ints, address: int, here: int, stop: int, turn: Ints, threads: int) -> tuple[int, bool]:
    """Returns where it stopped, and whether most of the work was shared among all the threads."""
    spent = shared = 0
    while here < stop and spent < _WORK_BETWEEN_SIGNALS:
        task, units, each, idle = address + 8 * here, code[here + UNITS], here, True
        while each < here + code[here + TASK]:
            hits = _hits(address + 8 * each)
            if code[each + ROWS]:
                code[each + code[each + ROWS]] = hits
            idle &= not hits
            each += code[each + LENGTH]
        parts, work = min(threads, units), 0 if idle else code[here + WORK]
        spent += work
        if parts == 1 or work < _WORK_FOR_THREADS:
            _run(task, 0, units)
        else:
            shared += work * (parts == threads)
            for part in prange(parts):
                _run(task, units * part // parts, units * (part + 1) // parts)
        if code[here + ROUNDS]:
            turn[0] = (turn[0] + 1) % code[here + ROUNDS]
            if turn[0]:
                here -= code[here + BACK]
                continue
        here += code[here + TASK]
    return here, shared > 0.9 * spent


@cache
def _interpreter() -> Any:
    function = versioned(_interpret, "interpret", __name__)
    dispatcher = with_disk_cache(njit(parallel=True, error_model="numpy")(function), function)
    dispatcher.compile("(int64[::1], int64, int64, int64, int64[::1], int64)")
    dispatcher.disable_compile()
    return dispatcher


def interpret(code: Ints, start: int, stop: int, turn: Ints) -> None:
    """Run the instructions from word `start` up to `stop`. `turn[0]` is the round of the loop at hand, else zero."""
    turn[0], interpreter = 0, _interpreter()
    while start < stop:  # back in Python now and then, so that Ctrl-C is heard
        threads, wall, cpu = _THROTTLE.size(get_num_threads()), time.perf_counter(), time.process_time()
        start, shared = interpreter(code, code.ctypes.data, start, stop, turn, threads)
        if shared or threads == 1:
            _THROTTLE.record(threads, time.perf_counter() - wall, time.process_time() - cpu)
