"""What the scheduler may use: the KV pool and its groups, and each step's budgets. Plain data."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from despina.engine.request import Prompt


class KVGroup(NamedTuple):
    """Layers that keep the same KV, and so share a block table. All groups' blocks have one byte size."""

    block_tokens: int  # a multiple of the block size: a group with less KV for a token fits more in a block
    window: int | None = None  # a token sees this many keys, its own included
    chunk: int | None = None  # a token sees the keys since the last multiple of this
    is_cross: bool = False  # it holds the keys of a prompt's media, written at admission
    # Above 0, it holds recurrent states, of this many blocks each. For every `block_tokens` tokens, the table
    # has the state after the latest of them. A token reads the state of the one before: a window of 2.
    state_blocks: int = 0

    @property
    def width(self) -> int:
        """The blocks that each `block_tokens` tokens take."""
        return self.state_blocks or 1

    @property
    def reach(self) -> int | None:
        return self.window or self.chunk

    def first_key(self, position: int) -> int:
        """Return the first key that the token at `position` sees."""
        if self.window:
            return max(0, position + 1 - self.window)
        return position - position % self.chunk if self.chunk else 0

    def num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens) * self.width

    def num_full_blocks(self, num_tokens: int) -> int:
        return num_tokens // self.block_tokens * self.width

    def first_token(self, block_index: int) -> int:
        return block_index // self.width * self.block_tokens


@dataclass(frozen=True)
class SchedulerLimits:
    num_blocks: int
    block_size: int
    max_num_reqs: int
    token_budget: int
    prefix_caching: bool = True
    chunked_prefill: bool = True
    kv_groups: tuple[KVGroup, ...] = ()  # by default, one of full attention
    num_adapter_slots: int = 0
    # The most prompt tokens in a step that also has decodes. Encoder work counts, as tokens of equal cost.
    prefill_budget: float = math.inf
    keys_per_token: float = math.inf  # attending to this many keys costs as much as one more token
    encoder_adapters: frozenset[int] = frozenset()  # those that change the embeddings of media

    @property
    def groups(self) -> tuple[KVGroup, ...]:
        return self.kv_groups or (KVGroup(self.block_size),)

    def token_cost(self, position: int) -> float:
        return 1 + position / self.keys_per_token

    def num_cross_blocks(self, prompt: Prompt) -> int:
        return sum(group.num_blocks(prompt.num_cross_keys) for group in self.groups if group.is_cross)

    def num_text_blocks(self, num_tokens: int, longest_chunk: float) -> int:
        """Return the most blocks that `num_tokens` need at once, in chunks of up to `longest_chunk`."""
        # A window's blocks are released at block boundaries, and a step late.
        lag = longest_chunk + self.block_size + 2
        total = 0
        for group in self.groups:
            held = min(num_tokens, group.reach + lag + group.block_tokens) if group.reach else num_tokens
            total += 0 if group.is_cross else group.num_blocks(int(held))
        return total

    def max_tokens(self, prompt: Prompt | None = None) -> int:
        """Return the longest request with `prompt` that fits the pool alone. Its last token needs no KV."""
        spans = prompt.bidirectional_spans if prompt else ()
        longest = self.token_budget + max((end - start for start, end in spans), default=0)
        num_blocks = self.num_blocks - (self.num_cross_blocks(prompt) if prompt else 0)
        return _max_tokens(self, num_blocks, longest if self.chunked_prefill else math.inf)


@lru_cache(maxsize=256)
def _max_tokens(limits: SchedulerLimits, num_blocks: int, longest_chunk: float) -> int:
    return bisect_right(range(1 << 31), num_blocks, key=lambda n: limits.num_text_blocks(n, longest_chunk))


class Ready(NamedTuple):
    context_length: int
    limits: SchedulerLimits
    can_generate: bool = True
