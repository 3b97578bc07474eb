"""A request's tokens, and the blocks that hold them."""

from despina.engine.kv_cache.block_hashes import BlockHashes
from despina.engine.kv_cache.saves import Saves
from despina.engine.request import Request


class CachedSequence:
    """The part of a scheduler's sequence that the KVManager works on."""

    __slots__ = (
        "block_hashes",
        "block_ids",
        "capacity",
        "first_blocks",
        "req_index",
        "request",
        "saves",
        "token_ids",
    )

    def __init__(self, request: Request, block_size: int) -> None:
        self.request = request
        self.token_ids = list(request.prompt.token_ids)  # the prompt, then the output
        self.block_hashes = BlockHashes(request, block_size)
        # These are valid only while it runs.
        self.req_index = -1
        self.block_ids: list[list[int]] = []  # a block table for each KV group
        self.first_blocks: list[int] = []  # in each table; those before it have been released
        self.saves: list[Saves] = []  # for each table
        self.capacity = 0  # the tokens that all tables have blocks for
