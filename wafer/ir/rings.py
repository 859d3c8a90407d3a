"""How blocks of tokens travel during a distributed GEMM, on any rectangle.

"meshgemm" and "cannon" turn each run of cores into a ring with one place for each block. A core computes on the last of
its places, `Ring.last`, and the ones before it are its queue: so the shorter side of a rectangle, with several blocks
to a core, keeps step with the longer one. In the line whose crossing ring has `last` = k, place z starts with block
(k + z) % blocks. Both operands of a core therefore hold the same block, and still do after every place has passed its
block to the next. A matmul is:

1. align: each source block goes from its home core to its starting place, and the target's places are zeroed;
2. `blocks` times: compute, then shift both rings by one place, which is one message from each core to the next;
3. return: each target block goes from its place, which is again its starting place, to its home core.

"cannon" rings run straight and close with a leap across the whole run; "meshgemm" folds them into leaps of 2.

"summa" has no ring. In round b the home of source block b multicasts it along its run, every core computes, and the
partial sums flow from both ends of the crossing run, each core adding and passing on, to the home of target block b.

Every block is one message, padded or not, and a block that stays on its core is no message.
"""

from dataclasses import dataclass

import numpy as np

from waferscale.wafer.ir.memory import Ints, TokenSharding


@dataclass(frozen=True)
class Ring:
    successor: Ints
    """For each core of a run, the core that it sends to."""
    last: Ints
    """For each core, the place that it computes on."""
    owner: Ints
    """For each place, its core."""


def ring(algorithm: str, sharding: TokenSharding) -> Ring:
    order = np.arange(sharding.cores, dtype=np.int64)
    if algorithm == "meshgemm":
        order = np.concatenate([order[::2], order[1::2][::-1]])
    successor, last = np.empty_like(order), np.empty_like(order)
    successor[order] = np.roll(order, -1)
    last[order] = sharding.first_block(np.arange(1, sharding.cores + 1)) - 1
    return Ring(successor, last, order[sharding.home(np.arange(sharding.blocks))])
