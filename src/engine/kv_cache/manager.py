"""Allocates every KV group's blocks from one pool, and finds the prefix that all groups have cached."""

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

from despina.engine.kv_cache.block_log import media_in, summarize_group
from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.kv_cache.group import KVGroup
from despina.engine.kv_cache.saves import EVERY_ENTRY, ChosenSaves, Saves
from despina.engine.kv_cache.sequence import CachedSequence
from despina.engine.request import BlockStored, Prompt

NO_BLOCK = 0  # stands in a block table where a window has passed; nothing reads it

NewBlock = tuple[int, int, int]  # request index, group, block


class GroupNeeds(NamedTuple):
    """The block table that a sequence would get in one KV group."""

    first_block: int  # it needs none of the blocks before this one
    cached: list[int]
    length: int
    saves: Saves


class Needs(NamedTuple):
    """The blocks that a sequence needs at its admission."""

    by_group: list[GroupNeeds]
    reused: list[int]  # the cached blocks of all groups
    num_new: int


class PrefixBlock(NamedTuple):
    """A block that the token after a prefix reads."""

    group: int
    block_index: int  # in the group's table
    key: bytes
    block: int | None  # None unless it is in the prefix cache


KeyTest = Callable[[bytes], bool]


def _first_block(group: KVGroup, sequence: CachedSequence, position: int) -> int:
    """Return the first of the group's blocks that the tokens from `position` on still read."""
    first_key = group.kind.first_key(position)
    if first_key == 0 or group.save_stride > 1:  # a state does not look back to the start of a span
        return group.num_full_blocks(first_key)
    for start, end in sequence.request.prompt.bidirectional_spans:
        if start <= position < end:
            first_key = min(first_key, start)
    return group.num_full_blocks(first_key)


