"""Which links a step's messages cross, computed from shapes alone.

Within a stage the load is a `Pattern`, a profile along the lines of cores that every step of that form shares. Between
stages it is `Legs`, the straight runs of XY routes. Neither walks a route link by link.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir import collectives
from waferscale.wafer.ir.memory import Axis, Buffer, Ints, TokenSharding
from waferscale.wafer.ir.program import (
    Collective,
    DistributedGemm,
    Group,
    KVScatter,
    Program,
    Reduce,
    Region,
    Step,
    Trace,
    Transfer,
    wavelets,
)
from waferscale.wafer.ir.rings import ring
from waferscale.wafer.ir.transfers import messages

DIRECTIONS = ("+x", "-x", "+y", "-y")
"""A link is named by the core that it leaves and its direction on the mesh."""


@dataclass(frozen=True, eq=False)
class Pattern:
    """`crossings[way, line, core]` messages leave a core forwards (way 0) or backwards along a stage's `axis`.

    It has a single line when all the stage's lines are alike. `messages` and `hops` are for the whole stage.
    """

    axis: Axis
    crossings: Ints
    messages: int
    hops: int
    only: range | None = None
    """The lines that carry it, if not all."""


@dataclass(frozen=True)
class Legs:
    """Straight runs on one wafer. Run i loads the links that leave cores `start[i]` up to `stop[i]` of mesh row or
    column `line[i]`, in `DIRECTIONS[direction[i]]`, with `wavelets[i]`."""

    wafer: int
    direction: Ints
    line: Ints
    start: Ints
    stop: Ints
    wavelets: Ints

    @property
    def wavelet_hops(self) -> int:
        return int((self.stop - self.start) @ self.wavelets)

    def busiest(self) -> int:
        """The most wavelets on one link, by a sweep over the ends of the runs."""
        lane = (self.direction << 40) + (self.line << 20)
        places = np.concatenate([lane + self.stop, lane + self.start])
        changes = np.concatenate([-self.wavelets, self.wavelets])
        return int(np.cumsum(changes[np.argsort(places, kind="stable")]).max(initial=0))


@dataclass(frozen=True)
class Route:
    """A transfer on the mesh: its legs, all that is sent, the longest route, and the most through one core's ramp."""

    legs: tuple[Legs, ...]
    wavelets: int
    longest_hops: int
    ramp_wavelets: int
    wafers_crossed: int


def demands(step: Step, program: Program, trace: Trace | None = None) -> list[tuple[Pattern, float]]:
    """The patterns of a step within its stage, each with the wavelets of one message times how often it is sent."""
    region, hardware = program.stages[step.stage].region, program.hardware
    if isinstance(step, Collective):
        times, rows = step.extent(step.buffer.tokens, trace)
        algorithm = step.algorithm if isinstance(step, Reduce) else None
        pattern = _collective(algorithm, step.group, step.roots_of, region.rows, region.columns)
        return [(pattern, times * wavelets(rows * step.width, step.buffer.bits, hardware))]
    if isinstance(step, KVScatter):
        assert step.source.token_sharding
        pattern = _kv_scatter(step.source.token_sharding, program.tokens, region.columns)
        return [(pattern, wavelets(step.target.width, step.target.bits, hardware))]
    if isinstance(step, DistributedGemm):
        source, target = step.operation.source.token_sharding, step.operation.target.token_sharding
        assert source and target
        return [
            (_product(step.algorithm, own, other, step.runs, own is source, region.rows, region.columns), size)
            for own, other, moving in ((source, target, step.moving_source), (target, source, step.moving_target))
            for size in [block_wavelets(moving, own, hardware)]
        ]
    return []


def block_wavelets(moving: Buffer, spread: TokenSharding, hardware: Hardware) -> int:
    return int(wavelets(spread.block * moving.width, moving.bits, hardware))


def route_of(step: Transfer, here: Region, there: Region, tokens: int, hardware: Hardware) -> Route:
    plan = messages(step, here, there, tokens)
    size = wavelets(plan.tokens * plan.elements, step.source.bits, hardware)
    x, y = here.on_mesh(plan.source.row, plan.source.column)
    to_x, to_y = there.on_mesh(plan.target.row, plan.target.column)
    leaving, arriving = [], []
    if here.wafer == there.wafer:
        arriving += [_run(0, y, x, to_x, size), _run(2, to_x, y, to_y, size)]
        hops = abs(to_x - x) + abs(to_y - y)
    else:
        exit_x, entry_x = (np.where(2 * at < hardware.width, 0, hardware.width - 1) for at in (x, to_x))
        leaving.append(_run(0, y, x, exit_x, size))
        arriving.append(_run(0, to_y, entry_x, to_x, size))
        hops = abs(exit_x - x) + abs(to_x - entry_x)
    if plan.fan_out:
        for column in (0, there.columns - 1):
            end_x, end_y = there.on_mesh(plan.target.row, 0 * plan.target.row + column)
            arriving.append(_run(2, to_x, to_y, end_y, size) if there.transposed else _run(0, to_y, to_x, end_x, size))
        hops = hops + np.maximum(plan.target.column, there.columns - 1 - plan.target.column)
    legs = tuple(
        Legs(region.wafer, *np.concatenate(runs, axis=1))
        for region, runs in ((here, leaving), (there, arriving))
        if runs
    )
    ramp = max(
        np.bincount(np.unique(end.row * region.columns + end.column, return_inverse=True)[1], size).max()
        for end, region in ((plan.source, here), (plan.target, there))
    )
    return Route(legs, int(size.sum()), int(hops.max()), int(ramp), abs(there.wafer - here.wafer))


