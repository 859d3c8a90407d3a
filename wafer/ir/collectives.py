"""Reductions and multicasts on a line of cores: who sends to whom, and how many cycles it takes.

The root is in the middle, unless `root_at` says where. A core takes one wavelet a cycle from its ramp, so it receives
its inputs one after another, in the order of `sends`. It adds the early ones into SRAM, and passes each sum on as the
last input arrives.

A reduction of B wavelets therefore ends B - 1 cycles after the longest path from a leaf to the root, where a send
costs its hops and two ramps, and B more for each input that its receiver takes later. The functions here give that
path in closed form. They hold no fitted overhead.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from waferscale.wafer.hardware.spec import Hardware
from waferscale.wafer.ir.memory import Size, most

ALGORITHMS = ("chain", "tree", "two-phase", "star")


def root(cores: int, root_at: int | None = None) -> int:
    """Give the core that ends up with the sum, and from which a multicast starts."""
    return (cores - 1) // 2 if root_at is None else root_at


@lru_cache(maxsize=1024)
def sends(algorithm: str, cores: int, root_at: int | None = None) -> NDArray[np.int64]:
    """The (source, destination) pairs of a reduction, in an order in which they can run. Read-only.

    Every core but the root sends once, after all that it receives. In a star it sends to the root, nearest first.
    Otherwise the root and its shorter side reduce to the root, the longer side reduces to its inner end, and that core
    then sends its sum to the root. A root at the end of the line reduces with the only side that it has.
    """
    at, far = root(cores, root_at), _farthest(cores, root_at)
    longer = 1 if at <= root(cores) else -1

    def side(end: int, outwards: int, count: int) -> list[tuple[int, int]]:
        return [(end + outwards * a, end + outwards * b) for a, b in _half_sends(algorithm, count)]

    if algorithm == "star":
        others = sorted(set(range(cores)) - {at}, key=lambda core: (abs(core - at), core))
        pairs = [(core, at) for core in others]
    elif far == cores - 1:
        pairs = side(at, longer, cores)
    else:
        pairs = [*side(at, -longer, cores - far), *side(at + longer, longer, far), (at + longer, at)]
    result = np.array(pairs, dtype=np.int64).reshape(-1, 2)
    result.flags.writeable = False
    return result


@lru_cache(maxsize=1024)
def reduce_colors(algorithm: str, cores: int, root_at: int | None = None) -> int:
    """The colors that the busiest router needs: one for each send that starts at, ends at or passes it."""
    pairs = sends(algorithm, cores, root_at)
    starts = np.bincount(pairs.min(axis=1), minlength=cores + 1)
    ends = np.bincount(pairs.max(axis=1) + 1, minlength=cores + 1)
    return int(np.cumsum(starts - ends).max())


def reduce_cycles(algorithm: str, cores: Size, wavelets: Size, hw: Hardware, root_at: int | None = None) -> Size:
    """Cycles until the root holds the sum of `wavelets` wavelets from every core. Arrays broadcast together."""
    hop, ramps, far = hw.hop_cycles, ramps_cycles(hw), _farthest(cores, root_at)
    if algorithm == "star":
        # Either the root's ramp is busy from the first arrival on, or it waits for the farthest cores.
        path = ramps + most(hop + (cores - 2) * wavelets, far * hop + (2 * far == cores - 1) * wavelets)
    elif root_at is not None and far == cores - 1:
        path = _HALF_PATHS[algorithm](cores, wavelets, hop, ramps)
    else:
        half_path, own = _HALF_PATHS[algorithm], cores - far
        path = most(
            half_path(most(far, 1), wavelets, hop, ramps) + hop + ramps,
            (half_path(own, wavelets, hop, ramps) + wavelets) * (own > 1),
        )
    return (path + wavelets - 1.0) * ((cores > 1) & (wavelets > 0))


def multicast_cycles(cores: Size, wavelets: Size, hw: Hardware, root_at: int | None = None) -> Size:
    """Cycles until both ends of the line hold the root's `wavelets` wavelets. Arrays broadcast together."""
    way = _farthest(cores, root_at) * hw.hop_cycles + ramps_cycles(hw)
    return (way + wavelets - 1.0) * ((cores > 1) & (wavelets > 0))


def ramps_cycles(hw: Hardware) -> int:
    """What a wavelet takes besides its hops: the ramp up, the ramp down, and a cycle in the receiving core."""
    return 2 * hw.ramp_cycles + 1


def _farthest(cores: Size, root_at: int | None) -> Size:
    """Give the hops from the root to the farther end of the line."""
    return cores // 2 if root_at is None else max(root_at, cores - 1 - root_at)


def _half_sends(algorithm: str, cores: int) -> list[tuple[int, int]]:
    """A reduction to core 0 of a line."""
    inwards = range(cores - 1, 0, -1)
    if algorithm == "chain":
        return [(core, core - 1) for core in inwards]
    if algorithm == "tree":
        return [(core, core & (core - 1)) for core in sorted(inwards, key=lambda core: core & -core)]
    if algorithm == "two-phase":
        group = int(_group_size(cores))
        members = [(core, core - 1) for core in inwards if core % group]
        return members + [(core, core - group) for core in inwards if core % group == 0]
    raise KeyError(algorithm)


def _group_size(cores: Size) -> Size:
    return -(-(cores**0.5) // 1)


def _chain_path(cores: Size, wavelets: Size, hop: int, ramps: int) -> Size:
    return (cores - 1) * (hop + ramps)


def _tree_path(cores: Size, wavelets: Size, hop: int, ramps: int) -> Size:
    """In each round a partial sum either moves, or stays while its core takes that round's input."""
    last = cores - 1
    rounds = int(last.max(initial=0) if isinstance(last, np.ndarray) else last).bit_length()
    full = hop + ramps  # the longest path of a complete tree with the rounds so far
    path = (last & 1) * full  # the same for the incomplete tree at the far end
    for bit in range(1, rounds):
        send = (hop << bit) + ramps
        path = path + (last >> bit & 1) * most(send, full + wavelets - path)
        full = full + most(send, wavelets)
    return path


def _two_phase_path(cores: Size, wavelets: Size, hop: int, ramps: int) -> Size:
    """The longest path starts in the farthest group, which may be short, or in the full group before it."""
    group = _group_size(cores)
    leaps = (cores - 1) // group
    step, leap = hop + ramps, group * hop + ramps
    farthest = (cores - 1 - leaps * group) * step + leaps * leap
    return most(farthest, ((group - 1) * step + wavelets + (leaps - 1) * leap) * (leaps > 0))


_HALF_PATHS = {"chain": _chain_path, "tree": _tree_path, "two-phase": _two_phase_path}
