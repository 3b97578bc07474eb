"""The kind of cache that holds the keys of an indexer, which chooses what indexed attention reads."""

from dataclasses import dataclass

from despina.engine.kv_cache.kinds.attention import FullAttention


@dataclass(frozen=True)
class IndexKeys(FullAttention):
    """Each token stores one index key, and scores all those up to its own."""

    num_tensors = 1
