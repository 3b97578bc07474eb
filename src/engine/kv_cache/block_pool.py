"""The pool of KV blocks: allocation, reference counts and the prefix cache."""

from collections import OrderedDict
from collections.abc import Callable

from despina.engine.kv_cache.block_log import BlockLog


class BlockPool:
    """Hands out block numbers. A cached block that nobody references counts as free, and is evicted last."""

    def __init__(self, num_blocks: int, reports_events: bool = False) -> None:
        """With `reports_events`, the blocks that are stored and evicted are noted in `log`."""
        self.num_blocks = num_blocks
        # The KVManager notes the stored blocks, as it knows their tokens.
        self.log = BlockLog() if reports_events else None
        # It is told of each cached block, and its hash, just before that is evicted to be handed out again.
        self.on_reuse: Callable[[int, bytes], None] | None = None
        self.num_ever_used = 0  # blocks are first handed out in the order of their numbers
        self._ref_counts = [0] * num_blocks
        # Free blocks without a hash. A stack, so that memory already touched is reused first.
        self._uncached = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but unreferenced; oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._uncached) + len(self._evictable)

    @property
    def usage(self) -> float:
        """The share of the blocks that are referenced. A model with no cache may have no blocks."""
        if self.num_blocks == 0:
            return 0.0
        return 1 - self.num_free / self.num_blocks

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def shortfall(self, num_new: int, cached: list[int]) -> int:
        """Return how many more blocks must be free for `acquire` to succeed."""
        num_needed = num_new
        for block in cached:
            if block in self._evictable:  # it counts as free until it is referenced
                num_needed += 1
        return max(0, num_needed - self.num_free)

    def acquire(self, num_new: int, cached: list[int]) -> list[int] | None:
        """Reference `cached`, allocate `num_new` more, and return them all, or None if they do not fit."""
        if self.shortfall(num_new, cached):
            return None
        for block in cached:
            self._evictable.pop(block, None)
        blocks = cached + [self._take_free() for _ in range(num_new)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        """Drop a reference to each of `blocks`. The last is evicted first: it is useless without the rest."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._hash_by_block:
                self._evictable[block] = None
            else:
                self._uncached.append(block)

    def cache_full_block(self, block: int, block_hash: bytes) -> bool:
        """Add a full and computed `block` to the prefix cache. Return False if that has its hash already."""
        if block_hash in self._block_by_hash:
            return False
        self._block_by_hash[block_hash] = block
        self._hash_by_block[block] = block_hash
        return True

    def refresh(self, block_hash: bytes) -> None:
        """Make a cached block the last to be evicted. It may have been evicted already."""
        block = self._block_by_hash.get(block_hash)
        if block is not None and block in self._evictable:
            self._evictable.move_to_end(block)

    def expire(self, block_hash: bytes) -> None:
        """Make a cached block the first to be evicted, unless it is referenced."""
        block = self._block_by_hash[block_hash]
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def evict(self, block_hash: bytes) -> None:
        """Take a block out of the prefix cache, if it is there. Those that reference it keep it."""
        block = self._block_by_hash.get(block_hash)
        if block is None:
            return
        self._forget(block)
        if block in self._evictable:
            del self._evictable[block]
            self._uncached.append(block)

    def _take_free(self) -> int:
        if self._uncached:
            block = self._uncached.pop()
            self.num_ever_used = max(self.num_ever_used, block + 1)
            return block
        block, _ = self._evictable.popitem(last=False)
        if self.on_reuse:
            self.on_reuse(block, self._hash_by_block[block])
        self._forget(block)
        return block

    def _forget(self, block: int) -> None:
        block_hash = self._hash_by_block.pop(block)
        del self._block_by_hash[block_hash]
        if self.log:
            self.log.evicted(block_hash)
