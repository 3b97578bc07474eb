"""Finds the prefix that a waiting request can reuse, and has it wait for one that is being computed.

So requests that arrive together compute their shared prefix once.
"""

from itertools import islice

from despina.engine.kv_cache.manager import KVManager
from despina.engine.scheduler.sequence import Sequence
from despina.engine.scheduler.waiting_queue import WaitingQueue

_LOOK_AHEAD = 32  # waiting requests
_TOKENS_WORTH_A_WAIT = 512  # their prefill costs a GPU about as much as the two steps of a wait


class SharedPrefixes:
    """Knows the prompt blocks that the steps in flight compute, which are not in the prefix cache yet."""

    def __init__(self, kv: KVManager, waiting: WaitingQueue, block_size: int) -> None:
        self._kv = kv
        self._waiting = waiting
        self._block_size = block_size
        # By step number, then by block hash: the sequence that computes the block.
        self._computing: dict[int, dict[bytes, Sequence]] = {}

    def prompt_hashes(self, sequence: Sequence) -> list[bytes]:
        """Hash the blocks that `sequence` could reuse. Its last token is always computed, for the logits."""
        # The cache keeps no hidden states, so a prompt that is scored is computed whole.
        if sequence.scores_prompt or not sequence.request.reads_prefix_cache:
            return []
        return self._kv.reusable_hashes(sequence, len(sequence.token_ids) - 1)

    def cached_prefix(self, sequence: Sequence, hashes: list[bytes]) -> int | None:
        """Return how many tokens `sequence` can reuse, or None to wait for a step that computes more."""
        num_cached = self._kv.find_prefix(sequence, hashes)
        next_block = num_cached // self._block_size
        if next_block == len(hashes):
            return num_cached
        if self._is_computing(hashes[next_block]) and self._is_worth_a_wait():
            return None
        return num_cached

    def start_chunk(self, step: int, sequence: Sequence, start: int, end: int) -> None:
        """Note that `step` computes a chunk of the prompt of `sequence`."""
        hashes = self._kv.reusable_hashes(sequence, end)
        if not hashes:
            return
        num_earlier = len(self._kv.reusable_hashes(sequence, start))
        computing = self._computing.setdefault(step, {})
        computing.update(dict.fromkeys(hashes[num_earlier:], sequence))

    def end_step(self, step: int) -> None:
        self._computing.pop(step, None)

    def _is_worth_a_wait(self) -> bool:
        """The requests further back would wait too, so a short shared prefix is better computed twice."""
        num_saved = 0
        num_held_up = 0
        for sequence in islice(self._waiting, _LOOK_AHEAD):
            hashes = self.prompt_hashes(sequence)
            num_shared_blocks = sum(map(self._is_computing, hashes))
            if num_shared_blocks:
                num_saved += num_shared_blocks * self._block_size
            else:
                num_held_up += len(sequence.token_ids)
        return num_saved >= min(num_held_up, _TOKENS_WORTH_A_WAIT)

    def _is_computing(self, block_hash: bytes) -> bool:
        for computing in self._computing.values():
            sequence = computing.get(block_hash)
            if sequence and sequence.is_running:
                return True
        return False
