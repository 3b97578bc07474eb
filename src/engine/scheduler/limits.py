"""What the scheduler may use: the KV pool and its groups, and each step's budgets. Plain data."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.group import KVGroup, can_roll_back
from despina.engine.kv_cache.manager import KVManager
from despina.engine.kv_cache.saves import NUM_SPARE_STATES
from despina.engine.request import AdapterIdentity, Prompt

_MAX_LENGTH = 1 << 31  # positions are int32


@dataclass(frozen=True)
class SchedulerLimits:
    """The sizes that start-up has chosen. The frontend has them too, to refuse what could never run."""

    num_blocks: int
    block_size: int
    max_num_reqs: int
    token_budget: int
    prefix_caching: bool = True
    chunked_prefill: bool = True
    kv_groups: tuple[KVGroup, ...] | None = None  # by default one of full attention; empty for no cache
    num_adapter_slots: int = 0
    # The most prompt tokens in a step that also has decodes. Encoder work counts, as tokens of equal cost.
    prefill_budget: float = math.inf
    keys_per_token: float = math.inf  # attending to this many keys costs as much as one more token
    encoder_adapters: frozenset[int] = frozenset()  # those that change the embeddings of media
    adapter_identities: dict[int, AdapterIdentity] = field(default_factory=dict, hash=False)  # by number
    reports_block_events: bool = False  # each step's outputs name the blocks that were stored and evicted

    @property
    def groups(self) -> tuple[KVGroup, ...]:
        if self.kv_groups is None:
            return (KVGroup(self.block_size),)
        return self.kv_groups

    @property
    def can_roll_back(self) -> bool:
        return can_roll_back(self.groups)

    @property
    def has_kv_cache(self) -> bool:
        """If not, each request is done in one step, and `num_blocks` is the size of a scratch buffer."""
        return not any(group.kind.lasts_one_step for group in self.groups)

    def new_kv_manager(self) -> KVManager:
        pool = BlockPool(self.num_blocks, self.reports_block_events)
        return KVManager(pool, self.groups, self.block_size, self.prefix_caching, self.max_tokens_with_spares)

    def token_cost(self, position: int) -> float:
        """Return the work for the prompt token at `position`, where that for the first token is 1."""
        return 1 + position / self.keys_per_token

    def num_cross_blocks(self, prompt: Prompt) -> int:
        """Return the blocks that `prompt` needs apart from its text."""
        num_keys = prompt.num_cross_keys
        return sum(group.num_blocks(0, num_keys) for group in self.groups)

    def num_text_blocks(self, num_tokens: int, longest_chunk: float) -> int:
        """Return the most blocks that `num_tokens` need at once, in chunks of up to `longest_chunk`."""
        # A window's blocks are released at block boundaries, and a step late.
        lag = longest_chunk + self.block_size + 2
        return sum(group.max_blocks_held(num_tokens, lag) for group in self.groups)

    def max_tokens(self, prompt: Prompt | None = None) -> int:
        """Return the longest request with `prompt` that fits the pool alone. Its last token needs no KV."""
        return self._max_tokens_in(self.num_blocks, prompt)

    def max_tokens_with_spares(self, prompt: Prompt) -> int:
        """Return the longest request with `prompt` that also has room for further saves of its state."""
        state_blocks = sum(group.kind.width for group in self.groups if group.save_stride > 1)
        return self._max_tokens_in(self.num_blocks - NUM_SPARE_STATES * state_blocks, prompt)

    def _max_tokens_in(self, num_blocks: int, prompt: Prompt | None) -> int:
        longest_chunk: float = self.token_budget
        if prompt:
            num_blocks -= self.num_cross_blocks(prompt)
            span_lengths = [end - start for start, end in prompt.bidirectional_spans]
            longest_chunk += max(span_lengths, default=0)
        if not self.chunked_prefill:
            longest_chunk = math.inf
        return _max_tokens(self, num_blocks, longest_chunk)


@lru_cache(maxsize=256)
def _max_tokens(limits: SchedulerLimits, num_blocks: int, longest_chunk: float) -> int:
    def blocks_needed(num_tokens: int) -> int:
        return limits.num_text_blocks(num_tokens, longest_chunk)

    return bisect_right(range(_MAX_LENGTH), num_blocks, key=blocks_needed)


class Ready(NamedTuple):
    """The engine core's message that its model has loaded, and what it can serve."""

    context_length: int
    limits: SchedulerLimits
    can_generate: bool = True
    speculates: bool = False
