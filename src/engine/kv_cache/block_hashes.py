"""Block hashes for prefix caching: two KV blocks with the same hash hold the same keys and values.

That holds across the processes that serve one model, so nothing that a process has numbered goes into a hash.
"""

import hashlib
import sys
from array import array
from collections import defaultdict

import numpy as np

from despina.engine.request import Prompt, Request

_NO_PARENT = bytes(32)


def _pack(numbers: list[int]) -> bytes:
    return array("q", numbers).tobytes()


def _first_private_position(prompt: Prompt) -> int:
    """Return the first position whose keys and values may depend on something of the user's."""
    position = prompt.num_shared_tokens
    for start, end in prompt.bidirectional_spans:
        if start < position < end:  # the span's first tokens see the private ones
            return start
    return position


def _span_content(prompt: Prompt, start: int, end: int) -> bytes:
    """Describe all that is in a bidirectional span, since even its first token sees it."""
    content = _pack([end, *prompt.token_ids[start:end]])
    for item in prompt.media:
        position = int(item.positions[0])
        if start <= position < end:
            content += _pack([position]) + item.key
    return content


class BlockHashes:
    """One request's block hashes. Each covers the parent's hash, the block's tokens and its extra keys."""

    def __init__(self, request: Request, block_size: int) -> None:
        self._block_size = block_size
        self._hashes: list[bytes] = []
        # By block index. Hashes are chained, so an extra key goes only into the first block that it affects.
        self._extra_keys: defaultdict[int, bytes] = defaultdict(bytes)
        # From here on, only one user or one client's request can find the blocks.
        self.first_private_position = 0 if request.cache_salt else sys.maxsize
        self._add_owner_keys(request)
        self._add_prompt_keys(request.prompt)

    def _add_owner_keys(self, request: Request) -> None:
        """Keep apart the blocks of different adapters, salts, tenants and users."""
        self._add_extra_key(0, b"adapter" + request.adapter_digest)
        if request.cache_salt:
            self._add_extra_key(0, b"salt" + request.cache_salt)
        scope = request.scope
        if scope.tenant:
            self._add_extra_key(0, b"tenant" + scope.tenant)
        if scope.user:
            position = _first_private_position(request.prompt)
            block_start = position - position % self._block_size
            self._add_extra_key(block_start, b"user" + scope.user)
            self.first_private_position = min(self.first_private_position, position)

    def _add_prompt_keys(self, prompt: Prompt) -> None:
        """Add what a block's keys and values depend on, beside the tokens up to its end."""
        for item in prompt.media:
            position = int(item.positions[0])
            self._add_extra_key(position, b"media" + item.key)
        for start, end in prompt.bidirectional_spans:
            content = _span_content(prompt, start, end)
            self._add_extra_key(start, b"span" + content)
        if prompt.position_shifts is not None:
            self._add_position_keys(prompt.position_shifts)
        if prompt.cross:
            # Even a token ahead of an image may attend to it, so these count from the first block on.
            for item in prompt.cross.media:
                self._add_extra_key(0, b"cross" + item.key)

    def _add_position_keys(self, shifts: np.ndarray) -> None:
        """Add where the `shifts` change. A mark's position may depend on the image that follows it."""
        steps = np.diff(shifts, prepend=0)
        changes = np.flatnonzero(steps.any(axis=0))
        for index in np.unique(changes // self._block_size).tolist():
            start = index * self._block_size
            in_block = steps[:, start : start + self._block_size]
            places = np.argwhere(in_block)
            self._add_extra_key(start, b"positions" + places.tobytes() + in_block[in_block != 0].tobytes())

    def _add_extra_key(self, position: int, content: bytes) -> None:
        digest = hashlib.sha256(_pack([position]) + content).digest()
        self._extra_keys[position // self._block_size] += digest

    def of_full_blocks(self, token_ids: list[int], num_tokens: int) -> list[bytes]:
        """Return the hashes of the blocks that the first `num_tokens` fill. `token_ids` may only grow."""
        size = self._block_size
        hashes = self._hashes
        num_blocks = num_tokens // size
        for index in range(len(hashes), num_blocks):
            parent = hashes[-1] if hashes else _NO_PARENT
            start = index * size
            tokens = _pack(token_ids[start : start + size])
            extra_keys = self._extra_keys.get(index, b"")
            hashes.append(hashlib.sha256(parent + tokens + extra_keys).digest())
        return hashes[:num_blocks]
