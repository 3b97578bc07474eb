"""Finds the parts of the KV pools that the engine lets programs race in, as it uses no result from them."""

from weakref import WeakKeyDictionary

from despina.engine.kv_cache.pool import KVPool
from tests.support.emulated_gpu.kernel import Region, region_of

_regions = WeakKeyDictionary[KVPool, list[Region]]()
_construct = KVPool.__init__


def construct_noted_pool(pool: KVPool, *arguments: object) -> None:
    """Stand in for the constructor of KVPool."""
    _construct(pool, *arguments)
    _regions[pool] = _scratch_of(pool)


def _scratch_of(pool: KVPool) -> list[Region]:
    if pool.num_blocks == 1:  # In the warm-up and the profile run, all requests share this block.
        return [region_of(pool.cells)]
    # All padding rows of a graph write to the spare block, which is the last.
    num_planes = 1 if pool.has_whole_blocks else pool.layout.num_planes
    by_block = pool.cells.view(num_planes, pool.num_blocks + 1, -1)
    return [region_of(plane[-1]) for plane in by_block]


def scratch_regions() -> list[Region]:
    return [region for regions in _regions.values() for region in regions]
