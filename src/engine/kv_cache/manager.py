"""Allocates every KV group's blocks from one pool, and finds the prefix that all groups have cached."""

import math
from typing import NamedTuple

from despina.engine.kv_cache.block_pool import BlockPool
from despina.engine.scheduler.limits import KVGroup, SchedulerLimits
from despina.engine.scheduler.sequence import Sequence

NO_BLOCK = 0  # stands in a block table where a window has passed; nothing reads it


class Needs(NamedTuple):
    """The blocks that a sequence needs at its admission. Each list has an entry for each KV group."""

    first_blocks: list[int]
    cached: list[list[int]]
    num_new: list[int]

    @property
    def reused(self) -> list[int]:
        return [block for blocks in self.cached for block in blocks]


def _first_block(group: KVGroup, sequence: Sequence, position: int) -> int:
    """Return the first of the group's blocks that the tokens from `position` on still read."""
    first = group.first_key(position)
    for start, end in sequence.request.prompt.bidirectional_spans if first else ():
        first = min(first, start) if start <= position < end else first
    return group.num_full_blocks(first)


class KVManager:
    """A group of full attention gets a prompt's blocks at admission; one with a window, chunk by chunk."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.pool = BlockPool(limits.num_blocks)
        self._limits = limits
        self._groups = limits.groups
        self._text_groups = [(index, group) for index, group in enumerate(self._groups) if not group.is_cross]
        self._alignment = math.lcm(*(group.block_tokens for _, group in self._text_groups))

    def shares_blocks(self, sequence: Sequence) -> bool:
        return self._limits.prefix_caching or bool(sequence.request.cache_salt)

    def reusable_hashes(self, sequence: Sequence, num_tokens: int) -> list[bytes]:
        """Hash the first `num_tokens` by the block size, as far as they fill whole blocks in every group."""
        aligned = num_tokens - num_tokens % self._alignment if self.shares_blocks(sequence) else 0
        return sequence.block_hashes.of_full_blocks(sequence.token_ids, aligned)

    def find_prefix(self, sequence: Sequence, hashes: list[bytes]) -> int:
        """Return the longest prefix of `hashes`, in tokens, after which every group has what it reads."""
        length = len(hashes) * self._limits.block_size
        checked = None
        groups = self._text_groups
        while length != checked:
            checked = length
            for index, group in groups:
                blocks = range(_first_block(group, sequence, length), group.num_full_blocks(length))
                order = reversed(blocks) if group.reach else blocks
                missing = next((at for at in order if self._find(index, at, hashes) is None), None)
                if missing is not None:  # every longer prefix would read that block too
                    length = group.first_token(missing) // self._alignment * self._alignment
            groups = [entry for entry in groups if entry[1].reach]  # the others serve any shorter prefix too
        return length

    def admit(self, sequence: Sequence, hashes: list[bytes], num_cached: int, end: int) -> bool:
        """Give `sequence` its cached prefix, and blocks for a chunk up to `end`. Return whether they fit."""
        needs = self.needs(sequence, hashes, num_cached, end)
        reused = needs.reused
        if (acquired := self.pool.acquire(sum(needs.num_new), reused)) is None:
            return False
        new = iter(acquired[len(reused) :])
        sequence.first_blocks = needs.first_blocks
        sequence.block_ids = [
            [NO_BLOCK] * first + blocks + [next(new) for _ in range(count)]
            for first, blocks, count in zip(needs.first_blocks, needs.cached, needs.num_new, strict=True)
        ]
        self._update_capacity(sequence)
        return True

    def grow(self, sequence: Sequence, end: int) -> list[tuple[int, int, int]] | None:
        """Allocate for the tokens up to `end`. Return (request index, group, block)s, or None if too few."""
        tables = sequence.block_ids
        wanted = [
            at for at, group in self._text_groups for _ in range(len(tables[at]), group.num_blocks(end))
        ]
        if (blocks := self.pool.acquire(len(wanted), [])) is None:
            return None
        for index, block in zip(wanted, blocks, strict=True):
            tables[index].append(block)
        self._update_capacity(sequence)
        return [(sequence.req_index, index, block) for index, block in zip(wanted, blocks, strict=True)]

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """Cache the blocks that a computed chunk has filled, and release those that a window has left."""
        is_shared = self.shares_blocks(sequence)
        hashes = sequence.block_hashes.of_full_blocks(sequence.token_ids, end) if is_shared else []
        for index, group in self._text_groups:
            table = sequence.block_ids[index]
            first = sequence.first_blocks[index]
            for at in range(max(first, group.num_full_blocks(start)), group.num_full_blocks(end) * is_shared):
                self.pool.cache_full_block(table[at], self._key(index, at, hashes))
            # The last token is scheduled again if it could not be sampled.
            if group.reach and (needed := _first_block(group, sequence, end - 1)) > first:
                self.pool.release(table[first:needed][::-1])  # so that the oldest is evicted first
                sequence.first_blocks[index] = needed

    def free(self, sequence: Sequence) -> None:
        """Release all blocks, so that each group's last tokens are evicted before any earlier ones."""
        held = [
            (group.first_token(at) if not group.is_cross else 0, table[at])
            for group, table, first in zip(
                self._groups, sequence.block_ids, sequence.first_blocks, strict=True
            )
            for at in range(first, len(table))
        ]
        self.pool.release([block for _, block in (sorted(held) if len(self._text_groups) > 1 else held)])
        sequence.block_ids = []

    def needs(self, sequence: Sequence, hashes: list[bytes], num_cached: int, end: int) -> Needs:
        """Return the blocks that `admit` would reuse and allocate."""
        needs = Needs([], [], [])
        for index, group in enumerate(self._groups):
            first = _first_block(group, sequence, num_cached)
            if group.is_cross:
                num_full = 0
                num_tokens = sequence.request.prompt.num_cross_keys
            else:
                num_full = group.num_full_blocks(num_cached)
                num_tokens = end if group.reach else len(sequence.token_ids)
            needs.first_blocks.append(first)
            needs.cached.append([self._find(index, at, hashes) or 0 for at in range(first, num_full)])
            needs.num_new.append(group.num_blocks(num_tokens) - num_full)
        return needs

    def _update_capacity(self, sequence: Sequence) -> None:
        sequence.capacity = min(one.first_token(len(sequence.block_ids[at])) for at, one in self._text_groups)

    def _key(self, index: int, at: int, hashes: list[bytes]) -> bytes:
        """Return the prefix cache's key for block `at` of a group: its end's hash, its group and its part."""
        group = self._groups[index]
        last = hashes[group.first_token(at + group.width) // self._limits.block_size - 1]
        return last + index.to_bytes(2) + (at % group.width).to_bytes(2) if index else last

    def _find(self, index: int, at: int, hashes: list[bytes]) -> int | None:
        return self.pool.find(self._key(index, at, hashes))
