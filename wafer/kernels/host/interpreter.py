"""Runs a list of kernel calls without returning to Python, on all threads where that pays.

An instruction is a header and then its kernel's arguments. A *task* is a run of instructions that have the same units,
none of which reads what another unit writes: a thread takes a unit through the whole task while it is in its cache.
The threads share a task out by work stealing, and spin until it is done, which is quicker than waking them for each.
This is the only parallel code, and as its jobs are independent, results are the same for any number of threads.
"""

import threading
import time
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, get_num_threads, int64, njit, prange, set_num_threads
from numba.core import cgutils

from waferscale.wafer.ir.memory import Ints
from waferscale.wafer.jit_cache import with_disk_cache
from waferscale.wafer.kernels import CACHE_LINE_BYTES
from waferscale.wafer.kernels.dsl.compiler import helper, versioned
from waferscale.wafer.kernels.dsl.intrinsics import primitive
from waferscale.wafer.kernels.dsl.vectors import I64, builder, call, has_feature
from waferscale.wafer.kernels.dsl.views import set_word, word
from waferscale.wafer.kernels.host.throttle import ThreadThrottle

HEADER = 19
LENGTH, FUNCTION, TOP, BOTTOM, ONLY, HITS, ROWS, SCOPE, MOVES, MERGED = range(10)
TASK, UNITS, WORK, ROUNDS, BACK, BLOCKS, IN_TURN, BUSY, TOGETHER = range(10, HEADER)
"""
- TOP, BOTTOM: the kernel runs on the rows of a panel from the one up to the other.
- ONLY: if not zero, the address of a word for each unit. A unit whose word is zero skips the instruction.
- HITS: if not zero, the address of a count of hits. With none, the instruction is skipped.
- ROWS: if not zero, the word of the instruction that is set to that count.
- SCOPE: what a call covers, in a task of blocks.
- MOVES: the address of a count, and so many (word, its step for a pass, for a pass in its bundle, for a block's top
  row, for a round).
- MERGED: if not zero, the word that is set to the passes of a bundle, which one call takes.

The rest is read only from the first instruction of a task.
- TASK: its length in words.
- WORK: roughly the vector operations of all units together, in one pass.
- ROUNDS, BACK: it ends a loop, which goes back this many words until it has run this many rounds.
- BLOCKS: if not zero, the address of (a block's height, its panels, a count, so many top rows). With no panels, a
  unit is a panel, which takes those blocks in turn. Otherwise it is one block of all the panels.
- TOGETHER: a unit takes so many rounds of the loop at once, which is only for a task that ends it.
- IN_TURN: the passes of a *bundle*, which go through each instruction in turn.
- BUSY: the units that have work, or zero if the passes must keep their order. Threads share the passes of a few.
"""
A_UNIT, A_PANEL, ITS_ROWS = range(3)
"""A call is for the unit, once its panels are done; or for each panel; or for the block's rows in each."""

MOST_THREADS: int = config.NUMBA_NUM_THREADS
_WORK_FOR_THREADS = 20_000  # below this, waking a thread takes longer than the work
_WORK_BETWEEN_SIGNALS = 50_000_000
_THROTTLE = ThreadThrottle()
_ONE_CALLER = threading.Lock()
"""Numba's own pool of threads aborts the process if two threads call on it at once."""
_APART = 2 * CACHE_LINE_BYTES
"""The threads share a count of the jobs that are done, and then each thread's ticket, so many bytes apart."""


@primitive
def _call(function: int, words: int, thread: int, unit: int, top: int, bottom: int) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * 5)
    builder.get().call(builder.get().inttoptr(function, kind.as_pointer()), [words, thread, unit, top, bottom])


def _shared(address: int) -> Any:
    return builder.get().inttoptr(address, I64.as_pointer())


@primitive
def _atomic_load(address: int) -> int:
    value: int = builder.get().load_atomic(_shared(address), "acquire", 8)
    return value


@primitive
def _atomic_add(address: int, amount: int) -> None:
    builder.get().atomic_rmw("add", _shared(address), amount, "acq_rel")


@primitive
def _compare_and_swap(address: int, expected: int, value: int) -> bool:
    emit = builder.get()
    swapped: bool = emit.extract_value(emit.cmpxchg(_shared(address), expected, value, "acq_rel", "acquire"), 1)
    return swapped


@primitive
def _pause() -> None:
    if has_feature("sse2"):
        call("llvm.x86.sse2.pause", ir.VoidType())


@helper
def _claim(ticket: int, task_number: int, jobs: int) -> int:
    """Take the next of a thread's jobs, or return -1. A ticket holds a task's number, and the jobs taken of it."""
    start, seen = task_number << 32, _atomic_load(ticket)
    while seen < start + jobs:
        if _compare_and_swap(ticket, seen, max(seen, start) + 1):
            return max(seen - start, 0)
        seen = _atomic_load(ticket)
    return -1


@helper
def _update(table: int, index: int, value: int) -> None:
    """All threads write the same value, but a write would take the cache line from the others."""
    if word(table, index) != value:
        set_word(table, index, value)


