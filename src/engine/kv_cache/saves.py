"""Says which entries of a block table are saved, and which are overwritten by the entry after them.

Keys and values are all saved. A recurrent state is too large for that, so a run of entries shares its blocks,
and the state advances in place. The run ends where a later request is likely to start from.
"""

from collections.abc import Iterator

from despina.engine.kv_cache.group import KVGroup
from despina.engine.request import Prompt

# The most states that `ChosenSaves` holds beyond the regular ones: the one that it starts from, four marks in
# the prompt, and three in the output.
NUM_SPARE_STATES = 8
# A template may write a reply's opening, such as an empty thought, differently once the turn is over.
_REPLY_OPENING_TOKENS = 16


class Saves:
    """Every entry is saved, in blocks of its own."""

    def is_saved(self, block_index: int) -> bool:
        """Return whether the entry with this block is left as it is once it is full."""
        return True

    def count_new(self, start: int, end: int) -> int:
        """Count the blocks to allocate for a table to grow from the length `start` to `end`."""
        return max(0, end - start)

    def extend(self, table: list[int], length: int, new_blocks: Iterator[int]) -> None:
        """Grow `table` to `length`, taking from `new_blocks` as many as `count_new` says."""
        for _ in range(len(table), length):
            table.append(next(new_blocks))


EVERY_ENTRY = Saves()


class ChosenSaves(Saves):
    """The entries of one running sequence that are saved, in a group with a `save_stride`.

    They are known by the positions at which they end.
    """

    def __init__(self, group: KVGroup, num_cached: int, is_regular: bool) -> None:
        """With `is_regular`, an entry is saved at each multiple of the group's `save_interval`."""
        self._group = group
        self._is_regular = is_regular
        # The entry that it starts from is in the prefix cache. It is no mark, as a chat has now gone past it.
        self._num_cached = num_cached
        self.marks: set[int] = set()
        self._output_ends = range(0)
        # The prefix cache's keys of its latest passing entry, one for each of the entry's blocks.
        self.passing_keys: dict[int, bytes] = {}

    def mark_likely_starts(self, prompt: Prompt, junction: int, num_tokens: int, max_tokens: int) -> None:
        """Also save where other requests, and the chat's next turn, are likely to part from this one.

        An earlier request has parted from it at `junction`. It has `num_tokens` so far, and from there on
        every entry is saved, up to `max_tokens`.
        """
        step = self._group.block_tokens
        prompt_length = len(prompt.token_ids)
        likely_starts = [
            prompt.num_shared_tokens,  # the end of the system prompt and the tools
            prompt_length - _REPLY_OPENING_TOKENS,
            prompt_length - 1,  # the same prompt again, whose last token is always computed
        ]
        if junction > self._num_cached:
            likely_starts.append(junction)
        for position in likely_starts:
            if position >= step:
                self.marks.add(position - position % step)
        first_output_end = num_tokens + -num_tokens % step
        self._output_ends = range(first_output_end, max_tokens, step)

    def is_saved(self, block_index: int) -> bool:
        end = self._end_of(block_index)
        return end in self._output_ends or self._is_lasting(end)

    def is_passing(self, block_index: int) -> bool:
        """Return whether a saved entry matters only until the next is saved, in case the turn ends there."""
        return not self._is_lasting(self._end_of(block_index))

    def count_new(self, start: int, end: int) -> int:
        width = self._group.kind.width
        num_entries = sum(map(self._starts_a_run, range(start, end, width)))
        return num_entries * width

    def extend(self, table: list[int], length: int, new_blocks: Iterator[int]) -> None:
        width = self._group.kind.width
        while len(table) < length:
            if self._starts_a_run(len(table)):
                super().extend(table, len(table) + width, new_blocks)
            else:
                table += table[-width:]

    def _starts_a_run(self, block_index: int) -> bool:
        return block_index == 0 or self.is_saved(block_index - 1)

    def _is_lasting(self, end: int) -> bool:
        if end == self._num_cached or end in self.marks:
            return True
        return self._is_regular and end % self._group.save_interval == 0

    def _end_of(self, block_index: int) -> int:
        return self._group.first_token(block_index) + self._group.block_tokens
