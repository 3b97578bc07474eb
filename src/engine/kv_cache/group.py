"""A KV group, and how many blocks a request needs in it."""

from collections.abc import Iterable
from dataclasses import dataclass

from despina.engine.kv_cache.kinds.attention import FullAttention
from despina.engine.kv_cache.kinds.base import CacheKind

_FULL_ATTENTION = FullAttention()


@dataclass(frozen=True, slots=True)
class KVGroup:
    """Layers that keep the same kind of cache, and so share a block table.

    The blocks of all groups have one size in bytes. So a group that keeps less for each token fits more
    tokens in a block.
    """

    block_tokens: int  # a multiple of the block size
    kind: CacheKind = _FULL_ATTENTION
    # This many entries in a row share their blocks, unless there is a reason to save one; see saves.py.
    save_stride: int = 1

    @property
    def save_interval(self) -> int:
        """The tokens from one regular save to the next."""
        return self.block_tokens * self.save_stride

    def num_blocks(self, num_tokens: int, num_cross_keys: int = 0) -> int:
        """Return the length of the block table of a request with these numbers of tokens and cross keys."""
        num_entries = num_tokens if self.kind.follows_text else num_cross_keys
        num_started = -(-num_entries // self.block_tokens)
        return num_started * self.kind.width

    def num_kept_blocks(self, num_tokens: int, num_cross_keys: int = 0) -> int:
        """Return how many different blocks such a table has, with only the regular saves."""
        width = self.kind.width
        num_entries = self.num_blocks(num_tokens, num_cross_keys) // width
        return -(-num_entries // self.save_stride) * width

    def num_full_blocks(self, num_tokens: int) -> int:
        return num_tokens // self.block_tokens * self.kind.width

    def first_token(self, block_index: int) -> int:
        """Return the position of the first token in a block table's block."""
        return block_index // self.kind.width * self.block_tokens

    def max_blocks_held(self, num_tokens: int, lag: float) -> int:
        """Return the most blocks that `num_tokens` of text hold at once, if released `lag` tokens late."""
        reach = self.kind.reach
        if reach is None:
            return self.num_blocks(num_tokens)
        num_held = min(num_tokens, reach + lag + self.save_interval)
        return self.num_kept_blocks(int(num_held))


def can_roll_back(groups: Iterable[KVGroup]) -> bool:
    """Return whether a step may write proposals to all of `groups`, although some may be rejected.

    If not, a step leaves nothing of its proposals in the cache, and the next one computes the accepted again.
    """
    return all(group.kind.can_roll_back for group in groups)
