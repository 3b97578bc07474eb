"""Block hashes for prefix caching: two KV blocks with the same hash hold the same keys and values."""

import hashlib
from array import array
from collections import defaultdict

from despina.engine.request import Prompt, Request


def _pack(numbers: list[int]) -> bytes:
    return array("q", numbers).tobytes()


def _first_private_position(prompt: Prompt) -> int:
    """Return the first position whose keys and values may depend on something of the user's."""
    position = prompt.num_shared_tokens
    for start, end in prompt.bidirectional_spans:
        if start < position < end:  # the span's first tokens see the private ones
            return start
    return position


class BlockHashes:
    """One request's block hashes. Each covers the parent's hash, the block's tokens and its extra keys."""

    def __init__(self, request: Request, block_size: int) -> None:
        prompt = request.prompt
        self._block_size = block_size
        self._hashes: list[bytes] = []
        # By block index. Hashes are chained, so an extra key goes only into the first block that it affects.
        self._extra_keys: defaultdict[int, bytes] = defaultdict(bytes)
        self._add_extra_key(0, b"owner" + _pack([request.adapter]) + request.cache_salt)
        if request.scope.tenant:
            self._add_extra_key(0, b"tenant" + request.scope.tenant)
        if request.scope.user:
            first_private_block = _first_private_position(prompt) // block_size
            self._add_extra_key(first_private_block * block_size, b"user" + request.scope.user)
        media = [(int(item.positions[0]), item.key) for item in prompt.media]
        for start, key in media:
            self._add_extra_key(start, b"media" + key)
        for start, end in prompt.bidirectional_spans:
            inside = b"".join(_pack([position]) + key for position, key in media if start <= position < end)
            self._add_extra_key(start, b"span" + _pack([end, *prompt.token_ids[start:end]]) + inside)
        # Even a token ahead of an image may attend to it, so these count from the first block on.
        for item in prompt.cross.media if prompt.cross else ():
            self._add_extra_key(0, b"cross" + item.key)

    def _add_extra_key(self, position: int, content: bytes) -> None:
        self._extra_keys[position // self._block_size] += hashlib.sha256(_pack([position]) + content).digest()

    def of_full_blocks(self, token_ids: list[int], num_tokens: int) -> list[bytes]:
        """Return the hashes of the blocks that the first `num_tokens` fill. `token_ids` may only grow."""
        size = self._block_size
        hashes = self._hashes
        for index in range(len(hashes), num_tokens // size):
            parent = hashes[-1] if hashes else bytes(32)
            tokens = _pack(token_ids[index * size : (index + 1) * size])
            hashes.append(hashlib.sha256(parent + tokens + self._extra_keys.get(index, b"")).digest())
        return hashes[: num_tokens // size]
