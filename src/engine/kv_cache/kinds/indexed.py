"""Indexed (sparse) attention, in which a query reads only the keys that an indexer scores highest."""

from dataclasses import dataclass
from typing import NamedTuple

from despina.engine.kv_cache.kinds.attention import FullAttention
from despina.engine.kv_cache.kinds.latent import LatentAttention
from despina.errors import LoadError


class Indexer(NamedTuple):
    """An indexer's sizes. It keeps one small key for each pool of neighbouring tokens."""

    top_k: int  # in pools
    pool_size: int
    num_heads: int  # of its queries
    size: int
    rotary_size: int
    is_interleaved: bool  # its RoPE pairs neighbours, and not halves

    def check_block_size(self, block_size: int) -> None:
        """Refuse blocks that would cut a pool."""
        if block_size % self.pool_size:
            raise LoadError(
                f"`block_size` is {block_size}; it must be a multiple of {self.pool_size}, "
                "the number of tokens that the model's indexer scores together"
            )


@dataclass(frozen=True)
class IndexedAttention(FullAttention):
    """A token keeps its key and value as usual, and its index keys lie in the same block.

    Any earlier key may be chosen, so none is released. A layer without an indexer of its own reads what the
    last one has chosen.
    """

    indexer: Indexer


@dataclass(frozen=True)
class IndexedLatentAttention(IndexedAttention, LatentAttention):
    """The same, for tokens that keep latents, as in DeepSeek-V3.2."""
