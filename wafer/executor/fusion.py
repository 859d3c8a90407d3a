"""Finds the steps that the host can fuse: multicasts, kernels on all cores, and any sum that they end in.

Between the multicasts and the sum no core needs another. So the host takes a block of rows through all of them at once,
and its blocks take turns in one small area, where a partial sum is still in the cache when it is sent.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from waferscale.wafer.ir.memory import Buffer
from waferscale.wafer.ir.operations import Matmul
from waferscale.wafer.ir.operations.folds import Pool
from waferscale.wafer.ir.program import Group, Program, Step
from waferscale.wafer.ir.steps import Compute, HostRead, Multicast, Reduce, Transfer


@dataclass(frozen=True)
class Fused:
    """Any of its steps that are for roots alone go first, and the roots then send before the first block starts."""

    steps: Sequence[Step]
    reduce: Reduce | None
    private: frozenset[Buffer]
    """What its blocks leave in these buffers is read by no later step, but for the sum on its roots."""


def covers_lines(program: Program, step: Reduce | Multicast) -> bool:
    """Say whether no core sits out."""
    region, group = program.stages[step.stage].region, step.group
    return bool(group.cores * group.runs == (region.columns if group.axis == "x" else region.rows))


class Fusion:
    def __init__(self, program: Program) -> None:
        self._program, self._steps = program, program.steps
        self._reads = [step.reads() for step in program.steps]
        self._writes = [step.writes() for step in program.steps]
        self._mentions: dict[Buffer, list[int]] = defaultdict(list)
        for number, (reads, writes) in enumerate(zip(self._reads, self._writes, strict=True)):
            for buffer in dict.fromkeys(reads + writes):
                self._mentions[buffer].append(number)

    def of(self, within: range) -> Iterator[Step | Fused]:
        """Give these steps, which are a whole loop or in none, with all that can be fused in their place."""
        done = within.start
        for number in within:
            step = self._steps[number]
            if not isinstance(step, Reduce) or step.roots_of or number == done:
                continue
            in_blocks = step.group.cores > 1 and self._has_blocks(step)
            reduce = step if in_blocks and (step.combine == "sum" or step.group.axis == "x") else None
            for first in self._firsts(done, number):
                if fused := self._fused(range(first, number), reduce, within):
                    yield from self._steps[done:first]
                    yield fused
                    done = number + bool(reduce)
                    break
        yield from self._steps[done : within.stop]

    def _has_blocks(self, step: Reduce | Multicast) -> bool:
        return step.group.axis == "x" or (step.group.runs == 1 and covers_lines(self._program, step))

    def _firsts(self, earliest: int, stop: int) -> list[int]:
        """List where the steps before a reduction might begin: before some steps for the roots, or else after them."""
        last, first, firsts = self._steps[stop], stop, []
        for number in reversed(range(earliest, stop)):
            step = self._steps[number]
            if isinstance(step, Multicast):
                fits = step.routing in (None, last.routing) and (bool(step.roots_of) or self._has_blocks(step))
                fits &= not (last.routing and step.buffer is last.routing.route)  # Its hits are counted first.
            elif isinstance(step, Compute):
                fits = step.routing == last.routing and not isinstance(step.operation, Pool)
            elif isinstance(step, Reduce):
                fits = bool(step.roots_of) and not step.routing
            else:
                fits = isinstance(step, HostRead) and step.what == "logits"
            if step.stage != last.stage or not fits:
                break
            if step.roots_of:
                firsts.append(first)
            else:
                first = number
        return sorted({first, *firsts} - {stop})

    def _fused(self, numbers: range, reduce: Reduce | None, within: range) -> Fused | None:
        in_blocks = [n for n in numbers if not self._steps[n].roots_of]
        used = {b for n in in_blocks for b in self._reads[n] + self._writes[n] if b.use == "buffers"}
        private = {b for b in used if self._starts_in(b, in_blocks) and self._ends_in(b, numbers, reduce, within)}
        shared = used - private | ({reduce.buffer} if reduce else set())
        read, written, arriving = set[Buffer](), set[Buffer](), dict[Buffer, Group]()
        for number in numbers:
            step, reads, writes = self._steps[number], self._reads[number], self._writes[number]
            if (step.roots_of or isinstance(step, Multicast)) and not written.isdisjoint(reads + writes):
                return None
            # Only its own roots have what a multicast brings before the blocks start.
            early = any(buffer in arriving and arriving[buffer] != _senders(step) for buffer in reads)
            if early and (step.roots_of or isinstance(step, Multicast)):
                return None
            if isinstance(step, Multicast) and not step.roots_of:
                arriving[step.buffer] = step.group
            if step.roots_of:
                if not (read - private).isdisjoint(writes):
                    return None
                shared.update(b for b in reads + writes if b.use == "buffers")
            else:
                read.update(reads)
                written.update(() if isinstance(step, Multicast) else writes)
        if not (reduce or private) or self._overlap(used - private, shared):
            return None
        return Fused(self._steps[numbers.start : numbers.stop], reduce, frozenset(private))

    def _overlap(self, in_blocks: set[Buffer], shared: set[Buffer]) -> bool:
        """Buffers that take turns at an address cannot both stay there while the steps go in another order."""
        at = {buffer: self._program.stages[buffer.stage].addresses[buffer] for buffer in shared}
        return any(
            a is not b and at[a] < at[b] + b.bytes and at[b] < at[a] + a.bytes for a in in_blocks for b in shared
        )

    def _starts_in(self, buffer: Buffer, numbers: list[int]) -> bool:
        """Say whether these steps need nothing of the buffer but what they multicast or write."""
        number = next(n for n in numbers if buffer in self._reads[n] or buffer in self._writes[n])
        step = self._steps[number]
        if isinstance(step, Multicast):
            return True
        if buffer in self._reads[number]:
            return False
        return _overwrites(step) or (number == self._mentions[buffer][0] and not repeats(step))

    def _ends_in(self, buffer: Buffer, numbers: range, reduce: Reduce | None, within: range) -> bool:
        mentions = self._mentions[buffer]
        after = bisect_left(mentions, numbers.stop + bool(reduce))
        if reduce and buffer is reduce.buffer:
            return covers_lines(self._program, reduce) or self._is_dead(buffer, after, reduce.group, everywhere=True)
        own = (n for n in mentions[bisect_left(mentions, numbers.start) : after] if not self._steps[n].roots_of)
        last = self._steps[max(n for n in own if buffer in self._writes[n])]
        roots = last.group if isinstance(last, Multicast) else None
        if repeats(last) and not self._is_dead(buffer, bisect_left(mentions, within.start), roots):
            return False
        return self._is_dead(buffer, after, roots)

    def _is_dead(self, buffer: Buffer, place: int, roots: Group | None, everywhere: bool = False) -> bool:
        """Say whether, from this mention on, only these roots read what the buffer holds now."""
        mentions = self._mentions[buffer]
        for number in (mentions[n] for n in range(place, len(mentions))):
            step = self._steps[number]
            if roots and step.roots_of == roots:
                if buffer in self._writes[number] and not (step.routing or everywhere):
                    return True
            elif isinstance(step, Multicast):
                return step.group == roots and not step.roots_of and not step.routing
            else:
                return buffer not in self._reads[number] and _overwrites(step) and not step.routing
        return True


def _senders(step: Step) -> Group | None:
    """Give the lines whose roots hold what a step reads."""
    return step.roots_of or (step.group if isinstance(step, Multicast) else None)


def repeats(step: Step) -> bool:
    return bool(step.loop and step.times > 1)


def _overwrites(step: Step) -> bool:
    return isinstance(step, Transfer) or (isinstance(step, Compute) and isinstance(step.operation, Matmul))