@primitive
def _copy(source: int, target: int, words: int) -> None:
    ends = (builder.get().inttoptr(address, I64.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder.get(), *ends, words, 8)


@helper
def _execute(here: int, own: int, thread: int, unit: int, block: tuple[int, int, int], first: int, stop: int) -> None:
    """Run an instruction for a bundle of passes. `own` is the thread's copy, whose addresses move from pass to pass.

    `block` is its top row, the row below it, and its round among those that run together.
    """
    top, bottom, moves = word(here, TOP), word(here, BOTTOM), word(here, MOVES)
    if word(here, SCOPE) == ITS_ROWS:
        top, bottom = max(top, block[0]), min(bottom, block[1])
    if top >= bottom or (word(here, ONLY) and not word(word(here, ONLY), unit)):
        return
    if word(here, MERGED):
        set_word(own, word(here, MERGED), stop - first)
    for number in range(first, first + 1 if word(here, MERGED) else stop):
        for move in range(moves + 8, moves + 8 + 40 * word(moves, 0), 40):
            step = number * word(move, 1) + (number - first) * word(move, 2)
            step += block[0] * word(move, 3) + block[2] * word(move, 4)
            set_word(own, word(move, 0), word(here, word(move, 0)) + step)
        hits = word(word(own, HITS), 0) if word(own, HITS) else 1
        if word(own, ROWS):
            set_word(own, word(own, ROWS), hits)
        if hits:
            _call(word(own, FUNCTION), own + 8 * HEADER, thread, unit, top, bottom)


@helper
def _run(task: int, own: int, thread: int, unit: int, round_: int, start: int, stop: int) -> None:
    """Take a unit through a task, for the passes from `start` up to `stop`."""
    blocks, bundle, end = word(task, BLOCKS), word(task, IN_TURN), task + 8 * word(task, TASK)
    height, panels, count = (word(blocks, 0), word(blocks, 1), word(blocks, 2)) if blocks else (0, 0, 1)
    for number in range(count):
        top = unit * height if panels or not blocks else word(blocks, 3 + number)
        for first in range(start, stop, bundle):
            block, last = (top, top + height, round_), min(first + bundle, stop)
            for panel in range(panels + 1):
                here, target = task, panel if panel < panels else unit
                while here < end:
                    if not panels or (word(here, SCOPE) == A_UNIT) == (panel == panels):
                        _execute(here, own + here - task, thread, target, block, first, last)
                    here += 8 * word(here, LENGTH)


@helper
def _work(
    thread: int, threads: int, board: int, own: int, task: int, stop: int, turn: int, round_: int, passes: int
) -> tuple[int, int]:
    """Take this thread's jobs of each task, and then steal the others'. Returns the next task and its round.

    A job is a unit with some or all of the passes. A thread waits only for jobs that another is running, so one that
    starts late, or never, holds nobody up.
    """
    number = due = spent = 0
    while task < stop and spent < _WORK_BETWEEN_SIGNALS:
        units, busy, finished = word(task, UNITS), word(task, BUSY), 0
        shares = min(threads, passes) if busy < 2 * threads and busy % threads else 1
        jobs, rounds = units * shares, max(min(word(task, TOGETHER), word(task, ROUNDS) - round_), 1)
        number, due, spent = number + 1, due + jobs, spent + passes * rounds * word(task, WORK)
        parts = min(threads, jobs)
        for step in range(parts):
            part = (thread + step) % parts
            first, last = jobs * part // parts, jobs * (part + 1) // parts
            for _ in range(first, last):
                taken = _claim(board + (1 + part) * _APART, number, last - first)
                if taken < 0:
                    break
                if not finished:
                    _update(turn, 0, round_)
                    _copy(task, own, word(task, TASK))
                share, unit = divmod(first + taken, units)
                for ahead in range(rounds):
                    _run(task, own, thread, unit, ahead, passes * share // shares, passes * (share + 1) // shares)
                finished += 1
        if finished:
            _atomic_add(board, finished)
        while _atomic_load(board) < due:
            _pause()
        if word(task, ROUNDS):
            round_ = (round_ + rounds) % word(task, ROUNDS)
        task += -8 * word(task, BACK) if word(task, ROUNDS) and round_ else 8 * word(task, TASK)
    return task, round_


def _interpret(threads: int, board: int, room: int, stop: int, turn: int, passes: int, state: Ints) -> None:
    """`state` is the round and the address of the next task. Each thread has `room` bytes for its copy of a task."""
    round_, task = state[0], state[1]
    for thread in prange(threads):
        own = board + (1 + threads) * _APART + int64(thread) * room
        reached = _work(int64(thread), threads, board, own, task, stop, turn, round_, passes)
        if thread == 0:
            state[1], state[0] = reached


@cache
def _interpreter() -> Any:
    function = versioned(_interpret, "interpret", __name__)
    dispatcher = with_disk_cache(njit(parallel=True, error_model="numpy")(function), function)
    dispatcher.compile("(int64, int64, int64, int64, int64, int64, int64[::1])")
    dispatcher.disable_compile()
    return dispatcher


def interpret(code: Ints, start: int, stop: int, turn: Ints, work: int, longest: int, passes: int) -> None:
    """Run the instructions from word `start` up to `stop`. `turn[0]` is the round of the loop at hand, else zero.

    `work` is roughly the vector operations of all the code in one pass, and its `longest` task has so many words.
    """
    interpreter, address, room = _interpreter(), code.ctypes.data, 8 * longest + _APART
    state, end = np.array([0, address + 8 * start], np.int64), address + 8 * stop
    while state[1] < end:  # back in Python now and then, so that Ctrl-C is heard
        with _ONE_CALLER:
            started, cpu = time.perf_counter(), time.process_time()
            threads = _THROTTLE.size(get_num_threads(), started) if passes * work >= _WORK_FOR_THREADS else 1
            board = np.zeros((1 + threads) * _APART + threads * room, np.uint8)
            interpreter(threads, board.ctypes.data, room, end, turn.ctypes.data, passes, state)
            _THROTTLE.record(threads, started, time.perf_counter(), time.process_time() - cpu)


def use_threads(count: int) -> None:
    """Let the calling thread's passes use so many, as far as `NUMBA_NUM_THREADS` allows."""
    set_num_threads(min(count, MOST_THREADS))