class KVManager:
    """Keeps the block tables of the running sequences. Each group's kind says which blocks they need."""

    def __init__(
        self,
        pool: BlockPool,
        groups: tuple[KVGroup, ...],
        block_size: int,
        prefix_caching: bool,
        max_tokens_with_spares: Callable[[Prompt], int],
    ) -> None:
        """`max_tokens_with_spares` gives the length up to which a request has room for further saves."""
        self.pool = pool
        # It is told the key of each block that a step adds to the prefix cache, but of no passing save.
        self.on_computed: Callable[[bytes], None] | None = None
        self._max_tokens_with_spares = max_tokens_with_spares
        self._groups = groups
        self._summaries = [summarize_group(index, group) for index, group in enumerate(groups)]
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._text_groups: dict[int, KVGroup] = {}  # by index
        self._windowed_groups: dict[int, KVGroup] = {}  # those of them that release blocks
        for index, group in enumerate(groups):
            if group.kind.follows_text:
                self._text_groups[index] = group
            if group.kind.reach:
                self._windowed_groups[index] = group
        # A prefix is reused in multiples of this many tokens, which are whole blocks in every group.
        block_tokens = [group.block_tokens for group in self._text_groups.values()]
        self._fine_alignment = math.lcm(*block_tokens)
        # A request with no room for further saves keeps to the regular ones.
        intervals = [group.save_interval for group in self._text_groups.values()]
        self._regular_alignment = math.lcm(*intervals)

    # Prefix caching.

    def shares_blocks(self, sequence: CachedSequence) -> bool:
        """Return whether `sequence` takes part in prefix caching. A model that keeps no text has none."""
        if not self._text_groups:
            return False
        return self._prefix_caching or bool(sequence.request.cache_salt)

    def reusable_hashes(self, sequence: CachedSequence, num_tokens: int) -> list[bytes]:
        """Hash the first `num_tokens` by the block size, as far as they fill whole blocks in every group."""
        if not self.shares_blocks(sequence):
            return []
        aligned = num_tokens - num_tokens % self._alignment(sequence)
        return sequence.block_hashes.of_full_blocks(sequence.token_ids, aligned)

    def find_prefix(
        self, sequence: CachedSequence, hashes: list[bytes], is_elsewhere: KeyTest | None = None
    ) -> int:
        """Return the longest prefix of `hashes`, in tokens, after which every group has what it reads.

        A block also counts if its key `is_elsewhere`, outside the pool.
        """
        return self._find_prefix_in(list(self._text_groups), sequence, hashes, is_elsewhere)

    def has_whole_prefix(self, sequence: CachedSequence, hashes: list[bytes]) -> bool:
        return self.find_prefix(sequence, hashes) == len(hashes) * self._block_size

    def prefix_blocks(self, sequence: CachedSequence, hashes: list[bytes], length: int) -> list[PrefixBlock]:
        """Return the blocks that `sequence` needs to start after `length` tokens, the earliest first."""
        entries = []
        for index, group in self._text_groups.items():
            for block_index in range(_first_block(group, sequence, length), group.num_full_blocks(length)):
                key = self._key(index, block_index, hashes)
                entries.append(PrefixBlock(index, block_index, key, self.pool.find(key)))
        return sorted(entries, key=lambda entry: self._groups[entry.group].first_token(entry.block_index))

    def cache_loaded(
        self, sequence: CachedSequence, hashes: list[bytes], entry: PrefixBlock, block: int
    ) -> None:
        """Add `block`, which a connector has filled with the contents of `entry`, to the prefix cache."""
        is_new = self.pool.cache_full_block(block, entry.key)
        if is_new and self.pool.log:
            self.pool.log.stored(self._describe(sequence, entry.group, entry.block_index, hashes))

    def _find_prefix_in(
        self,
        indices: list[int],
        sequence: CachedSequence,
        hashes: list[bytes],
        is_elsewhere: KeyTest | None = None,
    ) -> int:
        """Return the longest prefix that the groups with these `indices` have."""
        length = len(hashes) * self._block_size
        alignment = self._alignment(sequence)
        windowed = [index for index in indices if index in self._windowed_groups]
        while True:
            checked = length
            for index in indices:
                length = self._shorten_prefix(index, sequence, hashes, length, is_elsewhere)
                length -= length % alignment
            if length == checked:
                return length
            # After a shorter prefix, a window reads other blocks. The other groups only read fewer.
            indices = windowed

    def _shorten_prefix(
        self,
        index: int,
        sequence: CachedSequence,
        hashes: list[bytes],
        length: int,
        is_elsewhere: KeyTest | None,
    ) -> int:
        """Return `length` if the group has all that the next token reads, or else a shorter one to try."""
        group = self._groups[index]
        first = _first_block(group, sequence, length)
        block_indices = range(first, group.num_full_blocks(length))
        if group.kind.reach:  # its later blocks matter first, and a shorter prefix may not need the others
            block_indices = block_indices[::-1]
        for block_index in block_indices:
            key = self._key(index, block_index, hashes)
            if self.pool.find(key) is None and not (is_elsewhere and is_elsewhere(key)):
                return group.first_token(block_index)  # every longer prefix would read that block too
        return length

    def _alignment(self, sequence: CachedSequence) -> int:
        if self._fine_alignment == self._regular_alignment or self._has_spares(sequence):
            return self._fine_alignment
        return self._regular_alignment

    def _has_spares(self, sequence: CachedSequence) -> bool:
        return len(sequence.token_ids) < self._max_tokens_with_spares(sequence.request.prompt)

    def _choose_saves(
        self, group: KVGroup, sequence: CachedSequence, hashes: list[bytes], num_cached: int
    ) -> Saves:
        if group.save_stride == 1:
            return EVERY_ENTRY
        is_shared = self.shares_blocks(sequence)
        saves = ChosenSaves(group, num_cached, is_regular=is_shared)
        if is_shared and self._has_spares(sequence):
            prompt = sequence.request.prompt
            # The keys and values of an earlier request are cached as far as it had the same tokens.
            saving_all = [index for index, other in self._text_groups.items() if other.save_stride == 1]
            junction = self._find_prefix_in(saving_all, sequence, hashes)
            max_tokens = self._max_tokens_with_spares(prompt)
            saves.mark_likely_starts(prompt, junction, len(sequence.token_ids), max_tokens)
        return saves

    # Allocation.

    def needs(self, sequence: CachedSequence, hashes: list[bytes], num_cached: int, end: int) -> Needs:
        """Return the blocks that `admit` would reuse and allocate."""
        num_cross_keys = sequence.request.prompt.num_cross_keys
        by_group = []
        reused = []
        total_new = 0
        for index, group in enumerate(self._groups):
            first = _first_block(group, sequence, num_cached)
            num_full = 0
            if group.kind.follows_text:
                num_full = group.num_full_blocks(num_cached)
            cached = []
            for block_index in range(first, num_full):
                block = self._find(index, block_index, hashes)
                cached.append(block or NO_BLOCK)
            num_tokens = end if group.kind.reach else len(sequence.token_ids)
            length = group.num_blocks(num_tokens, num_cross_keys)
            saves = self._choose_saves(group, sequence, hashes, num_cached)
            by_group.append(GroupNeeds(first, cached, length, saves))
            reused += cached
            total_new += saves.count_new(num_full, length)
        return Needs(by_group, reused, total_new)

    def admit(self, sequence: CachedSequence, hashes: list[bytes], num_cached: int, end: int) -> bool:
        """Give `sequence` its cached prefix, and blocks for a chunk up to `end`. Return whether they fit."""
        needs = self.needs(sequence, hashes, num_cached, end)
        acquired = self.pool.acquire(needs.num_new, needs.reused)
        if acquired is None:
            return False
        new_blocks = iter(acquired[len(needs.reused) :])
        sequence.first_blocks = []
        sequence.block_ids = []
        sequence.saves = []
        for first_block, cached, length, saves in needs.by_group:
            table = [NO_BLOCK] * first_block + cached
            saves.extend(table, length, new_blocks)
            sequence.saves.append(saves)
            sequence.first_blocks.append(first_block)
            sequence.block_ids.append(table)
        self._update_capacity(sequence)
        return True

    def grow(self, sequence: CachedSequence, end: int) -> list[NewBlock] | None:
        """Allocate for the tokens up to `end`. Return the new blocks, or None if too few are free."""
        tables = sequence.block_ids
        num_new = 0
        for index, group in self._text_groups.items():
            num_new += sequence.saves[index].count_new(len(tables[index]), group.num_blocks(end))
        acquired = self.pool.acquire(num_new, [])
        if acquired is None:
            return None
        unused = iter(acquired)
        new_blocks = []
        for index, group in self._text_groups.items():
            table = tables[index]
            old_length = len(table)
            sequence.saves[index].extend(table, group.num_blocks(end), unused)
            new_blocks += [(sequence.req_index, index, block) for block in table[old_length:]]
        self._update_capacity(sequence)
        return new_blocks

    def _update_capacity(self, sequence: CachedSequence) -> None:
        capacity = sys.maxsize
        for index, group in self._text_groups.items():
            num_blocks = len(sequence.block_ids[index])
            capacity = min(capacity, group.first_token(num_blocks))
        sequence.capacity = capacity

    # After a step.

    def commit(self, sequence: CachedSequence, start: int, end: int) -> None:
        """Cache the blocks that a computed chunk has filled, and release those that a window has left."""
        is_shared = self.shares_blocks(sequence)
        hashes = []
        if is_shared:
            hashes = sequence.block_hashes.of_full_blocks(sequence.token_ids, end)
        for index, group in self._text_groups.items():
            table = sequence.block_ids[index]
            first_held = sequence.first_blocks[index]
            saves = sequence.saves[index]
            if is_shared:
                first_filled = max(first_held, group.num_full_blocks(start))
                for block_index in range(first_filled, group.num_full_blocks(end)):
                    if saves.is_saved(block_index):
                        self._cache(sequence, index, block_index, hashes)
            if index in self._windowed_groups:
                # The last token is scheduled again if it could not be sampled.
                first_needed = _first_block(group, sequence, end - 1)
                if first_needed > first_held:
                    passed = range(first_held, first_needed)
                    left_behind = [table[block_index] for block_index in filter(saves.is_saved, passed)]
                    self.pool.release(left_behind[::-1])  # so that the oldest is evicted first
                    sequence.first_blocks[index] = first_needed

    def _cache(self, sequence: CachedSequence, index: int, block_index: int, hashes: list[bytes]) -> None:
        """Add a full block to the prefix cache. It replaces the sequence's last passing save."""
        key = self._key(index, block_index, hashes)
        is_new = self.pool.cache_full_block(sequence.block_ids[index][block_index], key)
        if is_new and self.pool.log:
            self.pool.log.stored(self._describe(sequence, index, block_index, hashes))
        saves = sequence.saves[index]
        if isinstance(saves, ChosenSaves):
            part = block_index % self._groups[index].kind.width
            if part in saves.passing_keys:
                self.pool.evict(saves.passing_keys.pop(part))
            if is_new and saves.is_passing(block_index):
                saves.passing_keys[part] = key
                return
        if is_new and self.on_computed:
            self.on_computed(key)

    def free(self, sequence: CachedSequence) -> None:
        """Release all blocks, so that each group's last tokens are evicted before any earlier ones."""
        held = []  # (position, block)
        for index, group in enumerate(self._groups):
            table = sequence.block_ids[index]
            follows_text = group.kind.follows_text
            saves = sequence.saves[index]
            last_entry = len(table) - group.kind.width
            for block_index in range(sequence.first_blocks[index], len(table)):
                if block_index >= last_entry or saves.is_saved(block_index):  # else a later entry has it too
                    position = group.first_token(block_index) if follows_text else 0
                    held.append((position, table[block_index]))
            if isinstance(saves, ChosenSaves):
                self._refresh_saves(sequence, index, saves)
        if len(self._text_groups) > 1:
            held.sort()
        self.pool.release([block for _, block in held])
        sequence.block_ids = []

    def _refresh_saves(self, sequence: CachedSequence, index: int, saves: ChosenSaves) -> None:
        """Keep the marked states and the last one as long as the other blocks. They were released earlier."""
        group = self._groups[index]
        marks = saves.marks
        hashes = sequence.block_hashes.of_full_blocks(sequence.token_ids, max(marks, default=0))
        for mark in marks:
            end = group.num_full_blocks(mark)
            for block_index in range(end - group.kind.width, end):
                self.pool.refresh(self._key(index, block_index, hashes))
        for key in saves.passing_keys.values():
            self.pool.refresh(key)

    # The prefix cache's keys.

    def _key(self, index: int, block_index: int, hashes: list[bytes]) -> bytes:
        """Return the prefix cache's key for a block in the table of the group `index`.

        It is the hash of all the tokens up to the block's end, then the group, then which part of an entry
        the block is, as a recurrent state takes several. Where both numbers are 0, they are left out.
        """
        group = self._groups[index]
        width = group.kind.width
        entry, part = divmod(block_index, width)
        end = (entry + 1) * group.block_tokens
        block_hash = hashes[end // self._block_size - 1]
        if index == 0 and part == 0:
            return block_hash
        return block_hash + index.to_bytes(2) + part.to_bytes(2)

    def _find(self, index: int, block_index: int, hashes: list[bytes]) -> int | None:
        key = self._key(index, block_index, hashes)
        return self.pool.find(key)

    def _describe(
        self, sequence: CachedSequence, index: int, block_index: int, hashes: list[bytes]
    ) -> BlockStored:
        """Return the event for a block of `sequence` that has entered the prefix cache."""
        group = self._groups[index]
        start = group.first_token(block_index)
        end = start + group.block_tokens
        key = self._key(index, block_index, hashes)
        parent_key = None
        if start > 0:
            parent_key = self._key(index, block_index - group.kind.width, hashes)
        summary = self._summaries[index]
        part = block_index % group.kind.width
        if end > sequence.block_hashes.first_private_position:
            return BlockStored(key, parent_key, summary, part, is_private=True)
        request = sequence.request
        adapter = request.adapter_identity
        return BlockStored(
            key,
            parent_key,
            summary,
            part,
            token_ids=sequence.token_ids[start:end],
            media=media_in(request.prompt, start, end),
            lora_name=adapter.name if adapter else None,
            cache_salt=request.scope.salt,
            routing_token_ids=request.routing_token_ids[start:end],
        )
