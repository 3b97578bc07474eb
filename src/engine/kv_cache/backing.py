"""Has the system back the next blocks of a CPU's KV pool while the engine is idle.

The pool takes memory only as it is written to. A prompt that is the first to write to its blocks would wait
for the system to clear their pages, which takes up to a tenth of a small model's prefill.
"""

import mmap

from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.pool import KVPool

LEAD_TOKENS = 1024  # whose blocks are kept ready


class BlockBacker:
    """Writes to the pages of the blocks that will be handed out next, of those that never have been."""

    def __init__(self, pool: KVPool, block_pool: BlockPool) -> None:
        self._pool = pool
        self._block_pool = block_pool
        is_backed_lazily = pool.cells.device.type == "cpu" and pool.has_whole_blocks
        self._lead = pool.layout.blocks_to_keep(LEAD_TOKENS) if is_backed_lazily else 0
        self._num_backed = 0

    def back_next(self) -> bool:
        """Back one more block. Return False if enough are ready."""
        first_unused = self._block_pool.num_ever_used
        block = max(self._num_backed, first_unused)
        if block >= min(first_unused + self._lead, self._block_pool.num_blocks):
            return False
        self._pool.block_bytes[:, block, :: mmap.PAGESIZE] = 0
        self._num_backed = block + 1
        return True
