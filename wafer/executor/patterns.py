"""Who sends to whom along a stage's rows or columns, as the tables that the communication kernels follow."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np

from waferscale.wafer.ir import collectives
from waferscale.wafer.ir.memory import Axis, Ints, TokenSharding
from waferscale.wafer.ir.program import Group
from waferscale.wafer.ir.rings import ring
from waferscale.wafer.kernels import BUNDLE_PARTS, LANES

_remembered = lru_cache(maxsize=256)


@dataclass(frozen=True, eq=False)
class MessageTable:
    """`table` is [variants, messages, 4]: the sender and its slot, then the receiver and its slot.

    A multicast has instead the first core that it reaches and the one past the last. A slot is as large as a message.
    """

    axis: Axis
    table: Ints
    varies: Literal["never", "by line", "by round"] = "never"
    multicast: bool = False
    runs: int = 1
    """A reduction has this many roots on a line."""

    @cached_property
    def cores(self) -> int:
        """How long a line must be."""
        return int((self.table + np.array([1, 0, 1, 0]))[..., [0, 2, 3] if self.multicast else [0, 2]].max(initial=0))

    @cached_property
    def sending_panels(self) -> frozenset[int]:
        return frozenset((self.table[..., 0] // LANES).ravel().tolist())

    @cached_property
    def bundles(self) -> Ints:
        """Independent messages of a row, as vectors carry them: together if as far and between the same panels.

        A bundle is the receivers' panel and slot, and then its parts. A part is the senders' panel and slot, the lanes
        from receiver to sender, and a bit for each receiving lane.
        """
        arriving: dict[tuple[int, int], Counter[tuple[int, int, int]]] = defaultdict(Counter)
        for sender, sent, receiver, received in self.table[0].tolist():
            (panel, lane), (to_panel, to_lane) = divmod(sender, LANES), divmod(receiver, LANES)
            arriving[to_panel, received][panel, sent, lane - to_lane] |= 1 << to_lane
        bundles = []
        for receivers, lanes in sorted(arriving.items()):
            parts = [(*senders, bits) for senders, bits in lanes.items()]
            parts += parts[-1:] * (-len(parts) % BUNDLE_PARTS)  # A part that is repeated changes nothing.
            bundles += [(*receivers, *row) for row in np.reshape(parts, (-1, 4 * BUNDLE_PARTS))]
        return np.array(bundles, np.int64)


def _table(columns: tuple[Ints | int, ...], cores: int = 0, runs: int = 1, multicast: bool = False) -> Ints:
    """Repeat the messages of one run for each of a line's runs."""
    one = np.stack(np.broadcast_arrays(*map(np.atleast_2d, columns)), axis=-1).astype(np.int64)
    step = np.array([cores, 0, cores, cores * multicast])
    return np.concatenate([one + run * step for run in range(runs)], axis=1)


def _homes(sharding: TokenSharding) -> tuple[Ints, Ints]:
    """Each block's core, and its slot there."""
    blocks = np.arange(sharding.blocks)
    return sharding.home(blocks), blocks - sharding.first_block(sharding.home(blocks))


@_remembered
def reduction(lines: Group, algorithm: str) -> MessageTable:
    senders, receivers = collectives.sends(algorithm, lines.cores, lines.root_at).T
    return MessageTable(lines.axis, _table((senders, 0, receivers, 0), lines.cores, lines.runs), runs=lines.runs)


@_remembered
def from_root(lines: Group) -> MessageTable:
    columns = lines.root, 0, 0, lines.cores
    return MessageTable(lines.axis, _table(columns, lines.cores, lines.runs, multicast=True), multicast=True)


@_remembered
def scattering(sharding: TokenSharding, tokens: int, rows: int) -> MessageTable:
    home = sharding.home(np.arange(tokens) // sharding.block)
    slot = np.arange(tokens) - sharding.first_block(home) * sharding.block
    return MessageTable("y", _table((home, slot, 0, rows)), multicast=True)


class Way(NamedTuple):
    """How one operand of a distributed GEMM travels on some `lines`: to or from its places, and round its ring."""

    sharding: TokenSharding
    lines: range
    alignment: MessageTable
    shift: MessageTable


@_remembered
def ring_order(algorithm: str, sharding: TokenSharding) -> Ints:
    """List a run's cores twice in the order of their ring, and then each one's place in that order."""
    order = np.argsort(ring(algorithm, sharding).last)
    return np.concatenate([order, order, np.argsort(order)])


def ring_slots(sharding: TokenSharding) -> int:
    """A core's queue is a circle of this many blocks. In round r it starts at slot r, with the block to compute on."""
    return int(sharding.slots // sharding.block) + 1


@_remembered
def alignment(algorithm: str, sharding: TokenSharding, crossing: TokenSharding, runs: int, back: bool) -> MessageTable:
    """Blocks go from their homes to their starting places, or `back` from there after the last round."""
    own = ring(algorithm, sharding)
    place = (np.arange(sharding.blocks) - ring(algorithm, crossing).last[:, None]) % sharding.blocks
    core = own.owner[place]
    queued = core, (own.last[core] - place + back * sharding.blocks) % ring_slots(sharding)
    columns = (*queued, *_homes(sharding)) if back else (*_homes(sharding), *queued)
    return MessageTable(sharding.axis, _table(columns, sharding.cores, runs), "by line")


@_remembered
def shift(algorithm: str, sharding: TokenSharding, runs: int) -> MessageTable:
    """Each core sends the head of its queue to the free slot behind its successor's."""
    own = ring(algorithm, sharding)
    columns = np.arange(sharding.cores), 0, own.successor, np.bincount(own.owner)[own.successor]
    return MessageTable(sharding.axis, _table(columns, sharding.cores, runs))


@_remembered
def from_home(sharding: TokenSharding, runs: int) -> MessageTable:
    home, slot = _homes(sharding)
    table = _table((home[:, None], slot[:, None], 0, sharding.cores), sharding.cores, runs, multicast=True)
    return MessageTable(sharding.axis, table, "by round", multicast=True)


@_remembered
def towards_home(sharding: TokenSharding, runs: int) -> MessageTable:
    """Partial sums flow up from the first core, then down from the last."""
    home, turn = _homes(sharding)[0][:, None], np.arange(sharding.cores - 1)
    senders = np.where(turn < home, turn, sharding.cores - 1 - (turn - home))
    columns = senders, 0, senders + np.where(turn < home, 1, -1), 0
    return MessageTable(sharding.axis, _table(columns, sharding.cores, runs), "by round", runs=runs)


@_remembered
def kept_at_home(sharding: TokenSharding, runs: int) -> MessageTable:
    home, slot = (column[:, None] for column in _homes(sharding))
    return MessageTable(sharding.axis, _table((home, 0, home, slot), sharding.cores, runs), "by round")
