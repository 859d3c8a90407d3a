"""The code of some passes of one Program, ordered and placed for the host's caches. Neither changes any result.

A pass needs nothing of the one before but what that has cached in the same layer. So the host takes a panel through one
task of several passes, and reads the panel's weights from its memory once for all. A pass has its own copy of the
buffers that it carries from task to task, as if they were saved and restored whenever the cores turn to another.

The other buffers are dead when a panel ends a task. The panels of one thread therefore take turns in one area for
those, each at its allocated address, and that area stays in the thread's cache.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.executor.assembler import BUNDLE, Instruction, LiveRange
from waferscale.wafer.executor.encoder import Encoded
from waferscale.wafer.executor.sram import HostSram
from waferscale.wafer.executor.words import Moving, PassAddress, ViewWords, view_of
from waferscale.wafer.ir.memory import BITS, Ints, cdiv
from waferscale.wafer.ir.steps.dram import WriteBack
from waferscale.wafer.kernels import CACHE_LINE_BYTES
from waferscale.wafer.kernels.arithmetic.experts import Passes, experts
from waferscale.wafer.kernels.arithmetic.matmul import Blocks, linear
from waferscale.wafer.kernels.dsl.views import DTYPES
from waferscale.wafer.kernels.host.interpreter import (
    BLOCKS,
    FUNCTION,
    HEADER,
    HITS,
    IN_TURN,
    LENGTH,
    MERGED,
    MOST_THREADS,
    MOVES,
)

_MOST_TOKENS = 64
"""More tokens would gain nothing from sharing a read of the weights."""
_MOST_CARRIED_BYTES = 120_000_000
"""The passes may take so much memory for their own copies of buffers."""
_MOST_ADDRESS_BYTES = 2**29
_BY_PASS, _IN_BUNDLE, _BY_ROW, _BY_ROUND = _STEPS = range(4)


@dataclass(frozen=True)
class PassCode:
    words: Ints
    srams: list[HostSram]
    """The SRAM of each pass that it has room for, as the host reads and writes it."""
    _copies: dict[int, NDArray[Any]] = field(default_factory=dict)
    _moves: Ints | None = None

    def copies_of(self, array: NDArray[Any]) -> NDArray[Any]:
        """Stack each pass's copy of an array of the encoder's."""
        return self._copies[id(array)] if id(array) in self._copies else array[None]


def in_place(encoded: Encoded) -> PassCode:
    """Give the code of one pass as it was encoded."""
    return PassCode(np.array(encoded.code.words, np.int64), [encoded.code.sram])


class Interleaver:
    """Passes of several tokens take turns task by task. Those of one token do so in bundles, whose GEMVs with a tile
    are one matmul, which converts each weight once for several.
    """

    def __init__(self, encoded: Encoded) -> None:
        self._encoded, code = encoded, encoded.code
        room = code.sram.thread_bytes(MOST_THREADS * code.bundle)
        places = {live: code.sram.in_panel(live.buffer) for live in code.live_ranges if not live.carried}
        self._short_lived = {live: place for live, place in places.items() if place.stop <= room}
        self._carried = [live for live in code.live_ranges if live not in self._short_lived]
        self._moving = {at: word for at, word in enumerate(code.words) if isinstance(word, Moving)}
        used = [word.array for word in self._moving.values() if isinstance(word, PassAddress)]
        self._arrays = {id(each): each for each in (encoded.facts, *(tally for _, tally in encoded.tallies), *used)}

    def most_together(self) -> int:
        """A pass touches only some of its copy: mostly what the roots hold, and in no more than two stages."""
        if any(isinstance(step, WriteBack) for step in self._encoded.program.steps):
            return 1  # The next pass would fetch a state before this one had written it back.
        copy_bytes = max(self._encoded.code.sram.transient_bytes({live.buffer for live in self._carried}), 1)
        touched = min(3 * max((live.cores * live.buffer.bytes for live in self._carried), default=0), copy_bytes)
        touched += sum(array.nbytes for array in self._arrays.values())
        by_memory = min(_MOST_CARRIED_BYTES // touched, _MOST_ADDRESS_BYTES // copy_bytes)
        return max(min(by_memory, _MOST_TOKENS // self._encoded.program.tokens), 1)

    def code(self, count: int) -> PassCode:
        """Give the code of up to `count` passes."""
        code, sram = self._encoded.code, self._encoded.code.sram
        words = np.array(code.words, np.int64)
        steps = np.zeros((len(words), len(_STEPS)), np.int64)

        def move(live: LiveRange, view: ViewWords, kind: int, step: int) -> None:
            for start in live.views:
                words[start : start + len(view)], steps[start, kind] = view, step

        lines = cdiv(max((place.stop for place in self._short_lived.values()), default=0), CACHE_LINE_BYTES)
        area, thread_bytes = sram.threads_area.ctypes.data, sram.thread_bytes(MOST_THREADS)
        for live, place in self._short_lived.items():
            view = code.view(live.buffer)._replace(address=area + place.start, panel_bytes=0, thread_bytes=thread_bytes)
            move(live, view, _IN_BUNDLE, lines * CACHE_LINE_BYTES)
        srams, copies, shifts = [sram], {}, {}
        if count > 1:
            buffers = {live.buffer for live in self._carried}
            srams, carried_bytes = sram.copies(buffers, count), sram.transient_bytes(buffers)
            views = {buffer: view_of(srams[0].of(buffer), buffer.dtype) for buffer in buffers}
            for live in self._carried:
                move(live, views[live.buffer], _BY_PASS, carried_bytes)
            copies = {key: _stacked(array, count) for key, array in self._arrays.items()}
            shifts = {key: copies[key].ctypes.data - array.ctypes.data for key, array in self._arrays.items()}
        for at, word in self._moving.items():
            steps[at, _IN_BUNDLE:] = word.steps
            if isinstance(word, PassAddress) and copies:
                words[at], steps[at, _BY_PASS] = word + shifts[id(word.array)], word.array.nbytes
        for each in code.instructions if code.bundle > 1 and count > 1 else ():
            _merge_passes(each, words, steps)
        return PassCode(words, srams, copies, _list_moves(code.instructions, words, steps))


def _stacked(array: NDArray[Any], count: int) -> NDArray[Any]:
    """The copies lie in their cache lines as the original does."""
    room = np.zeros(count * array.nbytes + CACHE_LINE_BYTES, np.uint8)
    start = (array.ctypes.data - room.ctypes.data) % CACHE_LINE_BYTES
    return room[start : start + count * array.nbytes].view(array.dtype).reshape(count, *array.shape)


def _merge_passes(instruction: Instruction, words: Ints, steps: Ints) -> None:
    """If this is a matmul of one token with weights that the passes share, make one call take a bundle of them."""
    start, kernel, at = instruction.start, instruction.kernel, instruction.kernel.offsets
    own, own_steps = (each[start + HEADER : start + words[start + LENGTH]] for each in (words, steps))
    if kernel is linear and not words[start + HITS] and Blocks(*own[at["blocks"] :])[1:] == (1, 1, False):
        count, strides = at["rows"], {"source": at["width"], "target": at["target_width"]}
    elif kernel is experts:
        count, strides = at["total"], {name: at["passes"] + n for n, name in enumerate(Passes._fields)}
    else:
        return
    if own[count] != 1 or own_steps[at["weights"] : at["target"]].any():
        return
    for buffer, stride in strides.items():
        view = ViewWords(*own[at[buffer] :][: len(ViewWords._fields)])
        own[stride] = own_steps[at[buffer], :_BY_ROW].sum() // BITS[DTYPES[view.storage]]
    own[count], words[start + MERGED] = BUNDLE, HEADER + count
    words[start + HITS] = steps[start + HITS] = 0
    words[start + FUNCTION] = kernel.address(own.tolist(), instruction.hot)
    if not words[instruction.task + BLOCKS]:
        words[instruction.task + IN_TURN] = BUNDLE


def _list_moves(instructions: list[Instruction], words: Ints, steps: Ints) -> Ints:
    """Give each instruction the list of its words that move, in one table."""
    starts, moving = np.array([each.start for each in instructions], np.int64), np.flatnonzero(steps.any(axis=1))
    firsts, owner = moving.searchsorted(starts), starts.searchsorted(moving, side="right") - 1
    moves = np.column_stack([moving - starts[owner], steps[moving]])
    table = np.insert(moves.ravel(), moves.shape[1] * firsts, np.diff(firsts, append=len(moving)))
    words[starts + MOVES] = table.ctypes.data + 8 * (moves.shape[1] * firsts + np.arange(len(starts)))
    return table
