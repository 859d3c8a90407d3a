"""A replica's prefix cache: blocks of prompts' KV cache, kept by hash and evicted in LRU order."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


class PrefixCache:
    """Blocks of running requests are pinned. The others keep the memory that those leave, and then move to the host."""

    def __init__(self, host_blocks: int) -> None:
        self._pinned: Counter[int] = Counter()
        self._unpinned: OrderedDict[int, None] = OrderedDict()
        self._on_host: OrderedDict[int, None] = OrderedDict()
        self._host_blocks = host_blocks

    def match(self, blocks: Sequence[int]) -> tuple[int, int]:
        """Count the leading blocks that are cached, and those of them that are only in host memory."""
        found = on_host = 0
        for block in blocks:
            if block not in self._pinned and block not in self._unpinned:
                if block not in self._on_host:
                    break
                on_host += 1
            found += 1
        return found, on_host

    def pin(self, blocks: Sequence[int]) -> None:
        self._pinned.update(blocks)
        for block in blocks:
            self._unpinned.pop(block, None)
            self._on_host.pop(block, None)

    def unpin(self, blocks: Sequence[int]) -> None:
        """A prompt's last blocks are evicted first, as they are of no use without those before them."""
        for block in reversed(blocks):
            self._pinned[block] -= 1
            if not self._pinned[block]:
                del self._pinned[block]
                self._unpinned[block] = None

    def evict(self, room_blocks: int) -> None:
        while len(self._unpinned) > room_blocks:
            self._on_host[self._unpinned.popitem(last=False)[0]] = None
        while len(self._on_host) > self._host_blocks:
            self._on_host.popitem(last=False)