def _run(forwards: int, line: Ints, start: Ints, end: Ints, size: Ints) -> Ints:
    back = end < start
    runs = np.stack([forwards + back, line, np.minimum(start, end) + back, np.maximum(start, end) + back, size])
    return runs[:, start != end]


def _crossings(source: Ints, target: Ints, cores: int) -> Ints:
    """[way, line, core] from messages [line, message], as a running sum of where routes begin and end."""
    lines = len(source)
    back = target < source
    base = (back * lines + np.arange(lines)[:, None]) * (cores + 1) + back
    begin, end = (
        np.bincount((base + at).ravel(), minlength=2 * lines * (cores + 1))
        for at in (np.minimum(source, target), np.maximum(source, target))
    )
    return np.cumsum((begin - end).reshape(2, lines, cores + 1), axis=2)[:, :, :cores]


def _fan_out(held: Ints) -> Ints:
    """[way, 1, core] when core p multicasts held[p] messages to both ends."""
    forwards, backwards = np.cumsum(held), np.cumsum(held[::-1])[::-1]
    forwards[-1] = backwards[0] = 0
    return np.stack([forwards, backwards])[:, None]


def _pattern(
    axis: Axis, run: Ints, sent: int, runs: int, rows: int, columns: int, only: range | None = None
) -> Pattern:
    """Repeat one run's crossings along each line. `sent` counts the messages of the lines that `run` lists."""
    length, lines = (columns, rows) if axis == "x" else (rows, columns)
    crossings = np.pad(np.tile(run, runs), ((0, 0), (0, 0), (0, length - runs * run.shape[2])))
    copies = len(only) if only else lines // run.shape[1]
    return Pattern(axis, crossings, sent * runs * copies, int(crossings.sum()) * copies, only)


@lru_cache(maxsize=4096)
def _collective(algorithm: str | None, lines: Group, roots_of: Group | None, rows: int, columns: int) -> Pattern:
    if algorithm is None:
        at_root = np.arange(lines.cores) == collectives.root(lines.cores)
        run, sent = _fan_out(at_root.astype(np.int64)), int(lines.cores > 1)
    else:
        source, target = collectives.sends(algorithm, lines.cores).T
        run, sent = _crossings(source[None], target[None], lines.cores), lines.cores - 1
    return _pattern(lines.axis, run, sent, lines.runs, rows, columns, roots_of.roots if roots_of else None)


@lru_cache(maxsize=256)
def _kv_scatter(spread: TokenSharding, tokens: int, columns: int) -> Pattern:
    held = np.diff(np.minimum(spread.first_block(np.arange(spread.cores + 1)) * spread.block, tokens))
    return _pattern("y", _fan_out(held), tokens * (spread.cores > 1), 1, spread.cores, columns)


@lru_cache(maxsize=32)
def _product(
    algorithm: str, own: TokenSharding, other: TokenSharding, runs: int, source: bool, rows: int, columns: int
) -> Pattern:
    """One operand of a distributed GEMM, in the lines that cross one run of the other operand."""
    cores = np.arange(own.cores)
    if algorithm == "summa":
        run = _fan_out(np.diff(own.first_block(np.arange(own.cores + 1))))
        if not source:  # Partial sums take the multicast's links the other way.
            run = np.stack([np.roll(run[1], -1), np.roll(run[0], 1)])
        run = run.repeat(other.cores, axis=1)
        sent = np.full(other.cores, own.blocks * (min(own.cores - 1, 1) if source else own.cores - 1))
    else:
        along = ring(algorithm, own)
        home = own.home((ring(algorithm, other).last[:, None] + np.arange(own.blocks)) % own.blocks)
        place = np.broadcast_to(along.owner, home.shape)
        run = _crossings(home, place, own.cores) if source else _crossings(place, home, own.cores)
        run = run + own.blocks * _crossings(cores[None], along.successor[None], own.cores)
        sent = (home != place).sum(axis=1) + own.blocks * own.cores * (own.cores > 1)
    if own.axis == "x":
        return _pattern("x", run, int(sent.sum()), runs, rows, columns)
    run = np.pad(np.tile(run, (1, runs, 1)), ((0, 0), (0, columns - runs * other.cores), (0, 0)))
    return _pattern("y", run, int(sent.sum()) * runs, 1, rows, columns)
