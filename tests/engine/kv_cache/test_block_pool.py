import pytest

from despina.engine.kv_cache.block_pool import BlockPool


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_pool_reuses_touched_blocks_first_and_evicts_cached_ones_last(is_cached):
    pool = BlockPool(4)
    first = pool.acquire(2, [])
    if is_cached:
        pool.cache_full_block(0, b"head")
        pool.cache_full_block(1, b"tail")
    pool.release(first)
    assert pool.acquire(3, []) == ([2, 3, 1] if is_cached else [0, 1, 2])
    assert [pool.find(b"head"), pool.find(b"tail")] == [0 if is_cached else None, None]
