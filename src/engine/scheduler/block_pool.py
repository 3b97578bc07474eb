"""Hands out KV blocks, and finds computed ones again by key."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # A stack, so that memory already touched is used again before any that is not.
        self._blank = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed but not held; evicted oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest run of `keys` from the start."""
        blocks = []
        for key in keys:
            if (block := self._block_by_hash.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, num_new: int, cached: list[int]) -> list[int] | None:
        """Hold `cached` and `num_new` further blocks, and return them all. None if they do not fit."""
        if num_new + sum(block in self._idle for block in cached) > self.num_free:
            return None
        for block in cached:
            self._idle.pop(block, None)
        blocks = cached + [self._take_free() for _ in range(num_new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that it is evicted first: it is useless without those before it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._hash_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def cache_full_block(self, block: int, key: bytes) -> None:
        """Let other requests find a full block whose KV has been computed."""
        if key not in self._block_by_hash:
            self._block_by_hash[key] = block
            self._hash_by_block[block] = key

    def _take_free(self) -> int:
        if self._blank:
            return self._blank.pop()
        block, _ = self._idle.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
