"""An idle engine touches the next unused blocks of a CPU's pool, and no block that holds anything."""

import mmap

import pytest
import torch

from despina.engine.kv_cache.backing import LEAD_TOKENS, BlockBacker
from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.pool import KVLayout, KVPool
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec

BLOCK_SIZE = 128
LEAD = LEAD_TOKENS // BLOCK_SIZE


def touched_blocks(backer, pool):
    block_bytes = pool.cells.view(torch.uint8).view(pool.num_blocks + 1, -1)
    block_bytes.fill_(1)
    while backer.back_next():
        pass
    touched = (block_bytes == 0).any(dim=1).nonzero().flatten().tolist()
    assert not block_bytes[touched, :: mmap.PAGESIZE].any()
    return touched


@pytest.mark.parametrize("num_blocks", [LEAD + 5, 10 * LEAD])
def test_the_lead_follows_the_blocks_that_have_been_used(num_blocks):
    layout = KVLayout([AttentionLayer(AttentionSpec(1, 1, 16))] * 2, BLOCK_SIZE)
    pool = KVPool(layout, num_blocks, torch.device("cpu"))
    block_pool = BlockPool(num_blocks)
    backer = BlockBacker(pool, block_pool)
    assert touched_blocks(backer, pool) == list(range(LEAD))

    block_pool.release(block_pool.acquire(2, []))
    block_pool.acquire(1, [])
    assert touched_blocks(backer, pool) == [LEAD, LEAD + 1]

    block_pool.acquire(LEAD + 3, [])
    assert touched_blocks(backer, pool) == list(range(LEAD + 4, min(2 * LEAD + 4, num_blocks)))
